"""A deterministic scatter-add on a TPU, as a segmented sum in float32 that writes each row once.

The Pallas grid walks the updates sorted by row, a chunk at a time. A *run* is the updates of one
row. Its running sum is carried from chunk to chunk, and is written to the table where the run ends.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.parts import is_complex
from jaxops._kernels.tpu.rows import Tiling, for_each, from_rows, result_type, to_rows
from jaxops._math.indexing import Extents, sort_by_row


def obstacle(dtype: np.dtype) -> str | None:
    """Why the kernel cannot sum this dtype, or None."""
    if dtype.name not in ("float16", "bfloat16", "float32", "complex64"):
        return f"there is no TPU kernel for sums of {dtype}"
    return None


@jax.enable_x64(False)
def _sum_runs(updates: Array, order: Array, ends: Array, size: int) -> Array:
    """Sums ``updates[order]`` into `size` rows. `ends` is a run's row at its last term, else -1."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    tiling = Tiling.of(*updates.shape)

    def kernel(order: Any, ends: Any, updates: Any, _: Any, table: Any, *scratch: Any) -> None:
        terms, carried, semaphore = scratch
        count, columns = tiling.block()

        def read(i: Array) -> Any:
            source = updates.at[pl.ds(order[0, i], 1), columns]
            return pltpu.make_async_copy(source, terms.at[pl.ds(i, 1)], semaphore)

        def write(i: Array) -> Any:
            target = table.at[pl.ds(ends[0, i], 1), columns]
            return pltpu.make_async_copy(terms.at[pl.ds(i, 1)], target, semaphore)

        def add(i: Array, total: Array) -> Array:
            total += terms[pl.ds(i, 1), :]
            terms[pl.ds(i, 1), :] = total
            # A select, as a product with 0 would pass a NaN on to the next row.
            return jnp.where(ends[0, i] >= 0, 0, total)

        @pl.when(pl.program_id(1) == 0)
        def start() -> None:
            carried[...] = jnp.zeros(carried.shape, carried.dtype)

        for_each(count, lambda i: read(i).start())
        for_each(count, lambda i: read(i).wait())
        carried[...] = lax.fori_loop(0, count, add, carried[...])
        for_each(count, lambda i: pl.when(ends[0, i] >= 0)(lambda: write(i).start()))
        for_each(count, lambda i: pl.when(ends[0, i] >= 0)(lambda: write(i).wait()))

    zeros = jnp.zeros((size, tiling.width), np.float32)
    in_place = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        kernel,
        result_type((size, tiling.width), np.float32, updates),
        grid=tiling.grid,
        in_specs=[tiling.index_spec(), tiling.index_spec(), in_place, in_place],
        out_specs=in_place,
        scratch_shapes=[
            pltpu.VMEM((tiling.chunk, tiling.columns), zeros.dtype),
            pltpu.VMEM((1, tiling.columns), zeros.dtype),
            pltpu.SemaphoreType.DMA(()),
        ],
        input_output_aliases={3: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="scatter_add",
    )(tiling.chunked(order), tiling.chunked(ends), updates, zeros)


def scatter_add(updates: Array, positions: Array, extents: Extents, dtype: np.dtype) -> Array:
    """The ``(batch, outer, size, width)`` table, rounded once to `dtype`."""
    size = extents.batch * extents.size
    rows, order = sort_by_row(positions, extents)
    # Dropped indices sort last, as row `size`. Their run never ends, so it is never written.
    ends = jnp.where(rows != jnp.pad(rows[1:], (0, 1), constant_values=size), rows, -1)

    def summed(part: Array) -> Array:
        terms = to_rows(part.astype(np.float32), extents)
        return from_rows(_sum_runs(terms, order, ends, size), extents)

    if is_complex(updates):
        return lax.complex(summed(updates.real), summed(updates.imag))
    return summed(updates).astype(dtype)
