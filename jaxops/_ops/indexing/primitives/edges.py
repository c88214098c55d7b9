"""The primitives of gather_reduce. They follow a list of edges from one table to another.

A table has the dimensions ``(*batch, size, *row)``. An edge has a source, which is a row of the
table that is read, and a target. Both are ``(*batch, edges)``, and an edge with either outside its
table counts for nothing. Any batch dimension, and that of the edges, may be 1 and then broadcasts.
The parameter `table` is the result's ``(*batch, size)``: where it has a 1, the batch is summed.

- ``gather_sum(x, sources, targets, ...)`` sums ``x[source]`` into the row `target` of its result.
  With the `weighting` "weights", one more operand ``(*batch, edges, *heads)`` scales each term.
  With "ties", two more are shaped like `x` and the result, and a term counts where they are equal.
- ``gather_dot(x, sources, targets, y)`` is ``x[source] * y[target]``, summed within each head.
- ``gather_max(x, sources, targets)`` is gather_sum's maximum.

The transpose of gather_sum in `x` is itself with the ends of the edges swapped. That in the weights
is gather_dot, whose transposes are gather_sum again. So they close under differentiation.

The optional `clipped_ends` has a flag for the sources and one for the targets. A flagged end is
clipped where its table is read, and still dropped where it is written, as lax does with an index
that is promised to be in bounds.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxops._core.elementwise import broadcast_like
from jaxops._core.errors import check_option
from jaxops._core.primitive import bind, define, is_zero
from jaxops._math.dtypes import working_dtype
from jaxops._ops.indexing.primitives.slices import bind_cotangent
from jaxops._ops.indexing.routes import edges as routes
from jaxops._ops.indexing.routes.edges_xla import dot_shape
from jaxops._ops.indexing.sharding import edges as sharding
from jaxops._ops.indexing.sharding.slices import with_dimension


def _check_shapes(
    avals: Sequence[ShapedArray], kinds: Sequence[str], shape: tuple, batch_dims: int
) -> None:
    """Refuses operands that a kernel would read outside of."""
    x, sources, targets, *rest = avals
    valid = len(avals) == len(kinds) - 1 and x.ndim > batch_dims
    valid &= all(
        a.ndim == batch_dims + 1 and a.dtype.name in ("int32", "int64") for a in (sources, targets)
    )
    shapes = [*(aval.shape for aval in avals), shape]
    for own, kind in zip(shapes, kinds):
        row = x.shape[batch_dims + 1 : len(own) if kind == "edges" else None]
        valid &= own[batch_dims + 1 :] == row
    valid &= len(rest) != 2 or (rest[0].shape, rest[1].shape) == (x.shape, shape)
    leading = [
        (*own[:batch_dims], own[batch_dims] if kind == "edges" else 1)
        for own, kind in zip(shapes, kinds)
        if valid
    ]
    if not valid or any(len(set(sizes) - {1}) > 1 for sizes in zip(*leading)):
        got = ", ".join(aval.str_short() for aval in avals)
        raise ValueError(f"gather_reduce: the operands {got} do not fit a result of shape {shape}.")


def _result(
    avals: Sequence[ShapedArray],
    kinds: Sequence[str],
    shape: tuple,
    *,
    batch_dims: int,
    dtype: Any,
    out_sharding: Any,
    **_: Any,
) -> ShapedArray:
    _check_shapes(avals, kinds, shape, batch_dims)
    out_sharding = out_sharding or sharding.of_result(avals, kinds, shape, batch_dims)
    return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=out_sharding)


def _reduce_result(
    *avals: ShapedArray, table: tuple, weighting: str = "none", **params: Any
) -> ShapedArray:
    check_option("gather_reduce", "weighting", weighting, routes.SUM_KINDS)
    shape = (*table, *avals[0].shape[len(table) :])
    return _result(avals, routes.SUM_KINDS[weighting], shape, **params)


def _dot_result(*avals: ShapedArray, head_dims: int, **params: Any) -> ShapedArray:
    return _result(
        avals, routes.DOT_KINDS, dot_shape(avals, params["batch_dims"], head_dims), **params
    )


def _factors(primitive: Primitive, params: dict[str, Any]) -> tuple[int, ...]:
    """The operands of which the result is a product."""
    return (0, 3) if primitive is gather_dot_p or params["weighting"] == "weights" else (0,)


def _with(operands: Sequence[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(i, x) for i, x in enumerate(operands)]


def _product_jvp(
    primitive: Primitive, primals: Any, tangents: Any, **params: Any
) -> tuple[Array, Any]:
    value = primitive.bind(*primals, **params)
    live = [i for i in _factors(primitive, params) if not is_zero(tangents[i])]
    if not live or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    terms = [bind(primitive, *_with(primals, {i: tangents[i]}), **params) for i in live]
    return value, functools.reduce(operator.add, terms)


def _product_taylor(
    primitive: Primitive, primals: Any, series: Any, **params: Any
) -> tuple[Array, Any]:
    first, second = (
        [primals[i], *series[i]] if i in _factors(primitive, params) else [] for i in (0, 3)
    )

    def coefficient(k: int) -> Array:
        pairs = (
            [{0: first[i], 3: second[k - i]} for i in range(k + 1)] if second else [{0: first[k]}]
        )
        return functools.reduce(
            operator.add, (bind(primitive, *_with(primals, p), **params) for p in pairs)
        )

    return primitive.bind(*primals, **params), list(map(coefficient, range(1, len(first))))


def _tied_means(
    changes: Sequence[Array], value: Array, x: Array, *ends: Array, **params: Any
) -> list[Array]:
    """For each change of `x`, its mean over the rows that tie for the maximum `value`."""
    tied = *ends, lax.stop_gradient(x), lax.stop_gradient(value)
    params |= {"weighting": "ties", "dtype": working_dtype(value.dtype)}
    ties, *totals = (
        bind(gather_sum_p, terms, *tied, **params) for terms in (jnp.ones_like(x), *changes)
    )
    return [(total / jnp.maximum(ties, 1)).astype(value.dtype) for total in totals]


def _max_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    value = primitive.bind(*primals, **params)
    if is_zero(tangents[0]) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, _tied_means(tangents[:1], value, *primals, **params)[0]


def _max_taylor(
    primitive: Primitive, primals: Any, series: Any, **params: Any
) -> tuple[Array, Any]:
    value = primitive.bind(*primals, **params)
    return value, _tied_means(series[0], value, *primals, **params)


def _sum_into(linear: Any, *operands: Array, batch_dims: int, **params: Any) -> Array:
    """gather_sum, with the type of the cotangent of `linear`."""
    params |= {"table": linear.aval.shape[: batch_dims + 1], "dtype": linear.aval.dtype}
    return bind_cotangent(gather_sum_p, linear, *operands, batch_dims=batch_dims, **params)


def _reversed(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters for the same edges with their ends swapped."""
    return {name: x[::-1] if name.endswith("_ends") else x for name, x in params.items()}


