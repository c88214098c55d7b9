"""A primitive that takes its value from one computation, and its derivatives from another."""

from typing import Any

from jax import Array
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._core.primitive import bind


def with_derivatives_of(value: Array, equal: Array) -> Array:
    """`value`, which must be the same as `equal`. XLA drops whichever of the two goes unused."""
    return bind(stand_in_p, value, equal)


def _batch(axis_data: Any, operands: Any, dims: Any) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return stand_in_p.bind(*operands), None
    size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
    moved = (batching.bdim_at_front(x, dim, size, mesh_axis) for x, dim in zip(operands, dims))
    return with_derivatives_of(*moved), 0


stand_in_p = Primitive("stand_in")
stand_in_p.def_impl(lambda value, _: value)
stand_in_p.def_abstract_eval(lambda value, _: value)
ad.defjvp(stand_in_p, None, lambda tangent, *_: tangent)
ad.primitive_transposes[stand_in_p] = lambda ct, *_: [None, ct]
batching.fancy_primitive_batchers[stand_in_p] = _batch
jet.jet_rules[stand_in_p] = lambda primals, series, **_: (primals[0], series[1])
mlir.register_lowering(stand_in_p, lambda _, value, equal: [value])
