"""The precision in which arithmetic is done."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are computed and summed: float32 for narrower floats."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if narrow else dtype)
