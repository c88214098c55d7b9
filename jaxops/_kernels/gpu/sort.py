"""A stable sort of row numbers, in few launches.

A thread finds the place of one key by counting the keys that come before it: first in its tile, one
by one, and then in the neighbouring sorted runs, by bisection. That is more work than a radix sort,
but XLA's takes a dozen launches, which is what counts for short arrays.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.gpu.threads.launch import launch_each, launch_tree
from jaxops._kernels.gpu.threads.program import LANES, VECTOR_BYTES, Buffer, Thread
from jaxops._math.indexing import position_dtype, sort_rows, to_positions
from jaxops._math.reductions import pairwise

RowOf = Callable[[Array, Array], Array]
"""``row_of(index, entry)`` is the row, or the table's size, for the index at a place in the list.

It takes arrays, or the scalars of a kernel.
"""


def count_below(
    thread: Thread, keys: Buffer, length: int, run: int, searches: Sequence[tuple[Any, Array]]
) -> list[Array]:
    """For each ``(first, bound)``, how many keys of the sorted run from `first` are below `bound`.

    `run` is a power of two. A run may reach past `length`, or lie wholly beyond it. With more
    than two searches, no key may be negative.
    """

    def step(i: Array, ends: list[Array]) -> list[Array]:
        stride = jnp.maximum((run // 2) >> i, 1)
        aheads = [end + stride for end in ends]
        found = [keys.load(jnp.minimum(ahead, length) - 1)[0] for ahead in aheads]
        if len(found) > 2:
            # To save registers, ptxas would wait for each load before it starts the next. So each
            # key is made to depend on all of them, through a sign bit that none has.
            sign = pairwise(operator.or_, found) >> (8 * found[0].dtype.itemsize - 1)
            found = [key | sign for key in found]
        return [
            jnp.where((key < bound) & (ahead <= length), ahead, end)
            for key, (_, bound), ahead, end in zip(found, searches, aheads, ends)
        ]

    firsts = [first for first, _ in searches]
    return [end - first for end, first in zip(thread.loop(run.bit_length(), step, firsts), firsts)]


def _sort_tiles(
    tile: int, indices: Array, row_of: RowOf, size: int, payload: Array | None
) -> list[Array]:
    length, dtype = indices.size, position_dtype(size)
    vector = VECTOR_BYTES // dtype.itemsize

    def body(thread: Thread, operands: Any, rows: Buffer, carried: Buffer, keys: Buffer) -> None:
        # Each block holds the whole tile, and places `LANES` of its keys.
        entry = thread.block * LANES + thread.lane
        first, lane = entry - entry % tile, entry % tile
        for k in range(0, tile, LANES):
            at = first + k + thread.lane
            known = jnp.minimum(at, length - 1)
            row = row_of(operands[0].load(known)[0], known).astype(dtype)
            keys.store(thread.lane + k, [jnp.where(at < length, row, size)])
        thread.barrier()
        [key] = keys.load(lane)

        def count(start: Array, is_before: Callable[[int, Array], Array]) -> Array:
            before = [is_before(k, x) for k, x in enumerate(keys.load(start, vector))]
            return pairwise(jnp.add, [x.astype(lane.dtype) for x in before])

        def step(i: Array, place: Array) -> Array:
            # An equal key comes first if its vector does. The thread's own vector is settled below.
            for start in (i * 2 * vector, (i * 2 + 1) * vector):
                bound = jnp.where(start + vector <= lane, key + 1, key)
                place += count(start, lambda _, x, bound=bound: x < bound)  # type: ignore[misc]
            return place

        ties = count(lane - lane % vector, lambda k, x: (x == key) & (k < lane % vector))
        place = thread.loop(tile // (2 * vector), step, first + ties)

        def move() -> None:
            rows.store(place, [key])
            carried.store(place, operands[1].load(entry) if operands[1] else [entry])

        thread.when(entry < length, move)

    dtypes = dtype, np.int32 if payload is None else payload.dtype
    results = [jax.ShapeDtypeStruct((length,), dtype) for dtype in dtypes]
    shared, blocks = [jax.ShapeDtypeStruct((tile,), dtype)], math.ceil(length / LANES)
    return launch_tree("sort_tiles", blocks, body, (indices, payload), results, shared)


def _merge(run: int, ways: int, *arrays: Array) -> list[Array]:
    """Merges each `ways` sorted runs of the keys, and moves their payload with them."""
    length = arrays[0].size

    def work(thread: Thread, at: Array, old: Any, keys: Buffer, payload: Buffer) -> None:
        [key], carried = old[0].load(at), old[1].load(at)
        place, own = at - at % (run * ways), at // run % ways
        # The other runs, of which those before the key's own win a tie.
        searches = [
            (
                place + jnp.where(k < own, k * run, (k + 1) * run).astype(at.dtype),
                jnp.where(k < own, key + 1, key),
            )
            for k in range(ways - 1)
        ]
        place += at % run + pairwise(jnp.add, count_below(thread, old[0], length, run, searches))
        keys.store(place, [key])
        payload.store(place, carried)

    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    return launch_each("merge", length, work, arrays, results)


@dataclasses.dataclass(frozen=True)
class Sort:
    """The sort, with its sizes.

    Attributes:
        longest: longer arrays go to XLA's sort.
        tile: the most keys in a tile of the first pass.
        first_pass_steps: the most comparisons of that pass, unless a tile has only `LANES` keys.
            They take 5 µs.
        ways: the most runs that a later pass merges. A pass of 16 took twice as long.
    """

    longest: int = 2**18
    tile: int = 1024
    first_pass_steps: int = 2**25
    ways: int = 8

    def __call__(
        self, indices: Array, row_of: RowOf | None, size: int, payload: Array | None
    ) -> tuple[Array, Array]:
        """The rows of flat indices in ascending order, with their payload or else their origin.

        Without `row_of` the indices are the rows, and those outside the table may stay as they are.
        """
        length = indices.size
        if length > self.longest and row_of is None and size >= 2**16:
            return sort_rows(indices, size, payload)
        row_of = row_of or (lambda index, _: to_positions(index, size, "fill", wrap_negative=False))
        if length > self.longest:
            return sort_rows(row_of(indices, lax.iota(np.uint32, length)), size, payload)
        largest = int(
            np.clip(2 ** math.floor(math.log2(self.first_pass_steps / length)), LANES, self.tile)
        )
        passes = max(0, math.ceil(math.log2(length / largest) / math.log2(self.ways)))
        run = max(LANES, 2 ** math.ceil(math.log2(length / self.ways**passes)))
        rows, payload = _sort_tiles(run, indices, row_of, size, payload)
        while run < length:
            ways = min(self.ways, math.ceil(length / run))
            (rows, payload), run = _merge(run, ways, rows, payload), run * ways
        return rows, payload
