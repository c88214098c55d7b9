"""checkify outside sees the original ops, which cost nothing without it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

from comparison import some
from jaxops import accelerate
from jaxops._accelerate import walk
from jaxops._accelerate.graph import needed

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = jnp.arange(6.0).reshape(3, 2)


def messages(x, i):
    return jax.ops.segment_sum(jnp.take(x, i, axis=0) * x[:, :1], i[::-1], len(x))


PROGRAMS = {
    "gather": lambda x, i: x[i],
    "row": lambda x, i: x[i[1]],
    "unused": lambda x, i: (x[i], x)[1],
    "scatter-add": lambda x, i: x.at[i].add(x),
    "overwrite": lambda x, i: x.at[i].set(x),
    "maximum": lambda x, i: jax.ops.segment_max(x, i, 3),
    "bag": lambda x, i: x[i].sum(0),
    "messages": messages,
    "gradient": jax.grad(lambda x, i: (messages(x, i) ** 2).sum()),
    "scan": lambda x, i: lax.scan(lambda x, _: (x[i], None), x, length=1)[0],
    "accelerated": accelerate(lambda x, i: x[i]),
}


@pytest.mark.parametrize("name", some(PROGRAMS, 2))
def test_the_same_errors(name):
    plain, wrapped = (
        jax.jit(checkify.checkify(f, errors=checkify.index_checks))
        for f in (PROGRAMS[name], accelerate(PROGRAMS[name], deterministic=True))
    )
    assert wrapped(X, np.int32([0, 2, 2]))[0].get() is None
    error = wrapped(X, np.int32([0, 7, 2]))[0].get()
    assert "index 7 is out of bounds" in error and error == plain(X, np.int32([0, 7, 2]))[0].get()


@pytest.mark.parametrize(
    "name", some(["gather", "row", "messages", "scan", "vmap", "scatter-add"], 2)
)
def test_errors_under_a_gradient_outside(name):
    def loss(x, ids):
        if name == "vmap":
            return jax.vmap(accelerate(PROGRAMS["gather"]), (None, 0))(x, ids).sum()
        return accelerate(PROGRAMS[name])(x, ids[0]).sum()

    checked = jax.jit(checkify.checkify(jax.grad(loss), errors=checkify.index_checks))
    assert checked(X, np.int32([[0, 2, 2]]))[0].get() is None
    assert "index 7" in checked(X, np.int32([[0, 7, 2]]))[0].get()


def weighted(x, w, i):
    return jnp.tanh(jax.ops.segment_sum(x[i] * w[:, None], i[::-1], len(x)))


def scanned(x, w, i):
    return lax.scan(lambda x, _: (weighted(x, w, i), None), x, length=3)[0].sum()


def looped(x, w, i):
    return lax.while_loop(lambda x: x.sum() > 1, lambda x: weighted(x, w, i), x)


SPECS = [jax.ShapeDtypeStruct(*x) for x in (((8, 32), "f4"), ((512,), "f4"), ((512,), "i4"))]


@pytest.mark.parametrize(
    "function, outer", [(looped, lambda f: f), (scanned, lambda f: jax.grad(f, (0, 1)))]
)
def test_the_unused_ops_leave_no_trace_in_the_compiled_program(function, outer, monkeypatch):
    def cost():
        compiled = jax.jit(outer(accelerate(lambda *xs: function(*xs)))).lower(*SPECS).compile()
        steps = sorted(re.findall(r" = \S+ ([\w-]+)\(", compiled.as_text()))
        return steps, compiled.memory_analysis().temp_size_in_bytes

    def without_unused(self, jaxpr, scope):
        new = rewrite(self, jaxpr, scope)
        if not isinstance(new, walk.Jaxpr):
            return new
        return new.replace(eqns=needed(new.eqns, new.outvars, {}))

    rewrite, with_unused = walk.Walk._rewrite, cost()
    monkeypatch.setattr(walk.Walk, "_rewrite", without_unused)
    monkeypatch.setattr(walk.guards, "with_index_checks", lambda eqn, _: [eqn])
    assert with_unused == cost()


@pytest.mark.parametrize("function", [weighted, scanned])
def test_an_eager_gradient_keeps_no_rows(function):
    x, w, i = (jnp.ones(spec.shape, spec.dtype) for spec in SPECS)
    _, pull_back = jax.vjp(lambda x, w: accelerate(function)(x, w, i), x, w)
    assert max(leaf.size for leaf in jax.tree.leaves(pull_back)) < 512 * 32
