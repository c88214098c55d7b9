"""Non-uniform FFTs, and a reconstruction that is built on them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.bench import nufft_peers
from jaxops.bench.data import distance, host, picked, uniform
from jaxops.bench.nufft_peers import EPS, Pair, in_jit
from jaxops.bench.workload import Cases, Workload, on_cpu

_SPOKE = 512


class _Problem(NamedTuple):
    """The modes on an accelerator and on a CPU, which gets a quarter of the points."""

    modes: tuple[int, ...]
    modes_on_cpu: tuple[int, ...]
    samples: int
    is_radial: bool = False
    coils: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.modes_on_cpu if on_cpu() else self.modes

    def points(self) -> list[Array]:
        """Uniform ones, or those on random spokes through the centre."""
        count, rank, rng = (
            self.samples // (4 if on_cpu() else 1),
            len(self.shape),
            np.random.default_rng(0),
        )
        if not self.is_radial:
            return [uniform(2 + axis, (count,), np.pi) for axis in range(rank)]
        directions = rng.normal(size=(rank, count // _SPOKE, 1))
        directions /= np.linalg.norm(directions, axis=0)
        spokes = directions * np.linspace(-np.pi, np.pi, _SPOKE, endpoint=False)
        return [jnp.asarray(x.ravel(), np.float32) for x in spokes]


_PROBLEMS = {
    "mri-2d": _Problem((320, 320), (160, 160), 2**18, True, (16,)),
    "radio": _Problem((2048, 2048), (1024, 1024), 2**22),
    "mri-3d": _Problem((192,) * 3, (120,) * 3, 2**22, True),
    "ewald": _Problem((64,) * 3, (40,) * 3, 2**17),
    "time-series": _Problem((2**20,), (2**18,), 2**22),
}


def _complex(shape: tuple) -> Array:
    return lax.complex(uniform(0, shape, 1), uniform(1, shape, 1))


def _ours(implementation: Any) -> Pair:
    options = {"eps": EPS, "implementation": implementation}
    return Pair(*(functools.partial(f, **options) for f in (jaxops.nufft1, jaxops.nufft2)))


def _some_modes(shape: tuple, source: Array, points: list[Array]) -> tuple[np.ndarray, np.ndarray]:
    """The flat places of a few modes, and their direct sums."""
    places, x = np.random.default_rng(0).choice(math.prod(shape), 32), host(jnp.stack(points))
    modes = np.transpose(np.unravel_index(places, shape)) - np.array(shape) // 2
    strengths = host(source)
    return places, np.stack([strengths @ np.exp(1j * (k @ x)) for k in modes], -1)


def _some_points(shape: tuple, source: Array, points: list[Array]) -> tuple[np.ndarray, np.ndarray]:
    """The places of a few points, and their direct sums."""
    places, sums = np.random.default_rng(0).choice(points[0].size, 32), host(source)[..., None]
    for size, x in reversed(list(zip(shape, points))):
        waves = np.exp(-1j * np.outer(np.arange(size) - size // 2, picked(x, places)))
        sums = sums[..., 0] @ waves if sums.shape[-1] == 1 else (sums * waves).sum(-2)
    return places, sums


def _transform(kind: int, problem: _Problem) -> Workload:
    shape, points = problem.shape, problem.points()
    source = _complex((*problem.coils, *((points[0].size,) if kind == 1 else shape)))
    places, expected = (_some_modes if kind == 1 else _some_points)(shape, source, points)
    operands = source, *points

    def of(pair: Pair, *operands: Array) -> Array:
        return pair.nufft1(shape, *operands) if kind == 1 else pair.nufft2(*operands)

    def error(result: Any) -> float:
        return distance(picked(jnp.reshape(result, (*problem.coils, -1)), places, -1), expected)

    libraries = {
        name: functools.partial(in_jit, functools.partial(of, pair), operands)
        for name, pair in nufft_peers.jax_libraries().items()
    } | {
        name: functools.partial(contender, kind, shape, *operands)
        for name, contender in nufft_peers.native_libraries().items()
    }
    return Workload(
        operands,
        lambda implementation, *xs: of(_ours(implementation), *xs),
        {},
        {},
        error,
        tolerance=2 * EPS,
        traffic=None,
        repeatable=kind == 1,
        libraries=libraries,
    )


def _reconstruct(pair: Pair, coils: Array, samples: Array, *points: Array) -> Array:
    """Ten steps of conjugate gradients on the damped normal equations of a multi-coil scan."""
    damping = samples.size / 4

    def adjoint(samples: Array) -> Array:
        return (coils.conj() * pair.nufft1(coils.shape[1:], samples, *points)).sum(0)

    def step(state: tuple, _: None) -> tuple[tuple, None]:
        image, residual, direction = state
        change = adjoint(pair.nufft2(coils * direction, *points)) + damping * direction
        power = jnp.vdot(residual, residual).real
        length = power / jnp.vdot(direction, change).real
        residual -= length * change
        turned = residual + jnp.vdot(residual, residual).real / power * direction
        return (image + length * direction, residual, turned), None

    first = adjoint(samples)
    return lax.scan(step, (jnp.zeros_like(first), first, first), length=10)[0][0]


def _trajectory_gradient(pair: Pair, coils: Array, samples: Array, *points: Array) -> Array:
    def loss(points: tuple[Array, ...]) -> Array:
        return jaxops.abs2(_reconstruct(pair, coils, samples, *points)).sum()

    return jnp.stack(jax.grad(loss)(points))


def _reconstruction(function: Any) -> Workload:
    """Its errors are measured against the same steps in complex128."""
    problem = _PROBLEMS["mri-2d"]
    points = problem.points()
    operands = _complex((8, *problem.shape)), _complex((8, points[0].size)), *points
    exact = Pair(*(functools.partial(f, eps=1e-10) for f in (jaxops.nufft1, jaxops.nufft2)))
    with jax.enable_x64():
        expected = host(jax.jit(functools.partial(function, exact))(*map(host, operands)))
    return Workload(
        operands,
        lambda implementation, *xs: function(_ours(implementation), *xs),
        {},
        {},
        lambda result: distance(result, expected),
        tolerance=100 * EPS,
        traffic=None,
        repeatable=True,
        libraries={
            name: functools.partial(in_jit, functools.partial(function, pair), operands)
            for name, pair in nufft_peers.jax_libraries().items()
        },
    )


CASES: Cases = {
    **{
        f"nufft/type{kind}/{name}": functools.partial(_transform, kind, problem)
        for kind in (1, 2)
        for name, problem in _PROBLEMS.items()
    },
    "nufft/reconstruction/forward": functools.partial(_reconstruction, _reconstruct),
    "nufft/reconstruction/gradient": functools.partial(_reconstruction, _trajectory_gradient),
}
