"""Reduces each run of entries to one row of a table, in a fixed order and without atomics.

A thread takes a few columns of one row, and walks along its run. So that no thread has far to walk
however skewed the indices, long runs are reduced ahead in levels. A run is cut, from its start,
into pieces of the first level's span, those into pieces of the next span, and so on. The piece of
span ``s`` that starts at entry ``p`` is kept in slot ``p // s`` of its level. Pieces do not
overlap, so no two share a slot.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import load_offset, load_run, store_run
from jaxops._kernels.gpu.runs import Runs
from jaxops._kernels.gpu.threads.launch import launch_each, real_view
from jaxops._kernels.gpu.threads.program import VECTOR_BYTES, WARP, Buffer, Thread
from jaxops._kernels.parts import is_complex
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import Reduction, State, is_tie

_IN_FLIGHT = 32
"""Elements that a thread loads before it uses the first. More would cost it resident neighbours."""
_UNROLL = 4
"""The most terms that it loads at once, from runs of any length."""
_TURNS = 4
"""Rows, or parts of rows, that a thread takes in turn if runs are short. All but the first find
their indices in the cache, which took the gradient of bags in bfloat16 from 321 to 248 µs."""
_TURNS_FROM = 2**23
"""With fewer threads than this, the few that have crowded rows would finish long after the rest."""
_STREAMING_FROM = 2**26
"""A result of this many bytes would push out of the cache the rows that are read many times."""
_CACHE_BYTES = 2**23
"""The part of a table that stays in the cache. Strips of this size took the gradient of the
experts' combine from 529 to 349 µs. They still helped at 8 times the size."""
_LEVEL_BYTES = 2**24
"""The memory that the levels may take, if the indices and the result take less."""

LONGEST_EQUAL_RUN = 128
"""Runs of equal lengths have no levels, so they must be short."""


class Terms(NamedTuple):
    """What the entries stand for. Inside a kernel, each array is a `Buffer`.

    Attributes:
        table: ``(outer, rows, width)``. The outer slices share the entries.
        sources: the row of `table` for each entry, where any number outside it makes no term. By
            default, the entry's own number.
        order: in place of `sources`, rows that are known to be in the table.
        weights: ``(entries, heads)``, a real factor for each of that many equal parts of a row.
        ties: arrays like `table` and like the result. A term counts only where the two are equal.
    """

    table: Any
    sources: Any = None
    order: Any = None
    weights: Any = None
    ties: Any = None


def obstacle(dtype: np.dtype) -> str | None:
    """Why the kernel cannot give a result of this dtype, or None."""
    if dtype.itemsize < (2 if jnp.issubdtype(dtype, jnp.inexact) else 4):
        return f"there is no kernel that reduces {dtype}"
    return None


