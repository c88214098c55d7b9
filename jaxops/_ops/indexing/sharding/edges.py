"""gather_sum, gather_max and gather_dot on a mesh."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops._core.labels import Partition, Work, spec_of
from jaxops._core.partitioner import Labels, Shards
from jaxops._core.primitive import Rule
from jaxops._math.dtypes import working_dtype


def _labels(avals: Sequence[ShapedArray], kinds: Sequence[str], batch_dims: int) -> Labels:
    """Each array is a "source" table, a "target" table or an array over the "edges"."""
    return [
        [*range(batch_dims), kind, *range(batch_dims + 1, aval.ndim)]
        for aval, kind in zip(avals, kinds)
    ]


def labels(
    kinds: Sequence[str], avals_in: Any, avals_out: Any, *, batch_dims: int, **_: Any
) -> Labels:
    return _labels([*avals_in, *avals_out], kinds, batch_dims)


def of_result(
    avals: Sequence[ShapedArray], kinds: Sequence[str], shape: tuple, batch_dims: int
) -> NamedSharding:
    """The sharding of a result that has no `out_sharding`. The last of `kinds` is its own."""
    avals = [*avals, ShapedArray(shape, avals[0].dtype)]
    *operands, result = zip(avals, _labels(avals, kinds, batch_dims))
    # The arrays over the edges come first, since they say who does the work.
    return Partition(sorted(operands, key=lambda array: "edges" not in array[1])).sharding(*result)


def per_shard(
    reduction: str, kinds: Sequence[str], local: Rule, avals_in: Any, avals_out: Any, **params: Any
) -> Shards:
    """Each shard takes its own edges, or those that touch its part of a table."""
    batch_dims, [aval] = params["batch_dims"], avals_out
    arrays = list(zip([*avals_in, aval], labels(kinds, avals_in, avals_out, **params)))
    work = Work.cheapest(reduction, arrays[:-1], arrays[-1])
    shapes = {kind: work.local_shape(*array) for kind, array in zip(kinds, arrays)}
    if "table" in params:
        params["table"] = shapes["target"][: batch_dims + 1]
    if work.partial and reduction == "sum":
        params["dtype"] = working_dtype(aval.dtype)

    def on_shard(x: Array, sources: Array, targets: Array, *rest: Array) -> Array:
        sources = work.local_rows(sources, "source", shapes["source"][batch_dims])
        targets = work.local_rows(targets, "target", shapes["target"][batch_dims])
        return work.combine(local(x, sources, targets, *rest, **params))[0].astype(aval.dtype)

    specs = [spec_of(work.layout(*array)) for array in arrays[:-1]]
    return Shards(on_shard, specs, spec_of(work.result))
