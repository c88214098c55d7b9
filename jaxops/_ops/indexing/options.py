"""The checks of the static options that the indexing ops share."""

import operator
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._ops.indexing.primitives import Fill
from jaxops._ops.indexing.quantized import Quantized

OutSharding = NamedSharding | PartitionSpec | None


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


def checked_sharding(op: str, sharding: Any) -> NamedSharding:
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
    return NamedSharding(mesh, spec)
