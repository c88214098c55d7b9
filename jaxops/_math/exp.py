"""`exp` for every float32, within 1 ULP, by range reduction and a minimax polynomial."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.constants import LN2, horner, pieces
from jaxops._math.pins import Pin, pinned
from jaxops._math.words import bits, from_bits, signed

# A minimax fit of exp(r) - 1 - r on |r| <= ln(2)/2 by linear programming, each coefficient rounded
# to float32 before the next was fitted. Relative error in exp: 2**-28.2.
_EXP = (0.49999994, 0.16666521, 0.041668262, 0.008368675, 0.0013821055)  # r**2 to r**6
_LN2_HIGH, _LN2_LOW = (np.float32(piece) for piece in pieces(LN2, (16, 24)))
# Adding this constant rounds to an integer. The low bits of the sum hold that integer plus two
# exponent biases.
_ROUNDER = np.float32(1.5 * 2**23 + 254)


def exp32(x: Array, pin: Pin = pinned) -> Array:
    """exp of a float32."""
    # The result is 0 or inf beyond these. Selects keep a NaN, and are cheaper on CPU than a clamp.
    x = jnp.where(x < -104, np.float32(-104), x)
    x = jnp.where(x > 89, np.float32(89), x)
    shifted = x * np.float32(1 / LN2) + _ROUNDER
    minus_count = _ROUNDER - pin(shifted)  # In this order, XLA does not cancel the constant.
    high, low = x + minus_count * _LN2_HIGH, minus_count * _LN2_LOW
    r = high + low
    square = r * r
    # Estrin's scheme: a CPU is bound by the dependency chain, not by the operation count.
    rest = horner(r, _EXP[:2]) + square * (horner(r, _EXP[2:4]) + square * np.float32(_EXP[4]))
    value = 1 + (high + (square * rest + low))
    # 2**count takes two factors at the ends of the range, where their product would overflow.
    exponents = signed(bits(shifted))
    first = exponents >> 1
    return pin(value * from_bits(first << 23)) * from_bits((exponents - first) << 23)


def exp(x: Array, always_exp32: bool = False, pin: Pin = pinned) -> Array:
    """exp of a real or complex array. 16-bit floats are computed in float32 and rounded once.

    The platform's float32 exp is accurate enough for them, except on a TPU. There, and where it is
    slow, callers set `always_exp32`.
    """
    if x.dtype == np.float32:
        return exp32(x, pin)
    if x.dtype.itemsize < 4:
        widened = x.astype(np.float32)
        return (exp32(widened, pin) if always_exp32 else lax.exp(widened)).astype(x.dtype)
    return lax.exp(x)
