"""The ways to reduce updates into a table with GPU kernels, and which one suits each problem."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu import integer_sums, reduce_runs, runs, sort
from jaxops._kernels.gpu.access import Resolve
from jaxops._kernels.gpu.reduce_runs import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Extents, table_rows
from jaxops._math.reductions import REDUCTIONS
from jaxops._ops.indexing.routes.xla_sums import NARROW

_NARROW_IN_SHARED_MEMORY = 32
"""`NARROW`, for a table whose atomics stay in shared memory."""


def obstacle(dtype: np.dtype, entries: int) -> str | None:
    """Why no kernel can reduce this many indices to a result of this dtype, or None."""
    if entries > runs.MOST_ENTRIES:
        return f"the kernels take at most {runs.MOST_ENTRIES} indices"
    return reduce_runs.obstacle(dtype)


def by_sorting(
    reduction: str, terms: Terms, rows: Array, size: int, dtype: np.dtype, base: Array | None = None
) -> list[Array]:
    """Reduces entries in any order. `rows` is flat, with `size` for a dropped entry."""
    outer, _, width = terms.table.shape
    # The bounds of every row could take more memory than the table.
    sparse = size > 4 * rows.size and outer * width * dtype.itemsize < 64 and reduction == "sum"
    if sparse and base is None:
        base = jnp.zeros((outer, size, width), dtype)
    by_entry = base is not None and size > rows.size
    rows, order = sort.sort(rows, size, terms.order)
    found = (runs.by_entry if by_entry else runs.of_grouped)(rows, size)
    return reduce_runs.reduce_runs(
        REDUCTIONS[reduction], terms._replace(order=order), found, dtype, base
    )


def takes_integer_sums(dtype: np.dtype, extents: Extents, in_place: bool = False) -> bool:
    """Whether unsorted updates are summed by integer atomics, in place of a sort."""
    dense = extents.size <= 4 * extents.count
    if not integer_sums.can_sum(dtype, extents) or (in_place and not dense):
        return False
    if integer_sums.sums_by_slice(extents):
        return extents.width <= _NARROW_IN_SHARED_MEMORY
    return dense and extents.width <= NARROW


def reduced(
    reduction: str,
    updates: Array,
    indices: Array,
    resolve: Resolve,
    extents: Extents,
    dtype: np.dtype,
    grouped: Array | None = None,
    base: Array | None = None,
) -> list[Array]:
    """The ``(batch, outer, size, width)`` tables of a reduction.

    `grouped` has the flat row of each update, if the caller says that equal rows are neighbours.
    """
    batch, outer, size, count, width = extents
    is_float32 = working_dtype(dtype) == np.float32
    if (
        reduction == "sum"
        and grouped is None
        and is_float32
        and takes_integer_sums(updates.dtype, extents, base is not None)
    ):
        table = integer_sums.summed(
            updates, indices, resolve, extents, dtype if base is None else working_dtype(dtype)
        )
        table = table.reshape(batch, outer, size, width)
        return [table if base is None else (table + base.reshape(table.shape)).astype(dtype)]

    def outer_first(x: Array, length: int) -> Array:
        return x.reshape(batch, outer, length, width).swapaxes(0, 1).reshape(outer, -1, width)

    terms, base = (
        Terms(outer_first(updates, count)),
        None if base is None else outer_first(base, size),
    )
    if grouped is not None and size <= 4 * count:
        found = runs.of_grouped(grouped, batch * size)
        tables = reduce_runs.reduce_runs(REDUCTIONS[reduction], terms, found, dtype, base)
    else:
        rows = table_rows(resolve(indices), extents)
        tables = by_sorting(reduction, terms, rows, batch * size, dtype, base)
    return [table.reshape(outer, batch, size, width).swapaxes(0, 1) for table in tables]
