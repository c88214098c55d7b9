"""The methods in lax ops, on generated problems."""

import math

import numpy as np
import pytest
from sums import SEED, check, draw_edges, draw_scatter, generated, pick

from jaxops._sums.in_lax import (
    Compacted,
    FixedPoint,
    OneIndex,
    OneRow,
    Scatter,
    SortedSums,
    StagedSums,
)
from jaxops._sums.in_steps import Blocks, Gathered
from jaxops._sums.products import DOT, GatheredProducts

FLOAT32, FLOAT64 = np.dtype("f4"), np.dtype("f8")
SUMS = [FixedPoint(), SortedSums(), StagedSums(4), Scatter(FLOAT64), Compacted(StagedSums(4))]


def name(method):
    return type(method).__name__


@generated(2)
@pytest.mark.parametrize("method", SUMS, ids=name)
def test_sums(method, number):
    rng = np.random.default_rng([SEED, number, SUMS.index(method)])
    dtype = pick(rng, ["float32", "bfloat16", *["complex64"] * (method != Scatter(FLOAT64))])
    check(
        method, *draw_scatter(rng, pick(rng, [(), (3,), (2, 3)]), pick(rng, [9, 70]), dtype, "sum")
    )


@pytest.mark.parametrize("reduction", ["max", "min"])
@pytest.mark.parametrize("method", [Scatter(), Scatter(FLOAT32), Scatter(as_keys=True)], ids=str)
def test_extremes(method, reduction, rng):
    check(method, *draw_scatter(rng, (3,), 40, "bfloat16", reduction))


@generated(2)
@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
def test_one_row(reduction, number):
    rng = np.random.default_rng([SEED, number])
    problem, operands = draw_scatter(rng, (3,), 9, "float16", reduction, size=1)
    check(OneRow(as_keys=reduction != "sum" and number % 2 == 1), problem, operands)


@generated(3)
def test_one_index(number):
    rng = np.random.default_rng([SEED, number])
    check(OneIndex(), *draw_scatter(rng, (3,), 1, "bfloat16", "sum", lists=[]))


@generated(6)
@pytest.mark.parametrize("reduction", ["sum", DOT])
def test_blocks_of_columns_of_which_the_last_overlaps(reduction, number):
    rng = np.random.default_rng([SEED, number])
    row = pick(rng, [(11,), (3, 5), (2, 2, 7)])
    problem, operands = draw_edges(rng, row, 20, "float32", reduction)
    heads = math.prod(row[: problem.head_dims])
    heads = pick(rng, [1, row[0]]) if heads == 1 else heads  # One head may be cut into groups.
    blocks = Blocks(heads, math.prod(row) // heads, min(math.prod(row) // heads, 4))
    method = GatheredProducts(blocks) if reduction == DOT else Gathered(blocks, Scatter())
    check(method, problem, operands)
