"""The primitives of interpolate and spread. `GridDims` has the shapes of their arrays.

- interpolate takes a grid, a fill value and the arrays that add up to the points. It returns one
  array of values for each entry of `orders`, which gives the order of the kernel's derivative along
  each axis. An empty grid stands for a grid of zeros. The fill value is used only if `has_fill` is
  set.
- spread takes one array of values for each entry of `orders`, and then the arrays that add up to
  the points. It returns one grid.

The two primitives are each other's transpose, and a derivative in the points only raises the
orders. So they are closed under differentiation, and a value and its spatial derivatives take one
pass over the points.
"""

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

from jaxops._core.primitive import Route, bind, define, is_zero, taylor_by_jvps
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order
from jaxops._math.turns import total
from jaxops._ops.grid import batching, routes
from jaxops._ops.grid.dims import GridDims, labelled, result_sharding
from jaxops._ops.grid.points import check_linear
from jaxops._ops.indexing.primitives.slices import as_cotangent, resharded, sharding_of
from jaxops._ops.indexing.sharding.slices import check_rank

_FEW_CHANNELS = 8


def _checked_result(
    op: str, avals: Sequence[ShapedArray], labels: Any, result: ShapedArray, out_sharding: Any
) -> ShapedArray:
    """The result's type. Rejects shapes that would make a kernel read out of bounds."""
    sizes: dict[Any, Any] = {}
    arrays = labelled([*avals, result], labels)
    fits = all(
        len(own) == x.ndim
        and all(k is None or sizes.setdefault(k, n) == n for k, n in zip(own, x.shape))
        for x, own in arrays
    )
    if not fits:
        got = ", ".join(aval.str_short() for aval in avals)
        raise ValueError(f"{op}: the primitive cannot take {got}.")
    check_rank(op, out_sharding, result.ndim)
    sharding = out_sharding or result_sharding(arrays[:-1], arrays[-1])
    return avals[0].update(
        shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
    )


def _check_points(op: str, parts: Sequence[ShapedArray], lattice: Lattice) -> None:
    kinds = {(part.shape[-1:], part.dtype.name) for part in parts}
    if len(parts) > 2 or kinds not in ({((lattice.rank,), x)} for x in ("float32", "float64")):
        got = ", ".join(part.str_short() for part in parts)
        raise ValueError(f"{op}: the primitive cannot take the points {got} for {lattice}.")


def _interpolate_result(
    grid: ShapedArray,
    fill: ShapedArray,
    *parts: ShapedArray,
    lattice: Lattice,
    dims: GridDims,
    orders: tuple[Order, ...],
    has_fill: bool,
    dtype: np.dtype,
    out_sharding: Any,
    **_: Unpack[Route],
) -> list[ShapedArray]:
    _check_points("interpolate", parts, lattice)
    middle, channels = grid.shape[dims.batch :][: dims.rank], grid.shape[dims.batch + dims.rank :]
    working = {working_dtype(grid.dtype), working_dtype(dtype), fill.dtype}
    if middle not in (lattice.shape, (0,) * dims.rank) or len(working) > 1:
        raise ValueError(f"interpolate: the primitive cannot take {grid} and {fill} for {lattice}.")
    avals, result = (grid, fill, *parts), ShapedArray((*parts[0].shape[:-1], *channels), dtype)
    labels = routes.interpolate_labels(avals, [result], dims=dims)
    return [_checked_result("interpolate", avals, labels, result, out_sharding)] * len(orders)


def _spread_result(
    *avals: ShapedArray,
    lattice: Lattice,
    dims: GridDims,
    orders: tuple[Order, ...],
    dtype: np.dtype,
    out_sharding: Any,
    **_: Unpack[Route],
) -> ShapedArray:
    _check_points("spread", avals[len(orders) :], lattice)
    result = ShapedArray(routes.grid_shape(avals[0].shape, lattice, dims), dtype)
    labels = routes.spread_labels(avals, [result], dims=dims, orders=orders)
    return _checked_result("spread", avals, labels, result, out_sharding)


