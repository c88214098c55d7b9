"""The TPU kernels without libtpu: their values in Pallas's TPU interpreter, and their lowering.

The interpreter models the memories and the DMAs. It fills new memory with NaN, refuses a read out
of bounds, and moves a DMA's bytes only when the kernel waits for it.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

import jaxops
from cases import (
    KERNEL_CASES,
    THOROUGH,
    TPU_KERNEL_CASES,
    assert_close,
    draw,
    over,
    problem,
    thorough,
    value_and_vjp,
    widen,
)
from jaxops._core.target import Target
from jaxops.bench import tpu
from targets import trace_on_target

polar, exp, neg, gather = (
    functools.partial(op, implementation="pallas")
    for op in (jaxops.polar, jaxops.exp, jaxops.neg, jaxops.gather)
)
FLOATS = ["float32", "bfloat16", "float16"]
INTEGERS = ["int8", "uint16", "int32", *thorough("uint8", "int16", "uint32")]


@pytest.fixture(autouse=True)
def _on_cpu():
    try:
        cpu = jax.devices("cpu")[0]
    except RuntimeError:
        pytest.skip("the interpreter needs the CPU back end")
    with jax.default_device(cpu):
        yield


def trace(function, *args):
    """The function, traced with its TPU kernels.

    A lowering rule cannot hold the interpreter's ordered effects, so this goes around it.
    """
    traced = trace_on_target(Target("tpu"), function, *args)
    text = str(traced.jaxpr)
    assert "pallas_call" in text and "implementation=pallas" not in text
    return traced


def interpret(function, *args):
    """Optimizing the interpreter's code takes far longer than running it."""
    with pltpu.force_tpu_interpret_mode():
        program = trace(function, *args).lower().compile({"xla_backend_optimization_level": 0})
        return jax.tree.map(np.asarray, program(*args))


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(*(x.ravel().view(np.uint8) for x in (actual, expected)))


def ulps(actual, expected):
    """The largest error, in units of the last place of `actual`'s dtype."""
    unit = 2.0 ** (np.floor(np.log2(abs(expected))) - jnp.finfo(actual.dtype).nmant)
    return np.max(abs(actual.astype("f8") - expected) / unit)


def gather_gradient(table, indices, cotangent, **options):
    return jax.vjp(lambda x: gather(x, indices, **options), table)[1](cotangent)[0]


def summed(size, indices, updates):
    table = np.zeros((size, *updates.shape[1:]), widen(updates).dtype)
    valid = (-size <= indices) & (indices < size)
    np.add.at(table, indices[valid], widen(updates)[valid])
    return table


@over([case for case in TPU_KERNEL_CASES if THOROUGH or not case.variant])
def test_value_and_gradient(case, rng):
    args, expected = problem(case, rng, (3, 5))
    assert_close(interpret(value_and_vjp(case), *args), expected)


@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
@over(TPU_KERNEL_CASES)
def test_lowers_for_tpu(case, x64, rng):
    chip = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    args = case.operands(rng, (3, 5))
    mesh = AbstractMesh((), (), abstract_device=chip)
    with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(value_and_vjp(case)).trace(jax.eval_shape(case, *args), *args)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@over([case for case in KERNEL_CASES if not case.tpu_kernels])
def test_an_op_without_a_tpu_kernel_says_so(case, rng):
    traced = jax.jit(case).trace(*case.operands(rng, (3,)))
    message = r"implementation='pallas' .* no kernel for the platform 'tpu'"
    with pytest.raises(ValueError, match=message) as raised:
        traced.lower(lowering_platforms=("tpu",))
    assert case.name.startswith(str(raised.value).split(":")[0])


def test_polar_at_angles_of_any_size_over_several_blocks(rng):
    size = 2 * 1024 * 128 + 77
    angle = (rng.choice([-1, 1], size) * 2 ** rng.uniform(-20, 127.9, size)).astype("f4")
    value = interpret(polar, np.float32(1), angle)
    assert ulps(value.real, np.cos(widen(angle))) <= 1
    assert ulps(value.imag, np.sin(widen(angle))) <= 1


def test_polar_special_values():
    special = np.array([0.0, -0.0, 2, -2, np.inf, -np.inf, np.nan], "f4")
    r, t = special[:, None], special[None, :]
    value = interpret(polar, r, t)
    with np.errstate(invalid="ignore"):
        parts = r * np.cos(widen(t)), r * np.sin(widen(t))
    for actual, expected in zip((value.real, value.imag), parts):
        np.testing.assert_allclose(actual, expected, rtol=2**-23)
        number = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[number]), np.signbit(expected[number]))


