"""The segmented reductions: sum, mean, maximum, minimum and softmax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.op import Call, Implementation, Request, op
from jaxops._core.operands import check_number, check_real, convert, operand, promote_inexact
from jaxops._core.primitive import bind
from jaxops._math.dtypes import working_dtype
from jaxops._ops.indexing.indices import Indices, checked_segments, conform_lists
from jaxops._ops.indexing.options import OutSharding, checked_fill, frozen, shared_params
from jaxops._ops.indexing.primitives.extrema import segment_reduce_p, softmax
from jaxops._ops.indexing.primitives.slices import scatter_add_p, sharding_of
from jaxops._ops.indexing.sharding.pending_sums import second_phase
from jaxops._ops.indexing.sharding.slices import check_rank, with_dimensions

_segment_op = op("data", "segment_ids", conform=conform_lists("data", "segment_ids"))


def _call(
    name: str,
    function: Callable[..., Array],
    data: Any,
    segment_ids: Any,
    num_segments: Any,
    indices_are_sorted: bool,
    unique_indices: bool,
    *,
    deterministic: bool,
    out_sharding: Any,
    implementation: str,
    fill_value: Any = None,
) -> Call[Array]:
    """The first phase (see `_core.op`) of every segment op. It takes the op's arguments by name."""
    data = operand(name, "data", data)
    params = shared_params(
        name,
        deterministic,
        out_sharding,
        wrap_negative_indices=False,
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
    )
    segment_ids, size = checked_segments(name, segment_ids, num_segments)
    if np.shape(data)[: segment_ids.ndim] != segment_ids.shape:
        raise ValueError(
            f"{name}: the shape of data must start with that of segment_ids, {segment_ids.shape}; "
            f"got {np.shape(data)}."
        )
    if fill_value is not None:
        params["fill"] = checked_fill(name, fill_value, data)
    options = frozen(axis=0, batch_dims=0, mode="fill", size=size, **params)
    return Call(function, (data, segment_ids), implementation, options)


def _table_params(
    request: Request, data: Array, ids: Array, out_sharding: bool = True
) -> dict[str, Any]:
    """The primitive's parameters. By default only the row axes are sharded, as in `data`."""
    params = dict(request.options) | request.route
    default = with_dimensions(sharding_of(jax.typeof(data)), [None, *range(ids.ndim, data.ndim)])
    return params | {"out_sharding": (out_sharding and params["out_sharding"]) or default}


def _counts(ids: Array, rank: int, *, out_sharding: Any, **params: Any) -> Array:
    """The size of each segment, with trailing axes of size 1 up to `rank`."""
    params |= {"out_sharding": with_dimensions(out_sharding, [0]), "implementation": "xla"}
    counts = bind(scatter_add_p, jnp.ones_like(ids, np.int32), ids, **params)
    return jnp.expand_dims(counts, range(1, rank))


def as_mean(total: Array, counts: Array) -> Array:
    """Divides each sum by its number of terms. An empty sum gives 0."""
    # Not `jnp.maximum`, whose rule for jet fails on integers.
    return total / jnp.where(counts == 0, 1, counts).astype(total.dtype)


