"""A gather, a weight and a sum become one gather_reduce, with lax's meaning of every index."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from comparison import assert_same, assert_same_with_derivatives, ops, primitives, some
from jaxops import accelerate, explain

pytestmark = pytest.mark.usefixtures("quick_compiler")

READS = {
    "promise": lambda x, i: x[i],
    "nan": lambda x, i: jnp.take(x, i, axis=0),
    "zero": lambda x, i: x.at[i].get(mode="fill", fill_value=0),
    "clip": lambda x, i: x.at[i].get(mode="clip", wrap_negative_indices=False),
}


def messages(read, x, w, i, j, mode="drop"):
    terms = read(x, i.ravel()) * w.reshape(-1, 2, 1)
    return jnp.zeros((4, 2, 3), x.dtype).at[j.ravel()].add(terms, mode=mode)


# `x` is a table of two heads, `w` has a weight for each index and head, and `i` and `j` are 3 by 4.
PROGRAMS = {
    "bags": lambda read, x, w, i, j: read(x, i).sum(1),
    "mean over the first axis": lambda read, x, w, i, j: read(x, i).mean(0),
    "weighted bags": lambda read, x, w, i, j: (w[:, :, :1, None] * read(x, i)).sum(1),
    "einsum": lambda read, x, w, i, j: jnp.einsum(
        "blhd,blh->hbd", read(x, i), w, precision="highest"
    ),
    "messages": messages,
    "promised messages": lambda *args: messages(*args, mode="promise_in_bounds"),
    "two axes of edges": lambda read, x, w, i, j: jnp.zeros_like(x).at[j].add(read(x, i)),
    "dot products": lambda read, x, w, i, j: (read(x, i) * read(2 * x, j)).sum(-1),
}


def operands(rng, dtype="f4", index="i4"):
    x, w = (jnp.asarray(rng.integers(-2, 3, shape), dtype) for shape in ((5, 2, 3), (3, 4, 2)))
    i, j = rng.integers(-1, 4, (2, 3, 4))
    i[0, 1], i[0, 2], j[0, 2], j[1, 0] = 7, -9, 8, 6
    return x, w, i.astype(index), j.astype(index)


# Each program takes one way to read. A longer run, with JAXOPS_STACKS, takes up to all four.
PAIRS = [
    (program, list(READS)[(k + turn) % len(READS)])
    for turn in range(min(int(os.environ.get("JAXOPS_STACKS", 1)), len(READS)))
    for k, program in enumerate(PROGRAMS)
]


@pytest.mark.parametrize("program, read", PAIRS)
def test_values_and_derivatives(program, read, rng):
    def function(*args):
        return PROGRAMS[program](READS[read], *args)

    number = list(PROGRAMS).index(program) + list(READS).index(read)
    args = operands(rng, ["f4", "bfloat16", "f2"][number % 3], ["i4", "i2"][number // 2 % 2])
    assert ops(function, *args) == ["gather_reduce"]
    assert_same_with_derivatives(function, *args, deterministic=number % 2 == 1)


def sliced(x, i):
    """This is how Equinox's embedding reads its rows."""
    return jnp.vectorize(lambda k: x[k], signature="()->(h,d)")(i)


@pytest.mark.parametrize("program", some(["messages", "einsum", "dot products"], 3))
def test_rows_from_a_dynamic_slice_under_vmap(program, rng):
    def function(*args):
        return PROGRAMS[program](sliced, *args)

    args = operands(rng)
    assert ops(function, *args) == ["gather_reduce"]
    assert_same_with_derivatives(function, *args)


def test_a_second_start_that_is_out_of_range_drops_its_row():
    def function(x, starts):
        numbers = jax.lax.GatherDimensionNumbers((1,), (0,), (0, 1))
        return jax.lax.gather(x, starts, numbers, (1, 2), mode="fill", fill_value=0).sum(0)

    assert accelerate(function)(jnp.eye(2), jnp.int32([[0, 0], [1, 1]])).tolist() == [1, 0]


