"""Deterministic spreading on a CPU: adds the value of each point to the grid cells around it.

The points are sorted by tile. A task sums one tile's points into a *patch* of float64, which is the
tile with a margin (halo) for the taps, and then adds the patch to the grid. The patches of
neighbouring tiles overlap, so the tiles are coloured like a chessboard, and one colour runs at a
time.

A tile with many points would unbalance the tasks. So the sorted list is also cut into subproblems
of equal length, called *pieces*. An earlier phase computes a patch for each piece that lies wholly
in one tile.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.points import Points, Tiles, counted_loop
from jaxops._kernels.cpu.sort import Sorted
from jaxops._kernels.cpu.stencil_rows import padded, row_weights, tap_weights
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import (
    Buffer,
    Phase,
    branch,
    divide,
    each,
    in_vectors,
    local,
    shares,
    when,
)
from jaxops._kernels.taps import Axis, Walk
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order, Place, digits

_SUMS = np.dtype(np.float64)
_LANES = 8
STACK_BYTES = 2**18
"""The largest patch on the stack. A larger one follows the pieces' patches in scratch memory."""


@dataclasses.dataclass(frozen=True)
class Spreading:
    """The configuration of the kernel.

    Attributes:
        tiles: along each axis there is one, or an even number that are no shorter than the margin.
        channels: how many real numbers of each cell a patch holds.
        piece: the number of points in a subproblem.
        tasks: the most tasks of one colour.
    """

    tiles: Tiles
    channels: int
    piece: int
    tasks: int = 256

    def sides(self, lattice: Lattice) -> list[int]:
        """The side lengths of a patch."""
        counts = enumerate(self.tiles.counts)
        return [math.ceil(lattice.reach(k) / count) + lattice.taps - 1 for k, count in counts]

    def length(self, lattice: Lattice) -> int:
        """The numbers in a patch, with room for a last row that is padded."""
        return (math.prod(self.sides(lattice)) * self.channels + 2 * _LANES) // _LANES * _LANES

    def fits_stack(self, lattice: Lattice) -> bool:
        return self.length(lattice) * _SUMS.itemsize <= STACK_BYTES


