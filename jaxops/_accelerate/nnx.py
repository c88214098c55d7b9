"""Carries mutations of Flax NNX objects out of a traced function. jaxops never imports Flax."""

import sys
import types
from collections.abc import Callable
from typing import Any

import jax

_TAG = "jaxops.accelerate"
Function = Callable[[tuple, dict[str, Any]], Any]
"""A function that takes the positional arguments as a tuple, and the keywords as a dict."""


def _nnx() -> Any:
    return sys.modules["flax.nnx"]


def is_object(value: Any) -> bool:
    """Whether this is a module, a variable or another object whose state NNX tracks."""
    return "flax.nnx" in sys.modules and isinstance(value, _nnx().Pytree | _nnx().Variable)


def objects_in(tree: Any) -> list[Any]:
    return list(filter(is_object, jax.tree.leaves(tree, is_leaf=is_object)))


def unbound(f: Callable[..., Any]) -> tuple[Callable[..., Any], tuple]:
    """Splits `f` into a function and its leading arguments.

    If `f` is an NNX module or a method of one, the module becomes an argument, so that its state is
    read.
    """
    if is_object(f):
        return type(f).__call__, (f,)
    if isinstance(f, types.MethodType) and is_object(f.__self__):
        return f.__func__, (f.__self__,)
    return f, ()


def on_states(function: Function, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs `function` on objects that are rebuilt from their states. `on_objects` calls this."""
    args, kwargs = _nnx().from_tree((args, kwargs), ctxtag=_TAG, is_inner=True)
    objects = objects_in((args, kwargs))

    def snapshot() -> Any:
        leaves, tree = jax.tree.flatten(_nnx().to_tree(objects))
        return leaves, (tree, list(map(id, leaves)))

    before = snapshot()
    result = function(args, kwargs)
    # An unchanged object may belong to an outer transformation, where NNX would refuse an update.
    changed = objects if snapshot()[1] != before[1] else []
    return _nnx().to_tree((changed, result), ctxtag=_TAG)


def on_objects(function: Function, args: tuple, kwargs: dict[str, Any], update: bool) -> Any:
    """Calls `function` on the objects' states, and with `update` writes the new states back.

    `function` must call `on_states` inside the trace.
    """
    with _nnx().update_context(_TAG):
        states = function(*_nnx().to_tree((args, kwargs), ctxtag=_TAG))
        return _nnx().from_tree(states, ctxtag=_TAG, is_inner=False)[1] if update else None
