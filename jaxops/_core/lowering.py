"""Lowering: which of a primitive's routes it takes on its target."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxops._core.errors import check_option
from jaxops._core.partitioner import Labels, Shards, can_call_back, lower_by_shard
from jaxops._core.settings import tracing_settings
from jaxops._core.target import Target, abstract_device, is_static, sharing_devices, target_of

KERNEL_SCOPES = {"pallas": "jaxops_pallas", "llvm": "jaxops_llvm"}
"""For each route that is a kernel, its name scope in profiles and in lowered text."""
IMPLEMENTATIONS = ("auto", "xla", *KERNEL_SCOPES)


def check_implementation(op: str, implementation: object) -> None:
    """Raises ValueError unless `implementation` names a route."""
    check_option(op, "implementation", implementation, IMPLEMENTATIONS)


def never(*operands: Any, **params: Any) -> bool:
    return False


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel's route. Each function takes the primitive's operands and parameters.

    `run` and `preferred` take a `Target` before those.

    Attributes:
        run: computes the result, from operands that are static in shape and not empty.
        obstacle: the reason why the kernel cannot serve these operands, or None.
        preferred: whether "auto" takes it. Only a measurement justifies True.
        prepare: readies this process to run such a kernel that it has not lowered itself, and gives
            what the kernel's code depends on besides the target.
    """

    run: Callable[..., Any]
    obstacle: Callable[..., str | None]
    preferred: Callable[..., bool] = never
    prepare: Callable[[], object] = tuple


@dataclasses.dataclass(frozen=True)
class Routes:
    """The ways to compute a primitive.

    Attributes:
        op: the name that errors give, unless the primitive's parameter `op` has another.
        xla: ``xla(target, *operands, **params)``, in lax ops.
        per_shard: ``per_shard(local, avals_in, avals_out, **params)`` gives the `Shards` that run
            `local` on each shard of an explicit mesh, or None if the op is not local to a shard.
        kernels: by back end, "cpu", "gpu" or "tpu".
        labels: ``labels(avals_in, avals_out, **params)``. With them, `per_shard` also serves where
            the compiler chooses the shardings, and must then accept any.
        splits_well: ``splits_well(target, *operands, **params)`` says that the compiler's own split
            of the XLA route is as good as that.
    """

    op: str
    xla: Callable[..., Any]
    per_shard: Callable[..., Shards | None]
    kernels: Mapping[str, Kernel] = dataclasses.field(default_factory=dict)
    labels: Callable[..., Labels] | None = None
    splits_well: Callable[..., bool] = never


def _kernel_obstacle(
    kernel: Kernel | None, target: Target, *operands: jax.Array, **params: Any
) -> str | None:
    if target.obstacle:
        return target.obstacle
    if kernel is None:
        return f"there is no kernel for the platform {target.platform!r}"
    if target.partitioned:
        return (
            "the compiler cannot split a kernel across devices. Call it inside jax.shard_map, or "
            "on an explicit mesh with shardings that keep it local to a shard"
        )
    return kernel.obstacle(*operands, **params)


def _kernel_route(target: Target, implementation: str) -> str:
    """The kind of kernel that a request other than "xla" is about."""
    if implementation != "auto":
        return implementation
    return "llvm" if target.platform == "cpu" else "pallas"


def _kernel_of(routes: Routes, target: Target, implementation: str) -> Kernel | None:
    """On a CPU, "pallas" is the GPU's kernel in an interpreter."""
    if _kernel_route(target, implementation) == "llvm":
        return routes.kernels.get("cpu") if target.platform == "cpu" else None
    return routes.kernels.get("tpu" if target.platform == "tpu" else "gpu")


def _chosen_kernel(
    routes: Routes, target: Target, *operands: Any, implementation: str = "xla", **params: Any
) -> Kernel | None:
    """The kernel that `implementation` asks for, or None for the XLA route."""
    if implementation == "xla" or any(x.size == 0 for x in operands):
        return None  # With an empty operand there is nothing for a kernel to compute.
    kernel = _kernel_of(routes, target, implementation)
    obstacle = _kernel_obstacle(kernel, target, *operands, **params)
    if kernel is None or obstacle:
        if implementation == "auto":
            return None
        raise ValueError(
            f"{params.get('op', routes.op)}: implementation={implementation!r} cannot serve this "
            f"call: {obstacle}. 'auto' and 'xla' can."
        )
    if implementation == "auto" and not kernel.preferred(target, *operands, **params):
        return None
    return kernel


def compute(
    routes: Routes, target: Target, *operands: jax.Array, implementation: str = "xla", **params: Any
) -> Any:
    """Runs the route that `implementation` asks for."""
    kernel = _chosen_kernel(routes, target, *operands, implementation=implementation, **params)
    if kernel is None:
        return routes.xla(target, *operands, **params)
    with jax.named_scope(KERNEL_SCOPES[_kernel_route(target, implementation)]):
        return kernel.run(target, *operands, **params)


