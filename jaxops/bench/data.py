"""Draws operands on the device, and brings small samples of arrays to the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.bench.timing import run

_ZETA = 5.5916  # The sum of k**-1.2 over the positive integers.


def _between(seed: Array, low: Array, high: Array, *, shape: Any, dtype: Any) -> Array:
    return jax.random.uniform(jax.random.key(seed), shape, np.float32, low, high).astype(dtype)


def between(seed: int, shape: Any, low: float, high: float, dtype: Any = np.float32) -> Array:
    """Random values between `low` and `high`."""
    return run(_between, seed, float(low), float(high), shape=shape, dtype=dtype)


def uniform(seed: int, shape: Any, limit: float, dtype: Any = np.float32) -> Array:
    """Random values between ``-limit`` and `limit`."""
    return between(seed, shape, -limit, limit, dtype)


def _indices(seed: Array, size: Array, *, shape: tuple, spread: str, ordered: bool) -> Array:
    key, other = jax.random.split(jax.random.key(seed))
    drawn = jax.random.randint(key, shape, 0, size, np.int32)
    if spread == "zipf":
        # A rank is k or more with a chance near (k - 1/2)**-0.2 / (0.2 * zeta). The ranks that are
        # too large for a float32 to count are spread evenly.
        rank = 0.5 + (0.2 * _ZETA * jax.random.uniform(other, shape, np.float32)) ** -5
        drawn = jnp.where(rank < 2**23, (rank.astype(np.int32) - 1) % size, drawn)
    elif spread == "same":
        drawn = jnp.full(shape, size // 2, np.int32)
    elif spread == "balanced":
        drawn = jax.random.permutation(key, drawn.size).astype(np.int32).reshape(shape) % size
    return jnp.sort(drawn) if ordered or spread == "sorted" else drawn


def indices(seed: int, shape: tuple, size: int, spread: str, ordered: bool = False) -> Array:
    """Random indices below `size`, which rise along the last axis if they are `ordered`.

    The spread is "uniform", "sorted" (uniform and ordered), "zipf" (with the exponent 1.2), "same"
    (all equal) or "balanced" (each as often as any other).
    """
    return run(_indices, seed, size, shape=shape, spread=spread, ordered=ordered)


def host(x: Any) -> np.ndarray:
    """`x` in NumPy, in double precision."""
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _strided(x: Array) -> Array:
    return x.reshape(-1)[:: x.size // 2**16 | 1]


def sample(x: Array) -> np.ndarray:
    """About 2**16 elements, spread over the whole of `x`."""
    return host(run(_strided, x))


def picked(x: Array, places: np.ndarray, axis: int = 0) -> np.ndarray:
    """Some slices of `x`."""
    return host(run(jnp.take, x, places.astype(np.int32), axis=axis))


def few(x: Array, axis: int = -1) -> np.ndarray:
    """The first, middle and last slices along an axis, as the first axis of the result."""
    size = x.shape[axis]
    return np.moveaxis(picked(x, np.unique([0, size // 2, size - 1]), axis), axis, 0)


def distance(actual: Any, expected: Any) -> float:
    """The relative L2 error, in double precision."""
    actual, expected = host(actual), host(expected)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def relative_error(actual: Any, expected: Any) -> float:
    """The largest error, over the largest expected value. NaN if any value is."""
    return float(np.max(np.abs(np.subtract(actual, expected))) / np.max(np.abs(expected)))
