"""Lowering: where a primitive will run, and which of its routes it takes there."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import export
from jax.core import ShapedArray
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxops._math.words import Multiply, multiply_halves, multiply_wide

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
KERNEL_SCOPE = "jaxops_pallas"
"""The name scope of every kernel, in profiles and in lowered text."""

# Other GPUs, some of the same compute capability, run float64 at a 32nd of the speed or less.
_FAST_DOUBLES = re.compile(r"\bG?(A100|H100|H200|B200)\b")


@dataclasses.dataclass(frozen=True)
class Target:
    """What a route may know of the place where it runs.

    Attributes:
        platform: one of `PLATFORMS`, or "other".
        partitioned: whether the compiler may still split the arrays across devices.
        wide: whether 64-bit integers are available, whatever the caller's x64 setting.
        fast_doubles: whether float64 is available too, at half the speed of float32.
        alone: whether the op is the whole program, so that it has no neighbours to fuse with.
    """

    platform: str
    partitioned: bool = False
    wide: bool = False
    fast_doubles: bool = False
    alone: bool = False

    @property
    def multiply(self) -> Multiply:
        """The faster double-word product here."""
        return multiply_wide if self.wide and self.platform in ("cuda", "rocm") else multiply_halves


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
        op: the name that errors give.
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


def _unsplit_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices share this code's arrays: 1 inside a fully manual `shard_map`."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def _gpus(ctx: mlir.LoweringRuleContext, platform: str) -> Sequence[Any]:
    """The CUDA devices that may run the program: none if it is lowered for elsewhere."""
    module = ctx.module_context
    known = module.backend is not None and module.backend.platform == "gpu"
    local = known and platform == "cuda" and not module.lowering_parameters.for_export
    return module.backend.devices() if local else []  # type: ignore[union-attr]


def _target(ctx: mlir.LoweringRuleContext, op: str, platform: str) -> Target:
    # Symbolic dimensions and the index of the platform are passed to every inner function, in the
    # caller's integer width. In a module that has them, x64 must stay as it is.
    plain = not ctx.dim_var_values and len(ctx.module_context.platforms) == 1
    wide = plain and platform in ("cpu", "cuda", "rocm")
    fast = [_FAST_DOUBLES.search(gpu.device_kind) for gpu in _gpus(ctx, platform)]
    # A module is named after the jitted function: ours in an eager call or a plan, or the op.
    name = mlir.ir.StringAttr(ctx.module_context.module.operation.attributes["sym_name"]).value
    return Target(
        platform,
        partitioned=_unsplit_devices(ctx) > 1,
        wide=wide,
        fast_doubles=wide and (platform == "cpu" or (bool(fast) and all(fast))),
        alone=name in (f"jit__{op}", f"jit_{op}"),
    )


def _platform_obstacle(ctx: mlir.LoweringRuleContext, platform: str) -> str | None:
    if platform not in ("cpu", "cuda", "tpu"):
        return f"there is no kernel for the platform {platform!r}"
    if ctx.module_context.lowering_parameters.for_export:
        return "a kernel cannot be exported"
    if len(ctx.module_context.platforms) > 1:
        return "the program is being lowered for several platforms at once"
    for gpu in _gpus(ctx, platform):
        if float(gpu.compute_capability) < 9:
            return f"the kernels need compute capability 9.0, and {gpu.device_kind} has less"
    return None


def _compute(
    routes: Routes,
    target: Target,
    obstacle: str | None,
    *operands: jax.Array,
    implementation: str = "xla",
    **params: Any,
) -> Any:
    """Runs the route that `implementation` asks for."""
    xla = functools.partial(routes.xla, target, *operands, **params)
    if implementation == "xla" or any(x.size == 0 for x in operands):
        return xla()  # With an empty operand there is nothing for a kernel to compute.
    kernel = routes.kernels["tpu" if target.platform == "tpu" else "gpu"]
    if target.partitioned:
        obstacle = obstacle or (
            "the compiler cannot split a kernel across devices. Call it inside jax.shard_map, or "
            "on an explicit mesh with shardings that keep it local to a shard"
        )
    obstacle = obstacle or kernel.obstacle(*operands, **params)
    if implementation == "auto":
        if (
            obstacle
            or target.platform != "cuda"
            or not kernel.preferred(target, *operands, **params)
        ):
            return xla()
    elif obstacle:
        raise ValueError(
            f"{routes.op}: implementation='pallas' cannot serve this call: {obstacle}. "
            "'auto' and 'xla' can."
        )
    with jax.named_scope(KERNEL_SCOPE):
        return kernel.run(target, *operands, **params)


@contextlib.contextmanager
def _tracing_settings(wide: bool) -> Iterator[None]:
    """Shields the routes from the caller's settings."""
    with (
        jax.enable_x64(wide or jax.enable_x64.value),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def lower(
    routes: Routes, platform: str, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any
) -> Sequence[Any]:
    """The lowering rule of every primitive."""
    avals_in: Sequence[Any] = ctx.avals_in
    dims = [d for aval in (*avals_in, *ctx.avals_out) for d in aval.shape]
    static = not any(map(export.is_symbolic_dim, dims))
    obstacle = _platform_obstacle(ctx, platform) if static else "the shapes are symbolic"
    devices = _unsplit_devices(ctx)
    target = _target(ctx, routes.op, platform)

    function = None
    mesh = ctx.avals_out[0].sharding.mesh
    if (
        static
        and mesh.explicit_axes
        and devices == math.prod(map(mesh.shape.get, mesh.explicit_axes))
    ):
        local = dataclasses.replace(target, partitioned=False)
        axes = set(mesh.axis_names) - set(mesh.manual_axes)
        function = routes.per_shard(
            functools.partial(_compute, routes, local, obstacle),
            functools.partial(jax.shard_map, mesh=mesh, axis_names=axes, check_vma=False),
            ctx.avals_in,
            ctx.avals_out,
            **params,
        )
    if function is None:
        # The routes see plain arrays, and the partitioner works from the results' shardings.
        function = functools.partial(_compute, routes, target, obstacle, **params)
        mesh = AbstractMesh((), ())
    avals = [
        ShapedArray(a.shape, a.dtype, sharding=None if mesh.empty else a.sharding) for a in avals_in
    ]
    with _tracing_settings(target.wide), jax.sharding.use_abstract_mesh(mesh):
        rule = mlir.lower_fun(lambda *xs: jax.tree.leaves(function(*xs)))
        results = rule(ctx.replace(avals_in=avals), *args)
    return [lower_with_sharding_in_types(ctx, x, a) for x, a in zip(results, ctx.avals_out)]
