"""The CPU's kernels for the sums, on generated problems and under bounds checks.

Their configs are small, so that a small problem has several tasks, passes and spans.
"""

import platform

import jax
import numpy as np
import pytest
from sums import (
    CPU,
    SEED,
    check,
    computed,
    draw_edges,
    draw_scatter,
    generated,
    hostile_ids,
    pick,
    scatter,
)
from ways import draw

import jaxops
from cpu.processors import AARCH64, assert_compiles_for, cpu_target, run_kernel, runnable
from jaxops._core.settings import tracing_settings
from jaxops._kernels.cpu import partial_tables, reduce_runs
from jaxops._kernels.cpu.gather import gather
from jaxops._kernels.cpu.offsets import segment_ids
from jaxops._kernels.cpu.sort import Order, Sort, _sort
from jaxops._kernels.cpu.tasks.program import Phase
from jaxops._math.indexing import Extents, Resolver
from jaxops._sums.in_steps import ComplexWeights
from jaxops._sums.on_cpu import CpuBuckets, CpuRuns, CpuTables
from jaxops._sums.products import DOT, CpuProducts

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="These are a CPU's kernels.")

DTYPES = ["float32"] * 4 + [
    "bfloat16",
    "float16",
    "float64",
    "complex64",
    "int32",
    "int64",
    "uint8",
]
NARROW_ROWS = [(), (), (1,), (3,), (8,), (2, 3), (3, 1, 2)]
ROWS = [*NARROW_ROWS, (17,), (64,), (100,), (131,), (2, 70), (9, 12), (33, 4), (3, 5, 11)]


def draw_any(rng, rows, kind):
    dtype, count = pick(rng, DTYPES), pick(rng, [1, 3, 31, 70, 200, 700])
    reduction = "sum" if dtype == "complex64" else pick(rng, ["sum", "sum", "sum", "max"])
    if kind == "scatter":
        reduction = pick(rng, ["max", "min"]) if reduction == "max" else reduction
        return draw_scatter(rng, pick(rng, rows), count, dtype, reduction)
    return draw_edges(rng, pick(rng, rows), count, dtype, reduction, kind == "bags")


def check_as_built(number, method, problem, operands):
    """The problems take turns on code for this processor, for plain x86-64 and for AVX2."""
    is_complex = problem.weights is not None and problem.weights.kind == "c"
    names = ["host", "x86-64", "avx2"] if platform.machine() == "x86_64" else ["host"]
    target = cpu_target(runnable(names[number % len(names)]))
    check(ComplexWeights(method) if is_complex else method, problem, operands, target)


@generated(8)
@pytest.mark.parametrize("kind", ["scatter", "edges", "bags"])
def test_runs(kind, number):
    rng = np.random.default_rng([SEED, number, len(kind)])
    problem, operands = draw_any(rng, ROWS, kind)
    sort = None if kind == "bags" else Sort(pick(rng, [1, 3, 7]), pick(rng, [2, 5, 11]))
    shares = reduce_runs.Shares(pick(rng, [1, 2, 5, 13]), pick(rng, [64, 128, 1024]))
    check_as_built(number, CpuRuns(sort, shares), problem, operands)


@generated(6)
@pytest.mark.parametrize("kind", ["scatter", "edges"])
def test_tables(kind, number):
    rng = np.random.default_rng([SEED, number, len(kind), 1])
    shares = partial_tables.Shares(pick(rng, [1, 1, 2, 5]), pick(rng, [1, 2, 4]))
    check_as_built(number, CpuTables(shares), *draw_any(rng, NARROW_ROWS, kind))


@generated(6)
@pytest.mark.parametrize("kind", ["scatter", "edges"])
def test_buckets(kind, number):
    rng = np.random.default_rng([SEED, number, len(kind), 4])
    sort = Sort(pick(rng, [1, 3]), pick(rng, [2, 8]), skipped=pick(rng, [0, 2, 5, 9]))
    method = CpuBuckets(sort, tasks=pick(rng, [1, 2, 7]))
    check_as_built(number, method, *draw_any(rng, NARROW_ROWS, kind))


def _sort_while_refilled(processor, resolve, _, given, *results):
    """The ids all become the last row between the phases that count them and that move them."""
    *counting, moving = _sort(processor, resolve, 1, 0, given, *results)
    return [*counting, Phase(1, lambda _: given.fill(0, given.size, resolve.size - 1)), moving]


