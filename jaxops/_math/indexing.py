"""What all the indexing ops share: the meaning of an index, and the shape of the problem.

A table has the dimensions ``(*batch, *outer, size, *inner)``. Indices are ``(*batch, *count)``, and
the rows that they read, or the updates that they add, are ``(*batch, *outer, *count, *inner)``.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax


class Extents(NamedTuple):
    """A gather as ``(batch, outer, size, width)`` at ``(batch, count)`` indices.

    The result is ``(batch, outer, count, width)``. Any extent may be symbolic.
    """

    batch: Any
    outer: Any
    size: Any
    count: Any
    width: Any

    @classmethod
    def of(cls, table: tuple, indices: tuple, axis: int, batch_dims: int) -> "Extents":
        """The extents for a table and indices of these shapes."""
        groups = table[:batch_dims], table[batch_dims:axis], table[axis : axis + 1]
        return cls(*map(math.prod, (*groups, indices[batch_dims:], table[axis + 1 :])))

    @property
    def table_elements(self) -> Any:
        return self.batch * self.outer * self.size * self.width

    @property
    def is_static(self) -> bool:
        return not any(map(export.is_symbolic_dim, self))


def table_shape(gathered: tuple, indices: tuple, axis: int, batch_dims: int, size: Any) -> tuple:
    """The shape of the table, from that of what was gathered from it."""
    return (*gathered[:axis], size, *gathered[axis + len(indices) - batch_dims :])


def position_dtype(size: Any) -> np.dtype:
    """The dtype that holds every position along an axis of this size, and the size itself."""
    fits = export.is_symbolic_dim(size) or size < 2**31 - 1
    return np.dtype(np.int32 if fits else np.int64)


def to_positions(indices: Array, size: Any, mode: str, wrap_negative: bool = True) -> Array:
    """Indices as positions in ``[0, size)``, or `size` for those that `mode` drops."""
    result = position_dtype(size)
    work = np.dtype(f"{indices.dtype.kind}{max(indices.dtype.itemsize, result.itemsize)}")
    if work.kind not in "iu":  # Sub-byte integers.
        work = result
    index, end = indices.astype(work), jnp.asarray(size).astype(work)
    if mode == "wrap":
        index = lax.rem(index, end)
    if work.kind == "i" and (wrap_negative or mode == "wrap"):
        index = jnp.where(index < 0, index + end, index)
    if mode == "clip":
        index = jnp.clip(index, 0, end - 1)
    elif mode == "fill":
        index = jnp.where((index < 0) | (index > end), end, index)
    return index.astype(result)


class Resolver(NamedTuple):
    """`to_positions` with its options. By default an index is its own position, or is dropped."""

    size: Any
    mode: str = "fill"
    wrap_negative: bool = False

    def __call__(self, indices: Array) -> Array:
        return to_positions(indices, *self)

    def for_kernel(self, indices: Array) -> tuple[Array, "Resolver"]:
        """Indices that a kernel can load, and what it must still do to each.

        A kernel that resolves them itself saves a pass over the indices.
        """
        return (
            (indices, self) if indices.dtype == np.int32 else (self(indices), Resolver(self.size))
        )


class Lookup(NamedTuple):
    """Positions along one axis of a table, from `to_positions`, with the lax ops that use them."""

    positions: Array
    size: Any
    axis: int
    batch_dims: int

    @property
    def count(self) -> Any:
        """How many positions each member of the batch has."""
        return math.prod(self.positions.shape[self.batch_dims :])

    @property
    def scalars(self) -> "Lookup":
        """The same positions in a table of the shape ``(*batch, size)``."""
        return self._replace(axis=self.batch_dims)

    def table_shape(self, rows: tuple) -> tuple:
        return table_shape(rows, self.positions.shape, self.axis, self.batch_dims, self.size)

    def rows_shape(self, table: tuple) -> tuple:
        count = self.positions.shape[self.batch_dims :]
        return (*table[: self.axis], *count, *table[self.axis + 1 :])

    def extents(self, table: tuple) -> Extents:
        return Extents.of(table, self.positions.shape, self.axis, self.batch_dims)

    def _dimension_numbers(self, table: tuple) -> tuple[tuple[int, ...], ...]:
        """The fields of lax's numbers, which come in the same order for gather and scatter."""
        batch, rank = tuple(range(self.batch_dims)), len(self.rows_shape(table))
        inner = range(self.axis + self.positions.ndim - self.batch_dims, rank)
        window = (*range(self.batch_dims, self.axis), *inner)
        return window, (self.axis,), (self.axis,), batch, batch

    def take(self, table: Array) -> Array:
        """The rows at the positions. A dropped position reads the last row."""
        sizes = [
            1 if d < self.batch_dims or d == self.axis else n for d, n in enumerate(table.shape)
        ]
        numbers = lax.GatherDimensionNumbers(*self._dimension_numbers(table.shape))
        return lax.gather(table, self.positions[..., None], numbers, sizes, mode="clip")

    def put(self, scatter: Callable[..., Array], table: Array, rows: Array, **hints: bool) -> Array:
        """Runs one of lax's scatters, in the table's dtype."""
        numbers = lax.ScatterDimensionNumbers(*self._dimension_numbers(table.shape))
        at = self.positions[..., None]
        return scatter(table, at, rows.astype(table.dtype), numbers, mode="drop", **hints)

    def add(self, rows: Array, dtype: Any, **hints: bool) -> Array:
        """The table of the rows' sums by XLA's scatter, which on a GPU has no fixed order."""
        zeros = jnp.zeros(self.table_shape(rows.shape), dtype)
        return self.put(lax.scatter_add, zeros, rows, **hints)

    def spread(self, values: Array, rows: tuple) -> Array:
        """A value for each position, broadcast to the shape of the rows."""
        count = range(self.axis, self.axis + values.ndim - self.batch_dims)
        return lax.broadcast_in_dim(values, rows, (*range(self.batch_dims), *count))


def table_rows(positions: Array, extents: Extents) -> Array:
    """The row of each index, flat and numbered through the batch: ``batch * size`` if dropped."""
    batch, _, size, count, _ = extents
    rows = positions.reshape(batch, count)
    if batch != 1:
        rows = rows.astype(position_dtype(batch * size))
        first = lax.broadcasted_iota(rows.dtype, rows.shape, 0) * size
        rows = jnp.where(rows < size, rows + first, batch * size)
    return rows.reshape(batch * count)


def sort_rows(rows: Array, highest: Any, payload: Array | None = None) -> tuple[Array, Array]:
    """Flat numbers up to `highest` in ascending order, with their payload or else their origin."""
    if payload is None:
        payload = lax.iota(position_dtype(rows.size), rows.size)
    short = not export.is_symbolic_dim(highest) and highest < 2**16
    keys = rows.astype(np.uint16) if short else rows  # A radix sort then takes half the passes.
    keys, payload = lax.sort_key_val(keys, payload, is_stable=True)
    return keys.astype(rows.dtype), payload


def sort_by_row(positions: Array, extents: Extents) -> tuple[Array, Array]:
    """The `table_rows` in ascending order, and where each came from, in one dtype."""
    rows, order = sort_rows(table_rows(positions, extents), extents.batch * extents.size)
    dtype = np.promote_types(rows.dtype, order.dtype)
    return rows.astype(dtype), order.astype(dtype)
