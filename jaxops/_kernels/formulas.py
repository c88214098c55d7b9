"""An elementwise formula's kernels, for every back end."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from jax import Array

from jaxops._kernels.gpu import elementwise as gpu
from jaxops._kernels.parts import Formula, is_complex
from jaxops._kernels.tpu import elementwise as tpu
from jaxops._routes import Kernel, Target, never


def kernels(
    name: str, formula: Formula, preferred: Callable[..., bool] = never, takes_complex: bool = True
) -> dict[str, Kernel]:
    """The kernels of ``formula(target, *operands, **params)``. `preferred` is for the GPU."""

    def run(tiling: Callable[..., Any], target: Target, *operands: Array, **params: Any) -> Any:
        return tiling(name, functools.partial(formula, target, **params), *operands)

    def obstacle(dtypes: Collection[str], *operands: Array, **params: Any) -> str | None:
        for x in operands:
            if x.dtype.name not in dtypes or (is_complex(x) and not takes_complex):
                return f"there is no kernel for {x.dtype}"
        return None

    on_gpu = functools.partial(run, gpu.elementwise, Target("cuda", partitioned=False, wide=True))
    on_tpu = functools.partial(run, tpu.elementwise, Target("tpu", partitioned=False, wide=False))
    return {
        "gpu": Kernel(on_gpu, functools.partial(obstacle, gpu.DTYPES), preferred),
        "tpu": Kernel(on_tpu, functools.partial(obstacle, tpu.DTYPES)),
    }
