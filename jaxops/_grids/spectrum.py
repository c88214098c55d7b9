"""The FFT between the modes of a non-uniform transform and its fine grid.

Arrays are ``(batch, channels, *axes)``. The FFT always has the sign -1, since XLA scales the
inverse FFT in a further pass. So with ``iflag=1`` the mode ``k`` has the frequency ``-k`` in the
FFT.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FIRST = 2
"""The first of an array's axes of modes."""


class Modes(NamedTuple):
    """The modes of a transform, and its tolerance. The names are those of `nufft1`."""

    shape: tuple[int, ...]
    iflag: int
    modeord: int
    eps: float

    def numbers(self, axis: int) -> Array:
        """The ``k`` of each mode on an axis."""
        size = self.shape[axis]
        index = lax.iota(np.int32, size)
        if self.modeord:
            return jnp.where(index < size - size // 2, index, index - size)
        return index - size // 2

    def _leading(self, axis: int) -> int:
        """How many modes of an axis lie at the start of the FFT. The others lie at its end."""
        size = self.shape[axis]
        return size // 2 + 1 if self.iflag > 0 else size - size // 2

    def _placed(self, modes: Array, lengths: Sequence[int]) -> Array:
        """The modes in the FFT's order, with zeros between them that make up these lengths."""
        for axis, (size, length) in enumerate(zip(self.shape, lengths)):
            place, leading = lax.iota(np.int32, length), self._leading(axis)
            frequency = jnp.where(place < leading, place, place - length)
            k = -self.iflag * frequency
            index = jnp.where(k < 0, k + size, k) if self.modeord else k + size // 2
            index = jnp.where(frequency >= leading - size, index, size)
            modes = jnp.take(modes, index, _FIRST + axis, mode="fill", fill_value=0)
        return modes

    def _picked(self, spectrum: Array) -> Array:
        """The transpose of `_placed`."""
        for axis, length in enumerate(spectrum.shape[_FIRST:]):
            frequency = -self.iflag * self.numbers(axis)
            place = jnp.where(frequency < 0, frequency + length, frequency)
            spectrum = jnp.take(spectrum, place, _FIRST + axis, mode="clip")
        return spectrum

    def to_grid(self, modes: Array, fine: tuple[int, ...], is_pruned: bool) -> Array:
        """The FFT of the zero-padded modes. If pruned, it goes by axes and skips all-zero lines."""
        if not is_pruned:
            return lax.fft(self._placed(modes, fine), lax.FftType.FFT, fine)
        grid, zero = self._placed(modes, self.shape), modes.dtype.type(0)
        for axis, length in enumerate(fine):
            # A GPU fuses the transposition with two pads, but not with a concatenation.
            low, high = jnp.split(jnp.moveaxis(grid, _FIRST, -1), [self._leading(axis)], -1)
            others = [(0, 0, 0)] * (grid.ndim - 1)
            grid = lax.pad(low, zero, [*others, (0, length - low.shape[-1], 0)])
            grid += lax.pad(high, zero, [*others, (length - high.shape[-1], 0, 0)])
            grid = lax.fft(grid, lax.FftType.FFT, (length,))
        return grid

    def of_grid(self, grid: Array, is_pruned: bool) -> Array:
        """The transpose of `to_grid`."""
        fine = grid.shape[_FIRST:]
        if not is_pruned:
            return self._picked(lax.fft(grid, lax.FftType.FFT, fine))
        for axis, length in reversed(list(enumerate(fine))):
            grid, leading = lax.fft(grid, lax.FftType.FFT, (length,)), self._leading(axis)
            kept = grid[..., :leading], grid[..., length - self.shape[axis] + leading :]
            grid = jnp.moveaxis(jnp.concatenate(kept, -1), -1, _FIRST)
        return self._picked(grid)
