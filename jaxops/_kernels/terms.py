"""What the kernels of the sums read, on every back end."""

from typing import Any, NamedTuple


class Terms(NamedTuple):
    """The terms of a flat list of entries. Inside a kernel, each array is a buffer.

    Attributes:
        table: ``(outer, rows, width)``. The outer slices share the entries.
        sources: the row of `table` for each entry, where any number outside it makes no term. By
            default, the entry's own number.
        order: in place of `sources`, rows that are known to be in the table.
        weights: ``(entries, heads)``, a real factor for each of that many equal parts of a row.
        ties: arrays like `table` and like the result. A term counts only where the two are equal.
        zero_point: what is taken from the table's elements. It has one row or one for each of the
            table's, with one number, or one for each head, or one for each element.
    """

    table: Any
    sources: Any = None
    order: Any = None
    weights: Any = None
    ties: Any = None
    zero_point: Any = None
