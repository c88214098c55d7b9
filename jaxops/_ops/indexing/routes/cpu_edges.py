"""gather_sum, gather_max and gather_dot on one CPU device, a chunk of edges at a time.

Every batch is flattened into one list of edges.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Lookup, position_dtype, to_positions
from jaxops._math.reductions import is_tie, lowest
from jaxops._ops.indexing.routes import cpu_sums
from jaxops._ops.indexing.routes.cpu_sums import Crowding, Part, Terms

_UNROLLED = 32
"""A bag of up to this many rows is one expression, which XLA fuses and runs on every core."""


def _flat_rows(rows: Array, table: tuple, edges: tuple) -> Array:
    """Each edge's row in a flattened ``(*batch, size)``, or the number of rows if it has none."""
    total, size = math.prod(table), table[-1]
    own = to_positions(rows, size, "fill", wrap_negative=False).astype(position_dtype(total))
    first = size * lax.iota(own.dtype, total // size).reshape(*table[:-1], 1)
    return jnp.broadcast_to(jnp.where(own < size, first + own, total), edges).reshape(-1)


def _end(table: Array, rows: Array, edges: tuple) -> tuple[Callable[[Part], Array], Array]:
    """The function that reads the rows of a chunk of edges, and whether each edge has a row."""
    leading, row = table.shape[: len(edges)], table.shape[len(edges) :]
    size, flat = math.prod(leading), _flat_rows(rows, leading, edges)
    # A row keeps its shape, since XLA copies an operand that is reshaped on its way into a loop.
    read = cpu_sums.reader(table.reshape(size, *row))
    return lambda part: read(Lookup(part(flat), size, 0, 0).take), flat < size


def reduce_edges(
    reduction: str,
    x: Array,
    sources: Array,
    targets: Array,
    rest: Sequence[Array],
    weighting: str,
    edges: tuple,
    table: tuple,
    dtype: np.dtype,
    deterministic: bool,
) -> Array:
    """The "sum" or "max" for each row of `table`, as ``(rows, elements)``."""
    working, size = working_dtype(dtype), math.prod(table)
    row = x.shape[len(edges) :]
    read_x, has_source = _end(x, sources, edges)
    rows = jnp.where(has_source, _flat_rows(targets, table, edges), size)
    if weighting == "weights":
        heads = rest[0].shape[len(edges) :]
        weights = jnp.broadcast_to(rest[0].astype(working), (*edges, *heads)).reshape(-1, *heads)
    elif weighting == "ties":
        rivals, extremes = (_end(*end, edges)[0] for end in zip(rest, (sources, targets)))

    def read(part: Part) -> Array:
        terms = read_x(part).astype(working)
        if weighting == "weights":
            terms *= lax.expand_dims(part(weights), range(weights.ndim, terms.ndim))
        elif weighting == "ties":
            terms = jnp.where(is_tie(rivals(part), extremes(part)), terms, 0)
        return terms.reshape(-1, math.prod(row))

    is_sum = reduction == "sum"
    identity = jnp.asarray(0 if is_sum else lowest(dtype), working)
    if table == (*edges[:-1], 1) and edges[-1] <= _UNROLLED:

        def term(place: int) -> Array:
            def part(array: Array) -> Array:
                return lax.slice_in_dim(array, place, None, edges[-1])

            return jnp.where(part(rows)[:, None] < size, read(part), identity)

        combine = jnp.add if is_sum else jnp.maximum
        return functools.reduce(combine, map(term, range(edges[-1]))).astype(dtype)
    terms = Terms(read, math.prod(row))
    if is_sum:
        most = rows.size // math.prod(table[:-1]) if deterministic else 0
        return cpu_sums.summed(rows, size, terms, dtype, Crowding(most))
    start = jnp.full((size, terms.width), identity)
    return cpu_sums.scatter(lax.scatter_max, terms, (start, rows))[0].astype(dtype)


def gather_dot(
    tables: Sequence[Array], ends: Sequence[Array], edges: tuple, head_dims: int, dtype: np.dtype
) -> Array:
    """The products, as ``(edges, heads)``."""
    working, count, row = working_dtype(dtype), math.prod(edges), tables[0].shape[len(edges) :]
    heads, width = math.prod(row[:head_dims]), math.prod(row[head_dims:])
    (left, has_left), (right, has_right) = (_end(*end, edges) for end in zip(tables, ends))

    def step(part: Part, first: Any, _: Any, products: Array) -> Array:
        own = left(part).astype(working) * right(part).astype(working)
        own = own.reshape(-1, heads, width).sum(-1, working)
        return lax.dynamic_update_slice_in_dim(products, own, first, 0)

    products = cpu_sums.for_chunks(count, heads * width, step, jnp.zeros((count, heads), working))
    return jnp.where((has_left & has_right)[:, None], products, 0).astype(dtype)
