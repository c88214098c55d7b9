"""The ways to reduce updates into a table in lax ops, and which one suits each target."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxops._core import compat
from jaxops._core.target import Target
from jaxops._math import fixed_point, sorted_sums, staged_sums
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, Lookup
from jaxops._math.reductions import from_key, highest, lowest, to_key
from jaxops._ops.indexing.routes import cpu_sums

NARROW = 4
"""Up to this many elements in a row, two passes of integer atomics are faster than a sort."""
_CPU_NARROW = 16
"""Up to this many, adding in float64 on a CPU is faster than dealing updates out to slots."""

Summer = Callable[..., Array]
"""``summer(updates)`` is the table of sums, and ``summer(updates, base)`` adds it to `base`.

The work that depends on the indices alone is done before, so several calls share it.
"""


class Promises(NamedTuple):
    """What the caller asks of a sum, and says of its positions."""

    deterministic: bool
    grouped: bool = False
    unique: bool = False


def uses_atomics(target: Target) -> bool:
    """Whether XLA's scatter adds in an order that varies."""
    return target.platform not in ("cpu", "tpu")


def splits_well(target: Target, extents: Extents, dtype: np.dtype, promises: Promises) -> bool:
    """Whether a reduction is one plain scatter or less, which the compiler splits as JAX's."""
    if promises.unique or 1 in (extents.count, extents.size):
        return True
    atomics = uses_atomics(target) and not promises.deterministic
    return atomics or not jnp.issubdtype(dtype, jnp.inexact)


def _hints(target: Target, promises: Promises) -> dict[str, Any]:
    # Dropped positions may spoil the order. A GPU takes the hint only to add up neighbours first.
    grouped = promises.grouped and target.platform in ("cuda", "rocm")
    return {"indices_are_sorted": grouped, "unique_indices": promises.unique}


def _by_rows(target: Target, lookup: Lookup, table: Array) -> Array:
    """The result of many atomics, with its rows kept whole in memory.

    To suit a neighbouring op, XLA may store it by columns, and the atomics then take four times as
    long.
    """
    if target.platform != "cuda" or target.obstacle or target.partitioned:
        return table
    if table.ndim == lookup.axis + 1 or lookup.count < 4 * lookup.size:
        return table
    return with_layout_constraint(table, Layout(tuple(range(table.ndim))))


def _one_row(lookup: Lookup, updates: Array) -> Array:
    """A table of one row is a plain sum."""
    kept = lookup.spread(lookup.positions == 0, updates.shape)
    count = range(lookup.axis, lookup.axis + lookup.positions.ndim - lookup.batch_dims)
    terms = jnp.where(kept, updates, 0).astype(working_dtype(updates.dtype))
    return terms.sum(tuple(count), terms.dtype).reshape(lookup.table_shape(updates.shape))


def _one_index(lookup: Lookup, updates: Array) -> Array:
    """One index cannot collide. Unlike a scatter, a comparison fuses with what follows it."""
    shape = lookup.table_shape(updates.shape)
    positions = lookup.positions.reshape(shape[: lookup.batch_dims])
    chosen = lax.broadcast_in_dim(positions, shape, range(lookup.batch_dims))
    is_chosen = chosen == lax.broadcasted_iota(chosen.dtype, shape, lookup.axis)
    row = updates.reshape(lookup._replace(size=1).table_shape(updates.shape))
    return jnp.where(is_chosen, row, jnp.zeros((), updates.dtype))


def _careful(
    target: Target, lookup: Lookup, extents: Extents, dtype: np.dtype, promises: Promises
) -> Summer:
    """Sums of inexact updates, in float32 or wider, with a fixed order if asked and no drift."""
    working = working_dtype(dtype)
    row = extents.outer * extents.width if extents.is_static else np.inf
    is_float32 = jnp.finfo(working).bits == 32
    if uses_atomics(target):
        if not promises.deterministic:
            hints = _hints(target, promises)
            return lambda updates: _by_rows(target, lookup, lookup.add(updates, working, **hints))
        # The compiler would split a sort by gathering all the updates on each device.
        suits = row <= NARROW or target.partitioned
        if suits and target.x64 and is_float32 and lookup.count <= fixed_point.MOST_TERMS:
            return functools.partial(fixed_point.summed, lookup)
        return sorted_sums.summer(lookup)
    terms = staged_sums.slot_terms(dtype)
    if not is_float32 or (extents.is_static and lookup.count < 2 * terms):
        return functools.partial(lookup.add, dtype=working)
    if target.fast_float64 and row <= _CPU_NARROW:
        return functools.partial(lookup.add, dtype=np.promote_types(working, np.float64))
    return staged_sums.summer(lookup, terms)


