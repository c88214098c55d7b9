"""Reading a grid between its samples, and the gradient of that in the grid and the points."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates

import jaxops
from jaxops.bench.data import between, relative_error, sample, uniform
from jaxops.bench.timing import run
from jaxops.bench.workload import Cases, Workload, on_cpu


def _map_coordinates(grid: Array, points: Array) -> Array:
    def of_channel(channel: Array) -> Array:
        return map_coordinates(channel, list(jnp.moveaxis(points, -1, 0)), order=1)

    has_channels = grid.ndim > points.shape[-1]
    return jax.vmap(of_channel, -1, -1)(grid) if has_channels else of_channel(grid)


def _catmull_rom(image: Array, points: Array) -> Array:
    """JAX has no cubic order, so this is the sum over 16 gathers that one would write."""
    corner, total = jnp.floor(points).astype(np.int32), jnp.zeros(())
    for step in itertools.product(range(-1, 3), repeat=2):
        cell = corner + np.array(step, np.int32)
        d = abs(points - cell)
        weights = jnp.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
        pixels = image.at[cell[..., 0], cell[..., 1]]
        read = pixels.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        total += weights[..., :1] * weights[..., 1:] * read
    return total


def _grid_sample(kernel: str, is_gradient: bool, torch: Any, grid: Any, points: Any) -> Any:
    """The operands are brought to torch's layout and units beforehand."""
    rank = points.shape[-1]
    planes = grid.reshape(*grid.shape[:rank], -1).movedim(-1, 0)[None].contiguous()
    sides = points.new_tensor(grid.shape[:rank])
    units = (2 * points / (sides - 1) - 1).flip(-1)
    units = units.reshape(1, *[1] * (rank + 1 - points.ndim), *points.shape).contiguous()
    mode, leaves = "bicubic" if kernel == "cubic" else "bilinear", (planes, units)
    read = functools.partial(torch.nn.functional.grid_sample, *leaves, mode, align_corners=True)
    if not is_gradient:
        return read
    for leaf in leaves:
        leaf.requires_grad_()
    return lambda: torch.autograd.grad(read().square().sum(), leaves)


def _near_own_cells(noise: Array) -> Array:
    return jnp.stack(jnp.indices(noise.shape[:-1], np.float32), -1) + noise


def _operands(layout: str) -> tuple[Array, Array]:
    """On a CPU each side is a quarter as long."""
    side = {"warp": 2048, "registration": 192, "particles": 256}[layout] // (4 if on_cpu() else 1)
    shape = (side, side) if layout == "warp" else (side, side, side)
    grid = uniform(0, (*shape, 3) if layout == "warp" else shape, 1)
    if layout == "particles":
        return grid, between(1, (side**3, 3), 0, side - 1)
    return grid, run(_near_own_cells, uniform(1, (*shape, len(shape)), 1.5))


def _gradient(read: Callable[..., Array], grid: Array, points: Array) -> Any:
    return jax.grad(lambda *xs: jnp.square(read(*xs)).sum(), (0, 1))(grid, points)


def _error(actual: Any, expected: Any) -> float:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected))
    return max(relative_error(sample(a), sample(b)) for a, b in pairs)


def _case(layout: str, kernel: Any, is_gradient: bool, deterministic: bool = True) -> Workload:
    def formed(read: Callable[..., Array]) -> Callable[..., Any]:
        return functools.partial(_gradient, read) if is_gradient else read

    def ours(implementation: Any, grid: Array, points: Array) -> Any:
        options = {"deterministic": deterministic, "implementation": implementation}
        return formed(functools.partial(jaxops.interpolate, kernel=kernel, **options))(grid, points)

    name, plain = (
        ("gathers", _catmull_rom) if kernel == "cubic" else ("map_coordinates", _map_coordinates)
    )
    return Workload(
        _operands(layout),
        ours,
        {name: formed(plain)},
        {"grid_sample": functools.partial(_grid_sample, kernel, is_gradient)},
        _error,
        tolerance=1e-5,
        traffic=None,
        reference=name,
        repeatable=is_gradient and deterministic,
    )


_LAYOUTS = {
    "warp": ("warp", "linear"),
    "warp-cubic": ("warp", "cubic"),
    "registration": ("registration", "linear"),
    "particles": ("particles", "linear"),
}
_PASSES = {"forward": (False,), "gradient": (True,), "gradient-any-order": (True, False)}

CASES: Cases = {
    f"interpolate/{direction}/{name}": functools.partial(_case, *layout, *options)
    for direction, options in _PASSES.items()
    for name, layout in _LAYOUTS.items()
}
