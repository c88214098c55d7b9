"""The record of an op, and the two phases of a call.

The first phase is the body of the op's public function. It does the work that needs the caller's
concrete values, such as saving the bits of a float64 that `jax.jit` would round away, and returns a
`Call`. The second phase is a jitted function, which checks types, promotes dtypes and binds
primitives.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxops._core.lowering import check_implementation
from jaxops._core.settings import unchecked

Implementation = Literal["auto", "xla", "pallas", "llvm"]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


class Request(NamedTuple):
    """The static part of a call, which is the first argument of its second phase.

    Attributes:
        implementation: the `implementation` that the caller asked for.
        alone: whether the op is compiled as a whole program, as in an eager call or a plan, so that
            XLA has nothing to fuse it with.
        options: whatever else the op needs.
    """

    implementation: str
    alone: bool
    options: Any

    @property
    def route(self) -> dict[str, Any]:
        """The parameters that choose the route of a primitive with kernels."""
        return {"implementation": self.implementation} | ({"alone": True} if self.alone else {})


class Call(NamedTuple, Generic[Result]):
    """A call whose first phase is done. `function` is made by `jitted`."""

    function: Any
    operands: tuple
    implementation: str = "auto"
    options: Hashable = None

    def request(self, alone: bool) -> Request:
        return Request(self.implementation, alone, self.options)


def jitted(function: Callable[..., Any]) -> Any:
    """Makes the second phase of an op from ``function(request, *operands)``.

    It is jitted, which keeps an eager call cheap.
    """

    @functools.wraps(function)
    def on_arrays(request: Request, *operands: Any) -> Any:
        # With jit disabled, nothing else turns scalars into arrays.
        return function(request, *jax.tree.map(jnp.asarray, operands))

    return jax.jit(unchecked(on_arrays), static_argnums=0, inline=True)


def _as_given(arguments: Mapping[str, Any], operands: tuple, planned: tuple) -> tuple:
    return operands


@dataclasses.dataclass(frozen=True)
class Op:
    """What `validate` and `plan` know of an op.

    Attributes:
        first_phase: takes the op's arguments, and returns its `Call`.
        operands: the names of the arguments that a plan takes on each call.
        remembered: those operands that keep their planned value unless they are given again.
        is_variadic: whether the last operand is any number of arrays, as ``*points`` is.
        conform: ``conform(arguments, operands, planned)`` converts the operands of a `Call` to the
            types that a plan was compiled for. An op needs it if its first phase can represent one
            argument in several ways.
    """

    first_phase: Callable[..., Call]
    operands: tuple[str, ...]
    remembered: tuple[str, ...] = ()
    is_variadic: bool = False
    conform: Callable[[Mapping[str, Any], tuple, tuple], tuple] = _as_given

    @property
    def name(self) -> str:
        return self.first_phase.__name__

    def prepare(self, *args: Any, **kwargs: Any) -> Call:
        """Runs the first phase."""
        call = self.first_phase(*args, **kwargs)
        check_implementation(self.name, call.implementation)
        return call


OPS: dict[Callable[..., Any], Op] = {}
"""The record of each public function."""


def op(
    *operands: str, **fields: Any
) -> Callable[[Callable[Arguments, Call[Result]]], Callable[Arguments, Result]]:
    """Makes the public function of an op from its first phase. The arguments are those of `Op`."""

    def decorate(first_phase: Callable[Arguments, Call[Result]]) -> Callable[Arguments, Result]:
        record = Op(first_phase, operands, **fields)

        @functools.wraps(first_phase)
        def public(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            call = record.prepare(*args, **kwargs)
            eager = get_opaque_trace_state() == _NOT_TRACING
            return call.function(call.request(alone=eager), *call.operands)

        # `help` should show what the public function returns, which is not the `Call`.
        signature = inspect.signature(first_phase)
        [result] = typing.get_args(signature.return_annotation)
        vars(public)["__signature__"] = signature.replace(return_annotation=result)
        public.__annotations__ = first_phase.__annotations__ | {"return": result}
        OPS[public] = record
        return public

    return decorate
