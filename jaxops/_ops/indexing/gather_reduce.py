"""The op `gather_reduce`: a gather fused with a segmented reduction (SpMM, or an embedding bag)."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.errors import check_option
from jaxops._core.op import Call, Implementation, Request, op
from jaxops._core.operands import (
    check_dtype,
    check_number,
    check_real,
    common_type,
    convert,
    inexact_type,
    operand,
)
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import position_dtype, to_positions
from jaxops._ops.indexing.edge_dims import EdgeDims
from jaxops._ops.indexing.gather import gather
from jaxops._ops.indexing.indices import (
    Indices,
    checked_indices,
    checked_segments,
    conform_lists,
    known_values,
)
from jaxops._ops.indexing.options import OutSharding, checked_flag, frozen, shared_params
from jaxops._ops.indexing.primitives.edges import bind_edges, gather_max_p, gather_sum_p
from jaxops._ops.indexing.primitives.offsets import segment_ids_of
from jaxops._ops.indexing.primitives.slices import sharding_of
from jaxops._ops.indexing.quantized import Quantized
from jaxops._ops.indexing.segments import as_mean, segment_sum
from jaxops._ops.indexing.sharding.pending_sums import second_phase
from jaxops._ops.indexing.sharding.slices import check_rank, with_dimensions
from jaxops._sums.problem import Operands

_NAME = "gather_reduce"
_OPERANDS = ("x", "indices", "weights", "segment_ids", "offsets")


@op(*_OPERANDS, conform=conform_lists(*_OPERANDS))
def gather_reduce(
    x: ArrayLike | Quantized,
    indices: Indices,
    *,
    weights: ArrayLike | None = None,
    reduce: Literal["sum", "mean", "max"] = "sum",
    segment_ids: Indices | None = None,
    num_segments: int | None = None,
    offsets: Indices | None = None,
    segments_are_sorted: bool = False,
    dtype: DTypeLike | None = None,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """Gathers rows of `x` and reduces each group: by default, ``sum(weights[j] * x[indices[j]])``.

    Use it for an embedding bag, message passing in a graph network, a sparse-dense matrix product
    (SpMM), or the combine step of a mixture of experts. By default the last axis of `indices` is
    reduced. For groups of different sizes, pass a flat list of indices with `segment_ids` (as in
    COO) or `offsets` (as in CSR).

    The gathered rows are not materialised, for the value or for a derivative, unless they take at
    most 16 MiB or have at most four elements each.

    Args:
        x: an array or a `Quantized`, whose first axis is indexed. The whole of a `Quantized` is
            dequantized first if `reduce` is "max", or if each element has its own scale.
        indices: integers. Those outside ``[0, len(x))`` are padding: they contribute nothing,
            whatever their weight, and a mean does not count them.
        weights: a factor for each index, allowed only with ``reduce="sum"``. Its shape is that of
            `indices`, optionally followed by leading axes of a row. For example, with `x` of shape
            ``[rows, heads, features]``, weights of shape ``[*indices.shape, heads]`` give each
            attention head its own weight.
        reduce: "sum", "mean" or "max". An empty group gives 0. Rows that tie for a maximum share
            its gradient equally.
        segment_ids: the group of each index, as for `segment_sum`. `indices` must then be 1-D.
        num_segments: the number of groups when `segment_ids` is given, as for `segment_sum`.
        offsets: CSR row pointers, as an alternative to `segment_ids`: group ``g`` is
            ``indices[offsets[g]:offsets[g + 1]]``. They must be non-decreasing. Indices before the
            first offset, or from the last one on, are ignored.
        segments_are_sorted: a promise that `segment_ids` are in non-decreasing order, which makes
            the op faster. Out-of-range ids may come first or last. If the promise is broken, the
            result is unspecified.
        dtype: the result's dtype. By default it is that of ``x * weights``, where a `Quantized`
            counts as float32. A sum of integers has the dtype of `jax.numpy.sum`. Sums of floats
            run in float32 or wider, and are rounded once.
        deterministic: if False, the op may use atomics or plain sequential accumulation where that
            is faster, as for `segment_sum`.
        out_sharding: the result's sharding on an explicit mesh.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.

    Returns:
        An array with one reduced row for each group.

    Examples:
        >>> table = jnp.array([[2.0], [4.0], [6.0], [50.0]])
        >>> gather_reduce(table, [[0, 1], [3, -1]], reduce="mean")
        Array([[ 3.],
               [50.]], dtype=float32)
        >>> gather_reduce(table, [0, 1, 2], weights=jnp.array([1.0, 0.5, 2.0]), offsets=[0, 2, 3])
        Array([[ 4.],
               [12.]], dtype=float32)
    """
    x = x if isinstance(x, Quantized) else operand(_NAME, "x", x)
    params = shared_params(_NAME, deterministic, out_sharding)
    check_option(_NAME, "reduce", reduce, ("sum", "mean", "max"))
    is_sorted = checked_flag(_NAME, "segments_are_sorted", segments_are_sorted)
    shape = getattr(x, "shape", ())
    if not shape:
        raise ValueError(f"{_NAME}: x must have an axis of rows; got a scalar.")
    indices = checked_indices(_NAME, indices, shape[0], wrap_negative=False)
    if weights is not None:
        weights = _checked_weights(weights, indices.shape, shape[1:], reduce)
    segment_ids, offsets, groups = _checked_groups(
        indices.shape, segment_ids, num_segments, offsets
    )
    options = frozen(
        reduce=reduce, groups=groups, is_sorted=is_sorted, dtype=_checked_dtype(dtype), **params
    )
    return Call(
        _gather_reduce, (x, indices, weights, segment_ids, offsets), implementation, options
    )


def _checked_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        spec = np.zeros((), jax.dtypes.canonicalize_dtype(dtype))
    except TypeError:
        raise TypeError(f"{_NAME}: dtype must be a dtype of numbers; got {dtype!r}.") from None
    check_dtype(_NAME, "dtype", spec, "a dtype of numbers", jnp.number)
    return spec.dtype


def _checked_weights(weights: Any, indices: tuple, row: tuple, reduce: str) -> Any:
    weights = operand(_NAME, "weights", weights)
    if reduce != "sum":
        raise ValueError(f"{_NAME}: weights go with reduce='sum' only; got reduce={reduce!r}.")
    accepted = [(*indices, *row[:heads]) for heads in range(len(row) + 1)]
    if np.shape(weights) not in accepted:
        raise ValueError(
            f"{_NAME}: weights must have the shape of indices, perhaps followed by leading axes of "
            f"a row, so {' or '.join(map(str, accepted))}; got {np.shape(weights)}."
        )
    return weights


def _checked_groups(
    shape: tuple, segment_ids: Any, num_segments: Any, offsets: Any
) -> tuple[Any, Any, Any]:
    """The segment ids, the offsets and the number of groups, for indices of this shape."""
    if segment_ids is not None and offsets is not None:
        raise ValueError(f"{_NAME}: pass either segment_ids or offsets; got both.")
    if segment_ids is None and num_segments is not None:
        raise ValueError(f"{_NAME}: num_segments goes with segment_ids only; got it without them.")
    if segment_ids is None and offsets is None:
        if not shape:
            raise ValueError(f"{_NAME}: indices must have an axis to reduce; got a scalar.")
        return None, None, None
    if len(shape) != 1:
        raise ValueError(
            f"{_NAME}: with segment_ids or offsets, indices must have one axis; got the "
            f"shape {shape}."
        )
    if segment_ids is not None:
        segment_ids, groups = checked_segments(_NAME, segment_ids, num_segments)
        if segment_ids.shape != shape:
            raise ValueError(
                f"{_NAME}: segment_ids must have the shape of indices, {shape}; got "
                f"{segment_ids.shape}."
            )
        return segment_ids, None, groups
    offsets = checked_indices(_NAME, offsets, shape[0], name="offsets")
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"{_NAME}: offsets must be a list of one more position than there are groups; got the "
            f"shape {offsets.shape}."
        )
    if (values := known_values(offsets)) is not None:
        if (falls := np.flatnonzero(values[1:] < values[:-1])).size:
            raise ValueError(
                f"{_NAME}: offsets must not fall; got {values[falls[0]]} and then "
                f"{values[falls[0] + 1]}."
            )
        if values[0] < 0 or (not export.is_symbolic_dim(shape[0]) and int(values[-1]) > shape[0]):
            raise ValueError(
                f"{_NAME}: offsets must be in [0, {shape[0]}], the number of indices; got "
                f"{values[0]} to {values[-1]}."
            )
    return None, offsets, offsets.shape[0] - 1


def _as_rows(indices: Array, size: Any) -> Array:
    """Converts indices to a dtype of the primitives, which drop out-of-range indices themselves."""
    if indices.dtype == position_dtype(size):
        return indices
    return to_positions(indices, size, "fill", wrap_negative=False)


class _Edges:
    """A call's groups as an edge list. Without ids, each group (a bag) is one batch element."""

    def __init__(
        self,
        indices: Array,
        size: Any,
        ids: Array | None,
        groups: Any,
        is_sorted: bool,
        **params: Any,
    ) -> None:
        self.sources, self.size, self.is_bags = _as_rows(indices, size), size, ids is None
        self.batch_dims = indices.ndim - 1
        self.dims = EdgeDims(self.batch_dims, sorted_ends=(False, is_sorted))
        self.targets = (
            jnp.zeros((1,) * indices.ndim, np.int32) if ids is None else _as_rows(ids, groups)
        )
        self.table = (*indices.shape[:-1], 1 if ids is None else groups)
        self.params = params

    def reduce(
        self, primitive: Any, x: Array, weights: Any = None, zero_point: Any = None, *, dtype: Any
    ) -> Array:
        params = self.params | {"table": self.table, "dtype": dtype}
        dims: list[int | None] = [*range(self.batch_dims + x.ndim - self.is_bags)]
        check_rank(_NAME, params["out_sharding"], len(dims))
        if self.is_bags:
            dims.insert(self.batch_dims, None)
        x, zero_point = jax.tree.map(lambda a: a[(None,) * self.batch_dims], (x, zero_point))
        shape = (*self.table, *x.shape[len(self.table) :])
        dims = [None if n == 1 else d for d, n in zip(dims, shape)]
        params["out_sharding"] = with_dimensions(params["out_sharding"], dims)
        operands = Operands(x, self.sources, self.targets, weights, zero_point=zero_point)
        rows = bind_edges(primitive, operands, self.dims, **params)
        return rows.squeeze(self.batch_dims) if self.is_bags else rows

    def counts(self, like: Array) -> Array:
        """How many rows each group has, in a shape that broadcasts to the result `like`."""
        inside = ((self.sources >= 0) & (self.sources < self.size)).astype(np.int32)
        sharding = None if self.params["out_sharding"] is None else jax.typeof(like).sharding
        if self.is_bags:
            counts = inside.sum(-1)
        else:
            counts = segment_sum(
                inside,
                self.targets,
                self.table[-1],
                self.dims.sorted_ends[1],
                implementation="xla",
            )
        if sharding is not None:
            counts = jax.sharding.reshard(counts, with_dimensions(sharding, range(counts.ndim)))
        return lax.expand_dims(counts, range(counts.ndim, like.ndim))


