"""The rows of the indexing ops. Their ids and their bags include padding."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from cases.row import Case, Vary, at_least_float32, draw, indices
from jaxops._ops.indexing.primitives.extrema import masked_exp_p
from jaxops._ops.indexing.primitives.offsets import offsets_p

ROWS_OF_X, SEGMENTS = 5, 3
ANY_FLOAT = Vary.HALF | Vary.COMPLEX


def padded(rng, shape, size):
    return np.asarray(rng.integers(-1, size + 1, shape), np.int32)


def apart(rng, shape):
    """Evenly spaced numbers in any order, so that a small step does not change which is largest."""
    return rng.permutation(np.linspace(-2, 2, math.prod(shape))).reshape(shape).astype("f4")


def added(x, at, updates):
    total = x.astype(np.result_type(x, updates))
    np.add.at(total, at, updates)
    return total


def by_segment(reduce, data, ids):
    """``reduce(rows)`` for the rows of each segment, or 0 if it has none."""
    groups = [data[ids == segment] for segment in range(SEGMENTS)]
    return np.stack([reduce(rows, 0) if len(rows) else rows.sum(0) for rows in groups])


def softmax(data, ids):
    shares = np.zeros_like(data)
    for segment in range(SEGMENTS):
        terms = np.exp(data[ids == segment])
        shares[ids == segment] = terms / terms.sum(0)
    return shares


def plain_sum(data, ids):
    rows = data.reshape(ids.size, *data.shape[ids.ndim :])
    return jax.ops.segment_sum(rows, ids.reshape(ids.size), SEGMENTS)


def plain_counts(ids):
    return plain_sum(jnp.ones_like(ids), ids)[:, None]


def plain_mean(data, ids):
    return plain_sum(data, ids) / jnp.maximum(plain_counts(ids), 1).astype(data.dtype)


def plain_extreme(reduce, data, ids):
    """By a mask, since JAX's `segment_max` leaves out of a second derivative what ties share."""
    inside = jnp.reshape(ids, (ids.size, 1, 1)) == jnp.arange(SEGMENTS)[:, None]
    identity = -np.inf if reduce is jnp.max else np.inf
    terms = jnp.where(inside, data.reshape(ids.size, 1, data.shape[-1]), identity)
    return jnp.where(inside.any(0), reduce(terms, 0, initial=identity), 0)


def plain_softmax(data, ids):
    terms = jnp.exp(at_least_float32(data))
    totals = plain_sum(terms, ids).at[ids].get(mode="fill", fill_value=1)
    inside = ((ids >= 0) & (ids < SEGMENTS))[..., None]
    return jnp.where(inside, terms / jnp.where(inside, totals, 1), 0).astype(data.dtype)


def segment_row(op, oracle, plain, primitives, values=draw, options=(), **fields):
    return Case(
        op.__name__,
        functools.partial(op, num_segments=SEGMENTS, **dict(options)),
        oracle,
        plain,
        lambda rng, shape: (values(rng, (*shape, 2)), padded(rng, shape, SEGMENTS)),
        primitives,
        auto_takes_kernel=True,
        **{"whole_result": True, "cpu_kernel_splits": True} | fields,
    )


def extreme_row(op, name, **fields):
    return segment_row(
        op,
        functools.partial(by_segment, getattr(np, name)),
        functools.partial(plain_extreme, getattr(jnp, name)),
        (jaxops.segment_reduce_p, jaxops.scatter_add_p),
        values=apart,
        options={"fill_value": 0},
        tpu_kernels=False,
        all_finite=False,
        **fields,
    )


# The oracles of gather_reduce take `xp`, which is NumPy, or jax.numpy for the plain line.


def rows_at(xp, x, at, padding=0):
    """The rows of `x`, and whether each index has one."""
    inside = xp.reshape((at >= 0) & (at < ROWS_OF_X), (*at.shape, *[1] * (x.ndim - 1)))
    return xp.where(inside, xp.take(x, at, 0, mode="clip"), padding), inside


def weighted_bags(xp, x, at, weights):
    return (rows_at(xp, x, at)[0] * weights[..., None]).sum(-2)


def largest_of_bags(xp, x, at):
    rows, inside = rows_at(xp, x, at, -np.inf)
    return xp.where(inside.any(-2), rows.max(-2), 0)


def messages(xp, x, at, weights):
    return rows_at(xp, x, at)[0] * weights[..., None]


def means_between(xp, x, at, offsets):
    rows, inside = rows_at(xp, x, at[..., None, :])
    place = xp.arange(at.shape[-1])
    member = ((offsets[..., :-1, None] <= place) & (place < offsets[..., 1:, None]))[..., None]
    counts = xp.maximum((member & inside).sum(-2), 1)
    return xp.where(member, rows, 0).sum(-2) / counts.astype(x.dtype)


def pass_messages(x, at, ids, weights, **options):
    """The op takes a flat list of edges."""
    at, ids, weights = at.reshape(at.size), ids.reshape(at.size), weights.reshape(at.size, 2)
    return jaxops.gather_reduce(
        x, at, weights=weights, segment_ids=ids, num_segments=SEGMENTS, **options
    )


def mean_by_offsets(x, at, offsets, **options):
    """The op takes one list, so it is mapped over the leading axes."""
    if at.ndim > 1:
        return jax.vmap(functools.partial(mean_by_offsets, x, **options))(at, offsets)
    return jaxops.gather_reduce(x, at, offsets=offsets, reduce="mean", **options)


