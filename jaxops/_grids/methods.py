"""Describes an interpolation or a spreading, and dispatches it to the chosen back end's method."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxops._core.target import Target
from jaxops._grids import in_lax
from jaxops._kernels.cpu import interpolate as cpu_interpolate
from jaxops._kernels.cpu import spread as cpu_spread
from jaxops._kernels.gpu import interpolate as gpu_interpolate
from jaxops._kernels.gpu import spread as gpu_spread
from jaxops._kernels.gpu import spread_atomically
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static facts from which a method is chosen. `dtype` is the dtype of the values."""

    lattice: Lattice
    batch: int
    count: int
    channels: int
    dtype: np.dtype
    deterministic: bool = True

    @property
    def points(self) -> int:
        return self.batch * self.count

    @property
    def width(self) -> int:
        """The real numbers in a cell."""
        return self.channels * (1 + (self.dtype.kind == "c"))

    @property
    def real(self) -> np.dtype:
        """The real dtype of the arithmetic."""
        return np.finfo(working_dtype(self.dtype)).dtype

    @property
    def grid_bytes(self) -> int:
        return self.lattice.cells * self.channels * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class InLax:
    """The portable method, in lax ops, for both interpolation and spreading."""

    deterministic: bool = True


@dataclasses.dataclass(frozen=True)
class Atomics:
    """Spreads on a GPU by atomic additions, which is not deterministic."""


Reading = InLax | cpu_interpolate.Reading | gpu_interpolate.Reading
Spreading = InLax | Atomics | cpu_spread.Spreading | gpu_spread.Spreading


def interpolate(
    target: Target,
    method: Reading,
    lattice: Lattice,
    orders: Sequence[Order],
    grid: Array,
    parts: Sequence[Array],
    fill: Array | None,
    dtype: np.dtype,
) -> list[Array]:
    """The values of the points in `dtype`, for each order of derivative.

    `fill` is ``(batch, channels)`` in the working dtype, or None for zeros.
    """
    arguments: Any = lattice, orders, grid, parts, fill, dtype
    if isinstance(method, cpu_interpolate.Reading):
        return cpu_interpolate.interpolate(target, method, *arguments)
    if isinstance(method, gpu_interpolate.Reading):
        return gpu_interpolate.interpolate(method, *arguments)
    return in_lax.interpolate(target, *arguments)


def spread(
    target: Target,
    method: Spreading,
    lattice: Lattice,
    orders: Sequence[Order],
    values: Sequence[Array],
    parts: Sequence[Array],
) -> Array:
    """The sum of the grids for each order of derivative and its values, in float32 or wider."""

    def of_order(order: Order, own: Array) -> Array:
        arguments = lattice, order, own, parts
        if isinstance(method, cpu_spread.Spreading):
            return cpu_spread.spread(target, method, *arguments)
        if isinstance(method, gpu_spread.Spreading):
            return gpu_spread.spread(method, *arguments)
        if isinstance(method, Atomics):
            return spread_atomically.spread(*arguments)
        return in_lax.spread(target, *arguments, method.deterministic)

    return functools.reduce(operator.add, map(of_order, orders, values))
