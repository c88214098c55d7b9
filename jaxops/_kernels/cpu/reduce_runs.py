"""A segmented reduction on a CPU, which serves sorted scatters and SpMM.

A *run* is a segment: the consecutive entries that go to one row of the result. Each run is reduced
in registers. The rows are partitioned so that each task has about as much to read and write. To
balance skewed indices, the list is also cut into *spans* of one length. A first phase reduces each
span that lies within one run, and the task that owns the run then reads one partial result for that
span.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.rows import (
    Reader,
    combine,
    prefetch_distance,
    sum_dtype,
)
from jaxops._kernels.cpu.sort import Order, Sorted, load_rows
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import (
    Buffer,
    Phase,
    branch,
    divide,
    each,
    local,
    loop,
    repeat,
    when,
)
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Resolver
from jaxops._math.reductions import REDUCTIONS

_CHUNK = 64
"""The most terms of a running float32 sum, which is then off by 6e-7 at worst. The sums of a longer
run's chunks are added in float64."""
_LANES = 32
"""The end of a run is searched for in this many entries at a time."""


@dataclasses.dataclass(frozen=True)
class Shares:
    """The approximate number of `tasks`, and the entries in a `span`: 64 times a power of 2."""

    tasks: int
    span: int


class _Bags:
    """Runs of equal length in the order of their rows, as in an embedding bag."""

    start = 0

    def __init__(self, length: int, size: int) -> None:
        self.length, self.size, self.longest = length, size, length // size

    def row(self, at: Any) -> Any:
        return divide(at, self.longest)[0]

    def entry(self, at: Any) -> Any:
        return at

    def prefetch(self, reader: Reader, outer: Any, at: Array, column: Any) -> None:
        reader.prefetch(outer, lambda: lax.min(at + reader.distance, self.length - 1), column)

    def first_row(self, part: Any, parts: int, writes_all: bool) -> Any:
        return divide(part * self.size, parts)[0]

    def first_of(self, row: Any) -> Any:
        return row * self.longest

    def end_of(self, row: Any, first: Any) -> Any:
        return first + self.longest


class _Runs(Sorted):
    """Runs that a sort has found."""

    @property
    def longest(self) -> int:
        return self.length

    def first_row(self, part: Any, parts: int, writes_all: bool) -> Any:
        """The first row of one of `parts` equal shares. A row costs as much as an entry."""
        if isinstance(part, int):
            return part * self.size // parts
        goal = divide(part * (self.length + self.size * writes_all), parts)[0]
        at = self.bisect(lambda at, row: at + row * writes_all < goal)
        before = branch(at > self.start, lambda: self.row(at - 1), lambda: 0)
        row = lax.min(self.row(at), lax.max(before, goal - at))
        return jnp.where(part == parts, self.size, row)

    def end_of(self, row: Array, first: Array) -> Any:
        def count(at: Array, lanes: int) -> tuple:
            is_own = load_rows(self.rows, self.resolve, at, lanes) == row.astype(self.rows.dtype)
            found = is_own.sum(dtype=np.int32).astype(np.int64)
            return at + found, (found == lanes) & (at + lanes < self.length)

        def step(state: tuple) -> tuple:
            at = state[0]
            return branch(
                at + _LANES <= self.length, lambda: count(at, _LANES), lambda: count(at, 1)
            )

        return repeat(lambda state: state[1], step, (first, np.True_))[0]


