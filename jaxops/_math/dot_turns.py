"""Range reduction of the phase ``x · freq`` modulo one turn, and its sin and cos.

The reduced phase, or *fraction*, is a signed fixed-point word in units of ``2**-32`` turns, or
``2**-64`` for float64. Whole turns then drop out by integer overflow.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.constants import PI, horner
from jaxops._math.pins import unpinned
from jaxops._math.turns import (
    Number,
    decompose,
    first_places,
    fraction,
    fractions_of_products,
    short_parts,
    total,
    word_width,
)
from jaxops._math.words import Multiply, bits, from_bits, multiply_by_half_words, signed

Parts = Sequence[Array]
"""Arrays of one shape that add up to the points, or to the frequencies."""

# sin(π/2 * w) / w as a polynomial in w**2, through its values at Chebyshev points. The error of
# the sine is below 1e-8 before rounding.
_SINE: list[Any] = list(
    np.polynomial.Chebyshev.interpolate(lambda s: np.sin(np.pi / 2 * s**0.5) / s**0.5, 4, [0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef
)
# cos(π/2 * w) likewise, exact at 0 and 1. It is a minimax fit by linear programming, to 6.1e-8,
# with each coefficient rounded to float32 before the next was fitted.
_COSINE = [1, -1.2336987, 0.25365204, -0.020811569, 0.00085825846]
# For float64, the Taylor series of both. The first term that is left out is below 2e-18.
_SERIES = [float((-1) ** (k // 2) * (PI / 2) ** k / math.factorial(k)) for k in range(23)]


class Method(NamedTuple):
    """An algorithm for the reduced phase: an encoding of each operand, and their product.

    Attributes:
        of_points: makes a row of `K` numbers of each point, from parts of the shape ``(..., D)``.
        of_frequencies: the same for the frequencies.
        turns: ``turns(x, freq)`` is the fraction, from the `K` numbers of each, which broadcast.
    """

    of_points: Callable[[Parts], Array]
    of_frequencies: Callable[[Parts], Array]
    turns: Callable[[Any, Any], Array]


def _is_many(numbers: Any, most: int) -> bool:
    """Whether the numbers are along an array's first axis, which is too long to unroll."""
    return isinstance(numbers, Array) and not (isinstance(n := numbers.shape[0], int) and n <= most)


def _whole_bits(dimensions: int) -> int:
    """How many of a float64's bits may count whole turns, so that the error is 2**-26 turns.

    Beyond 128 dimensions, each dimension's product rounds to the last place of the word.
    """
    return max(20, 27 - (dimensions - 1).bit_length())


def _offset(dimensions: int) -> Any:
    """A constant that fixes a sum's exponent, which puts the fraction in the sum's low bits."""
    return np.float64(1.5 * 2 ** _whole_bits(dimensions))


def _last_bits(word: Array, dimensions: int) -> Array:
    return signed((word << (_whole_bits(dimensions) - 20)).astype(np.uint32))


def _turns_in_float64(x: Any, freq: Any) -> Array:
    offset = _offset(len(x))
    if _is_many(x, 8):
        # Beyond 64 dimensions the shift below is 0, and on a GPU the bits must change in some other
        # way before their low half is taken (see `bits`). The offset's low half is 0, so the two
        # negations cancel there.
        word = -bits(offset - jnp.einsum("k...,k...->...", x, freq))
    else:
        word = bits(functools.reduce(operator.add, map(operator.mul, x, freq), offset))
    return _last_bits(word, len(x))


