"""Derives each shard's work from einsum-style labels on the dimensions of an op's arrays.

Dimensions that correspond have the same label, and each label is assigned some mesh axes. A shard
computes on its slice of every dimension. The partial results are then combined over the mesh axes
of the labels that the result lacks.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import from_key, softmax_shift, to_key

Layout = list[tuple[Any, ...]]
"""The mesh axes of each dimension."""
Labelled = tuple[ShapedArray, Sequence[Hashable]]
"""An array's type, and the label of each of its dimensions."""


def layout_of(aval: ShapedArray) -> Layout:
    return [tuple(jax.tree.leaves(entry)) for entry in aval.sharding.spec.partitions]


def spec_of(layout: Layout) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in layout))


def axes_in(layout: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [axis for axes in layout for axis in axes]


class Partition:
    """The mesh axes of each label. Where arrays disagree, the earlier one keeps its sharding.

    A dimension with the label None is never sharded.
    """

    def __init__(self, arrays: Sequence[Labelled]) -> None:
        meshes = [aval.sharding.mesh for aval, _ in arrays]
        self.mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        self.axes: dict[Hashable, tuple] = {}
        for aval, labels in arrays:
            for label, axes, size in zip(labels, layout_of(aval), aval.shape):
                own, taken = self.axes.get(label, ()), axes_in(self.axes.values())
                free = tuple(axis for axis in axes if axis not in taken)
                if free and size != 1 and label is not None and axes[: len(own)] == own:
                    self.axes[label] = own + free

    def devices(self, axes: Iterable[Any]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def layout(self, aval: ShapedArray, labels: Sequence[Hashable]) -> Layout:
        """An array's layout. A dimension of size 1 is broadcast or summed, so it is not sharded."""
        return [() if n == 1 else self.axes.get(label, ()) for n, label in zip(aval.shape, labels)]

    def sharding(self, aval: ShapedArray, labels: Sequence[Hashable]) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(self.layout(aval, labels)))

    def local_shape(self, aval: ShapedArray, labels: Sequence[Hashable]) -> tuple:
        return tuple(
            n // self.devices(axes) for n, axes in zip(aval.shape, self.layout(aval, labels))
        )

    def local_rows(self, rows: Array, label: Hashable, share: int) -> Array:
        """Inside a shard that has `share` rows: converts global row indices to local ones."""
        if label not in self.axes:
            return rows
        dtype = np.promote_types(rows.dtype, np.int32)
        return rows - lax.axis_index(self.axes[label]).astype(dtype) * share


class SharedWork(Partition):
    """A partition of a reduction, and how the shards' partial results become its result.

    Attributes:
        partial: the mesh axes over which shards hold partial values of the result.
        scattered: for each dimension of the result, the axes of `partial` that it is to be sharded
            over. A reduce-scatter is enough for those axes.
        result: the layout of the result once it is combined.
        traffic: about how many bytes each device receives.
    """

    def __init__(
        self,
        reduction: str,
        order: Sequence[Labelled],
        operands: Sequence[Labelled],
        result: Labelled,
    ) -> None:
        super().__init__(order)
        aval, own = result[0], self.layout(*result)
        self.reduction = reduction
        self.partial = tuple(
            axis
            for axis in axes_in(self.axes.values())
            if axis not in axes_in(own) and self.mesh.shape[axis] > 1
        )
        self.scattered: Layout = []
        for size, wanted in zip(self.local_shape(*result), layout_of(aval)):
            axes = tuple(axis for axis in wanted if axis in self.partial and reduction == "sum")
            self.scattered.append(() if size % self.devices(axes) else axes)
        self.result = [a + b for a, b in zip(own, self.scattered)]
        self._repeated = tuple(a for a in self.partial if a not in axes_in(self.scattered))

        self.traffic = self._moved(aval, self.result, layout_of(aval))
        self.traffic += sum(self._moved(x, layout_of(x), self.layout(x, ls)) for x, ls in operands)
        # An all-reduce is a reduce-scatter and then an all-gather.
        terms = aval.update(dtype=working_dtype(aval.dtype))
        self.traffic += bool(self.partial) * self._bytes(terms, own)
        self.traffic += bool(self._repeated) * self._bytes(terms, self.result)

    @classmethod
    def cheapest(
        cls, reduction: str, operands: Sequence[Labelled], result: Labelled
    ) -> "SharedWork":
        """Where the arrays' shardings disagree, the choice that moves the least data."""
        arrays = [*operands, result]
        sharded = [array for array in arrays if any(layout_of(array[0]))]
        orders = itertools.permutations(sharded) if sharded else [arrays]
        choices = {str(Partition(order).axes): order for order in reversed(list(orders))}
        works = (cls(reduction, order, operands, result) for order in reversed(choices.values()))
        return min(works, key=lambda work: work.traffic)

    def _bytes(self, aval: ShapedArray, layout: Layout) -> int:
        return aval.size * aval.dtype.itemsize // self.devices(axes_in(layout))

    def _moved(self, aval: ShapedArray, have: Layout, need: Layout) -> int:
        """The bytes that a device receives in a reshard: 0 if it needs only a slice of its data."""
        is_slice = all(b[: len(a)] == a for a, b in zip(have, need))
        return 0 if is_slice else self._bytes(aval, need)

    def combine(self, *parts: Array) -> list[Array]:
        """Inside a shard: combines partial results across devices, and returns the local part."""
        if not self.partial:
            return list(parts)
        if self.reduction == "sum":
            [part] = parts
            for dim, axes in enumerate(self.scattered):
                if axes:
                    part = lax.psum_scatter(part, axes, scatter_dimension=dim, tiled=True)
            return [lax.psum(part, self._repeated)]
        if self.reduction != "softmax":
            return [_extreme(self.reduction, parts[0], self.partial)]
        largest = _extreme("max", parts[0], self.partial)
        total = parts[1] * jnp.exp(parts[0] - softmax_shift(largest))
        return [largest, lax.psum(total, self.partial)]


def _extreme(reduction: str, x: Array, axes: tuple) -> Array:
    """pmax or pmin. Floats are sent as integer keys, as not all collectives propagate NaN."""
    collective: Callable[..., Array] = lax.pmax if reduction == "max" else lax.pmin
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return collective(x, axes)
    return from_key(collective(to_key(x, reduction), axes)).astype(x.dtype)
