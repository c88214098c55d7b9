"""The CPU's gather kernel, which copies rows as raw bytes, whatever their dtype."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.rows import CACHED_BYTES, Columns, prefetch_distance
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import Buffer, Phase, branch, divide, each, shares
from jaxops._math.indexing import Extents, Resolver

_TASK_BYTES = 2**17
"""About how many bytes a task copies. Each index counts as 16 more bytes."""
_BLOCK_BYTES = 256


def _kernel(
    _: Processor, resolve: Resolver, fill: bytes, operands: tuple[Buffer, Buffer], result: Buffer
) -> list[Phase]:
    (batch, outer, size, width), count = operands[0].shape, result.shape[2]
    word, indices = np.dtype(f"u{result.dtype.itemsize}"), operands[1]
    table, rows = (dataclasses.replace(x, dtype=word) for x in (operands[0], result))
    columns, row_bytes = Columns.of(width, 1, _BLOCK_BYTES // word.itemsize), width * word.itemsize
    filled = np.resize(np.frombuffer(fill, word), columns.length)

    def of_slice(first: Any, stop: Any, number: Any) -> None:
        """Copies the rows of one slice that lie in ``[first, stop)`` of the result's flat rows."""
        listed = (divide(number, outer)[0] - number) * count

        def position_of(row: Array) -> Array:
            return resolve(indices.load(listed + row)).astype(np.int64)

        def move(row: Array) -> None:
            def of_block(block: Any) -> None:
                column = columns.block(block)[0]
                if size * row_bytes > CACHED_BYTES:
                    table.prefetch((number * size + ahead) * width + column, columns.length)
                at = (number * size + position) * width + column
                values = branch(
                    position < size, lambda: table.load(at, filled.size), lambda: filled
                )
                rows.store(row * width + column, values)

            position = position_of(row)
            ahead = position_of(jnp.minimum(row + prefetch_distance(row_bytes), end - 1))
            each(0, columns.blocks, of_block)

        end = jnp.minimum(stop, number * count + count)
        each(jnp.maximum(first, number * count), end, move)

    def work(first: Any, stop: Any) -> None:
        slices = divide(first, count)[0], divide(stop - 1, count)[0] + 1
        each(*slices, lambda number: of_slice(first, stop, number))

    return [shares(batch * outer * count, math.ceil(_TASK_BYTES / (row_bytes + 16)), work)]


def gather(
    target: Target, table: Array, indices: Array, resolve: Resolver, extents: Extents, fill: Any
) -> Array:
    """The ``(batch, outer, count, width)`` rows, with `fill` for a dropped index."""
    batch, outer, size, count, width = extents
    operands = table.reshape(batch, outer, size, width), indices.reshape(-1)
    result = jax.ShapeDtypeStruct((batch, outer, count, width), table.dtype)
    return launch(target, _kernel, operands, [result], resolve, fill.tobytes())[0]
