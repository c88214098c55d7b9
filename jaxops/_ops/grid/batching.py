"""The rules for vmap of `interpolate_p` and `spread_p`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from jaxops._core.primitive import bind
from jaxops._math.lattice import Lattice
from jaxops._ops.grid.dims import GridDims
from jaxops._ops.indexing.primitives.slices import with_batch_in_front
from jaxops._ops.indexing.sharding.slices import with_dimension

_CELLS_FOR_A_POINT = 16
"""Locating a point and its weights again costs about as much as transposing this many cells."""


def mapped_axis(arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Any, Any]:
    """The size of vmap's axis, and the mesh axis that it is sharded over."""
    mapped, axis = next((jax.typeof(x), a) for x, a in zip(arrays, axes) if a is not None)
    return mapped.shape[axis], mapped.sharding.spec.partitions[axis]


def _moved(arrays: Sequence[Array], axes: Sequence[Any], to: int, mapped: tuple) -> list[Array]:
    """The arrays with vmap's axis moved to `to`. An unmapped array is broadcast along it."""
    return [
        jnp.moveaxis(with_batch_in_front(x, None, *mapped), 0, to)
        if axis is None
        else jnp.moveaxis(x, axis, to)
        for x, axis in zip(arrays, axes)
    ]


def _are_few(points: Array, dims: GridDims, lattice: Lattice) -> bool:
    """Whether sharing the work on the points saves less than transposing the grids would cost."""
    count = math.prod(points.shape[dims.batch : -1])
    is_static = isinstance(count * lattice.cells, int)
    return is_static and lattice.cells > max(_CELLS_FOR_A_POINT * count, 2**12)


def of_interpolate(
    primitive: Primitive,
    arrays: Any,
    axes: Any,
    *,
    dims: GridDims,
    out_sharding: Any,
    **params: Any,
) -> tuple[list[Array], list[int]]:
    mapped, shares_points = mapped_axis(arrays, axes), all(axis is None for axis in axes[2:])
    is_in_place = axes[0] == arrays[0].ndim - 1
    if shares_points and (is_in_place or not _are_few(arrays[-1], dims, params["lattice"])):
        kind, place = "channels", dims.batch + dims.listed + dims.channels
        arrays = *_moved(arrays[:2], axes[:2], -1, mapped), *arrays[2:]
    elif all(axis is None for axis in axes[:2]):
        kind, place = "listed", dims.batch
        arrays = *arrays[:2], *_moved(arrays[2:], axes[2:], place, mapped)
    else:
        kind, place, arrays = "batch", 0, _moved(arrays, axes, 0, mapped)
    sharding = with_dimension(out_sharding, place, mapped[1])
    results = bind(primitive, *arrays, dims=dims.plus(kind), out_sharding=sharding, **params)
    return results, [place] * len(results)


def of_spread(
    primitive: Primitive,
    arrays: Any,
    axes: Any,
    *,
    dims: GridDims,
    out_sharding: Any,
    **params: Any,
) -> tuple[Array, int]:
    mapped, count = mapped_axis(arrays, axes), len(params["orders"])
    shares_points = all(axis is None for axis in axes[count:])
    if shares_points and not _are_few(arrays[-1], dims, params["lattice"]):
        kind, place = "channels", dims.batch + dims.rank + dims.channels
        arrays = *_moved(arrays[:count], axes[:count], -1, mapped), *arrays[count:]
    else:
        kind, place, arrays = "batch", 0, _moved(arrays, axes, 0, mapped)
    sharding = with_dimension(out_sharding, place, mapped[1])
    return bind(primitive, *arrays, dims=dims.plus(kind), out_sharding=sharding, **params), place
