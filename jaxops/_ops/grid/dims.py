"""What the axes of the grid primitives' arrays are, and how they are split over a mesh."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops._core.labels import Labelled, Partition, SharedWork, spec_of
from jaxops._core.partitioner import Shards
from jaxops._core.primitive import Rule


@dataclasses.dataclass(frozen=True)
class GridDims:
    """How many axes of each kind there are.

    A grid is ``(*batch, *shape, *channels)``, each part of the points is ``(*batch, *listed,
    rank)``, their values are ``(*batch, *listed, *channels)``, and a fill value is ``(*batch,
    *channels)``.
    """

    batch: int
    listed: int
    rank: int
    channels: int

    def plus(self, kind: str) -> "GridDims":
        """With one more axis of a kind."""
        return dataclasses.replace(self, **{kind: getattr(self, kind) + 1})

    def labels(self, array: str) -> list[Hashable]:
        """Those of a "grid", "points", "values" or "fill". A shard has every cell of a grid."""
        batch, listed, channels = (
            [(kind, k) for k in range(getattr(self, kind))]
            for kind in ("batch", "listed", "channels")
        )
        own: dict[str, list[Any]] = {
            "grid": [*[None] * self.rank, *channels],
            "points": [*listed, None],
            "values": [*listed, *channels],
            "fill": channels,
        }
        return batch + own[array]

    def flat(self, array: str, shape: Sequence[Any]) -> tuple:
        """The shape with one axis for the batch, one for the list, and one for the channels."""
        batch, rest = math.prod(shape[: self.batch]), shape[self.batch :]
        middle = {"grid": self.rank, "fill": 0}.get(array, self.listed)
        kept = [math.prod(rest[:middle])] if array in ("points", "values") else rest[:middle]
        return batch, *kept, math.prod(rest[middle:])


def result_sharding(operands: Sequence[Labelled], result: Labelled) -> NamedSharding:
    """A result is split as the operands are. Where they disagree, the last one decides."""
    kept = [(x, [k if k in result[1] else None for k in labels]) for x, labels in operands]
    return Partition(kept[::-1]).sharding(*result)


def summed_shards(
    local: Rule, operands: Sequence[Labelled], results: Sequence[Labelled], dtype: Any
) -> Shards:
    """Each shard takes its own points, and what the results lack of those is summed.

    ``local(is_partial, *arrays)`` gives a list, which must be unrounded if it is a partial sum.
    """
    work = SharedWork.cheapest("sum", operands, results[0])

    def on_shard(*arrays: Any) -> list[Any]:
        return [work.combine(x)[0].astype(dtype) for x in local(bool(work.partial), *arrays)]

    return Shards(on_shard, [spec_of(work.layout(*x)) for x in operands], spec_of(work.result))


def labelled(avals: Sequence[ShapedArray], labels: Sequence[Sequence[Hashable]]) -> list[Labelled]:
    return list(zip(avals, labels, strict=True))
