"""CPU interpolation for very few taps and channels, which is vectorised across points."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor
from jaxops._kernels.cpu.points import BLOCK, Points, counted_loop
from jaxops._kernels.cpu.tasks.program import Buffer, Phase, divide, each, in_vectors, local, shares
from jaxops._kernels.taps import Axis, Walk, weights_of
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order, Place, filled

_POINTS = 8


def kernel(
    _: Processor,
    share: int,
    lattice: Lattice,
    orders: tuple[Order, ...],
    operands: Any,
    *results: Buffer,
) -> list[Phase]:
    grid, parts, fill = operands
    (batch, count), width, working = parts[0].shape[:2], grid.shape[-1], working_dtype(grid.dtype)
    word = np.dtype(np.int32 if grid.size < 2**31 else np.int64).type

    def gathered(buffer: Buffer, offsets: Array) -> list[Array]:
        """A vector for each channel."""
        rows = [buffer.load(offsets[k].astype(np.int64), width) for k in range(_POINTS)]
        table = lax.concatenate(rows, 0).astype(working).reshape(_POINTS, width)
        return [table[:, channel] for channel in range(width)]

    def values_of(first: Array, places: list[Place]) -> list[Array]:
        numbers = jnp.minimum(
            first.astype(word) + np.arange(_POINTS, dtype=word), batch * count - 1
        )
        member = divide(numbers, count)[0] if batch > 1 else numbers * 0
        axes = [
            Axis.of(
                lattice,
                k,
                x.last,
                word(lattice.stride(k) * width),
                weights_of(lattice, k, x, orders),
            )
            for k, x in enumerate(places)
        ]
        load, zeros = functools.partial(gathered, grid), [np.zeros(_POINTS, working)] * width
        sums = Walk(counted_loop, lattice.taps**lattice.rank).sums(
            axes, orders, load, zeros, member * (grid.size // batch)
        )
        if fill:
            values = gathered(fill, member * width)
            for order, weight in lattice.beyond_edges(places, orders).items():
                sums[order] = [filled(x, weight, y) for x, y in zip(sums[order], values)]
        return [jnp.stack(sums[order], 1).reshape(-1) for order in orders]

    def work(start: Any, stop: Any) -> None:
        points = Points(lattice, parts, working, None)
        found = [local(BLOCK * width, working, grid.faults) for _ in orders]

        def of_block(first: Any, length: Any) -> None:
            def of_vector(k: Array) -> None:
                for own, values in zip(found, values_of(first + k, points.places(k, _POINTS))):
                    own.store(k * width, values)

            def write(k: Any, lanes: int) -> None:
                for own, result in zip(found, results):
                    result.store(first * width + k, own.load(k, lanes))

            each(0, length, of_vector, _POINTS)
            in_vectors(0, length * width, _POINTS, write)

        points.in_blocks(start, stop, of_block)

    return [shares(batch * count, share, work, BLOCK)]
