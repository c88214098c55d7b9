"""The ways to reduce updates into a table with GPU kernels, and which one suits each problem."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.gpu import integer_sums, reduce_runs, runs, sort
from jaxops._kernels.gpu.access import Resolve
from jaxops._kernels.gpu.reduce_runs import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, position_dtype, to_positions
from jaxops._math.reductions import REDUCTIONS
from jaxops._ops.indexing.routes import costs
from jaxops._ops.indexing.routes.xla_sums import NARROW

LARGE_EXTREME = 2**22
"""From this many terms, a maximum in a fixed order takes the kernels. XLA's needs an atomic for
every term, and took 35 times as long with equal indices. Below, the kernels' launches cost more."""
_NARROW_IN_SHARED_MEMORY = 32
"""`NARROW`, for a table whose atomics stay in shared memory."""
_NARROW_IN_L2 = 8
"""`NARROW`, for a table of up to `_SUMS_IN_L2` sums that has several indices to each row."""
_SUMS_IN_L2 = 2**22
"""They take 32 MiB, which the L2 cache of an A100 or H200 holds."""


def obstacle(dtype: np.dtype, entries: int) -> str | None:
    """Why no kernel can reduce this many indices to a result of this dtype, or None."""
    if entries > runs.MOST_ENTRIES:
        return f"the kernels take at most {runs.MOST_ENTRIES} indices"
    return reduce_runs.obstacle(dtype)


def by_sorting(
    reduction: str,
    terms: Terms,
    indices: Array,
    row_of: sort.RowOf | None,
    size: int,
    dtype: np.dtype,
    base: Array | None = None,
) -> list[Array]:
    """Reduces entries in any order. `indices` and `row_of` are as `sort.sort` takes them."""
    outer, _, width = terms.table.shape
    # The bounds of every row would cost far more than the indices, and much beside the table.
    is_narrow = outer * width * dtype.itemsize < 64
    sparse = reduction == "sum" and size > (4 if is_narrow else 256) * indices.size
    if sparse and base is None:
        base = jnp.zeros((outer, size, width), dtype)
    # Without weights the sort carries the sources, which saves a pass.
    field = "order" if terms.sources is None else "sources"
    listed = getattr(terms, field)
    rows, order = sort.sort(indices, row_of, size, listed if terms.weights is None else None)
    if terms.weights is not None:
        order, weights = (
            x.at[order].get(mode="clip", wrap_negative_indices=False)
            for x in (listed, terms.weights)
        )
        terms = terms._replace(weights=weights)
    terms = terms._replace(**{field: order})
    by_entry = base is not None and size > indices.size
    found = (runs.by_entry if by_entry else runs.of_sorted)(rows, size)
    return reduce_runs.reduce_runs(REDUCTIONS[reduction], terms, found, dtype, base)


def takes_integer_sums(dtype: np.dtype, extents: Extents, in_place: bool = False) -> bool:
    """Whether unsorted updates are summed by integer atomics, in place of a sort."""
    dense = extents.size <= 4 * extents.count
    if not integer_sums.can_sum(dtype, extents) or (in_place and not dense):
        return False
    if integer_sums.sums_by_slice(extents):
        return extents.width <= _NARROW_IN_SHARED_MEMORY
    batch, outer, size, count, width = extents
    if batch * outer * size * width <= _SUMS_IN_L2 and 4 * size <= count:
        return width <= _NARROW_IN_L2
    return dense and width <= NARROW


def beats_atomics(
    reduction: str, extents: Extents, source: Array, result: np.dtype, grouped: bool, stored: int
) -> bool:
    """Whether `reduced` is faster than XLA's atomics, even if `stored` elements cannot be fused.

    The terms are `source`, or are gathered from it.
    """
    terms = source.dtype
    if reduction == "sum" and not grouped and takes_integer_sums(terms, extents):
        launches = 1 if integer_sums.sums_by_slice(extents) else 5
        kernels = costs.integers(extents, integer_sums.stays_in_shared_memory(extents), launches)
    else:
        kernels = costs.runs(extents, terms.itemsize, result.itemsize, grouped, source.size)
    kinds = {"min": ["max"], "softmax": ["max", "sum"]}.get(reduction, [reduction])
    atomics = sum(costs.atomics(extents, result.itemsize, grouped, kind) for kind in kinds)
    return kernels + costs.lost_fusion(stored, terms.itemsize) < atomics


def _row_of(resolve: Resolve, extents: Extents, index: Array, entry: Array) -> Array:
    batch, _, size, count, _ = extents
    position = resolve(index)
    if batch == 1:
        return position
    dtype = position_dtype(batch * size)
    row = position.astype(dtype) + (entry // count).astype(dtype) * size
    return jnp.where(position < size, row, batch * size)


def reduced(
    reduction: str,
    updates: Array,
    indices: Array,
    resolve: Resolve | None,
    extents: Extents,
    dtype: np.dtype,
    grouped: bool = False,
    base: Array | None = None,
) -> list[Array]:
    """The ``(batch, outer, size, width)`` tables of a reduction.

    `resolve` is None if the indices are positions already, except that any number outside the table
    drops an update. `grouped` is the promise that equal positions are neighbours.
    """
    batch, outer, size, count, width = extents
    are_rows = resolve is None and batch == 1
    resolve = resolve or functools.partial(
        to_positions, size=size, mode="fill", wrap_negative=False
    )
    in_float32 = reduction == "sum" and working_dtype(dtype) == np.float32
    if in_float32 and not grouped and takes_integer_sums(updates.dtype, extents, base is not None):
        rounded = dtype if base is None else working_dtype(dtype)
        table = integer_sums.summed(updates, indices, resolve, extents, rounded)
        table = table.reshape(batch, outer, size, width)
        return [table if base is None else (table + base.reshape(table.shape)).astype(dtype)]

    def outer_first(x: Array, length: int) -> Array:
        return x.reshape(batch, outer, length, width).swapaxes(0, 1).reshape(outer, -1, width)

    terms, indices = Terms(outer_first(updates, count)), indices.reshape(-1)
    base = None if base is None else outer_first(base, size)
    row_of = None if are_rows else functools.partial(_row_of, resolve, extents)
    if grouped and size <= 4 * count:
        rows = row_of(indices, lax.iota(np.uint32, indices.size)) if row_of else indices
        found = runs.of_grouped(rows, batch * size)
        tables = reduce_runs.reduce_runs(REDUCTIONS[reduction], terms, found, dtype, base)
    else:
        tables = by_sorting(reduction, terms, indices, row_of, batch * size, dtype, base)
    return [table.reshape(outer, batch, size, width).swapaxes(0, 1) for table in tables]
