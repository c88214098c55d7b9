"""The routes for a GPU avoid what CUDA's assembler is known to translate wrongly."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Literal, subjaxprs

from jaxops import phasor, phasor_sum, polar, split
from targets import GPUS, trace_on_target


def cut_floats(jaxpr):
    """The equations that narrow the unchanged bits of a float."""
    unchanged = set()
    for eqn in jaxpr.eqns:
        name, first = eqn.primitive.name, next(iter(eqn.invars), None)
        if name == "bitcast_convert_type" and jnp.issubdtype(first.aval.dtype, jnp.floating):
            unchanged.add(eqn.outvars[0])
        elif isinstance(first, Literal) or first not in unchanged:
            continue
        elif name == "shift_left" and getattr(eqn.invars[1], "val", None) == 0:
            unchanged.add(eqn.outvars[0])
        elif name == "convert_element_type":
            if eqn.outvars[0].aval.dtype.itemsize < first.aval.dtype.itemsize:
                yield eqn
            else:
                unchanged.add(eqn.outvars[0])
    for inner in subjaxprs(jaxpr):
        yield from cut_floats(inner)


def transform(x):
    return phasor_sum(x[:, 0] * 1j, x, x, implementation="xla")


@pytest.mark.parametrize(
    ("function", "width"),
    [
        (lambda x: polar(x, x, implementation="xla"), 3),
        (lambda x: phasor(split(x), split(x)), 3),
        (transform, 3),
        (transform, 130),
    ],
    ids=["polar", "phasor", "phasor_sum", "phasor_sum-many-dimensions"],
)
def test_no_route_takes_half_of_a_float_directly(function, width):
    """`bits` says why. A wrong result would show only where XLA happens to end a fusion."""
    traced = trace_on_target(GPUS["cuda-fast-float64"], function, np.ones((2**14, width), "f4"))
    assert not list(cut_floats(traced.jaxpr.jaxpr))
