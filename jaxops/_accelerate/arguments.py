"""Splits the arguments and results of an accelerated function into arrays and static leaves.

Only the arrays are traced.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxops._accelerate.libraries import check_not_linen
from jaxops._accelerate.snapshots import key_of

_ARRAY = object()
"""Marks the place of an array among the static leaves."""


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The static part of a pytree: its structure, and the leaves that are not arrays."""

    tree: Any
    leaves: tuple

    def __hash__(self) -> int:
        return hash(self.tree)

    def __eq__(self, other: Any) -> bool:
        keys = [(x.tree, *map(key_of, x.leaves)) for x in (self, other) if isinstance(x, Layout)]
        return keys[:1] == keys[1:]

    @property
    def static(self) -> list[Any]:
        return [leaf for leaf in self.leaves if leaf is not _ARRAY]

    def paths(self) -> list[tuple]:
        """The keys that lead to each leaf."""
        tree = jax.tree.unflatten(self.tree, [_ARRAY] * len(self.leaves))
        return [path for path, _ in jax.tree.leaves_with_path(tree)]


@dataclasses.dataclass(frozen=True)
class Packed:
    """Wraps a pytree so that JAX sees only its arrays as leaves, and the rest as static data."""

    layout: Layout
    arrays: Sequence[Any]

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        return cls.of_leaves(*jax.tree.flatten(tree))

    @classmethod
    def of_leaves(cls, leaves: Sequence[Any], structure: Any) -> "Packed":
        static = tuple(_ARRAY if is_array(leaf) else leaf for leaf in leaves)
        return cls(Layout(structure, static), [x for x, s in zip(leaves, static) if s is _ARRAY])

    @property
    def leaves(self) -> list[Any]:
        arrays = iter(self.arrays)
        return [next(arrays) if leaf is _ARRAY else leaf for leaf in self.layout.leaves]

    def unpacked(self) -> Any:
        return jax.tree.unflatten(self.layout.tree, self.leaves)

    def without_static_leaves(self) -> "Packed":
        leaves = tuple(leaf if leaf is _ARRAY else 0 for leaf in self.layout.leaves)
        return Packed(Layout(self.layout.tree, leaves), self.arrays)

    def _named_arrays(self) -> tuple[list[tuple[str, Any]], Layout]:
        """Flattens with keys, so that JAX's messages name an array by the user's own path."""
        paths = zip(self.layout.paths(), self.layout.leaves)
        names = [keystr(path) for path, leaf in paths if leaf is _ARRAY]
        return list(zip(names, self.arrays)), self.layout


jax.tree_util.register_pytree_with_keys(
    Packed,
    Packed._named_arrays,
    lambda layout, arrays: Packed(layout, list(arrays)),
    lambda packed: (packed.arrays, packed.layout),
)


def traceable(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple:
    """Returns ``(wrapper, args, kwargs)`` for tracing. The wrapper takes and returns `Packed`.

    The wrapper closes over the static leaves, which JAX's caches would otherwise keep alive.
    """
    given = {key: Packed.of(x) for key, x in (*enumerate(args), *kwargs.items())}

    def of_arrays(*args: Packed, **kwargs: Packed) -> Packed:
        traced: dict[Any, Packed] = {**dict(enumerate(args)), **kwargs}
        values: Any = {
            key: Packed(x.layout, traced[key].arrays).unpacked() for key, x in given.items()
        }
        positional = [values.pop(k) for k in range(len(args))]
        return Packed.of(function(*positional, **values))

    bare = {key: x.without_static_leaves() for key, x in given.items()}
    return named_after(function, of_arrays), [bare.pop(k) for k in range(len(args))], bare


def named_after(f: Callable[..., Any], wrapper: Any) -> Any:
    """Labels `wrapper` so that JAX's messages show the name, file and parameters of `f`."""
    source: Any = inspect.unwrap(f)
    while isinstance(source, functools.partial):
        source = inspect.unwrap(source.func)
    wrapper.__name__ = getattr(f, "__name__", getattr(source, "__name__", type(f).__name__))
    wrapper.__wrapped__ = source if hasattr(source, "__code__") else type(source).__call__
    with contextlib.suppress(ValueError, TypeError):  # Some built-in functions have no signature.
        wrapper.__signature__ = inspect.signature(f)
    return wrapper


def _named_leaves(f: Callable[..., Any], args: tuple, kwargs: Any) -> Iterator[tuple[str, Any]]:
    try:
        named = inspect.signature(f).bind(*args, **kwargs).arguments
    except (ValueError, TypeError):
        named = {"args": args, "kwargs": kwargs}
    for name, value in named.items():
        yield from ((name + keystr(path), x) for path, x in jax.tree.leaves_with_path(value))


def check_hashable(f: Callable[..., Any], arguments: Packed) -> None:
    """Raises if a static leaf of ``(args, kwargs)`` is not hashable."""
    for leaf in arguments.layout.static:
        try:
            hash(leaf)
        except TypeError:
            check_not_linen(leaf)
            name = next(name for name, x in _named_leaves(f, *arguments.unpacked()) if x is leaf)
            raise TypeError(
                "accelerate: a leaf of the arguments that is not an array is static, and must be "
                f"hashable; got one of type {type(leaf).__name__} as {name}. Register its class as "
                "a pytree, or let the function close over it."
            ) from None
