"""A bank of oscillators, whose phases are running sums of their frequencies."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.bench.data import between, few, relative_error, uniform
from jaxops.bench.workload import Cases, Workload, backward, elements, torch_backward, torch_forward

_RATE = 48000
_RADIANS = 2 * np.pi / _RATE


def _ours(f: Array) -> Array:
    return jaxops.phasor(jaxops.split(f).cumsum(-1), 1 / _RATE)


def _on_the_circle(angle: Array) -> Array:
    return lax.complex(jnp.cos(angle), jnp.sin(angle))


def _torch_in_float64(torch: Any, f: Any) -> Any:
    cycles = (f.cumsum(-1, dtype=torch.float64) / _RATE).frac()
    return torch.exp(2j * np.pi * cycles.float())


# Only the form in float64 keeps the phase.
_JAX_FORMS = {
    "exp(1j*cumsum)": lambda f: jnp.exp(1j * _RADIANS * f.cumsum(-1)),
    "complex(cos, sin)": lambda f: _on_the_circle(_RADIANS * f.cumsum(-1)),
}
_TORCH_FORMS = {
    "exp(1j*cumsum)": lambda torch, f: torch.exp(1j * _RADIANS * f.cumsum(-1)),
    "cumsum in float64": _torch_in_float64,
}


def _problem() -> tuple[Array, np.ndarray]:
    """The frequencies of 64 oscillators, and the exact tones of a `few` of them."""
    f = between(0, (64, elements() // 64), 200, 800)
    return f, np.exp(1j * _RADIANS * (few(f, 0).cumsum(-1) % _RATE))


def _forward() -> Workload:
    f, tones = _problem()
    return Workload(
        (f,),
        lambda _, f: _ours(f),
        _JAX_FORMS,
        {name: torch_forward(form) for name, form in _TORCH_FORMS.items()},
        lambda z: relative_error(few(z, 0), tones),
        tolerance=1e-6,
        traffic=12 * f.size,
        routed=False,
    )


def _backward() -> Workload:
    f, tones = _problem()
    ct = lax.complex(uniform(1, f.shape, 1), uniform(2, f.shape, 1))
    expected = (-_RADIANS * (few(ct, 0) * tones).imag)[:, ::-1].cumsum(-1)[:, ::-1]
    return Workload(
        (f, ct),
        lambda _, f, ct: backward(_ours, 1)(f, ct),
        {name: backward(form, 1) for name, form in _JAX_FORMS.items()},
        {name: torch_backward(form, 1) for name, form in _TORCH_FORMS.items()},
        lambda gradients: relative_error(few(gradients[0], 0), expected),
        tolerance=1e-5,
        traffic=16 * f.size,
        routed=False,
    )


CASES: Cases = {"oscillator/forward": _forward, "oscillator/backward": _backward}
