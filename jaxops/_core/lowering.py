"""Lowering: which of a primitive's routes it takes on its target."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxops._core.errors import check_option
from jaxops._core.target import Target, abstract_device, is_static, sharing_devices, target_of

KERNEL_SCOPE = "jaxops_pallas"
"""The name scope of every kernel, in profiles and in lowered text."""


def check_implementation(op: str, implementation: object) -> None:
    """Raises ValueError unless `implementation` names a route."""
    check_option(op, "implementation", implementation, ("auto", "xla", "pallas"))


def never(*operands: Any, **params: Any) -> bool:
    return False


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A Pallas route. Each function takes the primitive's operands and parameters.

    `run` and `preferred` take a `Target` before those.

    Attributes:
        run: computes the result, from operands that are static in shape and not empty.
        obstacle: the reason why the kernel cannot serve these operands, or None.
        preferred: whether "auto" takes it. Only a measurement justifies True.
    """

    run: Callable[..., Any]
    obstacle: Callable[..., str | None]
    preferred: Callable[..., bool] = never


@dataclasses.dataclass(frozen=True)
class Routes:
    """The ways to compute a primitive.

    Attributes:
        op: the name that errors give, unless the primitive's parameter `op` has another.
        xla: ``xla(target, *operands, **params)``, in lax ops.
        per_shard: ``per_shard(local, shard_map, avals_in, avals_out, **params)`` gives a function
            of whole operands that runs `local` on each shard of an explicit mesh, or None if the
            op is not local to a shard.
        kernels: by back end, "gpu" or "tpu".
    """

    op: str
    xla: Callable[..., Any]
    per_shard: Callable[..., Callable[..., Any] | None]
    kernels: Mapping[str, Kernel] = dataclasses.field(default_factory=dict)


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


def compute(
    routes: Routes, target: Target, *operands: jax.Array, implementation: str = "xla", **params: Any
) -> Any:
    """Runs the route that `implementation` asks for."""
    xla = functools.partial(routes.xla, target, *operands, **params)
    if implementation == "xla" or any(x.size == 0 for x in operands):
        return xla()  # With an empty operand there is nothing for a kernel to compute.
    kernel = routes.kernels.get("tpu" if target.platform == "tpu" else "gpu")
    obstacle = _kernel_obstacle(kernel, target, *operands, **params)
    if kernel is None or obstacle:
        if implementation == "auto":
            return xla()
        raise ValueError(
            f"{params.get('op', routes.op)}: implementation='pallas' cannot serve this call: "
            f"{obstacle}. 'auto' and 'xla' can."
        )
    if implementation == "auto" and not (
        target.platform == "cuda" and kernel.preferred(target, *operands, **params)
    ):
        return xla()
    with jax.named_scope(KERNEL_SCOPE):
        return kernel.run(target, *operands, **params)


@contextlib.contextmanager
def tracing_settings(target: Target) -> Iterator[None]:
    """Shields the routes from the caller's settings."""
    with (
        jax.enable_x64(target.x64 or jax.enable_x64.value),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        # Pallas's caches keep its own traces alive, which JAX would report as a leak.
        jax.check_tracer_leaks(False),
    ):
        yield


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


def lower(
    routes: Routes,
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    alone: bool = False,
    **params: Any,
) -> Sequence[Any]:
    """The lowering rule of every primitive."""
    avals_in: Sequence[Any] = ctx.avals_in
    target = target_of(ctx, platform, alone)

    function = None
    mesh = ctx.avals_out[0].sharding.mesh
    if (
        is_static(ctx)
        and mesh.explicit_axes
        and sharing_devices(ctx) == math.prod(map(mesh.shape.get, mesh.explicit_axes))
    ):
        axes = set(mesh.axis_names) - set(mesh.manual_axes)
        function = routes.per_shard(
            functools.partial(compute, routes, dataclasses.replace(target, partitioned=False)),
            functools.partial(jax.shard_map, mesh=mesh, axis_names=axes, check_vma=False),
            ctx.avals_in,
            ctx.avals_out,
            **params,
        )
    if function is None:
        # The routes see plain arrays, and the partitioner works from the results' shardings.
        function = functools.partial(compute, routes, target, **params)
        mesh = AbstractMesh((), (), abstract_device=abstract_device(ctx))
    avals = [
        ShapedArray(a.shape, a.dtype, sharding=None if mesh.empty else a.sharding) for a in avals_in
    ]
    with tracing_settings(target), jax.sharding.use_abstract_mesh(mesh):
        rule = mlir.lower_fun(functools.partial(_checked, routes.op, function, ctx.avals_out))
        results = rule(ctx.replace(avals_in=avals), *args)
    return [lower_with_sharding_in_types(ctx, x, a) for x, a in zip(results, ctx.avals_out)]
