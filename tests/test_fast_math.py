"""Every op stays within a few ULP when XLA may regroup floating-point arithmetic on a CPU.

XLA reads its flags once, so the test runs this file as a program, which prints each worst error.
"""

import functools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._math import sincos, sincos_float64
from jaxops._math.pins import pinned
from processes import finish, start_python
from ulp import any_normal, ulps, wide

SIZE = 2**14 + 3


def in_each_form(function, *operands):
    """Pairs of a result and the index of its elements: for arrays, scalars and constants.

    A compiler treats each of these differently, and a short array differently from a long one.
    """
    jitted = jax.jit(function)
    yield jitted(*operands), slice(None)
    first = [x[:48] for x in operands]
    scalars = [jitted(*values) for values in zip(*first)]
    yield jax.tree.map(lambda *xs: np.stack(xs), *scalars), slice(48)
    yield jax.jit(lambda: function(*first))(), slice(48)
    if len(operands) > 1:
        yield jax.jit(lambda x: function(x, *first[1:]))(first[0]), slice(48)


def worst(function, operands, exact, error=ulps):
    """The largest error of any result, in any form."""
    return max(
        error(actual, expected[index]).max()
        for results, index in in_each_form(function, *operands)
        for actual, expected in zip(jax.tree.leaves(results), exact, strict=True)
    )


def in_units_of_one(actual, expected):
    """The error in ULPs of 1, for the parts of a number on the unit circle."""
    return np.abs(np.asarray(actual) - expected) / np.finfo(actual.dtype).eps


def parts(z):
    return z.real, z.imag


def angles(rng, small):
    """Angles of every size, and the float32 next to multiples of π/2, where most bits cancel."""
    axes = np.float32(np.arange(1, 5215) * (np.pi / 2))
    if small:
        return np.concatenate([np.float32([1, 252.89821]), any_normal(rng, SIZE, -20, 11), axes])
    hardest = np.float32([1e5, 252.89821, 16367173 * 2.0**72, 3e38])
    far_axes = np.float32(rng.integers(1, 2**22, SIZE) * (np.pi / 2))
    return np.concatenate([hardest, any_normal(rng, SIZE, -20), axes, far_axes])


def exp_errors(rng):
    x = np.float32([1, 88.7, -87.3, *rng.uniform(-87, 88.7, SIZE), *any_normal(rng, SIZE, -26, 2)])
    for route in "xla", "pallas":
        exp = functools.partial(jaxops.exp, implementation=route)
        yield f"exp, {route}", worst(exp, [x], [np.exp(wide(x))])
        assert exp(np.float32([-np.inf, -1e30, 0, 100])).tolist() == [0, 0, 1, np.inf]
    gradient = jax.grad(lambda x: jaxops.exp(x).sum())
    yield "exp, gradient", worst(gradient, [x], [np.exp(wide(x))])


def sincos_errors(rng):
    for function in sincos.of_any, sincos_float64.of_any, sincos_float64.of_any_on_cpu:
        t = angles(rng, small=False)
        with jax.enable_x64(function is not sincos.of_any):
            error = worst(function, [t], [np.sin(wide(t)), np.cos(wide(t))])
        yield f"{function.__module__}.{function.__name__}", error


