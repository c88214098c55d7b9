"""Launches a `Program`: on the device for CUDA, and in the interpreter for CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._kernels.gpu.threads.program import LANES, Buffer, Program, Thread

# The lowering rules import Pallas, which takes longer than the rest of jaxops together.


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, *args: Any, program: Program) -> Any:
    from jaxops._kernels.gpu.threads import mosaic

    # XLA has no free view of a complex array as floats, and Pallas no complex refs. But a kernel
    # gets only pointers. So it is traced at the types of its views, and its custom call is given
    # the true ones.
    types = program.viewed(ctx.avals_in)
    viewed = [ShapedArray(x.shape, x.dtype) for x in types[: len(args)]]
    rule = mlir.lower_fun(functools.partial(mosaic.run, program, types))
    results = rule(ctx.replace(avals_in=viewed), *args)
    for result, aval in zip(results, ctx.avals_out):
        element = mlir.dtype_to_ir_type(aval.dtype)
        result.set_type(mlir.ir.RankedTensorType.get(aval.shape, element))
    return results


def _interpret(*operands: Array, program: Program) -> list[Array]:
    from jaxops._kernels.gpu.threads import interpreter

    return interpreter.run(program, *operands)


_launch_p = Primitive("launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(
    lambda *_, program: [ShapedArray((x.size,), x.dtype) for x in program.results]
)
mlir.register_lowering(_launch_p, _lower_for_cuda, "cuda")
mlir.register_lowering(_launch_p, mlir.lower_fun(_interpret), "cpu")


def launch(program: Program, *operands: Array) -> list[Array]:
    """The program's results. Only a lowering rule may call this."""
    results = _launch_p.bind(*(x.reshape(-1) for x in operands), program=program)
    return [x.reshape(result.shape) for x, result in zip(results, program.results)]


def real_view(dtype: np.dtype) -> np.dtype:
    """Complex numbers as their parts, and integers, which are offsets, as unsigned."""
    if dtype.kind == "i":
        return np.dtype(f"u{dtype.itemsize}")
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def launch_each(
    name: str, count: int, work: Callable[..., None], results: Sequence[Any], *operands: Array
) -> list[Array]:
    """Runs ``work(thread, number, *buffers)`` for each number below `count`, on `real_view`s."""

    def body(thread: Thread, *buffers: Buffer) -> None:
        number = thread.block * LANES + thread.lane
        thread.when(number < count, lambda: work(thread, number, *buffers))

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    views = [real_view(x.dtype) for x in operands] + [real_view(x.dtype) for x in types]
    return launch(Program(name, body, math.ceil(count / LANES), types, views), *operands)
