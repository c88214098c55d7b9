"""The routes of scatter_add and segment_reduce."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.target import Target
from jaxops._kernels.tpu import scatter_add as tpu
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, Lookup, table_shape
from jaxops._math.reductions import REDUCTIONS
from jaxops._ops.indexing.routes import cpu_sums, gpu_sums, xla_sums
from jaxops._ops.indexing.routes.gather import for_kernel, in_lax, lookup_of
from jaxops._ops.indexing.routes.xla_sums import Promises
from jaxops._ops.indexing.sharding import slices as sharding


def _promises(
    *,
    deterministic: bool,
    mode: str,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    **_: Any,
) -> Promises:
    """Wrapping can undo an order, and it or clipping can make two indices meet."""
    return Promises(
        deterministic, indices_are_sorted and mode != "wrap", unique_indices and mode == "fill"
    )


def _table(
    updates: Array, indices: Array, *, axis: int, batch_dims: int, size: Any, **_: Any
) -> tuple[tuple, Extents]:
    shape = table_shape(updates.shape, indices.shape, axis, batch_dims, size)
    return shape, Extents.of(shape, indices.shape, axis, batch_dims)


def _drops_as_given(*, mode: str, wrap_negative_indices: bool = True, **_: Any) -> bool:
    """Whether an index is its own position, and is dropped if that is outside the table."""
    return mode == "fill" and not wrap_negative_indices


def _lookup(target: Target, updates: Array, indices: Array, **params: Any) -> Lookup:
    """A CPU's scatter fuses with nothing, so there segment ids are spared a pass of their own."""
    lookup = lookup_of(indices, **params)
    is_spared = _drops_as_given(**params) and indices.dtype == lookup.positions.dtype
    if is_spared and cpu_sums.serves(target, updates.shape, (lookup.size,)):
        return lookup._replace(positions=indices)
    return lookup


def _sum_xla(
    target: Target, updates: Array, indices: Array, *base: Array, dtype: Any = None, **params: Any
) -> Array:
    dtype, lookup = np.dtype(dtype or updates.dtype), _lookup(target, updates, indices, **params)
    return xla_sums.summer(target, lookup, updates.shape, dtype, _promises(**params))(
        updates, *base
    )


def _on_gpu(
    reduction: str,
    dtype: np.dtype,
    updates: Array,
    indices: Array,
    base: Array | None,
    **params: Any,
) -> list[Array]:
    shape, extents = _table(updates, indices, **params)
    if extents.size == 0:
        return [jnp.zeros(shape, dtype) for _ in REDUCTIONS[reduction].identity(dtype)]
    loadable, resolve = for_kernel(indices, **params)
    # The kernels drop any number outside the table, so segment ids need no pass of their own.
    as_given = _drops_as_given(**params)
    grouped = _promises(**params).grouped
    tables = gpu_sums.reduced(
        reduction, updates, loadable, None if as_given else resolve, extents, dtype, grouped, base
    )
    return [table.reshape(shape) for table in tables]


def _sum_on_gpu(
    target: Target,
    updates: Array,
    indices: Array,
    base: Array | None = None,
    *,
    dtype: Any = None,
    **params: Any,
) -> Array:
    return _on_gpu("sum", np.dtype(dtype or updates.dtype), updates, indices, base, **params)[0]


def _sum_on_tpu(
    target: Target, updates: Array, indices: Array, *base: Array, dtype: Any = None, **params: Any
) -> Array:
    (shape, extents), dtype = _table(updates, indices, **params), np.dtype(dtype or updates.dtype)
    if extents.size == 0:
        return jnp.zeros(shape, dtype)
    positions = lookup_of(indices, **params).positions
    table = tpu.scatter_add(updates, positions, extents, working_dtype(dtype)).reshape(shape)
    return sum(base, table).astype(dtype)


def _gpu_obstacle(updates: Array, indices: Array, *base: Array, **params: Any) -> str | None:
    return gpu_sums.obstacle(updates.dtype, indices.size)


