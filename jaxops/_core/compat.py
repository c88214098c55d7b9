"""Every difference between the supported JAX versions."""

from typing import Any

import jax

READ_ONLY_REF: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
"""Arguments of `plgpu.RefType` for a ref that is only read. From 0.12 a kernel must say so."""

LOWEST_CAPABILITY = 8.0 if jax.__version_info__ >= (0, 11) else 9.0
"""The oldest CUDA GPU for the kernels. Before 0.11, Mosaic GPU always emits Hopper instructions."""
