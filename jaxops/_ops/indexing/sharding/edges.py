"""gather_sum, gather_max and gather_dot on a mesh."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops._core.labels import Partition, SharedWork, spec_of
from jaxops._core.partitioner import Labels, Shards
from jaxops._core.primitive import Rule
from jaxops._math.dtypes import working_dtype
from jaxops._ops.indexing.edge_dims import EdgeDims


def labels(
    avals_in: Sequence[Any], avals_out: Sequence[Any], *, dims: EdgeDims, **_: Any
) -> Labels:
    """Labels the dimensions. The one after the batch gets "source", "target" or "edges"."""
    kinds = [*dims.kinds, "edges" if "y" in dims.operands else "target"]
    return [
        [*range(dims.batch_dims), kind, *range(dims.batch_dims + 1, aval.ndim)]
        for aval, kind in zip([*avals_in, *avals_out], kinds)
    ]


def of_result(avals: Sequence[ShapedArray], shape: tuple, dims: EdgeDims) -> NamedSharding:
    """The sharding of a result that has no `out_sharding`."""
    aval = ShapedArray(shape, avals[0].dtype)
    *operands, result = zip([*avals, aval], labels(avals, [aval], dims=dims))
    # The per-edge arrays take priority, since their sharding decides which device does the work.
    return Partition(sorted(operands, key=lambda array: "edges" not in array[1])).sharding(*result)


def per_shard(
    reduction: str, local: Rule, avals_in: Any, avals_out: Any, *, dims: EdgeDims, **params: Any
) -> Shards:
    """Each shard takes its own edges, or those that touch its part of a table."""
    *operands, result = zip([*avals_in, *avals_out], labels(avals_in, avals_out, dims=dims))
    work, dtype = SharedWork.cheapest(reduction, operands, result), avals_out[0].dtype
    shapes = dims.named([work.local_shape(*operand) for operand in operands])
    target = shapes.y or work.local_shape(*result)
    params["dims"] = dataclasses.replace(dims, clipped_ends=(False, False))
    if "table" in params:
        params["table"] = target[: dims.batch_dims + 1]
    if work.partial and reduction == "sum":
        params["dtype"] = working_dtype(dtype)

    def on_shard(*arrays: Array) -> Array:
        own = dims.clipped(dims.named(arrays), dims.named(avals_in))
        sources = work.local_rows(own.sources, "source", shapes.x[dims.batch_dims])
        targets = work.local_rows(own.targets, "target", target[dims.batch_dims])
        return work.combine(local(own.x, sources, targets, *arrays[3:], **params))[0].astype(dtype)

    return Shards(on_shard, [spec_of(work.layout(*x)) for x in operands], spec_of(work.result))
