"""Carries a term through a reshape, by reshaping each of its factors."""

import functools
import math
from collections.abc import Iterator

from jax import Array

from jaxops._accelerate.patterns.normal_form.recipes import later
from jaxops._accelerate.patterns.normal_form.terms import Axes, Labelled, Term, without


def _groups(old: tuple, new: tuple) -> Iterator[tuple[Axes, Axes]]:
    """The smallest groups of consecutive axes that a reshape maps onto one another."""
    before, after = ([d for d, n in enumerate(shape) if n != 1] for shape in (old, new))
    while before:
        a, b = [before.pop(0)], [after.pop(0)]
        while gap := math.prod(old[d] for d in a) - math.prod(new[d] for d in b):
            (a if gap < 0 else b).append((before if gap < 0 else after).pop(0))
        yield tuple(a), tuple(b)


def _regrouped(x: Labelled, order: Axes, place: int, count: int, sizes: tuple) -> Array:
    array = x.aligned(order)
    return array.reshape(*array.shape[:place], *sizes, *array.shape[place + count :])


def reshaped(term: Term, old: tuple, new: tuple) -> Term | None:
    """The reshaped term, or None if a factor varies along only some of the merged axes."""
    places: list[int | None] = [None] * len(old)
    changes = []
    for a, b in _groups(old, new):
        if len(a) == len(b) == 1:
            places[a[0]] = b[0]
        else:
            changes.append((a, b))
    # The new axes get numbers of their own at the end, and then move to their places.
    summed = range(len(new), len(new) + len(term.shape) - len(old))
    places += summed
    failures = []

    def regrouped(a: Axes, b: Axes, sizes: tuple, x: Labelled) -> Labelled:
        rest = without(x.axes, a)
        if len(x.axes) - len(rest) != len(a):
            failures.append(rest != x.axes)
            return x
        place = min(map(x.axes.index, a))
        order, axes = ((*rest[:place], *own, *rest[place:]) for own in (a, b))
        return Labelled(later(_regrouped, x, order, place, len(a), sizes), axes)

    for a, b in changes:
        sizes, spare = tuple(new[d] for d in b), tuple(range(len(places), len(places) + len(b)))
        failures.append(any(term.shape[d] != old[d] for d in a))
        change = functools.partial(regrouped, a, spare, sizes)
        term = term.mapped(change, start=term.start + (0,) * len(b), shape=term.shape + sizes)
        places += b
    return None if any(failures) else term.moved(places, new)
