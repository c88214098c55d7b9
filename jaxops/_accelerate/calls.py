"""Rewrites the inner jaxprs of higher-order primitives, such as `jit`, `scan` and `shard_map`.

A *call* is an equation of such a primitive. The rules of a custom derivative are wrapped, so that
they are rewritten when JAX traces them.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, jaxprs_in_params

from jaxops._accelerate.graph import Equation, is_part_of_jax
from jaxops._accelerate.primitives import name_of
from jaxops._core.compat import takes_accumulators

LOOPS = {"scan", "while"}
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "custom_lin", "linear_call", "remat_opt"}
_CALLS = {
    *("jit", "closed_call", "call", "eval_jaxpr", "cond", "remat2", "shard_map"),
    *("custom_linear_solve", "composite", "xla_metadata_call", *LOOPS, *_WITH_RULES),
}
"""The primitives whose jaxprs are ordinary code. Those of a Pallas kernel, for example, are not."""
_TRACERS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "transpose_thunk", "fun_jaxpr_thunk"}
"""The parameters that hold a thunk, which traces a rule and returns its jaxpr first."""

# Under `jax_remat3`, `jax_custom_vjp3` and `jax_custom_jvp3`, a call is a high-level primitive: an
# object with parameters of its own, which is the one parameter of its equation.
_HIGH_CALLS = {"RematTraced", "CustomVJPTraced", "CustomJVPTraced"}
_HIGH_RULES = {"fwd", "bwd", "jvp_fun", "jvp_rule"}


class Rewriter(Protocol):
    """Rewrites a call's jaxprs at once, and its rules when JAX comes to trace them."""

    def jaxpr(self, jaxpr: Any) -> Any: ...

    def later_jaxpr(self, jaxpr: Any) -> Any: ...

    def later_call(self, function: Callable[..., Any], *args: Any) -> Any: ...


def _high_level(eqn: Equation) -> Any:
    return eqn.params["_prim"] if name_of(eqn) == "call_hi_primitive" else None


def title_of(eqn: Equation) -> str:
    """What to call an equation's primitive in a message."""
    return type(high).__name__ if (high := _high_level(eqn)) else eqn.primitive.name


def jaxprs_in(eqn: Equation) -> Iterator[Jaxpr]:
    yield from jaxprs_in_params(eqn.params)
    if high := _high_level(eqn):
        yield from jaxprs_in_params({k: getattr(x, "jaxpr", x) for k, x in high.params.items()})


def is_call(eqn: Equation) -> bool:
    """Whether `entered` reaches all the code of this equation, and that of its derivatives."""
    if high := _high_level(eqn):
        kind = type(high)
        is_jaxs = kind.__module__.startswith("jax.") and kind.__name__ in _HIGH_CALLS
        # A rule with symbolic zeros may pass its arrays in objects that are not pytrees.
        extras = "symbolic_zeros", "remat_rules", "bwd_accums"
        return is_jaxs and not any(map(high.params.get, extras))
    is_known = name_of(eqn) in _CALLS
    return is_known and not ("bwd" in eqn.params and takes_accumulators(eqn.params["bwd"]))


def has_rules(eqn: Equation, count_jaxs: bool) -> bool:
    """Whether a call has custom derivative rules. `count_jaxs` includes JAX's own, as of `relu`."""
    if high := _high_level(eqn):
        return is_call(eqn) and not _HIGH_RULES.isdisjoint(high.params)
    if name_of(eqn) == "custom_jvp_call":
        return count_jaxs or not is_part_of_jax(eqn.params["call_jaxpr"].jaxpr)
    return name_of(eqn) in _WITH_RULES


def entered(eqn: Equation, rewriter: Rewriter) -> Equation:
    """A call with its jaxprs and its rules rewritten."""
    if high := _high_level(eqn):
        return eqn.replace(params={"_prim": _entered_object(high, rewriter)})
    rewrite = functools.partial(_map_jaxprs, rewriter.jaxpr, eqn.params)
    params = _inside_shard_map(eqn, rewrite) if name_of(eqn) == "shard_map" else rewrite()
    for name in params.keys() & {*_TRACERS, "bwd"}:
        params[name] = _rewritten_rule(params[name], name in _TRACERS, rewriter)
    is_same = all(params[key] is value for key, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def _rewritten_rule(rule: Any, gives_jaxpr: bool, rewriter: Rewriter) -> Any:
    function = getattr(rule, "call_wrapped", rule)

    def rewritten(*args: Any) -> Any:
        if not gives_jaxpr:
            return rewriter.later_call(function, *args)
        jaxpr, *rest = function(*args)
        return rewriter.later_jaxpr(jaxpr), *rest

    if function is rule:
        return functools.cache(rewritten)
    return linear_util.wrap_init(rewritten, debug_info=rule.debug_info)


def _entered_object(high: Any, rewriter: Rewriter) -> Any:
    params = _map_jaxprs(rewriter.jaxpr, high.params)
    for name in params.keys() & _HIGH_RULES:
        rule = functools.partial(rewriter.later_call, params[name])
        params[name] = functools.update_wrapper(rule, params[name], updated=())
    if (traced := params.get("traced")) and rewriter.jaxpr(traced.jaxpr) is not traced.jaxpr:
        jaxpr = rewriter.jaxpr(traced.jaxpr)

        def call(*args: Any) -> Any:
            return traced.out_tree.unflatten(jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))

        call.__name__ = traced.fun_name
        params["traced"] = jax.jit(call).trace(*traced.in_avals[0])
    high = copy.copy(high)
    vars(high).update(params, params=params)
    return high


def _map_jaxprs(function: Callable[[Any], Any], params: dict[str, Any]) -> dict[str, Any]:
    """The parameters, with `function` applied to each jaxpr. Others keep their identity.."""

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
