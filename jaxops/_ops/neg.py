"""neg."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._elementwise import define_elementwise
from jaxops._kernels import formulas
from jaxops._operands import Call, Implementation, check_dtype, operand, route, traced
from jaxops._primitive import is_zero
from jaxops._routes import Target


def neg(x: ArrayLike, *, implementation: Implementation = "auto") -> Array:
    """``-x``, as Samsung ONE's CLNegKernel. Zero changes sign, and integers wrap.

    Args:
        x: floats, complex numbers or integers.
        implementation: "auto", "xla" or "pallas". The gradient takes the same route.

    Examples:
        >>> neg(jnp.array([0.0, 1.5]))
        Array([-0. , -1.5], dtype=float32)
        >>> neg(jnp.array([3, -128], jnp.int8))
        Array([  -3, -128], dtype=int8)
    """
    return prepare(x, implementation=implementation).run()


def prepare(x: Any, *, implementation: str = "auto") -> Call:
    return Call(_neg, route("neg", implementation), (operand("neg", "x", x),))


@traced
def _neg(implementation: str, x: Array) -> Array:
    check_dtype("neg", "x", x, "float, complex or integer", jnp.number)
    return neg_p.bind(x, implementation=implementation)


def _formula(target: Target, x: Any) -> Any:
    return jax.tree.map(lax.neg, x)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    return tuple(map(functools.partial(primitive.bind, **params), (*primals, *tangents)))


def _transpose(ct: Any, x: Any, **params: Any) -> list[Any]:
    return [None if is_zero(ct) else neg_p.bind(ct, **params)]


neg_p = define_elementwise(
    "neg",
    definition=lambda x, implementation: lax.neg(x),
    xla=_formula,
    kernels=formulas.kernels("neg", _formula, formulas.alone_in_halves),
    jvp=_jvp,
    transpose=_transpose,
)
