"""The result of a pattern: a `Rewrite`, a `Leave`, or None if the equation does not match.

An equation that matches is called a *site*.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jax import Array

from jaxops._accelerate.graph import Atom, Equation, Graph


class Replacement(NamedTuple):
    """``function(options, *operands)`` computes the result of `eqn`, or a list of its results.

    It is traced once for each value of `options` and each set of types. Its result is given the
    dtype, the weak type and the sharding of the equation's.
    """

    eqn: Equation
    function: Callable[..., Array | list[Array]]
    options: Hashable
    operands: Sequence[Atom]


class Rewrite(NamedTuple):
    """The decision to replace a site. `pattern`, `op` and `reason` are reported in its `Site`.

    Attributes:
        absorbs: equations that must have no other use, or the site's next pattern is tried.
        covers: the gathers that the replacements recompute, whose indices checkify must still see.
        fuses: whether it replaces several steps, and does not materialise the rows between them.
    """

    pattern: str
    op: str
    reason: str
    replacements: Sequence[Replacement]
    absorbs: Sequence[Equation] = ()
    covers: Sequence[Equation] = ()
    fuses: bool = False


class Leave(NamedTuple):
    """The decision to leave a site unchanged, with the reason.

    Attributes:
        varies: whether its result may differ bitwise from run to run.
        gradient_varies: whether its gradient may differ, so that taking the gradient must raise.
    """

    pattern: str
    reason: str
    varies: bool = False
    gradient_varies: bool = False


Pattern = Callable[[Equation, Graph], Rewrite | Leave | None]
