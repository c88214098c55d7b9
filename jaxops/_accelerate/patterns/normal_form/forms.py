"""Computes the normal form of `terms.py` for each array of a jaxpr.

A *step* is the rule for one primitive, which derives the form of its result from those of its
operands. An array is a single factor if its primitive has no step, or if its terms would save
nothing.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import export, lax
from jax.extend.core import Var

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._accelerate.patterns.conversions import (
    FLOATS,
    INEXACT,
    dtypes_of,
    holds,
    rounds_operands,
    rounds_product,
)
from jaxops._accelerate.patterns.normal_form import products
from jaxops._accelerate.patterns.normal_form.algebra import (
    as_factor,
    axes_of_sum,
    multiplied,
    without_repeats,
)
from jaxops._accelerate.patterns.normal_form.indices import read_of
from jaxops._accelerate.patterns.normal_form.recipes import later
from jaxops._accelerate.patterns.normal_form.reshapes import reshaped
from jaxops._accelerate.patterns.normal_form.terms import (
    Factor,
    Form,
    Labelled,
    Term,
    has_gaps,
    without,
)
from jaxops._accelerate.primitives import name_of
from jaxops._math.dtypes import working_dtype

# These bound the work on each equation, which keeps the walk linear.
_MOST_TERMS, _MOST_FACTORS, _MOST_STEPS = 12, 8, 32


def has_form(atom: Atom) -> bool:
    """Whether this is an array of a known size that is not empty."""
    shape = getattr(atom.aval, "shape", (0,))
    return not any(map(export.is_symbolic_dim, shape)) and 0 not in shape


def _saves(term: Term, rank: int) -> bool:
    """Whether the term can be used without materialising an array of its own size."""
    axes = set(without(term.long_axes(), term.long_axes(rank)))
    return not any(f.read is None and set(f.axes) == axes for f in term.factors)


def _is_worth_keeping(form: Form, rank: int) -> bool:
    if len(form) > _MOST_TERMS or any(
        len(term.factors) + sum(len(f.masks) for f in term.factors[:1]) > _MOST_FACTORS
        or term.steps > _MOST_STEPS
        for term in form
    ):
        return False
    if len(form) == 1:
        return form[0].has_read or _saves(form[0], rank)
    blocks = [term.start[:rank] for term in form if not _saves(term, rank)]
    has_gain = any(_saves(t, rank) and (t.has_read or _is_matrix_product(t, rank)) for t in form)
    return has_gain and len(set(blocks)) == len(blocks)


def _is_matrix_product(term: Term, rank: int) -> bool:
    return bool(term.long_axes(rank)) or len(term.factors) > 1


def only_factor(form: Form, shape: tuple) -> Factor | None:
    """The single factor that makes up an array of this shape, perhaps broadcast, or None."""
    [term, *others] = form
    is_plain = not (others or term.is_negated or term.factors[1:] or term.factors[0].masks)
    return term.factors[0] if is_plain and term.shape == shape else None


def _are_inexact(eqn: Equation) -> bool:
    """A product may have a result of another dtype than its operands."""
    return all(x.aval.dtype in INEXACT for x in (*eqn.invars, *eqn.outvars))


def _converted(x: Labelled, dtype: Any) -> Labelled:
    return Labelled(later(lax.convert_element_type, x.array, dtype), x.axes)


class Forms:
    """The normal forms of one jaxpr's arrays."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._forms = graph, dict[Var, Form]()
        self.summands = functools.cache(self._summands)
        for eqn in graph.eqns:
            step = _STEPS.get(name_of(eqn))
            if step is None or not all(map(has_form, (*eqn.invars, *eqn.outvars))):
                continue
            for var, form in zip(eqn.outvars, step(self, eqn)):
                if form and _is_worth_keeping(form, var.aval.ndim):
                    self._forms[var] = self._finished(var, form)

    def __getitem__(self, atom: Atom) -> Form:
        return (isinstance(atom, Var) and self._forms.get(atom)) or [Term.of(atom)]

    def _finished(self, var: Atom, form: Form) -> Form:
        factor, whole = only_factor(form, var.aval.shape), Term.of(var).factors[0]
        if factor and factor.read and len(factor.axes) == len(whole.axes):
            form = [form[0]._replace(factors=(whole._replace(read=factor.read),))]
        return [term._replace(steps=term.steps + 1) for term in form]

    def _placed(self, atom: Atom, places: Sequence[int], shape: tuple, sums: bool = True) -> Form:
        """An operand's form in the result's axes. Without `sums`, no term has a summed axis."""
        form, own = self[atom], atom.aval.shape
        if not sums and any(len(term.shape) > len(own) for term in form):
            form = [Term.of(atom)]
        long = [None if n == 1 else d for d, n in zip(places, own)]
        return [term.moved(long, shape) for term in form]

    def _repeated(self, atom: Atom, places: Sequence[int], shape: tuple) -> Form:
        """An operand that may be broadcast. It is then computed at its own size, as one factor."""
        if atom.aval.size == math.prod(shape) or only_factor(self[atom], atom.aval.shape):
            return self._placed(atom, places, shape)
        return as_factor(atom, places, shape)

    def _operand(self, atom: Atom, eqn: Equation) -> Form:
        return self._repeated(atom, range(atom.aval.ndim), eqn.outvars[0].aval.shape)

    def gather(self, eqn: Equation) -> Iterator[Form]:
        [rows] = eqn.outvars
        if rows.aval.dtype in INEXACT and (read := read_of(eqn, self._graph)):
            term = Term.of(rows)
            yield [term._replace(factors=(term.factors[0]._replace(read=read),), origins=(eqn,))]

    def broadcast_in_dim(self, eqn: Equation) -> Iterator[Form]:
        places = [int(d) for d in eqn.params["broadcast_dimensions"]]
        yield self._repeated(eqn.invars[0], places, eqn.outvars[0].aval.shape)

    def transpose(self, eqn: Equation) -> Iterator[Form]:
        places = np.argsort(eqn.params["permutation"]).tolist()
        yield self._placed(eqn.invars[0], places, eqn.outvars[0].aval.shape)

    def reshape(self, eqn: Equation) -> Iterator[Form]:
        old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if name_of(eqn) == "squeeze" or eqn.params["dimensions"] is None:
            terms = [reshaped(term, old, new) for term in self[eqn.invars[0]]]
            if all(terms):
                yield list(filter(None, terms))

    def convert_element_type(self, eqn: Equation) -> Iterator[Form]:
        (old, new), [x] = dtypes_of(eqn), eqn.invars
        if old in FLOATS and new in FLOATS and holds(new, old):
            yield self[x]
        elif factor := only_factor(self[x], x.aval.shape):
            # The conversion moves to the table only if the table is no larger than the gathered
            # rows. It never moves for float16, in which the table's gradient could overflow.
            [term], read = self[x], factor.read
            is_cheap = read and read.at.size <= term.size(read.edges)
            is_safe = new == jnp.bfloat16 or (new in INEXACT and new.kind == "c")
            if read and is_cheap and is_safe:
                read = read._replace(table=_converted(read.table, new))
            else:
                read = None
            value = _converted(_converted(factor.value, old), new)
            yield [term._replace(factors=(Factor(value, read),))]

    def neg(self, eqn: Equation) -> Iterator[Form]:
        if eqn.outvars[0].aval.dtype in INEXACT:
            yield [term._replace(is_negated=not term.is_negated) for term in self[eqn.invars[0]]]

    def add(self, eqn: Equation) -> Iterator[Form]:
        """A difference is not split up, since its two sums could cancel and lose every digit."""
        terms = [term for x in eqn.invars for term in self._operand(x, eqn)]
        is_difference = name_of(eqn) == "add" and len({t.is_negated for t in terms}) > 1
        if eqn.outvars[0].aval.dtype in INEXACT and not is_difference:
            yield terms

    def _sides(self, eqn: Equation) -> list[Form]:
        """The operands of an elementwise product. One that cannot be split is one factor."""
        aval, sides = eqn.outvars[0].aval, []
        for x, other in eqn.invars, eqn.invars[::-1]:
            form = self._operand(x, eqn)
            weight = only_factor(self._operand(other, eqn), aval.shape)
            is_scaled = weight and len(weight.axes) < len(Term.of(eqn.outvars[0]).factors[0].axes)
            if has_gaps(form, aval.shape) or any(
                len(t.shape) > aval.ndim and (t.shared_masks or not is_scaled) for t in form
            ):
                form = as_factor(x, range(x.aval.ndim), aval.shape)
            sides.append(form)
        return sides

    def mul(self, eqn: Equation) -> Iterator[Form]:
        aval = eqn.outvars[0].aval
        if _are_inexact(eqn) and not rounds_product(eqn):
            wholes = [as_factor(x, range(x.aval.ndim), aval.shape) for x in eqn.invars]
            yield multiplied(self._sides(eqn), wholes, aval.ndim)

    def div(self, eqn: Equation) -> Iterator[Form]:
        aval, x = eqn.outvars[0].aval, eqn.invars[1]
        if aval.dtype in INEXACT:
            factor = only_factor(self._operand(x, eqn), aval.shape)
            [term] = as_factor(x, range(x.aval.ndim), aval.shape)
            divisor = Factor((factor or term.factors[0]).value, divides=True)
            sides = [self._sides(eqn)[0], [term._replace(factors=(divisor,))]]
            yield multiplied(sides, sides, aval.ndim)

    def select_n(self, eqn: Equation) -> Iterator[Form]:
        (which, *cases), aval = eqn.invars, eqn.outvars[0].aval
        zeros = [bool(self._graph.constant(case) == 0) for case in cases]
        if aval.dtype not in INEXACT or which.aval.dtype != bool or sum(zeros) != 1:
            return
        factor = only_factor(self._operand(which, eqn), aval.shape)
        if factor is None or len(cases) != 2:
            return
        mask, form = factor.value, self[cases[zeros[0]]]
        mask = mask if zeros[0] else Labelled(later(jnp.logical_not, mask.array), mask.axes)
        holder = Term((Factor(mask),), (0,) * aval.ndim, aval.shape)
        masked = []
        for term in form:
            # A mask that varies along the last axis of a row cannot drop whole rows.
            has_rows = any(not f.read or f.read.row for f in term.factors) and aval.ndim > 1
            last = without(term.long_axes(), term.long_axes(aval.ndim))[-1:]
            reads = [f.read for f in term.factors if f.read]
            is_by_edge = any(set(mask.axes) <= set(read.at.positions.axes) for read in reads)
            if not is_by_edge and (not has_rows or set(last) <= set(mask.axes)):
                return
            part = holder.within(term.start[: aval.ndim], term.shape[: aval.ndim])
            assert part is not None
            own = (part.factors[0].value,)
            masked.append(
                term._replace(factors=tuple(f._replace(masks=f.masks + own) for f in term.factors))
            )
        yield masked

    def concatenate(self, eqn: Equation) -> Iterator[Form]:
        axis, terms, offsets = eqn.params["dimension"], [], [0] * eqn.outvars[0].aval.ndim
        for x in eqn.invars[: _MOST_TERMS + 1]:
            terms += [term.shifted(offsets) for term in self[x]]
            offsets[axis] += x.aval.shape[axis]
        yield terms

    def _block(self, eqn: Equation, start: Sequence[int], shape: tuple) -> Form:
        terms = filter(None, (term.within(start, shape) for term in self[eqn.invars[0]]))
        back = [-first for first in start]
        return [term.shifted(back)._replace(origins=(*term.origins, eqn)) for term in terms]

    def slice(self, eqn: Equation) -> Iterator[Form]:
        if set(eqn.params["strides"] or ()) <= {1}:
            yield self._block(eqn, eqn.params["start_indices"], eqn.outvars[0].aval.shape)

    def split(self, eqn: Equation) -> Iterator[Form]:
        axis, start = eqn.params["axis"], [0] * eqn.invars[0].aval.ndim
        for var in eqn.outvars:
            yield self._block(eqn, start, var.aval.shape)
            start[axis] += var.aval.shape[axis]

    def pad(self, eqn: Equation) -> Iterator[Form]:
        fill, config = eqn.invars[1], eqn.params["padding_config"]
        if self._graph.constant(fill) == 0 and not any(between for *_, between in config):
            yield self._block(eqn, [-low for low, _, _ in config], eqn.outvars[0].aval.shape)

    def _summands(self, eqn: Equation) -> Form:
        """The terms of a `reduce_sum` or a `dot_general`, whose last axes it sums over."""
        aval, arrays = eqn.outvars[0].aval, (*eqn.invars, *eqn.outvars)
        if not (all(map(has_form, arrays)) and _are_inexact(eqn)):
            return []
        places, shape = axes_of_sum(eqn)
        sides = [self._placed(x, own, shape, sums=False) for x, own in zip(eqn.invars, places)]
        if name_of(eqn) == "reduce_sum":
            terms = [term._replace(precision=lax.Precision.HIGHEST) for term in sides[0]]
        elif (
            rounds_product(eqn)
            or rounds_operands(eqn)
            or len({x.aval.dtype.kind == "c" for x in arrays}) > 1
        ):
            return []
        else:
            wholes = [as_factor(x, own, shape) for x, own in zip(eqn.invars, places)]
            sides = [w if has_gaps(s, shape) else s for s, w in zip(sides, wholes)]
            terms = [
                term._replace(precision=eqn.params["precision"], origins=(*term.origins, eqn))
                for term in multiplied(sides, wholes, len(shape))
            ]
        return [without_repeats(term, aval.ndim, aval.dtype) for term in terms]

    def on_nodes(self, term: Term, eqn: Equation) -> Term | None:
        """One of the `summands`, with its matrix product before its gather."""
        aval = eqn.outvars[0].aval
        if not term.long_axes(aval.ndim) or not can_regroup(eqn):
            return None
        return products.before_gather(term, aval.ndim, aval.dtype, self._graph.scope.deterministic)

    def contraction(self, eqn: Equation) -> Iterator[Form]:
        rank, terms = eqn.outvars[0].aval.ndim, []
        for term in self.summands(eqn):
            if not term.long_axes(rank):
                terms.append(term._replace(start=term.start[:rank], shape=term.shape[:rank]))
            elif moved := self.on_nodes(term, eqn):
                terms.append(moved)
            elif name_of(eqn) == "dot_general" and can_regroup(eqn) and _has_matrix(eqn):
                terms.append(term)
            else:
                return
        yield terms


