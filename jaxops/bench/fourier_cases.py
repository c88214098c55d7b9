"""Fourier sums in three dimensions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.bench.data import distance, host, uniform
from jaxops.bench.workload import Cases, Workload, on_cpu, torch_forward


def _whole(c: Array, x: Array, freq: Array) -> Array:
    angles = jnp.matmul(x, 2 * np.pi * freq.T, precision="highest")
    return jnp.matmul(c, jnp.exp(1j * angles), precision="highest")


def _in_reals(c: Array, x: Array, freq: Array) -> Array:
    """Two real matrices, which are quicker on a CPU than a complex one."""
    angles = jnp.matmul(x, 2 * np.pi * freq.T, precision="highest")
    rows = jnp.concatenate([c.real, c.imag])
    (real_cos, imag_cos), (real_sin, imag_sin) = (
        jnp.split(jnp.matmul(rows, wave(angles), precision="highest"), 2)
        for wave in (jnp.cos, jnp.sin)
    )
    return lax.complex(real_cos - imag_sin, real_sin + imag_cos)


def _blocked(form: Callable[..., Array], c: Array, x: Array, freq: Array) -> Array:
    """`form` on a block of frequencies at a time. A gradient computes each block again."""
    size = min(len(freq), max(1, (2**18 if on_cpu() else 2**28) // len(x)))
    sums = lax.map(jax.checkpoint(functools.partial(form, c, x)), freq.reshape(-1, size, 3))
    return sums.swapaxes(0, 1).reshape(len(c), -1)


_JAX_FORMS = {
    "blocks of c@exp": functools.partial(_blocked, _whole),
    "blocks of cos and sin": functools.partial(_blocked, _in_reals),
}


def _in_torch(torch: Any, c: Any, x: Any, freq: Any) -> Any:
    blocks = freq.split(max(1, (2**18 if on_cpu() else 2**28) // len(x)))
    one = x.new_ones(())
    return torch.cat([c @ torch.polar(one, x @ (2 * np.pi * block.T)) for block in blocks], 1)


def _operands(channels: int, skew: int, cycles: float, size: int = 0) -> tuple[Array, Array, Array]:
    """The points outnumber the frequencies by ``4**skew``."""
    size = size or (2**12 if on_cpu() else 2**16)
    points, frequencies = int(size * 2.0**skew), int(size * 2.0**-skew)
    c = lax.complex(*(uniform(seed, (channels, points), 1) for seed in (0, 1)))
    return c, uniform(2, (points, 3), 1), uniform(3, (frequencies, 3), cycles)


def _waves(x: np.ndarray, freq: np.ndarray) -> np.ndarray:
    """A product of two float32 numbers is exact in float64, so each loses its whole turns."""
    return np.exp(2j * np.pi * sum(np.outer(a, b) % 1 for a, b in zip(x.T, freq.T)))


def _ours(implementation: Any, c: Array, x: Array, freq: Array) -> Array:
    return jaxops.phasor_sum(c, x, freq, implementation=implementation)


def _forward(
    channels: int = 1, skew: int = 0, cycles: float = 100, split: bool = False, size: int = 0
) -> Workload:
    c, x, freq = _operands(channels, skew, cycles, size)
    some = slice(max(4, 2**20 // len(x)))
    expected = host(c) @ _waves(host(x), host(freq)[some])

    def of_splits(implementation: Any, c: Array, *factors: Array) -> Array:
        # The barrier hides that the low parts are zero.
        return _ours(
            implementation, c, *lax.optimization_barrier(tuple(map(jaxops.split, factors)))
        )

    return Workload(
        (c, x, freq),
        of_splits if split else _ours,
        _JAX_FORMS,
        {"blocks of c@polar": torch_forward(_in_torch)},
        lambda sums: distance(host(sums)[:, some], expected),
        tolerance=2e-6,
        traffic=None,
    )


def _gradient() -> Workload:
    """Of the squared norm, in `c` and `freq`."""
    c, x, freq = _operands(1, 0, 100)

    def gradient(form: Callable[..., Array], *operands: Array) -> Any:
        return jax.grad(lambda *xs: jaxops.abs2(form(*xs)).sum(), (0, 2))(*operands)

    waves = _waves(host(x), host(freq)[:64])
    moments = (host(c) * host(x).T) @ waves
    expected = 2 * (np.conj(host(c) @ waves) * 2j * np.pi * moments).real.T
    return Workload(
        (c, x, freq),
        lambda implementation, *xs: gradient(functools.partial(_ours, implementation), *xs),
        {name: functools.partial(gradient, form) for name, form in _JAX_FORMS.items()},
        {},
        lambda gradients: distance(host(gradients[1])[:64], expected),
        tolerance=2e-6,
        traffic=None,
    )


CASES: Cases = {
    "phasor_sum/forward/100": _forward,
    "phasor_sum/forward/1e6": functools.partial(_forward, cycles=1e6),
    "phasor_sum/forward/1e9": functools.partial(_forward, cycles=1e9),
    "phasor_sum/forward/split": functools.partial(_forward, split=True),
    "phasor_sum/forward/channels": functools.partial(_forward, channels=16),
    "phasor_sum/forward/few-outputs": functools.partial(_forward, skew=9),
    "phasor_sum/forward/one-output": functools.partial(_forward, skew=11, size=2**11),
    "phasor_sum/forward/few-points": functools.partial(_forward, skew=-9),
    "phasor_sum/forward/small": functools.partial(_forward, size=2**10),
    "phasor_sum/gradient": _gradient,
}
