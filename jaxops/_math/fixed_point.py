"""Sums of float32 that are the same in any order, because the terms are added as 64-bit integers.

A first pass finds the largest `magnitude` among the terms of each sum. Each term is then rounded to
a multiple of a unit, which is ``2**-(23 + spare_bits)`` of that magnitude's power of two. So every
sum has a scale of its own, and one of tiny terms keeps its accuracy beside one of huge terms.

The functions take arrays, or the scalars of a kernel. 64-bit types must be enabled.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._math.indexing import Lookup
from jaxops._math.words import bits, from_bits, signed

MOST_TERMS = 2**26
"""The longest sum. Its unit is still 2**-35 of its largest term."""

_INFINITY = np.uint32(0x7F800000)
_FRACTION = 23


def spare_bits(terms: int) -> int:
    """The bits below a mantissa that still leave room for the carries of this many terms."""
    return 63 - (_FRACTION + 1) - terms.bit_length()


def magnitude(x: Array) -> Array:
    """An unsigned integer that grows with ``abs(x)``, and is largest for NaN."""
    return bits(x) & np.uint32(0x7FFFFFFF)


def _exponent(size: Array) -> Array:
    return jnp.maximum(size >> _FRACTION, np.uint32(1))


def is_exact(x: Array, largest: Array, spare: int) -> Array:
    """Whether `encode` can take `x` at a finite scale and lose nothing, judged by the exponents."""
    # The difference wraps for an `x` above the scale, which therefore fails too.
    return _exponent(largest) - _exponent(magnitude(x)) <= spare


def encode(x: Array, largest: Array, spare: int) -> Array:
    """A float32 as the uint64 to add, in two's complement."""
    size = magnitude(x)
    negative = bits(x) != size
    mantissa = size - ((_exponent(size) - np.uint32(1)) << _FRACTION)
    shift = jnp.minimum(_exponent(largest) - _exponent(size), np.uint32(63)).astype(np.uint64)
    units = (((mantissa.astype(np.uint64) << (spare + 1)) >> shift) + np.uint64(1)) >> 1
    # Where there is an infinity, the two words count the positive and the negative ones.
    counter = jnp.where(negative, np.uint64(2**32), np.uint64(1))
    infinite = jnp.where(size == _INFINITY, counter, np.uint64(0))
    return jnp.where(
        largest < _INFINITY, jnp.where(negative, np.uint64(0) - units, units), infinite
    )


def decode(total: Array, largest: Array, spare: int, dtype: DTypeLike = np.float32) -> Array:
    """A sum of encoded terms as a float32, or as a float64."""
    # The unit can be below float32's range, and is then applied as two factors.
    exponent = signed(jnp.minimum(_exponent(largest), np.uint32(254))) - (_FRACTION + spare)
    first = jnp.maximum(exponent, 1)
    finite = signed(total).astype(dtype) * from_bits(first << _FRACTION)
    finite *= from_bits((exponent - first + 127) << _FRACTION)
    positive, negative = total.astype(np.uint32) != 0, (total >> 32) != 0
    infinity = jnp.where(positive, np.float32(np.inf), np.float32(-np.inf))
    undefined = (largest > _INFINITY) | (positive & negative)
    return jnp.where(
        largest < _INFINITY, finite, jnp.where(undefined, np.float32(np.nan), infinity)
    )


def summed(lookup: Lookup, updates: Array) -> Array:
    """The float32 table of sums, in lax ops that fuse and that the compiler can split."""
    if jnp.iscomplexobj(updates):
        return lax.complex(summed(lookup, updates.real), summed(lookup, updates.imag))
    updates, spare = updates.astype(np.float32), spare_bits(lookup.count)
    zeros = jnp.zeros(lookup.table_shape(updates.shape), np.uint32)
    largest = lookup.put(lax.scatter_max, zeros, magnitude(updates))
    total = lookup.add(encode(updates, lookup.take(largest), spare), np.uint64)
    return decode(total, largest, spare)
