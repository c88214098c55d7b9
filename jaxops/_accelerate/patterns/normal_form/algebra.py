"""Multiplies arrays in normal form, and labels the axes of their reductions and contractions."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxops._accelerate.graph import Atom, Equation
from jaxops._accelerate.patterns.normal_form.recipes import later
from jaxops._accelerate.patterns.normal_form.terms import (
    Factor,
    Form,
    Labelled,
    Term,
    axes_of,
    without,
)
from jaxops._accelerate.primitives import name_of
from jaxops._math.dtypes import working_dtype


def as_factor(atom: Atom, places: Sequence[int], shape: tuple) -> Form:
    """An operand as a single factor of a result of this shape."""
    factor = Factor(Labelled.of(atom, places, atom.aval.shape))
    return [Term((factor,), (0,) * len(shape), shape)]


def without_repeats(term: Term, rank: int, dtype: Any) -> Term:
    """Replaces a sum along an axis that no factor has with a product by the axis's length."""
    axes = without(term.long_axes(rank), axes_of(term.factors))
    if not axes:
        return term
    count = Labelled(later(jnp.full, (), term.size(axes), working_dtype(dtype)), ())
    shape = tuple(1 if d in axes else n for d, n in enumerate(term.shape))
    factors = *term.factors, Factor(count, masks=term.shared_masks)
    return term._replace(factors=factors, shape=shape)


def _gathered_size(form: Form) -> int:
    return sum(term.size(f.axes) for term in form for f in term.factors if f.read)


def multiplied(sides: Sequence[Form], wholes: Sequence[Form], rank: int) -> Form:
    """Distributes the product of two forms over their terms.

    `wholes` has each side as a single factor. The side that gathers less is used in that form if it
    has several terms, and the other side gathers or has several terms too.
    """
    sides, sizes = list(sides), list(map(_gathered_size, sides))
    less = int(sizes[0] >= sizes[1])
    if len(sides[less]) > 1 and (sizes[1 - less] or len(sides[1 - less]) > 1):
        sides[less] = wholes[less]
    terms = []
    for left, right in itertools.product(*sides):
        a = left.within(right.start[:rank], right.shape[:rank])
        b = right.within(left.start[:rank], left.shape[:rank])
        assert a is not None and b is not None
        terms.append(
            max(a, b, key=lambda term: len(term.shape))._replace(
                # In a square, the two factors must be told apart.
                factors=a.factors + tuple(Factor(*f) for f in b.factors),
                is_negated=a.is_negated != b.is_negated,
                origins=tuple(dict.fromkeys(a.origins + b.origins)),
                steps=max(a.steps, b.steps),
            )
        )
    return terms


def axes_of_sum(eqn: Equation) -> tuple[list[list[int]], tuple]:
    """For a sum or a contraction: the term's axis for each operand axis, and the terms' shape."""
    if name_of(eqn) == "reduce_sum":
        summed, batches = [eqn.params["axes"]], [()]
    else:
        summed, batches = eqn.params["dimension_numbers"]
    shape, free, places = eqn.outvars[0].aval.shape, itertools.count(len(batches[0])), []
    for x, own, batch in zip(eqn.invars, summed, batches):
        known = {int(d): k for k, d in [*enumerate(batch), *enumerate(own, len(shape))]}
        places.append([known[d] if d in known else next(free) for d in range(x.aval.ndim)])
    return places, (*shape, *(eqn.invars[0].aval.shape[d] for d in summed[0]))