def _checked(op: str, function: Callable[..., Any], avals: Any, *operands: jax.Array) -> Any:
    """The function's results. XLA would take some of another type and compute a wrong answer."""
    results = jax.tree.leaves(function(*operands))
    actual, promised = ([(x.dtype, x.shape) for x in xs] for xs in (results, avals))
    if actual != promised:
        raise TypeError(
            f"{op}: a route gave {actual} where the primitive's type is {promised}. "
            "This is a fault in jaxops."
        )
    return results


def _rule(
    op: str, target: Target, mesh: AbstractMesh, function: Callable[..., Any]
) -> Callable[..., Any]:
    """`function` as a lowering rule. With an empty `mesh`, it sees arrays without shardings."""

    def rule(ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        avals_in: Sequence[Any] = ctx.avals_in
        avals = [
            ShapedArray(a.shape, a.dtype, sharding=None if mesh.empty else a.sharding)
            for a in avals_in
        ]
        with tracing_settings(target), jax.sharding.use_abstract_mesh(mesh):
            lowered = mlir.lower_fun(functools.partial(_checked, op, function, ctx.avals_out))
            return lowered(ctx.replace(avals_in=avals), *args)

    return rule


def _mapped(shards: Shards, mesh: AbstractMesh, *operands: jax.Array) -> Any:
    """Brings whole operands to the shardings of `shards`, and runs its function on each shard."""
    return jax.shard_map(
        shards.function,
        mesh=mesh,
        in_specs=tuple(shards.in_specs),
        out_specs=shards.out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(*map(jax.sharding.reshard, operands, shards.in_specs))


def _is_explicit(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> bool:
    """Whether the arrays' types say all about their shardings."""
    devices = math.prod(mesh.shape[axis] for axis in mesh.explicit_axes)
    return is_static(ctx) and bool(mesh.explicit_axes) and sharing_devices(ctx) == devices


def _gains_by_shard(
    routes: Routes, ctx: mlir.LoweringRuleContext, target: Target, **params: Any
) -> bool:
    """Whether each shard should run a route of its own, once the compiler has chosen the shards."""
    avals: Sequence[Any] = (*ctx.avals_in, *ctx.avals_out)
    if not (target.partitioned and can_call_back(ctx, target.platform) and is_static(ctx)):
        return False
    if any(aval.size == 0 for aval in avals):
        return False
    if _chosen_kernel(
        routes, dataclasses.replace(target, partitioned=False), *ctx.avals_in, **params
    ):
        # The interpreter runs in a host callback, and it would then be too late to add one.
        return (target.platform, params["implementation"]) != ("cpu", "pallas")
    if isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext):
        return True  # In a partly manual `shard_map`, XLA aborts on some shardings of a scatter.
    return not routes.splits_well(target, *ctx.avals_in, **params)


def lower(
    routes: Routes,
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    alone: bool = False,
    **params: Any,
) -> Sequence[Any]:
    """The lowering rule of every primitive."""
    target, mesh = target_of(ctx, platform, alone), ctx.avals_out[0].sharding.mesh
    whole = functools.partial(compute, routes, target, **params)
    local = functools.partial(compute, routes, dataclasses.replace(target, partitioned=False))
    per_shard: Any = functools.partial(routes.per_shard, local, **params)
    no_mesh = AbstractMesh((), (), abstract_device=abstract_device(ctx))
    plain = functools.partial(_rule, routes.op, target, no_mesh)

    if _is_explicit(ctx, mesh) and (shards := per_shard(ctx.avals_in, ctx.avals_out)):
        rule = _rule(routes.op, target, mesh, functools.partial(_mapped, shards, mesh))
        results = rule(ctx, *args)
    elif routes.labels and _gains_by_shard(routes, ctx, target, **params):
        # If the persistent cache has the program, no shard's kernel is ever lowered.
        implementation = params.get("implementation", "xla")
        kernel = implementation != "xla" and _kernel_of(routes, target, implementation)
        machine = kernel and kernel.prepare()
        results = lower_by_shard(
            ctx,
            args,
            op=params.get("op", routes.op),
            labels=routes.labels(ctx.avals_in, ctx.avals_out, **params),
            shards=per_shard,
            whole=whole,
            rule_of=plain,
            description=repr((ctx.primitive, target, machine, sorted(params.items()))),
        )
    else:  # The compiler splits the route, guided by the results' shardings.
        results = plain(whole)(ctx, *args)
    return [lower_with_sharding_in_types(ctx, x, a) for x, a in zip(results, ctx.avals_out)]
