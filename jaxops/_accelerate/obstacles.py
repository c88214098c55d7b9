"""Diagnoses for `explain` why a gather or a scatter was not fused, and what the user can change."""

import math
from collections.abc import Collection, Mapping

from jaxops._accelerate import calls
from jaxops._accelerate.choice import Finding
from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns.access import Access
from jaxops._accelerate.patterns.conversions import INEXACT
from jaxops._accelerate.patterns.normal_form.forms import Forms, has_form
from jaxops._accelerate.patterns.normal_form.indices import index_of, read_of
from jaxops._accelerate.patterns.normal_form.products import EDGES_PER_NODE, WIDENING
from jaxops._accelerate.patterns.normal_form.terms import origins
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.report import source_of
from jaxops._accelerate.rewrite import Rewrite

_SCATTERS = "scatter-add", "scatter-sub", "scatter-max", "scatter-min"
_SAME_CALL = "Keep the gather and its sum in one call"
_SEVERAL_AXES = (
    "it indexes parts of rows, or several axes of a large table. Index one flattened axis"
)
_OTHER_STEP = (
    "its rows go through {name} at {line}. If that treats each row alone, apply it to the table"
)
_ELEMENTWISE = (
    "its rows meet another array of their size at {line}. Only sums of rows times weights fuse"
)
_EXTREME = 'its rows go into {name} at {line}. Call gather_reduce with reduce="max"'
_BY_USER = {
    "dot_general": (
        "its rows go into a matrix product at {line}. That moves to the nodes only if all edges "
        f"share the matrix, each node has {EDGES_PER_NODE} edges or more, and the rows become at "
        f"most {WIDENING} times as wide"
    ),
    "sub": (
        "its rows are part of a difference at {line}. If a sum follows, take the difference of two "
        "sums, unless those would cancel"
    ),
    "convert_element_type": "its rows are converted at {line}. Convert the table instead",
    "reduce_sum": "XLA already fuses the sum at {line} with the code that makes its operands",
    **dict.fromkeys(("add", "add_any", "mul", "div", "select_n", "concatenate"), _ELEMENTWISE),
    **dict.fromkeys(("reduce_max", "reduce_min"), _EXTREME),
}


def _of_scatter(eqn: Equation, graph: Graph) -> str:
    access, (base, _, updates) = Access.of(eqn, graph), eqn.invars
    if index_of(eqn, graph) is None:
        return _SEVERAL_AXES
    reads = [f.read for term in graph.shared(Forms)[updates] for f in term.factors if f.read]
    if not any(read.row or math.prod(access.sizes) == 1 for read in reads):
        if graph.maker(updates) is None:
            return f"its updates come from outside the call that scatters them. {_SAME_CALL}"
        return "its updates are not gathered rows times weights"
    if name_of(eqn) in ("scatter-max", "scatter-min"):
        return (
            "a maximum or a minimum is fused only over unweighted rows, and into a new table. "
            "Call segment_max or segment_min on the gathered rows"
        )
    if graph.constant(base) != 0 and access.count < access.size:
        return "it changes a small part of a table, which is done in place"
    return "its rows have several weights of their own size, or are too narrow to gain"


def _of_user(user: Equation) -> str:
    name, line = name_of(user), source_of(user)
    if name in _SCATTERS:
        return f"the {name} at {line} is not fused either"
    if name in ("jit", "cond", "remat2", "shard_map", *calls.LOOPS):
        title = user.params.get("name", name)
        return f"its rows go into the call of {title} at {line}. {_SAME_CALL}"
    is_custom = name.startswith(("custom_", "call_hi"))
    title = "a function with its own derivative" if is_custom else user.primitive.name
    return _BY_USER.get(name, _OTHER_STEP).format(name=title, line=line)


def _of_gather(eqn: Equation, graph: Graph, readers: Collection[Equation]) -> str | None:
    """Follows the gathered rows to the first equation that needs them materialised."""
    if read_of(eqn, graph) is None:
        if index_of(eqn, graph) is None:
            return _SEVERAL_AXES
        return "its fill value is neither 0 nor NaN. Use one of those"
    forms, pending, seen = graph.shared(Forms), list(eqn.outvars), set()
    for var in pending:
        if graph.is_returned(var):
            return f"its rows leave the call that gathers them before any sum. {_SAME_CALL}"
        for user in graph.users(var):
            if user in seen or user not in readers:
                continue
            seen.add(user)
            arrays = filter(has_form, user.outvars)
            results = [v for v in arrays if eqn in origins(forms[v], "gather")]
            if not results or name_of(user) == "dot_general":
                return _of_user(user)
            pending += results
    return None


def with_obstacles(
    graph: Graph, eqns: Collection[Equation], sites: Mapping[Equation, Finding]
) -> dict[Equation, Finding]:
    """The sites from `choose`, where each unfused gather or scatter has its obstacle as reason."""
    fused = {eqn for eqn, answer in sites.values() if isinstance(answer, Rewrite) and answer.fuses}
    readers, found = set(eqns) - fused, dict(sites)
    for place, (eqn, answer) in sites.items():
        name, arrays = name_of(eqn), (*eqn.invars, *eqn.outvars)
        is_moved = isinstance(answer, Rewrite) and answer.pattern == name
        if not is_moved or name not in ("gather", *_SCATTERS) or not all(map(has_form, arrays)):
            continue
        # One index for each member of a batch, as in a label lookup, leaves no sum to fuse.
        if eqn.outvars[0].aval.dtype not in INEXACT or Access.of(eqn, graph).count == 1:
            continue
        cause = _of_gather(eqn, graph, readers) if name == "gather" else _of_scatter(eqn, graph)
        if cause:
            found[place] = eqn, answer._replace(reason=f"not fused, because {cause}")
    return found
