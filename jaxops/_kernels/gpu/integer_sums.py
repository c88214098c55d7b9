"""Sums of narrow rows without a sort, by the integer atomics of `jaxops._math.fixed_point`.

A first pass finds the scale of each sum, and a second adds the terms. A *slice* is the table of one
member of the batch. Where a slice fits in shared memory, one block makes both passes over its
updates. Otherwise each pass is a kernel.

With many updates, the atomics on global memory are the main cost. The first pass then adds the
terms that are exact at one common scale, and marks the others. The second pass reads only those.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.passes import Atomics, Destination, Updates, run_pass
from jaxops._kernels.gpu.shared_sums import SharedSums
from jaxops._kernels.gpu.threads.launch import launch_tree
from jaxops._kernels.gpu.threads.program import LANES, Buffer, Thread
from jaxops._math import fixed_point
from jaxops._math.indexing import Extents, Resolver

_SLICE_THREADS = 1024


def _by_slice(atomics: Atomics, updates: Updates, dtype: np.dtype) -> Array:
    batch, outer, size, count, width = updates.extents
    sums, spare = size * width, fixed_point.spare_bits(count)
    parts = math.ceil(sums / atomics.shared_sums)
    share = math.ceil(sums / parts)
    work = max(share, updates.slice_vectors) / 4
    threads = min(_SLICE_THREADS, LANES * 2 ** math.ceil(math.log2(math.ceil(work / LANES))))

    def body(thread: Thread, buffers: Any, table: Buffer, *shared: Buffer) -> None:
        own, first = thread.block // parts, thread.block % parts * share

        def each_term(action: Callable[[Array, Array], None]) -> None:
            def update(_: Array, place: Array, is_kept: Array, x: Array) -> None:
                at = place - first
                thread.when(is_kept & (at < share), lambda: action(at, x))

            vectors = updates.slice_vectors
            updates.for_each(thread, threads, buffers, own * vectors, vectors, update)

        own_sums = SharedSums(thread, threads, share, *shared)
        own_sums.find_scales(each_term)
        own_sums.add(each_term, spare)
        own_sums.write(table, own * sums, first, sums, spare)

    result = jax.ShapeDtypeStruct((batch, outer, size, width), dtype)
    shared, blocks = SharedSums.types(share), batch * outer * parts
    return launch_tree("sum_slices", blocks, body, updates.arrays, [result], shared, threads)[0]


def _by_own_scales(atomics: Atomics, updates: Updates, spare: int) -> Array:
    def find(thread: Thread, _: None, address: Array, x: Array, to: Destination) -> None:
        to(0, fixed_point.magnitude(x))

    def add(thread: Thread, largest: Buffer, address: Array, x: Array, to: Destination) -> None:
        to(0, fixed_point.encode(x, largest.load(address)[0], spare))

    largest, zeros = run_pass(
        atomics, "find_scales", updates, None, [np.uint32], find, clears_next=True
    )
    [total] = run_pass(atomics, "sum_integers", updates, largest, [zeros], add)
    return fixed_point.decode(total, largest, spare)


def _sampled_scale(values: Array, stretches: int, length: int) -> Array:
    """A finite scale at which most updates are exact. Any scale keeps the bound on the error."""
    stretches = min(stretches, values.size)
    lines = values.reshape(-1)[: values.size // stretches * stretches].reshape(stretches, -1)
    sample = lines[:, :length].astype(np.float32)
    return fixed_point.magnitude(jnp.where(jnp.isfinite(sample), sample, 0)).max().reshape(1)


def _by_common_scale(atomics: Atomics, updates: Updates, spare: int) -> Array:
    values = updates.arrays[0]
    common = _sampled_scale(values, *atomics.sample)
    # The low bits of a 16-bit float are zero, so it stays exact further below the scale.
    exact_bits = spare + np.finfo(np.float32).nmant - jnp.finfo(values.dtype).nmant

    def is_left(common: Buffer, x: Array) -> Array:
        return ~fixed_point.is_exact(x, common.load(0)[0], exact_bits)

    def add_or_find(
        thread: Thread, common: Buffer, address: Array, x: Array, to: Destination
    ) -> None:
        [scale], left = common.load(0), is_left(common, x)
        thread.when(~left, lambda: to(0, fixed_point.encode(x, scale, spare)))
        thread.when(left, lambda: to(1, fixed_point.magnitude(x)))

    def add_rest(thread: Thread, scales: Any, address: Array, x: Array, to: Destination) -> None:
        def add() -> None:
            to(0, fixed_point.encode(x, scales[1].load(address)[0], spare))

        thread.when(is_left(scales[0], x), add)

    kinds = np.uint64, np.uint32
    exact, largest, zeros, marks = run_pass(
        atomics, "sum_exact", updates, common, kinds, add_or_find, to_mark=is_left, clears_next=True
    )
    [rest] = run_pass(
        atomics, "sum_integers", updates, (common, largest), [zeros], add_rest, only=marks
    )
    # The two parts may cancel, so neither is rounded to float32 on its own.
    decode = functools.partial(fixed_point.decode, spare=spare, dtype=np.float64)
    return (decode(exact, common) + decode(rest, largest)).astype(np.float32)


def summed(
    atomics: Atomics,
    updates: Array,
    indices: Array,
    resolve: Resolver,
    extents: Extents,
    dtype: np.dtype,
) -> Array:
    """The table of sums, rounded once to `dtype`. Its shape is for the caller to set."""
    batch, outer, size, count, width = extents
    flat = functools.partial(Updates, updates, indices, resolve, extents)
    if atomics.passes == "by slice":
        return _by_slice(atomics, flat(width), dtype)
    is_cached = atomics.stays_in_shared_memory(extents)
    # A row's atomics cost by the 32-byte sectors of memory that they touch, and a sector holds four
    # sums. One sum of padding keeps a row of 3 in one sector, and a row of 7 in two.
    stride = width + (width % 4 == 3 and not is_cached)
    method = _by_common_scale if atomics.passes == "common scale" else _by_own_scales
    table = method(atomics, flat(stride), fixed_point.spare_bits(count))
    return table.reshape(batch, outer, size, stride)[..., :width].astype(dtype)
