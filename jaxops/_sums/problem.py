"""The description of a sum: a list of edges, each of which takes a row to a row of the result.

A table has the dimensions ``(*leading, size, *row)``, and a list has ``(*leading, edges)``. Leading
dimensions of size 1 broadcast. A scatter is a list of edges whose sources are in order, so its
table `x` has a row for each edge, and it has no `sources`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Target
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, Lookup, Resolver, position_dtype, to_positions

# What a leading dimension does. The axis of the edges is always a COUNT.
BATCH = "batch"
"""Each member has its own edges and its own part of the result."""
OUTER = "outer"
"""Each member has its own rows, and all share the edges."""
COUNT = "count"
"""The result lacks it, so it only lists more edges."""


class Operands(NamedTuple):
    """The arrays of a sum, or of the dot products that are its transpose. Most are optional.

    Attributes:
        x: the table that is read.
        sources: each edge's row of `x`. An edge whose source is outside `x` counts for nothing.
        targets: each edge's row of the result, or of `y`.
        weights: ``(*leading, edges, *heads)``, a factor for each of a row's first axes.
        rivals, extremes: tables like `x` and like the result. A term counts where they are equal.
        y: the second table of the dot products.
        zero_point: integers that broadcast to `x`, and are taken from it as it is read.
        base: a table that the sums are added to.
    """

    x: Any
    sources: Any
    targets: Any
    weights: Any = None
    rivals: Any = None
    extremes: Any = None
    y: Any = None
    zero_point: Any = None
    base: Any = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that is known of a sum before it runs. Sizes may be symbolic.

    Attributes:
        reduction: a name in `REDUCTIONS`.
        dtype: that of the results.
        terms: the dtype of `x`.
        roles: `BATCH`, `OUTER` or `COUNT` for each of `edges`.
        edges: the ``(*leading, edges)`` that all the operands broadcast to.
        row: the shape of a row.
        resolve: turns a target into a row of the result, and has the result's size.
        source: the ``(*leading, size)`` of `x`, or None if there are no sources.
        other: the same for `y`.
        weights: the dtype of the weights, if there are any.
        head_dims: how many axes of a row the weights have.
        has_base: whether the sums are added to a table.
        deterministic: whether the caller needs a fixed order and no drift. None is for a sum in a
            larger program, which may take either order.
        grouped: the promise that the edges into one row are neighbours.
        unique: the promise that no two edges have one target.
        bags: whether each member of the batch is one group of edges, with one target.
    """

    reduction: str
    dtype: np.dtype
    terms: np.dtype
    roles: tuple[str, ...]
    edges: tuple
    row: tuple
    resolve: Resolver
    source: tuple | None = None
    other: tuple | None = None
    weights: np.dtype | None = None
    head_dims: int = 0
    has_base: bool = False
    deterministic: bool | None = True
    grouped: bool = False
    unique: bool = False
    bags: bool = False

    @classmethod
    def of_updates(
        cls, updates: Any, indices: Any, axis: int, batch_dims: int, **fields: Any
    ) -> "Problem":
        """A scatter, in the shapes of `jaxops._math.indexing`."""
        count = indices.shape[batch_dims:]
        roles = [BATCH] * batch_dims + [OUTER] * (axis - batch_dims) + [COUNT] * max(len(count), 1)
        return cls(
            terms=updates.dtype,
            roles=tuple(roles),
            edges=(*updates.shape[:axis], *(count or [1])),
            row=updates.shape[axis + len(count) :],
            **fields,
        )

    @classmethod
    def of_edges(cls, operands: Operands, table: tuple, grouped: bool, **fields: Any) -> "Problem":
        """Edges into a result of the shape ``(*table, *row)``."""
        x, weights, rank = operands.x, operands.weights, len(table)
        lists = [a for a in (operands.sources, operands.targets, weights) if a is not None]
        listed = lax.broadcast_shapes(*(array.shape[:rank] for array in lists))
        edges = lax.broadcast_shapes(listed, (*x.shape[: rank - 1], 1), (*table[:-1], 1))
        roles = [
            COUNT if members == 1 else OUTER if lists == 1 and members == sources else BATCH
            for members, lists, sources in zip(table[:-1], listed, x.shape)
        ]
        is_one_list = edges[:-1] == table[:-1]
        bags = is_one_list and table[-1] == 1 and operands.targets.shape[-1] == 1
        return cls(
            terms=x.dtype,
            roles=(*roles, COUNT),
            edges=edges,
            row=x.shape[rank:],
            resolve=Resolver(table[-1]),
            source=x.shape[:rank],
            weights=None if weights is None else weights.dtype,
            head_dims=0 if weights is None else weights.ndim - rank,
            grouped=bags or (grouped and is_one_list),
            bags=bags,
            **fields,
        )

    def of_terms(self, row: tuple) -> "Problem":
        """The scatter that is left once the edges' terms are made, as rows of this shape."""
        working = working_dtype(self.dtype)
        is_kept = self.weights is None and working_dtype(self.terms) == working
        terms = self.terms if is_kept else working
        return dataclasses.replace(
            self, terms=terms, row=row, source=None, weights=None, head_dims=0, bags=False
        )

    def _dims(self, *roles: str) -> list[int]:
        return [d for role in roles for d, own in enumerate(self.roles) if own == role]

    def _sizes(self, *roles: str) -> list[Any]:
        return [self.edges[d] for d in self._dims(*roles)]

    @property
    def extents(self) -> Extents:
        batch, outer, count = (math.prod(self._sizes(role)) for role in (BATCH, OUTER, COUNT))
        return Extents(batch, outer, self.resolve.size, count, math.prod(self.row))

    @property
    def elements(self) -> Any:
        """How many numbers are added."""
        return math.prod((*self.edges, *self.row))

    @property
    def shape(self) -> tuple:
        """The shape of a result."""
        leading = (1 if role == COUNT else n for role, n in zip(self.roles[:-1], self.edges))
        return (*leading, self.resolve.size, *self.row)

    @property
    def list_shape(self) -> tuple:
        """The shape of a list that has an entry for every edge."""
        return tuple(1 if role == OUTER else n for role, n in zip(self.roles, self.edges))

    def arranged(self, array: Array, first: str = BATCH) -> Array:
        """An operand, with its `BATCH` and `OUTER` dimensions in front. `first` leads."""
        order = self._dims(first, OUTER if first == BATCH else BATCH, COUNT)
        return array.transpose(*order, *range(len(order), array.ndim))

    def restored(self, table: Array, first: str = BATCH) -> Array:
        """A result, from its elements in the `arranged` order."""
        order = self._dims(first, OUTER if first == BATCH else BATCH, COUNT)
        order += range(len(order), len(self.shape))
        return table.reshape([self.shape[d] for d in order]).transpose(np.argsort(order))

    def listed(self, array: Array) -> Array:
        """A list as ``(*batch, *count, *heads)``."""
        heads = array.shape[len(self.edges) :]
        whole = self.arranged(jnp.broadcast_to(array, (*self.list_shape, *heads)))
        return whole.reshape(*self._sizes(BATCH, COUNT), *heads)

    # The view of lax's gathers and scatters. It merges no dimensions, so the compiler can split it.

    def lookup(self, targets: Array) -> Lookup:
        """The targets, for updates and tables that are `arranged`."""
        dims = len(self._dims(BATCH, OUTER)), len(self._dims(BATCH))
        return Lookup(self.listed(self.resolve(targets)), self.resolve.size, *dims)

    @property
    def table_shape(self) -> tuple:
        return (*self._sizes(BATCH, OUTER), self.resolve.size, *self.row)

    def as_table(self, table: Array) -> Array:
        """An array like the result, as the table of a `lookup`."""
        return self.arranged(table).reshape(self.table_shape)

    # The view of the kernels: one flat list of edges, and tables ``(outer, rows, width)``.

    def flat_table(self, table: Array) -> Array:
        return self.arranged(table, OUTER).reshape(self.extents.outer, -1, self.extents.width)

    def flat_rows(self, rows: Array, table: Sequence[int]) -> Array:
        """Each edge's row in the `flat_table` of a ``(*leading, size)``, or a number outside it."""
        dims, size = self._dims(BATCH, COUNT)[:-1], table[-1]
        members = math.prod(table[d] for d in dims)
        if members > 1:
            dtype = position_dtype(members * size)
            first = (jnp.arange(members, dtype=dtype) * size).reshape([table[d] for d in dims])
            first = lax.expand_dims(first.transpose(np.argsort(dims)), [*self._dims(OUTER), -1])
            rows = jnp.where(
                (rows >= 0) & (rows < size), rows.astype(dtype) + first, members * size
            )
        elif rows.dtype != np.int32:
            rows = to_positions(rows, size, "fill", wrap_negative=False)
        return self.listed(rows).reshape(-1)

    def flat_zero_point(self, zero_point: Array) -> Array:
        """As `Terms` has it."""
        assert self.source is not None
        rank, heads = len(self.source), self.row[: self.head_dims]
        leading, own = zero_point.shape[:rank], zero_point.shape[rank:]
        within = math.prod(own[len(heads) :]) == 1
        row = own if math.prod(own) == 1 else (*heads, *own[len(heads) :]) if within else self.row
        leading = leading if math.prod(leading) == 1 else self.source
        whole = self.arranged(jnp.broadcast_to(zero_point, (*leading, *row)), OUTER)
        return whole.reshape(-1, math.prod(row))

    def flat_terms(self, operands: Operands) -> Terms:
        terms = Terms(self.flat_table(operands.x))
        if self.source is not None:
            terms = terms._replace(sources=self.flat_rows(operands.sources, self.source))
        if operands.weights is not None:
            heads = math.prod(self.row[: self.head_dims])
            terms = terms._replace(weights=self.listed(operands.weights).reshape(-1, heads))
        if operands.rivals is not None:
            ties = self.flat_table(operands.rivals), self.flat_table(operands.extremes)
            terms = terms._replace(ties=ties)
        if operands.zero_point is not None:
            terms = terms._replace(zero_point=self.flat_zero_point(operands.zero_point))
        return terms


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to compute a `Problem`. A subclass has its own `run`, or its own `prepare`."""

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        """The results: one table, or two for a softmax."""
        return self.prepare(target, problem, operands)(operands.x)

    def prepare(
        self, target: Target, problem: Problem, operands: Operands
    ) -> Callable[[Array], list[Array]]:
        """`run` as a function of `x`, whose calls share the work on the targets."""
        return lambda x: self.run(target, problem, operands._replace(x=x))
