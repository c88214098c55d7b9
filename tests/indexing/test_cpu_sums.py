"""The sums that "auto" takes on a CPU, at sizes with many tasks: their accuracy and memory."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from processes import run_python

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="These are a CPU's routes.")


def draw(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1, shape).astype(jnp.dtype(dtype))


def skewed(shape, size, seed=0):
    """Indices of which most crowd into a few rows, and some lie beyond each end."""
    rng = np.random.default_rng(seed)
    crowded = rng.choice([0, size // 2, size - 1], shape)
    return np.where(rng.random(shape) < 0.6, crowded, rng.integers(-2, size + 2, shape)).astype(
        "i4"
    )


def wide(x):
    return np.asarray(x).astype(np.float64)


def sums(terms, ids, size):
    table, kept = np.zeros((size, *terms.shape[ids.ndim :])), (ids >= 0) & (ids < size)
    np.add.at(table, ids[kept], wide(terms)[kept])
    return table


def assert_close(actual, expected):
    tolerance = 1e-6 if actual.dtype == np.float32 else 2**-8 + 1e-4
    np.testing.assert_allclose(wide(actual), expected, rtol=tolerance)


def compiled(function, *specs, **options):
    specs = [jax.ShapeDtypeStruct(*spec) for spec in specs]
    return jax.jit(function, **options).lower(*specs).compile()


def temporary_bytes(function, *specs, **options):
    return compiled(function, *specs, **options).memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("count", "width", "size"),
    [
        (10**6, 1, 3),
        (10**6, 5, 3),
        (5 * 10**5, 33, 3),
        (10**5, 33, 10**5),
        (10**4, 40, 10**5),
    ],
)
def test_a_long_sum_does_not_drift(count, width, size):
    total = jaxops.segment_sum(np.full((count, width), 0.1, "f4"), np.ones(count, "i4"), size)
    assert_close(total, (np.arange(size) == 1)[:, None] * np.full(width, count / 10))


@pytest.mark.parametrize(
    ("width", "size", "dtype"),
    [
        (2, 50, "bfloat16"),
        (13, 50, "float32"),
        (37, 50, "float32"),
        (37, 9000, "bfloat16"),
        (37, 99000, "float32"),
        (523, 50, "float32"),  # Its last block of columns overlaps the one before.
    ],
)
def test_skewed_and_uniform_rows_are_added_to_a_table(width, size, dtype):
    count = 12007
    table, updates = draw((size, width), dtype), draw((count, width), dtype, 1)
    add = jax.jit(lambda *xs: jaxops.scatter_add(*xs, wrap_negative_indices=False))
    for ids in skewed(count, size), np.arange(count, dtype="i4") - 1:
        assert_close(add(table, ids, updates), wide(table) + sums(updates, ids, size))


@pytest.mark.parametrize("width", [1, 40])
def test_sorted_ids_do_not_drift_wherever_their_long_run_lies(width):
    total = jax.jit(lambda x, ids: jaxops.segment_sum(x, ids, 5, indices_are_sorted=True))
    terms = np.full((3000, width), 0.1, "f4")
    for lengths in (0, 2999, 1, 0), (2700, 3, 297, 0), (9, 1, 200, 2790), (2937, 1, 62, 0):
        ids = np.repeat(np.int32([-3, 0, 4, 7]), lengths)
        assert_close(total(terms, ids), sums(terms, ids, 5))


@pytest.mark.parametrize("size", [20_000, 10**6], ids=["dense", "sparse"])
def test_a_long_sum_into_a_far_longer_table_does_not_drift(size):
    table, terms = draw(size), np.full(3000, 0.1, "f4")
    at_each_end = np.full(3000, 0, "i4"), np.full(3000, size - 1, "i4")
    for ids in skewed(3000, size), np.arange(3000, dtype="i4") - 2, *at_each_end:
        total = jaxops.scatter_add(table, ids, terms, wrap_negative_indices=False)
        assert_close(total, wide(table) + sums(terms, ids, size))


def test_a_donated_batch_of_tables_is_not_copied():
    add = jax.vmap(lambda *args: jaxops.scatter_add(*args, deterministic=False))
    specs = ((8, 10**5, 4), "f4"), ((8, 50), "i4"), ((8, 50, 4), "f4")
    assert temporary_bytes(add, *specs, donate_argnums=0) < 10**5


@pytest.mark.parametrize("width", [1, 40])
def test_each_member_of_a_batch_has_its_own_sums(width):
    updates, ids = draw((71, 2003, width)), skewed((71, 2003), 9)
    totals = jax.vmap(lambda x, i: jaxops.segment_sum(x, i, 9))(updates, ids)
    assert_close(totals, [sums(*member, 9) for member in zip(updates, ids)])


def test_each_member_of_a_batch_adds_a_long_sum_to_its_own_table():
    tables, updates = draw((3, 4)), np.full((3, 3000), 0.1, "f4")
    ids = np.repeat(np.int32([[0], [3], [1]]), 3000, 1)
    totals = jax.vmap(jaxops.scatter_add)(tables, ids, updates)
    assert_close(totals, wide(tables) + [sums(*member, 4) for member in zip(updates, ids)])


def test_the_gradient_of_a_row_in_many_short_bags_does_not_drift():
    bags, weights = np.ones((1500, 2), "i4"), np.full((1500, 2), 0.1, "f4")
    gradient = jax.grad(lambda x: jaxops.gather_reduce(x, bags, weights=weights).sum())
    assert_close(jax.jit(gradient)(draw((2, 20))), np.outer([0, 300], np.ones(20)))


def test_weights_are_not_rounded_to_the_dtype_of_the_result():
    x, weights = np.ones((2, 20), "f4"), np.float32([1 + 2**-10, -1])
    total = jaxops.gather_reduce(x, [0, 1], weights=weights, dtype="bfloat16")
    assert_close(total, np.full(20, 2**-10))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_messages_and_their_gradients(dtype):
    x, weights = draw((60, 2, 20), dtype), draw((12007, 2), dtype, 1)
    ct, senders, receivers = draw((50, 2, 20), dtype, 2), skewed(12007, 60), skewed(12007, 50, 1)

    def messages(x, weights):
        return jaxops.gather_reduce(
            x, senders, weights=weights, segment_ids=receivers, num_segments=50
        )

    value, backward = jax.vjp(messages, x, weights)
    kept = (senders >= 0) & (senders < 60) & (receivers >= 0) & (receivers < 50)
    sent, received = wide(x)[senders % 60] * kept[:, None, None], wide(ct)[receivers % 50]
    scale = (wide(weights) * kept[:, None])[..., None]
    in_x, in_weights = backward(jnp.asarray(ct))
    assert_close(value, sums(sent * scale, receivers, 50))
    assert_close(in_x, sums(received * scale, senders, 60))
    assert_close(in_weights, (sent * received).sum(-1))


def test_a_long_weighted_bag_does_not_drift():
    count = 100_003
    weights, offsets = np.full(count, 0.1, "f4"), np.int32([0, 3, count])
    total = jaxops.gather_reduce(
        np.ones((2, 32), "f4"), np.ones(count, "i4"), weights=weights, offsets=offsets
    )
    assert_close(total, np.outer([0.3, 10_000], np.ones(32)))


def test_the_gradient_of_a_few_rows_needs_no_second_table():
    def gradient(x, indices, ct):
        return jax.vjp(lambda x: jaxops.gather(x, indices), x)[1](ct)

    specs = ((100000, 64), jnp.bfloat16), ((8,), "i4"), ((8, 64), jnp.bfloat16)
    assert temporary_bytes(gradient, *specs) < 500_000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_table_is_not_copied(dtype):
    rows, dtype = 2**20, jnp.dtype(dtype)
    specs = ((rows, 64), dtype), ((256,), "i4"), ((256, 64), dtype)
    assert temporary_bytes(jaxops.scatter_add, *specs, donate_argnums=0) < 500_000


def test_a_donated_table_is_not_copied_between_two_sums():
    def twice(x, indices, updates):
        return jaxops.scatter_add(jaxops.scatter_add(x, indices, updates), indices + 1, updates)

    specs = ((2**20, 64), "f4"), ((256,), "i4"), ((256, 64), "f4")
    assert temporary_bytes(twice, *specs, donate_argnums=0) < 10**6


def test_messages_do_not_store_a_row_for_each_edge():
    def loss(x, weights, senders, receivers):
        y = jaxops.gather_reduce(
            x, senders, weights=weights, segment_ids=receivers, num_segments=len(x)
        )
        return (y * y).sum()

    edges, width = 2**20, 256
    specs = ((1024, width), "f4"), ((edges,), "f4"), ((edges,), "i4"), ((edges,), "i4")
    assert temporary_bytes(jax.grad(loss, (0, 1)), *specs) < edges * width * 4 / 16


@pytest.mark.parametrize("route, most", [("auto", 2**20), ("xla", 10**9)])
def test_many_bags_of_narrow_rows_are_not_stored(route, most):
    """The rows would take 2.3 GB."""

    def bags(x, indices):
        return jaxops.gather_reduce(x, indices, implementation=route)

    assert temporary_bytes(bags, ((2**18, 16), "f4"), ((10**6, 36), "i4")) < most


def test_sums_with_the_same_ids_share_one_sort():
    def both(x, y, ids):
        return jaxops.segment_sum(x, ids, 99), jaxops.segment_max(y, ids, 99)

    program = compiled(both, ((5000, 40), "f4"), ((5000, 40), "f4"), ((5000,), "i4"))
    assert program.as_text().count("jaxops_cpu_kernel") == 3


DIGEST = """
import hashlib, os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
import jax, numpy as np, jaxops

rng, digest = np.random.default_rng(0), hashlib.sha256()
ids = rng.zipf(1.2, 10**5).astype("i4") % 500
for width in 1, 40:
    data = rng.standard_normal((ids.size, width), "f4")
    digest.update(np.asarray(jaxops.segment_sum(data, ids, 500)).tobytes())
print(digest.hexdigest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_same_bits_on_one_core_and_on_all(tmp_path, capsys):
    exec(DIGEST.replace("CORES", "None"), {})
    assert run_python(DIGEST.replace("CORES", "1"), tmp_path) == capsys.readouterr().out
