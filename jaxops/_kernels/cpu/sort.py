"""A parallel, stable radix sort of entries by the row that they go to.

It first checks whether the entries are already sorted, and if so moves nothing. So sorted ids are
fast without `indices_are_sorted`, and a false promise does no harm.

The ids may be a NumPy array that JAX shares with the caller, who may refill it during the call. The
order is then meaningless, so no address may rely on it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.rows import Reader, load_offset
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import (
    Buffer,
    Phase,
    bisect,
    branch,
    each,
    either,
    local,
    loop,
    when,
)
from jaxops._math.indexing import Resolver

_LANES = 16
_FIRST_CACHE_ENTRIES, _CACHED_ENTRIES = 2**12, 2**17
"""Lists of these lengths stay in a core's L1 cache and in its L2 cache."""


class Order(NamedTuple):
    """A list of entries, sorted by row. An entry whose row is outside the table comes last.

    Attributes:
        given: the index of each entry.
        start: one number. If the entries were already sorted, it counts the dropped entries at the
            front, and `rows` and `entries` are not written. Otherwise it is -1.
        rows: the rows in ascending order.
        entries: the original position of each sorted entry.
    """

    given: Any
    start: Any
    rows: Any
    entries: Any


def load_rows(buffer: Buffer, resolve: Resolver, at: Any, count: int | None = None) -> Array:
    """The rows of some indices, with the table's size for those that are dropped.

    A row resolves to itself, so the buffer may hold either.
    """
    rows, unsigned = buffer.load(at, count), np.dtype(f"u{buffer.dtype.itemsize}")
    if resolve == Resolver(resolve.size):
        rows = lax.min(lax.convert_element_type(rows, unsigned), unsigned.type(resolve.size))
    else:
        rows = resolve(rows)
    return lax.convert_element_type(rows, buffer.dtype if count else np.int64)


def _load_place(buffer: Buffer, at: Any, length: int) -> Array:
    """Loads a position, clamped into a list of this length whatever the buffer holds."""
    return lax.min(buffer.load(at).astype(np.uint32), np.uint32(length - 1)).astype(np.int64)


