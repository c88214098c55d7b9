"""π and ln 2 as high-precision fractions, their splitting into floats, and Horner's scheme."""

import math
from collections.abc import Sequence
from fractions import Fraction

from jax import Array


def _odd_series(n: int, sign: int, bits: int = 300) -> Fraction:
    """``atan(1/n)`` for ``sign=-1`` and ``atanh(1/n)`` for ``sign=1``, to all but 10 of `bits`."""
    one, terms = 1 << bits, range(bits // 3)
    return Fraction(sum(sign**k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in terms), one)


def pi(bits: int = 300) -> Fraction:
    """π, accurate to ``bits - 15`` bits."""
    return 16 * _odd_series(5, -1, bits) - 4 * _odd_series(239, -1, bits)


PI = pi()
LN2 = 2 * _odd_series(3, 1)


def pieces(value: Fraction, widths: Sequence[int]) -> list[float]:
    """Splits `value` into floats of `widths` significant bits, each nearest to the remainder."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        piece = round(value / unit) * unit
        result.append(float(piece))
        value -= piece
    return result


def horner(x: Array, coefficients: Sequence[float]) -> Array:
    """The polynomial with these coefficients, the constant one first."""
    *rest, second, leading = (x.dtype.type(c) for c in coefficients)
    total = x * leading + second
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total
