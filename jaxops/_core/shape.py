"""Samsung ONE's ``ir::Shape``, as a tuple."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax import export
from jax.typing import DTypeLike

from jaxops._core.errors import check_option

_LAYOUTS = ("NHWC", "NCHW")


class FeatureShape(NamedTuple):
    """The dimensions of a feature map by name, as `Shape.as_feature` returns them."""

    batch: Any
    depth: Any
    height: Any
    width: Any


@functools.cache
def _shared_scope() -> export.SymbolicScope:
    return export.SymbolicScope()


def _dimension(value: Any) -> Any:
    if export.is_symbolic_dim(value):
        return value
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(
            f"Shape: a dimension must be an integer or a symbolic dimension; got {value!r}."
        ) from None
    if size < Shape.UNSPECIFIED:
        raise ValueError(
            f"Shape: a dimension must be 0 or more, or Shape.UNSPECIFIED (-1); got {size}."
        )
    return size


def _integer(method: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"Shape.{method}: the {name} must be an integer; got {value!r}.") from None


class Shape(tuple):
    """An immutable, hashable shape, modelled on Samsung ONE's ``ir::Shape``.

    It is a tuple, so JAX and NumPy accept it wherever they take a shape. A dimension is an integer,
    `UNSPECIFIED` (-1) for a size that is not known yet, or one of JAX's symbolic dimensions.

    Examples:
        >>> image = Shape((1, 224, 224, 3))
        >>> image.convert("NHWC", "NCHW")
        Shape((1, 3, 224, 224))
        >>> image.num_elements()
        150528
        >>> Shape((5,)).extend_rank(3) == (1, 1, 5)
        True
    """

    __slots__ = ()

    UNSPECIFIED = -1
    """A dimension that is not known yet."""
    MAX_RANK = 6
    """The highest rank that Samsung ONE supports. `Shape` itself has no limit."""

    def __new__(cls, dims: Iterable[Any] = ()) -> "Shape":
        try:
            values = iter(dims)
        except TypeError:
            raise TypeError(
                f"Shape: expected a sequence of dimensions; got {dims!r}. Use Shape(({dims!r},)) "
                f"for one dimension, or Shape.of_rank({dims!r}) for that rank."
            ) from None
        return super().__new__(cls, map(_dimension, values))

    def __repr__(self) -> str:
        return f"Shape({self.dims!r})" if self else "Shape()"

    @classmethod
    def of_rank(cls, rank: int) -> "Shape":
        """A shape with `rank` dimensions, all of size 0."""
        rank = _integer("of_rank", "rank", rank)
        if rank < 0:
            raise ValueError(f"Shape.of_rank: the rank must be 0 or more; got {rank}.")
        return cls((0,) * rank)

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self)

    @property
    def dims(self) -> tuple[Any, ...]:
        """The dimensions, as a plain tuple."""
        return tuple(self)

    @property
    def has_unspecified_dims(self) -> bool:
        """Whether any dimension is `UNSPECIFIED`."""
        return self.UNSPECIFIED in self

    def num_elements(self) -> Any:
        """The exact number of elements: 1 at rank 0. Every dimension must be specified."""
        if self.has_unspecified_dims:
            raise ValueError(f"Shape.num_elements: {self} has an unspecified dimension.")
        return math.prod(self)

    def _check_index(self, method: str, i: int) -> None:
        if not 0 <= _integer(method, "index", i) < self.rank:
            raise IndexError(f"Shape.{method}: index {i} is outside [0, {self.rank}) for {self}.")

    def dim(self, i: int) -> Any:
        """Dimension `i`, counted from the outermost. ``dim(0)`` is 1 at rank 0."""
        if not self and _integer("dim", "index", i) == 0:
            return 1
        self._check_index("dim", i)
        return self[i]

    def with_dim(self, i: int, d: Any) -> "Shape":
        """This shape with dimension `i` set to `d`."""
        self._check_index("with_dim", i)
        return Shape((*self[:i], d, *self[i:][1:]))

    def prepend(self, d: Any) -> "Shape":
        """This shape with a new outermost dimension."""
        return Shape((d, *self))

    def append(self, d: Any) -> "Shape":
        """This shape with a new innermost dimension."""
        return Shape((*self, d))

    def extend_rank(self, rank: int) -> "Shape":
        """This shape, padded to `rank` with leading dimensions of size 1."""
        rank = _integer("extend_rank", "rank", rank)
        if rank < self.rank:
            raise ValueError(
                f"Shape.extend_rank: the rank must be {self.rank} or more for {self}; got {rank}."
            )
        return Shape((1,) * (rank - self.rank) + self)

    def as_feature(self) -> FeatureShape:
        """The named dimensions of this shape, which must have rank 4 and is read as NHWC."""
        if self.rank != 4:
            raise ValueError(f"Shape.as_feature: the rank must be 4; got {self}.")
        return FeatureShape(*self.convert("NHWC", "NCHW"))

    def convert(self, source: str, target: str) -> "Shape":
        """Permutes between the layouts "NHWC" and "NCHW". A shape of rank below 4 is unchanged."""
        check_option("Shape.convert", "source", source, _LAYOUTS)
        check_option("Shape.convert", "target", target, _LAYOUTS)
        if self.rank > 4:
            raise ValueError(f"Shape.convert: the rank must be 4 or less; got {self}.")
        return Shape(self[source.index(axis)] for axis in target) if self.rank == 4 else self

    def spec(
        self, dtype: DTypeLike, scope: export.SymbolicScope | None = None
    ) -> jax.ShapeDtypeStruct:
        """A `jax.ShapeDtypeStruct` for `jax.export`, with unspecified dimensions made symbolic.

        Unspecified dimension ``i`` becomes the variable ``dim<i>`` of `scope`. So two specs in one
        export that both leave dimension ``i`` unspecified must have the same size there. For sizes
        that vary independently, put your own symbolic dimensions in the shape. The default scope is
        that of the shape's symbolic dimensions or, if it has none, one that all shapes share.
        """
        if scope is None:
            scope = next((d.scope for d in self if export.is_symbolic_dim(d)), _shared_scope())
        dims = [
            export.symbolic_shape(f"dim{i}", scope=scope)[0] if d == self.UNSPECIFIED else d
            for i, d in enumerate(self)
        ]
        return jax.ShapeDtypeStruct(dims, dtype)
