"""SDDMM on a GPU: the dot product of one row from each of two tables, for each edge.

It is the gradient of an SpMM with respect to its weights.
"""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._kernels.gpu.access import load_offset, load_run, load_zero_points
from jaxops._kernels.gpu.threads.launch import launch_tree
from jaxops._kernels.gpu.threads.program import LANES, VECTOR_BYTES, WARP, Buffer, Thread
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import pairwise

_VECTORS = 4
"""Vectors of each table that a thread loads before it uses the first."""


def dot_rows(first: Terms, second: Terms, dtype: np.dtype) -> Array:
    """The ``(entries, heads)`` products for real tables of the shape ``(size, heads, width)``.

    A product is 0 if either row is outside its table. Only the first table may have a zero point.
    """
    tables, rows = (first.table, second.table), (first.sources, second.sources)
    zero_point = first.zero_point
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
        known = [jnp.minimum(row, len(table) - 1) for row, table in zip(own, tables)]
        firsts = [(row * heads + product % heads) * width for row in known]

        def term(at: Array) -> Array:
            column = (jnp.minimum(at, vectors - 1) if vectors % (team * each) else at) * vector
            left, right = (
                [x.astype(working) for x in load_run(buffer, first + column, vector, table.dtype)]
                for buffer, first, table in zip(operands[0], firsts, tables)
            )
            if zero_point is not None:
                place = known[0], product % heads * width + column
                zeros = load_zero_points(operands[2], zero_point, *place, vector, heads * width)
                left = [x - zero.astype(working) for x, zero in zip(left, zeros)]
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
    return launch_tree("dot_rows", blocks, body, (tables, rows, zero_point), [result])[0]
