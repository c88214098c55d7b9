"""Checks of traced values, which need `checkify`, with an error that says so.

Without `checkify`, a staged check fails when it is lowered, with a message that names no op. So the
condition first passes through a guard: an identity whose lowering comes before the check's, and
raises a better error.

`checkify` must take the guard out, and has no public hook for that. It does bind every equation
again as it removes the checks, so the guard drops out when it is bound from that module.
"""

import functools
import inspect
from typing import Any

import jax
from jax import Array
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def check(op: str, condition: Array, message: str, *values: Array) -> None:
    """`checkify.check` for the ``mode="raise"`` of `op`. `values` fill the fields of `message`."""
    if isinstance(condition, jax.core.Tracer) and _checkify_removes_the_guard():
        condition = _guard(condition, op=op)
    checkify.check(condition, message, *values)


def _called_by_checkify() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != checkify.checkify.__module__:
        frame = frame.f_back
    return frame is not None


class _Guard(Primitive):
    def bind(self, *operands: Any, **params: Any) -> Any:
        return operands[0] if _called_by_checkify() else super().bind(*operands, **params)


_guard_p = _Guard("needs_checkify")


def _guard(condition: Array, *, op: str) -> Array:
    """Adds the guard even under `checkify`, since JAX may reuse this trace without it."""
    return Primitive.bind(_guard_p, condition, op=op)


@functools.cache
def _checkify_removes_the_guard() -> bool:
    """If a later JAX does not, its own vaguer error is better than refusing a valid program."""
    checked = checkify.checkify(functools.partial(_guard, op=""))
    return all(eqn.primitive is not _guard_p for eqn in jax.make_jaxpr(checked)(True).eqns)


def _lower(ctx: mlir.LoweringRuleContext, condition: Any, *, op: str) -> list[Any]:
    if jax.config.values.get("jax_experimental_unsafe_xla_runtime_errors"):
        return [condition]  # With this setting, JAX runs a check without `checkify`.
    raise ValueError(
        f"{op}: mode='raise' cannot check traced indices in a compiled function without checkify. "
        "Wrap the function in jax.experimental.checkify.checkify and call throw() on the error "
        "that it returns, or choose another mode."
    )


_guard_p.def_impl(lambda condition, op: condition)
_guard_p.def_abstract_eval(lambda condition, op: condition)
ad.primitive_jvps[_guard_p] = lambda primals, tangents, op: (_guard(*primals, op=op), *tangents)
batching.fancy_primitive_batchers[_guard_p] = lambda _, xs, dims, op: (_guard(*xs, op=op), *dims)
mlir.register_lowering(_guard_p, _lower)
