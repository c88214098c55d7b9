"""The routes of gather."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.target import Target
from jaxops._kernels.gpu import gather as gpu
from jaxops._kernels.gpu.access import Resolve
from jaxops._kernels.tpu import gather as tpu
from jaxops._math.indexing import Extents, Lookup, to_positions
from jaxops._ops.indexing.sharding import slices as sharding

FEWEST_KERNEL_BYTES = 2**25
"""For a smaller result, the launch of a kernel costs more than it saves."""


def resolver(size: Any, *, mode: str, wrap_negative_indices: bool = True, **_: Any) -> Resolve:
    """The function from indices to positions, for a primitive with these parameters."""
    return functools.partial(
        to_positions, size=size, mode=mode, wrap_negative=wrap_negative_indices
    )


def lookup_of(indices: Array, size: Any, **params: Any) -> Lookup:
    return Lookup(resolver(size, **params)(indices), size, params["axis"], params["batch_dims"])


def for_kernel(indices: Array, size: int, **params: Any) -> tuple[Array, Resolve]:
    """Indices that a GPU kernel can load, and what it must do to each."""
    resolve = resolver(size, **params)
    return (indices, resolve) if indices.dtype == np.int32 else (resolve(indices), lambda x: x)


def in_lax(x: Array, indices: Array, fill: Any, **params: Any) -> Array:
    """The rows at the indices, and the value `fill` for those that the mode drops."""
    lookup = lookup_of(indices, x.shape[params["axis"]], **params)
    shape = lookup.rows_shape(x.shape)
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    if params["mode"] != "fill":
        return lookup.take(x)
    if indices.dtype == lookup.positions.dtype:  # With one select fewer, XLA keeps it all fused.
        wraps = params.get("wrap_negative_indices", True)
        counted = jnp.where(indices < 0, indices + lookup.size, indices) if wraps else indices
        lookup = lookup._replace(positions=counted)
    inside = (lookup.positions >= 0) & (lookup.positions < lookup.size)
    return jnp.where(lookup.spread(inside, shape), lookup.take(x), fill)


def _on_gpu(target: Target, x: Array, indices: Array, *, fill: Any, **params: Any) -> Array:
    lookup = lookup_of(indices, x.shape[params["axis"]], **params)
    loadable = for_kernel(indices, lookup.size, **params)
    rows = gpu.gather(x, *loadable, lookup.extents(x.shape), fill.value)
    return rows.reshape(lookup.rows_shape(x.shape))


def _on_tpu(target: Target, x: Array, indices: Array, *, fill: Any, **params: Any) -> Array:
    lookup = lookup_of(indices, x.shape[params["axis"]], **params)
    rows = tpu.gather(x, lookup.positions, lookup.extents(x.shape), fill.value)
    return rows.reshape(lookup.rows_shape(x.shape))


def _kernel_wins(
    target: Target, x: Array, indices: Array, *, axis: int, batch_dims: int, **_: Any
) -> bool:
    batch, outer, size, count, width = extents = Extents.of(
        x.shape, indices.shape, axis, batch_dims
    )
    row = width * x.dtype.itemsize
    if batch * outer * count * row < FEWEST_KERNEL_BYTES:
        return False
    if gpu.is_staged(extents, x.dtype.itemsize):
        return target.alone or 1024 <= size <= count
    # For rows, the kernel gains less than a fusion with their sum would save.
    return target.alone and row % 16 == 0 and row >= 128


GATHER = Routes(
    "gather",
    lambda target, x, indices, *, fill, **params: in_lax(x, indices, fill.value, **params),
    sharding.gather_per_shard,
    {
        "gpu": Kernel(_on_gpu, lambda x, indices, **_: gpu.obstacle(x.dtype), _kernel_wins),
        "tpu": Kernel(_on_tpu, lambda x, indices, **_: tpu.obstacle(x.dtype)),
    },
)
