"""The recursive pass that rewrites a jaxpr and its inner jaxprs, whatever the patterns match."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import DropVar, Jaxpr

from jaxops._accelerate import calls, guards, sparse
from jaxops._accelerate.arguments import Packed, traceable
from jaxops._accelerate.choice import Finding, choose, kept
from jaxops._accelerate.constants import imaginary_constants, imaginary_inputs
from jaxops._accelerate.graph import Equation, Graph, Scope
from jaxops._accelerate.obstacles import with_obstacles
from jaxops._accelerate.patterns import PATTERNS, STARTS
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.repeatable import hidden_scatter, is_repeatable
from jaxops._accelerate.report import source_of
from jaxops._accelerate.rewrite import Leave, Rewrite
from jaxops._accelerate.splice import Splicer, spliced_op
from jaxops._core.primitive import ROUTES

_TRANSPARENT = {"custom_vmap_call", "call_hi_primitive", "custom_vjp_call", "run_state"}
"""Primitives whose jaxprs show all the code that they run, even if the walk cannot rewrite it."""


def _no_fixed_order(eqn: Equation, answer: Leave) -> ValueError:
    return ValueError(
        f"accelerate: deterministic=True cannot fix the order of the {answer.pattern} at "
        f"{source_of(eqn)}, because {answer.reason}."
    )


def _is_unknown(eqn: Equation) -> bool:
    """Whether the walk has no rule that tells if this equation is deterministic."""
    is_ours = eqn.primitive in ROUTES or eqn.primitive is guards.guard_p
    return not (is_repeatable(eqn) or name_of(eqn) in PATTERNS or is_ours or calls.is_call(eqn))


def _in_fixed_order(eqn: Equation) -> Equation:
    """Sets ``deterministic=True`` on a jaxops primitive that was bound without it."""
    if eqn.primitive not in ROUTES or eqn.params.get("deterministic", True):
        return eqn
    return eqn.replace(params=eqn.params | {"deterministic": True})


class Walk:
    """One rewriting pass over a program. Each distinct jaxpr is rewritten once.

    Attributes:
        found: the sites, in the program's order.
    """

    def __init__(self, deterministic: bool, explains: bool = False) -> None:
        """With `deterministic`, a nondeterministic site raises, unless `explains` is set."""
        self.found: list[Finding] = []
        self._deterministic, self._explains, self._splicer = deterministic, explains, Splicer()
        self._has_sites = functools.cache(self._search)
        self.rewritten = functools.cache(self._rewrite)
        self._listed = functools.cache(self._list_unreachable)

    def call(self, scope: Scope, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A call of `function`, traced and rewritten. Arguments and results may be static."""
        function, args, kwargs = traceable(function, args, kwargs)
        # As one call of `jax.jit`, the rewritten equations need not be bound again one by one.
        closed, results = jax.make_jaxpr(jax.jit(function), return_shape=True)(*args, **kwargs)
        jaxpr = self.rewritten(closed.jaxpr, scope)
        arrays = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves((args, kwargs)))
        return Packed(results.layout, arrays).unpacked()

    def _search(self, jaxpr: Jaxpr) -> bool:
        return any(map(self._needs_visit, jaxpr.eqns))

    def _needs_visit(self, eqn: Equation) -> bool:
        return bool(
            name_of(eqn) in STARTS
            or spliced_op(eqn)
            or sparse.is_product(eqn, self._deterministic)
            or calls.has_rules(eqn, count_jaxs=self._deterministic)
            or (self._deterministic and (_in_fixed_order(eqn) is not eqn or _is_unknown(eqn)))
            or any(map(self._has_sites, calls.jaxprs_in(eqn)))
        )

    def _rewrite(self, jaxpr: Any, scope: Scope) -> Any:
        if constants := imaginary_constants(jaxpr):
            scope = scope._replace(imaginary=scope.imaginary | constants)
        if not isinstance(jaxpr, Jaxpr):  # Older JAX has a class of its own for a closed jaxpr.
            inner = self.rewritten(jaxpr.jaxpr, scope)
            return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        if not self._has_sites(jaxpr):
            return jaxpr
        graph = Graph(jaxpr, scope, self._has_sites)
        eqns, sites = choose(graph)
        if self._explains:
            sites = with_obstacles(graph, eqns, sites)
        replacements = {
            replacement.eqn: (answer.op, replacement, [site, *answer.covers])
            for site, answer in sites.values()
            if isinstance(answer, Rewrite)
            for replacement in answer.replacements
        }
        scope = scope._replace(outermost=scope.outermost and len(eqns) == 1)
        # Every equation stays for checkify to see. JAX drops the unused ones before it compiles.
        new, used = [], set(eqns)
        for eqn in graph.program:
            site, answer = sites.get(eqn, (eqn, None))
            if answer:
                self._record(site, answer)
            if eqn not in used:
                new.append(eqn)
            elif eqn in replacements:
                new.append(eqn.replace(outvars=[DropVar(v.aval) for v in eqn.outvars]))
                op, replacement, originals = replacements[eqn]
                new += guards.with_index_checks(self._splicer.equation(op, replacement), originals)
            elif isinstance(answer, Leave) and answer.gradient_varies:
                refuse = functools.partial(_refuse_gradient, eqn, answer)
                new += guards.with_guarded_result(eqn, refuse)
            else:
                new += self._visit(eqn, scope)
        if new == graph.program:
            return jaxpr
        return jaxpr.replace(eqns=new, outvars=graph.results, debug_info=jaxpr.debug_info)

    def _record(self, eqn: Equation, answer: Rewrite | Leave) -> None:
        is_strict = self._deterministic and not self._explains
        if is_strict and isinstance(answer, Leave) and answer.varies:
            raise _no_fixed_order(eqn, answer)
        self.found.append((eqn, answer))

    def _visit(self, eqn: Equation, scope: Scope) -> list[Equation]:
        """The equations to emit for one that no pattern replaces."""
        if not self._needs_visit(eqn):
            return [eqn]
        if eqn.primitive in ROUTES:
            return [_in_fixed_order(eqn) if self._deterministic else eqn]
        if op := spliced_op(eqn):
            answer = Rewrite(op, op, "it was accelerated before", (), fuses=op == "gather_reduce")
            self.found.append((eqn, answer))
            return [calls.entered(eqn, _Inside(Walk(True), scope)) if self._deterministic else eqn]
        if calls.is_call(eqn):
            outermost = scope.outermost and name_of(eqn) == "jit"
            in_loop = scope.in_loop or name_of(eqn) in calls.LOOPS
            imaginary = imaginary_inputs(eqn, scope.imaginary)
            scope = scope._replace(outermost=outermost, in_loop=in_loop, imaginary=imaginary)
            return [calls.entered(eqn, _Inside(self, scope))]
        self._inspect(eqn, scope, calls.title_of(eqn), lowers=self._deterministic)
        if self._deterministic and _is_unknown(eqn):
            return guards.with_guarded_operands(eqn, functools.partial(_check_derivative, eqn))
        return [eqn]

    def _inspect(self, eqn: Equation, scope: Scope, outer: str, lowers: bool) -> None:
        """Records the sites inside an equation that is not rewritten.

        With `lowers`, each unknown primitive is lowered to look for a scatter. That is not possible
        for the primitives inside a kernel.
        """
        jaxprs = list(calls.jaxprs_in(eqn))
        is_code = calls.is_call(eqn) or (name_of(eqn) in _TRANSPARENT and bool(jaxprs))
        for jaxpr in filter(self._has_sites, jaxprs):
            self._listed(jaxpr, scope, outer, lowers and is_code)
        if lowers and not is_code and _is_unknown(eqn) and (reason := hidden_scatter(eqn)):
            self._record(eqn, Leave(calls.title_of(eqn), reason, varies=True))

    def _list_unreachable(self, jaxpr: Jaxpr, scope: Scope, outer: str, lowers: bool) -> None:
        reason = f"it is inside {outer}, which accelerate does not enter"
        eqns, sites = choose(Graph(jaxpr, scope, self._has_sites))
        for site, answer in sites.values():
            self._record(site, kept(site, answer, reason))
        for eqn in eqns:
            if self._deterministic and _in_fixed_order(eqn) is not eqn:
                self._record(eqn, Leave(ROUTES[eqn.primitive].op, reason, varies=True))
            self._inspect(eqn, scope, outer, lowers)