def test_ids_that_change_during_a_sort_stay_in_its_buffers(rng):
    lists = [np.zeros(shape, "i4") for shape in (1, (1, 8), 50, 50)]
    ids = rng.integers(0, 7, 50, "i4")
    assert run_kernel(_sort_while_refilled, [], [ids, *lists], Resolver(7))[-1][-1] == 49


class _Scrambled(Sort):
    """What a sort may leave if its ids change while it runs."""

    def __call__(self, target, rows, resolve):
        entries = np.resize(np.int32([3, -1, rows.size, 2**31 - 1]), rows.size)
        return Order(rows, np.int32([-1]), rows, entries)


@pytest.mark.parametrize(
    "method",
    [CpuRuns(_Scrambled(1, 8), reduce_runs.Shares(3, 64)), CpuBuckets(_Scrambled(1, 8, 2), 3)],
    ids=["runs", "buckets"],
)
def test_a_meaningless_order_stays_in_the_buffers(method, rng):
    ids = np.append(np.arange(40), rng.integers(0, 40, 200)).astype("i4")
    ids[5::3] = 0
    [sums] = computed(method, *scatter(np.ones((240, 2), "f4"), ids, 40))
    assert sums.shape == (40, 2)  # An access outside a buffer would have raised.


@generated(8)
def test_products(number):
    rng = np.random.default_rng([SEED, number, 2])
    row, dtype = pick(rng, [*ROWS, (2100,), (2, 4200)]), pick(rng, DTYPES[:8])
    problem, operands = draw_edges(rng, row, pick(rng, [1, 9, 40]), dtype, DOT)
    check_as_built(number, CpuProducts(pick(rng, [1, 7, 100])), problem, operands)


@pytest.mark.parametrize("batch, length", [((), 5), ((3,), 999), ((2,), 2**17 + 70)])
def test_offsets_that_may_repeat_or_fall(batch, length, rng):
    run = jax.jit(lambda offsets: segment_ids(CPU, offsets, length=length))
    offsets = rng.integers(0, length + 1, (*batch, 60), "i4") // 3 * 3
    rising = np.sort(offsets)
    with tracing_settings(CPU):
        ids, hostile = (
            run(rising),
            run(offsets * rng.choice([1, -1, 2**20], offsets.shape).astype("i4")),
        )
    np.testing.assert_array_equal(ids, (rising[..., None] <= np.arange(length)).sum(-2) - 1)
    assert np.isin(hostile, range(-1, 60)).all()


@generated(6)
def test_gather(number):
    rng = np.random.default_rng([SEED, number, 3])
    batch, outer, size, width = (pick(rng, x) for x in ([1, 2], [1, 3], [1, 900], [1, 5, 300]))
    table = draw(rng, (batch, outer, size, width), pick(rng, [*DTYPES, "bool"]))
    ids, fill = hostile_ids(rng, (batch, pick(rng, [1, 700])), size), np.ones((), table.dtype)
    arguments = Resolver(size), Extents(batch, outer, size, ids.shape[1], width), fill
    with tracing_settings(CPU):
        rows = jax.jit(lambda *arrays: gather(CPU, *arrays, *arguments))(table, ids)
    at = ids[:, None, :, None]
    expected = np.take_along_axis(table, at.clip(0, size - 1), 2)
    np.testing.assert_array_equal(rows, np.where(at == at.clip(0, size - 1), expected, fill))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_kernel_compiles_for_aarch64(dtype):
    def program(x, weights, indices, offsets):
        def loss(x, weights):
            llvm = {"implementation": "llvm"}
            sums = jaxops.gather_reduce(x, indices, weights=weights, offsets=offsets, **llvm)
            largest = jaxops.segment_max(weights, indices, 9, **llvm)
            return sums.sum() + largest.sum() + jaxops.gather(x, indices, **llvm).sum()

        return jax.value_and_grad(loss, (0, 1))(x, weights)

    specs = ((99, 48), dtype), ((9999,), dtype), ((9999,), "i4"), ((50,), "i4")
    assert_compiles_for(AARCH64, program, *(jax.ShapeDtypeStruct(*x) for x in specs))
