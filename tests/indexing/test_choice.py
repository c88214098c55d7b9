"""The method that each kind of sum gets on each target, as a table."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._core.target import Target
from jaxops._math.indexing import Resolver
from jaxops._sums import products
from jaxops._sums.choice import choose
from jaxops._sums.problem import Method, Operands, Problem

TARGETS = {
    "cpu": Target("cpu", x64=True, fast_float64=True),
    "cuda": Target("cuda", x64=True, fast_float64=True),
    "tpu": Target("tpu"),
}
spec = jax.ShapeDtypeStruct


def segments(count, width, size, dtype="float32", batch=(), reduction="sum", **fields):
    data, ids = spec((*batch, count, width), dtype), spec((*batch, count), "int32")
    fields |= {"reduction": reduction, "dtype": jnp.dtype(dtype), "resolve": Resolver(size)}
    return Problem.of_updates(data, ids, len(batch), len(batch), **fields)


def messages(count, width, size, grouped=False, weights="float32", **fields):
    ends = spec((count,), "int32")
    operands = Operands(spec((size, width), weights), ends, ends, spec((count,), weights))
    fields |= {"reduction": "sum", "dtype": jnp.dtype(weights)}
    return Problem.of_edges(operands, (size,), grouped, **fields)


def bags(groups, length, width, rows):
    x, sources = spec((1, rows, width), "float32"), spec((groups, length), "int32")
    operands = Operands(x, sources, spec((1, 1), "int32"))
    return Problem.of_edges(operands, (groups, 1), False, reduction="sum", dtype=x.dtype)


def dots(count, width, size):
    table, ends = spec((size, width), "float32"), spec((count,), "int32")
    return products.problem_of(Operands(table, ends, ends, y=table), 0, table.dtype, True)


def summary(method):
    """The method's name, with those of the methods inside it and with its named variant."""
    values = [getattr(method, field.name) for field in dataclasses.fields(method)]
    values = [getattr(x, "passes", x) for x in values]
    inner = [
        summary(x) if isinstance(x, Method) else x for x in values if isinstance(x, Method | str)
    ]
    return type(method).__name__ + (f"({', '.join(inner)})" if inner else "")


