"""The routes of gather and scatter_add, and when "auto" takes a kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.target import Target
from jaxops._kernels.gpu import gather as gpu_gather
from jaxops._kernels.gpu import scatter_add as gpu_scatter
from jaxops._kernels.tpu import gather as tpu_gather
from jaxops._kernels.tpu import scatter_add as tpu_scatter
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, table_shape, to_positions
from jaxops._math.segments import ordered_scatter_add
from jaxops._ops.indexing import sharding


class _Problem(NamedTuple):
    """A call of either primitive, with its indices as `positions`."""

    table: tuple
    rows: tuple
    extents: Extents
    positions: Array
    axis: int
    batch_dims: int

    @classmethod
    def of_scatter(cls, updates: Array, indices: Array, *, size: Any, **params: Any) -> "_Problem":
        table = table_shape(
            updates.shape, indices.shape, params["axis"], params["batch_dims"], size
        )
        return cls.of(table, indices, **params)

    @classmethod
    def of(
        cls, table: tuple, indices: Array, *, axis: int, batch_dims: int, mode: str, **params: Any
    ) -> "_Problem":
        rows = (*table[:axis], *indices.shape[batch_dims:], *table[axis + 1 :])
        extents = Extents.of(table, indices.shape, axis, batch_dims)
        return cls(table, rows, extents, to_positions(indices, table[axis], mode), axis, batch_dims)

    @property
    def dimension_numbers(self) -> tuple[tuple[int, ...], ...]:
        """The fields of lax's numbers, which come in the same order for gather and scatter."""
        batch = tuple(range(self.batch_dims))
        inner = range(self.axis + self.positions.ndim - self.batch_dims, len(self.rows))
        return (
            (*range(self.batch_dims, self.axis), *inner),
            (self.axis,),
            (self.axis,),
            batch,
            batch,
        )


def _gather(target: Target, x: Array, indices: Array, *, fill: Any, **params: Any) -> Array:
    problem = _Problem.of(x.shape, indices, **params)
    if 0 in problem.rows:
        return jnp.zeros(problem.rows, x.dtype)
    axis, batch_dims, positions = problem.axis, problem.batch_dims, problem.positions
    sizes = [1 if d < batch_dims or d == axis else n for d, n in enumerate(x.shape)]
    numbers = lax.GatherDimensionNumbers(*problem.dimension_numbers)
    rows = lax.gather(x, positions[..., None], numbers, sizes, mode="clip")
    if params["mode"] != "fill":
        return rows
    dims = (*range(batch_dims), *range(axis, axis + positions.ndim - batch_dims))
    return jnp.where(
        lax.broadcast_in_dim(positions < x.shape[axis], rows.shape, dims), rows, fill.value
    )


def _scatter_add(
    target: Target, updates: Array, indices: Array, *, dtype: Any = None, **params: Any
) -> Array:
    """`dtype` is for a partial result, which is rounded only after the sum over devices."""
    problem = _Problem.of_scatter(updates, indices, **params)
    table = jnp.zeros(problem.table, working_dtype(updates.dtype))
    # XLA's scatter has a fixed order except on GPUs. There, a sort that the compiler had to split
    # across devices would gather all the updates on each of them.
    atomic = target.platform not in ("cpu", "tpu") and jnp.issubdtype(updates.dtype, jnp.inexact)
    if 0 in problem.rows:
        pass
    elif atomic and params["deterministic"] and not target.partitioned:
        table = ordered_scatter_add(updates, problem.positions, problem.extents).reshape(
            problem.table
        )
    else:
        numbers = lax.ScatterDimensionNumbers(*problem.dimension_numbers)
        table = lax.scatter_add(
            table, problem.positions[..., None], updates.astype(table.dtype), numbers, mode="drop"
        )
    return table.astype(dtype or updates.dtype)


def _gather_kernel(
    kernel: Callable[..., Array], _: Target, x: Array, indices: Array, *, fill: Any, **params: Any
) -> Array:
    problem = _Problem.of(x.shape, indices, **params)
    return kernel(x, problem.positions, problem.extents, fill.value).reshape(problem.rows)


def _scatter_kernel(
    kernel: Callable[..., Array],
    _: Target,
    updates: Array,
    indices: Array,
    *,
    dtype: Any = None,
    **params: Any,
) -> Array:
    problem = _Problem.of_scatter(updates, indices, **params)
    dtype = np.dtype(dtype or updates.dtype)
    return kernel(updates, problem.positions, problem.extents, dtype).reshape(problem.table)


def _gather_wins(target: Target, x: Array, indices: Array, **params: Any) -> bool:
    batch, outer, _, count, width = extents = _Problem.of(x.shape, indices, **params).extents
    row = width * x.dtype.itemsize
    if batch * outer * count * row < 2**25:
        return False
    if gpu_gather.is_staged(extents, x.dtype.itemsize):
        return True
    # For rows, the kernel gains less than a fusion with their sum would save.
    return target.alone and row % 16 == 0 and row >= 128


def _scatter_wins(
    _: Target, updates: Array, indices: Array, *, deterministic: bool, **params: Any
) -> bool:
    return deterministic or updates.size >= 2**25


GATHER = Routes(
    "gather",
    _gather,
    sharding.gather_per_shard,
    {
        "gpu": Kernel(
            functools.partial(_gather_kernel, gpu_gather.gather),
            lambda x, indices, **_: gpu_gather.obstacle(x.dtype),
            _gather_wins,
        ),
        "tpu": Kernel(
            functools.partial(_gather_kernel, tpu_gather.gather),
            lambda x, indices, **_: tpu_gather.obstacle(x.dtype),
        ),
    },
)
SCATTER_ADD = Routes(
    "gather",
    _scatter_add,
    sharding.scatter_add_per_shard,
    {
        "gpu": Kernel(
            functools.partial(_scatter_kernel, gpu_scatter.scatter_add),
            lambda updates, indices, **_: gpu_scatter.obstacle(updates.dtype),
            _scatter_wins,
        ),
        "tpu": Kernel(
            functools.partial(_scatter_kernel, tpu_scatter.scatter_add),
            lambda updates, indices, **_: tpu_scatter.obstacle(updates.dtype),
        ),
    },
)
