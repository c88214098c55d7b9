"""lax's scalar primitives in NumPy, with lax's results wherever the two differ."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

Function = Callable[..., np.ndarray]
Rule = Callable[[np.dtype, Mapping[str, Any]], Function]
"""Takes an equation's result dtype and parameters, and gives the function of its operands."""


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if _is_float(a.dtype):
        return a / b
    quotient = a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b
    return quotient if b.all() else np.where(b == 0, ~np.zeros_like(a), quotient)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.fmod(a, b) if _is_float(a.dtype) else a - _divide(a, b) * b


def _shift(function: Function, kind: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy, like lax, shifts every bit out if the distance is negative or a word or more."""
    dtype = f"{kind}{a.itemsize}"
    return function(a.view(dtype), b.view(dtype)).view(a.dtype)


def _population_count(x: np.ndarray) -> np.ndarray:
    return np.bitwise_count(_unsigned(x)).astype(x.dtype)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    smeared = _unsigned(x)
    for distance in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> distance
    return _population_count(~smeared).view(x.dtype)


def _extreme(function: Function, on_ties: Function, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """lax counts -0.0 as less than 0.0, so a tie is settled on the bits."""
    if not _is_float(a.dtype):
        return function(a, b)
    return np.where(a == b, on_ties(_unsigned(a), _unsigned(b)).view(a.dtype), function(a, b))


_maximum = functools.partial(_extreme, np.maximum, np.bitwise_and)
_minimum = functools.partial(_extreme, np.minimum, np.bitwise_or)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.where(which, cases[1], cases[0]) if which.dtype == bool else np.choose(which, cases)


def _convert(dtype: np.dtype, x: np.ndarray) -> np.ndarray:
    if not (dtype.kind in "iu" and _is_float(x.dtype)):
        return x.astype(dtype)
    x, limits = x.astype(np.float64), np.iinfo(dtype)
    above = x >= float(limits.max)
    inside = np.where(above | np.isnan(x), 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(above, dtype.type(limits.max), inside)


def _round(_: np.dtype, params: Mapping[str, Any]) -> Function:
    def away_from_zero(x: np.ndarray) -> np.ndarray:
        whole = np.trunc(x)
        return np.where(np.abs(x - whole) == 0.5, whole + np.sign(x), np.rint(x))

    to_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return np.rint if to_even else away_from_zero


def _reduce_precision(dtype: np.dtype, params: Mapping[str, Any]) -> Function:
    info = jnp.finfo(dtype)
    dropped = info.nmant - params["mantissa_bits"]
    bias = 2 ** (params["exponent_bits"] - 1) - 1

    def reduce(x: np.ndarray) -> np.ndarray:
        y = x
        if dropped > 0:
            bits = _unsigned(x)
            bits = bits + (2 ** (dropped - 1) - 1) + (bits >> dropped & 1)
            y = (bits >> dropped << dropped).view(dtype)
        if params["exponent_bits"] < info.nexp:
            size = np.abs(y.astype(np.float64))
            size = np.select(
                [size >= 2.0 ** (bias + 1), size < 2.0 ** (1 - bias)], [np.inf, 0], size
            )
            y = np.copysign(size.astype(dtype), y)
        return np.where(np.isnan(x), x, y)

    return reduce


def _integer_power(_: np.dtype, params: Mapping[str, Any]) -> Function:
    def power(x: np.ndarray) -> np.ndarray:
        result = np.ones_like(x)
        for bit in f"{abs(params['y']):b}":
            result = result * result * x if bit == "1" else result * result
        return np.reciprocal(result) if params["y"] < 0 else result

    return power


def _multiply(dtype: np.dtype, _: Mapping[str, Any]) -> Function:
    """The product may be wider than its factors."""
    return lambda a, b: a.astype(dtype, copy=False) * b.astype(dtype, copy=False)


def _plain(function: Function) -> Rule:
    return lambda *_: function


def _rounded(function: Function) -> Rule:
    """Works in float64, because NumPy's accuracy in narrower types depends on the processor."""
    return lambda dtype, _: lambda *xs: function(*(x.astype(np.float64) for x in xs)).astype(dtype)


_PLAIN: dict[str, Function] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "clz": _leading_zeros,
    "div": _divide,
    "eq": np.equal,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": _maximum,
    "min": _minimum,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "population_count": _population_count,
    "rem": _remainder,
    "select_n": _select,
    "shift_left": functools.partial(_shift, np.left_shift, "u"),
    "shift_right_arithmetic": functools.partial(_shift, np.right_shift, "i"),
    "shift_right_logical": functools.partial(_shift, np.right_shift, "u"),
    "sign": lambda x: np.copysign(np.sign(x), x) if _is_float(x.dtype) else np.sign(x),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_ROUNDED: dict[str, Function] = {
    "atan2": np.arctan2,
    "cos": np.cos,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "tanh": np.tanh,
}
RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _PLAIN.items()},
    **{name: _rounded(function) for name, function in _ROUNDED.items()},
    "bitcast_convert_type": lambda dtype, _: lambda x: x.view(dtype),
    "convert_element_type": lambda dtype, _: functools.partial(_convert, dtype),
    "integer_pow": _integer_power,
    "mul": _multiply,
    "reduce_precision": _reduce_precision,
    "round": _round,
}
