"""Passes the factors of a phase, such as a time and a frequency, into `jit` without rounding."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.operands import check_real, inexact_type, operand
from jaxops._ops.phase.split import Split, check_not_narrowed, split_on_host


def keep_bits(op: str, name: str, value: Any) -> Any:
    """A factor in a form that JAX will not round."""
    if isinstance(value, Split):
        check_not_narrowed(op, name, value)
        return Split(*(operand(op, name, part) for part in (value.high, value.low)))
    value = operand(op, name, value)
    if isinstance(value, int) and jax.enable_x64.value and not -(2**63) <= value < 2**63:
        raise ValueError(f"{op}: a Python integer in {name} must fit int64; got {value}.")
    if isinstance(value, jax.ShapeDtypeStruct) and not jax.enable_x64.value:
        narrow = value.update(dtype=np.float32)
        return Split(narrow, narrow) if value.dtype == np.float64 else value
    if isinstance(value, Array) or jax.enable_x64.value:
        return value
    host = np.asarray(value)
    if host.dtype.itemsize < 8 or host.dtype.kind == "c":
        return value
    if host.dtype.kind == "f":
        pair = split_on_host(op, name, value)
        return jax.tree.map(float, pair) if type(value) is float else pair  # A scalar stays weak.
    if host.size == 0 or -(2**31) <= host.min() <= host.max() < 2**31:
        return value if isinstance(value, int) else host.astype(np.int32)
    if not -(2**48) <= host.min() <= host.max() <= 2**48:
        raise ValueError(
            f"{op}: integers in {name} must be at most 2**48 in size to be taken exactly; got "
            f"some in [{host.min()}, {host.max()}]. Set jax_enable_x64 to use 64-bit integers."
        )
    return split_on_host(op, name, value)


def as_planned(op: str, _: Any, operands: Sequence[Any], planned: Sequence[Any]) -> tuple:
    """The `Op.conform` of phase factors: splits a host value if the plan expects a `Split`.

    The first phase splits host integers only if they overflow int32, so a call's may be unsplit.
    """
    return tuple(
        split_on_host(op, "an operand", x)
        if isinstance(form, Split) and isinstance(x, int | np.ndarray | np.generic)
        else x
        for x, form in zip(operands, planned)
    )


def parts_of(op: str, name: str, factor: Array | Split) -> list[Array]:
    """The arrays that add up to a factor: floats, or integers of 32 bits or more."""
    parts = []
    for part in jax.tree.leaves(factor):
        check_real(op, name, part)
        narrow = part.dtype.itemsize < 4 and not jnp.issubdtype(part.dtype, jnp.floating)
        parts.append(part.astype(np.int32) if narrow else part)
    return parts


def promotable(x: Array) -> Array:
    """Casts dtypes of under 16 bits, few of which JAX promotes, to float32, which is exact."""
    narrow = jnp.issubdtype(x.dtype, jnp.number) and x.dtype.itemsize < 2
    return x.astype(np.float32) if narrow else x


def complex_dtype(*operands: Array) -> np.dtype:
    """The dtype of a Fourier sum: complex64, or complex128 if an operand promotes to it."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(inexact_type(*map(promotable, operands))[0], np.complex64)
