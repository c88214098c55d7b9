"""gather: its arguments and their checks. The primitives are in `jaxops._ops.gather_scatter`."""

import operator
import sys
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.experimental import checkify
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxops._errors import check_option
from jaxops._math.indexing import positions
from jaxops._operands import Call, Implementation, check_dtype, operand, route, traced
from jaxops._ops.gather_scatter import Fill, gather_p
from jaxops._primitive import bind
from jaxops._quantized import Quantized

Mode = Literal["fill", "clip", "wrap", "raise"]
Indices = ArrayLike | list | tuple | range
OutSharding = NamedSharding | PartitionSpec | None


@overload
def gather(
    x: Quantized,
    indices: Indices,
    axis: int = ...,
    *,
    mode: Mode = ...,
    fill_value: Any = ...,
    deterministic: bool = ...,
    out_sharding: OutSharding = ...,
    implementation: Implementation = ...,
) -> Quantized: ...


@overload
def gather(
    x: ArrayLike,
    indices: Indices,
    axis: int = ...,
    *,
    mode: Mode = ...,
    fill_value: Any = ...,
    deterministic: bool = ...,
    out_sharding: OutSharding = ...,
    implementation: Implementation = ...,
) -> Array: ...


def gather(
    x: ArrayLike | Quantized,
    indices: Indices,
    axis: int = 0,
    *,
    mode: Mode = "fill",
    fill_value: Any = None,
    deterministic: bool = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = "auto",
) -> Array | Quantized:
    """The slices of `x` at `indices` along `axis`.

    This is Samsung ONE's CLGatherExKernel, ONNX Gather and `numpy.take`. Its gradient is a
    scatter-add in a fixed order, which sums halves in float32 and rounds once.

    Args:
        x: an array of any dtype, or a `Quantized`.
        indices: integers of any dtype and rank, or a list. For an axis of size ``n``, those in
            ``[-n, n)`` are valid.
        axis: counted from the outermost dimension, or from the innermost if negative.
        mode: what another index gives. "fill": `fill_value`, and no gradient. "clip": the nearer
            end. "wrap": the index modulo ``n``. "raise": IndexError, or for traced indices a
            check, which needs `jax.experimental.checkify.checkify` around the function.
        fill_value: a constant. The default is NaN for floats, the most negative value for signed
            integers, the largest for unsigned ones, True for bool, and a `Quantized`'s zero point.
            PRNG keys take only the default, whose bits are all set.
        deterministic: False lets the gradient use atomics where they are faster.
        out_sharding: the result's sharding on an explicit mesh. It is needed if `axis` is sharded,
            or if `x` and `indices` are sharded over the same mesh axis.
        implementation: "auto", "xla" or "pallas". The gradient takes the same route.

    Returns:
        `x`'s shape with `axis` replaced by the shape of `indices`.

    Examples:
        >>> x = jnp.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> gather(x, [-1, 0, 3], axis=1)
        Array([[ 3.,  1., nan],
               [ 6.,  4., nan]], dtype=float32)
        >>> jax.grad(lambda x: gather(x, [1, 1]).sum())(x)
        Array([[0., 0., 0.],
               [2., 2., 2.]], dtype=float32)
    """
    return prepare(
        x,
        indices,
        axis,
        mode=mode,
        fill_value=fill_value,
        deterministic=deterministic,
        out_sharding=out_sharding,
        implementation=implementation,
    ).run()


class _Options(NamedTuple):
    axis: int
    mode: str
    fill: Fill | None
    deterministic: bool
    out_sharding: NamedSharding | None
    implementation: str


