"""SDDMM on a CPU: the dot product of one row from each of two tables, for each edge.

It is the gradient of an SpMM with respect to its weights.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.rows import (
    CACHED_BYTES,
    Columns,
    can_pair,
    is_below,
    load_offset,
    load_pairs,
    prefetch_distance,
    sum_dtype,
)
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import Buffer, Phase, branch, each, loop, shares
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype

_LANES = 32
"""Accumulators per dot product. Their number and order are the same on every processor."""
_CHUNK = 64 * _LANES
"""The most columns per round of accumulation. A longer row's chunks are added in float64."""
_PREFETCHED_BYTES = 1024
"""The processor's own prefetcher finds the rest of a longer row."""


def _across(x: Array) -> Array:
    """The sum of a vector's lanes, by repeated halving."""
    padding = 2 ** (x.size - 1).bit_length() - x.size
    x = lax.concatenate([x, np.zeros(padding, x.dtype)], 0) if padding else x
    while x.size > 1:
        x = x[: x.size // 2] + x[x.size // 2 :]
    return x[0]


def _kernel(_: Processor, share: int, sides: tuple[Terms, Terms], result: Buffer) -> list[Phase]:
    (entries, heads), head_width = result.shape, sides[0].table.shape[2]
    width, working = heads * head_width, working_dtype(result.dtype)
    whole = head_width - head_width % _LANES

    def of_head(rows: list[Array], head: Any) -> Array:
        def products(column: Any, length: int) -> Array:
            read = Columns(width, head_width, length).read
            first = head * head_width + column
            if all(can_pair(side, length, working) for side in sides):
                places = ((side.table, row * width + first) for side, row in zip(sides, rows))
                return lax.mul(*(load_pairs(*place, length) for place in places))
            return lax.mul(*(read(side, row, first, working) for side, row in zip(sides, rows)))

        def with_chunk(first: Any, total: Array) -> Array:
            stop = whole if whole <= _CHUNK else lax.min(first + _CHUNK, whole)
            zeros = np.zeros(_LANES, working)
            sums = loop(first, stop, lambda at, sums: sums + products(at, _LANES), zeros, _LANES)
            return total + _across(sums).astype(total.dtype)

        rest = head_width - whole
        total = _across(products(whole, rest)) if rest else jnp.zeros((), working)
        total = total.astype(sum_dtype("sum", working) if whole > _CHUNK else working)
        return loop(0, whole, with_chunk, total, _CHUNK)

    def of_entry(entry: Array) -> None:
        for side in sides:
            row_bytes = width * side.table.dtype.itemsize
            if side.table.shape[0] * row_bytes > CACHED_BYTES:
                ahead = lax.min(entry + prefetch_distance(2 * row_bytes), entries - 1)
                length = min(width, _PREFETCHED_BYTES // side.table.dtype.itemsize)
                side.table.prefetch(load_offset(side.sources, ahead) * width, length)
        rows = [load_offset(side.sources, entry) for side in sides]
        inside = lax.bitwise_and(
            *(is_below(r, side.table.shape[0]) for r, side in zip(rows, sides))
        )

        def store(head: Any) -> None:
            total = branch(
                inside, lambda: of_head(rows, head).astype(working), lambda: np.zeros((), working)
            )
            result.store(entry * heads + head, total)

        each(0, heads, store)

    return [shares(entries, share, functools.partial(each, action=of_entry))]


def dot_rows(target: Target, share: int, left: Terms, right: Terms, dtype: np.dtype) -> Array:
    """The ``(entries, heads)`` products for real tables of the shape ``(size, heads, width)``.

    A product is 0 if either row is outside its table. A task takes about `share` entries.
    """
    result = jax.ShapeDtypeStruct((left.sources.size, left.table.shape[1]), dtype)
    return launch(target, _kernel, (left, right), [result], share)[0]