def can_regroup(eqn: Equation) -> bool:
    """Whether a sum may be reassociated: its dot algorithm must not round the working dtype."""
    return not rounds_operands(eqn, working_dtype(eqn.outvars[0].aval.dtype))


def _has_matrix(eqn: Equation) -> bool:
    """Whether a `dot_general` has an operand that is smaller than its result, or a vector."""
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    sizes = [x.aval.size for x in eqn.invars]
    return min(sizes) < eqn.outvars[0].aval.size or (not batch and bool(summed))


_STEPS: dict[str, Callable[[Forms, Equation], Iterator[Form]]] = {
    "gather": Forms.gather,
    "broadcast_in_dim": Forms.broadcast_in_dim,
    "transpose": Forms.transpose,
    "reshape": Forms.reshape,
    "squeeze": Forms.reshape,
    "convert_element_type": Forms.convert_element_type,
    "neg": Forms.neg,
    "add": Forms.add,
    "add_any": Forms.add,
    "mul": Forms.mul,
    "div": Forms.div,
    "select_n": Forms.select_n,
    "concatenate": Forms.concatenate,
    "slice": Forms.slice,
    "split": Forms.split,
    "pad": Forms.pad,
    "reduce_sum": Forms.contraction,
    "dot_general": Forms.contraction,
}
