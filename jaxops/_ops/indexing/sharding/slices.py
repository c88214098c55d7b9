"""gather, scatter_add and segment_reduce on a mesh."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops._core.labels import Layout, SharedWork, axes_in, layout_of, spec_of
from jaxops._core.partitioner import Labels, Shards
from jaxops._core.primitive import Rule
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import to_positions
from jaxops._math.reductions import added_to


def _local_rows(x: ShapedArray, indices: ShapedArray, axis: int, batch_dims: int) -> Layout | None:
    """The layout of the gathered rows, or None if the gather would need communication."""
    table, index = layout_of(x), layout_of(indices)
    batch = [a or b for a, b in zip(table, index[:batch_dims])]
    rows = [*batch, *table[batch_dims:axis], *index[batch_dims:], *table[axis + 1 :]]
    return None if table[axis] or len(set(axes_in(rows))) < len(axes_in(rows)) else rows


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
    """An `out_sharding` with vmap's dimension inserted at `dim`."""
    if sharding is None:
        return None
    entries = [*sharding.spec.partitions, *[None] * (dim - len(sharding.spec))]
    entries.insert(dim, mesh_axis)
    return sharding.update(spec=sharding.spec.update(partitions=entries))


def with_dimensions(sharding: Any, dims: Sequence[int | None]) -> Any:
    """The `out_sharding` of an array made of the dimensions `dims`. None adds an unsharded one."""
    if sharding is None:
        return None
    entries: dict[int | None, Any] = dict(enumerate(sharding.spec.partitions))
    return sharding.update(spec=sharding.spec.update(partitions=[entries.get(d) for d in dims]))


def gather_per_shard(
    local: Rule, avals_in: Any, avals_out: Any, *, axis: int, batch_dims: int, **params: Any
) -> Shards | None:
    """gather on each shard, or None if the shards would need to communicate."""
    (x, indices), rows = avals_in, layout_of(avals_out[0])
    end = axis + indices.ndim - batch_dims
    table, index = [*rows[:axis], (), *rows[end:]], [*rows[:batch_dims], *rows[axis:end]]
    if any(have and have != need for have, need in zip(layout_of(x), table)):
        return None
    function = functools.partial(local, axis=axis, batch_dims=batch_dims, **params)
    return Shards(function, [spec_of(table), spec_of(index)], spec_of(rows))


def scatter_labels(
    avals_in: Any, avals_out: Any, *, axis: int, batch_dims: int, **_: Any
) -> Labels:
    """The labels of scatter_add and segment_reduce."""
    updates, indices, *base = avals_in
    rows = range(updates.ndim)
    count = rows[axis:][: indices.ndim - batch_dims]
    table = [*rows[:axis], "table", *rows[axis + len(count) :]]
    return [rows, [*rows[:batch_dims], *count], *[table] * (len(base) + len(avals_out))]


def scatter_per_shard(
    local: Rule,
    avals_in: Any,
    avals_out: Any,
    *,
    axis: int,
    batch_dims: int,
    size: Any,
    mode: str,
    wrap_negative_indices: bool = True,
    **params: Any,
) -> Shards:
    """Runs scatter_add or segment_reduce on each shard, and combines the partial results."""
    labels = scatter_labels(avals_in, avals_out, axis=axis, batch_dims=batch_dims)
    reduction = params.get("reduction", "sum")
    operands, result = list(zip(avals_in[:2], labels)), (avals_out[0], labels[-1])
    work, dtype = SharedWork.cheapest(reduction, operands, result), avals_out[0].dtype
    share = work.local_shape(*result)[axis]
    local = functools.partial(local, axis=axis, batch_dims=batch_dims, size=share)

    def on_shard(updates: Array, indices: Array, *base: Array) -> Any:
        own = params | {"mode": mode, "wrap_negative_indices": wrap_negative_indices}
        if "table" in work.axes:
            positions = to_positions(indices, size, mode, wrap_negative_indices)
            indices = work.local_rows(positions, "table", share)
            own |= {"mode": "fill", "wrap_negative_indices": False}
            # Wrapping or clipping may have broken the promises about the indices.
            if mode != "fill":
                own |= {"indices_are_sorted": False, "unique_indices": False}
        if not work.partial:
            return local(updates, indices, *base, **own)
        if reduction != "sum":
            return work.combine(*local(updates, indices, **own))
        [total] = work.combine(local(updates, indices, **own | {"dtype": working_dtype(dtype)}))
        return added_to(base[0] if base else None, total, dtype)

    layouts = [*(work.layout(*x) for x in operands), *[work.result] * len(avals_in[2:])]
    return Shards(on_shard, list(map(spec_of, layouts)), spec_of(work.result))
