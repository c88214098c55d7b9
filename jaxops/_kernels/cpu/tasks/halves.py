"""Conversions between float32 and the bits of 16-bit floats, in integer operations.

LLVM would call `__truncsfbf2` and similar library functions for them, and llvmlite has no such
functions. None of the steps here makes a subnormal float32, which the threads would flush to zero.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._math.words import bits, from_bits

_SIGN, _INFINITY = np.uint32(1 << 31), np.uint32(0xFF << 23)
_REBIAS = np.uint32((127 - 15) << 23)
_LEAST_NORMAL = np.float32(2.0**-14)


def from_bfloat16(half: Array) -> Array:
    return from_bits(half.astype(np.uint32) << 16)


def to_bfloat16(x: Array) -> Array:
    word = bits(x)
    rounded = word + (0x7FFF + ((word >> 16) & 1))
    return (jnp.where(x != x, word | (1 << 22), rounded) >> 16).astype(np.uint16)


def from_float16(half: Array) -> Array:
    word = half.astype(np.uint32)
    size = word & 0x7FFF
    normal = (size << 13) + jnp.where(size >= 0x7C00, 2 * _REBIAS, _REBIAS)
    subnormal = bits(size.astype(np.int32).astype(np.float32) * np.float32(2.0**-24))
    return from_bits(jnp.where(size < 0x400, subnormal, normal) | ((word << 16) & _SIGN))


def to_float16(x: Array) -> Array:
    word = bits(x)
    size = word & ~_SIGN
    normal = jnp.minimum((size - _REBIAS + (0xFFF + ((size >> 13) & 1))) >> 13, 0x7C00)
    # The last place of 0.5 is 2**-24, so this sum rounds as a subnormal float16 does.
    subnormal = bits(abs(x) + np.float32(0.5)) & 0x7FF
    finite = jnp.where(abs(x) < _LEAST_NORMAL, subnormal, normal)
    return (jnp.where(size > _INFINITY, 0x7E00, finite) | ((word & _SIGN) >> 16)).astype(np.uint16)


WIDEN = {"bfloat16": from_bfloat16, "float16": from_float16}
ROUND = {"bfloat16": to_bfloat16, "float16": to_float16}
