"""The dataflow graph of one jaxpr, which the patterns query for producers and consumers.

`jax.numpy` wraps many of its functions in `jax.jit`. Those calls are inlined here, so that a
pattern can span them, and sparse products are expanded into lax ops. The user's own calls are not
inlined.
"""

import collections
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import DropVar, Jaxpr, Literal, Var

from jaxops._accelerate import sparse
from jaxops._accelerate.primitives import name_of

Atom = Any
"""An operand of an equation: a `Var` or a `Literal`."""
Equation = Any
"""A `JaxprEqn`. JAX's annotations do not say that its operands have shapes and dtypes."""

Result = TypeVar("Result")

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_SHORT = 8
"""A call with this few equations may be a step of a pattern, as `jax.numpy.einsum` is."""

# These read their operands from memory and write their results there, so nothing fuses with them.
_UNFUSED = {"dot_general", "conv_general_dilated", "fft", "scan", "while", "optimization_barrier"}
_WITH_INFINITY = tuple(map(np.dtype, (np.float16, jax.numpy.bfloat16, np.float32, np.float64)))


class Scope(NamedTuple):
    """The context of a jaxpr, as far as it affects how its equations are rewritten.

    Attributes:
        deterministic: the option of `accelerate`.
        outermost: whether the jaxpr's operands and results are those of the whole function.
        in_loop: whether the jaxpr is, or is inside, the body of a loop.
        imaginary: the jaxpr's inputs and constants that are known to have no real part.
    """

    deterministic: bool
    outermost: bool = False
    in_loop: bool = False
    imaginary: frozenset[Var] = frozenset()


def is_part_of_jax(jaxpr: Jaxpr) -> bool:
    """Whether the function that gave this jaxpr is one of JAX's own."""
    return (jaxpr.debug_info.func_filename or "").startswith(JAX_FOLDER)


def _body(eqn: Equation, scope: Scope, has_sites: Callable[[Jaxpr], bool]) -> Jaxpr | None:
    """The jaxpr to inline in place of an equation, or None to keep the equation."""
    if sparse.is_product(eqn, scope.deterministic):
        return sparse.in_lax(eqn)
    if name_of(eqn) != "jit" or eqn.effects:
        return None
    called, shardings = (
        eqn.params["jaxpr"],
        eqn.params["in_shardings"] + eqn.params["out_shardings"],
    )
    is_plain = not called.consts and not any(
        isinstance(s, jax.sharding.Sharding) for s in shardings
    )
    is_wanted = len(called.eqns) <= _SHORT or has_sites(called.jaxpr)
    return called.jaxpr if is_plain and is_wanted and is_part_of_jax(called.jaxpr) else None


def _opened(
    jaxpr: Jaxpr, names: dict[Var, Atom], call: Any, body: Callable[[Equation], Jaxpr | None]
) -> Iterator[Equation]:
    """Inlines calls, and renames the variables in `names`. `call` is the caller's source info."""
    for eqn in jaxpr.eqns:
        operands, source = _renamed(eqn.invars, names), eqn.source_info
        if call is not None:  # JAX reuses the jaxpr, so its own tracebacks may be another call's.
            source = call.replace(name_stack=call.name_stack + source.name_stack)
        if (inner := body(eqn)) is not None:
            own = dict(zip(inner.invars, operands))
            title = f"jit({eqn.params.get('name', eqn.primitive.name)})"
            named = source.replace(name_stack=source.name_stack.extend(title))
            yield from _opened(inner, own, named, body)
            names.update(zip(eqn.outvars, _renamed(inner.outvars, own)))
        elif call is None:
            is_same = all(a is b for a, b in zip(operands, eqn.invars))
            yield eqn if is_same else eqn.replace(invars=operands)
        else:
            results = [v if isinstance(v, DropVar) else Var(v.aval) for v in eqn.outvars]
            names.update(zip(eqn.outvars, results))
            yield eqn.replace(invars=operands, outvars=results, source_info=source)


