"""Splits a point's coordinates exactly into grid cells and fractions, and indexes its taps.

A *tap* is one grid sample under the interpolation kernel. The functions take arrays, or the scalars
and vectors of a kernel.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._math.pairs import sum_and_error
from jaxops._math.pins import Pin, unpinned
from jaxops._math.stencils import Stencil
from jaxops._math.words import bits, from_bits, signed

MODES = ("fill", "clip", "wrap")
LONGEST_AXIS, MOST_CELLS = 2**30, 2**31 - 1
"""Cells are counted in int32, with room along an axis for the taps beyond its ends."""

Loop = Callable[[Any, Callable[[Any, Any], Any], Any], Any]
"""``loop(count, step, carry)`` runs ``carry = step(i, carry)`` for each ``i`` below `count`."""
Order = tuple[int, ...]
"""How often the kernel is differentiated along each axis."""

_FAR = 1.5 * LONGEST_AXIS


class Place(NamedTuple):
    """The position of a point along one axis of the grid.

    Attributes:
        last: the int32 index of its last tap. It is below `Lattice.reach` and not negative, except
            in the mode "fill" for a point whose taps all miss the grid.
        fraction: the argument of the kernel's polynomials, from 0 to 1. It is NaN for a NaN point.
    """

    last: Array
    fraction: Array


def _floor(x: Array) -> Array:
    """Mosaic GPU has no floor."""
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _modulo(index: Array, size: Any) -> Array:
    if isinstance(size, int) and size.bit_count() == 1:
        return index & (size - 1)
    rest = lax.rem(index, jnp.asarray(size, np.int32))
    return jnp.where(rest < 0, rest + size, rest)


def _whole_modulo(whole: Array, size: Any, loop: Loop) -> Array:
    """An integer-valued float modulo `size`, exactly. Bits beyond an int32 take a step each."""
    info, word = np.finfo(whole.dtype), signed(bits(whole))
    exponent = (word >> info.nmant) & (2**info.nexp - 1)
    excess = jnp.maximum(exponent - (info.maxexp + 29), 0)
    scaled = from_bits(word - (excess << info.nmant))
    head, steps = _floor(scaled), excess.astype(np.int32)

    def step(i: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, tail = state
        bit = tail >= 0.5
        doubled = rest + rest + bit.astype(np.int32)
        doubled = jnp.where(doubled < size, doubled, doubled - size)
        return (
            jnp.where(i.astype(np.int32) < steps, doubled, rest),
            jnp.where(bit, tail + tail - 1, tail + tail),
        )

    most = jnp.max(steps, initial=0) if steps.ndim else steps
    return loop(most, step, (_modulo(head.astype(np.int32), size), scaled - head))[0]


@dataclasses.dataclass(frozen=True)
class Lattice:
    """A grid's shape without its channels, its interpolation kernel, and its boundary mode."""

    shape: tuple[int, ...]
    stencil: Stencil
    mode: str

    @property
    def taps(self) -> int:
        return self.stencil.taps

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def reach(self, axis: int) -> int:
        """How many values `Place.last` can have."""
        return self.shape[axis] + (0 if self.mode == "wrap" else self.taps - 1)

    def locate(
        self, coordinates: Iterable[Sequence[Array]], dtype: Any, loop: Loop, pin: Pin = unpinned
    ) -> list[Place]:
        """The place of a point on each axis, with fractions of the real `dtype`.

        A coordinate is the exact sum of its parts. They are one float, two floats, or an int32
        inside the grid and a float from 0 to 1.
        """
        places = [self._place(*own, dtype, loop, pin) for own in enumerate(coordinates)]
        if self.mode != "fill":
            return places
        # A point with a NaN goes to the first cell, so that the NaN reaches the result.
        total = functools.reduce(operator.add, (place.fraction for place in places))
        return [x._replace(last=jnp.where(total != total, self.taps - 1, x.last)) for x in places]

    def _place(self, axis: int, parts: Sequence[Array], dtype: Any, loop: Loop, pin: Pin) -> Place:
        size, (x, *others), low = self.shape[axis], parts, None
        if x.dtype == np.int32:
            cell, [fraction] = x, others
        else:
            x, *others = (part.astype(np.promote_types(x.dtype, dtype)) for part in parts)
            if others:
                x, low = sum_and_error(x, others[0], pin)
            cell, fraction, low = self._cell_of(size, x, low, loop, pin)
        # With an odd number of taps a cell is centred on its sample.
        is_odd = self.taps % 2
        cell += self.taps // 2 + is_odd
        if is_odd or low is not None:
            fraction = pin(fraction - 0.5) if is_odd else fraction
            fraction = fraction if low is None else pin(fraction + low)
            is_before = fraction < 0
            cell = jnp.where(is_before, cell - 1, cell)
            fraction = jnp.where(is_before, fraction + 1, fraction)
        if self.mode == "wrap":
            return Place(_modulo(cell, size), fraction.astype(dtype))
        beyond = int(self.mode == "fill")
        last = jnp.minimum(jnp.maximum(cell, -beyond), self.reach(axis) - 1 + beyond)
        return Place(last, fraction.astype(dtype))

    def _cell_of(
        self, size: int, x: Array, low: Array | None, loop: Loop, pin: Pin
    ) -> tuple[Array, Array, Array | None]:
        """The integer part of ``x + low``, and the remainders of `x` and of `low`."""
        is_ordinary = abs(x) < (np.inf if self.mode == "wrap" else _FAR)
        whole = pin(_floor(x))
        fraction, wholes = pin(x - whole), [whole]
        if low is not None:
            low = jnp.where(is_ordinary, low, 0)
            wholes.append(pin(lax.round(low, lax.RoundingMethod.TO_NEAREST_EVEN)))
            low = pin(low - wholes[1])
        if self.mode == "wrap":
            wholes[0] = jnp.where(is_ordinary, whole, 0)
            cells = [_whole_modulo(whole, size, loop) for whole in wholes]
            return cells[0] if low is None else cells[0] - size + cells[1], fraction, low
        far = jnp.where(x < 0, x.dtype.type(-_FAR), x.dtype.type(_FAR))
        wholes[0] = jnp.where(is_ordinary, whole, far)
        cells = [whole.astype(np.int32) for whole in wholes]
        return sum(cells[1:], cells[0]), jnp.where(is_ordinary | (x != x), fraction, 0), low

    def cell(self, axis: int, last: Array, tap: Any) -> tuple[Array, Any]:
        """A tap's index, clipped or wrapped, and in the mode "fill" whether it was in bounds."""
        size = self.shape[axis]
        index = last + (tap if isinstance(tap, int) else tap.astype(np.int32)) - (self.taps - 1)
        if self.mode == "wrap":
            if isinstance(size, int) and size >= self.taps:
                return jnp.where(index < 0, index + size, index), None
            return _modulo(index, size), None
        clipped = jnp.minimum(jnp.maximum(index, 0), size - 1)
        return clipped, clipped == index if self.mode == "fill" else None

    def is_reached(self, axis: int, last: Array) -> Array:
        """Whether any tap lies in the grid."""
        return (last >= 0) & (last < self.reach(axis))

    def beyond_edges(self, places: Sequence[Place], orders: Sequence[Order]) -> Mapping[Order, Any]:
        """For each order, the weight of the taps outside the grid. With no such tap, exactly 0."""

        def along(axis: int, order: int) -> Array:
            last, fraction = places[axis]
            weights = enumerate(self.stencil.weights(fraction, order))
            outside = [jnp.where(self.cell(axis, last, k)[1], 0, w) for k, w in weights]
            # The weights of a kernel add up to 1, and those of its derivatives to 0.
            whole = fraction.dtype.type(order == 0)
            return jnp.where(self.is_reached(axis, last), sum(outside[1:], outside[0]), whole)

        def of(order: Order) -> Array:
            total = along(0, order[0])
            for axis in range(1, self.rank):
                own, earlier = along(axis, order[axis]), int(not any(order[:axis]))
                total = total * int(order[axis] == 0) + (earlier - total) * own
            return total

        return {order: of(order) for order in orders}


def filled(total: Array, weight: Array, fill: Array) -> Array:
    """`total` with the share of the fill value. At a weight of 0 even a NaN adds nothing."""
    return jnp.where(weight == 0, total, total + weight * fill)


def digits(
    number: Any, sizes: Sequence[int], divide: Callable[..., Any] = lambda a, b: (a // b, a % b)
) -> list[Any]:
    """Unravels a flat index into an index for each of `sizes`, preceded by the last quotient."""
    found = []
    for size in reversed(sizes):
        number, digit = divide(number, size)
        found.append(digit)
    return [number, *reversed(found)]
