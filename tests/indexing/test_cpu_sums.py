"""The sums on one CPU device: each way to add, the seams between chunks, and memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import compat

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
        (10**6, 33, 3),
        (5 * 10**5, 33, 3),
        (10**5, 33, 10**5),
        (10**4, 40, 10**5),
    ],
)
def test_a_long_sum_does_not_drift(count, width, size):
    total = jaxops.segment_sum(np.full((count, width), 0.1, "f4"), np.ones(count, "i4"), size)
    assert_close(total, (np.arange(size) == 1)[:, None] * np.full(width, count / 10))


def test_ones_are_counted_past_the_precision_of_float32():
    count = 2 * 10**7
    assert jaxops.segment_sum(np.ones(count, "f4"), np.zeros(count, "i4"), 2)[0] == count


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("width", "size"), [(2, 50), (13, 50), (37, 50), (37, 9000), (37, 99000)])
def test_crowded_and_even_rows_are_added_to_a_table(width, size, dtype):
    count = 12007  # A prime, so that the last chunk overlaps the one before.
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


@pytest.mark.parametrize("size", [700, 1500])
def test_halves_that_may_each_have_a_row_to_themselves(size):
    table, terms = draw((size, 200), "bfloat16"), draw((600, 200), "bfloat16", 1)
    weights = draw(600, "bfloat16", 2)

    @jax.jit
    def both(ids):
        added = jaxops.scatter_add(table, ids, terms, wrap_negative_indices=False)
        options = {"weights": weights, "segment_ids": ids, "num_segments": size}
        return added, jaxops.gather_reduce(terms, np.arange(600), **options)

    apart = np.random.default_rng(0).permutation(size)[:600].astype("i4")
    apart[[0, 7, 8, 599]] = -1, size, size, -1
    for ids in apart, np.where(np.arange(600) == 598, apart[1], apart):
        added, weighted = both(ids)
        assert_close(added, wide(table) + sums(terms, ids, size))
        assert_close(weighted, sums(wide(terms) * wide(weights)[:, None], ids, size))


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("outer", [1, 5])
def test_plain_sums_of_a_batch_or_of_columns_are_one_scatter_of_rows(outer, width):
    x, updates = draw((3, outer, 7, width)), draw((3, outer, 9, width), seed=1)
    ids = skewed((3, 9), 7)
    options = {"axis": 1, "wrap_negative_indices": False, "deterministic": False}
    add = jax.jit(jax.vmap(lambda *args: jaxops.scatter_add(*args, **options)))
    expected = [[sums(part, own, 7) for part in member] for member, own in zip(updates, ids)]
    assert_close(add(x, ids, updates), wide(x) + expected)
    [table] = re.findall(r"= f32\[(.*?)\]\S* scatter\(", add.lower(x, ids, updates).as_text("hlo"))
    assert table == f"21,{outer * width}"


def test_a_donated_batch_of_tables_is_not_copied():
    add = jax.vmap(lambda *args: jaxops.scatter_add(*args, deterministic=False))
    specs = ((8, 10**5, 4), "f4"), ((8, 50), "i4"), ((8, 50, 4), "f4")
    assert temporary_bytes(add, *specs, donate_argnums=0) < 10**5


def test_sums_that_may_drift_need_nothing_beside_their_result():
    def total(x, ids):
        return jaxops.segment_sum(x, ids, 1000, deterministic=False)

    assert temporary_bytes(total, ((10**5, 3), "f4"), ((10**5,), "i4")) < 1000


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
def test_messages_and_their_gradients_span_chunks(dtype):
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


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("size", [20, 200], ids=["long runs", "short runs"])
def test_sorted_edges_count_once_wherever_their_runs_start(size, reduce):
    """Two graphs have empty rows, padding at each end, and an infinite row that one edge reads."""
    rng, count = np.random.default_rng(0), 3001
    x, senders = -draw((2, 60, 48)), rng.integers(-3, 59, (2, count))
    receivers = np.sort(rng.choice(np.setdiff1d(range(-1, size + 1), [0, 5, 6]), (2, count)))
    receivers[1] = np.minimum(receivers[1], size - 1)  # Its last run ends within a block.
    x[:, 59], senders[:, 1000], senders[:, -1] = np.inf, 59, 3

    def messages(x, senders, ids):
        options = {"segment_ids": ids, "num_segments": size, "segments_are_sorted": True}
        return jaxops.gather_reduce(x, senders, reduce=reduce, **options)

    for result, table, sources, ids in zip(
        jax.vmap(messages)(x, senders, receivers), x, senders, receivers
    ):
        runs = [wide(table)[sources[(ids == k) & (sources >= 0)]] for k in range(size)]
        expected = [getattr(run, reduce)(0) if len(run) else np.zeros(48) for run in runs]
        assert_close(result, expected)


def test_a_long_weighted_bag_does_not_drift():
    count = 100_003
    weights, offsets = np.full(count, 0.1, "f4"), np.int32([0, 3, count])
    total = jaxops.gather_reduce(
        np.ones((2, 32), "f4"), np.ones(count, "i4"), weights=weights, offsets=offsets
    )
    assert_close(total, np.outer([0.3, 10_000], np.ones(32)))


def test_edges_that_are_not_promised_to_be_sorted_may_lie_anywhere():
    x, senders, ids = draw((9, 64)), skewed(5000, 9) % 9, skewed(5000, 20, 1)
    total = jaxops.gather_reduce(x, senders, segment_ids=ids, num_segments=20)
    assert_close(total, sums(x[senders], ids, 20))


@pytest.mark.parametrize("length", [3, 33, 61])
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_short_and_long_bags_leave_out_padding(length, reduce):
    x, bags = -draw((40, 50)), np.random.default_rng(0).integers(-9, 49, (101, length))
    bags[:, 0] %= 40
    kept = ((bags >= 0) & (bags < 40))[..., None]
    rows = np.where(kept, wide(x)[bags % 40], 0 if reduce == "sum" else -np.inf)
    assert_close(jaxops.gather_reduce(x, bags, reduce=reduce), getattr(rows, reduce)(1))


def test_the_gradient_of_a_few_rows_needs_no_second_table():
    def gradient(x, indices, ct):
        return jax.vjp(lambda x: jaxops.gather(x, indices), x)[1](ct)

    specs = ((100000, 64), jnp.bfloat16), ((8,), "i4"), ((8, 64), jnp.bfloat16)
    assert temporary_bytes(gradient, *specs) < 500_000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_table_is_not_copied(dtype):
    rows, dtype = 2**20, jnp.dtype(dtype)
    specs = ((rows, 64), dtype), ((256,), "i4"), ((256, 64), dtype)
    for_each_row = 4 * (compat.WIDENS_BFLOAT16 and dtype == jnp.bfloat16)
    needed = temporary_bytes(jaxops.scatter_add, *specs, donate_argnums=0)
    assert needed < 500_000 + for_each_row * rows


def test_a_donated_table_is_not_copied_between_two_sums_and_nothing_is_sorted_ahead():
    def twice(x, indices, updates):
        return jaxops.scatter_add(jaxops.scatter_add(x, indices, updates), indices + 1, updates)

    specs = ((2**20, 64), "f4"), ((256,), "i4"), ((256, 64), "f4")
    program = compiled(twice, *specs, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < 10**6
    rare, _, always = program.as_text().partition("\nENTRY")
    assert " sort(" in rare
    assert " sort(" not in always


def test_messages_do_not_store_a_row_for_each_edge():
    def loss(x, weights, senders, receivers):
        y = jaxops.gather_reduce(
            x, senders, weights=weights, segment_ids=receivers, num_segments=len(x)
        )
        return (y * y).sum()

    edges, width = 2**20, 256
    specs = ((1024, width), "f4"), ((edges,), "f4"), ((edges,), "i4"), ((edges,), "i4")
    assert temporary_bytes(jax.grad(loss, (0, 1)), *specs) < edges * width * 4 / 16
