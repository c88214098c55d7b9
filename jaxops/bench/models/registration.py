"""The registration of two volumes with `jax.scipy.ndimage.map_coordinates`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import ndimage

from jaxops.bench.models import step


def _mismatch(moving: Array, shifts: Array, fixed: Array) -> Array:
    points = shifts + jnp.indices(moving.shape, shifts.dtype)
    return jnp.square(ndimage.map_coordinates(moving, tuple(points), 1) - fixed).mean()


def volumes() -> step.Step:
    """The gradients in the volume and in the shifts, which move each voxel by about one."""
    rng, shape = np.random.default_rng(0), (step.sized(160, 40),) * 3
    operands = (rng.standard_normal(s, np.float32) for s in (shape, (3, *shape), shape))
    return step.of(jax.value_and_grad(_mismatch, argnums=(0, 1)), *operands)
