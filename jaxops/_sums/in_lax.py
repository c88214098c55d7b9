"""The scatter-reductions in lax ops, for updates that are already materialised.

They run on every platform, and can be exported.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxops._core.target import Target
from jaxops._math import fixed_point
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Lookup
from jaxops._math.reductions import REDUCTIONS, added_to, from_key, to_key
from jaxops._sums import sorted_sums, staged_sums
from jaxops._sums.problem import Method, Operands, Problem

Reducer = Callable[[Array, Array | None], Array]
"""``reducer(updates, base)`` is the table of a `Lookup`, in the result's dtype."""


@dataclasses.dataclass(frozen=True)
class Empty(Method):
    """The method for a problem that has no terms or an empty result."""

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        if operands.base is not None:
            return [operands.base]
        identity = REDUCTIONS[problem.reduction].identity(problem.dtype)
        return [jnp.full(problem.shape, x) for x in identity]


@dataclasses.dataclass(frozen=True)
class InLax(Method):
    """The base class of these methods. A subclass makes a `Reducer` from the indices."""

    def lookup(self, problem: Problem, targets: Array) -> Lookup:
        return problem.lookup(targets)

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        raise NotImplementedError

    def prepare(
        self, target: Target, problem: Problem, operands: Operands
    ) -> Callable[[Array], list[Array]]:
        reducer = self.reducer(problem, self.lookup(problem, operands.targets))
        base = None if operands.base is None else problem.as_table(operands.base)
        return lambda x: [problem.restored(reducer(problem.arranged(x), base))]


def _finishing(problem: Problem, summed: Callable[[Array], Array]) -> Reducer:
    return lambda updates, base: added_to(base, summed(updates), problem.dtype)


def _identity(problem: Problem) -> Array:
    return jnp.asarray(REDUCTIONS[problem.reduction].identity(problem.dtype)[0])


@dataclasses.dataclass(frozen=True)
class Scatter(InLax):
    """One of XLA's scatters, which on a GPU uses atomics.

    Attributes:
        accumulator: the dtype of its table. By default it works in place, in the result's dtype.
        as_keys: whether a maximum or minimum compares floats as integers.
        as_given: whether int32 targets need no resolving, since XLA drops those outside the table.
        is_sorted, is_unique: XLA's hints.
        by_rows: whether to constrain the table to a row-major layout.
    """

    accumulator: np.dtype | None = None
    as_keys: bool = False
    as_given: bool = False
    is_sorted: bool = False
    is_unique: bool = False
    by_rows: bool = False

    def lookup(self, problem: Problem, targets: Array) -> Lookup:
        lookup = problem.lookup(targets)
        is_spared = self.as_given and targets.dtype == lookup.positions.dtype
        return lookup._replace(positions=problem.listed(targets)) if is_spared else lookup

    def _put(self, problem: Problem, lookup: Lookup, table: Array, updates: Array) -> Array:
        scatter = {"sum": lax.scatter_add, "max": lax.scatter_max, "min": lax.scatter_min}
        hints = {"indices_are_sorted": self.is_sorted, "unique_indices": self.is_unique}
        table = lookup.put(scatter[problem.reduction], table, updates, **hints)
        layout = Layout(tuple(range(table.ndim)))
        return with_layout_constraint(table, layout) if self.by_rows else table

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        def reduce(updates: Array, base: Array | None) -> Array:
            start = _identity(problem).astype(self.accumulator or problem.dtype)
            table = jnp.full(lookup.table_shape(updates.shape), start)
            if self.as_keys:
                keys = (to_key(x, problem.reduction) for x in (table, updates))
                return from_key(self._put(problem, lookup, *keys)).astype(problem.dtype)
            if self.accumulator is None and base is not None:
                return self._put(problem, lookup, base, updates)
            return added_to(base, self._put(problem, lookup, table, updates), problem.dtype)

        return reduce


@dataclasses.dataclass(frozen=True)
class OneRow(InLax):
    """Computes a table of one row as a masked reduction. `as_keys` is as for `Scatter`."""

    as_keys: bool = False

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        def reduce(updates: Array) -> Array:
            count = range(lookup.axis, lookup.axis + lookup.positions.ndim - lookup.batch_dims)
            working = working_dtype(problem.dtype)
            terms, empty = (
                to_key(x, problem.reduction) if self.as_keys else x.astype(working)
                for x in (updates, _identity(problem))
            )
            kept = jnp.where(lookup.spread(lookup.positions == 0, updates.shape), terms, empty)
            own = {"dtype": working} if problem.reduction == "sum" else {"initial": empty}
            row = getattr(kept, problem.reduction)(tuple(count), **own)
            return (from_key(row) if self.as_keys else row).reshape(lookup.table_shape(terms.shape))

        return _finishing(problem, reduce)


@dataclasses.dataclass(frozen=True)
class OneIndex(InLax):
    """Places a single update with a select, which unlike a scatter fuses with its consumers."""

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        def place(updates: Array) -> Array:
            shape = lookup.table_shape(updates.shape)
            positions = lookup.positions.reshape(shape[: lookup.batch_dims])
            chosen = lax.broadcast_in_dim(positions, shape, range(lookup.batch_dims))
            is_chosen = chosen == lax.broadcasted_iota(chosen.dtype, shape, lookup.axis)
            row = updates.reshape(lookup._replace(size=1).table_shape(updates.shape))
            return jnp.where(is_chosen, row.astype(problem.dtype), _identity(problem))

        return _finishing(problem, place)


@dataclasses.dataclass(frozen=True)
class FixedPoint(InLax):
    """A scatter-add in fixed point. Integer atomics give the same sum in any order."""

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        return _finishing(problem, functools.partial(fixed_point.summed, lookup))


@dataclasses.dataclass(frozen=True)
class SortedSums(InLax):
    """A sort, and then a tree of partial sums for each row."""

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        return _finishing(problem, sorted_sums.summer(lookup))


@dataclasses.dataclass(frozen=True)
class StagedSums(InLax):
    """A tree of scatters, each into partial sums of about `terms` terms."""

    terms: int

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        return _finishing(problem, staged_sums.summer(lookup, self.terms))


@dataclasses.dataclass(frozen=True)
class Compacted(InLax):
    """Runs `inner` on a compacted table with one row per index. Other rows are left untouched."""

    inner: InLax

    def reducer(self, problem: Problem, lookup: Lookup) -> Reducer:
        flat = lookup.positions.reshape(*lookup.positions.shape[: lookup.batch_dims], lookup.count)
        ordered = jnp.sort(flat)
        search: Any = functools.partial(jnp.searchsorted, method="scan_unrolled")
        for _ in range(lookup.batch_dims):
            search = jax.vmap(search)
        slots = search(ordered, flat).reshape(lookup.positions.shape)
        place = lax.broadcasted_iota(np.int32, flat.shape, flat.ndim - 1)
        is_repeated = (ordered == jnp.roll(ordered, 1, -1)) & (place > 0)
        owners = lookup._replace(positions=jnp.where(is_repeated, lookup.size, ordered))
        inner = self.inner.reducer(problem, lookup._replace(positions=slots, size=lookup.count))

        def reduce(updates: Array, base: Array | None) -> Array:
            sums = inner(updates, None if base is None else owners.take(base))
            if base is None:
                base = jnp.zeros(lookup.table_shape(updates.shape), problem.dtype)
            return owners.put(lax.scatter, base, sums, unique_indices=True)

        return reduce
