"""Chooses the primitive that computes one term of a sum, and assigns the term's axes to it.

Rows times weights become an SpMM, and dot products of two sets of rows an SDDMM. A matrix product
moves from the edges to the nodes where that is cheaper.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._accelerate.graph import Graph
from jaxops._accelerate.patterns.normal_form import edges, products
from jaxops._accelerate.patterns.normal_form.products import nodes_of
from jaxops._accelerate.patterns.normal_form.recipes import Recipe, later
from jaxops._accelerate.patterns.normal_form.terms import (
    NODES,
    Axes,
    Factor,
    Index,
    Labelled,
    Read,
    Term,
    axes_of,
    stored,
    union,
    without,
)
from jaxops._accelerate.patterns.normal_form.values import computed
from jaxops._math.dtypes import working_dtype

REPEATS = "scatter-add of equal columns"
_FIRST_ROW = Index(Labelled(later(jnp.zeros, (), np.int32), ()), 1)
_ONE = Labelled(later(jnp.ones, (), np.float32), ())


class Plan(NamedTuple):
    """How to compute one term. `value` leaves out the term's sign.

    Attributes:
        pattern: what is fused, or None if the term is computed as the program has it.
        op: the function of jaxops that does most of the work.
    """

    value: Labelled
    pattern: str | None
    op: str = "gather_reduce"


def _rows(factor: Factor) -> edges.Rows:
    return edges.Rows(factor.read or Read(factor.value, _FIRST_ROW), factor.masks)


def _rows_beside(factor: Factor, others: Sequence[Factor], term: Term) -> edges.Rows:
    """The rows of a factor that `others` multiply.

    A row of zeros times infinity is NaN, so its edge cannot be dropped. If the table is small, a
    copy with an extra row of zeros costs less than a search for those edges.
    """
    read, dropping = (
        factor.read,
        tuple(m for m in factor.masks if all(m in f.masks for f in others)),
    )
    zeroing = tuple(mask for mask in factor.masks if mask not in dropping)
    if read and others and (zeroing or read.has_zeros) and products.can_move(factor):
        is_small = products.EDGES_PER_NODE * read.at.size <= term.size(read.edges)
        if is_small:
            return edges.Rows(products.with_zero_row(read, zeroing), dropping)
    return _rows(factor)


def _others(factors: Sequence[Factor], *chosen: Factor) -> tuple[Factor, ...]:
    return tuple(f for f in factors if not any(f is x for x in chosen))


def _listing_axes(rows: edges.Rows) -> Axes:
    """The axes that must come before the rows of the table."""
    table = rows.read.table.axes
    outer = table[: table.index(NODES)] if NODES in table else ()
    return union(outer, rows.read.at.positions.axes, *(mask.axes for mask in rows.masks))


def _with_last_outside(axes: Axes, *tables: Labelled) -> Axes | None:
    """The axes in an order whose last is in none of the tables."""
    last = without(axes, *(table.axes for table in tables))[-1:]
    return (*without(axes, last), *last) if last else None


class Planner(NamedTuple):
    """Makes the `Plan` of a term, for sums of `dtype`. Intermediate sums use float32 or wider."""

    graph: Graph
    dtype: Any

    @property
    def _working(self) -> "Planner":
        return self._replace(dtype=working_dtype(self.dtype))

    def _layout(self, term: Term, kept: Axes, listed: Axes, heads: Axes, columns: Axes) -> Any:
        ordered = self.graph.scope.deterministic
        return edges.Layout(kept, listed, heads, columns, term.shape, self.dtype, ordered)

    def _weighted(
        self, term: Term, listed: Axes, batch: Axes
    ) -> Iterator[tuple[Factor, tuple[Factor, ...], edges.Layout]]:
        """Each way to split the term into rows times weights, with the widest rows first."""
        for factor in sorted(
            term.factors, key=lambda f: (-term.size(without(f.axes, listed)), not f.read)
        ):
            rows, weights = _rows(factor), _others(term.factors, factor)
            order = _with_last_outside(listed, rows.read.table)
            if factor.divides or order is None:
                continue
            if any(mask not in factor.masks for f in weights for mask in f.masks):
                continue
            kept = without(union(batch, _listing_axes(rows)), listed)
            heads = without(axes_of(weights), kept, listed)
            own = without(factor.axes, kept, listed)
            layout = self._layout(term, kept, order, heads, without(sorted(own), heads))
            is_outer_product = bool(without(heads, own))
            if is_outer_product and not (layout.columns and factor.read):
                continue
            if (
                factor.read
                and is_outer_product
                and not products.pays(term.size(listed), factor.read.at.size, 1, 1)
            ):
                continue
            # XLA computes weights of the size of the rows, and can then fuse the rows into that
            # loop too.
            large = [f for f in weights if own and set(f.axes) >= {*own, *listed}]
            if len(large) < 2 if factor.read else own and not large:
                yield factor, stored(weights), layout

    def _on_edges(self, term: Term, target: Index, listed: Axes) -> Plan:
        """The sums into segments of a term that has no summed axis."""
        batch = without(target.positions.axes, listed)
        for factor, weights, layout in self._weighted(term, listed, batch):
            rows = _rows_beside(factor, weights, term)
            value = later(edges.into_segments, rows, weights, target, layout)
            axes = layout.kept + nodes_of(target) + layout.heads + layout.columns
            name = "gather" if factor.read else "broadcast"
            return Plan(Labelled(value, axes), f"{name} and scatter-add")
        return Plan(self._scattered(term, (), target, listed), None)

    def _scattered(self, term: Term, summed: Axes, target: Index, listed: Axes) -> Labelled:
        rows, batch = computed(term, summed, self.dtype), without(target.positions.axes, listed)
        layout = self._layout(term, batch, listed, (), without(rows.axes, batch, listed))
        value = later(edges.scatter_add, rows, target, layout)
        return Labelled(value, batch + nodes_of(target) + layout.columns)

    def into_segments(self, term: Term, rank: int, target: Index, listed: Axes) -> Plan:
        """A scatter-add over the axes `listed`, of a term whose axes from `rank` on are summed.

        Factors that are the same for every edge are applied to the sums, as in ``scatter(g) @ w``.
        """
        summed, masks = term.long_axes(rank), term.shared_masks
        batch = without(target.positions.axes, listed)
        matrices = [
            f
            for f in term.factors
            if set(f.axes).isdisjoint(listed) and without(f.axes, batch) and f.masks == masks
        ]
        if not (matrices or summed):
            plan = self._on_edges(term, target, listed)
            # Columns that are all the same, as those of a count are, are summed only once.
            repeats = without(term.long_axes(), axes_of(term.factors), listed, batch)
            return plan if plan.pattern or not repeats else Plan(plan.value, REPEATS, "scatter_add")
        part = term._replace(
            factors=_others(term.factors, *matrices) or (Factor(_ONE, None, masks),)
        )
        widths = [
            term.size(without(axes, listed, batch))
            for axes in (without(term.long_axes(), summed), axes_of(part.factors))
        ]
        is_paid = not summed or products.pays(term.size(listed), target.size, *widths)
        are_by_edge = all(set(mask.axes) <= set(target.positions.axes) for mask in masks)
        if not (matrices and is_paid and are_by_edge and set(summed) <= set(axes_of(matrices))):
            return Plan(self._scattered(term, summed, target, listed), None)
        # lax drops an edge that violates "promise_in_bounds", but not from the matrix's gradient.
        given, is_promised = target, target.mode == "promise"
        target = products.with_extra_rows(target) if is_promised else target
        sums = self._working._on_edges(part, target, listed)
        # A row that gets no edge stays zero, whatever the matrix holds.
        reached = later(edges.is_reached, target, masks, self._layout(term, batch, listed, (), ()))
        mask = Labelled(reached, batch + nodes_of(target))
        factors = Factor(sums.value), *stored(matrices)
        factors = tuple(f._replace(masks=(mask,)) for f in factors)
        value = computed(term._replace(factors=factors), summed, self.dtype)
        value = products.without_extra_rows(value, given) if is_promised else value
        is_narrower = widths[1] < widths[0] and part.factors[0].value is not _ONE
        if sums.pattern or not (summed or is_narrower):
            return sums._replace(value=value)
        return Plan(value, "product and scatter-add", "scatter_add")

    def over_nodes(self, term: Term, rank: int) -> Plan | None:
        """``x[s].T @ g`` as ``x.T @ scatter(g)``"""
        summed = term.long_axes(rank)
        for factor in filter(products.can_move, term.factors):
            read, others = factor.read, _others(term.factors, factor)
            assert read is not None
            width = term.size(without(axes_of(others), read.at.positions.axes))
            is_paid = products.pays(term.size(read.edges), read.at.size, term.size(read.row), width)
            if not (read.row and is_paid and set(read.edges) <= set(summed)):
                continue
            if any(mask in factor.masks for f in others for mask in f.masks):
                continue
            rows, at = products.with_every_row(factor, term, self.graph.scope.deterministic)
            sums = self._working._on_edges(
                term._replace(factors=others or (Factor(_ONE),)), at, read.edges
            )
            both = term._replace(factors=(rows, Factor(sums.value)))
            value = computed(both, (NODES, *summed), self.dtype)
            return Plan(value, "gather and product over edges", "scatter_add")
        return None

    def over_bags(self, term: Term, rank: int) -> Plan | None:
        """``(weights * x[bags]).sum(axes of the bags)``"""
        summed = term.long_axes(rank)
        for factor, weights, layout in self._weighted(term, summed, ()) if summed else ():
            read = factor.read
            if not read or not set(summed) <= set(read.edges) or without(layout.heads, read.row):
                continue
            # XLA fuses such a sum with the code that makes its operands, and a kernel cannot.
            large = [f.value.array for f in weights if set(f.axes) >= set(factor.axes)]
            lists = [] if read.row else [read.at.positions.array, *(m.array for m in factor.masks)]
            if not all(map(self._is_stored, large + lists)) or not (read.row or layout.kept):
                continue
            value = later(edges.over_bags, _rows(factor), weights, layout._replace(edges=summed))
            return Plan(
                Labelled(value, layout.kept + layout.heads + layout.columns), "gather and sum"
            )
        return None

    def _is_stored(self, array: Any) -> bool:
        if isinstance(array, Recipe):
            return all(map(self._is_stored, array.args))
        if isinstance(array, Labelled):
            return self._is_stored(array.array)
        return not hasattr(array, "aval") or self.graph.is_stored(array)

    def dot_products(self, term: Term, rank: int) -> Plan | None:
        """``(x[s] * y[r]).sum(axes of a row)``, where one of the two may be a broadcast."""
        inside = [f for f in term.factors if set(f.axes) >= set(term.long_axes(rank)[-1:])]
        pair = sorted(inside, key=lambda f: -len(set(f.axes) & set(term.long_axes(rank))))[:2]
        others = _others(term.factors, *pair)
        # A weight for each head is applied to the dot products of the heads.
        masks = (mask.axes for f in pair for mask in f.masks)
        summed = without(term.long_axes(rank), axes_of(others), *masks)
        if len(pair) != 2 or any(f.divides or not set(summed) <= set(f.axes) for f in pair):
            return None
        a, b = sides = _rows(pair[0]), _rows(pair[1])
        axes = [set(f.axes) for f in pair]
        listed = without(sorted(union(*map(_listing_axes, sides), axes[0] ^ axes[1])), summed)
        if not summed or any(set(summed) & set(x.read.at.positions.axes) for x in sides):
            return None
        order = _with_last_outside(listed, a.read.table, b.read.table)
        is_matrix_product = not (axes[0] <= axes[1] or axes[1] <= axes[0])
        if order is None or is_matrix_product:
            return None
        if not any(f.read for f in pair) or any(own.isdisjoint(listed) for own in axes):
            return None
        a, b = sides = _rows_beside(pair[0], pair[1:], term), _rows_beside(pair[1], pair[:1], term)
        for one, other in (a, b), (b, a):
            # Rows of zeros need a pass over the other table, to find what is not finite.
            has_zeros = one.read.has_zeros or any(mask not in other.masks for mask in one.masks)
            if has_zeros and other.read.at.size > term.size(other.read.edges):
                return None
        heads, rest = without(axes_of(pair), listed, summed), without(term.long_axes(rank), summed)
        layout = (self._working if others or rest else self)._layout(term, (), order, heads, summed)
        dots = Factor(Labelled(later(edges.dot_products, sides, layout), order + heads))
        value = computed(term._replace(factors=(dots, *others)), rest, self.dtype)
        return Plan(value, "gather and dot product")

    def maxima(self, term: Term, target: Index, listed: Axes) -> Labelled | None:
        """The scatter-max of a term that is only a gather."""
        for factor, _, layout in self._weighted(
            term, listed, without(target.positions.axes, listed)
        ):
            if factor.read and not factor.read.has_zeros:
                value = later(edges.maxima, factor.read, target, layout)
                return Labelled(value, layout.kept + nodes_of(target) + layout.columns)
        return None
