"""A promise that the wrapped code made to XLA reaches jaxops only if the program proves it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops import accelerate
from jaxops._accelerate.graph import Graph, Scope
from jaxops._accelerate.patterns.promises import order_of
from targets import jaxops_equations

PROMISES = {"indices_are_sorted": True, "unique_indices": True}


def sums_of(rows, ids):
    sums = np.zeros((100, rows.shape[1]))
    inside = (ids >= 0) & (ids < 100)
    np.add.at(sums, ids[inside], rows[inside])
    return sums


@pytest.mark.parametrize("deterministic", [False, True])
def test_false_promises(deterministic, rng):
    x = rng.integers(0, 3, (100, 16)).astype("f4")
    j, ids = rng.integers(0, 100, (2, 20000))
    # By default an op with unique indices stays XLA's, which on a GPU believes the promise.
    promises = PROMISES | {"unique_indices": deterministic}

    def function(x, j, ids):
        rows = x.at[j].get(**promises)
        return jax.ops.segment_sum(rows, ids, 100, indices_are_sorted=True)

    def squares(x, j):
        return (x.at[j].get(**promises) ** 2).sum() / 2

    value, pull_back = jax.vjp(
        lambda x: accelerate(function, deterministic=deterministic)(x, j, ids), x
    )
    np.testing.assert_array_equal(value, sums_of(x[j], ids))
    np.testing.assert_array_equal(pull_back(x)[0], sums_of(x[ids], j))
    gradient = jax.grad(accelerate(squares, deterministic=deterministic))(x, j)
    np.testing.assert_array_equal(gradient, sums_of(x[j], j))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i, promises: x.at[i].get(**promises),
        lambda x, i, promises: x.at[i].add(x, **promises),
        lambda x, i, promises: x.at[i].max(x, **promises),
        lambda x, i, promises: jax.ops.segment_sum(x.at[i].get(**promises), i, 4, **promises),
    ],
    ids=["gather", "sum", "maximum", "fused"],
)
def test_no_back_end_hears_of_a_promise(function):
    """A back end may not use it, and then no value would show that it was passed on."""

    def parameters(promises):
        wrapped = accelerate(lambda x, i: function(x, i, promises), deterministic=True)
        jaxpr = jax.make_jaxpr(wrapped)(jnp.ones((4, 3)), np.arange(4)).jaxpr
        return [eqn.params for eqn in jaxops_equations(jaxpr)]

    assert parameters(PROMISES) == parameters({}) != []


def test_sorted_ids_with_padding_at_both_ends(rng):
    x = rng.integers(0, 3, (100, 16)).astype("f4")
    j, ids = rng.integers(0, 100, 20000), rng.integers(-3, 103, 20000)
    sums = accelerate(lambda x, j, ids: jax.ops.segment_sum(x[j], jnp.sort(ids), 100))(x, j, ids)
    np.testing.assert_array_equal(sums, sums_of(x[j], np.sort(ids)))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_sorted_rows_that_are_shuffled_are_not_sorted(is_shuffled):
    def function(x, i):
        rows = jnp.take(x, jnp.sort(i), axis=0, mode="clip")
        rows = rows.reshape(3, 4, 2).swapaxes(0, 1).reshape(12, 2) if is_shuffled else rows
        return jax.ops.segment_sum(rows, i, 4)

    jaxpr = jax.make_jaxpr(accelerate(function))(jnp.ones((4, 2)), np.arange(12)).jaxpr
    [eqn] = jaxops_equations(jaxpr)
    assert eqn.params["dims"].sorted_ends == (not is_shuffled, False)


@pytest.mark.parametrize(
    "indices, is_sorted, is_unique",
    [
        (lambda i: i, False, False),
        (lambda i: jnp.sort(i)[:, None], True, False),
        (lambda i: jnp.argsort(i), False, False),
        (lambda i: jnp.sort(i[:, None], axis=1), False, False),
        (lambda i: jnp.sort(i.reshape(2, 3)).ravel(), False, False),
        (lambda i: jnp.sort(i).astype("i1"), False, False),
        (lambda i: 3 + 2 * jnp.arange(6), True, True),
        (lambda i: jnp.arange(6) * -1 + 5, False, True),
        (lambda i: jnp.arange(6) * 0, False, False),
        (lambda i: jnp.arange(6) * 2**30, False, False),
        (lambda i: jnp.arange(300).astype("u1"), False, False),
        (lambda i: jnp.broadcast_to(jnp.arange(1), (6,)), False, False),
        (lambda i: lax.broadcasted_iota("i4", (6, 1), 1), False, False),
    ],
)
def test_what_a_program_proves(indices, is_sorted, is_unique):
    jaxpr = jax.make_jaxpr(indices)(np.arange(6)).jaxpr
    graph = Graph(jaxpr, Scope(False), lambda _: False)
    assert order_of(graph.results[0], graph) == (is_sorted, is_unique)
