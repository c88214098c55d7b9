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
from jaxops._math.indexing import Extents, Lookup, table_rows, to_positions
from jaxops._math.words import bits

_CACHED_ELEMENTS = 2**17
"""This many stay in the cache. With a quarter, JAX 0.10 gathers and scatters 40% slower."""
_CHUNK_ELEMENTS = 2**15
"""Other loops are faster with this many: the sums of narrow rows by a fifth, products by more."""
_UNCOUNTED_WIDTH = 3
"""Up to this width, adding every term in float64 is faster than counting the terms."""
_UNCOUNTED_ELEMENTS = 2**13
"""So it is for a sum of up to this many elements."""
_UNDEALT_WIDTH = 16
"""Up to this width, float64 is faster than dealing the terms of crowded rows out to slots."""
_SLOT_ELEMENTS = 2**20
"""To bound memory, the slots take at most this many elements, or as many as the result."""

Part = Callable[[Array], Array]
"""Takes a chunk from the first axis of an array that has an entry for each term."""


class Terms(NamedTuple):
    """``read(part)`` gives a chunk of rows. `stored` is their dtype if they already exist."""

    read: Callable[[Part], Array]
    width: int
    stored: str | None = None


class Crowding(NamedTuple):
    """What is known of the rows of the terms before the program runs.

    Attributes:
        most: the most terms that a row may have, or 0 if the caller allows drift.
        grouped: whether the terms of a row are neighbours.
        is_rare_branch: whether the sum runs only after a test has found a crowded row.
    """

    most: int
    grouped: bool = False
    is_rare_branch: bool = False


def may_drift(dtype: np.dtype, most: int) -> bool:
    """Whether a running sum of this many terms could be too far off for a result of this dtype."""
    is_float32 = jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(working_dtype(dtype)).bits == 32
    return is_float32 and most >= 2 * staged_sums.slot_terms(dtype)


def serves(target: Target, *shapes: tuple) -> bool:
    """Whether this file's sums suit the target and arrays of these shapes."""
    is_static = not any(export.is_symbolic_dim(n) for shape in shapes for n in shape)
    return target.platform == "cpu" and target.x64 and not target.partitioned and is_static


def is_faster_as_rows(extents: Extents) -> bool:
    """Whether a plain sum gains from being rearranged as one table of rows.

    XLA's scatter is slow for short rows in a batch, and for columns. Columns must be transposed,
    which pays only if the updates are as many as the table's elements.
    """
    batch, outer, size, count, width = extents
    if outer == 1:
        return batch > 1 and width <= 16
    return outer >= 3 and width <= 2 and count >= size


def reader(x: Array) -> Callable[[Part], Array]:
    """``read(select)`` is ``select(x)``, without a float32 copy of `x` if it is used in a loop."""
    if not (WIDENS_BFLOAT16 and x.dtype == jnp.bfloat16):
        return lambda select: select(x)
    words = bits(x)
    return lambda select: lax.bitcast_convert_type(select(words), x.dtype)


def _stored(rows: Array) -> Terms:
    return Terms(reader(rows), rows.shape[1], rows.dtype.name)


def for_chunks(
    count: int, width: int, step: Callable[..., Any], carry: Any, elements: int = _CHUNK_ELEMENTS
) -> Any:
    """Runs ``step(part, first, repeated, carry)`` on equal chunks of `count` rows.

    A chunk starts at the row `first`, and its first `repeated` rows were in the one before. That
    is None if no chunks overlap.
    """
    length = math.ceil(count / math.ceil(count * width / elements))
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
    elements = _CHUNK_ELEMENTS if terms.stored else _CACHED_ELEMENTS
    return for_chunks(rows[0].size, terms.width, step, tables, elements)


def _added(terms: Terms, dtype: np.dtype, *goals: tuple[int, Array]) -> list[Array]:
    """The table of sums for each ``(size, rows)``."""
    zeros = [(jnp.zeros((size, terms.width), dtype), rows) for size, rows in goals]
    return scatter(lax.scatter_add, terms, *zeros)


