"""Reads an array as a product of gathered rows, broadcast rows and weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._accelerate.patterns.access import Access
from jaxops._accelerate.patterns.conversions import (
    FLOATS,
    dtypes_of,
    holds,
    rounds_operands,
    rounds_product,
)
from jaxops._accelerate.primitives import name_of

Dims = tuple[int | None, ...]
"""For each axis of a factor, the axis of the product that it runs along, or None if it is 1."""


class Factor(NamedTuple):
    """An array, which the program converts to each dtype of `roundings` in turn."""

    atom: Atom
    dims: Dims
    roundings: tuple[Any, ...] = ()

    @classmethod
    def of(cls, atom: Atom, dims: Sequence[int | None] | None = None) -> "Factor":
        """By default the axes are the product's own."""
        shape = atom.aval.shape
        dims = range(len(shape)) if dims is None else dims
        return cls(atom, tuple(None if n == 1 else d for n, d in zip(shape, dims)))

    @property
    def axes(self) -> set[int]:
        """The axes of the product along which the factor varies."""
        return {d for d in self.dims if d is not None}


def aligned(x: Array, dims: Dims, rank: int) -> Array:
    """A factor with the axes of the product, and 1 for those along which it does not vary."""
    sizes = {d: n for d, n in zip(dims, x.shape) if d is not None}
    order = sorted(range(x.ndim), key=lambda axis: dims[axis] or 0)
    return x.transpose(order).reshape([sizes.get(d, 1) for d in range(rank)])


def _step_back(factor: Factor, eqn: Equation) -> Factor | None:
    """The same factor as the operand of `eqn`, if that only moves, repeats or rounds it."""
    name, [source, *_] = name_of(eqn), eqn.invars
    if name == "broadcast_in_dim":
        return Factor.of(source, [factor.dims[d] for d in eqn.params["broadcast_dimensions"]])
    if name == "transpose":
        order = eqn.params["permutation"]
        return Factor.of(source, [factor.dims[order.index(d)] for d in range(len(order))])
    if name == "convert_element_type":
        return Factor(source, factor.dims) if set(dtypes_of(eqn)) <= set(FLOATS) else None
    long = [[n for n in atom.aval.shape if n != 1] for atom in (source, factor.atom)]
    if long[0] != long[1] or (eqn.params.get("dimensions") and name == "reshape"):
        return None
    dims = (d for d, n in zip(factor.dims, factor.atom.aval.shape) if n != 1)
    return Factor(source, tuple(None if n == 1 else next(dims) for n in source.aval.shape))


def _roundings(dtype: Any, conversions: Sequence[Any]) -> tuple[Any, ...]:
    """Those of a chain of conversions that may change a value."""
    dtypes = [dtype]
    for new in conversions:
        if not holds(new, dtypes[-1]):
            dtypes.append(new)
    return tuple(dtypes[1:])


def _source(factor: Factor, graph: Graph) -> Factor:
    """The earliest form of a factor."""
    steps = "broadcast_in_dim", "transpose", "convert_element_type", "reshape", "squeeze"
    best, later = factor, [factor.atom.aval.dtype]
    while (eqn := graph.maker(factor.atom, *steps)) and (earlier := _step_back(factor, eqn)):
        factor, dtype = earlier, earlier.atom.aval.dtype
        roundings = _roundings(dtype, later)
        # To round an array ahead of time pays only if the program goes on to repeat it.
        if not roundings or name_of(eqn) == "broadcast_in_dim" or best.roundings:
            best = factor._replace(roundings=roundings)
        later.insert(0, dtype)
    return best


def factors_of(atom: Atom, graph: Graph) -> list[Factor]:
    """The one or two factors of an array of floats."""
    whole = _source(Factor.of(atom), graph)
    eqn = graph.maker(whole.atom, "mul", "dot_general")
    if eqn is None or whole.roundings or whole.axes != Factor.of(atom).axes:
        return [whole]
    dims = [whole.dims] * 2 if name_of(eqn) == "mul" else _outer_product(eqn, whole.dims)
    factors = sources(list(map(Factor.of, eqn.invars, dims)), graph)
    return factors if factors and not (rounds_product(eqn) or rounds_operands(eqn)) else [whole]


def _outer_product(eqn: Equation, dims: Dims) -> list[Dims]:
    """The axes of each operand of a `dot_general` with these `dims`, or nothing if it sums."""
    contracted, batches = eqn.params["dimension_numbers"]
    free = iter(dims[len(batches[0]) :])
    return [
        tuple(dims[batch.index(d)] if d in batch else next(free) for d in range(x.aval.ndim))
        for x, batch in zip(eqn.invars, batches)
        if not contracted[0]
    ]


def sources(factors: Sequence[Factor], graph: Graph) -> list[Factor]:
    """The earliest form of each factor, or nothing if one of them is not of floats."""
    are_floats = all(factor.atom.aval.dtype in FLOATS for factor in factors)
    return [_source(factor, graph) for factor in factors] if are_floats else []


def gather_of(factor: Factor, shape: Any, graph: Graph) -> Equation | None:
    """The gather of whole rows that gives this factor in the `shape` of the product, or None."""
    eqn = graph.maker(factor.atom, "gather")
    if eqn is None:
        return None
    access = Access.of(eqn, graph)
    edges = access.indices[:-1]
    dims: list[int | None] = list(range(len(shape)))
    if not access.collapsed:
        dims.insert(len(edges), None)
    if shape != (*edges, *access.table[1:]) or factor != Factor.of(factor.atom, dims):
        return None
    is_wide = math.prod(access.table[1:]) != 1 and 0 not in access.table
    return eqn if access.takes_rows and is_wide and not access.obstacle(eqn) else None
