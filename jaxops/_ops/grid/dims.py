"""The dimension numbers of the grid primitives, and how their arrays are sharded."""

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

    A grid is ``(*batch, *shape, *channels)``, where `shape` has `rank` axes. The points are a sum
    of parts, each ``(*batch, *listed, rank)``, so the `listed` axes enumerate the points. The
    values at the points are ``(*batch, *listed, *channels)``, and a fill value is
    ``(*batch, *channels)``.
    """

    batch: int
    listed: int
    rank: int
    channels: int

    def plus(self, kind: str) -> "GridDims":
        """These dimension numbers with one more axis of the given kind."""
        return dataclasses.replace(self, **{kind: getattr(self, kind) + 1})

    def labels(self, array: str) -> list[Hashable]:
        """The sharding labels of a "grid", "points", "values" or "fill". Cells are not sharded."""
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
        """Flattens the batch, the `listed` axes and the channels of a shape to one axis each."""
        batch, rest = math.prod(shape[: self.batch]), shape[self.batch :]
        middle = {"grid": self.rank, "fill": 0}.get(array, self.listed)
        kept = [math.prod(rest[:middle])] if array in ("points", "values") else rest[:middle]
        return batch, *kept, math.prod(rest[middle:])


def result_sharding(operands: Sequence[Labelled], result: Labelled) -> NamedSharding:
    """A result is sharded like the operands. Where they disagree, the last one decides."""
    kept = [(x, [k if k in result[1] else None for k in labels]) for x, labels in operands]
    return Partition(kept[::-1]).sharding(*result)


def summed_shards(
    local: Rule, operands: Sequence[Labelled], results: Sequence[Labelled], dtype: Any
) -> Shards:
    """Runs `local` on each shard's points, and sums over sharded axes that the results lack.

    ``local(is_partial, *arrays)`` returns a list of results. If they are partial sums, it must not
    round them to 16 bits.
    """
    work = SharedWork.cheapest("sum", operands, results[0])

    def on_shard(*arrays: Any) -> list[Any]:
        return [work.combine(x)[0].astype(dtype) for x in local(bool(work.partial), *arrays)]

    return Shards(on_shard, [spec_of(work.layout(*x)) for x in operands], spec_of(work.result))


def labelled(avals: Sequence[ShapedArray], labels: Sequence[Sequence[Hashable]]) -> list[Labelled]:
    return list(zip(avals, labels, strict=True))
