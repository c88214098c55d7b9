"""Sums and prefix sums along an axis, of a float64 array or a normalised double-float `Pair`.

The sums are trees, so that their errors grow with the logarithm of the number of terms.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._math.pairs import Pair, accumulate

Terms = TypeVar("Terms", Array, Pair)

# Each result adds up to _BLOCK terms to the sum of the blocks before its own. A larger block means
# more additions, and a smaller one more sums in memory. On a CPU, 4 and 16 were no faster.
_BLOCK = 8
# On a GPU, neighbouring results along the last axis share their loads, so a longer block pays. On
# an H200, 32 took twice as long.
_LINE_BLOCK = 16
# Up to this many terms fit a cache, and use a method with more passes that compiles faster.
_FEW = 2**14


def _add(a: Terms, b: Terms) -> Terms:
    return accumulate(a, b) if isinstance(a, Pair) else a + b


def _shape(terms: Terms) -> tuple:
    return jax.tree.leaves(terms)[0].shape


def _padded(terms: Terms, axis: int, before: Any, after: Any) -> Terms:
    """The terms with zeros at each end. A negative count removes terms."""
    widths = [(before, after, 0) if d == axis else (0, 0, 0) for d in range(len(_shape(terms)))]
    return jax.tree.map(lambda x: lax.pad(x, x.dtype.type(0), widths), terms)


def _sliced(terms: Terms, axis: int, start: Any, stop: Any) -> Terms:
    return jax.tree.map(lambda x: lax.slice_in_dim(x, start, stop, axis=axis), terms)


def _kept(where: Array, terms: Terms) -> Terms:
    return jax.tree.map(lambda x: jnp.where(where, x, 0), terms)


def _places(terms: Terms, axis: int) -> Array:
    """The index along `axis`, in a shape that broadcasts with the terms."""
    shape = [n if d == axis else 1 for d, n in enumerate(_shape(terms))]
    return lax.broadcasted_iota(np.int32, shape, axis)


def _are_many(terms: Terms, axis: int) -> bool:
    """Whether to shorten the axis before summing along it, which needs a static length."""
    length, size = _shape(terms)[axis], math.prod(_shape(terms))
    if export.is_symbolic_dim(length) or length <= 1:
        return False
    return export.is_symbolic_dim(size) or size > _FEW


def _by_doubling(terms: Pair, axis: int) -> Pair:
    """A Hillis-Steele scan: one pass for each bit of the length, which may be symbolic."""
    length = _shape(terms)[axis]

    def step(state: tuple[Array, Pair]) -> tuple[Array, Pair]:
        reach, sums = state
        earlier = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, length - reach, length, axis),
            _padded(sums, axis, length, 0),
        )
        return reach + jnp.minimum(reach, length - reach), accumulate(earlier, sums)

    return lax.while_loop(lambda state: state[0] < length, step, (jnp.int32(1), terms))[1]


def running_sum(
    terms: Terms, axis: int, store: Callable[[Any], Any], reverse: bool = False
) -> Terms:
    """A blocked prefix sum. It reads the terms twice, and stores only the sums of the blocks.

    The last step is elementwise, so it can fuse with what uses the result. `store` is applied to
    the terms and to the result, for a caller who would rather have them in memory.
    """
    if reverse:
        flipped = functools.partial(jax.tree.map, lambda x: lax.rev(x, (axis,)))
        return flipped(running_sum(flipped(terms), axis, store))
    shape, length = _shape(terms), _shape(terms)[axis]
    if not _are_many(terms, axis):
        return _by_doubling(terms, axis) if isinstance(terms, Pair) else lax.cumsum(terms, axis)

    def reshaped(terms: Terms, *lengths: int) -> Terms:
        return jax.tree.map(lambda x: x.reshape(*shape[:axis], *lengths, *shape[axis + 1 :]), terms)

    width = min(_BLOCK, length)
    count = -(-length // width)
    blocks = reshaped(store(_padded(terms, axis, 0, count * width - length)), count, width)
    columns = [_sliced(blocks, axis + 1, k, k + 1) for k in range(width)]
    places = _places(blocks, axis + 1)
    sums = functools.reduce(_add, (_kept(places >= k, x) for k, x in enumerate(columns)))
    if count > 1:  # Otherwise XLA would spend seconds on the running sum of a constant.
        # Without the barriers, XLA may compute the sums of the blocks again for each use.
        totals = lax.optimization_barrier(reshaped(functools.reduce(_add, columns), count))
        before = lax.optimization_barrier(running_sum(_padded(totals, axis, 1, -1), axis, store))
        sums = _add(reshaped(before, count, 1), sums)
    return _sliced(reshaped(store(sums), count * width), axis, 0, length)


def running_sum_on_gpu(terms: Array, axis: int, reverse: bool) -> Array:
    """`running_sum` of float64 terms, in a form that is faster on a GPU along a long last axis.

    It neither flips the terms nor leaves the sums in blocks. Either would keep XLA from seeing that
    neighbouring results load the same terms.
    """
    *lines, length = terms.shape
    if axis < len(lines) or not _are_many(terms, axis) or length < _LINE_BLOCK**2:
        return running_sum(terms, axis, lambda x: x, reverse)
    count = -(-length // _LINE_BLOCK)
    padded = _padded(terms, axis, 0, count * _LINE_BLOCK - length)
    blocks = padded.reshape(*lines, count, _LINE_BLOCK)

    def spread(of_blocks: Array) -> Array:
        return jnp.broadcast_to(of_blocks[..., None], blocks.shape).reshape(padded.shape)

    totals = lax.optimization_barrier(blocks.sum(-1))
    reached = lax.optimization_barrier(running_sum_on_gpu(totals, axis, reverse))
    before = _padded(reached, axis, *((-1, 1) if reverse else (1, -1)))
    places = lax.broadcasted_iota(np.uint32, padded.shape, axis) % _LINE_BLOCK
    parts = [
        jnp.where(places <= k if reverse else places >= k, spread(blocks[..., k]), 0)
        for k in range(_LINE_BLOCK)
    ]
    sums = spread(before) + functools.reduce(jnp.add, parts[::-1] if reverse else parts)
    # A thread computes four neighbouring results. Fused with this slice, those would straddle
    # blocks and share no loads, which is slower than storing the sums.
    if length % 4:
        sums = lax.optimization_barrier(sums)
    return _sliced(sums, axis, 0, length)


def total(terms: Pair, axis: int) -> Pair:
    """The sum, with `axis` left at length 1. XLA's reduction would add pairs sequentially."""
    length = _shape(terms)[axis]
    if not _are_many(terms, axis):
        return _sliced(_by_doubling(_padded(terms, axis, 1, 0), axis), axis, length, length + 1)
    terms, half = _padded(terms, axis, 0, length % 2), -(-length // 2)
    terms = accumulate(*(_sliced(terms, axis, start, start + half) for start in (0, half)))
    # Fused with one another, the steps would take long to compile.
    return terms if half == 1 else total(lax.optimization_barrier(terms), axis)
