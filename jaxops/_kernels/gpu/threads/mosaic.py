"""Runs a `Program` on a CUDA device, through Mosaic GPU."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import gpu, llvm, nvvm

from jaxops._core.compat import READ_ONLY_REF
from jaxops._kernels.gpu.threads.program import (
    LANES,
    VECTOR_BYTES,
    WARP,
    Carry,
    Program,
    register_dtype,
)

# Mosaic holds a scalar as one register in each thread. It expects the threads to agree on it, but
# only its automatic barriers rely on that, and we turn those off.
_SCALAR = plgpu.Layout.WG_SPLAT(())
_WARPS = LANES // WARP


class _Axis(enum.Enum):
    """Names that no caller's mesh has, since Pallas looks a name up in that mesh first."""

    BLOCK = enum.auto()
    WARPGROUP = enum.auto()


def _scalar_type(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((), dtype, layout=_SCALAR)


def _wrap(register: Any, dtype: Any) -> Any:
    return mgpu.FragmentedArray.splat(register, (), is_signed=mgpu.utils.is_signed(dtype))


def _address(offset: Any) -> list[Any]:
    return [arith.index_castui(ir.IndexType.get(), offset.registers.item())]


def _pointer(ref: Any, offset: Any) -> Any:
    at = arith.index_castui(ir.IntegerType.get_signless(64), *_address(offset))
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [at], ref.type.element_type)


def _store_streaming(packed: Any, pointer: Any) -> None:
    words = llvm.bitcast(ir.VectorType.get((4,), ir.IntegerType.get_signless(32)), packed)
    operands = [pointer, *(vector.extract(words, [], [i]) for i in range(4))]
    text, void = "st.global.cs.v4.b32 [$0], {$1, $2, $3, $4};", ir.Type.parse("!llvm.void")
    llvm.inline_asm(void, operands, text, "l,r,r,r,r", has_side_effects=True)


class _Buffer:
    def __init__(self, ref: Any, first: Array) -> None:
        self._ref, self._first = ref, first

    def _offset(self, offset: Any) -> Array:
        return self._first + jnp.asarray(offset).astype(self._first.dtype)

    def load(self, offset: Any, width: int = 1) -> list[Array]:
        dtype = self._ref.dtype

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(**READ_ONLY_REF), _SCALAR),
            return_type=[_scalar_type(dtype)] * width,
        )
        def load(_: Any, ref: Any, offset: Any) -> list[Any]:
            loaded = vector.load(
                ir.VectorType.get((width,), ref.type.element_type), ref, _address(offset)
            )
            return [_wrap(vector.extract(loaded, [], [i]), dtype) for i in range(width)]

        return [x.astype(register_dtype(dtype)) for x in load(self._ref, self._offset(offset))]

    def store(self, offset: Any, values: Sequence[Array], streaming: bool = False) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[_SCALAR] * (1 + len(values))))
        def store(_: Any, ref: Any, offset: Any, *values: Any) -> None:
            kind = ir.VectorType.get((len(values),), ref.type.element_type)
            packed = vector.from_elements(kind, [value.registers.item() for value in values])
            if streaming and len(values) * self._ref.dtype.itemsize == VECTOR_BYTES:
                _store_streaming(packed, _pointer(ref, offset))
            else:
                vector.store(packed, ref, _address(offset))

        store(self._ref, self._offset(offset), *(x.astype(self._ref.dtype) for x in values))

    def _atomic(self, operation: Any, offset: Any, value: Array) -> Array:
        dtype = self._ref.dtype

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), _SCALAR, _SCALAR), return_type=_scalar_type(dtype)
        )
        def atomic(_: Any, ref: Any, offset: Any, value: Any) -> Any:
            pointer = _pointer(ref, offset)
            order = llvm.AtomicOrdering.monotonic
            old = llvm.atomicrmw(
                operation, pointer, value.registers.item(), order, syncscope="device"
            )
            return _wrap(old, dtype)

        return atomic(self._ref, self._offset(offset), value.astype(dtype))

    def atomic_add(self, offset: Any, value: Array) -> Array:
        is_float = self._ref.dtype.kind == "f"
        return self._atomic(
            llvm.AtomicBinOp.fadd if is_float else llvm.AtomicBinOp.add, offset, value
        )

    def atomic_max(self, offset: Any, value: Array) -> None:
        self._atomic(llvm.AtomicBinOp.umax, offset, value)


