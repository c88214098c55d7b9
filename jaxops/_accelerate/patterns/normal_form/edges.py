"""Binds the SpMM and SDDMM primitives of `gather_reduce`, with lax's out-of-range semantics.

Those primitives drop an edge whose index is out of range, where lax clips it or reads a fill value.
An edge is one position in the arrays of indices. A term or a sum is *spoilt* if lax would make it
NaN. Everything here runs while a replacement is traced.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jaxops._accelerate.patterns.access import shared_params
from jaxops._accelerate.patterns.normal_form.one_way import forward_only
from jaxops._accelerate.patterns.normal_form.terms import (
    NODES,
    Axes,
    Factor,
    Index,
    Labelled,
    Read,
)
from jaxops._accelerate.patterns.normal_form.values import all_of, product
from jaxops._core.primitive import bind
from jaxops._math.dtypes import working_dtype
from jaxops._ops.indexing.edge_dims import EdgeDims
from jaxops._ops.indexing.primitives.edges import (
    bind_edges,
    gather_dot_p,
    gather_max_p,
    gather_sum_p,
)
from jaxops._ops.indexing.primitives.slices import scatter_add_p
from jaxops._sums.problem import Operands

_MANY_TERMS = 16
"""From this many terms per sum, writing NaNs in a pass over the sums is cheaper than by weights."""


class Layout(NamedTuple):
    """A term's axes in the order of the primitives, and the options of their call.

    Attributes:
        kept: the axes before a table's rows that the result has too.
        edges: the axes that list edges. No table has the last.
        heads: the first axes of a row, which the weights or the dot products have.
        columns: the other axes of a row.
        shape: the shape of the term.
    """

    kept: Axes
    edges: Axes
    heads: Axes
    columns: Axes
    shape: tuple[int, ...]
    dtype: Any
    deterministic: bool

    @property
    def leading(self) -> Axes:
        return self.kept + self.edges

    def sizes(self, axes: Axes) -> list[int]:
        return [self.shape[d] for d in axes]


class Rows(NamedTuple):
    """The factor that a primitive gathers. A broadcast factor counts as a table of one row."""

    read: Read
    masks: tuple[Labelled, ...]


def _table(read: Read, before: Axes, layout: Layout) -> Array:
    row = layout.heads + layout.columns
    table = read.table.aligned((*before, NODES, *row))
    if np.dtype(layout.dtype).kind == "c":
        table = table.astype(layout.dtype)
    return jnp.broadcast_to(table, (*table.shape[: len(before) + 1], *layout.sizes(row)))


def _params(layout: Layout, rank: int, *ends: Index) -> dict[str, Any]:
    are_sorted: Any = tuple(end.is_sorted for end in ends)
    clipped: Any = tuple(end.mode == "promise" for end in ends)
    dims = EdgeDims(rank - 1, sorted_ends=are_sorted, clipped_ends=clipped)
    return {"dims": dims, "dtype": np.dtype(layout.dtype)} | shared_params(layout.deterministic)


def _widened(x: Array, rank: int) -> Array:
    return lax.expand_dims(x, range(x.ndim, rank))


def _times_nan(x: Array, where: Array) -> Array:
    """Multiplies by NaN at `where`. Unlike a select, that makes the gradient NaN there too."""
    return x * jnp.where(_widened(where, x.ndim), np.nan, 1).astype(x.dtype)


def _plus_nan(total: Array, where: Array) -> Array:
    return total + jnp.where(_widened(where, total.ndim), np.nan, 0).astype(total.dtype)


def _outside(positions: Array, size: int) -> Array:
    return (positions < 0) | (positions >= size)


def _either(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a | b


def _scattered(
    rows: Array, positions: Array, target: Index, layout: Layout, **params: Any
) -> Array:
    """The sums ``(*kept, size, *row)`` of rows ``(*kept, *edges, *row)``."""
    leading, batch = layout.sizes(layout.leading), len(layout.kept)
    while batch and positions.shape[batch - 1] == 1:
        batch -= 1
    shape = [*leading[:batch], *leading[len(layout.kept) :]]
    shared = [1] * (len(layout.kept) - batch)
    positions = jnp.broadcast_to(positions, (*shape[:batch], *shared, *shape[batch:]))
    params = shared_params(layout.deterministic) | params
    params |= {"op": "accelerate", "size": target.size, "wrap_negative_indices": False}
    params |= {"axis": len(layout.kept), "batch_dims": batch, "mode": "fill"}
    if target.mode == "promise":
        params["transposed_mode"] = "clip"
    rows = jnp.broadcast_to(rows, (*leading, *rows.shape[len(leading) :]))
    return bind(scatter_add_p, rows, positions.reshape(shape), **params)


def scatter_add(rows: Labelled, target: Index, layout: Layout) -> Array:
    """The sums ``(*kept, size, *columns)`` of rows that are in the order of the edges."""
    x = rows.aligned(layout.leading + layout.columns)
    params = {"indices_are_sorted": target.is_sorted}
    if x.dtype != layout.dtype and working_dtype(x.dtype) != layout.dtype:
        x = x.astype(layout.dtype)
    params |= {} if x.dtype == layout.dtype else {"dtype": layout.dtype}
    return _scattered(x, target.positions.aligned(layout.leading), target, layout, **params)


def is_reached(target: Index, masks: Sequence[Labelled], layout: Layout) -> Array:
    """Which rows ``(*kept, size)`` some edge points to."""
    kept = all_of(masks, layout.leading)
    ones = jnp.ones([1] * len(layout.leading), np.int32) if kept is None else kept.astype(np.int32)
    return _scattered(ones, target.positions.aligned(layout.leading), target, layout) != 0


def _spoilt_rows(spoilt: Array, target: Index, layout: Layout) -> Array:
    """Which segments have a term that is NaN in lax. Such terms are rare, so they need no sort."""
    rank = len(layout.leading)
    has_any = spoilt.any(range(rank, spoilt.ndim))
    places = jnp.where(has_any, target.positions.aligned(layout.leading), -1)
    return _scattered(spoilt.astype(np.int32), places, target, layout, implementation="xla") != 0


class _Edges(NamedTuple):
    """The sources and the weights of a sum, adjusted for the gather's fill value.

    Attributes:
        kept: which edges no mask drops, or None for all.
        spoilt: which terms must still make their sums NaN, or None if none can.
    """

    source: Index
    positions: Array
    weights: Array | None
    kept: Array | None
    spoilt: Array | None


def _edges(rows: Rows, factors: Sequence[Factor], layout: Layout, sums: int) -> _Edges:
    source, fill, leading = rows.read.at, rows.read.fill, layout.leading
    positions, kept = source.positions.aligned(leading), all_of(rows.masks, leading)
    weights = product(factors, leading + layout.heads, layout.dtype, 1) if factors else None
    if weights is not None and np.dtype(layout.dtype).kind == "c":
        weights = weights.astype(layout.dtype)
    outside, spoilt = _outside(positions, source.size), None
    # A row of zeros times a weight that is not finite is NaN.
    zeros = outside if rows.read.has_zeros else None
    if kept is not None and any(len(f.masks) < len(rows.masks) for f in factors):
        zeros = _either(zeros, ~kept)
    if weights is not None and zeros is not None:
        spoilt = _widened(zeros, weights.ndim) & ~jnp.isfinite(weights)
    if fill and fill.value != 0:
        outside = outside if kept is None else outside & kept
        if weights is None and math.prod(layout.sizes(leading)) >= _MANY_TERMS * sums:
            return _Edges(source, positions, None, kept, outside)
        # The edge reads the nearest row with a weight of NaN, and a gradient in the rows drops it.
        weights = jnp.ones(outside.shape, layout.dtype) if weights is None else weights
        source, weights = source._replace(mode="promise"), _times_nan(weights, outside)
    return _Edges(source, positions, weights, kept, spoilt)


def _by_segment(
    primitive: Primitive, operands: Operands, source: Index, target: Index, layout: Layout
) -> Array:
    """The primitive's result for each segment, as ``(*kept, size, *heads, *columns)``."""
    kept, rank = layout.sizes(layout.kept), len(layout.leading)
    table = *kept, *[1] * (len(layout.edges) - 1), target.size
    result = bind_edges(primitive, operands, table=table, **_params(layout, rank, source, target))
    return result.reshape(*kept, target.size, *operands.x.shape[rank:])


