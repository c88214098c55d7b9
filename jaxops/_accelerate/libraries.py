"""Errors for uses of `accelerate` that Flax or numpyro cannot support. Each says what to wrap.

Flax and numpyro keep state that a traced function cannot update. jaxops imports neither.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax


def _is_bound(value: Any) -> bool:
    """Whether this is a linen module that has its variables, as it does inside `apply`."""
    linen = sys.modules.get("flax.linen")
    return linen is not None and isinstance(value, linen.Module) and value.scope is not None


def _linen_error(module: Any, problem: str) -> TypeError:
    return TypeError(
        f"accelerate: the linen module {type(module).__name__} {problem}. Wrap the training step, "
        "or model.apply, as in accelerate(model.apply)(variables, x, method='name')."
    )


def check_not_linen(argument: Any) -> None:
    """Refuses the `self` of a linen method."""
    if _is_bound(argument):
        raise _linen_error(
            argument, "is bound to its variables, so it cannot be an argument"
        ) from None


@contextlib.contextmanager
def watching_linen(f: Callable[..., Any]) -> Iterator[None]:
    """Raises if `f` is a bound linen module, or a method of one, and sets one of its variables."""
    module: Any = f.__self__ if isinstance(f, types.MethodType) else f

    def tracers() -> dict[int, Any]:
        leaves = jax.tree.leaves(module.scope.root.variables()) if _is_bound(module) else []
        return {id(x): x for x in leaves if isinstance(x, jax.core.Tracer)}

    before = tracers()
    yield
    if tracers().keys() - before.keys():
        raise _linen_error(module, "set a variable, and a traced function would lose that change")


@contextlib.contextmanager
def advising_on_nnx() -> Iterator[None]:
    """Adds advice to Flax's error for a change to an object that the function closes over."""
    try:
        yield
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
        if str(error).startswith("accelerate"):
            raise
        raise type(error)(
            "accelerate: the function changed an NNX object from a different trace level, as it "
            "does if it closes over the object. Pass the object as an argument. Put "
            "nnx.cached_partial outside, as in "
            "nnx.cached_partial(nnx.jit(accelerate(step)), model, optimizer)."
        ) from error


def refusing_numpyro_sites() -> contextlib.AbstractContextManager:
    """Raises if a numpyro site inside the function needs an effect handler outside it.

    A traced function runs its Python code only once, so the handler would miss every later call,
    and inference would go on without the model.
    """
    numpyro = sys.modules.get("numpyro")
    if numpyro is None or not (outside := numpyro.primitives._PYRO_STACK):
        return contextlib.nullcontext()
    is_recorded = any(isinstance(handler, numpyro.handlers.trace) for handler in outside)

    def refuse(site: dict[str, Any]) -> None:
        is_named = site["type"] in ("sample", "param", "deterministic", "mutable")
        if is_named and (is_recorded or site["value"] is None):
            raise TypeError(
                f"accelerate: a numpyro model cannot be wrapped, since inference would not see its "
                f"site {site['name']!r}. Wrap svi.update, or the potential_fn that "
                "initialize_model returns, as in NUTS(potential_fn=accelerate(potential_fn))."
            )

    handler = numpyro.primitives.Messenger()
    handler.process_message = refuse
    return handler
