"""Patterns that fuse gathers into a `scatter-add`, a `reduce_sum` or a `dot_general`.

The operand is read in the normal form of `normal_form/`, and each of its terms becomes one call of
a primitive, such as an SpMM or an SDDMM. So no array of edges by columns is materialised.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns.access import Access
from jaxops._accelerate.patterns.conversions import with_rounding
from jaxops._accelerate.patterns.normal_form.forms import Forms, can_regroup
from jaxops._accelerate.patterns.normal_form.plans import REPEATS, Plan, Planner
from jaxops._accelerate.patterns.normal_form.recipes import Recipe, later, replacement
from jaxops._accelerate.patterns.normal_form.terms import (
    NODES,
    Form,
    Term,
    origins,
)
from jaxops._accelerate.patterns.normal_form.updates import Scatter
from jaxops._accelerate.patterns.normal_form.values import Block, assembled, computed
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Replacement, Rewrite
from jaxops._math.dtypes import working_dtype

FUSED = "large arrays of rows are then not stored, here or in a gradient"
_MOVED = "the edges outnumber the nodes, so the product is done on the nodes"
_NARROWEST_SUM = 4
"""Narrower rows are cheaper to add up first than to scatter term by term."""
_MOST_LEFT = 2
"""How many terms of a matrix product may stay on the edges, each as a product of its own."""


def _rewrite(plans: Sequence[Plan], terms: Form, replacements: Sequence[Replacement]) -> Rewrite:
    plan = next(plan for plan in plans if plan.pattern)
    reason = FUSED if plan.op == "gather_reduce" or plan.pattern == REPEATS else _MOVED
    covers = origins(terms, "gather")
    return Rewrite(str(plan.pattern), plan.op, reason, replacements, covers=covers, fuses=True)


def _onto(base: Array, total: Array, subtracts: bool) -> Array:
    base = base.astype(total.dtype)
    return base - total if subtracts else base + total


def _each_dtype(
    eqn: Equation, graph: Graph, is_whole: bool, result: Callable[[Any], Recipe]
) -> Any:
    """The replacements for a sum, and for the conversion to 16 bits that may follow it.

    The kernel rounds its own result only if `is_whole`, which says that nothing more is added.
    """
    replacements = []
    for last in with_rounding(eqn, graph):
        dtype = last.outvars[0].aval.dtype
        replacements.append(replacement(last, result(dtype if is_whole else working_dtype(dtype))))
    return replacements


def _split_product(eqn: Equation, forms: Forms) -> Replacement:
    """A split or a slice of a matrix product, as a product for each part."""
    parts = []
    for var in eqn.outvars:
        aval = var.aval
        values = [computed(term, term.long_axes(aval.ndim), aval.dtype) for term in forms[var]]
        blocks = tuple(map(Block.of, forms[var], values))
        parts.append(later(assembled, blocks, tuple(range(aval.ndim)), aval.shape, aval.dtype))
    return replacement(eqn, later(list, tuple(parts)) if name_of(eqn) == "split" else parts[0])


def into_segments(eqn: Equation, graph: Graph) -> Rewrite | None:
    """``table.at[targets].add(terms)``"""
    base, scatter, access = eqn.invars[0], Scatter.of(eqn, graph), Access.of(eqn, graph)
    if scatter is None:
        return None
    form, rank, subtracts = scatter.form, len(scatter.shape), name_of(eqn) == "scatter-sub"
    is_new = graph.constant(base) == 0 and not subtracts
    if not is_new and access.count < access.size:
        return None  # The table is updated in place.
    width = math.prod(scatter.shape[d] for d in scatter.order if d != NODES)
    if (len(form) > 1 and width < _NARROWEST_SUM) or not all(scatter.part(t)[1] for t in form):
        return None

    @functools.cache
    def plans(dtype: Any) -> list[Plan]:
        planner = Planner(graph, dtype)
        return [planner.into_segments(term, rank, *scatter.part(term)) for term in form]

    def result(dtype: Any) -> Recipe:
        total = scatter.result([plan.value for plan in plans(dtype)], access, dtype)
        return total if is_new else later(_onto, base, total, subtracts)

    found = plans(working_dtype(base.aval.dtype))
    if not any(plan.pattern for plan in found):
        return None
    # A matrix product that is needed anyway is cheaper to scatter than to recompute.
    products = [term for term in form if term.long_axes(rank)]
    forms = graph.shared(Forms)
    splits = [
        _split_product(split, forms)
        for split in origins(products, "split")
        if all(forms[var][0].long_axes(var.aval.ndim) for var in split.outvars)
    ]
    replacements = _each_dtype(eqn, graph, is_new and len(form) == 1, result)
    absorbs = [origins([term], "dot_general")[-1] for term in products]
    return _rewrite(found, form, [*replacements, *splits])._replace(absorbs=absorbs)


def over_axes(eqn: Equation, graph: Graph) -> Rewrite | None:
    """A `reduce_sum` or a `dot_general` of gathered rows."""
    forms, aval = graph.shared(Forms), eqn.outvars[0].aval
    terms, rank = forms.summands(eqn), aval.ndim
    if not any(term.has_read and term.long_axes(rank) for term in terms):
        return None
    if aval.sharding.spec.unreduced:
        return None  # Each device keeps a partial sum, which no replacement gives.
    is_dot = name_of(eqn) == "dot_general"

    def plan(planner: Planner, term: Term) -> Plan:
        if moved := forms.on_nodes(term, eqn):
            return Plan(computed(moved, (), planner.dtype), "gather and product", "gather")
        ways = [planner.over_bags, planner.dot_products]
        if can_regroup(eqn):
            ways.insert(0 if is_dot else 2, planner.over_nodes)
        found = next(filter(None, (way(term, rank) for way in ways)), None)
        return found or Plan(computed(term, term.long_axes(rank), planner.dtype), None)

    @functools.cache
    def plans(dtype: Any) -> list[Plan]:
        return [plan(Planner(graph, dtype), term) for term in terms]

    def result(dtype: Any) -> Recipe:
        blocks = tuple(Block.of(term, plan.value) for term, plan in zip(terms, plans(dtype)))
        return later(assembled, blocks, tuple(range(rank)), aval.shape, dtype)

    found = plans(working_dtype(aval.dtype))
    left = sum(plan.pattern is None for plan in found)
    if left == len(found) or left > _MOST_LEFT:
        return None
    return _rewrite(found, terms, _each_dtype(eqn, graph, len(terms) == 1, result))
