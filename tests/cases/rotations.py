"""The rows of rotate."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxops
from cases.row import Case, Vary, at_least_float32, draw


def by_matrices(x, z, pairs):
    """rotate in NumPy, with one matrix for each vector of features."""
    count, width = z.shape[-1], x.shape[-1]
    i = np.arange(count)
    first, second = (i, i + count) if pairs == "halves" else (2 * i, 2 * i + 1)
    matrices = np.zeros((*z.shape[:-1], width, width)) + np.eye(width)
    matrices[..., first, first] = matrices[..., second, second] = z.real
    matrices[..., first, second], matrices[..., second, first] = -z.imag, z.imag
    return (matrices @ x[..., None])[..., 0]


def plain_halves(x, z):
    a, b = jnp.split(at_least_float32(x), 2, axis=-1)
    turned = a * z.real - b * z.imag, a * z.imag + b * z.real
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def plain_adjacent(x, z):
    wide = at_least_float32(x)
    a, b = wide[..., 0:4:2], wide[..., 1:4:2]
    turned = jnp.stack([a * z.real - b * z.imag, a * z.imag + b * z.real], axis=-1)
    turned = turned.reshape(*x.shape[:-1], 4)
    return jnp.concatenate([turned, wide[..., 4:]], axis=-1).astype(x.dtype)


ROWS = [
    Case(
        "rotate",
        jaxops.rotate,
        functools.partial(by_matrices, pairs="halves"),
        plain_halves,
        lambda rng, shape: (draw(rng, (*shape, 4)), draw(rng, (*shape, 2), "c8")),
        primitives=(jaxops.rotate_p,),
        route=None,
        vary=(Vary.HALF, Vary.NOTHING),
    ),
    Case(
        "rotate_adjacent_part",
        functools.partial(jaxops.rotate, pairs="adjacent"),
        functools.partial(by_matrices, pairs="adjacent"),
        plain_adjacent,
        lambda rng, shape: (draw(rng, (*shape, 5)), draw(rng, 2, "c8")),
        primitives=(jaxops.rotate_p,),
        whole=(1,),
        route=None,
        vary=(Vary.HALF, Vary.NOTHING),
        variant=True,
    ),
]
