"""Loads the rows of a table for the CPU's kernels, in column blocks that fit the registers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor
from jaxops._kernels.cpu.tasks.program import Buffer, branch, divide
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import REDUCTIONS, is_tie
from jaxops._math.words import from_bits

CACHED_BYTES = 2**18
"""A table of this size stays in a core's own cache, so its rows need no prefetch."""


def load_offset(buffer: Buffer, at: Any) -> Array:
    """Loads an integer and widens it to an int64 offset."""
    return lax.convert_element_type(buffer.load(at), np.int64)


def is_below(offset: Array, size: Any) -> Array:
    """Whether an offset is in ``[0, size)``."""
    return lax.lt(*(lax.convert_element_type(x, np.uint64) for x in (offset, size)))


def prefetch_distance(row_bytes: int) -> int:
    """How many rows ahead to prefetch, so that about 8 KiB are in flight."""
    return min(32, max(2, 2**13 // row_bytes))


def sum_dtype(reduction: str, working: np.dtype) -> np.dtype:
    """The accumulator dtype for a reduction of any length: float64 for a float32 sum."""
    return np.dtype(np.float64) if reduction == "sum" and working == np.float32 else working


def combine(reduction: str, a: Array, b: Array) -> Array:
    return REDUCTIONS[reduction].merge((a,), [(b,)])[0]


def load_pairs(table: Buffer, offset: Any, length: int) -> Array:
    """Loads an even number of bfloat16 as float32: first the even positions, then the odd ones.

    That takes half the instructions that keeping their order would.
    """
    words = lax.bitcast_convert_type(table.load(offset, length).reshape(-1, 2), np.uint32)
    return from_bits(lax.concatenate([words << 16, words & np.uint32(0xFFFF0000)], 0))


def can_pair(terms: Terms, length: int, dtype: np.dtype) -> bool:
    """Whether `load_pairs` can read these terms as `dtype`, in blocks of this length."""
    is_plain = terms.ties is None and terms.zero_point is None
    return (
        is_plain and (terms.table.dtype, dtype) == (jnp.bfloat16, np.float32) and length % 16 == 0
    )


@dataclasses.dataclass(frozen=True)
class Columns:
    """A row, cut into `blocks` of `length` columns. A block is whole heads, or part of one.

    Where the blocks do not come out even, the last one overlaps the one before.
    """

    width: int
    head_width: int
    length: int

    @classmethod
    def of(cls, width: int, heads: int, most: int) -> "Columns":
        """The fewest blocks of at most `most` columns."""
        head_width = width // heads
        if head_width <= most:
            blocks = math.ceil(heads / (most // head_width))
            return cls(width, head_width, math.ceil(heads / blocks) * head_width)
        blocks, lanes = math.ceil(head_width / most), math.gcd(most, 16)
        return cls(width, head_width, math.ceil(head_width / blocks / lanes) * lanes)

    @property
    def _stretch(self) -> int:
        """The columns that the blocks cover without a break: a head, or the row."""
        return self.head_width if self.length < self.head_width else self.width

    @property
    def blocks(self) -> int:
        return self.width // self._stretch * math.ceil(self._stretch / self.length)

    def block(self, number: Any) -> tuple[Any, Any]:
        """A block's first column, and which of its columns are new, or None if all always are."""
        if self._stretch % self.length == 0:
            return number * self.length, None
        stretch, own = divide(number, math.ceil(self._stretch / self.length))
        first = jnp.minimum(own * self.length, self._stretch - self.length)
        repeated = (own * self.length - first).astype(np.int32)
        return stretch * self._stretch + first, np.arange(self.length, dtype=np.int32) >= repeated

    def spread(self, factors: Buffer, row: Any, column: Any, dtype: np.dtype) -> Array:
        """Broadcasts a row of `factors`, with one number per group of columns, over a block."""
        parts = factors.shape[-1]
        part_width = self.width // parts
        first = row * parts + (divide(column, part_width)[0] if parts > 1 else 0)
        if self.length <= part_width:
            return factors.load(first).astype(dtype)
        own = factors.load(first, self.length // part_width).astype(dtype)
        return lax.broadcast_in_dim(own, (own.size, part_width), [0]).reshape(-1)

    def read(self, terms: Terms, row: Any, column: Any, dtype: np.dtype) -> Array:
        """A block of a row of the flattened table, less its zero point."""
        values = terms.table.load(row * self.width + column, self.length).astype(dtype)
        if (zeros := terms.zero_point) is None:
            return values
        return values - self.spread(zeros, row if zeros.shape[0] > 1 else 0, column, dtype)


class Reader:
    """Loads an entry's term, one block of columns at a time, with its weight and its mask of ties.

    Attributes:
        working: the dtype of a term.
        identity: a block filled with the reduction's identity.
        distance: how many entries ahead to prefetch.
    """

    def __init__(
        self,
        processor: Processor,
        reduction: str,
        terms: Terms,
        dtype: np.dtype,
        whole: bool = False,
    ) -> None:
        """With `whole` a row is one block. Otherwise a block takes half of the registers."""
        self.reduction, self.terms, self.working = reduction, terms, working_dtype(dtype)
        self.outer, self.rows, width = terms.table.shape
        most = width if whole else processor.register_bytes // 2 // max(self.working.itemsize, 4)
        most //= 1 + (terms.ties is not None and not whole)
        self.columns = Columns.of(width, terms.weights.shape[1] if terms.weights else 1, most)
        self.identity = np.full(self.columns.length, *REDUCTIONS[reduction].identity(self.working))
        self.distance = prefetch_distance(width * terms.table.dtype.itemsize)
        length = self.columns.length
        is_one_head = length <= self.columns.head_width
        self._pairs = not whole and is_one_head and can_pair(terms, length, self.working)

    def in_order(self, block: Array) -> Array:
        """A block of terms, or of their sums, with the column order of `load_pairs` undone."""
        return block.reshape(2, -1).T.reshape(-1) if self._pairs else block

    def prefetch(self, outer: Any, entry: Callable[[], Array], column: Any) -> None:
        """Prefetches a block of the source of ``entry()``, unless the table is small."""
        terms = self.terms
        if terms.table.size * terms.table.dtype.itemsize > CACHED_BYTES:
            source = load_offset(terms.sources, entry()) if terms.sources else entry()
            first = (outer * self.rows + source) * self.columns.width + column
            for table in terms.table, *(terms.ties or ())[:1]:
                table.prefetch(first, self.columns.length)

    def with_term(
        self,
        outer: Any,
        row: Any,
        entry: Any,
        column: Any,
        add: Callable[[Array], Any],
        other: Any = None,
    ) -> Any:
        """``add(term)``, or `other` if the entry has no term. `row` is its row in the result."""
        terms, columns = self.terms, self.columns
        source = load_offset(terms.sources, entry) if terms.sources else entry

        def term() -> Array:
            own = outer * self.rows + source
            if self._pairs:
                values = load_pairs(terms.table, own * columns.width + column, columns.length)
            else:
                values = columns.read(terms, own, column, self.working)
            if terms.weights:
                values *= columns.spread(terms.weights, entry, column, self.working)
            if terms.ties:
                rows = own, outer * terms.ties[1].shape[1] + row
                sides = (
                    columns.read(Terms(x), r, column, self.working)
                    for x, r in zip(terms.ties, rows)
                )
                values = lax.select(is_tie(*sides), values, self.identity)
            return values

        has_term = is_below(source, self.rows) if terms.sources else True
        return branch(has_term, lambda: add(term()), lambda: other)
