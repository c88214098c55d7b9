"""An elementwise formula's kernels, for every back end."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

from jax import Array

from jaxops._core.lowering import Kernel, never
from jaxops._core.target import Target
from jaxops._kernels.gpu import elementwise as gpu
from jaxops._kernels.parts import Formula, is_complex
from jaxops._kernels.tpu import elementwise as tpu


def alone_and_narrow(target: Target, x: Array, **params: Any) -> bool:
    """Whether a kernel wins for a unary op.

    XLA gives a GPU thread four elements, too few bytes of a narrow dtype to reach memory speed. But
    a fusion that is lost costs a whole pass, which is more than the kernel gains.
    """
    return target.alone and x.dtype.itemsize <= 2 and x.size >= 2**23


def kernels(
    name: str, formula: Formula, preferred: Callable[..., bool] = never, takes_complex: bool = True
) -> dict[str, Kernel]:
    """The kernels of ``formula(target, *operands, **params)``. `preferred` is for the GPU."""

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
        "gpu": Kernel(on_gpu, functools.partial(obstacle, gpu.DTYPES), preferred),
        "tpu": Kernel(on_tpu, functools.partial(obstacle, tpu.DTYPES)),
    }