def into_segments(rows: Rows, factors: Sequence[Factor], target: Index, layout: Layout) -> Array:
    """The sums ``(*kept, size, *heads, *columns)`` of the rows times the other factors."""
    sums = math.prod(layout.sizes(layout.kept)) * target.size
    source, sources, weights, kept, spoilt = _edges(rows, factors, layout, sums)
    targets = target.positions.aligned(layout.leading)
    if kept is not None:  # A position of -1 drops an edge, unless that end is clipped.
        if source.mode == "promise":
            targets, target = jnp.where(kept, targets, -1), target._replace(is_sorted=False)
        if source.mode != "promise" or target.mode == "promise":
            sources, source = jnp.where(kept, sources, -1), source._replace(is_sorted=False)
        if weights is not None:
            weights = jnp.where(_widened(kept, weights.ndim), weights, 0)
    operands = Operands(_table(rows.read, layout.leading[:-1], layout), sources, targets, weights)
    total = _by_segment(gather_sum_p, operands, source, target, layout)
    return total if spoilt is None else _plus_nan(total, _spoilt_rows(spoilt, target, layout))


def maxima(read: Read, target: Index, layout: Layout) -> Array:
    """The largest row of each segment, in the shape that `into_segments` gives."""
    sources, targets = (end.positions.aligned(layout.leading) for end in (read.at, target))
    operands = Operands(_table(read, layout.leading[:-1], layout), sources, targets)
    largest = _by_segment(gather_max_p, operands, read.at, target, layout)
    if read.fill is None:
        return largest
    # A maximum that is NaN has no gradient.
    spoilt = _spoilt_rows(_outside(sources, read.at.size), target, layout)
    return jnp.where(_widened(spoilt, largest.ndim), np.nan, largest)


