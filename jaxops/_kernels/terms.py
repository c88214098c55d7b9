"""The operands of the scatter, SpMM and SDDMM kernels, on every back end."""

from typing import Any, NamedTuple


class Terms(NamedTuple):
    """The terms to reduce, one per *entry*: an edge, or an update of a scatter.

    Inside a kernel, each array is a buffer.

    Attributes:
        table: ``(outer, rows, width)``. The outer slices share the entries.
        sources: the row of `table` for each entry, where an index out of range drops the entry. By
            default, the entry's own number.
        order: in place of `sources`, rows that are known to be in the table.
        weights: ``(entries, heads)``, a real factor for each of that many equal parts of a row.
        ties: arrays like `table` and like the result. A term counts only where the two are equal,
            as in the gradient of a maximum.
        zero_point: the value that is subtracted from the table's elements. It has one row, or one
            for each row of the table. A row has one number, one for each head, or one for each
            element.
    """

    table: Any
    sources: Any = None
    order: Any = None
    weights: Any = None
    ties: Any = None
    zero_point: Any = None
