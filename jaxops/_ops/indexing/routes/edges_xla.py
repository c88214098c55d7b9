"""gather_sum, gather_max and gather_dot in lax ops.

The rows of all the edges would take too much memory, and XLA does not always fuse them away. So a
loop takes a block of columns at a time. One CPU device has a faster way, in `cpu_edges`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._core.target import Target
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Lookup, to_positions
from jaxops._math.reductions import is_tie, lowest
from jaxops._ops.indexing.routes import cpu_edges, cpu_sums, xla_sums
from jaxops._ops.indexing.routes.xla_sums import Promises

_BLOCK_ELEMENTS = 2**22
"""A block has as many columns as give this many elements over all the edges."""
_GPU_BLOCK_ELEMENTS = 2**23
"""The same on a GPU, where each step of a loop costs more."""
GPU_UNBLOCKED_ELEMENTS = 2**26
"""A GPU fuses most rows away, so it needs no loop up to this, or to half of the table."""
_FEWEST_COLUMNS = 16
"""A block has this many columns at least, which in float32 fill a CPU's cache line."""


def with_heads(table: Array, batch_dims: int, head_dims: int) -> Array:
    """A table as ``(*batch, size, heads, width)``."""
    heads, rest = (
        table.shape[batch_dims + 1 :][:head_dims],
        table.shape[batch_dims + 1 :][head_dims:],
    )
    return table.reshape(*table.shape[: batch_dims + 1], math.prod(heads), math.prod(rest))


def _take(table: Array, rows: Array) -> Array:
    """The rows of a table `with_heads`. The batch dimensions of the two broadcast."""
    return jnp.take_along_axis(table, rows[..., None, None], -3, mode="clip")


