"""How `interpolate_p` and `spread_p` are computed, on one device and on a mesh."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.partitioner import Labels, Shards
from jaxops._core.primitive import Rule
from jaxops._core.target import Target
from jaxops._grids import choice, methods
from jaxops._grids.methods import Problem
from jaxops._kernels.cpu.tasks.launch import prepare
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order
from jaxops._ops.grid.dims import GridDims, labelled, summed_shards

MOST_POINTS = 2**31 - 2**20
"""The kernels index the points of a whole batch in int32."""


def _interpolate(
    route: str,
    target: Target,
    grid: Array,
    fill: Array,
    *parts: Array,
    lattice: Lattice,
    dims: GridDims,
    orders: tuple[Order, ...],
    has_fill: bool,
    dtype: np.dtype,
    **_: Any,
) -> list[Array]:
    shape = (*parts[0].shape[:-1], *grid.shape[dims.batch + dims.rank :])
    if 0 in shape or (0 in grid.shape and not has_fill):
        return [jnp.zeros(shape, dtype)] * len(orders)
    grid, fill, *flat = (
        x.reshape(dims.flat(kind, x.shape))
        for x, kind in zip((grid, fill, *parts), ("grid", "fill", "points", "points"))
    )
    batch, count, _rank = flat[0].shape
    method = choice.reading(Problem(lattice, batch, count, grid.shape[-1], grid.dtype), route)
    given = fill if has_fill else None
    results = methods.interpolate(target, method, lattice, orders, grid, flat, given, dtype)
    return [x.reshape(shape) for x in results]


def _spread(
    route: str,
    target: Target,
    *arrays: Array,
    lattice: Lattice,
    dims: GridDims,
    orders: tuple[Order, ...],
    deterministic: bool,
    dtype: np.dtype,
    **_: Any,
) -> Array:
    values, parts = arrays[: len(orders)], arrays[len(orders) :]
    shape = grid_shape(values[0].shape, lattice, dims)
    if 0 in (*values[0].shape, *shape):
        return jnp.zeros(shape, dtype)
    values = tuple(x.reshape(dims.flat("values", x.shape)) for x in values)
    parts = tuple(x.reshape(dims.flat("points", x.shape)) for x in parts)
    batch, count, channels = values[0].shape
    problem = Problem(lattice, batch, count, channels, values[0].dtype, deterministic)
    grid = methods.spread(target, choice.spreading(problem, route), lattice, orders, values, parts)
    return grid.astype(dtype).reshape(shape)


def grid_shape(values: tuple, lattice: Lattice, dims: GridDims) -> tuple:
    """The shape of the grid that goes with values of this shape."""
    return (*values[: dims.batch], *lattice.shape, *values[dims.batch + dims.listed :])


def obstacle(*arrays: Array, **_: Any) -> str | None:
    """Why no kernel supports these operands, or None. The last one has the shape of the points."""
    if (points := math.prod(arrays[-1].shape[:-1])) > MOST_POINTS:
        return f"a kernel takes up to {MOST_POINTS} points; got {points}"
    narrow = [x.dtype for x in arrays if x.dtype.itemsize < 2]
    return f"there is no kernel for {narrow[0]}" if narrow else None


def kernel_routes(op: str, run: Callable[..., Any], per_shard: Rule, labels: Rule) -> Routes:
    """The `Routes` of ``run(route, target, *operands, **params)``. "auto" prefers the kernels."""
    kernels = {
        back_end: Kernel(functools.partial(run, route), obstacle, lambda *_, **__: True, ready)
        for back_end, route, ready in (("cpu", "llvm", prepare), ("gpu", "pallas", tuple))
    }
    return Routes(op, functools.partial(run, "xla"), per_shard, kernels, labels)


def interpolate_labels(avals_in: Any, avals_out: Any, *, dims: GridDims, **_: Any) -> Labels:
    kinds = "grid", "fill", *["points"] * (len(avals_in) - 2), *["values"] * len(avals_out)
    return list(map(dims.labels, kinds))


def spread_labels(avals_in: Any, _: Any, *, dims: GridDims, orders: Any, **__: Any) -> Labels:
    kinds = *["values"] * len(orders), *["points"] * (len(avals_in) - len(orders)), "grid"
    return list(map(dims.labels, kinds))


def _per_shard(labels: Rule, local: Rule, avals_in: Any, avals_out: Any, **params: Any) -> Shards:
    arrays = labelled([*avals_in, *avals_out], labels(avals_in, avals_out, **params))
    dtype, count = avals_out[0].dtype, len(avals_in)

    def on_shard(is_partial: bool, *operands: Array) -> list[Array]:
        unrounded = {"dtype": working_dtype(dtype)} if is_partial else {}
        return jax.tree.leaves(local(*operands, **params | unrounded))

    return summed_shards(on_shard, arrays[:count], arrays[count:], dtype)


INTERPOLATE = kernel_routes(
    "interpolate",
    _interpolate,
    functools.partial(_per_shard, interpolate_labels),
    interpolate_labels,
)
SPREAD = kernel_routes(
    "spread", _spread, functools.partial(_per_shard, spread_labels), spread_labels
)
