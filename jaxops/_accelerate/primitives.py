"""Tells JAX's own primitives from those of a library, which may have the same names."""

import functools
from typing import Any

from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, partial_eval


@functools.cache
def _is_first_of_its_name(primitive: Primitive) -> bool:
    """JAX exports most of its primitives, and registers the others before a library can."""
    exported = (x for module in (lax, lax.linalg, primitives) for x in vars(module).values())
    # The primitive of `shard_map` has a class of its own in place of the usual rules.
    special = (x for x in partial_eval.dce_rules if type(x) is not Primitive)
    rules = *special, *ad.primitive_jvps, *batching.fancy_primitive_batchers
    namesakes = [
        x for x in (*exported, *rules) if isinstance(x, Primitive) and x.name == primitive.name
    ]
    return namesakes[:1] == [primitive]


def name_of(eqn: Any) -> str:
    """The primitive's name, or "" if the primitive is not JAX's own."""
    return eqn.primitive.name if _is_first_of_its_name(eqn.primitive) else ""