def _block_width(target: Target, table: Array, edges: Any, heads: Any, width: Any) -> Any:
    """The columns of each head that a block takes."""
    elements = _BLOCK_ELEMENTS
    if xla_sums.uses_atomics(target):
        elements, rows = _GPU_BLOCK_ELEMENTS, edges * heads * width
        is_static = not export.is_symbolic_dim(rows * table.size)
        if is_static and rows <= max(GPU_UNBLOCKED_ELEMENTS, table.size // 2):
            return width
    if export.is_symbolic_dim(heads):
        return jax.core.min_dim(width, _FEWEST_COLUMNS)
    columns = (
        _FEWEST_COLUMNS
        if export.is_symbolic_dim(edges)
        else max(elements // edges, _FEWEST_COLUMNS)
    )
    return jax.core.min_dim(width, 2 ** math.ceil(math.log2(math.ceil(columns / heads))))


def _in_groups(target: Target, table: Array, edges: Any) -> Array:
    """A table `with_heads`, whose one head is cut into groups if the compiler may split it.

    To loop over columns that are sharded, the compiler would gather the table at each step. A block
    takes columns from every group, so the groups can stay on their devices.
    """
    *rows, heads, width = table.shape
    if not target.partitioned or heads != 1 or export.is_symbolic_dim(width):
        return table
    has_loop = _block_width(target, table, edges, 1, width) != width
    groups = math.gcd(width, _FEWEST_COLUMNS) if has_loop else 1
    return table.reshape(*rows, groups, width // groups)


def _for_blocks(
    width: Any, block: Any, step: Callable[[Any, Any, Any], Any], carry: Array
) -> Array:
    """Runs ``step(first, done, carry)``. The last block may start before the `done` columns end."""
    if block == width:
        return step(0, 0, carry)

    def body(i: Array, carry: Array) -> Array:
        return step(jnp.minimum(i * block, width - block), i * block, carry)

    return lax.fori_loop(0, (width + block - 1) // block, body, carry)


def _edges_shape(
    x: Array, sources: Array, targets: Array, rest: Sequence[Array], table: tuple, weighting: str
) -> tuple:
    """The ``(*batch, edges)`` that all the operands broadcast to."""
    return jnp.broadcast_shapes(
        sources.shape,
        targets.shape,
        (*x.shape[: len(table) - 1], 1),
        (*table[:-1], 1),
        *(array.shape[: len(table)] for array in rest if weighting == "weights"),
    )


def reduce_edges(
    target: Target,
    reducer: Callable[[Lookup, tuple], Callable[[Array], Array]],
    x: Array,
    sources: Array,
    targets: Array,
    *rest: Array,
    batch_dims: int,
    table: tuple,
    dtype: np.dtype,
    deterministic: bool,
    weighting: str = "none",
    **_: Any,
) -> Array:
    """Forms each edge's term. ``reducer(lookup, shape)`` gives the function that reduces them."""
    shape = (*table, *x.shape[batch_dims + 1 :])
    head_dims = rest[0].ndim - batch_dims - 1 if weighting == "weights" else 0
    x = with_heads(x, batch_dims, head_dims)
    source_rows, weight_heads = x.shape[-3:-1]
    edges = _edges_shape(x, sources, targets, rest, table, weighting)
    sources = to_positions(sources, source_rows, "fill", wrap_negative=False)
    targets = to_positions(targets, table[-1], "fill", wrap_negative=False)
    positions = jnp.broadcast_to(jnp.where(sources < source_rows, targets, table[-1]), edges)

    # A batch dimension that the result lacks counts among the edges.
    order = sorted(range(batch_dims + 1), key=lambda d: d == batch_dims or table[d] == 1)
    kept = sum(n != 1 for n in table[:-1])
    lookup = Lookup(positions.transpose(order), table[-1], kept, kept)
    # A GPU always computes the terms of atomics as it goes.
    is_fused = xla_sums.uses_atomics(target) and not deterministic and table[-1] != 1
    x = x if is_fused else _in_groups(target, x, math.prod(edges))
    heads, width = x.shape[-2:]
    block = width if is_fused else _block_width(target, x, math.prod(edges), heads, width)
    reduce = reducer(lookup, (*lookup.positions.shape, heads, block))

    def step(first: Any, _: Any, result: Array) -> Array:
        def rows_of(array: Array, rows: Array) -> Array:
            return _take(lax.dynamic_slice_in_dim(array, first, block, -1), rows)

        terms = rows_of(x, sources)
        if weighting == "weights":
            weights = rest[0].reshape(*rest[0].shape[: batch_dims + 1], weight_heads, 1)
            terms = terms.astype(working_dtype(dtype)) * weights.astype(working_dtype(dtype))
        elif weighting == "ties":
            rivals, extremes = (
                array.reshape(*array.shape[: batch_dims + 1], heads, width) for array in rest
            )
            terms = jnp.where(
                is_tie(rows_of(rivals, sources), rows_of(extremes, targets)), terms, 0
            )
        if working_dtype(terms.dtype) != working_dtype(dtype):
            terms = terms.astype(working_dtype(dtype))
        terms = jnp.broadcast_to(terms, (*edges, heads, block)).transpose(
            *order, batch_dims + 1, batch_dims + 2
        )
        part = reduce(terms).astype(dtype).reshape(*table, heads, block)
        return lax.dynamic_update_slice_in_dim(result, part, first, -1)

    return _for_blocks(width, block, step, jnp.zeros((*table, heads, width), dtype)).reshape(shape)


def splits_well(
    target: Target, x: Array, *rest: Array, batch_dims: int, deterministic: bool, **params: Any
) -> bool:
    """Whether the route is the plain JAX line: atomics, and no loop."""
    batch = lax.broadcast_shapes(*(array.shape[:batch_dims] for array in (x, *rest)))
    edges = math.prod(batch) * max(ends.shape[-1] for ends in rest[:2])
    width = math.prod(x.shape[batch_dims + 1 :])
    is_free = xla_sums.uses_atomics(target) and not deterministic
    is_scatter = "table" in params and params["table"][-1] != 1
    return is_free and (is_scatter or _block_width(target, x, edges, 1, width) == width)


def _suits_cpu(target: Target, operands: Sequence[Array], table: tuple) -> bool:
    """Bags of narrow rows are left out: as one block of columns, they need no scatter."""
    if not cpu_sums.serves(target, table, *(array.shape for array in operands)):
        return False
    is_narrow = math.prod(operands[0].shape[len(table) :]) <= _FEWEST_COLUMNS
    return not (is_narrow and table[-1] == 1)


def _reduce_on_cpu(
    reduction: str,
    x: Array,
    sources: Array,
    targets: Array,
    *rest: Array,
    batch_dims: int,
    table: tuple,
    dtype: np.dtype,
    deterministic: bool,
    sorted_ends: tuple,
    weighting: str = "none",
    **_: Any,
) -> Array:
    shape = (*table, *x.shape[batch_dims + 1 :])
    edges = _edges_shape(x, sources, targets, rest, table, weighting)
    promises = deterministic, sorted_ends[1]
    return cpu_edges.reduce_edges(
        reduction, x, sources, targets, rest, weighting, edges, table, dtype, *promises
    ).reshape(shape)


def _is_empty(operands: tuple[Array, ...], table: tuple) -> bool:
    return 0 in table or any(0 in array.shape for array in operands)


def _promises(lookup: Lookup, *, deterministic: bool, sorted_ends: tuple, **_: Any) -> Promises:
    return Promises(
        deterministic, sorted_ends[1] and lookup.positions.ndim == lookup.batch_dims + 1
    )


def gather_sum(target: Target, *operands: Array, **params: Any) -> Array:
    table, dtype = params["table"], params["dtype"]
    if _is_empty(operands, table):
        return jnp.zeros((*table, *operands[0].shape[len(table) :]), dtype)
    if _suits_cpu(target, operands, table):
        return _reduce_on_cpu("sum", *operands, **params)

    def reducer(lookup: Lookup, shape: tuple) -> Callable[[Array], Array]:
        return xla_sums.summer(target, lookup, shape, dtype, _promises(lookup, **params))

    return reduce_edges(target, reducer, *operands, **params)


def gather_max(target: Target, *operands: Array, **params: Any) -> Array:
    table, dtype = params["table"], params["dtype"]
    if _is_empty(operands, table):
        return jnp.full((*table, *operands[0].shape[len(table) :]), lowest(dtype))
    if _suits_cpu(target, operands, table):
        return _reduce_on_cpu("max", *operands, **params)

    def reducer(lookup: Lookup, shape: tuple) -> Callable[[Array], Array]:
        promises = _promises(lookup, **params)
        return lambda terms: xla_sums.extreme(target, lookup, terms, "max", promises)

    return reduce_edges(target, reducer, *operands, **params)


def dot_shape(operands: Sequence[Any], batch_dims: int, head_dims: int) -> tuple:
    """The shape of gather_dot's result."""
    x, sources, targets, y = operands
    tables = ((*table.shape[:batch_dims], 1) for table in (x, y))
    edges = lax.broadcast_shapes(sources.shape, targets.shape, *tables)
    return (*edges, *x.shape[batch_dims + 1 :][:head_dims])


def gather_dot(
    target: Target, *operands: Array, batch_dims: int, head_dims: int, dtype: np.dtype, **_: Any
) -> Array:
    shape, working = dot_shape(operands, batch_dims, head_dims), working_dtype(dtype)
    if _is_empty(operands, ()):
        return jnp.zeros(shape, dtype)
    if cpu_sums.serves(target, *(array.shape for array in operands)):
        edges = shape[: batch_dims + 1]
        products = cpu_edges.gather_dot(operands[::3], operands[1:3], edges, head_dims, dtype)
        return products.reshape(shape)
    tables = [with_heads(table, batch_dims, head_dims) for table in operands[::3]]
    ends = [
        to_positions(rows, table.shape[-3], "fill", wrap_negative=False)
        for rows, table in zip(operands[1:3], tables)
    ]
    edges, result_heads = shape[: batch_dims + 1], tables[0].shape[-2]
    tables = [_in_groups(target, table, math.prod(edges)) for table in tables]
    heads, width = tables[0].shape[-2:]
    block = _block_width(target, tables[0], math.prod(edges), heads, width)

    def step(first: Any, done: Any, total: Array) -> Array:
        left, right = (
            _take(lax.dynamic_slice_in_dim(table, first, block, -1), rows).astype(working)
            for table, rows in zip(tables, ends)
        )
        return total + jnp.where(jnp.arange(block) >= done - first, left * right, 0).sum(-1)

    total = _for_blocks(width, block, step, jnp.zeros((*edges, heads), working))
    if heads != result_heads:
        total = total.sum(-1, keepdims=True)
    inside = (ends[0] < tables[0].shape[-3]) & (ends[1] < tables[1].shape[-3])
    return jnp.where(inside[..., None], total, 0).astype(dtype).reshape(shape)
