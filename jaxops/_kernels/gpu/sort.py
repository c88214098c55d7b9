"""A stable merge sort of row numbers, and the search for where each row's run starts.

A thread finds the final place of one key by counting the keys below it in the other sorted runs. So
a pass is one launch, with no atomics and no shared memory. That is more work than a radix sort, but
XLA's takes a dozen launches, which is what counts for short arrays.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._kernels.gpu.threads.launch import launch_each
from jaxops._kernels.gpu.threads.program import Buffer, Thread

LONGEST = 2**18
"""Longer arrays go to XLA's sort. This one is faster at 2**17; the crossover is an estimate."""
_FIRST_WAYS = 32
_WAYS = 4
"""Runs that a pass merges. Runs of one key allow more."""
_AT_ONCE = 8
"""Runs that a thread searches at once."""


def _count_below(
    thread: Thread, keys: Buffer, length: int, run: int, searches: Sequence[tuple[Array, Array]]
) -> list[Array]:
    """For each ``(first, bound)``, how many keys of the run from `first` are below `bound`.

    `run` is a power of two. A run may reach past `length`, or lie wholly beyond it.
    """

    def step(i: Array, counts: list[Array]) -> list[Array]:
        stride = jnp.maximum((run // 2) >> i, 1)
        result = []
        for count, (first, bound) in zip(counts, searches):
            at = first + count + stride - 1
            below = (at < length) & (keys.load(jnp.minimum(at, length - 1))[0] < bound)
            result.append(jnp.where(below, count + stride, count))
        return result

    return thread.loop(run.bit_length(), step, [thread.lane * 0] * len(searches))


def _merge(run: int, ways: int, *arrays: Array) -> list[Array]:
    """Merges each `ways` sorted runs. The arrays are the keys and, after a first pass, origins."""
    length = arrays[0].size
    ways = min(ways, 2 ** math.ceil(math.log2(math.ceil(length / run))))
    at_once = min(ways, _AT_ONCE)

    def work(thread: Thread, at: Array, keys: Buffer, *rest: Buffer) -> None:
        *origins, sorted_keys, sorted_origins = rest
        [key] = keys.load(at)
        group, own = at - at % (run * ways), at - at % run

        def search(i: Array, place: Array) -> Array:
            firsts = [group + (i * at_once + k) * run for k in range(at_once)]
            searches = [(first, jnp.where(first < own, key + 1, key)) for first in firsts]
            for first, count in zip(firsts, _count_below(thread, keys, length, run, searches)):
                place += jnp.where(first == own, at - own, count)
            return place

        place = thread.loop(ways // at_once, search, group)
        sorted_keys.store(place, [key])
        sorted_origins.store(place, origins[0].load(at) if origins else [at.astype(key.dtype)])

    return launch_each("merge", length, work, [arrays[0]] * 2, *arrays)


def sort(keys: Array) -> list[Array]:
    """Flat keys that are not negative, in ascending order, and where each came from."""
    arrays, run = _merge(1, _FIRST_WAYS, keys), _FIRST_WAYS
    while run < keys.size:
        arrays, run = _merge(run, _WAYS, *arrays), run * _WAYS
    return arrays


def run_starts(keys: Array, count: int) -> Array:
    """For each number below `count`, how many of the sorted keys are smaller."""
    run = 2 ** math.ceil(math.log2(keys.size))

    def work(thread: Thread, row: Array, sorted_keys: Buffer, starts: Buffer) -> None:
        [start] = _count_below(thread, sorted_keys, keys.size, run, [(row * 0, row)])
        starts.store(row, [start.astype(f"u{keys.dtype.itemsize}")])

    return launch_each(
        "run_starts", count, work, [jax.ShapeDtypeStruct((count,), keys.dtype)], keys
    )[0]
