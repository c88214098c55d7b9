"""Bit-level helpers: bitcasts of floats, funnel shifts, and widening integer multiplication."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

Multiply = Callable[[Array, Any, Any], tuple[Array, Array]]
"""``multiply(a, b, c)`` gives the high and low words of ``a*b + c``. ``c`` is not negative."""


def bits(x: Array) -> Array:
    """The bits of a float, as an unsigned integer.

    Code for a GPU must change the bits of a float64, as by a shift other than 0, before it takes
    their low half. Up to CUDA 13.0, ptxas converts the float by value if that half is stored.
    """
    return lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))


def from_bits(word: Array) -> Array:
    """The float that has these bits."""
    return lax.bitcast_convert_type(word, np.dtype(f"f{word.dtype.itemsize}"))


def signed(word: Array) -> Array:
    """The same bits as a signed integer."""
    # A conversion, since Mosaic GPU drops a bitcast that only changes signedness.
    return word.astype(f"i{word.dtype.itemsize}")


def funnel(high: Array, low: Array, shift: Array) -> Array:
    """The high word of ``(high, low) << shift``, for uint32 and ``0 <= shift < 32``."""
    return (high << shift) | ((low >> 1) >> (shift ^ 31))


def multiply_wide(a: Array, b: Any, c: Any) -> tuple[Array, Array]:
    """A `Multiply` for 32-bit words through 64-bit integers: one instruction on a GPU."""
    double_word = np.dtype(f"{a.dtype.kind}8")
    x, y, z = (lax.convert_element_type(v, double_word) for v in (a, b, c))
    product = x * y + z
    return (product >> 32).astype(a.dtype), product.astype(a.dtype)


def multiply_by_half_words(a: Array, b: Any, c: Any) -> tuple[Array, Array]:
    """A `Multiply` from half words, for vector units that have no widening product."""
    half = a.dtype.itemsize * 4
    mask = (1 << half) - 1
    a1, a0, b1, b0 = a >> half, a & mask, b >> half, b & mask
    carry = ((a0 * b0 + (c & mask)) >> half) & mask
    left = a1 * b0 + (c >> half) + carry
    right = a0 * b1 + (left & mask)
    return a1 * b1 + (left >> half) + (right >> half), a * b + c
