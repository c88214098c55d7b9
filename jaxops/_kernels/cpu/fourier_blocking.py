"""Chooses the cache blocking of the CPU's Fourier sum, from the shapes and not the core count."""

import math
from typing import Any, NamedTuple

from jaxops._core.target import Processor

MOST_DIMENSIONS = 256
"""The limit exists because all the coordinates of a point are kept on the stack."""

_ROW_BYTES = 2**16
"""The stack memory for a block's frequencies, and again for a tile's points."""
_TILE_BYTES = 2**13
"""The size of a tile's cosines. With its sines and its phases, they fit a cache of 32 KiB."""
_SUM_BYTES = 2**13
"""The size of the real parts of a block's sums. Its coefficients may take twice that."""
_CHAIN = 64
"""The most terms that are added sequentially without compensation."""
_CHANNELS, _FREQUENCIES, _POINTS = 32, 256, 512
"""The most of each in a block or a tile. That is enough to amortise the work that they share."""
_TASK_WORK = 2**18
"""The least work for a task, in operations on one lane. With AVX2 it took 5 µs."""
_TASKS = 8, 128
"""The fewest and most tasks. Less work stays on one thread, and more tasks balance no better."""


class Problem(NamedTuple):
    """The sizes of a sum.

    Attributes:
        itemsize: the size in bytes of the real part of a result.
        coordinate_bytes: the stack memory for one coordinate of a point or a frequency.
    """

    batch: int
    channels: int
    points: int
    frequencies: int
    dimensions: int
    itemsize: int
    coordinate_bytes: int


class Blocking(NamedTuple):
    """A block is some channels at some frequencies, summed over a range of points, tile by tile.

    Attributes:
        lanes: the length of a vector, a power of two.
        across_points: whether a vector holds points, and not frequencies.
        points: how many a tile has.
        frequencies: how many a block has. They share the loading of each point.
        channels: how many a block has. They share each cos and sin.
        splits: into how many ranges the points are split, each with partial sums of its own.
        tasks: how many tasks share the blocks.
    """

    lanes: int
    across_points: bool
    points: int
    frequencies: int
    channels: int
    splits: int
    tasks: int


def power_of_two(count: int) -> int:
    """The least power of two that is not below `count`."""
    return 1 << (count - 1).bit_length()


def _even(count: int, most: int, multiple: int = 1) -> Any:
    """A size for equal blocks, a multiple of `multiple` that is at most `most` if possible."""
    blocks = math.ceil(count / (max(most // multiple, 1) * multiple))
    return math.ceil(count / blocks / multiple) * multiple


def choose(problem: Problem, processor: Processor) -> Blocking:
    """The blocking of a problem."""
    batch, channels, points, frequencies, dimensions, itemsize, _ = problem
    rows = _ROW_BYTES // (problem.coordinate_bytes * dimensions)
    # Four registers for each part of a sum keep two multipliers busy.
    full = min(min(processor.register_bytes // 4, 256) // itemsize, power_of_two(rows + 1) // 2)

    def lanes_for(count: int) -> int:
        return min(full, power_of_two(count))

    # Vectorising over points needs a horizontal sum for each tile, which costs about one more step.
    steps_across_points = frequencies * (math.ceil(points / full) + math.ceil(points / _POINTS))
    across_points = steps_across_points < points * math.ceil(frequencies / full)
    own_channels = _even(channels, _CHANNELS)
    sums = _SUM_BYTES // (itemsize * own_channels)
    if across_points:
        lanes = lanes_for(points)
        tile = _even(points, min(_CHAIN * lanes, _POINTS, 2 * sums, rows), lanes)
        block = _even(frequencies, min(sums, _FREQUENCIES, rows))
    else:
        lanes = lanes_for(frequencies)
        tile = _even(points, min(_CHAIN, _TILE_BYTES // (itemsize * lanes), rows))
        block = _even(frequencies, min(sums, _FREQUENCIES, rows), lanes)

    # A term takes about this many operations. float64 has a dearer phase, and half the lanes.
    term = 20 + 2 * dimensions + 4 * channels if itemsize == 4 else 60 * dimensions + 8 * channels
    tasks = batch * points * frequencies * term // _TASK_WORK
    tasks = min(tasks, _TASKS[1]) if tasks >= _TASKS[0] else 1
    blocks = batch * math.ceil(channels / own_channels) * math.ceil(frequencies / block)
    tiles = math.ceil(points / tile)
    splits = math.ceil(tiles / math.ceil(tiles / math.ceil(tasks / blocks)))
    return Blocking(lanes, across_points, tile, block, own_channels, splits, tasks)
