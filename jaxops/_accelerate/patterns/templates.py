"""Matches the equations that produce an array against an expression template.

The patterns use templates to recognise gradients as JAX writes them.

In a template, a tuple is a primitive and its first operands, and a list has alternatives. A number
matches an array that is filled with it. A string is a variable of the template, which binds to one
array, or to one way of indexing.
"""

from typing import Any

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._accelerate.patterns.access import Access, before_reshaping

Names = dict[str, Any]
_COMMUTATIVE = "mul", "add_any"


def indexing(eqn: Equation, graph: Graph) -> tuple[Access, Atom]:
    """What a template variable binds to in the place of a gather's or a scatter's indices."""
    access, indices = Access.of(eqn, graph).with_given_indices(eqn.invars[1], graph)
    access = access._replace(is_sorted=False, is_unique=False)
    return access, before_reshaping(indices, graph)


def matched(template: Any, atom: Any, graph: Graph, names: Names) -> Names | None:
    """The bindings `names`, extended by those of the template, or None if it does not match."""
    if isinstance(template, str):
        return names | {template: atom} if names.get(template, atom) == atom else None
    if isinstance(template, list):
        return next(filter(None, (matched(one, atom, graph, names) for one in template)), None)
    if isinstance(template, int):
        return names if graph.constant(atom) == template else None
    name, *parts = template
    eqn = graph.maker(atom, name)
    if eqn is None:
        return None
    operands = list(eqn.invars)
    if name == "integer_pow" and eqn.params["y"] != parts.pop():
        return None
    if name.startswith(("gather", "scatter")):
        operands[1] = indexing(eqn, graph)
    for order in (operands, operands[::-1]) if name in _COMMUTATIVE else (operands,):
        found: Any = names
        for part, operand in zip(parts, order):
            found = None if found is None else matched(part, operand, graph, found)
        if found is not None:
            return found
    return None
