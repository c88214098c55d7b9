"""The fraction of a turn in the dot product of a point and a frequency, and its sin and cos.

A fraction is a signed word that counts ``2**-32`` turns, or ``2**-64`` for float64. Whole turns
then drop out by overflow.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.constants import PI, horner
from jaxops._math.turns import Number, decompose, fraction, total, word_width
from jaxops._math.words import Multiply, bits, signed

Parts = Sequence[Array]
"""Arrays of one shape that add up to the points, or to the frequencies."""

# sin(π/2 * w) / w as a polynomial in w**2, through its values at Chebyshev points. The error of
# the sine is below 1e-8 before rounding.
_SINE = (
    np.polynomial.Chebyshev.interpolate(lambda s: np.sin(np.pi / 2 * s**0.5) / s**0.5, 4, [0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef
)


class Method(NamedTuple):
    """A way to find the fraction.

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

    Beyond 128 dimensions each rounds to the last place of the word.
    """
    return max(20, 27 - (dimensions - 1).bit_length())


def _turns_in_float64(x: Any, freq: Any) -> Array:
    # This offset fixes the exponent of the sum, so the fraction is in the last bits of its word.
    whole = _whole_bits(len(x))
    offset: Any = np.float64(1.5 * 2**whole)
    if _is_many(x, 8):
        # Beyond 64 dimensions the shift below is 0, and `bits` asks for some other change. The
        # offset's low half is 0, so the two negations cancel there.
        word = -bits(offset - jnp.einsum("k...,k...->...", x, freq))
    else:
        word = bits(functools.reduce(operator.add, map(operator.mul, x, freq), offset))
    return signed((word << (whole - 20)).astype(np.uint32))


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
    `unrolled` products, they are a loop.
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


def _largest(parts: Parts) -> Array:
    """A bound on each dimension of the ``(batch, count, D)`` parts. It passes a NaN on."""

    def larger(a: Array, b: Array) -> Array:
        return jnp.maximum(abs(a), abs(b))  # A CPU would store the result of a separate `abs`.

    def of(part: Array) -> Array:
        batch, count, dimensions = part.shape
        # Rows that hold many points fill the vector registers.
        rows = jnp.pad(part.astype(np.float32), [(0, 0), (0, -count % 64), (0, 0)])
        row = lax.reduce(rows.reshape(batch, -1, 64 * dimensions), np.float32(0), larger, [1])
        return lax.reduce(row.reshape(batch, 64, dimensions), np.float32(0), larger, [1])

    return functools.reduce(operator.add, (abs(of(part)) for part in parts))


def fits_float64(x: Parts, freq: Parts) -> Array:
    """Whether float64 has room for the whole turns of every product. Never if one is not finite.

    XLA may flush a subnormal float32 as it converts it, which matters only beside a huge factor.
    So each factor counts as at least 2**-72, and one that is flushed loses under 2**-28 turns.
    """
    whole = _whole_bits(x[0].shape[-1])
    least = np.float32(2.0**-72)
    largest = ((_largest(x) + least) * (_largest(freq) + least)).sum(-1)
    return (bits(largest) < bits(jnp.float32(0.99 * 2 ** (whole - 1)))).all()


def radians(turns: Array, dtype: Any) -> Array:
    """The angle, between -π and π."""
    return turns.astype(dtype) * np.dtype(dtype).type(PI / 2 ** (8 * turns.dtype.itemsize - 1))


def _sine_from_top(turns: Array) -> Array:
    """The sine of the angle that is a quarter of a turn less than `turns`, from one polynomial."""
    w = (abs(turns) - np.int32(2**30)).astype(np.float32) * np.float32(2.0**-30)
    return w * horner(w * w, list(_SINE))


def cos_and_sin(turns: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Both within 3e-7, or 1e-15 in float64. They share no work, so each fuses on its own."""
    if dtype == np.float64:
        return lax.cos(radians(turns, dtype)), lax.sin(radians(turns, dtype))
    turns = (turns >> (8 * turns.dtype.itemsize - 32)).astype(np.int32)
    return _sine_from_top(turns + np.int32(-(2**31))), _sine_from_top(turns + np.int32(2**30))
