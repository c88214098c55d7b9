"""The op `phasor`: a unit complex number whose phase is an exact product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._core.elementwise import define_elementwise, taylor_terms
from jaxops._core.op import Call, Request, jitted, op
from jaxops._core.operands import align_ranks, convert, inexact_type
from jaxops._core.primitive import bind, is_zero
from jaxops._core.target import Target
from jaxops._math.dtypes import working_dtype
from jaxops._math.turns import sincos_of_product, total
from jaxops._ops.phase.factors import as_planned, keep_bits, parts_of
from jaxops._ops.phase.pin import pin
from jaxops._ops.phase.split import Split


@op("x", "freq", conform=functools.partial(as_planned, "phasor"))
def phasor(x: ArrayLike | Split, freq: ArrayLike | Split) -> Call[Array]:
    """Computes ``exp(2j*pi*x*freq)`` without rounding the product ``x*freq`` first.

    Use it when the phase spans many cycles, as with long signals or large positions. The product is
    reduced modulo one cycle before any rounding, so the phase error does not grow with `x`. An
    int32 operand is used exactly. A NumPy float64 or a Python float keeps 48 significant bits even
    with x64 off. If such a value must first be an argument of `jit`, `grad` or `vmap`, call `split`
    on it beforehand.

    Derivatives are evaluated at the exact phase, but otherwise have only the result's precision.
    For complex64 they are computed in float32, and so are the sums in a gradient.

    Args:
        x: a position or a time, as real numbers or a `Split`.
        freq: the frequency in cycles per unit of `x`, as real numbers or a `Split`. It broadcasts
            with `x`.

    Returns:
        complex64, or complex128 where JAX would promote the operands to float64.

    Examples:
        >>> print(phasor(jnp.int32(2_000_000_001), 0.25).imag)
        1.0
    """
    return Call(_phasor, (keep_bits("phasor", "x", x), keep_bits("phasor", "freq", freq)))


@jitted
def _phasor(_: Request, x: Array | Split, freq: Array | Split) -> Array:
    parts = [*parts_of("phasor", "x", x), *parts_of("phasor", "freq", freq)]
    with jax.numpy_dtype_promotion("standard"):
        common, weak_type = inexact_type(*parts)
    dtype = working_dtype(common)
    x_parts = len(jax.tree.leaves(x))
    value = bind(phasor_p, *align_ranks("phasor", parts), x_parts=x_parts, dtype=dtype)
    return convert(value, value.dtype, weak_type)


def _xla(target: Target, *parts: Array, x_parts: int, dtype: np.dtype) -> Array:
    in_float64 = target.platform == "cpu" and target.x64
    x, freq = parts[:x_parts], parts[x_parts:]
    sin, cos = sincos_of_product(x, freq, dtype, target.multiply, in_float64)
    return lax.complex(cos, sin)


def _radians(turns: Array) -> Array:
    """``2π * turns``, pinned so that XLA cannot fold 2π into a constant factor and overflow."""
    return pin(turns) * (2 * np.pi)


def _definition(*parts: Array, x_parts: int, dtype: np.dtype) -> Array:
    """`phasor` up to a constant factor: the phase is relative to its value at the primals."""
    x, freq = total(parts[:x_parts], dtype), total(parts[x_parts:], dtype)
    x0, freq0 = lax.stop_gradient(x), lax.stop_gradient(freq)
    turns = (x - x0) * freq + x0 * (freq - freq0)  # The product itself could overflow.
    change = convert(_radians(turns), dtype, weak_type=False)
    return lax.complex(lax.cos(change), lax.sin(change))


def _jvp(primitive: Primitive, parts: Any, tangents: Any, *, x_parts: int, dtype: np.dtype) -> Any:
    value = primitive.bind(*parts, x_parts=x_parts, dtype=dtype)
    sides = slice(x_parts), slice(x_parts, None)
    terms = []
    for side, other in zip(sides, reversed(sides)):
        if live := [jnp.asarray(t) for t in tangents[side] if not is_zero(t)]:
            rate = total([jnp.asarray(part) for part in parts[other]], dtype)
            terms.append(total(live, dtype) * rate)
    # Multiply by sin and cos before 2π, in forward and in reverse mode. A huge rate times 2π could
    # overflow, and a zero sin or cos would then give NaN.
    turns = pin(functools.reduce(jnp.add, terms))
    return value, lax.complex(_radians(turns * -lax.imag(value)), _radians(turns * lax.real(value)))


def _taylor(primitive: Primitive, parts: Any, series: Any, **params: Any) -> Any:
    value = primitive.bind(*parts, **params)
    return value, [value * term for term in taylor_terms(_definition, parts, series, **params)]


phasor_p = define_elementwise(
    "phasor", op="phasor", definition=_definition, xla=_xla, jvp=_jvp, taylor=_taylor
)
