"""The primitives gather and scatter_add, each the transpose of the other.

`jaxops._math.indexing` describes the shapes of their operands. The indexed axis of the table is
`axis`, of length `size`, and there are `batch_dims` batch dimensions. scatter_add takes updates,
indices and, optionally, a table to add them to.

These parameters are optional:

- `wrap_negative_indices`, `indices_are_sorted` and `unique_indices` are as for `jaxops.gather`.
- `op` is the name of the function that the user called.
- `dtype` is the dtype of scatter_add's result.
- `transposed_mode` is the out-of-range mode of the transpose, if it differs from `mode`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxops._core.errors import check_option
from jaxops._core.operands import check_dtype, convert
from jaxops._core.primitive import bind, define, is_zero
from jaxops._core.shape import Shape
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import table_shape
from jaxops._ops.indexing.routes.gather import GATHER
from jaxops._ops.indexing.routes.sums import SCATTER_ADD
from jaxops._ops.indexing.sharding import slices as shardings


@dataclasses.dataclass(frozen=True)
class Fill:
    """A fill value as a parameter. It compares by its bits, as -0.0 == 0.0 and NaN != NaN."""

    data: bytes
    dtype: np.dtype

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> "Fill":
        return cls(np.array(value).astype(dtype).tobytes(), dtype)

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(())

    def __repr__(self) -> str:
        return str(self.value)


def _check_indices(op: str, indices: ShapedArray, mode: str) -> None:
    check_option(op, "mode", mode, ("fill", "clip", "wrap"))
    check_dtype(op, "indices", indices, "integers", jnp.integer)


def _gather_result(
    x: ShapedArray,
    indices: ShapedArray,
    *,
    axis: int,
    batch_dims: int,
    mode: str,
    out_sharding: Any,
    op: str = "gather",
    **_: Any,
) -> ShapedArray:
    _check_indices(op, indices, mode)
    table, count = Shape(x.shape), Shape(indices.shape[batch_dims:])
    if not batch_dims <= axis < x.ndim or table[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(
            f"{op}: x and indices must share {batch_dims} dimensions before axis {axis}; got the "
            f"shapes {table.dims} and {indices.shape}."
        )
    if table.dim(axis) == 0 and count.num_elements() != 0:
        raise ValueError(
            f"{op}: an empty axis takes no indices; got indices of shape {count.dims} for axis "
            f"{axis} of x, whose shape is {table.dims}."
        )
    shape = Shape((*table[:axis], *count, *table[axis + 1 :]))
    sharding = shardings.of_gathered(op, x, indices, axis, batch_dims, out_sharding)
    return x.update(shape=shape.dims, sharding=sharding)


def table_type(
    updates: ShapedArray,
    indices: ShapedArray,
    *base: ShapedArray,
    axis: int,
    batch_dims: int,
    size: Any,
    mode: str,
    out_sharding: Any,
    dtype: Any = None,
    op: str = "scatter_add",
    **_: Any,
) -> ShapedArray:
    """The type of scatter_add's result."""
    _check_indices(op, indices, mode)
    index_dims = (*updates.shape[:batch_dims], *updates.shape[axis:][: indices.ndim - batch_dims])
    if index_dims != indices.shape or not batch_dims <= axis <= updates.ndim:
        raise ValueError(
            f"{op}: updates must have one slice for each index; got updates of shape "
            f"{updates.shape} for indices of shape {indices.shape} and axis {axis}."
        )
    shape = table_shape(updates.shape, indices.shape, axis, batch_dims, size)
    dtype = np.dtype(dtype or updates.dtype)
    if any((x.shape, x.dtype) != (shape, dtype) for x in base):
        raise ValueError(f"{op}: x must be {dtype}{list(shape)}; got {base[0].str_short()}.")
    shardings.check_rank(op, out_sharding, len(shape))
    on_mesh = indices if updates.sharding.mesh.empty else updates
    sharding = out_sharding or on_mesh.sharding.update(spec=jax.P())
    weak_type = all(x.weak_type for x in (updates, *base)) and dtype == updates.dtype
    return updates.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=weak_type)


def sharding_of(aval: ShapedArray) -> Any:
    """The `out_sharding` that gives a result the sharding of `aval`."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def read_back(
    table: Array, indices: Array, rows: Any, fill: Any, *, axis: int, size: Any, **params: Any
) -> Array:
    """Gathers from a scatter's result at the scatter's indices, with the sharding of `rows`."""
    aval = rows if isinstance(rows, ShapedArray) else jax.typeof(rows)
    params |= {"fill": Fill.of(fill, table.dtype), "out_sharding": sharding_of(aval)}
    if size == 0:  # Every index is dropped, but gather rejects an empty axis.
        table = jnp.pad(table, [(0, d == axis) for d in range(table.ndim)], constant_values=fill)
    return bind(gather_p, table, indices, axis=axis, **params)


def as_cotangent(linear: Any, total: Callable[..., Array]) -> Array:
    """Calls ``total(out_sharding=...)`` with the sharding that the cotangent of `linear` needs."""
    sharding = sharding_of(linear.aval)
    if sharding is None or not sharding.spec.unreduced:
        return total(out_sharding=sharding)
    # The cotangent of a `reduced` table is `unreduced`. It is still summed across devices here, so
    # that it is rounded only once.
    summed = total(out_sharding=sharding.update(spec=jax.P(*sharding.spec.partitions)))
    return jax.sharding.reshard(summed, sharding)


def repeated(x: Array, repeat: Callable[[Array], Array]) -> Array:
    """Applies the broadcast `repeat` to `x` so that its transpose sums in float32 or wider."""
    aval = jax.typeof(x)
    if jax.eval_shape(repeat, x).size == aval.size:
        return repeat(x)
    wide = convert(x, working_dtype(aval.dtype), aval.weak_type)
    return convert(repeat(wide), aval.dtype, aval.weak_type)


def with_batch_in_front(x: Array, dim: int | None, size: Any, mesh_axis: Any) -> Array:
    """Moves vmap's axis to the front of an operand, or broadcasts an unmapped operand along it."""
    if dim is not None:
        return jnp.moveaxis(x, dim, 0)
    return repeated(x, lambda x: batching.bdim_at_front(x, None, size, mesh_axis))