@_segment_op
def segment_sum(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """For each segment ``s``, the sum of ``data[i]`` over the ``i`` with ``segment_ids[i] == s``.

    This is a deterministic `jax.ops.segment_sum`: each run gives the same bits. Long segments stay
    accurate, because rounding error does not build up as it does in a sequential sum. 16-bit floats
    are accumulated in float32 and rounded once.

    Args:
        data: an array whose shape starts with that of `segment_ids`. Bools are summed as integers.
        segment_ids: integers. Ids outside ``[0, num_segments)``, such as -1, mark padding: those
            elements of `data` contribute nothing, and get a zero gradient.
        num_segments: the length of the result, which must be static. The default is one more than
            the largest id, and is available only if `segment_ids` is not traced.
        indices_are_sorted: a promise that the ids are in non-decreasing order, which saves a sort.
            Padding ids may come first or last. If the promise is broken, the sums are unspecified.
        unique_indices: a promise that no segment has more than one element. If the promise is
            broken, the sums are unspecified.
        deterministic: if False, the op may use atomics or plain sequential accumulation where that
            is faster. The bits may then vary between runs, and the rounding error may grow with the
            length of a segment.
        out_sharding: the result's sharding on an explicit mesh.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.

    Examples:
        >>> segment_sum(jnp.array([1, 10, 100, 1000]), [0, -1, 1, 0])
        Array([1001,  100], dtype=int32)
    """
    return _call("segment_sum", _sum, **locals())


@second_phase
def _sum(request: Request, data: Array, ids: Array) -> Array:
    check_number("segment_sum", "data", data)
    data = data.astype(int) if data.dtype == np.bool_ else data
    return bind(scatter_add_p, data, ids, **_table_params(request, data, ids))


@_segment_op
def segment_mean(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """The mean of each segment.

    The arguments are those of `segment_sum`. Integers are promoted to floats. An empty segment
    gives 0, and its derivatives are 0.

    Examples:
        >>> segment_mean(jnp.array([2.0, 4.0, 7.0]), [0, 0, 2])
        Array([3., 0., 7.], dtype=float32)
    """
    return _call("segment_mean", _mean, **locals())


@second_phase
def _mean(request: Request, data: Array, ids: Array) -> Array:
    check_number("segment_mean", "data", data)
    [data], params = promote_inexact(data), _table_params(request, data, ids)
    total = bind(scatter_add_p, data, ids, dtype=working_dtype(data.dtype), **params)
    mean = as_mean(total, _counts(ids, total.ndim, **params))
    return convert(mean, data.dtype, jax.typeof(data).weak_type)


@_segment_op
def segment_max(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    fill_value: Any = None,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """The maximum of each segment of real `data`.

    The arguments are those of `segment_sum`, and `fill_value`. NaN propagates. The elements that
    tie for a maximum share its gradient equally.

    Args:
        fill_value: the result for an empty segment, as a static scalar. The default is the lowest
            value of the dtype, which is -inf for floats.

    Examples:
        >>> segment_max(jnp.array([2.0, 4.0, 7.0]), [0, 0, 2], fill_value=0)
        Array([4., 0., 7.], dtype=float32)
    """
    return _call("segment_max", _max, **locals())


@_segment_op
def segment_min(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    fill_value: Any = None,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """The minimum of each segment of real `data`.

    It has the arguments and the behaviour of `segment_max`, except that the default `fill_value` is
    the highest value of the dtype, which is inf for floats.

    Examples:
        >>> segment_min(jnp.array([2.0, 4.0, 7.0]), [0, 0, 2])
        Array([ 2., inf,  7.], dtype=float32)
    """
    return _call("segment_min", _min, **locals())


def _extreme(reduction: str, request: Request, data: Array, ids: Array) -> Array:
    params = _table_params(request, data, ids)
    check_real(params["op"], "data", data)
    fill = params.pop("fill", None)
    [table] = bind(segment_reduce_p, data, ids, reduction=reduction, **params)
    if fill is None:
        return table
    filled = jnp.where(_counts(ids, table.ndim, **params) > 0, table, fill.value)
    return convert(filled, data.dtype, jax.typeof(data).weak_type)


@second_phase
def _max(request: Request, data: Array, ids: Array) -> Array:
    return _extreme("max", request, data, ids)


@second_phase
def _min(request: Request, data: Array, ids: Array) -> Array:
    return _extreme("min", request, data, ids)


@_segment_op
def segment_softmax(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """The softmax within each segment: ``exp(data)`` divided by its sum over the segment.

    The arguments are those of `segment_sum`. The result has the shape of `data`, and is computed in
    float32 or wider. It is 0 for an element with a padding id, and throughout a segment whose
    elements are all -inf.

    Examples:
        >>> segment_softmax(jnp.array([1.0, 1.0, 5.0, 9.0]), [0, 0, 1, -1])
        Array([0.5, 0.5, 1. , 0. ], dtype=float32)
    """
    return _call("segment_softmax", _softmax, **locals())


@second_phase
def _softmax(request: Request, data: Array, ids: Array) -> Array:
    check_real("segment_softmax", "data", data)
    [data], params = promote_inexact(data), _table_params(request, data, ids, out_sharding=False)
    shares = softmax(data, ids, **params)
    shares = convert(shares, data.dtype, jax.typeof(data).weak_type)
    sharding = dict(request.options)["out_sharding"]
    check_rank("segment_softmax", sharding, data.ndim)
    return shares if sharding is None else jax.sharding.reshard(shares, sharding)
