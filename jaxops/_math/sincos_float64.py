"""sin and cos of every float32 in float64 arithmetic, for hardware where that is cheap.

It takes two thirds of the instructions of `jaxops._math.sincos`, and leans less on the integer
unit. It too is right with or without a fused multiply-add.
"""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.constants import PI, horner, pieces
from jaxops._math.pins import Pin, pinned
from jaxops._math.sincos import COS, turn
from jaxops._math.words import bits


def _turns_in_a_radian(exponent: int) -> list[float]:
    """1/2π for angles from ``2**exponent``, less the part that only adds whole turns to them.

    The first two pieces have exact products with a float32.
    """
    whole = Fraction(2) ** min(0, 23 - exponent)
    return pieces((1 / (2 * PI) + whole / 2) % whole - whole / 2, (29, 29, 53))


# Each range ends before the product with its third piece reaches 2**-5 turns. That product is then
# right to 2**-58 turns. It does not count towards the quadrant, so a reduced angle can reach 0.94.
_RANGES = (0, 58, 97)
_PIECES = list(zip(*map(_turns_in_a_radian, _RANGES)))
# A sum with this is rounded to quarters, and counts them in its low bits.
_QUARTERS = 1.5 * 2.0**50

# A fit like that in `sincos` with one term fewer, on [0, 0.94]. Its relative error, 2**-25.8, is
# affordable here, where only the last step rounds.
_SHORT_SIN = (-0.16666631, 0.008330936, -0.00019375568)
_SIN = [c * float(2 * PI) ** (2 * k + 1) for k, c in enumerate((1, *_SHORT_SIN))]
_COS = [c * float(2 * PI) ** (2 * k) for k, c in enumerate((1, -0.5, *COS))]


def of_any(x: Array, pin: Pin = pinned) -> tuple[Array, Array]:
    """sin and cos of any float32. 64-bit types must be enabled."""
    middle, top = (abs(x) >= 2.0**exponent for exponent in _RANGES[1:])
    first, second, third = (
        abs(x).astype(np.float64) * jnp.where(top, c, jnp.where(middle, b, a))
        for a, b, c in _PIECES
    )
    first = pin(first - lax.round(first, lax.RoundingMethod.TO_NEAREST_EVEN))
    rounded = pin(pin(first + second) + _QUARTERS)
    # In this order, XLA does not cancel the constant against itself.
    turns = pin((first + pin(_QUARTERS - rounded)) + second) + third
    square = turns * turns
    sin, cos = turns * horner(square, _SIN), horner(square, _COS)
    quadrant = bits(rounded).astype(np.uint32) << 30
    return turn(sin.astype(np.float32), cos.astype(np.float32), quadrant, bits(x))
