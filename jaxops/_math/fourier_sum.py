"""A direct non-uniform Fourier sum in lax ops, tiled so that the phase matrix is never stored.

The sums of the tiles are accumulated by compensated (Kahan) summation.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._math.dot_turns import Method, Parts, cos_and_sin
from jaxops._math.pins import Pin

CHUNK = 128
"""The most terms that are added sequentially without compensation."""


def carried(total: Array, part: Array, pin: Pin) -> tuple[Array, Array]:
    """A step of Kahan summation: ``total + part``, and its rounding error for the next part."""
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


def _map(function: Callable[[Any], Array], blocks: Any) -> Array:
    if jax.tree.leaves(blocks)[0].shape[0] == 1:
        return function(jax.tree.map(lambda x: x[0], blocks))[None]
    return lax.map(function, blocks)


def _tile(method: Method, n: int, freq: Array, c: Array, parts: Parts) -> Array:
    """The real and the imaginary parts of each chunk's sums.

    A tile has `b` members of the batch, `s` chunks of `n` points, `m` frequencies and `c` channels.
    `freq` is ``(K, b, m)``, and the result is ``(2, b, s, c, m)``.
    """
    weights = jnp.concatenate([c.real, c.imag], axis=1)
    weights = weights.reshape(*weights.shape[:2], c.shape[2] // n, n).swapaxes(1, 2)
    x = jnp.moveaxis(method.of_points(parts), 2, 0)
    x = x.reshape(*x.shape[:2], x.shape[2] // n, n)
    # The frequencies fill the vector registers, unless they are too few.
    if freq.shape[2] >= min(16, n):
        axes, phases = "bsnm", method.turns(x[..., None], freq[:, :, None, None, :])
    else:
        axes, phases = "bsmn", method.turns(x[:, :, :, None, :], freq[:, :, None, :, None])
    waves = cos_and_sin(phases, weights.dtype)
    product = functools.partial(jnp.einsum, f"bscn,{axes}->bscm", weights, precision="highest")
    (real_cos, imag_cos), (real_sin, imag_sin) = (jnp.split(product(w), 2, axis=2) for w in waves)
    return jnp.stack([real_cos - imag_sin, real_sin + imag_cos])


def _all_points(tile: Callable[..., Array], pin: Pin, c: Array, x: Parts) -> Array:
    """The complex ``(b, channels, m)`` sums over the tiles along the first axis of `c` and `x`."""

    def step(sums: tuple[Array, Array], points: Any) -> Any:
        return carried(sums[0], sums[1] + tile(*points), pin), None

    first = jax.tree.map(lambda blocks: blocks[0], (c, x))
    if c.shape[0] == 1:
        sums = tile(*first)
    else:
        zeros = jnp.zeros_like(jax.eval_shape(tile, *first))
        sums = jnp.add(*lax.scan(step, (zeros, zeros), (c, x))[0])
    return lax.complex(*sums.sum(2))


def fourier_sum(terms: int, pin: Pin, method: Method, c: Array, x: Parts, freq: Parts) -> Array:
    """The ``(batch, channels, M)`` sums for complex `c` of the shape ``(batch, channels, N)``.

    The parts of `x` are ``(batch, N, D)``, and those of `freq` are ``(batch, M, D)``. A tile has
    about `terms` phases.
    """
    (batch, _, points), frequencies = c.shape, freq[0].shape[1]
    n = _even(points, CHUNK, 16)
    m = _even(frequencies, terms // n if isinstance(frequencies, int) else 256, 16)
    chunks = (points + n - 1) // n
    s = _even(chunks, max(1, terms // (n * m))) if isinstance(chunks, int) else 1
    b = _even(batch, max(1, terms // (n * m * s))) if isinstance(batch, int) else 1

    def of_members(operands: tuple[Array, Parts, Parts]) -> Array:
        c, x, freq = operands
        c, x = _blocks(c, 2, s * n), [_blocks(part, 1, s * n) for part in x]

        def of_frequencies(parts: Parts) -> Array:
            rows = jnp.moveaxis(method.of_frequencies(parts), 2, 0)
            return _all_points(functools.partial(_tile, method, n, rows), pin, c, x)

        return _joined(_map(of_frequencies, [_blocks(part, 1, m) for part in freq]), 2, frequencies)

    members = jax.tree.map(lambda array: _blocks(array, 0, b), (c, x, freq))
    return _joined(_map(of_members, members), 0, batch)
