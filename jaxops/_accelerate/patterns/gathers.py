"""Patterns for `gather` and `dynamic_slice`.

The gain is mostly in their gradients, which are scatters.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns.access import Access, is_below, shared_params
from jaxops._accelerate.patterns.stand_in import with_derivatives_of
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Leave, Replacement, Rewrite
from jaxops._core.primitive import bind
from jaxops._ops.indexing.primitives.slices import Fill, gather_p
from jaxops._ops.indexing.routes.gather import FEWEST_KERNEL_BYTES

_GRADIENT = "its gradient is then summed in float32 or wider, by a kernel where that is faster"


def fill_of(eqn: Equation) -> Fill:
    """The value that a gather gives for an index that it drops."""
    value = eqn.params["fill_value"]
    return Fill.of(0 if value is None else value, eqn.outvars[0].aval.dtype)


def _take(options: tuple[Access, Fill, bool, bool], table: Array, indices: Array) -> Array:
    access, fill, *flags = options
    positions, params = access.positions(indices, reads=True)
    params |= shared_params(*flags)
    return access.lax_rows(
        bind(gather_p, access.arranged_table(table), positions, fill=fill, **params)
    )


def _take_in_lax(options: tuple[Access, Fill, bool, bool], table: Array, indices: Array) -> Array:
    """Takes the value from `lax.gather`, and the derivatives from `_take`.

    XLA fuses its own gather over several index dimensions with the code around it, but does not
    fuse a gather at flattened positions.
    """
    access, fill, *_ = options
    fields = access.offsets, access.collapsed, access.mapped, access.batch, access.index_batch
    mode = {"promise": "promise_in_bounds"}.get(str(access.mode), access.mode)
    numbers = lax.GatherDimensionNumbers(*fields)
    rows = lax.gather(
        table, indices, numbers, access.sizes, mode=mode, fill_value=fill.value.item()
    )
    return with_derivatives_of(rows, _take(options, table, indices))


def gather(eqn: Equation, graph: Graph) -> Rewrite | Leave | None:
    access, rows, ordered = Access.of(eqn, graph), eqn.outvars[0].aval, graph.scope.deterministic
    if access.count == 1 and graph.is_fixed(eqn.invars[1]):
        return None  # It is a slice.
    is_inexact = jnp.issubdtype(rows.dtype, jnp.inexact)
    if not (jnp.issubdtype(rows.dtype, jnp.number) or rows.dtype == bool):
        return Leave("gather", f"it reads {rows.dtype}")
    if rows.size == 0 or 0 in access.table:
        return Leave("gather", "it is empty")
    if obstacle := access.obstacle(eqn):
        return Leave("gather", obstacle, varies=is_inexact)
    if access.has_windows and not (ordered and is_inexact):
        return Leave("gather", "it reads parts of rows, which XLA does as fast")
    is_large = not is_below(rows.size * rows.dtype.itemsize, FEWEST_KERNEL_BYTES)
    alone = (
        is_large and graph.comes_from_memory(eqn.invars[0]) and graph.goes_to_memory(*eqn.outvars)
    )
    # An outer vmap can make unique indices collide.
    has_sums = is_inexact and (ordered or not eqn.params["unique_indices"])
    if not (has_sums or is_large):
        return Leave("gather", "it is too small for a kernel, and has no gradient to sum")
    if not (has_sums or alone or access.has_one_axis):
        return Leave(
            "gather", "XLA fuses it with the code around it, and it has no gradient to sum"
        )
    reason = "nothing fuses with it, so it may take a kernel" if alone else _GRADIENT
    is_along_axis = access.batch and all(n == 1 for n in access.sizes)
    # A gradient's scatter materialises the flat positions. For a gather of single elements, XLA
    # would compute them again.
    is_stored = not access.has_one_axis and any(
        name_of(user) == "scatter-add" for user in graph.users(eqn.invars[1])
    )
    access, indices = access.with_given_indices(eqn.invars[1], graph)
    options = access, fill_of(eqn), ordered, alone or (is_stored and math.prod(access.sizes) == 1)
    function = _take if alone or access.has_one_axis or is_stored else _take_in_lax
    replacement = Replacement(eqn, function, options, [eqn.invars[0], indices])
    return Rewrite(
        "gather", "take_along_axis" if is_along_axis else "gather", reason, [replacement]
    )


def _take_row(options: tuple[int, bool], table: Array, index: Array) -> Array:
    axis, ordered = options
    params = {"axis": axis, "batch_dims": 0, "mode": "clip", "wrap_negative_indices": False}
    params |= shared_params(ordered) | {"fill": Fill.of(0, table.dtype), "op": "accelerate"}
    return lax.expand_dims(bind(gather_p, table, index, **params), [axis])


def _take_slice(access: Access, table: Array, *starts: Array) -> Array:
    return _take((access, Fill.of(0, table.dtype), True, False), table, jnp.stack(starts))


def one_slice(eqn: Equation, graph: Graph) -> Rewrite | None:
    """A slice at a traced start, such as ``table[i]``. An outer vmap would make it a gather."""
    (table, *starts), sizes = eqn.invars, tuple(eqn.params["slice_sizes"])
    aval, ordered = table.aval, graph.scope.deterministic
    cut = tuple(d for d, n in enumerate(sizes) if n != aval.shape[d])
    starts, dims = [starts[d] for d in cut], tuple(range(aval.ndim))
    if all(map(graph.is_fixed, starts)) or 0 in sizes:
        return None
    access = Access(aval.shape, (len(cut),), sizes, dims, (), cut, (), (), "clip", False, False)
    if not jnp.issubdtype(aval.dtype, jnp.inexact) or access.obstacle(eqn):
        return None
    is_row = len(cut) == 1 and sizes[cut[0]] == 1
    # XLA updates a loop's buffers in place only through a dynamic slice.
    if not ordered and (not is_row or graph.scope.in_loop or aval.sharding.mesh.explicit_axes):
        return None
    function, options = (_take_row, (cut[0], ordered)) if is_row else (_take_slice, access)
    replacement = Replacement(eqn, function, options, [table, *starts])
    pattern = "one row" if is_row else "one slice"
    return Rewrite(pattern, "gather", f"under vmap, {_GRADIENT}", [replacement])
