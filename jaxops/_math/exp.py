"""exp of every float32, within 1 ULP."""

import numpy as np
from jax import Array, lax

from jaxops._math.constants import LN2, horner, pieces
from jaxops._math.words import bits, from_bits, signed

# A minimax fit of exp(r) - 1 - r on |r| <= ln(2)/2 by linear programming, each coefficient rounded
# to float32 before the next was fitted. Relative error in exp: 2**-28.2.
_EXP = (0.49999994, 0.16666521, 0.041668262, 0.008368675, 0.0013821055)  # r**2 to r**6
_LN2_HIGH, _LN2_LOW = (np.float32(piece) for piece in pieces(LN2, (16, 24)))


def exp32(x: Array) -> Array:
    """exp of a float32."""
    x = lax.clamp(np.float32(-104), x, np.float32(89))  # The result is 0 or inf beyond these.
    count = lax.round(x * np.float32(1 / LN2), lax.RoundingMethod.TO_NEAREST_EVEN)
    high, low = x - count * _LN2_HIGH, count * _LN2_LOW
    r = high - low
    rough = 1 + high
    value = rough + ((((1 - rough) + high) - low) + r * r * horner(r, _EXP))
    # 2**count takes two factors at the ends of the range. The sum leaves count + 254 in the low
    # bits, which is what the two biased exponents add up to.
    exponents = signed(bits(count + np.float32(2**23 + 254)))
    first = exponents >> 1
    return value * from_bits(first << 23) * from_bits((exponents - first) << 23)


def exp(x: Array, own_halves: bool = False) -> Array:
    """exp of a real or complex array. Halves are computed in float32 and rounded once.

    The platform's float32 exp is accurate enough for halves except on TPU, where `own_halves`
    selects `exp32`.
    """
    if x.dtype == np.float32:
        return exp32(x)
    if x.dtype.itemsize < 4:
        return (exp32 if own_halves else lax.exp)(x.astype(np.float32)).astype(x.dtype)
    return lax.exp(x)
