"""The GPU's kernels for the sums. Small configs bring small problems to every part of them."""

import jax
import numpy as np
import pytest
from sums import SEED, check, computed, draw_edges, draw_scatter, generated, pick, scatter
from ways import (
    PALLAS,
    assert_rounded_once,
    assert_within_ulps,
    draw,
    padded,
    reduced,
    runs,
    softmax,
)

from cases import widen
from jaxops import scatter_add, segment_max, segment_softmax, segment_sum
from jaxops._kernels.gpu import tiling
from jaxops._kernels.gpu.bucket_sums import Buckets
from jaxops._kernels.gpu.partition import Tiles
from jaxops._kernels.gpu.passes import Atomics
from jaxops._kernels.gpu.sort import Sort
from jaxops._kernels.gpu.threads.program import LANES
from jaxops._math.indexing import Resolver
from jaxops._sums.on_gpu import BucketSums, GpuRuns, IntegerExtremes, IntegerSums
from jaxops._sums.problem import Operands, Problem
from jaxops._sums.products import DOT, GpuProducts

pytestmark = pytest.mark.usefixtures("quick_compiler")
WIDE = 33
"""A short list of rows of this width is sorted."""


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
def test_integer_sums_by_slice(parts, width, dtype, rng):
    size = (parts * 128 - 1) // width
    data, ids = map(np.stack, zip(*(with_hard_rows(rng, 1500, size, width, dtype) for _ in "ab")))
    check(IntegerSums(Atomics("by slice", shared_sums=128)), *scatter(data, ids, size))


@pytest.mark.parametrize(
    "size, width, dtype, passes",
    [
        (20, 3, "float32", "own scales"),
        (701, 1, "float32", "own scales"),
        (300, 2, "float32", "common scale"),
        (701, 1, "bfloat16", "common scale"),
        (90, 7, "float32", "common scale"),
    ],
    ids=["all-cached", "some-cached", "common-scale", "common-scale-halves", "padded-rows"],
)
def test_integer_sums_in_two_passes(size, width, dtype, passes, rng):
    data, ids = with_hard_rows(rng, 9000, size, width, dtype)
    finite = np.where(np.isfinite(widen(data)), data, 0).astype(data.dtype)
    for x in data, finite, np.where(ids[:, None] == 2, 0, finite).astype(data.dtype):
        check(IntegerSums(Atomics(passes, cached_sums=64)), *scatter(x, ids, size))


BUCKETS = BucketSums(Buckets(64, LANES, chunk=96, tiles=Tiles(LANES, 2, staged_buckets=16)))
"""A bucket has up to 64 sums, and is long from 192 terms."""


@pytest.mark.parametrize("size, width, dtype", [(701, 1, "float32"), (300, 3, "bfloat16")])
def test_sums_by_bucket(size, width, dtype, rng):
    """The first bucket of each list is long. In sorted lists, whole warps share one bucket."""
    data, ids = map(np.stack, zip(*(with_hard_rows(rng, 1501, size, width, dtype) for _ in "ab")))
    order = np.argsort(ids[1])
    data[1], ids[1] = data[1, order], ids[1, order]
    check(BUCKETS, *scatter(data, ids, size))


def test_buckets_of_tables_that_share_each_list_of_a_batch(rng):
    data, ids = draw(rng, (2, 3, 600, 2)), padded(rng, (2, 600), 70)
    fields = {"reduction": "sum", "dtype": data.dtype, "resolve": Resolver(70)}
    problem = Problem.of_updates(data, ids, 2, 1, **fields)
    check(BUCKETS, problem, Operands(data, None, ids[:, None]))


def test_buckets_around_each_number_of_chunks(rng):
    lengths = [0, *(96 * k + d for k in (1, 2, 3) for d in (-1, 0, 1)), 5, 192, 192, 0, 200]
    buckets = runs(rng, lengths)
    ids = buckets * 64 + rng.integers(0, 64, buckets.size, "i4")
    check(BUCKETS, *scatter(draw(rng, ids.shape), ids, 64 * len(lengths)))


@generated(6)
def test_generated_sums_by_bucket(number):
    rng = np.random.default_rng([SEED, number])
    row, count = pick(rng, [(), (2,), (5,), (2, 8)]), pick(rng, [3, 600])
    check(BUCKETS, *draw_scatter(rng, row, count, pick(rng, ["float32", "float16"]), "sum"))


@pytest.mark.parametrize(
    "size, width, dtype, reduction", [(20, 3, "float32", "max"), (701, 1, "bfloat16", "min")]
)
def test_integer_extremes(size, width, dtype, reduction, rng):
    """Rows 6 and 7 hold only zeros, of which the positive one is the greater. Row 8 is empty."""
    data, ids = map(np.stack, zip(*(with_hard_rows(rng, 3000, size, width, dtype) for _ in "ab")))
    ids[np.isin(ids, [6, 7, 8])] = 0
    ids[:, :4], data[:, :4] = [6, 6, 7, 7], np.array([0.0, -0.0, -0.0, 0.0])[:, None]
    method = IntegerExtremes(Atomics("keys", cached_sums=128))
    call = scatter(data, ids, size, reduction=reduction)
    check(method, *call)
    assert (np.signbit(computed(method, *call)[0][:, 6:8]) == (reduction == "min")).all()


