"""A stable sort of row numbers, in few launches.

A thread finds the place of one key by counting the keys that come before it: first in its tile, one
by one, and then in the neighbouring sorted runs, by bisection. That is more work than a radix sort,
but XLA's takes a dozen launches, which is what counts for short arrays.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._kernels.gpu.threads.launch import launch_each
from jaxops._kernels.gpu.threads.program import VECTOR_BYTES, Buffer, Thread
from jaxops._math.indexing import sort_rows
from jaxops._math.reductions import pairwise

_LONGEST = 2**18
"""Longer arrays go to XLA's sort."""
_TILE = 512
"""Keys that the first pass sorts. An array of up to twice as many is one tile."""
_WAYS = 16
"""The most runs that a later pass merges."""
_AT_ONCE = 8
"""Runs that a thread searches at once."""


def count_below(
    thread: Thread, keys: Buffer, length: int, run: int, searches: Sequence[tuple[Any, Array]]
) -> list[Array]:
    """For each ``(first, bound)``, how many keys of the sorted run from `first` are below `bound`.

    `run` is a power of two. A run may reach past `length`, or lie wholly beyond it.
    """

    def step(i: Array, ends: list[Array]) -> list[Array]:
        stride = jnp.maximum((run // 2) >> i, 1)
        result = []
        for end, (_, bound) in zip(ends, searches):
            ahead = end + stride
            below = keys.load(jnp.minimum(ahead, length) - 1)[0] < bound
            result.append(jnp.where(below & (ahead <= length), ahead, end))
        return result

    firsts = [first for first, _ in searches]
    return [end - first for end, first in zip(thread.loop(run.bit_length(), step, firsts), firsts)]


def _moved(name: str, place_of: Any, keys: Array, payload: Array | None) -> list[Array]:
    """The keys and their payload, each moved to ``place_of(thread, at, key, keys)``."""

    def work(thread: Thread, at: Array, arrays: Any, new_keys: Buffer, new_payload: Buffer) -> None:
        old_keys, old_payload = arrays
        [key], carried = old_keys.load(at), old_payload.load(at) if old_payload else [at]
        place = place_of(thread, at, key, old_keys)
        new_keys.store(place, [key])
        new_payload.store(place, carried)

    dtypes = keys.dtype, jnp.int32 if payload is None else payload.dtype
    types = [jax.ShapeDtypeStruct(keys.shape, dtype) for dtype in dtypes]
    return launch_each(name, keys.size, work, (keys, payload), types)


def _sort_tiles(tile: int, keys: Array, payload: Array | None) -> list[Array]:
    vector = VECTOR_BYTES // keys.dtype.itemsize

    def place_of(thread: Thread, at: Array, key: Array, buffer: Buffer) -> Array:
        first = at - at % tile

        def step(i: Array, place: Array) -> Array:
            start = first + i * (2 * vector)
            others = buffer.load(start, vector) + buffer.load(start + vector, vector)
            before = [x < jnp.where(start + k < at, key + 1, key) for k, x in enumerate(others)]
            return place + pairwise(jnp.add, [x.astype(place.dtype) for x in before])

        return thread.loop(jnp.minimum(keys.size - first, tile) // (2 * vector), step, first)

    return _moved("sort_tiles", place_of, keys, payload)


def _merge(run: int, ways: int, keys: Array, payload: Array) -> list[Array]:
    at_once = min(ways, _AT_ONCE)

    def place_of(thread: Thread, at: Array, key: Array, buffer: Buffer) -> Array:
        group, own = at - at % (run * ways), at - at % run

        def search(i: Array, place: Array) -> Array:
            firsts = [group + (i * at_once + k) * run for k in range(at_once)]
            searches = [(first, jnp.where(first < own, key + 1, key)) for first in firsts]
            for first, count in zip(firsts, count_below(thread, buffer, keys.size, run, searches)):
                place += jnp.where(first == own, at - own, count)
            return place

        return thread.loop(ways // at_once, search, group)

    return _moved("merge", place_of, keys, payload)


def sort(keys: Array, highest: int, payload: Array | None = None) -> tuple[Array, Array]:
    """Flat keys from 0 to `highest` in ascending order, with their payload or else their origin.

    The results may be longer than the keys, by a few keys of `highest` at the end.
    """
    if keys.size > _LONGEST:
        return sort_rows(keys, highest, payload)
    padding = (0, -keys.size % 8)  # The first pass loads eight keys at a time.
    keys = jnp.pad(keys, padding, constant_values=highest)
    payload = None if payload is None else jnp.pad(payload, padding)
    run = _TILE if keys.size > 2 * _TILE else 2 * _TILE
    keys, payload = _sort_tiles(run, keys, payload)
    while (doublings := math.ceil(math.log2(math.ceil(keys.size / run)))) > 0:
        passes = math.ceil(doublings / math.log2(_WAYS))
        ways = 2 ** math.ceil(doublings / passes)
        (keys, payload), run = _merge(run, ways, keys, payload), run * ways
    return keys, payload