class _Patch:
    """The float64 accumulator for one tile and its margin, for the channels from `column` on."""

    def __init__(
        self, spreading: Spreading, lattice: Lattice, tile: Any, column: Any, sums: Buffer
    ) -> None:
        self.lattice, self.column, self.sums = lattice, column, sums
        self.channels, sides = spreading.channels, spreading.sides(lattice)
        self.strides = [math.prod(sides[k + 1 :]) * self.channels for k in range(lattice.rank)]
        self.member, *own = digits(tile, spreading.tiles.counts, divide)
        self.starts, self.stops = (
            [spreading.tiles.start(lattice, axis, index + k) for axis, index in enumerate(own)]
            for k in (0, 1)
        )
        sums.fill(0, sums.size, 0)

    def add_point(self, order: Order, values: Buffer, number: Array, places: list[Place]) -> None:
        lattice, taps, channels = self.lattice, self.lattice.taps, self.channels
        places = [place._replace(fraction=place.fraction.astype(_SUMS)) for place in places]
        own = values.load(number * values.shape[-1] + self.column, channels).astype(_SUMS)
        row = lax.broadcast_in_dim(own, (taps, channels), [1]).reshape(-1)
        row *= row_weights(lattice, places[-1], order[-1], channels)
        if spare := padded(row.size, _SUMS) - row.size:
            row = lax.concatenate([row, np.zeros(spare, _SUMS)], 0)

        def axis_of(axis: int) -> Axis:
            weights = tap_weights(lattice, axis, places[axis], [order])
            return Axis(lambda tap: (tap * self.strides[axis], None), weights)

        def add(offset: Array, weight: Array | None, _: None) -> None:
            terms = row if weight is None else weight * row
            self.sums.store(offset, self.sums.load(offset, row.size) + terms)

        ends = zip(places, self.starts, self.strides)
        corner = sum(
            (place.last.astype(np.int64) - start) * stride for place, start, stride in ends
        )
        Walk(counted_loop, 16).each(list(map(axis_of, range(lattice.rank - 1))), add, corner)

    def _add_to(self, grid: Buffer, offset: Any, at: Any, length: int) -> None:
        grid.store(
            offset, grid.load(offset, length) + self.sums.load(at, length).astype(grid.dtype)
        )

    def add_to_grid(self, grid: Buffer) -> None:
        lattice, width, margin = self.lattice, grid.shape[-1], self.lattice.taps - 1

        def of_cells(axis: int, start: Any, stop: Any, cell: Any, at: Any) -> None:
            """A cell is indexed by the `Place.last` of a point whose first tap is that cell."""

            def of_cell(last: Array) -> None:
                index, counts = lattice.cell(axis, jnp.int32(last), 0)
                if lattice.mode == "wrap":  # The margin lies beyond any point's last tap.
                    index = lax.rem(index, np.int32(lattice.shape[axis]))
                own = at + (last - self.starts[axis]) * self.strides[axis]
                deeper = functools.partial(
                    of_axis, axis + 1, cell * lattice.shape[axis] + index, own
                )
                when(True if counts is None else counts, deeper)

            each(start, stop, of_cell)

        def of_axis(axis: int, cell: Any, at: Any) -> None:
            if axis == lattice.rank:
                return self._add_to(grid, cell * width + self.column, at, self.channels)
            start, stop = jnp.int64(self.starts[axis]), jnp.int64(self.stops[axis] + margin)
            if axis < lattice.rank - 1 or self.channels < width:
                return of_cells(axis, start, stop, cell, at)
            # The cells that need no boundary handling are contiguous in memory.
            low, high = lax.max(start, margin), lax.min(stop, lattice.shape[axis] + margin)
            first, own = (cell * lattice.shape[axis] - margin) * width, at - start * width
            of_cells(axis, start, low, cell, at)
            in_vectors(
                low * width,
                high * width,
                _LANES,
                lambda k, n: self._add_to(grid, first + k, own + k, n),
            )
            of_cells(axis, high, stop, cell, at)

        of_axis(0, jnp.int64(self.member), 0)


class _Unsorted:
    """Replaces `Sorted` when each grid is a single tile, so that its points need no sort."""

    def __init__(self, count: int) -> None:
        self._count = count

    def row(self, at: Any) -> Any:
        return divide(at, self._count)[0]

    def first_of(self, row: Any) -> Any:
        return row * self._count


