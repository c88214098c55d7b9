"""The GPU's gather kernel, which copies rows as raw bytes, whatever their dtype."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.threads.launch import launch
from jaxops._kernels.gpu.threads.program import LANES, VECTOR_BYTES, Buffer, Program, Thread
from jaxops._math.indexing import Extents, Resolver

_VECTORS = 2
"""Vectors that a thread loads before it stores the first."""
_ROUND = 16
"""Loads in flight per thread, for a slice that goes through shared memory."""
_STAGE_BYTES = 64 * 1024
"""The most shared memory per block that lets three blocks share an SM of an H100."""


def obstacle(dtype: np.dtype) -> str | None:
    """Why the kernel cannot move this dtype, or None."""
    if dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8:
        return f"there is no kernel for {dtype}"
    return None


def is_staged(extents: Extents, itemsize: int) -> bool:
    """Whether to stage each slice of the table in shared memory.

    That pays if rows are single words and many are read from each small slice. Direct loads would
    each fetch a separate cache line.
    """
    batch, outer, size, count, width = extents
    row = width * itemsize
    return (
        row in (1, 2, 4)
        and size * row <= _STAGE_BYTES
        and size <= 4 * count
        and batch * outer >= 64
    )


def _fill_words(fill: np.ndarray, word: np.dtype, width: int) -> list[Any]:
    """The `width` words of a vector of `fill`."""
    return list(np.resize(fill.reshape(1).view(np.uint8), width * word.itemsize).view(word))


def _direct(
    extents: Extents, words: int, width: int, fill: list[Any], resolve: Resolver
) -> tuple[Any, int]:
    """Rows of `words` words, moved as vectors of `width`."""
    batch, outer, size, count, _ = extents
    vectors = words // width
    total = batch * outer * count * vectors
    tile = LANES * _VECTORS

    def body(thread: Thread, table: Buffer, indices: Buffer, out: Buffer) -> None:
        def locate(vector: Array) -> tuple[Array, Array]:
            vector = jnp.minimum(vector, total - 1) if total % tile else vector
            row, column = vector // vectors, vector % vectors
            group = row // count
            position = resolve(*indices.load(group // outer * count + row % count)).astype(
                row.dtype
            )
            source = group * size + jnp.minimum(position, size - 1)
            return position < size, (source * vectors + column) * width

        targets = [thread.block * tile + k * LANES + thread.lane for k in range(_VECTORS)]
        sources = [locate(vector) for vector in targets]
        loaded = [table.load(offset, width) for _, offset in sources]
        for vector, (valid, _), values in zip(targets, sources, loaded):
            values = [jnp.where(valid, x, other) for x, other in zip(values, fill)]
            thread.when(vector < total, functools.partial(out.store, vector * width, values))

    return body, math.ceil(total / tile)


def _in_rounds(thread: Thread, items: int, load: Any, store: Any) -> None:
    """``store(i, load(i))`` for each item, split over the block, with several loads in flight."""
    tile = _ROUND * LANES

    def step(i: Array, _: None) -> None:
        mine = [i * tile + k + thread.lane for k in range(0, min(tile, items), LANES)]
        loaded = [load(jnp.minimum(item, items - 1)) for item in mine]
        for item, values in zip(mine, loaded):
            thread.when(item < items, functools.partial(store, item, values))

    thread.loop(math.ceil(items / tile), step, None)


def _staged(
    extents: Extents, word: np.dtype, index_bytes: int, fill: Any, resolve: Resolver
) -> tuple[Any, int]:
    """Rows of one word, a block for each slice of the table."""
    batch, outer, size, count, _ = extents
    in_width, out_width = (
        math.gcd(size, VECTOR_BYTES // word.itemsize),
        math.gcd(count, VECTOR_BYTES // index_bytes),
    )

    def body(thread: Thread, table: Buffer, indices: Buffer, out: Buffer, stage: Buffer) -> None:
        def pick(index: Array) -> Array:
            position = resolve(index)
            return jnp.where(position < size, stage.load(jnp.minimum(position, size - 1))[0], fill)

        _in_rounds(
            thread,
            size // in_width,
            lambda i: table.load(thread.block * size + i * in_width, in_width),
            lambda i, values: stage.store(i * in_width, values),
        )
        thread.barrier()
        _in_rounds(
            thread,
            count // out_width,
            lambda i: indices.load(thread.block // outer * count + i * out_width, out_width),
            lambda i, at: out.store(thread.block * count + i * out_width, list(map(pick, at))),
        )

    return body, batch * outer


def gather(
    table: Array, indices: Array, resolve: Resolver, extents: Extents, fill: np.ndarray
) -> Array:
    """The ``(batch, outer, count, width)`` rows, with `fill` for a dropped index."""
    batch, outer, size, count, width = extents
    row = width * table.dtype.itemsize
    word = np.dtype(f"u{math.gcd(row, 4)}")
    shared = []
    if is_staged(extents, table.dtype.itemsize):
        body, blocks = _staged(
            extents, word, indices.dtype.itemsize, _fill_words(fill, word, 1)[0], resolve
        )
        shared = [jax.ShapeDtypeStruct((size,), word)]
    else:
        vector = math.gcd(row, VECTOR_BYTES) // word.itemsize
        body, blocks = _direct(
            extents, row // word.itemsize, vector, _fill_words(fill, word, vector), resolve
        )
    result = jax.ShapeDtypeStruct((batch, outer, count, width), table.dtype)
    program = Program("gather", body, blocks, [result], [word, indices.dtype, word], shared)
    return launch(program, table, indices)[0]
