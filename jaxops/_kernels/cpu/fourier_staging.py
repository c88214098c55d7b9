"""Copies the operands of a Fourier sum to the stack, with a row for each dimension or channel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxops._kernels.cpu.fourier_blocking import power_of_two
from jaxops._kernels.cpu.tasks.program import Buffer, branch, divide, each, local, loop
from jaxops._math.dot_turns import Parts, Steps
from jaxops._math.words import bits, from_bits


class Matrix(NamedTuple):
    """A matrix on the stack."""

    buffer: Buffer
    width: int

    @classmethod
    def of(cls, rows: int, width: int, dtype: Any, faults: Buffer | None) -> "Matrix":
        return cls(local(rows * width, dtype, faults), width)

    def load(self, row: Any, column: Any, count: int) -> Array:
        return self.buffer.load(row * self.width + column, count)

    def store(self, row: Any, column: Any, value: Any) -> None:
        self.buffer.store(row * self.width + column, value)


def _rounded_up(count: Any, multiple: int) -> Any:
    return divide(count + (multiple - 1), multiple)[0] * multiple


class Range:
    """Chunk `number`, when `total` points, frequencies or channels are cut into chunks of `most`.

    Attributes:
        first: where it starts.
        count: its length, which is less than `most` at the end.
        lanes: how many of its members a vector of a tile holds.
        padded: `count`, rounded up to whole vectors.
        step: how many members are read from an operand together.
        width: the length of its rows on the stack.
    """

    def __init__(self, number: Any, most: int, total: int, lanes: int = 1) -> None:
        self.first, self.total, self.lanes = number * most, total, lanes
        is_ragged = total > most and total % most
        self.count = lax.min(total - self.first, most) if is_ragged else min(most, total)
        self.padded = _rounded_up(self.count, lanes)
        self.step = min(16, lanes if lanes > 1 else power_of_two(most))
        self.width = _rounded_up(most, self.step)
        self._is_even = total % max(self.step, lanes) == most % self.step == 0

    def columns(self, array: Buffer, row: Any, at: Any, width: int) -> list[Array]:
        """Loads `step` members of a ``(rows, total, width)`` array, zero-padded past the range."""
        size, start = self.step * width, (row * self.total + self.first + at) * width

        def partial() -> Array:
            copy = local(size, array.dtype, array.faults)
            copy.store(0, np.zeros(size, array.dtype))
            each(0, (self.count - at) * width, lambda k: copy.store(k, array.load(start + k)))
            return copy.load(0, size)

        is_whole = self._is_even or at + self.step <= self.count
        flat = branch(is_whole, lambda: array.load(start, size), partial)
        return [lax.slice(flat, [k], [size], [width]) for k in range(width)]


def stage_coefficients(c: Buffer, first_row: Any, rows: Range, most: int, points: Range) -> Matrix:
    """The real and the imaginary parts of up to `most` channels, in alternate rows."""
    matrix = Matrix.of(2 * most, points.width, c.dtype, c.faults)

    def step(row: Any, at: Any) -> None:
        for k, part in enumerate(points.columns(c, first_row + row, at, 2)):
            matrix.store(2 * row + k, at, part)

    def of_row(row: Any) -> None:
        each(0, points.padded, functools.partial(step, row), points.step)

    each(0, rows.count, of_row)
    return matrix


@functools.cache
def number_types(method: Steps, dtypes: tuple[np.dtype, ...]) -> list[np.dtype]:
    """The types of the numbers that `method` makes from parts of these types."""
    specs = [jax.ShapeDtypeStruct((1,), dtype) for dtype in dtypes]
    return [number.dtype for number in jax.eval_shape(method.numbers, specs)]


class Coordinates:
    """A range of points or frequencies on the stack, encoded by `method.numbers`.

    The parts have the shape ``(batch, groups, total, group)``. Code for the dimensions of a group
    is unrolled, and the groups are a loop.
    """

    def __init__(self, method: Steps, parts: Sequence[Buffer], member: Any, own: Range) -> None:
        self.method, self.parts, self.member, self.own = method, parts, member, own
        _, self.groups, _, self.group = parts[0].shape
        self._numbers = [
            Matrix.of(self.groups * self.group, own.width, dtype, parts[0].faults)
            for dtype in number_types(method, tuple(part.dtype for part in parts))
        ]

    def fill(self, visit: Callable[[Any, Parts, Any], Any], carry: Any) -> Any:
        """Reads the range, and runs ``carry = visit(at, parts, carry)`` for each dimension."""

        def step(group: Any, at: Any, carry: Any) -> Any:
            row = self.member * self.groups + group
            columns = [self.own.columns(part, row, at, self.group) for part in self.parts]
            for k, parts in enumerate(zip(*columns)):
                for matrix, number in zip(self._numbers, self.method.numbers(parts)):
                    matrix.store(group * self.group + k, at, number)
                carry = visit(at, parts, carry)
            return carry

        def of_group(group: Any, carry: Any) -> Any:
            return loop(0, self.own.padded, functools.partial(step, group), carry, self.own.step)

        return loop(0, self.groups, of_group, carry)

    def fill_and_bound(self) -> Array:
        """Reads the range, and gives a float32 bound on its coordinates. NaN propagates."""

        def visit(_: Any, parts: Parts, largest: Array) -> Array:
            size = functools.reduce(lax.add, (lax.abs(part.astype(np.float32)) for part in parts))
            return lax.max(largest, bits(size))

        return from_bits(self.fill(visit, np.zeros(self.own.step, np.uint32)).max())

    def load(self, dimension: Any, at: Any) -> list[Array]:
        return [matrix.load(dimension, at, self.own.lanes) for matrix in self._numbers]
