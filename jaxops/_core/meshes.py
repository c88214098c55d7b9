"""Reconstructs a mesh for compiler-chosen shardings, which are tilings with no named axes.

Every axis of that mesh has a prime size. So any axis of the user's mesh, or part of one, is a
sequence of them, and two shardings share an axis exactly when they split the devices the same way.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxops._core import compat


def _factorizations(count: int) -> Iterator[tuple[int, ...]]:
    """Each order of the prime factors of `count`."""
    if count == 1:
        yield ()
    rest = count
    for factor in range(2, count + 1):
        if rest % factor == 0:
            yield from ((factor, *others) for others in _factorizations(count // factor))
        while rest % factor == 0:
            rest //= factor


def _tiles(sharding: Any, rank: int, count: int) -> Sequence[np.ndarray]:
    """For each dimension, which of its tiles each device holds."""
    if sharding is None or not (tiling := compat.hlo_sharding(sharding)).is_tiled():
        return [np.zeros(count, int)] * rank
    places = np.argsort(tiling.tile_assignment_devices())
    return np.unravel_index(places, tiling.tile_assignment_dimensions())[:rank]


def _axes(tiles: np.ndarray, sizes: tuple[int, ...]) -> list[int] | None:
    """The axes of a mesh of these sizes that give each device its tile, or None if none do."""
    steps = [tiles[math.prod(sizes[axis + 1 :])] for axis in range(len(sizes))]
    axes = sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: -steps[axis])
    numbers = np.zeros(sizes, int)
    for axis in axes:
        numbers = numbers * sizes[axis] + np.indices(sizes, sparse=True)[axis]
    return axes if np.array_equal(numbers.ravel(), tiles) else None


def on_one_mesh(arrays: Sequence[Any], count: int) -> list[ShapedArray]:
    """The types of arrays that are sharded over `count` devices, expressed on one explicit mesh.

    A dimension keeps only the mesh axes that divide it evenly. It keeps none if its tiling does not
    fit the mesh that was chosen for the other dimensions. The compiler then reshards the data to
    match.
    """
    tiles = [_tiles(array.sharding, array.ndim, count) for array in arrays]
    sizes = min(
        _factorizations(count),
        key=lambda sizes: sum(_axes(row, sizes) is None for rows in tiles for row in rows),
    )
    layouts = [[_axes(row, sizes) or [] for row in rows] for rows in tiles]
    names = tuple(f"factor{axis}" for axis in range(len(sizes)))
    mesh = AbstractMesh(sizes, names, (AxisType.Explicit,) * len(sizes))

    def even(size: int, axes: list[int]) -> tuple | None:
        while size % math.prod(sizes[axis] for axis in axes):
            axes = axes[:-1]
        return tuple(names[axis] for axis in axes) or None

    return [
        ShapedArray(
            array.shape,
            array.dtype,
            sharding=NamedSharding(mesh, PartitionSpec(*map(even, array.shape, layout))),
        )
        for array, layout in zip(arrays, layouts)
    ]


def marker(outer: AbstractMesh) -> jax.Array:
    """Inside a partly manual `shard_map`: an array with a dimension for each remaining axis.

    In such a `shard_map`, the compiler describes shardings within one manual group of devices, and
    numbers those devices in its own order. The sharding of this array reveals that order.
    """
    names = [name for name in outer.axis_names if name not in outer.manual_axes]
    zeros = jax.numpy.zeros([outer.shape[name] for name in names], np.int32)
    return jax.lax.with_sharding_constraint(zeros, NamedSharding(outer, PartitionSpec(*names)))


def with_manual_axes(outer: AbstractMesh, marked: ShapedArray) -> AbstractMesh:
    """The mesh of all the devices, for collectives. `marked` is `on_one_mesh` of the `marker`."""
    entries, sizes = iter(marked.sharding.spec), {}
    for place, (name, size) in enumerate(outer.shape.items()):
        if name in outer.manual_axes:
            sizes[f"manual{place}"] = size
        else:
            sizes |= {
                axis: marked.sharding.mesh.shape[axis] for axis in jax.tree.leaves(next(entries))
            }
    if math.prod(sizes.values()) != outer.size:
        raise RuntimeError(
            f"The sharding {marked} does not cover {outer}. This is a fault in jaxops."
        )
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))
