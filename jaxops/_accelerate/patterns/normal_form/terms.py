"""The normal form of an array: a short sum of terms, each a product of factors, as in an einsum.

The axes of a term are numbered. The first are those of the array, and any others are summed over.
Each array in a term is a variable or a `Recipe`, until a replacement is traced.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from jaxops._accelerate.graph import Atom, Equation
from jaxops._accelerate.patterns.normal_form.recipes import later
from jaxops._accelerate.primitives import name_of
from jaxops._ops.indexing.primitives.slices import Fill

Axes = tuple[int, ...]
NODES = -1
"""The axis of a table that indices point into."""


class Labelled(NamedTuple):
    """An array with einsum-like labels: the term's axis for each of its axes longer than 1."""

    array: Any
    axes: Axes

    @classmethod
    def of(cls, array: Any, axes: Iterable[int], shape: Sequence[int]) -> "Labelled":
        """Takes a label for each axis of `shape`, and drops those of the axes of length 1."""
        return cls(array, tuple(d for d, n in zip(axes, shape, strict=True) if n != 1))

    def aligned(self, order: Sequence[int]) -> Array:
        """The array transposed to `order`, with length 1 along the axes that it lacks."""
        sizes = dict(zip(self.axes, (n for n in self.array.shape if n != 1), strict=True))
        moves = [self.axes.index(d) for d in order if d in sizes]
        x = self.array
        if moves != list(range(len(sizes))):
            x = x.reshape(list(sizes.values())).transpose(moves)
        return x.reshape([sizes.get(d, 1) for d in order])


class Index(NamedTuple):
    """The row of each edge in a table of `size` rows.

    Attributes:
        mode: as in `Access`. With "clip", the positions are already in range.
    """

    positions: Labelled
    size: int
    mode: str = "clip"
    is_sorted: bool = False


class Read(NamedTuple):
    """A gather. Its `fill` is 0 or NaN, and applies only in the mode "fill"."""

    table: Labelled
    at: Index
    fill: Fill | None = None

    @property
    def edges(self) -> Axes:
        """The axes of the indices that enumerate edges, which excludes the batch axes."""
        return tuple(d for d in self.at.positions.axes if d not in self.table.axes)

    @property
    def has_zeros(self) -> bool:
        """Whether an index that is out of range reads zeros."""
        return bool(self.fill and self.fill.value == 0)

    @property
    def row(self) -> Axes:
        return tuple(d for d in self.table.axes if d not in (NODES, *self.at.positions.axes))


class Factor(NamedTuple):
    """An array in a product.

    Attributes:
        read: the gather that gives the same array, if one does.
        masks: where a mask is false, the product of all the factors that have that mask is zero.
        divides: whether it is a divisor.
    """

    value: Labelled
    read: Read | None = None
    masks: tuple[Labelled, ...] = ()
    divides: bool = False

    @property
    def axes(self) -> Axes:
        return self.value.axes

    def mapped(self, change: Callable[[Labelled], Labelled]) -> "Factor":
        """The factor with a change to the axes of each of its arrays."""
        read = self.read
        if read:
            # An index vector that gets several axes may be transposed before they are merged again.
            positions = change(read.at.positions)
            is_sorted = read.at.is_sorted and len(positions.axes) == 1
            at = read.at._replace(positions=positions, is_sorted=is_sorted)
            read = Read(change(read.table), at, read.fill)
        read = read if read and read.edges else None
        return Factor(change(self.value), read, tuple(map(change, self.masks)), self.divides)


