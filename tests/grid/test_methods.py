"""The kernels on generated problems, with small configs and checks on every access."""

import dataclasses
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from cases import ON_CPU, assert_close, draw
from cases.grid_oracles import KERNELS, MODES, interpolated, painted
from compositions import FACTOR, SEED, pick
from cpu.processors import AARCH64, assert_compiles_for, cpu_target, runnable
from jaxops._core.settings import tracing_settings
from jaxops._core.target import Target
from jaxops._grids import choice, methods
from jaxops._kernels.cpu import interpolate as cpu_interpolate
from jaxops._kernels.cpu import spread as cpu_spread
from jaxops._kernels.cpu.points import Tiles
from jaxops._kernels.gpu import interpolate as gpu_interpolate
from jaxops._kernels.gpu import spread as gpu_spread
from jaxops._kernels.gpu.bins import Bins
from jaxops._math.lattice import Lattice
from jaxops._math.stencils import STENCILS
from processes import run_python

TOLERANCES = {"bfloat16": 4e-3, "float32": 2e-6, "complex64": 2e-6, "float64": 1e-13}
only_on_cpu = pytest.mark.skipif(not ON_CPU, reason="These are a CPU's kernels.")


def draw_problem(rng, number):
    """Most points crowd around one place, which may be an edge, and a few are far away."""
    rank, mode = 1 + number % 3, MODES[number // 3 % 3]
    longest = [0, 300, 45, 20][rank]
    shape = tuple(int(pick(rng, [1, 3, *rng.integers(8, longest, 6)])) for _ in range(rank))
    lattice = Lattice(shape, STENCILS[pick(rng, KERNELS)], mode)
    batch, count = pick(rng, [1, 1, 2]), pick(rng, [1, 70, 300, 500])
    dtype = jnp.dtype(pick(rng, ["float32", "float32", *TOLERANCES]))
    problem = methods.Problem(lattice, batch, count, pick(rng, [1, 1, 2, 3, 4, 11, 37]), dtype)
    points = rng.uniform(-3, np.add(shape, 2), (batch, count, rank))
    crowd = pick(rng, [0, np.divide(shape, 2), shape]) + rng.normal(size=points.shape)
    points = np.where(rng.random((batch, count, 1)) < 0.6, crowd, points)
    points *= np.where(rng.random(points.shape) < 0.02, pick(rng, [1e3, 1e12]), 1)
    orders = {tuple(map(int, rng.integers(0, 2, rank) * k)) for k in (0, 1)}
    return problem, points.astype("f4"), sorted(orders)


def run(target, function, *arrays):
    with tracing_settings(target):
        return jax.tree.map(np.asarray, jax.jit(function)(*arrays))


def check_reading(rng, target, method, problem, points, orders):
    lattice, dtype = problem.lattice, problem.dtype
    grid = draw(rng, (problem.batch, *lattice.shape, problem.channels), dtype)
    fill = draw(rng, (problem.batch, problem.channels), np.promote_types(dtype, "f4"))
    fill = fill if lattice.mode == "fill" else None

    def read(grid, points, fill):
        return methods.interpolate(target, method, lattice, orders, grid, [points], fill, dtype)

    fills = [0] * len(grid) if fill is None else fill
    for order, actual in zip(orders, run(target, read, grid, points, fill)):
        expected = [
            interpolated(
                own.astype(np.promote_types(dtype, "f8")),
                x,
                lattice.stencil.name,
                lattice.mode,
                value,
                order,
            )
            for own, x, value in zip(grid, points, fills)
        ]
        assert_close(actual, np.array(expected), TOLERANCES[dtype.name])


def check_spreading(rng, target, method, problem, points, orders):
    lattice, dtype, order = problem.lattice, problem.dtype, orders[-1]
    values = draw(rng, (problem.batch, problem.count, problem.channels), dtype)

    def paint(values, points):
        return methods.spread(target, method, lattice, [order], [values], [points])

    expected = [
        painted(
            own.astype(np.promote_types(dtype, "f8")),
            x,
            lattice.shape,
            lattice.stencil.name,
            lattice.mode,
            order,
        )
        for own, x in zip(values, points)
    ]
    tolerance = TOLERANCES[np.promote_types(dtype, "f4").name]
    assert_close(run(target, paint, values, points), np.array(expected), tolerance)


@only_on_cpu
@pytest.mark.parametrize("number", range(9 * FACTOR))
def test_cpu_kernels(number):
    """The problems take turns on code for this processor, for plain x86-64 and for AVX2."""
    rng = np.random.default_rng([SEED, number])
    names = ["host", "x86-64", "host", "avx2"] if platform.machine() == "x86_64" else ["host"]
    target, drawn = cpu_target(runnable(names[number % len(names)])), draw_problem(rng, number)
    lattice = drawn[0].lattice
    most = (lattice.reach(k) // max(lattice.taps - 1, 1) // 2 * 2 for k in range(lattice.rank))
    tiles = Tiles(tuple(max(1, min(n, pick(rng, [2, 6, 98]))) for n in most), pick(rng, [1, 3]))
    reading = cpu_interpolate.Reading(150, pick(rng, [None, tiles]), pick(rng, [4, 64]))
    check_reading(rng, target, reading, *drawn)
    if lattice.taps**lattice.rank * drawn[0].width <= 32:
        check_reading(rng, target, cpu_interpolate.Reading(150, across_points=True), *drawn)
    tiles = pick(rng, [tiles, tiles, Tiles((1,) * lattice.rank)])
    channels = choice.spreading(drawn[0], "llvm").channels
    check_spreading(rng, target, cpu_spread.Spreading(tiles, channels, 16, tasks=3), *drawn)


@pytest.mark.parametrize("number", range(9 * FACTOR * (1 if ON_CPU else 4)))
def test_gpu_kernels(number):
    rng = np.random.default_rng([SEED, number, 1])
    target, drawn = Target(jax.default_backend(), x64=True), draw_problem(rng, number)
    lattice, chosen = drawn[0].lattice, choice.spreading(drawn[0], "pallas")
    bins = Bins(tuple(pick(rng, [8, 8, 16]) for _ in lattice.shape))
    lanes, own = pick(rng, [1, 8]), pick(rng, [None, bins])
    reading = gpu_interpolate.Reading(pick(rng, [1, 2, 4]), lanes, own, pick(rng, [4, 49]))
    check_reading(rng, target, reading, *drawn)
    assert isinstance(chosen, gpu_spread.Spreading)
    tiled = dataclasses.replace(chosen, bins=pick(rng, [bins, chosen.bins]), longest=32)
    check_spreading(rng, target, tiled, *drawn)
    if number % 4 == 0:
        check_spreading(rng, target, methods.Atomics(), *drawn)


def test_the_tiles_of_a_cpu_never_overlap_within_a_colour(rng):
    for _ in range(300):
        rank, taps = rng.integers(1, 4), rng.integers(1, 17)
        shape = tuple(int(2 ** rng.uniform(0, 24 / rank)) for _ in range(rank))
        stencil = dataclasses.replace(STENCILS["linear"], polynomials=((1.0,),) * taps)
        lattice = Lattice(shape, stencil, pick(rng, MODES))
        sizes = (int(2 ** rng.uniform(0, most)) for most in (3, 24, 7))
        method = choice.spreading(methods.Problem(lattice, *sizes, np.dtype("c8")), "llvm")
        for axis, count in enumerate(method.tiles.counts):
            assert count == 1 or (count % 2 == 0 and lattice.reach(axis) // count >= taps - 1)


@only_on_cpu
def test_the_cpu_kernels_compile_for_aarch64():
    def gradient(grid, points):
        return jax.grad(lambda *xs: jaxops.interpolate(*xs, mode="wrap").sum(), (0, 1))(
            grid, points
        )

    specs = jax.ShapeDtypeStruct((50, 50), "f2"), jax.ShapeDtypeStruct((5000, 2), "f4")
    assert_compiles_for(AARCH64, gradient, *specs)


SMALL_STACK = """
import threading
import jax, jaxops, numpy as np

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)
zeros = np.zeros(9)
transform = jax.jit(lambda c: jaxops.nufft1((13,) * 3, c, zeros, zeros, zeros, eps=1e-14))
compiled, results = transform.lower(zeros).compile(), []
threading.stack_size(2**19)
thread = threading.Thread(target=lambda: results.append(np.asarray(compiled(zeros + 1))))
thread.start(), thread.join()
np.testing.assert_allclose(results[0], 9, rtol=1e-13)
"""


@only_on_cpu
def test_the_widest_kernel_runs_on_a_small_stack(tmp_path):
    run_python(SMALL_STACK, tmp_path)
