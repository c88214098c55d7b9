"""The primitive that expands CSR offsets into a segment id for each index.

Its operand is ``(*batch, groups + 1)``, and its result is ``(*batch, length)``. An index before the
first offset gets -1, and one after the last gets the number of groups.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.primitive import define
from jaxops._core.target import Target
from jaxops._kernels.cpu.offsets import segment_ids
from jaxops._kernels.cpu.tasks.launch import prepare
from jaxops._math.indexing import to_positions
from jaxops._ops.indexing.primitives.slices import scatter_add_p


def segment_ids_of(offsets: Array, length: Any, implementation: str) -> Array:
    """The segment id of each of `length` indices. Only the CPU has a kernel for this."""
    # This clips to `[0, length]` with selects, since `jet` has no rule for a maximum of integers.
    starts = to_positions(jnp.where(offsets < 0, 0, offsets), length, "fill", wrap_negative=False)
    route = "auto" if implementation in ("auto", "llvm") else "xla"
    return offsets_p.bind(starts, length=length, implementation=route)


def _result(offsets: ShapedArray, *, length: Any, implementation: str) -> ShapedArray:
    spec = jax.P(*offsets.sharding.spec.partitions[:-1], None)
    shape, sharding = (*offsets.shape[:-1], length), offsets.sharding.update(spec=spec)
    return offsets.update(shape=shape, dtype=np.dtype(np.int32), sharding=sharding, weak_type=False)


def _xla(target: Target, offsets: Array, *, length: Any) -> Array:
    last = offsets.ndim - 1
    layout = {"axis": last, "batch_dims": last, "size": length, "out_sharding": None}
    options = {"mode": "fill", "deterministic": True, "implementation": "xla"}
    marks = scatter_add_p.bind(jnp.ones_like(offsets, np.int32), offsets, **layout, **options)
    return lax.cumsum(marks, last) - 1


def _jvp(
    primitive: Primitive, primals: Any, _: Any, *, length: Any, implementation: str
) -> tuple[Array, Any]:
    value = primitive.bind(*primals, length=length, implementation=implementation)
    return value, ad.Zero(jax.typeof(value).to_tangent_aval())


def _taylor(
    primitive: Primitive, primals: Any, series: Any, *, length: Any, implementation: str
) -> tuple[Array, Any]:
    value = primitive.bind(*primals, length=length, implementation=implementation)
    return value, [jnp.zeros_like(value)] * len(series[0])


def _batch(
    primitive: Primitive, operands: Any, dims: Any, *, length: Any, implementation: str
) -> tuple[Array, int]:
    offsets = jnp.moveaxis(operands[0], dims[0], 0)
    return primitive.bind(offsets, length=length, implementation=implementation), 0


def _kernel_wins(target: Target, offsets: Array, *, length: int) -> bool:
    """The kernel avoids XLA's cumsum, which takes about 15 ns for each index on a CPU."""
    return target.platform == "cpu" and length * offsets.size // offsets.shape[-1] >= 256


offsets_p = define(
    "segment_ids_of_offsets",
    Routes(
        "gather_reduce",
        _xla,
        lambda *_, **__: None,
        {"cpu": Kernel(segment_ids, lambda *_, **__: None, _kernel_wins, prepare)},
    ),
    result=_result,
    jvp=_jvp,
    batch=_batch,
    taylor=_taylor,
)
