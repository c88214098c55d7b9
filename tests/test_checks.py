"""The check of traced indices in ``mode="raise"``, with checkify and without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, PartitionSpec

import jaxops


def look_up(x):
    """It gives 2 for 4, and its index is out of range for -4."""
    return x * jaxops.gather(np.float32([0, 0, 0.5]), jnp.int32(6 - x), mode="raise")


def mapped(f):
    return lambda x: jax.vmap(f)(jnp.stack([jnp.full_like(x, 5), x]))[1]


def sharded(f):
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    spec = PartitionSpec("i")
    both = jax.shard_map(lambda x: f(x[0])[None], mesh=mesh, in_specs=spec, out_specs=spec)
    return lambda x: both(jnp.stack([jnp.full_like(x, 5), x]))[1]


TRANSFORMATIONS = {
    "jit": jax.jit,
    "vmap": mapped,
    "grad": lambda f: lambda x: jax.value_and_grad(f)(x)[0],
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_checkify_around_a_transformation(name):
    checked = jax.jit(checkify.checkify(TRANSFORMATIONS[name](look_up)))
    error, result = checked(4.0)
    assert (error.get(), result) == (None, 2)
    assert "gather: index 10 is out of range" in checked(-4.0)[0].get()


def test_without_checkify_the_error_names_it():
    with pytest.raises(ValueError, match=r"checkify\.check which was not functionalized"):
        jax.jit(look_up)(4.0)


def test_an_eager_check_under_vmap_needs_no_checkify():
    assert mapped(look_up)(jnp.float32(4)) == 2
    with pytest.raises(checkify.JaxRuntimeError, match="gather: index 10 is out of range"):
        mapped(look_up)(jnp.float32(-4))
