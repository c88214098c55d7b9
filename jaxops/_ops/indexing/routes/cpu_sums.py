"""Sums of rows on one CPU device, where XLA's scatter adds in order but fuses with nothing.

Terms that must first be computed or converted are made a chunk at a time, so that they stay in the
cache. Only a row with many terms can drift, so the terms are counted when the program runs, and
the slower, careful sum is taken only if some row is crowded.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._core.compat import WIDENS_BFLOAT16
from jaxops._core.target import Target
from jaxops._math import staged_sums
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, Lookup, table_rows
from jaxops._math.words import bits

_CHUNK_ELEMENTS = 2**17
"""From 2**16 to 2**18 were about equally fast. At 2**14, the loop's own cost doubles the time."""
_UNCOUNTED_WIDTH = 3
"""Up to this width, adding every term in float64 is faster than counting the terms."""
_UNDEALT_WIDTH = 32
"""Up to this width, it is faster than dealing the terms of crowded rows out to slots."""
_SLOT_ELEMENTS = 2**20
"""To bound memory, the slots take at most this many elements, or as many as the result."""

Part = Callable[[Array], Array]
"""Takes a chunk from the first axis of an array that has an entry for each term."""


class Terms(NamedTuple):
    """``read(part)`` gives a chunk of rows. `stored` is their dtype if they already exist."""

    read: Callable[[Part], Array]
    width: int
    stored: str | None = None


def serves(target: Target, *shapes: tuple) -> bool:
    """Whether this file's sums suit the target and arrays of these shapes."""
    is_static = not any(export.is_symbolic_dim(n) for shape in shapes for n in shape)
    return target.platform == "cpu" and target.x64 and not target.partitioned and is_static


def reader(x: Array) -> Callable[[Part], Array]:
    """``read(select)`` is ``select(x)``, without a float32 copy of `x` if it is used in a loop."""
    if not (WIDENS_BFLOAT16 and x.dtype == jnp.bfloat16):
        return lambda select: select(x)
    words = bits(x)
    return lambda select: lax.bitcast_convert_type(select(words), x.dtype)


def _stored(rows: Array) -> Terms:
    return Terms(reader(rows), rows.shape[1], rows.dtype.name)


def for_chunks(count: int, width: int, step: Callable[..., Any], carry: Any) -> Any:
    """Runs ``step(part, first, repeated, carry)`` on equal chunks of `count` rows.

    A chunk starts at the row `first`, and its first `repeated` rows were in the one before. That
    is None if no chunks overlap.
    """
    length = math.ceil(count / math.ceil(count * width / _CHUNK_ELEMENTS))
    if length == count:
        return step(lambda x: x, 0, None, carry)

    def body(number: Array, carry: Any) -> Any:
        first = jnp.minimum(number * length, count - length)

        def part(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, first, length, allow_negative_indices=False)

        return step(part, first, number * length - first if count % length else None, carry)

    return lax.fori_loop(0, math.ceil(count / length), body, carry)


def scatter(
    combine: Callable[..., Array], terms: Terms, *goals: tuple[Array, Array]
) -> list[Array]:
    """Runs one of lax's scatters for each ``(table, rows)``. Rows outside a table are dropped."""
    tables, rows = map(list, zip(*goals))

    def step(part: Part, first: Any, repeated: Any, tables: list[Array]) -> list[Array]:
        values = terms.read(part)
        is_new = repeated is None or lax.iota(np.int32, len(values)) >= repeated
        return [
            Lookup(jnp.where(is_new, part(own), -1), len(table), 0, 0).put(combine, table, values)
            for table, own in zip(tables, rows)
        ]

    if terms.stored == tables[0].dtype.name:
        return step(lambda x: x, 0, None, tables)
    return for_chunks(rows[0].size, terms.width, step, tables)


def _added(terms: Terms, dtype: np.dtype, *goals: tuple[int, Array]) -> list[Array]:
    """The table of sums for each ``(size, rows)``."""
    zeros = [(jnp.zeros((size, terms.width), dtype), rows) for size, rows in goals]
    return scatter(lax.scatter_add, terms, *zeros)


def _widest(dtype: np.dtype) -> np.dtype:
    return np.promote_types(working_dtype(dtype), np.float64)


def _counts(rows: Array, size: int) -> Array:
    return Lookup(rows, size, 0, 0).add(jnp.ones_like(rows), rows.dtype)


def may_be_crowded(lookup: Lookup, dtype: np.dtype) -> Array:
    """False only if no row has too many terms for a plain sum. It costs what the indices do."""
    buckets = lookup.count | 1  # An odd number keeps strided indices apart.
    own = jnp.where(lookup.positions < lookup.size, lookup.positions % buckets, buckets)
    counts = lookup.scalars._replace(positions=own, size=buckets).add(jnp.ones_like(own), own.dtype)
    return counts.max() >= 2 * staged_sums.slot_terms(dtype)