def _kernel_wins(
    target: Target,
    updates: Array,
    indices: Array,
    *base: Array,
    reduction: str = "sum",
    **params: Any,
) -> bool:
    promises, (_, extents) = _promises(**params), _table(updates, indices, **params)
    if promises.unique or 1 in (extents.count, extents.size):
        return False  # XLA then needs no atomics.
    is_inexact = jnp.issubdtype(updates.dtype, jnp.inexact)
    is_small_extreme = reduction in ("max", "min") and updates.size < gpu_sums.LARGE_EXTREME
    if promises.deterministic and is_inexact and not is_small_extreme:
        return True
    result = np.dtype(params.get("dtype") or updates.dtype)
    is_rounded = reduction == "sum" and is_inexact and result != working_dtype(result)
    if is_rounded and xla_sums.is_sparse(target, extents):
        return True  # The XLA route sorts too.
    if base and extents.size > extents.count:
        return False  # In place, XLA has no table to clear.
    stored = 0 if target.alone else updates.size
    return gpu_sums.beats_atomics(reduction, extents, updates, result, promises.grouped, stored)


def _splits_well(target: Target, updates: Array, indices: Array, *_: Array, **params: Any) -> bool:
    extents = _table(updates, indices, **params)[1]
    return xla_sums.splits_well(target, extents, updates.dtype, _promises(**params))


SCATTER_ADD = Routes(
    "gather",
    _sum_xla,
    sharding.scatter_per_shard,
    {
        "gpu": Kernel(_sum_on_gpu, _gpu_obstacle, _kernel_wins),
        "tpu": Kernel(_sum_on_tpu, lambda updates, *_, **__: tpu.obstacle(updates.dtype)),
    },
    sharding.scatter_labels,
    _splits_well,
)


def _softmax_in_steps(
    summed: Callable[..., Array], target: Target, data: Array, indices: Array, **params: Any
) -> list[Array]:
    lookup, data = _lookup(target, data, indices, **params), data.astype(working_dtype(data.dtype))
    # From a finite start, a segment that is all -inf sums to 0 with no mask, which slows a CPU.
    start = jnp.finfo(data.dtype).min if target.platform == "cpu" else None
    largest = xla_sums.extreme(target, lookup, data, "max", _promises(**params), start)
    if 0 in largest.shape:
        return [largest, largest]
    clipped = {name: value for name, value in params.items() if name != "size"} | {"mode": "clip"}
    # The softmax's own numerator is this very expression, so XLA computes it only once.
    terms = jnp.exp(data - in_lax(largest, indices, None, **clipped))
    if start is not None:
        return [largest, summed(target, terms, indices, **params)]
    return [largest, jnp.where(largest == -np.inf, 0, summed(target, terms, indices, **params))]


def _reduce_xla(
    target: Target, data: Array, indices: Array, *, reduction: str, **params: Any
) -> list[Array]:
    if reduction == "softmax":
        return _softmax_in_steps(_sum_xla, target, data, indices, **params)
    lookup = _lookup(target, data, indices, **params)
    return [xla_sums.extreme(target, lookup, data, reduction, _promises(**params))]


def _reduce_on_gpu(
    target: Target, data: Array, indices: Array, *, reduction: str, **params: Any
) -> list[Array]:
    dtype = working_dtype(data.dtype) if reduction == "softmax" else data.dtype
    extents = _table(data, indices, **params)[1]
    is_narrow = extents.width <= xla_sums.NARROW and gpu_sums.takes_integer_sums(dtype, extents)
    # Atomics then beat a sort, unless so few rows share them that they wait for each other.
    if (
        reduction == "softmax"
        and is_narrow
        and extents.size >= 4096
        and not _promises(**params).grouped
    ):
        return _softmax_in_steps(_sum_on_gpu, target, data, indices, **params)
    return _on_gpu(reduction, dtype, data, indices, None, **params)


SEGMENT_REDUCE = Routes(
    "segment_max",
    _reduce_xla,
    sharding.scatter_per_shard,
    {"gpu": Kernel(_reduce_on_gpu, _gpu_obstacle, _kernel_wins)},
    sharding.scatter_labels,
    _splits_well,
)
