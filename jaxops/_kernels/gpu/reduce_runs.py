"""A deterministic segmented reduction on a GPU, without atomics, for scatters and SpMM.

A *run* is a segment: the consecutive entries that go to one row of the result. A thread takes a few
columns of one row, and loops over its run. Long runs are first reduced as a tree of partial
results, which balances the threads however skewed the indices are.

Each level of the tree has a *span*. A run is cut, from its start, into *pieces* of the first
level's span, those are grouped into pieces of the next span, and so on. The partial result of the
piece of span ``s`` that starts at entry ``p`` is stored at index ``p // s`` of its level, which is
its *slot*. Pieces do not overlap, so no two share a slot.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import load_offset, load_run, load_zero_points, store_run
from jaxops._kernels.gpu.runs import Runs
from jaxops._kernels.gpu.threads.launch import launch_each, real_view
from jaxops._kernels.gpu.threads.program import Buffer, Thread
from jaxops._kernels.gpu.tiling import Sizes, Tiling, Work, for_runs, level_shifts
from jaxops._kernels.parts import is_complex
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import Reduction, State, is_tie

_IN_FLIGHT = 32
"""Elements that a thread loads before it uses the first. More would lower the occupancy."""
_UNROLL = 4
"""The most terms that a thread loads at once, from runs whose length is not static."""


Read = Callable[[Array], list[State]]
"""Gives the state of one entry or piece, for each element that the thread has."""


class _Reducer:
    """The kernels of one call."""

    def __init__(
        self, sizes: Sizes, reduction: Reduction, terms: Terms, runs: Runs, dtype: np.dtype
    ) -> None:
        self.sizes, self.reduction, self.terms, self.runs = sizes, reduction, terms, runs
        self.outer, self.source_rows, width = terms.table.shape
        self.width = width * (1 + is_complex(terms.table))
        self.heads = 1 if terms.weights is None else terms.weights.shape[1]
        self.source = real_view(terms.table.dtype)
        self.working = working_dtype(real_view(dtype))
        self.identity = reduction.identity(self.working)
        self.work = Work(
            self.outer,
            self.source_rows,
            runs.length,
            runs.tasks,
            self.width,
            self.width // self.heads,
            self.source.itemsize,
        )
        self.shifts = (
            [] if runs.rows is None else level_shifts(sizes, self.work, self.working.itemsize)
        )
        # The levels lie one after another in one array, for each part of the state.
        *self.first_slots, self.slots = itertools.accumulate(
            (runs.length >> shift for shift in self.shifts), initial=0
        )

    def _empty(self, tiling: Tiling, columns: list[Array]) -> list[State]:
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
        self, terms: Terms, tiling: Tiling, outer: Array, row: Array, columns: list[Array]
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
            if terms.zero_point:
                own = outer * self.source_rows + known if self.outer > 1 else known
                where = terms.zero_point, self.terms.zero_point, own
                zeros = [
                    zero
                    for column in columns
                    for zero in load_zero_points(*where, column, tiling.vector, self.width)
                ]
                values = [x - zero.astype(self.working) for x, zero in zip(values, zeros)]
            if terms.weights:
                heads = [c // self.work.head_width for c in columns] if self.heads > 1 else [0]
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
        self, levels: Sequence[Buffer], tiling: Tiling, outer: Array, columns: list[Array]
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
        """Computes one level of the tree. A slot that has no piece stays unwritten."""
        shift, lower = self.shifts[level], self.shifts[level - 1] if level else 0
        span, slots, tiling = (
            1 << shift,
            self.runs.length >> shift,
            Tiling.of(self.work),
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
        """Merges a run's partial results: the top level's, then what remains at each level."""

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
        tiling = for_runs(self.sizes, self.work, stored.itemsize)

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
                        store_run(table, at + column, values, stored, tiling.streaming)

                tiling.each_inside(thread, columns, store)

            reduce_run() if base is None else thread.when(count > 0, reduce_run)

        shape = self.outer, self.runs.size, self.terms.table.shape[2]
        result = jax.ShapeDtypeStruct(shape, dtype) if base is None else base
        threads = self.outer * tiling.strips * tasks * tiling.across
        operands, results = (self.terms, self.runs, levels), [result] * len(self.identity)
        return launch_each("reduce_runs", threads, work, operands, results, tiling.turns)


def reduce_runs(
    sizes: Sizes,
    reduction: Reduction,
    terms: Terms,
    runs: Runs,
    dtype: np.dtype,
    base: Array | None = None,
) -> list[Array]:
    """An ``(outer, runs.size, width)`` table for each part of the state, rounded once to `dtype`.

    A sum may be added in place to a table `base`. Runs that are found `by_entry` require a `base`.
    """
    return _Reducer(sizes, reduction, terms, runs, dtype).tables(dtype, base)
