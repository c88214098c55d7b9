"""Every op through the real TPU compiler, which libtpu holds. Nothing here runs on a TPU."""

import dataclasses
import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxops
from cases import TPU_KERNEL_CASES, indexing, on_routes, over, value_and_vjp
from jaxops.bench import tpu

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")

KERNEL = 'custom_call_target="tpu_custom_call"'
COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)")
Spec = jax.ShapeDtypeStruct
HALVES = ("polar", "exp", "neg", "gather_rows", "segment_mean", "gather_reduce_bags")

# The other ops refuse "pallas" on a TPU, which test_tpu_interpreter.py checks.
CASES = on_routes("xla") + TPU_KERNEL_CASES


@pytest.fixture(autouse=True, scope="module")
def _no_real_tpu():
    if jax.default_backend() == "tpu":
        pytest.skip("libtpu is driving a real TPU, on which the other suites compile and run")


@pytest.fixture(params=tpu.GENERATIONS)
def device(request):
    return tpu.device(request.param)


def arguments(case, rng, shape, dtype="float32"):
    """The types of a cotangent and of the operands, with `dtype` in place of float32."""
    operands = [
        Spec(x.shape, dtype if x.dtype == np.float32 else x.dtype)
        for x in case.operands(rng, shape)
    ]
    return jax.eval_shape(case, *operands), *operands


def gather_and_gradient(x, indices, **options):
    value, vjp = jax.vjp(lambda x: jaxops.gather(x, indices, implementation="pallas", **options), x)
    return value, vjp(value)


@over(CASES)
def test_value_and_gradient_compile(case, device, rng):
    text = tpu.compiled_text(value_and_vjp(case), arguments(case, rng, (7, 19)), device)
    assert (KERNEL in text) == (case.route == "pallas")


# The compiler is slow over a large gather of narrow rows, in plain JAX too. The rows that would
# have one get a smaller test of their own.
NARROW = [*indexing.SUMS, "take_along_axis"]


@over([case for case in CASES if case.name not in NARROW])
def test_large_operands_compile(case, device, rng):
    text = tpu.compiled_text(value_and_vjp(case), arguments(case, rng, (1024, 512)), device)
    assert (KERNEL in text) == (case.route == "pallas")


@over([case for case in CASES if case.name in NARROW])
def test_long_lists_of_indices_compile(case, rng):
    text = tpu.compiled_text(value_and_vjp(case), arguments(case, rng, (2100,)), tpu.device("v5e"))
    assert (KERNEL in text) == (case.route == "pallas")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@over([case for case in CASES if case.name in HALVES])
def test_halves_compile(case, dtype, device, rng):
    text = tpu.compiled_text(value_and_vjp(case), arguments(case, rng, (133,), dtype), device)
    assert (KERNEL in text) == (case.route == "pallas")


@over(on_routes("auto"))
def test_auto_takes_no_kernel(case, rng):
    specs = arguments(case, rng, (128,))
    assert KERNEL not in tpu.compiled_text(value_and_vjp(case), specs, tpu.device("v5e"))


def test_every_dtype_compiles(device):
    numbers = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "complex64"]
    moved = [*numbers, "bool", "float8_e4m3fn"]

    def function(negated, tables, indices):
        return (
            [jaxops.neg(x, implementation="pallas") for x in negated],
            [jaxops.gather(x, indices, implementation="pallas") for x in tables],
        )

    specs = [[Spec((9, 128), dtype) for dtype in dtypes] for dtypes in (numbers, moved)]
    text = tpu.compiled_text(function, [*specs, Spec((5,), "int32")], device)
    assert text.count(KERNEL) == len(numbers) + len(moved) + 1  # A complex table takes two.


@pytest.mark.parametrize("shapes", [((), ()), ((), (300,)), ((300,), ())], ids=str)
def test_scalars_and_forward_mode_compile_under_x64(shapes, device):
    def function(*args):
        return jax.jvp(functools.partial(jaxops.polar, implementation="pallas"), args, args)

    with jax.enable_x64():
        text = tpu.compiled_text(function, [Spec(shape, "float32") for shape in shapes], device)
    assert text.count(KERNEL) == 2


@pytest.mark.parametrize(
    ("table", "count"),
    [((1000, 2**18), 300), ((50257, 768), 1000), ((1, 1), 1)],
    ids=["rows beyond VMEM", "embedding", "one element"],
)
def test_gather_compiles_at_any_size_under_x64(table, count, device):
    with jax.enable_x64():
        specs = Spec(table, "float32"), Spec((count,), "int32")
        assert tpu.compiled_text(gather_and_gradient, specs, device).count(KERNEL) == 2


def test_a_dtype_with_no_kernel_is_refused():
    function = functools.partial(jaxops.neg, implementation="pallas")
    with jax.enable_x64(), pytest.raises(ValueError, match="no kernel for int64"):
        tpu.compiled_text(function, [Spec((8,), "int64")], tpu.device("v5e"))


@pytest.mark.parametrize("manual", [True, False], ids=["shard_map", "explicit"])
@over(TPU_KERNEL_CASES)
def test_kernels_compile_for_each_shard(case, manual, rng):
    mesh = Mesh(tpu.devices("v5e"), ("x",), axis_types=(AxisType.Explicit,))
    cotangent, *operands = arguments(case, rng, (64,))
    layouts = tuple(jax.P() if i in case.whole else jax.P("x") for i in range(len(operands)))
    result = jax.P() if case.whole_result else jax.P("x")
    if manual:
        # Where the op reduces over the sharded axis, each shard has a result of its own.
        local = (lambda *xs, op=case: lax.psum(op(*xs), "x")) if case.whole_result else case
        mapped = jax.shard_map(local, mesh=mesh, in_specs=layouts, out_specs=result)
        case = dataclasses.replace(case, function=mapped, route=None)
    specs = [
        Spec(x.shape, x.dtype, sharding=NamedSharding(mesh, layout))
        for x, layout in zip([cotangent, *operands], [result, *layouts])
    ]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = jax.jit(value_and_vjp(case)).lower(*specs).compile().as_text()
    assert KERNEL in text
    # Only a result or a gradient that every shard has in full needs a sum over them.
    shared = case.whole_result or any(operands[i].dtype.kind == "f" for i in case.whole)
    assert set(COLLECTIVE.findall(text)) == ({"all-reduce"} if shared else set())


@pytest.mark.parametrize("generation", tpu.GENERATIONS)
def test_polar_is_estimated_at_half_the_cycles_of_plain_jax(generation):
    device = tpu.device(generation)
    ours, *plain = (
        tpu.estimated_cycles(function, [Spec((2**22,), "float32")] * 2, device)
        for function in (
            functools.partial(jaxops.polar, implementation="xla"),
            lambda r, t: r * jnp.exp(1j * t),
            lambda r, t: lax.complex(r * jnp.cos(t), r * jnp.sin(t)),
        )
    )
    assert 0 < ours <= min(plain) / 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jaxops.exp(jnp.sin(x), implementation="pallas"),
        lambda x: lax.while_loop(lambda x: x[0, 0] < 9, jnp.exp, x),
        lambda x: jnp.sort(jnp.sin(x)),
        lambda x: jaxops.gather(x, x[:, 0].astype("int32")),
    ],
    ids=["kernel", "loop", "sort", "gather"],
)
def test_a_partial_estimate_is_not_given(function, device):
    assert tpu.estimated_cycles(function, [Spec((8192, 128), "float32")], device) is None
