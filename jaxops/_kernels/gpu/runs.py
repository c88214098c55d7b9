"""Finds the segment boundaries for a segmented reduction on a GPU.

A *run* is a segment: the consecutive entries that go to one row of the result.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu import sort
from jaxops._kernels.gpu.access import load_offset
from jaxops._kernels.gpu.threads.launch import Zeros, launch_each
from jaxops._kernels.gpu.threads.program import Buffer, Thread


def _static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """The runs of `length` entries. Inside a kernel, each array is a `Buffer`.

    Attributes:
        size: the rows of the table.
        length: the number of entries.
        rows: the row of each entry, where any number outside the table drops it. None if the runs
            have equal lengths and come in the order of their rows.
        bounds: where each run starts and stops.
        adjoining: whether each run stops where the next starts, so that `bounds` is a vector of CSR
            offsets.
        by_entry: whether `bounds` has a pair for each entry, and not for each row. The cost then
            does not grow with the table, but rows without entries are never visited.
    """

    size: int = _static()
    length: int = _static()
    rows: Any = None
    bounds: Any = None
    adjoining: bool = _static(default=False)
    by_entry: bool = _static(default=False)

    @property
    def tasks(self) -> int:
        """The number of tasks: one for each row, or with `by_entry` one for each entry."""
        return self.length if self.by_entry else self.size

    def _bounds(self, number: Array) -> tuple[Array, Array]:
        if self.adjoining:
            return load_offset(self.bounds, number), load_offset(self.bounds, number + 1)
        start, stop = (x.astype(number.dtype) for x in self.bounds.load(2 * number, 2))
        return start, stop

    def of_task(self, task: Array) -> tuple[Array, Array, Any]:
        """A row, the start of its run and its length. Each run belongs to exactly one task."""
        if self.rows is None:
            return task, task * (self.length // self.size), self.length // self.size
        start, stop = self._bounds(task)
        if not self.by_entry:
            return task, start, jnp.maximum(start, stop) - start
        row = load_offset(self.rows, task)
        return row, start, jnp.where((start == task) & (row < self.size), stop - start, 0)

    def of_entry(self, entry: Array) -> tuple[Array, Array, Array]:
        """An entry's row, and the start and stop of its run. A dropped entry has an empty run."""
        row = load_offset(self.rows, entry)
        known = jnp.minimum(row, self.size - 1)
        start, stop = self._bounds(entry if self.by_entry else known)
        return known, start, jnp.where(row < self.size, stop, start)


def of_grouped(rows: Array, size: int) -> Runs:
    """The runs, if equal rows are adjacent but maybe unsorted. Dropped entries may lie between.

    If equal rows are not adjacent, the runs are wrong, but still lie within the list.
    """
    vector = math.gcd(rows.size, 16 // rows.dtype.itemsize)

    def work(thread: Thread, number: Array, buffer: Buffer, bounds: Buffer) -> None:
        first = number * vector
        own = [x.astype(first.dtype) for x in buffer.load(first, vector)]
        before = jnp.where(first > 0, load_offset(buffer, jnp.maximum(first, 1) - 1), size)
        after = load_offset(buffer, jnp.minimum(first + vector, rows.size - 1))
        after = jnp.where(first + vector < rows.size, after, size)

        def mark(row: Array, neighbour: Array, side: int, at: Array) -> None:
            is_end = (row != neighbour) & (row < size)
            thread.when(is_end, lambda: bounds.atomic_max(2 * row + side, at.astype(np.uint32)))

        for k, (left, row, right) in enumerate(zip([before, *own], own, [*own[1:], after])):
            mark(row, left, 0, first + k)
            mark(row, right, 1, first + (k + 1))

    empty = Zeros((size, 2), np.uint32)
    [bounds] = launch_each("mark_runs", rows.size // vector, work, rows, [empty])
    return Runs(size, rows.size, rows, bounds)


def of_sorted(rows: Array, size: int) -> Runs:
    """The runs of ascending rows."""
    span, dtype = 2 ** math.ceil(math.log2(rows.size)), np.promote_types(rows.dtype, np.int32)

    def work(thread: Thread, pair: Array, buffer: Buffer, starts: Buffer) -> None:
        # Two searches at once hide half of the load latency.
        searches = [(pair * 0, (2 * pair + k).astype(dtype)) for k in (0, 1)]
        starts.store(2 * pair, sort.count_below(thread, buffer, rows.size, span, searches))

    pairs = size // 2 + 1
    [starts] = launch_each(
        "find_starts", pairs, work, rows, [jax.ShapeDtypeStruct((pairs, 2), np.uint32)]
    )
    return Runs(size, rows.size, rows, starts, adjoining=True)


def by_entry(rows: Array, size: int) -> Runs:
    """The runs of ascending rows, at a cost that does not depend on `size`."""
    span = 2 ** math.ceil(math.log2(rows.size))

    def work(thread: Thread, entry: Array, buffer: Buffer, bounds: Buffer) -> None:
        [row] = buffer.load(entry)
        searches = [(entry * 0, row), (entry * 0, row + 1)]
        bounds.store(2 * entry, sort.count_below(thread, buffer, rows.size, span, searches))

    result = jax.ShapeDtypeStruct((rows.size, 2), np.uint32)
    [bounds] = launch_each("search_runs", rows.size, work, rows, [result])
    return Runs(size, rows.size, rows, bounds, by_entry=True)
