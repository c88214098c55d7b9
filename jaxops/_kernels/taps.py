"""The loops over a point's interpolation stencil, which the CPU and GPU kernels share.

A *tap* is one grid sample of the stencil. A flag named `counts` says whether a tap is in bounds.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._math.lattice import Lattice, Loop, Order, Place


class Axis(NamedTuple):
    """The taps of a point along one axis.

    Attributes:
        place: ``place(tap)`` is the tap's offset, and whether it is in bounds, or None if every tap
            is.
        weights: the weight of each tap, for each order of derivative.
    """

    place: Callable[[Any], tuple[Any, Array | None]]
    weights: Mapping[int, Sequence[Array]]

    @classmethod
    def of(
        cls, lattice: Lattice, axis: int, last: Array, stride: Any, weights: Mapping[int, Any]
    ) -> "Axis":
        """An axis of a grid. `stride` is a NumPy scalar, of the type that offsets have."""

        def place(tap: Any) -> tuple[Any, Array | None]:
            index, is_inside = lattice.cell(axis, last, tap)
            return index.astype(stride.dtype) * stride, is_inside

        known = list(map(place, range(lattice.taps)))
        return cls(lambda tap: known[tap] if isinstance(tap, int) else place(tap), weights)

    @property
    def taps(self) -> int:
        return len(next(iter(self.weights.values())))


def weights_of(
    lattice: Lattice, axis: int, place: Place, orders: Iterable[Order]
) -> dict[int, list[Array]]:
    """The `Axis.weights` that these derivatives need."""
    own = sorted({order[axis] for order in orders})
    return {order: lattice.stencil.weights(place.fraction, order) for order in own}


class Walk(NamedTuple):
    """Loops over the taps. Inner axes with up to `unrolled` taps in all are unrolled."""

    loop: Loop
    unrolled: int

    def _over_first(self, axes: Sequence[Axis], step: Callable[..., Any], start: Any) -> Any:
        """Runs ``carry = step(offset, counts, weights, carry)`` for each tap of the first axis.

        The first carry is `start` in a loop, and None in unrolled code.
        """
        axis, carry = axes[0], None
        if len(axes) == 1 or math.prod(a.taps for a in axes) <= self.unrolled:
            for tap in range(axis.taps):
                carry = step(*axis.place(tap), {k: w[tap] for k, w in axis.weights.items()}, carry)
            return carry

        def turn(tap: Array, state: Any) -> Any:
            # Registers cannot be indexed, so the weights are rotated by one.
            weights, carry = state
            carry = step(*axis.place(tap), {k: w[0] for k, w in weights.items()}, carry)
            return {k: [*w[1:], w[0]] for k, w in weights.items()}, carry

        return self.loop(axis.taps, turn, ({k: list(w) for k, w in axis.weights.items()}, start))[1]

    def sums(
        self,
        axes: Sequence[Axis],
        orders: Iterable[Order],
        load: Callable[[Any], list[Array]],
        zeros: Sequence[Any],
        offset: Any,
    ) -> dict[Order, list[Array]]:
        """For each order, the weighted sums of ``load(offset)``, a list like `zeros`."""
        if not axes:
            return {(): load(offset)}
        orders = sorted(set(orders))

        def add(place: Any, counts: Array | None, weights: Any, sums: Any) -> Any:
            inner = self.sums(axes[1:], (o[1:] for o in orders), load, zeros, offset + place)
            if counts is not None:
                inner = {o: [jnp.where(counts, x, 0) for x in xs] for o, xs in inner.items()}
            terms = {o: [weights[o[0]] * x for x in inner[o[1:]]] for o in orders}
            if sums is None:
                return terms
            return {o: [a + b for a, b in zip(sums[o], terms[o])] for o in orders}

        return self._over_first(axes, add, {o: list(zeros) for o in orders})

    def each(
        self,
        axes: Sequence[Axis],
        action: Callable[..., object],
        offset: Any,
        weight: Any = None,
        counts: Array | None = None,
    ) -> None:
        """Runs ``action(offset, weight, counts)`` for each tap. Each axis has one order."""
        if not axes:
            action(offset, weight, counts)
            return

        def step(place: Any, own_counts: Any, weights: Any, _: None) -> None:
            [own] = weights.values()
            both = own_counts if counts is None else counts & own_counts
            self.each(
                axes[1:], action, offset + place, own if weight is None else weight * own, both
            )

        self._over_first(axes, step, None)
