"""The CPU kernel that interpolates a grid at scattered points."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu import interpolate_across_points
from jaxops._kernels.cpu.points import Points, Tiles, counted_loop
from jaxops._kernels.cpu.rows import Columns
from jaxops._kernels.cpu.sort import Sorted
from jaxops._kernels.cpu.stencil_rows import padded, row_weights, sum_of_taps, tap_weights
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import (
    Buffer,
    Phase,
    branch,
    divide,
    each,
    shares,
)
from jaxops._kernels.taps import Axis, Walk
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order, Place, filled


@dataclasses.dataclass(frozen=True)
class Reading:
    """The configuration of the kernel.

    Attributes:
        share: about how many points a task takes.
        tiles: if given, the points are read in the order of these tiles, for cache locality.
        unrolled: the most loads that are unrolled.
        across_points: whether a vector holds several points, and not one point's taps. That suits
            very few taps and channels. The points are then read in their own order.
    """

    share: int
    tiles: Tiles | None = None
    unrolled: int = 64
    across_points: bool = False


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Interpolates at one point, whose grid starts at the offset `first`."""

    reading: Reading
    lattice: Lattice
    orders: tuple[Order, ...]
    grid: Buffer
    first: Any
    places: list[Place]

    @property
    def width(self) -> int:
        return self.grid.shape[-1]

    @property
    def working(self) -> np.dtype:
        return working_dtype(self.grid.dtype)

    def _axis(self, axis: int) -> Axis:
        lattice, place = self.lattice, self.places[axis]
        stride = np.int64(lattice.stride(axis) * self.width)
        return Axis.of(
            lattice, axis, place.last, stride, tap_weights(lattice, axis, place, self.orders)
        )

    def _sums(self, axes: list[Axis], offset: Any, length: int, unrolled: int) -> dict[Order, Any]:
        return Walk(counted_loop, unrolled).sums(
            axes,
            (order[: len(axes)] for order in self.orders),
            lambda at: [self.grid.load(at, length).astype(self.working)],
            [np.zeros(length, self.working)],
            offset,
        )

    def by_taps(self, length: int, unrolled: int) -> Callable[[Any], list[Array]]:
        """Returns a function that sums `length` channels from a column on, with a load per tap."""
        axes = list(map(self._axis, range(self.lattice.rank)))

        def read(column: Any) -> list[Array]:
            sums = self._sums(axes, self.first + column, length, unrolled)
            return [sums[order][0] for order in self.orders]

        return read

    def by_rows(self) -> list[Array]:
        """All channels of each order. Away from the edges, one load takes the last axis's taps."""
        lattice, width, taps = self.lattice, self.width, self.lattice.taps
        length, last_axis = padded(taps * width, self.working), lattice.rank - 1
        # Wide stencils are often near an edge, and wrapping along the other axes costs them little.
        plain = [last_axis] if lattice.mode == "wrap" and taps > 2 else range(lattice.rank)
        starts = {axis: self.places[axis].last.astype(np.int64) - (taps - 1) for axis in plain}
        spans = [*[taps] * last_axis, math.ceil(length / width)]
        if any(lattice.shape[axis] < spans[axis] for axis in plain):
            return self.by_taps(width, 0)(0)

        def plain_axis(axis: int) -> Axis:
            weights = tap_weights(lattice, axis, self.places[axis], self.orders)
            return Axis(lambda tap: (tap * (lattice.stride(axis) * width), None), weights)

        def inside() -> list[Array]:
            axes = [plain_axis(k) if k in plain else self._axis(k) for k in range(last_axis)]
            corner = sum(start * (lattice.stride(axis) * width) for axis, start in starts.items())
            rows = self._sums(axes, self.first + corner, length, self.reading.unrolled)
            weights = functools.partial(row_weights, lattice, self.places[-1], channels=width)
            terms = (rows[o[:-1]][0][: taps * width] * weights(o[-1]) for o in self.orders)
            return [sum_of_taps(row, width) for row in terms]

        fits = (x.astype(np.uint64) <= lattice.shape[k] - spans[k] for k, x in starts.items())
        is_inside = functools.reduce(operator.and_, fits)
        return branch(is_inside, inside, lambda: self.by_taps(width, 8)(0))


def _kernel(
    processor: Processor,
    reading: Reading,
    lattice: Lattice,
    orders: tuple[Order, ...],
    operands: Any,
    *results: Buffer,
) -> list[Phase]:
    grid, parts, fill, order = operands
    (batch, count, _), width, working = parts[0].shape, grid.shape[-1], working_dtype(grid.dtype)
    most = processor.register_bytes // 4 // working.itemsize
    columns = Columns.of(width, 1, most)

    def of_point(number: Array, places: list[Place]) -> None:
        member = divide(number, count)[0] if batch > 1 else 0
        reader = _Reader(reading, lattice, orders, grid, member * lattice.cells * width, places)

        def write(column: Any, sums: list[Array]) -> None:
            if fill:
                values, weights = fill.load(member * width + column, sums[0].size), outside()
                sums = [filled(x, weights[own], values) for x, own in zip(sums, orders)]
            for result, x in zip(results, sums):
                result.store(number * width + column, x)

        def outside() -> Any:
            rank, taps = range(lattice.rank), lattice.taps
            is_near = [
                (places[k].last < taps - 1) | (places[k].last >= lattice.shape[k]) for k in rank
            ]
            return branch(
                functools.reduce(operator.or_, is_near),
                lambda: lattice.beyond_edges(places, orders),
                lambda: dict.fromkeys(orders, jnp.zeros((), working)),
            )

        if lattice.taps * width <= most:
            return write(0, reader.by_rows())
        read = reader.by_taps(columns.length, reading.unrolled // 4)
        each(0, columns.blocks, lambda k: write(column := columns.block(k)[0], read(column)))

    def prefetch(number: Array) -> None:
        for result in results:
            result.prefetch(number * width)

    def work(start: Any, stop: Any) -> None:
        entries = Sorted(order, reading.tiles.resolver(batch)) if reading.tiles else None
        Points(lattice, parts, working, entries).each(start, stop, of_point, prefetch)

    return [shares(batch * count, reading.share, work)]


def interpolate(
    target: Target,
    reading: Reading,
    lattice: Lattice,
    orders: Sequence[Order],
    grid: Array,
    parts: Sequence[Array],
    fill: Array | None,
    dtype: np.dtype,
) -> list[Array]:
    """The ``(batch, count, channels)`` values for each order, from such a grid and points."""
    real = np.finfo(working_dtype(grid.dtype)).dtype
    order = reading.tiles and reading.tiles.sort(target, lattice, parts, real)
    results = [jax.ShapeDtypeStruct((*parts[0].shape[:2], grid.shape[-1]), dtype)] * len(orders)
    operands = grid, list(parts), fill, order
    if reading.across_points:
        kernel, options = interpolate_across_points.kernel, (reading.share, lattice, tuple(orders))
        return launch(target, kernel, operands[:3], results, *options)
    return launch(target, _kernel, operands, results, reading, lattice, tuple(orders))
