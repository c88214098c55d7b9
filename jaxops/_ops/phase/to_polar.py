"""to_polar and abs2.

The derivatives of to_polar use a second primitive, ``direction``, which returns the cos and sin of
the angle, and ``1/abs``. The derivatives of ``direction`` are products of those three results. So
no derivative of any order computes a higher power of `abs` than its result needs, and every
derivative is 0 at the origin.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._core.elementwise import define_elementwise, taylor_terms
from jaxops._core.op import Call, Request, jitted, op
from jaxops._core.operands import check_dtype, convert, operand, promote_inexact
from jaxops._core.target import Target
from jaxops._math import arctan
from jaxops._math.dtypes import working_dtype


@op("z")
def to_polar(z: ArrayLike) -> Call[tuple[Array, Array]]:
    """Returns ``(abs, angle)`` of `z`: the inverse of `polar`, with derivatives that stay finite.

    Use it in place of `jax.numpy.abs` and `jax.numpy.angle` when you differentiate through values
    that may be zero, tiny or huge. It adds no epsilon, and no intermediate value overflows
    needlessly. The derivatives are correct wherever the dtype can represent them. At ``z = 0`` they
    are 0, whereas the derivative of `jax.numpy.angle` is NaN. At an infinite `z` they are the
    limits along the ray at the returned angle.

    Args:
        z: complex numbers. A real `z` is converted to the complex dtype that `polar` would return
            for it.

    Returns:
        The magnitude, and the angle in ``[-π, π]``, with signed zeros as in `numpy.angle`.

    Examples:
        >>> print(*to_polar(3 + 4j))
        5.0 0.9272952
        >>> print(jax.grad(lambda z: to_polar(z)[1])(0j) == 0)
        True
    """
    return Call(_to_polar, (operand("to_polar", "z", z),))


def _number(op: str, z: Array) -> Array:
    check_dtype(op, "z", z, "complex, float, integer or bool", jnp.number, jnp.bool_)
    return promote_inexact(z)[0]


@jitted
def _to_polar(_: Request, z: Array) -> tuple[Array, Array]:
    z = _number("to_polar", z)
    if z.dtype.kind != "c":
        z = convert(z, working_dtype(z.dtype), jax.typeof(z).weak_type)
        z = lax.complex(z, jnp.zeros_like(z))
    length, angle = to_polar_p.bind(z)
    return length, angle


@op("z")
def abs2(z: ArrayLike) -> Call[Array]:
    """The squared magnitude, ``z.real**2 + z.imag**2``.

    Use it in place of ``jnp.abs(z)**2``, for which JAX gives a wrong Hessian at 0.

    Examples:
        >>> print(abs2(3 + 4j))
        25.0
    """
    return Call(_abs2, (operand("abs2", "z", z),))


@jitted
def _abs2(_: Request, z: Array) -> Array:
    z = _number("abs2", z)
    return lax.real(z) ** 2 + lax.imag(z) ** 2 if z.dtype.kind == "c" else z**2


def _changes(z: Array, dz: Array) -> tuple[list[Array], Array, Array]:
    """The results of ``direction`` for `z`, and the tangents of its magnitude and its angle."""
    cos, sin, inverse = direction = direction_p.bind(z)
    dx, dy = lax.real(dz), lax.imag(dz)
    return direction, cos * dx + sin * dy, (cos * inverse) * dy - (sin * inverse) * dx


def _to_polar_jvp(primitive: Primitive, primals: Any, tangents: Any) -> tuple[Any, Any]:
    _, d_length, d_angle = _changes(*primals, *tangents)
    return primitive.bind(*primals), [d_length, d_angle]


def _direction_jvp(primitive: Primitive, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (cos, sin, inverse), d_length, d_angle = _changes(*primals, *tangents)
    return [cos, sin, inverse], [-sin * d_angle, cos * d_angle, -inverse * (inverse * d_length)]


def _near_one(z: Array) -> tuple[Array, Array, Array, Array]:
    """Scales `z` to a magnitude near 1. Returns its real and imaginary parts, the scale and a mask.

    Zero and infinite values are replaced by the constant 1. The mask is 0 for them, and 1
    elsewhere.
    """
    x, y = lax.real(z), lax.imag(z)
    x0, y0 = lax.stop_gradient(x), lax.stop_gradient(y)
    down = lax.stop_gradient(arctan.scales(x0, y0)[0])
    flat = ((x0 == 0) & (y0 == 0)) | arctan.is_infinite(x0, y0)
    one, zero = jnp.ones_like(x), jnp.zeros_like(x)
    down = convert(down, x.dtype, jax.typeof(x).weak_type)
    x, y = lax.select(flat, one, x * down), lax.select(flat, zero, y * down)
    return x, y, down, lax.select(flat, zero, one)


def _define_to_polar(z: Array) -> list[Array]:
    x, y, down, elsewhere = _near_one(z)
    return [elsewhere * lax.sqrt(x * x + y * y) / down, _angle(x, y)]


def _angle(x: Array, y: Array) -> Array:
    """The angle up to a constant, rotated so that jet's rule for atan2 does not divide by x = 0."""
    x0, y0 = lax.stop_gradient(x), lax.stop_gradient(y)
    return lax.atan2(x0 * y - y0 * x, x0 * x + y0 * y)


def _define_direction(z: Array) -> list[Array]:
    x, y, down, elsewhere = _near_one(z)
    inverse = elsewhere / lax.sqrt(x * x + y * y)
    return [x * inverse, y * inverse, inverse * down]


def _to_polar_taylor(primitive: Primitive, primals: Any, series: Any) -> tuple[Any, Any]:
    """At infinity the magnitude is linear in `z` but the definition is constant, so patch it."""
    z = jnp.asarray(*primals)
    of_length, of_angle = taylor_terms(_define_to_polar, primals, series)
    infinite = arctan.is_infinite(lax.real(z), lax.imag(z))
    of_length = [
        jnp.where(infinite, _changes(z, jnp.asarray(dz))[1], term)
        for dz, term in zip(*series, of_length)
    ]
    return primitive.bind(z), [of_length, of_angle]


def _to_polar_xla(target: Target, z: Array) -> list[Array]:
    return [part(lax.real(z), lax.imag(z)) for part in (arctan.length, arctan.angle)]


to_polar_p = define_elementwise(
    "to_polar",
    op="to_polar",
    definition=_define_to_polar,
    xla=_to_polar_xla,
    jvp=_to_polar_jvp,
    taylor=_to_polar_taylor,
    multiple_results=True,
)
direction_p = define_elementwise(
    "direction",
    op="to_polar",
    definition=_define_direction,
    xla=lambda target, z: arctan.direction(lax.real(z), lax.imag(z)),
    jvp=_direction_jvp,
    multiple_results=True,
)