class Sorted:
    """Reads an `Order` inside a kernel. `at` is a position in the sorted list, from `start` on."""

    def __init__(self, order: Order, resolve: Resolver) -> None:
        self.order, self.resolve, self.size = order, resolve, resolve.size
        self.length = order.given.size
        start = load_offset(order.start, 0)
        self.is_moved, self.start = start < 0, lax.max(start, 0)
        self.rows = either(self.is_moved, order.rows, order.given)

    def row(self, at: Any) -> Any:
        """The row at a position. It is `size` for a dropped entry, and at the end of the list."""
        return branch(
            at < self.length, lambda: load_rows(self.rows, self.resolve, at), lambda: self.size
        )

    def entry(self, at: Any) -> Any:
        entries = self.order.entries
        return branch(self.is_moved, lambda: _load_place(entries, at, self.length), lambda: at)

    def bisect(self, is_before: Callable[[Array, Array], Array]) -> Array:
        """The first position where ``is_before(at, row)`` does not hold."""
        rows, resolve = self.rows, self.resolve
        return bisect(
            self.start, self.length, lambda at: is_before(at, load_rows(rows, resolve, at))
        )

    def first_of(self, row: Any) -> Any:
        return self.bisect(lambda _, own: own < row)

    def prefetch(self, reader: Reader, outer: Any, at: Array, column: Any) -> None:
        """Prefetches a later entry's term, and the source and weights of a still later entry."""
        terms = reader.terms

        def prefetch_lists() -> None:
            later = lax.min(at + 2 * reader.distance, self.length - 1)
            entry = load_offset(self.order.entries, later)
            for lists in filter(None, (terms.sources, terms.weights)):
                lists.prefetch(entry * (lists.size // self.length))

        reader.prefetch(
            outer, lambda: self.entry(lax.min(at + reader.distance, self.length - 1)), column
        )
        if terms.sources and self.length > _FIRST_CACHE_ENTRIES:
            when(self.is_moved, prefetch_lists)


@dataclasses.dataclass(frozen=True)
class Sort:
    """The sort's configuration: `chunks` tasks, and digits of up to `bits` bits for each pass.

    The low `skipped` bits of the rows are not sorted.
    """

    chunks: int
    bits: int
    skipped: int = 0

    @classmethod
    def of(cls, entries: int, size: int, skipped: int = 0, in_order: bool = False) -> "Sort":
        """The fastest sort of rows below `size`. `in_order` says they are probably sorted."""
        bits = (-(-size >> skipped)).bit_length()
        # With this many bits, several threads could need two passes where one thread needs one.
        if entries <= 2**17 and 9 < bits <= min(16, entries.bit_length() + 1):
            return cls(1, bits, skipped)
        # Entries that are in order are only checked, which is too quick to be worth many threads.
        chunks = min(math.ceil(entries / (2**17 if in_order else 2**14)), 64)
        # Threads would share cache lines if a chunk had few entries for each digit.
        return cls(chunks, min(11, max(8, (entries // chunks).bit_length() - 6)), skipped)

    def __call__(self, target: Target, rows: Array, resolve: Resolver) -> Order:
        # Dropped entries must come after the last bucket, so they count as a row beyond it.
        bits = (-(-resolve.size >> self.skipped)).bit_length()
        passes = math.ceil(bits / self.bits)
        digit = math.ceil(bits / passes)
        lists = [jax.ShapeDtypeStruct(rows.shape, dtype) for dtype in (rows.dtype, np.int32)]
        start, counts = (jax.ShapeDtypeStruct(x, np.int32) for x in ((1,), (self.chunks, 2**digit)))
        results = [start, counts, *lists * min(passes, 2)]
        found = launch(target, _sort, rows, results, resolve, passes, self.skipped)
        return Order(rows, found[0], *found[2:4])


def _sort(
    _: Processor,
    resolve: Resolver,
    passes: int,
    skipped: int,
    given: Buffer,
    start: Buffer,
    counts: Buffer,
    *lists: Buffer,
) -> list[Phase]:
    (chunks, radix), length = counts.shape, given.size
    size = resolve.size
    share = math.ceil(length / chunks)

    def bounds(chunk: Any) -> tuple[Any, Any]:
        return lax.min(chunk * share, length), lax.min(chunk * share + share, length)

    def find_falls(chunk: Any) -> None:
        """Counts the descents, where a row is below the one before, and sums their positions."""

        def step(lanes: int, at: Array, sums: list[Array]) -> list[Array]:
            falls = load_rows(given, resolve, at, lanes) < load_rows(given, resolve, at - 1, lanes)
            places = np.arange(lanes, dtype=np.int32) + at.astype(np.int32)
            return [sums[0] + falls.astype(np.int32), sums[1] + jnp.where(falls, places, 0)]

        first, stop = bounds(chunk)
        first = lax.max(first, 1)
        middle = stop - (lax.max(stop - first, 0) & (_LANES - 1))
        found = [
            loop(a, b, functools.partial(step, lanes), [np.zeros(lanes, np.int32)] * 2, lanes)
            for a, b, lanes in ((first, middle, _LANES), (middle, stop, 1))
        ]
        for k, (many, last) in enumerate(zip(*found)):
            counts.store(chunk * radix + k, many.sum(dtype=np.int32) + last[0])

    def decide(_: Any) -> None:
        zeros = np.zeros(2, np.int32)
        sums = loop(0, chunks, lambda k, sums: sums + counts.load(k * radix, 2), zeros)
        falls, place = sums[0], sums[1]
        # One descent is allowed if it ends the dropped entries at the front of the list.
        is_sorted = falls <= (load_rows(given, resolve, 0) == size).astype(np.int32)
        start.store(0, jnp.where(is_sorted, place, -1))

    def digit_of(number: int, row: Array) -> Array:
        key = lax.select(row < size, row, row + (2**skipped - 1)) if size % 2**skipped else row
        return (key >> (skipped + number * (radix.bit_length() - 1))) & (radix - 1)

    def count(number: int, rows: Buffer, chunk: Any) -> None:
        def step(at: Array) -> None:
            place = chunk * radix + digit_of(number, load_rows(rows, resolve, at))
            counts.store(place, counts.load(place) + 1)

        counts.fill(chunk * radix, chunk * radix + radix, 0)
        each(*bounds(chunk), step)

    def move(number: int, old: tuple, new: tuple, chunk: Any) -> None:
        # Only a sort with a single chunk may have a radix that is too large for the stack.
        places = counts if chunks == 1 else local(radix, np.int32, counts.faults)
        lanes = min(radix, _LANES)

        def find_places(digit: Any, before: Array) -> Array:
            """A digit's entries follow all the lower digits, and its own from earlier chunks."""

            def add(k: Array, sums: Array) -> Array:
                return sums + counts.load(k * radix + digit, lanes)

            earlier = loop(0, chunk, add, np.zeros(lanes, np.int32))
            ends = totals = jnp.asarray(loop(chunk, chunks, add, earlier))
            for shift in (2**k for k in range(lanes.bit_length() - 1)):
                ends += lax.concatenate([np.zeros(shift, np.int32), ends[:-shift]], 0)
            places.store(digit, before + ends - totals + earlier)
            return before + ends[-1]

        def step(at: Array) -> None:
            row = load_rows(old[0], resolve, at)
            place = _load_place(places, digit := digit_of(number, row), length)
            places.store(digit, place + 1)
            # Stores stall on one another's cache misses, so each list's next line is prefetched.
            for buffer in new if length > _CACHED_ENTRIES else ():
                buffer.prefetch(place + _LANES)
            new[0].store(place, row)
            new[1].store(place, old[1].load(at) if old[1] else at)

        loop(0, radix, find_places, np.int32(0), lanes)
        each(*bounds(chunk), step)

    def unless_sorted(work: Callable[..., None], *args: Any) -> Phase:
        return Phase(chunks, lambda chunk: when(start.load(0) < 0, lambda: work(*args, chunk)))

    phases, old = [Phase(chunks, find_falls), Phase(1, decide)], (given, None)
    for number in range(passes):
        new: Any = lists[2 * ((passes - 1 - number) % 2) :][:2]
        phases += [unless_sorted(count, number, old[0]), unless_sorted(move, number, old, new)]
        old = new
    return phases