def prepare(
    x: Any,
    indices: Any,
    axis: Any = 0,
    *,
    mode: str = "fill",
    fill_value: Any = None,
    deterministic: bool = True,
    out_sharding: Any = None,
    implementation: str = "auto",
) -> Call:
    x = x if isinstance(x, Quantized) else operand("gather", "x", x)
    check_option("gather", "mode", mode, ("fill", "clip", "wrap", "raise"))
    if not isinstance(deterministic, bool | np.bool_):
        raise ValueError(f"gather: deterministic must be True or False; got {deterministic!r}.")
    shape = getattr(x, "shape", ())
    axis = _axis(axis, len(shape))
    indices = _indices(indices, shape[axis], axis, mode)
    options = _Options(
        axis,
        "fill" if mode == "raise" else mode,
        None if fill_value is None else _fill(fill_value, x),
        bool(deterministic),
        None if out_sharding is None else _sharding(out_sharding),
        route("gather", implementation),
    )
    return Call(_gather, options, (x, indices))


def _axis(axis: Any, rank: int) -> int:
    try:
        axis = operator.index(axis)
    except TypeError:
        raise ValueError(
            f"gather: axis must be an integer that is not traced; got {axis!r}."
        ) from None
    if not -rank <= axis < rank:
        accepted = f"axis must be in [{-rank}, {rank})" if rank else "x must have an axis"
        raise ValueError(f"gather: {accepted}; got axis {axis} for x of rank {rank}.")
    return axis % rank


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _indices(indices: Any, size: Any, axis: int, mode: str, name: str = "indices") -> Any:
    """Checked indices as a JAX array, a spec, or a NumPy array that JAX will not truncate."""
    if isinstance(indices, list | tuple | range):
        if not all(map(_is_integer, indices)):
            return _stack(
                [_indices(i, size, axis, mode, "each index") for i in indices], size, mode
            )
        # As objects, since NumPy makes floats of some mixes of large integers.
        indices = np.array([int(i) for i in indices], dtype=object)
    elif _is_integer(indices) and isinstance(indices, int):
        indices = np.array(indices, dtype=object)
    else:
        indices = jnp.asarray(indices) if export.is_symbolic_dim(indices) else indices
        indices = operand("gather", name, indices)
        if not isinstance(indices, Array | jax.ShapeDtypeStruct):
            indices = np.asarray(indices)
        if getattr(indices.dtype, "kind", None) not in ("i", "u"):
            check_dtype("gather", "indices", indices, "integers", jnp.integer)
    if mode == "raise":
        _check_range(indices, size, axis)
    return _narrow(indices, size, mode) if isinstance(indices, np.ndarray) else indices


