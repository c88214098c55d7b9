"""The primitives of gather_reduce: SpMM and SDDMM over an edge list from one table to another.

A table has the shape ``(*batch, size, *row)``. Each edge has a source, which is a row of the table
that is read, and a target. Sources and targets have the shape ``(*batch, edges)``, and an edge is
ignored if either is out of range. A batch or edge dimension of size 1 broadcasts. The parameter
`dims` names the operands. The parameter `table` is the result's ``(*batch, size)``, and a batch
dimension that has size 1 in `table` is summed over.

- gather_sum (SpMM) adds ``x[source]`` to the row `target` of its result. It may weight the terms,
  or keep only those that tie for a maximum, as gather_max's derivative needs.
- gather_dot (SDDMM) is ``x[source] * y[target]``, summed within each head.
- gather_max is gather_sum with a maximum in place of the sum.

The transpose of gather_sum in `x` is gather_sum with sources and targets swapped. Its transpose in
the weights is gather_dot, whose transposes are gather_sum again. So the primitives are closed under
differentiation.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxops._core.elementwise import broadcast_like
from jaxops._core.primitive import Route, bind, define, is_zero
from jaxops._math.dtypes import working_dtype
from jaxops._ops.indexing.edge_dims import EdgeDims
from jaxops._ops.indexing.primitives.slices import as_cotangent, with_batch_in_front
from jaxops._ops.indexing.routes import sums as routes
from jaxops._ops.indexing.sharding import edges as sharding
from jaxops._ops.indexing.sharding.slices import with_dimension
from jaxops._sums import products
from jaxops._sums.problem import Operands


def bind_edges(primitive: Primitive, operands: Operands, dims: EdgeDims, **params: Any) -> Array:
    """Binds one of the primitives to those operands that are not None."""
    given = {name: x for name, x in operands._asdict().items() if x is not None}
    dims = dataclasses.replace(dims, operands=tuple(given))
    return bind(primitive, *given.values(), dims=dims, **params)


def _check_shapes(avals: Sequence[ShapedArray], shape: tuple, dims: EdgeDims) -> None:
    """Rejects shapes that would make a kernel read out of bounds."""
    named, rank = dims.named(avals), dims.batch_dims + 1
    x, is_dot = named.x, named.y is not None
    valid = x.ndim >= rank and all(
        end.ndim == rank and end.dtype.name in ("int32", "int64") for end in named[1:3]
    )
    arrays = dict(zip(dims.operands, zip((aval.shape for aval in avals), dims.kinds)))
    zero_point, _ = arrays.pop("zero_point", (x.shape, None))
    valid &= len(zero_point) == x.ndim and all(n in (1, m) for n, m in zip(zero_point, x.shape))
    shapes = [*arrays.values(), (shape, "edges" if is_dot else "target")]
    for own, kind in shapes:
        valid &= len(own) >= rank
        valid &= own[rank:] == x.shape[rank : len(own) if kind == "edges" else None]
    if named.rivals is not None:
        valid &= (named.rivals.shape, named.extremes.shape) == (x.shape, shape)
    leading = [
        (*s[: rank - 1], s[rank - 1] if kind == "edges" else 1) for s, kind in shapes if valid
    ]
    if not valid or any(len(set(sizes) - {1}) > 1 for sizes in zip(*leading)):
        got = ", ".join(aval.str_short() for aval in avals)
        raise ValueError(f"gather_reduce: the operands {got} do not fit a result of shape {shape}.")


def _result(
    avals: Sequence[ShapedArray], shape: tuple, dims: EdgeDims, dtype: np.dtype, out_sharding: Any
) -> ShapedArray:
    _check_shapes(avals, shape, dims)
    out_sharding = out_sharding or sharding.of_result(avals, shape, dims)
    return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=out_sharding)


def _reduce_result(
    *avals: ShapedArray,
    dims: EdgeDims,
    table: tuple,
    dtype: np.dtype,
    out_sharding: Any,
    **_: Unpack[Route],
) -> ShapedArray:
    return _result(avals, (*table, *avals[0].shape[len(table) :]), dims, dtype, out_sharding)


def _dot_result(
    *avals: ShapedArray,
    dims: EdgeDims,
    head_dims: int,
    dtype: np.dtype,
    out_sharding: Any,
    **_: Unpack[Route],
) -> ShapedArray:
    return _result(
        avals, products.shape_of(dims.named(avals), head_dims), dims, dtype, out_sharding
    )


def _factors(dims: EdgeDims) -> list[int]:
    """The positions of the one or two operands in which the result is linear."""
    return [k for k, name in enumerate(dims.operands) if name in ("x", "weights", "y")]


def _with(operands: Sequence[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(i, x) for i, x in enumerate(operands)]


def _product_jvp(
    primitive: Primitive, primals: Any, tangents: Any, *, dims: EdgeDims, **params: Any
) -> tuple[Array, Any]:
    product = functools.partial(bind, primitive, dims=dims, **params)
    value, live = product(*primals), [i for i in _factors(dims) if not is_zero(tangents[i])]
    if not live or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    terms = [product(*_with(primals, {i: tangents[i]})) for i in live]
    return value, functools.reduce(operator.add, terms)


def _product_taylor(
    primitive: Primitive, primals: Any, series: Any, *, dims: EdgeDims, **params: Any
) -> tuple[Array, Any]:
    product = functools.partial(bind, primitive, dims=dims, **params)
    value, orders = product(*primals), range(1, len(series[0]) + 1)
    # Integers, such as quantized values, are constants.
    live = [i for i in _factors(dims) if jnp.issubdtype(primals[i].dtype, jnp.inexact)]

    def coefficient(k: int) -> Array:
        changes = [{i: series[i][k - 1]} for i in live]
        if len(live) == 2:
            a, b = live
            changes += [{a: series[a][j - 1], b: series[b][k - j - 1]} for j in range(1, k)]
        return sum((product(*_with(primals, x)) for x in changes), jnp.zeros_like(value))

    return value, list(map(coefficient, orders))


def _tied_means(
    changes: Sequence[Array],
    value: Array,
    primals: Any,
    *,
    dims: EdgeDims,
    dtype: np.dtype,
    **params: Any,
) -> list[Array]:
    """For each tangent of `x` in `changes`, its mean over the rows that tie for the maximum."""
    x, sources, targets = primals
    tied = Operands(x, sources, targets, None, lax.stop_gradient(x), lax.stop_gradient(value))
    ties, *totals = (
        bind_edges(gather_sum_p, tied._replace(x=terms), dims, dtype=working_dtype(dtype), **params)
        for terms in (jnp.ones_like(x), *changes)
    )
    return [(total / jnp.maximum(ties, 1)).astype(dtype) for total in totals]


def _max_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    value = primitive.bind(*primals, **params)
    if is_zero(tangents[0]) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, _tied_means(tangents[:1], value, primals, **params)[0]


def _max_taylor(
    primitive: Primitive, primals: Any, series: Any, **params: Any
) -> tuple[Array, Any]:
    value = primitive.bind(*primals, **params)
    return value, _tied_means(series[0], value, primals, **params)


def _sum_into(linear: Any, operands: Operands, dims: EdgeDims, route: Route) -> Array:
    """gather_sum, with the type of the cotangent of `linear`."""
    table, dtype = linear.aval.shape[: dims.batch_dims + 1], linear.aval.dtype
    total = functools.partial(bind_edges, gather_sum_p, operands, dims, table=table, dtype=dtype)
    return as_cotangent(linear, functools.partial(total, **route))


def _check_linear(arrays: Sequence[Any]) -> None:
    if sum(map(ad.is_undefined_primal, arrays)) > 1:
        raise TypeError("gather_reduce: cannot transpose in x and in the weights at once.")


def _transpose_sum(
    ct: Any,
    *arrays: Any,
    dims: EdgeDims,
    table: tuple,
    dtype: np.dtype,
    out_sharding: Any,
    **route: Unpack[Route],
) -> list[Any]:
    x, sources, targets, weights, rivals, extremes, _, zero_point, _ = dims.named(arrays)
    if is_zero(ct):
        return dims.listed()
    _check_linear(arrays)
    if ad.is_undefined_primal(x):
        back = Operands(ct, targets, sources, weights, extremes, rivals)
        return dims.listed(x=_sum_into(x, back, dims.swapped(), route))
    if weights is None:
        return dims.listed()  # The tie mask is piecewise constant, so it has no cotangent.
    rows, like = Operands(x, sources, targets, y=ct, zero_point=zero_point), weights.aval
    head_dims = like.ndim - len(table)
    dots = functools.partial(bind_edges, gather_dot_p, rows, dims, head_dims=head_dims, **route)
    if products.shape_of(rows, head_dims) == like.shape:
        return dims.listed(weights=as_cotangent(weights, functools.partial(dots, dtype=like.dtype)))
    full = dots(dtype=working_dtype(like.dtype), out_sharding=None)
    spread = jax.linear_transpose(
        lambda w: broadcast_like(w.astype(full.dtype), jax.typeof(full)), like
    )
    return dims.listed(weights=spread(full)[0])


def _transpose_dot(
    ct: Any,
    *arrays: Any,
    dims: EdgeDims,
    head_dims: int,
    dtype: np.dtype,
    out_sharding: Any,
    **route: Unpack[Route],
) -> list[Any]:
    x, sources, targets, _, _, _, y, zero_point, _ = dims.named(arrays)
    if is_zero(ct):
        return dims.listed()
    _check_linear(arrays)
    if ad.is_undefined_primal(y):
        forth = Operands(x, sources, targets, ct, zero_point=zero_point)
        return dims.listed(y=_sum_into(y, forth, dims, route))
    return dims.listed(x=_sum_into(x, Operands(y, targets, sources, ct), dims.swapped(), route))


def _batch(
    primitive: Primitive,
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    *,
    dims: EdgeDims,
    out_sharding: Any,
    **params: Any,
) -> tuple[Array, int]:
    mapped, axis = next((jax.typeof(x), a) for x, a in zip(arrays, axes) if a is not None)
    size, mesh_axis = mapped.shape[axis], mapped.sharding.spec.partitions[axis]
    # `extremes` must keep the result's shape and `rivals` that of `x`, and a zero point must
    # broadcast to `x`. So those tables may need the full batch dimension even if they are not
    # mapped.
    own, whole = dims.named(axes), {"extremes"}
    if (own.x, own.rivals, own.zero_point) != (None,) * 3:
        whole |= {"x", "rivals"}
    arrays = [
        with_batch_in_front(x, a, size, mesh_axis) if a is not None or name in whole else x[None]
        for name, x, a in zip(dims.operands, arrays, axes)
    ]
    if "table" in params:
        params["table"] = (size, *params["table"])
    dims = dataclasses.replace(dims, batch_dims=dims.batch_dims + 1)
    out_sharding = with_dimension(out_sharding, 0, mesh_axis)
    return bind(primitive, *arrays, dims=dims, out_sharding=out_sharding, **params), 0


gather_sum_p = define(
    "gather_sum",
    routes.GATHER_SUM,
    result=_reduce_result,
    jvp=_product_jvp,
    batch=_batch,
    taylor=_product_taylor,
    transpose=_transpose_sum,
)
gather_dot_p = define(
    "gather_dot",
    routes.GATHER_DOT,
    result=_dot_result,
    jvp=_product_jvp,
    batch=_batch,
    taylor=_product_taylor,
    transpose=_transpose_dot,
)
gather_max_p = define(
    "gather_max",
    routes.GATHER_MAX,
    result=_reduce_result,
    jvp=_max_jvp,
    batch=_batch,
    taylor=_max_taylor,
)
