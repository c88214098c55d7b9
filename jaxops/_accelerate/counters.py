"""Detects Python numbers that a function takes and returns updated, such as a step counter.

As static leaves they would compile the function again at each step of a loop. So they are returned
as arrays, as `jax.jit` returns them, and the next call traces them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxops._accelerate.arguments import Packed, is_array


def _numbers(packed: Packed, depth: int) -> list[tuple[int, Any, Any]]:
    """The position, value and pytree key of each Python number. One at the top has no key."""
    leaves = packed.layout.leaves
    places = [k for k, leaf in enumerate(leaves) if type(leaf) in (int, float)]
    paths = packed.layout.paths() if places else []
    return [(k, leaves[k], _key(paths[k], depth)) for k in places]


def _key(path: tuple, depth: int) -> Any:
    """Items of sequences have no key, since results need not be in the arguments' order."""
    return None if len(path) <= depth or hasattr(path[-1], "idx") else str(path[-1])


def _with_arrays(packed: Packed, places: set[int]) -> Packed:
    leaves = [jnp.asarray(x) if k in places else x for k, x in enumerate(packed.leaves)]
    return Packed.of_leaves(leaves, packed.layout.tree)


def with_counters_as_arrays(
    arguments: Packed, results: Packed, trace: Callable[[Packed], Packed]
) -> Packed:
    """The results of a call on ``(args, kwargs)``, with each updated counter as an array.

    `trace` gives the types of the results for other arguments. A result stays a Python number if
    the function cannot take the counter as an array, or does not compute the result from it.
    """
    given, sources, changed = _numbers(arguments, depth=2), set(), set()
    for place, value, key in _numbers(results, depth=0) if given else ():
        rivals = [(own != key, abs(value - old), k) for k, old, own in given if own in (key, None)]
        _, distance, source = min(rivals, default=(False, 0, 0))
        if distance:
            sources.add(source)
            changed.add(place)
    if not changed:
        return results
    try:
        traced = trace(_with_arrays(arguments, sources))
        if len(traced.leaves) != len(results.leaves):
            return results
        return _with_arrays(results, {k for k in changed if is_array(traced.leaves[k])})
    except Exception:  # The function needs the number itself, as for a shape or a branch.
        return results
