"""The kernels on GPUs before Hopper. They are only lowered, so no CUDA software is needed."""

import functools
import re
import types

import jax
import jax.extend
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

import jaxops
from cases import DISTINCT_KERNEL_CASES, over, value_and_vjp

A100, H100, L4 = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA L4"
GPUS = {A100: ("8.0", 163), L4: ("8.9", 99), H100: ("9.0", 227)}
"""The compute capability, and the most shared memory for a block in KiB."""
HAS_AMPERE = jax.__version_info__ >= (0, 11)

# Operations and inline assembly that need compute capability 9.0.
HOPPER = re.compile(
    r"elect\.sync|fence\.(?:mbarrier|proxy)|cluster[._](?:arrive|wait)|barrier\.cluster"
    r"|cp\.async\.bulk|mbarrier\.try_wait|expect_tx|wgmma|stmatrix|setmaxn?reg|griddepcontrol"
)

needs_ampere = pytest.mark.skipif(not HAS_AMPERE, reason="Mosaic GPU needs Hopper before JAX 0.11")


@pytest.fixture
def lower_for(monkeypatch):
    """``lower_for(kind, function, *args)``, as on a machine whose only GPU is of that kind."""

    def lower(kind, function, *args):
        # Mosaic GPU reads the architecture from the default device, and the limit on shared
        # memory from the first local one.
        capability, shared_kib = GPUS[kind]
        device = types.SimpleNamespace(
            device_kind=kind,
            compute_capability=capability,
            shared_memory_per_block_optin=shared_kib * 1024,
        )
        monkeypatch.setattr(jax.extend.backend, "get_default_device", lambda: device)
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        named = AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")
        with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=named)):
            return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))

    return lower


def kernels(lowered):
    """The text of each Mosaic GPU kernel in a lowered program."""
    texts = []

    def visit(op):
        if op.name == "stablehlo.custom_call" and "mosaic_gpu" in op.opview.call_target_name.value:
            code = ir.DictAttr(op.attributes["mhlo.backend_config"])["module"].value_bytes
            with mlir.make_ir_context() as context:
                context.allow_unregistered_dialects = True
                texts.append(str(ir.Module.parse(code)))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    assert texts
    return texts


def hopper_instructions(lowered):
    return {name for text in kernels(lowered) for name in HOPPER.findall(text)}


def neg(x):
    return jaxops.neg(x, implementation="pallas")


@needs_ampere
@over(DISTINCT_KERNEL_CASES)
def test_kernels_for_an_a100_need_no_hopper(case, lower_for, rng):
    args = case.operands(rng, (3, 5))
    lowered = lower_for(A100, value_and_vjp(case), jax.eval_shape(case, *args), *args)
    assert not hopper_instructions(lowered)


@needs_ampere
def test_the_kernels_of_large_gathers_suit_an_l4(lower_for):
    """The rows of the shared suites are too small for shared memory and for sums in pieces."""

    def function(x, indices):
        value, vjp = jax.vjp(lambda x: jaxops.gather(x, indices, 1, implementation="pallas"), x)
        return value, vjp(value)

    x, indices = jax.ShapeDtypeStruct((64, 2**14), "f4"), jax.ShapeDtypeStruct((2**13,), "i4")
    lowered = lower_for(L4, function, x, indices)
    assert not hopper_instructions(lowered)


@needs_ampere
def test_a_slice_too_large_for_the_shared_memory_of_an_l4_is_not_staged(lower_for):
    x, indices = jax.ShapeDtypeStruct((64, 100 * 256), "f4"), jax.ShapeDtypeStruct((2**15,), "i4")
    function = functools.partial(jaxops.gather, axis=1, implementation="pallas")
    assert not hopper_instructions(lower_for(L4, function, x, indices))


@needs_ampere
def test_the_default_device_does_not_choose_the_instructions():
    named = AbstractDevice(device_kind=A100, num_cores=None, platform="gpu")
    with (
        jax.default_device(jax.devices("cpu")[0]),
        jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=named)),
    ):
        traced = jax.jit(neg).trace(jax.ShapeDtypeStruct((8,), "f4"))
        assert not hopper_instructions(traced.lower(lowering_platforms=("cuda",)))


@pytest.mark.skipif(HAS_AMPERE, reason="From JAX 0.11 no kernel has such instructions")
def test_the_search_finds_the_instructions_of_hopper(lower_for):
    assert hopper_instructions(lower_for(H100, neg, jax.ShapeDtypeStruct((8,), "f4")))


@pytest.mark.skipif(HAS_AMPERE, reason="Mosaic GPU serves an A100 from JAX 0.11")
@over(DISTINCT_KERNEL_CASES)
def test_an_a100_is_refused_with_the_reason(case, lower_for, rng):
    reason = rf"JAX 0\.10.* need compute capability 9\.0, and that of {A100} is 8\.0"
    with pytest.raises(ValueError, match=reason):
        lower_for(A100, case, *case.operands(rng, (3,)))
