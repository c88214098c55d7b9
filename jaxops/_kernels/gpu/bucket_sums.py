"""Sums of narrow rows into a table that is too large for the cache.

The terms are partitioned by their rows, into buckets whose sums fit in shared memory. One block
then adds up each bucket with `SharedSums`, whose result does not depend on the order of the terms,
and writes its part of the table once.

Skewed indices can put most terms in one bucket. So a bucket with at least ``2 * chunk`` entries
counts as long, and is cut into chunks, the last of which takes the remainder. Each chunk's block
adds its sums into the bucket's scratch table. The chunk that starts at entry ``p`` goes to block
``p // chunk``, and a long bucket that starts there uses the table ``p // (2 * chunk)``.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import load_offset
from jaxops._kernels.gpu.partition import MOST_BUCKETS, Partition, Tiles, partition
from jaxops._kernels.gpu.passes import join_words
from jaxops._kernels.gpu.shared_sums import EachTerm, SharedSums
from jaxops._kernels.gpu.threads.launch import Zeros, launch_tree
from jaxops._kernels.gpu.threads.program import Buffer, Thread
from jaxops._math import fixed_point
from jaxops._math.indexing import Extents, Resolver
from jaxops._math.words import from_bits

_IN_FLIGHT = 8
"""Terms that a thread loads before it uses the first. With 4, gathered rows took a fifth longer."""


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The sizes of the kernels.

    Attributes:
        sums: the most sums of a bucket. They take 12 bytes each.
        threads: the threads of a block that sums. With 1024, rows of 8 took 1.5 times as long.
        chunk: the fewest terms in a chunk.
        chunks: the most chunks, which bounds the scratch tables at 24 MiB.
        tiles: the sizes of the partition.
    """

    sums: int = 8192
    threads: int = 512
    chunk: int = 2**15
    chunks: int = 512
    tiles: Tiles = dataclasses.field(default_factory=Tiles)

    def shift(self, width: int) -> int:
        """The base-2 logarithm of the rows in a bucket."""
        return (self.sums // width).bit_length() - 1

    def can_sum(self, extents: Extents) -> bool:
        """Whether the buckets' counters fit in shared memory, and the positions in 32 bits."""
        batch, outer, size, count, width = extents
        return size <= MOST_BUCKETS << self.shift(width) and batch * outer * count < 2**31


class _Summer:
    """The kernels of one call. Their operands are a `Partition`, the terms, and scratch tables."""

    def __init__(self, sizes: Buckets, extents: Extents) -> None:
        batch, outer, size, count, width = self.extents = extents
        self.threads, self.shift = sizes.threads, sizes.shift(width)
        self.sums, self.buckets = width << self.shift, math.ceil(size / 2**self.shift)
        self.chunk = max(sizes.chunk // width, batch * outer * count // sizes.chunks)
        self.tables = batch * count // (2 * self.chunk)
        self.spare = fixed_point.spare_bits(count)

    def _launch(self, name: str, blocks: int, body: Any, operands: Any, result: Any) -> Array:
        shared, blocks = SharedSums.types(self.sums), self.extents.outer * blocks
        return launch_tree(name, blocks, body, operands, [result], shared, self.threads)[0]

    def _scratch(self, outer: Array, start: Array) -> Array:
        """Where the scratch table of the long bucket from `start` begins."""
        return (outer * self.tables + start // (2 * self.chunk)) * self.sums

    def _terms(
        self, thread: Thread, operands: Any, outer: Array, start: Array, stop: Array
    ) -> EachTerm:
        """The terms of the entries from `start` to `stop`, which are in one bucket."""
        (parts, terms, *_), (_, outers, _, count, width) = operands, self.extents
        length, tile = (stop - start) * width, _IN_FLIGHT * self.threads

        def load(element: Array) -> tuple[Array, Array]:
            row, payload = parts.records.load(2 * (start + element // width), 2)
            place = row % 2**self.shift * width + element % width
            if terms is None:
                return place, from_bits(payload)
            entry = payload.astype(start.dtype)
            if outers > 1:
                entry += (entry // count * (outers - 1) + outer) * count
            return place, terms.load(entry * width + element % width)[0].astype(np.float32)

        def each_term(action: Callable[[Array, Array], None]) -> None:
            def step(i: Array, _: None) -> None:
                mine = [i * tile + k * self.threads + thread.lane for k in range(_IN_FLIGHT)]
                loaded = [load(jnp.minimum(at, length - 1)) for at in mine]
                for at, term in zip(mine, loaded):
                    thread.when(at < length, functools.partial(action, *term))

            thread.loop((length + (tile - 1)) // tile, step, None)

        return each_term

    def _over_chunks(self, name: str, work: Any, operands: Any, dtype: Any) -> Array:
        """Scratch tables from ``work(sums, each_term, operands, table, first)`` for each chunk."""
        batch, outers, _, count, _ = self.extents
        chunk, stretches = self.chunk, math.ceil(batch * count / self.chunk)

        def body(thread: Thread, operands: Any, table: Buffer, *shared: Buffer) -> None:
            outer, stretch = thread.block // stretches, thread.block % stretches * chunk
            (records, starts), last = operands[0], stretch + (chunk - 1)

            def find_chunk() -> None:
                bucket = load_offset(records, 2 * last) >> self.shift
                start, stop = load_offset(starts, bucket), load_offset(starts, bucket + 1)
                first = stretch + start % chunk

                def run() -> None:
                    end = jnp.where(first + 2 * chunk > stop, stop, first + chunk)
                    sums = SharedSums(thread, self.threads, self.sums, *shared)
                    each_term = self._terms(thread, operands, outer, first, end)
                    work(sums, each_term, operands, table, self._scratch(outer, start))

                thread.when((stop - start >= 2 * chunk) & (first + chunk <= stop), run)

            thread.when(last < starts.load(batch * self.buckets)[0], find_chunk)

        result = Zeros((outers * self.tables * self.sums,), dtype)
        return self._launch(name, stretches, body, operands, result)

    def _long_buckets(self, *operands: Any) -> tuple[Array, Array]:
        """The scratch tables: the scale of each sum, and its total."""

        def find(sums: SharedSums, terms: EachTerm, _: Any, table: Buffer, first: Array) -> None:
            def flush(at: Array) -> None:
                [scale] = sums.largest.load(at)
                sums.thread.when(scale != 0, lambda: table.atomic_max(first + at, scale))

            sums.find_scales(terms)
            sums.each_sum(flush)

        def add(sums: SharedSums, terms: EachTerm, given: Any, table: Buffer, first: Array) -> None:
            def flush(at: Array) -> None:
                total = join_words(sums.words, at)
                sums.thread.when(total != 0, lambda: table.atomic_add(first + at, total))

            sums.each_sum(lambda at: sums.largest.store(at, given[2].load(first + at)))
            sums.thread.barrier()
            sums.add(terms, self.spare)
            sums.each_sum(flush)

        largest = self._over_chunks("find_chunk_scales", find, operands, np.uint32)
        return largest, self._over_chunks("sum_chunks", add, (*operands, largest), np.uint64)

    def table(self, parts: Partition, terms: Array | None, dtype: np.dtype) -> Array:
        batch, outers, size, _, width = self.extents
        buckets = batch * self.buckets
        scratch = self._long_buckets(parts, terms) if self.tables else ()

        def body(thread: Thread, operands: Any, table: Buffer, *shared: Buffer) -> None:
            outer, bucket = thread.block // buckets, thread.block % buckets
            start, stop = (load_offset(operands[0].starts, at) for at in (bucket, bucket + 1))
            sums = SharedSums(thread, self.threads, self.sums, *shared)

            def add_up() -> None:
                each_term = self._terms(thread, operands, outer, start, stop)
                sums.find_scales(each_term)
                sums.add(each_term, self.spare)

            def copy(at: Array) -> None:
                [scale], [total] = (x.load(self._scratch(outer, start) + at) for x in operands[2:])
                for buffer, value in zip(shared, (scale, total, total >> 32)):
                    buffer.store(at, [value])

            def copy_all() -> None:
                sums.each_sum(copy)
                thread.barrier()

            thread.when(stop - start < 2 * self.chunk, add_up)
            if scratch:
                thread.when(stop - start >= 2 * self.chunk, copy_all)
            own, first = bucket // self.buckets * outers + outer, bucket % self.buckets * self.sums
            sums.write(table, own * (size * width), first, size * width, self.spare)

        result = jax.ShapeDtypeStruct((batch, outers, size, width), dtype)
        operands = parts, terms, *scratch
        return self._launch("sum_buckets", buckets, body, operands, result)


def summed(
    sizes: Buckets,
    updates: Array,
    indices: Array,
    resolve: Resolver,
    extents: Extents,
    dtype: np.dtype,
) -> Array:
    """The ``(batch, outer, size, width)`` table of sums, rounded once to `dtype`."""
    # A scalar moves with its index. Longer rows stay where they are, and are gathered.
    moved, kept = (updates, None) if extents.outer * extents.width == 1 else (None, updates)
    lists = indices.reshape(extents.batch, extents.count)
    parts = partition(sizes.tiles, lists, moved, resolve, sizes.shift(extents.width))
    return _Summer(sizes, extents).table(parts, kept, dtype)
