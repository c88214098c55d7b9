"""Interpolation kernels as piecewise polynomials, with one for each tap (each sample they weight).

A point lies a fraction ``t`` of the way through a cell, and the weight of each tap is a polynomial
in ``t``. With an even number of taps the cell runs from one sample to the next, and with an odd
number it is centred on a sample. A derivative of a kernel is such a table again.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Stencil:
    """A one-dimensional interpolation kernel.

    Attributes:
        name: what a jaxpr shows.
        polynomials: the coefficients for each tap, from the left, with the constant one first.
    """

    name: str
    polynomials: tuple[tuple[float, ...], ...]

    def __repr__(self) -> str:
        return self.name

    @classmethod
    def of(cls, name: str, table: Any) -> "Stencil":
        return cls(name, tuple(tuple(map(float, row)) for row in table))

    @property
    def taps(self) -> int:
        return len(self.polynomials)

    def table(self, order: int, dtype: Any) -> np.ndarray:
        """The ``(powers, taps)`` coefficients of a derivative.

        The table has at least two powers, so that a NaN fraction gives NaN weights.
        """
        table = np.polynomial.polynomial.polyder(np.transpose(self.polynomials), order)
        return np.pad(table, [(0, len(table) == 1), (0, 0)]).astype(dtype)

    def weights(self, fraction: Array, order: int) -> list[Array]:
        """The weight of each tap."""
        return [evaluate(column, fraction) for column in self.table(order, fraction.dtype).T]


def evaluate(coefficients: Any, fraction: Array) -> Array:
    """A polynomial whose coefficients may be arrays. The constant one is first."""
    total = coefficients[-1]
    for power in reversed(range(len(coefficients) - 1)):
        total = fraction * total + coefficients[power]
    return total


def _bspline(name: str, degree: int) -> Stencil:
    """A B-spline kernel, from its expansion in truncated powers, computed in integers."""

    def coefficient(piece: int, power: int) -> float:
        terms = (
            (-1) ** knot * math.comb(degree + 1, knot) * (piece - knot) ** (degree - power)
            for knot in range(piece + 1)
        )
        return math.comb(degree, power) * sum(terms) / math.factorial(degree)

    every = range(degree + 1)
    return Stencil.of(name, [[coefficient(degree - tap, k) for k in every] for tap in every])


# The cubic through two samples, whose slope at each is the central difference.
_CATMULL_ROM = np.array([[0, -1, 2, -1], [2, 0, -5, 3], [0, 1, 4, -3], [0, 0, -1, 1]]) / 2

STENCILS = {
    stencil.name: stencil
    for stencil in (
        _bspline("nearest", 0),
        _bspline("linear", 1),
        Stencil.of("cubic", _CATMULL_ROM),
        *(_bspline(f"bspline{degree}", degree) for degree in range(2, 6)),
    )
}
"""The kernels that users can name."""
