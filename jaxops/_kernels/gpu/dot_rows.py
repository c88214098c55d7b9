"""The dot products of pairs of rows from two tables, which is the gradient in a sum's weights."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import load_offset, load_run
from jaxops._kernels.gpu.threads.launch import launch_tree
from jaxops._kernels.gpu.threads.program import LANES, VECTOR_BYTES, WARP, Buffer, Thread
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import pairwise

_VECTORS = 4
"""Vectors of each table that a thread loads before it uses the first."""


def dot_rows(tables: tuple[Array, Array], rows: tuple[Array, Array], dtype: np.dtype) -> Array:
    """The ``(entries, heads)`` products for real tables of the shape ``(size, heads, width)``.

    `rows` has a flat array for each table. The product is 0 if either row is outside its table.
    """
    _, heads, width = tables[0].shape
    working, products = working_dtype(dtype), rows[0].size * heads
    vector = math.gcd(width, 8, *(VECTOR_BYTES // x.dtype.itemsize for x in tables))
    vectors = width // vector
    # A team of threads in one warp shares a product.
    team = min(WARP, 2 ** math.ceil(math.log2(math.ceil(vectors / _VECTORS))))
    each = min(_VECTORS, math.ceil(vectors / team))

    def body(thread: Thread, operands: Any, result: Buffer) -> None:
        number = thread.block * LANES + thread.lane
        product, member = jnp.minimum(number // team, products - 1), number % team
        own = [load_offset(buffer, product // heads) for buffer in operands[1]]
        inside = (own[0] < len(tables[0])) & (own[1] < len(tables[1]))
        firsts = [
            (jnp.minimum(row, len(table) - 1) * heads + product % heads) * width
            for row, table in zip(own, tables)
        ]

        def term(at: Array) -> Array:
            column = (jnp.minimum(at, vectors - 1) if vectors % (team * each) else at) * vector
            left, right = (
                [x.astype(working) for x in load_run(buffer, first + column, vector, table.dtype)]
                for buffer, first, table in zip(operands[0], firsts, tables)
            )
            total = pairwise(operator.add, list(map(operator.mul, left, right)))
            return jnp.where(at < vectors, total, 0) if vectors % (team * each) else total

        def step(i: Array, total: Array) -> Array:
            terms = [term((i * each + k) * team + member) for k in range(each)]
            return total + pairwise(operator.add, terms)

        total = thread.loop(math.ceil(vectors / (team * each)), step, jnp.zeros((), working))
        for bit in range(team.bit_length() - 1):
            total += thread.shuffle(total, (thread.lane % WARP) ^ (1 << bit))
        writes = (member == 0) & (number < products * team)
        thread.when(writes, lambda: result.store(product, [jnp.where(inside, total, 0)]))

    result = jax.ShapeDtypeStruct((rows[0].size, heads), dtype)
    blocks = math.ceil(products * team / LANES)
    return launch_tree("dot_rows", blocks, body, (tables, rows), [result])[0]
