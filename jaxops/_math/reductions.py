"""The sum, maximum, minimum and softmax as associative reductions with a mergeable state.

A kernel can therefore reduce a segment in several steps, and merge the partial results.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._math.dtypes import working_dtype
from jaxops._math.words import bits, from_bits, signed

State = tuple[Array, ...]
"""The partial result of a group of terms, such as their sum. The final state is the result."""


class Reduction(NamedTuple):
    """An associative reduction.

    Attributes:
        identity: the state of no terms, given their dtype.
        merge: ``merge(state, others)`` is the state of all these groups together.
        of_term: the state of one term.
    """

    identity: Callable[[np.dtype], tuple]
    merge: Callable[[State, Sequence[State]], State]
    of_term: Callable[[Array], State] = lambda term: (term,)


def pairwise(combine: Callable[[Any, Any], Any], terms: Sequence[Any]) -> Any:
    """Combines the terms in a balanced tree, which rounds less than a chain of as many steps."""
    half = len(terms) // 2
    return (
        combine(pairwise(combine, terms[:half]), pairwise(combine, terms[half:]))
        if half
        else terms[0]
    )


def _merge(
    combine: Callable[[Array, Array], Array], state: State, others: Sequence[State]
) -> State:
    return (combine(state[0], pairwise(combine, [other[0] for other in others])),)


def lowest(dtype: Any) -> np.ndarray:
    """The identity of a maximum."""
    if jnp.issubdtype(dtype, jnp.floating):
        infinity = np.array(-np.inf).astype(dtype)  # Some 8-bit floats have none.
        return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min)
    return np.array(False if dtype == np.bool_ else jnp.iinfo(dtype).min, dtype)


def highest(dtype: Any) -> np.ndarray:
    """The identity of a minimum."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.asarray(-lowest(dtype))
    return np.array(True if dtype == np.bool_ else jnp.iinfo(dtype).max, dtype)


def _in_order(x: Array) -> Array:
    """Maps a float's bits, as a signed integer, to an order-preserving key, and back."""
    return x ^ ((x >> (8 * x.dtype.itemsize - 1)) & np.iinfo(x.dtype).max)


def to_key(x: Array, reduction: str) -> Array:
    """Integers that are ordered like the floats `x`. A NaN wins the "max" or the "min"."""
    words = _in_order(signed(bits(x.astype(working_dtype(x.dtype)))))
    return jnp.where(jnp.isnan(x), getattr(np.iinfo(words.dtype), reduction), words)


def from_key(key: Array) -> Array:
    """The inverse of `to_key`, in the working dtype."""
    return from_bits(_in_order(key))


def softmax_shift(largest: Array) -> Array:
    """What a softmax subtracts from its terms. Terms that are all -inf then sum to 0, not NaN."""
    return jnp.where(largest == -np.inf, jnp.zeros_like(largest), largest)


def _merge_softmax(state: State, others: Sequence[State]) -> State:
    [largest] = _merge(jnp.maximum, state, others)
    shift = softmax_shift(largest)
    own, *rest = (total * jnp.exp(peak - shift) for peak, total in (state, *others))
    return largest, own + pairwise(operator.add, rest)


REDUCTIONS = {
    "sum": Reduction(lambda dtype: (np.zeros((), dtype),), functools.partial(_merge, operator.add)),
    "max": Reduction(lambda dtype: (lowest(dtype),), functools.partial(_merge, jnp.maximum)),
    "min": Reduction(lambda dtype: (highest(dtype),), functools.partial(_merge, jnp.minimum)),
    "softmax": Reduction(
        lambda dtype: (lowest(dtype), np.zeros((), dtype)),
        _merge_softmax,
        lambda term: (term, jnp.ones_like(term)),
    ),
}
"""The reductions by name. "softmax" gives the maximum, and the sum of ``exp(term - maximum)``."""


def added_to(base: Array | None, sums: Array, dtype: Any) -> Array:
    """`sums` plus `base` if there is one, rounded to `dtype`.

    Where a sum is 0, `base` keeps its bits. An addition would lose the sign of a zero, and on a CPU
    a subnormal.
    """
    if base is None:
        return sums.astype(dtype)
    return jnp.where(sums == 0, base, (sums + base.astype(sums.dtype)).astype(dtype))


def is_tie(term: Array, extreme: Array) -> Array:
    """Whether a term shares the gradient of the maximum or minimum of its group."""
    return (term == extreme) | ((term != term) & (extreme != extreme))
