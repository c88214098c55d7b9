"""Patterns that turn forms of ``exp(1j * t)`` into `polar`, and ``abs(z) ** 2`` into `abs2`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Leave, Replacement, Rewrite
from jaxops._ops.phase.polar import polar
from jaxops._ops.phase.to_polar import abs2

_REASON = "one range reduction then serves sin and cos, at any angle"
_DEPTH = 12
"""How many equations a proof may follow backwards. This keeps the walk linear."""
_SAME_VALUES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "pvary", "slice", "copy"}
_LINEAR = _SAME_VALUES | {"convert_element_type", "neg", "conj", "reduce_sum", "cumsum"}
_ARITHMETIC = _LINEAR | {"add", "sub", "mul", "div", "complex", "real", "imag"}
_REAL, _IMAGINARY = frozenset({0}), frozenset({1})


def _parts(atom: Atom, graph: Graph, depth: int, known: dict[Any, Any]) -> frozenset[int]:
    """Which of the real part, 0, and the imaginary part, 1, may be anything but zero or NaN."""
    if isinstance(atom, Literal):
        return frozenset(k for k, part in enumerate((np.real, np.imag)) if np.any(part(atom.val)))
    if atom in graph.scope.imaginary:
        return _IMAGINARY
    if atom in known:
        return known[atom]
    parts = _REAL | _IMAGINARY if atom.aval.dtype.kind == "c" else _REAL
    eqn = graph.maker(atom, *_ARITHMETIC, "dot_general")
    if eqn and depth:
        name, (a, *rest) = (
            name_of(eqn),
            (_parts(x, graph, depth - 1, known) for x in eqn.invars),
        )
        if name in ("mul", "div", "dot_general"):
            # A quotient by zero is not zero.
            parts &= {i ^ k for i in a for k in rest[0]} if rest[0] or name != "div" else parts
        elif name == "complex":
            parts = a | (_IMAGINARY if rest[0] else frozenset())
        elif name in ("real", "imag"):
            parts = _REAL if int(name == "imag") in a else frozenset()
        else:
            parts &= a.union(*rest)
    known[atom] = parts
    return parts


def _unit(_: None, z: Array) -> Array:
    return polar(1 + lax.real(z), lax.imag(z))  # The real part is 0, or a NaN to propagate.


def exponential(eqn: Equation, graph: Graph) -> Rewrite | Leave | None:
    """``exp(1j * t)``"""
    [z], pattern = eqn.invars, "complex exponential"
    if z.aval.dtype.kind != "c" or eqn.params["accuracy"]:
        return None
    if _parts(z, graph, _DEPTH, {}) >= _REAL:
        return Leave(pattern, "its argument may have a real part, and would overflow differently")
    return Rewrite(pattern, "polar", _REASON, [Replacement(eqn, _unit, None, [z])])


def _waves(atom: Atom, graph: Graph, name: str, depth: int = 6) -> Iterator[Equation]:
    """The `sin` or `cos` equations from which `atom` follows by a few arithmetic steps."""
    eqn = graph.maker(atom, name, *_ARITHMETIC)
    if eqn and name_of(eqn) == name:
        if atom.aval.dtype in (np.float32, np.float64) and not eqn.params["accuracy"]:
            yield eqn
    elif eqn and depth:
        for operand in eqn.invars:
            yield from _waves(operand, graph, name, depth - 1)


def _are_equal(a: Atom, b: Atom, graph: Graph, depth: int = 4) -> bool:
    """Whether two arrays are the same variable, or are computed by the same arithmetic."""
    if isinstance(a, Literal) and isinstance(b, Literal):
        return a.aval == b.aval and np.asarray(a.val).tobytes() == np.asarray(b.val).tobytes()
    first, second = (graph.maker(x, *_ARITHMETIC) for x in (a, b))
    if a is b or not (first and second and depth):
        return a is b
    is_same_step = (first.primitive, first.params) == (second.primitive, second.params)
    pairs = zip(first.invars, second.invars)
    return is_same_step and all(_are_equal(x, y, graph, depth - 1) for x, y in pairs)


def _wave(name: str, angle: Array) -> Array:
    return (lax.imag if name == "sin" else lax.real)(polar(1.0, angle))


def from_parts(eqn: Equation, graph: Graph) -> Rewrite | None:
    """``complex(r * cos(t), r * sin(t))``

    Each sine and cosine of the angle becomes a part of ``polar(1, t)``, which XLA computes once.
    That includes the sines and cosines in a gradient.
    """
    for real, imag in eqn.invars, eqn.invars[::-1]:
        for cos in _waves(real, graph, "cos"):
            for sin in _waves(imag, graph, "sin"):
                if _are_equal(cos.invars[0], sin.invars[0], graph):
                    others = [
                        user
                        for wave in (cos, sin)
                        for user in graph.claim_users(wave.invars[0])
                        if name_of(user) in ("sin", "cos") and not user.params["accuracy"]
                    ]
                    replacements = [
                        Replacement(wave, _wave, name_of(wave), wave.invars)
                        for wave in (cos, sin, *others)
                    ]
                    return Rewrite("sin and cos", "polar", _REASON, replacements)
    return None


def from_sum(eqn: Equation, graph: Graph) -> Rewrite | None:
    """``cos(t) + 1j * sin(t)``"""
    return from_parts(eqn, graph) if eqn.outvars[0].aval.dtype.kind == "c" else None


def _abs2(_: None, z: Array) -> Array:
    return abs2(z)


def squared_length(eqn: Equation, graph: Graph) -> Rewrite | None:
    """``abs(z) ** 2``"""
    (x, *others), name = eqn.invars, name_of(eqn)
    length = graph.maker(x, "abs")
    if length is None or length.invars[0].aval.dtype.kind != "c" or x.aval != eqn.outvars[0].aval:
        return None
    exponents = {"square": 2, "integer_pow": eqn.params.get("y")}
    if name == "mul":
        other = graph.maker(others[0], "abs")
        is_square = other is not None and other.invars[0] is length.invars[0]
    else:
        is_square = (graph.constant(others[0]) if others else exponents[name]) == 2
    if not is_square:
        return None
    reason = "it then needs no square root, and its Hessian at zero is right"
    return Rewrite("squared length", "abs2", reason, [Replacement(eqn, _abs2, None, length.invars)])