class _Reducer:
    """The body of a task, in either phase."""

    def __init__(self, reader: Reader, runs: Any, span: int, spans: Buffer | None) -> None:
        self.reader, self.runs, self.span, self.spans = reader, runs, span, spans
        self.columns, self.table = reader.columns, reader.terms.table

    def _fold(self, outer: Any, row: Any, first: Any, stop: Any, column: Any) -> Array:
        """The sequential reduction of a range of the list, for one block of columns."""

        def step(at: Array, total: Array) -> Array:
            self.runs.prefetch(self.reader, outer, at, column)
            return self.reader.with_term(
                outer,
                row,
                self.runs.entry(at),
                column,
                lambda term: combine(self.reader.reduction, total, term),
                total,
            )

        return self.reader.in_order(jnp.asarray(loop(first, stop, step, self.reader.identity)))

    def _span_at(self, outer: Any, at: Any, column: Any) -> Any:
        assert self.spans is not None
        return (
            outer * self.spans.shape[1] + divide(at, self.span)[0]
        ) * self.columns.width + column

    def reduce(
        self, outer: Any, row: Any, first: Any, stop: Any, column: Any, spans: Buffer | None
    ) -> Array:
        """Like `_fold`, but by chunks, which bounds the rounding error of a long range.

        The partial results of whole spans are read from `spans`, if it is given.
        """
        reduction, working, length = self.reader.reduction, self.reader.working, self.columns.length
        if self.runs.longest <= _CHUNK:
            return self._fold(outer, row, first, stop, column)
        wide, is_long, padded = (
            sum_dtype(reduction, working),
            stop - first > _CHUNK,
            length + -length % 8,
        )
        totals, parts = (local(padded, dtype, self.table.faults) for dtype in (wide, working))

        def add_to_totals(at: Any) -> None:
            total = combine(reduction, totals.load(at, 8), parts.load(at, 8).astype(wide))
            totals.store(at, total)
            parts.store(at, total)

        def of_chunk(at: Array) -> tuple:
            end = lax.select(is_long, lax.min(stop, (at | (_CHUNK - 1)) + 1), stop)
            return end, self._fold(outer, row, at, end, column)

        def step(state: tuple) -> tuple:
            at = state[0]
            if spans is None:
                end, part = of_chunk(at)
            else:
                end, part = branch(
                    (at & (self.span - 1) == 0) & (at + self.span <= stop),
                    lambda: (at + self.span, spans.load(self._span_at(outer, at, column), length)),
                    lambda: of_chunk(at),
                )

            def with_totals() -> Array:
                # A loop keeps the totals out of the registers, which short runs need.
                parts.store(0, part)
                each(0, padded, add_to_totals, 8)
                return parts.load(0, length)

            return end, branch(is_long, with_totals, lambda: part)

        def clear(at: Any) -> None:
            for buffer in totals, parts:
                buffer.store(at, np.full(8, self.reader.identity[0]))

        when(is_long, lambda: each(0, padded, clear, 8))
        return repeat(lambda state: state[0] < stop, step, (first, self.reader.identity))[1]

    def reduce_span(self, task: Any) -> None:
        runs, spans, columns = self.runs, self.spans, self.columns
        assert spans is not None
        outer, slot = divide(jnp.asarray(task), spans.shape[1])
        first = jnp.asarray(slot * self.span)
        row, stop = runs.row(first), first + self.span

        def of_block(number: Any) -> None:
            column = columns.block(number)[0]
            total = self.reduce(outer, row, first, stop, column, None)
            spans.store(self._span_at(outer, first, column), total)

        is_one_run = (first >= runs.start) & (row < runs.size) & (runs.row(stop - 1) == row)
        when(is_one_run, lambda: each(0, columns.blocks, of_block))

    def reduce_rows(self, result: Buffer, in_place: bool, outer: Any, rows: tuple) -> None:
        """Writes a range of the result's rows."""
        runs, columns = self.runs, self.columns

        def offset(row: Any) -> Any:
            return (outer * runs.size + row) * columns.width

        def of_run(row: Array, first: Array) -> Array:
            def of_block(number: Any) -> None:
                column, is_new = columns.block(number)
                total = self.reduce(outer, row, first, stop, column, self.spans)
                if in_place:
                    old = result.load(offset(row) + column, columns.length)
                    total = (total + old.astype(total.dtype)).astype(old.dtype)
                    total = total if is_new is None else lax.select(is_new, total, old)
                result.store(offset(row) + column, total)

            stop = runs.end_of(row, first)
            if in_place:
                ahead = prefetch_distance(columns.width * result.dtype.itemsize)
                result.prefetch(offset(runs.row(stop + ahead)), columns.length)
            each(0, columns.blocks, of_block)
            return stop

        def step(state: tuple) -> tuple:
            done, first = state
            row = lax.min(runs.row(first), rows[1])
            if not in_place and isinstance(runs, _Runs):
                [empty] = REDUCTIONS[self.reader.reduction].identity(result.dtype)
                when(done < row, lambda: result.fill(offset(done), offset(row), empty))
            return row + 1, branch(row < rows[1], lambda: of_run(row, first), lambda: first)

        repeat(lambda state: state[0] < rows[1], step, (rows[0], runs.first_of(rows[0])))


def _kernel(
    processor: Processor,
    shares: Shares,
    reduction: str,
    resolve: Resolver,
    in_place: bool,
    operands: tuple[Terms, Order | None],
    result: Buffer,
    spans: Buffer | None = None,
) -> list[Phase]:
    terms, order = operands
    slices = terms.table.shape[0]
    runs = _Runs(order, resolve) if order else _Bags(terms.sources.size, resolve.size)
    reducer = _Reducer(Reader(processor, reduction, terms, result.dtype), runs, shares.span, spans)
    # A task takes a part of one outer slice, or several whole slices.
    parts, together = math.ceil(shares.tasks / slices), math.ceil(slices / shares.tasks)
    groups = math.ceil(slices / together)

    def work(task: Any) -> None:
        group, part = divide(task, parts)
        rows = tuple(runs.first_row(part + k, parts, not in_place) for k in (0, 1))
        stop = 1 if slices == 1 else jnp.minimum(group * together + together, slices)
        first = 0 if slices == 1 else group * together
        each(first, stop, lambda outer: reducer.reduce_rows(result, in_place, outer, rows))

    ahead = [Phase(slices * spans.shape[1], reducer.reduce_span)] if spans else []
    return [*ahead, Phase(groups * parts, work)]


def reduce_runs(
    target: Target,
    shares: Shares,
    reduction: str,
    terms: Terms,
    order: Order | None,
    resolve: Resolver,
    result: Any,
) -> Array:
    """The table of the ``(outer, size, width)`` results, in the shape of `result`.

    `result` is either a `ShapeDtypeStruct` or a table to add a sum to. Without an `order`, the
    entries form `size` bags of equal length.
    """
    outer, _, width = terms.table.shape
    length = (order.given if order else terms.sources).size
    results = [result]
    if (length if order else length // resolve.size) >= 2 * shares.span:
        shape = outer, length // shares.span, width
        results.append(jax.ShapeDtypeStruct(shape, working_dtype(result.dtype)))
    in_place = not isinstance(result, jax.ShapeDtypeStruct)
    return launch(target, _kernel, (terms, order), results, shares, reduction, resolve, in_place)[0]