@pytest.mark.parametrize(
    "total", [lambda rows, j: rows.sum(0), lambda rows, j: jax.ops.segment_sum(rows, j, 2)]
)
@pytest.mark.parametrize("last", [4, 7])
def test_a_long_sum_that_reads_a_fill_of_nan(total, last, rng):
    def function(x, i, j):
        return total(READS["nan"](x, i), j)

    args = operands(rng)[0], np.int32([*rng.integers(0, 5, 39), last]), np.arange(40) % 2
    assert ops(function, *args) == ["gather_reduce"]
    assert_same_with_derivatives(function, *args)


def test_the_weight_of_a_nan_in_a_long_sum_has_a_gradient_of_nan():
    def total(w):
        return (w[:, None] * jnp.take(jnp.ones((39, 2)), np.arange(40), axis=0)).sum(0)[0]

    np.testing.assert_array_equal(jax.grad(accelerate(total))(jnp.ones(40)), [*[1] * 39, np.nan])


def test_a_sum_onto_a_table_keeps_the_table():
    i = np.int32([0, 0])
    assert accelerate(lambda x: x.at[i].add(x[i]))(jnp.ones((2, 2))).tolist() == [[3, 3], [1, 1]]


@pytest.mark.parametrize("program", ["weighted bags", "messages", "dot products"])
def test_a_fill_of_zero_times_an_infinity_is_still_nan(program, rng):
    def function(*args):
        return PROGRAMS[program](READS["zero"], *args)

    x, w, i, j = operands(rng)
    j[0, 1], i[i == 2], i[i == -3] = 2, 0, 0
    args = x.at[2, 0, 0].set(np.inf), w.at[0, 1, 0].set(np.inf), i, j
    assert np.isnan(function(*args)).any()
    assert_same(accelerate(function)(*args), function(*args))


@pytest.mark.parametrize("program", ["bags", "weighted bags", "einsum", "messages", "dot products"])
@pytest.mark.parametrize("dtype", ["f4", "bfloat16"])
def test_no_gradient_stores_the_rows(program, dtype, rng):
    def loss(x, w, i, j):
        return (PROGRAMS[program](READS["promise"], x, w, i, j).astype("f4") ** 2).sum()

    for gradient in accelerate(jax.grad(loss, (0, 1))), jax.grad(accelerate(loss), (0, 1)):
        assert primitives(gradient, *operands(rng, dtype)) <= {"gather_sum", "gather_dot"}


def test_second_derivatives_under_vmap(rng):
    def hessians(wrap):
        def loss(x, w, i, j):
            return (messages(READS["promise"], x, w, i, j, "promise_in_bounds") ** 2).sum()

        return jax.jit(jax.vmap(jax.hessian(wrap(loss), (0, 1)), (None, None, 0, 0)))

    x, w, i, j = operands(rng)
    args = x, w, np.stack([i, j]), np.stack([j, i])
    assert_same(hessians(accelerate)(*args), hessians(lambda f: f)(*args))


def test_rows_with_another_use_are_read_again(rng):
    def function(x, w, i, j):
        rows = x[i]
        return rows.sum(1), rows

    args = operands(rng)
    assert ops(function, *args) == ["gather", "gather_reduce"]
    assert_same(accelerate(function)(*args), function(*args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, i, j: x.at[i].get(mode="fill", fill_value=3).sum(1),
        lambda x, w, i, j: (x[i] - x[j]).sum(1),
        lambda x, w, i, j: (x[i] * jnp.sin(x[j])).sum(1),
        lambda x, w, i, j: (1e4 * x)[i].astype("f4").__mul__(4).astype("f2").sum(1),
        lambda x, w, i, j: jax.lax.stop_gradient(x[i]).sum(1),
    ],
    ids=["fill of 3", "difference", "computed weights", "overflow", "constant"],
)
def test_what_does_not_fuse_stays_a_gather(function, rng):
    args = operands(rng)
    assert {site.pattern for site in explain(function, *args)} == {"gather"}
    assert_same(accelerate(function)(*args), function(*args))


def test_memory_does_not_grow_with_the_rows_of_a_gradient():
    def loss(x, w, senders, receivers):
        return jnp.tanh(jax.ops.segment_sum(x[senders] * w[:, None], receivers, len(x))).sum()

    edges, spec = 2**20, jax.ShapeDtypeStruct
    specs = spec((2**12, 256), "f4"), spec((edges,), "f4"), *[spec((edges,), "i4")] * 2
    compiled = jax.jit(accelerate(jax.grad(loss, (0, 1)))).lower(*specs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < edges * 256
