"""The one place that turns an op's rules into a registered primitive."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops._core.lowering import Routes, check_implementation, lower
from jaxops._core.settings import unchecked
from jaxops._core.target import PLATFORMS

Rule = Callable[..., Any]

ROUTES: dict[Primitive, Routes] = {}
"""Every primitive that `define` made."""


class Route(TypedDict):
    """The parameters of an indexing primitive that its derivatives pass on unchanged.

    Attributes:
        deterministic, implementation: as the user gave them. `accelerate` may set `deterministic`
            to None, which leaves the choice to the lowering.
        op: the function that the user called.
        alone: whether the op is a whole program, as in an eager call, with nothing to fuse with.
    """

    deterministic: bool | None
    implementation: str
    op: NotRequired[str]
    alone: NotRequired[bool]


def bind(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """Binds operands that may vary over different `shard_map` axes, as lax's functions do."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    cast = [
        x if axes == union else lax.pcast(x, tuple(sorted(union - axes, key=str)), to="varying")
        for x, axes in zip(operands, varying)
    ]
    return primitive.bind(*cast, **params)


def _result(rule: Rule, op: str, /, *avals: Any, **params: Any) -> Any:
    check_implementation(params.get("op", op), params.get("implementation", "auto"))
    return rule(*avals, **params)


def _batch(
    rule: Rule, primitive: Primitive, _: Any, operands: Any, dims: Any, /, **params: Any
) -> Any:
    if any(dim is not None for dim in dims):
        return rule(primitive, operands, dims, **params)
    result = primitive.bind(*operands, **params)
    return result, [None] * len(result) if primitive.multiple_results else None


def define(
    name: str,
    routes: Routes,
    *,
    result: Rule,
    jvp: Rule,
    batch: Rule,
    taylor: Rule | None = None,
    transpose: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """Registers a primitive.

    A primitive that has kernels takes the parameter `implementation`. It also takes ``alone=True``
    from a caller who knows that XLA has nothing to fuse it with, as in an eager call.

    Args:
        name: its name in a jaxpr.
        routes: how it is computed.
        result: ``result(*avals, **params)``, the abstract evaluation.
        jvp: ``jvp(primitive, primals, tangents, **params)``. A tangent may be `ad.Zero`.
        batch: ``batch(primitive, operands, dims, **params)``. At least one dim is not None.
        taylor: ``taylor(primitive, primals, series, **params)``, the rule for `jet`, if any.
        transpose: ``transpose(cotangent, *operands, **params)``, where it is linear.
        multiple_results: whether it returns a sequence.
    """
    primitive = Primitive(name)
    ROUTES[primitive] = routes
    primitive.multiple_results = multiple_results
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(functools.partial(_result, unchecked(result), routes.op))
    ad.primitive_jvps[primitive] = functools.partial(unchecked(jvp), primitive)
    if transpose is not None:
        ad.primitive_transposes[primitive] = unchecked(transpose)
    batching.fancy_primitive_batchers[primitive] = functools.partial(
        _batch, unchecked(batch), primitive
    )
    if taylor is not None:
        jet.jet_rules[primitive] = functools.partial(unchecked(taylor), primitive)
    rule = functools.partial(lower, routes)
    mlir.register_lowering(primitive, functools.partial(rule, "other"))
    for platform in PLATFORMS:
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform)
    return primitive


def is_zero(tangent: Any) -> bool:
    """Whether a tangent or cotangent is a symbolic zero."""
    return isinstance(tangent, ad.Zero)


def of_operands(function: Rule, operands: Sequence[Any], chosen: Sequence[int]) -> Rule:
    """`function` as a function of the chosen operands, with the others held fixed."""

    def partial(*values: Any) -> Any:
        given = dict(zip(chosen, values))
        return function(*(given.get(i, x) for i, x in enumerate(operands)))

    return partial


def taylor_by_jvps(primitive: Primitive, primals: Any, series: Any, **params: Any) -> tuple:
    """A rule for `jet` that takes nested JVPs along the polynomial curve given by `series`."""

    def along_curve(t: jax.Array) -> Any:
        moved = [
            x + sum(t.astype(x.dtype) ** k * term for k, term in enumerate(terms, 1))
            if jnp.issubdtype(x.dtype, jnp.inexact)
            else x
            for x, terms in zip(map(jnp.asarray, primals), series)
        ]
        return bind(primitive, *moved, **params)

    def derivative(function: Rule) -> Rule:
        return lambda t: jax.jvp(function, (t,), (jnp.ones_like(t),))[1]

    function: Rule = along_curve
    terms = []
    for k in range(1, len(series[0]) + 1):
        function = derivative(function)
        terms.append(jax.tree.map(lambda x, k=k: x / math.factorial(k), function(jnp.zeros(()))))
    value = primitive.bind(*primals, **params)
    return value, list(map(list, zip(*terms))) if primitive.multiple_results else terms
