"""Finds the bin-sorted points that may reach each tile, and splits dense tiles into subproblems."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import load_offset
from jaxops._kernels.gpu.bins import Bins
from jaxops._kernels.gpu.threads.launch import Zeros, launch_each
from jaxops._kernels.gpu.threads.program import WARP, Buffer, Thread
from jaxops._math.lattice import Lattice, digits


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A batch of grids, cut into tiles with these sides.

    The *candidates* of a tile are the points in the bins from which a tap can reach it. They are a
    few ranges of the sorted list, since bins along the last axis follow each other.
    """

    lattice: Lattice
    batch: int
    sides: tuple[int, ...]
    bins: Bins

    @property
    def counts(self) -> list[int]:
        return [math.ceil(n / side) for n, side in zip(self.lattice.shape, self.sides)]

    @property
    def count(self) -> int:
        return self.batch * math.prod(self.counts)

    def _bins_along(self, axis: int, tile: Any, xp: Any = jnp) -> tuple[Any, Any, Any]:
        """A tile's first bin, its count of bins from there, and the count that wrap around."""
        size, side = self.lattice.shape[axis], self.bins.sides[axis]
        top = xp.minimum((tile + 1) * self.sides[axis], size) + (self.lattice.taps - 1)
        first, within = tile * self.sides[axis] // side, xp.minimum(top, self.lattice.reach(axis))
        wrapped = xp.minimum((top - within + (side - 1)) // side, first)
        return first, (within + (side - 1)) // side - first, wrapped

    @property
    def _range_counts(self) -> list[int]:
        """The most bins of a tile along each leading axis, and then its ranges along the last."""
        counts = []
        for axis, tiles in enumerate(self.counts[:-1]):
            # Only the tiles at the end differ from the first ones.
            near = self.lattice.taps + self.bins.sides[axis]
            some = np.clip(np.r_[:near, tiles - near : tiles], 0, tiles - 1)
            counts.append(int(np.max(sum(self._bins_along(axis, some, np)[1:]))))
        return [*counts, 1 + (self.lattice.mode == "wrap")]

    @property
    def ranges(self) -> int:
        """The most ranges of a tile."""
        return math.prod(self._range_counts)

    @property
    def overlap(self) -> int:
        """The most tiles of which a point is a candidate."""

        def along(size: int, side: int, bin_side: int, tiles: int) -> int:
            is_ragged = self.lattice.mode == "wrap" and size % side > 0
            spanned = math.ceil(bin_side / side) + math.ceil((self.lattice.taps - 1) / side)
            return min(tiles, spanned + is_ragged)

        return math.prod(map(along, self.lattice.shape, self.sides, self.bins.sides, self.counts))

    def range_of(self, starts: Buffer, tile: Array, number: Array) -> tuple[Array, Array]:
        """The start and the length of one of a tile's ranges. Unused ranges are empty."""
        key, *own = digits(tile, self.counts)
        spare, *steps = digits(number, self._range_counts)
        exists = spare == 0
        for axis, (index, step, bins) in enumerate(zip(own, steps, self.bins.counts(self.lattice))):
            first, ahead, wrapped = self._bins_along(axis, index)
            if axis < self.lattice.rank - 1:
                exists &= step < ahead + wrapped
                key = key * bins + jnp.where(step < ahead, first + step, step - ahead)
            else:
                key = key * bins + jnp.where(step == 0, first, 0)
                length = jnp.where(step == 0, ahead, wrapped)
        start, stop = (load_offset(starts, jnp.where(exists, at, 0)) for at in (key, key + length))
        return start, stop - start

    def extra_pieces(self, starts: Array, points: int, longest: int) -> Array | None:
        """Splits each tile's candidates into subproblems of `longest`, and lists all but the first.

        A row holds the tile, the subproblem's number, the tile's count of rows, and this row's
        index among them. The rows of one tile are adjacent, and unused rows are zeros. The result
        is None if no tile can have more than `longest` candidates.
        """
        if points <= longest:
            return None

        def work(thread: Thread, tile: Array, starts: Buffer, rows: Buffer, used: Buffer) -> None:
            total = thread.loop(
                self.ranges, lambda k, total: total + self.range_of(starts, tile, k)[1], tile * 0
            )

            def claim() -> None:
                extra = (total - 1) // longest
                first = used.atomic_add(0, extra).astype(tile.dtype)
                thread.loop(
                    extra, lambda k, _: rows.store(4 * (first + k), [tile, k + 1, extra, k]), None
                )

            thread.when(total > longest, claim)

        most = points * self.overlap // longest
        empty = [Zeros((most, 4), np.uint32), Zeros((1,), np.uint32)]
        return launch_each("share_tiles", self.count, work, starts, empty)[0]


def running_sum(thread: Thread, x: Array, lanes: int = WARP) -> Array:
    """The sum of `x` over this thread and those before it in its warp, for the first `lanes`."""
    for distance in (2**level for level in range((lanes - 1).bit_length())):
        earlier = thread.shuffle(x, (thread.lane - distance) % WARP)
        x = jnp.where(thread.lane >= distance, x + earlier, x)
    return x


class Candidates:
    """The candidates of one tile as one list, for a warp. Each thread holds one of the ranges."""

    def __init__(self, thread: Thread, tiles: Tiles, starts: Buffer, tile: Array) -> None:
        self._thread, self._ranges = thread, 2 ** (tiles.ranges - 1).bit_length()
        start, length = tiles.range_of(starts, tile, thread.lane)
        self._ends = running_sum(thread, length, self._ranges)
        self._shifts = start + length - self._ends
        self.count = thread.shuffle(self._ends, thread.lane * 0 + (self._ranges - 1))

    def __getitem__(self, number: Array) -> Array:
        """A candidate's position in the sorted list. The whole warp must call this together."""
        owner = number * 0
        for stride in (self._ranges >> k for k in range(1, self._ranges.bit_length())):
            end = self._thread.shuffle(self._ends, owner + (stride - 1))
            owner = jnp.where(end <= number, owner + stride, owner)
        return number + self._thread.shuffle(self._shifts, owner)