def _stack(items: list[Any], size: Any, mode: str) -> Any:
    """The items of a list as one array. Promotion would wrap or round some mixes of dtypes."""
    if any(isinstance(item, jax.ShapeDtypeStruct) for item in items):
        raise TypeError("gather: each index must be an array or an integer; got a spec in a list.")
    if len({item.shape for item in items}) > 1:
        raise ValueError("gather: nested lists of indices must have equal lengths.")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))

    def signed(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item if item.dtype == dtype else _narrow(item.astype(object), size, mode)
        if item.dtype == f"u{dtype.itemsize}":
            item = positions(item, size, "fill" if mode == "raise" else mode)
        return item.astype(dtype)

    on_device = any(isinstance(item, Array) for item in items)
    return (jnp if on_device else np).stack([signed(item) for item in items])


def _check_range(indices: Any, size: Any, axis: int) -> None:
    # An empty axis is an error of shape, which the primitive reports in every mode.
    if isinstance(indices, jax.ShapeDtypeStruct) or indices.size == 0 or size == 0:
        return
    concrete = isinstance(indices, Array) and not isinstance(indices, jax.core.Tracer)
    if concrete and indices.is_fully_addressable:
        indices = np.asarray(indices)  # A check on the device would compile, in a plan's call too.
    message = f"gather: index {{}} is out of range for axis {axis}, whose size is {{}}."
    if isinstance(indices, np.ndarray) and not export.is_symbolic_dim(size):
        if indices.dtype.kind not in "iuO":  # NumPy cannot compare sub-byte integers with any size.
            indices = indices.astype(np.int8)
        outside = indices[np.asarray((indices < -size) | (indices >= size))]
        if outside.size:
            raise IndexError(message.format(outside[0], size))
        return
    if isinstance(indices, np.ndarray):
        indices = _narrow(indices, size, "fill")
    with jax.ensure_compile_time_eval():  # Constant indices stay constant inside jit.
        lowest, highest = jnp.min(indices), jnp.max(indices)
    if not isinstance(lowest, jax.core.Tracer) and not export.is_symbolic_dim(size):
        _check_range(np.array([int(lowest), int(highest)], dtype=object), size, axis)
        return
    # Compare as unsigned, at a width that holds both. ~i is -i - 1.
    wide = jnp.result_type(f"u{max(indices.dtype.itemsize, 4)}")
    for index in lowest, highest:
        distance = jnp.where(index < 0, ~index, index).astype(wide)
        last = size - 1 if export.is_symbolic_dim(size) else min(size - 1, np.iinfo(wide).max)
        checkify.check(distance <= jnp.asarray(last, wide), message.format("{}", size), index)


def _narrow(indices: np.ndarray, size: Any, mode: str) -> np.ndarray:
    """Indices with the same meaning, in a dtype that JAX will not truncate."""
    dtype = jax.dtypes.canonicalize_dtype(np.int64 if indices.dtype == object else indices.dtype)
    if dtype == indices.dtype:
        return indices
    info = np.iinfo(dtype)
    if indices.size == 0 or info.min <= indices.min() <= indices.max() <= info.max:
        return indices.astype(dtype)
    if size > info.max if not export.is_symbolic_dim(size) else mode == "wrap":
        raise ValueError(
            f"gather: for an axis of size {size}, indices must fit {dtype}; got some in "
            f"[{indices.min()}, {indices.max()}]. Set jax_enable_x64 to use 64-bit indices."
        )
    narrowed = indices % max(size, 1) if mode == "wrap" else np.clip(indices, info.min, info.max)
    return np.asarray(narrowed, dtype)


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _fill(value: Any, x: Any) -> Fill:
    dtype = x.dtype if isinstance(x, Quantized) or _is_key(x) else jnp.result_type(x)
    if _is_key(x) or _is_key(value):
        raise ValueError(f"gather: PRNG keys have no fill_value; got {value!r} for {dtype} data.")
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        raise ValueError(f"gather: fill_value must be a scalar that is not traced; got {value!r}.")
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
        raise ValueError(
            f"gather: fill_value must be a value of x's dtype, {dtype}; got {value!r}."
        )
    with np.errstate(over="ignore"):
        return Fill.of(number, dtype)


def _default_fill(x: Array) -> Fill:
    if jnp.issubdtype(x.dtype, jnp.integer):
        info = jnp.iinfo(x.dtype)
        return Fill.of(info.min or info.max, x.dtype)
    return Fill.of(True if x.dtype == np.bool_ else np.nan, x.dtype)


def _sharding(sharding: Any) -> NamedSharding:
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    elif isinstance(sharding, PartitionSpec):
        mesh, spec = jax.sharding.get_abstract_mesh(), sharding
    else:
        raise ValueError(
            f"gather: out_sharding must be a NamedSharding or a PartitionSpec; got {sharding!r}."
        )
    if mesh.empty or not set(jax.tree.leaves(spec.partitions)) <= set(mesh.explicit_axes):
        raise ValueError(
            f"gather: out_sharding must name explicit axes of its mesh, or of the one that "
            f"jax.set_mesh set; got {spec} with the explicit axes {mesh.explicit_axes}."
        )
    return NamedSharding(mesh, spec)


@traced
def _gather(options: _Options, x: Any, indices: Array) -> Any:
    if isinstance(x, Quantized):
        options = options._replace(fill=options.fill or Fill.of(x.zero_point, x.dtype))
        return jax.tree.map(lambda values: _gather(options, values, indices), x)
    if _is_key(x):
        data = _gather(options, jax.random.key_data(x), indices)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    params = options._replace(fill=options.fill or _default_fill(x))._asdict()
    return bind(gather_p, x, indices, batch_dims=0, **params)