def _kernel(
    _: Processor,
    spreading: Spreading,
    lattice: Lattice,
    order: Order,
    operands: Any,
    grid: Buffer,
    pieces: Buffer,
) -> list[Phase]:
    (values, parts, sorting), tiles, piece = operands, spreading.tiles, spreading.piece
    (batch, count, width), length = values.shape, spreading.length(lattice)
    groups, whole_pieces = width // spreading.channels, batch * count // piece
    colours = [min(own, 2) for own in tiles.counts]
    of_a_colour = [batch, *(own // step for own, step in zip(tiles.counts, colours)), groups]
    tasks = min(math.prod(of_a_colour), spreading.tasks)

    def stored(number: Any) -> Buffer:
        address = pieces.address + number * length * _SUMS.itemsize
        return dataclasses.replace(pieces, address=address, shape=(length,))

    def listed() -> Any:
        return Sorted(sorting, tiles.resolver(batch)) if sorting else _Unsorted(count)

    def adder(entries: Any) -> Callable[[_Patch, Any, Any], None]:
        points = Points(lattice, parts, grid.dtype, entries if sorting else None)

        def add(patch: _Patch, start: Any, stop: Any) -> None:
            def add_point(number: Array, places: list[Place]) -> None:
                # A sort leaves out the points that miss the grid.
                checked = [] if sorting or lattice.mode != "fill" else enumerate(places)
                reached = (lattice.is_reached(axis, place.last) for axis, place in checked)
                is_reached = functools.reduce(operator.and_, reached, True)
                when(is_reached, lambda: patch.add_point(order, values, number, places))

            points.each(start, stop, add_point, lambda k: values.prefetch(k * width + patch.column))

        return add

    def of_piece(task: Any) -> None:
        entries, (number, group) = listed(), divide(task, groups)
        start = jnp.int64(number * piece)
        tile, last = (divide(entries.row(at), tiles.slices)[0] for at in (start, start + piece - 1))

        def work() -> None:
            patch = _Patch(spreading, lattice, tile, group * spreading.channels, stored(task))
            adder(entries)(patch, start, start + piece)

        when((tile == last) & (tile < batch * tiles.count), work)

    def of_tiles(task: Any) -> None:
        entries, (colour, own) = listed(), divide(jnp.int64(task), tasks)
        add_points, is_stored = adder(entries), not spreading.fits_stack(lattice)
        sums = (
            stored(whole_pieces * groups + own) if is_stored else local(length, _SUMS, grid.faults)
        )

        def of_tile(item: Array) -> None:
            _, tile, *indices, group = digits(item, of_a_colour, divide)
            for index, offset, step, size in zip(
                indices, digits(colour, colours, divide)[1:], colours, tiles.counts
            ):
                tile = tile * size + index * step + offset
            start, stop = (entries.first_of((tile + k) * tiles.slices) for k in (0, 1))
            first, end = divide(start + (piece - 1), piece)[0], divide(stop, piece)[0]
            # The tile's points before `head` and from `tail` on belong to no whole piece.
            head, tail = branch(
                first < end, lambda: (first * piece, end * piece), lambda: (stop, stop)
            )

            def add_piece(number: Array) -> None:
                at = (number * groups + group) * length
                each(
                    0,
                    length,
                    lambda k: sums.store(k, sums.load(k, _LANES) + pieces.load(at + k, _LANES)),
                    _LANES,
                )

            def work() -> None:
                patch = _Patch(spreading, lattice, tile, group * spreading.channels, sums)
                each(
                    0,
                    2,
                    lambda k: add_points(
                        patch, lax.select(k == 0, start, tail), lax.select(k == 0, head, stop)
                    ),
                )
                each(first, end, add_piece)
                patch.add_to_grid(grid)

            when(start < stop, work)

        low, high = (divide((own + k) * math.prod(of_a_colour), tasks)[0] for k in (0, 1))
        each(low, high, of_tile)

    return [
        shares(grid.size, 2**16, lambda start, stop: grid.fill(start, stop, 0), 1024),
        *([Phase(whole_pieces * groups, of_piece)] if whole_pieces else []),
        Phase(math.prod(colours) * tasks, of_tiles, math.prod(colours)),
    ]


def spread(
    target: Target,
    spreading: Spreading,
    lattice: Lattice,
    order: Order,
    values: Array,
    parts: Sequence[Array],
) -> Array:
    """The grids, in float32 or wider, from ``(batch, count, channels)`` values and their points."""
    (batch, count, channels), working = values.shape, working_dtype(values.dtype)
    group = spreading.channels // (1 + (working.kind == "c"))
    values = jnp.pad(values, [(0, 0), (0, 0), (0, -channels % group)])
    tiles, real = spreading.tiles, np.finfo(working).dtype
    sorting = tiles.sort(target, lattice, parts, real) if tiles.count * tiles.slices > 1 else None
    groups = values.shape[-1] // group
    tasks = (
        1 if spreading.fits_stack(lattice) else min(spreading.tasks, batch * tiles.count * groups)
    )
    patches = batch * count // spreading.piece * groups + tasks
    results = [
        jax.ShapeDtypeStruct((batch, *lattice.shape, values.shape[-1]), working),
        jax.ShapeDtypeStruct((patches, spreading.length(lattice)), _SUMS),
    ]
    operands = values, list(parts), sorting
    return launch(target, _kernel, operands, results, spreading, lattice, order)[0][..., :channels]
