"""The cache of compiled programs for an accelerated function, and its invalidation."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxops._accelerate import nnx
from jaxops._accelerate.arguments import Packed, check_hashable, named_after
from jaxops._accelerate.counters import with_counters_as_arrays
from jaxops._accelerate.graph import Scope
from jaxops._accelerate.snapshots import Snapshot, watch
from jaxops._accelerate.walk import Walk

_SETS, _STATES = 2048, 4
"""Cache sizes: the sets of static leaves, and for each set the snapshots of their contents.

A program keeps the arrays of its snapshot alive, so an object that is mutated at each step must not
accumulate many programs.
"""


def pure(f: Callable[..., Any], has_objects: bool) -> Callable[..., Any]:
    """`f` as a pure function. It returns changes to NNX arguments, and raises if others change."""

    def checked(args: tuple, kwargs: dict[str, Any]) -> Any:
        check = watch([*args, *kwargs.values()], nnx.is_object)
        result = f(*args, **kwargs)
        check()
        return result

    def function(*args: Any, **kwargs: Any) -> Any:
        return nnx.on_states(checked, args, kwargs) if has_objects else checked(args, kwargs)

    return named_after(f, function)


def _check_results(results: Packed, given: frozenset[int]) -> None:
    for leaf in results.layout.static:
        if Snapshot.of([leaf], surroundings=False).tracers - given:
            raise TypeError(
                f"accelerate: the function returned a {type(leaf).__name__} that holds traced "
                "arrays, and is not a pytree. Register its class as one, or return the arrays."
            )


class Programs:
    """Calls a function as `jax.jit` would, but retraces it if a static leaf has been mutated.

    It refers to the function only through `get`, which may be a weak reference, so the cache can be
    shared for as long as the function lives.
    """

    def __init__(self, get: Callable[[], Any], scope: Scope) -> None:
        self._get, self._scope = get, scope
        self._last_seen: Snapshot | None = None
        self._states = functools.lru_cache(_SETS)(
            lambda _: functools.lru_cache(_STATES)(self._jitted)
        )

    def is_current(self) -> bool:
        """Whether the function's closure and globals are as its last trace left them."""
        return self._last_seen in (None, Snapshot.of([self._get()], surroundings=True))

    def __call__(self, has_objects: bool, args: tuple, kwargs: dict[str, Any]) -> Any:
        function, arguments = self._get(), Packed.of((args, kwargs))
        check_hashable(function, arguments)
        objects = [x for x in arguments.layout.static if type(x) not in (int, float)]
        states = Snapshot.of(objects, True), Snapshot.of([function], False)
        if any(state.tracers for state in states):  # No cache may keep a tracer, not even JAX's.
            program = self._jitted(states).__wrapped__
        else:
            program = self._states(tuple(map(hash, objects)))(states)
        return program(has_objects, arguments).unpacked()

    def _jitted(self, states: tuple[Snapshot, ...]) -> Any:
        @functools.partial(jax.jit, static_argnums=0, inline=True)
        def accelerated(has_objects: bool, arguments: Packed) -> Packed:
            function, (args, kwargs) = self._get(), arguments.unpacked()
            walk = Walk(self._scope.deterministic)
            results = Packed.of(
                walk.call(self._scope, pure(function, has_objects), *args, **kwargs)
            )
            _check_results(results, frozenset().union(*(state.tracers for state in states)))
            trace = functools.partial(accelerated.eval_shape, has_objects)
            results = with_counters_as_arrays(arguments, results, trace)
            self._last_seen = Snapshot.of([function], surroundings=True)
            return results

        return accelerated


_SHARED: weakref.WeakKeyDictionary[Any, dict[Scope, Programs]] = weakref.WeakKeyDictionary()


def programs_of(f: Callable[..., Any], scope: Scope) -> Programs:
    """The cache for `f`. Repeated calls of ``accelerate(f)`` share it, so they can be in a loop."""
    if type(f).__hash__ is not object.__hash__ or not type(f).__weakrefoffset__:
        return Programs(lambda: f, scope)
    shared = _SHARED.setdefault(f, {})
    if scope not in shared or not shared[scope].is_current():
        shared[scope] = Programs(weakref.ref(f), scope)
    return shared[scope]
