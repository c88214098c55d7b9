"""Tracks purely imaginary NumPy constants, such as ``1j * array``, into inner jaxprs.

The pattern for ``exp(1j * t)`` needs them to prove that its argument has no real part.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jaxops._accelerate.graph import Equation
from jaxops._accelerate.primitives import name_of


def imaginary_constants(closed: Any) -> frozenset[Var]:
    """The variables of a jaxpr's own constants whose real part is zero."""
    pairs = zip(getattr(closed, "jaxpr", closed).constvars, getattr(closed, "consts", ()))
    return frozenset(
        var
        for var, value in pairs
        if not isinstance(value, jax.Array)
        and getattr(var.aval, "dtype", None) in (np.complex64, np.complex128)
        and not np.asarray(value).real.any()
    )


def imaginary_inputs(eqn: Equation, known: frozenset[Var]) -> frozenset[Var]:
    """The inputs of a call's inner jaxpr that receive one of the `known` imaginary variables."""
    if not known or name_of(eqn) not in ("jit", "remat2", "scan"):
        return frozenset()
    inner = eqn.params["jaxpr"]
    inputs = getattr(inner, "jaxpr", inner)
    # A scan's carry changes from step to step, and has the type of one of its results.
    changing = [x.aval for x in inputs.outvars] if name_of(eqn) == "scan" else []
    return frozenset(
        own
        for own, given in zip(inputs.invars, eqn.invars)
        if isinstance(given, Var) and given in known and own.aval not in changing
    )
