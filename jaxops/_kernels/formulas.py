"""Builds the CPU, GPU and TPU kernels of an elementwise op from one formula."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

from jax import Array, lax

from jaxops._core.lowering import Kernel, never
from jaxops._core.target import Target
from jaxops._kernels.cpu import elementwise as cpu
from jaxops._kernels.cpu.tasks.launch import prepare
from jaxops._kernels.gpu import elementwise as gpu
from jaxops._kernels.parts import Formula, is_complex
from jaxops._kernels.tpu import elementwise as tpu


def alone_and_narrow(target: Target, x: Array, **params: Any) -> bool:
    """Whether the GPU kernel beats XLA for a unary op.

    XLA gives a GPU thread four elements, too few bytes of a narrow dtype to reach memory speed. But
    a lost fusion costs a whole pass, which is more than the kernel gains. So the op must have no
    neighbours to fuse with (`target.alone`), as in an eager call.
    """
    return target.alone and x.dtype.itemsize <= 2 and x.size >= 2**23


def is_long(*operands: Array) -> bool:
    """Whether the operands suit a CPU's kernel.

    Short rows leave its vectors partly empty, and a small array does not repay compiling it.
    """
    shape = lax.broadcast_shapes(*cpu.merged_shapes(operands))
    return shape[-1] >= 256 and math.prod(shape) >= 2**16


def kernels(
    name: str,
    formula: Formula,
    *,
    cpu_formula: Formula | None = None,
    wins_on_cpu: Callable[..., bool] = never,
    wins_on_gpu: Callable[..., bool] = never,
    takes_complex: bool = True,
) -> dict[str, Kernel]:
    """The kernels of ``formula(target, *operands, **params)``.

    `cpu_formula` replaces `formula` in the CPU's kernel, where it sees short vectors and may
    branch.
    """

    def on_cpu(target: Target, *operands: Array, **params: Any) -> Any:
        # XLA's fast math does not reach a kernel.
        exact = dataclasses.replace(target, may_regroup=False)
        return cpu.elementwise(cpu_formula or formula, exact, *operands, **params)

    def on_gpu(target: Target, *operands: Array, **params: Any) -> Any:
        # The interpreter runs the maths of the GPU.
        as_gpu = dataclasses.replace(target, platform="cuda")
        return gpu.elementwise(name, functools.partial(formula, as_gpu, **params), *operands)

    def on_tpu(target: Target, *operands: Array, **params: Any) -> Any:
        return tpu.elementwise(name, functools.partial(formula, target, **params), *operands)

    def obstacle(dtypes: Collection[str], *operands: Array, **params: Any) -> str | None:
        for x in operands:
            if x.dtype.name not in dtypes or (is_complex(x) and not takes_complex):
                return f"there is no kernel for {x.dtype}"
        return None

    return {
        "cpu": Kernel(on_cpu, functools.partial(obstacle, gpu.DTYPES), wins_on_cpu, prepare),
        "gpu": Kernel(on_gpu, functools.partial(obstacle, gpu.DTYPES), wins_on_gpu),
        "tpu": Kernel(on_tpu, functools.partial(obstacle, tpu.DTYPES)),
    }
