"""The row of phasor_sum."""

import jax.numpy as jnp
import numpy as np

import jaxops
from cases.row import Case, Vary, draw, in_float32

ROWS = [
    Case(
        "phasor_sum",
        jaxops.phasor_sum,
        lambda c, x, freq: c @ np.exp(2j * np.pi * x @ freq.T),
        in_float32(lambda c, x, freq: c @ jnp.exp(2j * np.pi * (x[:, None] * freq).sum(-1))),
        lambda rng, shape: (draw(rng, (*shape, 3)), draw(rng, (3, 2)) / 4, draw(rng, (2, 2)) / 4),
        primitives=(jaxops.phasor_sum_p,),
        whole=(1, 2),
        vary=(Vary.HALF | Vary.COMPLEX, Vary.HALF, Vary.HALF),
        auto_takes_kernel=True,
        tpu_kernels=False,
        float64_kernels=False,
        cpu_kernel_splits=True,
    )
]