class Term(NamedTuple):
    """A product that covers a block of the array, such as one operand of a concatenation.

    Attributes:
        start: where the block starts along each axis.
        shape: its extent.
        precision: the precision of the sum over the axes that the array lacks.
        origins: the gathers, matrix products and splits that the term was read through.
        steps: how many equations the term was read through.
    """

    factors: tuple[Factor, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]
    is_negated: bool = False
    precision: Any = None
    origins: tuple[Equation, ...] = ()
    steps: int = 0

    @classmethod
    def of(cls, atom: Atom) -> "Term":
        """The term whose only factor is this array."""
        shape = atom.aval.shape
        return cls((Factor(Labelled.of(atom, range(len(shape)), shape)),), (0,) * len(shape), shape)

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[d] for d in axes)

    def long_axes(self, first: int = 0) -> Axes:
        """The axes from `first` on that are longer than 1."""
        return tuple(d for d in range(first, len(self.shape)) if self.shape[d] != 1)

    @property
    def has_read(self) -> bool:
        return any(factor.read for factor in self.factors)

    @property
    def shared_masks(self) -> tuple[Labelled, ...]:
        """The masks that every factor has."""
        first, *others = self.factors
        return tuple(m for m in first.masks if all(m in factor.masks for factor in others))

    def mapped(self, change: Callable[[Labelled], Labelled], **fields: Any) -> "Term":
        return self._replace(factors=tuple(f.mapped(change) for f in self.factors), **fields)

    def moved(self, places: Sequence[int | None], shape: Sequence[int]) -> "Term":
        """The term in an array of this shape, where its axis ``d`` becomes the axis ``places[d]``.

        An axis of length 1 may have None as its place, and the term is broadcast along the axes
        that are left over. Summed axes need no entry.
        """
        places = [*places, *range(len(shape), len(shape) + len(self.shape) - len(places))]
        rank = max([len(shape), *(d + 1 for d in places if d is not None)])
        start, extent = [0] * rank, [*shape, *[1] * (rank - len(shape))]
        for old, new in enumerate(places):
            if new is not None:
                start[new], extent[new] = self.start[old], self.shape[old]
        names: Any = [*places, NODES]
        return self.mapped(
            lambda x: Labelled(x.array, tuple(names[d] for d in x.axes)),
            start=tuple(start),
            shape=tuple(extent),
        )

    def within(self, start: Sequence[int], shape: Sequence[int]) -> "Term | None":
        """The part of the term in a block of its first axes, or None if it has none there."""
        term = self
        for d, (first, length) in enumerate(zip(start, shape)):
            low = max(first, self.start[d])
            length = min(first + length, self.start[d] + self.shape[d]) - low
            if length <= 0:
                return None
            if length != self.shape[d]:
                change = functools.partial(cut, axis=d, start=low - self.start[d], length=length)
                start_, shape_ = with_item(term.start, d, low), with_item(term.shape, d, length)
                term = term.mapped(change, start=start_, shape=shape_)
        return term

    def shifted(self, offsets: Sequence[int]) -> "Term":
        moved = map(operator.add, self.start, offsets)
        return self._replace(start=(*moved, *self.start[len(offsets) :]))


Form = Sequence[Term]
"""An array, as the sum of these terms."""


def has_gaps(form: Form, shape: Sequence[int]) -> bool:
    """Whether an array of this shape has zeros that belong to no term, as padding does."""
    blocks = [[range(a, a + n) for a, n in zip(term.start, term.shape)] for term in form]
    # Along each axis, a gap starts at 0 or where a block ends.
    starts = [{0, *(block[d].stop for block in blocks)} - {n} for d, n in enumerate(shape)]
    return not all(
        any(all(map(operator.contains, block, corner)) for block in blocks)
        for corner in itertools.product(*starts)
    )


def origins(terms: Iterable[Term], name: str) -> list[Equation]:
    """The equations with this primitive that the terms were read through."""
    return list(dict.fromkeys(e for term in terms for e in term.origins if name_of(e) == name))


def with_item(items: tuple, position: int, item: Any) -> tuple:
    return (*items[:position], item, *items[position + 1 :])


def union(*groups: Iterable[int]) -> Axes:
    """The axes of all the groups, in the order in which they first appear."""
    return tuple(dict.fromkeys(d for group in groups for d in group))


def without(axes: Iterable[int], *groups: Iterable[int]) -> Axes:
    others = set().union(*groups)
    return tuple(d for d in axes if d not in others)


def axes_of(factors: Iterable[Factor]) -> Axes:
    """The axes along which a product varies, in ascending order."""
    return tuple(sorted({d for f in factors for x in (f.value, *f.masks) for d in x.axes}))


def stored(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    """The factors as plain arrays, so that a recipe does not hold their tables."""
    return tuple(factor._replace(read=None) for factor in factors)


def _sliced(x: Labelled, axis: int, start: int, length: int) -> Array:
    return lax.slice_in_dim(x.aligned(x.axes), start, start + length, axis=x.axes.index(axis))


def cut(x: Labelled, axis: int, start: int, length: int) -> Labelled:
    if axis not in x.axes:
        return x
    axes = without(x.axes, [axis]) if length == 1 else x.axes
    return Labelled(later(_sliced, x, axis, start, length), axes)