M = 2**20
# Each row has what "auto" takes on a CPU, on an H200 and on a TPU.
TABLE = {
    "no updates": (segments(0, 4, 9), "Empty", "Empty", "Empty"),
    "a few updates": (segments(9, 4, 9), "Scatter", "IntegerSums(by slice)", "Scatter"),
    "one index": (segments(1, 1, M, batch=[64]), "OneIndex", "Scatter", "OneIndex"),
    "one segment": (segments(M, 8, 1), "OneRow", "OneRow", "OneRow"),
    "wide rows": (segments(M, 128, 4096), "CpuRuns", "GpuRuns(sort)", "StagedSums"),
    "sorted": (segments(M, 128, 4096, grouped=True), "CpuRuns", "GpuRuns(grouped)", "StagedSums"),
    "unique": (segments(M, 128, M, unique=True), "CpuRuns", "Scatter", "Scatter"),
    "a histogram": (segments(M, 1, 256), "CpuTables", "IntegerSums(own scales)", "StagedSums"),
    "triples": (segments(4 * M, 3, 10**5), "CpuTables", "IntegerSums(common scale)", "StagedSums"),
    "scalars into a large table": (
        segments(4 * M, 1, 16 * M),
        *("CpuBuckets", "BucketSums", "StagedSums"),
    ),
    "a few scalars into a large table": (
        segments(4096, 1, 16 * M),
        *("CpuRuns", "GpuRuns(sort)", "Compacted(StagedSums)"),
    ),
    "too many buckets": (segments(16 * M, 16, 16 * M), "CpuBuckets", "GpuRuns(sort)", "StagedSums"),
    "in any order": (
        segments(M, 3, 10**5, deterministic=False),
        "CpuTables",
        "Scatter",
        "StagedSums",
    ),
    "either order, many to a row": (
        segments(M, 3, 2**15, deterministic=None),
        *("CpuTables", "IntegerSums(common scale)", "StagedSums"),
    ),
    "either order, thinly spread": (
        segments(M, 1, M, deterministic=None),
        *("CpuBuckets", "Scatter", "StagedSums"),
    ),
    "either order, a graph's degrees": (
        segments(M, 1, M // 4, deterministic=None),
        *("CpuTables", "IntegerSums(common scale)", "StagedSums"),
    ),
    "either order, small with long segments": (
        segments(5000, 1, 50, deterministic=None),
        *("CpuTables", "IntegerSums(by slice)", "StagedSums"),
    ),
    "either order, small": (
        messages(34000, 64, 4000, deterministic=None),
        *("CpuRuns", "Gathered(Scatter)", "Gathered(StagedSums)"),
    ),
    "thin, in any order": (segments(M, 1, M, deterministic=False), *["Scatter"] * 2, "StagedSums"),
    "integers": (segments(M, 1, 10**5, "int32"), "CpuTables", "Scatter", "Scatter"),
    "a small maximum": (segments(999, 8, 99, reduction="max"), "CpuTables", "Scatter", "Scatter"),
    "a maximum of long segments": (
        segments(M, 1, 16, reduction="max"),
        *("CpuTables", "IntegerExtremes(keys)", "Scatter"),
    ),
    "a wide maximum": (
        segments(M, 64, 999, reduction="max"),
        "CpuRuns",
        "GpuRuns(sort)",
        "Scatter",
    ),
    "small": (segments(2**16, 16, 256), "CpuTables", "IntegerSums(own scales)", "StagedSums"),
    "small and wide": (
        segments(2**14, 64, 4096),
        "CpuRuns",
        "IntegerSums(own scales)",
        "StagedSums",
    ),
    "small messages": (
        messages(2**15, 32, 2048),
        *("CpuRuns", "Gathered(IntegerSums(own scales))", "Gathered(StagedSums)"),
    ),
    "in place": (
        segments(256, 64, M, has_base=True),
        *("CpuRuns", "GpuRuns(sort)", "Compacted(StagedSums)"),
    ),
    "a softmax": (
        segments(M, 1, 10**5, reduction="softmax"),
        "SoftmaxInSteps(CpuTables, CpuTables)",
        "SoftmaxInSteps(Scatter, IntegerSums(common scale))",
        "SoftmaxInSteps(Scatter, StagedSums)",
    ),
    "bags": (bags(2**16, 32, 128, M), "CpuRuns", "GpuRuns(bags)", "Gathered(OneRow)"),
    "a few rows of a huge table": (bags(64, 32, 128, M), *["Gathered(OneRow)"] * 3),
    "messages": (messages(M, 128, 4096), "CpuRuns", "GpuRuns(sort)", "Gathered(StagedSums)"),
    "narrow messages": (
        messages(M, 2, 4096),
        *("CpuTables", "Gathered(IntegerSums(common scale))", "Gathered(StagedSums)"),
    ),
    "complex weights": (
        messages(M, 64, 4096, True, "complex64"),
        *("ComplexWeights(CpuRuns)", "ComplexWeights(GpuRuns(grouped))", "Gathered(StagedSums)"),
    ),
    "dot products": (dots(M, 128, 4096), "CpuProducts", "GpuProducts", "GatheredProducts"),
}


@pytest.mark.parametrize("name", TABLE)
def test_auto(name):
    problem, *expected = TABLE[name]
    assert [summary(choose(problem, target, "auto")) for target in TARGETS.values()] == expected


@pytest.mark.parametrize(
    "problem, target, expected",
    [
        (segments(M, 128, 4096), TARGETS["cuda"], "SortedSums"),
        (segments(M, 2, 4096), TARGETS["cuda"], "FixedPoint"),
        (segments(M, 2, 4096), Target("cuda"), "SortedSums"),
        (segments(M, 128, 4096), Target("cuda", x64=True, partitioned=True), "FixedPoint"),
        (segments(M, 128, 4096), TARGETS["cpu"], "StagedSums"),
        (segments(M, 2, 4096), TARGETS["cpu"], "Scatter"),
    ],
)
def test_in_lax_ops(problem, target, expected):
    assert summary(choose(problem, target, "xla")) == expected


def test_a_cpu_shares_out_large_sums_and_keeps_small_ones_on_one_thread():
    small, large = (choose(segments(n, 64, 99), TARGETS["cpu"], "llvm") for n in (99, M))
    assert (small.sort.chunks, small.shares.tasks) == (1, 1)
    assert min(large.sort.chunks, large.shares.tasks) >= 64


def test_the_tables_of_narrow_sums_take_bounded_memory():
    for size in 10**3, 10**5, 10**6:
        parts = choose(segments(16 * M, 1, size), TARGETS["cpu"], "auto").shares.parts
        assert parts >= 2 and parts * size * np.dtype("f8").itemsize <= 2**25
