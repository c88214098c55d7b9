"""Loads and stores that the indexing kernels share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxops._kernels.gpu.threads.program import VECTOR_BYTES, Buffer


def load_offset(buffer: Buffer, at: Array) -> Array:
    """An integer in the unsigned type of `at`. A negative one is then beyond every size."""
    return buffer.load(at)[0].astype(at.dtype)


def load_run(buffer: Buffer, offset: Any, count: int, dtype: np.dtype) -> list[Array]:
    """`count` consecutive elements of an array of `dtype`, in as few loads as they fit."""
    step = min(count, VECTOR_BYTES // dtype.itemsize)
    return [
        x for k in range(0, count, step) for x in buffer.load(offset + k if k else offset, step)
    ]


def load_zero_points(
    buffer: Buffer, like: Any, row: Array, column: Array, count: int, width: int
) -> list[Array]:
    """`Terms.zero_point` for `count` elements of one head, in a table with rows of this width."""
    rows, parts = like.shape
    first = row * parts if rows > 1 else row * 0
    if parts == width:
        return load_run(buffer, first + column, count, like.dtype)
    return buffer.load(first + column // (width // parts) if parts > 1 else first) * count


def store_run(
    buffer: Buffer, offset: Any, values: Sequence[Array], dtype: np.dtype, streaming: bool = False
) -> None:
    """The inverse of `load_run`."""
    step = VECTOR_BYTES // dtype.itemsize
    for k in range(0, len(values), step):
        buffer.store(offset + k if k else offset, values[k : k + step], streaming)
