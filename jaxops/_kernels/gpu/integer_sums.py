"""Sums of narrow rows without a sort, by the integer atomics of `jaxops._math.fixed_point`.

Where a slice of the table fits in shared memory, one block makes both passes over its updates.
Otherwise each pass is a kernel. Atomics on one address wait for each other, so each block then
gathers those for its commonest addresses in shared memory first.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import Resolve, load_run
from jaxops._kernels.gpu.threads.launch import launch_tree
from jaxops._kernels.gpu.threads.program import LANES, Buffer, Thread
from jaxops._math import fixed_point
from jaxops._math.indexing import Extents

_SHARED_SUMS = 8192
"""The most sums of one block. They take 96 KiB, and some GPUs allow 99."""
_MOST_PARTS = 4
"""The most blocks that share out a slice of the table. Each reads all of the slice's updates."""
_SLICE_THREADS = 1024
_CACHED_SUMS = 2048
_CACHE_THREADS = 256
_BLOCKS = 1056
"""The most blocks of a pass over all the updates: eight for each multiprocessor of an H100."""
_VECTORS = 2
"""Vectors that a thread loads before it uses the first."""

Update = Callable[[Array, Array, Array, Array], None]
"""``update(slice, place, is_kept, value)`` takes one element, bound for that place in a slice."""


def can_sum(dtype: np.dtype, extents: Extents) -> bool:
    """Whether these kernels can sum such updates."""
    batch, outer, size, count, width = extents
    return (
        dtype.name in ("float16", "bfloat16", "float32")
        and count <= fixed_point.MOST_TERMS
        and batch * outer * size * width < 2**31
    )


def sums_by_slice(extents: Extents) -> bool:
    """Whether one kernel does it all. That needs many slices, or little work in each."""
    batch, outer, size, count, width = extents
    busy = batch * outer >= 64 or count * width <= 2**14
    return busy and size * width <= _SHARED_SUMS * _MOST_PARTS


