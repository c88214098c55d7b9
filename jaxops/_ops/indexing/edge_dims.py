"""The parameter that says what the operands of gather_sum, gather_dot and gather_max are."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxops._sums.problem import Operands

KINDS = Operands("source", "edges", "edges", "edges", "source", "target", "target", "source")
"""What each operand has an entry for: the rows of the source or the target table, or the edges."""


@dataclasses.dataclass(frozen=True)
class EdgeDims:
    """The layout of a list of edges. Each pair of flags is for the sources and for the targets.

    Attributes:
        batch_dims: how many dimensions come before the edges, and before a table's rows.
        operands: the fields of `Operands` that the primitive takes, in its order.
        sorted_ends: the promise that an end rises.
        clipped_ends: such an end is clipped where its table is read, and still dropped where it is
            written, as lax does with an index that is promised to be in bounds.
    """

    batch_dims: int
    operands: tuple[str, ...] = Operands._fields[:3]
    sorted_ends: tuple[bool, bool] = False, False
    clipped_ends: tuple[bool, bool] = False, False

    def named(self, arrays: Sequence[Any]) -> Operands:
        """A primitive's operands, or anything that has an entry for each, by their names."""
        return Operands(**dict(zip(self.operands, arrays, strict=True)))

    def listed(self, **entries: Any) -> list[Any]:
        """An entry for each operand: None, but for those that are named."""
        return [entries.get(name) for name in self.operands]

    @property
    def kinds(self) -> list[str]:
        return [getattr(KINDS, name) for name in self.operands]

    def swapped(self) -> "EdgeDims":
        """The same edges, the other way round."""
        (a, b), (c, d) = self.sorted_ends, self.clipped_ends
        return dataclasses.replace(self, sorted_ends=(b, a), clipped_ends=(d, c))

    def clipped(self, operands: Operands, whole: Operands) -> Operands:
        """The operands with their ends clipped, to tables that are as long as those of `whole`."""
        ends = zip(("sources", "targets"), (whole.x, whole.y), self.clipped_ends)
        return operands._replace(
            **{
                name: jnp.clip(getattr(operands, name), 0, table.shape[self.batch_dims] - 1)
                for name, table, is_clipped in ends
                if is_clipped and table is not None
            }
        )
