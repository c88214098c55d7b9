"""A rule for each shard's work, from labels that say which dimensions of the arrays correspond.

Each label gets some mesh axes. A shard then works on its part of every dimension, and the results
are combined over the axes of the labels that the result lacks.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec, reshard

from jaxops._core.primitive import Rule
from jaxops._math.reductions import softmax_shift

Layout = list[tuple[Any, ...]]
"""The mesh axes of each dimension."""
Labelled = tuple[ShapedArray, Sequence[Hashable]]
"""An array's type, and the label of each of its dimensions."""


def layout_of(aval: ShapedArray) -> Layout:
    return [tuple(jax.tree.leaves(entry)) for entry in aval.sharding.spec.partitions]


def spec_of(layout: Layout) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in layout))


def on_shards(shard_map: Rule, local: Rule, operands: Sequence[Layout], result: Layout) -> Rule:
    """`local` as a function of whole operands, which it first brings to these layouts."""
    specs = tuple(map(spec_of, operands))
    mapped = shard_map(local, in_specs=specs, out_specs=spec_of(result))
    return lambda *arrays: mapped(*map(reshard, arrays, specs))


class Partition:
    """The mesh axes of each label. Where arrays disagree, the earlier one keeps its sharding."""

    def __init__(self, arrays: Sequence[Labelled]) -> None:
        meshes = [aval.sharding.mesh for aval, _ in arrays]
        self.mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        self.axes: dict[Hashable, tuple] = {}
        for aval, labels in arrays:
            for label, axes, size in zip(labels, layout_of(aval), aval.shape):
                taken = {axis for others in self.axes.values() for axis in others}
                if axes and size != 1 and label not in self.axes and taken.isdisjoint(axes):
                    self.axes[label] = axes

    def layout(self, shape: tuple, labels: Sequence[Hashable]) -> Layout:
        """A dimension of size 1 broadcasts, or has been summed, so it is never split."""
        return [() if n == 1 else self.axes.get(label, ()) for n, label in zip(shape, labels)]

    def sharding(self, shape: tuple, labels: Sequence[Hashable]) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(self.layout(shape, labels)))

    def local_shape(self, shape: tuple, labels: Sequence[Hashable]) -> tuple:
        parts = [math.prod(map(self.mesh.shape.get, axes)) for axes in self.layout(shape, labels)]
        return tuple(n // count for n, count in zip(shape, parts))

    def local_rows(self, rows: Array, label: Hashable, share: int) -> Array:
        """Inside a shard: rows of a whole table, counted from the first of the shard's `share`."""
        return rows - lax.axis_index(self.axes[label]) * share if label in self.axes else rows

    def missing_from(self, shape: tuple, labels: Sequence[Hashable]) -> tuple:
        """The mesh axes over which shards hold partial values of a result."""
        kept = {axis for axes in self.layout(shape, labels) for axis in axes}
        return tuple(axis for axes in self.axes.values() for axis in axes if axis not in kept)


def _extreme(collective: Rule, x: Array, axes: tuple) -> Array:
    """Not every back end's collectives pass a NaN on."""
    extreme = collective(x, axes)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return extreme
    return jnp.where(lax.pmax(jnp.isnan(x).astype(jnp.uint8), axes) > 0, jnp.nan, extreme)


def _softmax(parts: Sequence[Array], axes: tuple) -> list[Array]:
    largest = _extreme(lax.pmax, parts[0], axes)
    return [largest, lax.psum(parts[1] * jnp.exp(parts[0] - softmax_shift(largest)), axes)]


ACROSS_SHARDS: Mapping[str, Callable[[Sequence[Array], tuple], list[Array]]] = {
    "sum": lambda parts, axes: [lax.psum(parts[0], axes)],
    "max": lambda parts, axes: [_extreme(lax.pmax, parts[0], axes)],
    "min": lambda parts, axes: [_extreme(lax.pmin, parts[0], axes)],
    "softmax": _softmax,
}
"""For each reduction, what combines the shards' partial results over these mesh axes."""
