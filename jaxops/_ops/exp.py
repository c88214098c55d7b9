"""The exponential of a whole array, or of only its first elements."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxops._core.elementwise import define_elementwise
from jaxops._core.op import Call, Implementation, Request, jitted, op
from jaxops._core.operands import check_dtype, integers_as, operand, promote_inexact
from jaxops._core.shape import Shape
from jaxops._core.target import Target
from jaxops._kernels import formulas
from jaxops._math import exp as maths


def _conform(arguments: Mapping[str, Any], operands: tuple, planned: tuple) -> tuple:
    """Converts `count` to the form that a plan was compiled for.

    A host count is a list with an index for each axis, and a device count is a scalar array.
    """
    x, count, dst = operands
    if isinstance(count, Array) and isinstance(planned[1], list):
        clamped = min(max(int(count), 0), np.size(x))
        return x, _prepare_count(clamped, Shape(np.shape(x))), dst
    if isinstance(count, list) and hasattr(planned[1], "dtype"):
        return x, integers_as(arguments["count"], planned[1].dtype), dst
    return operands


@op("x", "count", "dst", remembered=("count",), conform=_conform)
def exp(
    x: ArrayLike,
    *,
    count: ArrayLike | None = None,
    dst: ArrayLike | None = None,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """Computes ``e**x``, like AscendC's ``Exp(dst, src, calCount)``, but returns a new array.

    Use it when porting code that needs `count` or `dst`. A float32 result is within 1 ULP. 16-bit
    floats are computed in float32 and rounded once.

    Args:
        x: an array of any numeric dtype. Integers are promoted to floats, and complex numbers
            behave as in `jax.numpy.exp`.
        count: how many elements to exponentiate, in row-major order. The default is all of them. A
            traced count is clamped to ``[0, x.size]``. A NaN or an overflow in the unused part of
            `x` or `dst` never reaches a gradient.
        dst: the array that supplies the elements after the first `count`. It must have the result's
            shape and dtype. The default is `x`.
        implementation: "auto", "xla", "pallas" or "llvm".

    Examples:
        >>> exp(jnp.arange(4, dtype=jnp.float16))
        Array([ 1.   ,  2.719,  7.39 , 20.08 ], dtype=float16)
        >>> exp(jnp.zeros(4), count=2, dst=jnp.full(4, 7.0))
        Array([1., 1., 7., 7.], dtype=float32)
    """
    x = operand("exp", "x", x)
    if dst is not None:
        dst = operand("exp", "dst", dst)
    if count is not None:
        count = _prepare_count(count, Shape(np.shape(x)))
    return Call(_exp, (x, count, dst), implementation)


def _prepare_count(count: Any, shape: Shape) -> Any:
    """Checks `count`. A host count becomes the multi-index of the first element that it omits."""
    count = jnp.asarray(count) if export.is_symbolic_dim(count) else operand("exp", "count", count)
    spec = jax.ShapeDtypeStruct(np.shape(count), getattr(count, "dtype", type(count)))
    check_dtype("exp", "count", spec, "an integer", jnp.integer)
    if spec.ndim:
        raise ValueError(
            f"exp: count must be a scalar; got shape {spec.shape}. Use jax.vmap for several."
        )
    if isinstance(count, Array | jax.ShapeDtypeStruct):
        return count
    size = shape.num_elements()
    if count < 0 or (not export.is_symbolic_dim(size) and count > size):
        raise ValueError(f"exp: count must be in [0, {size}] for shape {shape.dims}; got {count}.")
    return count if export.is_symbolic_dim(size) else _unravel(int(count), shape)


def _unravel(count: Any, shape: Shape) -> list[Any]:
    """The index at a row-major position. Its first entry is not bounded by the shape."""
    index: list[Any] = []
    for size in reversed(shape[1:]):
        count, rest = divmod(count, jax.core.max_dim(size, 1))
        index.insert(0, rest)
    return [count, *index]


def _before(count: Any, x: Array) -> Array:
    """A mask of the elements before `count`. It compares per axis, as a flat index may overflow."""
    if not isinstance(count, list):
        count = _unravel(
            jnp.maximum(count, 0).astype(f"u{max(count.dtype.itemsize, 4)}"), Shape(x.shape)
        )
    if not x.ndim:
        return count[0] > 0
    mask = jnp.zeros((), bool)
    for axis in reversed(range(x.ndim)):
        shape = Shape((1,) * x.ndim).with_dim(axis, x.shape[axis])
        index = lax.broadcasted_iota(count[axis].dtype, shape, axis)
        mask = (index < count[axis]) | ((index == count[axis]) & mask)
    return mask


@jitted
def _exp(request: Request, x: Array, count: Any, dst: Array | None) -> Array:
    check_dtype("exp", "x", x, "float, complex, integer or bool", jnp.number, jnp.bool_)
    [x] = promote_inexact(x)
    if dst is not None and dst.shape != x.shape:
        raise ValueError(f"exp: dst must have the shape of x, {x.shape}; got {dst.shape}.")
    if dst is not None and dst.dtype != x.dtype:
        raise TypeError(f"exp: dst must have the dtype of the result, {x.dtype}; got {dst.dtype}.")
    if count is None:
        return exp_p.bind(x, **request.route)
    used, sharding = _before(count, x), jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:
        used, dst = jax.sharding.reshard((used, dst), sharding)
    # The inner select keeps a NaN or an overflow in the unused part out of the gradient.
    value = exp_p.bind(jnp.where(used, x, 0), implementation=request.implementation)
    return jnp.where(used, value, x if dst is None else dst)


def _formula(target: Target, x: Any) -> Array:
    return maths.exp(x, always_exp32=target.platform == "tpu", pin=target.pin)


def _cpu_formula(target: Target, x: Array) -> Array:
    """The CPU kernel's formula. It avoids `lax.exp`, which would call libm for each element."""
    return maths.exp(x, always_exp32=True, pin=target.pin)


def _wins_on_cpu(target: Target, x: Array) -> bool:
    """With AVX2 the kernel was 1.3 times as fast for 16-bit floats, and level for float32."""
    return target.alone and x.dtype.itemsize == 2 and formulas.is_long(x)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    value = primitive.bind(*primals, **params)
    return value, lax.mul(tangents[0], value)


exp_p = define_elementwise(
    "exp",
    op="exp",
    definition=lambda x, **route: lax.exp(x),
    xla=_formula,
    kernels=formulas.kernels(
        "exp",
        _formula,
        cpu_formula=_cpu_formula,
        wins_on_cpu=_wins_on_cpu,
        wins_on_gpu=formulas.alone_and_narrow,
        takes_complex=False,
    ),
    jvp=_jvp,
)
