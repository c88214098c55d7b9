"""What each kind of GPU would compute, seen without a GPU."""

import re

import jax
import numpy as np
import pytest

import jaxops
from cases import (
    DISTINCT,
    DISTINCT_KERNEL_CASES,
    THOROUGH,
    assert_close,
    indexing,
    on_routes,
    over,
    problem,
    thorough,
    value_and_vjp,
    widen,
)
from jaxops._core.target import Target
from targets import GPUS, on_target, trace_on_target
from ulp import any_normal, assert_within

every_gpu = pytest.mark.parametrize("target", GPUS.values(), ids=GPUS)


@over(on_routes("xla", ops=DISTINCT))
def test_value_and_gradient_on_each_gpu(case, rng):
    args, expected = problem(case, rng, (3, 7))
    programs = set()
    # The tests of each family run it as on "cuda".
    quick = ["cuda-without-x64", *["cuda-fast-float64"] * (case.name not in indexing.SUMS)]
    for name in GPUS if THOROUGH else quick:
        target = GPUS[name]
        # Most ops trace to one program for all of these targets, which then runs only once.
        program = str(trace_on_target(target, value_and_vjp(case), *args).jaxpr)
        if program not in programs:
            programs.add(program)
            print(name)
            assert_close(on_target(target, value_and_vjp(case))(*args), expected)


@over([case for case in DISTINCT_KERNEL_CASES if THOROUGH or case.name not in indexing.SUMS])
def test_kernels_on_a_gpu_with_slow_float64(case, rng):
    """The other suites run the kernels with fast float64, which a CPU has."""
    args, expected = problem(case, rng, (3, 7))
    assert_close(on_target(GPUS["cuda"], value_and_vjp(case))(*args), expected)


@every_gpu
def test_polar_is_within_one_ulp_at_angles_of_any_size(target, rng):
    angle = any_normal(rng, 20000, -20)
    value = np.asarray(on_target(target, jaxops.polar)(np.float32(1), angle))
    assert_within(1, value.real, np.cos(widen(angle)), angle)
    assert_within(1, value.imag, np.sin(widen(angle)), angle)


@every_gpu
def test_phasor_keeps_its_phase_at_large_positions(target, rng):
    """24 bits times 24 bits are exact in float64."""
    x, freq = rng.integers(0, 2**24, 20000).astype("i4"), any_normal(rng, 20000, -16, -1)
    value = on_target(target, jaxops.phasor)(x, freq)
    exact = np.exp(2j * np.pi * (x * widen(freq) % 1))
    assert np.abs(np.angle(widen(value) / exact)).max() <= 1.3e-7


def test_the_target_reaches_the_route():
    def program(name, op):
        return str(trace_on_target(GPUS[name], op, np.float32(1), np.float32(1)).jaxpr)

    assert "f64" in program("cuda-fast-float64", jaxops.polar)
    assert "f64" not in program("cuda", jaxops.polar)
    assert "u64" in program("cuda", jaxops.phasor)
    assert "u64" not in program("cuda-without-x64", jaxops.phasor)


def test_an_op_that_the_target_would_not_reach_is_refused():
    with pytest.raises(NotImplementedError, match="inside scan"):
        on_target(Target("cuda"), lambda x: jax.lax.map(jaxops.exp, x))(np.ones(2, "f4"))


def float_atomics(function, *args, platform):
    """The result types of the scatters that add floats, which a GPU does in no fixed order."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    scatters = re.findall(r'"stablehlo\.scatter".*?\}\) : \([^\n]*-> ([^\n]*)', text, re.DOTALL)
    bodies = re.findall(r'"stablehlo\.scatter"(.*?)stablehlo\.return', text, re.DOTALL)
    assert len(scatters) == len(bodies) == text.count('"stablehlo.scatter"')
    adding = [result for result, body in zip(scatters, bodies) if "stablehlo.add" in body]
    return [result for result in adding if re.search(r"f(16|32|64)", result)]


@over(on_routes("xla"))
@pytest.mark.parametrize("platform", ["cuda", *thorough("rocm")])
def test_no_op_adds_floats_with_atomics(case, platform, rng):
    args = case.operands(rng, (40,))
    cotangent = jax.eval_shape(case, *args)
    assert float_atomics(value_and_vjp(case), cotangent, *args, platform=platform) == []


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.parametrize("deterministic", [True, False])
def test_atomics_need_deterministic_false(deterministic, dtype, platform):
    def gradient(x, indices):
        rows, vjp = jax.vjp(
            lambda x: jaxops.gather(x, indices, deterministic=deterministic, implementation="xla"),
            x,
        )
        return vjp(rows)

    specs = jax.ShapeDtypeStruct((5, 4), dtype), jax.ShapeDtypeStruct((40,), "i4")
    assert bool(float_atomics(gradient, *specs, platform=platform)) == (not deterministic)
