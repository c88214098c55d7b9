"""gather and scatter_add on an explicit mesh: the result's sharding, and the work of each shard."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec, reshard

from jaxops._core.primitive import Rule
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import to_positions

Layout = list[tuple[Any, ...]]
"""The mesh axes of each dimension."""


def _layout(aval: ShapedArray) -> Layout:
    return [tuple(jax.tree.leaves(entry)) for entry in aval.sharding.spec.partitions]


def _spec(layout: Layout) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in layout))


def _axes(layout: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [axis for axes in layout for axis in axes]


def _without(layout: Layout, taken: Sequence[Any]) -> Layout:
    return [tuple(axis for axis in axes if axis not in taken) for axes in layout]


def _local_rows(x: ShapedArray, indices: ShapedArray, axis: int, batch_dims: int) -> Layout | None:
    """The layout of the rows that each shard can gather by itself, or None if it cannot."""
    table, index = _layout(x), _layout(indices)
    batch = [a or b for a, b in zip(table, index[:batch_dims])]
    rows = [*batch, *table[batch_dims:axis], *index[batch_dims:], *table[axis + 1 :]]
    return None if table[axis] or len(set(_axes(rows))) < len(_axes(rows)) else rows


def of_gathered(
    x: ShapedArray, indices: ShapedArray, axis: int, batch_dims: int, out_sharding: Any
) -> NamedSharding:
    """The sharding of gather's result."""
    if out_sharding is not None:
        rank = x.ndim - 1 + indices.ndim - batch_dims
        if len(out_sharding.spec) > rank:
            raise ValueError(
                f"gather: out_sharding must fit the result's rank, {rank}; got {out_sharding.spec}."
            )
        return out_sharding
    rows = _local_rows(x, indices, axis, batch_dims)
    if rows is None:
        raise ValueError(
            f"gather: pass out_sharding when the gathered axis is sharded, or when x and indices "
            f"share a mesh axis; got x as {x}, indices as {indices} and axis {axis}."
        )
    mesh = (indices if x.sharding.mesh.empty else x).sharding.mesh
    return NamedSharding(mesh, _spec(rows))


def with_dimension(sharding: Any, dim: int, mesh_axis: Any) -> Any:
    """An `out_sharding` with a dimension put in for vmap."""
    if sharding is None:
        return None
    entries = [*sharding.spec.partitions, *[None] * (dim - len(sharding.spec))]
    entries.insert(dim, mesh_axis)
    return sharding.update(spec=sharding.spec.update(partitions=entries))


def _mapped(shard_map: Rule, local: Rule, x: Layout, indices: Layout, result: Layout) -> Rule:
    specs = _spec(x), _spec(indices)
    mapped = shard_map(local, in_specs=specs, out_specs=_spec(result))
    return lambda *operands: mapped(*map(reshard, operands, specs))


def gather_per_shard(
    local: Rule, shard_map: Rule, avals_in: Any, avals_out: Any, **params: Any
) -> Rule | None:
    """gather on each shard, if the result's sharding lets every shard work alone."""
    (x, indices), axis, batch_dims = avals_in, params["axis"], params["batch_dims"]
    rows = _layout(avals_out[0])
    end = axis + indices.ndim - batch_dims
    table, index = [*rows[:axis], (), *rows[end:]], [*rows[:batch_dims], *rows[axis:end]]
    if any(have and have != need for have, need in zip(_layout(x), table)):
        return None
    return _mapped(shard_map, functools.partial(local, **params), table, index, rows)


def scatter_add_per_shard(
    local: Rule, shard_map: Rule, avals_in: Any, avals_out: Any, **params: Any
) -> Rule:
    """Each shard sums its own updates in a fixed order, and the partial tables are then added."""
    (updates, indices), [result] = avals_in, avals_out
    axis, batch_dims, size = params["axis"], params["batch_dims"], params["size"]
    rows, table = _layout(updates), _layout(result)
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

    def on_shard(updates: Array, indices: Array) -> Array:
        share = size // devices(owned)
        changes: dict[str, Any] = (
            {"dtype": working_dtype(updates.dtype)} if devices(summed) > 1 else {}
        )
        if owned and size:
            positions = to_positions(indices, size, params["mode"]) - lax.axis_index(owned) * share
            indices = jnp.where(positions < 0, share, positions)
            changes |= {"size": share, "mode": "fill"}
        part = local(updates, indices, **params | changes)
        for dim, axes in enumerate(scattered):
            if axes:
                part = lax.psum_scatter(part, axes, scatter_dimension=dim, tiled=True)
        return lax.psum(part, repeated).astype(updates.dtype)

    return _mapped(shard_map, on_shard, rows, [*rows[:batch_dims], *rows[axis:end]], table)
