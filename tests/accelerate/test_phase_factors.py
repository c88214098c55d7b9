"""Which complex exponentials become polar."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import layout

from comparison import (
    assert_same,
    assert_same_with_derivatives,
    ops,
    primitives,
    some,
    used_equations,
)
from jaxops import accelerate, explain

pytestmark = pytest.mark.usefixtures("quick_compiler")

R, T = jnp.float32([2, -3, 0, 1]), jnp.float32([0.5, -2, 3, 1])
PHASES = {
    "product": lambda r, t: r * jnp.exp(1j * t),
    "chain": lambda r, t: jnp.exp(-2j * np.pi * t[:, None] * r / 7),
    "sum": lambda r, t: jnp.exp(1j * r - t * 0.5j),
    "matrix": lambda r, t: jnp.exp(jnp.matmul(1j * r[:, None], t[None], precision="highest")),
    "complex": lambda r, t: jnp.exp(lax.complex(jnp.zeros_like(t), t)),
    "NumPy array": lambda r, t: jnp.exp(1j * np.arange(4.0) * t),
    "in a scan": lambda r, t: lax.map(lambda x: jnp.exp(1j * np.arange(4.0) * x).sum(), t),
    "parts": lambda r, t: lax.complex(r * jnp.cos(t), r * jnp.sin(t)),
    "euler": lambda r, t: jnp.cos(2 * t) - 1j * jnp.sin(2 * t),
}


@pytest.mark.parametrize("name", PHASES)
def test_phase_factors_become_polar(name):
    function = PHASES[name]
    assert ops(function, R, T) == ["polar"]
    assert primitives(accelerate(function), R, T) == {"polar"}
    assert_same(accelerate(function)(R, T), jax.jit(function)(R, T))


@pytest.mark.parametrize("name", some(PHASES, 7))
def test_their_derivatives_and_nans(name):
    function = PHASES[name]
    assert_same_with_derivatives(function, R, T)
    angles = jnp.float32([np.inf, np.nan, 0, 1])
    np.testing.assert_array_equal(
        *(np.isnan(f(R, angles)) for f in (accelerate(function), function))
    )


@pytest.mark.parametrize(
    "square", [lambda z: abs(z) ** 2, lambda z: jnp.square(abs(z)), lambda z: abs(z) * abs(z)]
)
def test_a_squared_length_has_a_hessian_at_zero(square):
    def intensity(x):
        return square(lax.complex(x[0], 3 * x[1]))

    assert ops(intensity, T) == ["abs2"] and accelerate(intensity)(T) == 36.25
    assert jax.hessian(accelerate(intensity))(jnp.zeros(2)).tolist() == [[2, 0], [0, 18]]
    assert not explain(lambda z: abs(z) ** 3 + abs(z) * abs(z + 1), T + 1j)


def test_a_gradient_computes_no_other_sine():
    gradient = jax.grad(lambda r, t: abs(PHASES["parts"](r, t).sum()), (0, 1))
    used = {eqn.primitive.name for eqn in used_equations(accelerate(gradient), R, T)}
    assert used & {"polar", "sin", "cos"} == {"polar"}


@pytest.mark.parametrize(
    "function",
    [
        lambda r, t: jnp.exp(r + 1j * t),
        lambda r, t: jnp.exp(1j * (1j * t)),
        lambda r, t: jnp.exp((1j * np.arange(4.0) + np.eye(4)[3]) * t),
        lambda r, t: lax.scan(lambda z, _: (jnp.exp(z), None), 1j * np.ones(4, "f4"), length=2)[0],
        lambda r, t: jnp.exp((1e-3 + 1j) * t),
        lambda r, t: jnp.exp(1j * lax.complex(r, t)),
        lambda r, t: jnp.exp(t / (1j * r + 1)),
    ],
)
def test_other_complex_exponentials_stay(function):
    [site] = explain(function, R, T)
    assert site.op is None and "real part" in site.reason
    assert_same(accelerate(function)(R, T), function(R, T))


def test_a_zero_that_is_really_nan_stays_so():
    function = accelerate(lambda r, t: jnp.exp(lax.complex(0.0 * r, t)))
    assert ops(function, R, T) == ["polar"] and np.isnan(function(R * np.inf, T)).all()
    assert ops(lambda r, t: jnp.exp(lax.complex(r / 0.0, t)), R, T) == [None]


def test_waves_of_two_angles_or_of_no_complex_number_are_no_site():
    assert not explain(lambda r, t: lax.complex(jnp.cos(2 * t), jnp.sin(3 * t)), R, T)
    assert not explain(lambda r, t: jnp.cos(t) + r * jnp.sin(t), R, T)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="explicit_layout is new in JAX 0.12.")
@pytest.mark.parametrize("deterministic", [False, True])
def test_explicit_layouts(deterministic):
    def function(t):
        return jnp.exp(1j * t) + jax.lax.complex(jnp.cos(t), jnp.sin(t))

    def with_layout(f):
        return layout.explicit_layout(f, in_layouts=(layout.Layout((1, 0)),))

    t, wrap = np.float32([[1, 2, 3], [4, 5, 6]]), partial(accelerate, deterministic=deterministic)
    for form in with_layout(wrap(function)), wrap(with_layout(function)):
        np.testing.assert_allclose(jax.jit(form)(t), 2 * np.exp(1j * t.astype("f8")), atol=1e-6)