def polar_errors(rng):
    def value(route, t, r):
        return parts(jaxops.polar(r, t, implementation=route))

    def gradient(t, r):
        return jax.grad(lambda r, t: jaxops.polar(r, t).imag.sum(), (0, 1))(r, t)

    for size in "small", "large":
        t = angles(rng, size == "small")
        r = any_normal(rng, t.size, -20, 20)
        sin, cos = np.sin(wide(t)), np.cos(wide(t))
        for route in ["xla", "pallas"] if size == "large" else ["xla"]:
            error = worst(functools.partial(value, route), [t, r], [r * cos, r * sin])
            yield f"polar, {size}, {route}", error
        yield f"polar, {size}, gradient", worst(gradient, [t, r], [sin, r * cos])
    t = np.full(SIZE, 0.5, np.float32)
    t[SIZE // 2] = 13000
    yield "polar, one large angle", ulps(jaxops.polar(1.0, t).real, np.cos(wide(t))).max()


def phasor_errors(rng):
    def value(x, freq):
        return parts(jaxops.phasor(x, freq))

    def gradient(x, freq):
        return jax.grad(lambda x: jaxops.phasor(x, freq).imag.sum())(x) / (2 * np.pi) / freq

    x, freq = any_normal(rng, 2000, -20, 20), any_normal(rng, 2000, -20, 20)
    z = np.exp(2j * np.pi * (wide(x) * wide(freq) % 1))  # The product is exact in float64.
    yield "phasor", worst(value, [x, freq], parts(z), in_units_of_one)
    yield "phasor, gradient", worst(gradient, [x, freq], [z.real], in_units_of_one)
    n = np.int32(rng.integers(0, 2**26, 64))
    z = jax.jit(lambda n: jaxops.phasor(jaxops.split(n), 0.1))(n)
    yield "phasor, split", in_units_of_one(z, np.exp(2j * np.pi * (n % 10) / 10)).max()
    a, b = (jaxops.split(rng.uniform(1, 2, 256) * 2.0**22) for _ in range(2))
    turns = sum(wide(p) * wide(q) % 1 for p in (a.high, a.low) for q in (b.high, b.low))
    z = jax.jit(jaxops.phasor)(a, b)
    yield "phasor, two splits", in_units_of_one(z, np.exp(2j * np.pi * turns)).max()
    with jax.enable_x64(True):
        a = rng.normal(size=2000)
        high = np.float32(a)
        yield "split", worst(jaxops.split, [a], [wide(high), a - high])


def to_polar_errors(rng):
    def gradient(part):
        return jax.grad(lambda z: jaxops.to_polar(z)[part].sum())

    def relative(actual, expected):
        return np.abs(np.asarray(actual) / expected - 1) / np.finfo(actual.dtype).eps

    for dtype, largest in (np.complex64, 30), (np.complex128, 290):
        turn = np.exp(1j * rng.uniform(-np.pi, np.pi, SIZE))
        z = (10 ** rng.uniform(-largest, largest, SIZE) * turn).astype(dtype)
        info = np.finfo(dtype)
        ends = np.outer(turn[:16], [info.max * 0.99, info.tiny * 2**10]).ravel()
        z[:34] = [*ends, 3, -1e30j]
        exact = z.astype(np.complex128)
        length, angle = np.abs(exact), np.angle(exact)
        with jax.enable_x64(dtype == np.complex128):
            values = worst(jaxops.to_polar, [z], [length, angle])
            slopes = max(
                worst(
                    gradient(0), [z], [exact.real / length - 1j * (exact.imag / length)], relative
                ),
                worst(gradient(1), [z[32:]], [-1j / exact[32:]], relative),
            )
        yield f"to_polar, {z.dtype}", values
        yield f"to_polar, {z.dtype}, gradient", slopes


def main():
    # Without the flag this is 0, and the rest would prove nothing.
    assert jax.jit(lambda x, y: (x + y) - y)(jnp.float32(1), jnp.float32(1e30)) == 1
    groups = exp_errors, sincos_errors, polar_errors, phasor_errors, to_polar_errors
    errors = {name: float(x) for group in groups for name, x in group(np.random.default_rng(0))}
    print(json.dumps(errors))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the flag is for the CPU's compiler")
def test_every_op_is_within_a_few_ulp(tmp_path):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_enable_fast_math=true"
    errors = json.loads(finish(start_python([__file__], tmp_path, XLA_FLAGS=flags)))
    for name, error in errors.items():
        print(f"MEASURED with fast math, {name}: {error:.2f} ULP")
    assert {name: error for name, error in errors.items() if not error <= 4} == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_pin_costs_a_cpu_nothing_without_fast_math(dtype, tmp_path):
    def minimum_survives(fast_math):
        folder = tmp_path / str(fast_math)
        options = {"xla_cpu_enable_fast_math": fast_math, "xla_dump_to": str(folder)}
        options["xla_dump_emitter_re"] = "llvm"
        x = jax.device_put(np.ones(1024, dtype), jax.devices("cpu")[0])
        jax.jit(lambda x: pinned(x + 3) - 3).lower(x).compile(options)
        texts = [path.read_text() for path in folder.glob("*ir-with-opt*.ll")]
        assert texts
        return any("llvm.smin" in text for text in texts)

    with jax.enable_x64(dtype == np.float64):
        assert (minimum_survives(False), minimum_survives(True)) == (False, True)


if __name__ == "__main__":
    main()
