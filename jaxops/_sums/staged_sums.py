"""Accurate sums from a scatter that adds sequentially, with no sort and no wider dtype.

A running float32 sum is accurate only while it is short. So a row with many updates is summed as a
tree. Its updates are distributed over several partial sums, the *slots* of a second table, and
those partial sums are the updates of the next stage. A hash of an update's position picks its slot,
so that no regular pattern of indices overloads one slot.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Lookup

_SYMBOLIC_COUNT = 2**25
"""A symbolic number of updates gets the stages that this many would."""


def _scrambled(count: tuple) -> Array:
    """A different pseudo-random word for each position in an array of this shape."""
    word = jnp.zeros((), np.uint32)
    for axis in range(len(count)):
        # Multiplying by 2**32 over the golden ratio mixes upwards, and the shift downwards.
        word = word + lax.broadcasted_iota(np.uint32, count, axis)
        for _ in range(2):
            word = word * np.uint32(2**32 * (5**0.5 - 1) / 2)
            word = word ^ (word >> 15)
    return word


def _stage(lookup: Lookup, terms: int, room: Any) -> tuple[Lookup, Lookup, Lookup]:
    """One stage's lookups: from updates to rows, from updates to slots, and from slots to rows.

    The first is for rows with fewer than ``2 * terms`` updates, and the second for the others.
    """
    scalars, positions = lookup.scalars, lookup.positions
    counts = scalars.add(jnp.ones_like(positions), positions.dtype)
    slots = jnp.where(counts >= 2 * terms, counts // terms, 0)
    first = lax.cumsum(slots, slots.ndim - 1) - slots
    own = jnp.where(positions < lookup.size, scalars.take(slots), 0)
    part = _scrambled(positions.shape[lookup.batch_dims :]) % jnp.maximum(own, 1).astype(np.uint32)
    slot = jnp.where(own > 0, scalars.take(first) + part.astype(own.dtype), room)
    partial = lookup._replace(positions=slot, size=room)
    unowned = jnp.full((*counts.shape[:-1], room), lookup.size, positions.dtype)
    owners = partial.scalars.put(lax.scatter_min, unowned, positions)
    direct = jnp.where(own > 0, lookup.size, positions)
    return lookup._replace(positions=direct), partial, lookup._replace(positions=owners)


def summer(lookup: Lookup, terms: int) -> Callable[[Array], Array]:
    """Assigns the updates to partial sums, and returns the function from updates to their table."""
    stages: list[tuple[Lookup, Lookup]] = []
    count, share = lookup.count, terms
    symbolic = export.is_symbolic_dim(count)
    while (_SYMBOLIC_COUNT if symbolic else count) >= 2 * share:
        # JAX takes minutes to compare nested symbolic quotients, so each is taken from `count`.
        direct, partial, lookup = _stage(lookup, terms, count // share + int(symbolic))
        share *= terms
        stages.append((direct, partial))

    def summed(updates: Array) -> Array:
        dtype = working_dtype(updates.dtype)
        table = jnp.zeros((stages[0][0] if stages else lookup).table_shape(updates.shape), dtype)
        for direct, partial in stages:
            table = direct.put(lax.scatter_add, table, updates)
            updates = partial.add(updates, dtype)
        return lookup.put(lax.scatter_add, table, updates)

    return summed
