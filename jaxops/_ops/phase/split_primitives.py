"""The two primitives behind `Split` arithmetic. Each takes leaves, and returns `high` and `low`.

They compute in float64 where that is fast, and in pairs of float32 elsewhere.

The tangent of an operand is the sum of its leaves' tangents. The whole tangent of a result goes to
`high`, and `low` is treated as a constant. So each leaf of an operand gets the whole gradient.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxops._core import compat
from jaxops._core.elementwise import broadcast_like, define_elementwise
from jaxops._core.lowering import Routes
from jaxops._core.primitive import bind, define, is_zero
from jaxops._core.target import Target
from jaxops._math import pair_sums, pairs


def _sum_of(parts: Sequence[Any]) -> Any:
    """The sum of the leaves or tangents that are not symbolic zeros, or None if there are none."""
    live = [jnp.asarray(x) for x in parts if not is_zero(x)]
    return functools.reduce(operator.add, live) if live else None


def _with_tangent(value: Sequence[Array], tangent: Array) -> tuple:
    return value, [tangent, ad.Zero(jax.typeof(value[1]).to_tangent_aval())]


def _to_each_leaf(cotangent: Any, leaves: Sequence[Any]) -> list:
    return [cotangent if ad.is_undefined_primal(x) else None for x in leaves]


# Elementwise operations. The operands are the high and the low leaf of each number in turn, except
# that "split" takes one float64. "round_to_odd" gives its result in `high`.

_OPERATIONS: dict[str, tuple[Callable[..., Array], Callable[..., pairs.Pair]]] = {
    "add": (operator.add, pairs.add),
    "multiply": (operator.mul, pairs.multiply),
    "divide": (operator.truediv, pairs.divide),
    "sqrt": (lax.sqrt, pairs.sqrt),
}
"""Each operation on floats, and on pairs."""
_CONVERSIONS = ("split", "round_to_odd")


def _by_number(leaves: Sequence[Any]) -> list[Sequence[Any]]:
    return [leaves[i : i + 2] for i in range(0, len(leaves), 2)]


def _definition(*leaves: Array, operation: str) -> tuple[Array, Array]:
    numbers = map(_sum_of, _by_number(leaves))
    value = next(numbers) if operation in _CONVERSIONS else _OPERATIONS[operation][0](*numbers)
    value = value.astype(np.float32)
    return value, lax.full_like(value, 0)


def _xla(target: Target, *leaves: Array, operation: str) -> pairs.Pair:
    if operation == "split":
        return pairs.from_float64(target.pin(*leaves))
    if operation == "round_to_odd":
        odd = pairs.rounded_to_odd(pairs.normalised(*leaves))
        return pairs.Pair(odd, lax.full_like(odd, 0))
    on_floats, on_pairs = _OPERATIONS[operation]
    if not target.fast_float64:
        return on_pairs(*(pairs.normalised(*x) for x in _by_number(leaves)))
    numbers = (target.pin(pairs.to_float64(*x)) for x in _by_number(leaves))
    return pairs.from_float64(target.pin(on_floats(*numbers)))


def _jvp(primitive: Primitive, leaves: Any, tangents: Any, *, operation: str) -> tuple:
    value = primitive.bind(*leaves, operation=operation)
    changes = list(map(_sum_of, _by_number(tangents)))

    def term(side: int, change: Array) -> Array:
        if operation == "multiply":
            return change * _sum_of(_by_number(leaves)[1 - side])
        if operation == "divide":  # lax's rule squares the divisor, which would overflow early.
            return (change * -value[0] if side else change) / _sum_of(leaves[2:])
        return change / (2 * value[0]) if operation == "sqrt" else change

    tangent = _sum_of([term(side, x) for side, x in enumerate(changes) if x is not None])
    return _with_tangent(value, broadcast_like(tangent.astype(np.float32), jax.typeof(value[0])))


def _transpose(cotangents: Any, *leaves: Any, operation: str) -> list:
    cotangent = cotangents[0]
    known = [x for x in _by_number(leaves) if not any(map(ad.is_undefined_primal, x))]
    if is_zero(cotangent):
        return [None] * len(leaves)
    if operation in ("add", *_CONVERSIONS):
        return _to_each_leaf(cotangent, leaves)
    if not known or (operation == "divide" and any(map(ad.is_undefined_primal, leaves[2:]))):
        raise TypeError(f"Split: this {operation} cannot be transposed, since it is not linear.")
    return _to_each_leaf(_OPERATIONS[operation][0](cotangent, _sum_of(known[0])), leaves)


split_arithmetic_p = define_elementwise(
    "split_arithmetic",
    op="Split",
    definition=_definition,
    xla=_xla,
    jvp=_jvp,
    transpose=_transpose,
    multiple_results=True,
)


# Sums over `axes`, or cumulative sums along the single axis in `axes`. `running` is 0 for a plain
# sum, 1 for a cumulative sum and -1 for a reversed one. The operands are the leaves of one Split,
# with equal shapes. A tangent has no low leaf.


def _plain_sum(*leaves: Array, axes: tuple[int, ...], running: int) -> Array:
    """Gives the result's type for abstract evaluation. For a cumulative sum, the value is wrong."""
    return _sum_of(leaves).astype(np.float32).sum(() if running else axes)


