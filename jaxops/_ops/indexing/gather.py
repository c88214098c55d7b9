"""gather and take_along_axis."""

import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.errors import check_option
from jaxops._core.op import Call, Implementation, Request, op
from jaxops._core.operands import operand
from jaxops._core.primitive import bind
from jaxops._math.indexing import to_positions
from jaxops._ops.indexing.indices import Indices, checked_indices, conform_lists
from jaxops._ops.indexing.options import (
    Mode,
    OutSharding,
    checked_axis,
    checked_fill,
    default_fill,
    frozen,
    is_key,
    shared_params,
)
from jaxops._ops.indexing.primitives.slices import Fill, gather_p, sharding_of
from jaxops._ops.indexing.quantized import Quantized
from jaxops._ops.indexing.sharding.pending_sums import second_phase
from jaxops._ops.indexing.sharding.slices import check_rank, with_dimensions

Options = ParamSpec("Options")


class _KeepsQuantized(Protocol[Options]):
    """For type checkers: the result is a `Quantized` if `x` is one, and otherwise an array."""

    @overload
    def __call__(
        self, x: Quantized, *args: Options.args, **kwargs: Options.kwargs
    ) -> Quantized: ...

    @overload
    def __call__(self, x: ArrayLike, *args: Options.args, **kwargs: Options.kwargs) -> Array: ...


def _keeps_quantized(
    function: Callable[Concatenate[Any, Options], Any],
) -> _KeepsQuantized[Options]:
    return cast(_KeepsQuantized[Options], function)


@_keeps_quantized
@op("x", "indices", conform=conform_lists("x", "indices"))
def gather(
    x: ArrayLike | Quantized,
    indices: Indices,
    axis: int = 0,
    *,
    mode: Mode = "fill",
    fill_value: Any = None,
    wrap_negative_indices: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array | Quantized]:
    """Gathers the slices of `x` at `indices` along `axis`.

    It corresponds to `numpy.take`, ONNX Gather and Samsung ONE's CLGatherExKernel. Use it for a
    lookup that you differentiate, such as an embedding: its gradient is a deterministic
    scatter-add, which accumulates 16-bit floats in float32 and rounds once.

    Args:
        x: an array of any dtype, or a `Quantized`. For a `Quantized`, the result is a `Quantized`
            in which each slice keeps its scale and zero point.
        indices: integers of any dtype and rank, or a list. For an axis of size ``n``, those in
            ``[-n, n)`` are valid.
        axis: the axis of `x` to index. A negative axis counts from the last.
        mode: how an out-of-range index is handled. "fill" returns `fill_value`, and passes no
            gradient to `x`. "clip" clamps the index to the axis. "wrap" takes the index modulo
            ``n``. "raise" raises IndexError. For traced indices, "raise" adds a run-time check, so
            the function must be wrapped in `jax.experimental.checkify.checkify`.
        fill_value: the static scalar that "fill" returns. The default is NaN for floats, the most
            negative value for signed integers, the largest for unsigned ones, True for bool, and
            the zero point for a `Quantized`. PRNG keys accept only the default, a key with every
            bit set.
        wrap_negative_indices: whether a negative index counts from the end. If False, it is out of
            range.
        indices_are_sorted: a promise that the indices are in non-decreasing order once negative
            ones are wrapped. The gradient can then skip a sort. If the promise is broken, the
            gradient is unspecified.
        unique_indices: a promise that no two indices are equal once negative ones are wrapped. If
            the promise is broken, the gradient is unspecified.
        deterministic: if False, the gradient may use atomics or plain sequential accumulation where
            that is faster, as for `segment_sum`.
        out_sharding: the result's sharding on an explicit mesh. It is needed if `axis` is sharded,
            or if `x` and `indices` are sharded over the same mesh axis.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.

    Returns:
        An array with the shape of `x`, in which `axis` is replaced by the shape of `indices`.

    Examples:
        >>> x = jnp.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> gather(x, [-1, 0, 3], axis=1)
        Array([[ 3.,  1., nan],
               [ 6.,  4., nan]], dtype=float32)
        >>> jax.grad(lambda x: gather(x, [1, 1]).sum())(x)
        Array([[0., 0., 0.],
               [2., 2., 2.]], dtype=float32)
    """
    x = x if isinstance(x, Quantized) else operand("gather", "x", x)
    params = shared_params(
        "gather",
        deterministic,
        out_sharding,
        wrap_negative_indices=wrap_negative_indices,
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
    )
    shape = getattr(x, "shape", ())
    axis = checked_axis("gather", axis, len(shape))
    params |= _out_of_range("gather", x, mode, fill_value)
    indices = checked_indices("gather", indices, shape[axis], axis, mode, wrap_negative_indices)
    return Call(_gather, (x, indices), implementation, frozen(axis=axis, **params))


def _out_of_range(op: str, x: Any, mode: str, fill_value: Any) -> dict[str, Any]:
    """The parameters that say what an index out of range gives."""
    check_option(op, "mode", mode, ("fill", "clip", "wrap", "raise"))
    fill = None if fill_value is None else checked_fill(op, fill_value, x)
    return {"mode": "fill" if mode == "raise" else mode, "fill": fill}


def _take(x: Array, indices: Array, *, fill: Fill | None, **params: Any) -> Array:
    if is_key(x):
        data = _take(jax.random.key_data(x), indices, fill=None, **params)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return bind(gather_p, x, indices, fill=fill or default_fill(x), **params)


@second_phase
def _gather(request: Request, x: Any, indices: Array) -> Any:
    take = _take_quantized if isinstance(x, Quantized) else _take
    return take(x, indices, batch_dims=0, **dict(request.options), **request.route)


