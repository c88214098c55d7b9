"""QASYMM8 data: bytes with a scale and a zero point."""

import dataclasses
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.operands import check_dtype, check_real, operand


def _real_number(value: Any) -> float:
    """`float`, without its reading of strings, complex numbers and arrays of one element."""
    if isinstance(value, str | bytes) or np.ndim(value) or np.iscomplexobj(value):
        raise TypeError
    return float(value)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Asymmetric 8-bit data: ``real = scale * (values - zero_point)``.

    A pytree whose one leaf is `values`. The two parameters are static.

    Attributes:
        values: a uint8 or int8 array.
        scale: a positive number.
        zero_point: the integer that stands for 0, in the range of the values' dtype.

    Examples:
        >>> q = Quantized.from_float(np.array([-1.0, 0.0, 2.5]), scale=0.5, zero_point=127)
        >>> q.values
        Array([125, 127, 132], dtype=uint8)
        >>> q.dequantize()
        Array([-1. ,  0. ,  2.5], dtype=float32)
    """

    values: Array
    scale: float
    zero_point: int

    def __post_init__(self) -> None:
        values = operand("Quantized", "values", self.values)
        spec = values if hasattr(values, "dtype") else np.asarray(values)
        check_dtype("Quantized", "values", spec, "uint8 or int8", np.uint8, np.int8)
        try:
            scale, zero_point = _real_number(self.scale), operator.index(self.zero_point)
        except TypeError:
            raise TypeError(
                "Quantized: scale must be a number and zero_point an integer, and neither may be "
                f"traced; got {self.scale!r} and {self.zero_point!r}."
            ) from None
        if not 0 < scale < math.inf:
            raise ValueError(f"Quantized: scale must be positive and finite; got {scale}.")
        info = np.iinfo(values.dtype)
        if not info.min <= zero_point <= info.max:
            raise ValueError(
                f"Quantized: zero_point must be in [{info.min}, {info.max}] for {values.dtype}; "
                f"got {zero_point}."
            )
        vars(self).update(values=values, scale=scale, zero_point=zero_point)

    @classmethod
    def from_float(
        cls, x: ArrayLike, scale: float, zero_point: int, dtype: DTypeLike = np.uint8
    ) -> "Quantized":
        """The nearest values to `x`, with ties away from zero.

        Values out of range saturate, and NaN becomes the zero point.
        """
        checked = cls(np.zeros((), dtype), scale, zero_point)  # type: ignore[arg-type]
        x = operand("Quantized.from_float", "x", x)
        if isinstance(x, int) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu"):
            x = np.asarray(x, np.float64)  # With x64 off, JAX would wrap a wide integer.
        real = jnp.asarray(x)
        check_real("Quantized.from_float", "x", real)
        real = real if real.dtype == np.float64 else real.astype(np.float32)
        # XLA's quotient can be an ULP or two off, so a product decides which side of a tie it is.
        whole = jnp.floor(abs(real) / checked.scale)
        size = whole + (abs(real) >= (whole + 0.5) * checked.scale).astype(real.dtype)
        steps = jnp.where(jnp.isnan(real), 0, jnp.copysign(size, real))
        info = np.iinfo(checked.dtype)
        values = jnp.clip(steps + checked.zero_point, info.min, info.max).astype(dtype)
        return cls(values, scale, zero_point)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.values.dtype

    def dequantize(self) -> Array:
        """The real values, in float32."""
        return (jnp.asarray(self.values).astype(np.float32) - self.zero_point) * self.scale

    def tree_flatten(self) -> tuple[tuple[Array], tuple[float, int]]:
        return (self.values,), (self.scale, self.zero_point)

    @classmethod
    def tree_unflatten(cls, parameters: tuple[float, int], leaves: Any) -> "Quantized":
        # JAX builds trees of placeholders, which the checks would refuse.
        tree = object.__new__(cls)
        vars(tree).update(values=leaves[0], scale=parameters[0], zero_point=parameters[1])
        return tree
