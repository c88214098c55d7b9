"""What every op does to its arguments before it binds a primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.errors import MissingOperandError
from jaxops._core.shape import Shape

# `ShapeDtypeStruct` is for `validate` and `plan`. The commonest types come first, to keep eager
# calls fast.
_OPERAND_TYPES = (Array, np.ndarray, float, int, complex, np.generic, jax.ShapeDtypeStruct)


def operand(op: str, name: str, value: Any) -> Any:
    """Returns `value` if `jax.numpy` accepts it as an array, and otherwise raises TypeError."""
    if isinstance(value, _OPERAND_TYPES):
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if value.dtype.kind in "OSUMmT":
            raise TypeError(f"{op}: {name} must have a numeric dtype; got {value.dtype}.")
        # Once a jitted function is compiled, it reads every array as if it had native byte order.
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    if value is None:
        raise MissingOperandError(f"{op}: {name} is missing: expected an array; got None.")
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    raise TypeError(
        f"{op}: {name} must be a JAX array, a NumPy array or a scalar; got {type(value).__name__}."
    )


def check_dtype(op: str, name: str, x: Any, accepted: str, *kinds: Any) -> None:
    """Raises TypeError unless the dtype of `x` is of one of the kinds that `accepted` describes."""
    if not any(jnp.issubdtype(x.dtype, kind) for kind in kinds):
        raise TypeError(f"{op}: {name} must be {accepted}; got {x.dtype}.")


def check_real(op: str, name: str, x: Any) -> None:
    """Raises TypeError unless `x` is real."""
    check_dtype(op, name, x, "real (float, integer or bool)", jnp.floating, jnp.integer, jnp.bool_)


def check_number(op: str, name: str, x: Any) -> None:
    """Raises TypeError unless `x` is real or complex."""
    check_dtype(op, name, x, "float, complex, integer or bool", jnp.number, jnp.bool_)


def _type_of(function: Callable[..., Array], operands: Sequence[Any]) -> tuple[np.dtype, bool]:
    types = [jax.typeof(x) for x in operands]
    scalars = [jax.ShapeDtypeStruct((), x.dtype, weak_type=x.weak_type) for x in types]
    common = jax.eval_shape(lambda *xs: function(functools.reduce(jnp.add, xs)), *scalars)
    return common.dtype, common.weak_type


def common_type(*operands: Any) -> tuple[np.dtype, bool]:
    """The dtype and weak type of the operands' sum."""
    return _type_of(lambda x: x, operands)


def inexact_type(*operands: Any) -> tuple[np.dtype, bool]:
    """The operands' `common_type`, with integers made floats as in `jnp.cos`."""
    return _type_of(jnp.cos, operands)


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


def integers_as(values: Any, dtype: DTypeLike) -> np.ndarray:
    """Casts host integers to `dtype`, or returns them unchanged if they do not fit it."""
    values = np.asarray(values)
    info = jnp.iinfo(dtype)
    fits = values.size == 0 or info.min <= int(values.min()) <= int(values.max()) <= info.max
    return values.astype(dtype) if fits else values


def align_ranks(op: str, operands: Sequence[Array]) -> list[Array]:
    """Expands the non-scalar operands to one rank, so that lax broadcasts them without a copy."""
    shapes = [Shape(x.shape) for x in operands]
    try:
        rank = Shape(lax.broadcast_shapes(*shapes)).rank
    except (TypeError, ValueError):
        got = " and ".join(str(shape.dims) for shape in dict.fromkeys(shapes))
        raise ValueError(f"{op}: the operands' shapes must broadcast; got {got}.") from None
    return [lax.broadcast_to_rank(x, rank) if x.ndim else x for x in operands]
