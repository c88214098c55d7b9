"""Double-float arithmetic: each number is the sum of two float32, and only float32 ops are used.

It recovers the rounding error of each step, which works only if each step is rounded as it is
written. Every compiler would undo that: XLA cancels the constants of ``(x + c) - c``, a product and
a sum become a fused multiply-add, and fast math regroups. So every step passes through `_rounded`.

An error term below 2**-126 may be flushed to zero. That costs a number near 2**-80 about one bit,
and smaller numbers more.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.pins import Pin
from jaxops._math.words import bits, from_bits


class Pair(NamedTuple):
    """``high + low``. It is normalised if `high` is that sum, rounded."""

    high: Array
    low: Array


def _rounded(x: Array) -> Array:
    """A float32 `x`, in a form that hides how it was computed, at the cost of one instruction.

    The integer minimum changes only one NaN, into another. Unlike `pinned`, it is never removed.
    """
    return from_bits(lax.min(lax.bitcast_convert_type(x, np.int32), np.int32(2**31 - 2)))


def _or_zero(error: Array) -> Array:
    """An infinity or a NaN has no rounding error."""
    return _rounded(lax.select(lax.is_finite(error), error, lax.full_like(error, 0)))


def joined(high: Array, low: Array) -> Array:
    """``high + low``, except that a zero `low` leaves the sign of a zero `high` alone."""
    return high - (0 - low)


def to_float64(high: Array, low: Array) -> Array:
    """The value of a pair, as a float64."""
    return joined(*(_rounded(x).astype(np.float64) for x in (high, low)))


def from_float64(x: Array) -> Pair:
    """The normalised pair that is nearest to `x`."""
    high = _rounded(x.astype(np.float32))  # XLA would drop a conversion to float32 and back.
    return Pair(high, _or_zero((x - high.astype(np.float64)).astype(np.float32)))


def sum_and_error(a: Array, b: Array, pin: Pin) -> tuple[Array, Array]:
    """``a + b`` and its rounding error, by Knuth's TwoSum. `pin` keeps each step as written."""
    total = pin(a + b)
    from_b = pin(total - a)
    from_a = pin(total - from_b)
    return total, pin(a - from_a) + pin(b - from_b)


def _two_sum(a: Array, b: Array) -> Pair:
    """``a + b`` exactly."""
    total, error = sum_and_error(a, b, _rounded)
    return Pair(total, _or_zero(error))


def _corrected(x: Array, correction: Array) -> Pair:
    """``x + correction`` exactly, by Dekker's Fast2Sum, if the correction is small beside `x`."""
    correction = _rounded(correction)
    total = _rounded(x + correction)
    return Pair(total, _or_zero(correction - _rounded(total - x)))


def normalised(high: Array, low: Array) -> Pair:
    """The same number as a normalised pair, which the functions below take and give."""
    high, low = _rounded(high), _rounded(low)
    total = _two_sum(high, low)
    return Pair(jnp.where(low == 0, high, total.high), total.low)  # This keeps -0.0.


def rounded_to_odd(a: Pair) -> Array:
    """`a` as a float32: itself if it is one, or else the neighbour whose last bit is set.

    Rounding to odd never leaves a tie in a narrower float. So a further rounding gives what a
    single one would.
    """
    word = bits(a.high)
    inexact = a.low != 0
    truncated = word - (inexact & ((a.low < 0) != (a.high < 0))).astype(word.dtype)
    return from_bits(truncated | inexact.astype(word.dtype))


def accumulate(a: Pair, b: Pair) -> Pair:
    """``a + b``, within ``2**-46 * (abs(a) + abs(b))``."""
    total = _two_sum(a.high, b.high)
    return _corrected(total.high, total.low + _rounded(a.low + b.low))


def _plus(a: Pair, b: Array) -> Pair:
    """``a + b``, within 2**-47 of the result."""
    total = _two_sum(a.high, b)
    return _corrected(total.high, total.low + a.low)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two numbers of 12 bits that add up to `x`. The product of any two such numbers is exact."""
    upper = from_bits(bits(x) & np.uint32(0xFFFFF000))
    return upper, _rounded(x - upper)


def _product(a: Pair, b: Pair) -> Pair:
    product = _rounded(a.high * b.high)
    error = -product
    for left in _halves(a.high):
        for right in _halves(b.high):
            error = _rounded(error + left * right)
    return _corrected(
        product, error + _rounded(_rounded(a.high * b.low) + _rounded(a.low * b.high))
    )


def _solved(function: Callable[[Pair], Pair], value: Pair, guess: Array, slope: Array) -> Pair:
    """The `x` with ``function(x) == value``, by Newton's method.

    It takes two steps, since a GPU's or a TPU's quotients and roots are a few ULP off.
    """
    x = Pair(_rounded(guess), lax.full_like(guess, 0))
    for _ in range(2):
        high, low = function(x)
        x = _plus(x, _rounded(accumulate(value, Pair(-high, -low)).high / slope))
    return x


def _as_floats_do(result: Pair, plain: Array) -> Pair:
    """`result`, but a zero, an infinity or a NaN comes from the same operation in float32."""
    usual = lax.is_finite(result.high) & (result.high != 0)
    return Pair(jnp.where(usual, result.high, plain), jnp.where(usual, result.low, 0))


def add(a: Pair, b: Pair) -> Pair:
    """``a + b``, within 2**-46 of the result, however much cancels."""
    return _as_floats_do(_plus(_plus(a, b.high), b.low), a.high + b.high)


def multiply(a: Pair, b: Pair) -> Pair:
    """``a * b``."""
    return _as_floats_do(_product(a, b), a.high * b.high)


def divide(a: Pair, b: Pair) -> Pair:
    """``a / b``."""
    plain = a.high / b.high
    return _as_floats_do(_solved(lambda x: _product(x, b), a, plain, b.high), plain)


def sqrt(a: Pair) -> Pair:
    """The square root of `a`."""
    plain = lax.sqrt(a.high)
    return _as_floats_do(_solved(lambda x: _product(x, x), a, plain, 2 * plain), plain)
