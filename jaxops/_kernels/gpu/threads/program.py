"""What a kernel body sees: one thread of a block, and flat buffers.

A body is ordinary JAX code on scalars. Unlike Pallas's own blocks, a thread can load from an
address of its own and skip a store, which is what gathers and odd sizes need.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from jax import Array

LANES = 128
"""Threads in a warpgroup, which is a block unless its program asks for several."""
WARP = 32
"""Consecutive threads that can read each other's registers."""
VECTOR_BYTES = 16
"""The widest load or store of one thread."""

Carry = TypeVar("Carry")


def register_dtype(dtype: np.dtype) -> np.dtype:
    """Mosaic has no arithmetic on single bytes, so they are held as words."""
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize == 1 else dtype


class Buffer(Protocol):
    """An array in row-major order. An offset is in range, and a multiple of the width.

    A load gives values of the `register_dtype`, and a store converts them to the array's.
    """

    def load(self, offset: Any, width: int = 1) -> list[Array]: ...

    def store(self, offset: Any, values: Sequence[Array], streaming: bool = False) -> None:
        """`streaming` asks the cache to give up these bytes of a result before any others."""

    def atomic_add(self, offset: Any, value: Array) -> Array:
        """Adds to a number of 32 or 64 bits, and gives its value from before. An integer wraps."""

    def atomic_max(self, offset: Any, value: Array) -> None:
        """Raises an unsigned integer of 32 bits to at least `value`."""


class Thread(Protocol):
    """`block` and `lane` have an unsigned type that holds every offset."""

    block: Array
    lane: Array

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        """Runs `action` in the threads where `condition` holds."""

    def loop(self, count: Any, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        """Runs ``carry = step(i, carry)`` for each ``i < count``. Threads may differ in `count`."""

    def barrier(self) -> None:
        """Waits for the block's loads and stores. All of its threads must get here together."""

    def shuffle(self, value: Array, source: Array) -> Array:
        """The `value`, of 32 or 64 bits, of thread number `source` in this one's warp.

        All the threads of the warp must get here together.
        """


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A kernel and its launch.

    Attributes:
        name: its name in profiles.
        body: ``body(thread, *operands, *results, *shared)``, on `Buffer`s.
        blocks: how many blocks run it.
        results: the results' types.
        views: the dtype in which the body sees the bytes of each operand and then of each result.
        shared: flat buffers that the threads of a block share.
        threads: how many threads a block has: `WARP`, or a multiple of `LANES` up to 1024.
        in_place: for a result that starts as a copy of an operand, its number and the operand's.
            The two may be the same memory, so the body uses only the result.
        approximate: whether float32 sin and cos are the GPU's own instructions, which are within
            4e-7 between -π and π. The interpreter's are always correctly rounded.
    """

    name: str
    body: Callable[..., None]
    blocks: int
    results: Sequence[jax.ShapeDtypeStruct]
    views: Sequence[Any]
    shared: Sequence[jax.ShapeDtypeStruct] = ()
    threads: int = LANES
    in_place: Mapping[int, int] = dataclasses.field(default_factory=dict)
    approximate: bool = False

    def viewed(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """The flat types that the body sees, for the operands and then the results."""
        return [
            jax.ShapeDtypeStruct((x.size * x.dtype.itemsize // np.dtype(view).itemsize,), view)
            for x, view in zip((*operands, *self.results), self.views, strict=True)
        ]

    def index_dtype(self, operands: Sequence[Any]) -> np.dtype:
        """The type of offsets: unsigned, so division is cheap, with room for a last block."""
        largest = max(self.blocks * self.threads, *(x.size for x in self.viewed(operands)))
        return np.dtype(np.uint32 if largest < 2**32 - 2**20 else np.uint64)
