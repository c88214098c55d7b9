"""Changes of precision that a jaxops sum makes needless, as it adds in float32 or wider anyway."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._accelerate.graph import Atom, Equation, Graph
from jaxops._math.dtypes import working_dtype

FLOATS = tuple(map(np.dtype, (np.float16, jnp.bfloat16, np.float32, np.float64)))


def dtypes_of(conversion: Equation) -> tuple[Any, Any]:
    return conversion.invars[0].aval.dtype, conversion.outvars[0].aval.dtype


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
