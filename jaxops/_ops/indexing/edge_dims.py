"""The dimension numbers of gather_sum, gather_dot and gather_max."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxops._sums.problem import Operands

KINDS = Operands("source", "edges", "edges", "edges", "source", "target", "target", "source")
"""What indexes each operand: the rows of the source table, those of the target, or the edges."""


@dataclasses.dataclass(frozen=True)
class EdgeDims:
    """The layout of a list of edges. Each pair of flags is for the sources and for the targets.

    Attributes:
        batch_dims: how many dimensions come before the edges, and before a table's rows.
        operands: the fields of `Operands` that the primitive takes, in its order.
        sorted_ends: a promise that the sources, or the targets, are in non-decreasing order.
        clipped_ends: whether an out-of-range source, or target, is clipped when it is used to read
            a table. It is still dropped when it is used to write. This matches what lax does with
            an index that is promised to be in bounds.
    """

    batch_dims: int
    operands: tuple[str, ...] = Operands._fields[:3]
    sorted_ends: tuple[bool, bool] = False, False
    clipped_ends: tuple[bool, bool] = False, False

    def named(self, arrays: Sequence[Any]) -> Operands:
        """Names a primitive's operands, or any sequence that has an entry for each operand."""
        return Operands(**dict(zip(self.operands, arrays, strict=True)))

    def listed(self, **entries: Any) -> list[Any]:
        """A list with an entry for each operand: the given `entries`, and None for the rest."""
        return [entries.get(name) for name in self.operands]

    @property
    def kinds(self) -> list[str]:
        return [getattr(KINDS, name) for name in self.operands]

    def swapped(self) -> "EdgeDims":
        """The dimension numbers with sources and targets swapped, as in a transpose."""
        (a, b), (c, d) = self.sorted_ends, self.clipped_ends
        return dataclasses.replace(self, sorted_ends=(b, a), clipped_ends=(d, c))

    def clipped(self, operands: Operands, whole: Operands) -> Operands:
        """Applies `clipped_ends`, with bounds from the unsharded tables of `whole`."""
        ends = zip(("sources", "targets"), (whole.x, whole.y), self.clipped_ends)
        return operands._replace(
            **{
                name: jnp.clip(getattr(operands, name), 0, table.shape[self.batch_dims] - 1)
                for name, table, is_clipped in ends
                if is_clipped and table is not None
            }
        )
