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

# An attribute would not do, since `jax.grad` and `jax.jit` copy those to their own results.
_DETERMINISTIC: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""The option of each function that `accelerate` has returned."""


def accelerate(
    f: Callable[Arguments, Result], *, deterministic: bool = False
) -> Callable[Arguments, Result]:
    """A function that computes what `f` does, with its gathers, scatters and phases on jaxops.

    The results differ only by rounding. Every dtype, mode, fill value and index out of range keeps
    the meaning that it has in `jax.lax`. It composes with `jit`, `grad` and `vmap` on either side,
    and `explain` lists what it changes.

    `f` is traced and compiled, as by `jax.jit`. Arrays among the leaves of its arguments are
    traced. Other leaves, Python numbers among them, are static: each new value traces `f` again,
    and so does a change inside such an object. A number that `f` takes and returns with a new
    value, such as a step counter, comes back as an array. Changes that `f` makes to Flax NNX
    objects are kept. Any other change to an argument raises.

    Args:
        f: any function that `jax.jit` can trace.
        deterministic: True gives every scatter a fixed order, whatever that costs, and raises
            ValueError for one that cannot have it. That includes the scatters inside other
            libraries' primitives, and those of a gradient that is taken outside.

    Examples:
        >>> import jax.numpy as jnp
        >>> def loss(table, tokens):
        ...     return table[tokens].astype(jnp.float32).sum()
        >>> table, tokens = jnp.zeros((2, 1), jnp.bfloat16), jnp.zeros(1000, int)
        >>> print(jax.grad(loss)(table, tokens)[0], jax.grad(accelerate(loss))(table, tokens)[0])
        [256] [1000]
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
        # Equinox would take those numbers for parameters that the wrapper hides, and warn.
        wrapper.__wrapped__ = functools.partial(f)
    _DETERMINISTIC[wrapper] = scope.deterministic
    return wrapper


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sites:
    """The sites that `accelerate` finds in ``f(*args, **kwargs)``, which it traces but never runs.

    A jitted function that is called several times is listed once. The sites of a custom derivative
    appear only if `f` takes that derivative. Each op still picks its route when it is lowered.

    Args:
        f: a function, or the result of `accelerate`, whose options then apply.
        *args: its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: its keyword arguments.

    Returns:
        A `Site` for each, in the program's order. They print as a table that groups equal sites
        under their reasons, and counts how many are fused, only moved to a jaxops op, or left.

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
    """A call of `run`, which stands for `f`, and is first told whether there are NNX objects."""
    with (
        libraries.watching_linen(f),
        libraries.advising_on_nnx(),
        libraries.refusing_numpyro_sites(),
    ):
        if nnx.objects_in((args, kwargs)):
            return nnx.on_objects(functools.partial(run, True), args, kwargs, update)
        return run(False, args, kwargs)
