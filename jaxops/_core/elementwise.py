"""The rules that all elementwise primitives share.

Their operands broadcast as those of lax's ops do: each is a scalar or has the result's rank.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.partitioner import Shards
from jaxops._core.primitive import Rule, bind, define, is_zero, of_operands


def batch_elementwise(
    primitive: Primitive, operands: Sequence[Array], dims: Any, **params: Any
) -> Any:
    rank = max(jnp.ndim(x) - (dim is not None) for x, dim in zip(operands, dims))

    def leading(x: Array, dim: int | None) -> Array:
        if dim is None:
            return lax.expand_dims(x, [0]) if jnp.ndim(x) else x
        return lax.expand_dims(jnp.moveaxis(x, dim, 0), range(x.ndim, rank + 1))

    result = bind(primitive, *map(leading, operands, dims), **params)
    return result, [0] * len(result) if primitive.multiple_results else 0


def _per_shard(local: Rule, avals_in: Any, avals_out: Any, **params: Any) -> Shards:
    shape, spec = avals_out[0].shape, avals_out[0].sharding.spec
    specs = tuple(
        PartitionSpec(*(s if d == n else None for d, n, s in zip(a.shape, shape, spec.partitions)))
        for a in avals_in
    )
    return Shards(functools.partial(local, **params), specs, spec)


def broadcast_like(x: Array, like: ShapedArray) -> Array:
    """`x` broadcast to the shape and sharding of `like`."""
    if (x.shape, jax.typeof(x).sharding.spec) == (like.shape, like.sharding.spec):
        return x
    sharding = None if like.sharding.mesh.empty else like.sharding
    dims = range(like.ndim - x.ndim, like.ndim)
    return lax.broadcast_in_dim(x, like.shape, dims, out_sharding=sharding)


def _at_joint_shape(definition: Rule, *operands: Array, **params: Any) -> Any:
    """`definition`, with each result broadcast against the operands that it does not read."""

    def joint(*operands: Array) -> Array:
        return functools.reduce(lax.bitwise_and, (x == x for x in operands))

    like = jax.make_jaxpr(joint)(*operands).out_avals[0]
    return jax.tree.map(lambda x: broadcast_like(x, like), definition(*operands, **params))


def summed_to_operands(transpose: Rule, cotangent: Any, *operands: Any, **params: Any) -> Any:
    """Runs a transpose rule, and sums each cotangent over the axes that its operand lacks."""

    def summed(full: Any, operand: Any) -> Any:
        if full is None or not ad.is_undefined_primal(operand):
            return None
        like = jax.typeof(full)
        # The sum comes before the rounding to a 16-bit operand.
        spread = jax.linear_transpose(
            lambda x: broadcast_like(x.astype(like.dtype), like), operand.aval
        )
        return spread(full)[0]

    return list(map(summed, transpose(cotangent, *operands, **params), operands))


def taylor_terms(definition: Rule, primals: Any, series: Any, **params: Any) -> Any:
    """The Taylor coefficients of `definition`, as a rule for `jet` takes and gives them."""
    function = functools.partial(definition, **params)
    return jet.jet(function, list(map(jnp.asarray, primals)), series, factorial_scaled=False)[1]


def define_elementwise(
    name: str,
    *,
    op: str,
    definition: Rule,
    xla: Rule,
    kernels: Mapping[str, Kernel] | None = None,
    jvp: Rule | None = None,
    taylor: Rule | None = None,
    transpose: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """Registers an elementwise primitive.

    `op` is the name of the public function, for error messages. `definition` expresses the
    primitive in other JAX ops. It is never run to compute a value. It provides the results' types,
    including their shardings and weak types, and the default JVP and Taylor rules. Every result has
    the operands' broadcast shape. `transpose` may return cotangents of that shape too, and they are
    then summed to the shapes of their operands.
    """
    definition = functools.partial(_at_joint_shape, definition)

    @functools.lru_cache(maxsize=1024)
    def types(mesh: Any, x64: bool, avals: tuple, params: tuple) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            return jax.make_jaxpr(functools.partial(definition, **dict(params)))(*avals).out_avals

    def result(*avals: ShapedArray, **params: Any) -> Any:
        context = jax.sharding.get_abstract_mesh(), jax.enable_x64.value
        out = types(*context, avals, tuple(params.items()))
        return out if multiple_results else out[0]

    def derived_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
        live = [i for i, tangent in enumerate(tangents) if not is_zero(tangent)]
        function = of_operands(functools.partial(definition, **params), primals, live)
        _, tangent = jax.jvp(function, [primals[i] for i in live], [tangents[i] for i in live])
        return primitive.bind(*primals, **params), tangent

    def derived_taylor(primitive: Primitive, primals: Any, series: Any, **params: Any) -> Any:
        terms = taylor_terms(definition, primals, series, **params)
        return primitive.bind(*primals, **params), terms

    return define(
        name,
        Routes(op, xla, _per_shard, kernels or {}),
        result=result,
        jvp=jvp or derived_jvp,
        batch=batch_elementwise,
        taylor=taylor or derived_taylor,
        transpose=transpose and functools.partial(summed_to_operands, transpose),
        multiple_results=multiple_results,
    )
