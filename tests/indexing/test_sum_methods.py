"""Each method by which a route may sum. The sizes follow from the constants that choose them."""

import jax
import numpy as np
import pytest
from ways import (
    ON_GPU,
    PALLAS,
    WAYS,
    assert_rounded_once,
    assert_within_ulps,
    both_routes,
    draw,
    every_way,
    every_xla_way,
    over_ways,
    padded,
    reduced,
    runs,
    softmax,
    with_gradient,
)

from cases import widen
from jaxops import (
    gather,
    gather_reduce,
    scatter_add,
    segment_max,
    segment_mean,
    segment_softmax,
    segment_sum,
)
from jaxops._kernels.gpu import integer_sums, sort
from jaxops._kernels.gpu.threads.program import LANES
from jaxops._math.indexing import Extents
from jaxops._ops.indexing.routes import gpu_sums
from jaxops._ops.indexing.routes.xla_sums import NARROW

WIDE = gpu_sums._NARROW_IN_SHARED_MEMORY + 1
"""Rows of this width are always sorted."""


@pytest.fixture
def patch(monkeypatch):
    """`monkeypatch.setattr`, with no trace left that was made under other constants."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


def check(way, rng, ids, size, width, dtype="float32", **options):
    data = draw(rng, (*ids.shape, width), dtype)
    total = way(segment_sum, data, ids, num_segments=size, **options)
    assert_rounded_once(total, reduced(data, ids, size), dtype)


def tenths(count):
    return np.full(count, 0.1, "f4"), count * float(np.float32(0.1))


def by_the_gradient_of_gather(data, ids, **options):
    return with_gradient(gather)(data, np.zeros(2, "f4"), ids, **options)[1]


LONG_SUMS = {
    "segment_sum": lambda x, ids, **options: segment_sum(x, ids, 2, **options)[1],
    "one-segment": lambda x, ids, **options: segment_sum(x, ids - 1, 1, **options)[0],
    "mean": lambda x, ids, **options: segment_mean(x, ids, 2, True, **options)[1] * len(x),
    "scatter_add": lambda x, ids, **options: scatter_add(x[:2] * 0, ids, x, **options)[1],
    "gradient": lambda x, ids, **options: by_the_gradient_of_gather(x, ids, **options)[1],
    "bag": lambda x, ids, **options: gather_reduce(x[:2], ids, **options),
}


@pytest.mark.parametrize(
    "name, route",
    [
        (name, route)
        for name in LONG_SUMS
        for route in WAYS
        if name == "segment_sum" or not WAYS[route].target
    ],
)
def test_a_million_tenths_do_not_drift(name, route):
    way = WAYS[route]
    # The interpreter of the kernels is slow. A running sum of its count is already off by 1e-4.
    count = 10**5 if way == PALLAS and not ON_GPU else 10**6
    data, exact = tenths(count)
    assert way(LONG_SUMS[name], data, np.ones(count, "i4")) == pytest.approx(exact, rel=1e-6)


@every_way
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_long_sums_of_wide_rows_do_not_drift(way, dtype):
    data, exact = tenths(20000)
    factor = np.ones(WIDE, dtype) * (1 + 2j if dtype == "complex64" else 1)
    total = way(segment_sum, data[:, None] * factor, np.ones(20000, "i4"), num_segments=2)
    np.testing.assert_allclose(total, [0 * factor, exact * widen(factor)], rtol=1e-6)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_2e7_ones(implementation):
    """A running float32 sum stops at 2**24."""
    ones = jax.numpy.ones(2 * 10**7)
    total = jax.jit(by_the_gradient_of_gather, static_argnames="implementation")(
        ones, ones.astype("i4"), implementation=implementation
    )
    assert_rounded_once(total, [0, 2e7])


@every_xla_way
@pytest.mark.parametrize(
    "count, size, width, dtype",
    [
        (1, 5, 3, "bfloat16"),
        (9, 1, 3, "float16"),
        (300, 3, NARROW, "complex64"),
        (300, 3, 2, "float64"),
        (100, 40000, 1, "float32"),
        (9, 300, 17, "bfloat16"),
    ],
    ids=["one-index", "one-row", "complex", "float64", "sparse", "sparse-halves"],
)
def test_the_methods_in_lax_ops(way, count, size, width, dtype, rng):
    """Each adds to a table, and makes one."""
    pool = np.int32([size - 1, 0, size // 2, -1, size])
    ids = pool[rng.integers(5, size=count) * (count > 1)]
    x, updates = draw(rng, (size, width), dtype), draw(rng, (count, width), dtype)

    def both(x, ids, updates, **options):
        added = scatter_add(x, ids, updates, wrap_negative_indices=False, **options)
        return added, segment_sum(updates, ids, size, **options)

    with jax.enable_x64(dtype == "float64"):
        added, summed = way(both, x, ids, updates)
    assert_rounded_once(added, widen(x) + reduced(updates, ids, size), dtype)
    assert_rounded_once(summed, reduced(updates, ids, size), dtype)


@over_ways({name: way for name, way in WAYS.items() if name in ("xla", "cuda", "auto")})
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sums_where_atomics_are_allowed(way, dtype, rng):
    check(way, rng, padded(rng, 900, 2), 2, 3, dtype, deterministic=False)


@every_way
def test_unique_ids_with_repeated_padding(way, rng):
    ids = rng.permutation(np.int32([-1, -1, 0, 2, 3, 6, 6, 7]))
    check(way, rng, ids, 6, 3, "bfloat16", unique_indices=True)


@every_way
@pytest.mark.parametrize("size", [4, 5000], ids=["dense", "sparse"])
def test_sorted_ids_with_padding_before_and_after(way, size, rng):
    ids = np.int32(np.repeat([-7, -1, 0, 1, 3, size, -1], [3, 70, 1, 300, 65, 2, 70]))
    check(way, rng, ids, size, 3, indices_are_sorted=True)


@both_routes
@pytest.mark.parametrize("promise", ["indices_are_sorted", "unique_indices", "segments_are_sorted"])
def test_a_false_promise_stays_inside_the_operands(way, promise, rng):
    """On a CPU, the interpreter raises if a kernel does not. The sums are unspecified."""
    ids = np.int32(np.repeat(rng.integers(-1, 6, 40), rng.integers(1, 90, 40)))
    data, options = draw(rng, (ids.size, WIDE)), {"num_segments": 9, promise: True}
    if promise == "segments_are_sorted":
        total = way(gather_reduce, data, ids, segment_ids=ids, **options)
    else:
        total = way(segment_sum, data, ids, **options)
    assert_rounded_once(total[6:], np.zeros((3, WIDE)))


@both_routes
def test_traced_offsets_that_fall_stay_inside_the_operands(way):
    x, indices, offsets = (
        np.zeros((3, WIDE), "f4"),
        np.zeros(300, "i4"),
        np.int32([200, 9, 900, -4]),
    )
    assert_rounded_once(way(gather_reduce, x, indices, offsets=offsets), x)


# The kernels.


def with_hard_rows(rng, count, size, width, dtype):
    """Skewed ids. Row 1 has tiny terms, row 2 huge ones, and the next rows are not finite."""
    ids = np.where(rng.random(count) < 0.5, rng.integers(0, 6, count), padded(rng, count, size))
    data = (
        draw(rng, (count, width)) * np.select([ids == 1, ids == 2], [2.0**-90, 2.0**90], 1)[:, None]
    )
    for row, values in (3, [np.nan]), (4, [np.inf, -np.inf]), (5, [-np.inf]), (-1, [np.nan]):
        data[np.flatnonzero(ids == row)[: len(values)], 0] = values
    return data.astype(jax.numpy.dtype(dtype)), ids.astype("i4")


@pytest.mark.parametrize("parts, width, dtype", [(1, 7, "bfloat16"), (3, 1, "float32")])
def test_integer_sums_by_slice(parts, width, dtype, rng, patch):
    patch(integer_sums, "_SHARED_SUMS", 128)
    size = (parts * 128 - 1) // width
    data, ids = map(np.stack, zip(*(with_hard_rows(rng, 1500, size, width, dtype) for _ in "ab")))

    def mapped(data, ids, **options):
        return jax.vmap(lambda data, ids: segment_sum(data, ids, size, **options))(data, ids)

    assert_rounded_once(
        PALLAS(mapped, data, ids), [reduced(*x, size) for x in zip(data, ids)], dtype
    )


@pytest.mark.parametrize(
    "size, width, dtype, common_scale",
    [
        (20, 3, "float32", False),
        (701, 1, "float32", False),
        (300, 2, "float32", True),
        (701, 1, "bfloat16", True),
        (90, 7, "float32", True),
    ],
    ids=["all-cached", "some-cached", "common-scale", "common-scale-halves", "padded-rows"],
)
def test_integer_sums_in_two_passes(size, width, dtype, common_scale, rng, patch):
    patch(integer_sums, "sums_by_slice", lambda extents: False)
    patch(integer_sums, "_CACHED_SUMS", 64)
    patch(integer_sums, "_COMMON_SCALE_FROM", 0 if common_scale else 2**31)
    data, ids = with_hard_rows(rng, 9000, size, width, dtype)
    assert gpu_sums.takes_integer_sums(data.dtype, Extents(1, 1, size, len(ids), width))
    function = jax.jit(lambda x: segment_sum(x, ids, size, implementation="pallas"))
    finite = np.where(np.isfinite(widen(data)), data, 0).astype(data.dtype)
    for x in data, finite, np.where(ids[:, None] == 2, 0, finite).astype(data.dtype):
        assert_rounded_once(function(x), reduced(x, ids, size), dtype)


@pytest.fixture
def common_scale(patch):
    """Two small blocks take over 32 steps each, and the scale comes from the first four updates."""
    patch(integer_sums, "sums_by_slice", lambda extents: False)
    constants = {"_CACHED_SUMS": 16, "_COMMON_SCALE_FROM": 0, "_BLOCKS": 2, "_SAMPLE": (1, 4)}
    for name, value in (constants | {"_CACHE_THREADS": LANES}).items():
        patch(integer_sums, name, value)


@pytest.mark.usefixtures("common_scale")
@pytest.mark.parametrize("width", [1, 3])
def test_the_second_pass_finds_each_update_that_the_first_left(width, rng):
    """Each such update is alone in its row of one of two tables, far above or below the scale."""
    count, size = 20004 // width, 200
    data, ids = draw(rng, (2, count, width)), rng.integers(100, size, (2, count)).astype("i4")
    places = np.linspace(4, count - 1, 100).astype(int)
    ids[:, places] = np.arange(100)
    data[:, places] *= np.float32(2.0 ** rng.choice([-70, 70], (2, 100, width)))
    function = jax.jit(jax.vmap(lambda *xs: segment_sum(*xs, size, implementation="pallas")))
    for first in 8, 0, np.nan, 3e38:
        data[0].flat[:4], ids[0, :4] = first, -1
        assert_rounded_once(function(data, ids), [reduced(*x, size) for x in zip(data, ids)])


@pytest.mark.usefixtures("common_scale")
@pytest.mark.parametrize("dtype", [jax.numpy.float32, jax.numpy.bfloat16])
def test_a_term_keeps_its_last_bit_at_any_distance_below_the_common_scale(dtype):
    data, ids = np.zeros(400, dtype), np.arange(400, dtype="i4")
    data[:100] = (1 + float(jax.numpy.finfo(dtype).eps)) * 2.0 ** -np.arange(100)
    np.testing.assert_array_equal(PALLAS(segment_sum, data, ids, num_segments=400), data)


@pytest.mark.usefixtures("common_scale")
@pytest.mark.parametrize("scale", [1, 2.0**126])
def test_terms_above_and_at_the_common_scale_cancel_before_any_rounding(scale):
    data, ids = np.zeros(400, "f4"), np.zeros(400, "i4")
    data[:6] = np.array([1, 1, 1, 1 + 2.0**-23, -2, -2]) * scale
    total = PALLAS(segment_sum, data, ids, num_segments=100)
    assert_rounded_once(total, np.eye(100)[0] * scale * 2.0**-23)


@pytest.mark.parametrize("passes", [0, 1, 2, "xla", "xla-wide-keys"])
def test_the_sort_at_each_number_of_passes(passes, rng, patch):
    patch(sort, "_TILE", LANES)
    patch(sort, "_WAYS", 4)
    patch(sort, "_LONGEST", 16 * LANES)
    count = 16 * LANES + 1 if isinstance(passes, str) else 4**passes * LANES * 3 // 4 - 1
    size = 2**16 if passes == "xla-wide-keys" else 50
    ids = padded(rng, count, 50) + np.int32(size - 50) * (rng.random(count) < 0.5)
    ids[:2] = 2**31 - 1, -(2**31)
    data = rng.integers(-99, 99, count).astype("i4")  # Integers are always sorted.
    total = PALLAS(segment_sum, data, ids, num_segments=size)
    assert_rounded_once(total, reduced(data, ids, size), "int32")


LENGTHS = [0, *(2**k + d for k in (5, 6, 9, 10, 11) for d in (-1, 0, 1)), 2**12 + 2**7 + 3, 1]
"""Runs around the span of every level, whichever powers of two those are."""


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("op", [segment_sum, segment_max, segment_softmax])
def test_each_level_of_long_runs(op, is_sorted, rng):
    ids, size = runs(rng, [*LENGTHS, 700]), len(LENGTHS)
    ids = np.sort(ids) if is_sorted else ids
    data = rng.integers(-999, 999, (ids.size, 3)).astype("i4")
    result = PALLAS(
        op,
        data if op is not segment_softmax else np.float32(data / 256),
        ids,
        num_segments=size,
        indices_are_sorted=is_sorted,
    )
    if op is segment_softmax:
        assert_within_ulps(result, softmax(data / 256, ids, size), ulps=8)
    else:
        how = (np.add, 0) if op is segment_sum else (np.maximum, -(2**31))
        assert_rounded_once(result, reduced(data, ids, size, *how), "int32")


@pytest.mark.parametrize(
    "width, dtype",
    [
        (WIDE, "float16"),
        (8 * WIDE, "bfloat16"),
        (130, "float32"),
        (3, "complex64"),
        (3, "float64"),
        (2, "complex128"),
        (3, "int64"),
    ],
)
def test_runs_of_each_width_and_dtype(width, dtype, rng):
    with jax.enable_x64(dtype in ("float64", "complex128", "int64")):
        check(PALLAS, rng, runs(rng, [3, 0, 150, 1, 5]), 4, width, dtype)


@pytest.mark.parametrize("size, is_sorted", [(3, False), (3, True), (900, False), (900, True)])
def test_runs_are_added_in_place_along_a_middle_axis_of_a_batch(size, is_sorted, rng):
    x, updates = draw(rng, (2, 3, size, WIDE)), draw(rng, (2, 3, 150, WIDE))
    indices = rng.choice([0, 2, 2, 2, size - 1, size], (2, 150)).astype("i4")
    indices = np.sort(indices) if is_sorted else indices

    def mapped(*args, **options):
        options |= {"axis": 1, "indices_are_sorted": is_sorted}
        return jax.vmap(lambda *args: scatter_add(*args, **options))(*args)

    sums = [[reduced(u, at, size) for u in outer] for outer, at in zip(updates, indices)]
    assert_rounded_once(PALLAS(mapped, x, indices, updates), x + sums)
