"""Lowers a primitive by choosing one of its routes for the target.

A *route* is one implementation of a primitive: either in lax ops (the XLA route), or a kernel.
"""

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
    """One back end's kernel for a primitive, and the conditions for using it.

    `run`, `obstacle` and `preferred` take the primitive's operands and parameters. `run` and
    `preferred` also take a `Target` as their first argument.

    Attributes:
        run: computes the result, from operands that are static in shape and not empty.
        obstacle: returns the reason why the kernel does not support these operands, or None.
        preferred: whether "auto" picks the kernel. It should be True only where the kernel was
            measured to be faster.
        prepare: sets up this process to run a kernel that it did not lower, such as one from the
            persistent cache. It returns whatever the kernel's code depends on besides the target.
    """

    run: Callable[..., Any]
    obstacle: Callable[..., str | None]
    preferred: Callable[..., bool] = never
    prepare: Callable[[], object] = tuple


@dataclasses.dataclass(frozen=True)
class Routes:
    """The ways to compute a primitive.

    Attributes:
        op: the name in error messages. The primitive's parameter `op` overrides it.
        xla: ``xla(target, *operands, **params)``, in lax ops.
        per_shard: ``per_shard(local, avals_in, avals_out, **params)`` gives the `Shards` that run
            `local` on each shard of an explicit mesh, or None if the op is not local to a shard.
        kernels: the kernel for each back end that has one: "cpu", "gpu" or "tpu".
        labels: ``labels(avals_in, avals_out, **params)`` returns the arrays' `Labels`. If it is
            given, `per_shard` is also used under automatic sharding, and must then accept any
            shardings.
        splits_well: ``splits_well(target, *operands, **params)`` says whether the compiler's own
            partitioning of the XLA route is as good as `per_shard`.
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
    """The kind of kernel, "llvm" or "pallas", that an `implementation` other than "xla" means."""
    if implementation != "auto":
        return implementation
    return "llvm" if target.platform == "cpu" else "pallas"


def _kernel_of(routes: Routes, target: Target, implementation: str) -> Kernel | None:
    """The kernel for this target, or None. On a CPU, "pallas" interprets the GPU's kernel."""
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
    """Calls `function` and checks the result types, as XLA can silently miscompile a mismatch."""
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
    """Reshards the global operands as `shards` requires, and runs its function on each shard."""
    return jax.shard_map(
        shards.function,
        mesh=mesh,
        in_specs=tuple(shards.in_specs),
        out_specs=shards.out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(*map(jax.sharding.reshard, operands, shards.in_specs))


def _is_explicit(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> bool:
    """Whether the arrays' types fully determine their shardings."""
    devices = math.prod(mesh.shape[axis] for axis in mesh.explicit_axes)
    return is_static(ctx) and bool(mesh.explicit_axes) and sharing_devices(ctx) == devices


def _gains_by_shard(
    routes: Routes, ctx: mlir.LoweringRuleContext, target: Target, **params: Any
) -> bool:
    """Under automatic sharding: whether to lower per shard, and not let XLA partition the op."""
    avals: Sequence[Any] = (*ctx.avals_in, *ctx.avals_out)
    if not (target.partitioned and can_call_back(ctx, target.platform) and is_static(ctx)):
        return False
    if any(aval.size == 0 for aval in avals):
        return False
    if _chosen_kernel(
        routes, dataclasses.replace(target, partitioned=False), *ctx.avals_in, **params
    ):
        # The interpreter needs a host callback, which cannot be added during partitioning.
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
        # On a persistent cache hit no shard's kernel is lowered, so prepare the process here.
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
    else:  # The compiler partitions the route, guided by the results' shardings.
        results = plain(whole)(ctx, *args)
    return [lower_with_sharding_in_types(ctx, x, a) for x, a in zip(results, ctx.avals_out)]
