"""Finds dtype conversions that a rewrite can drop, since jaxops accumulates in float32 or wider."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._math.dtypes import working_dtype

FLOATS = tuple(map(np.dtype, (np.float16, jnp.bfloat16, np.float32, np.float64)))
INEXACT = (*FLOATS, np.dtype(np.complex64), np.dtype(np.complex128))
_OPERANDS: dict[Any, Any] = {
    lax.DotAlgorithmPreset.DEFAULT: np.float64,
    lax.DotAlgorithmPreset.F16_F16_F32: np.float16,
    lax.DotAlgorithmPreset.BF16_BF16_F32: jnp.bfloat16,
    lax.DotAlgorithmPreset.F32_F32_F32: np.float32,
}
"""The widest operand dtype that each dot algorithm takes without rounding.

An algorithm that accumulates in float64 is not listed, since a fused sum of float32 would lose
those digits.
"""


def dtypes_of(conversion: Equation) -> tuple[Any, Any]:
    return conversion.invars[0].aval.dtype, conversion.outvars[0].aval.dtype


def holds(new: Any, old: Any) -> bool:
    """Whether every float of the dtype `old` is also one of `new`."""
    a, b = jnp.finfo(new), jnp.finfo(old)
    return bool(a.nmant >= b.nmant and a.maxexp >= b.maxexp)


def rounds_product(eqn: Equation) -> bool:
    """Whether a `mul` or a `dot_general` asks for products that are narrower than its operands."""
    return not all(holds(eqn.outvars[0].aval.dtype, x.aval.dtype) for x in eqn.invars)


def rounds_operands(eqn: Equation, *dtypes: Any) -> bool:
    """Whether a `dot_general` names an algorithm that may round its operands or `dtypes`."""
    algorithm = eqn.params.get("precision")
    if not isinstance(algorithm, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return False
    dtype = _OPERANDS.get(algorithm)
    dtypes = *dtypes, *(x.aval.dtype for x in eqn.invars)
    return dtype is None or not all(holds(dtype, own) for own in dtypes)


def _is_widening(old: Any, new: Any) -> bool:
    return old in FLOATS and new in (old, working_dtype(old))


def before_widening(atom: Atom, graph: Graph) -> Atom:
    """The 16-bit array that `atom` is an exact copy of, or else `atom`."""
    while (eqn := graph.maker(atom, "convert_element_type")) and _is_widening(*dtypes_of(eqn)):
        atom = eqn.invars[0]
    return atom


def with_rounding(eqn: Equation, graph: Graph) -> list[Equation]:
    """`eqn`, and the equation that rounds its result to 16 bits if that is its only use."""
    user = graph.only_user(eqn.outvars[0], "convert_element_type")
    return [eqn, user] if user and _is_widening(*dtypes_of(user)[::-1]) else [eqn]