def _scales_of_edges(edges: _Edges, scale: Array, head_dims: int) -> Array:
    """Gathers each edge's scales, which may vary along the first `head_dims` axes of a row."""
    whole = with_dimensions(sharding_of(jax.typeof(scale)), [])
    return gather(
        scale.squeeze(tuple(range(head_dims + 1, scale.ndim))),
        edges.sources,
        fill_value=0,
        wrap_negative_indices=False,
        deterministic=edges.params["deterministic"],
        out_sharding=sharding_of(jax.typeof(edges.sources)) or whole,
        implementation="xla" if edges.params["implementation"] == "xla" else "auto",
    )


def _scaled(weights: Array, scale: Array) -> Array:
    """Half of ``weights * scale``, which is finite if both are.

    A value that equals its zero point then contributes 0, and not ``inf * 0``. Any other value
    still overflows when its term is doubled, as it would if it were dequantized first.
    """
    half, largest = weights * (scale / 2), jnp.finfo(weights.dtype).max
    overflows = (abs(half) > largest) & (abs(weights) <= largest)
    return jnp.where(overflows, jnp.where(half > 0, largest, -largest), half)


def _quantized_sum(edges: _Edges, x: Quantized, weights: Array | None, dtype: np.dtype) -> Array:
    """Sums ``values - zero_point`` without dequantizing. Per-row scales fold into the weights."""
    rank, factor = len(x.shape), jnp.ones((), dtype)
    scale = lax.broadcast_to_rank(jnp.asarray(x.scale, dtype), rank)
    head_dims = 0 if weights is None else weights.ndim - edges.sources.ndim
    if scale.shape[0] != 1:
        head_dims = max(head_dims, *(d for d, n in enumerate(scale.shape) if n != 1))
        own: Any = _scales_of_edges(edges, scale, head_dims)
    elif weights is None:
        own, factor = None, scale[0]
    else:  # With the smallest scale in the weights, no sum overflows unless its result does.
        own = lax.stop_gradient(scale).min()
        factor = scale[0] / own
    if weights is not None:
        weights = lax.expand_dims(weights, range(weights.ndim, edges.sources.ndim + head_dims))
        own, factor = _scaled(weights, own), 2 * factor
    if own is not None:
        own = jnp.broadcast_to(own, (*edges.sources.shape, *x.shape[1 : head_dims + 1]))
    is_centred = isinstance(x.zero_point, int) and x.zero_point == 0
    zero_point = None if is_centred else lax.broadcast_to_rank(jnp.asarray(x.zero_point), rank)
    total = edges.reduce(gather_sum_p, x.values, own, zero_point, dtype=dtype)
    return total * lax.broadcast_to_rank(factor, total.ndim)


