"""The primitives gather and scatter_add, each the transpose of the other.

A table has the dimensions ``(*batch, *outer, size, *inner)``, where ``size`` is at `axis` and there
are `batch_dims` batch dimensions. Indices are ``(*batch, *count)``, and the gathered rows, or the
updates, are ``(*batch, *outer, *count, *inner)``. Only vmap makes batch dimensions.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxops._core.primitive import bind, define, is_zero
from jaxops._core.shape import Shape
from jaxops._math.indexing import table_shape
from jaxops._ops.indexing import routes
from jaxops._ops.indexing import sharding as shardings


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


def _gather_result(
    x: ShapedArray, indices: ShapedArray, *, axis: int, batch_dims: int, out_sharding: Any, **_: Any
) -> ShapedArray:
    table, count = Shape(x.shape), Shape(indices.shape[batch_dims:])
    if table.dim(axis) == 0 and count.num_elements() != 0:
        raise ValueError(
            f"gather: an empty axis takes no indices; got indices of shape {count.dims} for axis "
            f"{axis} of x, whose shape is {table.dims}."
        )
    shape = Shape((*table[:axis], *count, *table[axis + 1 :]))
    sharding = shardings.of_gathered(x, indices, axis, batch_dims, out_sharding)
    return x.update(shape=shape.dims, sharding=sharding)


def _scatter_result(
    updates: ShapedArray,
    indices: ShapedArray,
    *,
    axis: int,
    batch_dims: int,
    size: Any,
    out_sharding: Any,
    **_: Any,
) -> ShapedArray:
    index_dims = (*updates.shape[:batch_dims], *updates.shape[axis:][: indices.ndim - batch_dims])
    if index_dims != indices.shape:
        raise ValueError(
            f"scatter_add: updates must have one slice for each index; got updates of shape "
            f"{updates.shape} for indices of shape {indices.shape} and axis {axis}."
        )
    shape = table_shape(updates.shape, indices.shape, axis, batch_dims, size)
    sharding = out_sharding or updates.sharding.update(spec=jax.P())
    return updates.update(shape=shape, sharding=sharding)


def _linear_part(primitive: Primitive, x: Array, indices: Array, params: dict[str, Any]) -> Array:
    if primitive is gather_p:
        params = params | {"fill": Fill.of(0, x.dtype)}
    return bind(primitive, x, indices, **params)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    value = primitive.bind(*primals, **params)
    if is_zero(tangents[0]) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, _linear_part(primitive, tangents[0], primals[1], params)


def _taylor(primitive: Primitive, primals: Any, series: Any, **params: Any) -> tuple[Array, Any]:
    terms = [_linear_part(primitive, term, primals[1], params) for term in series[0]]
    return primitive.bind(*primals, **params), terms


def _sharding_of(linear: Any) -> Any:
    sharding = linear.aval.sharding
    return sharding if sharding.mesh.explicit_axes else None


def _transpose_gather(ct: Any, x: Any, indices: Array, *, fill: Fill, **params: Any) -> list[Any]:
    if is_zero(ct):
        return [None, None]
    params |= {"size": x.aval.shape[params["axis"]], "out_sharding": _sharding_of(x)}
    sharding = params["out_sharding"]
    if sharding is None or not sharding.spec.unreduced:
        return [bind(scatter_add_p, ct, indices, **params), None]
    # The cotangent of a `reduced` table. It is summed over devices at once, to round only once.
    params["out_sharding"] = sharding.update(spec=jax.P(*sharding.spec.partitions))
    return [jax.sharding.reshard(bind(scatter_add_p, ct, indices, **params), sharding), None]


def _transpose_scatter(ct: Any, updates: Any, indices: Array, *, size: Any, **params: Any) -> Any:
    if is_zero(ct):
        return [None, None]
    params |= {"fill": Fill.of(0, ct.dtype), "out_sharding": _sharding_of(updates)}
    return [bind(gather_p, ct, indices, **params), None]


def _batch(
    primitive: Primitive,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    axis: int,
    batch_dims: int,
    out_sharding: Any,
    **params: Any,
) -> tuple[Array, int]:
    (x, indices), (x_dim, index_dim) = operands, dims
    mapped, dim = next((jax.typeof(a), d) for a, d in zip(operands, dims) if d is not None)
    mesh_axis = mapped.sharding.spec.partitions[dim]
    if out_sharding is None and primitive is scatter_add_p and mesh_axis is not None:
        out_sharding = mapped.sharding.update(spec=jax.P())
    if index_dim is None:  # One more outer dimension.
        x, out_dim, axis = jnp.moveaxis(x, dim, batch_dims), batch_dims, axis + 1
    elif x_dim is None and primitive is gather_p:  # More indices into the same table.
        indices, out_dim = jnp.moveaxis(indices, dim, batch_dims), axis
    else:
        x = batching.bdim_at_front(x, x_dim, mapped.shape[dim], mesh_axis)
        indices = jnp.moveaxis(indices, index_dim, 0)
        out_dim, axis, batch_dims = 0, axis + 1, batch_dims + 1
    out_sharding = shardings.with_dimension(out_sharding, out_dim, mesh_axis)
    params |= {"axis": axis, "batch_dims": batch_dims, "out_sharding": out_sharding}
    return bind(primitive, x, indices, **params), out_dim


gather_p = define(
    "gather",
    routes.GATHER,
    result=_gather_result,
    jvp=_jvp,
    batch=_batch,
    taylor=_taylor,
    transpose=_transpose_gather,
)
scatter_add_p = define(
    "scatter_add",
    routes.SCATTER_ADD,
    result=_scatter_result,
    jvp=_jvp,
    batch=_batch,
    taylor=_taylor,
    transpose=_transpose_scatter,
)
