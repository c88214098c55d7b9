"""Nondeterministic spreading on a GPU: adds each point's value to nearby cells with atomics."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxops._kernels.gpu.bins import locate
from jaxops._kernels.gpu.threads.launch import Zeros, launch_each, real_view
from jaxops._kernels.gpu.threads.program import Buffer, Thread
from jaxops._kernels.taps import Axis, Walk, weights_of
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import Lattice, Order


def spread(lattice: Lattice, order: Order, values: Array, parts: Sequence[Array]) -> Array:
    """The grids, in float32 or wider. Neighbouring threads take the channels of one point."""
    (batch, count, channels), working = values.shape, working_dtype(real_view(values.dtype))
    width = channels * (1 + (values.dtype.kind == "c"))

    def work(thread: Thread, element: Array, operands: Any, grid: Buffer) -> None:
        point, axes = element // width, []
        for axis, place in enumerate(locate(thread, lattice, operands[1], parts, point, working)):
            stride = element.dtype.type(lattice.stride(axis) * width)
            weights = weights_of(lattice, axis, place, [order])
            axes.append(Axis.of(lattice, axis, place.last, stride, weights))

        def add(offset: Array, term: Array, counts: Array | None) -> None:
            if counts is None:
                grid.atomic_add(offset, term)
            else:
                thread.when(counts, lambda: grid.atomic_add(offset, term))

        first = point // count * (lattice.cells * width) + element % width
        Walk(thread.loop, 16).each(axes, add, first, operands[0].load(element)[0].astype(working))

    zeros = Zeros((batch, *lattice.shape, channels), working_dtype(values.dtype))
    operands = values, list(parts)
    return launch_each("spread_atomically", batch * count * width, work, operands, [zeros])[0]