COMMON_SCALE = IntegerSums(
    Atomics("common scale", cached_sums=16, blocks=2, threads=LANES, sample=(1, 4))
)
"""Two small blocks take over 32 steps each, and the scale comes from the first four updates."""


@pytest.mark.parametrize("width", [1, 3])
def test_the_second_pass_finds_each_update_that_the_first_left(width, rng):
    """Each such update is alone in its row of one of two tables, far above or below the scale."""
    count, size = 20004 // width, 200
    data, ids = draw(rng, (2, count, width)), rng.integers(100, size, (2, count)).astype("i4")
    places = np.linspace(4, count - 1, 100).astype(int)
    ids[:, places] = np.arange(100)
    data[:, places] *= np.float32(2.0 ** rng.choice([-70, 70], (2, 100, width)))
    for first in 8, 0, np.nan, 3e38:
        data[0].flat[:4], ids[0, :4] = first, -1
        check(COMMON_SCALE, *scatter(data, ids, size))


@pytest.mark.parametrize("dtype", [jax.numpy.float32, jax.numpy.bfloat16])
def test_a_term_keeps_its_last_bit_at_any_distance_below_the_common_scale(dtype):
    data, ids = np.zeros(400, dtype), np.arange(400, dtype="i4")
    data[:100] = (1 + float(jax.numpy.finfo(dtype).eps)) * 2.0 ** -np.arange(100)
    check(COMMON_SCALE, *scatter(data, ids, 400))


@pytest.mark.parametrize("scale", [1, 2.0**126])
def test_terms_above_and_at_the_common_scale_cancel_before_any_rounding(scale):
    data, ids = np.zeros(400, "f4"), np.zeros(400, "i4")
    data[:6] = np.array([1, 1, 1, 1 + 2.0**-23, -2, -2]) * scale
    [total] = computed(COMMON_SCALE, *scatter(data, ids, 100))
    assert_rounded_once(total, np.eye(100)[0] * scale * 2.0**-23)


@pytest.mark.parametrize("passes", [0, 1, 2, "xla", "xla-wide-keys"])
def test_the_sort_at_each_number_of_passes(passes, rng):
    count = 16 * LANES + 1 if isinstance(passes, str) else 4**passes * LANES * 3 // 4 - 1
    size = 2**16 if passes == "xla-wide-keys" else 50
    ids = padded(rng, count, 50) + np.int32(size - 50) * (rng.random(count) < 0.5)
    ids[:2] = 2**31 - 1, -(2**31)
    method = GpuRuns("sort", sort=Sort(longest=16 * LANES, tile=LANES, ways=4))
    check(method, *scatter(rng.integers(-99, 99, count).astype("i4"), ids, size))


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
        ids = runs(rng, [3, 0, 150, 1, 5])
        check(GpuRuns("sort"), *scatter(draw(rng, (ids.size, width), dtype), ids, 4))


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


@pytest.mark.parametrize("groups", [7, 150], ids=["long runs", "short runs"])
@pytest.mark.parametrize(
    "dtype, heads, width",
    [("float32", 1, 256), ("float32", 4, 192), ("bfloat16", 2, 512), ("float32", 3, 87)],
)
def test_strips_turns_and_streaming(groups, dtype, heads, width, rng):
    """With these sizes, every problem counts as large."""
    sizes = tiling.Sizes(large=1, turn_threads=1, streaming_from=1, cache_bytes=2**12)
    x, weights = draw(rng, (2, 9, heads, width), dtype), draw(rng, (1, 201, heads), dtype)
    ends = rng.integers(0, 9, (1, 201), "i4"), np.int32(rng.zipf(1.5, (1, 201)) % groups)
    operands = Operands(x, *ends, weights)
    problem = Problem.of_edges(operands, (2, groups), False, reduction="sum", dtype=np.dtype("f4"))
    check(GpuRuns("sort", sizes=sizes), problem, operands)
    chosen = tiling.for_runs(
        sizes, tiling.Work(2, 9, 201, groups, heads * width, width, x.itemsize), 4
    )
    assert (chosen.strips > 1, chosen.turns > 1) == (width % 8 == 0, groups == 150)
    assert chosen.streaming


@generated(12)
def test_generated_edges(number):
    rng = np.random.default_rng([SEED, number])
    row, reduction = pick(rng, [(3,), (40,), (2, 8), (3, 5)]), pick(rng, ["sum", "sum", "max", DOT])
    is_bags = reduction != DOT and rng.random() < 0.3
    problem, operands = draw_edges(rng, row, pick(rng, [3, 70]), "float32", reduction, is_bags)
    method = GpuProducts() if reduction == DOT else GpuRuns("bags" if is_bags else "sort")
    check(method, problem, operands)
