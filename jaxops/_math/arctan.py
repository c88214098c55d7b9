"""`hypot`, `atan2` and the unit vector of a plane vector, scaled to work at any magnitude."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.constants import PI, horner, pieces
from jaxops._math.words import bits, from_bits

# A minimax fit of atan(q) - q on [0, 1] by linear programming, each coefficient rounded to float32
# before the next was fitted: q**3 to q**19. Relative error in atan: 2**-28.4.
_ATAN = (
    *(-0.333333, 0.19998524, -0.14263906, 0.10950102, -0.08396516),
    *(0.057825588, -0.031033901, 0.010830995, -0.0017735717),
)
_HALF_PI_HIGH, _HALF_PI_LOW = (np.float32(piece) for piece in pieces(PI / 2, (24, 24)))


def scales(x: Array, y: Array) -> tuple[Array, Array]:
    """The power of two that brings the vector near 1, and its inverse. Both are normal."""
    larger = jnp.maximum(abs(x), abs(y))
    info = np.finfo(larger.dtype)
    twice_bias = 2 * (info.maxexp - 1)
    field = jnp.clip(bits(larger) >> info.nmant, 1, twice_bias - 1)
    return from_bits((twice_bias - field) << info.nmant), from_bits(field << info.nmant)


def is_infinite(x: Array, y: Array) -> Array:
    """Whether a part is infinite, and neither is NaN."""
    return jnp.maximum(abs(x), abs(y)) == np.inf


def _scaled(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """`x` and `y` brought near 1, and the factor that takes them back."""
    down, up = scales(x, y)
    return x * down, y * down, up


def length(x: Array, y: Array) -> Array:
    """``sqrt(x**2 + y**2)``, which overflows only if the result must."""
    a, b, up = _scaled(x, y)
    # A square root that is not correctly rounded would be inexact on an axis, and could overflow.
    root = jnp.where((a == 0) | (b == 0), abs(a + b), lax.sqrt(a * a + b * b))
    return jnp.where(jnp.isinf(x) | jnp.isinf(y), np.inf, root * up)


def direction(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """cos and sin of the vector's angle, and the inverse of its length. All are 0 at the origin.

    An infinite vector points along an axis or a diagonal, as in `angle`.
    """
    down = jnp.where(is_infinite(x, y), 0, scales(x, y)[0])
    to_one = bits(x.dtype.type(-1))  # This mask turns ±inf into ±1.
    a, b = (jnp.where(jnp.isinf(v), from_bits(bits(v) & to_one), v * down) for v in (x, y))
    square = a * a + b * b
    inverse = jnp.where(square == 0, 0, 1 / lax.sqrt(square))
    return a * inverse, b * inverse, inverse * down


def _high_and_low(x: Array) -> tuple[Array, Array]:
    """Two 12-bit floats that add up to `x`, so that their products are exact."""
    high = from_bits(bits(x) & np.uint32(0xFFFFF000))
    return high, x - high


def angle(x: Array, y: Array) -> Array:
    """``atan2(y, x)``. For float64 it calls `lax.atan2`."""
    if x.dtype == np.float64:
        return lax.atan2(y, x)
    a, b, _ = _scaled(abs(x), abs(y))
    small, large = jnp.minimum(a, b), jnp.maximum(a, b)
    q = small / large
    # XLA's division on a GPU can be 2 ULP off, so the quotient is corrected by its residual. For a
    # tiny quotient the exact products would underflow.
    (q1, q0), (l1, l0) = _high_and_low(q), _high_and_low(large)
    lost = ((((small - q1 * l1) - q1 * l0) - q0 * l1) - q0 * l0) / large
    lost = jnp.where(q > 2.0**-90, lost, 0)
    q = jnp.where(large == 0, 0, jnp.where(small == np.inf, 1, q))
    square = q * q
    rest = q * square * horner(square, _ATAN) + lost * (1 - square * np.float32(0.5))

    steep, left = b > a, jnp.signbit(x)
    quadrants = jnp.where(steep, np.float32(1), jnp.where(left, np.float32(2), np.float32(0)))
    sign = jnp.where(steep != left, np.float32(-1), np.float32(1))
    result = (quadrants * _HALF_PI_HIGH + sign * q) + (quadrants * _HALF_PI_LOW + sign * rest)
    return jnp.copysign(result, y)
