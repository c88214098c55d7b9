"""The CPU's kernels of polar, exp and neg: their loops, on each processor."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from cpu.processors import AARCH64, X86, assert_compiles_for, on_processor, runnable
from jaxops._kernels.cpu import elementwise
from ulp import any_normal, assert_identical, assert_within, wide

polar, exp, neg = (
    functools.partial(op, implementation="llvm") for op in (jaxops.polar, jaxops.exp, jaxops.neg)
)
spec = jax.ShapeDtypeStruct


@pytest.fixture(autouse=True)
def _short_tasks(monkeypatch):
    """Tasks then start and end inside rows."""
    monkeypatch.setattr(elementwise, "_ONE_THREAD_BYTES", 0)
    monkeypatch.setattr(elementwise, "_TASK_BYTES", (700, 700))


def polar_and_derivatives(r, t):
    value, tangent = jax.jvp(polar, (r, t), (r, t))
    return value, tangent, jax.vjp(polar, r, t)[1](value)


@pytest.mark.parametrize("seed", range(6))
def test_polar_on_generated_shapes(seed):
    rng, processor = np.random.default_rng(seed), ["x86-64", "avx2", "host"][seed % 3]
    shape = np.array([*rng.integers(2, 5, 3), rng.integers(2, [70, 9][seed // 5])])
    broadcast = rng.integers(3, size=4)  # The operand that lacks each axis, if any.
    r, t = (any_normal(rng, np.where(broadcast == k, 1, shape), -9, 9 + 50 * k) for k in range(2))
    z = np.asarray(on_processor(processor, polar)(r, t))
    for part, function in (z.real, np.cos), (z.imag, np.sin):
        assert_within(1.8, part, r * function(wide(t)), np.broadcast_to(t, shape))


@pytest.mark.parametrize("processor", ["x86-64", "avx2"])
def test_derivatives_and_unary_ops(rng, processor):
    def everything(r, t, z, *halves):
        return polar_and_derivatives(r, t), exp(t), neg(z), list(map(exp, halves))

    r, t = rng.normal(size=(2, rng.integers(100, 200))).astype("f4")
    z, halves = (r + 1j * t)[: rng.integers(1, 100)], [t.astype(x) for x in ("f2", jnp.bfloat16)]
    results = on_processor(processor, everything)(r, t, z, *halves)
    (_, tangent, gradients), power, negated, powers = jax.tree.map(np.asarray, results)
    unit = np.exp(1j * wide(t))
    np.testing.assert_allclose(tangent, r * unit * (1 + 1j * wide(t)), atol=2e-6)
    np.testing.assert_allclose(gradients, [r * (unit**2).real, -r * r * (unit**2).imag], atol=4e-6)
    assert_identical(negated, -z)
    for limit, y, x in zip([0.915, 0.501, 0.501], [power, *powers], [t, *halves]):
        assert_within(limit, y, np.exp(wide(x)), x)


def test_an_angle_has_the_same_bits_beside_any_others(rng):
    """A huge angle sends its whole vector down another branch."""
    function, t = on_processor("host", functools.partial(polar, 1.0)), any_normal(rng, 9001, -4, 49)
    alone, is_huge = np.asarray(function(t)), np.arange(t.size) % 4 == 0
    mixed = np.asarray(function(np.where(is_huge, np.float32(1e30), t)))
    assert_identical(mixed[~is_huge], alone[~is_huge])
    assert_identical(function(np.roll(t, 7)), np.roll(alone, 7))


@pytest.mark.parametrize("processor", [AARCH64, X86["avx512"]], ids=lambda x: x.name)
def test_they_compile_for_other_processors(processor):
    def everything(single, double, *halves):
        return polar(single, halves[0]), polar(double, double), list(map(exp, [double, *halves]))

    with jax.enable_x64(True):
        specs = (spec((99,), dtype) for dtype in ("f4", "f8", "f2", jnp.bfloat16))
        assert_compiles_for(processor, everything, *specs)


def test_auto_takes_a_kernel_only_where_it_won():
    def route(op, *shapes, dtype="f4"):
        return jaxops.plan(op, *(spec(shape, dtype) for shape in shapes)).implementation

    runnable("host")
    whole = 256, 256
    assert route(jaxops.polar, (256, 1), whole) == "llvm"
    assert route(jaxops.exp, whole, dtype="f2") == "llvm"
    assert route(jaxops.polar, whole, (256,)) == "xla"
    assert route(jaxops.polar, (2**15, 1), (2**15, 2)) == "xla"
    assert route(jaxops.polar, (), (999,)) == "xla"
    assert route(jaxops.exp, whole) == route(jaxops.neg, whole) == "xla"
    assert "custom_call" not in jax.jit(jaxops.polar).lower(1.0, spec(whole, "f4")).as_text()


def test_inside_a_program_auto_takes_a_kernel_for_the_gradient_of_polar_alone():
    def loss(t):
        return jaxops.polar(2.0, t).real.sum()

    angles = jax.ShapeDtypeStruct((2**16,), "f4")
    for function in loss, jax.grad(loss):
        lowered = jax.jit(function).trace(angles).lower(lowering_platforms=("cpu",))
        assert ("jaxops_cpu_kernel" in lowered.as_text()) == (function is not loss)
