"""Locates points in a grid, a vector at a time, and sorts them by tile, for the CPU's kernels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.sort import Order, Sort, Sorted
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import (
    Buffer,
    Phase,
    divide,
    each,
    in_vectors,
    local,
    loop,
    shares,
)
from jaxops._math.indexing import Resolver
from jaxops._math.lattice import Lattice, Place

BLOCK, LANES = 128, 16
"""The points in a block, which is located before it is used, and the points in a vector."""
_AHEAD = 16
"""How many points ahead the coordinates of a sorted list are prefetched."""


def counted_loop(count: Any, step: Callable[[Any, Any], Any], carry: Any) -> Any:
    """The `lattice.Loop` of a CPU kernel."""
    count = count if isinstance(count, int) else count.astype(np.int64)
    return loop(np.int64(0), count, step, carry)


class Points:
    """Reads ``(batch, count, rank)`` points inside a task, in their own order or a sorted one."""

    def __init__(
        self, lattice: Lattice, parts: Sequence[Buffer], dtype: np.dtype, order: Sorted | None
    ) -> None:
        self._lattice, self._parts, self._dtype, self._order = lattice, parts, dtype, order
        faults, rank = parts[0].faults, lattice.rank
        self._copies = [local(BLOCK * rank, part.dtype, faults) for part in parts]
        self._numbers = local(BLOCK, np.int64, faults)
        self._places = [
            Place(local(BLOCK, np.int32, faults), local(BLOCK, dtype, faults))  # type: ignore[arg-type]
            for _ in range(rank)
        ]
        for copy in self._copies:
            copy.fill(0, copy.size, 0)

    def _copy(self, first: Any, count: Any, prefetch: Callable[[Array], object]) -> None:
        """Brings a block's coordinates to the stack, where a last vector may reach past them."""
        rank, order = self._lattice.rank, self._order

        def copy(at: Any, k: Any, length: int) -> None:
            for part, own in zip(self._parts, self._copies):
                own.store(k, part.load(at, length))

        if order is None:
            return in_vectors(0, count * rank, LANES, lambda k, n: copy(first * rank + k, k, n))

        def gather(k: Array) -> None:
            number = order.entry(first + k)
            later = order.entry(lax.min(first + k + _AHEAD, order.length - 1))
            for part in self._parts:
                part.prefetch(later * rank)
            prefetch(number)
            self._numbers.store(k, number)
            copy(number * rank, k * rank, rank)

        each(0, count, gather)

    def _locate(self, count: Any) -> None:
        rank = self._lattice.rank

        def locate(k: Array) -> None:
            rows = [own.load(k * rank, LANES * rank).reshape(LANES, rank) for own in self._copies]
            coordinates = ([row[:, axis] for row in rows] for axis in range(rank))
            places = self._lattice.locate(coordinates, self._dtype, counted_loop)
            for buffer, values in zip(jax.tree.leaves(self._places), jax.tree.leaves(places)):
                buffer.store(k, values)

        each(0, count, locate, LANES)

    def places(self, k: Any, lanes: int | None = None) -> list[Place]:
        """The places of one point of the current block, or of a vector of them."""
        return jax.tree.map(lambda buffer: buffer.load(k, lanes), self._places)

    def in_blocks(
        self,
        start: Any,
        stop: Any,
        action: Callable[[Any, Any], object],
        prefetch: Callable[[Array], object] = lambda _: None,
    ) -> None:
        """Locates each block of a range of the list, and then runs ``action(first, count)``.

        In a sorted list, ``prefetch(number)`` first runs for each point of the block.
        """

        def of_block(first: Any) -> None:
            count = lax.min(jnp.int64(stop - first), BLOCK)
            self._copy(first, count, prefetch)
            self._locate(count)
            action(first, count)

        each(start, stop, of_block, BLOCK)

    def each(
        self,
        start: Any,
        stop: Any,
        action: Callable[[Array, list[Place]], object],
        prefetch: Callable[[Array], object],
    ) -> None:
        """Runs ``action(number, places)`` for each point of a range of the list."""

        def of_block(first: Any, count: Any) -> None:
            number = self._numbers.load if self._order else lambda k: first + k
            each(0, count, lambda k: action(number(k), self.places(k)))

        self.in_blocks(start, stop, of_block, prefetch)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Cuts the values of `Place.last` along each axis into `counts` nearly equal ranges.

    Points are sorted by their tile, and then by which of its `slices` along the first axis they lie
    in, which keeps the cells that they touch in the L1 cache.
    """

    counts: tuple[int, ...]
    slices: int = 1

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def start(self, lattice: Lattice, axis: int, tile: Any) -> Any:
        """The least `Place.last` of a tile."""
        count = self.counts[axis]
        return divide(tile * lattice.reach(axis) + (count - 1), count)[0]

    def resolver(self, batch: int) -> Resolver:
        return Resolver(batch * self.count * self.slices)

    def key(self, lattice: Lattice, batch: int, member: Array, places: Sequence[Place]) -> Array:
        """The sort key of each point. A point that misses the grid sorts after all others."""

        def share(axis: int, count: int) -> Array:
            reach = lattice.reach(axis)
            word = np.dtype(np.uint32 if reach * count < 2**32 else np.uint64).type
            return lax.div(places[axis].last.astype(word) * word(count), word(reach)).astype("i4")

        tile, own = divide(share(0, self.counts[0] * self.slices), self.slices)
        key = member * self.counts[0] + tile
        for axis, count in list(enumerate(self.counts))[1:]:
            key = key * count + share(axis, count)
        key = key * self.slices + own
        for axis, (last, _) in enumerate(places if lattice.mode == "fill" else ()):
            key = jnp.where(lattice.is_reached(axis, last), key, self.resolver(batch).size)
        return key

    def sort(self, target: Target, lattice: Lattice, parts: Sequence[Array], dtype: Any) -> Order:
        """Sorts the points by tile. Calls with the same points and tiles share the sort."""
        batch, count, _ = parts[0].shape
        kind, resolve = jax.ShapeDtypeStruct((batch * count,), np.int32), self.resolver(batch)
        [keys] = launch(target, _find_keys, list(parts), [kind], self, lattice, np.dtype(dtype))
        return Sort.of(keys.size, resolve.size)(target, keys, resolve)


def _find_keys(
    _: Processor, tiles: Tiles, lattice: Lattice, dtype: np.dtype, parts: list[Buffer], keys: Buffer
) -> list[Phase]:
    batch, count = parts[0].shape[:2]

    def work(start: Any, stop: Any) -> None:
        points, found = Points(lattice, parts, dtype, None), local(BLOCK, np.int32, keys.faults)

        def of_block(first: Any, length: Any) -> None:
            def of_vector(k: Array) -> None:
                numbers = jnp.int32(first + k) + np.arange(LANES, dtype=np.int32)
                member = divide(numbers, count)[0] if batch > 1 else numbers * 0
                found.store(k, tiles.key(lattice, batch, member, points.places(k, LANES)))

            each(0, length, of_vector, LANES)
            in_vectors(0, length, LANES, lambda k, n: keys.store(first + k, found.load(k, n)))

        points.in_blocks(start, stop, of_block)

    return [shares(keys.size, 2**14, work, BLOCK)]
