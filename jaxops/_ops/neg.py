"""Elementwise negation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._core.elementwise import define_elementwise
from jaxops._core.op import Call, Implementation, Request, jitted, op
from jaxops._core.operands import check_dtype, operand
from jaxops._core.primitive import is_zero
from jaxops._core.target import Target
from jaxops._kernels import formulas


@op("x")
def neg(x: ArrayLike, *, implementation: Implementation = "auto") -> Call[Array]:
    """Computes ``-x``, like Samsung ONE's CLNegKernel. Zero changes sign, and integers wrap.

    Args:
        x: floats, complex numbers or integers.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.

    Examples:
        >>> neg(jnp.array([0.0, 1.5]))
        Array([-0. , -1.5], dtype=float32)
        >>> neg(jnp.array([3, -128], jnp.int8))
        Array([  -3, -128], dtype=int8)
    """
    return Call(_neg, (operand("neg", "x", x),), implementation)


@jitted
def _neg(request: Request, x: Array) -> Array:
    check_dtype("neg", "x", x, "float, complex or integer", jnp.number)
    return neg_p.bind(x, **request.route)


def _formula(target: Target, x: Any) -> Any:
    return jax.tree.map(lax.neg, x)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    return tuple(map(functools.partial(primitive.bind, **params), (*primals, *tangents)))


def _transpose(ct: Any, x: Any, **params: Any) -> list[Any]:
    return [None if is_zero(ct) else neg_p.bind(ct, **params)]


neg_p = define_elementwise(
    "neg",
    op="neg",
    definition=lambda x, **route: lax.neg(x),
    xla=_formula,
    kernels=formulas.kernels("neg", _formula, wins_on_gpu=formulas.alone_and_narrow),
    jvp=_jvp,
    transpose=_transpose,
)
