"""The layout that the TPU's gather and scatter-add share: matrices with one DMA per row.

A DMA can address a single row only if its elements have 32 bits and fill whole lanes. So the
callers widen narrower dtypes, and a row is padded to a multiple of `LANES` elements.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._math.indexing import Extents

LANES = 128
"""Columns of a vector register."""
_CHUNK = 128
"""The most row DMAs in flight."""
_COLUMNS = 4096
"""The widest block. `_CHUNK` such rows take 2 MiB of VMEM, of which a kernel may use 16."""


def to_rows(x: Array, extents: Extents) -> Array:
    """A ``(batch, outer, n, width)`` array as ``batch * n`` padded rows."""
    batch, outer, _, _, width = extents
    rows = x.reshape(batch, outer, -1, width).swapaxes(1, 2).reshape(-1, outer * width)
    return jnp.pad(rows, ((0, 0), (0, -(outer * width) % LANES)))


def from_rows(rows: Array, extents: Extents) -> Array:
    """The inverse of `to_rows`."""
    batch, outer, _, _, width = extents
    return rows[:, : outer * width].reshape(batch, -1, outer, width).swapaxes(1, 2)


def result_type(shape: tuple[int, int], dtype: Any, operand: Array) -> jax.ShapeDtypeStruct:
    """A kernel's result. Inside `shard_map` it must say that it varies as its operands do."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(operand).manual_axis_type)


def for_each(count: Array | int, action: Callable[[Array], Any]) -> None:
    """Runs ``action(i)`` for each ``i < count``, inside a kernel."""
    lax.fori_loop(0, count, lambda i, _: action(i), None)


class Tiling(NamedTuple):
    """`length` rows of `width`, in blocks of `chunk` by `columns`. The grid's rows vary fastest."""

    length: int
    width: int
    chunk: int
    columns: int

    @classmethod
    def of(cls, length: int, width: int) -> "Tiling":
        columns = next(n for n in range(_COLUMNS, 0, -LANES) if width % n == 0)
        return cls(length, width, min(_CHUNK, length + -length % 8), columns)

    @property
    def grid(self) -> tuple[int, int]:
        return self.width // self.columns, math.ceil(self.length / self.chunk)

    def chunked(self, indices: Array) -> Array:
        """An index for each row, in the shape that `index_spec` takes."""
        return jnp.pad(indices, (0, -self.length % self.chunk)).reshape(-1, 1, self.chunk)

    def index_spec(self) -> Any:
        """Brings one chunk of indices at a time into SMEM, which is too small for them all."""
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu

        return pl.BlockSpec((None, 1, self.chunk), lambda _, i: (i, 0, 0), memory_space=pltpu.SMEM)

    def block(self) -> tuple[Array, Any]:
        """Inside a kernel: how many rows this step has, and the slice of its columns."""
        from jax.experimental import pallas as pl

        count = jnp.minimum(self.chunk, self.length - pl.program_id(1) * self.chunk)
        first = pl.multiple_of(pl.program_id(0) * self.columns, LANES)
        return count, pl.ds(first, self.columns)
