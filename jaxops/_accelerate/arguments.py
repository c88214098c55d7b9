"""The arguments and results of an accelerated function. Only their arrays are traced."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_ARRAY = object()
"""Marks the place of an array among the static leaves."""


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct)


def _key(leaf: Any) -> Any:
    """What tells static leaves apart. Python finds 1, 1.0 and True equal, and 0.0 and -0.0."""
    return type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf


@dataclasses.dataclass(frozen=True, eq=False)
class _Layout:
    tree: Any
    leaves: tuple

    def __hash__(self) -> int:
        return hash(self.tree)

    def __eq__(self, other: Any) -> bool:
        keys = [(x.tree, *map(_key, x.leaves)) for x in (self, other) if isinstance(x, _Layout)]
        return keys[:1] == keys[1:]


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["layout"])
@dataclasses.dataclass(frozen=True)
class Packed:
    """Any pytree, as one whose only leaves are its arrays."""

    layout: _Layout
    arrays: Sequence[Any]

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        static = tuple(_ARRAY if _is_array(leaf) else leaf for leaf in leaves)
        return cls(_Layout(structure, static), [x for x, s in zip(leaves, static) if s is _ARRAY])

    def unpacked(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is _ARRAY else leaf for leaf in self.layout.leaves]
        return jax.tree.unflatten(self.layout.tree, leaves)

    def check_hashable(self) -> None:
        for leaf in self.layout.leaves:
            try:
                hash(leaf)
            except TypeError:
                raise TypeError(
                    "accelerate: a leaf of the arguments that is not an array is static, and must "
                    f"be hashable; got one of type {type(leaf).__name__}. Register its class as a "
                    "pytree, or let the function close over it."
                ) from None


def _contents(value: Any) -> list[Any]:
    """What a container or an instance of a class holds."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if _is_array(value) or isinstance(value, type | types.ModuleType | types.FunctionType):
        return []
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    attributes = getattr(value, "__dict__", {})
    # A cached property only remembers what the rest of the object implies.
    return [
        *(getattr(value, name, None) for name in slots if name != "__weakref__"),
        *(x for name, x in attributes.items() if not _is_cached(type(value), name)),
    ]


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), functools.cached_property)


def _is_equinox_state(value: Any) -> bool:
    """Its `set` returns a new state, and changes the old one only to mark it as used."""
    return "equinox.nn" in sys.modules and isinstance(value, sys.modules["equinox.nn"].State)


def refusing_changes(
    function: Callable[..., Any], is_tracked: Callable[[Any], bool]
) -> Callable[..., Any]:
    """`function`, which raises if it changes an argument, since a traced change would be lost.

    Objects for which `is_tracked` holds are left to the caller.
    """

    def checked(args: tuple, kwargs: dict[str, Any]) -> Any:
        seen: dict[int, tuple[Any, list[Any]]] = {}
        pending = [*args, *kwargs.values()]
        while pending:
            value = pending.pop()
            if id(value) not in seen and not (is_tracked(value) or _is_equinox_state(value)):
                seen[id(value)] = value, _contents(value)
                pending += seen[id(value)][1]
        result = function(*args, **kwargs)
        for value, before in seen.values():
            if list(map(id, _contents(value))) != list(map(id, before)):
                raise ValueError(
                    f"accelerate: the function changed a {type(value).__name__} among its "
                    "arguments, and a traced function would lose that change. Return the new "
                    "value instead."
                )
        return result

    return checked
