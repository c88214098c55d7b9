"""The XLA and kernel implementations of gather, and which one "auto" picks."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.target import Target
from jaxops._kernels.cpu import gather as cpu
from jaxops._kernels.cpu.tasks.launch import prepare
from jaxops._kernels.gpu import gather as gpu
from jaxops._kernels.tpu import gather as tpu
from jaxops._math.indexing import Extents, Lookup, Resolver
from jaxops._ops.indexing.sharding import slices as sharding
from jaxops._sums.choice import softmax_gathers_on_cpu

FEWEST_KERNEL_BYTES = 2**25
"""For a smaller result, the launch of a GPU kernel costs more than it saves."""
_FEWEST_BYTES_ON_CPU = 2**18


def _gather(
    back_end: str,
    target: Target,
    x: Array,
    indices: Array,
    *,
    axis: int,
    batch_dims: int,
    mode: str,
    fill: Any,
    wrap_negative_indices: bool = True,
    **_: Any,
) -> Array:
    resolve = Resolver(x.shape[axis], mode, wrap_negative_indices)
    lookup = Lookup(resolve(indices), resolve.size, axis, batch_dims)
    shape, extents = lookup.rows_shape(x.shape), lookup.extents(x.shape)
    if back_end == "cpu":
        return cpu.gather(target, x, *resolve.for_kernel(indices), extents, fill.value).reshape(
            shape
        )
    if back_end == "gpu":
        return gpu.gather(x, *resolve.for_kernel(indices), extents, fill.value).reshape(shape)
    if back_end == "tpu":
        return tpu.gather(x, lookup.positions, extents, fill.value).reshape(shape)
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    if mode != "fill":
        return lookup.take(x)
    if indices.dtype == lookup.positions.dtype:  # With one select fewer, XLA keeps it all fused.
        counted = jnp.where(indices < 0, indices + lookup.size, indices)
        lookup = lookup._replace(positions=counted if wrap_negative_indices else indices)
    inside = (lookup.positions >= 0) & (lookup.positions < lookup.size)
    return jnp.where(lookup.spread(inside, shape), lookup.take(x), fill.value)


def _cpu_wins(
    target: Target, x: Array, indices: Array, *, axis: int, batch_dims: int, op: str = "", **_: Any
) -> bool:
    batch, outer, _, count, width = Extents.of(x.shape, indices.shape, axis, batch_dims)
    # The overhead of each row is about the cost of copying 16 more bytes.
    work = batch * outer * count * (width * x.dtype.itemsize + 16)
    is_of_softmax = op == "segment_softmax" and softmax_gathers_on_cpu(count, width)
    return is_of_softmax or (target.alone and work >= _FEWEST_BYTES_ON_CPU)


def _gpu_wins(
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
    # Inside a larger program, XLA can fuse a gather of rows with their sum, which saves more than
    # the kernel does.
    return target.alone and row % 16 == 0 and row >= 128


def _obstacle(x: Array, indices: Array, **_: Any) -> str | None:
    return gpu.obstacle(x.dtype)


GATHER = Routes(
    "gather",
    functools.partial(_gather, "xla"),
    sharding.gather_per_shard,
    {
        "cpu": Kernel(functools.partial(_gather, "cpu"), _obstacle, _cpu_wins, prepare),
        "gpu": Kernel(functools.partial(_gather, "gpu"), _obstacle, _gpu_wins),
        "tpu": Kernel(functools.partial(_gather, "tpu"), lambda x, *_, **__: tpu.obstacle(x.dtype)),
    },
)
