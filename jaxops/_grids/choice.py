"""The heuristics that choose the method and its parameters for interpolation and spreading.

Every threshold of that choice is here.
"""

import functools
import itertools
import math
import operator

from jaxops._grids.methods import Atomics, InLax, Problem, Reading, Spreading
from jaxops._kernels.cpu import interpolate as cpu_interpolate
from jaxops._kernels.cpu import spread as cpu_spread
from jaxops._kernels.cpu.points import Tiles as CpuTiles
from jaxops._kernels.gpu import interpolate as gpu_interpolate
from jaxops._kernels.gpu import spread as gpu_spread
from jaxops._kernels.gpu.bins import Bins
from jaxops._kernels.gpu.threads.program import WARP
from jaxops._kernels.gpu.tiles import Tiles as GpuTiles


def reading(problem: Problem, route: str) -> Reading:
    """The method of interpolation on the route "xla", "llvm" or "pallas"."""
    if route == "xla":
        return InLax()
    return _cpu_reading(problem) if route == "llvm" else _gpu_reading(problem)


def spreading(problem: Problem, route: str) -> Spreading:
    """The method of spreading on the route "xla", "llvm" or "pallas"."""
    if route == "xla":
        return InLax(problem.deterministic)
    if route == "llvm":
        return _cpu_spreading(problem)
    if not problem.deterministic and _taps(problem) <= _MOST_ATOMICS:
        return Atomics()
    return _gpu_spreading(problem)


def _taps(problem: Problem) -> int:
    return problem.lattice.taps**problem.lattice.rank


# On a CPU.

_PATCH_BYTES = {1: 2**15, 2: 2**16, 3: cpu_spread.STACK_BYTES}
"""For each rank, the size of a patch, which is a tile with its margin (halo).

In a small cube the margin would outweigh the tile.
"""
_TASK_TERMS = 2**17
"""About how many multiply-adds repay the cost of starting a task."""
_CPU_CACHED_BYTES = 2**21


