"""Checks the points and shapes of the grid ops, and converts points without rounding them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.interpreters import ad

from jaxops._core.operands import convert
from jaxops._core.shape import Shape
from jaxops._math.lattice import LONGEST_AXIS, MOST_CELLS
from jaxops._ops.indexing.options import checked_count
from jaxops._ops.phase.factors import parts_of
from jaxops._ops.phase.split import Split


def float_parts(op: str, name: str, points: Array | Split) -> list[Array]:
    """One or two arrays of one shape, in float32 or float64, that add up to the points."""
    parts = jnp.broadcast_arrays(*parts_of(op, name, points))
    is_integer = jnp.issubdtype(parts[0].dtype, jnp.integer)
    if is_integer and len(parts) == 1 and parts[0].dtype.itemsize == 4:
        parts = [parts[0] >> 8 << 8, parts[0] & 255]
    elif is_integer and len(parts) == 1:
        parts = [parts[0] >> 16 << 16, parts[0] & 0xFFFF]
    dtype = np.float64 if any(part.dtype.itemsize == 8 for part in parts) else np.float32
    return [convert(part, dtype, weak_type=False) for part in parts]


def check_linear(op: str, parts: Sequence[Any]) -> None:
    """Raises TypeError if a transpose is asked for in the points."""
    if any(map(ad.is_undefined_primal, parts)):
        raise TypeError(f"{op}: cannot transpose in the points, in which it is not linear.")


def check_size(op: str, what: str, shape: Sequence[Any]) -> None:
    """Raises ValueError if a grid of this shape is too large for int32 indices."""
    known = [size for size in shape if not export.is_symbolic_dim(size)]
    if max(known, default=0) > LONGEST_AXIS or np.prod(known, dtype=object) > MOST_CELLS:
        raise ValueError(
            f"{op}: {what} may have up to 2**30 cells along an axis, and fewer than 2**31 in all; "
            f"got the shape {tuple(shape)}."
        )


def checked_shape(op: str, name: str, shape: Any) -> tuple:
    """Checks a shape from the caller. A single integer means a 1-D shape."""
    is_listed = isinstance(shape, Sequence | Shape) or getattr(shape, "ndim", 0) > 0
    return tuple(
        checked_count(op, f"each length in {name}", n) for n in (shape if is_listed else [shape])
    )
