"""Traces a `Replacement` into a `jit` equation with the same result types as the old equation."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import source_info_util

from jaxops._accelerate.graph import Equation
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Replacement
from jaxops._core.operands import convert

_PREFIX = "jaxops."


def spliced_op(eqn: Equation) -> str | None:
    """The op of an equation that `Splicer` made, or None for any other."""
    name = eqn.params["name"] if name_of(eqn) == "jit" else ""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None


def _with_types(function: Callable[..., Any], avals: Any, *operands: Array) -> list[Array]:
    def listed(*operands: Array) -> list[Array]:
        return jax.tree.leaves(function(*operands))

    mesh, run = avals[0].sharding.mesh, listed
    if axes := mesh.explicit_axes:  # The patterns need not carry shardings through.
        run = jax.sharding.auto_axes(run, axes=axes, out_sharding=[x.sharding for x in avals])
        if mesh.manual_axes:
            # A residual with automatic axes cannot leave a `shard_map` that has explicit ones.
            run = jax.checkpoint(run, prevent_cse=False)
    return list(map(_with_type, run(*operands), avals))


def _with_type(result: Array, aval: ShapedArray) -> Array:
    result = convert(result, aval.dtype, aval.weak_type)
    missing = aval.manual_axis_type.varying - jax.typeof(result).manual_axis_type.varying
    return lax.pcast(result, tuple(sorted(missing, key=str)), to="varying") if missing else result


def _traced(op: str, function: Callable[..., Any], result: tuple, avals: Any) -> Equation:
    def call(*operands: Array) -> list[Array]:
        return _with_types(function, result, *operands)

    call.__name__ = _PREFIX + op
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        source_info_util.reset_name_stack(),
    ):
        [eqn] = jax.make_jaxpr(jax.jit(call))(*avals).eqns
    if (actual := tuple(var.aval for var in eqn.outvars)) != result:
        raise TypeError(
            f"accelerate: {op} gave {actual} in the place of {result}. This is a fault in jaxops."
        )
    return eqn


class Splicer:
    """Makes each replacement one call of `jax.jit`, which equal replacements share."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, Equation] = {}

    def equation(self, op: str, replacement: Replacement) -> Equation:
        old, function, options, operands = replacement
        result, avals = (tuple(x.aval for x in atoms) for atoms in (old.outvars, operands))
        key = op, function, options, result, avals, old.ctx
        if key not in self._calls:
            with old.ctx.manager:
                self._calls[key] = _traced(op, functools.partial(function, options), result, avals)
        return self._calls[key].replace(
            invars=list(operands), outvars=old.outvars, source_info=old.source_info
        )
