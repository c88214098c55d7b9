"""A deterministic segmented sum in lax ops, for platforms whose own scatter uses atomics.

After a stable sort, the updates of a table row are one segment, or *run*, which is summed as a tree
of partial sums. A run is cut, from its start, into *pieces* of `_RADIX` updates, those are grouped
into pieces of `_RADIX` times that span, and so on. The sum of the piece of span ``s`` that starts
at position ``p`` is stored at index ``p // s`` of its level, which is its *slot*. Pieces do not
overlap, so no two share a slot. A row is then the sum of fewer than `_RADIX` terms from each level.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Lookup, sort_by_row

_RADIX = 16


def _rows(array: Array, index: Array, axis: int = 0) -> Array:
    return jnp.take(array, index, axis=axis, mode="clip")


def _sum_terms(read: Callable[[Array], Array], first: Array, count: Array) -> Array:
    """For each pair, the sum of `count` consecutive terms from `first`."""
    k = lax.iota(first.dtype, _RADIX)
    used = k < count[:, None]
    # Unused terms all read slot 0, which stays in the cache.
    terms = read(jnp.where(used, first[:, None] + k, 0))
    return jnp.where(used[..., None], terms, 0).sum(axis=2)


def summer(lookup: Lookup) -> Callable[[Array], Array]:
    """Sorts the positions, and gives the function from updates to their table of sums."""
    batch, _, size, count, _ = extents = lookup.scalars.extents(
        lookup.scalars.table_shape(lookup.positions.shape)
    )
    length = batch * count
    rows, order = sort_by_row(lookup.positions, extents)
    lengths = jnp.zeros(batch * size + 1, rows.dtype).at[rows].add(1, indices_are_sorted=True)
    starts = lax.cumsum(lengths) - lengths
    limit = np.iinfo(rows.dtype).max if export.is_symbolic_dim(length) else length

    def sum_runs(read: Callable[[Array], Array], span: int, start: Array, run: Array) -> Array:
        """The sum of the pieces of `span` updates or more, in each of these runs."""
        terms, larger = run // span, span * _RADIX
        total = _sum_terms(read, start // span + terms - terms % _RADIX, terms % _RADIX)
        if larger > limit:
            return total
        slots = (length + larger - 1) // larger
        slot_start = lax.iota(rows.dtype, slots) * larger
        owner = _rows(rows, slot_start + (larger - 1))
        owner_start, owner_run = _rows(starts, owner), _rows(lengths, owner)
        piece = slot_start + owner_start % larger
        whole = (piece >= owner_start) & (piece - owner_start + larger <= owner_run)
        # The barriers stop XLA from recomputing a level inside each of its readers.
        level = lax.optimization_barrier(_sum_terms(read, piece // span, whole * np.int32(_RADIX)))
        above = sum_runs(lambda slot: _rows(level, slot, 1), larger, owner_start, owner_run)
        above = _rows(lax.optimization_barrier(above), start // larger, 1)
        return total + jnp.where((terms >= _RADIX)[:, None], above, 0)

    def summed(updates: Array) -> Array:
        shape, dtype = lookup.table_shape(updates.shape), working_dtype(updates.dtype)
        _, outer, _, _, width = lookup.extents(shape)
        source = updates.reshape(batch, outer, count, width).swapaxes(0, 1)
        source = source.reshape(outer, length, width)
        table = sum_runs(
            lambda at: _rows(source, _rows(order, at), 1).astype(dtype),
            1,
            starts[:-1],
            lengths[:-1],
        )
        return table.reshape(outer, batch, size, width).swapaxes(0, 1).reshape(shape)

    return summed