def _raised(order: Order, axis: int) -> Order:
    return tuple(k + (own == axis) for own, k in enumerate(order))


def _moves(tangents: Sequence[Any], dtype: np.dtype, dims: GridDims, like: Any) -> list[Array]:
    """The tangent of the points along each axis, in a shape that broadcasts with their values."""
    if not (live := [jnp.asarray(x) for x in tangents if not is_zero(x)]):
        return []
    move = total(live, np.finfo(working_dtype(dtype)).dtype)
    if sharding := sharding_of(like):
        spec = jax.P(*sharding.spec.partitions[: move.ndim - 1], None)
        move = jax.sharding.reshard(move, sharding.update(spec=spec))
    # `lax.split` transposes to one concatenation, whereas slices would transpose to pads and adds.
    columns = lax.split(move, [1] * dims.rank, move.ndim - 1)
    moves = [x.reshape(*x.shape[:-1], *[1] * dims.channels) for x in columns]
    # Concatenated copies transpose to additions. A broadcast would transpose to a reduction, which
    # is 20 times slower on a CPU for so short an axis.
    copies = like.shape[-1] if dims.channels and not sharding else 1
    is_short = isinstance(copies, int) and 1 < copies <= _FEW_CHANNELS
    return [jnp.concatenate([x] * copies, -1) for x in moves] if is_short else moves


def _scaled(move: Array, x: Array) -> Array:
    return move.astype(working_dtype(x.dtype)) * x.astype(working_dtype(x.dtype))


def zeros_as_fill(grid: Array, dims: GridDims) -> Array:
    """A fill value of 0 for this grid."""
    shape = (*grid.shape[: dims.batch], *grid.shape[dims.batch + dims.rank :])
    return jnp.zeros(shape, working_dtype(grid.dtype))


def _no_grid(fill: Any, dims: GridDims) -> Array:
    """An empty grid that matches this fill value. The primitive reads it as a grid of zeros."""
    shape = (*fill.shape[: dims.batch], *[0] * dims.rank, *fill.shape[dims.batch :])
    return jnp.zeros(shape, fill.dtype)


def _interpolate_jvp(
    primitive: Primitive,
    primals: Any,
    tangents: Any,
    *,
    dims: GridDims,
    orders: tuple[Order, ...],
    has_fill: bool,
    dtype: np.dtype,
    **params: Any,
) -> tuple[list[Array], list[Any]]:
    (grid, fill, *parts), (d_grid, d_fill, *d_parts) = primals, tangents
    axes = range(0 if all(map(is_zero, d_parts)) else dims.rank)
    # The spatial derivatives are not rounded to 16 bits before they are summed.
    unrounded = working_dtype(dtype) if axes else dtype
    read = functools.partial(bind, primitive, dims=dims, dtype=unrounded, **params)
    wanted = tuple(dict.fromkeys([*orders, *(_raised(k, axis) for k in orders for axis in axes)]))
    found = dict(zip(wanted, read(grid, fill, *parts, orders=wanted, has_fill=has_fill)))
    moves = list(enumerate(_moves(d_parts, dtype, dims, jax.typeof(found[orders[0]]))))
    terms = [[_scaled(move, found[_raised(k, axis)]) for axis, move in moves] for k in orders]
    is_filled = has_fill and not is_zero(d_fill)
    if is_filled or not is_zero(d_grid):
        d_grid = _no_grid(fill, dims) if is_zero(d_grid) else d_grid
        own = d_grid, d_fill if is_filled else zeros_as_fill(grid, dims)
        for others, x in zip(terms, read(*own, *parts, orders=orders, has_fill=is_filled)):
            others.append(x)
    values = [found[k].astype(dtype) for k in orders]
    zero = ad.Zero(jax.typeof(values[0]).to_tangent_aval())
    return values, [functools.reduce(operator.add, x).astype(dtype) if x else zero for x in terms]


