"""A pass over unsorted updates, which sends each to its place in a table by an integer atomic.

Atomics on one address run one after another. To avoid that contention, each block has a cache in
shared memory, in which it first combines the updates for its commonest addresses.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import load_run
from jaxops._kernels.gpu.threads.launch import Zeros, launch_tree
from jaxops._kernels.gpu.threads.program import Buffer, Thread
from jaxops._math import fixed_point
from jaxops._math.indexing import Extents, Resolver

_IN_FLIGHT = 4
"""Elements that a thread loads before it uses the first."""

Update = Callable[[Array, Array, Array, Array], Array | None]
"""``update(slice, place, is_kept, value)`` takes one element, bound for that place in a slice.

It may return whether to mark the element for a later pass.
"""


@dataclasses.dataclass(frozen=True)
class Atomics:
    """How the kernels work.

    Attributes:
        passes: for a sum, one kernel "by slice", or two with "own scales" or a "common scale". A
            maximum or minimum takes one pass over "keys".
        shared_sums: the most sums of a block that has a slice. They take 96 KiB, and some GPUs
            allow 99.
        cached_sums: the size of the cache in a block of the other kernels. It takes up to 64 KiB.
        blocks: the most such blocks: two for each multiprocessor of an H100.
        threads: the threads of each.
        sample: for the common scale, how many evenly spread stretches, and the updates in each.
    """

    passes: Literal["by slice", "own scales", "common scale", "keys"]
    shared_sums: int = 8192
    cached_sums: int = 4096
    blocks: int = 264
    threads: int = 1024
    sample: tuple[int, int] = 64, 256

    def stays_in_shared_memory(self, extents: Extents) -> bool:
        """Whether every update is added in shared memory, and read only once in each pass."""
        if self.passes == "by slice":
            return extents.size * extents.width <= self.shared_sums
        return extents.table_elements <= self.cached_sums


class Updates:
    """The updates as a flat list of vectors, none of which crosses from one slice to the next.

    The rows of their table lie `stride` sums apart.
    """

    def __init__(
        self, updates: Array, indices: Array, resolve: Resolver, extents: Extents, stride: int
    ) -> None:
        self.arrays, self.resolve, self.extents = (updates, indices), resolve, extents
        self.stride = stride
        # The elements of one row go to neighbouring threads, whose atomics then travel together.
        self.vector = math.gcd(extents.count, 4) if extents.width == 1 else 1
        self.at_once = _IN_FLIGHT // self.vector
        self.slice_vectors = extents.count * extents.width // self.vector

    def load(self, buffers: Any, vector: Array) -> list[tuple[Array, Array, Array, Array]]:
        """The arguments of an `Update` for each element of a vector."""
        _, outer, size, count, width = self.extents
        (updates, indices), own = self.arrays, vector // self.slice_vectors
        values = load_run(buffers[0], vector * self.vector, self.vector, updates.dtype)
        first, offset = vector % self.slice_vectors * self.vector, own // outer * count
        loaded = load_run(buffers[1], offset + first // width, self.vector, indices.dtype)
        rows = [self.resolve(index).astype(vector.dtype) for index in loaded]
        return [
            (
                own,
                row * self.stride + first % width if width > 1 else row,
                row < size,
                x.astype("f4"),
            )
            for row, x in zip(rows, values)
        ]

    def for_each(
        self,
        thread: Thread,
        threads: int,
        buffers: Any,
        first: Array,
        count: Any,
        update: Update,
        only: Array | None = None,
    ) -> Array:
        """Shares `count` vectors from `first` out over the block, and gives this thread's marks.

        Bit ``i % 32`` of the marks is set if the thread's step ``i`` marked an element. With the
        marks of an earlier pass as `only`, the thread skips the steps whose bit is clear.
        """

        def take(i: Array) -> list[Array]:
            mine = [(i * self.at_once + k) * threads + thread.lane for k in range(self.at_once)]
            loaded = [self.load(buffers, first + jnp.minimum(at, count - 1)) for at in mine]
            flags = [
                update(own, place, is_kept & (at < count), x)
                for at, elements in zip(mine, loaded)
                for own, place, is_kept, x in elements
            ]
            return [flag for flag in flags if flag is not None]

        def step(i: Array, marks: Array) -> Array:
            bit = np.uint32(1) << (i % 32).astype(np.uint32)
            if only is not None:
                thread.when((only & bit) != 0, lambda: take(i))
            elif flags := take(i):
                return jnp.where(functools.reduce(operator.or_, flags), marks | bit, marks)
            return marks

        steps = (count + (self.at_once * threads - 1)) // (self.at_once * threads)
        return thread.loop(steps, step, (thread.lane * 0).astype(np.uint32))


def in_turns(thread: Thread, threads: int, count: Any, action: Callable[[Array], None]) -> None:
    """Shares the numbers below `count` out over the block."""
    turns = (count + (threads - 1) - thread.lane) // threads
    thread.loop(turns, lambda i, _: action(i * threads + thread.lane), None)


def clear_shared(thread: Thread, threads: int, count: int, *buffers: Buffer) -> None:
    vector = math.gcd(count, 4)

    def clear(at: Array) -> None:
        for buffer in buffers:
            buffer.store(at * vector, [jnp.zeros((), np.uint32)] * vector)

    in_turns(thread, threads, count // vector, clear)
    thread.barrier()


def add_to_words(words: Sequence[Buffer], at: Array, term: Array) -> None:
    """A 64-bit atomic addition. Shared memory has them only for 32 bits."""
    (low, high), word = words, term.astype(np.uint32)
    carry = low.atomic_add(at, word) + word < word
    high.atomic_add(at, (term >> 32).astype(np.uint32) + carry.astype(np.uint32))


def join_words(words: Sequence[Buffer], at: Array) -> Array:
    low, high = (word.load(at)[0].astype(np.uint64) for word in words)
    return (high << 32) | low


Destination = Callable[[int, Array], None]
"""``to(k, value)`` sends a value to this update's place in table number `k` of a pass."""


