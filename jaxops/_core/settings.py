"""The settings of JAX under which routes are traced."""

import contextlib
from collections.abc import Iterator

import jax

from jaxops._core.target import Target


@contextlib.contextmanager
def tracing_settings(target: Target) -> Iterator[None]:
    """Shields the routes from the caller's settings."""
    with (
        jax.enable_x64(target.x64 or jax.enable_x64.value),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        # Pallas's caches keep its own traces alive, which JAX would report as a leak.
        jax.check_tracer_leaks(False),
    ):
        yield
