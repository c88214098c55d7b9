"""The op `scatter_add`: a deterministic ``x.at[indices].add(updates)``."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.errors import check_option
from jaxops._core.op import Call, Implementation, Request, op
from jaxops._core.operands import check_number, common_type, convert, operand
from jaxops._core.primitive import bind
from jaxops._ops.indexing.indices import Indices, checked_indices, conform_lists
from jaxops._ops.indexing.options import Mode, OutSharding, checked_axis, frozen, shared_params
from jaxops._ops.indexing.primitives.slices import repeated, scatter_add_p, sharding_of
from jaxops._ops.indexing.sharding.pending_sums import second_phase


@op("x", "indices", "updates", conform=conform_lists("x", "indices", "updates"))
def scatter_add(
    x: ArrayLike,
    indices: Indices,
    updates: ArrayLike,
    axis: int = 0,
    *,
    mode: Literal["drop"] | Mode = "drop",
    wrap_negative_indices: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """Returns `x` with `updates` added to its slices at `indices` along `axis`.

    This is a deterministic ``x.at[indices].add(updates)``, which accumulates 16-bit floats in
    float32 and rounds once. If `x` is donated to `jax.jit`, it is updated in place, and the cost
    then depends on the number of indices and not on the size of `x`. The keyword arguments that are
    not listed here are those of `gather`.

    Args:
        x: the array to add to. The result has the dtype of ``x + updates``.
        indices: integers of any dtype and rank, or a list. They may repeat.
        updates: numbers that broadcast to the shape of ``gather(x, indices, axis)``.
        axis: the axis of `x` to index.
        mode: how an out-of-range index is handled, as for `gather`. "drop" and "fill" both discard
            its update.
        out_sharding: the result's sharding on an explicit mesh. The default is that of `x`.

    Examples:
        >>> scatter_add(jnp.zeros(3), [0, 2, 0, 7], jnp.array([1.0, 2.0, 3.0, 4.0]))
        Array([4., 0., 2.], dtype=float32)
    """
    name = "scatter_add"
    x, updates = operand(name, "x", x), operand(name, "updates", updates)
    params = shared_params(
        name,
        deterministic,
        out_sharding,
        wrap_negative_indices=wrap_negative_indices,
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
    )
    check_option(name, "mode", mode, ("drop", "fill", "clip", "wrap", "raise"))
    axis = checked_axis(name, axis, np.ndim(x))
    size, own_mode = np.shape(x)[axis], "fill" if mode == "drop" else mode
    indices = checked_indices(name, indices, size, axis, own_mode, wrap_negative_indices)
    if size == 0 and indices.size != 0 and own_mode != "fill":
        raise ValueError(f"{name}: in the mode {mode!r}, an empty axis takes no indices.")
    options = frozen(axis=axis, mode="fill" if mode == "raise" else own_mode, **params)
    return Call(_scatter_add, (x, indices, updates), implementation, options)


@second_phase
def _scatter_add(request: Request, x: Array, indices: Array, updates: Array) -> Array:
    check_number("scatter_add", "x", x)
    check_number("scatter_add", "updates", updates)
    params = dict(request.options) | request.route
    axis, common = params["axis"], common_type(x, updates)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if updates.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(updates.shape[::-1], shape[::-1])
    ):
        raise ValueError(
            f"scatter_add: updates must broadcast to {shape}, for x of shape {x.shape}, indices of "
            f"shape {indices.shape} and axis {axis}; got {updates.shape}."
        )
    params["out_sharding"] = params["out_sharding"] or sharding_of(jax.typeof(x))
    # JAX's sum of two bools is their "or", and XLA does not add them.
    summed = (np.dtype(np.int32), False) if common[0] == np.bool_ else common
    x, updates = convert(x, *summed), convert(updates, *summed)
    updates = repeated(updates, lambda updates: jnp.broadcast_to(updates, shape))
    total = bind(scatter_add_p, updates, indices, x, batch_dims=0, size=x.shape[axis], **params)
    return convert(total, *common)