def over_bags(rows: Rows, factors: Sequence[Factor], layout: Layout) -> Array:
    """The sums ``(*kept, 1, *heads, *columns)`` over the edges."""
    bags, rank = layout.sizes(layout.kept), len(layout.kept) + 1

    def listed(x: Any) -> Any:
        if x is None:
            return None
        before, after = x.shape[: rank - 1], x.shape[len(layout.leading) :]
        whole = jnp.broadcast_to(x, (*before, *layout.sizes(layout.edges), *after))
        return whole.reshape(*before, -1, *after)

    source, *lists = _edges(rows, factors, layout, math.prod(bags))
    positions, weights, kept, spoilt = map(listed, lists)
    table, source = _table(rows.read, layout.kept, layout), source._replace(is_sorted=False)
    sources, has_strays = positions, kept is not None and source.mode == "promise"
    if kept is not None:
        sources, source = jnp.where(kept, positions, -1), source._replace(mode="fill")
    if has_strays:
        layout = layout._replace(dtype=working_dtype(layout.dtype))
    total = bind_edges(
        gather_sum_p,
        Operands(table, sources, jnp.zeros((1,) * rank, np.int32), weights),
        table=(*bags, 1),
        **_params(layout, rank, source, Index(source.positions, 1)),
    )
    # The -1 of a mask must drop its edge, so the positions that lax clips are added separately.
    for is_stray, end in ((positions < 0, 0), (positions >= source.size, -1)) if has_strays else ():
        is_stray = _widened(is_stray & kept, table.ndim)
        scale = jnp.where(is_stray, 1 if weights is None else _widened(weights, table.ndim), 0)
        row = forward_only(lax.index_in_dim(table, end, rank - 1)).astype(total.dtype)
        row = jnp.where(is_stray.any(rank - 1, keepdims=True), row, 0)
        total += row * scale.sum(rank - 1, total.dtype, keepdims=True)
    return total if spoilt is None else _plus_nan(total, spoilt.any(rank - 1, keepdims=True))


def dot_products(sides: tuple[Rows, Rows], layout: Layout) -> Array:
    """The products ``(*edges, *heads)`` of two sets of rows, summed over the columns."""
    edges, rank = layout.edges, len(layout.edges)
    tables = [_table(side.read, edges[:-1], layout) for side in sides]
    given = [side.read.at.positions.aligned(edges) for side in sides]
    kept: list[Any] = [all_of(side.masks, edges) for side in sides]
    fills = [side.read.fill for side in sides]
    outside = [_outside(at, side.read.at.size) for at, side in zip(given, sides)]
    # An edge that reads NaN is kept and then multiplied by NaN, so that the other table's gradient
    # is NaN too.
    reads_nan = [bool(fill and fill.value != 0) for fill in fills]
    ends = [
        side.read.at._replace(mode="promise") if is_nan else side.read.at
        for side, is_nan in zip(sides, reads_nan)
    ]
    positions = list(given)
    for k in (k for k, side in enumerate(sides) if side.masks):
        for j in (0, 1) if ends[k].mode == "promise" else (k,):
            positions[j] = jnp.where(kept[k], positions[j], -1)
            ends[j] = ends[j]._replace(is_sorted=False)
    dots = bind_edges(
        gather_dot_p,
        Operands(tables[0], positions[0], positions[1], y=tables[1]),
        head_dims=len(layout.heads),
        **_params(layout, rank, *ends),
    )
    for mask in kept:
        dots = dots if mask is None else jnp.where(_widened(mask, dots.ndim), dots, 0)
    for k, j in (0, 1), (1, 0):
        if reads_nan[k]:
            dots = _times_nan(dots, outside[k] if kept[k] is None else outside[k] & kept[k])
        zeros = outside[k] if fills[k] and not reads_nan[k] else None
        if any(all(m.array is not n.array for n in sides[j].masks) for m in sides[k].masks):
            zeros = _either(zeros, ~kept[k])
        if zeros is None:
            continue
        # Zeros times a row that is not finite are NaN.
        is_bad = ~jnp.isfinite(tables[j]).all(range(dots.ndim, tables[j].ndim))
        reading: Any = {"mode": ends[j].mode.replace("promise", "clip"), "fill_value": False}
        at = _widened(given[j], dots.ndim)
        is_bad = jnp.take_along_axis(is_bad, at, rank - 1, wrap_negative_indices=False, **reading)
        zeros = zeros if kept[j] is None else zeros & kept[j]
        dots = jnp.where(_widened(zeros, dots.ndim) & is_bad, np.nan, dots)
    return dots
