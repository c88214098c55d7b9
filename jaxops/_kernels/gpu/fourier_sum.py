"""A direct non-uniform Fourier sum on a GPU, with the hardware's sine and cosine.

A thread keeps a few frequencies in its registers and loops over its share of the points. If there
are too few frequencies to occupy the GPU, the points are split into several interleaved shares,
whose partial sums are added afterwards. Neighbouring threads read the same point, or neighbouring
points.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._kernels.gpu.threads.launch import launch_tree
from jaxops._kernels.gpu.threads.program import LANES, VECTOR_BYTES, Buffer, Thread
from jaxops._math.dot_turns import IN_FLOAT64, Method, Parts, radians
from jaxops._math.fourier_sum import CHUNK, carried
from jaxops._math.pins import unpinned

MOST_DIMENSIONS = 8
"""The limit exists because a thread keeps all the coordinates of its frequencies in registers."""
_REAL = np.dtype(np.float32)
_THREADS = 2**18
"""About the resident threads of an H100. With few channels, more threads balance the load."""


def _share_of_a_thread(method: Method, channels: int) -> tuple[int, int, int]:
    """The most channels and frequencies of a thread, and how many points it loads together.

    Where a phase is cheap, loads limit the speed, so each point serves several frequencies. Each
    sum takes four registers.
    """
    return (8, 4, 4 if channels <= 4 else 2) if method is IN_FLOAT64 else (16, 1, 1)


def _row(buffer: Buffer, number: Array, width: int, dtype: np.dtype) -> list[Array]:
    """Row `number` of an array of this width, in the widest loads that every row allows."""
    step = math.gcd(width, VECTOR_BYTES // dtype.itemsize)
    return [x for k in range(0, width, step) for x in buffer.load(number * width + k, step)]


def _padded(x: Array, axis: int, length: int) -> Array:
    return jnp.pad(x, [(0, length - n if i == axis else 0) for i, n in enumerate(x.shape)])


def fourier_sum(method: Method, c: Array, x: Parts, freq: Parts) -> Array:
    """What `_math.fourier_sum` computes, for complex64."""
    x_rows, freq_rows = method.of_points(x), method.of_frequencies(freq)
    (batch, all_channels, points), (_, frequencies, width) = c.shape, freq_rows.shape
    most = _share_of_a_thread(method, all_channels)
    groups = math.ceil(all_channels / most[0])
    channels = math.ceil(all_channels / groups)
    outputs, terms = min(frequencies, most[1]), min(points, most[2])
    columns, steps = math.ceil(frequencies / outputs), math.ceil(points / terms)
    wanted = _THREADS * max(4 // channels, 1)
    shares = min(math.ceil(wanted / (batch * groups * columns)), math.ceil(steps / 8))
    chunks = math.ceil(steps / shares / (CHUNK // terms))
    chunk = math.ceil(steps / shares / chunks)
    steps, threads = chunks * chunk * shares, batch * groups * shares * columns

    def work(thread: Thread, number: Array, operands: Any, result: Buffer) -> None:
        column, rest = number % columns, number // columns
        share, group = rest % shares, rest // shares  # Groups are numbered across the batch.
        member = group // groups
        own = _row(operands["freq"], member * columns + column, outputs * width, freq_rows.dtype)

        def add_terms(step: Array, sums: list[Array]) -> list[Array]:
            x = _row(operands["x"], member * steps + step, terms * width, x_rows.dtype)
            weights = _row(operands["c"], group * steps + step, 2 * terms * channels, _REAL)
            sums = list(sums)
            for j, m in itertools.product(range(terms), range(outputs)):
                pair = x[j * width : (j + 1) * width], own[m * width : (m + 1) * width]
                angle = radians(method.turns(*pair), _REAL)
                cos, sin = lax.cos(angle), lax.sin(angle)
                for k in range(channels):
                    at, to = 2 * (j * channels + k), 2 * (m * channels + k)
                    sums[to] = sums[to] + weights[at] * cos - weights[at + 1] * sin
                    sums[to + 1] = sums[to + 1] + weights[at] * sin + weights[at + 1] * cos
            return sums

        def add_chunk(i: Array, state: Any) -> Any:
            parts = thread.loop(
                chunk, lambda k, sums: add_terms((i * chunk + k) * shares + share, sums), state[1]
            )
            return [list(x) for x in zip(*map(carried, state[0], parts, [unpinned] * len(parts)))]

        zeros = [jnp.zeros((), _REAL)] * (2 * outputs * channels)
        sums = list(map(jnp.add, *thread.loop(chunks, add_chunk, [zeros, zeros])))
        for k in range(0, len(sums), 2):
            result.store(number * len(sums) + k, sums[k : k + 2])

    def body(thread: Thread, *buffers: Any) -> None:
        number = thread.block * LANES + thread.lane
        thread.when(number < threads, lambda: work(thread, number, *buffers))

    grouped = _padded(_padded(c, 1, groups * channels), 2, steps * terms)
    operands = {
        "c": grouped.reshape(batch, groups, channels, -1).swapaxes(2, 3),
        "x": _padded(x_rows, 1, steps * terms),
        "freq": _padded(freq_rows, 1, columns * outputs),
    }
    result = jax.ShapeDtypeStruct((batch, groups, shares, columns * outputs, channels), c.dtype)
    blocks = math.ceil(threads / LANES)
    [sums] = launch_tree("fourier_sum", blocks, body, operands, [result], approximate=True)
    sums = sums.sum(2).swapaxes(2, 3).reshape(batch, groups * channels, -1)
    return sums[:, :all_channels, :frequencies]