def _clipped(
    primitive: Primitive, x: Array, *operands: Array, clipped_ends: tuple, **params: Any
) -> Array:
    ends, rest = list(operands[:2]), operands[2:]
    for k, table in enumerate([x, *rest] if primitive is gather_dot_p else [x]):
        if clipped_ends[k]:
            ends[k] = jnp.clip(ends[k], 0, table.shape[params["batch_dims"]] - 1)
    return bind(primitive, x, *ends, *rest, **params)


def _check_linear(*factors: Any) -> None:
    if all(map(ad.is_undefined_primal, factors)):
        raise TypeError("gather_reduce: cannot transpose in x and in the weights at once.")


def _transpose_sum(
    ct: Any, x: Any, sources: Array, targets: Array, *rest: Any, **params: Any
) -> list[Any]:
    cotangents: list[Any] = [None] * (3 + len(rest))
    if is_zero(ct):
        return cotangents
    for other in rest:
        _check_linear(x, other)
    if ad.is_undefined_primal(x):
        params = _reversed(params)
        return _with(cotangents, {0: _sum_into(x, ct, targets, sources, *rest[::-1], **params)})
    if params.pop("weighting") != "weights":
        return cotangents  # Which terms tie does not change with a small step.
    [weights], operands = rest, (x, sources, targets, ct)
    params["head_dims"] = weights.aval.ndim - len(params.pop("table"))
    if dot_shape(operands, params["batch_dims"], params["head_dims"]) == weights.aval.shape:
        params["dtype"] = weights.aval.dtype
        return _with(cotangents, {3: bind_cotangent(gather_dot_p, weights, *operands, **params)})
    params |= {"dtype": working_dtype(weights.aval.dtype), "out_sharding": None}
    full = bind(gather_dot_p, *operands, **params)
    summed = jax.linear_transpose(
        lambda w: broadcast_like(w.astype(full.dtype), jax.typeof(full)), weights.aval
    )
    return _with(cotangents, {3: summed(full)[0]})


def _transpose_dot(
    ct: Any, x: Any, sources: Array, targets: Array, y: Any, *, head_dims: int, **params: Any
) -> list[Any]:
    if is_zero(ct):
        return [None] * 4
    _check_linear(x, y)
    params["weighting"] = "weights"
    if ad.is_undefined_primal(y):
        return [None, None, None, _sum_into(y, x, sources, targets, ct, **params)]
    params = _reversed(params)
    return [_sum_into(x, y, targets, sources, ct, **params), None, None, None]


def _batch(
    primitive: Primitive, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Array, int]:
    mapped, dim = next((jax.typeof(a), d) for a, d in zip(operands, dims) if d is not None)
    size, mesh_axis = mapped.shape[dim], mapped.sharding.spec.partitions[dim]
    # The operands of the ties must keep the shapes of `x` and of the result.
    expanded: tuple[int, ...] = ()
    if primitive is gather_sum_p and params["weighting"] == "ties":
        expanded = (4,) if dims[0] is None and dims[3] is None else (0, 3, 4)
    operands = [
        x[None]
        if d is None and i not in expanded
        else batching.bdim_at_front(x, d, size, mesh_axis)
        for i, (x, d) in enumerate(zip(operands, dims))
    ]
    params["batch_dims"] += 1
    params["out_sharding"] = with_dimension(params["out_sharding"], 0, mesh_axis)
    if primitive is not gather_dot_p:
        params["table"] = (size, *params["table"])
    return bind(primitive, *operands, **params), 0


gather_sum_p = define(
    "gather_sum",
    routes.GATHER_SUM,
    result=_reduce_result,
    jvp=_product_jvp,
    batch=_batch,
    taylor=_product_taylor,
    transpose=_transpose_sum,
    expansions={"clipped_ends": _clipped},
)
gather_dot_p = define(
    "gather_dot",
    routes.GATHER_DOT,
    result=_dot_result,
    jvp=_product_jvp,
    batch=_batch,
    taylor=_product_taylor,
    transpose=_transpose_dot,
    expansions={"clipped_ends": _clipped},
)
gather_max_p = define(
    "gather_max",
    routes.GATHER_MAX,
    result=_reduce_result,
    jvp=_max_jvp,
    batch=_batch,
    taylor=_max_taylor,
)
