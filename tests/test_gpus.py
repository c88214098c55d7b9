"""The table of GPUs, and how a lowering for CUDA finds its model."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import jaxops
from jaxops._core import gpus, target

# Each kind as the driver gives it, its compute capability, and whether its float64 is fast.
KINDS = [
    ("Tesla V100-SXM2-16GB", 7.0, True),
    ("Tesla V100S-PCIE-32GB", 7.0, True),
    ("Quadro GV100", 7.0, True),
    ("NVIDIA TITAN V", 7.0, True),
    ("Tesla T4", 7.5, False),
    ("Quadro RTX 4000", 7.5, False),
    ("NVIDIA TITAN RTX", 7.5, False),
    ("NVIDIA GeForce RTX 2080 Ti", 7.5, False),
    ("NVIDIA A100-SXM4-80GB", 8.0, True),
    ("NVIDIA A100 80GB PCIe", 8.0, True),
    ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 8.0, True),
    ("NVIDIA A800-SXM4-80GB", 8.0, True),
    ("NVIDIA A30", 8.0, True),
    ("NVIDIA A2", 8.6, False),
    ("NVIDIA A10", 8.6, False),
    ("NVIDIA A10G", 8.6, False),
    ("NVIDIA A40", 8.6, False),
    ("NVIDIA RTX A1000 Laptop GPU", 8.6, False),
    ("NVIDIA RTX A2000 12GB", 8.6, False),
    ("NVIDIA RTX A3000 Laptop GPU", 8.6, False),
    ("NVIDIA RTX A4000", 8.6, False),
    ("NVIDIA GeForce RTX 3090", 8.6, False),
    ("NVIDIA L4", 8.9, False),
    ("NVIDIA L40S", 8.9, False),
    ("NVIDIA GeForce RTX 4090", 8.9, False),
    ("NVIDIA RTX 2000 Ada Generation", 8.9, False),
    ("NVIDIA RTX 3000 Ada Generation Laptop GPU", 8.9, False),
    ("NVIDIA RTX 4000 Ada Generation", 8.9, False),
    ("NVIDIA RTX 4000 SFF Ada Generation", 8.9, False),
    ("NVIDIA RTX 5000 Ada Generation", 8.9, False),
    ("NVIDIA H100 80GB HBM3", 9.0, True),
    ("NVIDIA H100 NVL", 9.0, True),
    ("NVIDIA H200", 9.0, True),
    ("NVIDIA H800 PCIe", 9.0, False),
    ("NVIDIA GH200 480GB", 9.0, True),
    ("NVIDIA H20", 9.0, False),
    ("NVIDIA B200", 10.0, True),
    ("NVIDIA GB200", 10.0, True),
    ("NVIDIA B300 SXM6 AC", 10.3, False),
    ("NVIDIA GeForce RTX 5090", 12.0, False),
    ("NVIDIA RTX PRO 2000 Blackwell", 12.0, False),
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 12.0, False),
    ("NVIDIA X1000", None, False),
]
H200, A100, L4, V100 = "NVIDIA H200", "NVIDIA A100-SXM4-80GB", "NVIDIA L4", "Tesla V100-SXM2-16GB"
AMPERE_HAS_KERNELS = jax.__version_info__ >= (0, 11)


def abstract(kind):
    return AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")


@pytest.mark.parametrize(("kind", "capability", "fast_float64"), KINDS)
def test_the_table(kind, capability, fast_float64):
    assert gpus.describe(abstract(kind)) == (capability, fast_float64)


def test_a_real_device_reports_its_own_capability():
    device = SimpleNamespace(device_kind="NVIDIA X1000", compute_capability="13.1")
    assert gpus.describe(device) == (13.1, False)


def in_the_context(kind, function):
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=abstract(kind))):
        traced = function.trace(jax.ShapeDtypeStruct((256,), "f4"))
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def in_the_operands(axis_type, kind, function):
    mesh = AbstractMesh((1,), ("x",), (axis_type,), abstract_device=abstract(kind))
    spec = jax.ShapeDtypeStruct((256,), "f4", sharding=NamedSharding(mesh, jax.P("x")))
    return function.trace(spec).lower(lowering_platforms=("cuda",)).as_text()


every_way = pytest.mark.parametrize(
    "lowered",
    [
        in_the_context,
        functools.partial(in_the_operands, AxisType.Auto),
        functools.partial(in_the_operands, AxisType.Explicit),
    ],
    ids=["context", "automatic-operands", "explicit-operands"],
)


@every_way
def test_float64_follows_the_abstract_device(lowered):
    """One jitted function serves each kind in turn, so a cache that ignored kinds would show."""
    polar = jax.jit(lambda x: jaxops.polar(x, x))
    kinds = [H200, "NVIDIA H800", "NVIDIA A800", "NVIDIA A2", "NVIDIA A30", "NVIDIA X1", V100, L4]
    assert ["xf64>" in lowered(kind, polar) for kind in kinds] == [True, False] * 4


@every_way
def test_kernels_follow_the_abstract_device(lowered):
    forced = jax.jit(lambda x: jaxops.neg(x, implementation="pallas"))
    automatic = jax.jit(jax.grad(lambda x: jaxops.gather(x, [1, 1], **sharded_like(x)).sum()))
    for kind, served in [
        (H200, True),
        (V100, False),
        (A100, AMPERE_HAS_KERNELS),
        ("NVIDIA X1000", False),
        (L4, AMPERE_HAS_KERNELS),
        ("Quadro RTX 4000", False),
    ]:
        if served:
            assert "@mosaic_gpu" in lowered(kind, forced)
        else:
            with pytest.raises(ValueError, match=f"neg: .*compute capability.* {kind} is"):
                lowered(kind, forced)
            assert "@mosaic_gpu" not in lowered(kind, automatic)


def sharded_like(x):
    sharding = jax.typeof(x).sharding
    return {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}


def test_with_no_device_known_float64_is_not_used():
    if jax.default_backend() == "gpu":
        pytest.skip("the back end's devices are known")
    traced = jax.jit(jaxops.polar).trace(*[np.ones(256, "f4")] * 2)
    assert "xf64>" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def target_on(kinds, named=None):
    """The target on a back end with these GPUs, for a program whose mesh may name one."""
    devices = [SimpleNamespace(device_kind=kind) for kind in kinds]
    module = SimpleNamespace(
        backend=SimpleNamespace(platform="gpu", devices=lambda: devices),
        platforms=("cuda",),
        axis_context=SimpleNamespace(num_devices=1),
        lowering_parameters=SimpleNamespace(for_export=False),
    )
    avals = [jax.core.ShapedArray((4,), np.dtype("f4"))]
    ctx = SimpleNamespace(module_context=module, avals_in=avals, avals_out=avals, dim_var_values=())
    mesh = AbstractMesh((), (), abstract_device=named and abstract(named))
    with jax.sharding.use_abstract_mesh(mesh):
        return target.target_of(ctx, "cuda", alone=False)


@pytest.mark.parametrize(
    ("kinds", "named", "fast_float64", "kernels"),
    [
        ([H200, H200], None, True, True),
        ([H200, "NVIDIA H20"], None, False, True),
        (["NVIDIA H20", H200], None, False, True),
        ([H200, V100], None, True, False),
        ([V100, H200], None, True, False),
        (["Tesla T4", H200], H200, True, True),
        ([H200, "Tesla T4"], "Tesla T4", False, False),
        (["Tesla T4"], H200, True, True),
    ],
)
def test_mixed_gpus_get_what_suits_all_that_may_run_it(kinds, named, fast_float64, kernels):
    found = target_on(kinds, named)
    assert (found.fast_float64, found.obstacle is None) == (fast_float64, kernels)
