"""polar alone, and inside larger functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from jaxops.bench.data import host, relative_error, sample, uniform
from jaxops.bench.workload import (
    Cases,
    Workload,
    backward,
    elements,
    on_cpu,
    torch_backward,
    torch_forward,
)

JAX_FORMS = {
    "r*exp(1j*t)": lambda r, t: r * jnp.exp(1j * t),
    "complex(r*cos, r*sin)": lambda r, t: lax.complex(r * jnp.cos(t), r * jnp.sin(t)),
}
_TORCH_FORMS = {
    "polar": lambda torch, r, t: torch.polar(r, t),
    "complex(r*cos, r*sin)": lambda torch, r, t: torch.complex(r * t.cos(), r * t.sin()),
}


def _ours(implementation: str) -> Callable[..., Any]:
    return functools.partial(jaxops.polar, implementation=implementation)  # type: ignore[arg-type]


def _oracle(r: Any, t: Any) -> Any:
    return r * np.exp(1j * t)


def _forward(limit: float, alone: bool = False) -> Workload:
    r, t = uniform(0, elements(), 2), uniform(1, elements(), limit)
    return Workload(
        (r, t),
        lambda implementation, r, t: _ours(implementation)(r, t),
        JAX_FORMS,
        {name: torch_forward(form) for name, form in _TORCH_FORMS.items()},
        lambda z: relative_error(sample(z), _oracle(sample(r), sample(t))),
        tolerance=2e-7,
        traffic=16 * r.size,
        alone="polar" if alone else None,
    )


def _backward(limit: float) -> Workload:
    r, t = uniform(0, elements(), 2), uniform(1, elements(), limit)
    ct = lax.complex(uniform(2, elements(), 1), uniform(3, elements(), 1))
    turned = _oracle(sample(ct), sample(t))
    return Workload(
        (r, t, ct),
        lambda implementation, *operands: backward(_ours(implementation), 2)(*operands),
        {name: backward(form, 2) for name, form in JAX_FORMS.items()},
        {name: torch_backward(form, 2) for name, form in _TORCH_FORMS.items()},
        lambda grads: relative_error(
            list(map(sample, grads)), [turned.real, -sample(r) * turned.imag]
        ),
        tolerance=4e-7,
        traffic=24 * r.size,
    )


def _inside(
    function: Callable[..., Any], operands: tuple, error: Callable[[Any], float], tolerance: float
) -> Workload:
    """`function` takes a polar, and then the operands."""
    return Workload(
        operands,
        lambda implementation, *operands: function(_ours(implementation), *operands),
        {name: functools.partial(function, form) for name, form in JAX_FORMS.items()},
        {},
        error,
        tolerance,
        traffic=None,
    )


def _rotary() -> Workload:
    def rotate(polar: Any, q: Any, positions: Any, frequencies: Any, xp: Any = jnp) -> Any:
        turn = polar(1.0, (positions[:, None] * frequencies).astype(q.dtype))[:, None]
        a, b = q[..., :64], q[..., 64:]
        return xp.concatenate([a * turn.real - b * turn.imag, a * turn.imag + b * turn.real], -1)

    length = 512 if on_cpu() else 4096
    q = uniform(0, (elements() // (length * 32 * 64), length, 32, 128), 1)
    positions = np.arange(length, dtype=np.float32)
    frequencies = (10000 ** (-np.arange(64) / 64)).astype(np.float32)
    expected = rotate(_oracle, host(q[-1]), positions, frequencies, np)
    operands = q, jnp.asarray(positions), jnp.asarray(frequencies)
    return _inside(rotate, operands, lambda y: relative_error(host(y[-1]), expected), 4e-7)


def _before_fft() -> Workload:
    shape = elements() // 2**20, 1024, 1024
    r, t = uniform(0, shape, 2), uniform(1, shape, 100)
    expected = np.fft.fft2(_oracle(host(r[-1]), host(t[-1])))
    return _inside(
        lambda polar, r, t: jnp.fft.fft2(polar(r, t)),
        (r, t),
        lambda y: relative_error(host(y[-1]), expected),
        tolerance=2e-6,
    )


def _under_sum() -> Workload:
    shape = elements() // 2**16, 2**16
    r, t = uniform(0, shape, 2), uniform(1, shape, 100)
    expected = _oracle(host(r[-16:]), host(t[-16:])).sum(-1)
    return _inside(
        lambda polar, r, t: polar(r, t).sum(-1),
        (r, t),
        lambda y: relative_error(host(y[-16:]), expected),
        tolerance=1e-5,
    )


def _chain() -> Workload:
    def chain(polar: Any, r: Any, t: Any) -> Any:
        for _ in range(11):
            z = polar(r, t)
            r, t = 1 + z.real / 8, t + z.imag / 8
        return polar(r, t)

    r, t = uniform(0, elements(), 2), uniform(1, elements(), 100)
    expected = chain(_oracle, sample(r), sample(t))
    # Each step rounds an angle near 100 to float32, and later steps magnify that.
    return _inside(chain, (r, t), lambda z: relative_error(sample(z), expected), tolerance=2e-4)


def _eager() -> Workload:
    r, t = uniform(0, 8, 2), uniform(1, 8, 100)
    return Workload(
        (r, t),
        lambda implementation, r, t: jaxops.polar(r, t, implementation=implementation),
        {"multiply": lambda r, t: jnp.multiply(r, t)},
        {},
        lambda z: relative_error(host(z), _oracle(host(r), host(t))),
        tolerance=2e-7,
        traffic=None,
        eager=True,
    )


CASES: Cases = {
    "polar/forward/100": functools.partial(_forward, 100),
    "polar/forward/1e7": functools.partial(_forward, 1e7),
    "polar/plan": functools.partial(_forward, 100, alone=True),
    "polar/backward/100": functools.partial(_backward, 100),
    "polar/backward/1e7": functools.partial(_backward, 1e7),
    "polar/inside/rotary": _rotary,
    "polar/inside/fft": _before_fft,
    "polar/inside/sum": _under_sum,
    "polar/inside/chain": _chain,
    "polar/eager": _eager,
}
