"""Chooses which rewrites to apply to one jaxpr, when several patterns match an equation.

A *site* is an equation that some pattern matches. Inner jaxprs are handled separately.
"""

import collections
from collections.abc import Iterator

import jax.numpy as jnp

from jaxops._accelerate.graph import Equation, Graph, needed
from jaxops._accelerate.patterns import PATTERNS
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Leave, Rewrite
from jaxops._core.compat import has_layout

Finding = tuple[Equation, Rewrite | Leave]
"""A site's equation, and the decision to rewrite it or leave it."""


def kept(eqn: Equation, answer: Rewrite | Leave, reason: str) -> Leave:
    """The answer for a site that must stay as it is, whatever its pattern would do."""
    if isinstance(answer, Leave):
        return answer._replace(reason=reason)
    is_sum = name_of(eqn) in ("scatter-add", "scatter-sub")
    is_inexact = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
    order_matters = name_of(eqn) == "scatter" or (is_sum and is_inexact)
    return Leave(answer.pattern, reason, order_matters and not eqn.params["unique_indices"])


def _failing(rewrites: dict[Equation, Rewrite], stays: set[Equation]) -> list[Equation]:
    """The sites whose rewrite would absorb an equation that is still live.

    The other equations that such a site would absorb then stay live too, so failures propagate.
    """
    absorbers = collections.defaultdict(list)
    for site, rewrite in rewrites.items():
        for eqn in rewrite.absorbs:
            absorbers[eqn].append(site)
    pending, failing = [eqn for eqn in absorbers if eqn in stays], set()
    while pending:
        sites = absorbers.pop(pending.pop(), [])
        failing.update(sites)
        pending += [eqn for site in sites for eqn in rewrites[site].absorbs]
    return [site for site in rewrites if site in failing]


def choose(graph: Graph) -> tuple[list[Equation], dict[Equation, Finding]]:
    """Returns the equations that are live after rewriting, and the decision for each site.

    A site takes the first answer of its patterns whose absorbed equations all become dead. It is
    keyed by its own equation if that is live, and otherwise by the first live one that it replaces.
    """

    def answers(eqn: Equation) -> Iterator[Rewrite | Leave]:
        found = filter(None, (match(eqn, graph) for match in PATTERNS[name_of(eqn)]))
        if any(has_layout(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            return (kept(eqn, answer, "its arrays have explicit layouts") for answer in found)
        return found

    offers = {eqn: answers(eqn) for eqn in graph.eqns if name_of(eqn) in PATTERNS}
    chosen: dict[Equation, Rewrite | Leave | None] = {}
    undecided: list[Equation] | None = list(offers)
    while undecided is not None:
        chosen |= {eqn: next(offers[eqn], None) for eqn in undecided}
        rewrites = {eqn: x for eqn, x in chosen.items() if isinstance(x, Rewrite)}
        reads = {r.eqn: r.operands for x in rewrites.values() for r in x.replacements}
        eqns = needed(graph.eqns, graph.results, reads)
        stays = set(eqns)
        undecided = _failing(rewrites, stays) or None
    sites = {}
    for eqn, answer in chosen.items():
        replaced = [r.eqn for r in rewrites[eqn].replacements] if eqn in rewrites else []
        if answer and (places := [place for place in (eqn, *replaced) if place in stays]):
            sites[places[0]] = eqn, answer
    return eqns, sites
