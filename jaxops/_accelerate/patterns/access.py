"""Translates the dimension numbers and modes of lax's gather and scatter for jaxops's primitives.

The primitives take a table ``(*batch, *outer, size, *inner)`` and give rows
``(*batch, *outer, *count, *inner)``. The dimensions of lax's table that are not read whole are
merged into the `size` axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._accelerate.patterns.promises import Order, order_of
from jaxops._math.indexing import position_dtype, to_positions

_MODES = {
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.FILL_OR_DROP: "fill",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise",
}


def is_below(size: Any, limit: Any) -> bool:
    """Whether a size that may be symbolic is known to be less than `limit`."""
    return not any(map(export.is_symbolic_dim, (size, limit))) and size < limit


def shared_params(deterministic: bool, alone: bool = False) -> dict[str, Any]:
    """The parameters that every indexing primitive gets."""
    params = {
        "deterministic": deterministic or None,
        "implementation": "auto",
        "out_sharding": None,
    }
    return params | ({"alone": True} if alone else {})


class Access(NamedTuple):
    """How a lax gather reads its table, or a lax scatter writes it.

    Attributes:
        table: the table's shape.
        indices: the shape of the indices, whose last axis has a start for each of `mapped`.
        sizes: the shape of one slice of the table.
        offsets: the dimensions of the rows (lax's result or updates) that run along a slice.
        collapsed: the table's dimensions that the rows lack, other than those of the batch.
        mapped: the table's dimensions that the indices give starts in.
        batch: the table's dimensions that it shares with the indices.
        index_batch: the positions of the batch dimensions in the indices.
        mode: "clip", "fill", or "promise", which clips when it reads and drops when it writes.
        is_sorted: whether the jaxpr proves that the indices are sorted.
        is_unique: whether the jaxpr proves that no two updates collide.
        wraps: whether a negative index counts from the end, which in lax it never does.
    """

    table: tuple
    indices: tuple
    sizes: tuple
    offsets: tuple[int, ...]
    collapsed: tuple[int, ...]
    mapped: tuple[int, ...]
    batch: tuple[int, ...]
    index_batch: tuple[int, ...]
    mode: str | None
    is_sorted: bool
    is_unique: bool
    wraps: bool = False

    @classmethod
    def of(cls, eqn: Equation, graph: Graph) -> "Access":
        """Reads a gather or a scatter. Both order the fields of their dimension numbers alike."""
        (table, indices, *updates), params = (x.aval.shape for x in eqn.invars), eqn.params
        numbers: Any = tuple(map(tuple, params["dimension_numbers"]))
        offsets, collapsed, _, batch, _ = numbers
        if updates:
            window = (updates[0][d] for d in offsets)
            sizes = [1 if d in collapsed + batch else next(window) for d in range(len(table))]
        else:
            sizes = params["slice_sizes"]
        order = order_of(eqn.invars[1], graph) if indices[-1] == 1 and not batch else Order()
        mode = _MODES.get(params["mode"])
        access = cls._make((table, indices, tuple(sizes), *numbers, mode, *order, False))
        # Distinct starts can still collide, if they are clipped or if their slices overlap.
        is_apart = mode != "clip" and not access.has_windows
        return access._replace(is_unique=order.is_unique and is_apart)

    def with_given_indices(self, indices: Atom, graph: Graph) -> tuple["Access", Atom]:
        """The access and the indices from before `jax.numpy` added the size to negative ones.

        A kernel can wrap negative indices itself, which saves a pass over the indices.
        """
        given = before_reshaping(indices, graph)
        if self.has_one_axis and (select := graph.maker(given, "select_n")):
            test, given, added = (select.invars[k] for k in (0, 1, -1))
            steps = (graph.maker(test, "lt"), 0), (graph.maker(added, "add"), self.size)
            is_wide = given.aval.dtype.itemsize >= 4  # In fewer bits, that sum could overflow.
            if (
                is_wide
                and is_below(self.size, 2**31)
                and all(
                    step and step.invars[0] is given and graph.constant(step.invars[1]) == number
                    for step, number in steps
                )
            ):
                return self._replace(wraps=True), given
        return self, indices

    def _dims(self) -> tuple[list[int], list[int], list[int]]:
        """The table's outer dimensions, those that are merged, and the inner ones."""
        rest = [d for d in range(len(self.table)) if d not in self.batch]
        merged = [d for d in rest if d in self.collapsed or self.sizes[d] != self.table[d]]
        outer = [d for d in rest if merged and d < merged[0]]
        return outer, merged, [d for d in rest if d not in outer + merged]

    @property
    def _listed(self) -> list[int]:
        return [d for d in range(len(self.indices) - 1) if d not in self.index_batch]

    @property
    def size(self) -> Any:
        return math.prod(self.table[d] for d in self._dims()[1])

    @property
    def count(self) -> Any:
        """How many slices each member of the batch has."""
        return math.prod(self.indices[d] for d in self._listed)

    @property
    def has_windows(self) -> bool:
        """Whether a slice is a part of some dimension, and more than one element of it."""
        return any(self.sizes[d] != 1 for d in self._dims()[1])

    @property
    def has_one_axis(self) -> bool:
        """Whether each index is one position along one dimension of the table."""
        merged = self._dims()[1]
        return list(self.mapped) == merged and len(merged) == 1 and not self.has_windows

    @property
    def axes(self) -> tuple[tuple[int, ...], ...]:
        """The batch, outer, count and inner dimensions of lax's rows, if there are no windows."""
        (outer, _, inner), order = self._dims(), tuple(self._row_order())
        first, last = len(self.batch) + len(outer), len(order) - len(inner)
        return (
            order[: len(self.batch)],
            order[len(self.batch) : first],
            order[first:last],
            order[last:],
        )

    def obstacle(self, eqn: Equation) -> str | None:
        """Why jaxops's primitives cannot express this access, or None."""
        avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        if self.mode is None:
            return f"its mode is {eqn.params['mode'].name.lower()}"
        if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals):
            return "an array of it is unreduced or reduced over a mesh axis"
        if any(aval.memory_space != jax.memory.Space.Device for aval in avals):
            return "an array of it is not in the device's memory"
        if position_dtype(self.size) != jax.dtypes.canonicalize_dtype(position_dtype(self.size)):
            return "its positions need 64 bits, and jax_enable_x64 is not set"
        return None

    def arranged_table(self, table: Array) -> Array:
        outer, merged, inner = self._dims()
        shape = [[self.table[d] for d in dims] for dims in ((*self.batch, *outer), inner)]
        order = *self.batch, *outer, *merged, *inner
        return table.transpose(order).reshape(*shape[0], self.size, *shape[1])

    def lax_table(self, table: Array) -> Array:
        """The inverse of `arranged_table`."""
        order = [*self.batch, *(d for dims in self._dims() for d in dims)]
        return table.reshape([self.table[d] for d in order]).transpose(_inverse(order))

    def _row_order(self) -> list[int]:
        """For each dimension of jaxops's rows, the corresponding dimension of lax's rows."""
        outer, merged, inner = self._dims()
        kept = [d for d in range(len(self.table)) if d not in self.collapsed + self.batch]
        of_table = dict(zip(kept, self.offsets))
        rank = len(self.offsets) + len(self.indices) - 1
        of_indices = [d for d in range(rank) if d not in self.offsets]
        return [
            *(of_indices[d] for d in self.index_batch),
            *(of_table[d] for d in outer),
            *(of_indices[d] for d in self._listed),
            *(of_table[d] for d in merged + inner if d in of_table),
        ]

    def arranged_rows(self, rows: Array) -> Array:
        return rows.transpose(self._row_order())

    def lax_rows(self, rows: Array) -> Array:
        return rows.transpose(_inverse(self._row_order()))

    def positions(self, indices: Array, reads: bool) -> tuple[Array, dict[str, Any]]:
        """The positions in the arranged table, and the parameters that give them lax's meaning."""
        outer, merged, _ = self._dims()
        indices = indices.reshape(self.indices)
        starts = indices.transpose(*self.index_batch, *self._listed, indices.ndim - 1)
        windows = [d for d in merged if d not in self.collapsed]
        starts = lax.expand_dims(starts, range(starts.ndim - 1, starts.ndim - 1 + len(windows)))
        params: dict[str, Any] = {"wrap_negative_indices": self.wraps, "op": "accelerate"}
        params |= {"axis": len(self.batch) + len(outer), "batch_dims": len(self.batch)}
        if self.has_one_axis:
            positions, clipping = starts.reshape(starts.shape[:-1]), "clip"
            params |= {"indices_are_sorted": self.is_sorted, "unique_indices": self.is_unique}
        else:
            positions, clipping = self._merged_positions(starts, merged, windows), "wrap"
        if self.mode != "promise":
            return positions, params | {"mode": self.mode}
        modes = (clipping, "fill") if reads else ("fill", clipping)
        return positions, params | dict(zip(("mode", "transposed_mode"), modes))

    def _merged_positions(self, starts: Array, merged: list[int], windows: list[int]) -> Array:
        """Flat positions along the merged axis.

        Unless the mode is "clip", a slice that is out of range gets its clipped positions minus
        `size`.
        """
        shape = *starts.shape[: starts.ndim - 1 - len(windows)], *(self.sizes[d] for d in windows)
        dtype = position_dtype(self.size)
        positions, inside, clipped = jnp.zeros(shape, dtype), jnp.ones((), bool), {}
        for k, d in enumerate(self.mapped):
            places = self.table[d] - self.sizes[d] + 1
            clipped[d] = to_positions(starts[..., k], places, "clip", wrap_negative=False)
            inside &= to_positions(starts[..., k], places, "fill", wrap_negative=False) < places
        for d in merged:
            positions = positions * self.table[d] + clipped.get(d, 0)
            if d in windows:
                axis = len(shape) - len(windows) + windows.index(d)
                positions += lax.broadcasted_iota(dtype, shape, axis)
        return (
            positions
            if self.mode == "clip"
            else jnp.where(inside, positions, positions - self.size)
        )


def before_reshaping(atom: Atom, graph: Graph) -> Atom:
    """The earliest array that has the same elements in the same order."""
    while (eqn := graph.maker(atom, "reshape", "broadcast_in_dim")) and _keeps_order(eqn):
        atom = eqn.invars[0]
    return atom


def _keeps_order(eqn: Equation) -> bool:
    """Whether a reshape or a broadcast only changes the shape."""
    order = eqn.params.get("broadcast_dimensions") or eqn.params.get("dimensions") or ()
    return list(order) == sorted(order) and eqn.invars[0].aval.size == eqn.outvars[0].aval.size


def _inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()
