"""How the kernels of `reduce_runs` map their work to threads. The figures are from an H200."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._kernels.gpu.threads.program import VECTOR_BYTES, WARP, Thread


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The thresholds from which a tiling is chosen.

    Attributes:
        large: a result with fewer elements needs all the threads that it can get, so each takes
            one vector.
        turns: the most rows, or parts of rows, that a thread takes in turn if runs are short. All
            but the first find their indices in the cache, which took the gradient of bags in
            bfloat16 from 321 to 248 µs.
        turn_threads: the fewest threads that taking turns may leave. With fewer, the threads that
            have long runs would finish long after the rest.
        streaming_from: the size in bytes from which a result is written with streaming stores.
            Ordinary stores would evict the rows that are read many times from the cache.
        cache_bytes: the part of a table that stays in the cache. Strips of this size took the
            gradient of a mixture-of-experts combine from 529 to 349 µs. They still helped at 8
            times the size.
        level_bytes: the memory that the tree of partial results may take, if the indices and the
            result take less.
    """

    large: int = 2**22
    turns: int = 8
    turn_threads: int = 2**22
    streaming_from: int = 2**26
    cache_bytes: int = 2**23
    level_bytes: int = 2**24


class Work(NamedTuple):
    """`entries` rows from a table of `sources` rows, reduced by `tasks` tasks, for `outer` slices.

    A row has `width` elements of `itemsize` bytes, and no vector may cross the end of a head.
    """

    outer: int
    sources: int
    entries: int
    tasks: int
    width: int
    head_width: int
    itemsize: int


class Tiling(NamedTuple):
    """A row is cut into `strips`. `across` threads share a strip's `vectors` of `vector` elements.

    All the rows of one strip are done before the next strip. A thread takes `turns` such shares,
    and `streaming` is as for `Buffer.store`.
    """

    vector: int
    vectors: int
    across: int
    strips: int
    turns: int = 1
    streaming: bool = False

    @classmethod
    def of(cls, work: Work, thread_vectors: int = 1, strips: int = 1) -> "Tiling":
        """A thread takes the bytes of `thread_vectors` full vectors, if the row is wide enough."""
        itemsize, width = work.itemsize, work.width // strips
        full = min(8, VECTOR_BYTES // itemsize)
        vector = math.gcd(work.head_width, full)
        vectors = width // vector
        # Neighbouring threads should fill a cache line.
        most = max(1, min(8, thread_vectors * full // vector, width * itemsize // 128))
        if vector < full:
            most = min(most, math.ceil(vectors / WARP))
        columns = next((n for n in (most, most - 1) if n and vectors % n == 0), most)
        return cls(vector, vectors, math.ceil(vectors / columns), strips)

    def assign(self, number: Array, tasks: int) -> tuple[Array, Array, list[Array]]:
        """The outer slice, the task and the first element of each vector of this thread.

        The last vector may lie beyond the row, but only if there is one strip.
        """
        rest, first = number // self.across, number % self.across * self.vector
        if self.strips > 1:
            first += rest // tasks % self.strips * (self.vectors * self.vector)
        columns = [first + k * self.vector for k in range(0, self.vectors, self.across)]
        return rest // (tasks * self.strips), rest % tasks, columns

    def readable(self, columns: list[Array]) -> list[Array]:
        """The columns, with one beyond the row moved back into it."""
        last = (self.vectors - 1) * self.vector
        return (
            [*columns[:-1], jnp.minimum(columns[-1], last)]
            if self.vectors % self.across
            else columns
        )

    def each_inside(
        self, thread: Thread, columns: list[Array], action: Callable[..., None]
    ) -> None:
        """Runs ``action(part, column)`` for each vector in the row. `part` slices its elements."""
        for k, column in enumerate(columns):
            run = functools.partial(action, slice(k * self.vector, (k + 1) * self.vector), column)
            if (k + 1) * self.across > self.vectors:
                thread.when(column < self.vectors * self.vector, run)
            else:
                run()


def _strips(sizes: Sizes, work: Work, narrowest: int) -> int:
    """How many column strips, each a multiple of `narrowest` bytes, keep reused rows cached."""
    strips, row_bytes = 1, work.width * work.itemsize
    if work.entries < 2 * work.sources or work.head_width % 8:
        return 1
    table_bytes = work.sources * row_bytes
    while table_bytes > strips * sizes.cache_bytes and row_bytes % (2 * strips * narrowest) == 0:
        strips *= 2
    return strips if table_bytes <= 8 * strips * sizes.cache_bytes else 1


def for_runs(sizes: Sizes, work: Work, result_itemsize: int) -> Tiling:
    """The tiling of the kernel that gives the result."""
    elements = work.outer * work.tasks * work.width
    if elements < sizes.large:
        return Tiling.of(work)
    # Short runs have few loads to overlap, so a thread takes more of a row.
    is_short = work.entries < 3 * work.tasks
    strips = _strips(sizes, work, 512 if is_short else 256)
    is_narrow = work.width // strips * work.itemsize <= 512
    tiling = Tiling.of(work, 4 if is_short and is_narrow else 2, strips)
    threads = work.outer * strips * work.tasks * tiling.across
    return tiling._replace(
        turns=max(1, min(sizes.turns, threads // sizes.turn_threads)) if is_short else 1,
        streaming=work.entries > work.sources
        and elements * result_itemsize >= sizes.streaming_from,
    )


def level_shifts(sizes: Sizes, work: Work, working_itemsize: int) -> list[int]:
    """The base-2 logarithm of the span of each level in the tree of partial results."""
    length, row_bytes = work.entries, work.outer * work.width * working_itemsize
    # A short span gives a small problem more threads, and a long one leaves fewer idle.
    span = 32 if length * row_bytes < 2**27 else 64
    allowed = max(sizes.level_bytes, 8 * length, work.tasks * row_bytes)
    while span < 256 and length // span * row_bytes > allowed:
        span *= 2
    if length <= 2 * span:
        return []
    first, rest = span.bit_length() - 1, math.log2(length / span)
    levels = math.ceil(rest / (first + 1))
    return [first + k * math.ceil(rest / levels) for k in range(levels)]
