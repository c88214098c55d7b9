"""Loads and stores that the kernels share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.threads.program import VECTOR_BYTES, Buffer, Thread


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


def vector_length(count: int, multiple: int, dtype: np.dtype) -> int:
    """The longest vector that divides `count` elements, at an offset that `multiple` divides."""
    return math.gcd(count, multiple, VECTOR_BYTES // dtype.itemsize)


def load_vectors(
    buffer: Buffer, offset: Any, count: int, multiple: int, dtype: np.dtype
) -> list[Array]:
    """Like `load_run`, for any `count`, and an offset that is only known to be a `multiple`."""
    step = vector_length(count, multiple, dtype)
    return [
        x for k in range(0, count, step) for x in buffer.load(offset + k if k else offset, step)
    ]


@dataclasses.dataclass(frozen=True)
class Channels:
    """The `width` real numbers of a cell or point, in groups of `length` or, last, fewer."""

    width: int
    length: int

    @property
    def groups(self) -> int:
        return math.ceil(self.width / self.length)

    def _vectors(self, group: Array, dtype: np.dtype) -> tuple[int, list[tuple[Any, Any]]]:
        """The length of a vector, and the column of each, with whether it exists."""
        step, found = vector_length(self.length, self.width, dtype), []
        for k in range(0, self.length, step):
            column = group * self.length + k if self.groups > 1 else k
            is_sure = (self.groups - 1) * self.length + k < self.width
            found.append((column, None if is_sure else column < self.width))
        return step, found

    def loader(self, buffer: Buffer, group: Array, dtype: np.dtype) -> Callable[[Any], list[Array]]:
        """Reads a group of the row at an offset. Columns that do not exist have any value."""
        step, vectors = self._vectors(group, dtype)
        columns = [at if exists is None else jnp.where(exists, at, 0) for at, exists in vectors]
        return lambda offset: [x for at in columns for x in buffer.load(offset + at, step)]

    def store(
        self, thread: Thread, buffer: Buffer, offset: Any, group: Array, values: Any, dtype: Any
    ) -> None:
        step, vectors = self._vectors(group, dtype)
        for k, (column, exists) in enumerate(vectors):
            store = functools.partial(buffer.store, offset + column, values[k * step :][:step])
            store() if exists is None else thread.when(exists, store)
