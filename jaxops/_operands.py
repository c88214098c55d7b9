"""What every op does to its arguments before it binds a primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._errors import MissingOperandError, check_option
from jaxops._shape import Shape

Implementation = Literal["auto", "xla", "pallas"]

# Specs are for `validate` and `plan`. The commonest types come first, for the eager path.
_OPERAND_TYPES = (Array, np.ndarray, float, int, complex, np.generic, jax.ShapeDtypeStruct)


class Call(NamedTuple):
    """A call of an op, with everything done that needs the caller's own values.

    `function` is jitted. It takes `options`, which is static, and then the operands.
    """

    function: Any
    options: Any
    operands: tuple

    def run(self) -> Any:
        return self.function(self.options, *self.operands)


def traced(function: Callable[..., Any]) -> Any:
    """Makes the function of a `Call`. It is jitted, which keeps an eager call cheap."""

    @functools.wraps(function)
    def on_arrays(options: Any, *operands: Any) -> Any:
        # With jit disabled, nothing else turns scalars into arrays.
        return function(options, *jax.tree.map(jnp.asarray, operands))

    return jax.jit(on_arrays, static_argnums=0, inline=True)


def operand(op: str, name: str, value: Any) -> Any:
    """`value`, if it is what `jax.numpy` takes as an array."""
    if isinstance(value, _OPERAND_TYPES):
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSUMmT":
            raise TypeError(f"{op}: {name} must have a numeric dtype; got {value.dtype}.")
        return value
    if value is None:
        raise MissingOperandError(f"{op}: {name} is missing: expected an array; got None.")
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    raise TypeError(
        f"{op}: {name} must be a JAX array, a NumPy array or a scalar; got {type(value).__name__}."
    )


def route(op: str, implementation: str) -> str:
    """`implementation`, if it names a route."""
    check_option(op, "implementation", implementation, ("auto", "xla", "pallas"))
    return implementation


def check_dtype(op: str, name: str, x: Any, accepted: str, *kinds: Any) -> None:
    """Raises TypeError unless the dtype of `x` is of one of the kinds that `accepted` describes."""
    if not any(jnp.issubdtype(x.dtype, kind) for kind in kinds):
        raise TypeError(f"{op}: {name} must be {accepted}; got {x.dtype}.")


def check_real(op: str, name: str, x: Any) -> None:
    """Raises TypeError unless `x` is real."""
    check_dtype(op, name, x, "real (float, integer or bool)", jnp.floating, jnp.integer, jnp.bool_)


def inexact_type(*operands: Array) -> tuple[np.dtype, bool]:
    """The operands' common dtype and weak type, with integers made floats as in `jnp.cos`."""
    types = [jax.typeof(x) for x in operands]
    scalars = [jax.ShapeDtypeStruct((), x.dtype, weak_type=x.weak_type) for x in types]
    common = jax.eval_shape(lambda *xs: jnp.cos(functools.reduce(jnp.add, xs)), *scalars)
    return common.dtype, common.weak_type


def promote_inexact(*operands: Array) -> list[Array]:
    """The operands in their `inexact_type`."""
    common = inexact_type(*operands)
    return [convert(x, *common) for x in operands]


def convert(x: Array, dtype: DTypeLike, weak_type: bool) -> Array:
    """`x` with this dtype and weak type."""
    aval = jax.typeof(x)
    if (aval.dtype, aval.weak_type) == (dtype, weak_type):
        return x
    return lax.convert_element_type_p.bind(
        x, new_dtype=np.dtype(dtype), weak_type=weak_type, sharding=None
    )


def align_ranks(op: str, operands: Sequence[Array]) -> list[Array]:
    """The operands as scalars or at one rank, where lax's ops broadcast them without a copy."""
    shapes = [Shape(x.shape) for x in operands]
    try:
        rank = Shape(lax.broadcast_shapes(*shapes)).rank
    except (TypeError, ValueError):
        got = " and ".join(str(shape.dims) for shape in dict.fromkeys(shapes))
        raise ValueError(f"{op}: the operands' shapes must broadcast; got {got}.") from None
    return [lax.broadcast_to_rank(x, rank) if x.ndim else x for x in operands]
