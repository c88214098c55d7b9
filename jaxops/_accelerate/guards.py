"""Calls a hook when a transformation outside `accelerate` differentiates an equation.

A *guard* is an identity primitive on one operand or result of the equation. Its derivative rules
call a hook, so a function that nobody differentiates pays nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import jet
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, Primitive, Var, new_jaxpr_eqn, no_effects
from jax.interpreters import ad, batching, mlir

from jaxops._accelerate.graph import Atom, Equation
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.repeatable import LINEARIZED, bound
from jaxops._core.primitive import of_operands

_INDEXING = "gather", "dynamic_slice", "scatter"

Hook = Callable[..., None]
"""``hook(order, reverse, *extras)`` gets the derivative's order and mode, and extra operands."""


def _jvp(primals: Any, tangents: Any, *, hook: Hook, order: int) -> tuple[Array, Array]:
    hook(order + 1, False, *primals[1:])
    value = guard_p.bind(*primals, hook=hook, order=order)
    return value, guard_p.bind(tangents[0], *primals[1:], hook=hook, order=order + 1)


def _transpose(ct: Any, _: Any, *extras: Array, hook: Hook, order: int) -> list[Any]:
    if not isinstance(ct, ad.Zero):
        hook(max(order, 1), True, *extras)
        ct = guard_p.bind(ct, *extras, hook=hook, order=order)
    return [ct, *[None] * len(extras)]


def _replicated(x: Array, dim: int | None) -> Array:
    """Replicates the batch axis, since the arrays that a hook creates are not sharded along it."""
    sharding = jax.typeof(x).sharding
    if dim is None or sharding.spec[dim] is None:
        return x
    parts = (None if d == dim else part for d, part in enumerate(sharding.spec))
    return jax.reshard(x, sharding.update(spec=jax.P(*parts)))


def _batch(axis_data: Any, operands: Any, dims: Any, *, hook: Hook, order: int) -> Any:
    def mapped(order: int, reverse: bool, *extras: Array) -> None:
        whole = map(_replicated, extras, dims[1:])
        jax.vmap(functools.partial(hook, order, reverse), tuple(dims[1:]))(*whole)

    is_mapped = any(dim is not None for dim in dims[1:])
    return guard_p.bind(*operands, hook=mapped if is_mapped else hook, order=order), dims[0]


guard_p = Primitive("guard")
guard_p.def_impl(lambda x, *_, **params: x)
guard_p.def_abstract_eval(lambda x, *_, **params: x)
ad.primitive_jvps[guard_p] = _jvp
ad.primitive_transposes[guard_p] = _transpose
batching.fancy_primitive_batchers[guard_p] = _batch
jet.jet_rules[guard_p] = lambda primals, series, **_: (primals[0], series[0])
mlir.register_lowering(guard_p, lambda _, x, *extras, **params: [x])


def _is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def _guard(eqn: Equation, operands: Sequence[Atom], result: Var, hook: Hook) -> Equation:
    params = {"hook": hook, "order": 0}
    return new_jaxpr_eqn(operands, [result], guard_p, params, no_effects, eqn.source_info, eqn.ctx)


def with_guarded_operands(eqn: Equation, hook: Hook) -> list[Equation]:
    """Guards each inexact operand.

    The hook gets the operand's position as its first argument, and runs once for each derivative.
    """
    operands, guards, hook = list(eqn.invars), [], functools.cache(hook)
    for k, old in enumerate(eqn.invars):
        if isinstance(old, Var) and _is_inexact(old.aval):
            operands[k] = Var(old.aval)
            guards.append(_guard(eqn, [old], operands[k], functools.partial(hook, k)))
    return [*guards, eqn.replace(invars=operands)]


def with_guarded_result(eqn: Equation, hook: Hook, extras: Sequence[Atom] = ()) -> list[Equation]:
    [old] = eqn.outvars
    if not _is_inexact(old.aval):
        return [eqn]
    new = Var(old.aval)
    return [eqn.replace(outvars=[new]), _guard(eqn, [new, *extras], old, hook)]


def with_index_checks(eqn: Equation, originals: Sequence[Equation]) -> list[Equation]:
    """Guards a replacement, so that its backward pass repeats the original indexing ops.

    Their results are unused, and they are there for checkify to check their indices. JAX drops
    unused equations when it takes a gradient, so checkify would otherwise miss them.
    """

    originals = [old for old in originals if name_of(old).startswith(_INDEXING)]

    def is_index(atom: Atom) -> bool:
        return jnp.issubdtype(atom.aval.dtype, jnp.integer)

    def repeat(_: int, reverse: bool, *extras: Array) -> None:
        indices = iter(extras)
        for old in originals if reverse else ():
            with source_info_util.user_context(old.source_info.traceback):
                bound(old, *(next(indices) if is_index(x) else _zeros(x) for x in old.invars))

    extras = [atom for old in originals for atom in old.invars if is_index(atom)]
    return with_guarded_result(eqn, repeat, extras) if extras and len(eqn.outvars) == 1 else [eqn]


def _zeros(atom: Atom) -> Array:
    return ad.instantiate_zeros(ad.Zero(atom.aval))


def derivative_of(eqn: Equation, position: int, order: int, reverse: bool) -> Jaxpr:
    """The jaxpr of a derivative of this one equation with respect to one operand."""

    def differentiated(function: Callable[..., Any], x: Array) -> Any:
        if not reverse:
            return jax.jvp(function, [x], [x])
        if name_of(eqn) in LINEARIZED:
            return jax.linear_transpose(function, x)(list(map(_zeros, eqn.outvars)))
        results, pull_back = jax.vjp(function, x)
        return pull_back(results)

    def inexact_results(*operands: Any) -> list[Array]:
        return [x for x in bound(eqn, *operands) if _is_inexact(jax.typeof(x))]

    def derivative(*operands: Any) -> Any:
        function = of_operands(inexact_results, operands, [position])
        for _ in range(order):
            function = functools.partial(differentiated, function)
        return function(operands[position])

    with eqn.ctx.manager:
        return jax.make_jaxpr(derivative)(*(atom.aval for atom in eqn.invars)).jaxpr
