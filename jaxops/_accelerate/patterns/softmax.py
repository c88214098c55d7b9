"""Patterns that remove the gradient through the maximum in a segment softmax, as jraph writes it.

The softmax subtracts each segment's maximum, which changes neither its value nor its derivatives.
JAX still differentiates that maximum, with two more scatters and five gathers, and gets zero up to
rounding.
"""

from typing import Any

from jax import Array, lax

from jaxops._accelerate.graph import Equation, Graph
from jaxops._accelerate.patterns import scatters
from jaxops._accelerate.patterns.templates import Names, indexing, matched
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Replacement, Rewrite

_PATTERN, _REASON = "softmax over segments", "the maximum that it subtracts needs no gradient"

_TOTALS = "gather", ("scatter-add", 0, "write", "terms"), "read"
_OF_TOTALS = [  # JAX 0.12 changed the derivative of a quotient.
    ("mul", ("div", "terms", _TOTALS), ("neg", ("div", "cotangent", _TOTALS))),
    ("neg", ("mul", ("mul", "cotangent", ("integer_pow", _TOTALS, -2)), "terms")),
]
_THROUGH_TOTALS = "gather", ("scatter-add", 0, "read", _OF_TOTALS), "write"
_GRADIENT = "mul", ("add_any", ("div", "cotangent", _TOTALS), _THROUGH_TOTALS), "terms"
_THROUGH_MAXIMA = "gather", ("scatter-add", 0, "read", ("neg", "gradient")), "write"


def _reads_its_own_sum(names: Names) -> bool:
    """Whether each term is divided by the sum of the same segment that it was added to."""
    (write, written), (read, indices) = names["write"], names["read"]
    is_alike = write == read._replace(mode="fill", wraps=write.wraps) and not write.has_windows
    return is_alike and written is indices and read.wraps >= write.wraps


def _without_gradient(options: tuple, *operands: Array) -> Array:
    function, own = options
    return function(own, *map(lax.stop_gradient, operands))


def maximum(eqn: Equation, graph: Graph) -> Rewrite | None:
    """Stops the gradient at the segment maximum of a softmax that is not yet differentiated."""
    steps: list[Any] = [eqn]
    for name in "gather", "sub", "exp":
        if not (user := graph.only_user(steps[-1].outvars[0], name)):
            return None
        steps.append(user)
    _, read, shifted, exp = steps
    users = {name_of(user): user for user in graph.all_users(exp.outvars[0], 2)}
    if users.keys() != {"scatter-add", "div"} or shifted.invars[1] is not read.outvars[0]:
        return None
    totals = graph.only_user(users["scatter-add"].outvars[0], "gather")
    if not totals or not (quotient := graph.only_user(totals.outvars[0], "div")):
        return None
    known = {"terms": exp.outvars[0], "read": indexing(read, graph)}
    names = matched(("div", "terms", _TOTALS), quotient.outvars[0], graph, known)
    if not names or not _reads_its_own_sum(names) or read.outvars[0].aval != exp.outvars[0].aval:
        return None
    answer = scatters.extreme(eqn, graph)
    if not isinstance(answer, Rewrite):
        return None
    replacements = [
        old._replace(function=_without_gradient, options=(old.function, old.options))
        for old in answer.replacements
    ]
    return Rewrite(_PATTERN, answer.op, _REASON, replacements)


def _same(_: None, x: Array) -> Array:
    return x


def gradient(eqn: Equation, graph: Graph) -> Rewrite | None:
    """In a softmax that is already differentiated, drops the cotangent through the maximum."""
    template = "add_any", "gradient", ("mul", _THROUGH_MAXIMA, ("select_n",))
    names = matched(template, eqn.outvars[0], graph, {})
    names = names and matched(_GRADIENT, names["gradient"], graph, names)
    if not names or not _reads_its_own_sum(names):
        return None
    replacement = Replacement(eqn, _same, None, [names["gradient"]])
    return Rewrite(f"gradient of a {_PATTERN}", "segment_max", _REASON, [replacement])
