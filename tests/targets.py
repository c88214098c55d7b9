"""Runs a function on this machine by the routes that it would take on another `Target`."""

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params, subjaxprs

from jaxops._core.lowering import compute
from jaxops._core.primitive import ROUTES
from jaxops._core.settings import tracing_settings
from jaxops._core.target import Target

# A module with symbolic shapes, or for several platforms, has no x64.
GPUS = {
    "cuda-fast-float64": Target("cuda", x64=True, fast_float64=True),
    "cuda": Target("cuda", x64=True),
    "cuda-without-x64": Target("cuda", obstacle="a kernel cannot be exported"),
    "rocm": Target("rocm", x64=True, obstacle="there is no kernel for the platform 'rocm'"),
}


def jaxops_equations(jaxpr):
    """The equations that bind a primitive of jaxops, at any depth."""
    yield from (eqn for eqn in jaxpr.eqns if eqn.primitive in ROUTES)
    for inner in subjaxprs(jaxpr):
        yield from jaxops_equations(inner)


def _evaluate(target, closed, *args):
    values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *args]))

    def read(atoms):
        return [
            jnp.asarray(a.val if isinstance(a, Literal) else values[a], a.aval.dtype) for a in atoms
        ]

    for eqn in closed.jaxpr.eqns:
        primitive, operands, params = eqn.primitive, read(eqn.invars), dict(eqn.params)
        if primitive in ROUTES:
            params.pop("alone", None)  # The target says that.
            results = compute(ROUTES[primitive], target, *operands, **params)
        elif primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            results = _evaluate(target, params.get("jaxpr") or params["call_jaxpr"], *operands)
        elif any(any(jaxops_equations(inner)) for inner in jaxprs_in_params(params)):
            raise NotImplementedError(f"A target cannot be given to an op inside {primitive}.")
        else:
            results = primitive.bind(*operands, **params)
        for var, result in zip(eqn.outvars, jax.tree.leaves(results), strict=True):
            assert (result.shape, result.dtype) == (var.aval.shape, var.aval.dtype)
            values[var] = result
    return read(closed.jaxpr.outvars)


def trace_on_target(target, function, *args):
    """Like ``jax.jit(function).trace(*args)``, with each primitive replaced by its route."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(*args)

    def routed(*args):
        leaves = _evaluate(target, closed, *jax.tree.leaves(args))
        return jax.tree.structure(results).unflatten(leaves)

    specs = jax.eval_shape(lambda *args: args, *args)
    with tracing_settings(target):
        return jax.jit(routed).trace(*specs)


def on_target(target, function):
    """`function` as `target` would compute it. On a CPU, GPU kernels run in their interpreter.

    Apply transformations to `function`, and call the result with concrete arrays.
    """

    compiled = {}

    def run(*args):
        args = jax.tree.map(jnp.asarray, args)
        leaves, tree = jax.tree.flatten(args)
        key = tree, *map(jax.typeof, leaves)
        if key not in compiled:
            traced = trace_on_target(target, function, *args)
            with tracing_settings(target):
                compiled[key] = traced.lower().compile()
        with tracing_settings(target):
            return compiled[key](*args)

    return run