@pytest.mark.parametrize(("dtype", "shape"), [("bfloat16", (300,)), ("float16", ())])
def test_polar_of_halves_in_forward_mode(dtype, shape, rng):
    args = [draw(rng, s).astype(dtype) for s in (shape, (), shape, ())]
    r, t, dr, dt = map(widen, args)
    expected = r * np.exp(1j * t), (dr + 1j * r * dt) * np.exp(1j * t)
    assert_close(interpret(lambda *xs: jax.jvp(polar, xs[:2], xs[2:]), *args), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_exp(dtype, rng):
    limit = 9 if dtype == "float16" else 87
    x = np.append(rng.uniform(-limit, limit, 20001), [0, 1e3, -1e3, np.inf, -np.inf, np.nan])
    x = x.astype(dtype)
    value = interpret(exp, x)
    # A half is a float32 within 1 ULP, rounded once. float16 has 13 bits fewer.
    assert ulps(value[:-6], np.exp(widen(x[:-6]))) <= (1 if dtype == "float32" else 0.5 + 2**-13)
    np.testing.assert_array_equal(widen(value[-6:]), [1, np.inf, 0, np.inf, 0, np.nan])


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64", *INTEGERS])
def test_neg_is_exact(dtype, rng):
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = np.append(rng.integers(low, high, 300), [low, high, 0]).astype(dtype)
    else:
        x = np.append(draw(rng, 300, dtype), np.array([0.0, -0.0, np.inf, -np.inf], dtype))
    assert_same_bits(interpret(neg, x), -x)


def test_no_kernel_leaves_a_float_negation_to_mosaic():
    """Mosaic computes it as ``0 - x``, which is wrong at +0. The interpreter does not show that."""
    x = np.zeros(3, "f4")
    traced = trace(lambda x: (neg(x), jax.grad(lambda t: polar(x, t).real.sum())(x)), x)
    assert " neg " not in str(traced.jaxpr)


@pytest.mark.parametrize(
    "dtype",
    ["float16", "complex64", "int8", "bool", *thorough("float32", "bfloat16", "uint16", "int32")],
)
def test_gather_moves_bits_and_fills(dtype, rng):
    table = (
        50 * abs(draw(rng, (7, 3), "c8" if dtype == "complex64" else "f4")) * [0, 1, 1]
    ).astype(dtype)
    fill = np.array(1 - 2j if dtype == "complex64" else 1, dtype)
    indices = np.array([6, 7, -7, 2, -8, 2], "i4")
    expected = np.where(((indices < -7) | (indices >= 7))[:, None], fill, table[indices % 7])
    assert_same_bits(
        interpret(functools.partial(gather, fill_value=fill), table, indices), expected
    )


@pytest.mark.parametrize(("width", "count"), [(130, 141), (8192, 3)], ids=["chunks", "columns"])
def test_gather_and_gradient_over_several_blocks(width, count, rng):
    table, cotangent = draw(rng, (40, width)), draw(rng, (count, width))
    indices = rng.integers(-45, 45, count).astype("i4")
    expected = np.where(((indices < -40) | (indices >= 40))[:, None], np.nan, table[indices % 40])
    np.testing.assert_array_equal(interpret(gather, table, indices), expected)
    assert_close(
        interpret(gather_gradient, table, indices, cotangent), summed(40, indices, cotangent)
    )


@pytest.mark.parametrize("dtype", ["bfloat16", *thorough("float16")])
def test_a_long_run_of_halves_is_rounded_once(dtype, rng):
    """A run spans two chunks. Its terms are multiples of 1/8, so their float32 sum is exact."""
    indices = rng.permutation(np.repeat(np.array([0, 2, 3], "i4"), [40, 95, 1]))
    cotangent = (rng.integers(1, 256, (indices.size, 2)) / 8).astype(dtype)
    gradient = interpret(gather_gradient, np.zeros((5, 2), dtype), indices, cotangent)
    assert_same_bits(gradient, summed(5, indices, cotangent).astype(dtype))


def test_the_gradient_sums_in_the_order_of_the_indices():
    cotangent = np.array([2**24, 5, 1, 1, -(2**24), 1], "f4")
    indices = np.array([1, 0, 1, 1, 1, 1], "i4")
    gradient = interpret(gather_gradient, np.zeros(2, "f4"), indices, cotangent)
    np.testing.assert_array_equal(gradient, [5, 1])


@pytest.mark.parametrize("indices", [[1, 9, 3, 0, 2, 4, 1], [9] * 7], ids=["some", "all dropped"])
def test_nan_and_inf_stay_in_their_row(indices):
    indices = np.array(indices, "i4")
    cotangent = np.array([np.nan, np.nan, np.inf, 1, 2, 3, 4], "f4")
    gradient = interpret(gather_gradient, np.zeros(6, "f4"), indices, cotangent)
    np.testing.assert_array_equal(gradient, summed(6, indices, cotangent))


def test_batched_indices_on_a_middle_axis_of_a_complex_table_under_x64(rng):
    table, cotangent = draw(rng, (2, 3, 5, 2), "c8"), draw(rng, (2, 3, 4, 2), "c8")
    indices = np.array([[0, 5, 4, 4], [0, -1, 2, -6]], "i8")

    def function(table, indices, cotangent):
        value, vjp = jax.vjp(lambda x: gather(x, indices, axis=1, fill_value=0), table)
        return value, vjp(cotangent)[0]

    with jax.enable_x64():
        value, gradient = interpret(jax.vmap(function), table, indices, cotangent)
    for b, at in enumerate(indices):
        assert_close(value[b], table[b][:, at % 5] * ((at >= -5) & (at < 5))[:, None])
        assert_close(gradient[b], summed(5, at, cotangent[b].swapaxes(0, 1)).swapaxes(0, 1))


@pytest.mark.parametrize("dtype", ["float64", "int64", "complex128", "int4"])
def test_other_widths_are_refused(dtype):
    with jax.enable_x64():
        traced = jax.jit(gather).trace(np.zeros(4, dtype), np.zeros(2, "i4"))
        with pytest.raises(ValueError, match=f"no TPU kernel for {dtype}"):
            traced.lower(lowering_platforms=("tpu",))


def test_a_device_to_compile_for_needs_a_known_generation():
    with pytest.raises(ValueError, match=r"v5e.*v6e.*got 'v2'"):
        tpu.device("v2")


@pytest.mark.skipif(importlib.util.find_spec("libtpu") is not None, reason="libtpu is installed")
def test_a_missing_libtpu_is_explained():
    with pytest.raises(ModuleNotFoundError, match=r'pip install "jax\[tpu\]"'):
        tpu.device("v5e")
