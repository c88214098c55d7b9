"""polar: accuracy, special values, dtypes, bad calls and derivatives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxops
from jaxops._math import sincos, sincos_float64
from ulp import any_normal, assert_identical, assert_within, from_parts, wide

SIXTEEN_BITS = pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about the CPU's route")


@pytest.fixture
def polar(route):
    return functools.partial(jaxops.polar, implementation=route)


def nearest_to_axes(exponent):
    """The float32 in ``[2**exponent, 2**(exponent + 1))`` that come closest to multiples of π/2.

    Their mantissas are small combinations of the denominators of successive convergents.
    """
    quadrants = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent - 23))
    rest, before, last, found = quadrants, 0, 1, set()
    while last < 2**24:
        for b in range(-4, 5):
            first, end = (-((b * before - edge) // last) for edge in (2**23, 2**24))
            found |= {a * last + b * before for a in (first, first + 1, end - 2, end - 1)}
        whole, rest = int(1 / rest), mpmath.frac(1 / rest)
        before, last = last, whole * last + before
    step = int(mpmath.ldexp(quadrants, 128))
    best = sorted(
        (m for m in found if 2**23 <= m < 2**24),
        key=lambda m: min(m * step % 2**128, -m * step % 2**128),
    )
    return [m * 2.0 ** (exponent - 23) for m in best[:8]]


@pytest.fixture(scope="module")
def sample():
    """Angles, with their sin and cos in float64: from mpmath for the worst of each binade."""
    rng = np.random.default_rng(1)
    with mpmath.workprec(400):
        worst = [x for exponent in range(128) for x in nearest_to_axes(exponent)]
        exact = np.array([[float(f(x)) for x in worst] for f in (mpmath.sin, mpmath.cos)])
    assert 16367173 * 2.0**72 in worst  # The closest of all float32.
    multiples = np.float32(np.arange(1, 2**14) * (np.pi / 4))
    edges = np.float32([*2.0 ** np.arange(-125, 128), np.finfo("f4").max])
    marks = np.concatenate([multiples, edges])
    others = np.concatenate(
        [
            marks,
            np.nextafter(marks, np.float32(0)),
            np.nextafter(marks[:-1], np.float32(np.inf)),
            any_normal(rng, 2**17),
            any_normal(rng, 2**17, -3, 13),
        ]
    )
    angle = np.concatenate([np.float32(worst), others])
    sin, cos = np.concatenate([exact, [np.sin(wide(others)), np.cos(wide(others))]], axis=1)
    return np.concatenate([angle, -angle]), np.concatenate([sin, -sin]), np.tile(cos, 2)


@pytest.mark.parametrize(
    ("function", "x64", "limit"),
    [
        (sincos.of_any, False, 1.0),
        (sincos_float64.of_any, True, 0.8),
        (sincos_float64.of_any_on_cpu, True, 0.8),
    ],
    ids=["integers", "float64", "float64-on-cpu"],
)
def test_each_sincos_is_within_its_bound(function, x64, limit, sample):
    angle, *exact = sample
    with jax.enable_x64(x64):
        results = jax.jit(function)(angle)
    assert [x.dtype for x in results] == [np.float32] * 2
    worst = max(assert_within(limit, x, y, angle) for x, y in zip(results, exact))
    print(f"MEASURED {function.__module__}.{function.__name__}: {worst:.3f} ULP")


@pytest.mark.parametrize("small", [False, True], ids=["any", "small"])
def test_accuracy(polar, route, sample, rng, small):
    angle, sin, cos = sample
    if small:
        keep = np.abs(angle) < 8000
        angle, sin, cos = (np.resize(x[keep], angle.shape) for x in sample)
    for limit, r in (0.8, np.ones_like(angle)), (1.8, any_normal(rng, angle.size)):
        z = np.asarray(polar(r, angle))
        worst = max(
            assert_within(limit, x, r * y, angle) for x, y in [(z.real, cos), (z.imag, sin)]
        )
        print(f"MEASURED polar, {route}, small={small}, limit {limit}: {worst:.3f} ULP")


FUSED = {
    "harmonics": lambda polar, p, h: polar(1.0, p[:, None] * h).imag.sum(1),
    "weighted": lambda polar, p, h: polar(h, p[:, None] * h).sum(0),
    "chain": lambda polar, p, h: polar(polar(p, p).real, 2 * p).imag,
    "gradient": lambda polar, p, h: jax.grad(lambda p: polar(h, p[:, None] * h).real.sum())(p),
}


@on_cpu
@pytest.mark.parametrize("name", FUSED)
def test_it_needs_no_more_temporary_memory_than_the_plain_line(name):
    specs = jax.ShapeDtypeStruct((2880000,), "f4"), jax.ShapeDtypeStruct((64,), "f4")
    ours, plain = (
        jax.jit(functools.partial(FUSED[name], form)).lower(*specs).compile().memory_analysis()
        for form in (jaxops.polar, lambda r, t: r * jnp.exp(1j * t))
    )
    print(f"MEASURED {name}: {ours.temp_size_in_bytes} and {plain.temp_size_in_bytes} bytes")
    assert ours.temp_size_in_bytes <= plain.temp_size_in_bytes


def test_one_large_angle_among_small_ones(polar):
    for at, large in itertools.product([0, 2000, 4098], [8192, -8193, 12868, 1e6, -2e19, 3e38]):
        angle = np.full(4099, 0.5, np.float32)
        angle[at] = large
        z = np.asarray(polar(np.ones_like(angle), angle))
        assert_within(0.8, z.real, np.cos(wide(angle)), angle)
        assert_within(0.8, z.imag, np.sin(wide(angle)), angle)


# Special values.


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float64])
def test_special_values_are_those_of_the_two_products(polar, dtype):
    lengths = [0.0, -0.0, 2.0, -2.0, np.inf, -np.inf, np.nan]
    real = np.float64 if dtype == jnp.float64 else np.float32
    small = [0.0, -0.0, 0.5, -0.5, 2.0, -2.0, 4.0, -4.0, 5.0, -5.0]
    for last in [1.0, 1.0, 1.0, 1.0], [2.0**100, np.inf, -np.inf, np.nan]:
        r, t = np.meshgrid(lengths, small + last)
        with jax.enable_x64(dtype == jnp.float64):
            z = np.array(polar(r.astype(dtype), t.astype(dtype)))
        with np.errstate(invalid="ignore"):
            expected = from_parts(r * np.cos(t), r * np.sin(t), np.result_type(real, 1j))
        ordinary = (np.abs(r) == 2) & np.isfinite(t) & (t != 0)
        np.testing.assert_allclose(z[ordinary], expected[ordinary], rtol=3 * np.finfo(real).eps)
        assert_identical(z[~ordinary], expected[~ordinary])


def test_signed_zero_and_infinity_in_python_scalars(polar):
    assert_identical(polar(2.0, -0.0), from_parts(2, -0.0))
    assert_identical(polar(np.inf, 0.0), from_parts(np.inf, np.nan))


def test_a_missing_tangent_does_not_meet_an_infinite_abs(polar):
    r, t = np.float32([np.inf, -np.inf, np.inf]), np.float32([0.5, 0.5, 0])
    one = np.ones_like(r)

    @jax.jit
    def derivatives(r, t):
        in_abs = jax.jvp(lambda r: polar(r, t), (r,), (one,))[1]
        in_angle = jax.jvp(lambda t: polar(r, t), (t,), (one,))[1]
        return in_abs, in_angle, jax.grad(lambda r: polar(r, t).real.sum())(r)

    in_abs, in_angle, gradient = derivatives(r, t)
    np.testing.assert_allclose(in_abs, np.exp(1j * wide(t)), rtol=2e-7)
    np.testing.assert_allclose(gradient, np.cos(wide(t)), rtol=2e-7)
    assert_identical(in_angle, from_parts([-np.inf, np.inf, np.nan], [np.inf, -np.inf, np.inf]))


# Dtypes and bad calls.


@SIXTEEN_BITS
def test_16_bit_floats_are_computed_in_float32(polar, half, rng):
    r = np.array([3, *rng.normal(size=999)]).astype(half)
    t = np.array([0.5, *rng.uniform(-6e4, 6e4, 999)]).astype(half)
    z = np.asarray(polar(r, t))
    assert z.dtype == np.complex64
    assert z[0] == pytest.approx(2.632748 + 1.438277j, abs=1e-6)
    assert_within(2.5, z.real, wide(r) * np.cos(wide(t)), t)
    assert_within(2.5, z.imag, wide(r) * np.sin(wide(t)), t)


@pytest.mark.parametrize(
    ("r", "t"),
    [
        (np.float16(3), 0.1),
        (np.float16(3), 1e5),
        (1e5, np.float16(0.5)),
        (jnp.bfloat16.dtype.type(3), np.int32(257)),
        (np.int16(257), jnp.bfloat16.dtype.type(3)),
        (np.float16(0.1), jnp.bfloat16.dtype.type(1e10)),
        (np.int8(-128), np.uint8(255)),
        (True, np.int32(2**24 - 1)),
    ],
    ids=repr,
)
def test_mixed_operands_are_computed_in_float32(r, t):
    """A half does not round the other operand."""
    z = jaxops.polar(r, t)
    assert (z.dtype, z.weak_type) == (np.complex64, False)
    np.testing.assert_allclose(z, float(r) * np.exp(1j * float(t)), rtol=3e-7)


def test_gradient_of_mixed_operands(polar):
    r, t = np.float16([3, -2]), 1e5
    value, (in_abs, in_angle) = jax.jit(
        jax.value_and_grad(lambda r, t: polar(r, t).real.sum(), (0, 1))
    )(r, t)
    assert_identical(in_abs, np.full(2, np.cos(t), np.float16))
    assert in_angle.dtype == np.float32
    np.testing.assert_allclose([value, in_angle], [np.cos(t), -np.sin(t)], rtol=2e-6)


@pytest.mark.parametrize(
    ("r", "t", "with_x64"),
    [
        ("float16", "bfloat16", "complex64"),
        ("float32", "float16", "complex64"),
        ("float32", "float64", "complex128"),
        ("float64", "bfloat16", "complex128"),
        ("bool", "bool", "complex64"),
        ("uint8", "int16", "complex64"),
        ("int32", "int32", "complex64"),
        ("int64", "int64", "complex128"),
        ("int64", "float32", "complex64"),
    ],
)
def test_promotion(r, t, with_x64):
    for x64, expected in (False, "complex64"), (True, with_x64):
        with jax.enable_x64(x64):
            result = jax.eval_shape(jaxops.polar, np.ones((2, 1), r), np.ones(3, t))
        assert (result.dtype, result.shape) == (expected, (2, 3))


def test_float64(polar, rng):
    r, t = rng.normal(size=64), rng.normal(size=64) * 10.0 ** rng.integers(-5, 300, 64)
    with jax.enable_x64(True):
        z = np.asarray(polar(r, t))
    with mpmath.workprec(100):
        expected = np.array([complex(a * mpmath.expj(b)) for a, b in zip(r.tolist(), t.tolist())])
    assert z.dtype == np.complex128
    np.testing.assert_allclose(z, expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((1j, 1.0), {}, TypeError, "abs must be real.*complex64"),
        ((1.0, np.ones(2, "c8")), {}, TypeError, "angle must be real.*complex64"),
        ((None, 1.0), {}, TypeError, "abs is missing.*None"),
        ((1.0, None), {}, TypeError, "angle is missing.*None"),
        (([1.0], 1.0), {}, TypeError, "abs must be a JAX array.*list"),
        ((1.0, "1"), {}, TypeError, "angle must be a JAX array.*str"),
        ((np.array(["1"]), 1.0), {}, TypeError, "abs must have a numeric dtype.*U1"),
        ((np.ones(2), np.ones(3)), {}, ValueError, r".*broadcast.*\(2,\) and \(3,\)"),
        ((np.ones((0, 2)), np.ones((2, 2))), {}, ValueError, r".*broadcast.*\(0, 2\)"),
        ((1.0, 1.0), {"implementation": "cuda"}, ValueError, ".*'auto', 'xla', 'pallas'.*'cuda'"),
        ((1.0, 1.0), {"implementation": None}, ValueError, "implementation.*None"),
    ],
)
def test_bad_calls(args, options, error, message):
    with pytest.raises(error, match=f"^polar: {message}"):
        jax.eval_shape(lambda: jaxops.polar(*args, **options))


def test_a_key_is_refused():
    with pytest.raises(TypeError, match=r"polar: angle must be real.*key"):
        jaxops.polar(1.0, jax.random.key(0))


# Transformations.


@pytest.mark.parametrize("axes", [(0, 1), (None, 0), (1, None)], ids=str)
def test_vmap_of_square_operands(polar, rng, axes):
    operands = np.float32(rng.normal(size=(2, 3, 3)))
    rows = [[x if a is None else x.take(i, a) for x, a in zip(operands, axes)] for i in range(3)]
    expected = [r * np.exp(1j * wide(t)) for r, t in rows]
    np.testing.assert_allclose(jax.vmap(polar, axes)(*operands), expected, rtol=3e-7)


def test_derivatives_to_third_order_at_zero_and_negative_abs(polar):
    points = np.float32([[-3, 0.5], [0, 0.5], [-0.0, -2], [2, 1e6]])
    weight = 0.75 - 2j

    def loss(p):
        return (weight * polar(p[0], p[1])).real

    first = jax.grad(loss)
    second = jax.jacfwd(first)
    results = jax.jit(jax.vmap(lambda p: (first(p), second(p), jax.jacrev(second)(p))))(points)
    r, t = wide(points).T
    for order, result in enumerate(map(np.asarray, results), 1):
        for index in np.ndindex((2,) * order):
            in_abs = index.count(0)
            exact = (r, 1, 0, 0)[in_abs] * 1j ** (order - in_abs) * np.exp(1j * t)
            np.testing.assert_allclose(result[:, *index], (weight * exact).real, atol=2e-6)


def test_gradient_in_one_operand_at_zero_and_negative_abs(polar):
    in_abs = jax.jit(jax.grad(lambda r, t: polar(r, t).real, 0))
    in_angle = jax.jit(jax.grad(lambda r, t: polar(r, t).imag, 1))
    for r in -3.0, 0.0:
        assert float(in_abs(r, 0.5)) == pytest.approx(0.87758256, rel=2e-7)
        assert float(in_angle(r, 0.5)) == pytest.approx(r * 0.87758256, rel=3e-7)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("shapes", [((8, 16), (8, 16)), ((8, 1), (16,)), ((), (8, 16))], ids=str)
def test_reverse_mode_keeps_only_the_operands(polar, dtype, shapes):
    operands = [np.ones(shape, dtype) for shape in shapes]
    for function in polar, jax.jit(polar):
        kept = jax.eval_shape(lambda *xs, f=function: jax.vjp(f, *xs)[1], *operands)
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))
        assert size == sum(x.nbytes for x in operands)


def test_eager_reverse_mode_keeps_eight_bytes_an_element():
    r, t = jnp.ones(4099), jnp.zeros(4099)
    for function in jaxops.polar, jax.jit(jaxops.polar):
        assert sum(x.nbytes for x in jax.tree.leaves(jax.vjp(function, r, t)[1])) == 8 * 4099


@SIXTEEN_BITS
def test_gradients_of_broadcast_16_bit_floats_are_rounded_once(polar, half, rng):
    r, t = rng.uniform(1, 2, (3000, 1)).astype(half), np.array([0.25, 0.5, 1]).astype(half)
    gradient = jax.jit(jax.grad(lambda r, t: polar(r, t).real.sum(), (0, 1)))(r, t)
    assert [x.dtype for x in gradient] == [half] * 2
    assert_within(0.51, gradient[0], np.full(r.shape, np.cos(wide(t)).sum()), r)
    assert_within(0.51, gradient[1], -wide(r).sum() * np.sin(wide(t)), t)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3), "f4"), ((2, 1), "f2"), ((), "f4")], ids=str)
def test_linear_transpose_in_abs(polar, rng, shape, dtype):
    t = rng.normal(size=(2, 3)).astype(dtype)
    ct = from_parts(*rng.normal(size=(2, 2, 3)))
    transpose = jax.linear_transpose(lambda r: polar(r, t), np.ones(shape, dtype))
    [result] = jax.jit(transpose)(ct)
    full = (ct * np.exp(1j * wide(t))).real
    expected = {(2, 3): full, (2, 1): full.sum(1, keepdims=True), (): full.sum()}[shape]
    assert (result.dtype, result.shape) == (dtype, shape)
    np.testing.assert_allclose(result, expected, rtol=np.finfo(dtype).eps, atol=1e-6)


def test_linear_transpose_in_angle_is_refused():
    with pytest.raises(TypeError, match=r"polar: .*linear only in abs"):
        jax.linear_transpose(lambda t: jaxops.polar(1.0, t), 1.0)(1j)


def test_mean_of_per_example_gradients_in_abs(polar):
    t = jnp.array([0.5, 0.7])
    gradients = jax.vmap(jax.grad(lambda r: polar(r, t).real.sum()))
    result = jax.jit(lambda r: gradients(r).mean(0))(jnp.ones((3, 2)))
    np.testing.assert_allclose(result, np.cos(wide(t)), rtol=3e-7)


@pytest.mark.parametrize(
    ("derivative", "expected"),
    [
        (jax.grad, lambda r, c: 2 * r * c * c),
        (lambda f: lambda r: jax.jvp(f, (r,), (jnp.ones(2),))[1], lambda r, c: 2 * r @ (c * c)),
        (jax.jacfwd, lambda r, c: 2 * r * c * c),
        (jax.jacrev, lambda r, c: 2 * r * c * c),
        (jax.hessian, lambda r, c: np.stack([np.diag(2 * c * c)] * len(r))),
    ],
    ids=["grad", "jvp", "jacfwd", "jacrev", "hessian"],
)
def test_vmap_over_abs_of_a_derivative_in_abs(polar, rng, derivative, expected):
    r, t = np.float32(rng.normal(size=(3, 2))), np.float32([0.5, 0.7])
    result = jax.jit(jax.vmap(derivative(lambda r: (polar(r, t).real ** 2).sum())))(r)
    np.testing.assert_allclose(result, expected(wide(r), np.cos(wide(t))), rtol=2e-6, strict=False)
    assert result.shape == expected(r, t).shape


def test_derivatives_in_angle_transpose_in_abs(polar):
    def reverse(r):
        return jax.grad(lambda t: polar(r, t).real)(0.5)

    def forward(r):
        return jax.jvp(lambda t: polar(r, t).real, (0.5,), (1.0,))[1]

    for slope in reverse, forward:
        [result] = jax.linear_transpose(slope, 2.0)(1.0)
        assert float(result) == pytest.approx(-np.sin(0.5), rel=2e-7)
