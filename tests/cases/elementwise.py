"""The rows of the elementwise ops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from cases.row import ELEMENTWISE, Case, Vary, draw, in_float32, indices


def off_the_cut(rng, shape):
    """Complex numbers away from zero and from the negative real axis."""
    z = rng.uniform(1, 2, shape) * np.exp(1j * rng.uniform(-3, 3, shape))
    return np.asarray(z, np.complex64)


def first_of_last_axis(x, dst, exp, where):
    return where(np.arange(3) < 2, exp(x), dst)


def exp_with_count(x, dst, **options):
    return jnp.vectorize(
        lambda x, dst: jaxops.exp(x, count=2, dst=dst, **options), signature="(n),(n)->(n)"
    )(x, dst)


FREQUENCY = 0.123456789012

ROWS = [
    Case(
        "polar",
        jaxops.polar,
        lambda r, t: r * np.exp(1j * t),
        in_float32(lambda r, t: jax.lax.complex(r * jnp.cos(t), r * jnp.sin(t))),
        lambda rng, shape: (draw(rng, shape), np.asarray(4 * draw(rng, shape))),
        primitives=(jaxops.polar_p,),
        vary=ELEMENTWISE,
    ),
    Case(
        "polar_broadcast",
        lambda r, t, **options: jaxops.polar(r[..., None], t, **options),
        lambda r, t: r[..., None] * np.exp(1j * t),
        in_float32(lambda r, t: r[..., None] * jnp.exp(1j * t)),
        lambda rng, shape: (draw(rng, shape), draw(rng, 3)),
        primitives=(jaxops.polar_p,),
        whole=(1,),
        variant=True,
    ),
    Case(
        "exp",
        jaxops.exp,
        np.exp,
        jnp.exp,
        lambda rng, shape: (draw(rng, shape),),
        primitives=(jaxops.exp_p,),
        vary=ELEMENTWISE | Vary.COMPLEX,
    ),
    Case(
        "exp_count",
        exp_with_count,
        functools.partial(first_of_last_axis, exp=np.exp, where=np.where),
        functools.partial(first_of_last_axis, exp=jnp.exp, where=jnp.where),
        lambda rng, shape: (draw(rng, (*shape, 3)), draw(rng, (*shape, 3))),
        primitives=(jaxops.exp_p,),
        vary=Vary.HALF | Vary.COMPLEX,
        one_dtype=True,
        variant=True,
    ),
    Case(
        "neg",
        jaxops.neg,
        np.negative,
        jnp.negative,
        lambda rng, shape: (draw(rng, shape),),
        primitives=(jaxops.neg_p,),
        vary=ELEMENTWISE | Vary.COMPLEX,
    ),
    Case(
        "phasor",
        jaxops.phasor,
        lambda x, f: np.exp(2j * np.pi * x * f),
        in_float32(lambda x, f: jnp.exp(2j * np.pi * x * f)),
        lambda rng, shape: (draw(rng, shape), np.asarray(draw(rng, shape) / 4)),
        primitives=(jaxops.phasor_p,),
        route=None,
        vary=ELEMENTWISE,
    ),
    Case(
        "phasor_split",
        lambda n, x: jaxops.phasor(n, FREQUENCY) * jaxops.phasor(jaxops.split(FREQUENCY), x),
        lambda n, x: np.exp(2j * np.pi * FREQUENCY * n) * np.exp(2j * np.pi * FREQUENCY * x),
        in_float32(lambda n, x: jnp.exp(2j * np.pi * FREQUENCY * (n + x))),
        lambda rng, shape: (indices(rng, shape, 10**6), draw(rng, shape)),
        primitives=(jaxops.phasor_p,),
        route=None,
        vary=Vary.BROADCAST | Vary.HALF,
        float64_tolerance=1e-9,  # A split keeps 48 bits.
        variant=True,
    ),
    Case(
        "to_polar",
        jaxops.to_polar,
        lambda z: (np.abs(z), np.angle(z)),
        lambda z: (jnp.abs(z), jnp.angle(z)),
        lambda rng, shape: (off_the_cut(rng, shape),),
        primitives=(jaxops.to_polar_p,),
        route=None,
        vary=ELEMENTWISE,
    ),
    Case(
        "abs2",
        jaxops.abs2,
        lambda z: np.abs(z) ** 2,
        lambda z: jnp.abs(z) ** 2,
        lambda rng, shape: (off_the_cut(rng, shape),),
        route=None,
        vary=ELEMENTWISE,
        variant=True,
    ),
]
