"""The JAX settings under which the implementations of a primitive (its routes) are traced.

A route is traced while its primitive is lowered, when the caller's settings are still in force.
Those settings are meant for the caller's own code. Some would break a route, and some would change
its result.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxops._core.target import Target

_WITHOUT_MANAGER = {
    # Constant folding would run the parts of a kernel that have no traced operand outside the
    # kernel.
    "eager_constant_folding": False,
    # These checks write to a reference that a lowering rule cannot reach.
    "jax_error_checking_behavior_divide": "ignore",
    "jax_error_checking_behavior_nan": "ignore",
    "jax_error_checking_behavior_oob": "ignore",
    # This experimental loop has no rule for vmap.
    "jax_scan3": False,
}
"""The settings that JAX's public API can change only globally, and the values that routes need."""


@contextlib.contextmanager
def tracing_settings(target: Target) -> Iterator[None]:
    """Shields the routes from the caller's settings."""
    with (
        jax.enable_x64(target.x64 or jax.enable_x64.value),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        # A preset such as "BF16_BF16_F32" would round the operands of a float64 product too.
        jax.default_matmul_precision("highest"),
        jax.allow_f16_reductions(True),
        jax.auto_pcast(True),
        jax.disable_jit(False),
        # Pallas's caches keep its own traces alive, which JAX would report as a leak.
        jax.check_tracer_leaks(False),
        _GLOBAL_VALUES.held(),
        _outside_compile_time_eval(),
    ):
        yield


def unchecked(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` without the error checks of `jax.numpy`, for an op's rules and its inner steps.

    A check of a tangent cannot be transposed, and an op may use a NaN or a bad index on purpose.
    """

    @functools.wraps(function)
    def shielded(*args: Any, **kwargs: Any) -> Any:
        with _GLOBAL_VALUES.held():
            return function(*args, **kwargs)

    return shielded


def _in_new_thread(function: Callable[[], Any]) -> Any:
    """Calls the function where no context manager has changed a setting."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


class _GlobalValues:
    """Holds the values of `_WITHOUT_MANAGER` for as long as any thread traces a route.

    It changes nothing while those settings have their defaults.
    """

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._replaced: dict[str, Any] = {}

    @staticmethod
    def _differing() -> dict[str, Any]:
        values = {name: getattr(jax.config, name) for name in _WITHOUT_MANAGER}
        return {name: value for name, value in values.items() if value != _WITHOUT_MANAGER[name]}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._holders += 1
            if self._differing():
                self._replaced |= _in_new_thread(self._differing)
                for name in self._replaced:
                    jax.config.update(name, _WITHOUT_MANAGER[name])
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                while self._replaced and not self._holders:
                    jax.config.update(*self._replaced.popitem())


_GLOBAL_VALUES = _GlobalValues()


@contextlib.contextmanager
def _outside_compile_time_eval() -> Iterator[None]:
    """Suspends an enclosing `jax.ensure_compile_time_eval`, for which JAX has no opposite.

    On exit, such a context restores the state that it found on entry. So this function enters one
    in a new thread, where the state is the default, and exits it in the current thread.
    """
    if not jax.config.eager_constant_folding:  # type: ignore[attr-defined]
        yield
        return
    context = jax.ensure_compile_time_eval()
    _in_new_thread(context.__enter__)
    with jax.ensure_compile_time_eval():  # This one puts back the caller's setting.
        context.__exit__(None, None, None)
        yield
