"""A scatter-add with a fixed order and no atomics: each table row is summed, then written once.

It is the scheme of `jaxops._math.segments`. Long runs are summed ahead in pieces, one kernel for
each level, so that no thread adds more than `_RADIX` terms of a level however skewed the indices.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu import sort
from jaxops._kernels.gpu.threads.launch import launch_each, real_view
from jaxops._kernels.gpu.threads.program import VECTOR_BYTES, Buffer, Thread
from jaxops._kernels.parts import is_complex
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, sort_by_row, table_rows

_RADIX = 32
_TOP = 128
"""The most slots of the last level."""
_VECTORS = 4
"""Vectors of a table row that one thread sums."""
_IN_FLIGHT = 32
"""Elements that a thread loads before it adds the first. More would cost it resident neighbours."""

Sums = list[list[Array]]


def obstacle(dtype: np.dtype) -> str | None:
    """Why the kernel cannot sum this dtype, or None."""
    if not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < 2:
        return f"there is no kernel for sums of {dtype}"
    return None


class _Tiling(NamedTuple):
    """A thread takes `columns` vectors of `vector` elements, in each of `slices` outer slices."""

    outer: int
    width: int
    vector: int
    columns: int
    slices: int

    @classmethod
    def of(cls, outer: int, width: int, itemsize: int, vectors: int) -> "_Tiling":
        vector = math.gcd(width, VECTOR_BYTES // itemsize)
        columns = math.gcd(width // vector, vectors)
        while columns > 1 and width // columns * itemsize < 128:
            columns //= 2  # Neighbouring threads should fill a cache line.
        narrow = VECTOR_BYTES // (vector * itemsize)
        return cls(
            outer, width, vector, columns, math.gcd(outer, vectors // columns * min(narrow, 4))
        )

    def threads(self, rows: int) -> int:
        return self.outer // self.slices * rows * (self.width // (self.vector * self.columns))

    def assign(self, number: Array, rows: int) -> tuple[Array, list[tuple[Array, Array]]]:
        """The row of this thread, and the slice and column of each of its vectors."""
        across = self.width // (self.vector * self.columns)
        column, rest = number % across, number // across
        places = [
            (rest // rows * self.slices + s, (column + c * across) * self.vector)
            for s in range(self.slices)
            for c in range(self.columns)
        ]
        return rest % rows, places


def _load(buffer: Buffer, offset: Array, count: int, itemsize: int) -> list[Array]:
    step = min(count, VECTOR_BYTES // itemsize)
    return [x for k in range(0, count, step) for x in buffer.load(offset + k, step)]


def _store(buffer: Buffer, offset: Array, values: list[Array], dtype: np.dtype) -> None:
    step = VECTOR_BYTES // dtype.itemsize
    for k in range(0, len(values), step):
        buffer.store(offset + k, [x.astype(dtype) for x in values[k : k + step]])


def _add_terms(
    thread: Thread, read: Callable[[Array], Sums], first: Array, count: Any, sums: Sums
) -> Sums:
    """Adds `count` consecutive terms to the sums, in order."""
    unroll = int(
        np.clip(_IN_FLIGHT // len(jax.tree.leaves(sums)), 1, 8 if isinstance(count, int) else 4)
    )

    def step(start: Array, terms: int, i: Array, sums: Sums) -> Sums:
        for term in [read(start + i * terms + k) for k in range(terms)]:
            sums = jax.tree.map(lambda total, x: total + x.astype(total.dtype), sums, term)
        return sums

    sums = thread.loop(count // unroll, functools.partial(step, first, unroll), sums)
    if unroll == 1 or (isinstance(count, int) and count % unroll == 0):
        return sums
    left = count % unroll
    return thread.loop(left, functools.partial(step, first + count - left, 1), sums)


def scatter_add(updates: Array, positions: Array, extents: Extents, dtype: np.dtype) -> Array:
    """The ``(batch, outer, size, width)`` table, rounded once to `dtype`."""
    batch, outer, size, count, width = extents
    length, row_count = batch * count, batch * size
    source = real_view(updates.dtype)
    summed = working_dtype(source)
    real_width = width * (1 + is_complex(updates))
    short = length <= sort.LONGEST
    rows, order = (
        sort.sort(table_rows(positions, extents)) if short else sort_by_row(positions, extents)
    )
    starts = sort.run_starts(rows, row_count + 1)

    def reader(
        tiling: _Tiling, places: Any, row: Array, span: int, order: Buffer, terms: Buffer
    ) -> Callable[[Array], Sums]:
        """Reads one term of a row: an update, or a piece from the level of this span."""

        def read(at: Array) -> Sums:
            if span == 1:
                at = order.load(at)[0] + row // size * ((outer - 1) * count)
            stride, itemsize = (
                (count, source.itemsize) if span == 1 else (length // span, summed.itemsize)
            )
            return [
                _load(terms, (s * stride + at) * real_width + column, tiling.vector, itemsize)
                for s, column in places
            ]

        return read

    def zeros(tiling: _Tiling) -> Sums:
        return [[jnp.zeros((), summed)] * tiling.vector] * (tiling.slices * tiling.columns)

    def presum(span: int, below: Array) -> Array:
        """The level of pieces that each cover `span` updates. Other slots stay unwritten."""
        slots = length // span
        tiling = _Tiling.of(outer, real_width, source.itemsize, 1)

        def work(thread: Thread, number: Array, *buffers: Buffer) -> None:
            sorted_rows, run_starts, order, terms, level = buffers
            slot, places = tiling.assign(number, slots)
            [owner] = sorted_rows.load(slot * span + (span - 1))
            row = jnp.minimum(owner, row_count - 1).astype(number.dtype)  # Offsets follow from it.
            [start], [stop] = run_starts.load(row), run_starts.load(row + 1)
            piece = slot * span + start % span

            def sum_piece() -> None:
                read = reader(tiling, places, row, span // _RADIX, order, terms)
                first = piece // (span // _RADIX)
                sums = _add_terms(thread, read, first, _RADIX, zeros(tiling))
                for (s, column), values in zip(places, sums):
                    _store(level, (s * slots + slot) * real_width + column, values, summed)

            thread.when((piece >= start) & (piece + span <= stop), sum_piece)

        result = jax.ShapeDtypeStruct((outer, slots, real_width), summed)
        return launch_each(
            "presum", tiling.threads(slots), work, [result], rows, starts, order, below
        )[0]

    levels = {1: updates}
    while length // (top := max(levels)) > _TOP:
        levels[top * _RADIX] = presum(top * _RADIX, levels[top])
    # A small table needs all the threads that it can get.
    vectors = _VECTORS if outer * row_count * real_width >= 2**22 else 1
    tiling = _Tiling.of(outer, real_width, source.itemsize, vectors)

    def sum_row(
        thread: Thread, number: Array, run_starts: Buffer, order: Buffer, *rest: Buffer
    ) -> None:
        *terms, table = rest
        row, places = tiling.assign(number, row_count)
        [start], [stop] = run_starts.load(row), run_starts.load(row + 1)
        run = stop - start

        def add_level(span: int, level: Buffer, sums: Sums) -> Sums:
            # The top level has all of its pieces, and the others what the next one left.
            pieces = run // span if span == top else run // span % _RADIX
            first = start // span + run // span - pieces
            read = reader(tiling, places, row, span, order, level)
            return _add_terms(thread, read, first, pieces, sums)

        def add_pieces(_: Array, sums: Sums) -> Sums:
            for span, level in zip(list(levels)[:0:-1], terms[:0:-1]):
                sums = add_level(span, level, sums)
            return sums

        # Most runs are short, and skip the levels' address arithmetic.
        sums = thread.loop(jnp.minimum(run // _RADIX, 1), add_pieces, zeros(tiling))
        sums = add_level(1, terms[0], sums)
        for (s, column), values in zip(places, sums):
            offset = (row + (row // size * (outer - 1) + s) * size) * real_width + column
            _store(table, offset, values, real_view(dtype))

    result = jax.ShapeDtypeStruct((batch, outer, size, width), dtype)
    threads = tiling.threads(row_count)
    return launch_each("sum_rows", threads, sum_row, [result], starts, order, *levels.values())[0]
