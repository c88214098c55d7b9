"""Runs a `Program` in the Pallas interpreter.

All threads run in step, as the elements of one vector. A mask stands in for their branches.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.sharding import ManualAxisType

from jaxops._kernels.gpu.threads.program import LANES, Carry, Program, register_dtype
from jaxops._kernels.parts import is_complex


class _Threads:
    def __init__(self, blocks: int, dtype: np.dtype) -> None:
        self.block, self.lane = divmod(lax.iota(dtype, blocks * LANES), LANES)
        self.active = self.lane >= 0

    @contextlib.contextmanager
    def _only(self, condition: Array) -> Iterator[None]:
        outer, self.active = self.active, self.active & condition
        yield
        self.active = outer

    def when(self, condition: Array, action: Callable[[], None]) -> None:
        with self._only(condition):
            action()

    def loop(self, count: Any, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        def masked_step(i: Array, old: Carry) -> Carry:
            with self._only(i < count):
                return jax.tree.map(lambda a, b: jnp.where(self.active, a, b), step(i, old), old)

        longest = jnp.max(jnp.where(self.active, count, 0)).astype(self.lane.dtype)
        carry = jax.tree.map(lambda x: jnp.broadcast_to(x, self.lane.shape), carry)
        return lax.fori_loop(jnp.zeros_like(longest), longest, masked_step, carry)

    def barrier(self) -> None:
        """Threads in step never wait."""


class _Buffer:
    """A buffer that is written has one spare element at its end, where idle threads store."""

    def __init__(self, ref: Any, threads: _Threads, block_size: int = 0) -> None:
        self._ref, self._threads, self._base = ref, threads, threads.block * block_size

    def _address(self, offset: Any, width: int) -> Array:
        first = self._base + jnp.asarray(offset).astype(self._base.dtype)
        address = first[None] + lax.iota(first.dtype, width)[:, None]
        return jnp.where(self._threads.active[None], address, self._ref.shape[0] - 1)

    def load(self, offset: Any, width: int = 1) -> list[Array]:
        return list(self._ref[self._address(offset, width)].astype(register_dtype(self._ref.dtype)))

    def store(self, offset: Any, values: Sequence[Array]) -> None:
        stacked = jnp.stack([jnp.broadcast_to(x, self._base.shape) for x in values])
        self._ref[self._address(offset, len(values))] = stacked.astype(self._ref.dtype)


def _view(x: Array, dtype: Any) -> Array:
    """The bytes of `x`, flat, in another dtype."""
    if is_complex(x):
        x = jnp.stack([lax.real(x), lax.imag(x)], axis=-1)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(*_view(x, np.finfo(dtype).dtype).reshape(-1, 2).T)
    return x.reshape(-1).view(dtype)


def run(program: Program, *operands: Array) -> list[Array]:
    """Runs the program on flat operands, and gives flat results."""
    types = program.viewed(operands)
    block_sizes = [0] * len(types) + [x.size for x in program.shared]
    shared = [jax.ShapeDtypeStruct((program.blocks * x.size,), x.dtype) for x in program.shared]
    written = [*types[len(operands) :], *shared]

    def kernel(*refs: Any) -> None:
        threads = _Threads(program.blocks, program.index_dtype(operands))
        program.body(threads, *(_Buffer(ref, threads, n) for ref, n in zip(refs, block_sizes)))

    results = pl.pallas_call(
        kernel,
        out_shape=[
            jax.ShapeDtypeStruct((x.size + 1,), x.dtype, manual_axis_type=ManualAxisType())
            for x in written
        ],
        interpret=True,
        name=program.name,
    )(*map(_view, operands, program.views))
    return [_view(x[:-1], result.dtype) for x, result in zip(results, program.results)]
