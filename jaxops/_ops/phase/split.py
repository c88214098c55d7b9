"""Double-float arithmetic: pairs of float32 that keep most of a float64's bits with x64 off."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import compat
from jaxops._core.elementwise import broadcast_like
from jaxops._core.operands import align_ranks, check_real, operand
from jaxops._core.primitive import bind
from jaxops._math.pairs import joined
from jaxops._ops.phase.split_comparisons import order
from jaxops._ops.phase.split_primitives import split_arithmetic_p, split_sum_p


def _operator(symbol: str, reflected: bool = False) -> Callable[["Split", Any], "Split"]:
    def method(self: "Split", other: Any) -> "Split":
        op, (left, right) = f"Split {symbol}", (other, self) if reflected else (self, other)
        a, b = _keep_bits(op, "the left operand", left), _keep_bits(op, "the right operand", right)
        return _binary(symbol, a, b)

    return method


def _comparison(symbol: str, holds: Callable[[Array, int], Array]) -> Callable[["Split", Any], Any]:
    def method(self: "Split", other: Any) -> Array:
        is_numeric = hasattr(other, "shape") or isinstance(other, Number | list | tuple)
        if symbol in ("==", "!=") and not is_numeric:
            return NotImplemented  # As for a JAX array, ``x == None`` is False.
        op = f"Split {symbol}"
        return holds(order(op, _terms(op, self), _terms(op, other)), 0)

    return method


def _refused(symbol: str) -> Callable[..., NoReturn]:
    def method(*_: Any) -> NoReturn:
        raise TypeError(
            f"Split does not support {symbol}. It has +, -, *, /, comparisons, sqrt, sum and "
            "cumsum. For anything else, round it first with .astype(jnp.float32)."
        )

    return method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A double-float array: each number is the unevaluated sum of two float32s. `split` makes one.

    Use it for a phase, a position or a time that needs more than float32's precision while x64 is
    off. It supports ``+``, ``-``, ``*`` and ``/`` with a Split, an array or a number on either
    side, as well as negation and indexing. Each operation is accurate to at least 44 bits, for
    magnitudes from ``2**-80`` to ``2**120``. A Python or NumPy float64 operand is split, and not
    rounded to float32. Infinities and NaN behave as they do in floats. With x64 on, a float64 array
    operand is split too, and the result is still a Split.

    `jax.numpy` functions do not accept a Split. Call `astype` to round it to a JAX array, or
    `np.asarray` to get a NumPy float64 array.

    A comparison returns an array of booleans, so a Split is unhashable, as an array is. Comparisons
    are exact and round neither side: ``split(0.1) == 0.1`` is false, since a Split has fewer bits
    than a float64.

    Derivatives are float32. Do not use a Split as a trainable parameter: `high` and `low` each
    receive the whole gradient, so an optimiser would take twice the intended step, and the step in
    `high` would be rounded. Instead, train a float32 offset that is added to a fixed Split, as the
    example does.

    When you cast a model's pytree to 16 bits, leave its Splits out of the cast. The ops raise
    TypeError for a Split with 16-bit leaves.

    Attributes:
        high: the number, rounded to float32.
        low: the remainder after that rounding. An operand need not be normalised: any `high` and
            `low` with the right sum are accepted.

    Examples:
        >>> print(f"{np.asarray(1 / split(3.0) + 1000):.10f}")
        1000.3333333333
        >>> distance = split(0.05)
        >>> def loss(offset):
        ...     return ((distance + offset - 0.0500000001) * 1e10).astype(jnp.float32) ** 2
        >>> print(f"{loss(0.0):.3f} {jax.grad(loss)(0.0):.3g}")
        1.000 -2e+10
    """

    high: Array
    low: Array

    __array_ufunc__ = None  # A NumPy array on the left of an operator then defers to the Split.

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)

    __eq__ = _comparison("==", operator.eq)  # type: ignore[assignment]
    __ne__ = _comparison("!=", operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __hash__ = None  # type: ignore[assignment]

    __pow__ = __rpow__ = _refused("**")
    __mod__ = __rmod__ = _refused("%")
    __floordiv__ = __rfloordiv__ = _refused("//")
    __matmul__ = __rmatmul__ = _refused("@")
    __abs__ = _refused("abs")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return jnp.broadcast_shapes(np.shape(self.high), np.shape(self.low))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("Split: a scalar has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __iter__(self) -> Iterator["Split"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Split":
        return jax.tree.map(lambda x: x[index], _uniform("Split[]", self))

    def __neg__(self) -> "Split":
        return jax.tree.map(lax.neg, _uniform("-Split", self))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        check_not_narrowed("np.asarray", "the operand", self)
        if compat.is_converted_by_jax():
            raise TypeError("Split is not a JAX array. Round it first with .astype(jnp.float32).")
        if copy is False:
            raise ValueError("Split: a float64 array cannot be made of it without a copy.")
        high, low = (np.asarray(x, np.float64) for x in (self.high, self.low))
        return np.asarray(joined(high, low), dtype)  # type: ignore[arg-type]

    def reshape(self, *shape: Any, **options: Any) -> "Split":
        """The same numbers in another shape. It takes what `jax.Array.reshape` takes."""
        return jax.tree.map(lambda x: x.reshape(*shape, **options), _uniform("Split.reshape", self))

    def astype(self, dtype: DTypeLike) -> Array:
        """The numbers as an ordinary array, rounded once to a float or complex `dtype`."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"Split.astype: dtype must be float or complex; got {np.dtype(dtype)}.")
        width = jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).bits
        pair = _uniform("Split.astype", self)
        if width < 32:
            return _arithmetic("Split.astype", "round_to_odd", pair).high.astype(dtype)
        return joined(*(x.astype(f"f{width // 8}") for x in (pair.high, pair.low))).astype(dtype)

    def sqrt(self) -> "Split":
        """The square root."""
        return _arithmetic("Split.sqrt", "sqrt", _uniform("Split.sqrt", self))

    def sum(
        self,
        axis: int | Sequence[int] | None = None,
        *,
        dtype: None = None,
        out: None = None,
        keepdims: bool = False,
    ) -> "Split":
        """Sums over the given axes, or all. The error is at most ``2**-44 * sum(abs(terms))``.

        `dtype` and `out` exist only because `np.sum` passes them, and both must be None.
        """
        if dtype is not None or out is not None:
            raise TypeError(
                "Split.sum: dtype and out must be None, since the sum is a new Split. Round it "
                "with .astype, or sum np.asarray of the Split."
            )
        pair = _uniform("Split.sum", self)
        axes = _axes("Split.sum", range(pair.ndim) if axis is None else axis, pair.ndim)
        sums = _summed(pair, axes, running=0)
        return jax.tree.map(lambda x: lax.expand_dims(x, axes), sums) if keepdims else sums

    def cumsum(self, axis: int | None = None) -> "Split":
        """The cumulative sum along an axis, or of the flattened array.

        Each element is as accurate as the result of `sum`. The example accumulates the phase of an
        oscillator over two chunks of a signal.

        Examples:
            >>> first = split(jnp.full(3, 440.0)).cumsum()
            >>> second = first[-1] + split(jnp.full(2, 441.0)).cumsum()
            >>> print(np.asarray(second))
            [1761. 2202.]
        """
        pair = _uniform("Split.cumsum", self)
        if axis is None:
            pair, axis = pair.reshape(-1), 0
        return _summed(pair, _axes("Split.cumsum", [axis], pair.ndim), running=1)


def split(a: ArrayLike | Split) -> Split:
    """Converts `a` to a `Split`, a pair of float32 arrays that keeps 48 bits of a float64.

    With x64 off, JAX rounds a float64 argument of a jitted function to float32. Call `split`
    outside the function and pass the result, and the extra bits survive. `grad` and `vmap` round
    the arguments that they transform in the same way. Splitting such an argument inside the
    function is too late, since its bits are already lost. `phasor` takes a Split as either operand.

    Examples:
        >>> pair = split(0.1)
        >>> print(pair.high, pair.low)
        0.1 -1.4901161e-09
    """
    if isinstance(a, Split):
        check_not_narrowed("split", "a", a)
        return a
    a = operand("split", "a", a)
    if isinstance(a, Array):
        return _split(a)
    return jax.tree.map(jnp.asarray, split_on_host("split", "a", a))


def check_not_narrowed(op: str, name: str, pair: Split) -> None:
    """Raises TypeError if a cast of a whole pytree, such as a model, has rounded the leaves."""
    for part in pair.high, pair.low:
        dtype = getattr(part, "dtype", None)
        if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
            raise TypeError(
                f"{op}: {name} is a Split whose leaves must stay float32; got {dtype}, which has "
                "lost most of its bits. Keep the Split out of the cast, for example with "
                "is_leaf=lambda x: isinstance(x, jaxops.Split) in jax.tree.map."
            )


def split_on_host(op: str, name: str, a: Any) -> Split:
    """`split` of a Python or NumPy value, with NumPy arrays as its leaves."""
    if isinstance(a, int) and a.bit_length() > 128:
        raise ValueError(f"{op}: {name} must be within float32's range; got {a.bit_length()} bits.")
    a = np.asarray(a, np.float64 if isinstance(a, int) else None)
    check_real(op, name, a)
    a = a.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        high = a.astype(np.float32)
        low = np.where(np.isfinite(high), a - high, 0).astype(np.float32)
    if np.any(np.isinf(high) & np.isfinite(a)):
        largest = np.abs(a[np.isfinite(a)]).max()
        raise ValueError(f"{op}: {name} must be within float32's range; got {largest:g}.")
    return Split(high, low)  # type: ignore[arg-type]


@functools.partial(jax.jit, inline=True)
def _split(a: Array) -> Split:
    check_real("split", "a", a)
    if jnp.issubdtype(a.dtype, jnp.integer) and a.dtype.itemsize == 4:
        low = jnp.where((a > 2**24) | (a < (-(2**24) if a.dtype.kind == "i" else 0)), a & 255, 0)
        return Split((a - low).astype(np.float32), low.astype(np.float32))
    if a.dtype.itemsize < 8:
        return Split(a.astype(np.float32), jnp.zeros_like(a, np.float32))
    return Split(*split_arithmetic_p.bind(a.astype(np.float64), operation="split"))


def _keep_bits(op: str, name: str, value: Any) -> Any:
    """An operand in a form that `jax.jit` will not round: a real array, or a Split of float32."""
    if isinstance(value, Split):
        check_not_narrowed(op, name, value)
        leaves = value.high, value.low
        if all(getattr(x, "dtype", None) == np.dtype(np.float32) for x in leaves):
            return Split(*(operand(op, name, x) for x in leaves))
        return _binary("+", *(_keep_bits(op, name, x) for x in leaves))
    value = operand(op, name, value)
    if not isinstance(value, Array) and np.asarray(value).dtype.itemsize >= 8:
        return split_on_host(op, name, value)
    check_real(op, name, np.asarray(value) if isinstance(value, bool) else value)
    return value


def _terms(op: str, value: Any) -> list:
    """The terms whose exact sum is `value`."""
    if not isinstance(value, Split):
        return [value]
    check_not_narrowed(op, "an operand", value)
    return [value.high, value.low]


def _uniform(op: str, pair: Split) -> Split:
    """The same numbers, with leaves that are float32 JAX arrays of one shape and sharding."""
    leaves = list(map(jnp.asarray, jax.tree.leaves(_keep_bits(op, "the operand", pair))))
    if jax.typeof(leaves[0]) == jax.typeof(leaves[1]):
        return Split(*leaves)
    like = jax.make_jaxpr(lax.add)(*align_ranks(op, leaves)).out_avals[0]
    return Split(*(broadcast_like(x, like) for x in leaves))


def _axes(op: str, axis: Any, ndim: int) -> tuple[int, ...]:
    """The checked axes, sorted and non-negative."""
    given = list(axis) if isinstance(axis, Sequence) else [axis]
    try:
        axes = sorted(
            {operator.index(a) % ndim for a in given if -ndim <= operator.index(a) < ndim}
        )
    except TypeError:
        raise TypeError(f"{op}: an axis must be a static integer; got {given}.") from None
    if len(axes) != len(given):
        raise ValueError(f"{op}: the axes must differ and lie in [{-ndim}, {ndim}); got {given}.")
    return tuple(axes)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _arithmetic(op: str, operation: str, *numbers: Split) -> Split:
    leaves = align_ranks(op, list(map(jnp.asarray, jax.tree.leaves(numbers))))
    return Split(*bind(split_arithmetic_p, *leaves, operation=operation))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _binary(symbol: str, a: Array | Split, b: Array | Split) -> Split:
    a, b = (x if isinstance(x, Split) else _split(jnp.asarray(x)) for x in (a, b))
    operation = {"+": "add", "-": "add", "*": "multiply", "/": "divide"}[symbol]
    return _arithmetic(f"Split {symbol}", operation, a, -b if symbol == "-" else b)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _summed(pair: Split, axes: tuple[int, ...], running: int) -> Split:
    return Split(*bind(split_sum_p, pair.high, pair.low, axes=axes, running=running))