def _sum_result(*avals: ShapedArray, **params: Any) -> list:
    return jax.make_jaxpr(functools.partial(_plain_sum, **params))(*avals).out_avals * 2


def _sum_xla(target: Target, *leaves: Array, axes: tuple[int, ...], running: int) -> pairs.Pair:
    high, low = leaves if len(leaves) == 2 else (*leaves, jnp.zeros_like(*leaves))
    # On a CPU, an oscillator and its gradient took over four times as long if `phasor` was fused
    # with either end of the running sum.
    store = compat.stored_on_cpu if target.platform == "cpu" else lambda x: x
    if running and target.platform != "cpu":
        # Each term has many uses, and should be computed once. A `low` of zeros needs no memory.
        high = lax.optimization_barrier(high)
    if target.fast_float64:
        terms = target.pin(pairs.to_float64(high, low))
        if not running:
            sums = terms.sum(axes)
        elif target.platform == "cpu":
            sums = pair_sums.running_sum(terms, axes[0], store, running < 0)
        else:
            sums = pair_sums.running_sum_on_gpu(terms, axes[0], running < 0)
        return pairs.from_float64(target.pin(sums))
    pair = pairs.normalised(high, low)
    if running:
        return pair_sums.running_sum(pair, axes[0], store, running < 0)
    pair = functools.reduce(pair_sums.total, axes, pair)
    return pairs.Pair(*(lax.squeeze(x, axes) for x in pair))


def _sum_jvp(primitive: Primitive, leaves: Any, tangents: Any, **params: Any) -> tuple:
    tangent, _ = primitive.bind(_sum_of(tangents), **params)
    return _with_tangent(primitive.bind(*leaves, **params), tangent)


def _sum_taylor(primitive: Primitive, leaves: Any, series: Any, **params: Any) -> tuple:
    terms = [primitive.bind(_sum_of(term), **params)[0] for term in zip(*series)]
    return primitive.bind(*leaves, **params), [terms, list(map(jnp.zeros_like, terms))]


def _sum_transpose(cotangents: Any, *leaves: Any, axes: tuple[int, ...], running: int) -> list:
    cotangent = cotangents[0]
    if is_zero(cotangent):
        return [None] * len(leaves)
    if running:
        sums, _ = split_sum_p.bind(cotangent, axes=axes, running=-running)
        return _to_each_leaf(sums, leaves)
    like = next(x.aval for x in leaves if ad.is_undefined_primal(x))
    return _to_each_leaf(broadcast_like(lax.expand_dims(cotangent, axes), like), leaves)


def _sum_batch(
    primitive: Primitive, leaves: Any, dims: Any, *, axes: tuple[int, ...], running: int
) -> tuple:
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(leaves, dims)]
    like = jax.typeof(max(moved, key=jnp.ndim))
    whole = [broadcast_like(x, like) for x in moved]
    return bind(primitive, *whole, axes=tuple(a + 1 for a in axes), running=running), [0, 0]


split_sum_p = define(
    "split_sum",
    Routes("Split", _sum_xla, per_shard=lambda *_, **params: None),
    result=_sum_result,
    jvp=_sum_jvp,
    batch=_sum_batch,
    taylor=_sum_taylor,
    transpose=_sum_transpose,
    multiple_results=True,
)
