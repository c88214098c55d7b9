"""The TPU's gather kernel: one DMA per row, from the table straight into a block of the result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.parts import is_complex
from jaxops._kernels.tpu.rows import Tiling, for_each, from_rows, result_type, to_rows
from jaxops._math.indexing import Extents


def obstacle(dtype: np.dtype) -> str | None:
    """Why the kernel cannot move this dtype, or None."""
    if dtype in (np.bool_, np.complex64) or 8 <= jax.dtypes.itemsize_bits(dtype) <= 32:
        return None
    return f"there is no TPU kernel for {dtype}"


@jax.enable_x64(False)
def _take(table: Array, rows: Array, fill: np.ndarray) -> Array:
    """Gathers rows of a matrix. A negative index gives the value whose bits are `fill`."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    tiling = Tiling.of(rows.size, table.shape[1])

    def kernel(rows: Any, table: Any, out: Any, semaphore: Any) -> None:
        count, columns = tiling.block()

        def copy(i: Array) -> Any:
            source = table.at[pl.ds(rows[0, i], 1), columns]
            return pltpu.make_async_copy(source, out.at[pl.ds(i, 1)], semaphore)

        out[...] = lax.bitcast_convert_type(jnp.full(out.shape, fill), out.dtype)
        for_each(count, lambda i: pl.when(rows[0, i] >= 0)(lambda: copy(i).start()))
        for_each(count, lambda i: pl.when(rows[0, i] >= 0)(lambda: copy(i).wait()))

    return pl.pallas_call(
        kernel,
        result_type((tiling.length, tiling.width), table.dtype, table),
        grid=tiling.grid,
        in_specs=[tiling.index_spec(), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec((tiling.chunk, tiling.columns), lambda j, i: (i, j)),
        scratch_shapes=[pltpu.SemaphoreType.DMA(())],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        name="gather",
    )(tiling.chunked(rows), table)


def gather(table: Array, positions: Array, extents: Extents, fill: np.ndarray) -> Array:
    """The ``(batch, outer, count, width)`` rows at `positions`, and `fill` where that is `size`."""
    if is_complex(table):
        real = gather(table.real, positions, extents, fill.real)
        return lax.complex(real, gather(table.imag, positions, extents, fill.imag))
    if table.dtype.itemsize < 4:
        word = np.dtype(f"u{table.dtype.itemsize}")
        words = table.view(word).astype(np.uint32)
        words = gather(words, positions, extents, fill.view(word).astype(np.uint32))
        return words.astype(word).view(table.dtype)
    batch, _, size, count, _ = extents
    positions = positions.reshape(batch, count)
    first = lax.broadcasted_iota(positions.dtype, positions.shape, 0) * size
    rows = jnp.where(positions < size, first + positions, -1).reshape(-1)
    return from_rows(_take(to_rows(table, extents), rows, fill.view(np.int32)), extents)
