"""Launches a `Program`: on the device for CUDA, and in the interpreter for CPU."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Literal, Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

from jaxops._core.compat import LOWEST_CAPABILITY
from jaxops._kernels.gpu.threads.program import LANES, Buffer, Program, Thread


@dataclasses.dataclass(frozen=True)
class _Gpu(AbstractDevice):
    compute_capability: str


# Mosaic takes its instructions from the mesh's device, or else from JAX's default device, which may
# be a CPU. It then assumes Hopper, and its compiler aborts the process on an older GPU. The kernels
# need nothing new, so they are lowered for the oldest GPU, and compiled for the one that runs them.
_OLDEST_GPU = AbstractMesh(
    (), (), abstract_device=_Gpu("oldest GPU", None, "gpu", str(LOWEST_CAPABILITY))
)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A program that equals any other with the same code.

    Mosaic numbers the kernels that it lowers, so XLA never finds two of them equal. But JAX lowers
    equal equations only once. XLA can then merge two launches of one sort on the same keys.
    """

    code: Hashable
    program: Program = dataclasses.field(compare=False)


def _code_of(closed: Any) -> tuple:
    """The equations of a closed jaxpr on scalars, with numbers in place of its variables."""
    jaxpr = closed.jaxpr
    names = {var: k for k, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def atoms(xs: Sequence[Any]) -> tuple:
        return tuple((x.aval, repr(x.val) if isinstance(x, Literal) else names[x]) for x in xs)

    def param(x: Any) -> Hashable:
        if isinstance(x, tuple):
            return tuple(map(param, x))
        return _code_of(x) if hasattr(x, "consts") else x

    steps = []
    for eqn in jaxpr.eqns:
        steps.append((eqn.primitive, atoms(eqn.invars), param(tuple(eqn.params.items()))))
        for var in eqn.outvars:
            names[var] = len(names)
    return repr(closed.consts), tuple(steps), atoms(jaxpr.outvars)


# The lowering rules import Pallas, which takes longer than the rest of jaxops together.


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, *args: Any, program: Program) -> Any:
    from jaxops._kernels.gpu.threads.interpreter import tracing

    fields = repr({name: x for name, x in vars(program).items() if name != "body"})
    kernel = _Kernel((fields, _code_of(tracing.trace(program, ctx.avals_in))), program)
    return mlir.lower_fun(functools.partial(_kernel_p.bind, kernel=kernel))(ctx, *args)


def _lower_kernel(ctx: mlir.LoweringRuleContext, *args: Any, kernel: _Kernel) -> Any:
    from jax.experimental import pallas as pl

    from jaxops._kernels.gpu.threads import mosaic

    program = kernel.program
    # XLA has no free view of a complex array as floats, and Pallas no complex refs. But a kernel
    # gets only pointers. So it is traced at the types of its views, and its custom call is given
    # the true ones.
    types = program.viewed(ctx.avals_in)
    rule = mlir.lower_fun(functools.partial(mosaic.run, program, types))
    # Mosaic GPU cannot poison shared memory, and refuses every kernel when it is asked to.
    with jax.sharding.use_abstract_mesh(_OLDEST_GPU), pl.enable_poison_buffers(False):
        viewed = [ShapedArray(x.shape, x.dtype) for x in types[: len(args)]]
        results = rule(ctx.replace(avals_in=viewed), *args)
    for result, aval in zip(results, ctx.avals_out):
        element = mlir.dtype_to_ir_type(aval.dtype)
        result.set_type(mlir.ir.RankedTensorType.get(aval.shape, element))
    if program.in_place:  # `plgpu.kernel` has no argument for this.
        aliases = [
            stablehlo.OutputOperandAlias.get([result] if len(results) > 1 else [], operand, [])
            for result, operand in program.in_place.items()
        ]
        results[0].owner.attributes["output_operand_aliases"] = mlir.ir.ArrayAttr.get(aliases)
    return results


