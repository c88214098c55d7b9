"""What replaces the sums in `sums.py`: the primitives of `gather_reduce`, with lax's meanings.

Those primitives drop an edge whose index is out of range, where lax clips it or reads a fill value.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._accelerate.patterns.access import count_at, shared_params
from jaxops._accelerate.patterns.factors import Dims, aligned
from jaxops._math.indexing import position_dtype, to_positions
from jaxops._ops.indexing.edge_dims import EdgeDims
from jaxops._ops.indexing.primitives.edges import bind_edges, gather_dot_p, gather_sum_p
from jaxops._sums.problem import Operands

_MANY_TERMS = 16
"""With so many terms in each sum, a pass over the sums costs less than a weight for each term."""


class Rows(NamedTuple):
    """A broadcast array with these `dims`, or if they are None, a table and indices into it."""

    dims: Dims | None
    mode: str = "clip"
    fill: Any = None
    is_sorted: bool = False


class Sum(NamedTuple):
    """The options of a replacement. Its operands are those of the rows, and then the weights."""

    layout: Any
    rows: tuple[Rows, ...]
    weights: tuple[Dims, ...]
    dtype: np.dtype
    deterministic: bool
    alone: bool


class _End(NamedTuple):
    """One end of the edges: a table with their batch dimensions, and the row of each edge in it."""

    table: Array
    positions: Array
    outside: Any
    """Which edges read the fill value, or None if none can."""


def _positions(indices: Array, size: int, mode: str) -> Array:
    """Those out of range stay so, unless the mode clips them."""
    if indices.dtype == position_dtype(size) and mode != "clip":
        return indices[..., 0]
    positions = to_positions(indices[..., 0], size, mode.replace("promise", "clip"), False)
    if mode != "promise":
        return positions
    is_outside = to_positions(indices[..., 0], size, "fill", False) == size
    return jnp.where(is_outside, jnp.where(indices[..., 0] < 0, -1, size), positions)


def _end(rows: Rows, operands: Iterator[Array], rank: int, product_rank: int) -> _End:
    table = next(operands)
    if rows.dims is not None:
        return _End(aligned(table, rows.dims, product_rank), jnp.zeros((1,) * rank, np.int32), None)
    positions = _positions(next(operands), len(table), rows.mode)
    outside = (positions < 0) | (positions >= len(table)) if rows.mode == "fill" else None
    return _End(lax.expand_dims(table, range(rank - 1)), positions, outside)


def _weights(options: Sum, operands: Iterator[Array], edges: tuple, row: tuple) -> list[Array]:
    """No array, or one with the shape of the edges and perhaps leading axes of a row."""
    weights = []
    for dims in options.weights:
        rank = max([len(edges), *(d + 1 for d in dims if d is not None)])
        weights.append(jnp.broadcast_to(aligned(next(operands), dims, rank), (*edges, *row)[:rank]))
    return weights


def _params(options: Sum, rank: int, modes: Any, are_sorted: Any) -> dict[str, Any]:
    clipped: Any = tuple(mode == "promise" for mode in modes)
    dims = EdgeDims(rank - 1, sorted_ends=tuple(are_sorted), clipped_ends=clipped)
    return {"dims": dims, "dtype": options.dtype} | shared_params(
        options.deterministic, options.alone
    )


def _filled(rows: Rows, end: _End, weights: list[Array], sums: int) -> tuple[str, list[Array], Any]:
    """The mode and the weights that give the edges into so many `sums` their fill value.

    The third result says which edges must still make their sums NaN, or is None if none can.
    """
    if end.outside is None or (rows.fill.value == 0 and not weights):
        return rows.mode, weights, None
    if not weights and end.outside.size >= _MANY_TERMS * sums:
        return rows.mode, weights, end.outside
    [weight] = weights or [jnp.ones(end.outside.shape, end.table.dtype)]
    outside = lax.expand_dims(end.outside, range(end.outside.ndim, weight.ndim))
    if rows.fill.value == 0:
        return rows.mode, weights, outside & ~jnp.isfinite(weight)
    # The edge reads the nearest row with a weight of NaN, and a gradient in the rows drops it.
    return "promise", [_times_nan(weight, outside)], None


def _times_nan(x: Array, where: Array) -> Array:
    """Unlike a selection, a product makes the gradient NaN there too."""
    return x * jnp.where(where, np.nan, 1).astype(x.dtype)


def _plus_nan(total: Array, where: Array) -> Array:
    where = lax.expand_dims(where, range(where.ndim, total.ndim))
    return total + jnp.where(where, np.nan, 0).astype(total.dtype)


def into_segments(options: Sum, *arrays: Array) -> Array:
    access, [rows], operands = options.layout, options.rows, iter(arrays)
    size, row, edges = access.table[0], access.row, access.indices[:-1]
    source = _end(rows, operands, len(edges), len(edges) + len(row))
    weights = _weights(options, operands, edges, row)
    mode, weights, spoilt = _filled(rows, source, weights, size)
    targets = _positions(next(operands), size, access.mode)
    params = _params(options, len(edges), (mode, access.mode), (rows.is_sorted, access.is_sorted))
    params["table"] = (*[1] * (len(edges) - 1), size)
    terms = Operands(source.table, source.positions, targets, *weights)
    total = bind_edges(gather_sum_p, terms, **params)
    if spoilt is None:
        return total.reshape(access.table)
    places = jnp.where(spoilt.reshape(*edges, -1).any(-1), targets, -1)
    flags = count_at(places, spoilt, size)
    return _plus_nan(total.reshape(size, *row), flags != 0).reshape(access.table)


def _in_order(result: Array, shape: tuple, kept: tuple[int, ...]) -> Array:
    """A result whose axes rise, with those axes in the order of `kept`."""
    rising = sorted(kept)
    return result.reshape([shape[d] for d in rising]).transpose([rising.index(d) for d in kept])


def over_edges(options: Sum, *arrays: Array) -> Array:
    (shape, kept), [rows], operands = options.layout, options.rows, iter(arrays[2:])
    (table, indices), rank = arrays[:2], arrays[1].ndim - 1
    groups = [d for d in range(rank) if d in kept]

    def in_bags(x: Array) -> Array:
        order = *groups, *(d for d in range(x.ndim) if d not in groups)
        return x.transpose(order).reshape(*(shape[d] for d in groups), -1, *x.shape[rank:])

    weights = list(map(in_bags, _weights(options, operands, shape[:rank], shape[rank:])))
    source = _end(rows, iter([table, in_bags(indices)]), len(groups) + 1, len(shape))
    mode, weights, spoilt = _filled(rows, source, weights, math.prod(source.positions.shape[:-1]))
    params = _params(options, len(groups) + 1, (mode, "fill"), (False, False))
    params["table"] = (*source.positions.shape[:-1], 1)
    targets = jnp.zeros((1,) * source.positions.ndim, np.int32)
    terms = Operands(source.table, source.positions, targets, *weights)
    total = bind_edges(gather_sum_p, terms, **params)
    if spoilt is not None:
        total = _plus_nan(total, spoilt.any(len(groups), keepdims=True))
    return _in_order(total, shape, kept)


def can_dot(rows: Rows, other_table: Any, shape: tuple) -> bool:
    """Whether `dot_products` can afford the fill value of these rows."""
    return rows.mode != "fill" or np.isnan(rows.fill.value) or other_table.size <= math.prod(shape)


def dot_products(options: Sum, *arrays: Array) -> Array:
    (shape, kept), operands = options.layout, iter(arrays)
    rank = arrays[1 if options.rows[0].dims is None else 2].ndim - 1
    heads = min(d for d, n in enumerate(shape) if d not in kept and n != 1) - rank
    ends = [_end(rows, operands, rank, len(shape)) for rows in options.rows]
    # An edge that reads NaN is kept and then spoilt, so that the other table's gradient is NaN too.
    spoils = [rows.mode == "fill" and np.isnan(rows.fill.value) for rows in options.rows]
    modes = ["promise" if spoilt else rows.mode for spoilt, rows in zip(spoils, options.rows)]
    params = _params(options, rank, modes, (rows.is_sorted for rows in options.rows))
    (x, sources, _), (y, targets, _) = ends
    dots = bind_edges(gather_dot_p, Operands(x, sources, targets, y=y), head_dims=heads, **params)
    for end, other, spoilt, mode in zip(ends, ends[::-1], spoils, modes[::-1]):
        if end.outside is None:
            continue
        outside = lax.expand_dims(end.outside, range(rank, dots.ndim))
        if spoilt:
            dots = _times_nan(dots, outside)
            continue
        # Zeros times a row that is not finite are NaN.
        is_bad = ~jnp.isfinite(other.table).all(range(dots.ndim, len(shape)))
        at = lax.expand_dims(other.positions, range(rank, dots.ndim))
        reading: Any = {"mode": mode.replace("promise", "clip"), "wrap_negative_indices": False}
        is_bad = jnp.take_along_axis(is_bad, at, rank - 1, fill_value=False, **reading)
        dots = jnp.where(outside & is_bad, np.nan, dots)
    return _in_order(dots, shape, kept)