def _turns_in_integers(multiply: Multiply, most: int, x: Any, freq: Any) -> Array:
    def product(first: Any) -> Array:
        a, b = (Number(*(side[first + k] for k in range(3))) for side in (x, freq))
        return signed(fraction(a, b, multiply))

    if not _is_many(x, most):
        return functools.reduce(operator.add, map(product, range(0, len(x), 3)))
    zeros = jnp.zeros(lax.broadcast_shapes(x.shape[1:], freq.shape[1:]), x.dtype)
    return lax.fori_loop(0, x.shape[0] // 3, lambda i, sum: sum + product(3 * i), signed(zeros))


def _as_integers(width: int, chosen: Sequence[int], parts: Parts) -> Array:
    """A sign, a magnitude and an exponent, for each dimension of each chosen part."""
    fields = [jnp.stack(jnp.broadcast_arrays(*decompose(parts[i], width)), -1) for i in chosen]
    joined = jnp.concatenate(fields, axis=-2)
    return joined.reshape(*joined.shape[:-2], 3 * joined.shape[-2])


def in_integers(
    x: Parts, freq: Parts, dtype: np.dtype, multiply: Multiply, unrolled: int = 12
) -> Method:
    """The method for finite products of any size, and results of the real `dtype`.

    Each part of a point is multiplied by each part of a frequency. If that makes more than
    `unrolled` products, they are computed in a loop.
    """
    rows = functools.partial(_as_integers, word_width(dtype, *x, *freq))
    of_x, of_freq = zip(*itertools.product(range(len(x)), range(len(freq))))
    return Method(
        functools.partial(rows, of_x),
        functools.partial(rows, of_freq),
        functools.partial(_turns_in_integers, multiply, 3 * unrolled),
    )


_in_float64 = functools.partial(total, dtype=np.float64)
IN_FLOAT64 = Method(_in_float64, _in_float64, _turns_in_float64)
"""The method for float32 results where `fits_float64`. It has a tenth of the instructions."""


class Steps(NamedTuple):
    """An algorithm for the reduced phase that adds one dimension at a time, for the CPU kernel.

    Attributes:
        numbers: makes a few numbers from the parts of one coordinate.
        start: the first value of a running sum.
        add: ``add(sum, x, freq)`` adds a product to the running sum, from the numbers of its
            factors.
        turns: the fraction, from the last value.
    """

    numbers: Callable[[Parts], list[Array]]
    start: Any
    add: Callable[[Array, Any, Any], Array]
    turns: Callable[[Array], Array]


@functools.cache
def steps_in_float64(dimensions: int) -> Steps:
    """`IN_FLOAT64`, for sums of products that `has_room` accepts."""
    return Steps(
        lambda parts: [_in_float64(parts)],
        _offset(dimensions),
        lambda sum, x, freq: sum + x[0] * freq[0],
        lambda sum: _last_bits(bits(sum), dimensions),
    )


def _add_in_integers(sum: Array, x: Any, freq: Any) -> Array:
    numbers = ([Number(*side[k : k + 3]) for k in range(0, len(side), 3)] for side in (x, freq))
    products = (fraction(a, b, multiply_by_half_words) for a, b in itertools.product(*numbers))
    return functools.reduce(operator.add, products, sum)


_STEPS_IN_INTEGERS = Steps(
    lambda parts: [x for part in parts for x in jnp.broadcast_arrays(*decompose(part, 64))],
    np.uint64(0),
    _add_in_integers,
    signed,
)
_STEPS_IN_EXACT_PRODUCTS = Steps(
    lambda parts: list(short_parts(parts, flushed=0)),
    np.float64(-0.0),
    lambda sum, x, freq: functools.reduce(
        operator.add, fractions_of_products(x, freq, unpinned), sum
    ),
    lambda sum: signed(first_places(sum)),
)


def steps_of_any(x: Parts, freq: Parts, dtype: np.dtype) -> Steps:
    """The steps for finite products of any size, and results of the real `dtype`.

    Where a word of 32 bits will do, exact products in float64 are cheaper than integers.
    """
    is_narrow = word_width(dtype, *x, *freq) == 32
    return _STEPS_IN_EXACT_PRODUCTS if is_narrow else _STEPS_IN_INTEGERS


def _largest(parts: Parts) -> Array:
    """A bound on each dimension of the ``(batch, count, D)`` parts. NaN propagates."""

    def larger(a: Array, b: Array) -> Array:
        return jnp.maximum(abs(a), abs(b))  # A CPU would store the result of a separate `abs`.

    def of(part: Array) -> Array:
        batch, count, dimensions = part.shape
        # Rows that hold many points fill the vector registers.
        rows = jnp.pad(part.astype(np.float32), [(0, 0), (0, -count % 64), (0, 0)])
        row = lax.reduce(rows.reshape(batch, -1, 64 * dimensions), np.float32(0), larger, [1])
        return lax.reduce(row.reshape(batch, 64, dimensions), np.float32(0), larger, [1])

    return functools.reduce(operator.add, (abs(of(part)) for part in parts))


def largest_product(x: Array, freq: Array) -> Array:
    """A bound on a product, from float32 bounds on its factors.

    XLA may flush a subnormal float32 as it converts it, which matters only beside a huge factor.
    So each factor counts as at least 2**-72, and one that is flushed loses under 2**-28 turns.
    """
    least = np.float32(2.0**-72)
    return (x + least) * (freq + least)


def has_room(largest: Array, dimensions: int) -> Array:
    """Whether float64 has enough bits for the whole turns of a phase this large. False for NaN."""
    return bits(largest) < bits(jnp.float32(0.99 * 2 ** (_whole_bits(dimensions) - 1)))


def fits_float64(x: Parts, freq: Parts) -> Array:
    """Whether `has_room` for every phase of these parts."""
    return has_room(largest_product(_largest(x), _largest(freq)).sum(-1), x[0].shape[-1]).all()


def radians(turns: Array, dtype: Any) -> Array:
    """The angle, between -π and π."""
    return turns.astype(dtype) * np.dtype(dtype).type(PI / 2 ** (8 * turns.dtype.itemsize - 1))


def _sine_from_top(turns: Array) -> Array:
    """The sine of the angle that is a quarter of a turn less than `turns`, from one polynomial."""
    w = (abs(turns) - np.int32(2**30)).astype(np.float32) * np.float32(2.0**-30)
    return w * horner(w * w, _SINE)


def cos_and_sin(turns: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Both within 3e-7, or 1e-15 in float64. They share no work, so each fuses separately."""
    if dtype == np.float64:
        return lax.cos(radians(turns, dtype)), lax.sin(radians(turns, dtype))
    turns = (turns >> (8 * turns.dtype.itemsize - 32)).astype(np.int32)
    return _sine_from_top(turns + np.int32(-(2**31))), _sine_from_top(turns + np.int32(2**30))


def cos_and_sin_together(turns: Array) -> tuple[Array, Array]:
    """Like `cos_and_sin`, in floats as wide as `turns`, and from one reduction to half a turn."""
    width, real = 8 * turns.dtype.itemsize, np.dtype(f"f{turns.dtype.itemsize}")
    cosine, sine = (_COSINE, _SINE) if width == 32 else (_SERIES[::2], _SERIES[1::2])
    # The other half of the turn negates both.
    sign = (turns + 2 ** (width - 2)).astype(f"u{real.itemsize}") >> (width - 1) << (width - 1)
    w = from_bits(bits((turns + turns).astype(real) * 2.0 ** (1 - width)) ^ sign)
    square = w * w
    return from_bits(bits(horner(square, cosine)) ^ sign), w * horner(square, sine)
