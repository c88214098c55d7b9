"""Expands the products of `jax.experimental.sparse` into gathers and scatters.

The patterns can then fuse them like any other SpMV, SpMM or SDDMM.

A function here returns None for a layout that it does not know, and the primitive then stays.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr


def _rows(x: Array, indices: Array, axes: Any) -> Array:
    """Gathers rows of `x`. Padding entries have indices that are out of range, and read zeros."""
    at = tuple(indices[:, d] for d in axes)
    return x.at[at].get(mode="fill", fill_value=0) if at else x[None]


def _in_order(x: Array, first: Any, last: Any = ()) -> Array:
    return x.transpose(*first, *(d for d in range(x.ndim) if d not in (*first, *last)), *last)


def _with_batch(x: Array, batch: tuple) -> Array:
    return jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :]))


def _bcoo(
    data: Array, indices: Array, x: Array, *, dimension_numbers: Any, lhs_spinfo: Any, **params: Any
) -> Array | None:
    (summed, own_summed), (batch, own_batch) = dimension_numbers
    shape, rank = lhs_spinfo.shape, indices.ndim - 2
    if data.ndim != rank + 1 or min(summed, default=-1) < rank or max(batch, default=-1) >= rank:
        return None
    free = [d for d in range(rank, len(shape)) if d not in summed]
    dtype = jnp.result_type(data, x, params.get("preferred_element_type") or x)

    def product(data: Array, indices: Array, x: Array) -> Array:
        rows = _rows(x.astype(dtype), indices, [d - rank for d in summed])
        terms = rows * data.astype(dtype).reshape(-1, *[1] * (rows.ndim - 1))
        if not free:
            return terms.sum(0, dtype)
        zeros = jnp.zeros((*(shape[d] for d in free), *rows.shape[1:]), dtype)
        return zeros.at[tuple(indices[:, d - rank] for d in free)].add(terms, mode="drop")

    for d in reversed(range(rank)):
        product = jax.vmap(product, (0, 0, 0 if d < len(batch) else None))
    data, indices = (_in_order(_with_batch(a, shape[:rank]), batch) for a in (data, indices))
    return product(data, indices, _in_order(x, (*own_batch, *own_summed)))


def _sampled(a: Array, b: Array, indices: Array, *, dimension_numbers: Any) -> Array | None:
    """The elements of a dense product at the indices (SDDMM)."""
    summed, batch = dimension_numbers
    rank, dtype = len(batch[0]), jnp.result_type(a, b)
    first, second = (x.ndim - rank - len(summed[0]) for x in (a, b))
    if indices.ndim != rank + 2 or indices.shape[-1] != first + second or not first + second:
        return None

    def product(a: Array, b: Array, indices: Array) -> Array:
        terms = _rows(a, indices, range(first)) * _rows(b, indices, range(first, first + second))
        return terms.sum(range(1, terms.ndim), dtype)

    for _ in range(rank):
        product = jax.vmap(product)
    a, b = (_in_order(x.astype(dtype), *dims) for x, *dims in zip((a, b), batch, summed))
    return product(a, b, _with_batch(indices, a.shape[:rank]))


def _row_numbers(columns: Array, offsets: Array) -> Array:
    """The row of each entry in the CSR format. The row of a padding entry is out of range."""
    return jnp.zeros_like(columns).at[offsets[1:]].add(1, mode="drop").cumsum(dtype=columns.dtype)


def _bcsr(data: Array, columns: Array, offsets: Array, x: Array, **params: Any) -> Array | None:
    rows = jnp.vectorize(_row_numbers, signature="(n),(m)->(n)")(columns, offsets)
    return _bcoo(data, jnp.stack(jnp.broadcast_arrays(rows, columns), -1), x, **params)


def _in_rows(data: Array, rows: Array, columns: Array, x: Array, shape: tuple, flip: bool) -> Array:
    if flip:
        rows, columns, shape = columns, rows, shape[::-1]
    terms = data.reshape(-1, *[1] * (x.ndim - 1)) * x[columns]
    return jnp.zeros((shape[0], *x.shape[1:]), terms.dtype).at[rows].add(terms)


def _coo(data: Array, rows: Array, columns: Array, x: Array, **params: Any) -> Array:
    return _in_rows(data, rows, columns, x, params["spinfo"].shape, params["transpose"])


def _csr(data: Array, columns: Array, offsets: Array, x: Array, **params: Any) -> Array:
    rows = _row_numbers(columns, offsets)
    return _in_rows(data, rows, columns, x, params["shape"], params["transpose"])


_IN_CUSPARSE: dict[str, Callable[..., Array | None]] = {
    "coo_matvec": _coo,
    "coo_matmat": _coo,
    "csr_matvec": _csr,
    "csr_matmat": _csr,
}
"""On a GPU these call cuSPARSE, so they are replaced only for the sake of a fixed order."""
_PRODUCTS: dict[str, Callable[..., Array | None]] = {
    "bcoo_dot_general": _bcoo,
    "bcoo_dot_general_sampled": _sampled,
    "bcsr_dot_general": _bcsr,
    **_IN_CUSPARSE,
}


def is_product(eqn: Any, deterministic: bool) -> bool:
    """Whether the equation is a sparse product that `in_lax` should expand."""
    name, module = eqn.primitive.name, sys.modules.get("jax.experimental.sparse")
    is_wanted = name in _PRODUCTS and (deterministic or name not in _IN_CUSPARSE)
    return is_wanted and getattr(module, f"{name}_p", None) is eqn.primitive


def in_lax(eqn: Any) -> Jaxpr | None:
    """The same product without the sparse primitive, or None."""
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if any(0 in aval.shape or aval.sharding.mesh.explicit_axes for aval in avals):
        return None
    function = functools.partial(_PRODUCTS[eqn.primitive.name], **eqn.params)
    with eqn.ctx.manager, jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        try:
            closed = jax.make_jaxpr(function)(*avals[:-1])
        except jax.dtypes.TypePromotionError:  # Floats of 8 bits have no common type with others.
            return None
    return closed.jaxpr if not closed.consts and closed.out_avals == avals[-1:] else None
