"""Models from Flax's linen, Equinox and optax, unedited."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

from comparison import assert_same, lax_sums, ops
from jaxops import accelerate, explain

pytestmark = pytest.mark.usefixtures("quick_compiler")

TOKENS = np.int32([[1, 4, 1], [0, 1, 6]])


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[::-1]).mean()


def assert_gradients_gain(loss, params, expected_ops):
    assert ops(loss, params) == expected_ops
    for gradient in jax.grad(accelerate(loss)), accelerate(jax.grad(loss)):
        assert lax_sums(gradient, params) == 0
        assert_same(jax.jit(gradient)(params), jax.jit(jax.grad(loss))(params))


def test_linen_with_an_optax_loss():
    model = linen.Sequential([linen.Embed(7, 4), linen.gelu, linen.Dense(7, precision="highest")])
    params = model.init(jax.random.key(0), TOKENS)

    def loss(params):
        return cross_entropy(model.apply(params, TOKENS))

    assert_gradients_gain(loss, params, ["gather", "take_along_axis"])
    assert all(site.source.startswith(__file__) for site in explain(loss, params))


def test_equinox():
    def loss(embedding):
        return cross_entropy(jax.vmap(jax.vmap(embedding))(TOKENS))

    embedding = eqx.nn.Embedding(7, 7, key=jax.random.key(0))
    assert_gradients_gain(loss, embedding, ["gather", "take_along_axis"])


def test_bags_of_an_equinox_embedding_store_no_rows():
    def loss(embedding):
        return (jax.vmap(jax.vmap(embedding))(TOKENS).sum(1) ** 2).sum()

    embedding = eqx.nn.Embedding(7, 4, key=jax.random.key(0))
    assert ops(jax.grad(loss), embedding) == ["gather_reduce"] * 2
    assert_gradients_gain(loss, embedding, ["gather_reduce"])


def test_an_equinox_model_with_static_leaves():
    model = eqx.nn.MLP(3, 7, 4, 1, key=jax.random.key(0))

    def step(model):
        return eqx.filter_grad(lambda model: model(jnp.ones(3))[TOKENS].sum())(model)

    assert_same(eqx.filter_jit(accelerate(step))(model), eqx.filter_jit(step)(model))


def test_an_equinox_state_can_be_set():
    def count(layer, state):
        return state.set(layer.batch_counter, state.get(layer.batch_counter) + 1)

    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    assert accelerate(count)(layer, state).get(layer.batch_counter) == 1
