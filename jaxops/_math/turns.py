"""The exact fractional part of a product, which is a phase in turns, and its sin and cos.

It is computed in integers, or from partial products that are exact in float64.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._math.constants import PI
from jaxops._math.pins import Pin, pinned
from jaxops._math.sincos import Reduced, evaluate, reduce_turns
from jaxops._math.words import Multiply, bits, multiply_by_half_words, signed


class Number(NamedTuple):
    """``±magnitude * 2**exponent``. `sign` is all ones for minus, and zero for plus."""

    sign: Any
    magnitude: Array
    exponent: Any


def word_width(dtype: DTypeLike, *parts: Array) -> int:
    """How many bits the words need, for a result of the real `dtype` from these parts."""
    return 8 * max(np.dtype(dtype).itemsize, *(part.dtype.itemsize for part in parts))


def decompose(x: Array, width: int) -> Number:
    """An integer or a finite float, exactly, in unsigned words of this width."""
    word = np.dtype(f"u{width // 8}")
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return Number(word.type(0), x.astype(word), word.type(0))
    if jnp.issubdtype(x.dtype, jnp.integer):
        x = x.astype(f"i{word.itemsize}")
        return Number((x >> (width - 1)).astype(word), abs(x).astype(word), word.type(0))
    info = np.finfo(f"f{word.itemsize}")
    raw = bits(x.astype(info.dtype))
    field = (raw >> info.nmant) & ((1 << info.nexp) - 1)
    magnitude = (raw & ((1 << info.nmant) - 1)) | (jnp.minimum(field, 1) << info.nmant)
    exponent = jnp.maximum(field, 1) - (info.maxexp - 1 + info.nmant)
    return Number((signed(raw) >> (width - 1)).astype(word), magnitude, exponent)


def fraction(a: Number, b: Number, multiply: Multiply) -> Array:
    """The fractional part of ``a*b`` in fixed point, with as many bits as a word holds."""
    width = 8 * a.magnitude.dtype.itemsize
    if width == 64:
        multiply = multiply_by_half_words
    high, low = multiply(*jnp.broadcast_arrays(a.magnitude, b.magnitude), 0)  # type: ignore[call-arg]
    # Exponents wrap, so a negative shift is a huge one, and lax shifts by a word or more give 0.
    shift = jnp.asarray(a.exponent + b.exponent) + width
    places = (
        (low << shift) | (low >> -shift) | (high << (shift + width)) | (high >> -(shift + width))
    )
    sign = a.sign ^ b.sign
    return (places ^ sign) - sign


def total(parts: Sequence[Array], dtype: DTypeLike) -> Array:
    """The sum of an operand's parts, rounded to `dtype`."""
    return functools.reduce(operator.add, (part.astype(dtype) for part in parts))


def _with_subnormals(x: Array) -> Array:
    """A float32 as float64. A CPU's own conversion would flush a subnormal."""
    size = signed(bits(x)) & 0x7FFFFFFF
    steps = jnp.where(signed(bits(x)) < 0, -size, size).astype(np.float64)
    return jnp.where(size < 1 << 23, steps * 2.0**-149, x.astype(np.float64))


def short_parts(parts: Sequence[Array], flushed: int = 1) -> Iterator[Array]:
    """float64s of at most 24 bits that have the same sum as the parts.

    The first `flushed` parts may lose a subnormal value. A normal number's low part may be one.
    """
    for place, x in enumerate(parts):
        if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize == 4:
            yield from (half.astype(np.float64) for half in (x >> 16 << 16, x & 0xFFFF))
        elif place >= flushed and x.dtype == np.float32:
            yield _with_subnormals(x)
        else:
            yield x.astype(np.float64)


def fractions_of_products(x: Iterable[Array], y: Iterable[Array], pin: Pin) -> Iterator[Array]:
    """The product of each pair of `short_parts`, less its whole turns. No step rounds."""
    products = (a * b for a, b in itertools.product(x, y))
    return (pin(p - lax.round(p, lax.RoundingMethod.TO_NEAREST_EVEN)) for p in products)


def first_places(turns: Array) -> Array:
    """The first 32 binary places of a float64 below 2**19."""
    # This offset fixes the exponent of the sum, so the places are the low half of its bits. Only
    # a CPU may take them so directly; see `bits`.
    return bits(turns + 1.5 * 2**20).astype(np.uint32)


def sincos_of_product(
    x: Sequence[Array], y: Sequence[Array], dtype: DTypeLike, multiply: Multiply, in_float64: bool
) -> tuple[Array, Array]:
    """sin and cos of ``2π * sum(x) * sum(y)`` in `dtype`, float32 or float64.

    `in_float64` says that float64 is faster than integers, for parts of up to 32 bits.
    """
    width = word_width(dtype, *x, *y)
    if in_float64 and width == 32:
        fractions = fractions_of_products(short_parts(x), short_parts(y), pinned)
        turns = first_places(functools.reduce(operator.add, fractions))
    else:
        pairs = itertools.product(*([decompose(part, width) for part in parts] for parts in (x, y)))
        turns = functools.reduce(operator.add, (fraction(a, b, multiply) for a, b in pairs))

    # Near zero the rounded product has more significant bits than the fixed-point one. It also
    # carries the NaN that an infinite or NaN operand must give.
    a, b = total(x, f"f{width // 8}"), total(y, f"f{width // 8}")
    rounded = ((a + (a - a)) * (b + (b - b))).astype(dtype)
    exact = abs(rounded) >= 0.125
    # Without the select, XLA would first multiply a constant operand by 2π, which could overflow.
    near_zero = jnp.where(exact, 0, rounded) * float(2 * PI)
    if dtype == np.float64:
        angle = jnp.where(exact, signed(turns).astype(dtype) * float(PI / 2**63), near_zero)
        return lax.sin(angle), lax.cos(angle)
    quadrant, high, _ = reduce_turns((turns >> (width - 32)).astype(np.uint32))
    return evaluate(Reduced(jnp.where(exact, quadrant, 0), jnp.where(exact, high, near_zero), None))
