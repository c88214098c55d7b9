"""gather, scatter_add and segment_reduce on a mesh."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops._core.primitive import Rule
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import to_positions
from jaxops._ops.indexing.sharding.labels import (
    ACROSS_SHARDS,
    Layout,
    Partition,
    layout_of,
    on_shards,
    spec_of,
)


def _axes(layout: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [axis for axes in layout for axis in axes]


def _without(layout: Layout, taken: Sequence[Any]) -> Layout:
    return [tuple(axis for axis in axes if axis not in taken) for axes in layout]


def _local_rows(x: ShapedArray, indices: ShapedArray, axis: int, batch_dims: int) -> Layout | None:
    """The layout of the rows that each shard can gather by itself, or None if it cannot."""
    table, index = layout_of(x), layout_of(indices)
    batch = [a or b for a, b in zip(table, index[:batch_dims])]
    rows = [*batch, *table[batch_dims:axis], *index[batch_dims:], *table[axis + 1 :]]
    return None if table[axis] or len(set(_axes(rows))) < len(_axes(rows)) else rows


def check_rank(op: str, out_sharding: Any, rank: int) -> None:
    if out_sharding is not None and len(out_sharding.spec) > rank:
        raise ValueError(
            f"{op}: out_sharding must fit the result's rank, {rank}; got {out_sharding.spec}."
        )


def of_gathered(
    op: str, x: ShapedArray, indices: ShapedArray, axis: int, batch_dims: int, out_sharding: Any
) -> NamedSharding:
    """The sharding of gather's result."""
    if out_sharding is not None:
        check_rank(op, out_sharding, x.ndim - 1 + indices.ndim - batch_dims)
        return out_sharding
    rows = _local_rows(x, indices, axis, batch_dims)
    if rows is None:
        raise ValueError(
            f"{op}: pass out_sharding when the gathered axis is sharded, or when x and indices "
            f"share a mesh axis; got x as {x}, indices as {indices} and axis {axis}."
        )
    mesh = (indices if x.sharding.mesh.empty else x).sharding.mesh
    return NamedSharding(mesh, spec_of(rows))


def with_dimension(sharding: Any, dim: int, mesh_axis: Any) -> Any:
    """An `out_sharding` with a dimension put in for vmap."""
    if sharding is None:
        return None
    entries = [*sharding.spec.partitions, *[None] * (dim - len(sharding.spec))]
    entries.insert(dim, mesh_axis)
    return sharding.update(spec=sharding.spec.update(partitions=entries))


def with_dimensions(sharding: Any, dims: Sequence[int | None]) -> Any:
    """An `out_sharding` for an array made of these of its dimensions. None is a new, whole one."""
    if sharding is None:
        return None
    entries: dict[int | None, Any] = dict(enumerate(sharding.spec.partitions))
    return sharding.update(spec=sharding.spec.update(partitions=[entries.get(d) for d in dims]))


def gather_per_shard(
    local: Rule, shard_map: Rule, avals_in: Any, avals_out: Any, **params: Any
) -> Rule | None:
    """gather on each shard, if the result's sharding lets every shard work alone."""
    (x, indices), axis, batch_dims = avals_in, params["axis"], params["batch_dims"]
    rows = layout_of(avals_out[0])
    end = axis + indices.ndim - batch_dims
    table, index = [*rows[:axis], (), *rows[end:]], [*rows[:batch_dims], *rows[axis:end]]
    if any(have and have != need for have, need in zip(layout_of(x), table)):
        return None
    return on_shards(shard_map, functools.partial(local, **params), [table, index], rows)


def scatter_add_per_shard(
    local: Rule, shard_map: Rule, avals_in: Any, avals_out: Any, **params: Any
) -> Rule:
    """Each shard sums its own updates in a fixed order, and the partial tables are then added."""
    (updates, indices, *base), [result] = avals_in, avals_out
    axis, batch_dims, size = params["axis"], params["batch_dims"], params["size"]
    rows, table = layout_of(updates), layout_of(result)
    end = axis + indices.ndim - batch_dims

    def devices(axes: Iterable[Any]) -> int:
        return math.prod(result.sharding.mesh.shape[name] for name in axes)

    # Where the two layouts disagree, the smaller of the updates and the table is what moves.
    others = [*table[:axis], *table[axis + 1 :]]
    if updates.size <= result.size:
        count = _without(rows[axis:end], _axes(table))
    else:
        count, kept = rows[axis:end], [*rows[:axis], *rows[end:]]
        others = [a or b for a, b in zip(kept, _without(others, _axes(rows)))]
    rows = [*others[:axis], *count, *others[axis:]]
    summed = _axes(count)
    [owned] = _without([table[axis]], _axes(rows))
    # A mesh axis that shards both the indices and the table leaves each device a slice of the sum.
    scattered = [tuple(name for name in axes if name in summed) for axes in table]
    repeated = tuple(name for name in summed if name not in _axes(scattered))
    table = [a + b for a, b in zip([*others[:axis], owned, *others[axis:]], scattered)]

    def on_shard(updates: Array, indices: Array, *base: Array) -> Array:
        changes: dict[str, Any] = {}
        if owned and size:
            indices, changes = _own_rows(indices, owned, size // devices(owned), **params)
        if devices(summed) == 1:
            return local(updates, indices, *base, **params | changes)
        part = local(updates, indices, **params | changes | {"dtype": working_dtype(result.dtype)})
        for dim, axes in enumerate(scattered):
            if axes:
                part = lax.psum_scatter(part, axes, scatter_dimension=dim, tiled=True)
        return sum(base, lax.psum(part, repeated)).astype(result.dtype)

    layouts = [rows, [*rows[:batch_dims], *rows[axis:end]], *[table] * len(base)]
    return on_shards(shard_map, on_shard, layouts, table)


def _own_rows(
    indices: Array,
    axes: tuple,
    share: int,
    *,
    size: int,
    mode: str,
    wrap_negative_indices: bool = True,
    **_: Any,
) -> tuple[Array, dict[str, Any]]:
    """Inside a shard that has `share` rows of the table: its indices, and its own parameters."""
    positions = to_positions(indices, size, mode, wrap_negative_indices)
    changes = {"size": share, "mode": "fill", "wrap_negative_indices": False}
    if mode != "fill":  # The promises were made of the indices, and may not hold of the positions.
        changes |= {"indices_are_sorted": False, "unique_indices": False}
    return positions - lax.axis_index(axes) * share, changes


def segment_reduce_per_shard(
    local: Rule, shard_map: Rule, avals_in: Any, avals_out: Any, **params: Any
) -> Rule:
    """Each shard reduces its own data, and the partial tables are then combined."""
    (data, indices), result, axis = avals_in, avals_out[0], params["axis"]
    rows = range(data.ndim)
    count = rows[axis:][: indices.ndim - params["batch_dims"]]
    index = [*range(params["batch_dims"]), *count]
    table = [*rows[:axis], "table", *rows[axis + len(count) :]]
    arrays = [(data, rows), (indices, index), (result, table)]
    partition = Partition(arrays)
    combined = partition.missing_from(result.shape, table)

    def on_shard(data: Array, indices: Array) -> list[Array]:
        changes: dict[str, Any] = {}
        if owned := partition.axes.get("table"):
            share = partition.local_shape(result.shape, table)[axis]
            indices, changes = _own_rows(indices, owned, share, **params)
        parts = local(data, indices, **params | changes)
        return ACROSS_SHARDS[params["reduction"]](parts, combined) if combined else parts

    *layouts, out = (partition.layout(aval.shape, labels) for aval, labels in arrays)
    return on_shards(shard_map, on_shard, layouts, out)
