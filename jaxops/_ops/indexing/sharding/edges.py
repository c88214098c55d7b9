"""gather_sum, gather_max and gather_dot on a mesh."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops._core.primitive import Rule
from jaxops._math.dtypes import working_dtype
from jaxops._ops.indexing.sharding.labels import ACROSS_SHARDS, Labelled, Partition, on_shards


def _labels(kind: str, rank: int, batch_dims: int) -> list[Hashable]:
    """The labels of a "source" table, a "target" table or an array over the "edges"."""
    return [*range(batch_dims), kind, *range(batch_dims + 1, rank)]


def _labelled(
    avals: Sequence[ShapedArray], kinds: Sequence[str], batch_dims: int
) -> list[Labelled]:
    return [(aval, _labels(kind, aval.ndim, batch_dims)) for aval, kind in zip(avals, kinds)]


def _partition(arrays: Sequence[Labelled]) -> Partition:
    """The arrays over the edges stay where they are, since they say who does the work."""
    return Partition(sorted(arrays, key=lambda array: "edges" not in array[1]))


def of_result(
    avals: Sequence[ShapedArray], kinds: Sequence[str], shape: tuple, batch_dims: int
) -> NamedSharding:
    """The sharding of a result that has no `out_sharding`. The last of `kinds` is its own."""
    partition = _partition(_labelled(avals, kinds, batch_dims))
    return partition.sharding(shape, _labels(kinds[-1], len(shape), batch_dims))


def per_shard(
    reduction: str,
    kinds: Sequence[str],
    local: Rule,
    shard_map: Rule,
    avals_in: Any,
    avals_out: Any,
    **params: Any,
) -> Rule:
    """Each shard takes its own edges, or those that touch its part of a table."""
    batch_dims, [aval] = params["batch_dims"], avals_out
    *operands, (_, labels) = arrays = _labelled([*avals_in, aval], kinds, batch_dims)
    partition = _partition([arrays[-1], *operands])
    combined = partition.missing_from(aval.shape, labels)
    shapes = {
        kind: partition.local_shape(array.shape, own) for kind, (array, own) in zip(kinds, arrays)
    }
    changes: dict[str, Any] = {"table": shapes["target"][: batch_dims + 1]}
    if combined and reduction == "sum":
        changes["dtype"] = working_dtype(aval.dtype)

    def on_shard(x: Array, sources: Array, targets: Array, *rest: Array) -> Array:
        sources = partition.local_rows(sources, "source", shapes["source"][batch_dims])
        targets = partition.local_rows(targets, "target", shapes["target"][batch_dims])
        part = local(x, sources, targets, *rest, **params | changes)
        return (ACROSS_SHARDS[reduction]([part], combined)[0] if combined else part).astype(
            aval.dtype
        )

    layouts = [partition.layout(array.shape, own) for array, own in arrays]
    return on_shards(shard_map, on_shard, layouts[:-1], layouts[-1])
