"""Describes the platform that a primitive is being lowered for."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import export
from jax.interpreters import mlir

from jaxops._core import compat, gpus
from jaxops._math.pins import Pin, pinned, unpinned
from jaxops._math.words import Multiply, multiply_by_half_words, multiply_wide

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class Processor(NamedTuple):
    """A model of CPU, in LLVM's terms. `features` is a list such as "+avx2,+fma,-avx512f"."""

    triple: str
    name: str
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def register_bytes(self) -> int:
        """The size of all its vector registers together."""
        if self.has("avx512f"):
            return 32 * 64
        return 16 * 32 if self.is_arm or self.has("avx") else 16 * 16


@dataclasses.dataclass(frozen=True)
class Target:
    """Everything that an implementation may know about where it runs. Tests construct their own.

    Attributes:
        platform: one of `PLATFORMS`, or "other".
        partitioned: whether the compiler may still split the arrays across devices.
        x64: whether 64-bit types are available, whatever the caller's setting.
        fast_float64: whether float64 is available at half the speed of float32.
        alone: whether the op is a whole program, as in an eager call, with nothing to fuse with.
        obstacle: the reason why no kernel can run here, or None.
        may_regroup: whether the compiler may reassociate floating-point arithmetic. That is true of
            all CPU code, since it may be compiled with fast math.
        processor: what the CPU's kernels are compiled for. By default it is this machine's.
        checks_bounds: whether those kernels check every access, as they do in tests.
    """

    platform: str
    partitioned: bool = False
    x64: bool = False
    fast_float64: bool = False
    alone: bool = False
    obstacle: str | None = None
    may_regroup: bool = False
    processor: Processor | None = None
    checks_bounds: bool = False

    @property
    def pin(self) -> Pin:
        """The function that stops the compiler from reassociating a formula on this target."""
        return pinned if self.may_regroup else unpinned

    @property
    def multiply(self) -> Multiply:
        """The faster way to compute a double-word integer product on this target."""
        on_gpu = self.platform in ("cuda", "rocm")
        return multiply_wide if self.x64 and on_gpu else multiply_by_half_words


def sharing_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices share this code's arrays: 1 inside a fully manual `shard_map`."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def is_static(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether no operand or result has a symbolic dimension."""
    avals: Sequence[Any] = (*ctx.avals_in, *ctx.avals_out)
    return not any(export.is_symbolic_dim(d) for aval in avals for d in aval.shape)


def abstract_device(ctx: mlir.LoweringRuleContext) -> Any:
    """The kind of device that the program's mesh names, or None. A concrete mesh names its own."""
    avals: Sequence[Any] = (*ctx.avals_out, *ctx.avals_in)
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    return next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)


def _cuda_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """The devices that may run a program for CUDA: none if nothing is known of them.

    Without a mesh, JAX may reuse one lowering on any of the back end's devices.
    """
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        return []
    backend: Any = module.backend
    present = backend.devices() if backend is not None and backend.platform == "gpu" else []
    named = abstract_device(ctx)
    if named is None or named.platform not in ("gpu", "cuda"):
        return present
    return [device for device in present if device.device_kind == named.device_kind] or [named]


def _obstacle(ctx: mlir.LoweringRuleContext, platform: str, devices: Sequence[Any]) -> str | None:
    if not is_static(ctx):
        return "the shapes are symbolic"
    if platform not in ("cpu", "cuda", "tpu"):
        return f"there is no kernel for the platform {platform!r}"
    if ctx.module_context.lowering_parameters.for_export:
        return "a kernel cannot be exported"
    if len(ctx.module_context.platforms) > 1:
        return "the program is being lowered for several platforms at once"
    if len({gpus.describe(device).capability for device in devices}) > 1:
        return "the GPUs differ in compute capability, and Mosaic compiles for one in a process"
    for device in devices:
        capability = gpus.describe(device).capability
        if capability is None or capability < compat.LOWEST_CAPABILITY:
            return (
                f"with JAX {jax.__version__} the kernels need compute capability "
                f"{compat.LOWEST_CAPABILITY}, and that of {device.device_kind} is "
                f"{capability or 'not known'}"
            )
    return None


def target_of(ctx: mlir.LoweringRuleContext, platform: str, alone: bool) -> Target:
    """The target of a primitive that is being lowered for `platform`."""
    # Symbolic dimensions and the index of the platform are passed to every inner function, in the
    # caller's integer width. In a module that has them, x64 must stay as it is.
    plain = not ctx.dim_var_values and len(ctx.module_context.platforms) == 1
    x64 = plain and platform in ("cpu", "cuda", "rocm")
    devices = _cuda_devices(ctx) if platform == "cuda" else []
    fast_gpus = bool(devices) and all(gpus.describe(device).fast_float64 for device in devices)
    return Target(
        platform,
        partitioned=sharing_devices(ctx) > 1,
        x64=x64,
        fast_float64=x64 and (platform == "cpu" or fast_gpus),
        alone=alone,
        obstacle=_obstacle(ctx, platform, devices),
        may_regroup=platform == "cpu",
    )