def _by_slots(rows: Array, counts: Array, terms: Terms, share: int, working: np.dtype) -> Array:
    """Deals the terms of crowded rows out to slots, `share` to each, and adds those in float64."""
    size, room = counts.size, rows.size // share
    slots = jnp.where(counts >= 2 * share, counts // share, 0)
    ends = lax.cumsum(slots)
    # Slots are numbered on from the rows. A row that is not crowded is its own one slot, and a
    # dropped term's is beyond them all.
    first = jnp.where(slots > 0, size + ends - slots, lax.iota(rows.dtype, size))
    first = first.at[rows].get(mode="fill", fill_value=size + room, wrap_negative_indices=False)
    choices = slots.at[rows].get(mode="clip", wrap_negative_indices=False).astype(np.uint64)
    places = first + (staged_sums.scrambled(rows.shape) * choices >> 32).astype(rows.dtype)
    if rows.size >= 4 * size:  # Copying the table out is then cheaper than a second scatter.
        [both] = _added(terms, working, (size + room, places))
        table, partial_sums = jnp.split(both, [size])
    else:
        table, partial_sums = _added(terms, working, (size, places), (room, places - size))

    owners = jnp.searchsorted(ends, lax.iota(ends.dtype, room), side="right").astype(rows.dtype)
    is_first = (owners != jnp.roll(owners, 1)).at[0].set(True)
    leaders = lax.cummax(jnp.where(is_first, lax.iota(rows.dtype, room), 0))
    [totals] = _added(_stored(partial_sums), _widest(working), (room, leaders))
    return Lookup(jnp.where(is_first, owners, size), size, 0, 0).put(lax.scatter_add, table, totals)


def summed(
    rows: Array, size: int, terms: Terms, dtype: np.dtype, most: int, base: Array | None = None
) -> Array:
    """The ``(size, width)`` sums of the terms, plus `base`, rounded once to `dtype`.

    A term whose row is `size` is dropped. No row has more than `most` terms.
    """
    working, count, share = working_dtype(dtype), rows.size, staged_sums.slot_terms(dtype)

    def finish(table: Array) -> Array:
        return (table if base is None else table + base.astype(table.dtype)).astype(dtype)

    def plain() -> Array:
        return finish(*_added(terms, working, (size, rows)))

    def in_float64() -> Array:
        return finish(*_added(terms, _widest(dtype), (size, rows)))

    if working != dtype and size >= 2 * count and terms.width > _UNCOUNTED_WIDTH:
        # A float32 table would be mostly zeros. Each row is summed at its first term's place.
        places = lax.iota(rows.dtype, count)
        lookup = Lookup(rows, size, 0, 0)
        leaders = lookup.put(lax.scatter_min, jnp.full(size, count, rows.dtype), places)
        own = jnp.where(rows < size, lookup.take(leaders), count)
        sums = summed(own, count, terms, dtype if base is None else working, most)
        table = Lookup(leaders, count, 0, 0).take(sums)
        return finish(jnp.where(leaders[:, None] < count, table, 0))
    if not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(working).bits > 32 or most < 2 * share:
        return plain()
    if terms.width <= _UNCOUNTED_WIDTH and count >= 2 * size:
        return in_float64()
    counts = _counts(rows, size)

    def careful() -> Array:
        too_many_slots = count // share > max(size, _SLOT_ELEMENTS // terms.width)
        if terms.width <= _UNDEALT_WIDTH or too_many_slots:
            return in_float64()
        return finish(_by_slots(rows, counts, terms, share, working))

    return lax.cond(counts.max() >= 2 * share, careful, plain)


def _by_members(positions: Array, size: int, updates: Array, dtype: np.dtype) -> Array:
    """Sums a batch of ``(count, width)`` updates in float64, with a few tables at a time."""
    batch, count, width = updates.shape
    read, working = reader(updates), working_dtype(dtype)

    def step(part: Part, first: Any, _: Any, tables: Array) -> Array:
        own = part(positions)
        rows = table_rows(own, Extents(len(own), 1, size, count, width))
        sums = Lookup(rows, len(own) * size, 0, 0).add(
            read(part).reshape(-1, width), _widest(dtype)
        )
        return lax.dynamic_update_slice_in_dim(tables, sums.astype(working), first * size, 0)

    return for_chunks(
        batch, (count + size) * width, step, jnp.zeros((batch * size, width), working)
    )


def scatter_add(
    lookup: Lookup, dtype: np.dtype, updates: Array, base: Array | None = None
) -> Array:
    """`summed`, for the updates and the table of any `Lookup`."""
    shape = lookup.table_shape(updates.shape)
    batch, outer, size, count, inner = extents = lookup.extents(shape)

    def as_rows(x: Array, length: int) -> Array:
        return x.reshape(batch, outer, length, inner).swapaxes(1, 2).reshape(-1, outer * inner)

    terms = _stored(as_rows(updates, count))
    base = None if base is None else as_rows(base, size)
    is_narrow = terms.width <= _UNCOUNTED_WIDTH and count >= 2 * staged_sums.slot_terms(dtype)
    if batch > 1 and is_narrow and size * terms.width <= _CHUNK_ELEMENTS:
        members = as_rows(updates, count).reshape(batch, count, terms.width)
        table = _by_members(lookup.positions.reshape(batch, count), size, members, dtype)
        table = (table if base is None else table + base.astype(table.dtype)).astype(dtype)
    else:
        rows = table_rows(lookup.positions, extents)
        table = summed(rows, batch * size, terms, dtype, count, base)
    return table.reshape(batch, size, outer, inner).swapaxes(1, 2).reshape(shape)
