"""Maxima and minima of narrow rows without a sort, in one pass of integer atomics."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.passes import Atomics, Destination, Updates, run_pass
from jaxops._kernels.gpu.threads.program import Thread
from jaxops._math.reductions import from_key, to_key

_INFINITY = np.float32(np.inf).view(np.int32)


def extremes(atomics: Atomics, updates: Updates, reduction: str) -> Array:
    """The flat float32 table of the "max" or the "min".

    An atomic keeps the largest unsigned number, and the table starts as zeros. So each term is sent
    as the distance of its key from that of the reduction's identity.
    """
    is_max = reduction == "max"
    origin = ~_INFINITY if is_max else _INFINITY

    def send(thread: Thread, _: None, address: Array, x: Array, to: Destination) -> None:
        key = to_key(x, reduction)
        to(0, (key - origin if is_max else origin - key).astype(np.uint32))

    [table] = run_pass(atomics, "extremes", updates, None, [np.uint32], send, sends_zeros=True)
    distances = jnp.astype(table, np.int32)
    return from_key(origin + distances if is_max else origin - distances)
