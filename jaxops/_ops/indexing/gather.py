"""gather."""

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, Protocol, cast, overload

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxops._core.errors import check_option
from jaxops._core.op import Call, Implementation, Request, jitted, op
from jaxops._core.operands import integers_as, operand
from jaxops._core.primitive import bind
from jaxops._ops.indexing.indices import Indices, checked_indices
from jaxops._ops.indexing.options import (
    OutSharding,
    checked_axis,
    checked_fill,
    checked_sharding,
    default_fill,
    is_key,
)
from jaxops._ops.indexing.primitives import Fill, gather_p
from jaxops._ops.indexing.quantized import Quantized

Mode = Literal["fill", "clip", "wrap", "raise"]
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


def _conform(arguments: Mapping[str, Any], operands: tuple, planned: tuple) -> tuple:
    """A list of indices has no dtype of its own, so it takes the planned one."""
    x, indices = operands
    if isinstance(indices, np.ndarray) and not hasattr(arguments["indices"], "dtype"):
        return x, integers_as(indices, planned[1].dtype)
    return operands


@_keeps_quantized
@op("x", "indices", conform=_conform)
def gather(
    x: ArrayLike | Quantized,
    indices: Indices,
    axis: int = 0,
    *,
    mode: Mode = "fill",
    fill_value: Any = None,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Call[Array | Quantized]:
    """The slices of `x` at `indices` along `axis`.

    This is Samsung ONE's CLGatherExKernel, ONNX Gather and `numpy.take`. Its gradient is a
    scatter-add in a fixed order, which sums halves in float32 and rounds once.

    Args:
        x: an array of any dtype, or a `Quantized`.
        indices: integers of any dtype and rank, or a list. For an axis of size ``n``, those in
            ``[-n, n)`` are valid.
        axis: counted from the outermost dimension, or from the innermost if negative.
        mode: what another index gives. "fill": `fill_value`, and no gradient. "clip": the nearer
            end. "wrap": the index modulo ``n``. "raise": IndexError, or for traced indices a
            check, which needs `jax.experimental.checkify.checkify` around the function.
        fill_value: a constant. The default is NaN for floats, the most negative value for signed
            integers, the largest for unsigned ones, True for bool, and a `Quantized`'s zero point.
            PRNG keys take only the default, whose bits are all set.
        deterministic: False lets the gradient use atomics where they are faster.
        out_sharding: the result's sharding on an explicit mesh. It is needed if `axis` is sharded,
            or if `x` and `indices` are sharded over the same mesh axis.
        implementation: "auto", "xla" or "pallas". The gradient takes the same route.

    Returns:
        `x`'s shape with `axis` replaced by the shape of `indices`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> gather(x, [-1, 0, 3], axis=1)
        Array([[ 3.,  1., nan],
               [ 6.,  4., nan]], dtype=float32)
        >>> jax.grad(lambda x: gather(x, [1, 1]).sum())(x)
        Array([[0., 0., 0.],
               [2., 2., 2.]], dtype=float32)
    """
    x = x if isinstance(x, Quantized) else operand("gather", "x", x)
    check_option("gather", "mode", mode, ("fill", "clip", "wrap", "raise"))
    if not isinstance(deterministic, bool | np.bool_):
        raise ValueError(f"gather: deterministic must be True or False; got {deterministic!r}.")
    shape = getattr(x, "shape", ())
    axis = checked_axis("gather", axis, len(shape))
    indices = checked_indices("gather", indices, shape[axis], axis, mode)
    options = _Options(
        axis,
        "fill" if mode == "raise" else mode,
        None if fill_value is None else checked_fill("gather", fill_value, x),
        bool(deterministic),
        None if out_sharding is None else checked_sharding("gather", out_sharding),
    )
    return Call(_gather, (x, indices), implementation, options)


class _Options(NamedTuple):
    axis: int
    mode: str
    fill: Fill | None
    deterministic: bool
    out_sharding: NamedSharding | None


@jitted
def _gather(request: Request, x: Any, indices: Array) -> Any:
    def take(x: Array, default: Fill) -> Array:
        params = request.options._replace(fill=request.options.fill or default)._asdict()
        return bind(gather_p, x, indices, batch_dims=0, **params, **request.route)

    if isinstance(x, Quantized):
        return jax.tree.map(lambda values: take(values, Fill.of(x.zero_point, x.dtype)), x)
    if is_key(x):
        data = jax.random.key_data(x)
        return jax.random.wrap_key_data(take(data, default_fill(data)), impl=jax.random.key_impl(x))
    return take(x, default_fill(x))
