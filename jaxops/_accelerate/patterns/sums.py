"""Sums of gathered rows, which `gather_reduce` computes without storing them.

Each pattern reads a product with the axes ``(*edges, *row)``. Its *rows* are a gather, or an array
that is the same along the last axis of the edges, as the cotangent of a bag is.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, export, lax

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._accelerate.patterns import edges
from jaxops._accelerate.patterns.access import Access
from jaxops._accelerate.patterns.conversions import (
    FLOATS,
    before_widening,
    rounds_operands,
    with_rounding,
)
from jaxops._accelerate.patterns.factors import Factor, factors_of, gather_of, sources
from jaxops._accelerate.patterns.gathers import fill_of
from jaxops._accelerate.patterns.scatters import left_alone
from jaxops._accelerate.rewrite import Replacement, Rewrite

_REASON = "the rows are then never stored, here or in a gradient"


class _Found(NamedTuple):
    """Rows, the operands that make them, and their gather if they have one."""

    rows: edges.Rows
    operands: Sequence[Atom]
    gathers: Sequence[Equation]
    roundings: tuple[Any, ...] = ()


def _rows(factor: Factor, shape: tuple, rank: int, graph: Graph) -> _Found | None:
    """The factor as rows, in a product of this shape with `rank` axes of edges."""
    eqn = gather_of(factor, shape, graph)
    if eqn and eqn.invars[1].aval.ndim == rank + 1:
        access, fill = Access.of(eqn, graph), fill_of(eqn)
        table = before_widening(eqn.invars[0], graph)
        rows = edges.Rows(None, str(access.mode), fill, access.is_sorted)
        is_usual = access.mode != "fill" or fill.value == 0 or np.isnan(fill.value)
        return _Found(rows, [table, eqn.invars[1]], [eqn]) if is_usual else None
    row = {d for d in range(rank, len(shape)) if shape[d] != 1}
    if row and row <= factor.axes and rank - 1 not in factor.axes and shape[rank - 1] != 1:
        return _Found(edges.Rows(factor.dims), [factor.atom], [], factor.roundings)
    return None


def _weighted(
    factors: Sequence[Factor], shape: tuple, rank: int, graph: Graph
) -> tuple[_Found, Sequence[Factor]] | None:
    """The rows, and at most one weight, which is the same along a row's last axis."""
    last = max((d for d, n in enumerate(shape) if n != 1), default=0)
    for k, factor in enumerate(factors):
        weights = [*factors[:k], *factors[k + 1 :]]
        if all(last not in w.axes for w in weights) and (
            found := _rows(factor, shape, rank, graph)
        ):
            return found, weights
    return None


def _can_fuse(aval: Any) -> bool:
    is_static = not any(map(export.is_symbolic_dim, aval.shape))
    return aval.dtype in FLOATS and is_static and aval.size != 0


def _rounded_first(options: tuple, *operands: Array) -> Array:
    function, own, roundings = options
    rounded = (functools.reduce(lax.convert_element_type, *x) for x in zip(roundings, operands))
    return function(own, *rounded)


def _rewrite(
    pattern: str, eqn: Equation, graph: Graph, function: Any, layout: Any, *parts: Any
) -> Rewrite:
    """`parts` are what was `_Found`, the weights and any indices, in the order of the operands."""
    found = [part for part in parts if isinstance(part, _Found)]
    options = edges.Sum(
        layout,
        tuple(part.rows for part in found),
        tuple(part.dims for part in parts if isinstance(part, Factor)),
        eqn.outvars[0].aval.dtype,
        graph.scope.deterministic,
        all(graph.comes_from_memory(part.operands[0]) for part in found),
    )
    operands, roundings = [], []
    for part in parts:
        for atom in part.operands if isinstance(part, _Found) else [getattr(part, "atom", part)]:
            operands.append(atom)
            roundings.append(getattr(part, "roundings", ()))
    replacements = []
    for last in with_rounding(eqn, graph):
        own = function, options._replace(dtype=last.outvars[0].aval.dtype), tuple(roundings)
        replacements.append(Replacement(last, _rounded_first, own, operands))
    gathers = [gather for part in found for gather in part.gathers]
    return Rewrite(pattern, "gather_reduce", _REASON, replacements, gathers)


def into_segments(eqn: Equation, graph: Graph) -> Rewrite | None:
    """``zeros.at[targets].add(weights * rows)``"""
    (base, indices, updates), access = eqn.invars, Access.of(eqn, graph)
    if not (_can_fuse(updates.aval) and access.takes_rows and graph.constant(base) == 0):
        return None
    if left_alone(eqn, graph):
        return None
    shape = updates.aval.shape
    match = _weighted(factors_of(updates, graph), shape, indices.aval.ndim - 1, graph)
    if match is None:
        return None
    pattern = f"{'gather' if match[0].gathers else 'broadcast'} and scatter-add"
    return _rewrite(pattern, eqn, graph, edges.into_segments, access, match[0], *match[1], indices)


def _reduced(
    eqn: Equation, graph: Graph, factors: Sequence[Factor], shape: tuple, kept: Sequence[int]
) -> Rewrite | None:
    """A sum of the product of the factors, which leaves its axes `kept`, in that order."""
    gather = next(filter(None, (gather_of(factor, shape, graph) for factor in factors)), None)
    summed = [d for d, n in enumerate(shape) if d not in kept and n != 1]
    if gather is None or not summed:
        return None
    rank, layout = gather.invars[1].aval.ndim - 1, (shape, tuple(kept))
    if summed[-1] < rank:
        match = _weighted(factors, shape, rank, graph)
        if match is None or not match[0].gathers:
            return None
        return _rewrite("gather and sum", eqn, graph, edges.over_edges, layout, match[0], *match[1])
    are_last = all(d < summed[0] or shape[d] == 1 for d in kept)
    sides = [_rows(factor, shape, rank, graph) for factor in factors]
    if summed[0] < rank or not are_last or len(sides) != 2 or sides[0] is None or sides[1] is None:
        return None
    for one, other, factor in zip(sides, sides[::-1], factors):
        assert one is not None and other is not None
        if min(factor.axes) >= rank or not edges.can_dot(one.rows, other.operands[0].aval, shape):
            return None
    return _rewrite("gather and dot product", eqn, graph, edges.dot_products, layout, *sides)


def over_axes(eqn: Equation, graph: Graph) -> Rewrite | None:
    """``(weights * rows).sum(axes of the edges)``, or ``(rows * rows).sum(axes of a row)``"""
    [terms] = eqn.invars
    if not _can_fuse(terms.aval):
        return None
    kept = [d for d in range(terms.aval.ndim) if d not in eqn.params["axes"]]
    return _reduced(eqn, graph, factors_of(terms, graph), terms.aval.shape, kept)


def contraction(eqn: Equation, graph: Graph) -> Rewrite | None:
    """The same two sums as an einsum, in which one operand has every axis."""
    contracted, batch = eqn.params["dimension_numbers"]
    if not all(_can_fuse(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return None
    if rounds_operands(eqn):
        return None
    for large, small in (0, 1), (1, 0):
        shared = dict(zip(*((*contracted[k], *batch[k]) for k in (small, large))))
        whole, other = eqn.invars[large], eqn.invars[small]
        if len(shared) == other.aval.ndim:
            factors = Factor.of(whole), Factor.of(other, [shared[d] for d in sorted(shared)])
            free = [d for d in range(whole.aval.ndim) if d not in shared.values()]
            kept = [*batch[large], *free]
            return _reduced(eqn, graph, sources(factors, graph), whole.aval.shape, kept)
    return None
