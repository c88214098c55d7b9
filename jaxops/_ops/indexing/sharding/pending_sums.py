"""Shardings with `reduced` or `unreduced` axes, where a value or its cotangent awaits a sum.

The primitives always complete a sum across devices, so that it is rounded only once. So an op
removes such axes from its operands and its `out_sharding`, and restores them on its result.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding

from jaxops._core.op import Request, jitted


def _is_pending(sharding: Any) -> bool:
    return sharding is not None and bool(sharding.spec.reduced or sharding.spec.unreduced)


def _settled(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=jax.P(*sharding.spec.partitions))


def _summed(x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, _settled(sharding)) if _is_pending(sharding) else x


def second_phase(function: Callable[..., Any]) -> Any:
    """`jitted`, for an indexing op. `function` sees no reduced or unreduced axes."""

    @functools.wraps(function)
    def on_settled(request: Request, *operands: Any) -> Any:
        options, operands = dict(request.options), jax.tree.map(_summed, operands)
        wanted = options["out_sharding"]
        if not _is_pending(wanted):
            return function(request, *operands)

        def pending(x: Array) -> Array:
            spec = wanted.spec.update(partitions=jax.typeof(x).sharding.spec.partitions)
            return jax.sharding.reshard(x, wanted.update(spec=spec))

        options["out_sharding"] = _settled(wanted)
        result = function(request._replace(options=tuple(options.items())), *operands)
        return jax.tree.map(pending, result)

    return jitted(on_settled)
