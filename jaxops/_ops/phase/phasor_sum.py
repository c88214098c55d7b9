"""phasor_sum, and the rules of its primitive.

The primitive's operands are a complex `c` of shape ``(*batch, N)``, then `x_parts` arrays of shape
``(*batch, N, D)`` that add up to the points, and then arrays of shape ``(*batch, M, D)`` that add
up to the frequencies. A batch axis of size 1 broadcasts.

The transpose in `c` is the same primitive with the points and the frequencies swapped. A derivative
in the points or the frequencies is also the same primitive, with an extra channel for each of the
``D`` dimensions. So it is closed under differentiation.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxops._core.elementwise import broadcast_like, summed_to_operands
from jaxops._core.op import Call, Implementation, Request, jitted, op
from jaxops._core.operands import align_ranks, check_number, convert, operand
from jaxops._core.primitive import bind, define, is_zero, taylor_by_jvps
from jaxops._math.turns import total
from jaxops._ops.phase.factors import as_planned, complex_dtype, keep_bits, parts_of, promotable
from jaxops._ops.phase.phasor_sum_routes import ROUTES, result_shape, result_sharding
from jaxops._ops.phase.split import Split


@op("c", "x", "freq", conform=functools.partial(as_planned, "phasor_sum"))
def phasor_sum(
    c: ArrayLike,
    x: ArrayLike | Split,
    freq: ArrayLike | Split,
    *,
    implementation: Implementation = "auto",
) -> Call[Array]:
    """The Fourier sum ``out[..., m] = sum_j c[..., j] * exp(2j*pi * dot(freq[m], x[j]))``.

    This is a direct non-uniform DFT: neither the points nor the frequencies need lie on a grid. The
    ``M × N`` matrix of phases is never materialised, for the value or for any derivative. Each
    phase is accurate to 2e-6 rad, however large it is, and the terms are added in a fixed order.
    Negate `freq` for the opposite sign of the exponent.

    Args:
        c: the ``[..., N]`` coefficients, real or complex. Its leading axes, such as coils or
            channels, share the work of computing the sines and cosines.
        x: the ``[N, D]`` or ``[N]`` points, in any form that `phasor` takes.
        freq: the ``[M, D]`` or ``[M]`` frequencies in cycles per unit of `x`, in any form that
            `phasor` takes.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.

    Returns:
        The ``[..., M]`` sums: complex64, or complex128 if JAX would promote an operand to that.

    Examples:
        >>> times, tones = jnp.arange(4), jnp.array([0.0, 0.25, 0.5])
        >>> print(abs(phasor_sum(jnp.array([1.0, 0.0, -1.0, 0.0]), times, tones)))
        [0. 2. 0.]
    """
    factors = keep_bits("phasor_sum", "x", x), keep_bits("phasor_sum", "freq", freq)
    return Call(_phasor_sum, (operand("phasor_sum", "c", c), *factors), implementation)


@jitted
def _phasor_sum(request: Request, c: Array, x: Array | Split, freq: Array | Split) -> Array:
    check_number("phasor_sum", "c", c)
    points, frequencies = (
        jnp.broadcast_arrays(*align_ranks("phasor_sum", parts_of("phasor_sum", name, factor)))
        for name, factor in (("x", x), ("freq", freq))
    )
    _check_shapes(c.shape, points[0].shape, frequencies[0].shape)
    c, *parts = map(promotable, (c, *points, *frequencies))
    dtype = complex_dtype(c, *parts)
    parts = [lax.broadcast_to_rank(x[:, None] if x.ndim == 1 else x, c.ndim + 1) for x in parts]
    c = convert(c, dtype, weak_type=False)
    return bind(phasor_sum_p, c, *parts, x_parts=len(points), **request.route)


def _check_shapes(c: tuple, x: tuple, freq: tuple) -> None:
    if not (len(x) in (1, 2) and len(freq) in (1, 2) and (x[1:] or (1,)) == (freq[1:] or (1,))):
        raise ValueError(
            "phasor_sum: x and freq must have the shapes [N, D] and [M, D], or [N] and [M]; got "
            f"{x} and {freq}. Use jax.vmap for a batch of them."
        )
    if c[-1:] != x[:1]:
        raise ValueError(
            f"phasor_sum: the last axis of c must have a coefficient for each of the {x[0]} points "
            f"of x; got the shape {c}."
        )


def _result(c: ShapedArray, *parts: ShapedArray, x_parts: int, **_: Any) -> ShapedArray:
    sides = [{part.shape[-2:] for part in side} for side in (parts[:x_parts], parts[x_parts:])]
    fits = all(part.ndim == c.ndim + 1 for part in parts) and list(map(len, sides)) == [1, 1]
    if not fits or c.dtype.kind != "c":
        got = ", ".join(aval.str_short() for aval in (c, *parts))
        raise ValueError(f"phasor_sum: the primitive cannot take {got} with {x_parts=}.")
    _check_shapes(c.shape, *(side.pop() for side in sides))
    sharding = result_sharding((c, *parts), x_parts)
    return c.update(shape=result_shape(c, *parts), weak_type=False, sharding=sharding)


def _by_dimension(parts: Sequence[Array], dtype: np.dtype) -> Array:
    """The sum of the parts, with the coordinate axis ``D`` moved to the front."""
    return jnp.moveaxis(total(list(map(jnp.asarray, parts)), dtype), -1, 0)


def _stacked(first: Array, rest: Array) -> Array:
    """Prepends `first` to `rest` as one more channel on axis 0."""
    rest = _whole_first_axis(rest)
    channel = jax.typeof(rest).update(shape=(1, *rest.shape[1:]))
    return jnp.concatenate([broadcast_like(first[None], channel), rest])


def _whole_first_axis(x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    if sharding.spec.partitions[0] is None:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(None, *sharding.spec[1:])))


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    (c, *parts), count = map(jnp.asarray, primals), params["x_parts"]
    x, freq = parts[:count], parts[count:]
    dc, sides = tangents[0], (tangents[1 : 1 + count], tangents[1 + count :])
    dx, dfreq = ([t for t in side if not is_zero(t)] for side in sides)

    def sums(first: Any, factors: Sequence[Array], weights: Sequence[Array]) -> tuple[Array, Array]:
        """In one pass: the Fourier sum of `first`, and the tangent of `c`'s sum in the phases."""
        channels = c[None] * _by_dimension(factors, c.dtype)
        channels = channels if is_zero(first) else _stacked(first, channels)
        result = bind(primitive, channels, *(part[None] for part in parts), **params)
        moments = result if is_zero(first) else result[1:]
        change = (moments * _by_dimension(weights, c.dtype)).sum(0) * c.dtype.type(2j * np.pi)
        return (first if is_zero(first) else result[0]), change

    value, *terms = sums(c, x, dfreq) if dfreq else [primitive.bind(*primals, **params)]
    if dx:
        terms.extend(sums(dc, dx, freq))
    elif not is_zero(dc):
        terms.append(bind(primitive, dc, *parts, **params))
    return value, functools.reduce(operator.add, (term for term in terms if not is_zero(term)))


