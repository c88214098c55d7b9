"""Describes a scatter by the normal form of its updates and the `Index` of their targets."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns.access import Access, before_reshaping
from jaxops._accelerate.patterns.conversions import INEXACT
from jaxops._accelerate.patterns.normal_form.forms import Forms, has_form
from jaxops._accelerate.patterns.normal_form.indices import index_of, lax_table
from jaxops._accelerate.patterns.normal_form.recipes import Recipe, later
from jaxops._accelerate.patterns.normal_form.terms import (
    NODES,
    Axes,
    Factor,
    Form,
    Index,
    Labelled,
    Term,
)
from jaxops._accelerate.patterns.normal_form.values import Block, assembled
from jaxops._accelerate.patterns.scatters import left_alone


class Scatter(NamedTuple):
    """A scatter whose updates have the terms `form`.

    Attributes:
        listed: the axes of the updates that list edges.
        order: the axes of the result.
    """

    form: Form
    shape: tuple
    target: Index
    listed: Axes
    order: Axes

    @classmethod
    def of(cls, eqn: Equation, graph: Graph) -> "Scatter | None":
        updates, forms = eqn.invars[2], graph.shared(Forms)
        if not all(map(has_form, eqn.invars)) or updates.aval.dtype not in INEXACT:
            return None
        if left_alone(eqn, graph) or not (target := index_of(eqn, graph)):
            return None
        batch, outer, listed, inner = Access.of(eqn, graph).axes
        count = math.prod(updates.aval.shape[d] for d in listed)
        # Axes that are merged just for the scatter, as heads often are, can stay separate.
        source = before_reshaping(updates, graph)
        sizes = list(np.cumprod(source.aval.shape))
        is_in_order = listed + inner == tuple(range(updates.aval.ndim))
        if forms[updates][0].steps == 0 and is_in_order and count in sizes:
            rank, updates = sizes.index(count) + 1, source
            listed, inner = tuple(range(rank)), tuple(range(rank, source.aval.ndim))
            shape = source.aval.shape[:rank]
            positions = later(jnp.reshape, target.positions.array, shape)
            target = target._replace(positions=Labelled.of(positions, listed, shape))
        order = *batch, *outer, NODES, *inner
        return cls(forms[updates], updates.aval.shape, target, listed, order)

    def part(self, term: Term) -> tuple[Index, Axes]:
        """The targets of a term's edges, and the axes that list them."""
        whole = Term((Factor(self.target.positions),), (0,) * len(self.shape), self.shape)
        part = whole.within(term.start[: len(self.shape)], term.shape[: len(self.shape)])
        assert part is not None
        listed = tuple(d for d in self.listed if term.shape[d] != 1)
        return self.target._replace(positions=part.factors[0].value), listed

    def result(self, values: Sequence[Labelled], access: Access, dtype: Any) -> Recipe:
        blocks = tuple(Block.of(term, x, self.target.size) for term, x in zip(self.form, values))
        shape = tuple((*self.shape, self.target.size)[d] for d in self.order)
        return later(lax_table, access, later(assembled, blocks, self.order, shape, dtype))