def _interpret(*operands: Array, program: Program) -> list[Array]:
    from jaxops._kernels.gpu.threads import interpreter

    return interpreter.run(program, *operands)


def _flat_results(program: Program) -> list[ShapedArray]:
    return [ShapedArray((x.size,), x.dtype) for x in program.results]


_launch_p, _kernel_p = Primitive("launch"), Primitive("gpu_kernel")
_launch_p.multiple_results = _kernel_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *_, program: _flat_results(program))
_kernel_p.def_abstract_eval(lambda *_, kernel: _flat_results(kernel.program))
mlir.register_lowering(_kernel_p, _lower_kernel, "cuda")
mlir.register_lowering(_launch_p, _lower_for_cuda, "cuda")
mlir.register_lowering(_launch_p, mlir.lower_fun(_interpret), "cpu")


def launch(program: Program, *operands: Array) -> list[Array]:
    """The program's results. Only a lowering rule may call this."""
    # XLA would merge a slice of an operand or of a result into the call, as an offset. Mosaic then
    # refuses the unaligned address, and XLA forgets which results start as operands.
    apart = lax.optimization_barrier
    results = apart(_launch_p.bind(*apart([x.reshape(-1) for x in operands]), program=program))
    return [x.reshape(result.shape) for x, result in zip(results, program.results)]


def real_view(dtype: np.dtype) -> np.dtype:
    """The dtype in which a kernel sees an array: that of the parts, for complex numbers."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


class Zeros(NamedTuple):
    """A result that is cleared before its kernel starts."""

    shape: tuple[int, ...]
    dtype: Any


def launch_tree(
    name: str,
    blocks: int,
    body: Callable[..., None],
    operands: Any,
    results: Sequence[Any],
    shared: Sequence[jax.ShapeDtypeStruct] = (),
    threads: int = LANES,
    approximate: bool = False,
) -> list[Array]:
    """Runs ``body(thread, operands, *results, *shared)``, with a `Buffer` in place of each array.

    `operands` is any pytree. A result is given by its type, as `Zeros`, or as an array to change in
    place.
    """
    arrays, tree = jax.tree.flatten(operands)
    if zeros := {i: jnp.zeros((), x.dtype) for i, x in enumerate(results) if isinstance(x, Zeros)}:
        # XLA would clear equal tables once and then copy them, which takes four times as long.
        zeros, arrays = lax.optimization_barrier((zeros, arrays))
        results = [jnp.full(x.shape, zeros[i]) if i in zeros else x for i, x in enumerate(results)]
    kept = [i for i, x in enumerate(results) if not isinstance(x, jax.ShapeDtypeStruct)]
    in_place = {result: len(arrays) + i for i, result in enumerate(kept)}
    inputs = [*arrays, *(results[i] for i in kept)]

    def flat_body(thread: Thread, *buffers: Buffer) -> None:
        body(thread, jax.tree.unflatten(tree, buffers[: len(arrays)]), *buffers[len(inputs) :])

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    views = [real_view(x.dtype) for x in (*inputs, *types)]
    program = Program(name, flat_body, blocks, types, views, shared, threads, in_place, approximate)
    return launch(program, *inputs)


def launch_each(
    name: str,
    count: int,
    work: Callable[..., None],
    operands: Any,
    results: Sequence[Any],
    turns: int = 1,
) -> list[Array]:
    """Runs ``work(thread, number, operands, *results)`` for each number below `count`.

    A block takes consecutive numbers, and each of its threads takes `turns` of them.
    """

    def body(thread: Thread, *buffers: Any) -> None:
        def take(turn: Any, _: None = None) -> None:
            number = (thread.block * turns + turn) * LANES + thread.lane
            if count % (turns * LANES):
                thread.when(number < count, lambda: work(thread, number, *buffers))
            else:
                work(thread, number, *buffers)

        take(0) if turns == 1 else thread.loop(turns, take, None)

    return launch_tree(name, math.ceil(count / (turns * LANES)), body, operands, results)