def _transpose(ct: Any, c: Any, *parts: Any, x_parts: int, **params: Any) -> list[Any]:
    if any(map(ad.is_undefined_primal, parts)):
        raise TypeError(
            "phasor_sum: cannot transpose a function that is not linear. phasor_sum is linear only "
            "in c."
        )
    if is_zero(ct):
        return [None] * (1 + len(parts))
    swapped = *parts[x_parts:], *parts[:x_parts]
    in_c = bind(phasor_sum_p, ct, *swapped, x_parts=len(parts) - x_parts, **params)
    return [in_c, *[None] * len(parts)]


def _reshaped(x: Array, shape: Sequence[Any], partitions: Sequence[Any]) -> Array:
    sharding = jax.typeof(x).sharding.update(spec=jax.P(*partitions))
    return lax.reshape(x, shape, out_sharding=sharding if any(partitions) else None)


def _merged(freq: Array) -> Array:
    """Merges `size` and `M` in ``(*batch, size, M, D)``, keeping the mesh axes of both."""
    *batch, size, count, dimensions = freq.shape
    *leading, first, second, last = jax.typeof(freq).sharding.spec.partitions
    names = tuple(jax.tree.leaves([first, second])) or None
    return _reshaped(freq, (*batch, size * count, dimensions), (*leading, names, last))


def _batch(primitive: Primitive, operands: Any, dims: Any, **params: Any) -> tuple[Array, int]:
    first = 1 + params["x_parts"]
    if all(dim is None for dim in dims[:first]):
        # If only the frequencies are mapped, merge them into one longer list. The gradient in `c`
        # then needs no separate row for each batch element.
        freq = jnp.broadcast_arrays(
            *(
                jnp.expand_dims(x, -3) if dim is None else jnp.moveaxis(x, dim, -3)
                for x, dim in zip(operands[first:], dims[first:])
            )
        )
        sums = bind(primitive, *operands[:first], *map(_merged, freq), **params)
        leading, own = (jax.typeof(x).sharding.spec.partitions for x in (sums, freq[0]))
        shape = *sums.shape[:-1], *freq[0].shape[-3:-1]
        return _reshaped(sums, shape, (*leading[:-1], *own[-3:-1])), sums.ndim - 1
    moved = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    return bind(primitive, *moved, **params), 0


phasor_sum_p = define(
    "phasor_sum",
    ROUTES,
    result=_result,
    jvp=_jvp,
    batch=_batch,
    taylor=taylor_by_jvps,
    transpose=functools.partial(summed_to_operands, _transpose),
)
