"""The methods that are GPU kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Target
from jaxops._kernels.gpu import bucket_sums, integer_sums, reduce_runs, runs
from jaxops._kernels.gpu.extremes import extremes
from jaxops._kernels.gpu.passes import Atomics, Updates
from jaxops._kernels.gpu.sort import RowOf, Sort
from jaxops._kernels.gpu.tiling import Sizes
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, Resolver, position_dtype
from jaxops._math.reductions import REDUCTIONS, added_to
from jaxops._sums.problem import OUTER, Method, Operands, Problem


def _summed(kernels: Callable[..., Array], problem: Problem, operands: Operands) -> list[Array]:
    indices, resolve = problem.resolve.for_kernel(problem.listed(operands.targets))
    dtype = working_dtype(problem.dtype) if problem.has_base else problem.dtype
    table = kernels(problem.arranged(operands.x), indices, resolve, problem.extents, dtype)
    return [added_to(operands.base, problem.restored(table), problem.dtype)]


@dataclasses.dataclass(frozen=True)
class IntegerSums(Method):
    """A scatter-add by integer atomics, which needs no sort. It cannot gather its terms."""

    atomics: Atomics

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        return _summed(functools.partial(integer_sums.summed, self.atomics), problem, operands)


@dataclasses.dataclass(frozen=True)
class BucketSums(Method):
    """`IntegerSums` for a large table, with a partition that keeps the atomics in shared memory."""

    sizes: bucket_sums.Buckets = dataclasses.field(default_factory=bucket_sums.Buckets)

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        return _summed(functools.partial(bucket_sums.summed, self.sizes), problem, operands)


@dataclasses.dataclass(frozen=True)
class IntegerExtremes(Method):
    """A segmented maximum or minimum by integer atomics."""

    atomics: Atomics

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        indices, resolve = problem.resolve.for_kernel(problem.listed(operands.targets))
        extents = problem.extents
        updates = Updates(problem.arranged(operands.x), indices, resolve, extents, extents.width)
        table = extremes(self.atomics, updates, problem.reduction)
        return [problem.restored(table).astype(problem.dtype)]


def _row_of(resolve: Resolver, extents: Extents, index: Array, entry: Array) -> Array:
    batch, _, size, count, _ = extents
    position = resolve(index)
    if batch == 1:
        return position
    dtype = position_dtype(batch * size)
    row = position.astype(dtype) + (entry // count).astype(dtype) * size
    return jnp.where(position < size, row, batch * size)


@dataclasses.dataclass(frozen=True)
class GpuRuns(Method):
    """A segmented reduction, whose threads each walk along the edges into one row.

    Attributes:
        order: how those edges are found. They are "bags" of one length, are "grouped" already, or
            need a "sort".
        by_entry: whether there is a task for each edge, and not for each row. Only the rows that
            have edges are then written, so the cost does not follow the table.
    """

    order: Literal["bags", "grouped", "sort"]
    by_entry: bool = False
    sort: Sort = dataclasses.field(default_factory=Sort)
    sizes: Sizes = dataclasses.field(default_factory=Sizes)

    def _sorted(self, terms: Terms, indices: Array, row_of: RowOf | None, size: int) -> tuple:
        """The terms in the order of their rows, and those rows."""
        field = "order" if terms.sources is None else "sources"
        listed = getattr(terms, field)
        # Without weights the sort carries the sources, which saves a pass.
        rows, order = self.sort(indices, row_of, size, listed if terms.weights is None else None)
        if terms.weights is not None:
            order, weights = (
                x.at[order].get(mode="clip", wrap_negative_indices=False)
                for x in (listed, terms.weights)
            )
            terms = terms._replace(weights=weights)
        return terms._replace(**{field: order}), rows

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        batch, outer, size, count, width = problem.extents
        sources, targets, rows = operands.sources, operands.targets, batch * size
        # In the gradient of bags, each edge reads the one row of its bag. The sort then drops
        # whatever must be dropped, and the kernel need not check.
        has_one_source = self.order == "sort" and (problem.source or [0])[-1] == 1
        has_one_source = has_one_source and sources.shape[-1] == 1
        if has_one_source:
            targets = jnp.where(sources == 0, targets, -1)
        if self.order == "bags":
            operands = operands._replace(sources=jnp.where(targets == 0, sources, -1))
        terms = problem.flat_terms(operands)
        if has_one_source:
            terms = terms._replace(sources=None, order=terms.sources)

        indices, resolve = problem.resolve.for_kernel(problem.listed(targets).reshape(-1))
        # The kernels drop any number outside the table, so segment ids need no pass of their own.
        are_rows = resolve == Resolver(size) and batch == 1
        row_of = None if are_rows else functools.partial(_row_of, resolve, problem.extents)
        if self.order == "bags":
            found = runs.Runs(rows, batch * count)
        elif self.order == "grouped":
            own = row_of(indices, lax.iota(np.uint32, indices.size)) if row_of else indices
            found = runs.of_grouped(own, rows)
        else:
            terms, own = self._sorted(terms, indices, row_of, rows)
            found = (runs.by_entry if self.by_entry else runs.of_sorted)(own, rows)

        base = None if operands.base is None else problem.flat_table(operands.base)
        if base is None and self.by_entry:
            base = jnp.zeros((outer, rows, width), problem.dtype)
        reduction = REDUCTIONS[problem.reduction]
        tables = reduce_runs.reduce_runs(self.sizes, reduction, terms, found, problem.dtype, base)
        return [problem.restored(table, OUTER) for table in tables]
