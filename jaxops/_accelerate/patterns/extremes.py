"""Patterns that fuse a gather with a segment maximum or minimum, and the gradient of that."""

import jax
import numpy as np
from jax import Array, lax

from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns.access import Access
from jaxops._accelerate.patterns.conversions import FLOATS
from jaxops._accelerate.patterns.normal_form.forms import only_factor
from jaxops._accelerate.patterns.normal_form.plans import Planner
from jaxops._accelerate.patterns.normal_form.recipes import later, replacement
from jaxops._accelerate.patterns.normal_form.terms import Labelled, origins
from jaxops._accelerate.patterns.normal_form.updates import Scatter
from jaxops._accelerate.patterns.sums import FUSED
from jaxops._accelerate.patterns.templates import indexing, matched
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Replacement, Rewrite
from jaxops._core.primitive import of_operands

# Templates for JAX's gradient. It divides a segment's cotangent among the rows that tie for the
# extreme, and the table's initial element if that ties too.
_EXTREME = "gather", "extremes", "targets again"
_TIES = "gather", ("scatter-add", 0, "counted", ("select_n", "is tied", 0, 1)), "targets again"
_SHARE = "select_n", "base is tied", ("div", 1, _TIES), ("div", 1, ("add", _TIES, 1))
_OF_ROWS = "mul", ("gather", "cotangent", "targets"), ("select_n", "is tied", 0, _SHARE)


def _negated(x: Labelled) -> Labelled:
    return Labelled(later(lax.neg, x.array), x.axes)


def of_rows(eqn: Equation, graph: Graph) -> Rewrite | None:
    """``segment_max(x[sources], targets)``, or the minimum."""
    base, is_max = eqn.invars[0], name_of(eqn) == "scatter-max"
    if base.aval.dtype not in FLOATS or graph.constant(base) != (-np.inf if is_max else np.inf):
        return None
    scatter, access = Scatter.of(eqn, graph), Access.of(eqn, graph)
    factor = scatter and only_factor(scatter.form, scatter.shape)
    if not (scatter and factor and factor.read) or scatter.target.size != access.size:
        return None
    [term], read = scatter.form, factor.read
    if not is_max:
        factor = factor._replace(read=read._replace(table=_negated(read.table)))
    planner = Planner(graph, base.aval.dtype)
    value = planner.maxima(term._replace(factors=(factor,)), *scatter.part(term))
    if value is None:
        return None
    result = scatter.result([value if is_max else _negated(value)], access, base.aval.dtype)
    pattern, covers = f"gather and {name_of(eqn)}", origins([term], "gather")
    return Rewrite(
        pattern, "gather_reduce", FUSED, [replacement(eqn, result)], covers=covers, fuses=True
    )


def _pulled_back(options: tuple, cotangent: Array, *operands: Array) -> Array:
    function, own, position = options

    def extremes(*operands: Array) -> Array:
        return function(own, *operands)

    _, pull_back = jax.vjp(of_operands(extremes, operands, [position]), operands[position])
    return pull_back(cotangent)[0]


def gradient(eqn: Equation, graph: Graph) -> Rewrite | None:
    """The gradient of `of_rows` with respect to its table, which JAX computes edge by edge."""
    names = matched(("scatter-add", 0, "sources", _OF_ROWS), eqn.outvars[0], graph, {})
    is_tied = "eq", ("gather", "table", "sources"), _EXTREME
    names = names and matched(is_tied, names["is tied"], graph, names)
    if not names or not (forward := graph.maker(names["extremes"], "scatter-max", "scatter-min")):
        return None
    base, _, rows = forward.invars
    write, indices = indexing(forward, graph)
    names |= {"base": base, "rows": rows}
    is_alike = names["targets"] == (write, indices) and all(
        access._replace(mode=write.mode) == write and own is indices
        for access, own in (names["targets again"], names["counted"])
    )
    has_ties = matched(("eq", "rows"), names["is tied"], graph, names) and matched(
        ("eq", ("gather", "base", "targets again"), _EXTREME), names["base is tied"], graph, names
    )
    if not (is_alike and has_ties and (fused := of_rows(forward, graph))):
        return None
    [(_, function, options, operands)] = fused.replacements
    places = [k for k, atom in enumerate(operands) if atom is names["table"]]
    if not places:
        return None
    options, operands = (function, options, places[0]), [names["cotangent"], *operands]
    return fused._replace(
        pattern=f"gradient of a {fused.pattern}",
        replacements=[Replacement(eqn, _pulled_back, options, operands)],
    )
