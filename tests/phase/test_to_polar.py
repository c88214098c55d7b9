"""to_polar and abs2, at every magnitude."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.experimental import jet

from cases import thorough
from jaxops import abs2, to_polar
from ulp import any_normal, assert_identical, assert_within, from_parts, ulps, wide


def test_accuracy(rng):
    size = 2**17
    circles = 10 ** rng.uniform(-30, 30, size) * np.exp(1j * rng.uniform(-np.pi, np.pi, size))
    x = any_normal(rng, size, -100, 100)
    z = np.concatenate(
        [
            np.complex64(circles),
            from_parts(x, x * rng.uniform(-1.01, 1.01, size)),
            from_parts(any_normal(rng, size), any_normal(rng, size)),
        ]
    )
    z = z[np.minimum(abs(z.real), abs(z.imag)) >= np.finfo("f4").tiny]
    x, y = wide(z.real), wide(z.imag)
    ours, plain = jax.jit(to_polar)(z), jax.jit(lambda z: (jnp.abs(z), jnp.angle(z)))(z)
    for name, a, b, exact in zip(("abs", "angle"), ours, plain, (np.hypot(x, y), np.arctan2(y, x))):
        error = assert_within(1.6 if name == "abs" else 1.8, a, exact, z)
        print(f"MEASURED to_polar, {name}: {error:.3f} ULP (jnp: {ulps(b, exact).max():.3f})")


def test_float64_at_every_magnitude(rng):
    z = 10 ** rng.uniform(-290, 308, 200) * np.exp(1j * rng.uniform(-np.pi, np.pi, 200))
    with jax.enable_x64(True):
        length, angle = to_polar(z)
        gradient = jax.jit(jax.grad(lambda z: to_polar(z)[1].sum()))(z)
    with mpmath.workprec(100):
        exact = np.array([mpmath.polar(v) for v in z.tolist()], np.float64)
        slope = np.array([complex(-1j / mpmath.mpc(v)) for v in z.tolist()])
    assert_within(2.5, length, exact[:, 0], z)
    assert_within(2.5, angle, exact[:, 1], z)
    np.testing.assert_allclose(gradient, slope, rtol=2e-15, atol=np.finfo("f8").tiny)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_axes_signed_zeros_and_infinities(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.tiny, 1e-30, 1, 3, 1e30, info.max, np.inf, np.nan], info.dtype)
    x, y = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    special = (x == 0) | (y == 0) | ~np.isfinite(x) | ~np.isfinite(y)
    x, y = x[special], y[special]
    with jax.enable_x64(dtype == np.complex128):
        length, angle = jax.jit(to_polar)(from_parts(x, y, dtype))
    assert_identical(length, np.hypot(wide(x), wide(y)).astype(info.dtype))
    angle, exact = np.asarray(angle), np.arctan2(wide(y), wide(x))
    diagonal = np.isinf(x) & np.isinf(y)
    assert_identical(angle[~diagonal], exact[~diagonal].astype(info.dtype))
    assert_within(2.5, angle[diagonal], exact[diagonal], x[diagonal])


def test_abs_overflows_only_when_it_must():
    length, angle = to_polar(np.complex64([2e38 + 2e38j, 3e38 + 3e38j]))
    np.testing.assert_allclose(length, [8**0.5 * 1e38, np.inf], rtol=3e-7)
    np.testing.assert_allclose(angle, np.pi / 4, rtol=2e-7)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_real_operands(dtype):
    x = np.array([-128, -0.0, 0, 3]).astype(dtype)
    length, angle = to_polar(x)
    assert_identical(length, np.float32(np.abs(wide(x))))
    assert_identical(angle, np.float32(np.angle(wide(x))))


def test_gradient_of_the_angle_of_a_tiny_number():
    gradient = jax.jit(jax.grad(lambda z: to_polar(z)[1]))(3e-25 + 4e-25j)
    error = abs(complex(gradient) / (-1.6e24 - 1.2e24j) - 1)
    plain = jax.jit(jax.grad(jnp.angle))(3e-25 + 4e-25j)
    print(f"MEASURED gradient of the angle at 3e-25+4e-25j: {error:.2e} relative (jnp: {plain})")
    assert error < 1.25e-7


@pytest.mark.parametrize("part", [0, 1], ids=["abs", "angle"])
def test_first_and_second_derivatives_at_zero_and_at_extreme_magnitudes(part, rng):
    def function(p):
        return to_polar(jax.lax.complex(p[0], p[1]))[part]

    @jax.jit
    @jax.vmap
    def derivatives(p):
        first, forward = jax.grad(function), jax.jacfwd(function)
        return first(p), forward(p), jax.jacfwd(first)(p), jax.jacrev(first)(p)

    phases = np.exp(1j * rng.uniform(-np.pi, np.pi, (2, 500)))
    phases[0] = np.resize([1, 1j, -1, -1j, 0.6 + 0.8j], 500)
    points = (np.logspace(-30, 38, 500) * phases).ravel()
    zeros = [[0.0, 0.0], [-0.0, 0.0], [0.0, -0.0], [-0.0, -0.0]]
    p = np.float32([*zeros, *zip(points.real, points.imag)])
    results = [wide(x) for x in derivatives(p)]
    for result in results:
        np.testing.assert_array_equal(result[:4], 0)

    r = np.hypot(*wide(p[4:]).T)
    c, s = wide(p[4:]).T / r
    if part == 0:
        first, second = [c, s], [[s * s, -c * s], [-c * s, c * c]]
    else:
        first, second = [-s, c], [[2 * c * s, s * s - c * c], [s * s - c * c, -2 * c * s]]
    for result, exact in zip(results, map(np.array, (first, first, second, second))):
        scale = r ** -(part + exact.ndim - 2.0)
        fits = (scale > 1e-30) & (scale < 3e38)
        relative = np.moveaxis(result[4:], 0, -1)[..., fits] / scale[fits]
        np.testing.assert_allclose(relative, exact[..., fits], rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [np.float32, *thorough(np.float64)])
def test_derivatives_at_infinity_are_their_limits(dtype):
    def function(p):
        return jnp.stack(to_polar(jax.lax.complex(p[0], p[1])))

    @jax.jit
    @jax.vmap
    def derivatives(p):
        first = jax.jacrev(function)
        higher = jax.jacfwd(first)(p), jax.jacrev(first)(p), jax.jacrev(jax.jacfwd(first))(p)
        path = [np.array(v, dtype) for v in ([1, 2], [3, 4])]
        _, terms = jet.jet(lambda x, y: to_polar(jax.lax.complex(x, y)), tuple(p), path)
        return first(p), jax.jacfwd(function)(p), jnp.array(terms), higher

    sizes = np.array([0, 1e-30, 3, np.finfo(dtype).max, np.inf], dtype)
    p = np.stack(np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2), -1).reshape(-1, 2)
    p = np.concatenate(
        [p[np.isinf(p).any(1)], np.array([[np.inf, np.nan], [np.nan, -np.inf]], dtype)]
    )
    with jax.enable_x64(dtype == np.float64):
        results = jax.tree.map(np.asarray, derivatives(p))
    for result in jax.tree.leaves(results):
        assert np.isnan(result[-2:]).all()

    reverse, forward, terms, higher = jax.tree.map(lambda x: x[:-2], results)
    signs = np.where(np.isinf(p), np.sign(wide(p)), 0)[:-2]
    unit = signs / np.linalg.norm(signs, axis=1, keepdims=True)
    first, eps = np.stack([unit, 0 * unit], 1), np.finfo(dtype).eps
    np.testing.assert_allclose([reverse, forward], [first, first], rtol=eps)
    np.testing.assert_allclose(terms, first @ [[1, 2], [3, 4]], rtol=4 * eps)
    for result in higher:
        np.testing.assert_array_equal(result, 0)


def test_gradients_on_the_real_axis_at_infinity():
    for z in complex(np.inf, 0), np.inf:
        assert [jax.grad(lambda z, i=i: to_polar(z)[i])(z) for i in (0, 1)] == [1, 0]


def test_abs2_and_its_hessian_at_zero():
    assert_identical(abs2(np.complex64([3 - 4j, -0.0, 2j])), np.float32([25, 0, 4]))
    assert_identical(abs2(np.int8(-128)), np.float32(16384))
    hessian = jax.jit(jax.hessian(lambda p: abs2(jax.lax.complex(p[0], p[1]))))(jnp.zeros(2))
    np.testing.assert_array_equal(hessian, 2 * np.eye(2))
    assert jax.jit(jax.hessian(abs2))(0.0) == 2


@pytest.mark.parametrize("function", [to_polar, abs2])
def test_bad_calls(function):
    for z, message in (None, "is missing"), ([1j], "must be a JAX array.*list"):
        with pytest.raises(TypeError, match=f"^{function.__name__}: z {message}"):
            function(z)
    with pytest.raises(TypeError, match=f"^{function.__name__}: z must be complex.*key"):
        function(jax.random.key(0))
