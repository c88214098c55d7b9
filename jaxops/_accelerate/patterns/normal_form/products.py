"""Moves a matrix product before a gather, so that it is computed per node and not per edge."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._accelerate.patterns.access import shared_params
from jaxops._accelerate.patterns.normal_form import edges
from jaxops._accelerate.patterns.normal_form.one_way import backward_only, forward_only
from jaxops._accelerate.patterns.normal_form.recipes import later
from jaxops._accelerate.patterns.normal_form.terms import (
    NODES,
    Axes,
    Factor,
    Index,
    Labelled,
    Read,
    Term,
    axes_of,
    union,
    with_item,
    without,
)
from jaxops._accelerate.patterns.normal_form.values import all_of, computed
from jaxops._core.primitive import bind
from jaxops._ops.indexing.primitives.slices import Fill, gather_p

EDGES_PER_NODE = 2
"""A product moves to the nodes only if the edges outnumber them by this factor."""
WIDENING = 2
"""The rows that are then gathered or scattered may be wider than before by at most this factor."""
_EXTRA_ROWS = 3


def pays(count: int, nodes: int, old_width: int, new_width: int) -> bool:
    return count >= EDGES_PER_NODE * nodes and new_width <= WIDENING * old_width


def _redirected(at: Index, masks: tuple[Labelled, ...]) -> Array:
    positions, kept = at.positions.aligned(at.positions.axes), all_of(masks, at.positions.axes)
    positions = jnp.where(positions < 0, at.size + 1, jnp.minimum(positions, at.size))
    return positions if kept is None else jnp.where(kept, positions, at.size + 2)


def with_extra_rows(at: Index, masks: tuple[Labelled, ...] = ()) -> Index:
    """Positions that are all in range, in a table with three more rows.

    Those rows are for an index above the range, for one below it, and for a masked edge.
    """
    positions = Labelled(later(_redirected, at, masks), at.positions.axes)
    return Index(positions, at.size + _EXTRA_ROWS)


def _folded(sums: Labelled, size: int) -> Array:
    x, axis = sums.aligned(sums.axes), sums.axes.index(NODES)
    total = lax.slice_in_dim(x, 0, size, axis=axis)
    for extra, place in (size, size - 1), (size + 1, 0):
        widths = with_item(((0, 0),) * x.ndim, axis, (place, size - 1 - place))
        total += jnp.pad(backward_only(lax.index_in_dim(x, extra, axis)), widths)
    return total


def without_extra_rows(sums: Labelled, at: Index) -> Labelled:
    """The sums at ``with_extra_rows(at)``, as those at indices that are promised to be in range."""
    return Labelled(later(_folded, sums, at.size), without(sums.axes, [NODES] * (at.size == 1)))


def _extended(table: Labelled, fill: Fill | None, at: Index, order: Axes) -> Array:
    x, axis = table.aligned(order), order.index(NODES)
    last, first = (lax.index_in_dim(x, k, axis) for k in (-1, 0))
    strays = jnp.concatenate([last, first], axis)
    strays = jnp.zeros_like(strays) if fill else forward_only(strays)
    if fill and fill.value != 0:  # `jax_debug_nans` would object to a NaN that no edge reads.
        is_stray = (at.positions.array >= x.shape[axis]) & (at.positions.array < at.size - 1)
        strays = jnp.where(is_stray.any(), fill.value.item(), strays)
    return jnp.concatenate([x, strays, jnp.zeros_like(first)], axis)


def with_zero_row(read: Read, masks: tuple[Labelled, ...]) -> Read:
    """The same masked gather, from a table with extra rows for the fill value and for zeros."""
    order, at = union(read.table.axes, [NODES]), with_extra_rows(read.at, masks)
    return Read(Labelled(later(_extended, read.table, read.fill, at, order), order), at)


def with_every_row(factor: Factor, term: Term, deterministic: bool) -> tuple[Factor, Index]:
    """A table that has every row that the factor's edges read, and the edges' positions in it.

    Rows that no edge reads count as zero, so that a NaN in them reaches no gradient.
    """
    read = factor.read
    assert read is not None
    is_plain = read.at.mode == "clip" and not factor.masks
    table, at, _ = read if is_plain else with_zero_row(read, factor.masks)
    batch = without(at.positions.axes, read.edges)
    layout = edges.Layout(batch, read.edges, (), (), term.shape, None, deterministic)
    is_read = Labelled(later(edges.is_reached, at, (), layout), batch + nodes_of(at))
    return Factor(Labelled(later(_selected, is_read, table), table.axes)), at


def nodes_of(at: Index) -> Axes:
    return () if at.size == 1 else (NODES,)


def _selected(mask: Labelled, x: Labelled) -> Array:
    return jnp.where(mask.aligned(x.axes), x.aligned(x.axes), 0)


def _gathered(table: Labelled, at: Index, batch: Axes, row: Axes, deterministic: bool) -> Array:
    positions = at.positions.aligned(union(batch, at.positions.axes))
    x = table.aligned((*batch, NODES, *row))
    params = shared_params(deterministic) | {"op": "accelerate", "mode": "clip"}
    params |= {"axis": len(batch), "batch_dims": len(batch), "wrap_negative_indices": False}
    return bind(gather_p, x, positions, fill=Fill.of(0, x.dtype), **params)


def can_move(factor: Factor) -> bool:
    """Whether `with_every_row` accepts the factor."""
    read = factor.read
    return read is not None and all(
        set(mask.axes) <= set(read.at.positions.axes) for mask in factor.masks
    )


def before_gather(term: Term, rank: int, dtype: Any, deterministic: bool) -> Term | None:
    """``x[s] @ w`` as ``(x @ w)[s]``, where the term sums over its axes from `rank` on."""
    summed = term.long_axes(rank)
    inside = [f for f in term.factors if not set(axes_of([f])).isdisjoint(summed)]
    for factor in filter(can_move, inside):
        read, matrices = factor.read, [f for f in inside if f is not factor]
        assert read is not None
        if not set(summed) <= set(read.row) or not set(axes_of(matrices)).isdisjoint(read.edges):
            continue
        batch = without(read.at.positions.axes, read.edges)
        row = without(sorted(union(read.row, axes_of(matrices))), summed, batch)
        if not pays(term.size(read.edges), read.at.size, term.size(read.row), term.size(row)):
            continue
        rows, at = with_every_row(factor, term, deterministic)
        table = computed(term._replace(factors=(rows, *matrices)), summed, dtype)
        table = Labelled(
            later(Labelled.aligned, table, (*batch, NODES, *row)), batch + nodes_of(at) + row
        )
        value = later(_gathered, table, at, batch, row, deterministic)
        moved = Factor(Labelled(value, (*batch, *read.edges, *row)), Read(table, at))
        others = (f for f in term.factors if not any(f is x for x in inside))
        return Term(
            (moved, *others), term.start[:rank], term.shape[:rank], term.is_negated
        )._replace(
            origins=tuple(eqn for eqn in term.origins if eqn.primitive is lax.gather_p),
            steps=term.steps,
        )
    return None
