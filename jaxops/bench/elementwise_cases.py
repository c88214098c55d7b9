"""exp, neg and the phase tools."""

import functools
from typing import Any

import jax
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
    torch_forward,
)


def _unary(name: str, oracle: Any, dtype: str, alone: bool = True) -> Workload:
    x = uniform(0, elements(), 10, dtype)
    return Workload(
        (x,),
        lambda implementation, x: getattr(jaxops, name)(x, implementation=implementation),
        {name: getattr(lax, name)},
        {name: torch_forward(lambda torch, x: getattr(torch, name)(x))},
        lambda y: relative_error(sample(y), oracle(sample(x))),
        tolerance=float(jnp.finfo(dtype).eps) if name == "exp" else 0,
        traffic=2 * x.nbytes,
        alone=name if alone else None,
    )


def _softmax() -> Workload:
    def softmax(exp: Any, x: Any) -> Any:
        weights = exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    x = uniform(0, (elements() // 4096, 4096), 4, "bfloat16")
    return Workload(
        (x,),
        lambda route, x: softmax(functools.partial(jaxops.exp, implementation=route), x),
        {"exp": functools.partial(softmax, jnp.exp)},
        {},
        lambda y: relative_error(host(y[-16:]), softmax(np.exp, host(x[-16:]))),
        tolerance=2**-6,
        traffic=None,
    )


def _phasor(x: Any, freq: np.ndarray, expected: np.ndarray) -> Workload:
    pair = jaxops.split(freq)
    return Workload(
        (x, pair),
        lambda _, x, pair: jaxops.phasor(x, pair),
        {
            "exp(2j*pi*x*freq)": lambda x, pair: jnp.exp(
                2j * np.pi * jax.tree.leaves(x)[0] * pair.high
            )
        },
        {},
        lambda z: relative_error(host(z[-len(expected) :]), expected),
        tolerance=1e-6,
        traffic=None,
        routed=False,
    )


def _phasor_rotary(length: int) -> Workload:
    positions = np.arange(elements() // 64, dtype=np.int32)[:, None] % length
    freq = 500000 ** (-np.arange(64) / 64) / (2 * np.pi)
    return _phasor(jnp.asarray(positions), freq, np.exp(2j * np.pi * positions[-1024:] * freq))


def _phasor_optics() -> Workload:
    freq = 1 / 532e-9 - np.linspace(0, 2000, elements())
    return _phasor(jaxops.split(0.85), freq, np.exp(2j * np.pi * 0.85 * freq[-(2**16) :]))


def _plain_to_polar(z: Any) -> Any:
    return jnp.abs(z), jnp.angle(z)


def _complex() -> Any:
    return lax.complex(uniform(0, elements(), 2), uniform(1, elements(), 2))


def _to_polar() -> Workload:
    z = _complex()
    return Workload(
        (z,),
        lambda _, z: jaxops.to_polar(z),
        {"abs, angle": _plain_to_polar},
        {"abs, angle": torch_forward(lambda torch, z: (z.abs(), z.angle()))},
        lambda ys: relative_error(list(map(sample, ys)), [np.abs(sample(z)), np.angle(sample(z))]),
        tolerance=2e-7,
        traffic=2 * z.nbytes,
        routed=False,
    )


def _to_polar_backward() -> Workload:
    z, cts = _complex(), (uniform(2, elements(), 1), uniform(3, elements(), 1))
    expected = (sample(cts[0]) * np.abs(sample(z)) - 1j * sample(cts[1])) / sample(z)
    return Workload(
        (z, cts),
        lambda _, *operands: backward(jaxops.to_polar, 1)(*operands),
        {"abs, angle": backward(_plain_to_polar, 1)},
        {},
        lambda grads: relative_error(sample(grads[0]), expected),
        tolerance=1e-6,
        traffic=3 * z.nbytes,
        routed=False,
    )


def _abs2() -> Workload:
    z = _complex()
    return Workload(
        (z,),
        lambda _, z: jaxops.abs2(z),
        {"abs(z)**2": lambda z: jnp.abs(z) ** 2},
        {"abs(z)**2": torch_forward(lambda torch, z: z.abs() ** 2)},
        lambda y: relative_error(sample(y), np.abs(sample(z)) ** 2),
        tolerance=2e-7,
        traffic=12 * z.size,
        routed=False,
    )


CASES: Cases = {
    **{
        f"{name}/{dtype}": functools.partial(_unary, name, oracle, dtype)
        for name, oracle in (("exp", np.exp), ("neg", np.negative))
        for dtype in ("float32", "float16", "bfloat16")
    },
    "exp/inside/nothing": functools.partial(_unary, "exp", np.exp, "float16", alone=False),
    "exp/inside/softmax": _softmax,
    "phasor/rotary/short": functools.partial(_phasor_rotary, 64),
    "phasor/rotary/long": functools.partial(_phasor_rotary, 2**20),
    "phasor/optics": _phasor_optics,
    "to_polar/forward": _to_polar,
    "to_polar/backward": _to_polar_backward,
    "abs2": _abs2,
}
