"""Evaluates terms in plain lax ops, and assembles them into the array that they describe."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._accelerate.patterns.normal_form.recipes import later
from jaxops._accelerate.patterns.normal_form.terms import (
    NODES,
    Axes,
    Factor,
    Labelled,
    Term,
    axes_of,
    without,
)
from jaxops._math.dtypes import working_dtype


def all_of(masks: Iterable[Labelled], order: Sequence[int]) -> Array | None:
    """Where every mask is true, or None if there are none."""
    arrays = [mask.aligned(order) for mask in masks]
    return functools.reduce(operator.and_, arrays) if arrays else None


def _masked(factor: Factor, order: Sequence[int], fill: int) -> Array:
    x, kept = factor.value.aligned(order), all_of(factor.masks, order)
    return x if kept is None else jnp.where(kept, x, fill)


def product(factors: Sequence[Factor], order: Sequence[int], dtype: Any, fill: int = 0) -> Array:
    """The product at its smallest shape. A masked factor counts as `fill`, and a divisor as 1."""
    if len(factors) == 1 and not factors[0].divides:
        return _masked(factors[0], order, fill)
    arrays = [
        (_masked(f, order, 1 if f.divides else fill).astype(working_dtype(dtype)), f.divides)
        for f in sorted(factors, key=lambda f: f.divides)
    ]
    result = 1 / arrays[0][0] if arrays[0][1] else arrays[0][0]
    for x, divides in arrays[1:]:
        result = result / x if divides else result * x
    return result


def _contracted(
    factors: tuple[Factor, ...], masks: Any, summed: Axes, kept: Axes, precision: Any, dtype: Any
) -> Array:
    inside = [f for f in factors if not set(f.axes).isdisjoint(summed)]
    outside = [f for f in factors if set(f.axes).isdisjoint(summed)]
    if inside:
        arrays = [product([f], axes_of([f]), dtype) for f in inside]
        common, axes = jnp.result_type(*arrays), without(axes_of(inside), summed)
        operands: list[Any] = []
        for x, factor in zip(arrays, inside):
            operands += x.astype(common), [d - NODES for d in axes_of([factor])]
        total = jnp.einsum(
            *operands,
            [d - NODES for d in axes],
            precision=precision,
            preferred_element_type=working_dtype(dtype),
        )
        outside.append(Factor(Labelled(total, axes)))
    result, is_kept = product(outside, kept, dtype), all_of(masks, kept)
    return result if is_kept is None else jnp.where(is_kept, result, 0)


def computed(term: Term, summed: Axes, dtype: Any) -> Labelled:
    """The term by lax's own ops, without its sign. Sums and products are at least in float32."""
    masks, kept = term.shared_masks, without(axes_of(term.factors), summed)
    masks = tuple(mask for mask in masks if set(mask.axes) <= set(kept))
    factors = tuple(
        Factor(f.value, None, tuple(m for m in f.masks if m not in masks), f.divides)
        for f in term.factors
    )
    return Labelled(later(_contracted, factors, masks, summed, kept, term.precision, dtype), kept)


class Block(NamedTuple):
    """The value of a term, and its place in the result."""

    value: Labelled
    start: tuple[int, ...]
    shape: tuple[int, ...]
    is_negated: bool

    @classmethod
    def of(cls, term: Term, value: Labelled, size: int = 1) -> "Block":
        """`start` and `shape` get a last entry for the axis `NODES`, which has this size."""
        return cls(value, (*term.start, 0), (*term.shape, size), term.is_negated)


def assembled(blocks: Sequence[Block], order: Axes, shape: tuple, dtype: Any) -> Array:
    """The sum of the blocks, as an array of this shape whose axes are `order`."""
    total = None
    for value, start, extent, is_negated in blocks:
        x = jnp.broadcast_to(value.aligned(order), [extent[d] for d in order])
        x = x.astype(dtype if len(blocks) == 1 else working_dtype(dtype))
        if x.shape != shape:
            x = jnp.pad(x, [(start[d], n - start[d] - extent[d]) for d, n in zip(order, shape)])
        x = 0 - x if is_negated else x
        total = x if total is None else total + x
    assert total is not None
    return total