gather_reduce_row = functools.partial(
    Case, whole=(0,), auto_takes_kernel=True, tpu_kernels=False, cpu_kernel_splits=True
)

ROWS = [
    Case(
        "gather_rows",
        jaxops.gather,
        lambda x, i: np.take(x, i, axis=0),
        lambda x, i: jnp.take(x, i, axis=0),
        lambda rng, shape: (draw(rng, (5, 4)), indices(rng, shape, 5)),
        primitives=(jaxops.gather_p,),
        whole=(0,),
        vary=Vary.HALF | Vary.COMPLEX,
        auto_takes_kernel=True,
    ),
    Case(
        "gather_last",
        functools.partial(jaxops.gather, axis=-1),
        lambda x, i: np.take(x, i, axis=-1),
        lambda x, i: jnp.take(x, i, axis=-1),
        lambda rng, shape: (draw(rng, (*shape, 3)), indices(rng, 4, 3)),
        primitives=(jaxops.gather_p,),
        whole=(1,),
        vary=Vary.HALF | Vary.COMPLEX,
        auto_takes_kernel=True,
        variant=True,
    ),
    Case(
        "take_along_axis",
        jaxops.take_along_axis,
        functools.partial(np.take_along_axis, axis=-1),
        functools.partial(jnp.take_along_axis, axis=-1),
        lambda rng, shape: (draw(rng, (*shape, 3)), indices(rng, (*shape, 2), 3)),
        primitives=(jaxops.gather_p,),
        vary=ANY_FLOAT,
        auto_takes_kernel=True,
        variant=True,
    ),
    Case(
        "scatter_add",
        jaxops.scatter_add,
        added,
        lambda x, i, u: jnp.asarray(x, jnp.result_type(x, u)).at[i].add(u),
        lambda rng, shape: (draw(rng, (5, 2)), indices(rng, shape, 5), draw(rng, (*shape, 2))),
        primitives=(jaxops.scatter_add_p,),
        whole=(0,),
        whole_result=True,
        vary=(ANY_FLOAT, Vary.NOTHING, ANY_FLOAT | Vary.BROADCAST),
        cpu_kernel_splits=True,
        auto_takes_kernel=True,
    ),
    segment_row(
        jaxops.segment_sum,
        functools.partial(by_segment, np.sum),
        plain_sum,
        (jaxops.scatter_add_p,),
        vary=ANY_FLOAT,
        variant=True,
    ),
    segment_row(
        jaxops.segment_mean,
        functools.partial(by_segment, np.mean),
        plain_mean,
        (jaxops.scatter_add_p,),
        vary=ANY_FLOAT,
        variant=True,
    ),
    extreme_row(jaxops.segment_max, "max"),
    extreme_row(jaxops.segment_min, "min", variant=True),
    segment_row(
        jaxops.segment_softmax,
        softmax,
        plain_softmax,
        (jaxops.segment_reduce_p, jaxops.gather_p, masked_exp_p),
        whole_result=False,
        cpu_kernel_splits=False,  # It ends with a gather.
        tpu_kernels=False,
        all_finite=False,
    ),
    gather_reduce_row(
        "gather_reduce_bags",
        lambda x, i, w, **options: jaxops.gather_reduce(x, i, weights=w, **options),
        functools.partial(weighted_bags, np),
        functools.partial(weighted_bags, jnp),
        lambda rng, shape: (
            draw(rng, (ROWS_OF_X, 2)),
            padded(rng, (*shape, 3), ROWS_OF_X),
            draw(rng, (*shape, 3)),
        ),
        primitives=(jaxops.gather_sum_p,),
        vary=ANY_FLOAT,
        variant=True,
    ),
    gather_reduce_row(
        "gather_reduce_heads",
        pass_messages,
        lambda x, i, ids, w: by_segment(np.sum, messages(np, x, i, w), ids),
        lambda x, i, ids, w: plain_sum(messages(jnp, x, i, w), ids),
        lambda rng, shape: (
            draw(rng, (ROWS_OF_X, 2, 3)),
            padded(rng, shape, ROWS_OF_X),
            padded(rng, shape, SEGMENTS),
            draw(rng, (*shape, 2)),
        ),
        primitives=(jaxops.gather_sum_p,),
        whole_result=True,
        vary=ANY_FLOAT,
    ),
    gather_reduce_row(
        "gather_reduce_mean",
        mean_by_offsets,
        functools.partial(means_between, np),
        functools.partial(means_between, jnp),
        lambda rng, shape: (
            draw(rng, (ROWS_OF_X, 2)),
            padded(rng, (*shape, 4), ROWS_OF_X),
            np.sort(rng.integers(0, 5, (*shape, 3))).astype("i4"),
        ),
        primitives=(jaxops.gather_sum_p, jaxops.scatter_add_p, offsets_p),
        vary=ANY_FLOAT,
    ),
    gather_reduce_row(
        "gather_reduce_max",
        functools.partial(jaxops.gather_reduce, reduce="max"),
        functools.partial(largest_of_bags, np),
        functools.partial(largest_of_bags, jnp),
        lambda rng, shape: (apart(rng, (ROWS_OF_X, 2)), padded(rng, (*shape, 3), ROWS_OF_X)),
        primitives=(jaxops.gather_max_p,),
        all_finite=False,
    ),
]

SUMS = [row.name for row in ROWS if row.primitives != (jaxops.gather_p,)]
