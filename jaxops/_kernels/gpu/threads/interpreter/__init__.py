"""Runs a `Program` on the CPU, and refuses what would go wrong on a GPU.

The body is traced once, as the code of one thread. NumPy then evaluates that code for many threads
in step, inside a host callback, so XLA compiles nothing of it.

A fault in the code itself is a ValueError when the call is lowered. A fault that depends on the
data is raised when the call runs, and JAX passes it on as a runtime error with the same text.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from jaxops._kernels.gpu.threads.interpreter import tracing
from jaxops._kernels.gpu.threads.interpreter.evaluation import Code
from jaxops._kernels.gpu.threads.interpreter.machine import Machine
from jaxops._kernels.gpu.threads.program import Program


def run(program: Program, *operands: Array) -> list[Array]:
    """Runs the program on flat operands, and gives flat results."""
    index_dtype = program.index_dtype(operands)
    code = Code(tracing.trace(program, operands), program.name)

    def execute(_: Any, results: Sequence[Any], *operands: Any) -> None:
        arrays = [np.asarray(x).view(view) for x, view in zip((*operands, *results), program.views)]
        machine = Machine(program, arrays)
        with np.errstate(all="ignore"):
            for threads in machine.waves():
                code(threads, *(x.astype(index_dtype) for x in threads.places()))

    # Unlike `jax.pure_callback`, this hands over XLA's own memory. Nothing is copied to a device
    # from inside the callback, and 64-bit types are kept whatever the caller's setting.
    types = [jax.ShapeDtypeStruct((x.size,), x.dtype) for x in program.results]
    return buffer_callback(execute, types)(*operands)
