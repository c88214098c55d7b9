"""Deep snapshots of Python objects, so that a cache can detect when one has been mutated."""

import array
import collections
import dataclasses
import functools
import hashlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxops._accelerate.report import is_installed

_SCALARS = {int, bool, str, bytes, type(None)}
_SEQUENCES = list, tuple, set, frozenset, collections.deque


def key_of(value: Any) -> Any:
    """A cache key that separates 1, 1.0 and True, and 0.0 and -0.0, which Python finds equal."""
    return type(value), repr(value) if isinstance(value, float | complex) else value


class _Same:
    """Compares by identity. It holds the object by a weak reference where the type allows one."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and self._get() is other._get() is not None


def _is_of(value: Any, *packages: str) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return str(kind.__module__).partition(".")[0] in packages


def _attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, less its cached properties, which follow from the others."""
    attributes = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                attributes[name] = getattr(value, name)
    return {
        name: x
        for name, x in attributes.items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def contents(value: Any) -> list[Any]:
    """What a container or an instance of a class holds."""
    if isinstance(value, jax.Array | jax.core.Tracer | jax.Ref | np.generic | np.dtype):
        return []
    if isinstance(value, type | types.ModuleType | types.FunctionType):
        return []
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    items: Iterable[Any] = ()
    if isinstance(value, dict | types.MappingProxyType):
        items = *value, *value.values()
    elif isinstance(value, _SEQUENCES):
        items = value
    elif isinstance(value, np.ndarray):
        items = value.flat if value.dtype == object else ()
    elif callable(value) and _is_of(value, "jax", "jaxlib"):  # Its other attributes are caches.
        return [getattr(value, "__wrapped__", None)]
    attributes = _attributes(value)
    return [*items, *attributes, *attributes.values()]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _surroundings(value: Any) -> list[Any]:
    """The closure, defaults and globals of a function, or the class attributes of an object."""
    if isinstance(value, types.FunctionType):
        if value.__globals__.get("__package__") == __package__:  # Its closure holds caches.
            return [getattr(value, "__wrapped__", None)]
        found = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        if not is_installed(value.__code__.co_filename):
            names, spaces = dict.fromkeys(_names_in(value.__code__)), [value.__globals__]
            modules = (x for x in map(spaces[0].get, names) if isinstance(x, types.ModuleType))
            spaces += [vars(module) for module in modules if _is_users(module)]
            found += [space[name] for space in spaces for name in names if name in space]
        return found
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return [
        member
        for kind in kinds
        if _is_users(sys.modules.get(kind.__module__))
        for name, member in vars(kind).items()
        if not name.startswith("__") or name == "__call__"
    ]


@functools.cache
def _is_users(module: types.ModuleType | None) -> bool:
    path = getattr(module, "__file__", None)
    return module is sys.modules.get("__main__") or (path is not None and not is_installed(path))


def _digest(value: Any) -> Any:
    """A hash of the data in a mutable buffer, or None for any other value."""
    if isinstance(value, bytearray | array.array):
        return hashlib.sha256(value).digest()
    if not isinstance(value, np.ndarray) or value.dtype == object:
        return None
    if isinstance(value, np.memmap) and value.mode == "r":
        return _Same(value)
    return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()


def _token(value: Any, has_contents: bool) -> Any:
    """A comparable key for the value itself, apart from the objects that it contains."""
    kind = type(value)
    if (digest := _digest(value)) is not None:
        return kind, digest
    if isinstance(value, (dict, np.ndarray, types.MethodType, types.CellType, *_SEQUENCES)):
        return kind, getattr(value, "shape", None)
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if kind.__hash__ is object.__hash__ or isinstance(value, jax.Array | jax.core.Tracer | jax.Ref):
        return _Same(value)
    if has_contents:  # Its class compares by value, so an equal copy counts as the same.
        return kind, int(value) if isinstance(value, int) else None
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return key_of(value)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The state of some objects. Two snapshots are equal if nothing reachable has changed.

    Attributes:
        tracers: the `id` of each tracer in them.
    """

    tokens: tuple
    tracers: frozenset[int]

    @classmethod
    def of(cls, values: Iterable[Any], surroundings: bool) -> "Snapshot":
        """With `surroundings`, it also covers closures, globals and the attributes of classes."""
        tokens: list[Any] = []
        seen: dict[int, tuple[int, Any]] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            if type(value) in _SCALARS or type(value) is float:
                tokens.append(key_of(value))
            elif id(value) in seen:
                tokens.append(seen[id(value)][0])
            else:
                seen[id(value)], own = (len(seen), value), contents(value)
                inner = own + _surroundings(value) if surroundings else own
                tokens.append((_token(value, bool(own)), len(inner)))
                pending += inner
        tracers = (k for k, (_, value) in seen.items() if isinstance(value, jax.core.Tracer))
        return cls(tuple(tokens), frozenset(tracers))


def _is_equinox_state(value: Any) -> bool:
    """Its `set` returns a new state, and changes the old one only to mark it as used."""
    return "equinox.nn" in sys.modules and isinstance(value, sys.modules["equinox.nn"].State)


def watch(values: Iterable[Any], is_tracked: Callable[[Any], bool]) -> Callable[[], None]:
    """Returns a check that raises if the values were mutated, since tracing would lose that.

    Objects for which `is_tracked` holds are left to the caller.
    """
    seen: dict[int, tuple[Any, list[Any], Any]] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if id(value) not in seen and not (is_tracked(value) or _is_equinox_state(value)):
            seen[id(value)] = value, contents(value), _digest(value)
            pending += seen[id(value)][1]

    def check() -> None:
        for value, before, digest in seen.values():
            if list(map(id, contents(value))) != list(map(id, before)) or _digest(value) != digest:
                raise ValueError(
                    f"accelerate: the function changed a {type(value).__name__} among its "
                    "arguments, and a traced function would lose that change. Return the new "
                    "value instead."
                )

    return check