def _reads_bytes(x: Quantized, reduce: str, dtype: np.dtype) -> bool:
    """Whether `_quantized_sum` applies. Per-element scales would make weights as big as rows."""
    scale = np.shape(x.scale)
    each_element = len(scale) > 1 and scale[0] != 1 and scale[-1] != 1
    return reduce != "max" and not each_element and dtype.kind != "c" and x.shape[0] != 0


@second_phase
def _gather_reduce(
    request: Request,
    x: Any,
    indices: Array,
    weights: Array | None,
    ids: Array | None,
    offsets: Array | None,
) -> Array:
    params = dict(request.options) | request.route
    reduce, groups, is_sorted, dtype = map(params.pop, ("reduce", "groups", "is_sorted", "dtype"))
    if offsets is not None:
        ids, is_sorted = segment_ids_of(offsets, indices.shape[0], request.implementation), True
    edges = _Edges(indices, x.shape[0], ids, groups, is_sorted, **params)

    factors = [
        np.float32(0) if isinstance(x, Quantized) else x,
        *([] if weights is None else [weights]),
    ]
    for name, factor in zip(("x", "weights"), factors):
        (check_real if reduce == "max" else check_number)(_NAME, name, factor)
    common, weak_type = (inexact_type if reduce == "mean" else common_type)(*factors)
    if reduce == "sum" and dtype is None and not jnp.issubdtype(common, jnp.inexact):
        total = jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((1,), common, weak_type=weak_type))
        common, weak_type = total.dtype, total.weak_type
    common = jnp.result_type(int) if common == np.bool_ and reduce == "sum" else common
    if common.kind == "c" and dtype is not None and dtype.kind != "c":
        raise TypeError(f"{_NAME}: dtype must be complex for complex operands; got {dtype}.")
    # The sum runs at the wider of the operands' precision and the result's.
    with jax.numpy_dtype_promotion("standard"):
        working = working_dtype(
            common
            if dtype is None
            else jnp.promote_types(working_dtype(common), working_dtype(dtype))
        )
    dtype, weak_type = (common, weak_type) if dtype is None else (dtype, False)

    if isinstance(x, Quantized) and not _reads_bytes(x, reduce, working):
        x = x.dequantize(jnp.finfo(working).dtype)
    if isinstance(x, Quantized):
        rows = _quantized_sum(
            edges, x, None if weights is None else weights.astype(working), working
        )
    elif reduce == "max":
        rows = edges.reduce(gather_max_p, x, dtype=x.dtype)
        rows = jnp.where(edges.counts(rows) > 0, rows, jnp.zeros((), rows.dtype))
    else:
        arrays = [
            a.astype(working) if working.kind == "c" else a for a in (x, weights) if a is not None
        ]
        is_final = reduce == "sum" and working_dtype(dtype) == working
        rows = edges.reduce(gather_sum_p, *arrays, dtype=dtype if is_final else working)
    if reduce == "mean":
        rows = as_mean(rows, edges.counts(rows))
    return convert(rows, dtype, weak_type)
