"""A primitive for an overwriting scatter at unique positions. It drops those equal to the size.

It is a primitive so that checkify, which knows only lax's primitives, does not report the dropped
updates.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops._core.primitive import bind
from jaxops._math.indexing import Lookup


def overwrite(table: Array, positions: Array, rows: Array, axis: int, batch_dims: int) -> Array:
    """The operands have the shapes that `Lookup` describes."""
    return bind(overwrite_p, table, positions, rows, axis=axis, batch_dims=batch_dims)


def _scatter(table: Array, positions: Array, rows: Array, *, axis: int, batch_dims: int) -> Array:
    lookup = Lookup(positions, table.shape[axis], axis, batch_dims)
    return lookup.put(lax.scatter, table, rows, unique_indices=True)


def _jvp(primals: Any, tangents: Any, **dims: int) -> tuple[Array, Array]:
    table, rows = map(ad.instantiate_zeros, tangents[::2])
    return overwrite_p.bind(*primals, **dims), overwrite(table, primals[1], rows, **dims)


def _transpose(ct: Any, table: Any, positions: Array, rows: Any, **dims: int) -> list[Any]:
    ct, cotangents = ad.instantiate_zeros(ct), list[Any]([None] * 3)
    lookup = Lookup(positions, ct.shape[dims["axis"]], **dims)
    shape = lookup.rows_shape(ct.shape)
    if ad.is_undefined_primal(table):
        cotangents[0] = overwrite(ct, positions, jnp.zeros(shape, ct.dtype), **dims)
    if ad.is_undefined_primal(rows):
        clipped = lookup._replace(positions=jnp.minimum(positions, lookup.size - 1))
        is_written = lookup.spread(positions < lookup.size, shape)
        cotangents[2] = jnp.where(is_written, clipped.take(ct), 0)
    return cotangents


def _batch(axis_data: Any, operands: Any, dims: Any, *, axis: int, batch_dims: int) -> Any:
    if all(dim is None for dim in dims):
        return overwrite_p.bind(*operands, axis=axis, batch_dims=batch_dims), None
    table, positions, rows = (
        batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis)
        for x, dim in zip(operands, dims)
    )
    return overwrite(table, positions, rows, axis + 1, batch_dims + 1), 0


overwrite_p = Primitive("overwrite")
overwrite_p.def_impl(lambda *args, **dims: xla.apply_primitive(overwrite_p, *args, **dims))
overwrite_p.def_abstract_eval(lambda table, *_, **dims: table)
ad.primitive_jvps[overwrite_p] = _jvp
ad.primitive_transposes[overwrite_p] = _transpose
batching.fancy_primitive_batchers[overwrite_p] = _batch
mlir.register_lowering(overwrite_p, mlir.lower_fun(_scatter, multiple_results=False))
