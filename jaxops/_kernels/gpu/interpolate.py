"""The GPU kernel that interpolates a grid at scattered points."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import Channels, load_offset, load_vectors
from jaxops._kernels.gpu.bins import Bins, locate
from jaxops._kernels.gpu.threads.launch import launch_tree, real_view
from jaxops._kernels.gpu.threads.program import LANES, WARP, Buffer, Thread
from jaxops._kernels.taps import Axis, Walk, weights_of
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order, Place, filled
from jaxops._math.stencils import evaluate

_POWERS = 4
"""A row of coefficients is padded to a multiple of this, so that it is read as vectors."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """The configuration of the kernel.

    Attributes:
        channels: how many real numbers of a point a thread computes.
        lanes: 1, or how many threads share a point. Each then takes one tap of the last axis, so
            that their loads coalesce. It is a power of two.
        bins: if given, the points are read in the order of these bins, for cache locality.
        unrolled: the most taps that are unrolled.
    """

    channels: int
    lanes: int = 1
    bins: Bins | None = None
    unrolled: int = 49


class _SharedPoint:
    """The threads that share a point. Each works out the weights of one tap on every axis."""

    def __init__(
        self, thread: Thread, lattice: Lattice, lanes: int, tables: Any, like: Any
    ) -> None:
        self.thread, self.lattice, self.lanes = thread, lattice, lanes
        self.own = thread.lane % lanes
        self.tap = jnp.minimum(self.own, lattice.taps - 1)
        self.coefficients = {}
        for order, table in tables.items():
            length, dtype = like[order].shape[1], like[order].dtype
            row = load_vectors(table, self.tap * length, length, length, dtype)
            self.coefficients[order] = row[: len(lattice.stencil.table(order, dtype))]

    def own_weights(self, axis: int, place: Place, orders: Sequence[Order]) -> dict[int, Array]:
        wanted = sorted({order[axis] for order in orders})
        return {k: evaluate(self.coefficients[k], place.fraction) for k in wanted}

    def weights(self, axis: int, place: Place, orders: Sequence[Order]) -> dict[int, list[Array]]:
        first, taps = self.thread.lane % WARP - self.own, range(self.lattice.taps)
        return {
            order: [self.thread.shuffle(weight, first + tap) for tap in taps]
            for order, weight in self.own_weights(axis, place, orders).items()
        }

    def total(self, x: Array, counts: Array | None) -> Array:
        has_tap = self.own < self.lattice.taps
        x = jnp.where(has_tap if counts is None else has_tap & counts, x, 0)
        for level in range(self.lanes.bit_length() - 1):
            x += self.thread.shuffle(x, (self.thread.lane % WARP) ^ (1 << level))
        return x


def _tables(lattice: Lattice, orders: Sequence[Order], dtype: np.dtype) -> dict[int, Array]:
    tables = {k: lattice.stencil.table(k, dtype).T for order in orders for k in order}
    return {k: jnp.pad(x, [(0, 0), (0, -x.shape[1] % _POWERS)]) for k, x in tables.items()}


def interpolate(
    reading: Reading,
    lattice: Lattice,
    orders: Sequence[Order],
    grid: Array,
    parts: Sequence[Array],
    fill: Array | None,
    dtype: np.dtype,
) -> list[Array]:
    """The ``(batch, count, channels)`` values for each order, from such a grid and points."""
    (batch, count, _), stored, real = parts[0].shape, real_view(grid.dtype), real_view(dtype)
    parts_of_number, working = 1 + (dtype.kind == "c"), working_dtype(stored)
    channels = Channels(grid.shape[-1] * parts_of_number, reading.channels)
    items, lanes = batch * count * channels.groups, reading.lanes
    points: Any = list(parts)
    if reading.bins:
        points = reading.bins.sort(lattice, parts, working)._replace(starts=None)
    tables = _tables(lattice, orders, working) if lanes > 1 else {}

    def body(thread: Thread, operands: Any, *results: Buffer) -> None:
        number = thread.block * (LANES // lanes) + thread.lane // lanes
        item = jnp.minimum(number, items - 1)
        point, group = item // channels.groups, item % channels.groups
        if reading.bins:
            places, point = operands[1].places(point), load_offset(operands[1].origins, point)
        else:
            places = locate(thread, lattice, operands[1], parts, point, working)
        read = channels.loader(operands[0], group, stored)
        zeros, walk = (
            [jnp.zeros((), working)] * channels.length,
            Walk(thread.loop, reading.unrolled),
        )
        first = point // count * (lattice.cells * channels.width) if batch > 1 else point * 0

        def axis_of(axis: int, weights: Any) -> Axis:
            stride = point.dtype.type(lattice.stride(axis) * channels.width)
            return Axis.of(lattice, axis, places[axis].last, stride, weights)

        def load(offset: Array) -> list[Array]:
            return [x.astype(working) for x in read(offset)]

        if lanes == 1:
            axes = [axis_of(k, weights_of(lattice, k, p, orders)) for k, p in enumerate(places)]
            sums = walk.sums(axes, orders, load, zeros, first)
        else:
            shared, last = (
                _SharedPoint(thread, lattice, lanes, operands[3], tables),
                len(places) - 1,
            )
            axes = [axis_of(k, shared.weights(k, places[k], orders)) for k in range(last)]
            offset, counts = axis_of(last, {}).place(shared.tap)
            own = shared.own_weights(last, places[last], orders)
            inner = walk.sums(axes, (o[:-1] for o in orders), load, zeros, first + offset)
            sums = {
                o: [shared.total(own[o[-1]] * x, counts) for x in inner[o[:-1]]] for o in orders
            }

        def write() -> None:
            if fill is not None:
                at, columns = point // count * channels.width, operands[2]
                values = channels.loader(columns, group, working)(at)
                for order, weight in lattice.beyond_edges(places, orders).items():
                    sums[order] = [filled(x, weight, y) for x, y in zip(sums[order], values)]
            for order, result in zip(orders, results):
                channels.store(thread, result, point * channels.width, group, sums[order], real)

        thread.when((number < items) & (thread.lane % lanes == 0), write)

    results = [jax.ShapeDtypeStruct((batch, count, grid.shape[-1]), dtype)] * len(orders)
    blocks = math.ceil(items * lanes / LANES)
    return launch_tree("interpolate", blocks, body, (grid, points, fill, tables), results)