def run_pass(
    atomics: Atomics,
    name: str,
    updates: Updates,
    scales: Any,
    starts: Sequence[Any],
    send: Callable[[Thread, Any, Array, Array, Destination], None],
    to_mark: Callable[[Any, Array], Array] | None = None,
    only: Array | None = None,
    sends_zeros: bool = False,
    clears_next: bool = False,
) -> list[Array]:
    """Flat tables from one pass of ``send(thread, scales, address, x, target)`` over the updates.

    Each table is given by its dtype, or as an array of zeros. A uint64 table sums what it is sent,
    and a uint32 one keeps the largest. Zeros are skipped, unless the pass `sends_zeros`.

    If it `clears_next`, the next result is a uint64 table of zeros, which saves a later pass one
    launch. With ``to_mark(scales, x)``, a last result has each thread's marks. A pass that is given
    those as `only` sends the marked updates, and few others.
    """
    dtypes = [x.dtype if isinstance(x, Array) else x for x in starts]
    slices, slice_sums = math.prod(updates.extents[:2]), updates.extents.size * updates.stride
    sums, vectors = slices * slice_sums, slices * updates.slice_vectors
    threads, all_cached = atomics.threads, sums <= atomics.cached_sums
    tile = threads * updates.at_once
    share, slots = (
        tile * math.ceil(vectors / (atomics.blocks * tile)),
        min(sums, atomics.cached_sums),
    )
    first_words = list(itertools.accumulate((np.dtype(d).itemsize // 4 for d in dtypes), initial=0))

    # Neighbours in a row stay neighbours in the cache, so that their atomics are coalesced.
    group = min(2 ** (updates.stride.bit_length() - 1), 16, max(slots // 2, 1))

    def slot_of(address: Array) -> Array:
        # The top bits of a product with 2**32 over the golden ratio spread any stride.
        product = address // group * np.uint32(2**32 * (5**0.5 - 1) / 2)
        return (product >> (33 - (slots // group).bit_length())) * group + address % group

    def address_of(own: Array, place: Array) -> Array:
        return (own * slice_sums + place if slices > 1 else place).astype(np.uint32)

    def claim_slots(thread: Thread, buffers: Any, first: Array, tags: Buffer) -> None:
        """The first updates of the block propose their addresses, and one wins each slot."""
        firsts = [first + k * threads + thread.lane for k in range(updates.at_once)]
        sample = [u for at in firsts for u in updates.load(buffers, jnp.minimum(at, vectors - 1))]
        addresses = [address_of(own, place) for own, place, _, _ in sample]
        tickets = [
            (thread.lane * len(sample) + (k + 1)).astype(np.uint32) for k in range(len(sample))
        ]
        for address, ticket, (_, _, is_kept, _) in zip(addresses, tickets, sample):
            thread.when(is_kept, functools.partial(tags.atomic_max, slot_of(address), ticket))
        thread.barrier()
        won = [
            tags.load(slot_of(address))[0] == ticket for address, ticket in zip(addresses, tickets)
        ]
        thread.barrier()
        for address, has_won in zip(addresses, won):
            thread.when(has_won, functools.partial(tags.store, slot_of(address), [address + 1]))
        thread.barrier()

    def body(thread: Thread, operands: Any, *buffers: Buffer) -> None:
        tables, shared = buffers[: len(results)], buffers[len(results) :]
        first, number = thread.block * share, thread.block * threads + thread.lane
        caches, tags = [shared[a:b] for a, b in itertools.pairwise(first_words)], shared[-1]

        def to_table(k: int, address: Array, value: Array) -> None:
            (tables[k].atomic_add if dtypes[k] == np.uint64 else tables[k].atomic_max)(
                address, value
            )

        def to_cache(k: int, slot: Array, value: Array) -> None:
            if dtypes[k] == np.uint64:
                add_to_words(caches[k], slot, value)
            else:
                caches[k][0].atomic_max(slot, value)

        def to(address: Array, k: int, value: Array) -> None:
            if all_cached:
                return to_cache(k, address, value)
            is_cached = tags.load(slot_of(address))[0] == address + 1
            thread.when(is_cached, lambda: to_cache(k, slot_of(address), value))
            thread.when(~is_cached, lambda: to_table(k, address, value))

        def update(own: Array, place: Array, is_kept: Array, x: Array) -> Array | None:
            address = address_of(own, place)
            is_sent = is_kept if sends_zeros else is_kept & (fixed_point.magnitude(x) != 0)
            arguments = thread, operands[1], address, x, functools.partial(to, address)
            thread.when(is_sent, lambda: send(*arguments))
            return is_sent & to_mark(operands[1], x) if to_mark else None

        def flush(slot: Array) -> None:
            address = slot if all_cached else tags.load(slot)[0] - 1
            for k, words in enumerate(caches):
                value = join_words(words, slot) if len(words) == 2 else words[0].load(slot)[0]
                thread.when(value != 0, functools.partial(to_table, k, address, value))

        def clear_next(i: Array) -> None:
            at, zeros = (i * blocks * threads + number) * pair, [jnp.zeros((), np.uint64)] * pair
            thread.when(at < sums, lambda: tables[len(dtypes)].store(at, zeros))

        if clears_next:
            turns = math.ceil(sums / (pair * blocks * threads))
            thread.loop(turns, lambda i, _: clear_next(i), None)
        clear_shared(thread, threads, slots, *shared)
        if not all_cached:
            claim_slots(thread, operands[0], first, tags)
        count = jnp.minimum(vectors - first, share)
        marked = None if only is None else operands[2].load(number)[0]
        marks = updates.for_each(thread, threads, operands[0], first, count, update, marked)
        if to_mark:
            tables[-1].store(number, [marks])
        thread.barrier()
        in_turns(thread, threads, slots, flush)

    shared = [jax.ShapeDtypeStruct((slots,), np.uint32)] * (first_words[-1] + (not all_cached))
    blocks, pair = math.ceil(vectors / share), math.gcd(sums, 2)
    results: list[Any] = [x if isinstance(x, Array) else Zeros((sums,), x) for x in starts]
    if clears_next:
        results.append(jax.ShapeDtypeStruct((sums,), np.uint64))
    if to_mark:
        results.append(jax.ShapeDtypeStruct((blocks * threads,), np.uint32))
    return launch_tree(name, blocks, body, (updates.arrays, scales, only), results, shared, threads)