def _linear_part(
    primitive: Primitive, x: Any, indices: Array, *base: Any, out_sharding: Any, **params: Any
) -> Array:
    if primitive is gather_p:
        params["fill"] = Fill.of(0, x.dtype)
    if is_zero(x):
        return resharded(base[0], out_sharding)
    tables = (table for table in base if not is_zero(table))
    return bind(primitive, x, indices, *tables, out_sharding=out_sharding, **params)


def resharded(x: Array, sharding: Any) -> Array:
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    value = primitive.bind(*primals, **params)
    if all(map(is_zero, tangents[::2])) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, _linear_part(primitive, tangents[0], primals[1], *tangents[2:], **params)


def _taylor(primitive: Primitive, primals: Any, series: Any, **params: Any) -> tuple[Array, Any]:
    terms = [
        _linear_part(primitive, x, primals[1], *base, **params) for x, *base in zip(*series[::2])
    ]
    return primitive.bind(*primals, **params), terms


def _modes_of_transpose(mode: str, transposed_mode: str | None) -> dict[str, Any]:
    return {"mode": transposed_mode, "transposed_mode": mode} if transposed_mode else {"mode": mode}


def _transpose_gather(
    ct: Any,
    x: Any,
    indices: Array,
    *,
    axis: int,
    mode: str,
    fill: Fill,
    out_sharding: Any,
    transposed_mode: str | None = None,
    **shared: Any,
) -> list[Any]:
    if is_zero(ct):
        return [None, None]
    shared |= {
        "axis": axis,
        "size": x.aval.shape[axis],
        **_modes_of_transpose(mode, transposed_mode),
    }
    return [as_cotangent(x, functools.partial(bind, scatter_add_p, ct, indices, **shared)), None]


def _transpose_scatter(
    ct: Any,
    updates: Any,
    indices: Array,
    *base: Any,
    mode: str,
    dtype: Any = None,
    transposed_mode: str | None = None,
    **shared: Any,
) -> list[Any]:
    cotangents: list[Any] = [None] * (2 + len(base))
    if not is_zero(ct) and ad.is_undefined_primal(updates):
        rounded = ct.astype(updates.aval.dtype) if dtype else ct
        modes = _modes_of_transpose(mode, transposed_mode)
        cotangents[0] = read_back(rounded, indices, updates.aval, 0, **modes, **shared)
    if not is_zero(ct) and base and ad.is_undefined_primal(base[0]):
        cotangents[2] = resharded(ct, sharding_of(base[0].aval))
    return cotangents


def batch(
    primitive: Primitive,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    axis: int,
    batch_dims: int,
    out_sharding: Any,
    **params: Any,
) -> tuple[Any, Any]:
    """The batching rule of gather, and of every primitive with the operands of scatter_add."""
    mapped, dim = next((jax.typeof(a), d) for a, d in zip(operands, dims) if d is not None)
    mesh_axis = mapped.sharding.spec.partitions[dim]
    if out_sharding is None and primitive is not gather_p and mesh_axis is not None:
        out_sharding = mapped.sharding.update(spec=jax.P())

    def moved(k: int, to: int) -> Array:
        if (own := dims[k]) is not None:
            return jnp.moveaxis(operands[k], own, to)
        return jnp.moveaxis(
            with_batch_in_front(operands[k], None, mapped.shape[dim], mesh_axis), 0, to
        )

    if dims[1] is None:  # One more outer dimension.
        operands = [x if k == 1 else moved(k, batch_dims) for k, x in enumerate(operands)]
        out_dim, axis = batch_dims, axis + 1
    elif dims[0] is None and primitive is gather_p:  # More indices into the same table.
        operands, out_dim = [operands[0], moved(1, batch_dims)], axis
        # The promises held within each batch element, but not across the batch.
        for promise in "indices_are_sorted", "unique_indices":
            params.pop(promise, None)
    else:
        operands = [moved(k, 0) for k in range(len(operands))]
        out_dim, axis, batch_dims = 0, axis + 1, batch_dims + 1
    out_sharding = shardings.with_dimension(out_sharding, out_dim, mesh_axis)
    params |= {"axis": axis, "batch_dims": batch_dims, "out_sharding": out_sharding}
    result = bind(primitive, *operands, **params)
    return result, [out_dim] * len(result) if primitive.multiple_results else out_dim


gather_p = define(
    "gather",
    GATHER,
    result=_gather_result,
    jvp=_jvp,
    batch=batch,
    taylor=_taylor,
    transpose=_transpose_gather,
)
scatter_add_p = define(
    "scatter_add",
    SCATTER_ADD,
    result=table_type,
    jvp=_jvp,
    batch=batch,
    taylor=_taylor,
    transpose=_transpose_scatter,
)
