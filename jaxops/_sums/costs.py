"""Whether kernels beat XLA's atomics, for a caller who allows those.

The times are in µs, and were fitted to the benchmark's sweep on an H200. The indices are not known
when the route is chosen, so XLA is given the time of those that suit it best.
"""

from jaxops._kernels.gpu.passes import Atomics
from jaxops._math.indexing import Extents

_BYTES = 4e6
"""What the memory moves in a µs."""
_CACHE = 2**25
"""An array of so many bytes stays in the cache, and is read again at twice the speed or more."""
_CONTENTION = 0.8e-3
"""The least time between two atomics on one cache line of 32 floats."""


def atomics(extents: Extents, itemsize: int, grouped: bool, reduction: str) -> float:
    """The time of XLA's scatter, for a result with this item size."""
    batch, outer, size, count, width = extents
    narrow = 1.4e-6 + 30e-6 / width
    if reduction == "max":  # It skips the atomic for a term that changes nothing.
        each, waiting = narrow if grouped and width < 64 else 1.4e-6, 0.0
    else:
        each = 2.5e-6 + 2e-6 / width if not grouped else 1.1e-6 if width >= 64 else narrow
        lines = max(1, batch * size * min(width, 32) / 32)
        # With the promise of order, XLA first adds up neighbours, so few atomics collide.
        waiting = 0 if grouped else batch * count * _CONTENTION / lines
    table = extents.table_elements * (4 if itemsize >= 4 else 8) / _BYTES
    return max(batch * outer * count * width * each, waiting) + table


def runs(extents: Extents, term_itemsize: int, itemsize: int, grouped: bool, source: int) -> float:
    """The time of finding the runs, by a sort unless they are `grouped`, and of reducing them.

    The terms are read from an array of `source` elements.
    """
    batch, outer, size, count, width = extents
    indices, row = batch * count, width * term_itemsize
    finding = 25 + indices * 3e-6 if grouped else 70 + indices * 55e-6
    terms = indices * outer * (row if grouped else max(row, 64))
    if source * term_itemsize <= min(_CACHE, terms // 4):
        terms //= 2
    table = batch * size * (outer * width * itemsize + 64)
    return finding + (terms + table) / _BYTES


def integers(extents: Extents, atomics: Atomics) -> float:
    """The time of the sums by integer atomics."""
    batch, outer, _, count, width = extents
    launches = 1 if atomics.passes == "by slice" else 5
    each = (
        70e-6 if not atomics.stays_in_shared_memory(extents) else 3.5e-6 if launches == 1 else 5e-6
    )
    updates = batch * outer * count * width * each
    return 8 * launches + updates + extents.table_elements * 4 / _BYTES


def lost_fusion(elements: int, itemsize: int) -> float:
    """The time to make and store an operand that XLA's own ops might have computed as they went."""
    return 2 * elements * itemsize / _BYTES
