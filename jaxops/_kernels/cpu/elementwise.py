"""The vectorised, multithreaded loop that runs an elementwise formula on a CPU."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import Buffer, Phase, divide, each, loop, shares
from jaxops._kernels.parts import Formula, Parts, evaluate, is_complex

_SHARE_OF_REGISTERS = 8
"""A float32 vector takes one in this many of the registers, whose dependency chains overlap."""
_TASK_BYTES = 2**16, 2**19
"""The fewest and most bytes that a task reads and writes. For `polar`, the least takes 5 µs."""
_ONE_THREAD_BYTES = 2**19
"""Less traffic does not repay waking other threads."""


@dataclasses.dataclass(frozen=True)
class Stages:
    """A formula for software pipelining: the loop runs `first` one vector ahead of `second`.

    A core overlaps only nearby operations, so two short dependency chains run faster than a long
    one.

    Attributes:
        first: ``first(target, *operands)`` gives any pytree of vectors.
        second: ``second(vectors, target, *operands, **params)`` gives the formula's result.
    """

    first: Callable[..., Any]
    second: Formula

    def __call__(self, target: Target, *operands: Any, **params: Any) -> Any:
        return self.second(self.first(target, *operands), target, *operands, **params)


def merged_shapes(operands: Sequence[Any]) -> list[tuple[int, ...]]:
    """The operands' shapes, with neighbouring axes merged if the same operands broadcast there."""
    rank = max(x.ndim for x in operands)
    axes = [sizes for sizes in zip(*(x.shape or (1,) * rank for x in operands)) if max(sizes) > 1]
    groups = itertools.groupby(axes, lambda sizes: [size == 1 for size in sizes])
    merged = [tuple(map(math.prod, zip(*group))) for _, group in groups]
    return list(zip(*merged)) or [(1,)] * len(operands)


def _row_start(own: tuple[int, ...], shape: tuple[int, ...], row: Any) -> Any:
    """Where an operand of the shape `own` has its part of a row of the result."""
    start, stride = 0, own[-1]
    for size, own_size in zip(shape[-2::-1], own[-2::-1]):
        row, index = divide(row, size)
        start, stride = start + index * stride if own_size > 1 else start, stride * own_size
    return start


def _load(buffer: Buffer, in_parts: bool, first: Any, count: int) -> Array | Parts:
    if not in_parts:
        return buffer.load(first, count)
    parts = buffer.load(2 * first, 2 * count)
    return Parts(*(lax.slice(parts, [k], [2 * count], [2]) for k in range(2)))


def _kernel(
    processor: Processor,
    formula: Formula,
    target: Target,
    params: tuple,
    layouts: tuple[tuple[tuple[int, ...], bool], ...],
    operands: list[Buffer],
    *results: Buffer,
) -> list[Phase]:
    shape = lax.broadcast_shapes(*(own for own, _ in layouts))
    rows, width = math.prod(shape[:-1]), shape[-1]
    lanes = min(width, processor.register_bytes // _SHARE_OF_REGISTERS // 4)
    steps = math.ceil(width / lanes)

    def of_row(row: Any, first: Any, end: Any) -> None:
        starts = [_row_start(own, shape, row) for own, _ in layouts]

        def column(step: Any) -> Any:
            # The last vector overlaps the one before, so all elements pass through the same code.
            return lax.min(step * lanes, width - lanes) if width % lanes else step * lanes

        def load(step: Any) -> list[Any]:
            at = column(step)
            return [
                _load(buffer, in_parts, *((start + at, lanes) if own[-1] > 1 else (start, 1)))
                for buffer, start, (own, in_parts) in zip(operands, starts, layouts)
            ]

        def store(step: Any, values: Any) -> None:
            for buffer, value in zip(results, values if isinstance(values, list) else [values]):
                parts = [jnp.broadcast_to(part, lanes) for part in jax.tree.leaves(value)]
                buffer.store((row * width + column(step)) * len(parts), jnp.stack(parts, axis=1))

        if not isinstance(formula, Stages) or steps == 1:
            return each(first, end, lambda k: store(k, formula(target, *load(k), **dict(params))))

        def overlapped(step: Any, vectors: Any) -> Any:
            ahead = formula.first(target, *load(lax.min(step + 1, end - 1)))
            store(step, formula.second(vectors, target, *load(step), **dict(params)))
            return ahead

        loop(first, end, overlapped, formula.first(target, *load(first)))

    def work(start: Any, stop: Any) -> None:
        def part_of(row: Any) -> None:
            of_row(row, lax.max(start - row * steps, 0), lax.min(stop - row * steps, steps))

        if rows == 1:
            return of_row(0, start, stop)
        each(divide(start, steps)[0], divide(stop + steps - 1, steps)[0], part_of)

    traffic = sum(buffer.size * buffer.dtype.itemsize for buffer in (*operands, *results))
    share = min(max(traffic // 64, _TASK_BYTES[0]), _TASK_BYTES[1])
    tasks = math.ceil(traffic / share) if traffic > _ONE_THREAD_BYTES else 1
    return [shares(rows * steps, math.ceil(rows * steps / tasks), work)]


def elementwise(formula: Formula, target: Target, *operands: Array, **params: Any) -> Any:
    """Runs ``formula(target, *operands, **params)`` in one pass. No operand is expanded.

    The formula sees short vectors, and may `branch` on them.
    """
    whole = functools.partial(evaluate, functools.partial(formula, target, **params))
    tree: Any
    results, tree = jax.tree.flatten(jax.eval_shape(whole, *operands))
    layouts = tuple(zip(merged_shapes(operands), map(is_complex, operands)))
    options = formula, target, tuple(params.items()), layouts
    return tree.unflatten(launch(target, _kernel, list(operands), results, *options))