class _Inside(NamedTuple):
    """The `calls.Rewriter` of a walk. A rule is traced later, and gets a walk of its own."""

    walk: Walk
    scope: Scope

    def jaxpr(self, jaxpr: Any) -> Any:
        return self.walk.rewritten(jaxpr, self.scope)

    def later_jaxpr(self, jaxpr: Any) -> Any:
        return Walk(self.scope.deterministic).rewritten(jaxpr, self.scope)

    def later_call(self, function: Callable[..., Any], *args: Any) -> Any:
        return Walk(self.scope.deterministic).call(self.scope, function, *args)


def _refuse_gradient(eqn: Equation, answer: Leave, order: int, reverse: bool) -> None:
    if reverse:
        raise _no_fixed_order(eqn, answer)


def _check_derivative(eqn: Equation, position: int, order: int, reverse: bool) -> None:
    """Raises if a derivative of an equation that the walk did not enter is nondeterministic."""
    try:
        jaxpr = guards.derivative_of(eqn, position, order, reverse)
    except (NotImplementedError, TypeError):
        if reverse:
            raise
        return  # A primitive may have a gradient and no forward mode.
    walk, title = Walk(True, explains=True), calls.title_of(eqn)
    walk._listed(jaxpr, Scope(True), title, True)
    for _, answer in walk.found:
        if isinstance(answer, Leave) and answer.varies:
            reason = f"it has a {answer.pattern}, which accelerate cannot reach"
            raise _no_fixed_order(eqn, Leave(f"derivative of {title}", reason))
