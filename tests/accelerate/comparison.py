"""Compares an accelerated function with the original, which is the oracle in this folder."""

import jax
import jax.numpy as jnp
import numpy as np

from cases import THOROUGH
from jaxops import accelerate, explain
from jaxops._accelerate.calls import jaxprs_in
from jaxops._accelerate.graph import needed
from jaxops._accelerate.guards import guard_p
from targets import jaxops_equations


def some(items, step):
    """A sample of the items for a quick run, and all of them on a GPU or with JAXOPS_STACKS."""
    return list(items)[:: 1 if THOROUGH else step]


def ops(function, *args, **kwargs):
    return [site.op for site in explain(function, *args, **kwargs)]


def primitives(function, *args):
    """The names of jaxops's primitives in a function, other than those that count flags."""
    equations = jaxops_equations(jax.make_jaxpr(function)(*args).jaxpr)
    return {eqn.primitive.name for eqn in equations if eqn.params.get("implementation") != "xla"}


def used_equations(function, *args):
    """The equations at any depth, without the unused ones that stay for checkify."""

    def inside(jaxpr):
        reads = {eqn: eqn.invars[:1] for eqn in jaxpr.eqns if eqn.primitive is guard_p}
        for eqn in needed(jaxpr.eqns, jaxpr.outvars, reads):
            yield eqn
            for inner in jaxprs_in(eqn):
                yield from inside(inner)

    return list(inside(jax.make_jaxpr(function)(*args).jaxpr))


def lax_sums(function, *args):
    """How many of lax's scatter-adds of floats a function has, other than those of one slice."""
    return sum(
        eqn.primitive is jax.lax.scatter_add_p
        and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
        and eqn.invars[1].aval.size > 1
        for eqn in used_equations(function, *args)
    )


def assert_same(actual, expected):
    """The same structure and types, and the same values up to rounding."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert jax.typeof(a) == jax.typeof(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            a, b, tolerance = *(np.asarray(x).astype("c16") for x in (a, b)), jnp.finfo(b.dtype).eps
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(a, b, rtol=0, atol=16 * float(tolerance) * scale)
        else:
            np.testing.assert_array_equal(a, b)


def ramp(like):
    """Small whole numbers, whose sums are exact in every dtype."""
    return (jnp.arange(like.size).reshape(like.shape) % 3 + 1).astype(like.dtype)


def with_derivatives(function):
    """The value, and the JVP and the VJP in the inexact arguments."""

    def differentiated(*args):
        chosen = [k for k, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.inexact)]

        def of_chosen(*values):
            given = dict(zip(chosen, values))
            return function(*(given.get(k, x) for k, x in enumerate(args)))

        if not chosen:
            return function(*args)
        primals = [args[k] for k in chosen]
        value, vjp = jax.vjp(of_chosen, *primals)
        tangent = jax.jvp(of_chosen, primals, list(map(ramp, primals)))[1]
        # The tangent of a NaN means nothing.
        return value, jnp.where(jnp.isnan(value), 0, tangent), vjp(ramp(value))

    return differentiated


def assert_same_with_derivatives(function, *args, deterministic=False, oracle=None):
    """With the derivatives taken outside `accelerate`, and inside it.

    Those inside are lax's own. An `oracle` stands in for the function for those outside.
    """
    outside = with_derivatives(accelerate(function, deterministic=deterministic))
    inside = accelerate(with_derivatives(function), deterministic=deterministic)
    original = jax.jit(with_derivatives(function))(*args)
    expected = jax.jit(with_derivatives(oracle))(*args) if oracle else original
    assert_same(jax.jit(lambda *args: (outside(*args), inside(*args)))(*args), (expected, original))
    if deterministic:
        assert lax_sums(outside, *args) == lax_sums(inside, *args) == 0


def largest_array(function, *args):
    """The size of the largest array that a function computes."""
    equations = [eqn for eqn in used_equations(function, *args) if not list(jaxprs_in(eqn))]
    return max(var.aval.size for eqn in equations for var in eqn.outvars)