class _Updates:
    """The updates as a flat list of vectors, none of which crosses from one slice to the next."""

    def __init__(self, updates: Array, indices: Array, resolve: Resolve, extents: Extents) -> None:
        self.arrays, self.resolve, self.extents = (updates, indices), resolve, extents
        self.vector = math.gcd(extents.count * extents.width, 4)
        self.slice_vectors = extents.count * extents.width // self.vector

    def load(self, buffers: Any, vector: Array) -> list[tuple[Array, Array, Array, Array]]:
        """The arguments of an `Update` for each element of a vector."""
        _, outer, size, count, width = self.extents
        (updates, indices), own = self.arrays, vector // self.slice_vectors
        values = load_run(buffers[0], vector * self.vector, self.vector, updates.dtype)
        first, offset = vector % self.slice_vectors * self.vector, own // outer * count
        if width == 1:
            loaded = load_run(buffers[1], offset + first, self.vector, indices.dtype)
        else:
            loaded = [buffers[1].load(offset + (first + k) // width)[0] for k in range(self.vector)]
        rows = [self.resolve(index).astype(vector.dtype) for index in loaded]
        return [
            (
                own,
                row * width + (first + k) % width if width > 1 else row,
                row < size,
                x.astype("f4"),
            )
            for k, (row, x) in enumerate(zip(rows, values))
        ]

    def for_each(
        self, thread: Thread, threads: int, buffers: Any, first: Array, count: Any, update: Update
    ) -> None:
        """Shares `count` vectors from `first` out over the block."""

        def step(i: Array, _: None) -> None:
            mine = [(i * _VECTORS + k) * threads + thread.lane for k in range(_VECTORS)]
            loaded = [self.load(buffers, first + jnp.minimum(at, count - 1)) for at in mine]
            for at, elements in zip(mine, loaded):
                for own, place, is_kept, x in elements:
                    update(own, place, is_kept & (at < count), x)

        thread.loop((count + (_VECTORS * threads - 1)) // (_VECTORS * threads), step, None)


def _in_turns(thread: Thread, threads: int, count: int, action: Callable[[Array], None]) -> None:
    """Shares the numbers below `count` out over the block."""
    turns = (count + (threads - 1) - thread.lane) // threads
    thread.loop(turns, lambda i, _: action(i * threads + thread.lane), None)


def _clear(thread: Thread, threads: int, count: int, *buffers: Buffer) -> None:
    def clear(at: Array) -> None:
        for buffer in buffers:
            buffer.store(at, [jnp.zeros((), np.uint32)])

    _in_turns(thread, threads, count, clear)
    thread.barrier()


def _add_to_words(words: Sequence[Buffer], at: Array, term: Array) -> None:
    """A 64-bit atomic addition. Shared memory has them only for 32 bits."""
    (low, high), word = words, term.astype(np.uint32)
    carry = low.atomic_add(at, word) + word < word
    high.atomic_add(at, (term >> 32).astype(np.uint32) + carry.astype(np.uint32))


def _join_words(words: Sequence[Buffer], at: Array) -> Array:
    low, high = (word.load(at)[0].astype(np.uint64) for word in words)
    return (high << 32) | low


def _by_slice(updates: _Updates, dtype: np.dtype) -> Array:
    batch, outer, size, count, width = updates.extents
    sums, spare = size * width, fixed_point.spare_bits(count)
    parts = math.ceil(sums / _SHARED_SUMS)
    share = math.ceil(sums / parts)
    work = max(share, updates.slice_vectors) / 4
    threads = min(_SLICE_THREADS, LANES * 2 ** math.ceil(math.log2(math.ceil(work / LANES))))

    def body(thread: Thread, buffers: Any, table: Buffer, largest: Buffer, *words: Buffer) -> None:
        own, first = thread.block // parts, thread.block % parts * share

        def each_update(action: Callable[[Array, Array], None]) -> None:
            def update(_: Array, place: Array, is_kept: Array, x: Array) -> None:
                at = place - first
                thread.when(is_kept & (at < share), lambda: action(at, x))

            vectors = updates.slice_vectors
            updates.for_each(thread, threads, buffers, own * vectors, vectors, update)
            thread.barrier()

        def add(at: Array, x: Array) -> None:
            _add_to_words(words, at, fixed_point.encode(x, largest.load(at)[0], spare))

        def write(at: Array) -> None:
            total = fixed_point.decode(_join_words(words, at), largest.load(at)[0], spare)
            thread.when(first + at < sums, lambda: table.store(own * sums + first + at, [total]))

        _clear(thread, threads, share, largest, *words)
        each_update(lambda at, x: largest.atomic_max(at, fixed_point.magnitude(x)))
        each_update(add)
        _in_turns(thread, threads, share, write)

    result = jax.ShapeDtypeStruct((batch, outer, size, width), dtype)
    shared = [jax.ShapeDtypeStruct((share,), np.uint32)] * 3
    blocks = batch * outer * parts
    return launch_tree("sum_slices", blocks, body, updates.arrays, [result], shared, threads)[0]


def _pass(updates: _Updates, largest: Array | None) -> Array:
    """The flat table of the largest magnitudes or, given that, of the encoded sums."""
    batch, outer, size, count, width = updates.extents
    sums, spare = batch * outer * size * width, fixed_point.spare_bits(count)
    vectors, threads = batch * outer * updates.slice_vectors, _CACHE_THREADS
    share = threads * _VECTORS * max(2, math.ceil(vectors / (_BLOCKS * threads * _VECTORS)))
    all_cached = sums <= 2 * _CACHED_SUMS
    slots = sums if all_cached else _CACHED_SUMS

    def slot_of(address: Array) -> Array:
        # The top bits of a product with 2**32 over the golden ratio spread any stride.
        return address * np.uint32(2**32 * (5**0.5 - 1) / 2) >> (33 - slots.bit_length())

    def address_of(own: Array, place: Array) -> Array:
        return (own * (size * width) + place if batch * outer > 1 else place).astype(np.uint32)

    def claim_slots(thread: Thread, buffers: Any, first: Array, tags: Buffer) -> None:
        """Each thread proposes the address of one update, and one proposal wins each slot."""
        vector = jnp.minimum(first + thread.lane * (share // threads), vectors - 1)
        own, place, is_kept, _ = updates.load(buffers, vector)[0]
        address, ticket = address_of(own, place), thread.lane.astype(np.uint32) + 1
        thread.when(is_kept, lambda: tags.atomic_max(slot_of(address), ticket))
        thread.barrier()
        won = tags.load(slot_of(address))[0] == ticket
        thread.barrier()
        thread.when(won, lambda: tags.store(slot_of(address), [address + 1]))
        thread.barrier()

    def body(thread: Thread, operands: Any, table: Buffer, *shared: Buffer) -> None:
        (buffers, scales), first = operands, thread.block * share
        *words, tags = (*shared, shared[0]) if all_cached else shared

        def update(own: Array, place: Array, is_kept: Array, x: Array) -> None:
            address = address_of(own, place)
            slot = address if all_cached else slot_of(address)
            if scales:
                [scale] = scales.load(jnp.minimum(address, sums - 1))
                term = fixed_point.encode(x, scale, spare)
                in_cache = functools.partial(_add_to_words, words, slot, term)
                in_table: Any = functools.partial(table.atomic_add, address, term)
            else:
                in_cache = functools.partial(words[0].atomic_max, slot, fixed_point.magnitude(x))
                in_table = functools.partial(table.atomic_max, address, fixed_point.magnitude(x))
            if all_cached:
                thread.when(is_kept, in_cache)
                return
            is_cached = tags.load(slot)[0] == address + 1
            thread.when(is_kept & is_cached, in_cache)
            thread.when(is_kept & ~is_cached, in_table)

        def flush(slot: Array) -> None:
            address = slot if all_cached else tags.load(slot)[0] - 1
            total = _join_words(words, slot) if scales else words[0].load(slot)[0]
            atomic: Any = table.atomic_add if scales else table.atomic_max
            thread.when(total != 0, lambda: atomic(address, total))

        _clear(thread, threads, slots, *shared)
        if not all_cached:
            claim_slots(thread, buffers, first, tags)
        updates.for_each(
            thread, threads, buffers, first, jnp.minimum(vectors - first, share), update
        )
        thread.barrier()
        _in_turns(thread, threads, slots, flush)

    name, dtype = ("find_scales", np.uint32) if largest is None else ("sum_integers", np.uint64)
    shared = [jax.ShapeDtypeStruct((slots,), np.uint32)] * (
        1 + (largest is not None) + (not all_cached)
    )
    operands, blocks = (updates.arrays, largest), math.ceil(vectors / share)
    return launch_tree(name, blocks, body, operands, [jnp.zeros(sums, dtype)], shared, threads)[0]


def summed(
    updates: Array, indices: Array, resolve: Resolve, extents: Extents, dtype: np.dtype
) -> Array:
    """The table of sums, rounded once to `dtype`. Its shape is for the caller to set."""
    flat = _Updates(updates, indices, resolve, extents)
    if sums_by_slice(extents):
        return _by_slice(flat, dtype)
    largest = _pass(flat, None)
    total = _pass(flat, largest)
    return fixed_point.decode(total, largest, fixed_point.spare_bits(extents.count)).astype(dtype)
