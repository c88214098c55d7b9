"""The checks of the static options that the indexing ops share."""

import operator
import sys
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._ops.indexing.primitives.slices import Fill
from jaxops._ops.indexing.quantized import Quantized

OutSharding = NamedSharding | PartitionSpec | None


Mode = Literal["fill", "clip", "wrap", "raise"]

_DEFAULTS = {"wrap_negative_indices": True, "indices_are_sorted": False, "unique_indices": False}


def checked_flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{op}: {name} must be True or False; got {value!r}.")
    return bool(value)


def shared_params(op: str, deterministic: Any, out_sharding: Any, **flags: Any) -> dict[str, Any]:
    """The checked parameters of every indexing primitive. A flag at its default is left out."""
    params = {
        "deterministic": checked_flag(op, "deterministic", deterministic),
        "out_sharding": None if out_sharding is None else _checked_sharding(op, out_sharding),
    }
    for name, value in flags.items():
        if checked_flag(op, name, value) != _DEFAULTS[name]:
            params[name] = bool(value)
    return params if op == "gather" else params | {"op": op}


def frozen(**options: Any) -> tuple[tuple[str, Any], ...]:
    """The options of a `Call`, which must be hashable. `dict` gives them back."""
    return tuple(options.items())


def checked_count(op: str, name: str, count: Any) -> Any:
    """Checks a size from the caller, which must be a static non-negative integer or symbolic."""
    if export.is_symbolic_dim(count):
        return count
    if isinstance(count, bool | np.bool_):
        raise ValueError(f"{op}: {name} must be an integer, not a bool; got {count}.")
    try:
        count = operator.index(count)
    except TypeError:
        raise ValueError(
            f"{op}: {name} must be an integer that is not traced, as it sets the result's shape; "
            f"got {count!r}. Under jax.jit, make it a static argument."
        ) from None
    if count < 0:
        raise ValueError(f"{op}: {name} must be 0 or more; got {count}.")
    return count


def checked_axis(op: str, axis: Any, rank: int) -> int:
    try:
        axis = operator.index(axis)
    except TypeError:
        raise ValueError(
            f"{op}: axis must be an integer that is not traced; got {axis!r}."
        ) from None
    if not -rank <= axis < rank:
        accepted = f"axis must be in [{-rank}, {rank})" if rank else "x must have an axis"
        raise ValueError(f"{op}: {accepted}; got axis {axis} for x of rank {rank}.")
    return axis % rank


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def checked_fill(op: str, value: Any, x: Any) -> Fill:
    dtype = x.dtype if isinstance(x, Quantized) or is_key(x) else jnp.result_type(x)
    if is_key(x) or is_key(value):
        raise ValueError(f"{op}: PRNG keys have no fill_value; got {value!r} for {dtype} data.")
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        raise ValueError(f"{op}: fill_value must be a scalar that is not traced; got {value!r}.")
    number = np.asarray(value).item()
    if jnp.issubdtype(dtype, jnp.inexact):
        if isinstance(number, int) and abs(number) <= sys.float_info.max:
            number = float(number)
        fits = isinstance(number, float) or (isinstance(number, complex) and dtype.kind == "c")
    elif jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        fits = (
            isinstance(number, int | float) and info.min <= number <= info.max and number % 1 == 0
        )
    else:
        fits = dtype == np.bool_ and number in (0, 1)
    if not fits:
        raise ValueError(f"{op}: fill_value must be a value of x's dtype, {dtype}; got {value!r}.")
    with np.errstate(over="ignore"):
        return Fill.of(number, dtype)


def default_fill(x: Array) -> Fill:
    if jnp.issubdtype(x.dtype, jnp.integer):
        info = jnp.iinfo(x.dtype)
        return Fill.of(info.min or info.max, x.dtype)
    return Fill.of(True if x.dtype == np.bool_ else np.nan, x.dtype)


def _checked_sharding(op: str, sharding: Any) -> NamedSharding:
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    elif isinstance(sharding, PartitionSpec):
        mesh, spec = jax.sharding.get_abstract_mesh(), sharding
    else:
        raise ValueError(
            f"{op}: out_sharding must be a NamedSharding or a PartitionSpec; got {sharding!r}."
        )
    if mesh.empty or not set(jax.tree.leaves(spec.partitions)) <= set(mesh.explicit_axes):
        raise ValueError(
            f"{op}: out_sharding must name explicit axes of its mesh, or of the one that "
            f"jax.set_mesh set; got {spec} with the explicit axes {mesh.explicit_axes}."
        )
    if spec.unreduced and op != "gather":
        raise ValueError(
            f"{op}: out_sharding cannot have unreduced axes, as the result is always summed across "
            f"devices; got {spec}."
        )
    return NamedSharding(mesh, spec)
