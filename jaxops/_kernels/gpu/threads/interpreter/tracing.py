"""Turns a program's body into a jaxpr over scalars, and checks what is known before it runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxops._kernels.gpu.threads.program import (
    LANES,
    VECTOR_BYTES,
    WARP,
    Carry,
    Program,
    register_dtype,
)

_SHARED_BYTES = 227 * 1024
"""The most shared memory that a block can have on an H100."""
_MOST_THREADS = 1024

instruction_p = Primitive("instruction")
"""A call of the method of `machine.Threads` that the parameter `method` names."""
instruction_p.multiple_results = True
instruction_p.def_abstract_eval(lambda *_, results, **__: [ShapedArray((), x) for x in results])


def _emit(method: str, *args: Any, results: Sequence[np.dtype] = (), **options: int) -> list[Array]:
    return instruction_p.bind(
        *args, method=method, results=tuple(results), options=tuple(options.items())
    )


def buffer_names(program: Program) -> list[str]:
    """What errors call the body's buffers."""
    counts = {
        "operand": len(program.views) - len(program.results),
        "result": len(program.results),
        "shared buffer": len(program.shared),
    }
    return [f"{kind} {i}" for kind, count in counts.items() for i in range(count)]


def _require(program: Program, condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"kernel {program.name!r}: {fault}")


@dataclasses.dataclass(frozen=True)
class _Buffer:
    program: Program
    number: int
    dtype: np.dtype
    index_dtype: np.dtype

    def _require(self, condition: bool, fault: str) -> None:
        _require(self.program, condition, f"{buffer_names(self.program)[self.number]} {fault}")

    def _access(self, method: str, offset: Any, width: int, values: Any, results: int) -> Any:
        is_operand = self.number < len(self.program.views) - len(self.program.results)
        self._require(method == "load" or not is_operand, f"is read-only, and has no {method}")
        self._require(
            self.number not in self.program.in_place.values(),
            "may share its memory with a result, so the body must use that result instead",
        )
        self._require(
            width.bit_count() == 1 and width * self.dtype.itemsize <= VECTOR_BYTES,
            f"has no {method} of {width} elements of {self.dtype}: the width must be a power of "
            f"two, and at most {VECTOR_BYTES} bytes",
        )
        return _emit(
            method,
            jnp.asarray(offset).astype(self.index_dtype),
            *(x.astype(self.dtype) for x in values),
            results=[self.dtype] * results,
            buffer=self.number,
            **({"width": width} if method == "load" else {}),
        )

    def load(self, offset: Any, width: int = 1) -> list[Array]:
        loaded = self._access("load", offset, int(width), [], width)
        return [x.astype(register_dtype(self.dtype)) for x in loaded]

    def store(self, offset: Any, values: Sequence[Array], streaming: bool = False) -> None:
        self._access("store", offset, len(values), values, 0)

    def atomic_add(self, offset: Any, value: Array) -> Array:
        self._require(self.dtype.itemsize >= 4, f"holds {self.dtype}, which has no atomic_add")
        return self._access("atomic_add", offset, 1, [jnp.asarray(value)], 1)[0]

    def atomic_max(self, offset: Any, value: Array) -> None:
        self._require(self.dtype == np.uint32, f"holds {self.dtype}, which has no atomic_max")
        self._access("atomic_max", offset, 1, [jnp.asarray(value)], 0)


@dataclasses.dataclass(frozen=True)
class _Thread:
    program: Program
    block: Array
    lane: Array

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        # JAX would reuse the trace of an action that it has seen, so each call gets a new function.
        lax.cond(condition, lambda: (action(), None)[1], lambda: None)

    def loop(self, count: Any, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        return lax.while_loop(
            lambda state: state[0] < count,
            lambda state: (state[0] + 1, step(*state)),
            (jnp.zeros_like(self.lane), carry),
        )[1]

    def barrier(self) -> None:
        _emit("barrier")

    def shuffle(self, value: Array, source: Array) -> Array:
        value = jnp.asarray(value)
        _require(self.program, value.dtype.itemsize >= 4, f"there is no shuffle of {value.dtype}")
        source = jnp.asarray(source).astype(self.lane.dtype)
        return _emit("shuffle", value, source, results=[value.dtype])[0]


def _check_launch(program: Program, operands: Sequence[Any]) -> None:
    _require(program, program.blocks > 0, f"it cannot run on {program.blocks} blocks")
    _require(
        program,
        program.threads in (WARP, *range(LANES, _MOST_THREADS + 1, LANES)),
        f"a block has {program.threads} threads, but needs {WARP} or a multiple of {LANES} up to "
        f"{_MOST_THREADS}",
    )
    shared = sum(x.size * x.dtype.itemsize for x in program.shared)
    _require(
        program,
        shared <= _SHARED_BYTES,
        f"it asks for {shared} bytes of shared memory, and a block has at most {_SHARED_BYTES}",
    )
    for result, operand in program.in_place.items():
        ours, theirs = (
            x.size * x.dtype.itemsize for x in (program.results[result], operands[operand])
        )
        _require(
            program,
            ours == theirs,
            f"result {result} has {ours} bytes, so it cannot take the place of operand {operand}, "
            f"which has {theirs}",
        )


def trace(program: Program, operands: Sequence[Any]) -> Any:
    """The closed jaxpr of one thread. Its arguments are the thread's block and lane."""
    _check_launch(program, operands)
    index_dtype = program.index_dtype(operands)
    types = [*program.viewed(operands), *program.shared]
    buffers = [_Buffer(program, i, x.dtype, index_dtype) for i, x in enumerate(types)]

    def one_thread(block: Array, lane: Array) -> None:
        program.body(_Thread(program, block, lane), *buffers)

    index = jax.ShapeDtypeStruct((), index_dtype)
    with jax.disable_jit(False):
        return jax.make_jaxpr(one_thread)(index, index)
