"""The primitives of the non-uniform FFTs.

Each primitive takes a complex source, and then the arrays that add up to the points, each of shape
``(*leading, count, rank)``. The modes have the shape ``(*leading, *shape)``, and the values at the
points ``(*leading, count)``. A leading axis of size 1 broadcasts. If the points broadcast along an
axis, it is a channel axis, and the channels share the per-point work. If the modes broadcast along
an axis, all the points along it share one FFT. For nufft1, the parameter `summed` lists the axes of
that second kind, and the result is summed over them.

The two primitives are each other's transpose. A derivative in the points is another transform, with
each mode multiplied by its frequency, so it is as accurate as the value. Differentiating the
spreading kernel would be less accurate.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxops._core.elementwise import summed_to_operands
from jaxops._core.partitioner import Labels, Shards
from jaxops._core.primitive import Route, Rule, bind, define, is_zero, taylor_by_jvps
from jaxops._core.target import Target
from jaxops._grids import fine_grid
from jaxops._grids.spectrum import Modes
from jaxops._math.turns import total
from jaxops._ops.grid.batching import mapped_axis
from jaxops._ops.grid.dims import labelled, result_sharding, summed_shards
from jaxops._ops.grid.points import check_linear
from jaxops._ops.grid.routes import kernel_routes
from jaxops._ops.indexing.primitives.slices import as_cotangent, sharding_of
from jaxops._ops.indexing.sharding.slices import check_rank, with_dimension


def _result_shape(kind: int, source: Any, points: Any, modes: Modes, summed: tuple) -> tuple:
    leading = lax.broadcast_shapes(source.shape[: points.ndim - 2], points.shape[:-2])
    leading = tuple(1 if axis in summed else size for axis, size in enumerate(leading))
    return (*leading, *(modes.shape if kind == 1 else points.shape[-2:-1]))


def _run(
    kind: int,
    route: str,
    target: Target,
    source: Array,
    *parts: Array,
    modes: Modes,
    summed: tuple[int, ...],
    deterministic: bool,
    **_: Any,
) -> Array:
    """Merges the leading axes into a batch, the channels, and a longer list of points."""
    shape, (*own, count, rank) = (
        _result_shape(kind, source, parts[0], modes, summed),
        parts[0].shape,
    )
    if 0 in (*shape, *source.shape, *own):
        return jnp.zeros(shape, source.dtype)
    axes = range(len(own))
    leading = lax.broadcast_shapes(source.shape[: len(own)], tuple(own))
    of_modes = shape if kind == 1 else source.shape
    roles = [2 if of_modes[k] == 1 else 1 if own[k] == 1 else 0 for k in axes]
    batch, channels, lists = (
        math.prod(leading[k] for k in axes if roles[k] == n) for n in range(3)
    )
    order = sorted(axes, key=roles.__getitem__)

    def flat(x: Array, *sizes: Any) -> Array:
        return jnp.moveaxis(x, order, axes).reshape(batch, *sizes)

    listed = [1 if role == 1 else size for role, size in zip(roles, leading)]
    points = [flat(jnp.broadcast_to(x, (*listed, count, rank)), lists * count, rank) for x in parts]
    transform = fine_grid.choose(target, modes, lists * count, source.dtype)
    if kind == 1:
        values = flat(jnp.broadcast_to(source, (*leading, count)), channels, lists * count)
        result = transform.of_points(target, route, deterministic, values, points)
    else:
        result = transform.of_modes(target, route, flat(source, channels, *modes.shape), points)
    result = result.reshape(*(shape[axis] for axis in order), *shape[len(own) :])
    return jnp.moveaxis(result, axes, order)


def _labels(kind: int, avals_in: Any, _: Any, *, modes: Modes, **__: Any) -> Labels:
    """The sharding labels. The mode axes are never sharded."""
    leading = range(avals_in[-1].ndim - 2)
    sides = [[*leading, "points"], [*leading, *[None] * len(modes.shape)]]
    source, result = sides if kind == 1 else sides[::-1]
    return [source, *[[*leading, "points", None]] * (len(avals_in) - 1), result]


def _per_shard(kind: int, local: Rule, avals_in: Any, avals_out: Any, **params: Any) -> Shards:
    *operands, result = labelled([*avals_in, *avals_out], _labels(kind, avals_in, None, **params))
    return summed_shards(lambda _, *xs: [local(*xs, **params)], operands, [result], result[0].dtype)


def _result(
    kind: int,
    source: ShapedArray,
    *parts: ShapedArray,
    modes: Modes,
    summed: tuple[int, ...],
    out_sharding: Any,
    **_: Unpack[Route],
) -> ShapedArray:
    (*own, count, rank), op = parts[0].shape, f"nufft{kind}"
    fits = source.shape[len(own) :] == ((count,) if kind == 1 else modes.shape)
    fits &= all(x.shape == parts[0].shape and x.dtype.name in ("float32", "float64") for x in parts)
    if not fits or rank != len(modes.shape) or source.dtype.kind != "c":
        got = ", ".join(aval.str_short() for aval in (source, *parts))
        raise ValueError(f"{op}: the primitive cannot take {got} for {modes}.")
    result = ShapedArray(_result_shape(kind, source, parts[0], modes, summed), source.dtype)
    check_rank(op, out_sharding, result.ndim)
    labels = _labels(kind, (source, *parts), None, modes=modes)
    *operands, own_labels = labelled([source, *parts, result], labels)
    sharding = out_sharding or result_sharding(operands, own_labels)
    return source.update(shape=result.shape, weak_type=False, sharding=sharding)


def _times_frequency(x: Array, axis: int, modes: Modes) -> Array:
    """Modes times ``iflag * 1j * k``, for the frequency ``k`` along one axis."""
    numbers = modes.numbers(axis).astype(np.finfo(x.dtype).dtype) * modes.iflag
    later = len(modes.shape) - 1 - axis
    numbers = lax.broadcast_to_rank(numbers.reshape(numbers.size, *[1] * later), x.ndim)
    return x * lax.complex(jnp.zeros_like(numbers), numbers)


def _split_like(x: Array, like: Array) -> Array:
    """`x` with the sharding of `like` on each axis where it does not broadcast."""
    if not (sharding := sharding_of(jax.typeof(like))):
        return x
    spec = (None if n == 1 else axes for n, axes in zip(x.shape, sharding.spec.partitions))
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))


def _jvp(
    kind: int, primitive: Primitive, primals: Any, tangents: Any, *, modes: Modes, **params: Any
) -> tuple[Array, Array]:
    (source, *parts), (change, *moved) = map(jnp.asarray, primals), tangents

    def transform(x: Array) -> Array:
        return bind(primitive, x, *parts, modes=modes, **params)

    value, terms = transform(source), [] if is_zero(change) else [transform(change)]
    if live := [jnp.asarray(x) for x in moved if not is_zero(x)]:
        move = total(live, np.finfo(source.dtype).dtype)
        # Each axis has a transform of its own, so that XLA can reuse the memory of a fine grid.
        for axis, column in enumerate(lax.split(move, [1] * len(modes.shape), move.ndim - 1)):
            own = _split_like(column[..., 0].astype(source.dtype), source if kind == 1 else value)
            if kind == 1:
                terms.append(_times_frequency(transform(source * own), axis, modes))
            else:
                terms.append(own * transform(_times_frequency(source, axis, modes)))
    return value, functools.reduce(operator.add, terms)


def _transpose(
    kind: int,
    ct: Any,
    source: Any,
    *parts: Any,
    modes: Modes,
    summed: tuple[int, ...],
    out_sharding: Any,
    **route: Unpack[Route],
) -> list[Any]:
    check_linear(f"nufft{kind}", parts)
    if is_zero(ct):
        return [None] * (1 + len(parts))
    leading, like = range(parts[0].ndim - 2), source.aval
    repeated = tuple(axis for axis in leading if like.shape[axis] == 1 and ct.shape[axis] != 1)
    other = functools.partial(
        bind, nufft2_p if kind == 1 else nufft1_p, ct, *parts, modes=modes, **route
    )
    if kind == 2:
        return [
            as_cotangent(source, functools.partial(other, summed=repeated)),
            *[None] * len(parts),
        ]
    # If several sets of points share the values, the cotangent is summed afterwards, and that sum
    # sets its sharding.
    is_shared = any(like.shape[axis] == 1 and parts[0].shape[axis] != 1 for axis in leading)
    sharding = None if is_shared else sharding_of(like)
    return [other(summed=(), out_sharding=sharding), *[None] * len(parts)]


def _batch(
    primitive: Primitive,
    arrays: Sequence[Array],
    axes: Any,
    *,
    summed: tuple[int, ...],
    out_sharding: Any,
    **params: Any,
) -> tuple[Array, int]:
    source, *parts = (x[None] if k is None else jnp.moveaxis(x, k, 0) for x, k in zip(arrays, axes))
    params["out_sharding"] = with_dimension(out_sharding, 0, mapped_axis(arrays, axes)[1])
    params["summed"] = tuple(axis + 1 for axis in summed)
    return bind(primitive, source, *jnp.broadcast_arrays(*parts), **params), 0


def _define(kind: int) -> Primitive:
    name = f"nufft{kind}"
    run, per_shard, labels, result, jvp, transpose = (
        functools.partial(rule, kind)
        for rule in (_run, _per_shard, _labels, _result, _jvp, _transpose)
    )
    return define(
        name,
        kernel_routes(name, run, per_shard, labels),
        result=result,
        jvp=jvp,
        batch=_batch,
        taylor=taylor_by_jvps,
        transpose=functools.partial(summed_to_operands, transpose),
    )


nufft1_p, nufft2_p = _define(1), _define(2)
