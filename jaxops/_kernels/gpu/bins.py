"""Bin sort of points on a GPU. A point's bin is the block of grid cells that holds its last tap."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.gpu import runs
from jaxops._kernels.gpu.access import load_offset, load_vectors
from jaxops._kernels.gpu.sort import Sort
from jaxops._kernels.gpu.threads.launch import launch_each
from jaxops._kernels.gpu.threads.program import Buffer, Thread
from jaxops._math.lattice import Lattice, Place


def locate(
    thread: Thread, lattice: Lattice, parts: Any, like: Sequence[Array], point: Array, dtype: Any
) -> list[Place]:
    """The place of a point on each axis. `parts` are the buffers of the arrays `like`."""
    rank = lattice.rank
    own = [load_vectors(part, point * rank, rank, rank, x.dtype) for part, x in zip(parts, like)]
    return lattice.locate(zip(*own), dtype, thread.loop)


class Binned(NamedTuple):
    """Points in the order of their bins. Those that miss the grid come last.

    Attributes:
        origins: the original index of each point in the batch's flat list.
        lasts, fractions: their `Place`s, as an array for each axis.
        starts: where each bin starts, and then where the last one ends.
    """

    origins: Any
    lasts: Any
    fractions: Any
    starts: Any

    def places(self, at: Array) -> list[Place]:
        """Loads the places of the sorted point `at`, inside a kernel."""
        return [Place(*a.load(at), *b.load(at)) for a, b in zip(self.lasts, self.fractions)]


@dataclasses.dataclass(frozen=True)
class Bins:
    """The sides of a bin, which are powers of two."""

    sides: tuple[int, ...]

    def counts(self, lattice: Lattice) -> list[int]:
        return [math.ceil(lattice.reach(axis) / side) for axis, side in enumerate(self.sides)]

    def sort(self, lattice: Lattice, parts: Sequence[Array], dtype: np.dtype) -> Binned:
        """Sorts ``(batch, count, rank)`` points. Calls with the same points share this work."""
        (batch, count, _), counts = parts[0].shape, self.counts(lattice)
        length, size, sort = batch * count, batch * math.prod(counts), Sort()

        def find_bin(thread: Thread, point: Array, buffers: Any, keys: Buffer) -> None:
            key = (point // count).astype(np.int32)
            places = locate(thread, lattice, buffers, parts, point, dtype)
            for (last, _), side, bins in zip(places, self.sides, counts):
                key = key * bins + (last >> (side.bit_length() - 1))
            for axis, (last, _) in enumerate(places if lattice.mode == "fill" else ()):
                key = jnp.where(lattice.is_reached(axis, last), key, size)
            keys.store(point, [key])

        def reorder(thread: Thread, at: Array, operands: Any, *results: Buffer) -> None:
            point = load_offset(operands[1], at)
            lasts, fractions = zip(*locate(thread, lattice, operands[0], parts, point, dtype))
            for result, value in zip(results, (*lasts, *fractions)):
                result.store(at, [value])

        # XLA's radix sort takes half as many passes over 16 bits.
        is_short = length > sort.longest and size + (lattice.mode == "fill") <= 2**16
        kind = jax.ShapeDtypeStruct((length,), np.uint16 if is_short else np.int32)
        [keys] = launch_each("find_bins", length, find_bin, list(parts), [kind])
        if length > sort.longest:
            keys, origins = lax.sort_key_val(keys, lax.iota(np.int32, length), is_stable=True)
        else:
            keys, origins = sort(keys, None, size, None)
        kinds = [kind.update(dtype=own) for own in (np.int32, dtype) for _ in counts]
        found = launch_each("reorder_points", length, reorder, (list(parts), origins), kinds)
        starts = runs.of_sorted(keys, size).bounds
        return Binned(origins, found[: lattice.rank], found[lattice.rank :], starts)
