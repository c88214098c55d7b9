"""Interpolation and Fourier sums in NumPy, from their definitions."""

import functools
import math

import mpmath
import numpy as np
from scipy.interpolate import BSpline

KERNELS = ("nearest", "linear", "cubic", "bspline2", "bspline3", "bspline4", "bspline5")
MODES = ("fill", "clip", "wrap")


def weight(kernel, distance, order=0):
    """The kernel or a derivative, from the right, at a point's distance beyond a sample."""
    if kernel == "cubic":
        pieces = [[2, 4, 2.5, 0.5], [1, 0, -2.5, -1.5], [1, 0, -2.5, 1.5], [2, -4, 2.5, -0.5]]
        values = [np.polynomial.Polynomial(piece).deriv(order)(distance) for piece in pieces]
        return np.select([np.floor(distance) == k for k in range(-2, 2)], values)
    degree = {"nearest": 0, "linear": 1}.get(kernel, kernel[-1])
    half = (int(degree) + 1) / 2
    spline = BSpline.basis_element(np.arange(-half, half + 1))
    return np.where((-half <= distance) & (distance < half), spline(distance, order), 0)


def matrix(points, shape, kernel, mode, orders=None):
    """The ``[points, cells]`` weights with which the points read a flattened grid."""
    points, result = np.asarray(points, "f8").reshape(-1, len(shape)), None
    for x, size, order in zip(points.T, shape, orders or [0] * len(shape)):
        samples = np.floor(x)[:, None] + np.arange(-3, 5)
        weights = weight(kernel, x[:, None] - samples, order)
        cells = {"fill": samples, "clip": samples.clip(0, size - 1), "wrap": samples % size}[mode]
        own = (weights[..., None] * (cells[..., None] == np.arange(size))).sum(1)
        result = (
            own
            if result is None
            else (result[..., None] * own[:, None]).reshape(len(x), result.shape[1] * size)
        )
    return result


def interpolated(grid, points, kernel="linear", mode="fill", fill_value=0, orders=None):
    *listed, rank = np.shape(points)
    weights = matrix(points, grid.shape[:rank], kernel, mode, orders)
    values = weights @ grid.reshape(weights.shape[1], -1)
    outside = (not any(orders or ())) - weights.sum(1, keepdims=True)
    return (values + fill_value * outside).reshape((*listed, *grid.shape[rank:]))


def painted(values, points, shape, kernel="linear", mode="fill", orders=None):
    weights, channels = (
        matrix(points, shape, kernel, mode, orders),
        values.shape[np.ndim(points) - 1 :],
    )
    return (weights.T @ values.reshape(len(weights), math.prod(channels))).reshape(
        (*shape, *channels)
    )


def frequencies(size, modeord=0):
    ascending = np.arange(size) - size // 2
    return np.fft.ifftshift(ascending) if modeord else ascending


def waves(k, x):
    """``exp(1j * outer(k, x))``, whose phases are reduced in integers."""
    with mpmath.workprec(1300):
        turns = [int(mpmath.frac(mpmath.mpf(float(v)) / (2 * mpmath.pi)) * 2**100) for v in x]
    phases = np.outer(np.asarray(k).astype(object), np.array(turns, object)) % 2**100
    return np.exp(2j * np.pi * ((phases + 2**99) % 2**100 - 2**99).astype("f8") / 2.0**100)


def fourier_matrix(shape, points, iflag, modeord=0):
    """``[*shape, M]``."""
    factors = [waves(iflag * frequencies(n, modeord), x) for n, x in zip(shape, points)]
    return functools.reduce(lambda a, b: a[..., None, :] * b, factors)


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)
