"""A Fourier sum in lax ops, one tile of its matrix of phases at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._math.dot_turns import Factors, cos_and_sin
from jaxops._math.pins import Pin

CHUNK = 128
"""The most terms that are added one after another, without carrying their rounding errors."""


class Tiling(NamedTuple):
    """How a platform works through the matrix.

    Attributes:
        terms: about how many phases a tile has.
        fused_channels: up to this many channels are products and sums that fuse with the sines.
            More go through a matrix product.
        stores_turns: whether a tile's phases are stored between their sum and their sines.
    """

    terms: int
    fused_channels: int
    stores_turns: bool


def carried(total: Array, part: Array, pin: Pin) -> tuple[Array, Array]:
    """``total + part``, and what its rounding lost, with which the next part starts."""
    rounded = pin(total + part)
    return rounded, part - pin(rounded - total)


def _even(count: Any, most: Any, multiple: int = 1) -> Any:
    """A size for equal blocks of at most about `most`, which leaves little padding."""
    if not isinstance(count, int) or count <= most:
        return count if isinstance(count, int) else most
    size = -(-count // -(-count // most))
    return size + -size % multiple


def _blocks(x: Array, axis: int, size: int) -> Array:
    """`x` in blocks of `size` along `axis`, padded with zeros. They make a new first axis."""
    count = (x.shape[axis] + size - 1) // size
    padding = [(0, count * size - n if i == axis else 0, 0) for i, n in enumerate(x.shape)]
    padded = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return jnp.moveaxis(padded.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)


def _joined(x: Array, axis: int, length: Any) -> Array:
    """The inverse of `_blocks`."""
    x = jnp.moveaxis(x, 0, axis)
    x = x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return lax.dynamic_slice_in_dim(x, 0, length, axis)


def _map(function: Callable[..., Array], *blocks: Array) -> Array:
    if blocks[0].shape[0] == 1:
        return function(*(x[0] for x in blocks))[None]
    return lax.map(lambda xs: function(*xs), blocks)


def _tile(tiling: Tiling, turns: Any, weights: Array, x: Array, freq: Array) -> Array:
    """The sums of real weights times the cosines and times the sines: ``(2, b, s, c, m)``.

    `weights` is ``(b, s, c, n)``, for `s` chunks of `n` points. `x` is ``(k, b, s, n)``, and `freq`
    is ``(k, b, m)``. The frequencies fill the vector registers, unless they are too few.
    """
    if freq.shape[2] >= min(16, x.shape[3]):
        axes, phases = "bsnm", turns(x[..., None], freq[:, :, None, None, :])
    else:
        axes, phases = "bsmn", turns(x[:, :, :, None, :], freq[:, :, None, :, None])
    if tiling.stores_turns:
        phases = lax.optimization_barrier(phases)
    waves, channels = cos_and_sin(phases, weights.dtype), weights.shape[2]
    if not (isinstance(channels, int) and channels <= 2 * tiling.fused_channels):
        product = functools.partial(jnp.einsum, f"bscn,{axes}->bscm", weights, precision="highest")
        return jnp.stack(list(map(product, waves)))
    # XLA would store the waves if several reductions used them.
    rows = jnp.unstack(jnp.expand_dims(weights, axes.index("m") + 1), axis=2)
    terms = [row * wave for wave in waves for row in rows]
    zeros = [jnp.zeros((), weights.dtype)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), [axes.index("n")])
    return jnp.stack([jnp.stack(sums[:channels], axis=2), jnp.stack(sums[channels:], axis=2)])


def _all_points(tile: Callable[..., Array], pin: Pin, weights: Array, x: Array, freq: Array) -> Any:
    """The complex ``(b, c, m)`` sums over the tiles along the first axis of `weights` and `x`."""

    def step(sums: tuple[Array, Array], points: tuple[Array, Array]) -> Any:
        return carried(sums[0], sums[1] + tile(*points, freq), pin), None

    if weights.shape[0] == 1:
        sums = tile(weights[0], x[0], freq)
    else:
        zeros = jnp.zeros((2, *weights.shape[1:4], freq.shape[2]), weights.dtype)
        sums = jnp.add(*lax.scan(step, (zeros, zeros), (weights, x))[0])
    (real_cos, imag_cos), (real_sin, imag_sin) = (jnp.split(x, 2, axis=1) for x in sums.sum(2))
    return lax.complex(real_cos - imag_sin, real_sin + imag_cos)


def fourier_sum(tiling: Tiling, pin: Pin, c: Array, factors: Factors) -> Array:
    """The ``(batch, channels, M)`` sums for complex `c` of the shape ``(batch, channels, N)``."""
    (batch, _, points), frequencies = c.shape, factors.freq.shape[1]
    n = _even(points, CHUNK, 16)
    m = _even(frequencies, tiling.terms // n if isinstance(frequencies, int) else 256, 16)
    chunks = (points + n - 1) // n
    s = _even(chunks, max(1, tiling.terms // (n * m))) if isinstance(chunks, int) else 1
    b = _even(batch, max(1, tiling.terms // (n * m * s))) if isinstance(batch, int) else 1
    tile = functools.partial(_tile, tiling, factors.turns)

    def of_batch(weights: Array, x: Array, freq: Array) -> Array:
        weights = _blocks(jnp.moveaxis(_blocks(weights, 2, n), 0, 1), 1, s)
        x = _blocks(jnp.moveaxis(_blocks(jnp.moveaxis(x, 2, 0), 2, n), 0, 2), 2, s)
        of_block = functools.partial(_all_points, tile, pin, weights, x)
        return _joined(_map(of_block, _blocks(jnp.moveaxis(freq, 2, 0), 2, m)), 2, frequencies)

    operands = jnp.concatenate([c.real, c.imag], axis=1), factors.x, factors.freq
    return _joined(_map(of_batch, *jax.tree.map(lambda x: _blocks(x, 0, b), operands)), 0, batch)
