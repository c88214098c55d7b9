"""8-bit data with a scale and a zero point."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.errors import check_option
from jaxops._core.operands import check_dtype, check_real, operand
from jaxops._math.dtypes import working_dtype

_PARAMETERS = ("scale", "zero_point")


def _is_array(value: Any) -> bool:
    """Whether a parameter is a leaf. A scalar whose value is known is static."""
    return isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct) or bool(
        getattr(value, "ndim", 0)
    )


def _real_number(value: Any) -> float:
    """Like `float`, but raises TypeError for strings, complex numbers and one-element lists."""
    if isinstance(value, str | bytes) or np.ndim(value) or np.iscomplexobj(value):
        raise TypeError
    return float(value)


def _checked_array(name: str, value: Any, shape: tuple) -> Any:
    value = operand("Quantized", name, value)
    kind = ("floats", jnp.floating) if name == "scale" else ("integers", jnp.integer)
    check_dtype("Quantized", name, value, *kind)
    if value.ndim and (
        value.ndim != len(shape) or any(n not in (1, m) for n, m in zip(value.shape, shape))
    ):
        raise ValueError(
            f"Quantized: {name} must be a scalar, or have the rank of values and broadcast to "
            f"their shape {shape}; got the shape {value.shape}."
        )
    if value.ndim:
        return value
    # When `jax.vmap` or a scan stacks the leaves, a scalar would line up with the wrong axis.
    ones = (1,) * len(shape)
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(shape=ones)
    return value.reshape(ones)


def _check_range(name: str, value: Any, accepted: str, is_valid: Callable[[Any], Any]) -> None:
    """Checks a parameter's range on the host. Tracers and non-addressable shards are skipped."""
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return
    parts = [x.data for x in value.addressable_shards] if isinstance(value, Array) else [value]
    for part in map(np.asarray, jax.device_get(parts)):
        invalid = part[~np.asarray(is_valid(part))]
        if invalid.size:
            raise ValueError(f"Quantized: {name} must be {accepted}; got {invalid[0]}.")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An array with asymmetric 8-bit quantization: ``real = scale * (values - zero_point)``.

    `gather` and `gather_reduce` accept one as their table. `scale` and `zero_point` are each a
    scalar, or an array that has the rank of `values` and broadcasts to it, such as ``[rows, 1]``
    for per-row quantization.

    A Quantized is a pytree. A concrete scalar `scale` or `zero_point` is static. An array or a
    traced scalar is a leaf, as `values` is, so changing its value does not cause a recompilation. A
    traced scalar is reshaped to the rank of `values`. The constructor checks the range of `scale`
    and `zero_point` unless they are traced, and blocks on them if they are on a device.

    Attributes:
        values: a uint8 or int8 array.
        scale: the quantization step, which must be positive and finite.
        zero_point: the integer that represents 0, which must be in the range of the values' dtype.

    Examples:
        >>> q = Quantized.from_float(np.array([-1.0, 0.0, 2.5]), scale=0.5, zero_point=127)
        >>> q.values
        Array([125, 127, 132], dtype=uint8)
        >>> q.dequantize()
        Array([-1. ,  0. ,  2.5], dtype=float32)
    """

    values: Array
    scale: Any
    zero_point: Any
    _leaves = ("values",)  # The names of the attributes that are leaves.

    def __post_init__(self) -> None:
        values = operand("Quantized", "values", self.values)
        spec = values if hasattr(values, "dtype") else np.asarray(values)
        check_dtype("Quantized", "values", spec, "uint8 or int8", np.uint8, np.int8)
        parameters = {"scale": self.scale, "zero_point": self.zero_point}
        leaves = [name for name, value in parameters.items() if _is_array(value)]
        for name, as_number in ("scale", _real_number), ("zero_point", operator.index):
            if name in leaves:
                parameters[name] = _checked_array(name, parameters[name], values.shape)
                continue
            try:
                parameters[name] = as_number(parameters[name])
            except TypeError:
                raise TypeError(
                    "Quantized: scale must be a number and zero_point an integer, or either an "
                    f"array of them; got {self.scale!r} and {self.zero_point!r}."
                ) from None
        info = np.iinfo(values.dtype)
        _check_range(
            "scale", parameters["scale"], "positive and finite", lambda x: (x > 0) & (x < math.inf)
        )
        _check_range(
            "zero_point",
            parameters["zero_point"],
            f"in [{info.min}, {info.max}] for {values.dtype}",
            lambda x: (x >= info.min) & (x <= info.max),
        )
        vars(self).update(parameters, values=values, _leaves=("values", *leaves))

    @classmethod
    def from_float(
        cls,
        x: ArrayLike,
        scale: ArrayLike,
        zero_point: ArrayLike,
        dtype: DTypeLike = np.uint8,
        *,
        rounding: Literal["away", "even"] = "away",
    ) -> "Quantized":
        """Quantizes `x` to nearest. Out-of-range values saturate, and NaN becomes the zero point.

        By default a tie rounds away from zero, as in Samsung ONE. With ``rounding="even"`` it
        rounds to the even multiple of `scale`, as in ONNX and torch.
        """
        check_option("Quantized.from_float", "rounding", rounding, ("away", "even"))
        x = operand("Quantized.from_float", "x", x)
        checked = cls(jax.ShapeDtypeStruct(np.shape(x), dtype), scale, zero_point)  # type: ignore[arg-type]
        if isinstance(x, int) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu"):
            x = np.asarray(x, np.float64)  # With x64 off, JAX would wrap a 64-bit integer.
        real = jnp.asarray(x)
        check_real("Quantized.from_float", "x", real)
        real = real if real.dtype == np.float64 else real.astype(np.float32)
        step, zero = checked._parameters(real.dtype)
        # XLA's quotient can be off by an ULP or two, so a product decides which side of a tie x is
        # on.
        whole = jnp.floor(abs(real) / step)
        tie = (whole + 0.5) * step
        rises_at_tie = rounding == "away" or whole % 2 == 1
        size = whole + jnp.where(rises_at_tie, abs(real) >= tie, abs(real) > tie).astype(real.dtype)
        steps = jnp.where(jnp.isnan(real), 0, jnp.copysign(size, real))
        info = np.iinfo(checked.dtype)
        values = jnp.clip(steps + zero, info.min, info.max).astype(dtype)
        return checked._with_parts(values, checked.scale, checked.zero_point)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.values.dtype

    def dequantize(self, dtype: DTypeLike = np.float32) -> Array:
        """The real values, computed in float32 or wider and rounded to `dtype`."""
        check_dtype("Quantized.dequantize", "dtype", np.zeros((), dtype), "a float", jnp.floating)
        working = working_dtype(jax.dtypes.canonicalize_dtype(dtype))
        scale, zero_point = self._parameters(working)
        return ((jnp.asarray(self.values).astype(working) - zero_point) * scale).astype(dtype)

    def _parameters(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The scale and the zero point, as arrays of a float dtype."""
        return jnp.asarray(self.scale, dtype), jnp.asarray(self.zero_point, dtype)

    def _with_parts(self, values: Any, scale: Any, zero_point: Any) -> "Quantized":
        """A `Quantized` of the same pytree structure, without the checks."""
        tree = object.__new__(type(self))
        vars(tree).update(vars(self), values=values, scale=scale, zero_point=zero_point)
        return tree

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[float | None, int | None]]:
        scale, zero_point = (
            None if name in self._leaves else getattr(self, name) for name in _PARAMETERS
        )
        return tuple(getattr(self, name) for name in self._leaves), (scale, zero_point)

    @classmethod
    def tree_unflatten(
        cls, parameters: tuple[float | None, int | None], leaves: Any
    ) -> "Quantized":
        # JAX builds trees of placeholders, which the checks would refuse.
        tree, static = object.__new__(cls), dict(zip(_PARAMETERS, parameters))
        names = ("values", *(name for name, value in static.items() if value is None))
        vars(tree).update(static | dict(zip(names, leaves)), _leaves=names)
        return tree
