"""Interpolation and spreading in lax ops. They take one tap at a time, which bounds memory."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Target
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Resolver
from jaxops._math.lattice import Lattice, Order, Place, filled
from jaxops._math.stencils import evaluate
from jaxops._sums.choice import choose
from jaxops._sums.problem import Operands, Problem

_UNROLLED = 8
"""Up to this many taps, the loop of gathers is unrolled, so that they fuse."""


def _loop(count: Any, step: Callable[[Any, Any], Any], carry: Any) -> Any:
    return lax.fori_loop(np.int32(0), jnp.asarray(count, np.int32), step, carry)


def _locate(target: Target, lattice: Lattice, parts: Sequence[Array], dtype: Any) -> list[Place]:
    coordinates = ([part[..., axis] for part in parts] for axis in range(lattice.rank))
    return lattice.locate(coordinates, np.finfo(dtype).dtype, _loop, target.pin)


def _tap(
    lattice: Lattice, places: Sequence[Place], orders: Sequence[Order], number: Any
) -> tuple[Array, Any, list[Array]]:
    """One tap of each point: its flat cell index, whether it is in bounds, and its weights."""
    cell, counts, factors = jnp.int32(0), jnp.bool_(True), []
    for axis, (last, fraction) in enumerate(places):
        tap = number // lattice.taps ** (lattice.rank - 1 - axis) % lattice.taps
        index, is_inside = lattice.cell(axis, last, tap)
        cell = cell * jnp.asarray(lattice.shape[axis], np.int32) + index
        counts = counts if is_inside is None else counts & is_inside
        tables = (lattice.stencil.table(order[axis], fraction.dtype).T for order in orders)
        rows = (x[tap] if isinstance(tap, int) else jnp.asarray(x)[tap] for x in tables)
        factors.append([evaluate(row, fraction)[..., None] for row in rows])
    return cell, counts, [functools.reduce(operator.mul, own) for own in zip(*factors)]


def _scaled(weight: Array, x: Array) -> Array:
    """A complex product would mix the parts of an infinite `x`, and take twice as long."""
    return lax.complex(weight * x.real, weight * x.imag) if x.dtype.kind == "c" else weight * x


def _over_taps(lattice: Lattice, unrolled: int, add: Callable[[Any, Any], Any], zeros: Any) -> Any:
    """Runs ``sums = add(tap, sums)`` for every tap. A large 3-D stencil is summed by planes."""
    count = lattice.taps**lattice.rank
    if count <= unrolled:
        return functools.reduce(lambda sums, tap: add(tap, sums), range(count), zeros)
    if count <= 64 or lattice.rank < 3:
        return _loop(count, add, zeros)

    def add_plane(plane: Array, sums: Any) -> Any:
        own = _loop(lattice.taps**2, lambda k, own: add(plane * lattice.taps**2 + k, own), zeros)
        return list(map(operator.add, sums, own))

    return _loop(lattice.taps, add_plane, zeros)


def interpolate(
    target: Target,
    lattice: Lattice,
    orders: Sequence[Order],
    grid: Array,
    parts: Sequence[Array],
    fill: Array | None,
    dtype: np.dtype,
) -> list[Array]:
    """The values for each order. A grid with no cells stands for one of zeros."""
    working, (batch, count, _) = working_dtype(grid.dtype), parts[0].shape
    places, table = _locate(target, lattice, parts, working), lax.collapse(grid, 1, -1)
    numbers = lax.GatherDimensionNumbers((2,), (1,), (1,), (0,), (0,))

    def add(tap: Any, sums: list[Array]) -> list[Array]:
        cell, counts, weights = _tap(lattice, places, orders, tap)
        sizes = 1, 1, table.shape[-1]
        rows = lax.gather(table, cell[..., None], numbers, sizes, mode="promise_in_bounds")
        rows = jnp.where(counts[..., None], rows.astype(working), 0)
        return [total + _scaled(weight, rows) for total, weight in zip(sums, weights)]

    zeros = [jnp.zeros((batch, count, grid.shape[-1]), working)] * len(orders)
    sums = zeros if 0 in grid.shape else _over_taps(lattice, _UNROLLED, add, zeros)
    if fill is not None:
        outside = lattice.beyond_edges(places, orders)
        sums = [filled(x, outside[k][..., None], fill[:, None]) for x, k in zip(sums, orders)]
    return [x.astype(dtype) for x in sums]


def spread(
    target: Target,
    lattice: Lattice,
    order: Order,
    values: Array,
    parts: Sequence[Array],
    deterministic: bool,
) -> Array:
    """The grids, in float32 or wider."""
    working, (batch, _, channels) = working_dtype(values.dtype), values.shape
    places = _locate(target, lattice, parts, working)

    def add(tap: Any, sums: list[Array]) -> list[Array]:
        cell, counts, [weight] = _tap(lattice, places, [order], tap)
        terms = _scaled(weight, values.astype(working))
        cell = jnp.where(counts, cell, jnp.asarray(lattice.cells, np.int32))
        fields = {"dtype": working, "has_base": True, "deterministic": deterministic}
        problem = Problem.of_updates(
            terms, cell, 1, 1, reduction="sum", resolve=Resolver(lattice.cells), **fields
        )
        operands = Operands(terms, None, cell, base=sums[0])
        return [choose(problem, target, "xla").run(target, problem, operands)[0].reshape(shape)]

    shape = batch, lattice.cells, channels
    [table] = _over_taps(lattice, 1, add, [jnp.zeros(shape, working)])
    return table.reshape(batch, *lattice.shape, channels)
