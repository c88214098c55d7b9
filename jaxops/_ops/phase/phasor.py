"""phasor."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._core.elementwise import define_elementwise, taylor_terms
from jaxops._core.op import Call, Request, jitted, op
from jaxops._core.operands import align_ranks, check_real, convert, inexact_type, operand
from jaxops._core.primitive import bind, is_zero
from jaxops._core.target import Target
from jaxops._math.dtypes import working_dtype
from jaxops._math.turns import sincos_of_product, total
from jaxops._ops.phase.pin import pin
from jaxops._ops.phase.split import Split, check_not_narrowed, split_on_host


def _conform(arguments: Mapping[str, Any], operands: tuple, planned: tuple) -> tuple:
    """Integers from the host are split only if they need it, or if the planned ones did."""
    return tuple(
        split_on_host("phasor", "an operand", x)
        if isinstance(form, Split) and isinstance(x, int | np.ndarray | np.generic)
        else x
        for x, form in zip(operands, planned)
    )


@op("x", "freq", conform=_conform, from_float64_spec=lambda spec: Split(spec, spec))
def phasor(x: ArrayLike | Split, freq: ArrayLike | Split) -> Call[Array]:
    """``exp(2j*pi*x*freq)``, with the product taken exactly.

    The whole cycles of the product are dropped in integer arithmetic, so the phase does not decay
    as `x` grows. An int32 is taken exactly. A NumPy float64 or a Python float keeps 48 bits even
    with x64 off; pass it through `split` if it must first enter a jitted function.

    Args:
        x: a position or a time: real numbers, or a `split` of them.
        freq: cycles for each unit of `x`, in the same forms. It broadcasts with `x`.

    Returns:
        complex64, or complex128 where JAX would promote the operands to float64.

    Examples:
        >>> print(phasor(jnp.int32(2_000_000_001), 0.25).imag)
        1.0
    """
    return Call(_phasor, (_keep_bits("x", x), _keep_bits("freq", freq)))


def _keep_bits(name: str, value: Any) -> Any:
    """An operand in a form that JAX will not round."""
    if isinstance(value, Split):
        check_not_narrowed("phasor", name, value)
        return Split(*(operand("phasor", name, part) for part in (value.high, value.low)))
    value = operand("phasor", name, value)
    if isinstance(value, int) and jax.enable_x64.value and not -(2**63) <= value < 2**63:
        raise ValueError(f"phasor: a Python integer in {name} must fit int64; got {value}.")
    if isinstance(value, Array | jax.ShapeDtypeStruct) or jax.enable_x64.value:
        return value
    host = np.asarray(value)
    if host.dtype.itemsize < 8 or host.dtype.kind == "c":
        return value
    if host.dtype.kind == "f":
        pair = split_on_host("phasor", name, value)
        return jax.tree.map(float, pair) if type(value) is float else pair  # A scalar stays weak.
    if host.size == 0 or -(2**31) <= host.min() <= host.max() < 2**31:
        return value if isinstance(value, int) else host.astype(np.int32)
    if not -(2**48) <= host.min() <= host.max() <= 2**48:
        raise ValueError(
            f"phasor: integers in {name} must be at most 2**48 in size to be taken exactly; got "
            f"some in [{host.min()}, {host.max()}]. Set jax_enable_x64 to use 64-bit integers."
        )
    return split_on_host("phasor", name, value)


@jitted
def _phasor(_: Request, x: Array | Split, freq: Array | Split) -> Array:
    parts = []
    for name, value in ("x", x), ("freq", freq):
        for part in jax.tree.leaves(value):
            check_real("phasor", name, part)
            narrow = part.dtype.itemsize < 4 and not jnp.issubdtype(part.dtype, jnp.floating)
            parts.append(part.astype(np.int32) if narrow else part)
    with jax.numpy_dtype_promotion("standard"):
        common, weak_type = inexact_type(*parts)
    dtype = working_dtype(common)
    x_parts = len(jax.tree.leaves(x))
    value = bind(phasor_p, *align_ranks("phasor", parts), x_parts=x_parts, dtype=dtype)
    return convert(value, value.dtype, weak_type)


def _xla(target: Target, *parts: Array, x_parts: int, dtype: np.dtype) -> Array:
    sin, cos = sincos_of_product(parts[:x_parts], parts[x_parts:], dtype, target.multiply)
    return lax.complex(cos, sin)


def _radians(turns: Array) -> Array:
    """``2π * turns``. XLA would multiply a constant factor of `turns` by 2π first, and overflow."""
    return pin(turns) * (2 * np.pi)


def _definition(*parts: Array, x_parts: int, dtype: np.dtype) -> Array:
    """phasor up to a constant factor: the phase is measured from its present value."""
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
    # In forward and in reverse mode, a zero sin or cos is applied before 2π meets a huge rate.
    turns = pin(functools.reduce(jnp.add, terms))
    return value, lax.complex(_radians(turns * -lax.imag(value)), _radians(turns * lax.real(value)))


def _taylor(primitive: Primitive, parts: Any, series: Any, **params: Any) -> Any:
    value = primitive.bind(*parts, **params)
    return value, [value * term for term in taylor_terms(_definition, parts, series, **params)]


phasor_p = define_elementwise(
    "phasor", op="phasor", definition=_definition, xla=_xla, jvp=_jvp, taylor=_taylor
)
