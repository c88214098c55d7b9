"""The rows of the arithmetic of Split. Each takes and gives ordinary arrays."""

import jax.numpy as jnp
import numpy as np

from cases.row import Case, Vary, draw, in_float32
from jaxops import split
from jaxops._ops.phase.split_primitives import split_arithmetic_p, split_sum_p


def rounded(formula):
    """The formula on a Split of its first operand, in the dtype that the plain line gives."""
    return lambda x, *rest: formula(split(x), *rest).astype(jnp.result_type(x, *rest, np.float32))


def every_operation(x, y, sqrt=lambda x: x.sqrt()):
    """It is linear in `y`."""
    return (x * y - y) / sqrt(x + 3)


def sums(x):
    return x.cumsum(-1).sum(-2)


def plain(formula, **options):
    return in_float32(
        lambda *xs: formula(*(jnp.asarray(x, jnp.result_type(*xs)) for x in xs), **options)
    )


ROWS = [
    Case(
        "split_arithmetic",
        rounded(every_operation),
        lambda x, y: every_operation(x, y, np.sqrt),
        plain(every_operation, sqrt=jnp.sqrt),
        lambda rng, shape: (draw(rng, shape), draw(rng, shape)),
        primitives=(split_arithmetic_p,),
        route=None,
        vary=Vary.BROADCAST | Vary.HALF,
        float64_tolerance=1e-13,
        float32_derivatives=True,
    ),
    Case(
        "split_sums",
        rounded(sums),
        sums,
        plain(sums),
        lambda rng, shape: (draw(rng, (*shape, 2, 3)),),
        primitives=(split_sum_p,),
        route=None,
        float64_tolerance=1e-13,
        float32_derivatives=True,
    ),
]
