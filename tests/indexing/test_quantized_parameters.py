"""`Quantized` checks a parameter whose values are known, wherever they are stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxops import Quantized
from meshes import cpu_mesh, place

VALUES = np.zeros(4, "u1")
CALLS = {
    "eager": lambda *parameters: Quantized(VALUES, *parameters),
    "jit": lambda *parameters: jax.jit(lambda x: Quantized(x, *parameters))(VALUES),
    "from_float": lambda *parameters: Quantized.from_float(np.ones(4), *parameters),
    "from_float in jit": lambda *parameters: jax.jit(
        lambda x: Quantized.from_float(x, *parameters)
    )(np.ones(4)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    "stored",
    [
        jnp.asarray,
        lambda x: jnp.asarray(x[-1]),
        lambda x: place(cpu_mesh(AxisType.Auto), [x], [jax.P("x")])[0],
    ],
    ids=["array", "scalar", "sharded"],
)
def test_a_jax_array_out_of_range_is_refused(call, stored):
    for bad in 0, -1, np.inf, np.nan:
        with pytest.raises(ValueError, match=f"scale must be positive and finite; got {bad}"):
            call(stored(np.float32([1, 1, 1, bad])), 0)
    for bad in 300, -1:
        with pytest.raises(ValueError, match=rf"zero_point must be in \[0, 255\] .*; got {bad}"):
            call(1.0, stored(np.int32([0, 0, 255, bad])))


def test_valid_jax_arrays_stay_on_their_device():
    scale, zero_point = jnp.full(4, 0.5, jnp.bfloat16), jnp.int8([0, 1, 2, 127])
    with jax.transfer_guard("disallow"):
        q = Quantized(VALUES, scale, zero_point)
    assert q.scale is scale and q.zero_point is zero_point
    np.testing.assert_array_equal(q.dequantize(), [0, -0.5, -1, -63.5])
