"""Converts lax's gather and scatter equations to the `Read` and the `Index` of a term."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns.access import Access
from jaxops._accelerate.patterns.conversions import before_widening
from jaxops._accelerate.patterns.gathers import fill_of
from jaxops._accelerate.patterns.normal_form.one_way import backward_only, forward_only
from jaxops._accelerate.patterns.normal_form.recipes import later
from jaxops._accelerate.patterns.normal_form.terms import NODES, Index, Labelled, Read
from jaxops._math.indexing import position_dtype, to_positions


def _is_doubled(access: Access) -> bool:
    """Whether the table gets a second copy, for indices that violate "promise_in_bounds".

    The primitives clip a position as a whole, where lax clips each of several indices.
    """
    return access.mode == "promise" and not access.has_one_axis


def _positions(access: Access, indices: Array) -> Array:
    """The flat positions. One that is out of range stays so, unless the mode clips it."""
    positions, size = access.positions(indices, reads=True)[0], access.size
    if _is_doubled(access):
        return jnp.where(positions < 0, positions + 2 * size, positions)
    if access.mode == "clip":
        return to_positions(positions, size, "clip", access.wraps)
    if access.wraps:
        positions = jnp.where(positions < 0, positions + size, positions)
    if positions.dtype == position_dtype(size):
        return positions
    return jnp.where(positions < 0, -1, to_positions(positions, size, "fill", False))


def index_of(eqn: Equation, graph: Graph) -> Index | None:
    """The `Index` of a gather or a scatter, in the axes of lax's rows. None if it cannot fuse."""
    access, indices = Access.of(eqn, graph).with_given_indices(eqn.invars[1], graph)
    if access.has_windows or access.obstacle(eqn) or access.count == 1 or 0 in access.table:
        return None
    if _is_doubled(access) and not access.size <= min(access.count, 2**29):
        return None
    (batch, _, edges, _), shape = access.axes, (*eqn.outvars, *eqn.invars[2:])[-1].aval.shape
    axes = tuple(d for d in batch + edges if shape[d] != 1)
    positions = Labelled(later(_positions, access, indices), axes)
    if _is_doubled(access):
        return Index(positions, 2 * access.size)
    return Index(positions, access.size, str(access.mode), access.is_sorted)


def _table(access: Access, table: Array) -> Array:
    table, axis = access.arranged_table(table), sum(map(len, access.axes[:2]))
    return jnp.concatenate([table, forward_only(table)], axis) if _is_doubled(access) else table


def lax_table(access: Access, table: Array) -> Array:
    """A scatter's result, from the sums at its `index_of`."""
    if _is_doubled(access):
        table, strays = jnp.split(table, 2, sum(map(len, access.axes[:2])))
        table = lax.add(table, backward_only(strays))
    return access.lax_table(table)


def read_of(eqn: Equation, graph: Graph) -> Read | None:
    """The `Read` of a gather of inexact numbers, or None if it cannot be fused."""
    at, fill, access = index_of(eqn, graph), fill_of(eqn), Access.of(eqn, graph)
    if at is None or (at.mode == "fill" and not (fill.value == 0 or np.isnan(fill.value))):
        return None
    batch, outer, _, inner = access.axes
    axes, sizes = (*batch, *outer, NODES, *inner), (*eqn.outvars[0].aval.shape, at.size)
    table: Any = later(_table, access, before_widening(eqn.invars[0], graph))
    labelled = Labelled.of(table, axes, [sizes[d] for d in axes])
    return Read(labelled, at, fill if at.mode == "fill" else None)
