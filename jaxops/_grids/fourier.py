"""Non-uniform FFTs of types 1 and 2, by an FFT on an oversampled (fine) grid.

Type 1 spreads, transforms and deconvolves. Type 2 deconvolves, transforms and interpolates.

The modes are ``(batch, channels, *shape)``, and the values ``(batch, channels, count)``.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Target
from jaxops._grids import choice, methods
from jaxops._grids.methods import Problem
from jaxops._grids.spectrum import Modes
from jaxops._math import cells
from jaxops._math.lattice import Lattice
from jaxops._math.stencils import evaluate
from jaxops._math.window import Window


@dataclasses.dataclass(frozen=True)
class Transform:
    """One transform, and how it is computed.

    Attributes:
        modes: what the caller asked for.
        window, fine: the kernel, and the shape of the fine grid.
        is_pruned: whether the FFT skips the lines that have no mode.
    """

    modes: Modes
    window: Window
    fine: tuple[int, ...]
    is_pruned: bool

    @property
    def lattice(self) -> Lattice:
        return Lattice(self.fine, self.window.stencil, "wrap")

    def _corrected(self, modes: Array) -> Array:
        """Deconvolution: the modes divided by the kernel's Fourier transform."""
        real, rank = np.finfo(modes.dtype).dtype, len(self.fine)
        factor: Any = 1
        for axis, length in enumerate(self.fine):
            frequency = self.modes.numbers(axis).astype(real) / jnp.asarray(length, real)
            own = evaluate(np.array(self.window.correction, real), frequency * frequency)
            factor *= lax.expand_dims(own, range(1, rank - axis))
        return lax.complex(modes.real * factor, modes.imag * factor)

    def _in_cells(self, target: Target, parts: Sequence[Array], dtype: np.dtype) -> list[Array]:
        """The points on the fine grid, from the parts of their angles."""
        real, sizes = np.finfo(dtype).dtype, jnp.array(self.fine)
        if target.fast_float64 and all(x.dtype == real == np.float32 for x in parts):
            return cells.in_float64(parts, sizes, target.pin)
        return cells.in_integers(parts, sizes, real)

    def of_points(
        self, target: Target, route: str, deterministic: bool, values: Array, parts: Sequence[Array]
    ) -> Array:
        """The type 1 transform, from values at the points to modes."""
        (batch, channels, count), lattice, dtype = values.shape, self.lattice, values.dtype
        problem = Problem(lattice, batch, count, channels, dtype, deterministic)
        method, orders = choice.spreading(problem, route), [(0,) * lattice.rank]
        points = self._in_cells(target, parts, dtype)
        grid = methods.spread(target, method, lattice, orders, [values.swapaxes(1, 2)], points)
        return self._corrected(self.modes.of_grid(jnp.moveaxis(grid, -1, 1), self.is_pruned))

    def of_modes(self, target: Target, route: str, modes: Array, parts: Sequence[Array]) -> Array:
        """The type 2 transform, from modes to values at the points."""
        (batch, channels, *_), lattice, dtype = modes.shape, self.lattice, modes.dtype
        problem = Problem(lattice, batch, parts[0].shape[1], channels, dtype)
        method, orders = choice.reading(problem, route), [(0,) * lattice.rank]
        grid = self.modes.to_grid(self._corrected(modes), self.fine, self.is_pruned)
        operands = jnp.moveaxis(grid, 1, -1), self._in_cells(target, parts, dtype), None
        [values] = methods.interpolate(target, method, lattice, orders, *operands, dtype)
        return values.swapaxes(1, 2)
