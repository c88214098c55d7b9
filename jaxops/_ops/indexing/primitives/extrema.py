"""The primitive segment_reduce, for the reductions that are not linear.

It has the operands and parameters of scatter_add. If `reduction` is "max" or "min", it returns one
table. For "softmax" it returns two, in float32 or wider: each segment's maximum, which is treated
as a constant in derivatives, and its sum of ``exp(data - maximum)``.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxops._core.elementwise import define_elementwise
from jaxops._core.errors import check_option
from jaxops._core.primitive import bind, define, is_zero
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import is_tie
from jaxops._ops.indexing.primitives import slices
from jaxops._ops.indexing.routes.sums import SEGMENT_REDUCE


def _result(
    data: ShapedArray, indices: ShapedArray, *, reduction: str, **params: Any
) -> list[ShapedArray]:
    check_option("segment_reduce", "reduction", reduction, ("max", "min", "softmax"))
    table = slices.table_type(data, indices, **params)
    return (
        [table.update(dtype=working_dtype(data.dtype))] * 2 if reduction == "softmax" else [table]
    )


# The mask comes after the exponential, since a CPU would not vectorise one that follows a mask. The
# derivatives come from the definition, whose inner mask keeps a NaN in the padding out of them.
masked_exp_p = define_elementwise(
    "masked_exp",
    op="segment_softmax",
    definition=lambda x, counts: jnp.where(counts, lax.exp(jnp.where(counts, x, 0)), 0),
    xla=lambda target, x, counts: jnp.where(counts, lax.exp(x), 0),
)


def softmax(data: Array, indices: Array, **params: Any) -> Array:
    """The softmax of each segment, in the working dtype. Padding gives 0, whatever it holds."""
    largest, total = bind(segment_reduce_p, data, indices, reduction="softmax", **params)
    params.pop("alone", None)  # The gathers fuse with the arithmetic around them.
    clipping: dict[str, Any] = params | {"mode": "clip"}
    largest = slices.read_back(largest, indices, data, 0, **clipping)
    total = slices.read_back(total, indices, data, 0, **params)
    terms = bind(masked_exp_p, data.astype(total.dtype) - largest, total != 0)
    return terms / jnp.where(total == 0, 1, total)


def _series(
    changes: Sequence[Array],
    extreme: Array,
    data: Array,
    indices: Array,
    *,
    reduction: str,
    **params: Any,
) -> list[Array]:
    """The Taylor coefficients of the last result, from those of `data`."""
    working, extreme = working_dtype(data.dtype), lax.stop_gradient(extreme)

    def summed(terms: Array) -> Array:
        return bind(slices.scatter_add_p, terms, indices, dtype=working, **params)

    if reduction == "softmax":
        # The coefficients of an exponential follow from its derivative, exp(x) * x'.
        shift = slices.read_back(extreme, indices, data, np.inf, **params)
        powers = [jnp.exp(jnp.where(jnp.isinf(shift), -np.inf, data.astype(working) - shift))]
        for k in range(1, len(changes) + 1):
            terms = [j / k * powers[k - j] * changes[j - 1].astype(working) for j in range(1, k)]
            powers.append(sum(terms, powers[0] * changes[k - 1].astype(working)))
        return list(map(summed, powers[1:]))
    tied = is_tie(data, slices.read_back(extreme, indices, data, 0, **params))
    ties = jnp.maximum(summed(tied.astype(data.dtype)), 1)
    return [(summed(jnp.where(tied, change, 0)) / ties).astype(data.dtype) for change in changes]


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    values = primitive.bind(*primals, **params)
    zeros = [ad.Zero(jax.typeof(value).to_tangent_aval()) for value in values]
    if is_zero(tangents[0]) or not jnp.issubdtype(primals[0].dtype, jnp.inexact):
        return values, zeros
    return values, [*zeros[1:], *_series(tangents[:1], values[0], *primals, **params)]


def _taylor(primitive: Primitive, primals: Any, series: Any, **params: Any) -> Any:
    values = primitive.bind(*primals, **params)
    zeros = [[jnp.zeros_like(value)] * len(series[0]) for value in values[1:]]
    return values, [*zeros, _series(series[0], values[0], *primals, **params)]


segment_reduce_p = define(
    "segment_reduce",
    SEGMENT_REDUCE,
    result=_result,
    jvp=_jvp,
    batch=slices.batch,
    taylor=_taylor,
    multiple_results=True,
)