class _Tiling(NamedTuple):
    """A row is cut into `strips`. `across` threads share a strip's `vectors` of `vector` elements.

    All the rows of one strip are done before the next strip.
    """

    vector: int
    vectors: int
    across: int
    strips: int

    @classmethod
    def of(
        cls, width: int, head_width: int, itemsize: int, thread_vectors: int, strips: int
    ) -> "_Tiling":
        full = min(8, VECTOR_BYTES // itemsize)
        vector, width = math.gcd(head_width, full), width // strips
        vectors = width // vector
        # Neighbouring threads should fill a cache line.
        most = max(1, min(8, thread_vectors * full // vector, width * itemsize // 128))
        if vector < full:
            most = min(most, math.ceil(vectors / WARP))
        columns = next((n for n in (most, most - 1) if n and vectors % n == 0), most)
        return cls(vector, vectors, math.ceil(vectors / columns), strips)

    def assign(self, number: Array, tasks: int) -> tuple[Array, Array, list[Array]]:
        """The outer slice, the task and the first element of each vector of this thread.

        The last vector may lie beyond the row.
        """
        rest, first = number // self.across, number % self.across * self.vector
        if self.strips > 1:
            first += rest // tasks % self.strips * (self.vectors * self.vector)
        columns = [first + k * self.vector for k in range(0, self.vectors, self.across)]
        return rest // (tasks * self.strips), rest % tasks, columns

    def readable(self, columns: list[Array]) -> list[Array]:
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


def _level_shifts(length: int, row_bytes: int, rows: int) -> list[int]:
    """The base-2 logarithm of the span of each level. `row_bytes` is for the working dtype."""
    # A short span gives a small problem more threads, and a long one leaves fewer idle.
    span = 32 if length * row_bytes < 2**27 else 64
    while span < 256 and length // span * row_bytes > max(
        _LEVEL_BYTES, 8 * length, rows * row_bytes
    ):
        span *= 2
    if length <= 2 * span:
        return []
    first, rest = span.bit_length() - 1, math.log2(length / span)
    levels = math.ceil(rest / (first + 1))
    return [first + k * math.ceil(rest / levels) for k in range(levels)]


Read = Callable[[Array], list[State]]
"""Gives the state of one entry or piece, for each element that the thread has."""


class _Reducer:
    """The kernels of one call."""

    def __init__(self, reduction: Reduction, terms: Terms, runs: Runs, dtype: np.dtype) -> None:
        self.reduction, self.terms, self.runs = reduction, terms, runs
        self.outer, self.source_rows, width = terms.table.shape
        self.width = width * (1 + is_complex(terms.table))
        self.heads = 1 if terms.weights is None else terms.weights.shape[1]
        self.source = real_view(terms.table.dtype)
        self.working = working_dtype(real_view(dtype))
        self.identity = reduction.identity(self.working)
        row_bytes = self.outer * self.width * self.working.itemsize
        self.shifts = [] if runs.rows is None else _level_shifts(runs.length, row_bytes, runs.size)
        # The levels lie one after another in one array, for each part of the state.
        *self.first_slots, self.slots = itertools.accumulate(
            (runs.length >> shift for shift in self.shifts), initial=0
        )

    def _tiling(self, thread_vectors: int, strips: int = 1) -> _Tiling:
        return _Tiling.of(
            self.width, self.width // self.heads, self.source.itemsize, thread_vectors, strips
        )

    def _strips(self, narrowest: int) -> int:
        """How many strips, of at least these many bytes, keep often-read rows in the cache."""
        strips, row_bytes = 1, self.width * self.source.itemsize
        if self.runs.length < 2 * self.source_rows or self.width // self.heads % 8:
            return 1
        table_bytes = self.source_rows * row_bytes
        while table_bytes > strips * _CACHE_BYTES and row_bytes % (2 * strips * narrowest) == 0:
            strips *= 2
        return strips if table_bytes <= 8 * strips * _CACHE_BYTES else 1

    def _empty(self, tiling: _Tiling, columns: list[Array]) -> list[State]:
        return [tuple(map(jnp.asarray, self.identity))] * (len(columns) * tiling.vector)

    def _fold(
        self, thread: Thread, read: Read, first: Array, count: Any, states: list[State]
    ) -> Any:
        """Merges `count` consecutive entries or pieces into the states, in order."""
        known = isinstance(count, int)
        unroll = max(1, min(_IN_FLIGHT // len(states), 2 * _UNROLL if known else _UNROLL))

        def step(start: Array, terms: int, i: Array, states: list[State]) -> list[State]:
            at = start + i * terms
            loaded = [read(at + k if k else at) for k in range(terms)]
            return [self.reduction.merge(state, others) for state, *others in zip(states, *loaded)]

        if not known or count >= unroll:
            states = thread.loop(count // unroll, functools.partial(step, first, unroll), states)
        if unroll == 1 or (known and count % unroll == 0):
            return states
        left = count % unroll
        return thread.loop(left, functools.partial(step, first + (count - left), 1), states)

    def _term_reader(
        self, terms: Terms, tiling: _Tiling, outer: Array, row: Array, columns: list[Array]
    ) -> Read:
        columns = tiling.readable(columns)

        def load_row(buffer: Buffer, like: Array, row: Array) -> list[Array]:
            first = (outer * like.shape[1] + row if self.outer > 1 else row) * self.width
            dtype = real_view(like.dtype)
            return [
                x.astype(self.working)
                for column in columns
                for x in load_run(buffer, first + column, tiling.vector, dtype)
            ]

        extremes = terms.ties and load_row(terms.ties[1], self.terms.ties[1], row)

        def read(entry: Array) -> list[State]:
            listed = terms.sources or terms.order
            source = load_offset(listed, entry) if listed else entry
            known = jnp.minimum(source, self.source_rows - 1) if terms.sources else source
            values = load_row(terms.table, self.terms.table, known)
            if terms.weights:
                heads = (
                    [c // (self.width // self.heads) for c in columns] if self.heads > 1 else [0]
                )
                weights = [
                    terms.weights.load(entry * self.heads + h)[0].astype(self.working)
                    for h in heads
                ]
                share = len(values) // len(weights)
                values = [x * weights[k // share] for k, x in enumerate(values)]
            if terms.ties:
                rivals = load_row(terms.ties[0], self.terms.ties[0], known)
                ties = map(is_tie, rivals, extremes)
                values = [jnp.where(tie, x, self.identity[0]) for tie, x in zip(ties, values)]
            if terms.sources:
                inside, nothing = source < self.source_rows, jnp.asarray(self.identity[0])
                values = [jax.lax.select(inside, x, nothing) for x in values]
            return list(map(self.reduction.of_term, values))

        return read

    def _piece_reader(
        self, levels: Sequence[Buffer], tiling: _Tiling, outer: Array, columns: list[Array]
    ) -> Read:
        columns = tiling.readable(columns)

        def read(slot: Array) -> list[State]:
            first = (outer * self.slots + slot) * self.width
            parts = [
                [
                    x
                    for c in columns
                    for x in load_run(level, first + c, tiling.vector, self.working)
                ]
                for level in levels
            ]
            return list(zip(*parts))

        return read

    def _add_level(self, level: int, below: Sequence[Any]) -> list[Array]:
        """Fills the slots of this level that have a piece. The others stay unwritten."""
        shift, lower = self.shifts[level], self.shifts[level - 1] if level else 0
        span, slots, tiling = (
            1 << shift,
            self.runs.length >> shift,
            self._tiling(1),
        )

        def work(thread: Thread, number: Array, operands: Any, *levels: Buffer) -> None:
            terms, runs = operands
            outer, slot, columns = tiling.assign(number, slots)
            row, start, stop = runs.of_entry(slot * span + (span - 1))
            piece = slot * span + start % span

            def reduce_piece() -> None:
                if level:
                    read = self._piece_reader(levels, tiling, outer, columns)
                    first = self.first_slots[level - 1] + (piece >> lower)
                else:
                    read, first = self._term_reader(terms, tiling, outer, row, columns), piece
                states = self._fold(
                    thread, read, first, span >> lower, self._empty(tiling, columns)
                )
                at = (outer * self.slots + self.first_slots[level] + slot) * self.width

                def store(part: slice, column: Array) -> None:
                    for buffer, values in zip(levels, zip(*states[part])):
                        store_run(buffer, at + column, values, self.working)

                tiling.each_inside(thread, columns, store)

            thread.when((piece >= start) & (piece + span <= stop), reduce_piece)

        operands = None if level else self.terms, self.runs
        return launch_each(
            "reduce_pieces", self.outer * slots * tiling.across, work, operands, below
        )

    def _fold_pieces(
        self, thread: Thread, read: Read, start: Array, count: Array, states: list[State]
    ) -> Any:
        """Merges the pieces of a run: all those of the top level, then what each level left."""

        def step(i: Array, states: list[State]) -> list[State]:
            def pick(values: Sequence[int]) -> Array:
                chosen = i * 0 + values[-1]
                for k, value in enumerate(values[-2::-1], 1):
                    chosen = jnp.where(i == k, value, chosen)
                return chosen

            shift, above = pick(self.shifts), pick([*self.shifts[1:], 31])
            done = count >> above << above
            first = pick(self.first_slots) + ((start + done) >> shift)
            return self._fold(thread, read, first, (count - done) >> shift, states)

        # Most runs are short, and have no piece.
        return thread.loop(jnp.minimum(count >> self.shifts[0], 1) * len(self.shifts), step, states)

    def tables(self, dtype: np.dtype, base: Array | None) -> list[Array]:
        levels: Sequence[Any] = []
        for level in range(len(self.shifts)):
            slots = jax.ShapeDtypeStruct((self.outer, self.slots, self.width), self.working)
            levels = self._add_level(level, levels or [slots] * len(self.identity))
        tasks, stored = self.runs.tasks, real_view(dtype)
        # A small table needs all the threads that it can get.
        is_large = self.outer * tasks * self.width >= 2**22
        # Short runs have few loads to overlap, so a thread takes more of each row.
        short = self.runs.length < 3 * tasks
        gathers = self.runs.length > self.source_rows
        strips = self._strips(512 if short else 256) if is_large else 1
        strip_bytes = self.width // strips * self.source.itemsize
        tiling = self._tiling((4 if short and strip_bytes <= 512 else 2) if is_large else 1, strips)
        streaming = gathers and self.outer * tasks * self.width * stored.itemsize >= _STREAMING_FROM

        def work(thread: Thread, number: Array, operands: Any, *tables: Buffer) -> None:
            terms, runs, levels = operands
            outer, task, columns = tiling.assign(number, tasks)
            row, start, count = runs.of_task(task)

            def reduce_run() -> None:
                states, first, left = self._empty(tiling, columns), start, count
                if levels:
                    read = self._piece_reader(levels, tiling, outer, columns)
                    states = self._fold_pieces(thread, read, start, count, states)
                    left = count % (1 << self.shifts[0])
                    first = start + (count - left)
                read = self._term_reader(terms, tiling, outer, row, columns)
                states = self._fold(thread, read, first, left, states)
                at = (outer * runs.size + row if self.outer > 1 else row) * self.width

                def store(part: slice, column: Array) -> None:
                    results = states[part]
                    if base is not None:
                        olds = load_run(tables[0], at + column, tiling.vector, stored)
                        results = [(x + old.astype(x.dtype),) for (x,), old in zip(results, olds)]
                    for table, values in zip(tables, zip(*results)):
                        store_run(table, at + column, values, stored, streaming)

                tiling.each_inside(thread, columns, store)

            reduce_run() if base is None else thread.when(count > 0, reduce_run)

        shape = self.outer, self.runs.size, self.terms.table.shape[2]
        results = [jax.ShapeDtypeStruct(shape, dtype) if base is None else base] * len(
            self.identity
        )
        threads = self.outer * strips * tasks * tiling.across
        return launch_each(
            "reduce_runs",
            threads,
            work,
            (self.terms, self.runs, levels),
            results,
            _TURNS if short and threads >= _TURNS_FROM else 1,
        )


def reduce_runs(
    reduction: Reduction, terms: Terms, runs: Runs, dtype: np.dtype, base: Array | None = None
) -> list[Array]:
    """An ``(outer, runs.size, width)`` table for each part of the state, rounded once to `dtype`.

    A sum may be added in place to a table `base`. Runs that are found `by_entry` must be.
    """
    return _Reducer(reduction, terms, runs, dtype).tables(dtype, base)
