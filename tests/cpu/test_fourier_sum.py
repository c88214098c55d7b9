"""The CPU's kernel of phasor_sum: its blocks, on each processor."""

import functools
import math

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxops
from cases import draw, widen
from cpu.processors import AARCH64, X86, assert_compiles_for, on_processor
from jaxops._kernels.cpu import fourier_blocking, fourier_sum
from jaxops._kernels.cpu.fourier_blocking import Blocking, Problem

phasor_sum = functools.partial(jaxops.phasor_sum, implementation="llvm")


def assert_right(sums, c, x, freq):
    """A product of two float32 numbers is exact in float64, so each loses its whole turns."""
    turns = (widen(x)[..., None, :] * widen(freq)[..., None, :, :] % 1).sum(-1)
    expected = widen(c) @ np.exp(2j * np.pi * turns)
    limit = 2e-6 if sums.dtype == np.complex64 else 1e-14
    assert np.abs(np.asarray(sums) - expected).max() < limit * math.sqrt(c.shape[-1])


@pytest.mark.parametrize("seed", range(8))
def test_generated_sizes_and_blockings(monkeypatch, seed):
    """No size fills its blocks. One far point and one far frequency need the general method."""
    rng, processor = np.random.default_rng(seed), ["x86-64", "avx2"][seed % 2]
    across_points, dtype = bool(seed & 2), "c16" if seed in (1, 6) else "c8"
    lanes, narrow = 2 ** int(rng.integers(1, 6)), int(rng.integers(2, 20))
    tile, block = (2 * lanes, narrow) if across_points else (narrow, 2 * lanes)
    blocking = Blocking(lanes, across_points, tile, block, channels=2, splits=seed % 3 + 1, tasks=5)
    monkeypatch.setattr(fourier_sum, "choose", lambda *_: blocking)
    points, frequencies = 4 * tile + rng.integers(1, tile), block + rng.integers(1, block)
    x, freq = (draw(rng, (2, n, seed + 1)) * 30 for n in (points, frequencies))
    x[0, -1, -1] = freq[1, 0, 0] = 12345678.0
    c = draw(rng, (2, 3, points), dtype)
    with jax.enable_x64(dtype == "c16"):
        assert_right(on_processor(processor, jax.vmap(phasor_sum))(c, x, freq), c, x, freq)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (33, 1100, 3, 2), (70, 70, 130, 64)], ids=str)
def test_chosen_blockings(rng, shape):
    """The sizes are the channels, the points, the frequencies and the dimensions."""
    c, x, freq = draw(rng, shape[:2], "c8"), *(draw(rng, (n, shape[3])) for n in shape[1:3])
    assert_right(on_processor("host", phasor_sum)(c, x, freq), c, x, freq)


def test_single_waves_are_within_3e_7_and_exact_on_the_axes():
    freq = np.arange(2**16, dtype="f4") / 2**16
    waves = np.asarray(on_processor("host", phasor_sum)(np.ones(1, "f4"), np.ones(1, "f4"), freq))
    assert np.abs(waves - np.exp(2j * np.pi * widen(freq))).max() < 3e-7
    assert waves[:: 2**14].tolist() == [1, 1j, -1, -1j]


@pytest.mark.parametrize("splits", [1, 128])
def test_tiles_and_splits_carry_their_rounding_errors(monkeypatch, splits):
    blocking = Blocking(4, False, points=2, frequencies=4, channels=1, splits=splits, tasks=1)
    monkeypatch.setattr(fourier_sum, "choose", lambda *_: blocking)
    c = np.r_[2**26, 0, np.ones(254)].astype("f4")
    sums = on_processor("host", phasor_sum)(c, np.zeros(256, "f4"), np.ones(4, "f4"))
    np.testing.assert_allclose(sums, 2**26 + 254, rtol=1e-7)


SIZES = st.integers(0, 21).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.builds(
        Problem,
        *[st.integers(1, 40), st.integers(1, 300), SIZES, SIZES],
        st.integers(1, fourier_blocking.MOST_DIMENSIONS),
        st.sampled_from([4, 8]),
        st.sampled_from([16, 24, 56]),
    ),
    st.sampled_from([AARCH64, *X86.values()]),
)
def test_every_blocking_fits_the_stack_and_shares_the_work(problem, processor):
    lanes, across_points, *sizes, channels, splits, tasks = fourier_blocking.choose(
        problem, processor
    )
    points, frequencies = (n + -n % min(16, fourier_blocking.power_of_two(n)) for n in sizes)
    rows = (points + frequencies) * problem.dimensions * problem.coordinate_bytes
    tile = 3 * points * (1 if across_points else lanes)
    numbers = channels * (4 * frequencies + 2 * points) + tile
    assert rows + numbers * problem.itemsize < 3 * 2**17
    assert sizes[not across_points] % lanes == 0
    tiles = math.ceil(problem.points / sizes[0])
    assert (splits - 1) * math.ceil(tiles / splits) < tiles  # No range of points is empty.
    if problem.points * problem.frequencies > 2**19:
        assert tasks >= 16


@pytest.mark.parametrize(
    "processor, dtype", [(AARCH64, "f4"), (AARCH64, "f8"), (X86["avx512"], "f4")], ids=str
)
def test_it_compiles_for_other_processors(processor, dtype):
    specs = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((999,), (999, 2), (99, 2)))
    with jax.enable_x64(True):
        assert_compiles_for(processor, phasor_sum, *specs)
