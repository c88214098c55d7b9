"""Expands CSR row offsets into a segment id for each element."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.rows import load_offset
from jaxops._kernels.cpu.tasks.launch import launch
from jaxops._kernels.cpu.tasks.program import Buffer, Phase, bisect, branch, divide, each, repeat

_TASK_INDICES = 2**17
_LANES = 32


def _kernel(_: Processor, offsets: Buffer, ids: Buffer) -> list[Phase]:
    marks, length = offsets.shape[-1], ids.shape[-1]
    members, parts = ids.size // length, math.ceil(length / _TASK_INDICES)
    together = max(1, _TASK_INDICES // length)

    def fill(member: Any, first: Any, stop: Any) -> None:
        def offset(number: Array) -> Array:
            return load_offset(offsets, member * marks + number)

        def step(state: tuple) -> tuple:
            """Writes a whole vector where there is room. The next group overwrites the excess."""
            at, number = state
            end = branch(number < marks, lambda: offset(number), lambda: stop)
            group = (number - 1).astype(np.int32)

            def write(lanes: int) -> Array:
                ids.store(member * length + at, lax.broadcast(group, [lanes]))
                return at + lanes

            written = branch(at + _LANES <= stop, lambda: write(_LANES), lambda: write(1))
            return lax.max(at, lax.min(written, end)), number + (written >= end)

        number = bisect(0, marks, lambda number: offset(number) <= first)
        repeat(lambda state: state[0] < stop, step, (first, number))

    def work(task: Any) -> None:
        group, part = divide(task, parts)
        ends = part * _TASK_INDICES, lax.min((part + 1) * _TASK_INDICES, length)
        each(group * together, lax.min((group + 1) * together, members), lambda k: fill(k, *ends))

    return [Phase(math.ceil(members / together) * parts, work)]


def segment_ids(target: Target, offsets: Array, *, length: int) -> Array:
    """For each of `length` positions, the index of the last offset that is not beyond it."""
    result = jax.ShapeDtypeStruct((*offsets.shape[:-1], length), np.int32)
    return launch(target, _kernel, offsets, [result])[0]
