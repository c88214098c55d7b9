"""The CPU's kernels for the sums, on generated problems and under bounds checks.

Their configs are small, so that a small problem has several tasks, passes and spans.
"""

import jax
import numpy as np
import pytest
from sums import SEED, check, draw_edges, draw_scatter, generated, pick

from jaxops._kernels.cpu import partial_tables, reduce_runs
from jaxops._kernels.cpu.sort import Sort
from jaxops._sums.in_steps import ComplexWeights
from jaxops._sums.on_cpu import CpuRuns, CpuTables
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


def check_with_any_weights(method, problem, operands):
    is_complex = problem.weights is not None and problem.weights.kind == "c"
    check(ComplexWeights(method) if is_complex else method, problem, operands)


@generated(8)
@pytest.mark.parametrize("kind", ["scatter", "edges", "bags"])
def test_runs(kind, number):
    rng = np.random.default_rng([SEED, number, len(kind)])
    problem, operands = draw_any(rng, ROWS, kind)
    sort = None if kind == "bags" else Sort(pick(rng, [1, 3, 7]), pick(rng, [2, 5, 11]))
    shares = reduce_runs.Shares(pick(rng, [1, 2, 5, 13]), pick(rng, [64, 128, 1024]))
    check_with_any_weights(CpuRuns(sort, shares), problem, operands)


@generated(6)
@pytest.mark.parametrize("kind", ["scatter", "edges"])
def test_tables(kind, number):
    rng = np.random.default_rng([SEED, number, len(kind), 1])
    shares = partial_tables.Shares(pick(rng, [1, 1, 2, 5]), pick(rng, [1, 2, 4]))
    check_with_any_weights(CpuTables(shares), *draw_any(rng, NARROW_ROWS, kind))


@generated(8)
def test_products(number):
    rng = np.random.default_rng([SEED, number, 2])
    row, dtype = pick(rng, [*ROWS, (2100,), (2, 4200)]), pick(rng, DTYPES[:8])
    problem, operands = draw_edges(rng, row, pick(rng, [1, 9, 40]), dtype, DOT)
    check(CpuProducts(pick(rng, [1, 7, 100])), problem, operands)
