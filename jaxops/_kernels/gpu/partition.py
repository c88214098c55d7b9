"""Groups a list of indices into buckets of consecutive rows, as one pass of a radix sort does.

One kernel counts the entries of each bucket, and a second moves them. Each block reserves its space
in a bucket with an atomic, so the order within a bucket changes from run to run.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.passes import clear_shared, in_turns
from jaxops._kernels.gpu.threads.launch import Zeros, launch_tree
from jaxops._kernels.gpu.threads.program import WARP, Buffer, Thread
from jaxops._math.indexing import Resolver
from jaxops._math.words import bits

MOST_BUCKETS = 24 * 2**10 - 2
"""The counters of one list's buckets then fit in 96 KiB of shared memory."""


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How the entries are shared out. Each block takes one tile of consecutive entries.

    Attributes:
        threads: the threads of a block.
        each: the entries that a thread takes. A tile must have fewer than 2**16.
        staged_buckets: with up to this many buckets in a list, a block groups its tile in shared
            memory first, so that its stores are coalesced. That made them two to three times as
            fast on an H100. With more buckets, a tile has too few entries in each.
    """

    threads: int = 1024
    each: int = 8
    staged_buckets: int = 4096


class Partition(NamedTuple):
    """The entries in the order of their buckets. Those whose index is dropped are left out.

    Attributes:
        records: a pair of uint32 for each entry. The first is its row, counted through the buckets
            of all the lists. The second is the bits of its float32 value, or else its position.
        starts: where each bucket starts in `records`, and where the last one stops.
    """

    records: Any
    starts: Any


def _ranks(thread: Thread, counters: Buffer, buckets: list[Array]) -> list[Array]:
    """Counts a thread's entries, and gives each its number among the block's in the same bucket.

    Atomics on one counter run one after another. So a warp whose entries all go to one bucket, as
    in a sorted list, counts them with a single atomic.
    """
    lane, zero = thread.lane % WARP, buckets[0] * 0
    first = thread.shuffle(buckets[0], zero)
    differences = functools.reduce(operator.or_, [bucket ^ first for bucket in buckets])
    for step in range(WARP.bit_length() - 1):
        differences |= thread.shuffle(differences, lane ^ (1 << step))

    def only_if(condition: Array, action: Any, otherwise: Any) -> Any:
        return thread.loop(condition.astype(lane.dtype), lambda *_: action(), otherwise)

    count_all = functools.partial(counters.atomic_add, first, zero + WARP * len(buckets))
    base = thread.shuffle(only_if((differences == 0) & (lane == 0), count_all, zero), zero)
    return only_if(
        differences != 0,
        lambda: [counters.atomic_add(bucket, zero + 1) for bucket in buckets],
        [base + lane.astype(np.uint32) + k * WARP for k in range(len(buckets))],
    )


def partition(
    sizes: Tiles, indices: Array, values: Array | None, resolve: Resolver, shift: int
) -> Partition:
    """Partitions each list of ``(lists, count)`` indices into buckets of ``2**shift`` rows."""
    (lists, count), buckets = indices.shape, math.ceil(resolve.size / 2**shift)
    threads, each, tile = sizes.threads, sizes.each, sizes.threads * sizes.each
    tiles = math.ceil(count / tile)
    # Two more counters are for the dropped and the staged entries. They are cleared four at a time.
    counted = math.ceil((buckets + 2) / 4) * 4

    def ranked(thread: Thread, operands: Any, counters: Buffer) -> list[tuple]:
        """Fills the counters, and gives the bucket, rank and record of a thread's entries."""
        own, number = thread.block // tiles, thread.block % tiles * threads + thread.lane
        first = number // WARP * (WARP * each) + number % WARP
        entries = [first + k * WARP for k in range(each)]
        positions = [own * count + jnp.minimum(at, count - 1) for at in entries]
        rows = [resolve(operands[0].load(at)[0]).astype(np.uint32) for at in positions]
        payloads = [
            bits(operands[1].load(at)[0].astype(np.float32)) if operands[1] else at
            for at in positions
        ]
        chosen = [
            jnp.where((at < count) & (row < resolve.size), row >> shift, buckets)
            for at, row in zip(entries, rows)
        ]
        clear_shared(thread, threads, counted, counters)
        ranks = _ranks(thread, counters, chosen)
        thread.barrier()
        records = [[row + own * (buckets << shift), x] for row, x in zip(rows, payloads)]
        return list(zip(chosen, ranks, records))

    def each_counter(thread: Thread, counters: Buffer, action: Callable[..., Any]) -> None:
        """Runs ``action(bucket, its number in all the lists, counter)`` for nonzero counters."""

        def step(bucket: Array) -> None:
            [counter], first = counters.load(bucket), thread.block // tiles * buckets
            thread.when(counter != 0, lambda: action(bucket, first + bucket, counter))

        in_turns(thread, threads, buckets, step)
        thread.barrier()

    def move(thread: Thread, entries: list[tuple], start: Callable, records: Buffer) -> None:
        def store(bucket: Array, rank: Array, record: list[Array]) -> None:
            records.store(2 * (start(bucket) + rank).astype(thread.lane.dtype), record)

        for entry in entries:
            thread.when(entry[0] < buckets, functools.partial(store, *entry))

    def count_buckets(thread: Thread, operands: Any, lengths: Buffer, counters: Buffer) -> None:
        ranked(thread, operands, counters)
        each_counter(thread, counters, lambda _, at, amount: lengths.atomic_add(at, amount))

    def fill(
        thread: Thread, operands: Any, ends: Buffer, records: Buffer, counters: Buffer
    ) -> None:
        def reserve(bucket: Array, at: Array, amount: Array) -> None:
            counters.store(bucket, [ends.atomic_add(at, amount)])

        entries = ranked(thread, operands, counters)
        each_counter(thread, counters, reserve)
        move(thread, entries, lambda bucket: counters.load(bucket)[0], records)

    def stage_and_fill(thread: Thread, operands: Any, *buffers: Buffer) -> None:
        ends, records, counters, stage = buffers

        # A counter first holds the start of its bucket in the stage, beside its count. It then
        # holds the distance from the stage to the bucket's place in `records`.
        def reserve_stage(bucket: Array, _: Array, amount: Array) -> None:
            counters.store(bucket, [counters.atomic_add(buckets + 1, amount) << 16 | amount])

        def reserve(bucket: Array, at: Array, both: Array) -> None:
            counters.store(bucket, [ends.atomic_add(at, both & 0xFFFF) - (both >> 16)])

        def copy(at: Array) -> None:
            record = stage.load(2 * at, 2)
            [distance] = counters.load((record[0] >> shift) - thread.block // tiles * buckets)
            records.store(2 * (distance + at.astype(np.uint32)).astype(at.dtype), record)

        entries = ranked(thread, operands, counters)
        each_counter(thread, counters, reserve_stage)
        move(thread, entries, lambda bucket: counters.load(bucket)[0] >> 16, stage)
        thread.barrier()
        each_counter(thread, counters, reserve)
        in_turns(thread, threads, counters.load(buckets + 1)[0], copy)

    def run(name: str, body: Any, values: Any, results: list, *sizes: int) -> list[Array]:
        shared = [jax.ShapeDtypeStruct((size,), np.uint32) for size in (counted, *sizes)]
        return launch_tree(name, lists * tiles, body, (indices, values), results, shared, threads)

    [lengths] = run(
        "count_buckets", count_buckets, None, [Zeros((lists * buckets + 1,), np.uint32)]
    )
    starts = jnp.cumsum(lengths, dtype=np.uint32) - lengths
    results = [starts, jax.ShapeDtypeStruct((lists * count, 2), np.uint32)]
    body, stage = (stage_and_fill, [2 * tile]) if buckets <= sizes.staged_buckets else (fill, [])
    return Partition(run("fill_buckets", body, values, results, *stage)[1], starts)
