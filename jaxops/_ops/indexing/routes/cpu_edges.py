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
from jaxops._math.words import from_bits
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


def _end(table: Array, rows: Array, edges: tuple) -> tuple[Callable[[Array], Array], Array, Array]:
    """A function that reads rows by number, each edge's number, and whether that is a row."""
    leading, row = table.shape[: len(edges)], table.shape[len(edges) :]
    size, flat = math.prod(leading), _flat_rows(rows, leading, edges)
    # A row keeps its shape, since XLA copies an operand that is reshaped on its way into a loop.
    read = cpu_sums.reader(table.reshape(size, *row))
    return lambda numbers: read(Lookup(numbers, size, 0, 0).take), flat, flat < size


def _edge_terms(
    x: Array, ends: Sequence[Array], rest: Sequence[Array], weighting: str, edges: tuple, dtype: Any
) -> tuple[Callable[..., Array], list[Array], Array]:
    """A function that makes terms, the lists of its operands, and which edges have a source."""
    read_x, sources, has_source = _end(x, ends[0], edges)
    lists = [sources]
    if weighting == "weights":
        heads = rest[0].shape[len(edges) :]
        lists.append(jnp.broadcast_to(rest[0].astype(dtype), (*edges, *heads)).reshape(-1, *heads))
    elif weighting == "ties":
        readers, numbers, _ = zip(*(_end(*end, edges) for end in zip(rest, ends)))
        lists += numbers

    def make(sources: Array, *others: Array) -> Array:
        terms = read_x(sources).astype(dtype)
        if weighting == "weights":
            terms *= lax.expand_dims(others[0], range(others[0].ndim, terms.ndim))
        elif weighting == "ties":
            terms = jnp.where(is_tie(*(read(own) for read, own in zip(readers, others))), terms, 0)
        return terms.reshape(len(sources), -1)

    return make, lists, has_source


def _reduce_bags(
    make: Callable[..., Array], start: Array | None, margins: Array, *lists: Array
) -> Array:
    """The sum of each bag, or its maximum with `start`. The lists have a row for each bag.

    An entry counts only if its margin is negative.
    """

    def term(place: int) -> Array:
        rows, margin = make(*(own[:, place] for own in lists)), margins[:, place, None]
        if start is None and (rows.dtype, margin.dtype) == (np.float32, np.int32):
            # A processor has few registers for the masks of selects, so this is faster.
            return from_bits(lax.bitcast_convert_type(rows, np.int32) & (margin >> 31))
        return jnp.where(margin < 0, rows, jnp.zeros((), rows.dtype) if start is None else start)

    combine = jnp.add if start is None else jnp.maximum
    return functools.reduce(combine, map(term, range(margins.shape[1])))


def _piece_length(count: int, size: int, width: int) -> int | None:
    """The edges in a piece, or None where padding and extra passes cost more than they save."""
    if count < 14 * size or width < 32 or count * width < 2**18:
        return None
    return 4 if count < 32 * size else 8


def _pieces(targets: Array, size: int, length: int) -> tuple[Array, Array]:
    """Cuts runs of equal targets into pieces. Gives each piece's row, and its block of edges.

    A block of `length` edges has a piece for the run of its first edge. Each row has one more, for
    the block that its run starts within. A piece that is not needed has the row `size`.
    """
    edges = lax.iota(position_dtype(targets.size + length), targets.size)
    beyond = jnp.full(size, math.ceil(edges.size / length) * length, edges.dtype)
    starts = Lookup(targets, size, 0, 0).put(lax.scatter_min, beyond, edges)
    late = jnp.where(starts % length > 0, lax.iota(targets.dtype, size), size)
    firsts = jnp.concatenate([edges[::length], starts - starts % length])
    blocks = firsts[:, None] + lax.iota(edges.dtype, length)
    return jnp.concatenate([targets[::length], late]), blocks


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
    are_sorted: bool,
) -> Array:
    """The "sum" or "max" for each row of `table`, as ``(rows, elements)``.

    `are_sorted` is the promise that `targets` rise.
    """
    working, size, count = working_dtype(dtype), math.prod(table), math.prod(edges)
    make, lists, has_source = _edge_terms(x, (sources, targets), rest, weighting, edges, working)
    flat_targets = _flat_rows(targets, table, edges)
    rows = jnp.where(has_source, flat_targets, size)
    start = jnp.asarray(lowest(dtype), working) if reduction == "max" else None
    if table == (*edges[:-1], 1) and edges[-1] <= _UNROLLED:
        bags = (own.reshape(size, edges[-1], *own.shape[1:]) for own in (rows - size, *lists))
        return _reduce_bags(make, start, *bags).astype(dtype)

    most, width = count // math.prod(table[:-1]), math.prod(x.shape[len(edges) :])
    is_grouped = table[:-1] == edges[:-1] and (are_sorted or targets.shape[-1] == 1)
    if is_grouped and (length := _piece_length(count, size, width)):
        # A scatter has one core, so each piece of a run is first reduced as a bag.
        owners, blocks = _pieces(flat_targets, size, length)
        own_rows, *lists = map(Lookup(blocks, count, 0, 0).take, (rows, *lists))
        margins = jnp.where((own_rows == owners[:, None]) & (blocks < count), np.int32(-1), 0)
        rows, most = owners, most // length + 2
        make, lists = functools.partial(_reduce_bags, make, start), [margins, *lists]

    terms = Terms(lambda part: make(*map(part, lists)), width)
    if start is None:
        return cpu_sums.summed(rows, size, terms, dtype, Crowding(most if deterministic else 0))
    maxima = jnp.full((size, width), start)
    return cpu_sums.scatter(lax.scatter_max, terms, (maxima, rows))[0].astype(dtype)


def gather_dot(
    tables: Sequence[Array], ends: Sequence[Array], edges: tuple, head_dims: int, dtype: np.dtype
) -> Array:
    """The products, as ``(edges, heads)``."""
    working, count, row = working_dtype(dtype), math.prod(edges), tables[0].shape[len(edges) :]
    heads, width = math.prod(row[:head_dims]), math.prod(row[head_dims:])
    readers, numbers, (has_left, has_right) = zip(*(_end(*end, edges) for end in zip(tables, ends)))

    def step(part: Part, first: Any, _: Any, products: Array) -> Array:
        left, right = (read(part(own)).astype(working) for read, own in zip(readers, numbers))
        own = (left * right).reshape(-1, heads, width).sum(-1, working)
        return lax.dynamic_update_slice_in_dim(products, own, first, 0)

    products = cpu_sums.for_chunks(count, heads * width, step, jnp.zeros((count, heads), working))
    return jnp.where((has_left & has_right)[:, None], products, 0).astype(dtype)
