"""sin and cos of every float32 in float64 arithmetic, for hardware where that is cheap.

This version takes two thirds of the instructions of `jaxops._math.sincos`, and leans less on the
integer unit. It too is right with or without a fused multiply-add. `of_any` is tuned for a GPU, and
`of_any_on_cpu` for a CPU.
"""

from collections.abc import Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.constants import PI, horner, pieces
from jaxops._math.pins import Pin, pinned
from jaxops._math.sincos import COS, turn
from jaxops._math.words import bits, from_bits


def _turns_in_a_radian(exponent: int, widths: Sequence[int]) -> list[float]:
    """1/2π for angles from ``2**exponent``, less the part that only adds whole turns to them.

    It is split into floats, or *pieces*, of these widths in bits. A piece of 29 bits has an exact
    product with a float32.
    """
    whole = Fraction(2) ** min(0, 23 - exponent)
    return pieces((1 / (2 * PI) + whole / 2) % whole - whole / 2, widths)


def _in_turns(coefficients: Sequence[float], lowest_power: int) -> list[float]:
    """The coefficients of an odd or even polynomial in radians, for an argument in turns."""
    return [c * float(2 * PI) ** (2 * k + lowest_power) for k, c in enumerate(coefficients)]


# Each range ends before the product with its third piece reaches 2**-5 turns. That product is then
# right to 2**-58 turns. It does not count towards the quadrant, so a reduced angle can reach 0.94.
_RANGES = (0, 58, 97)
_PIECES = list(zip(*(_turns_in_a_radian(exponent, (29, 29, 53)) for exponent in _RANGES)))
# Adding this constant rounds to quarter turns. The low bits of the sum count the quarters.
_QUARTERS = 1.5 * 2.0**50

# A fit like that in `sincos` with one term fewer, on [0, 0.94]. Its relative error, 2**-25.8, is
# affordable here, where only the last step rounds.
_SIN = _in_turns((1, -0.16666631, 0.008330936, -0.00019375568), 1)
_COS = _in_turns((1, -0.5, *COS), 0)

# In these ranges an angle has fewer than 2**48 turns, and one rounded product gives them to within
# 0.027. A reduced angle can then reach 0.953. No other four ranges keep it smaller.
_CPU_RANGES = (0, 50, 77, 102)
_CPU_PIECES = [_turns_in_a_radian(exponent, (53, 53)) for exponent in _CPU_RANGES]
# A minimax fit on [0, 0.955] by linear programming, to 0.24 ULP of float32.
_CPU_SIN = _in_turns((1, -0.16666630642, 0.00833083275, -0.00019363095), 1)


def _quadrant(rounded: Array) -> Array:
    """The quarters that a sum with `_QUARTERS` counts, in the top two bits of a uint32."""
    return (bits(rounded) << 30).astype(np.uint32)


def _evaluate(
    x: Array, quadrant: Array, turns: Array, sin_terms: list[float]
) -> tuple[Array, Array]:
    """sin and cos of `x`, where ``|x|`` has been reduced to `quadrant` plus `turns`."""
    square = turns * turns
    sin, cos = turns * horner(square, sin_terms), horner(square, _COS)
    return turn(sin.astype(np.float32), cos.astype(np.float32), quadrant, bits(x))


def _products(x: Array) -> list[Array]:
    """An angle times each of the pieces of 1/2π for its range."""
    middle, top = (abs(x) >= 2.0**exponent for exponent in _RANGES[1:])
    pieces = (jnp.where(top, c, jnp.where(middle, b, a)) for a, b, c in _PIECES)
    return [x.astype(np.float64) * piece for piece in pieces]


def turns_of(x: Array, pin: Pin) -> Array:
    """A float32 angle in turns, less some whole ones, as a float64 that is right to 2**-52."""
    first, second, third = _products(x)
    first = pin(first - lax.round(first, lax.RoundingMethod.TO_NEAREST_EVEN))
    second = pin(second - lax.round(second, lax.RoundingMethod.TO_NEAREST_EVEN))
    return pin(first + second) + third


def of_any(x: Array, pin: Pin = pinned) -> tuple[Array, Array]:
    """sin and cos of any float32. 64-bit types must be enabled."""
    first, second, third = _products(abs(x))
    first = pin(first - lax.round(first, lax.RoundingMethod.TO_NEAREST_EVEN))
    rounded = pin(pin(first + second) + _QUARTERS)
    # In this order, XLA does not cancel the constant against itself.
    turns = pin((first + pin(_QUARTERS - rounded)) + second) + third
    return _evaluate(x, _quadrant(rounded), turns, _SIN)


def is_huge(x: Array) -> Array:
    """Whether `reduce_on_cpu` needs more than its first range."""
    return abs(x) >= 2.0 ** _CPU_RANGES[1]


def reduce_on_cpu(x: Array, pin: Pin, may_be_huge: bool = True) -> tuple[Array, Array]:
    """The quadrant of ``|x|`` and the remaining turns. Set `may_be_huge` if `is_huge` may hold."""
    high, low = map(jnp.float64, _CPU_PIECES[0])
    for exponent, next_pieces in zip(_CPU_RANGES[1:], _CPU_PIECES[1:] if may_be_huge else ()):
        reached = abs(x) >= 2.0**exponent
        high, low = (jnp.where(reached, *pair) for pair in zip(next_pieces, (high, low)))
    size = abs(x).astype(np.float64)
    rounded = pin(size * high + _QUARTERS)
    # Both `top` and the rest of `high` have exact products with a float32.
    top = from_bits(bits(high) & ~np.uint64(2**24 - 1))
    turns = pin(size * top - pin(rounded - _QUARTERS))
    return _quadrant(rounded), pin(turns + size * pin(high - top)) + size * low


def evaluate_on_cpu(x: Array, reduced: tuple[Array, Array]) -> tuple[Array, Array]:
    """sin and cos of `x`, from the result of `reduce_on_cpu`."""
    return _evaluate(x, *reduced, _CPU_SIN)


def of_any_on_cpu(x: Array) -> tuple[Array, Array]:
    """Like `of_any`, with a reduction of five dependent steps in place of nine.

    A CPU overlaps few iterations of a loop, so it is bound by the longest chain of steps.
    """
    return evaluate_on_cpu(x, reduce_on_cpu(x, pinned))
