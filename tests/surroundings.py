"""Draws the settings, the mesh and the wrappers under which a program runs."""

import contextlib
import dataclasses
import functools
import re

import jax
from jax.experimental import pallas, xla_metadata  # noqa: F401 (Pallas defines two settings.)
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxops

AXIS_NAMES = ("block", "warpgroup", "factor0", "manual0")
"""Names that a kernel's grid or a mesh of jaxops's own might have."""

PRECISIONS = ["bfloat16", "tensorfloat32", "BF16_BF16_F32", "F16_F16_F16", "BF16_BF16_F32_X3"]


@contextlib.contextmanager
def updated(name, value):
    """For a setting that has no context manager."""
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


_MANAGERS = [
    (jax.ensure_compile_time_eval,),
    (jax.allow_f16_reductions, False),
    (jax.auto_pcast, False),
    (jax.check_tracer_leaks, True),
    (jax.debug_key_reuse, True),
    (jax.debug_nans, True),
    (jax.enable_checks, True),
    (jax.named_scope, "block"),
    (jax.numpy_dtype_promotion, "strict"),
    (jax.numpy_rank_promotion, "raise"),
    (jax.remove_size_one_mesh_axis_from_type, True),
    (jax.transfer_guard, "disallow"),
]
_VALUES = {
    "eager_constant_folding": True,
    "jax_check_static_indices": True,
    "jax_cpu_flush_subnormals": False,
    "jax_custom_jvp3": True,
    "jax_custom_vjp3": True,
    "jax_disable_most_optimizations": True,
    "jax_embedded_constants_max_bytes": 0,
    "jax_error_checking_behavior_divide": "raise",
    "jax_error_checking_behavior_nan": "raise",
    "jax_error_checking_behavior_oob": "raise",
    "jax_explicit_x64_dtypes": "error",
    "jax_pallas_enable_debug_checks": True,
    "jax_pallas_poison_buffers": True,
    "jax_remat3": True,
    "jax_scan3": True,
    "jax_use_direct_linearize": False,
    "jax_use_shardy_partitioner": False,
}

# The values come first, since `updated` would take a context manager's value for the global one.
SETTINGS = {
    **{
        f"{name}={value!r}": functools.partial(updated, name, value)
        for name, value in _VALUES.items()
        if name in jax.config.values
    },
    **{
        f"{f.__name__}({', '.join(map(repr, xs))})": functools.partial(f, *xs)
        for f, *xs in _MANAGERS + [(jax.default_matmul_precision, name) for name in PRECISIONS]
    },
    "set_xla_metadata(a='b')": functools.partial(xla_metadata.set_xla_metadata, a="b"),
}
"""What makes the context manager of each setting that tracing, lowering or compiling reads."""

_CONFLICTS = [
    ("transfer_guard", "compile_time|constant_folding|error_checking|debug_nans"),
    ("error_checking", "mesh"),
]
"""Pairs of patterns, under which together plain JAX fails too."""


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What stands around a program.

    Attributes:
        settings: keys of `SETTINGS`.
        mesh: the type of the axes of a mesh of one device, or None. "Manual" means `shard_map`.
        accelerated: whether `accelerate` stands around the "op", the "program", or neither.
    """

    settings: tuple = ()
    mesh: str | None = None
    accelerated: str | None = None

    @classmethod
    def draw(cls, rng):
        while True:
            settings = tuple(name for name in SETTINGS if rng.random() < 0.2)
            mesh = [None, None, "Auto", "Explicit", "Manual"][rng.integers(5)]
            drawn = cls(settings, mesh, [None, None, "op", "program"][rng.integers(4)])
            words = " ".join(settings) + " mesh" * bool(mesh)
            if not any(re.search(a, words) and re.search(b, words) for a, b in _CONFLICTS):
                return drawn

    @contextlib.contextmanager
    def entered(self, args):
        """Gives the arguments on the device."""
        with contextlib.ExitStack() as stack:
            sharding = None
            if self.mesh:
                kind = AxisType.Explicit if self.mesh == "Explicit" else AxisType.Auto
                mesh = jax.make_mesh([1] * len(AXIS_NAMES), AXIS_NAMES, (kind,) * len(AXIS_NAMES))
                stack.enter_context(jax.set_mesh(mesh))
                sharding = NamedSharding(mesh, PartitionSpec())
            args = jax.device_put(args, sharding)
            for name in self.settings:
                stack.enter_context(SETTINGS[name]())
            yield args

    def jitted(self, around, op):
        """``around(op)``, wrapped. Call this inside `entered`."""
        function = around(
            jaxops.accelerate(lambda *xs: op(*xs)) if self.accelerated == "op" else op
        )
        if self.accelerated == "program":
            function = jaxops.accelerate(function)
        if self.mesh == "Manual":
            function = jax.shard_map(function, in_specs=PartitionSpec(), out_specs=PartitionSpec())
        return jax.jit(function)
