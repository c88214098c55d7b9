"""The spreading kernel of the non-uniform FFTs, and its deconvolution factors.

The kernel is a Kaiser-Bessel window, as a polynomial for each tap. Its width and its degree are the
least whose aliasing error, which is computed here, is within the tolerance.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev, legendre

from jaxops._math.stencils import Stencil

MOST_TAPS = 16

_NODES, _WEIGHTS = legendre.leggauss(32)
_FRACTIONS = (_NODES + 1) / 2


class Window(NamedTuple):
    """A kernel for modes that fill the part ``1 / oversampling`` of a fine grid's spectrum.

    Attributes:
        stencil: its taps.
        correction: a polynomial in the square of a frequency, in cycles per cell. It is the
            reciprocal of the kernel's Fourier transform. The constant coefficient is first.
        error: on one axis, the RMS error of a mode, for the worst place of a point in its cell.
        gain: on one axis, how much the correction magnifies rounding errors in the fine grid.
    """

    oversampling: float
    stencil: Stencil
    correction: tuple[float, ...]
    error: float
    gain: float


def _offsets(taps: int, fractions: np.ndarray) -> np.ndarray:
    """The signed distance from a point to each of its taps."""
    return np.arange(taps)[:, None] - (taps / 2 - 1) - fractions


def _fitted(function: object, degree: int, end: float) -> np.ndarray:
    """The coefficients of a function's interpolant at the Chebyshev points of ``[0, end]``."""
    x = (chebyshev.chebpts1(degree + 1) + 1) * (end / 2)
    fit = Chebyshev.fit(x, function(x), degree, [0, end])  # type: ignore[operator]
    coefficients = fit.convert(kind=Polynomial).coef
    return np.pad(coefficients, (0, degree + 1 - len(coefficients)))


@functools.cache
def _window(taps: int, degree: int, oversampling: float) -> Window:
    # Beatty, Nishimura and Pauly (2005) give this shape as the one with the least aliasing.
    shape, band = np.pi * np.sqrt((taps * (1 - 0.5 / oversampling)) ** 2 - 0.8), 0.5 / oversampling

    def weight(tap: int, fractions: np.ndarray) -> np.ndarray:
        # The series of the Bessel function I0 has no cancellation, and so no noise to fit.
        square = (1 - (2 * _offsets(taps, fractions)[tap] / taps) ** 2) * (shape / 2) ** 2
        return np.cumprod(square[:, None] / np.arange(1, 80) ** 2, 1).sum(1) + 1

    table = np.array([_fitted(functools.partial(weight, tap), degree, 1) for tap in range(taps)])
    weights = np.polynomial.polynomial.polyval(_FRACTIONS, table.T)
    scale = weights.sum(0) @ _WEIGHTS / 2

    def response(frequencies: np.ndarray) -> np.ndarray:
        """The kernel's frequency response, for a point at each of the fractions."""
        waves = np.exp(2j * np.pi * frequencies[:, None, None] * _offsets(taps, _FRACTIONS))
        return (waves * weights).sum(1) / scale

    def inverse(squares: np.ndarray) -> np.ndarray:
        return 1 / (response(np.sqrt(squares)) @ _WEIGHTS / 2).real

    correction, frequencies = _fitted(inverse, taps + 2, band**2), _FRACTIONS * band
    factors = Polynomial(correction)(frequencies**2)
    errors = abs(response(frequencies) * factors[:, None] - 1)
    error = np.sqrt(_WEIGHTS @ errors**2 / 2).max()
    gain = np.sqrt((_WEIGHTS @ factors**2 / 2) * (_WEIGHTS @ factors**-2.0 / 2))
    stencil = Stencil.of(f"kaiser{taps}", table / scale)
    return Window(oversampling, stencil, tuple(map(float, correction)), float(error), float(gain))


def narrowest(error: float, oversampling: float) -> Window:
    """A window with the fewest taps for this error on one axis, or else with `MOST_TAPS`."""
    # The error falls at this rate with each tap, from a little above 1.
    rate = np.pi * np.sqrt(1 - 1 / oversampling)
    for taps in range(int(np.clip(-np.log(error) / rate, 2, MOST_TAPS)), MOST_TAPS + 1):
        if (found := _window(taps, taps + 2, oversampling)).error <= error:
            break
    return found


def with_least_degree(window: Window, error: float) -> Window:
    """The window of the same width whose polynomials have the lowest degree for this error."""
    taps = window.stencil.taps
    degrees = range(max(2, taps - 3), taps + 2)
    options = (_window(taps, degree, window.oversampling) for degree in degrees)
    return next((option for option in options if option.error <= error), window)
