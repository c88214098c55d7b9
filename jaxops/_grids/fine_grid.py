"""Chooses the oversampled (fine) grid of a non-uniform FFT, and its spreading kernel."""

import itertools
import math

import numpy as np
from jax import export

from jaxops._core.target import Target
from jaxops._grids.fourier import Transform
from jaxops._grids.spectrum import Modes
from jaxops._math.window import narrowest, with_least_degree

LEAST_EPS = {np.dtype(np.complex64): 1e-6, np.dtype(np.complex128): 1e-14}

_OVERSAMPLINGS = (2.0, 1.75, 1.6, 1.5, 1.4, 1.25)
_FEW_MODES = 64
"""A short axis gets a fine grid of four times its length, up to this length.

The error at the highest modes is several times the average, and on a short axis they weigh much.
"""
_FEW_TERMS = 1024
"""With fewer points or modes the error varies much from one source to the next."""


def fine_size(size: int, oversampling: float = 2) -> int:
    """An even length with no prime factor above 5, which suits an FFT."""
    least = max(math.ceil(size * oversampling), min(4 * size, _FEW_MODES), 2)
    powers = itertools.product(range(least.bit_length()), repeat=2)
    odd = (3**a * 5**b for a, b in powers if 3**a * 5**b < 2 * least)
    return min(n << max(1, (-(-least // n) - 1).bit_length()) for n in odd)


def _cost(target: Target, count: int, taps: int, fine: tuple[int, ...]) -> float:
    """The estimated time of a transform, in units of the time for one row of a point's taps."""
    cell = 3.5 if target.platform in ("cuda", "rocm") else 5
    return count * taps ** (len(fine) - 1) * max(taps / 8, 1) + cell * math.prod(fine)


def choose(target: Target, modes: Modes, count: int, dtype: np.dtype) -> Transform:
    """The quickest transform for `count` points. A coarser fine grid needs a wider kernel.

    The errors of the axes are independent. Of the promised ``2 * eps``, aliasing may take `eps` and
    rounding half of that. The rest is a margin for random variation, which is largest where the
    points are clustered.
    """
    shape, eps = modes.shape, min(modes.eps, 0.03)
    is_large = not export.is_symbolic_dim(count) and min(count, math.prod(shape)) >= _FEW_TERMS
    error, options = eps * (1 if is_large else 0.5) / math.sqrt(len(shape)), []
    for oversampling in _OVERSAMPLINGS if is_large else [2.0]:
        window = narrowest(error, oversampling)
        rounding = np.finfo(dtype).eps * window.gain ** len(shape)
        if oversampling == 2 or (window.error <= error and rounding <= eps / 2):
            options.append((window, tuple(fine_size(size, oversampling) for size in shape)))
    if is_large:
        options.sort(key=lambda option: _cost(target, count, option[0].stencil.taps, option[1]))
    window, fine = options[0]
    is_pruned = target.platform in ("cuda", "rocm") and math.prod(fine) >= 2**22
    return Transform(
        modes, with_least_degree(window, min(error, 1.3 * window.error)), fine, is_pruned
    )
