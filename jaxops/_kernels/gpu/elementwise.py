"""The kernel that runs an elementwise formula on a GPU, with vector loads and stores."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.gpu.threads.launch import launch
from jaxops._kernels.gpu.threads.program import LANES, VECTOR_BYTES, Buffer, Program, Thread
from jaxops._kernels.parts import Formula, Parts, evaluate, is_complex

_VECTORS = 2
"""Vectors of each operand that a thread loads before it uses the first."""

DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


def _load(buffer: Buffer, like: Any, first: Any, count: int) -> list[Any]:
    if not is_complex(like):
        return buffer.load(first, count)
    parts = buffer.load(2 * first, 2 * count)
    return list(map(Parts, parts[::2], parts[1::2]))


def elementwise(name: str, formula: Formula, *operands: Array) -> Any:
    """Runs a formula over broadcast operands, in one pass. Scalars are not expanded."""
    tree: Any
    results, tree = jax.tree.flatten(
        jax.eval_shape(functools.partial(evaluate, formula), *operands)
    )
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    size = math.prod(shape)
    arrays = [x if x.size == 1 else jnp.broadcast_to(x, shape) for x in operands]
    width = min(8, VECTOR_BYTES // max(x.dtype.itemsize for x in (*arrays, *results)))
    tile = LANES * _VECTORS * width
    full_tiles, rest = divmod(size, tile)
    one_element = jax.jit(lambda *values: jax.tree.map(jnp.asarray, formula(*values)))

    def body(thread: Thread, *buffers: Buffer) -> None:
        def process(firsts: list[Array], count: int) -> None:
            loaded = [
                [
                    _load(buffer, x, 0, 1) * count
                    if x.size == 1
                    else _load(buffer, x, first, count)
                    for buffer, x in zip(buffers, arrays)
                ]
                for first in firsts
            ]
            for first, vectors in zip(firsts, loaded):
                elements = [tree.flatten_up_to(one_element(*values)) for values in zip(*vectors)]
                for buffer, result, values in zip(buffers[len(arrays) :], results, zip(*elements)):
                    buffer.store(first * (1 + is_complex(result)), jax.tree.leaves(values))

        def full_tile() -> None:
            first = thread.block * tile + thread.lane * width
            process([first + k * LANES * width for k in range(_VECTORS)], width)

        # The elements after the last full tile go to extra blocks, one element per thread.
        element = full_tiles * tile + (thread.block - full_tiles) * LANES + thread.lane
        if full_tiles:
            thread.when(thread.block < full_tiles, full_tile)
        if rest:
            inside = (thread.block >= full_tiles) & (element < size)
            thread.when(inside, lambda: process([element], 1))

    views = [np.finfo(x.dtype).dtype if is_complex(x) else x.dtype for x in (*arrays, *results)]
    program = Program(name, body, full_tiles + math.ceil(rest / LANES), results, views)
    return tree.unflatten(launch(program, *arrays))