def _widest(dtype: np.dtype) -> np.dtype:
    return np.promote_types(working_dtype(dtype), np.float64)


def _is_inside(rows: Array, size: int) -> Array:
    return (rows >= 0) & (rows < size)


def _counts(rows: Array, size: int) -> Array:
    return Lookup(rows, size, 0, 0).add(jnp.ones_like(rows), rows.dtype)


def may_be_crowded(lookup: Lookup, dtype: np.dtype) -> Array:
    """False only if no row has too many terms for a plain sum. It costs what the indices do."""
    buckets, positions = lookup.count | 1, lookup.positions  # An odd number keeps strides apart.
    own = jnp.where(
        _is_inside(positions, lookup.size),
        lax.rem(positions, positions.dtype.type(buckets)),
        buckets,
    )
    counts = lookup.scalars._replace(positions=own, size=buckets).add(jnp.ones_like(own), own.dtype)
    return counts.max() >= 2 * staged_sums.slot_terms(dtype)


def _by_slots(rows: Array, counts: Array, terms: Terms, share: int, working: np.dtype) -> Array:
    """Deals the terms of crowded rows out to slots, `share` to each, and adds those in float64."""
    size, room = counts.size, rows.size // share
    slots = jnp.where(counts >= 2 * share, counts // share, 0)
    starts = jnp.where(slots > 0, lax.cumsum(slots) - slots, room)
    # Rows are numbered on from the slots. One that is not crowded is its own one slot.
    every_row, lookup = lax.iota(rows.dtype, size), Lookup(rows, size, 0, 0)
    first = lookup.take(jnp.where(slots > 0, starts, room + every_row))
    dealt = staged_sums.scrambled(rows.shape) * lookup.take(slots).astype(np.uint64) >> 32
    places = jnp.where(_is_inside(rows, size), first + dealt.astype(rows.dtype), -1)
    # A crowded row has two slots or more, so half the number of its first is its own.
    halves = Lookup(jnp.where(slots > 0, starts // 2, -1), room // 2, 0, 0)
    half_of_slot = lax.cummax(Lookup(starts, room, 0, 0).add(starts // 2, rows.dtype))

    def totals(table: Array) -> Array:
        partial_sums = Terms(lambda part: part(table)[:room], terms.width, working.name)
        return _added(partial_sums, _widest(working), (halves.size, half_of_slot))[0]

    if rows.size >= 4 * size:  # Copying the table out is then cheaper than a second scatter.
        [both] = _added(terms, working, (room + size, places))
        return jnp.where(slots[:, None] > 0, halves.take(totals(both)).astype(working), both[room:])
    in_slots, table = _added(terms, working, (room, places), (size, places - room))
    owners = halves.put(lax.scatter_min, jnp.full(halves.size, size, rows.dtype), every_row)
    return Lookup(owners, size, 0, 0).put(lax.scatter_add, table, totals(in_slots))


def _finished(table: Array, base: Array | None, dtype: np.dtype) -> Array:
    return (table if base is None else table + base.astype(table.dtype)).astype(dtype)


def _in_table(
    rows: Array, size: int, terms: Terms, dtype: np.dtype, crowding: Crowding, base: Array | None
) -> Array:
    """`summed`, by scattering into a whole table."""
    working, count, share = working_dtype(dtype), rows.size, staged_sums.slot_terms(dtype)

    def plain() -> Array:
        if base is not None and working == dtype:
            return scatter(lax.scatter_add, terms, (base, rows))[0]
        return _finished(_added(terms, working, (size, rows))[0], base, dtype)

    def in_float64() -> Array:
        return _finished(_added(terms, _widest(dtype), (size, rows))[0], base, dtype)

    if not may_drift(dtype, crowding.most):
        return plain()
    is_narrow = terms.width <= _UNCOUNTED_WIDTH and count >= 2 * size and not crowding.grouped
    # Each step of a program costs a call some time, even in a branch that is not taken.
    few = _CACHED_ELEMENTS if crowding.is_rare_branch else _UNCOUNTED_ELEMENTS
    if is_narrow or max(count, size) * terms.width <= few:
        return in_float64()
    counts = _counts(rows, size) if not crowding.grouped else None

    def careful() -> Array:
        too_many_slots = count // share > max(size, _SLOT_ELEMENTS // terms.width)
        if terms.width <= _UNDEALT_WIDTH or too_many_slots:
            return in_float64()
        own = _counts(rows, size) if counts is None else counts
        return _finished(_by_slots(rows, own, terms, share, working), base, dtype)

    if counts is None:  # A crowded stretch holds eight of these samples in a row.
        samples = rows[:: share // 4]
        early, late = samples[:-7], samples[7:]
        return lax.cond(((early == late) & _is_inside(late, size)).any(), careful, plain)
    return lax.cond(counts.max() >= 2 * share, careful, plain)


def summed(
    rows: Array,
    size: int,
    terms: Terms,
    dtype: np.dtype,
    crowding: Crowding,
    base: Array | None = None,
) -> Array:
    """The ``(size, width)`` sums of the terms, plus `base`, rounded once to `dtype`.

    A term whose row is outside the table is dropped.
    """
    working, count = working_dtype(dtype), rows.size
    is_large = terms.width > _UNCOUNTED_WIDTH and size * terms.width > _CACHED_ELEMENTS
    if working == dtype or count >= 2 * size or not is_large:
        return _in_table(rows, size, terms, dtype, crowding, base)

    # With so few terms, a float32 table costs more than the sums. So each row finds its first term.
    places, lookup = lax.iota(rows.dtype, count), Lookup(rows, size, 0, 0)
    firsts = lookup.put(lax.scatter_min, jnp.full(size, count, rows.dtype), places)
    own = jnp.where(_is_inside(rows, size), lookup.take(firsts), count)

    def from_firsts(read: Callable[[Part], Array]) -> Array:
        table = read(Lookup(firsts, count, 0, 0).take)
        table = table if base is None else table.astype(working)
        return _finished(jnp.where(firsts[:, None] < count, table, 0), base, dtype)

    def shared() -> Array:
        if size < 2 * count:
            return _in_table(rows, size, terms, dtype, crowding, base)
        # The table would be mostly zeros, so each row is summed at its first term's place.
        sums = _in_table(own, count, terms, dtype if base is None else working, crowding, None)
        return from_firsts(lambda part: part(sums))

    if base is not None and size >= 4 * count:
        return shared()  # Around a `lax.cond`, XLA would copy a donated table.
    return lax.cond((own < places).any(), shared, lambda: from_firsts(terms.read))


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
    lookup: Lookup, dtype: np.dtype, crowding: Crowding, updates: Array, base: Array | None = None
) -> Array:
    """`summed`, for the updates and the table of any `Lookup`."""
    shape = lookup.table_shape(updates.shape)
    batch, outer, size, count, inner = extents = lookup.extents(shape)

    def as_rows(x: Array, length: int) -> Array:
        return x.reshape(batch, outer, length, inner).swapaxes(1, 2).reshape(-1, outer * inner)

    terms = _stored(as_rows(updates, count))
    base = None if base is None else as_rows(base, size)
    positions = lookup.positions
    if batch > 1:  # A position outside one member's table must not reach another's.
        positions = to_positions(positions, size, "fill", wrap_negative=False)
    is_narrow = terms.width <= _UNCOUNTED_WIDTH and may_drift(dtype, crowding.most)
    if batch > 1 and is_narrow and size * terms.width <= _CACHED_ELEMENTS:
        members = as_rows(updates, count).reshape(batch, count, terms.width)
        table = _by_members(positions.reshape(batch, count), size, members, dtype)
        table = _finished(table, base, dtype)
    else:
        table = summed(table_rows(positions, extents), batch * size, terms, dtype, crowding, base)
    return table.reshape(batch, size, outer, inner).swapaxes(1, 2).reshape(shape)
