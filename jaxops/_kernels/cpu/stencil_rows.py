"""Treats a point's taps along the last grid axis, with their channels, as one SIMD vector."""

import operator
from collections.abc import Iterable

import numpy as np
from jax import Array, lax

from jaxops._math.lattice import Lattice, Order, Place
from jaxops._math.reductions import pairwise
from jaxops._math.stencils import evaluate


def padded(length: int, dtype: np.dtype) -> int:
    """The next length that a few whole loads cover: a power of two, or a multiple of 16 bytes."""
    return min(2 ** (length - 1).bit_length(), length + -length % (16 // dtype.itemsize))


def row_weights(lattice: Lattice, place: Place, order: int, channels: int = 1) -> Array:
    """The weight of each tap, repeated for its channels."""
    table = lattice.stencil.table(order, place.fraction.dtype)
    if channels > 2:  # A shuffle is then quicker than the longer polynomials.
        weights = evaluate(table, place.fraction)
        return lax.broadcast_in_dim(weights, (lattice.taps, channels), [0]).reshape(-1)
    return evaluate(np.repeat(table, channels, 1), place.fraction)


def tap_weights(
    lattice: Lattice, axis: int, place: Place, orders: Iterable[Order]
) -> dict[int, list[Array]]:
    """The `Axis.weights` that these derivatives need, from one vector for each."""
    rows = {k: row_weights(lattice, place, k) for k in sorted({order[axis] for order in orders})}
    return {k: [row[tap] for tap in range(lattice.taps)] for k, row in rows.items()}


def sum_of_taps(row: Array, channels: int) -> Array:
    """The sum for each channel."""
    while row.size % (2 * channels) == 0:
        row = row[: row.size // 2] + row[row.size // 2 :]
    return pairwise(operator.add, [row[k : k + channels] for k in range(0, row.size, channels)])