def _compacted(lookup: Lookup) -> tuple[Lookup, Lookup]:
    """Positions in a table that has only a row for each index, and where those rows belong."""
    flat = lookup.positions.reshape(*lookup.positions.shape[: lookup.batch_dims], lookup.count)
    ordered = jnp.sort(flat)
    search = functools.partial(jnp.searchsorted, method="scan_unrolled")
    for _ in range(lookup.batch_dims):
        search = jax.vmap(search)
    slots = search(ordered, flat).reshape(lookup.positions.shape)
    repeated = (ordered == jnp.roll(ordered, 1, -1)) & (
        lax.broadcasted_iota(np.int32, flat.shape, flat.ndim - 1) > 0
    )
    owners = jnp.where(repeated, lookup.size, ordered)
    return lookup._replace(positions=slots, size=lookup.count), lookup._replace(positions=owners)


def is_sparse(target: Target, extents: Extents) -> bool:
    """Whether a table in the working dtype would cost far more than the updates and their sort.

    Sorting an index takes about as long as passing over 256 elements.
    """
    batch, outer, size, count, width = extents
    if not extents.is_static or target.partitioned:
        return False
    if uses_atomics(target) and batch * size * outer * width <= 2**20:
        return False  # A GPU passes over such a table faster than it launches a sort.
    return size >= 4 * count and size * outer * width >= 256 * count


