"""Exact range reduction of an angle of any size to a position on a periodic grid of one turn.

The non-uniform FFTs use it to place their points on the fine grid without rounding to float32.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._math.constants import pi
from jaxops._math.pins import Pin
from jaxops._math.sincos_float64 import turns_of
from jaxops._math.words import bits

_DIGIT, _MASK = 16, 0xFFFF
"""Multiword integers are lists of digits of this many bits, in uint32, with the lowest first."""


@functools.cache
def _turns_of_a_unit(dtype: np.dtype, digits: int) -> np.ndarray:
    """For each sign and exponent of a float, the fraction of a turn in one ULP."""
    info, places = np.finfo(dtype), _DIGIT * digits
    lowest = info.minexp - info.nmant
    scaled = int(2 ** (info.maxexp + places) / (2 * pi(info.maxexp + places + 32)))
    shifts = (info.maxexp - lowest - max(field - 1, 0) for field in range(2**info.nexp))
    rows = [scaled >> shift for shift in shifts]
    signed = [sign * row for sign in (1, -1) for row in rows]
    return np.array([[x >> (_DIGIT * k) & _MASK for x in signed] for k in range(digits)], np.uint16)


def _columns(a: Sequence[Any], b: Sequence[Any], length: int) -> list[Any]:
    """The low digits of a product, without their carries."""
    columns: list[Any] = [np.uint32(0)] * (length + 1)
    for i, x in enumerate(a):
        for j, y in enumerate(b[: length - i]):
            product = x * y
            columns[i + j] += product & _MASK
            columns[i + j + 1] += product >> _DIGIT
    return columns[:length]


def _carried(columns: Sequence[Any]) -> list[Any]:
    digits, carry = [], np.uint32(0)
    for column in columns:
        digits.append((column + carry) & _MASK)
        carry = (column + carry) >> _DIGIT
    return digits


def _turns(x: Array, digits: int) -> list[Array]:
    """The first digits of the fraction of a turn in an angle."""
    info, word = np.finfo(x.dtype), bits(x)
    row = (word >> info.nmant).astype(np.int32)
    leading = (row & (2**info.nexp - 1) != 0).astype(word.dtype) << info.nmant
    whole = word & (2**info.nmant - 1) | leading
    own = [(whole >> k).astype(np.uint32) & _MASK for k in range(0, info.nmant + 1, _DIGIT)]
    table = jnp.asarray(_turns_of_a_unit(x.dtype, digits + len(own)))
    unit = [column.at[row].get(mode="promise_in_bounds").astype(np.uint32) for column in table]
    return _carried(_columns(own, unit, len(unit)))[len(own) :]


def in_integers(parts: Sequence[Array], size: Any, dtype: np.dtype) -> list[Array]:
    """The int32 cell, and a fraction in `dtype`, of the sum of float32 or float64 angles."""
    digits = 2 + dtype.itemsize // 2
    turns = _carried(list(map(sum, zip(*(_turns(part, digits) for part in parts)))))
    size = jnp.asarray(size).astype(np.uint32)
    *places, low, high = _carried(_columns([size & _MASK, size >> _DIGIT], turns, digits + 2))
    terms = [x.astype(dtype) * 2.0 ** (_DIGIT * (k - digits)) for k, x in enumerate(places)]
    is_finite = functools.reduce(operator.and_, map(jnp.isfinite, parts))
    fraction = jnp.where(is_finite, functools.reduce(operator.add, terms[2:]), np.nan)
    return [(low | high << _DIGIT).astype(np.int32), fraction]


def in_float64(parts: Sequence[Array], size: Any, pin: Pin) -> list[Array]:
    """The grid position of a sum of float32 angles, as a float64 within ``size * 2**-51``."""
    return [pin(functools.reduce(operator.add, (pin(turns_of(x, pin)) for x in parts))) * size]
