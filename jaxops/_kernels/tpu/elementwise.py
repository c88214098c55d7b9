"""The Pallas kernel that runs an elementwise formula on a TPU, one block of rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal

from jaxops._kernels.parts import Formula, join_complex, split_complex
from jaxops._kernels.tpu.rows import LANES, for_each, result_type
from jaxops._math.words import bits, from_bits

_BLOCK = 1024
"""Rows of a block: 512 KiB of float32, so that a step's DMAs outlast its fixed cost."""
_STRIP = 128
"""Rows that a formula takes at once. Mosaic unrolls it over their vector registers."""

DTYPES = (
    *("float16", "bfloat16", "float32", "complex64"),
    *(f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32)),
)


def _computed(dtype: np.dtype) -> np.dtype:
    """The dtype in which a formula sees an operand. Vector arithmetic has 32 bits."""
    return np.dtype(f"{dtype.kind if dtype.kind in 'iu' else 'f'}4")


def _stored(dtype: np.dtype) -> np.dtype:
    """The dtype in which an array enters or leaves a kernel. Mosaic cannot load float16."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _with_signed_zeros(closed: ClosedJaxpr, operands: Sequence[Array]) -> list[Array]:
    """Evaluates a jaxpr, negating floats by their sign bit. Mosaic's ``0 - x`` is wrong at +0."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands]))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        inputs = read(eqn.invars)
        if eqn.primitive.name == "jit":
            outputs = _with_signed_zeros(eqn.params["jaxpr"], inputs)
        elif eqn.primitive is lax.neg_p and inputs[0].dtype == np.float32:
            outputs = [from_bits(bits(inputs[0]) ^ np.uint32(1 << 31))]
        else:
            outputs = jax.tree.leaves(eqn.primitive.bind(*inputs, **eqn.params))
        values.update(zip(eqn.outvars, outputs))
    return read(jaxpr.outvars)


@jax.enable_x64(False)
def _run(
    name: str, function: Callable[..., Any], arrays: list[Array], dtypes: list[np.dtype], rows: int
) -> list[Array]:
    """Runs a function of real arrays, each ``(rows, LANES)`` or one 32-bit element."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    block = min(_BLOCK, rows + -rows % _STRIP)
    strips = [jax.ShapeDtypeStruct((_STRIP, LANES), _computed(x.dtype)) for x in arrays]
    jaxpr = jax.make_jaxpr(function)(*strips)

    def kernel(*refs: Any) -> None:
        def process(i: Array) -> None:
            strip = pl.ds(pl.multiple_of(i * _STRIP, _STRIP), _STRIP)
            values = [
                jnp.full(like.shape, ref[0]) if ref.ndim == 1 else ref[strip, :].astype(like.dtype)
                for ref, like in zip(refs, strips)
            ]
            for ref, value in zip(refs[len(arrays) :], _with_signed_zeros(jaxpr, values)):
                ref[strip, :] = value.astype(ref.dtype)

        for_each(block // _STRIP, process)

    tiled = pl.BlockSpec((block, LANES), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        [result_type((rows, LANES), dtype, arrays[0]) for dtype in dtypes],
        grid=(math.ceil(rows / block),),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM) if x.ndim == 1 else tiled for x in arrays],
        out_specs=[tiled] * len(dtypes),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name=name,
    )(*arrays)


def elementwise(name: str, formula: Formula, *operands: Array) -> Any:
    """Runs a formula over broadcast operands. Scalars are not expanded.

    The formula gets narrow operands widened to 32 bits, and its results are narrowed once.
    """
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    size = math.prod(shape)
    parts, tree = jax.tree.flatten(split_complex(operands))

    def function(*parts: Array) -> Any:
        return formula(*jax.tree.unflatten(tree, parts))

    def tiled(x: Array) -> Array:
        if x.size == 1:
            return x.reshape(1).astype(_computed(x.dtype))
        flat = jnp.broadcast_to(x, shape).reshape(size).astype(_stored(x.dtype))
        return jnp.pad(flat, (0, -size % LANES)).reshape(-1, LANES)

    types, results = jax.tree.flatten(jax.eval_shape(function, *parts))
    dtypes = [_stored(x.dtype) for x in types]
    tiles = _run(name, function, list(map(tiled, parts)), dtypes, math.ceil(size / LANES))
    arrays = [x.reshape(-1)[:size].reshape(shape).astype(t.dtype) for x, t in zip(tiles, types)]
    return join_complex(jax.tree.unflatten(results, arrays))
