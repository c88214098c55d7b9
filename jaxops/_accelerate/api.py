"""accelerate and explain."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxops._accelerate import libraries, nnx
from jaxops._accelerate.arguments import Packed, is_array
from jaxops._accelerate.graph import Scope
from jaxops._accelerate.programs import programs_of, pure
from jaxops._accelerate.report import Sites, site_of
from jaxops._accelerate.walk import Walk
from jaxops._ops.indexing.options import checked_flag

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# This is not an attribute of the wrapper, since `jax.grad` and `jax.jit` copy a function's
# attributes to the functions that they return.
_DETERMINISTIC: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""The `deterministic` option of each function that `accelerate` has returned."""


def accelerate(
    f: Callable[Arguments, Result], *, deterministic: bool = False
) -> Callable[Arguments, Result]:
    """Wraps `f` so that its gathers, scatters and phase factors run as jaxops ops.

    Use it on code that was not written for jaxops, such as a model from a library. The results
    differ from those of `f` only by rounding: dtypes, index modes, fill values and out-of-range
    indices all keep their `jax.lax` semantics. You can apply `jit`, `grad` and `vmap` inside or
    outside the wrapper. `explain` lists what it rewrites.

    `f` is traced and compiled, as by `jax.jit`, but only the array leaves of its arguments are
    traced. All other leaves, including Python numbers, are static: `f` is traced again for each new
    value, and whenever the contents of a static object change. If `f` takes a Python number and
    returns it with a new value, as with a step counter, the number is returned as an array. `f` may
    mutate Flax NNX objects, and the changes are kept. Mutating any other argument raises an error.

    Args:
        f: any function that `jax.jit` can trace.
        deterministic: if True, every scatter runs in a fixed order, even where that is slower, and
            a scatter whose order cannot be fixed raises ValueError. This covers the scatters inside
            other libraries' primitives, and those in a gradient taken outside the wrapper. By
            default the order is chosen for each sum, and some sums may use a GPU's atomics.

    Examples:
        >>> import jax.numpy as jnp
        >>> def loss(table, tokens):
        ...     return table[tokens].sum()
        >>> step = jax.jit(accelerate(jax.grad(loss)))
        >>> print(step(jnp.zeros(3), jnp.array([0, 2, 2])))
        [1. 0. 2.]
    """
    _check_callable("accelerate", f)
    scope = Scope(checked_flag("accelerate", "deterministic", deterministic), outermost=True)
    function, owner = nnx.unbound(f)

    # What `f` closes over may be set between here and the first call.
    programs = functools.cache(lambda: programs_of(function, scope))

    # The attributes of a callable object, such as a module's layers, are not copied.
    @functools.wraps(f, updated=())
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return _called(function, programs(), (*owner, *args), kwargs, update=True)

    if not owner and _holds_only_options(f):
        # Otherwise Equinox would mistake the Python numbers in `f` for parameters that the wrapper
        # hides, and warn.
        wrapper.__wrapped__ = functools.partial(f)
    _DETERMINISTIC[wrapper] = scope.deterministic
    return wrapper


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sites:
    """Reports what `accelerate` would rewrite in ``f(*args, **kwargs)``, and what it would leave.

    `f` is traced but never run. A *site* is a place in the program that `accelerate` examines, such
    as a gather or a scatter. The sites of a jitted function are listed once, however often it is
    called. The sites in a custom derivative rule appear only if `f` takes that derivative. The
    report does not say whether an op will use a kernel, since that is decided at lowering.

    Args:
        f: a function, or the result of `accelerate`, whose options then apply.
        *args: its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: its keyword arguments.

    Returns:
        A `Sites` tuple, in program order. It prints as a table that groups the sites by reason, and
        counts how many are fused, only moved to a jaxops op, or left unchanged.

    Examples:
        >>> table, bags = jax.numpy.ones((9, 4)), jax.numpy.ones((2, 3), int)
        >>> [site] = explain(lambda table, bags: table[bags].sum(1), table, bags)
        >>> site.pattern, site.op, site.sizes
        ('gather and sum', 'gather_reduce', '6 rows of 4 from 9')
    """
    _check_callable("explain", f)
    known = (option for function, option in _DETERMINISTIC.items() if function is f)
    option = next(known, None)
    walk = Walk(bool(option), explains=True)
    scope, f = Scope(bool(option), outermost=True), f if option is None else vars(f)["__wrapped__"]
    function, owner = nnx.unbound(f)

    def trace(has_objects: bool, args: tuple, kwargs: dict[str, Any]) -> None:
        def walked(arguments: Packed) -> None:
            args, kwargs = arguments.unpacked()
            walk.call(scope, pure(function, has_objects), *args, **kwargs)

        jax.eval_shape(walked, Packed.of((args, kwargs)))

    _called(function, trace, (*owner, *args), kwargs, update=False)
    return Sites(site_of(eqn, answer) for eqn, answer in walk.found)


def _check_callable(op: str, f: Any) -> None:
    if not callable(f):
        raise TypeError(f"{op}: f must be a function; got {type(f).__name__}.")


def _holds_only_options(f: Any) -> bool:
    """Whether `f` is a pytree with Python numbers and no arrays, as `equinox.filter_grad` makes."""
    leaves = jax.tree.leaves(f)
    return any(isinstance(x, int | float) for x in leaves) and not any(map(is_array, leaves))


def _called(f: Any, run: Callable[..., Any], args: tuple, kwargs: Any, update: bool) -> Any:
    """Calls ``run(has_nnx_objects, args, kwargs)`` in place of `f`, with the library checks on."""
    with (
        libraries.watching_linen(f),
        libraries.advising_on_nnx(),
        libraries.refusing_numpyro_sites(),
    ):
        if nnx.objects_in((args, kwargs)):
            return nnx.on_objects(functools.partial(run, True), args, kwargs, update)
        return run(False, args, kwargs)
