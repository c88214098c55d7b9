"""A primitive that is the identity with a zero transpose, or zero with the identity as transpose.

It reproduces lax's mode "promise_in_bounds". An index that breaks its promise to be in bounds is
clipped where lax reads, and dropped where it writes. So a row that such an index reads passes on
tangents, and gets no cotangent.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def forward_only(x: Array) -> Array:
    """`x`, with a transpose of zero."""
    return one_way_p.bind(x, forward=True)


def backward_only(x: Array) -> Array:
    """Zeros, with the identity as their transpose."""
    return one_way_p.bind(x, forward=False)


def _value(x: Array, *, forward: bool) -> Array:
    return x if forward else jnp.zeros_like(x)


def _transpose(ct: Array, _: Any, *, forward: bool) -> list[Array]:
    return [one_way_p.bind(ct, forward=not forward)]


one_way_p = Primitive("one_way")
one_way_p.def_impl(_value)
one_way_p.def_abstract_eval(lambda x, *, forward: x)
ad.deflinear2(one_way_p, _transpose)
batching.defvectorized(one_way_p)
jet.deflinear(one_way_p)
mlir.register_lowering(one_way_p, mlir.lower_fun(_value, multiple_results=False))
