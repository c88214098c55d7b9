"""phasor and split, against phases that are exact fractions."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

from cases import THOROUGH
from jaxops import Split, StatusCode, phasor, plan, split, validate
from jaxops._core.target import Target
from targets import on_target
from ulp import any_normal, assert_identical, wide

ROTARY = 500000.0 ** (-np.arange(64) / 64) / (2 * np.pi)
IN_INTEGERS = Target("cuda")
"""A CPU multiplies the factors in float64, so this stands for the other platforms."""


def exact(x, freq):
    """``exp(2j*pi*x*freq)`` in float64, from the exact fraction of a turn."""

    def turns(a, b):
        (p, q), (r, s) = Fraction(a).as_integer_ratio(), Fraction(b).as_integer_ratio()
        return p * r % (q * s) / (q * s)

    operands = (np.asarray(v).astype(object) for v in (x, freq))
    return np.exp(2j * np.pi * np.asarray(np.frompyfunc(turns, 2, 1)(*operands), np.float64))


def distance(actual, expected):
    """The largest distance in the plane, which bounds the errors of both phase and length."""
    assert actual.shape == expected.shape
    return np.abs(np.asarray(actual) - expected).max()


def assert_phasor(x, freq, dtype=np.complex64):
    for z in phasor(x, freq), on_target(IN_INTEGERS, lambda: phasor(x, freq))():
        assert z.dtype == dtype
        assert distance(z, exact(x, freq)) < (2e-7 if dtype == np.complex64 else 2e-15)


@pytest.mark.parametrize(
    ("first", "last", "limit"),
    [(0, 2**24, 1.35e-7), (-(2**31), 2**31 - 1, 3.15e-6)],
    ids=["2**24", "all"],
)
def test_rotary_positions(first, last, limit, rng):
    """The limits are the largest errors that round to the published 1.3e-7 and 3.1e-6."""
    marks = [first, first + 1, 0, 1, 2**24 - 1, 2**24, last - 1, last]
    positions = np.int32([*marks, *rng.integers(first, last, 1000)])[:, None]
    expected = exact(positions, ROTARY)
    closed_over = jax.jit(lambda n: phasor(n, ROTARY))(positions)
    passed = jax.jit(phasor)(positions, split(ROTARY))
    in_integers = on_target(IN_INTEGERS, phasor)(positions, split(ROTARY))
    error = max(distance(z, expected) for z in (closed_over, passed, in_integers))
    plain = jax.jit(lambda n: jnp.exp(2j * np.pi * n * ROTARY))(positions)
    plain_error = np.abs(np.angle(np.asarray(plain) / expected)).max()
    print(f"MEASURED phasor, positions to {last}: {error:.2e} rad (jnp: {plain_error:.2e})")
    assert error < limit


@pytest.mark.parametrize(("carrier", "slope_bound"), [(False, 1e-6), (True, 9e-4)])
def test_angular_spectrum_propagation(carrier, slope_bound, rng):
    """A disc of random phase, 256 pixels of 8 µm across, 85 cm on in light of 532 nm.

    The carrier is the phase that all plane waves share. It does not change the intensity.
    """
    f, z = np.fft.fftfreq(256, 8e-6), 0.85
    cycles = np.sqrt(532e-9**-2 - f[:, None] ** 2 - f**2) - (0 if carrier else 1 / 532e-9)
    disc = np.hypot(*np.ogrid[-128:128, -128:128]) < 100
    field = np.complex64(disc * np.exp(2j * np.pi * rng.uniform(size=disc.shape)))

    distinct, places = np.unique(cycles, return_inverse=True)
    spectrum = np.fft.fft2(field.astype(np.complex128)) * exact(z, distinct)[places]
    far = np.fft.ifft2(spectrum)
    expected = (
        np.abs(far) ** 2,
        2 * (far.conj() * np.fft.ifft2(2j * np.pi * cycles * spectrum)).real,
    )

    def errors(transfer, z, dz):
        def intensity(field, z):
            far = jnp.fft.ifft2(jnp.fft.fft2(field) * transfer(z))
            return far.real**2 + far.imag**2

        results = jax.jit(lambda u, z: jax.jvp(lambda z: intensity(u, z), (z,), (dz,)))(field, z)
        return [np.linalg.norm(wide(a) - e) / np.linalg.norm(e) for a, e in zip(results, expected)]

    ours = errors(lambda z: phasor(z, cycles), split(z), split(1.0))
    plain = errors(lambda z: jnp.exp(2j * np.pi * z * cycles), z, 1.0)
    for name, error, plain_error in zip(("intensity", "d/distance"), ours, plain):
        print(f"MEASURED {carrier=}, {name}: {error:.2e} relative L2 (jnp: {plain_error:.2e})")
    assert ours[0] < 4.25e-7
    assert ours[1] < slope_bound


def test_float32_products_of_every_size(rng):
    x = any_normal(rng, 4096, -60, 60)
    near = np.float32(np.ldexp(rng.uniform(-2, 2, 4096) / x, rng.integers(-8, 52, 4096)))
    assert_phasor(x, near)
    assert_phasor(any_normal(rng, 4096), any_normal(rng, 4096))


def test_a_subnormal_low_part_counts_beside_a_huge_factor():
    high, low, huge = np.float32(1e-33), np.float32([1e-41, -3e-41]), np.float32(3e38)
    expected = exact(wide(high) + wide(low), huge)
    for z in phasor(Split(high + 0 * low, low), huge), phasor(huge, Split(high + 0 * low, low)):
        assert distance(z, expected) < 2e-7


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_integers_are_exact(dtype, rng):
    info = np.iinfo(dtype)
    n = np.array([info.min, info.max, 0, *rng.integers(info.min, info.max, 500)], dtype)
    assert_phasor(any_normal(rng, n.size, -34, 0), n)


def test_bools_16_bit_floats_and_two_integers():
    assert_phasor(np.array([True, False]), np.float16(0.1))
    assert_phasor(np.int32(2**24 + 1), np.array([0.1, -3e-5]).astype(jnp.bfloat16))
    assert_phasor(np.float16(2047), 0.1)
    assert_phasor(np.int32(-(2**31)), np.uint32(2**32 - 1))


@pytest.mark.parametrize("x64", [False, True])
def test_host_integers_beyond_int32(x64, rng):
    freq = np.float32(1.2345678e-7)
    with jax.enable_x64(x64):
        for n in 2**31, -(2**31) - 1, 2**48 - 1, -(2**48), np.uint64(2**40 + 1):
            assert_phasor(n, freq)
        assert_phasor(rng.integers(-(2**48), 2**48, 500), freq)


def test_with_x64_on(rng):
    n = np.array([-(2**63), 2**63 - 1, 0, *rng.integers(-(2**63), 2**63 - 1, 297)])
    x = rng.normal(size=300) * 2.0 ** rng.integers(-30, 90, 300)
    freq = rng.normal(size=300) * 2.0 ** rng.integers(-60, 10, 300)
    with jax.enable_x64(True):
        for operand in n, n.view(np.uint64), x:
            assert_phasor(operand, freq, np.complex128)
        assert_phasor(np.float32(x), 0.1)
        assert_phasor(n, np.float32(freq))


def test_tiny_products_keep_their_relative_accuracy(rng):
    x, freq = any_normal(rng, 4096, -60, 20), any_normal(rng, 4096, -60, -26)
    z, angle = np.asarray(phasor(x, freq)), 2 * np.pi * wide(x) * wide(freq)
    np.testing.assert_allclose(z.imag, np.sin(angle), rtol=3e-7)
    np.testing.assert_allclose(z.real, np.cos(angle), rtol=2e-7)


@pytest.mark.parametrize("x64", [False, True])
def test_operands_that_are_not_finite_give_nan(x64):
    values = np.array([np.inf, -np.inf, np.nan, 0, 0.25, 3e38])
    finite = np.isfinite(values[:, None]) & np.isfinite(values)
    with jax.enable_x64(x64):
        z = np.asarray(phasor(values[:, None], values))
    for part in z.real, z.imag:
        np.testing.assert_array_equal(np.isnan(part), ~finite)
    np.testing.assert_allclose(np.abs(z[finite]), 1, rtol=2e-7)


def test_derivatives_at_a_large_phase():
    n, freq = np.int32(2_000_000_001), np.float32(0.1)
    first = jax.grad(lambda freq: phasor(n, freq).imag)
    results = jax.jit(lambda freq: (first(freq), jax.grad(first)(freq)))(freq)
    expected = [((2j * np.pi * int(n)) ** k * exact(n, freq)).imag for k in (1, 2)]
    np.testing.assert_allclose(results, expected, rtol=1e-6)


def with_constants(function, *operands):
    """The results of a jitted function, with each subset of its operands as constants.

    Of three operands, a quick run makes an even number constant. That has every form of each pair.
    """
    for constant in itertools.product([False, True], repeat=len(operands)):
        if len(operands) > 2 and sum(constant) % 2 and not THOROUGH:
            continue

        def call(*traced, constant=constant):
            return function(*(x if c else t for x, t, c in zip(operands, traced, constant)))

        yield jax.jit(call)(*operands)


@pytest.mark.parametrize(("dtype", "huge"), [(np.float32, 1e38), (np.float64, 1e308)])
def test_a_huge_constant_does_not_overflow(dtype, huge):
    def both_ways(x, freq):
        return phasor(x, freq), phasor(freq, x)

    x = np.array([0, np.finfo(dtype).tiny, 3], dtype)
    freq = dtype(huge / 16), dtype(huge)
    with jax.enable_x64(dtype == np.float64):
        assert jax.jit(lambda x: phasor(x, huge))(0) == 1
        for operands in (x, freq[1]), (x[:1], np.array(freq)), (x[0], -freq[1]):
            for z in itertools.chain(*with_constants(both_ways, *operands)):
                assert distance(z, exact(*operands)) < 2 * np.finfo(dtype).eps


@pytest.mark.parametrize(
    ("dtype", "huge", "function"),
    [(np.float32, 1e38, phasor), (np.float64, 1e308, lambda freq, x: phasor(x, freq))],
    ids=["float32, in x", "float64, in freq"],
)
def test_derivatives_overflow_only_if_they_must(dtype, huge, function):
    """At 0 the derivative is 2πi times the other operand, which is too large for the dtype."""

    def derivatives(a, b, weight):
        _, tangent = jax.jvp(lambda a: function(a, b), (a,), (weight,))
        real = jax.grad(lambda a: weight * function(a, b).real)(a)
        imag = jax.grad(lambda a: weight * function(a, b).imag)(a)
        return (tangent.real, tangent.imag), (real, imag)

    with jax.enable_x64(dtype == np.float64):
        for weight, slope in (2**-10, 2 * np.pi * 2**-10 * huge), (1, np.inf):
            for results in with_constants(derivatives, *np.array([0, huge, weight], dtype)):
                np.testing.assert_allclose(results, [[0, slope]] * 2, rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("x", [0, 2.0**126])
def test_taylor_series_with_huge_operands(x):
    def terms(x, freq, dx):
        return jet.jet(lambda x: phasor(x, freq), (x,), ((dx, 0 * dx),), factorial_scaled=False)[1]

    for result in with_constants(terms, *np.float32([x, 2.0**126, 2.0**-120])):
        np.testing.assert_allclose(result, [128j * np.pi, -((128 * np.pi) ** 2) / 2], rtol=2e-7)


# split.


def total(pair):
    assert [part.dtype for part in jax.tree.leaves(pair)] == [np.float32] * 2
    return wide(pair.high) + wide(pair.low)


@pytest.mark.parametrize("traced", [False, True])
def test_split_keeps_48_bits(traced, rng):
    a = rng.normal(size=1000) * 2.0 ** rng.integers(-60, 120, 1000)
    a[:4] = np.inf, -np.inf, np.nan, -0.0
    with jax.enable_x64(traced):
        pair = (jax.jit(split) if traced else split)(a)
    assert_identical(pair.high, np.float32(a))
    np.testing.assert_allclose(total(pair), a, rtol=2.0**-48)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "int8", "float16"])
def test_split_of_a_traced_array_is_exact(dtype, rng):
    wholes = [0, 1, -1, 2**24 + 1, -(2**24) - 1, 2**31 - 1, -(2**31), 2**48 - 1]
    a = np.array([*wholes, *rng.integers(-(2**48), 2**48, 100)])
    a = (a % 2049 if dtype == "float16" else a).astype(dtype)
    with jax.enable_x64(dtype == "int64"):
        np.testing.assert_array_equal(total(jax.jit(split)(a)), a)


def test_split_of_scalars_and_of_a_split():
    pair = split(2**40 + 1)
    assert total(pair) == 2**40 + 1
    assert total(split(pair)) == 2**40 + 1
    assert total(split(0.1)) == pytest.approx(0.1, rel=2.0**-48, abs=0)


@pytest.mark.parametrize("x64", [False, True])
def test_both_operands_split(x64, rng):
    x, freq = rng.uniform(-1e4, 1e4, (2, 100))
    with jax.enable_x64(x64):
        z = jax.jit(jax.vmap(phasor))(split(x), split(freq))
    assert distance(z, exact(x, freq)) < 2e-7 + 2 * np.pi * 1e8 * 2.0**-47


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_a_split_that_was_cast_is_refused(dtype):
    pair, n = split(ROTARY), np.int32(5)
    cast = jax.tree.map(lambda x: x.astype(dtype), pair)
    specs = jax.eval_shape(lambda: cast)
    planned = plan(phasor, n, pair)
    message = f"is a Split .* got {dtype}, .* Keep the Split out of the cast"
    for start, call in [
        ("phasor: freq", lambda: phasor(n, cast)),
        ("phasor: x", lambda: jax.jit(phasor)(cast, n)),
        ("phasor: x", lambda: phasor(Split(pair.high, cast.low), n)),
        ("phasor: x", lambda: phasor(Split(np.asarray(cast.high), pair.low), n)),
        ("phasor: freq", lambda: plan(phasor, n, specs)),
        ("phasor: freq", lambda: planned(n, cast)),
        ("split: a", lambda: split(cast)),
    ]:
        with pytest.raises(TypeError, match=f"^{start} {message}"):
            call()
    for operand in cast, specs:
        status = validate(phasor, n, operand)
        assert status.code == StatusCode.INVALID_ARGUMENT
        assert "Keep the Split out of the cast" in status.message


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (phasor, (1j, 1.0), TypeError, "x must be real.*complex"),
        (phasor, (1.0, np.ones(2, "c16")), TypeError, "freq must be real.*complex"),
        (phasor, (None, 1.0), TypeError, "x is missing"),
        (phasor, (1.0, Split(1.0, None)), TypeError, "freq is missing"),
        (phasor, (1.0, [1.0]), TypeError, "freq must be a JAX array.*list"),
        (phasor, (np.ones(2), np.ones(3)), ValueError, r".*broadcast.*\(2,\) and \(3,\)"),
        (phasor, (2**48 + 1, 0.5), ValueError, r"integers in x .*2\*\*48.*jax_enable_x64"),
        (phasor, (0.5, -(2**70)), ValueError, r"integers in freq .*2\*\*48"),
        (phasor, (1e39, 0.5), ValueError, r"x must be within float32's range; got 1e\+39"),
        (split, (1j,), TypeError, "a must be real.*complex"),
        (split, (None,), TypeError, "a is missing"),
        (split, (np.array([np.inf, -1e39]),), ValueError, "a must be within float32's range"),
        (split, (10**400,), ValueError, "a must be within float32's range"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_bad_calls(function, args, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: {message}"):
        jax.eval_shape(lambda: function(*args))


@pytest.mark.parametrize("n", [2**63, -(2**63) - 1])
def test_a_python_integer_beyond_int64_with_x64_on(n):
    with jax.enable_x64(True), pytest.raises(ValueError, match=rf"^phasor: .* x .*int64; got {n}"):
        phasor(n, 0.5)
