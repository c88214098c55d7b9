"""Primitives that share a name with one of lax's are not taken for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import jaxops
from comparison import assert_same, ops, used_equations
from jaxops import accelerate

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, IDS = jnp.arange(12.0).reshape(4, 3), np.int32([3, 0, 3, 1])

OWN = {
    "gather": lambda x: jaxops.gather(x, IDS).sum(0),
    "segment_sum": jax.grad(lambda x: (jaxops.segment_sum(x, IDS, 4) ** 2).sum()),
    "segment_max": jax.grad(lambda x: jaxops.segment_max(x, IDS, 4)[3].sum()),
    "exp": lambda x: jaxops.exp(1j * x),
}


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("deterministic", [False, True])
def test_our_own_ops_stay(name, deterministic):
    assert_same(accelerate(OWN[name], deterministic=deterministic)(X), OWN[name](X))


def orders(function):
    params = (eqn.params for eqn in used_equations(function, X))
    return {bool(own["deterministic"]) for own in params if "deterministic" in own}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jaxops.gather(x, IDS, deterministic=False),
        lambda x: jaxops.segment_sum(x, IDS, 4, deterministic=False),
        lambda x: jaxops.gather_reduce(x, IDS.reshape(2, 2), deterministic=False),
        accelerate(lambda x: jax.ops.segment_max(x, IDS, 4)),
    ],
    ids=["gather", "segment_sum", "gather_reduce", "accelerated maximum"],
)
def test_only_a_fixed_order_tightens_our_own_ops(function):
    for deterministic in False, True:
        loss = accelerate(lambda x: function(x).sum(), deterministic=deterministic)
        assert orders(jax.value_and_grad(loss)) == {deterministic}


def test_an_op_of_ours_that_cannot_be_tightened_raises():
    summed = functools.partial(jaxops.segment_sum, segment_ids=IDS, num_segments=4)
    hidden = jax.custom_batching.sequential_vmap
    accelerate(hidden(lambda x: summed(x)), deterministic=True)(X)
    with pytest.raises(ValueError, match="inside custom_vmap_call"):
        accelerate(hidden(lambda x: summed(x, deterministic=False)), deterministic=True)(X)


@pytest.mark.parametrize(
    "name", ["gather", "scatter-add", "exp", "mul", "convert_element_type", "jit", "shard_map"]
)
def test_another_librarys_primitive(name):
    doubled = Primitive(name)
    doubled.def_abstract_eval(lambda x: x)
    ad.deflinear2(doubled, lambda ct, _: [doubled.bind(ct)])
    mlir.register_lowering(doubled, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))

    def function(x):
        return doubled.bind(x[IDS]).sum(0)

    assert ops(function, X) == ["gather"]
    np.testing.assert_array_equal(accelerate(function)(X), 2 * np.asarray(X)[IDS].sum(0))
