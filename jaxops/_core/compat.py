"""All checks of the JAX version, and substitutes for APIs that JAX lacks."""

import sys
from typing import Any

import jax
from jax.experimental.layout import Layout
from jax.extend.sharding import get_hlo_sharding_from_serialized_proto

READ_ONLY_REF: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
"""Arguments of `plgpu.RefType` for a ref that is only read. From 0.12 a kernel must say so."""

LOWEST_CAPABILITY = 8.0 if jax.__version_info__ >= (0, 11) else 9.0
"""The oldest CUDA GPU for the kernels. Before 0.11, Mosaic GPU always emits Hopper instructions."""


def uses_gspmd() -> bool:
    """Whether XLA partitions with GSPMD and not Shardy. From JAX 0.12 the setting has no effect."""
    return jax.__version_info__ < (0, 12) and not jax.config.values["jax_use_shardy_partitioner"]


def has_layout(aval: Any) -> bool:
    """Whether a type fixes the array's layout, as those under `explicit_layout` do from 0.12."""
    return isinstance(getattr(aval, "layout", None), Layout)


def takes_accumulators(rule: Any) -> bool:
    """Whether the `bwd` of a `custom_vjp` equation is from `defvjp_with_accums`, new in 0.12."""
    return hasattr(rule.f, "call_with_accums")


def hlo_sharding(sharding: Any) -> Any:
    """The `HloSharding` of a `GSPMDSharding`. No method returns it, so it comes from the pickle."""
    _, (_, proto, *_) = sharding.__reduce__()
    return get_hlo_sharding_from_serialized_proto(proto.SerializeToString())


def is_converted_by_jax() -> bool:
    """For an ``__array__`` method: whether JAX asked for the array.

    `jnp.asarray` converts an unknown type through NumPy, and then silently rounds a float64. A type
    could raise in ``__jax_array__`` to prevent that, but JAX's operators call that method too, so
    they would no longer defer to the type's reflected operators.
    """
    return sys._getframe(2).f_globals.get("__name__", "").startswith("jax.")


VECTORISES_SIN = jax.__version_info__ >= (0, 12)
"""Whether XLA on a CPU has vector code for sin and cos. Before 0.12 it calls the C library."""


def stored_on_cpu(x: Any) -> Any:
    """A fusion barrier for the CPU, which forces the arrays of `x` to be materialised."""
    if jax.__version_info__ >= (0, 11):
        return jax.lax.optimization_barrier(x)
    # XLA removes a barrier before it forms its fusions, but it keeps a loop that never runs.
    never = jax.lax.optimization_barrier(False)
    return jax.lax.while_loop(lambda _: never, lambda x: jax.tree.map(jax.lax.neg, x), x)
