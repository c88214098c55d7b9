"""The methods that run a scatter-reduction or an SpMM with a native CPU kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.target import Target
from jaxops._kernels.cpu import buckets, partial_tables, reduce_runs
from jaxops._kernels.cpu.sort import Order, Sort
from jaxops._math.indexing import Resolver
from jaxops._sums.problem import OUTER, Method, Operands, Problem


def _result(problem: Problem, operands: Operands) -> Array | jax.ShapeDtypeStruct:
    """The table that a kernel adds to, or the type of the one that it makes.

    It has the caller's shape, since XLA would copy a table that is reshaped on its way in or out.
    """
    if operands.base is None:
        return jax.ShapeDtypeStruct(problem.table_shape, problem.dtype)
    return problem.flat_table(operands.base).reshape(problem.table_shape)


def _sorted(sort: Sort, target: Target, problem: Problem, targets: Array) -> tuple[Order, Resolver]:
    """Sorts the edges by target row. Rows are numbered consecutively across the batch."""
    batch, _, size, _, _ = problem.extents
    if batch == 1:
        indices, resolve = problem.resolve.for_kernel(problem.listed(targets).reshape(-1))
    else:
        indices = problem.flat_rows(problem.resolve(targets), problem.shape[: len(problem.edges)])
        resolve = Resolver(batch * size)
    return sort(target, indices, resolve), resolve


@dataclasses.dataclass(frozen=True)
class CpuRuns(Method):
    """A segmented reduction, which keeps a row's sum in registers and writes it once.

    Attributes:
        sort: the sort of the edges by row. It is None for bags, which are already grouped.
    """

    sort: Sort | None
    shares: reduce_runs.Shares

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        order: tuple[Order | None, Resolver]
        if self.sort is None:
            sources = jnp.where(operands.targets == 0, operands.sources, -1)
            operands, order = (
                operands._replace(sources=sources),
                (None, Resolver(problem.extents.batch)),
            )
        else:
            order = _sorted(self.sort, target, problem, operands.targets)
        arrays: Any = problem.flat_terms(operands), *order, _result(problem, operands)
        table = reduce_runs.reduce_runs(target, self.shares, problem.reduction, *arrays)
        return [problem.restored(table, OUTER)]


@dataclasses.dataclass(frozen=True)
class CpuBuckets(Method):
    """Sorts the edges into buckets of rows, and scatters each into a small float64 table.

    The rows of a bucket differ only in the bits that the sort skips.
    """

    sort: Sort
    tasks: int

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        order = _sorted(self.sort, target, problem, operands.targets)
        arrays = problem.flat_terms(operands), *order, _result(problem, operands)
        table = buckets.reduce(target, self.tasks, self.sort.skipped, problem.reduction, *arrays)
        return [problem.restored(table, OUTER)]


@dataclasses.dataclass(frozen=True)
class CpuTables(Method):
    """Scatters each part of the edges into a private float64 table of narrow rows, then merges."""

    shares: partial_tables.Shares

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        targets = problem.listed(operands.targets).reshape(problem.extents.batch, -1)
        table = partial_tables.reduce(
            target,
            self.shares,
            problem.reduction,
            problem.flat_terms(operands),
            *problem.resolve.for_kernel(targets),
            _result(problem, operands),
        )
        return [problem.restored(table, OUTER)]
