"""Exact comparisons of sums of a few numbers, such as the leaves of a `Split`.

The comparisons use int32 arithmetic on the numbers' bits. So they need no float64, and are safe
from overflow, flush-to-zero and reassociation.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.operands import align_ranks, check_real, operand
from jaxops._math.words import bits, signed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Words:
    """64-bit numbers as two uint32 words, which `jax.jit` keeps. `kind` is their `dtype.kind`."""

    upper: Any
    lower: Any
    kind: str = dataclasses.field(metadata={"static": True})


class _Digits(NamedTuple):
    """A term ``value * 2**exponent``. Values are small, so a sum of a few fits in int32."""

    value: Array
    exponent: Any


def _exactly(op: str, name: str, value: Any) -> Any:
    """A real operand, in a form that keeps all its bits."""
    x = operand(op, name, value)
    if not isinstance(x, Array):
        x = np.asarray(float(x) if isinstance(x, int) and not -(2**63) <= x < 2**64 else x)
    check_real(op, name, x)
    if isinstance(x, Array) or x.dtype.itemsize < 8:
        return x
    return _words(x.astype(f"{x.dtype.kind}8").view(np.uint64), x.dtype.kind)


def _words(word: Any, kind: str) -> _Words:
    return _Words((word >> 32).astype(np.uint32), word.astype(np.uint32), kind)


def _of_integer(word: Array, exponent: Any) -> list[_Digits]:
    """The digits of an int32 or a uint32."""
    halves = word >> 16, word & 0xFFFF
    return [_Digits(x.astype(np.int32), exponent + shift) for x, shift in zip(halves, (16, 0))]


def _of_float(word: Array, lower: Array | None) -> tuple[list[_Digits], Array]:
    """The digits of a float32 or a two-word float64, and its value if not finite, or else 0."""
    places, bias = (23, 127) if lower is None else (20, 1023)
    field, fraction = signed(word << 1 >> (places + 1)), signed(word & (2**places - 1))
    exponent = jnp.maximum(field, 1) - (bias + places)
    digits = [_Digits(jnp.where(field > 0, fraction + 2**places, fraction), exponent)]
    if lower is not None:
        digits += _of_integer(lower, exponent - 32)
    sign = signed(word) >> 31 | 1
    is_nan = fraction != 0 if lower is None else (fraction != 0) | (lower != 0)
    special = jnp.where(is_nan, np.float32(np.nan), sign.astype(np.float32) * np.inf)
    digits = [_Digits(sign * x.value, x.exponent) for x in digits]
    return digits, jnp.where(field == 2 * bias + 1, special, 0)


def _decomposed(x: Array | _Words) -> tuple[list[_Digits], Any]:
    """The digits of a term, and the term itself if it is an infinity or a NaN, or else 0."""
    if not isinstance(x, _Words) and x.dtype.itemsize == 8:
        x = _words(bits(x), x.dtype.kind)
    if isinstance(x, _Words):
        if x.kind == "f":
            return _of_float(x.upper, x.lower)
        upper = signed(x.upper) if x.kind == "i" else x.upper
        return _of_integer(upper, 32) + _of_integer(x.lower, 0), np.float32(0)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _of_float(bits(x.astype(np.float32)), None)
    return _of_integer(x if x.dtype == np.uint32 else x.astype(np.int32), 0), np.float32(0)


def _sign_of_sum(digits: Sequence[_Digits]) -> Array:
    """An integer with the sign of the exact sum."""
    digits = list(digits)
    for end in range(1, len(digits)):  # An insertion sort by exponent, for each element.
        for i in range(end, 0, -1):
            a, b = digits[i - 1 : i + 1]
            in_order: Any = functools.partial(jnp.where, a.exponent <= b.exponent)
            digits[i - 1 : i + 1] = _Digits(*map(in_order, a, b)), _Digits(*map(in_order, b, a))
    # The sum so far is `total` plus a fraction in [0, 1), at the exponent of the latest digit.
    total, has_fraction = digits[0].value, jnp.bool_(False)
    for last, digit in itertools.pairwise(digits):
        gap = digit.exponent - last.exponent
        floor = total >> jnp.minimum(gap, 30)
        has_fraction |= floor << jnp.minimum(gap, 30) != total
        total = floor + digit.value
    return jnp.where(total == 0, has_fraction.astype(np.int32), total)


@functools.partial(jax.jit, inline=True)
def _order(left: list, right: list) -> Array:
    sides = [[_decomposed(x) for x in lax.stop_gradient(side)] for side in (left, right)]
    digits = [
        _Digits(sign * x.value, x.exponent)
        for sign, side in zip((1, -1), sides)
        for own, _ in side
        for x in own
    ]
    a, b = (sum(special for _, special in side) for side in sides)
    finite = _sign_of_sum(digits).astype(np.float32)
    return jnp.where(a == b, jnp.where(a == 0, finite, 0), a - b)


def order(op: str, left: Sequence[Any], right: Sequence[Any]) -> Array:
    """A float32 with the sign of the exact ``sum(left) - sum(right)``, or NaN if unordered."""
    sides = [[_exactly(op, "an operand", x) for x in side] for side in (left, right)]
    leaves, tree = jax.tree.flatten(sides)
    return _order(*jax.tree.unflatten(tree, align_ranks(op, list(map(jnp.asarray, leaves)))))
