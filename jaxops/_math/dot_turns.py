"""The fraction of a turn in the dot product of a point and a frequency, and its sin and cos.

A fraction is a signed word that counts ``2**-32`` turns, or ``2**-64`` for float64. Whole turns
then drop out by overflow.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.constants import PI, horner
from jaxops._math.turns import Number, decompose, fraction, total, word_width
from jaxops._math.words import Multiply, bits, signed

Result = TypeVar("Result")

# sin(π/2 * w) / w as a polynomial in w**2, through its values at Chebyshev points. The error of
# the sine is below 1e-8 before rounding.
_SINE = (
    np.polynomial.Chebyshev.interpolate(lambda s: np.sin(np.pi / 2 * s**0.5) / s**0.5, 4, [0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef
)


class Factors(NamedTuple):
    """Points and frequencies in the form that one way to multiply them needs.

    Attributes:
        x: for each point, a row of `K` numbers: ``(batch, N, K)``.
        freq: the same for each frequency: ``(batch, M, K)``.
        turns: ``turns(x, freq)`` is the fraction, from the `K` numbers of each, which broadcast.
    """

    x: Array
    freq: Array
    turns: Callable[[Any, Any], Array]


def _is_many(numbers: Any, most: int) -> bool:
    """Whether the numbers are along an array's first axis, which is too long to unroll."""
    return isinstance(numbers, Array) and not (isinstance(n := numbers.shape[0], int) and n <= most)


def _whole_bits(dimensions: int) -> int:
    """How many of a float64's bits may count whole turns, for a total error of 2**-26 turns."""
    return 27 - (dimensions - 1).bit_length()


def _turns_in_float64(x: Any, freq: Any) -> Array:
    # This offset fixes the exponent of the sum, so the fraction is in the last bits of its word.
    whole = _whole_bits(len(x))
    offset: Any = np.float64(1.5 * 2**whole)
    if _is_many(x, 8):
        shifted = offset + jnp.einsum("k...,k...->...", x, freq)
    else:
        shifted = functools.reduce(operator.add, map(operator.mul, x, freq), offset)
    return signed(bits(shifted).astype(np.uint32) << max(whole - 20, 0))


def _turns_in_integers(multiply: Multiply, most: int, x: Any, freq: Any) -> Array:
    def product(first: Any) -> Array:
        a, b = (Number(*(side[first + k] for k in range(3))) for side in (x, freq))
        return signed(fraction(a, b, multiply))

    if not _is_many(x, most):
        return functools.reduce(operator.add, map(product, range(0, len(x), 3)))
    zeros = jnp.zeros(lax.broadcast_shapes(x.shape[1:], freq.shape[1:]), x.dtype)
    return lax.fori_loop(0, x.shape[0] // 3, lambda i, sum: sum + product(3 * i), signed(zeros))


def _as_integers(x: Sequence[Array], freq: Sequence[Array], width: int) -> list[Array]:
    """A sign, a magnitude and an exponent, for each dimension and each pair of parts."""

    def row(parts: Sequence[Array]) -> Array:
        fields = [
            jnp.stack(jnp.broadcast_arrays(*decompose(part, width)), axis=-1) for part in parts
        ]
        joined = jnp.concatenate(fields, axis=2)
        return joined.reshape(*joined.shape[:2], 3 * joined.shape[2])

    return list(map(row, zip(*itertools.product(x, freq))))


def with_factors(
    function: Callable[[Factors], Result],
    x: Sequence[Array],
    freq: Sequence[Array],
    dtype: np.dtype,
    multiply: Multiply,
    try_float64: bool,
) -> Result:
    """`function` of the cheapest `Factors` that are exact enough for results of the real `dtype`.

    The parts of `x` are ``(batch, N, D)``, and those of `freq` are ``(batch, M, D)``. Integers
    serve products of any size. float64 takes a tenth of the work, but has room for only so many
    whole turns, so the choice is made when the program runs.
    """
    width, dimensions = word_width(dtype, *x, *freq), x[0].shape[2]
    try_float64 = try_float64 and dtype == np.float32 and _whole_bits(dimensions) >= 20

    def in_integers() -> Result:
        # Where integers are seldom needed, a loop is quicker to compile.
        turns = functools.partial(_turns_in_integers, multiply, 3 if try_float64 else 36)
        points, frequencies = _as_integers(x, freq, width)
        return function(Factors(points, frequencies, turns))

    if not try_float64:
        return in_integers()
    points, frequencies = total(x, np.float64), total(freq, np.float64)
    largest = (abs(points).max(1) * abs(frequencies).max(1)).sum(-1)
    fits = (largest < 0.99 * 2 ** (_whole_bits(dimensions) - 1)).all()
    return lax.cond(
        fits, lambda: function(Factors(points, frequencies, _turns_in_float64)), in_integers
    )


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
