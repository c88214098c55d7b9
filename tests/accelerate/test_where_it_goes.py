"""The lines of the manual's table "Where the wrapper goes", and the errors for other places."""

import functools
import importlib
import pathlib
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

from comparison import assert_same, lax_sums, ops
from jaxops import accelerate

pytestmark = pytest.mark.usefixtures("quick_compiler")

MANUAL = (pathlib.Path(__file__).parents[2] / "docs" / "accelerate.md").read_text()
KEY, TOKENS = jax.random.key(0), np.int32([1, 4, 1, 0, 1, 6])
COUNTS = np.bincount(TOKENS)[:, None] * np.ones(2, np.float32)
"""The gradient of the sum of the tokens' rows."""


def documented(library, **names):
    """Runs the manual's line for a library, and returns the variable that it sets."""
    line = re.search(rf"^\| {re.escape(library)}.* \| `(.*)` \|$", MANUAL, re.MULTILINE)[1]
    names |= {"accelerate": accelerate, "jax": jax}
    exec(line, names)
    return eval(line.partition(" = ")[0], names)


def test_train_state():
    def train_step(state):
        gradients = jax.grad(lambda params: state.apply_fn(params, TOKENS).sum())(state.params)
        return state.apply_gradients(grads=gradients)

    params = {"params": {"embedding": jnp.zeros((7, 2))}}
    state = TrainState.create(apply_fn=linen.Embed(7, 2).apply, params=params, tx=optax.sgd(1))
    step = documented("Flax's `TrainState`", train_step=train_step)
    assert lax_sums(step, state) == 0
    state = step(step(state))
    assert state.step == 2
    np.testing.assert_array_equal(state.params["params"]["embedding"], -2 * COUNTS)


def test_nnx_with_cached_partial():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def train_step(model, optimizer, tokens):
        optimizer.update(model, nnx.grad(lambda model: model(tokens).sum())(model))

    model = nnx.Embed(7, 2, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param)
    step = documented("Flax NNX", nnx=nnx, train_step=train_step, model=model, optimizer=optimizer)
    step(TOKENS), step(TOKENS)
    np.testing.assert_array_equal(model.embedding[...], -2 * COUNTS)
    with pytest.raises(Exception, match=r"nnx.cached_partial\(nnx.jit\(accelerate\(step\)\)"):
        accelerate(nnx.cached_partial(nnx.jit(train_step), model, optimizer))(TOKENS)


class Encoder(linen.Module):
    @linen.compact
    def encode(self, tokens):
        return self.param("table", linen.initializers.ones, (7, 2))[tokens]

    decorated = accelerate(encode)

    def wraps_a_method_with_variables(self, tokens):
        return accelerate(self.encode)(tokens)


def test_a_linen_method():
    variables = {"params": {"table": COUNTS}}
    y = documented("one method of a linen", model=Encoder(), variables=variables, x=TOKENS)
    np.testing.assert_array_equal(y, COUNTS[TOKENS])


@pytest.mark.parametrize("method", ["decorated", "wraps_a_method_with_variables"])
def test_the_error_for_a_linen_method_says_what_to_wrap(method):
    with pytest.raises(TypeError, match=r"linen module Encoder .* accelerate\(model.apply\)"):
        Encoder().init(KEY, TOKENS, method=method)


def test_a_linen_method_that_only_reads_its_variables_can_be_wrapped():
    def total(table):
        method = "wraps_a_method_with_variables"
        return Encoder().apply({"params": {"table": table}}, TOKENS, method=method).sum()

    np.testing.assert_array_equal(jax.grad(total)(COUNTS), COUNTS)


def test_equinox_gives_no_warning():
    def loss(embedding):
        return jax.vmap(embedding)(TOKENS).sum()

    embedding = eqx.nn.Embedding(weight=jnp.zeros((7, 2)))
    gradient = documented("Equinox", eqx=eqx, loss=loss)
    np.testing.assert_array_equal(gradient(embedding).weight, COUNTS)
    assert "scatter_add" in ops(accelerate(eqx.filter_grad(lambda x: x[TOKENS].var())), jnp.ones(7))


def test_equinox_still_warns_of_parameters_that_the_wrapper_hides():
    class Model(eqx.Module):
        layer: object

    with pytest.warns(UserWarning, match="JAX-transformed callable"):
        Model(accelerate(eqx.nn.Embedding(weight=jnp.zeros((7, 2)))))


def test_keras(tmp_path, monkeypatch):
    """In plain bfloat16, the gradient of a token that is used 1024 times stops at 256."""
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    embedding = keras.layers.Embedding(2, 1, "zeros", dtype="mixed_bfloat16")
    model = keras.Sequential([embedding])
    model.compile(keras.optimizers.SGD(1.0), lambda _, rows: rows.astype("float32").sum())
    documented("Keras", model=model)
    tokens = np.zeros((2, 1024), np.int32)
    model.fit(tokens, tokens, batch_size=1, verbose=0)
    np.testing.assert_array_equal(embedding.get_weights()[0], [[-2048], [0]])


GROUPS = np.arange(99, dtype=np.int32) % 3
Y = np.float32([1, -2, 3])[GROUPS]
POSTERIOR_MEANS = np.float32([1, -2, 3]) * 33 / 34


@pytest.fixture
def numpyro():
    return pytest.importorskip("numpyro")


def group_means(groups, y, lookup=lambda means, groups: means[groups]):
    numpyro = importlib.import_module("numpyro")
    means = numpyro.sample("means", numpyro.distributions.Normal(np.zeros(3, np.float32)))
    numpyro.sample("y", numpyro.distributions.Normal(lookup(means, groups)), obs=y)


def test_numpyro_mcmc(numpyro):
    names = {"key": KEY, "model": group_means, "groups": GROUPS, "y": Y, "accelerate": accelerate}
    names |= vars(numpyro.infer) | {"initialize_model": numpyro.infer.util.initialize_model}
    names["MCMC"] = functools.partial(numpyro.infer.MCMC, progress_bar=False)
    program = re.search(r"^info = initialize_model[^`]*", MANUAL, re.MULTILINE)[0]
    assert f"| numpyro's MCMC | `{program.splitlines()[1]}` |" in MANUAL
    exec(program, names)
    means = names["mcmc"].get_samples()["means"].mean(0)
    np.testing.assert_allclose(means, POSTERIOR_MEANS, atol=0.04)  # That is 4 standard errors.


def test_numpyro_svi(numpyro):
    infer = numpyro.infer
    guide = infer.autoguide.AutoDelta(group_means)
    svi = infer.SVI(group_means, guide, optax.sgd(1 / 34), infer.Trace_ELBO())
    # With that rate, one step is Newton's, and reaches the mode.
    state, _ = documented("numpyro's SVI", svi=svi)(svi.init(KEY, GROUPS, Y), GROUPS, Y)
    np.testing.assert_allclose(svi.get_params(state)["means_auto_loc"], POSTERIOR_MEANS, rtol=1e-5)


def test_the_error_for_a_numpyro_model_says_what_to_wrap(numpyro):
    with pytest.raises(TypeError, match=r"its site 'means'.*accelerate\(potential_fn\)"):
        numpyro.infer.util.initialize_model(KEY, accelerate(group_means), model_args=(GROUPS, Y))
    assert not numpyro.primitives._PYRO_STACK


def test_a_function_without_sites_can_be_wrapped_inside_a_numpyro_model(numpyro):
    def density(*args):
        return numpyro.infer.util.log_density(group_means, args, {}, {"means": Y[:3]})[0]

    assert_same(density(GROUPS, Y, accelerate(lambda x, i: x[i])), density(GROUPS, Y))