class _Thread:
    def __init__(self, dtype: np.dtype) -> None:
        @plgpu.inline_mgpu(return_type=_scalar_type(np.int32))
        def lane(_: Any) -> Any:
            return _wrap(mgpu.thread_idx(), np.int32)

        self.block = lax.axis_index(_Axis.BLOCK).astype(dtype)
        self.lane = lane().astype(dtype)

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        @pl.when(condition)
        def _() -> None:
            action()

    def loop(self, count: Any, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        return lax.while_loop(
            lambda state: state[0] < count,
            lambda state: (state[0] + 1, step(*state)),
            (self.lane * 0, carry),
        )[1]

    def barrier(self) -> None:
        # Mosaic's own barrier is inline assembly, which LLVM may copy into both sides of a branch.
        # Threads that took different sides would then wait for each other for ever.
        @plgpu.inline_mgpu()
        def barrier(_: Any) -> None:
            gpu.barrier()

        barrier()

    def shuffle(self, value: Array, source: Array) -> Array:
        @plgpu.inline_mgpu(arg_types=(_SCALAR, _SCALAR), return_type=_scalar_type(value.dtype))
        def shuffle(_: Any, own: Any, source: Any) -> Any:
            width = arith.constant(ir.IntegerType.get_signless(32), WARP)
            registers = own.registers.item(), source.registers.item()
            return _wrap(gpu.shuffle(*registers, width, gpu.ShuffleMode.IDX)[0], value.dtype)

        return shuffle(value, source.astype(np.int32))


class _WarpThread(_Thread):
    """A thread whose block is one warp. Mosaic launches whole warpgroups, so several share one."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.warp, self.lane = self.lane // WARP, self.lane % WARP
        self.block = self.block * _WARPS + self.warp

    def barrier(self) -> None:
        @plgpu.inline_mgpu()
        def barrier(_: Any) -> None:
            nvvm.bar_warp_sync(arith.constant(ir.IntegerType.get_signless(32), -1))

        barrier()


def run(program: Program, types: Sequence[jax.ShapeDtypeStruct], *operands: Array) -> Any:
    """Runs the program on flat operands. `types` are those of `Program.viewed`."""

    packed = _WARPS if program.threads == WARP else 1

    def kernel(*refs: Any) -> None:
        thread = _Thread(program.index_dtype(operands))
        program.body(thread, *(_Buffer(ref, thread.lane * 0) for ref in refs))

    def kernel_of_warps(*refs: Any) -> None:
        thread = _WarpThread(program.index_dtype(operands))
        sizes = [0] * len(types) + [x.size for x in program.shared]
        buffers = [_Buffer(ref, thread.warp * size) for ref, size in zip(refs, sizes)]
        thread.when(thread.block < program.blocks, lambda: program.body(thread, *buffers))

    return plgpu.kernel(
        kernel if packed == 1 else kernel_of_warps,
        out_type=tuple(types[len(operands) :]),
        scratch_types=[plgpu.SMEM((packed * x.size,), x.dtype) for x in program.shared],
        grid=(math.ceil(program.blocks / packed),),
        grid_names=(_Axis.BLOCK,),  # type: ignore[arg-type]
        num_threads=packed * program.threads // LANES,
        thread_name=_Axis.WARPGROUP,  # type: ignore[arg-type]
        kernel_name=program.name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            approx_math=program.approximate,
        ),
    )(*operands)