def _spread_jvp(
    primitive: Primitive,
    primals: Any,
    tangents: Any,
    *,
    dims: GridDims,
    orders: tuple[Order, ...],
    **params: Any,
) -> tuple[Array, Array]:
    count, paint = len(orders), functools.partial(bind, primitive, dims=dims, **params)
    values, parts = list(map(jnp.asarray, primals[:count])), primals[count:]
    terms: dict[Order, list[Array]] = {}
    moves = _moves(tangents[count:], values[0].dtype, dims, jax.typeof(values[0]))
    dtype = working_dtype(values[0].dtype) if moves else values[0].dtype
    for order, x, change in zip(orders, values, tangents):
        if not is_zero(change):
            terms.setdefault(order, []).append(jnp.asarray(change).astype(dtype))
        for axis, move in enumerate(moves):
            terms.setdefault(_raised(order, axis), []).append(_scaled(move, x))
    sums = (functools.reduce(operator.add, own) for own in terms.values())
    return paint(*primals, orders=orders), paint(*sums, *parts, orders=tuple(terms))


def _transpose_interpolate(
    cts: Sequence[Any],
    grid: Any,
    fill: Any,
    *parts: Any,
    lattice: Lattice,
    dims: GridDims,
    orders: tuple[Order, ...],
    has_fill: bool,
    dtype: np.dtype,
    out_sharding: Any,
    **route: Unpack[Route],
) -> list[Any]:
    check_linear("interpolate", parts)
    live = {k: ct for k, ct in zip(orders, cts) if not is_zero(ct)}
    results: list[Any] = [None, None]
    params = {"lattice": lattice, "dims": dims, "orders": tuple(live), **route}
    if live and ad.is_undefined_primal(grid) and grid.aval.size:
        paint = functools.partial(bind, spread_p, *live.values(), *parts, **params)
        results[0] = as_cotangent(grid, functools.partial(paint, dtype=grid.aval.dtype))
    if live and has_fill and ad.is_undefined_primal(fill):
        # Interpolating a grid of zeros with a fill value of 1 gives the fill value's weights.
        ones = jnp.ones(fill.aval.shape, fill.aval.dtype)
        params |= {"has_fill": True, "dtype": ones.dtype}
        sharding = sharding_of(jax.typeof(next(iter(live.values()))))
        operands = _no_grid(ones, dims), ones, *parts
        weights = bind(interpolate_p, *operands, out_sharding=sharding, **params)
        terms = functools.reduce(operator.add, map(_scaled, weights, live.values()))
        summed = terms.sum(tuple(range(dims.batch, dims.batch + dims.listed)))
        results[1] = resharded(summed, sharding_of(fill.aval))
    return [*results, *[None] * len(parts)]


def _transpose_spread(
    ct: Any,
    *arrays: Any,
    lattice: Lattice,
    dims: GridDims,
    orders: tuple[Order, ...],
    dtype: np.dtype,
    out_sharding: Any,
    **route: Unpack[Route],
) -> list[Any]:
    values, parts = arrays[: len(orders)], arrays[len(orders) :]
    check_linear("spread", parts)
    linear = {k: x.aval for k, x in zip(orders, values) if ad.is_undefined_primal(x)}
    if is_zero(ct):
        return [None] * len(arrays)
    like = next(iter(linear.values()))
    operands = ct, zeros_as_fill(ct, dims), *parts
    params = {"lattice": lattice, "dims": dims, "orders": tuple(linear), "has_fill": False}
    params["dtype"] = like.dtype
    found = bind(interpolate_p, *operands, out_sharding=sharding_of(like), **params, **route)
    results = {k: resharded(x, sharding_of(aval)) for (k, aval), x in zip(linear.items(), found)}
    return [*map(results.get, orders), *[None] * len(parts)]


interpolate_p = define(
    "interpolate",
    routes.INTERPOLATE,
    result=_interpolate_result,
    jvp=_interpolate_jvp,
    batch=batching.of_interpolate,
    taylor=taylor_by_jvps,
    transpose=_transpose_interpolate,
    multiple_results=True,
)
spread_p = define(
    "spread",
    routes.SPREAD,
    result=_spread_result,
    jvp=_spread_jvp,
    batch=batching.of_spread,
    taylor=taylor_by_jvps,
    transpose=_transpose_spread,
)
