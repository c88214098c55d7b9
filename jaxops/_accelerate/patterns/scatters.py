"""Patterns for a single scatter, and for the ops that hide one: pooling and indexed refs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns.access import Access, is_below, shared_params
from jaxops._accelerate.patterns.conversions import before_widening, with_rounding
from jaxops._accelerate.patterns.overwrite import overwrite
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Leave, Replacement, Rewrite
from jaxops._core.primitive import bind
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Lookup, position_dtype, to_positions
from jaxops._ops.indexing.primitives.extrema import segment_reduce_p
from jaxops._ops.indexing.primitives.slices import read_back, scatter_add_p

_POOLING = Leave("gradient of a pooling", "its windows overlap, and jaxops has no such sum")
_LATE = "JAX makes it a scatter only when it is lowered"


def left_alone(eqn: Equation, graph: Graph, order_matters: bool | None = None) -> Leave | None:
    """The `Leave` for a scatter that jaxops cannot or need not replace, or None.

    By default the order of the updates matters for inexact dtypes. With ``deterministic=True``,
    `unique_indices` is trusted only if jaxops cannot replace the scatter.
    """
    access, name, updates = Access.of(eqn, graph), name_of(eqn), eqn.invars[2].aval
    is_inexact = jnp.issubdtype(updates.dtype, jnp.inexact)
    varies = is_inexact if order_matters is None else order_matters
    if updates.size == 0 or 0 in access.table:
        return Leave(name, "it is empty")
    # One index for each member of a batch is a label lookup, whose gradient jaxops can fuse.
    is_single = access.count == 1 and (name != "scatter-add" or not access.batch)
    is_promised = eqn.params["unique_indices"]
    if is_single or (is_promised and (access.is_unique or not graph.scope.deterministic)):
        return Leave(name, "no two of its updates meet")
    if not (varies or updates.dtype in (np.int32, np.uint32)):
        return Leave(name, f"it is exact in any order, and has no kernel for {updates.dtype}")
    if obstacle := access.obstacle(eqn):
        return Leave(name, obstacle, varies and not is_promised)
    if access.has_windows and not (graph.scope.deterministic and varies):
        return Leave(name, "it writes parts of rows, which XLA does as fast")
    return None


def _arranged(access: Access, indices: Array, updates: Array) -> tuple[Array, Array, Any]:
    positions, params = access.positions(indices, reads=False)
    return access.arranged_rows(updates), positions, params | {"size": access.size}


def _add(options: tuple, indices: Array, updates: Array, *base: Array) -> Array:
    dtype, access, subtracts, *flags = options
    rows, positions, params = _arranged(access, indices, -updates if subtracts else updates)
    params |= shared_params(*flags) | ({} if dtype == rows.dtype else {"dtype": dtype})
    tables = map(access.arranged_table, base)
    return access.lax_table(bind(scatter_add_p, rows, positions, *tables, **params))


def add(eqn: Equation, graph: Graph) -> Rewrite | Leave:
    if leave := left_alone(eqn, graph):
        return leave
    name, ordered = name_of(eqn), graph.scope.deterministic
    base, indices, updates = eqn.invars
    access, indices = Access.of(eqn, graph).with_given_indices(indices, graph)
    is_zero = graph.constant(base) == 0
    operands = [indices, before_widening(updates, graph)] if is_zero else [indices, updates, base]
    options = access, name == "scatter-sub", ordered, graph.comes_from_memory(operands[1])
    replacements = [
        Replacement(last, _add, (last.outvars[0].aval.dtype, *options), operands)
        for last in with_rounding(eqn, graph)
        if last is eqn or (is_zero and last.outvars[0].aval.dtype == operands[1].aval.dtype)
    ]
    how = "in a fixed order" if ordered else "by a kernel where that is faster"
    return Rewrite(name, "scatter_add", f"it then sums in float32 or wider, {how}", replacements)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extreme(options: tuple, base: Array, indices: Array, updates: Array) -> Array:
    access, reduction, is_identity, *flags = options
    rows, positions, params = _arranged(access, indices, updates)
    params |= shared_params(*flags)
    [table] = bind(segment_reduce_p, rows, positions, reduction=reduction, **params)
    table = access.lax_table(table)
    return (
        table if is_identity else (jnp.maximum if reduction == "max" else jnp.minimum)(base, table)
    )


@_extreme.defjvp
def _extreme_jvp(options: tuple, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """As in lax, the table's own element shares the gradient with the updates that it ties with."""
    (access, _, _, ordered, _), (base, indices, updates) = options, primals
    value = _extreme(options, *primals)
    rows, positions, params = _arranged(access, indices, updates)
    params |= shared_params(ordered)
    params.pop("transposed_mode", None)

    def summed(terms: Array) -> Array:
        wide = working_dtype(terms.dtype)
        return access.lax_table(bind(scatter_add_p, terms, positions, dtype=wide, **params))

    tied = rows == read_back(access.arranged_table(value), positions, rows, 0, **params)
    # A NaN in the table keeps its gradient, unless some update went to that element.
    is_kept = (base == value) | (jnp.isnan(base) & (summed(jnp.ones_like(rows)) == 0))
    total = summed(jnp.where(tied, access.arranged_rows(tangents[2]), 0))
    total += jnp.where(is_kept, tangents[0], 0)
    ties = jnp.maximum(summed(tied.astype(rows.dtype)) + is_kept, 1)
    return value, (total / ties).astype(value.dtype)


