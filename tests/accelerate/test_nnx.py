"""accelerate keeps the changes that a function makes to Flax NNX objects."""

import jax
import numpy as np
import optax
import pytest

from comparison import assert_same, ops
from jaxops import accelerate

# Flax 0.12.12's NNX cannot be imported with JAX 0.12.2, so CI also runs this with the oldest JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
TOKENS = np.int32([[1, 4, 1], [0, 1, 6]])


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[::-1]).mean()


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(7, 7, rngs=rngs), nnx.BatchNorm(7, rngs=rngs)
        self.dropout, self.tied = nnx.Dropout(0.25, rngs=rngs), self.embed

    def __call__(self, tokens):
        return self.dropout(self.norm(self.embed(tokens))) + self.tied(tokens)


def train_step(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: cross_entropy(model(TOKENS)))(model)
    optimizer.update(model, gradients)
    return loss


def trained(step):
    model = Model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer) for _ in range(2)]
    assert model.tied is model.embed
    return losses, jax.tree.leaves(nnx.state((model, optimizer), nnx.Not(nnx.RngKey)))


@pytest.mark.parametrize("outer", [nnx.jit, lambda f: f], ids=["nnx.jit", "eager"])
def test_an_nnx_step_keeps_its_changes(outer):
    assert_same(trained(outer(accelerate(train_step))), trained(nnx.jit(train_step)))


def test_nnx_keeps_new_attributes_and_returned_modules():
    def function(model):
        model.rows = nnx.Intermediate(model.embed(TOKENS))
        model.eval()
        return model

    model = Model()
    assert ops(function, model) == ["gather"] and not hasattr(model, "rows")
    assert accelerate(function)(model) is model
    assert model.dropout.deterministic
    np.testing.assert_array_equal(model.rows[...], model.embed(TOKENS))


def test_an_unchanged_module_may_come_from_outside_a_transformation():
    embed, function = Model().embed, accelerate(lambda embed, tokens: embed(tokens))
    assert_same(jax.vmap(lambda tokens: function(embed, tokens))(TOKENS), embed(TOKENS))


def test_nnx_grad_outside():
    def loss(model):
        return cross_entropy(model(TOKENS))

    assert_same(*(jax.tree.leaves(nnx.grad(f)(Model())) for f in (accelerate(loss), loss)))


@pytest.mark.parametrize("method", [lambda model: model, lambda model: model.__call__])
def test_an_accelerated_module_reads_and_keeps_its_state(method):
    class Counted(nnx.Module):
        def __init__(self):
            self.table, self.calls = (
                nnx.Param(jax.numpy.zeros(7)),
                nnx.Variable(jax.numpy.zeros(())),
            )

        def __call__(self, tokens):
            self.calls[...] += 1
            return self.table[...][tokens].sum()

    model = Counted()
    function = accelerate(method(model))
    assert ops(function, TOKENS) == ["gather"] and function(TOKENS) == 0
    model.table[...] += 1
    assert (function(TOKENS), model.calls[...]) == (6, 2)


def test_a_change_to_a_module_that_is_closed_over_raises():
    model = Model()
    with pytest.raises(Exception, match="trace level"):
        accelerate(lambda tokens: model(tokens))(TOKENS)
