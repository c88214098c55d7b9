"""The walk over a jaxpr and those inside it. It knows nothing of what the patterns match."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from jaxops._accelerate.arguments import Packed
from jaxops._accelerate.graph import Equation, Graph, Scope, is_part_of_jax, needed
from jaxops._accelerate.patterns import PATTERNS, STARTS
from jaxops._accelerate.report import source_of
from jaxops._accelerate.rewrite import Leave, Rewrite
from jaxops._accelerate.splice import Splicer, spliced_op, without_derivative

_LOOPS = {"scan", "while"}
_CALLS = _LOOPS | {
    *("jit", "closed_call", "call", "eval_jaxpr", "cond", "remat2", "shard_map"),
    *("custom_jvp_call", "custom_vjp_call", "custom_linear_solve"),
}
"""The primitives whose jaxprs are ordinary code. Those of a Pallas kernel, for example, are not."""
_RULES = "jvp_jaxpr_fun", "fwd_jaxpr_thunk"
"""The parameters that trace a derivative rule on demand. Each returns its jaxpr first."""

Finding = tuple[Equation, Rewrite | Leave]
"""A site's equation, and what became of it."""


def _has_users_rules(eqn: Equation) -> bool:
    is_custom = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return is_custom and not is_part_of_jax(eqn.params["call_jaxpr"].jaxpr)


def _jaxprs_in(eqn: Equation) -> Iterator[Jaxpr]:
    """JAX's high-level primitives, such as that of `custom_root`, keep theirs in an object."""
    yield from jaxprs_in_params(eqn.params)
    if eqn.primitive.name == "call_hi_primitive":
        for holder in eqn.params.values():
            own = getattr(holder, "params", {})
            yield from jaxprs_in_params({k: getattr(x, "jaxpr", x) for k, x in own.items()})


def _no_fixed_order(eqn: Equation, answer: Leave) -> str:
    return (
        f"accelerate: deterministic=True cannot fix the order of the {answer.pattern} at "
        f"{source_of(eqn)}, because {answer.reason}."
    )


def _failing(rewrites: dict[Equation, Rewrite], stays: set[Equation]) -> list[Equation]:
    """The sites that would absorb an equation that stays. All that they would absorb then stays."""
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


def _choose(graph: Graph) -> tuple[list[Equation], dict[Equation, Finding]]:
    """The equations that stay, and the sites, each under the first equation that is left of it.

    A site takes the first answer of its patterns whose absorbed equations do not stay.
    """

    def answers(eqn: Equation) -> Iterator[Rewrite | Leave]:
        return filter(None, (match(eqn, graph) for match in PATTERNS[eqn.primitive.name]))

    offers = {eqn: answers(eqn) for eqn in graph.eqns if eqn.primitive.name in PATTERNS}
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