def extreme(eqn: Equation, graph: Graph) -> Rewrite | Leave:
    name, (base, _, updates), ordered = name_of(eqn), eqn.invars, graph.scope.deterministic
    if not jnp.issubdtype(base.aval.dtype, jnp.floating):
        return Leave(name, f"it is exact in any order, and has no kernel for {base.aval.dtype}")
    if leave := left_alone(eqn, graph):
        return leave
    reduction, start = name.removeprefix("scatter-"), graph.constant(base)
    if start is None and not ordered and is_below(updates.aval.size, base.aval.size):
        return Leave(name, "it changes a small part of a table, which XLA does in place")
    is_identity = bool(start == (-np.inf if reduction == "max" else np.inf))
    narrow, options = (
        before_widening(updates, graph),
        (Access.of(eqn, graph), reduction, is_identity, ordered),
    )
    replacements = [
        Replacement(
            last, _in_dtype_of_updates, (*options, graph.comes_from_memory(x)), [*eqn.invars[:2], x]
        )
        for last, x in zip(with_rounding(eqn, graph), (updates, narrow))
        if last is eqn or (is_identity and last.outvars[0].aval.dtype == x.aval.dtype)
    ]
    reason = "it may then take a kernel, and its gradient counts ties exactly"
    return Rewrite(name, f"segment_{reduction}", reason, replacements)


def _in_dtype_of_updates(options: tuple, base: Array, indices: Array, updates: Array) -> Array:
    return _extreme(options, base.astype(updates.dtype), indices, updates)


def _assign_last(access: Access, base: Array, indices: Array, updates: Array) -> Array:
    """Drops each update that a later one would overwrite."""
    rows, positions, params = _arranged(access, indices, updates)
    size, batch_dims = access.size, params["batch_dims"]
    positions = to_positions(positions, size, params["mode"], wrap_negative=False)
    lookup = Lookup(positions, size, params["axis"], batch_dims)
    numbers = lax.iota(position_dtype(positions.size), positions.size).reshape(positions.shape)
    latest = jnp.zeros((*positions.shape[:batch_dims], size), numbers.dtype)
    latest = lookup.scalars.take(lookup.scalars.put(lax.scatter_max, latest, numbers))
    winners, table = jnp.where(latest == numbers, positions, size), access.arranged_table(base)
    return access.lax_table(overwrite(table, winners, rows, lookup.axis, batch_dims))


def assign(eqn: Equation, graph: Graph) -> Rewrite | Leave:
    if eqn.params["update_jaxpr"] is not None:
        return Leave("scatter", "it applies a function, which gives the same result in any order")
    if not graph.scope.deterministic:
        return Leave("scatter", "it overwrites, which XLA does as fast")
    if leave := left_alone(eqn, graph, order_matters=True):
        return leave
    reason = "the last of the updates to one place then wins"
    replacement = Replacement(eqn, _assign_last, Access.of(eqn, graph), eqn.invars)
    return Rewrite("scatter", "segment_max", reason, [replacement])


def multiply(eqn: Equation, graph: Graph) -> Leave:
    is_inexact = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
    varies = is_inexact and not eqn.params["unique_indices"]
    return left_alone(eqn, graph) or Leave("scatter-mul", "jaxops has no product", varies)


def _overlaps(eqn: Equation) -> bool:
    """Whether more than two windows share an element. A sum of two terms is the same either way."""
    windows = zip(eqn.params["window_dimensions"], eqn.params["window_strides"])
    return not is_below(math.prod(-(-size // stride) for size, stride in windows), 3)


def pooling_gradient(eqn: Equation, graph: Graph) -> Leave | None:
    """`select_and_scatter_add`, the gradient of a pooling, which is a scatter inside XLA."""
    return _POOLING._replace(varies=True) if _overlaps(eqn) else None


def pooling(eqn: Equation, graph: Graph) -> Leave | None:
    """A max or min pooling. A gradient taken outside `accelerate` has `select_and_scatter_add`."""
    is_inexact = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
    matters = graph.scope.deterministic and is_inexact and _overlaps(eqn)
    return _POOLING._replace(gradient_varies=True) if matters else None


def into_ref(eqn: Equation, graph: Graph) -> Leave | None:
    """A write to a ref at an array of indices."""
    _, updates, *indices = (atom.aval for atom in eqn.invars)
    if all(index.size == 1 for index in indices):
        return None
    varies = name_of(eqn) == "swap" or jnp.issubdtype(updates.dtype, jnp.inexact)
    return Leave("write to a ref", _LATE, varies)


def from_ref(eqn: Equation, graph: Graph) -> Leave | None:
    """A read of a ref at an array of indices. Its gradient is such a write."""
    is_inexact = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
    is_single = all(index.aval.size == 1 for index in eqn.invars[1:])
    if is_single or not (is_inexact and graph.scope.deterministic):
        return None
    return Leave("gradient of a read of a ref", _LATE, gradient_varies=True)
