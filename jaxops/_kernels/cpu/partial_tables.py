"""A scatter-reduction of narrow rows without a sort. Each task scatters into a private table.

The private tables of a sum are float64, which limits rounding error. They are merged in a fixed
order.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.rows import (
    CACHED_BYTES,
    Reader,
    combine,
    is_below,
    load_offset,
    sum_dtype,
)
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import (
    CACHE_LINE,
    Buffer,
    Phase,
    divide,
    each,
    in_vectors,
    loop,
    when,
)
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Resolver
from jaxops._math.reductions import added_to

_MERGED_ELEMENTS = 2**15
"""About how many elements of the tables a task of the last phase reads."""


@dataclasses.dataclass(frozen=True)
class Shares:
    """How the work is split: each outer slice of each batch member has `parts` tasks.

    If `parts` is 1, up to `tables` tasks each take several members, one after another.
    """

    parts: int
    tables: int


def add_row(reduction: str, table: Buffer, at: Array, term: Array) -> None:
    table.store(at, combine(reduction, table.load(at, term.size), term.astype(table.dtype)))


def write_sums(
    read: Callable[[Any, int], Array],
    first: Any,
    stop: Any,
    result: Buffer,
    offset: Any,
    adds: bool,
) -> None:
    """Writes or adds a range of ``read(at, lanes)`` to the result, from `offset` on."""

    def step(at: Any, lanes: int) -> None:
        base = result.load(offset + at, lanes) if adds else None
        result.store(offset + at, added_to(base, read(at, lanes), result.dtype))

    in_vectors(first, stop, 16, step)


def _kernel(
    processor: Processor,
    parts: int,
    reduction: str,
    resolve: Resolver,
    in_place: bool,
    operands: tuple[Terms, Buffer],
    result: Buffer,
    tables: Buffer,
) -> list[Phase]:
    (terms, targets), size, width = operands, resolve.size, operands[0].table.shape[2]
    (batch, count), (tasks, stride) = targets.shape, tables.shape
    reader = Reader(processor, reduction, terms, result.dtype, whole=True)
    members, sums, share = reader.outer * batch, size * width, math.ceil(count / parts)

    def scatter(table: Any, member: Any, part: Any) -> None:
        outer, own = divide(member, batch)

        def row_of(entry: Array) -> Array:
            if resolve == Resolver(size):
                return load_offset(targets, entry)
            return resolve(targets.load(entry)).astype(np.int64)

        def step(entry: Array) -> None:
            ahead = jnp.minimum(entry + reader.distance, targets.size - 1)
            if terms.sources:
                reader.prefetch(outer, lambda: ahead, 0)
            if stride * tables.dtype.itemsize > 2 * CACHED_BYTES:
                tables.prefetch(table * stride + load_offset(targets, ahead) * width, width)
            row = row_of(entry)
            add = functools.partial(add_row, reduction, tables, table * stride + row * width)
            when(
                is_below(row, size),
                lambda: reader.with_term(outer, own * size + row, entry, 0, add),
            )

        tables.fill(table * stride, table * stride + sums, reader.identity[0])
        first = jnp.asarray(own * count + part * share)
        each(first, jnp.minimum(first + share, (own + 1) * count), step)

    def merge(table: Any, member: Any, first: Any, stop: Any) -> None:
        def read(at: Any, lanes: int) -> Array:
            def with_part(k: Any, total: Array) -> Array:
                return combine(reduction, total, tables.load((table + k) * stride + at, lanes))

            return loop(1, parts, with_part, tables.load(table * stride + at, lanes))

        write_sums(read, first, stop, result, member * sums, in_place)

    def whole_members(task: Any) -> None:
        def one(member: Any) -> None:
            scatter(task, member, 0)
            merge(task, member, 0, sums)

        each(divide(task * members, tasks)[0], divide((task + 1) * members, tasks)[0], one)

    if parts == 1:
        return [Phase(tasks, whole_members)]
    length = math.ceil(_MERGED_ELEMENTS / parts / CACHE_LINE) * CACHE_LINE
    pieces = math.ceil(sums / length)

    def merge_piece(task: Any) -> None:
        member, piece = divide(task, pieces)
        merge(member * parts, member, piece * length, jnp.minimum(piece * length + length, sums))

    return [
        Phase(tasks, lambda task: scatter(task, *divide(task, parts))),
        Phase(members * pieces, merge_piece),
    ]


def reduce(
    target: Target,
    shares: Shares,
    reduction: str,
    terms: Terms,
    targets: Array,
    resolve: Resolver,
    result: Any,
) -> Array:
    """The ``(outer, batch, size, width)`` results for ``(batch, count)`` targets.

    `result` is either a `ShapeDtypeStruct` or a table to add a sum to, and gives the output's
    shape.
    """
    members, is_complex = len(terms.table) * len(targets), result.dtype.kind == "c"
    real = np.finfo(result.dtype).dtype if is_complex else result.dtype
    sums = result.size // members * (1 + is_complex)
    # Two cache lines of padding prevent false sharing, and keep the tables in different cache sets.
    tables = jax.ShapeDtypeStruct(
        (members * shares.parts if shares.parts > 1 else min(members, shares.tables), sums + 32),
        sum_dtype(reduction, working_dtype(real)),
    )
    options = shares.parts, reduction, resolve, not isinstance(result, jax.ShapeDtypeStruct)
    return launch(target, _kernel, (terms, targets), [result, tables], *options)[0]
