"""A fused sum keeps each rounding that the program asks for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from comparison import ops
from jaxops import accelerate

# In bfloat16 and in float16, this rounds to 1.
NEAR_ONE = np.float32(1.0004)
TABLE, WEIGHTS, BAGS = np.full((3, 4), NEAR_ONE), np.full((1, 2), NEAR_ONE), np.int32([[0, 2]])


def rounded(x, dtype="bfloat16"):
    return x.astype(dtype).astype("f4")


def repeated(x):
    return jnp.broadcast_to(x[:1, None], (1, 2, 4))


def scattered(rows):
    return jnp.zeros((1, 4), rows.dtype).at[0 * BAGS].add(rows)


PROGRAMS = {
    "rows": lambda t, w: rounded(t[BAGS]).sum(1),
    "rows in float16": lambda t, w: scattered(rounded(t[BAGS], "f2")),
    "weights": lambda t, w: (jnp.round(t)[BAGS] * rounded(w)[..., None]).sum(1),
    "repeated weights": lambda t, w: (
        jnp.round(t)[BAGS] * rounded(jnp.broadcast_to(w[..., None], (1, 2, 4)))
    ).sum(1),
    "repeated rows": lambda t, w: scattered(rounded(repeated(t))),
    "product": lambda t, w: rounded(t[BAGS] * w[..., None]).sum(1),
    "dot products": lambda t, w: (rounded(t[BAGS]) * rounded(t[BAGS] / 2, "f2")).sum(-1),
    "reduce_precision": lambda t, w: lax.reduce_precision(t[BAGS], 8, 7).sum(1),
    "out_dtype": lambda t, w: (
        lax.mul(t[BAGS], jnp.ones((1, 2, 1)), out_dtype=np.float16).astype("f4").sum(1)
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_two_rounded_terms_make_two(name):
    """XLA may otherwise skip a rounding itself."""
    options = {"xla_allow_excess_precision": False}
    function = jax.jit(accelerate(PROGRAMS[name]), compiler_options=options)
    np.testing.assert_array_equal(function(TABLE, WEIGHTS), 2)


@pytest.mark.parametrize("name", ["weights", "repeated weights", "rows"])
def test_a_rounding_that_can_come_first_keeps_the_sum_fused(name):
    assert ops(PROGRAMS[name], TABLE[:2], WEIGHTS) == ["gather_reduce"]


@pytest.mark.parametrize(
    "precision, dtype, op",
    [
        ("BF16_BF16_F32", "f4", "gather"),
        ("BF16_BF16_F32", "bfloat16", "gather_reduce"),
        ("F32_F32_F32", "f4", "gather_reduce"),
        ("F64_F64_F64", "f4", "gather"),
    ],
)
def test_an_algorithm_that_a_fused_sum_would_change_is_kept(precision, dtype, op):
    def function(t, w):
        return jnp.einsum("bld,bl->bd", t[BAGS], w, precision=precision)

    assert ops(function, TABLE.astype(dtype), WEIGHTS.astype(dtype)) == [op]
