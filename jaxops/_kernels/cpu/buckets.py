"""A scatter-reduction of narrow rows into a large table that has few entries per row.

One pass of a radix sort partitions the entries into buckets of neighbouring rows. Each bucket is
then scattered into a table that stays in the cache, in float64 for a sum.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.partial_tables import add_row, write_sums
from jaxops._kernels.cpu.rows import Reader, is_below, sum_dtype
from jaxops._kernels.cpu.sort import Order, Sorted
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import Buffer, Phase, divide, each, local, loop, repeat
from jaxops._kernels.terms import Terms
from jaxops._math.indexing import Resolver


def _kernel(
    processor: Processor,
    tasks: int,
    bits: int,
    reduction: str,
    resolve: Resolver,
    in_place: bool,
    operands: tuple[Terms, Order],
    result: Buffer,
) -> list[Phase]:
    reader = Reader(processor, reduction, operands[0], result.dtype, whole=True)
    entries, size, width = Sorted(operands[1], resolve), resolve.size, reader.columns.width
    buckets = math.ceil(size / 2**bits)
    parts = min(buckets, math.ceil(tasks / reader.outer))
    groups = min(reader.outer, tasks)

    def of_slice(outer: Any, first: Any, stop: Any) -> None:
        table = local(width << bits, sum_dtype(reduction, reader.working), result.faults)

        def of_bucket(bucket: Any, at: Array) -> Array:
            low = bucket << bits
            high = lax.min(low + 2**bits, size)

            def step(state: tuple) -> tuple:
                at, row = state
                entries.prefetch(reader, outer, at, 0)
                place = (row - low) * width
                reader.with_term(
                    outer, row, entries.entry(at), 0, lambda x: add_row(reduction, table, place, x)
                )
                return at + 1, entries.row(at + 1)

            table.fill(0, (high - low) * width, reader.identity[0])
            state = at, entries.row(at)
            at = repeat(lambda state: is_below(state[1] - low, high - low), step, state)[0]
            offset = (outer * size + low) * width
            write_sums(table.load, 0, (high - low) * width, result, offset, in_place)
            return at

        loop(first, stop, of_bucket, entries.first_of(first << bits))

    def work(task: Any) -> None:
        group, part = divide(jnp.asarray(task), parts)
        ends = [divide((part + k) * buckets, parts)[0] for k in (0, 1)]
        first, stop = (divide((group + k) * reader.outer, groups)[0] for k in (0, 1))
        each(first, stop, lambda outer: of_slice(outer, *ends))

    return [Phase(groups * parts, work)]


def reduce(
    target: Target,
    tasks: int,
    bits: int,
    reduction: str,
    terms: Terms,
    order: Order,
    resolve: Resolver,
    result: Any,
) -> Array:
    """As `reduce_runs`, for entries that are sorted by row except for the low `bits` bits."""
    options = tasks, bits, reduction, resolve, not isinstance(result, jax.ShapeDtypeStruct)
    return launch(target, _kernel, (terms, order), [result], *options)[0]
