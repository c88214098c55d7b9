"""The methods that bring a sum to a simpler one, for another method to compute."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Target
from jaxops._kernels.cpu import gather as cpu_gather
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Resolver
from jaxops._math.reductions import is_tie
from jaxops._sums.problem import Method, Operands, Problem


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A loop over the columns of rows that are cut into `groups`. A step takes `columns` of each.

    The rows of all the edges would take too much memory, and XLA does not always fuse them away.
    The groups are a row's heads. A row of one head may have more, which can then stay on their
    devices: to loop over sharded columns, the compiler would gather the table at each step.
    """

    groups: Any
    width: Any
    columns: Any

    def cut(self, table: Array, rank: int) -> Array:
        """A table with `rank` dimensions before its rows, as ``(..., groups, width)``."""
        return table.reshape(*table.shape[:rank], self.groups, self.width)

    def reader(self, table: Array, rows: Array) -> Callable[[Any], Array]:
        """``read(first)`` is the block from that column, of the rows of a `cut` table."""
        return lambda first: _take(lax.dynamic_slice_in_dim(table, first, self.columns, -1), rows)

    def source_reader(self, operands: Operands, rows: Array, dtype: Any) -> Callable[[Any], Array]:
        """The `reader` of `x`, in `dtype` and less the zero point."""
        x, zero_point, rank = operands.x, operands.zero_point, rows.ndim
        read = self.reader(self.cut(x, rank), rows)
        if zero_point is None:
            return lambda first: read(first).astype(dtype)
        if math.prod(zero_point.shape[rank:]) == 1:
            zeros = _take(zero_point.reshape(*zero_point.shape[:rank], 1, 1), rows)
            return lambda first: read(first).astype(dtype) - zeros.astype(dtype)
        whole = jnp.broadcast_to(zero_point, (*zero_point.shape[:rank], *x.shape[rank:]))
        read_zeros = self.reader(self.cut(whole, rank), rows)
        return lambda first: read(first).astype(dtype) - read_zeros(first).astype(dtype)

    def loop(self, step: Callable[[Any, Any, Array], Array], carry: Array) -> Array:
        """Runs ``step(first, done, carry)``. The last block may start before `done` columns end."""
        width, columns = self.width, self.columns
        if columns == width:
            return step(0, 0, carry)

        def body(i: Array, carry: Array) -> Array:
            return step(jnp.minimum(i * columns, width - columns), i * columns, carry)

        return lax.fori_loop(0, (width + columns - 1) // columns, body, carry)


def _take(table: Array, rows: Array) -> Array:
    """The rows of a ``(..., size, groups, columns)``. The leading dimensions broadcast."""
    return jnp.take_along_axis(table, rows[..., None, None], -3, mode="clip")


@dataclasses.dataclass(frozen=True)
class Gathered(Method):
    """Makes the edges' terms in lax ops, a block at a time. `inner` scatters them."""

    blocks: Blocks
    inner: Method

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        assert problem.source is not None
        blocks, rank, size = self.blocks, len(problem.edges), problem.resolve.size
        sources = Resolver(problem.source[-1])(operands.sources)
        targets = problem.resolve(operands.targets)
        kept = jnp.where(sources < problem.source[-1], targets, size)
        scatter = problem.of_terms((blocks.groups, blocks.columns))
        reduce = self.inner.prepare(target, scatter, Operands(None, None, kept))
        read = blocks.source_reader(operands, sources, scatter.terms)

        def step(first: Any, _: Any, result: Array) -> Array:
            terms, weights = read(first), operands.weights
            if weights is not None:
                heads = math.prod(weights.shape[rank:])
                terms *= weights.reshape(*weights.shape[:rank], heads, 1).astype(terms.dtype)
            if operands.rivals is not None:
                sides = (operands.rivals, sources), (operands.extremes, targets)
                tied = is_tie(*(blocks.reader(blocks.cut(x, rank), at)(first) for x, at in sides))
                terms = jnp.where(tied, terms, 0)
            [part] = reduce(jnp.broadcast_to(terms, (*problem.edges, *scatter.row)))
            return lax.dynamic_update_slice_in_dim(result, part, first, -1)

        result = blocks.cut(jnp.zeros(problem.shape, problem.dtype), rank)
        return [blocks.loop(step, result).reshape(problem.shape)]


@dataclasses.dataclass(frozen=True)
class ComplexWeights(Method):
    """Two sums by `inner`, with the real parts of the weights and with the imaginary ones."""

    inner: Method

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        [real], [imag] = (
            self.inner.run(target, problem, operands._replace(weights=part))
            for part in (operands.weights.real, operands.weights.imag)
        )
        return [lax.complex(real.real - imag.imag, real.imag + imag.real)]


@dataclasses.dataclass(frozen=True)
class SoftmaxInSteps(Method):
    """The maximum of each row by one method, and the sum of the exponentials by another.

    With `gathers_on_cpu`, the CPU's kernel reads the maxima back.
    """

    largest: Method
    total: Method
    gathers_on_cpu: bool = False

    @staticmethod
    def steps(problem: Problem) -> list[Problem]:
        fields = [("max", problem.terms), ("sum", working_dtype(problem.terms))]
        return [dataclasses.replace(problem, reduction=r, dtype=t, terms=t) for r, t in fields]

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        first, second = self.steps(problem)
        [largest] = self.largest.run(target, first, operands)
        # From a finite maximum, a segment that is all -inf sums to 0 without a mask.
        largest = jnp.maximum(largest.astype(second.dtype), jnp.finfo(second.dtype).min)
        clipping = dataclasses.replace(problem, resolve=problem.resolve._replace(mode="clip"))
        if self.gathers_on_cpu:
            indices = clipping.resolve.for_kernel(problem.listed(operands.targets))
            fill = np.zeros((), largest.dtype)
            shift = cpu_gather.gather(target, largest, *indices, problem.extents, fill)
        else:
            shift = clipping.lookup(operands.targets).take(problem.as_table(largest))
        # The softmax's own numerator is this very expression, so XLA computes it only once.
        terms = jnp.exp(operands.x.astype(second.dtype) - shift.reshape(operands.x.shape))
        return [largest, *self.total.run(target, second, operands._replace(x=terms))]
