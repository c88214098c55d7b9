"""Index validation for all the ops. Each check takes the op's name for its error messages."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.experimental import checkify
from jax.typing import ArrayLike

from jaxops._core.operands import check_dtype, integers_as, operand
from jaxops._math.indexing import to_positions
from jaxops._ops.indexing.options import checked_count

Indices = ArrayLike | list | tuple | range


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def checked_indices(
    op: str,
    indices: Any,
    size: Any,
    axis: int = 0,
    mode: str = "fill",
    wrap_negative: bool = True,
    name: str = "indices",
    is_item: bool = False,
) -> Any:
    """Checked indices as a JAX array, a spec, or a NumPy array that JAX will not truncate."""
    if isinstance(indices, list | tuple | range):
        if not all(map(_is_integer, indices)):
            return _stack(
                op,
                [
                    checked_indices(op, i, size, axis, mode, wrap_negative, name, is_item=True)
                    for i in indices
                ],
                size,
                mode,
            )
        # As objects, since NumPy makes floats of some mixes of large integers.
        indices = np.array([int(i) for i in indices], dtype=object)
    elif _is_integer(indices) and isinstance(indices, int):
        indices = np.array(indices, dtype=object)
    else:
        indices = jnp.asarray(indices) if export.is_symbolic_dim(indices) else indices
        indices = operand(op, "each index" if is_item else name, indices)
        if not isinstance(indices, Array | jax.ShapeDtypeStruct):
            indices = np.asarray(indices)
        if getattr(indices.dtype, "kind", None) not in ("i", "u"):
            check_dtype(op, name, indices, "integers", jnp.integer)
    if mode == "raise":
        _check_range(op, indices, size, axis, wrap_negative)
    return _narrow(op, indices, size, mode) if isinstance(indices, np.ndarray) else indices


def conform_lists(*names: str) -> Callable[[Mapping[str, Any], tuple, tuple], tuple]:
    """The `Op.conform` for operands of these names: a list of indices takes the planned dtype."""

    def conform(arguments: Mapping[str, Any], operands: tuple, planned: tuple) -> tuple:
        return tuple(
            integers_as(x, form.dtype)
            if isinstance(x, np.ndarray)
            and x.dtype.kind == "i"
            and form is not None
            and not hasattr(arguments[name], "dtype")
            else x
            for name, x, form in zip(names, operands, planned, strict=True)
        )

    return conform


def known_values(x: Any) -> np.ndarray | None:
    """The values of an operand on the host, or None if they are not known while tracing."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return None
    return np.asarray(x) if not isinstance(x, Array) or x.is_fully_addressable else None


def checked_segments(op: str, ids: Any, num_segments: Any) -> tuple[Any, Any]:
    """Checked segment ids and the number of segments, by default one more than the largest id."""
    size = 0 if num_segments is None else checked_count(op, "num_segments", num_segments)
    checked = checked_indices(op, ids, size, wrap_negative=False, name="segment_ids")
    if num_segments is not None:
        return checked, size
    values = known_values(checked)
    if values is None:
        raise ValueError(
            f"{op}: pass num_segments when segment_ids are traced, as it sets the result's shape."
        )
    size = int(values.max(initial=0)) + 1 if np.any(values >= 0) else 0
    # `_narrow` clipped any larger ids to 2**31 - 1.
    if size >= 2**31 and values.dtype.itemsize < 8:
        raise ValueError(f"{op}: segment_ids must be below 2**31 - 1 unless jax_enable_x64 is set.")
    return checked, size


def _stack(op: str, items: list[Any], size: Any, mode: str) -> Any:
    """Stacks a list of indices. Plain promotion would wrap or round some mixes of dtypes."""
    if any(isinstance(item, jax.ShapeDtypeStruct) for item in items):
        raise TypeError(f"{op}: each index must be an array or an integer; got a spec in a list.")
    if len({item.shape for item in items}) > 1:
        raise ValueError(f"{op}: nested lists of indices must have equal lengths.")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))

    def signed(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item if item.dtype == dtype else _narrow(op, item.astype(object), size, mode)
        if item.dtype == f"u{dtype.itemsize}":
            item = to_positions(item, size, "fill" if mode == "raise" else mode)
        return item.astype(dtype)

    on_device = any(isinstance(item, Array) for item in items)
    return (jnp if on_device else np).stack([signed(item) for item in items])


def _check_range(op: str, indices: Any, size: Any, axis: int, wrap_negative: bool) -> None:
    # Indexing an empty axis is a shape error, which the primitive reports in every mode.
    if isinstance(indices, jax.ShapeDtypeStruct) or indices.size == 0 or size == 0:
        return
    # Check on the host where possible. A check on the device would compile, even in a plan's call.
    indices = indices if (values := known_values(indices)) is None else values
    message = f"{op}: index {{}} is out of range for axis {axis}, whose size is {{}}."
    if isinstance(indices, np.ndarray) and not export.is_symbolic_dim(size):
        if indices.dtype.kind not in "iuO":  # NumPy cannot compare sub-byte integers with any size.
            indices = indices.astype(np.int8)
        outside = indices[
            np.asarray((indices < (-size if wrap_negative else 0)) | (indices >= size))
        ]
        if outside.size:
            raise IndexError(message.format(outside[0], size))
        return
    if isinstance(indices, np.ndarray):
        indices = _narrow(op, indices, size, "fill")
    with jax.ensure_compile_time_eval():  # Constant indices stay constant inside jit.
        lowest, highest = jnp.min(indices), jnp.max(indices)
    if not isinstance(lowest, jax.core.Tracer) and not export.is_symbolic_dim(size):
        _check_range(
            op, np.array([int(lowest), int(highest)], dtype=object), size, axis, wrap_negative
        )
        return
    # Compare as unsigned, at a width that holds both. ~i is -i - 1.
    unsigned = jnp.result_type(f"u{max(indices.dtype.itemsize, 4)}")
    for index in lowest, highest:
        distance = jnp.where(index < 0, ~index, index).astype(unsigned)
        last = size - 1 if export.is_symbolic_dim(size) else min(size - 1, np.iinfo(unsigned).max)
        inside = (distance <= jnp.asarray(last, unsigned)) & (wrap_negative | (index >= 0))
        checkify.check(inside, message.format("{}", size), index)


def _narrow(op: str, indices: np.ndarray, size: Any, mode: str) -> np.ndarray:
    """Indices with the same meaning, in a dtype that JAX will not truncate."""
    dtype = jax.dtypes.canonicalize_dtype(np.int64 if indices.dtype == object else indices.dtype)
    if dtype == indices.dtype:
        return indices
    info = np.iinfo(dtype)
    if indices.size == 0 or info.min <= indices.min() <= indices.max() <= info.max:
        return indices.astype(dtype)
    if size > info.max if not export.is_symbolic_dim(size) else mode == "wrap":
        raise ValueError(
            f"{op}: for an axis of size {size}, indices must fit {dtype}; got some in "
            f"[{indices.min()}, {indices.max()}]. Set jax_enable_x64 to use 64-bit indices."
        )
    narrowed = indices % max(size, 1) if mode == "wrap" else np.clip(indices, info.min, info.max)
    return np.asarray(narrowed, dtype)