def _on_cpu(
    lookup: Lookup,
    dtype: np.dtype,
    crowding: cpu_sums.Crowding,
    is_sparse: bool,
    updates: Array,
    base: Array | None = None,
) -> Array:
    """Sums on one CPU device. Few updates cost no pass over `base`, where XLA allows that."""
    shape, is_rounded = lookup.table_shape(updates.shape), dtype != working_dtype(dtype)
    is_widened = compat.WIDENS_BFLOAT16 and dtype == jnp.bfloat16
    if (is_widened or not is_sparse) if is_rounded else lookup.size < 4 * lookup.count:
        return cpu_sums.scatter_add(lookup, dtype, crowding, updates, base)

    crowding = crowding._replace(is_rare_branch=not is_rounded)

    def careful(lookup: Lookup, table: Array) -> Array:
        if not is_sparse:
            return cpu_sums.scatter_add(lookup, dtype, crowding, updates, table)
        slots, owners = _compacted(lookup)
        sums = cpu_sums.scatter_add(slots, dtype, crowding, updates, owners.take(table))
        return owners.put(lax.scatter, table, sums, unique_indices=True)

    base = jnp.zeros(shape, dtype) if base is None else base
    if is_rounded:
        return careful(lookup, base)

    def only_if(condition: Array) -> Lookup:
        return lookup._replace(positions=jnp.where(condition, lookup.positions, lookup.size))

    # This loop runs at most once. Around a `lax.cond`, XLA would sometimes copy the table. The
    # body's positions depend on its state, or XLA would sort them ahead of the loop.
    is_crowded = cpu_sums.may_be_crowded(lookup, dtype)
    table = only_if(~is_crowded).put(lax.scatter_add, base, updates)

    def body(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.array(False), careful(only_if(state[0]), state[1])

    return lax.while_loop(lambda state: state[0], body, (is_crowded, table))[1]


def summer(
    target: Target, lookup: Lookup, rows: tuple, dtype: np.dtype, promises: Promises
) -> Summer:
    """The `Summer` for updates of the shape `rows`, which rounds its results once to `dtype`."""
    shape = lookup.table_shape(rows)
    extents = lookup.extents(shape)

    def start(base: Array | None) -> Array:
        return jnp.zeros(shape, dtype) if base is None else base

    def finish(table: Array, base: Array | None) -> Array:
        return (table if base is None else table + base.astype(table.dtype)).astype(dtype)

    def in_place(updates: Array, base: Array | None = None) -> Array:
        # A GPU moves the scatter into whatever the table is added to, which is faster still.
        if lookup.count == 1 and base is None and not uses_atomics(target):
            return _one_index(lookup, updates.astype(dtype))
        table = lookup.put(lax.scatter_add, start(base), updates, **_hints(target, promises))
        return _by_rows(target, lookup, table)

    if 0 in shape or 0 in rows:
        return lambda updates, base=None: start(base)
    promises = promises._replace(unique=promises.unique or lookup.count == 1)
    if promises.unique or not jnp.issubdtype(dtype, jnp.inexact):
        return in_place
    if lookup.size == 1:
        return lambda updates, base=None: finish(_one_row(lookup, updates), base)
    short = extents.is_static and lookup.count < 2 * staged_sums.slot_terms(dtype)
    on_one_cpu = cpu_sums.serves(target, extents)
    if on_one_cpu:
        most = lookup.count if promises.deterministic else 0
        is_plain = not cpu_sums.may_drift(dtype, most)
    elif uses_atomics(target):
        is_plain = not promises.deterministic
    else:
        is_plain = short or (target.platform == "cpu" and not promises.deterministic)
    if is_plain and dtype == working_dtype(dtype):
        if on_one_cpu and cpu_sums.is_faster_as_rows(extents):
            return functools.partial(cpu_sums.scatter_add, lookup, dtype, cpu_sums.Crowding(0))
        return in_place
    has_few = is_sparse(target, extents)
    if on_one_cpu:
        crowding = cpu_sums.Crowding(most, promises.grouped)
        return functools.partial(_on_cpu, lookup, dtype, crowding, has_few)
    if not has_few:
        dense = _careful(target, lookup, extents, dtype, promises)
        return lambda updates, base=None: finish(dense(updates), base)

    slots, owners = _compacted(lookup)
    compact = _careful(target, slots, extents._replace(size=slots.size), dtype, promises)

    def sparse(updates: Array, base: Array | None = None) -> Array:
        sums = finish(compact(updates), None if base is None else owners.take(base))
        return owners.put(lax.scatter, start(base), sums, unique_indices=True)

    return sparse


def extreme(
    target: Target,
    lookup: Lookup,
    rows: Array,
    reduction: str,
    promises: Promises,
    start: Any = None,
) -> Array:
    """The table of the "max" or "min" of the rows at each position, and of `start` if given."""
    scatter, identity = (
        (lax.scatter_max, lowest) if reduction == "max" else (lax.scatter_min, highest)
    )
    start = identity(rows.dtype) if start is None else start
    table = jnp.full(lookup.table_shape(rows.shape), start)
    if 0 in table.shape or 0 in rows.shape:
        return table
    # Among floats, the order of atomics could decide the sign of a zero, or which NaN survives.
    # And a collective may not pass a NaN on.
    unordered = uses_atomics(target) and promises.deterministic and lookup.size != 1
    as_keys = jnp.issubdtype(rows.dtype, jnp.floating) and (unordered or target.partitioned)
    empty = jnp.asarray(start)
    terms, table, empty = (to_key(x, reduction) if as_keys else x for x in (rows, table, empty))
    if lookup.size == 1:
        kept = jnp.where(lookup.spread(lookup.positions == 0, rows.shape), terms, empty)
        count = range(lookup.axis, lookup.axis + lookup.positions.ndim - lookup.batch_dims)
        table = getattr(kept, reduction)(tuple(count), initial=empty).reshape(table.shape)
    else:
        # A GPU has no atomic maximum of 16-bit floats, and imitating one is many times slower.
        working = working_dtype(table.dtype) if uses_atomics(target) else table.dtype
        hints = _hints(target, promises)
        table = _by_rows(target, lookup, lookup.put(scatter, table.astype(working), terms, **hints))
    return (from_key(table) if as_keys else table).astype(rows.dtype)
