"""Checks of traced values, with checkify and without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, PartitionSpec

import jaxops
from jaxops._core import checks

REMEDY = "mode='raise' .* jax.experimental.checkify.checkify"


def root(x):
    checks.check("root", x >= 0, "root: {} is negative.", x)
    return jnp.sqrt(x)


def mapped(f):
    return lambda x: jax.vmap(f)(jnp.stack([jnp.ones_like(x), x]))[1]


def sharded(f):
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    spec = PartitionSpec("i")
    both = jax.shard_map(lambda x: f(x[0])[None], mesh=mesh, in_specs=spec, out_specs=spec)
    return lambda x: both(jnp.stack([jnp.ones_like(x), x]))[1]


TRANSFORMATIONS = {
    "none": lambda f: f,
    "jit": jax.jit,
    "vmap": mapped,
    "vmap of jit": lambda f: mapped(jax.jit(f)),
    "grad": lambda f: lambda x: jax.value_and_grad(f)(x)[0],
    "grad of jit": lambda f: lambda x: jax.value_and_grad(jax.jit(f))(x)[0],
    "checkpoint": lambda f: lambda x: jax.value_and_grad(jax.checkpoint(f))(x)[0],
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda y: y == x, f, x),
    "cond": lambda f: lambda x: lax.cond(x != 0, f, lambda x: x, x),
    "shard_map": sharded,
}
each_transformation = pytest.mark.parametrize("name", TRANSFORMATIONS)


@each_transformation
def test_without_checkify_the_error_names_the_op_and_the_remedy(name):
    with pytest.raises(ValueError, match=f"^root: {REMEDY}"):
        jax.jit(TRANSFORMATIONS[name](root))(4.0)


@each_transformation
def test_checkify_around_a_transformation(name):
    function = TRANSFORMATIONS[name](root)
    for checked in jax.jit(checkify.checkify(function)), checkify.checkify(jax.jit(function)):
        error, result = checked(4.0)
        assert (error.get(), result) == (None, 2)
        assert "root: -4.0 is negative" in checked(-4.0)[0].get()


@each_transformation
def test_checkify_inside_a_transformation(name):
    def unchecked(x):
        return checkify.checkify(root)(x)[1]

    assert jax.jit(TRANSFORMATIONS[name](unchecked))(4.0) == 2


@pytest.mark.parametrize("name", ["none", "vmap", "grad"])
def test_an_eager_check_needs_no_checkify(name):
    function = TRANSFORMATIONS[name](root)
    assert function(jnp.float32(4)) == 2
    with pytest.raises(checkify.JaxRuntimeError, match=r"root: -4\.0 is negative"):
        function(jnp.float32(-4))


@pytest.mark.parametrize("errors", [checkify.all_checks, checkify.index_checks])
def test_one_trace_serves_with_checkify_and_without(errors):
    function = jax.jit(lambda x: root(x))
    for _ in range(2):
        assert checkify.checkify(function, errors)(4.0)[1] == 2
        with pytest.raises(ValueError, match=f"^root: {REMEDY}"):
            function(4.0)


def test_checkify_still_works_if_it_cannot_be_recognised(monkeypatch, request):
    monkeypatch.setattr(checks, "_called_by_checkify", lambda: False)
    checks._checkify_removes_the_guard.cache_clear()
    request.addfinalizer(checks._checkify_removes_the_guard.cache_clear)
    error, _ = jax.jit(checkify.checkify(lambda x: root(x)))(-4.0)
    assert "root: -4.0 is negative" in error.get()


def test_gather_names_itself():
    with pytest.raises(ValueError, match=f"^gather: {REMEDY}"):
        jax.jit(lambda i: jaxops.gather(np.arange(3.0), i, mode="raise"))(0)