def _renamed(atoms: Iterable[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [a if isinstance(a, Literal) else names.get(a, a) for a in atoms]


def needed(
    eqns: Sequence[Equation],
    results: Sequence[Atom],
    reads: Mapping[Equation, Sequence[Atom]],
) -> list[Equation]:
    """Dead code elimination: the equations that have an effect or lead to a result.

    `reads` gives the new operands of the equations that will be replaced.
    """
    live, kept = {a for a in results if isinstance(a, Var)}, []
    for eqn in reversed(eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            live.update(a for a in reads.get(eqn, eqn.invars) if isinstance(a, Var))
            kept.append(eqn)
    return kept[::-1]


class Graph:
    """The live equations of a jaxpr, with the producer and the consumers of each variable.

    Attributes:
        eqns: the equations that have an effect or lead to a result.
        program: all the equations after inlining, including the dead ones.
    """

    def __init__(self, jaxpr: Jaxpr, scope: Scope, has_sites: Callable[[Jaxpr], bool]) -> None:
        names: dict[Var, Atom] = {}
        self.program = list(_opened(jaxpr, names, None, lambda eqn: _body(eqn, scope, has_sites)))
        self.scope, self.results = scope, _renamed(jaxpr.outvars, names)
        self.eqns = needed(self.program, self.results, {})
        self._returned = {a for a in self.results if isinstance(a, Var)}
        self._makers = {v: eqn for eqn in self.eqns for v in eqn.outvars}
        self._users: dict[Var, list[Equation]] = collections.defaultdict(list)
        self._fixed: set[Var] = set()
        self._claimed: set[Var] = set()
        self._shared: dict[Any, Any] = {}
        for eqn in self.eqns:
            for atom in eqn.invars:
                if isinstance(atom, Var):
                    self._users[atom].append(eqn)
            if eqn.invars and not eqn.effects and all(map(self.is_fixed, eqn.invars)):
                self._fixed.update(eqn.outvars)

    def shared(self, analysis: Callable[["Graph"], Result]) -> Result:
        """``analysis(self)``, cached so that all the patterns share one run."""
        if analysis not in self._shared:
            self._shared[analysis] = analysis(self)
        return self._shared[analysis]

    def maker(self, atom: Atom, *primitives: str) -> Equation | None:
        """The equation that produces `atom`, or None. If `primitives` are given, it must be one."""
        eqn = None if isinstance(atom, Literal) else self._makers.get(atom)
        return eqn if eqn and (not primitives or name_of(eqn) in primitives) else None

    def users(self, atom: Atom) -> Sequence[Equation]:
        return () if isinstance(atom, Literal) else self._users[atom]

    def is_returned(self, var: Var) -> bool:
        return var in self._returned

    def claim_users(self, atom: Atom) -> Sequence[Equation]:
        """The equations that use `atom`. Only the first caller gets them, so the walk is linear."""
        if isinstance(atom, Literal) or atom in self._claimed:
            return ()
        self._claimed.add(atom)
        return self._users[atom]

    def only_user(self, var: Var, primitive: str) -> Equation | None:
        """The equation with this primitive that uses `var`, if nothing else does."""
        users = self.all_users(var, 1)
        return users[0] if users and name_of(users[0]) == primitive else None

    def all_users(self, var: Var, count: int) -> Sequence[Equation]:
        """The equations that use `var`, if there are exactly `count` and `var` is not returned."""
        users = self._users[var]
        return users if len(users) == count and var not in self._returned else ()

    def constant(self, atom: Atom, depth: int = 2) -> Any:
        """The scalar that every element of `atom` equals, or None if it is not known."""
        while eqn := self.maker(atom, "broadcast_in_dim", "pvary", "reshape", "copy"):
            atom = eqn.invars[0]
        if isinstance(atom, Literal):
            return atom.val if np.ndim(atom.val) == 0 else None
        eqn = self.maker(atom, "mul", "convert_element_type") if depth else None
        numbers = [self.constant(x, depth - 1) for x in eqn.invars] if eqn else []
        others = [x for x in numbers if x is None or x != 1]
        # Only these come through a product with 1, or a conversion, unchanged in every dtype.
        exact = (0, np.inf, -np.inf) if atom.aval.dtype in _WITH_INFINITY else (0,)
        return others[0] if len(others) == 1 and others[0] in exact else None

    def is_fixed(self, atom: Atom) -> bool:
        """Whether `atom` depends only on literals."""
        return isinstance(atom, Literal) or atom in self._fixed

    def is_stored(self, atom: Atom) -> bool:
        """Whether `atom` is made outside this jaxpr, or by an equation that nothing fuses with."""
        while eqn := self.maker(atom, "reshape", "squeeze", "broadcast_in_dim"):
            atom = eqn.invars[0]
        eqn = self.maker(atom)
        return eqn is None or name_of(eqn) in _UNFUSED

    def comes_from_memory(self, atom: Atom) -> bool:
        """Whether a kernel could read `atom` without breaking an XLA fusion."""
        while eqn := self.maker(atom, "reshape", "squeeze"):
            atom = eqn.invars[0]
        eqn = self.maker(atom)
        return self.scope.outermost if eqn is None else name_of(eqn) in _UNFUSED

    def goes_to_memory(self, var: Var) -> bool:
        """Whether a kernel could write `var` without breaking an XLA fusion."""
        is_returned = self.scope.outermost and var in self._returned
        return is_returned or any(name_of(eqn) in _UNFUSED for eqn in self._users[var])
