"""Deterministic spreading on a GPU: adds each point's value to nearby cells, without atomics.

A warp holds one tile of the grid in its registers. Its threads take a nearby point each, and write
that point's weights along each axis of the tile into a *record* in shared memory. The whole warp
then adds those points one after another, and at the end it writes the tile once.

A tile with many points is split into subproblems, called *pieces*, with one warp each. A last
kernel adds their partial tiles in float64.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import Channels, load_offset, load_vectors, store_run
from jaxops._kernels.gpu.bins import Binned, Bins
from jaxops._kernels.gpu.threads.launch import launch_tree, real_view
from jaxops._kernels.gpu.threads.program import VECTOR_BYTES, WARP, Buffer, Thread
from jaxops._kernels.gpu.tiles import Candidates, Tiles, running_sum
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order, Place, digits
from jaxops._math.reductions import pairwise

_IN_FLIGHT = 8
"""Partial tiles that a thread loads before it adds the first."""


@dataclasses.dataclass(frozen=True)
class Spreading:
    """The configuration of the kernels.

    Attributes:
        lanes: how the threads of a warp are laid out along the axes.
        cells: how many cells a thread holds along each axis.
        channels: how many real numbers of each cell it holds.
        bins: the bins that the points are sorted by.
        longest: the size of a subproblem, which is the most candidate points that one warp takes.
    """

    lanes: tuple[int, ...]
    cells: tuple[int, ...]
    channels: int
    bins: Bins
    longest: int

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(map(operator.mul, self.lanes, self.cells))

    def record(self, dtype: np.dtype) -> list[int]:
        """The offsets in a point's record: of each axis's weights, of its values, and of its end.

        A record is an odd number of vectors long, so that a warp's stores have no bank conflicts.
        """
        vector = VECTOR_BYTES // dtype.itemsize
        lengths = (math.ceil(n / vector) for n in (*self.sides, self.channels))
        *starts, end = itertools.accumulate(lengths, initial=0)
        return [vector * at for at in (*starts, end | 1)]


@dataclasses.dataclass(frozen=True)
class _Warp:
    """A warp and its tile, whose first cell is `corner`. `records` is its shared memory."""

    thread: Thread
    spreading: Spreading
    lattice: Lattice
    corner: Sequence[Array]
    records: Buffer
    dtype: np.dtype

    @functools.cached_property
    def own(self) -> list[Array]:
        """This thread's first cell in the tile."""
        lanes = digits(self.thread.lane, self.spreading.lanes)[1:]
        return list(map(operator.mul, lanes, self.spreading.cells))

    def is_reached(self, places: Sequence[Place]) -> Array:
        def along(axis: int) -> Array:
            ahead = places[axis].last - self.corner[axis].astype(np.int32)
            if self.lattice.mode == "wrap":
                ahead = jnp.where(ahead < 0, ahead + self.lattice.shape[axis], ahead)
            return ahead.astype(np.uint32) < self.spreading.sides[axis] + self.lattice.taps - 1

        return functools.reduce(operator.and_, map(along, range(len(places))))

    def write_record(
        self, slot: Array, places: Sequence[Place], order: Order, values: list[Array]
    ) -> None:
        *starts, values_start, length = self.spreading.record(self.dtype)
        first, lattice, zero = slot * length, self.lattice, jnp.zeros((), self.dtype)
        padding = [zero] * (-len(values) % (VECTOR_BYTES // self.dtype.itemsize))
        store_run(self.records, first, [zero] * values_start + values + padding, self.dtype)
        for axis, (start, (last, fraction)) in enumerate(zip(starts, places)):
            taps_meet = lattice.mode == "clip" or lattice.shape[axis] < lattice.taps

            def put(at: Array, weight: Array, taps_meet: bool = taps_meet) -> None:
                self.records.store(at, [weight + self.records.load(at)[0] if taps_meet else weight])

            for tap, weight in enumerate(lattice.stencil.weights(fraction, order[axis])):
                index, counts = lattice.cell(axis, last, tap)
                at = index.astype(slot.dtype) - self.corner[axis]
                is_own = at < self.spreading.sides[axis]
                is_own = is_own if counts is None else is_own & counts
                self.thread.when(is_own, functools.partial(put, first + start + at, weight))

    def add_record(self, is_finite: bool, slot: Array, sums: list[Array]) -> list[Array]:
        """The sums with one more point, in the order of this thread's cells and then channels."""
        *starts, values_start, length = self.spreading.record(self.dtype)
        first, channels = slot * length, self.spreading.channels
        padded = channels + channels % 2 * (channels > 1)
        terms = load_vectors(self.records, first + values_start, padded, length, self.dtype)
        terms, counts = terms[:channels], [jnp.bool_(True)] * channels
        for start, own, cells in reversed(list(zip(starts, self.own, self.spreading.cells))):
            weights = load_vectors(self.records, first + start + own, cells, cells, self.dtype)
            terms = [weight * term for weight in weights for term in terms]
            if not is_finite:
                counts = [(weight != 0) & count for weight in weights for count in counts]
        if not is_finite:
            terms = [jnp.where(count, term, 0) for count, term in zip(counts, terms)]
        return list(map(operator.add, sums, terms))

    def add_points(
        self, is_reached: Array, places: list[Place], order: Order, values: list[Array], zeros: Any
    ) -> list[Array]:
        """The sums of up to one point from each thread."""
        thread = self.thread
        # A product with a zero weight would turn an infinity or a NaN into NaN over the whole tile,
        # so such points go to the other end of the records, and take a slower loop.
        probe = pairwise(operator.add, [x * 0 for x in (*values, *(p.fraction for p in places))])
        is_finite = probe == 0
        ticket = jnp.where(is_finite, np.uint32(1), np.uint32(2**16))
        tickets = running_sum(thread, jnp.where(is_reached, ticket, 0))
        total = thread.shuffle(tickets, thread.lane * 0 + (WARP - 1))
        slot = jnp.where(is_finite, (tickets & 0xFFFF) - 1, WARP - (tickets >> 16))
        slot = slot.astype(thread.lane.dtype)
        thread.barrier()
        thread.when(is_reached, lambda: self.write_record(slot, places, order, values))
        thread.barrier()
        sums = thread.loop(total & 0xFFFF, functools.partial(self.add_record, True), zeros)
        return thread.loop(total >> 16, lambda k, x: self.add_record(False, WARP - 1 - k, x), sums)


def _offset_in_grid(
    lattice: Lattice, batch: Array, corner: Sequence[Array], cell: Sequence[Any]
) -> tuple[Array, Array]:
    """The number of a tile's cell in the batch of grids, and whether there is such a cell."""
    number, exists = batch, batch == batch
    for size, index in zip(lattice.shape, map(operator.add, corner, cell)):
        number, exists = number * size + index, exists & (index < size)
    return number, exists


def _corner_of(tiles: Tiles, tile: Array) -> tuple[Array, list[Array]]:
    batch, *own = digits(tile, tiles.counts)
    return batch, list(map(operator.mul, own, tiles.sides))


def _spread_tiles(
    spreading: Spreading,
    tiles: Tiles,
    order: Order,
    values: Array,
    points: Binned,
    pieces: Array | None,
) -> list[Array]:
    """Returns the grid with each tile's first subproblem, and the partial tiles of the others."""
    lattice, stored, sides = tiles.lattice, real_view(values.dtype), spreading.sides
    working, extra = working_dtype(stored), 0 if pieces is None else len(pieces)
    channels = Channels(values.shape[-1] * (1 + (values.dtype.kind == "c")), spreading.channels)
    cells = list(np.ndindex(spreading.cells))

    def of_piece(thread: Thread, operands: Any, buffers: Any, tile: Array, piece: Array) -> None:
        number, group = thread.block // channels.groups, thread.block % channels.groups
        (batch, corner), binned = _corner_of(tiles, tile), operands[1]
        warp = _Warp(thread, spreading, lattice, corner, buffers[-1], working)
        candidates, own = Candidates(thread, tiles, binned.starts, tile), warp.own
        first, read = piece * spreading.longest, channels.loader(operands[0], group, stored)
        count = jnp.minimum(candidates.count - first, spreading.longest)
        zeros = [jnp.zeros((), working)] * (len(cells) * channels.length)

        def step(k: Array, sums: list[Array]) -> list[Array]:
            mine = k * WARP + thread.lane
            at = candidates[first + jnp.minimum(mine, count - 1)]
            places, origin = binned.places(at), load_offset(binned.origins, at)
            is_reached = (mine < count) & warp.is_reached(places)
            row = jnp.where(is_reached, origin * channels.width, 0)
            terms = [x.astype(working) for x in read(row)]
            # Each step's points form a partial sum first, which bounds the rounding error.
            added = warp.add_points(is_reached, places, order, terms, zeros)
            return list(map(operator.add, sums, added))

        sums = thread.loop((count + (WARP - 1)) // WARP, step, zeros)

        def store(buffer: Buffer, k: int, cell_number: Array) -> None:
            own_sums = sums[k * channels.length :][: channels.length]
            channels.store(thread, buffer, cell_number * channels.width, group, own_sums, working)

        def write_grid() -> None:
            for k, cell in enumerate(cells):
                at, exists = _offset_in_grid(lattice, batch, corner, list(map(jnp.add, own, cell)))
                thread.when(exists, functools.partial(store, buffers[0], k, at))

        def write_piece() -> None:
            for k, cell in enumerate(cells):
                at = number
                for side, index, step in zip(sides, own, cell):
                    at = at * side + index + step
                store(buffers[1], k, at)

        thread.when(piece == 0, write_grid)
        if extra:
            thread.when(piece > 0, write_piece)

    def body(thread: Thread, operands: Any, *buffers: Buffer) -> None:
        number = thread.block // channels.groups
        if not extra:
            return of_piece(thread, operands, buffers, number, number * 0)
        # The extra subproblems of dense tiles are the longest tasks, so they start first.
        row = operands[2].load(4 * jnp.minimum(number, extra - 1), 2)
        is_extra, (tile, piece) = number < extra, (x.astype(number.dtype) for x in row)
        tile, piece = jnp.where(is_extra, tile, number - extra), jnp.where(is_extra, piece, 0)
        thread.when(
            ~is_extra | (piece > 0), lambda: of_piece(thread, operands, buffers, tile, piece)
        )

    shapes = [(tiles.batch, *lattice.shape), *([(extra, *sides)] if extra else [])]
    dtype = working_dtype(values.dtype)
    results = [jax.ShapeDtypeStruct((*shape, values.shape[-1]), dtype) for shape in shapes]
    shared = [jax.ShapeDtypeStruct((WARP * spreading.record(working)[-1],), working)]
    blocks = (extra + tiles.count) * channels.groups
    return launch_tree("spread", blocks, body, (values, points, pieces), results, shared, WARP)


def _add_pieces(tiles: Tiles, pieces: Array, grid: Array, partial_tiles: Array) -> Array:
    """Adds the partial tiles to the grid. The thread blocks of a tile split its elements."""
    width = grid.shape[-1] * (1 + (grid.dtype.kind == "c"))
    length = math.prod(tiles.sides) * width

    def body(thread: Thread, operands: Any, result: Buffer) -> None:
        row = operands[0].load(4 * thread.block, 4)
        tile, piece, extra, earlier = (x.astype(thread.block.dtype) for x in row)
        batch, corner = _corner_of(tiles, tile)

        def add_element(element: Array, at: Array) -> None:
            def step(k: Array, total: Array) -> Array:
                numbers = [k * _IN_FLIGHT + j for j in range(_IN_FLIGHT)]
                slots = [thread.block - earlier + jnp.minimum(n, extra - 1) for n in numbers]
                loaded = [operands[1].load(slot * length + element)[0] for slot in slots]
                terms = [jnp.where(n < extra, x, 0) for n, x in zip(numbers, loaded)]
                return total + pairwise(operator.add, terms).astype(np.float64)

            steps, first = (extra + (_IN_FLIGHT - 1)) // _IN_FLIGHT, result.load(at)[0]
            result.store(at, [thread.loop(steps, step, first.astype(np.float64))])

        def take(k: Array, _: None) -> None:
            element = (k * extra + earlier) * WARP + thread.lane
            beyond, *cell, column = digits(element, (*tiles.sides, width))
            at, exists = _offset_in_grid(tiles.lattice, batch, corner, cell)
            thread.when(exists & (beyond == 0), lambda: add_element(element, at * width + column))

        turns = (math.ceil(length / WARP) + extra - 1) // jnp.maximum(extra, 1)
        thread.loop(jnp.where(piece > 0, turns, 0), take, None)

    operands = pieces, partial_tiles
    return launch_tree("add_pieces", len(pieces), body, operands, [grid], threads=WARP)[0]


def spread(
    spreading: Spreading, lattice: Lattice, order: Order, values: Array, parts: Sequence[Array]
) -> Array:
    """The grids, in float32 or wider, from ``(batch, count, channels)`` values and their points."""
    batch, count, _ = values.shape
    tiles = Tiles(lattice, batch, spreading.sides, spreading.bins)
    points = spreading.bins.sort(lattice, parts, working_dtype(real_view(values.dtype)))
    pieces = tiles.extra_pieces(points.starts, batch * count, spreading.longest)
    results = _spread_tiles(spreading, tiles, order, values, points, pieces)
    return results[0] if pieces is None else _add_pieces(tiles, pieces, *results)