def _take_quantized(x: Quantized, indices: Array, *, fill: Fill | None, **params: Any) -> Quantized:
    """Also gathers a scale or zero point that varies along `axis`, with the fill value 1 or 0."""
    axis, size = params["axis"], x.shape[params["axis"]]

    def varies(parameter: Any) -> bool:
        return np.ndim(parameter) > 0 and parameter.shape[axis] != 1

    def follow(parameter: Any, neutral: int) -> Any:
        if not np.ndim(parameter):
            return parameter
        count = indices.shape if varies(parameter) else (1,) * indices.ndim
        shape = (*parameter.shape[:axis], *count, *parameter.shape[axis + 1 :])
        if not varies(parameter):
            return parameter.reshape(shape)
        dims = [None if n == 1 else d for d, n in enumerate(shape)]
        own = params | {"out_sharding": with_dimensions(params["out_sharding"], dims)}
        return _take(parameter, indices, fill=Fill.of(neutral, parameter.dtype), **own)

    scale, zero_point = follow(x.scale, 1), follow(x.zero_point, 0)
    is_static = isinstance(zero_point, int)
    default = Fill.of(zero_point if is_static else 0, x.dtype)
    values = _take(x.values, indices, fill=fill or default, **params)
    if fill is None and params["mode"] == "fill" and not is_static and not varies(x.zero_point):
        wrap = params.get("wrap_negative_indices", True)
        inside = to_positions(indices, size, "fill", wrap) < size
        inside = jnp.expand_dims(inside, (*range(axis), *range(axis + indices.ndim, values.ndim)))
        values = jnp.where(inside, values, zero_point.astype(values.dtype))
    return x._with_parts(values, scale, zero_point)


@op("x", "indices", conform=conform_lists("x", "indices"))
def take_along_axis(
    x: ArrayLike,
    indices: Indices,
    axis: int | None = -1,
    *,
    mode: Mode = "fill",
    fill_value: Any = None,
    wrap_negative_indices: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """Gathers from each 1-D slice of `x` along `axis`, at the matching slice of `indices`.

    It corresponds to `numpy.take_along_axis`. The keyword arguments are those of `gather`.
    `indices_are_sorted` and `unique_indices` apply separately to the indices that read each 1-D
    slice of `x`.

    Args:
        x: an array of any dtype.
        indices: integers with the rank of `x`. `x` and `indices` broadcast along the other axes.
        axis: the axis to index, or None for the flattened `x`.

    Examples:
        >>> logits = jnp.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> take_along_axis(logits, [[2], [0]])
        Array([[3.],
               [4.]], dtype=float32)
    """
    name = "take_along_axis"
    x = operand(name, "x", x)
    params = shared_params(
        name,
        deterministic,
        out_sharding,
        wrap_negative_indices=wrap_negative_indices,
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
    )
    shape = (math.prod(np.shape(x)),) if axis is None else np.shape(x)
    checked = checked_axis(name, 0 if axis is None else axis, len(shape))
    params |= _out_of_range(name, x, mode, fill_value)
    indices = checked_indices(name, indices, shape[checked], checked, mode, wrap_negative_indices)
    if axis is None and indices.ndim != 1:
        raise ValueError(
            f"{name}: with axis=None, indices must have one axis; got the shape {indices.shape}."
        )
    options = frozen(axis=None if axis is None else checked, **params)
    return Call(_take_along_axis, (x, indices), implementation, options)


@second_phase
def _take_along_axis(request: Request, x: Array, indices: Array) -> Array:
    params = dict(request.options) | request.route
    x, axis = (x.reshape(x.size), 0) if params["axis"] is None else (x, params["axis"])
    others = [d for d in range(min(x.ndim, indices.ndim)) if d != axis]
    if x.ndim != indices.ndim or any(len({x.shape[d], indices.shape[d]} - {1}) > 1 for d in others):
        raise ValueError(
            "take_along_axis: x and indices must have one rank, and broadcast along every axis but "
            f"{axis}; got the shapes {x.shape} and {indices.shape}."
        )
    check_rank("take_along_axis", params["out_sharding"], x.ndim)
    if x.shape[axis] == 0 and any(x.shape[d] == 0 for d in others):
        # There is no slice to read, so NumPy accepts any indices.
        dims = [None if d == axis else d for d in range(x.ndim)]
        sharding = with_dimensions(sharding_of(jax.typeof(x)), dims)
        x = x.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :], out_sharding=sharding)
    # An axis that both operands have is a batch axis. One that only x has is part of each slice,
    # and one that only the indices have adds more indices.
    sliced = [d for d in others if indices.shape[d] == 1 and x.shape[d] != 1]
    listed = [d for d in range(x.ndim) if d == axis or x.shape[d] == 1]
    batch = [d for d in others if d not in sliced and d not in listed]
    outer, inner = [d for d in sliced if d < axis], [d for d in sliced if d > axis]

    def arranged(array: Array, dims: list[int]) -> Array:
        rest = [d for d in range(array.ndim) if d not in dims]
        return array.transpose(*dims, *rest).squeeze(tuple(range(len(dims), array.ndim)))

    order = [*batch, *outer, *listed, *inner]
    params |= {"axis": len(batch) + len(outer), "batch_dims": len(batch)}
    params["out_sharding"] = with_dimensions(params["out_sharding"], order)
    rows = _take(
        arranged(x, [*batch, *outer, axis, *inner]), arranged(indices, [*batch, *listed]), **params
    )
    return rows.transpose(*np.argsort(order))
