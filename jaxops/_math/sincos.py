"""sin and cos of every float32 in 32-bit arithmetic, within 1 ULP, from one range reduction.

Nothing here needs a fused multiply-add or is harmed by one: XLA fuses on CPU but not on GPU, Mosaic
GPU fuses, and a TPU has none.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._math.constants import PI, horner
from jaxops._math.words import bits, from_bits, funnel, signed

# Minimax fits on [0, 1] by linear programming, each coefficient rounded to float32 before the
# next was fitted. Relative errors: 2**-31.4 for sin, 2**-29.3 for cos.
_SIN = (-0.16666667, 0.008333354, -0.00019842385, 2.726271e-06)  # r**3, r**5, r**7, r**9
COS = (0.041666575, -0.0013884697, 2.4201614e-05)  # r**4, r**6, r**8

# The first 224 binary places of 2**-23 / 2π: the turns in the last bit of a float32 in [1, 2).
_TURNS = [np.uint32(int(2 ** (32 * i - 23) / (2 * PI)) % 2**32) for i in range(1, 8)]
# π/4 - 1 in units of 2**-16, and the remainder in units of 2**-32.
_QUARTER_PI_LESS_ONE = (
    round((PI / 4 - 1) * 2**16),
    round((((PI / 4 - 1) * 2**16 + 0.5) % 1 - 0.5) * 2**16),
)

_SIGN = np.uint32(1 << 31)
_EIGHTH_TURN = np.uint32(1 << 29)
_QUARTER_TURN = np.uint32(1 << 30)


class Reduced(NamedTuple):
    """An angle as ``quadrant * π/2 + high + low``, with ``|high| <= 1``.

    The quadrant is in the top two bits of a uint32, whose other bits are ignored.
    """

    quadrant: Array
    high: Array
    low: Array | None


def reduce_any(x: Array) -> Reduced:
    """Payne-Hanek reduction of ``|x|`` in 32-bit lanes, without a branch or a table."""
    # One more than the biased exponent has its top bit set just for 1 <= |x| < inf, and its other
    # seven bits are then the exponent. They choose the 96 places of _TURNS that follow the point.
    shifted = bits(x) + np.uint32(1 << 23)
    reducible, far, odd = ((shifted & np.uint32(1 << k)) != 0 for k in (30, 29, 28))
    words = [jnp.where(far, _TURNS[i + 2], _TURNS[i]) for i in range(5)]
    words = [jnp.where(odd, words[i + 1], words[i]) for i in range(4)]
    first, second, third = (funnel(words[i], words[i + 1], (shifted >> 23) & 31) for i in range(3))

    # The fraction of a turn, to 64 bits. No float32 comes within 2**-32 turns of an axis. The third
    # word adds less than 2**24 units, which a float gives closely enough, and products of 12 by 16
    # bits leave room for the carries.
    stored = bits(x) & 0x7FFFFF
    mantissa = stored | 0x800000
    carry = from_bits(stored | ((127 - 8) << 23)) * signed(third >> 1).astype(np.float32)
    carry = carry.astype(np.int32).astype(np.uint32)
    m1, m0, s1, s0 = mantissa >> 12, bits(x) & 0xFFF, second >> 16, second & 0xFFFF
    upper = (((m0 * s0 + carry) >> 12) + m1 * s0) >> 4
    upper = (((upper + m0 * s1) >> 12) + m1 * s1) >> 4
    upper = jnp.where(abs(x) >= 1, upper + mantissa * first, np.uint32(0))
    lower = mantissa * second + carry

    # Shift the signed offset from the nearest axis up to 31 significant bits, and turn it into
    # radians as an integer. The conversion to float counts its leading zeros.
    size = abs(signed(upper << 2).astype(np.float32)) * np.float32(2.0**-61)
    size_bits = jnp.minimum(signed(bits(size)), (127 + 30 - 61) << 23)
    shift = ((127 + 32 - 61) - (size_bits >> 23)) & 31
    offset = signed(funnel(upper, lower, shift.astype(np.uint32)))
    (k1, k0), o1, o0 = _QUARTER_PI_LESS_ONE, offset >> 16, offset & 0xFFFF
    radians = offset + o1 * k1 + ((o1 * k0 + o0 * k1) >> 16)
    scale = from_bits(size_bits & 0x7F800000)
    high = (radians & ~0x7F).astype(np.float32) * scale
    low = (radians & 0x7F).astype(np.float32) * scale
    return Reduced(upper + _EIGHTH_TURN, jnp.where(reducible, high, abs(x)), low)


def reduce_turns(turns: Array) -> Reduced:
    """Reduction of a uint32 that counts ``2**-32`` turns."""
    high = signed(turns << 2).astype(np.float32) * np.float32(PI / 2**33)
    return Reduced(turns + _EIGHTH_TURN, high, None)


def evaluate(angle: Reduced, sign: Array | None = None) -> tuple[Array, Array]:
    """sin and cos of a reduced angle, negated first where the top bit of `sign` is set."""
    quadrant, r, low = angle
    square = r * r
    half_square = square * np.float32(0.5)
    rough_cos = 1 - half_square
    sin_rest = r * square * horner(square, _SIN)
    cos_rest = square * square * horner(square, COS)
    sin = r + (sin_rest if low is None else sin_rest + low * rough_cos)
    if low is not None:
        cos_rest = ((1 - rough_cos) - half_square) + (cos_rest - low * sin)
    cos = rough_cos + cos_rest
    return turn(sin, cos, quadrant, sign)


def turn(sin: Array, cos: Array, quadrant: Array, sign: Array | None) -> tuple[Array, Array]:
    """Adds the quadrant, then negates the angle where `sign` has its top bit set."""
    odd = (quadrant & _QUARTER_TURN) != 0
    sin, cos = jnp.where(odd, cos, sin), jnp.where(odd, -sin, cos)
    sin_sign = quadrant if sign is None else quadrant ^ sign
    return from_bits(bits(sin) ^ (sin_sign & _SIGN)), from_bits(bits(cos) ^ (quadrant & _SIGN))


def of_any(x: Array) -> tuple[Array, Array]:
    """sin and cos of any float32."""
    return evaluate(reduce_any(x), bits(x))
