"""Sweeps of the worst error, in ULP, against the device's own float64 functions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.bench.workload import elements

Worst = dict[str, Array]


def _worst(actual: Array, exact: Array, counted: Any = True) -> Array:
    """The largest error where the exact value is a normal float32. A NaN there counts as inf."""
    info = np.finfo(np.float32)
    normal = counted & (abs(exact) >= info.tiny) & (abs(exact) <= info.max)
    binade = lax.bitcast_convert_type(
        lax.bitcast_convert_type(exact, np.int64) & (0x7FF << 52), np.float64
    )
    error = abs(actual.astype(np.float64) - exact) / (binade * 2.0**-23)
    return jnp.max(jnp.where(normal, jnp.where(jnp.isnan(error), np.inf, error), 0))


def _mantissas(words: Array, seed: int) -> Array:
    """Scattered values in [1, 2)."""
    mixed = (words ^ (words >> 15)) * np.uint32(2654435761 + 2 * seed)
    return lax.bitcast_convert_type((mixed >> 9) | np.uint32(127 << 23), np.float32)


def _polar(implementation: Any, words: Array) -> Worst:
    x, r = lax.bitcast_convert_type(words, np.float32), _mantissas(words, 0)
    cos, sin = lax.optimization_barrier(
        (jnp.cos(x.astype(np.float64)), jnp.sin(x.astype(np.float64)))
    )
    worst = {}
    for name, scale in ("polar, abs = 1", np.float32(1)), ("polar, any abs", r):
        errors = []
        for sign in 1, -1:
            z = lax.optimization_barrier(
                jaxops.polar(scale, sign * x, implementation=implementation)
            )
            errors += [
                _worst(z.real, scale * cos, x >= 2.0**-126),
                _worst(z.imag, sign * scale * sin, x >= 2.0**-126),
            ]
        worst[name] = jnp.max(jnp.stack(errors))
    return worst


def _exp(implementation: Any, words: Array) -> Worst:
    x = lax.bitcast_convert_type(words, np.float32)
    x = jnp.stack([x, -x])
    y = lax.optimization_barrier(jaxops.exp(x, implementation=implementation))
    return {"exp": _worst(y, jnp.exp(x.astype(np.float64)))}


def _to_polar(implementation: Any, words: Array) -> Worst:
    """One part takes every magnitude. The other is up to 2**15 times smaller, in any octant."""
    x = lax.bitcast_convert_type(words, np.float32)
    shrink = jnp.where(words & 8 != 0, 1, (words >> 4) & 15)
    y = x * _mantissas(words, 1) / (1 << shrink).astype(np.float32)
    a, b = jnp.where(words & 1 != 0, x, y), jnp.where(words & 1 != 0, y, x)
    a, b = lax.optimization_barrier(
        (jnp.where(words & 2 != 0, a, -a), jnp.where(words & 4 != 0, b, -b))
    )
    length, angle = lax.optimization_barrier(jaxops.to_polar(lax.complex(a, b)))
    a, b = a.astype(np.float64), b.astype(np.float64)
    counted = (x >= 2.0**-110) & jnp.isfinite(x) & jnp.isfinite(y)
    return {
        "to_polar, abs": _worst(length, jnp.sqrt(a * a + b * b), counted),
        "to_polar, angle": _worst(angle, jnp.arctan2(b, a), counted),
    }


SWEEPS: dict[str, Callable[[Any, Array], Worst]] = {
    "polar": _polar,
    "exp": _exp,
    "to_polar": _to_polar,
}
"""Each takes the bits of positive floats, and also covers their negatives."""


def sweep(
    name: str, implementation: str, stride: int = 1
) -> Iterator[tuple[float, dict[str, float]]]:
    """The share that is done and the worst errors so far, over each `stride`-th float32."""
    block = min(elements(), 2**31 // stride)
    check = functools.partial(SWEEPS[name], implementation)
    step = jax.jit(lambda first: check(first + lax.iota(np.uint32, block) * np.uint32(stride)))
    starts = range(0, 2**31, block * stride)
    worst: dict[str, float] = {}
    for done, first in enumerate(starts, 1):
        with jax.enable_x64(True):
            errors = step(np.uint32(first))
        worst = {key: max(worst.get(key, 0), float(error)) for key, error in errors.items()}
        yield done / len(starts), worst
