"""Pairs of floats, which carry a float64 into a program that has x64 off."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.operands import check_real, operand


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A number as the sum of two float32 arrays, which hold 48 bits of it. `split` makes one.

    Keep it out of a cast of a model to 16 bits. The ops refuse a Split that went through one.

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
        check_not_narrowed("split", "a", a)
        return a
    a = operand("split", "a", a)
    if isinstance(a, Array):
        return _split(a)
    return jax.tree.map(jnp.asarray, split_on_host("split", "a", a))


def check_not_narrowed(op: str, name: str, pair: Split) -> None:
    """Raises TypeError if a cast of a whole pytree, such as a model, has rounded the leaves."""
    for part in pair.high, pair.low:
        dtype = getattr(part, "dtype", None)
        if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
            raise TypeError(
                f"{op}: {name} is a Split whose leaves must stay float32; got {dtype}, which has "
                "lost most of its bits. Keep the Split out of the cast, for example with "
                "is_leaf=lambda x: isinstance(x, jaxops.Split) in jax.tree.map."
            )


def split_on_host(op: str, name: str, a: Any) -> Split:
    """`split` of a Python or NumPy value, with NumPy arrays as its leaves."""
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


@functools.partial(jax.jit, inline=True)
def _split(a: Array) -> Split:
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