class Walk:
    """Rewrites each distinct jaxpr once.

    Attributes:
        found: the sites, in the program's order.
    """

    def __init__(self, raises: bool = True) -> None:
        """With `raises`, a site that breaks the promise of a fixed order is an error."""
        self.found: list[Finding] = []
        self._raises, self._splicer = raises, Splicer()
        self._has_sites = functools.cache(self._search)
        self._rewritten = functools.cache(self._rewrite)
        self._listed = functools.cache(self._list_unreachable)

    def call(self, scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)``, traced and rewritten. Any leaf of the two may be static."""

        def packed(arguments: Packed) -> Packed:
            return Packed.of(function(*arguments.unpacked()))

        packed.__name__ = getattr(function, "__name__", "function")
        # As one call of `jax.jit`, the rewritten equations need not be bound again one by one.
        arguments = Packed.of(args)
        closed, results = jax.make_jaxpr(jax.jit(packed), return_shape=True)(arguments)
        jaxpr = self._rewritten(closed.jaxpr, scope)
        arrays = jax.core.eval_jaxpr(jaxpr, closed.consts, *arguments.arrays)
        return Packed(results.layout, arrays).unpacked()

    def _search(self, jaxpr: Jaxpr) -> bool:
        return any(
            eqn.primitive.name in STARTS
            or _has_users_rules(eqn)
            or spliced_op(eqn)
            or any(map(self._has_sites, _jaxprs_in(eqn)))
            for eqn in jaxpr.eqns
        )

    def _rewrite(self, jaxpr: Any, scope: Scope) -> Any:
        if not isinstance(jaxpr, Jaxpr):  # Older JAX has a class of its own for a closed one.
            inner = self._rewritten(jaxpr.jaxpr, scope)
            return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        if not self._has_sites(jaxpr):
            return jaxpr
        graph = Graph(jaxpr, scope, self._has_sites)
        eqns, sites = _choose(graph)
        replacements = {
            replacement.eqn: (answer.op, replacement)
            for _, answer in sites.values()
            if isinstance(answer, Rewrite)
            for replacement in answer.replacements
        }
        scope = scope._replace(outermost=scope.outermost and len(eqns) == 1)
        new = []
        for eqn in eqns:
            site, answer = sites.get(eqn, (eqn, None))
            if answer:
                self._record(site, answer, scope)
            if eqn in replacements:
                new.append(self._splicer.equation(*replacements[eqn]))
            elif isinstance(answer, Leave) and answer.gradient_varies:
                new.append(without_derivative(eqn, _no_fixed_order(eqn, answer)))
            else:
                new.append(self._enter(eqn, scope))
        if new == graph.eqns:
            return jaxpr
        return jaxpr.replace(eqns=new, outvars=graph.results, debug_info=jaxpr.debug_info)

    def _record(self, eqn: Equation, answer: Rewrite | Leave, scope: Scope) -> None:
        if self._raises and scope.deterministic and isinstance(answer, Leave) and answer.varies:
            raise ValueError(_no_fixed_order(eqn, answer))
        self.found.append((eqn, answer))

    def _enter(self, eqn: Equation, scope: Scope) -> Equation:
        """The equation, with the jaxprs and the derivative rules in it rewritten."""
        name = eqn.primitive.name
        if op := spliced_op(eqn):
            self.found.append((eqn, Rewrite(op, op, "it was accelerated before", ())))
            return _in_fixed_order(eqn) if scope.deterministic else eqn
        if not (_has_users_rules(eqn) or any(map(self._has_sites, _jaxprs_in(eqn)))):
            return eqn
        if name not in _CALLS:
            for jaxpr in _jaxprs_in(eqn):
                self._listed(jaxpr, scope, name)
            return eqn
        outermost, in_loop = scope.outermost and name == "jit", scope.in_loop or name in _LOOPS
        scope = scope._replace(outermost=outermost, in_loop=in_loop)
        rewrite = functools.partial(_map_jaxprs, lambda j: self._rewritten(j, scope), eqn.params)
        params = _inside_shard_map(eqn, rewrite) if name == "shard_map" else rewrite()
        if name.startswith("custom_") and "call_jaxpr" in params:
            params |= _with_rewritten_rules(scope, params)
        is_same = all(params[key] is value for key, value in eqn.params.items())
        return eqn if is_same else eqn.replace(params=params)

    def _list_unreachable(self, jaxpr: Jaxpr, scope: Scope, outer: str) -> None:
        reason = f"it is inside {outer}, which accelerate does not enter"
        eqns, sites = _choose(Graph(jaxpr, scope, self._has_sites))
        for site, answer in sites.values():
            is_scatter = site.primitive.name.startswith("scatter")
            varies = answer.varies if isinstance(answer, Leave) else is_scatter
            self._record(site, Leave(answer.pattern, reason, varies), scope)
        for eqn in eqns:
            for inner in filter(self._has_sites, _jaxprs_in(eqn)):
                self._listed(inner, scope, outer)


def _map_jaxprs(function: Callable[[Any], Any], params: dict[str, Any]) -> dict[str, Any]:
    """The parameters, with `function` applied to each jaxpr. Unchanged ones stay the same."""

    def mapped(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return function(value)
        if not isinstance(value, tuple):
            return value
        items = list(map(mapped, value))
        if all(new is old for new, old in zip(items, value)):
            return value
        return getattr(value, "_make", tuple)(items)

    return {name: mapped(value) for name, value in params.items()}


def _in_fixed_order(eqn: Equation) -> Equation:
    """An equation from an earlier `accelerate`, which may have allowed any order."""

    def ordered(jaxpr: Any) -> Any:
        if not isinstance(jaxpr, Jaxpr):
            return jaxpr.replace(jaxpr=ordered(jaxpr.jaxpr))
        return jaxpr.replace(eqns=list(map(_in_fixed_order, jaxpr.eqns)))

    order = {"deterministic": True} if "deterministic" in eqn.params else {}
    return eqn.replace(params=_map_jaxprs(ordered, eqn.params) | order)


def _inside_shard_map(eqn: Equation, function: Callable[[], Any]) -> Any:
    """Calls `function` with the axes and the checks that the body of this `shard_map` has."""
    results = []
    body = jax.shard_map(
        lambda: results.append(function()),
        mesh=eqn.params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    with eqn.ctx.manager:
        jax.eval_shape(body)
    return results[0]


def _with_rewritten_rules(scope: Scope, params: dict[str, Any]) -> dict[str, Any]:
    """A custom derivative's rules. They have no jaxprs until something differentiates them."""

    def traced(rule: Any, *args: Any) -> Any:
        jaxpr, *rest = rule.call_wrapped(*args)
        return Walk()._rewritten(jaxpr, scope), *rest

    def called(rule: Any, *args: Any) -> Any:
        return Walk().call(scope, rule.call_wrapped, *args)

    wrappers = dict.fromkeys(_RULES, traced) | {"bwd": called}
    return {
        name: linear_util.wrap_init(
            functools.partial(wrapper, params[name]), debug_info=params[name].debug_info
        )
        for name, wrapper in wrappers.items()
        if name in params
    }
