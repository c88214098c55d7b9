"""The methods that are native kernels for the CPU."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.target import Target
from jaxops._kernels.cpu import partial_tables, reduce_runs, sort
from jaxops._math.indexing import Resolver
from jaxops._sums.problem import OUTER, Method, Operands, Problem


def _result(problem: Problem, operands: Operands) -> Array | jax.ShapeDtypeStruct:
    """The table that a kernel adds to, or the type of the one that it makes.

    It has the caller's shape, since XLA would copy a table that is reshaped on its way in or out.
    """
    if operands.base is None:
        return jax.ShapeDtypeStruct(problem.table_shape, problem.dtype)
    return problem.flat_table(operands.base).reshape(problem.table_shape)


@dataclasses.dataclass(frozen=True)
class CpuRuns(Method):
    """A segmented reduction, which keeps a row's sum in registers and writes it once.

    Attributes:
        sort: what puts the edges in the order of their rows. Bags need none.
    """

    sort: sort.Sort | None
    shares: reduce_runs.Shares

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        batch, _, size, _, _ = problem.extents
        targets, order, resolve = operands.targets, None, Resolver(batch * size)
        if self.sort is None:
            operands = operands._replace(sources=jnp.where(targets == 0, operands.sources, -1))
        elif batch == 1:
            indices, resolve = problem.resolve.for_kernel(problem.listed(targets).reshape(-1))
            order = self.sort(target, indices, resolve)
        else:
            rows = problem.flat_rows(problem.resolve(targets), problem.shape[: len(problem.edges)])
            order = self.sort(target, rows, resolve)
        terms, result = problem.flat_terms(operands), _result(problem, operands)
        table = reduce_runs.reduce_runs(
            target, self.shares, problem.reduction, terms, order, resolve, result
        )
        return [problem.restored(table, OUTER)]


@dataclasses.dataclass(frozen=True)
class CpuTables(Method):
    """Scatters narrow rows into a float64 table for each part of the edges, and adds the tables."""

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
