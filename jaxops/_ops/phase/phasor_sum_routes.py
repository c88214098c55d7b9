"""How `phasor_sum_p` is computed, on one device and on a mesh."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops._core.labels import Labelled, Partition, SharedWork, spec_of
from jaxops._core.lowering import Kernel, Routes
from jaxops._core.partitioner import Labels, Shards
from jaxops._core.primitive import Rule
from jaxops._core.target import Target
from jaxops._kernels.cpu import fourier_blocking
from jaxops._kernels.cpu import fourier_sum as cpu
from jaxops._kernels.cpu.tasks.launch import prepare
from jaxops._kernels.gpu import fourier_sum as gpu
from jaxops._math.dot_turns import IN_FLOAT64, Parts, fits_float64, in_integers
from jaxops._math.fourier_sum import fourier_sum

_CPU_TILE, _ACCELERATOR_TILE = 2**19, 2**23
"""About how many phases the XLA route stores at a time."""

_FEW_TERMS = 4096
"""A sum of fewer terms is not worth compiling both the float64 and the integer method."""
_FEW_TERMS_ON_CUDA = 2**23
"""With fewer terms, the integer method is as fast on a GPU, and avoids a branch's host sync."""


def result_shape(c: Any, *parts: Any) -> tuple:
    return (
        *lax.broadcast_shapes(c.shape[:-1], *(x.shape[:-2] for x in parts)),
        parts[-1].shape[-2],
    )


def _compute(
    function: Callable[..., Array],
    target: Target,
    c: Array,
    *parts: Array,
    x_parts: int,
) -> Array:
    """Runs ``function(target, c, x, freq)`` with one axis for the batch, and one for channels."""
    *leading, _ = shape = result_shape(c, *parts)
    points, dimensions = parts[0].shape[-2:]
    if 0 in (*shape, points, dimensions):
        return jnp.broadcast_to(c.sum(-1, keepdims=True), shape)
    own = lax.broadcast_shapes(*(x.shape[:-2] for x in parts))
    order = [*sorted(range(len(own)), key=lambda axis: own[axis] == 1), len(own)]
    batch, channels = math.prod(own), math.prod(n for n, k in zip(leading, own) if k == 1)
    c = jnp.broadcast_to(c, (*leading, points)).transpose(order).reshape(batch, channels, points)
    flat = [jnp.broadcast_to(x, (*own, *x.shape[-2:])).reshape(batch, *x.shape[-2:]) for x in parts]
    sums = function(target, c, flat[:x_parts], flat[x_parts:])
    return sums.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _by_best_method(
    function: Callable[..., Array], target: Target, c: Array, x: Parts, freq: Parts
) -> Array:
    """Chooses float64 or integer phases at run time, as float64 is too coarse for some values."""

    def by_integers(**options: int) -> Array:
        method = in_integers(x, freq, np.finfo(c.dtype).dtype, target.multiply, **options)
        return _nan_unless_finite(freq, function(method, _nan_unless_finite(x, c), x, freq))

    terms = c.shape[0] * c.shape[2] * freq[0].shape[1]
    few = _FEW_TERMS_ON_CUDA if target.platform == "cuda" else _FEW_TERMS
    if not (target.fast_float64 and c.dtype == np.complex64 and terms >= few):
        return by_integers()
    # The integer branch is seldom taken, so it is a rolled loop, which compiles faster.
    return lax.cond(
        fits_float64(x, freq),
        functools.partial(function, IN_FLOAT64, c, x, freq),
        functools.partial(by_integers, unrolled=1),
    )


def _nan_unless_finite(parts: Parts, values: Array) -> Array:
    """Sets `values` to NaN where a factor is not finite, since an integer phase cannot be NaN."""
    finite = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all(-1) for x in parts))
    return jnp.where(finite[:, None], values, complex(np.nan, np.nan))


def _xla(target: Target, *operands: Array, x_parts: int) -> Array:
    terms = _CPU_TILE if target.platform == "cpu" else _ACCELERATOR_TILE
    function = functools.partial(_by_best_method, functools.partial(fourier_sum, terms, target.pin))
    return _compute(function, target, *operands, x_parts=x_parts)


def _too_many_dimensions(most: int, c: Array, *parts: Array, x_parts: int) -> str | None:
    dimensions = parts[0].shape[-1]
    return (
        f"the kernel takes up to {most} dimensions; got {dimensions}" if dimensions > most else None
    )


def _gpu_obstacle(c: Array, *parts: Array, x_parts: int) -> str | None:
    if c.dtype != np.complex64:
        return f"there is no kernel for {c.dtype}"
    return _too_many_dimensions(gpu.MOST_DIMENSIONS, c, *parts, x_parts=x_parts)


def _wins_on_cpu(target: Target, c: Array, *parts: Array, x_parts: int) -> bool:
    """For complex64, XLA computes the phases by a matmul, which was faster from 96 dimensions."""
    return parts[0].shape[-1] <= 64 or c.dtype != np.complex64


def _wins_on_gpu(*operands: Any, **params: Any) -> bool:
    """The kernel always wins: XLA stores each tile of sines, and fuses with no neighbour either."""
    return True


def _labels(avals_in: Any, avals_out: Any, *, x_parts: int, **_: Any) -> Labels:
    """The coordinate axis ``D`` is never sharded, so it gets a label that no other axis shares."""
    batch = range(avals_in[0].ndim - 1)
    kinds = ["points"] * x_parts + ["frequencies"] * (len(avals_in) - 1 - x_parts)
    parts = [[*batch, kind, object()] for kind in kinds]
    return [[*batch, "points"], *parts, [*batch, "frequencies"]]


def _labelled(avals: Sequence[ShapedArray], x_parts: int) -> list[Labelled]:
    """The labelled operands and then the result, without the coordinate axis ``D``."""
    rank = avals[0].ndim
    labels = _labels(avals[:-1], avals[-1:], x_parts=x_parts)
    return [(aval, own[:rank]) for aval, own in zip(avals, labels)]


def result_sharding(avals: Sequence[ShapedArray], x_parts: int) -> NamedSharding:
    """The result is sharded like the operands' leading axes, and then like the frequencies."""
    *operands, result = _labelled(
        [*avals, ShapedArray(result_shape(*avals), np.complex64)], x_parts
    )
    leading = [(aval, own[:-1]) for aval, own in operands]
    return Partition([*leading, *operands[1 + x_parts :]]).sharding(*result)


def _per_shard(
    local: Rule, avals_in: Any, avals_out: Any, *, x_parts: int, **params: Any
) -> Shards:
    *operands, result = _labelled([*avals_in, *avals_out], x_parts)
    work = SharedWork.cheapest("sum", operands, result)

    def on_shard(*arrays: Array) -> Array:
        return work.combine(local(*arrays, x_parts=x_parts, **params))[0]

    return Shards(on_shard, [spec_of(work.layout(*x)) for x in operands], spec_of(work.result))


ROUTES = Routes(
    "phasor_sum",
    _xla,
    _per_shard,
    {
        "cpu": Kernel(
            functools.partial(_compute, cpu.fourier_sum),
            functools.partial(_too_many_dimensions, fourier_blocking.MOST_DIMENSIONS),
            _wins_on_cpu,
            prepare,
        ),
        "gpu": Kernel(
            functools.partial(_compute, functools.partial(_by_best_method, gpu.fourier_sum)),
            _gpu_obstacle,
            _wins_on_gpu,
        ),
    },
    _labels,
)
