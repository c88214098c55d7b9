"""phasor, and the pairs of floats that carry a float64 into it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._elementwise import define_elementwise, taylor_terms
from jaxops._math.indexing import accumulator
from jaxops._math.turns import sincos_of_product, total
from jaxops._operands import Call, align_ranks, check_real, convert, inexact_type, operand, traced
from jaxops._primitive import bind, is_zero
from jaxops._routes import Target


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A number as the sum of two float32 arrays, which hold 48 bits of it. `split` makes one.

    Attributes:
        high: the number, rounded.
        low: what that rounding lost.
    """

    high: Array
    low: Array


def split(a: ArrayLike | Split) -> Split:
    """`a` as a high and a low float32: a pytree that `phasor` takes as either operand.

    With x64 off, JAX rounds a float64 argument of a jitted function to float32. Split it first,
    outside the function, and its extra bits survive.

    Examples:
        >>> pair = split(0.1)
        >>> print(pair.high, pair.low)
        0.1 -1.4901161e-09
    """
    if isinstance(a, Split):
        return a
    a = operand("split", "a", a)
    if isinstance(a, Array):
        return _split(None, a)
    return jax.tree.map(jnp.asarray, _split_on_host("split", "a", a))


def _split_on_host(op: str, name: str, a: Any) -> Split:
    if isinstance(a, int) and a.bit_length() > 128:
        raise ValueError(f"{op}: {name} must be within float32's range; got {a.bit_length()} bits.")
    a = np.asarray(a, np.float64 if isinstance(a, int) else None)
    check_real(op, name, a)
    a = a.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        high = a.astype(np.float32)
        low = np.where(np.isfinite(high), a - high, 0).astype(np.float32)
    if np.any(np.isinf(high) & np.isfinite(a)):
        largest = np.abs(a[np.isfinite(a)]).max()
        raise ValueError(f"{op}: {name} must be within float32's range; got {largest:g}.")
    return Split(high, low)  # type: ignore[arg-type]


@traced
def _split(_: None, a: Array) -> Split:
    check_real("split", "a", a)
    if jnp.issubdtype(a.dtype, jnp.integer) and a.dtype.itemsize == 4:
        low = jnp.where((a > 2**24) | (a < (-(2**24) if a.dtype.kind == "i" else 0)), a & 255, 0)
        return Split((a - low).astype(np.float32), low.astype(np.float32))
    if a.dtype.itemsize < 8:
        return Split(a.astype(np.float32), jnp.zeros_like(a, np.float32))
    a = a.astype(np.float64)
    high = lax.reduce_precision(a, 8, 23)  # XLA may skip a conversion to float32 and back.
    low = jnp.where(jnp.isfinite(high), a - high, 0)
    return Split(high.astype(np.float32), lax.stop_gradient(low).astype(np.float32))


def phasor(x: ArrayLike | Split, freq: ArrayLike | Split) -> Array:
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
    return prepare(x, freq).run()


def prepare(x: Any, freq: Any) -> Call:
    return Call(_phasor, None, (_keep_bits("x", x), _keep_bits("freq", freq)))


def _keep_bits(name: str, value: Any) -> Any:
    """An operand in a form that JAX will not round."""
    if isinstance(value, Split):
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
        pair = _split_on_host("phasor", name, value)
        return jax.tree.map(float, pair) if type(value) is float else pair  # A scalar stays weak.
    if host.size == 0 or -(2**31) <= host.min() <= host.max() < 2**31:
        return value if isinstance(value, int) else host.astype(np.int32)
    if not -(2**48) <= host.min() <= host.max() <= 2**48:
        raise ValueError(
            f"phasor: integers in {name} must be at most 2**48 in size to be taken exactly; got "
            f"some in [{host.min()}, {host.max()}]. Set jax_enable_x64 to use 64-bit integers."
        )
    return _split_on_host("phasor", name, value)


@traced
def _phasor(_: None, x: Array | Split, freq: Array | Split) -> Array:
    parts = []
    for name, value in ("x", x), ("freq", freq):
        for part in jax.tree.leaves(value):
            check_real("phasor", name, part)
            narrow = part.dtype.itemsize < 4 and not jnp.issubdtype(part.dtype, jnp.floating)
            parts.append(part.astype(np.int32) if narrow else part)
    with jax.numpy_dtype_promotion("standard"):
        common, weak_type = inexact_type(*parts)
    dtype = accumulator(common)
    x_parts = len(jax.tree.leaves(x))
    value = bind(phasor_p, *align_ranks("phasor", parts), x_parts=x_parts, dtype=dtype)
    return convert(value, value.dtype, weak_type)


def _xla(target: Target, *parts: Array, x_parts: int, dtype: np.dtype) -> Array:
    sin, cos = sincos_of_product(parts[:x_parts], parts[x_parts:], dtype, target.multiply)
    return lax.complex(cos, sin)


def _definition(*parts: Array, x_parts: int, dtype: np.dtype) -> Array:
    """phasor up to a constant factor: the phase is measured from its present value."""
    phase = 2 * np.pi * total(parts[:x_parts], dtype) * total(parts[x_parts:], dtype)
    change = convert(phase - lax.stop_gradient(phase), dtype, weak_type=False)
    return lax.complex(lax.cos(change), lax.sin(change))


def _jvp(primitive: Primitive, parts: Any, tangents: Any, *, x_parts: int, dtype: np.dtype) -> Any:
    value = primitive.bind(*parts, x_parts=x_parts, dtype=dtype)
    sides = slice(x_parts), slice(x_parts, None)
    terms = []
    for side, other in zip(sides, reversed(sides)):
        if live := [jnp.asarray(t) for t in tangents[side] if not is_zero(t)]:
            rate = total([jnp.asarray(part) for part in parts[other]], dtype) * (2 * np.pi)
            terms.append(total(live, dtype) * rate)
    change = functools.reduce(jnp.add, terms)
    return value, lax.complex(change * -lax.imag(value), change * lax.real(value))


def _taylor(primitive: Primitive, parts: Any, series: Any, **params: Any) -> Any:
    value = primitive.bind(*parts, **params)
    return value, [value * term for term in taylor_terms(_definition, parts, series, **params)]


phasor_p = define_elementwise("phasor", definition=_definition, xla=_xla, jvp=_jvp, taylor=_taylor)
