"""Decides whether a back end's kernels support a reduction, and gives the reason if they do not."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxops._kernels.tpu import scatter_add as tpu
from jaxops._sums.problem import Problem
from jaxops._sums.products import DOT

_MOST_EDGES = 2**31 - 2**20
"""The kernels store the number of an edge in 32 bits."""


def obstacle(back_end: str, problem: Problem, operands: Sequence[np.dtype]) -> str | None:
    """Why no kernel of "cpu", "gpu" or "tpu" can serve operands of these dtypes, or None."""
    if back_end == "tpu":
        return tpu.obstacle(problem.terms)
    if problem.reduction != DOT and math.prod(problem.list_shape) > _MOST_EDGES:
        return f"the kernels take at most {_MOST_EDGES} indices"
    own = problem.dtype if problem.source else problem.terms
    fewest_bytes = 2 if jnp.issubdtype(own, jnp.inexact) else 4 if back_end == "gpu" else 1
    if own.itemsize < fewest_bytes or (own.itemsize == 1 and own.kind not in "iu"):
        return f"there is no kernel that reduces {own}"
    for dtype in operands if problem.source else ():
        if dtype.itemsize == 1 and dtype.kind not in "iu":
            return f"there is no kernel that reads {dtype}"
    return None
