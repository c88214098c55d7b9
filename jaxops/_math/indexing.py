"""What gather and its transpose share: the meaning of an index, and the shape of the problem."""

import math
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


def table_shape(gathered: tuple, indices: tuple, axis: int, batch_dims: int, size: Any) -> tuple:
    """The shape of the table, from that of what was gathered from it."""
    return (*gathered[:axis], size, *gathered[axis + len(indices) - batch_dims :])


def _needs_int64(size: Any) -> bool:
    return not export.is_symbolic_dim(size) and size >= 2**31 - 1


def to_positions(indices: Array, size: Any, mode: str) -> Array:
    """Indices as positions in ``[0, size)``, or `size` for those that `mode` drops."""
    result = np.dtype(np.int64 if _needs_int64(size) else np.int32)
    work = np.dtype(f"{indices.dtype.kind}{max(indices.dtype.itemsize, result.itemsize)}")
    if work.kind not in "iu":  # Sub-byte integers.
        work = result
    index, end = indices.astype(work), jnp.asarray(size).astype(work)
    if mode == "wrap":
        index = lax.rem(index, end)
    if work.kind == "i":
        index = jnp.where(index < 0, index + end, index)
    if mode == "clip":
        index = jnp.clip(index, 0, end - 1)
    elif mode == "fill":
        index = jnp.where((index < 0) | (index > end), end, index)
    return index.astype(result)


def table_rows(positions: Array, extents: Extents) -> Array:
    """The row of each index, flat and numbered through the batch: ``batch * size`` if dropped."""
    batch, _, size, count, _ = extents
    rows = positions.reshape(batch, count)
    if batch != 1:
        rows = rows.astype(np.int64) if _needs_int64(batch * size) else rows
        first = lax.broadcasted_iota(rows.dtype, rows.shape, 0) * size
        rows = jnp.where(rows < size, rows + first, batch * size)
    return rows.reshape(batch * count)


def sort_by_row(positions: Array, extents: Extents) -> tuple[Array, Array]:
    """The `table_rows` in ascending order, and where each came from."""
    rows = table_rows(positions, extents)
    rows = rows.astype(np.int64) if _needs_int64(rows.size) else rows
    keys, highest = rows, extents.batch * extents.size
    if not export.is_symbolic_dim(highest) and highest < 2**16:
        keys = rows.astype(np.uint16)  # A radix sort then takes half the passes.
    keys, order = lax.sort_key_val(keys, lax.iota(rows.dtype, rows.size), is_stable=True)
    return keys.astype(rows.dtype), order
