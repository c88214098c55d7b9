"""Draws the ops that move data to and from a call, which XLA may merge into that call.

Every offset is odd, so that no slice starts at an aligned address.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax


class Neighbour(NamedTuple):
    """An op before an argument `x`, or after a result `y`.

    Before, ``apply(*inputs(x))`` is `x`. After, ``apply(y, *inputs())`` takes the place of `y`.
    """

    description: str
    inputs: Callable
    apply: Callable


def _draw(rng, x, kinds):
    """A kind, an axis and an offset. Along the first axis, a slice is one stretch of memory."""
    axis = 0 if rng.random() < 0.75 else int(rng.integers(np.ndim(x)))
    return str(rng.choice(kinds)), axis, int(rng.choice([1, 3, 5]))


def _padded(x, axis, offset):
    """The padding is a valid index, and it changes any sum that it gets into."""
    widths = [(offset, 2) if i == axis else (0, 0) for i in range(x.ndim)]
    return np.pad(x, widths, constant_values=1)


def before(rng, x):
    if not np.ndim(x):
        if not hasattr(x, "dtype"):
            return Neighbour("a number", lambda x: [x], lambda x: x)
        return Neighbour(
            "element 1",
            lambda x: [_padded(x[None], 0, 1)],
            lambda x: lax.index_in_dim(x, 1, 0, False),
        )
    kinds = ["slice", "slice", "dynamic slice", "dynamic slice", "transpose", "concatenation"]
    kind, axis, offset = _draw(rng, x, kinds)
    size = x.shape[axis]
    inputs, apply = {
        "slice": (
            lambda x: [_padded(x, axis, offset)],
            lambda x: lax.slice_in_dim(x, offset, offset + size, axis=axis),
        ),
        "dynamic slice": (
            lambda x: [_padded(x, axis, offset), np.int32(offset)],
            lambda x, start: lax.dynamic_slice_in_dim(x, start, size, axis),
        ),
        "transpose": (lambda x: [np.ascontiguousarray(x.T)], jnp.transpose),
        "concatenation": (
            lambda x: np.split(x, [offset], axis),
            lambda *parts: lax.concatenate(parts, axis),
        ),
    }[kind]
    return Neighbour(f"{kind}({axis=}, {offset=})", inputs, apply)


def after(rng, y):
    if not y.ndim:
        return Neighbour("nothing", list, lambda y: y)
    kinds = ["slice", "dynamic slice", "transpose", "concatenation", "update", "dynamic update"]
    kind, axis, offset = _draw(rng, y, kinds)
    if "slice" in kind and offset >= y.shape[axis]:
        offset = int(y.shape[axis] > 1)
    size, start = y.shape[axis] - offset, np.int32(offset)
    larger = _padded(np.ones(y.shape, y.dtype), axis, offset)

    def update(y, larger, start=start):
        return lax.dynamic_update_slice_in_dim(larger.astype(y.dtype), y, start, axis)

    inputs, apply = {
        "slice": ([], lambda y: lax.slice_in_dim(y, offset, None, axis=axis)),
        "dynamic slice": ([start], lambda y, start: lax.dynamic_slice_in_dim(y, start, size, axis)),
        "transpose": ([], jnp.transpose),
        "concatenation": ([larger], lambda y, x: lax.concatenate([x.astype(y.dtype), y], axis)),
        "update": ([larger], update),
        "dynamic update": ([larger, start], update),
    }[kind]
    return Neighbour(f"{kind}({axis=}, {offset=})", lambda: inputs, apply)
