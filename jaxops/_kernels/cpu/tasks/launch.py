"""Launches a CPU kernel as an XLA custom call, and compiles the kernel when that is lowered."""

import functools
import mmap
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.tasks.program import Buffer, Phase, call

Kernel = Callable[..., Sequence[Phase]]
"""``kernel(processor, *options, operands, *results)``, with a `Buffer` in place of each array."""


class _Launch(NamedTuple):
    """The cache key of a kernel's code. `types` has the types of the operands and the results."""

    kernel: Kernel
    options: tuple
    processor: Processor | None
    checks_bounds: bool
    tree: Any
    types: tuple[ShapedArray, ...]
    in_place: tuple[tuple[int, int], ...]


def _buffer(address: Array, like: ShapedArray, faults: Buffer | None) -> Buffer:
    if like.dtype.kind == "c":
        *leading, last = like.shape or (1,)
        return Buffer(address, (*leading, 2 * last), np.finfo(like.dtype).dtype, faults)
    return Buffer(address, like.shape, np.dtype("u1") if like.dtype == bool else like.dtype, faults)


def _in_huge_pages(results: Sequence[Buffer]) -> list[Phase]:
    """On Linux, asks for huge pages for results of 4 MiB or more, as NumPy does for its arrays.

    The C library often maps such a block anew for each call, and with small pages the page faults
    can cost more than the kernel.
    """
    large = [x for x in results if x.size * x.dtype.itemsize >= 2**22]

    def advise(_: Any) -> None:
        for x in large:
            first = (x.address + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
            length = x.size * x.dtype.itemsize - mmap.PAGESIZE
            call("madvise", first, length, np.int32(mmap.MADV_HUGEPAGE), result=np.int32)

    return [Phase(1, advise)] if large and hasattr(mmap, "MADV_HUGEPAGE") else []


def prepare() -> Processor:
    """Lets this process run programs that have CPU kernels, and names the machine's processor."""
    from jaxops._kernels.cpu.tasks import compiler, runtime

    runtime.register()
    return compiler.host()


@functools.lru_cache(maxsize=1024)
def _attribute(launch: _Launch) -> bytes:
    from jaxops._kernels.cpu.tasks import runtime

    host = prepare()
    processor, count = launch.processor or host, launch.tree.num_leaves

    def plan(faults: Buffer, *addresses: Array) -> Sequence[Phase]:
        counter = faults if launch.checks_bounds else None
        buffers = [_buffer(*array, counter) for array in zip(addresses, launch.types)]
        operands, results = buffers[:count], buffers[count + len(launch.in_place) :]
        phases = launch.kernel(
            processor, *launch.options, launch.tree.unflatten(operands), *results
        )
        return [*_in_huge_pages(results), *phases]

    return runtime.attribute_of(processor, plan, len(launch.types))


def _before_flattening(value: Any) -> Any:
    """The operand as it was before any reshape that merged its axes.

    XLA would fuse that reshape with the code that makes the array. That code is then often not
    vectorised, and took ten times as long for the indices of an interpolation.
    """
    best = value
    while isinstance(value, ir.OpResult) and value.owner.name == "stablehlo.reshape":
        value = value.owner.operands[0]
        if sum(n > 1 for n in value.type.shape) > sum(n > 1 for n in best.type.shape):
            best = value
    return best


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, launch: _Launch) -> Any:
    from jaxops._kernels.cpu.tasks.runtime import TARGET

    count = launch.tree.num_leaves
    args = *map(_before_flattening, args[:count]), *args[count:]
    avals = [ShapedArray(x.type.shape, like.dtype) for x, like in zip(args, launch.types)]
    rule = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(launch.in_place))
    return rule(ctx.replace(avals_in=avals), *args, kernel=_attribute(launch))


_launch_p = Primitive("cpu_kernel")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *operands, launch: list(launch.types[len(operands) :]))
# The rule inspects the ops that produce its operands.
mlir.register_lowering(_launch_p, _lower, "cpu", cacheable=False)


def launch(
    target: Target, kernel: Kernel, operands: Any, results: Sequence[Any], *options: Hashable
) -> list[Array]:
    """The kernel's results. Only a lowering rule may call this.

    `operands` is any pytree. A result is given by its type, or as an array to change in place.
    Scratch memory is a result that the caller ignores.
    """
    arrays, tree = jax.tree.flatten(operands)
    kept = [i for i, x in enumerate(results) if not isinstance(x, jax.ShapeDtypeStruct)]
    in_place = tuple((len(arrays) + k, result) for k, result in enumerate(kept))
    inputs = [*arrays, *(results[i] for i in kept)]
    types = tuple(ShapedArray(x.shape, x.dtype) for x in (*inputs, *results))
    fields = kernel, options, target.processor, target.checks_bounds, tree, types, in_place
    return _launch_p.bind(*inputs, launch=_Launch(*fields))
