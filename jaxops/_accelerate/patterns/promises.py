"""Proves from the jaxpr that indices are sorted or unique.

`indices_are_sorted` and `unique_indices` on a lax op are not trusted. XLA often gives the right
result when they are false, and jaxops's primitives do not.
"""

from typing import NamedTuple

import numpy as np

from jaxops._accelerate.graph import Atom, Graph
from jaxops._accelerate.primitives import name_of

_DEPTH = 8
"""How many equations a proof may follow backwards."""


class Order(NamedTuple):
    is_sorted: bool = False
    is_unique: bool = False


def _is_list(atom: Atom) -> bool:
    shape = atom.aval.shape
    is_static = all(isinstance(n, int) for n in shape)
    return is_static and sum(n != 1 for n in shape) <= 1 and atom.aval.dtype.kind in "iu"


def _flat_source(atom: Atom, graph: Graph) -> Atom:
    while (eqn := graph.maker(atom, "reshape", "broadcast_in_dim", "squeeze")) and (
        _is_list(eqn.invars[0]) and eqn.invars[0].aval.size == atom.aval.size
    ):
        atom = eqn.invars[0]
    return atom


def _as_range(atom: Atom, graph: Graph, depth: int = _DEPTH) -> range | None:
    """The values of an index vector that is an affine function of an `iota`, without overflow."""
    eqn = graph.maker(_flat_source(atom, graph), "iota", "add", "mul", "convert_element_type")
    if eqn is None or not depth or not all(map(_is_list, eqn.invars)):
        return None
    name, values = name_of(eqn), None
    if name == "iota":
        values = range(eqn.params["shape"][eqn.params["dimension"]])
    elif name == "convert_element_type":
        values = _as_range(eqn.invars[0], graph, depth - 1)
    else:
        for a, b in eqn.invars, eqn.invars[::-1]:
            if (number := graph.constant(b)) is not None and (x := _as_range(a, graph, depth - 1)):
                scale, shift = (int(number), 0) if name == "mul" else (1, int(number))
                if scale:
                    values = range(x.start * scale + shift, x.stop * scale + shift, x.step * scale)
    if not values or len(values) != atom.aval.size:
        return None
    limits = np.iinfo(atom.aval.dtype)
    return values if all(limits.min <= x <= limits.max for x in (values[0], values[-1])) else None


def order_of(indices: Atom, graph: Graph) -> Order:
    """The order of a flat list of indices that is a range, or the result of a sort."""
    if not _is_list(indices):
        return Order()
    if values := _as_range(indices, graph):
        return Order(values.step > 0, True)
    keys = _flat_source(indices, graph)
    sort = graph.maker(keys, "sort")
    if sort is None or sort.outvars[0] is not keys:
        return Order()
    return Order(keys.aval.shape[sort.params["dimension"]] == keys.aval.size)
