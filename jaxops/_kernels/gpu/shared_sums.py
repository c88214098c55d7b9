"""A table of `jaxops._math.fixed_point` sums that one block keeps in shared memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._kernels.gpu.passes import add_to_words, clear_shared, in_turns
from jaxops._kernels.gpu.threads.program import Buffer, Thread
from jaxops._math import fixed_point

EachTerm = Callable[[Callable[[Array, Array], None]], Any]
"""``each_term(action)`` calls ``action(place, x)`` for each term that this thread takes."""


class SharedSums:
    """The `count` sums of a block of `threads`, in the shared buffers that `types` gives.

    Each sum has the largest magnitude of its terms, which is its scale, and a 64-bit total.
    """

    def __init__(self, thread: Thread, threads: int, count: int, *buffers: Buffer) -> None:
        self.thread, self.threads, self.count = thread, threads, count
        self.largest, *self.words = buffers
        clear_shared(thread, threads, count, *buffers)

    @staticmethod
    def types(count: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((count,), np.uint32)] * 3

    def each_sum(self, action: Callable[[Array], None]) -> None:
        in_turns(self.thread, self.threads, self.count, action)

    def find_scales(self, each_term: EachTerm) -> None:
        each_term(lambda at, x: self.largest.atomic_max(at, fixed_point.magnitude(x)))
        self.thread.barrier()

    def add(self, each_term: EachTerm, spare: int) -> None:
        def add(at: Array, x: Array) -> None:
            add_to_words(self.words, at, fixed_point.encode(x, self.largest.load(at)[0], spare))

        each_term(add)
        self.thread.barrier()

    def write(self, table: Buffer, start: Array, first: Array, sums: int, spare: int) -> None:
        """Rounds the sums into a slice of `sums` at `start`, from its place `first` to its end."""
        vector = math.gcd(self.count, sums, 4)

        def write(at: Array) -> None:
            lows, highs = (word.load(at, vector) for word in self.words)
            totals = [
                (b.astype(np.uint64) << 32) | a.astype(np.uint64) for a, b in zip(lows, highs)
            ]
            decode = functools.partial(fixed_point.decode, spare=spare)
            table.store(
                start + first + at, list(map(decode, totals, self.largest.load(at, vector)))
            )

        def step(i: Array) -> None:
            self.thread.when(first + i * vector < sums, lambda: write(i * vector))

        in_turns(self.thread, self.threads, self.count // vector, step)