def _cpu_channels(problem: Problem) -> int:
    """How many real channels one patch holds. A row of taps with them should fit the registers."""
    lattice, step = problem.lattice, problem.width // problem.channels
    least_cells = (3 * lattice.taps) ** lattice.rank
    most = (
        max(1, min(48 // lattice.taps, cpu_spread.STACK_BYTES // 8 // least_cells) // step) * step
    )
    if problem.width <= most:
        return problem.width
    return 2 ** (most.bit_length() - 1)


def _cpu_tiles(problem: Problem) -> CpuTiles:
    """Halves the longest side until a patch is small, and there are tiles for many threads."""
    lattice, margin = problem.lattice, problem.lattice.taps - 1
    reaches = [lattice.reach(axis) for axis in range(lattice.rank)]
    cell_bytes, counts = 8 * _cpu_channels(problem), [1] * lattice.rank
    wanted = min(problem.count * _cost_on_cpu(problem) // _TASK_TERMS, 32 * 2**lattice.rank)
    whole = math.prod(reach + margin for reach in reaches)
    if whole * cell_bytes < cpu_spread.STACK_BYTES and (wanted < 4 or problem.count >= 16 * whole):
        # One tile needs no sort, and its subproblems give the threads enough tasks.
        return CpuTiles(tuple(counts))
    # An isolated point costs a whole patch, and an empty tile as much as 100 cells of a patch.
    if whole > 400 * problem.count:
        wanted = max(wanted, problem.batch * math.isqrt(problem.count * whole // 100))
    while True:
        sides = [math.ceil(reach / count) for reach, count in zip(reaches, counts)]
        size = math.prod(side + margin for side in sides) * cell_bytes
        is_small = size < _PATCH_BYTES[lattice.rank]
        least = max(2 * margin, 8) if is_small else max(margin, 1)
        finer = [min(2 * n, reach // least // 2 * 2) for reach, n in zip(reaches, counts)]
        free = [axis for axis in range(lattice.rank) if finer[axis] > counts[axis]]
        if not free or (is_small and math.prod(counts) * problem.batch >= wanted):
            slices = max(1, sides[0] // 2) if size > 2**16 else 1
            return CpuTiles(tuple(counts), slices)
        axis = max(free, key=sides.__getitem__)
        counts[axis] = finer[axis]


def _cost_on_cpu(problem: Problem) -> int:
    """A point's cost in multiply-adds. Locating the point takes about as long as 32 of them."""
    return 32 + _taps(problem) * problem.width


def _cpu_reading(problem: Problem) -> cpu_interpolate.Reading:
    is_sorted = problem.grid_bytes > _CPU_CACHED_BYTES and _taps(problem) > 16
    share = max(math.ceil(_TASK_TERMS / _cost_on_cpu(problem)), problem.points // 1024)
    if _taps(problem) * problem.width <= 4:
        return cpu_interpolate.Reading(share, across_points=True)
    return cpu_interpolate.Reading(share, _cpu_tiles(problem) if is_sorted else None)


def _cpu_spreading(problem: Problem) -> cpu_spread.Spreading:
    method = cpu_spread.Spreading(_cpu_tiles(problem), _cpu_channels(problem), 0)
    # `piece` is the number of points in a subproblem. Up to 256 subproblems store a patch each, and
    # handling that patch should take little of a subproblem's time.
    cells, groups = math.prod(method.sides(problem.lattice)), problem.width // method.channels
    piece = max(8 * cells // _taps(problem), problem.points * groups // 256, 512)
    piece = (
        max(piece, 2 * cells, _TASK_TERMS // _cost_on_cpu(problem))
        if method.tiles.count == 1
        else piece
    )
    tasks = method.tasks if method.fits_stack(problem.lattice) else 32
    return cpu_spread.Spreading(method.tiles, method.channels, piece, tasks)


# On a GPU.

_MOST_ATOMICS = 9
"""The most taps per point that are spread by atomics.

With 16 taps, the gradient of an image warp took a third longer by atomics than in a fixed order.
"""
_GPU_CACHED_BYTES = 2**24
_SUM_BYTES = 128
"""The most bytes of registers for a thread's accumulators."""

_LAYOUTS: dict[int, list[tuple]] = {
    1: [((32,), (1,))],
    2: [((4, 8), (4, 2)), ((4, 8), (2, 2)), ((4, 8), (2, 1))],
    3: [((1, 4, 8), (8, 2, 1)), ((1, 4, 8), (4, 2, 1)), ((1, 4, 8), (4, 1, 1))],
}
"""For each rank, the ways to lay a warp over a tile: its threads on each axis, and their cells."""
_BINS: dict[int, list[tuple]] = {
    1: [(8,), (16,), (32,)],
    2: [(2, 2), (4, 2), (4, 4), (8, 2), (8, 8), (8, 16), (16, 16)],
    3: [(2, 2, 2), (4, 4, 1), (4, 4, 2), (4, 4, 8), (8, 8, 2), (8, 8, 8)],
}


def _gpu_reading(problem: Problem) -> gpu_interpolate.Reading:
    lattice, width = problem.lattice, problem.width
    channels = width if width <= 3 else math.gcd(width, 16 // problem.real.itemsize)
    is_sorted = problem.grid_bytes > _GPU_CACHED_BYTES and _taps(problem) > 16
    is_sorted &= problem.points >= 2**19
    # Threads that share a point were twice as fast in three dimensions. On a line, or with sorted
    # points on a plane, neighbouring threads read neighbouring cells anyway.
    is_shared = lattice.taps > 4 and width <= 4 and lattice.rank > 1 + is_sorted
    lanes = 2 ** (lattice.taps - 1).bit_length() if is_shared else 1
    # Interpolation uses the bins of its adjoint, spreading, so that the two share one sort.
    bins = _gpu_spreading(problem).bins if is_sorted else None
    return gpu_interpolate.Reading(channels, lanes, bins)


def _picoseconds(problem: Problem, tiles: GpuTiles, sums: int, groups: int) -> float:
    """The time of spreading on an H200, for each point, as fitted to a dozen timings.

    Each warp tests its candidates, which are the points in nearby bins, and adds those that reach
    its tile. A thread has `sums` accumulators.
    """
    lattice, bins = problem.lattice, tiles.bins
    margin, count = lattice.taps - 1, problem.batch * math.prod(bins.counts(lattice))
    visits = math.prod(1 + margin / side for side in tiles.sides)
    candidates = math.prod(
        (max(side, own) + margin + -margin % min(side, own)) / side
        for side, own in zip(tiles.sides, bins.sides)
    )
    adding = candidates * (7 + lattice.taps * lattice.rank * 0.8) + visits * (10 + 2 * sums)
    # XLA's radix sort takes twice as long beyond 16 bits.
    sorting = 18 * (count + (lattice.mode == "fill") > 2**16) + 15 * count / problem.points
    starting = 600 * 4.0 ** (lattice.rank - 2) * tiles.count / problem.points
    return groups * (adding + starting) + sorting


@functools.lru_cache(maxsize=256)
def _gpu_spreading(problem: Problem) -> gpu_spread.Spreading:
    lattice, width, options = problem.lattice, problem.width, []
    for (lanes, cells), channels, sides in itertools.product(
        _LAYOUTS[lattice.rank], sorted({min(width, 2**k) for k in range(6)}), _BINS[lattice.rank]
    ):
        sums = math.prod(cells) * channels
        tiles = GpuTiles(
            lattice, problem.batch, tuple(map(operator.mul, lanes, cells)), Bins(sides)
        )
        if sums * problem.real.itemsize <= _SUM_BYTES and tiles.ranges <= WARP:
            cost = _picoseconds(problem, tiles, sums, math.ceil(width / channels))
            options.append((cost, tiles, (lanes, cells, channels, tiles.bins)))
    _, tiles, fields = min(options, key=operator.itemgetter(0))
    # The partial tiles take at most twice the memory of the values, or else a few megabytes.
    longest = max(1024, tiles.overlap * math.prod(tiles.sides) // 2)
    longest = max(128, min(problem.points * tiles.overlap // 4096, longest))
    return gpu_spread.Spreading(*fields, longest + -longest % WARP)
