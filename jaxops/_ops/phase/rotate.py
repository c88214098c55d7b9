"""The op `rotate`, which applies a rotary position embedding.

The primitive rotates every feature of `x`, so it is bilinear in `x` and `z`. Its operands have
equal ranks, and their leading axes broadcast. Its parameter `dtype` is the result's dtype, so that
a sum of rotations of 16-bit floats can be rounded only once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxops._core.elementwise import batch_elementwise, broadcast_like, summed_to_operands
from jaxops._core.errors import check_option
from jaxops._core.lowering import Routes
from jaxops._core.op import Call, Request, jitted, op
from jaxops._core.operands import check_dtype, check_real, convert, operand, promote_inexact
from jaxops._core.primitive import bind, define, is_zero
from jaxops._core.target import Target
from jaxops._math.dtypes import working_dtype
from jaxops._math.fusion import computed_once
from jaxops._math.words import bits

_PAIRINGS = ("halves", "adjacent")


@op("x", "z")
def rotate(
    x: ArrayLike, z: ArrayLike, *, pairs: Literal["halves", "adjacent"] = "halves"
) -> Call[Array]:
    """Applies a rotary embedding (RoPE): multiplies feature pairs, as complex numbers, by `z`.

    With ``r = z.shape[-1]``, the first ``2*r`` features of `x` are rotated and the rest are
    unchanged. The op computes in float32 or wider, and is differentiable in `x` and in `z`.

    Args:
        x: real numbers, with the features on the last axis.
        z: one complex number for each pair, as `polar` or `phasor` gives them. Its leading axes
            broadcast to those of `x`.
        pairs: which features form a pair. Pair `i` is the features ``(i, i + r)`` for "halves", and
            ``(2*i, 2*i + 1)`` for "adjacent".

    Returns:
        An array with the shape and dtype of `x`. Integers become floats, as in `jax.numpy.cos`.

    Examples:
        >>> x, z = jnp.arange(1.0, 6.0), jnp.array([1j, 1])
        >>> print(rotate(x, z))
        [-3.  2.  1.  4.  5.]
        >>> print(rotate(x, z, pairs="adjacent"))
        [-2.  1.  3.  4.  5.]
    """
    check_option("rotate", "pairs", pairs, _PAIRINGS)
    return Call(_rotate, (operand("rotate", "x", x), operand("rotate", "z", z)), options=pairs)


@jitted
def _rotate(request: Request, x: Array, z: Array) -> Array:
    check_real("rotate", "x", x)
    check_dtype("rotate", "z", z, "complex, as polar and phasor give it", jnp.complexfloating)
    got = f"got x of shape {x.shape} and z of shape {z.shape}"
    if not x.ndim or not z.ndim or 2 * z.shape[-1] > x.shape[-1]:
        raise ValueError(
            f"rotate: the last axis of x must have two features for each on that of z; {got}."
        )
    if z.ndim > x.ndim or any(n not in (1, m) for n, m in zip(z.shape[-2::-1], x.shape[-2::-1])):
        raise ValueError(f"rotate: the leading axes of z must broadcast to those of x; {got}.")
    [x], z = promote_inexact(x), lax.broadcast_to_rank(z, x.ndim)
    turn = functools.partial(bind, rotate_p, pairs=request.options, dtype=x.dtype)
    width = 2 * z.shape[-1]
    if width == x.shape[-1]:
        return turn(x, z)
    first, rest = lax.split(x, (width, x.shape[-1] - width), x.ndim - 1)
    turned = turn(first, z)
    rest = broadcast_like(rest, jax.typeof(turned).update(shape=rest.shape))  # z may be sharded.
    return lax.concatenate([turned, rest], x.ndim - 1)


# The XLA implementation.


def _members(x: Array, pairs: str) -> Sequence[Array]:
    """The first and the second members of all pairs."""
    if pairs == "halves":
        return jnp.split(x, 2, axis=-1)
    return [lax.slice_in_dim(x, min(k, x.shape[-1]), None, 2, axis=-1) for k in (0, 1)]


def _product(members: Sequence[Array], cos: Array, sin: Array, dtype: np.dtype) -> list[Array]:
    a, b = (x.astype(cos.dtype) for x in members)
    return [(a * cos - b * sin).astype(dtype), (a * sin + b * cos).astype(dtype)]


def _adjacent_in_words(x: Array, cos: Array, sin: Array) -> Array:
    """Reads and writes each pair of 16-bit floats as one uint32."""
    words = lax.bitcast_convert_type(x.reshape(*x.shape[:-1], cos.shape[-1], 2), np.uint32)
    a, b = (lax.bitcast_convert_type(w.astype(np.uint16), x.dtype) for w in (words, words >> 16))
    low, high = (bits(y).astype(np.uint32) for y in _product((a, b), cos, sin, x.dtype))
    return lax.bitcast_convert_type(low | (high << 16), x.dtype)


def _adjacent_by_columns(x: Array, cos: Array, sin: Array, dtype: np.dtype) -> Array:
    """Multiplies each member by its column of the rotation matrix, with nothing to interleave."""
    a, b = jnp.split(x.astype(cos.dtype).reshape(*x.shape[:-1], cos.shape[-1], 2), 2, axis=-1)
    top, cos, sin = lax.iota(np.int32, 2) == 0, cos[..., None], sin[..., None]
    return (a * jnp.where(top, cos, sin) + b * jnp.where(top, -sin, cos)).astype(dtype)


def _halves_by_padding(first: Array, second: Array) -> Array:
    """Joins the halves in one fusion. With a concatenation, XLA on a CPU would store each first."""
    zero, count = first.dtype.type(-0.0), first.shape[-1]  # A sum with -0.0 changes nothing.
    leading = [(0, 0, 0)] * (first.ndim - 1)
    first = lax.pad(first, zero, [*leading, (0, count, 0)])
    return first + lax.pad(second, zero, [*leading, (count, 0, 0)])


def _joined(target: Target, join: Callable[..., Array], members: Sequence[Array]) -> Array:
    """Concatenates or stacks. On a CPU, 16-bit floats go as integers, or older JAX widens them."""
    if target.platform != "cpu" or members[0].dtype.itemsize != 2:
        return join(members, axis=-1)
    return lax.bitcast_convert_type(join(list(map(bits, members)), axis=-1), members[0].dtype)


def _xla(target: Target, x: Array, z: Array, *, pairs: str, dtype: np.dtype) -> Array:
    wide = jnp.promote_types(working_dtype(x.dtype), z.real.dtype)
    cos, sin = z.real.astype(wide), z.imag.astype(wide)
    if target.platform == "cpu" and z.shape[:-1] != x.shape[:-1]:
        # Otherwise XLA recomputes them for each head.
        cos, sin = computed_once(cos), computed_once(sin)
    wide_on_cpu = target.platform == "cpu" and min(x.dtype.itemsize, dtype.itemsize) >= 4
    if pairs == "halves":
        halves = _product(_members(x, pairs), cos, sin, dtype)
        if wide_on_cpu:  # With 16-bit floats, padding takes two to seven times as long.
            return _halves_by_padding(*halves)
        return _joined(target, jnp.concatenate, halves)
    on_gpu = target.platform in ("cuda", "rocm")
    # An export cannot fill in the symbolic shapes of a view with another item size.
    is_static = not any(map(export.is_symbolic_dim, (*x.shape, *z.shape)))
    if on_gpu and is_static and x.dtype == dtype and dtype.itemsize == 2:
        turned = _adjacent_in_words(x, cos, sin)
    elif on_gpu or wide_on_cpu:
        # On a CPU this takes half the time of the next form in float32, and twice it in bfloat16.
        turned = _adjacent_by_columns(x, cos, sin, dtype)
    else:
        turned = _joined(target, jnp.stack, _product(_members(x, pairs), cos, sin, dtype))
    return turned.reshape(*turned.shape[:-2], x.shape[-1])


# The rules.


def _result(x: ShapedArray, z: ShapedArray, *, pairs: str, dtype: np.dtype) -> ShapedArray:
    """The type of `x`, with its leading axes broadcast and sharded as in a product with `z`."""
    check_option("rotate", "pairs", pairs, _PAIRINGS)

    def product(x: Array, z: Array) -> Array:
        return x * lax.real(z).sum(-1, keepdims=True).astype(x.dtype)

    [result] = jax.make_jaxpr(product)(x, z).out_avals
    return result.update(dtype=dtype, weak_type=x.weak_type)


def _sum(factors: Sequence[tuple[Array, Array]], *, pairs: str, dtype: np.dtype) -> Array:
    """The sum of the rotations of each ``(x, z)``, rounded once."""
    wide = working_dtype(dtype) if len(factors) > 1 else dtype
    terms = [bind(rotate_p, x, z, pairs=pairs, dtype=wide) for x, z in factors]
    total = functools.reduce(lax.add, terms)
    return convert(total, dtype, jax.typeof(total).weak_type)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    (x, z), (dx, dz) = primals, tangents
    factors = [pair for pair in ((dx, z), (x, dz)) if not any(map(is_zero, pair))]
    return primitive.bind(x, z, **params), _sum(factors, **params)


def _taylor(primitive: Primitive, primals: Any, series: Any, **params: Any) -> tuple[Array, Any]:
    xs, zs = ([first, *rest] for first, rest in zip(primals, series))
    terms = [_sum(list(zip(xs, zs[order::-1])), **params) for order in range(1, len(xs))]
    return primitive.bind(*primals, **params), terms


def _transpose(ct: Any, x: Any, z: Any, *, pairs: str, dtype: np.dtype) -> list[Any]:
    """The cotangents, before their sums over the axes along which an operand is broadcast."""
    if ad.is_undefined_primal(x) and ad.is_undefined_primal(z):
        raise TypeError(
            "rotate: cannot transpose a function that is not linear. rotate is linear in x and "
            "in z, but not in both at once."
        )
    if is_zero(ct):
        return [None, None]
    if ad.is_undefined_primal(x):
        wide = x.aval.dtype if x.aval.shape == ct.shape else working_dtype(x.aval.dtype)
        return [bind(rotate_p, ct, lax.conj(z), pairs=pairs, dtype=wide), None]
    wide = max(working_dtype(x.dtype), jnp.finfo(z.aval.dtype).dtype)
    (a, b), (c, d) = (_members(jnp.asarray(y, wide), pairs) for y in (x, ct))
    return [None, lax.complex(a * c + b * d, b * c - a * d)]


rotate_p = define(
    "rotate",
    Routes("rotate", _xla, per_shard=lambda *args, **params: None),
    result=_result,
    jvp=_jvp,
    batch=batch_elementwise,
    taylor=_taylor,
    transpose=functools.partial(summed_to_operands, _transpose),
)
