"""A direct non-uniform Fourier sum on a CPU, one small tile of its phase matrix at a time.

A vector holds several frequencies for one point, or, where the frequencies are few, several points
for one frequency. A tile passes through three short loops, which reduce its phases modulo one turn,
take their cos and sin, and multiply those by each channel's coefficients. The tile stays in the L1
cache meanwhile.

Each tile takes the cheapest method that is exact for its own phases. Where splitting the
frequencies gives too few tasks, the points are split as well, and a second pass adds the partial
sums in order.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.fourier_blocking import Blocking, Problem, choose
from jaxops._kernels.cpu.fourier_staging import (
    Coordinates,
    Matrix,
    Range,
    number_types,
    stage_coefficients,
)
from jaxops._kernels.cpu.tasks.launch import launch, prepare
from jaxops._kernels.cpu.tasks.program import (
    Buffer,
    Phase,
    branch,
    divide,
    each,
    in_vectors,
    local,
    loop,
    shares,
    when,
)
from jaxops._math import dot_turns
from jaxops._math.dot_turns import Parts, Steps
from jaxops._math.fourier_sum import carried
from jaxops._math.pins import unpinned

_UNROLLED_DIMENSIONS = 4


class _Operands(NamedTuple):
    c: Any
    x: Sequence[Any]
    freq: Sequence[Any]


class _Methods(NamedTuple):
    """`cheap` serves the phases that `has_room` accepts, and `general` all others."""

    cheap: Steps | None
    general: Steps


def _sum_of_lanes(x: Array) -> Array:
    """A tree of sums, from a vector whose length is a power of two to one of length 1."""
    while (half := len(x) // 2) > 0:
        x = lax.add(lax.slice(x, [0], [half]), lax.slice(x, [half], [2 * half]))
    return x


def _find_turns(x: Coordinates, freq: Coordinates, first: Any, turns: Buffer) -> None:
    """Computes the reduced phases of the tile that starts at frequency `first`."""
    method, lanes = x.method, x.own.lanes * freq.own.lanes

    def step(point: Any) -> None:
        def add_group(group: Any, total: Array) -> Array:
            for k in range(x.group):
                dimension = group * x.group + k
                total = method.add(total, x.load(dimension, point), freq.load(dimension, first))
            return total

        word = method.turns(loop(0, x.groups, add_group, np.full(lanes, method.start)))
        turns.store(point * freq.own.lanes, word >> 8 * (word.itemsize - turns.dtype.itemsize))

    each(0, x.own.count, step, x.own.lanes)


class _Block:
    """The sums of some channels at some frequencies, over one range of points."""

    def __init__(
        self, blocking: Blocking, methods: _Methods, operands: _Operands, number: Any
    ) -> None:
        self.blocking, self.methods, (self.c, self.x, freq) = blocking, methods, operands
        channels, frequencies = self.c.shape[1], freq[0].shape[2]
        number, self.split = divide(number, blocking.splits)
        number, column = divide(number, math.ceil(frequencies / blocking.frequencies))
        self.member, row = divide(number, math.ceil(channels / blocking.channels))
        self.channels = Range(row, blocking.channels, channels)
        self.first_row = self.member * channels + self.channels.first
        lanes = 1 if blocking.across_points else blocking.lanes
        self.own = Range(column, blocking.frequencies, frequencies, lanes)
        self.general = Coordinates(methods.general, freq, self.member, self.own)
        if methods.cheap:
            self.cheap = Coordinates(methods.cheap, freq, self.member, self.own)
            self.largest = self.cheap.fill_and_bound()
        # Alternate rows have the real and the imaginary parts. `lost` has their rounding errors.
        self.sums = self._matrix(2 * blocking.channels, self.own.width)
        self.lost = self._matrix(2 * blocking.channels, self.own.width)
        for matrix in self.sums, self.lost:
            matrix.buffer.fill(0, matrix.buffer.size, 0)

    def _matrix(self, rows: int, width: int) -> Matrix:
        return Matrix.of(rows, width, self.c.dtype, self.c.faults)

    def _add(self, row: Any, first: Any, part: Array) -> None:
        total, lost = (matrix.load(row, first, part.size) for matrix in (self.sums, self.lost))
        for matrix, value in zip((self.sums, self.lost), carried(total, part + lost, unpinned)):
            matrix.store(row, first, value)

    def _fill_general(self, x: Coordinates) -> None:
        """Loads the operands for the general method, and puts NaN in the sums that must have it.

        A reduced phase is an integer, so it cannot carry the NaN from a coordinate that is not
        finite.
        """

        def is_bad(parts: Parts) -> Array:
            return functools.reduce(lax.bitwise_or, (part - part != 0 for part in parts))

        def spoil(at: Any, freq: Parts, _: None) -> None:
            bad = is_bad(freq) | has_bad_point
            nan = jnp.where(bad, np.nan, 0).astype(self.c.dtype)
            rows = 2 * self.channels.count
            when(bad.any(), lambda: each(0, rows, lambda row: self._add(row, at, nan)))

        has_bad_point = x.fill(lambda _, x, bad: bad | is_bad(x), np.zeros(x.own.step, bool)).any()
        self.general.fill(spoil, None)

    def _turns_of(self, points: Range, turns: Buffer) -> Any:
        """Loads the points. Returns a function that reduces a tile's phases, given its start."""
        general = Coordinates(self.methods.general, self.x, self.member, points)
        fits: Any = False
        if self.methods.cheap:
            cheap = Coordinates(self.methods.cheap, self.x, self.member, points)
            largest = dot_turns.largest_product(cheap.fill_and_bound(), self.largest)
            dimensions = cheap.groups * cheap.group
            fits = dot_turns.has_room(dimensions * largest, dimensions)
        branch(fits, lambda: None, lambda: self._fill_general(general))
        return lambda first: branch(
            fits,
            lambda: _find_turns(cheap, self.cheap, first, turns),
            lambda: _find_turns(general, self.general, first, turns),
        )

    def add_points(self, number: Any) -> None:
        """Adds the terms of one tile's points."""
        blocking, lanes, spread = self.blocking, self.blocking.lanes, self.own.lanes
        points = Range(number, blocking.points, self.x[0].shape[2], lanes // spread)
        waves = self._matrix(2, blocking.points * spread)
        turns = local(waves.width, f"i{self.c.dtype.itemsize}", self.c.faults)
        find_turns = self._turns_of(points, turns)
        c = stage_coefficients(self.c, self.first_row, self.channels, blocking.channels, points)

        def find_waves(at: Any) -> None:
            for k, wave in enumerate(dot_turns.cos_and_sin_together(turns.load(at, lanes))):
                waves.store(k, at, wave)

        def add_products(first: Any, channel: Any) -> None:
            def step(point: Any, sums: Any) -> Any:
                cos, sin = (waves.load(k, point * spread, lanes) for k in range(2))
                real, imag = (c.load(2 * channel + k, point, points.lanes) for k in range(2))
                return sums[0] + real * cos - imag * sin, sums[1] + imag * cos + real * sin

            zeros = np.zeros(lanes, self.c.dtype)
            for k, part in enumerate(loop(0, points.count, step, (zeros, zeros), points.lanes)):
                part = _sum_of_lanes(part) if blocking.across_points else part
                self._add(2 * channel + k, first, part)

        def tile(first: Any) -> None:
            find_turns(first)
            each(0, points.padded * spread, find_waves, lanes)
            each(0, self.channels.count, functools.partial(add_products, first))

        each(0, self.own.count, tile, spread)

    def store(self, result: Buffer) -> None:
        """Writes the sums to a complex array of the shape ``(splits, batch, channels, M)``."""
        own, first_row = self.own, self.split * math.prod(self.c.shape[:2]) + self.first_row

        def step(channel: Any, at: Any, count: int) -> None:
            parts = [
                self.sums.load(row, at, count) + self.lost.load(row, at, count)
                for row in (2 * channel, 2 * channel + 1)
            ]
            start = (first_row + channel) * own.total + own.first
            result.store(2 * (start + at), jnp.stack(parts, axis=1))

        def of_channel(channel: Any) -> None:
            in_vectors(0, own.count, own.step, functools.partial(step, channel))

        each(0, self.channels.count, of_channel)


def _add_splits(partial: Buffer, result: Buffer) -> Phase:
    splits = partial.shape[0]

    def add(at: Any, count: int) -> None:
        def step(split: Any, sums: Any) -> Any:
            return carried(
                sums[0], sums[1] + partial.load(split * result.size + at, count), unpinned
            )

        result.store(at, lax.add(*loop(0, splits, step, (np.zeros(count, result.dtype),) * 2)))

    return shares(result.size, 2**14 // splits, lambda a, b: in_vectors(a, b, 16, add), 16)


def _kernel(
    _: Processor, blocking: Blocking, methods: _Methods, operands: _Operands, *results: Buffer
) -> list[Phase]:
    """The results are the partial sums, if the points are split, and the sums."""
    (batch, channels, _), frequencies = operands.c.shape, operands.freq[0].shape[2]
    tiles = math.ceil(operands.x[0].shape[2] / blocking.points)
    blocks = batch * math.ceil(channels / blocking.channels) * blocking.splits
    blocks *= math.ceil(frequencies / blocking.frequencies)

    def of_block(number: Any) -> None:
        block = _Block(blocking, methods, operands, number)
        own = Range(block.split, math.ceil(tiles / blocking.splits), tiles)
        each(own.first, own.first + own.count, block.add_points)
        block.store(results[0])

    first = shares(blocks, blocks // blocking.tasks, lambda a, b: each(a, b, of_block))
    return [first, _add_splits(*results)] if blocking.splits > 1 else [first]


def fourier_sum(target: Target, c: Array, x: Parts, freq: Parts) -> Array:
    """What `_math.fourier_sum` computes."""
    (batch, channels, points), (_, frequencies, dimensions) = c.shape, freq[0].shape
    real = np.finfo(c.dtype).dtype
    cheap = dot_turns.steps_in_float64(dimensions) if real == np.float32 else None
    methods = _Methods(cheap, dot_turns.steps_of_any(x, freq, real))

    def coordinate_bytes(parts: Parts) -> int:
        dtypes = tuple(part.dtype for part in parts)
        return sum(t.itemsize for way in methods if way for t in number_types(way, dtypes))

    def grouped(parts: Parts) -> Parts:
        is_short = dimensions <= _UNROLLED_DIMENSIONS
        return [part[:, None] if is_short else part.swapaxes(1, 2)[..., None] for part in parts]

    size = max(map(coordinate_bytes, (x, freq)))
    problem = Problem(batch, channels, points, frequencies, dimensions, real.itemsize, size)
    blocking = choose(problem, target.processor or prepare())
    shape = batch, channels, frequencies
    shapes = [(blocking.splits, *shape), shape] if blocking.splits > 1 else [shape]
    results = [jax.ShapeDtypeStruct(shape, c.dtype) for shape in shapes]
    operands = _Operands(c, grouped(x), grouped(freq))
    return launch(target, _kernel, operands, results, blocking, methods)[-1]
