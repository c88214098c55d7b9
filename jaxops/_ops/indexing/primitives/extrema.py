"""The primitive segment_reduce, for the reductions that are not linear.

It has the operands and parameters of scatter_add. With the `reduction` "max" or "min" it gives one
table. With "softmax" it gives two in the working dtype: the maximum, which counts as a constant for
derivatives, and the sum of ``exp(data - maximum)``.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxops._core.errors import check_option
from jaxops._core.primitive import bind, define, is_zero
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import is_tie, softmax_shift
from jaxops._ops.indexing.primitives import slices
from jaxops._ops.indexing.routes.scatter import SEGMENT_REDUCE


def _result(
    data: ShapedArray, indices: ShapedArray, *, reduction: str, **params: Any
) -> list[ShapedArray]:
    check_option("segment_reduce", "reduction", reduction, ("max", "min", "softmax"))
    table = slices.table_type(data, indices, **params)
    return (
        [table.update(dtype=working_dtype(data.dtype))] * 2 if reduction == "softmax" else [table]
    )


def softmax_terms(data: Array, indices: Array, largest: Array, **params: Any) -> Array:
    """``exp(data - maximum)`` in the working dtype, and 0 with zero derivatives for padding."""
    shift = softmax_shift(slices.read_back(largest, indices, data, np.inf, **params))
    return jnp.exp(jnp.where(shift == np.inf, -np.inf, data.astype(shift.dtype) - shift))


def _jvp(
    primitive: Primitive, primals: Any, tangents: Any, *, reduction: str, **params: Any
) -> Any:
    (data, indices), tangent = primals, tangents[0]
    values = primitive.bind(*primals, reduction=reduction, **params)
    zero = ad.Zero(jax.typeof(values[0]).to_tangent_aval())
    if is_zero(tangent) or not jnp.issubdtype(data.dtype, jnp.inexact):
        return values, [zero] * len(values)
    working, extreme = working_dtype(data.dtype), lax.stop_gradient(values[0])

    def summed(terms: Array) -> Array:
        return bind(slices.scatter_add_p, terms, indices, dtype=working, **params)

    if reduction == "softmax":
        terms = softmax_terms(data, indices, extreme, **params)
        return values, [zero, summed(terms * tangent.astype(working))]
    tied = is_tie(data, slices.read_back(extreme, indices, data, 0, **params))
    ties = jnp.maximum(summed(tied.astype(data.dtype)), 1)
    return values, [(summed(jnp.where(tied, tangent, 0)) / ties).astype(data.dtype)]


segment_reduce_p = define(
    "segment_reduce",
    SEGMENT_REDUCE,
    result=_result,
    jvp=_jvp,
    batch=slices.batch,
    multiple_results=True,
)
