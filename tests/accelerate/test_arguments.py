"""What an accelerated function takes and returns, when it is traced, and what it may change."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from comparison import assert_same
from jaxops import accelerate, explain

X, IDS = jnp.arange(6.0).reshape(3, 2), np.int32([2, 0, 2])


def test_static_keyword_and_pytree_arguments_and_results():
    @accelerate
    def step(params, size, *, act, f="name"):
        """Its own docstring."""
        rows = act(params["table"][params["ids"]])
        return {"sums": jax.ops.segment_sum(rows, IDS, size), "f": f, "size": size, "none": None}

    result = step({"table": X, "ids": IDS}, 3, act=jnp.negative, f="other")
    assert result.pop("sums").tolist() == [[0, -1], [0, 0], [-8, -10]]
    assert result == {"f": "other", "size": 3, "none": None}
    assert (step.__name__, step.__doc__) == ("step", "Its own docstring.")


def test_a_method_can_be_decorated():
    class Model:
        scale = 2

        @accelerate
        def rows(self, x):
            return self.scale * x[IDS]

    assert_same(Model().rows(X), 2 * X[IDS])


def test_only_new_types_or_static_values_trace_again():
    traces = []

    @accelerate
    def function(x, scale):
        traces.append(scale)
        return x[IDS] * scale

    for x, scale in (X, 1), (X + 1, 1), (np.asarray(X), 1), (X, 1.0), (X, True), (X[:, 0], 1):
        function(x, scale)
    jax.grad(lambda x: function(x, 1).sum())(X)
    assert list(map(repr, traces)) == ["1", "1.0", "True", "1"]
    assert [np.signbit(function(X, zero)[0, 0]) for zero in (0.0, -0.0)] == [False, True]


def test_weak_types_and_strict_settings():
    def function(x):
        return jnp.broadcast_to(x, (3,))[IDS], jnp.broadcast_to(x, (3,)).at[IDS].add(x)

    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        assert_same(jax.jit(accelerate(function))(2.0), jax.jit(function)(2.0))


def test_it_works_with_jit_disabled():
    with jax.disable_jit():
        assert_same(accelerate(lambda x: x[IDS])(X), X[IDS])


class Counter:
    def __init__(self):
        self.count, self.history = 0, []


@pytest.mark.parametrize(
    "argument, change",
    [
        (lambda: {"a": X}, lambda d: d.update(a=d["a"] + 1)),
        (lambda: {"log": []}, lambda d: d["log"].append(1)),
        (Counter, lambda c: setattr(c, "count", 1)),
        (Counter, lambda c: c.history.append(1)),
    ],
)
def test_a_change_to_an_argument_raises(argument, change):
    with pytest.raises(ValueError, match="accelerate: the function changed a"):
        accelerate(change)(argument())


def test_bad_calls():
    with pytest.raises(TypeError, match=r"accelerate: .* hashable; got one of type Options"):
        accelerate(lambda options: X)(dataclasses.make_dataclass("Options", [])())
    with pytest.raises(TypeError, match="explain: f must be a function; got int"):
        explain(3)
    with pytest.raises(ValueError, match="accelerate: deterministic must be True or False"):
        accelerate(abs, deterministic="yes")
