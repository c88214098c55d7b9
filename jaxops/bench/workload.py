"""What a benchmark case is made of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

TorchForm = Callable[..., Callable[[], Any]]
"""``form(torch, *tensors)`` prepares a call and returns it."""
Contender = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A call, and a function that waits for its result and returns that."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """One problem, and the ways to solve it.

    Attributes:
        operands: device arrays.
        ours: ``ours(implementation, *operands)``.
        jax_forms: the plain JAX lines that it replaces.
        torch_forms: the same in torch.
        error: ``error(result)``, measured against NumPy in float64.
        tolerance: the largest error that passes.
        traffic: the fewest bytes that must move, or None if a copy is no measure of the problem.
        routed: whether the op takes `implementation`.
        eager: whether to time the calls without `jax.jit`.
        alone: the op to time through `jaxops.plan`, as a whole program, in place of `ours`.
        donated: whether each call is given its first operand to overwrite, and returns it.
        wrapped: the plain forms that are also timed inside `jaxops.accelerate`.
        wrapped_tolerance: the largest error of those that passes. They may sum in any order.
        reference: a plain form whose result `error` takes as its second argument, in place of
            NumPy's.
        repeatable: whether to check that several calls give the same bits.
        libraries: for each other library, a function that prepares its call. Their errors are
            reported, and need not pass.
    """

    operands: tuple[Any, ...]
    ours: Callable[..., Any]
    jax_forms: Mapping[str, Callable[..., Any]]
    torch_forms: Mapping[str, TorchForm]
    error: Callable[..., float]
    tolerance: float
    traffic: int | None
    routed: bool = True
    eager: bool = False
    alone: str | None = None
    donated: bool = False
    wrapped: Sequence[str] = ()
    wrapped_tolerance: float = 0
    reference: str | None = None
    repeatable: bool = False
    libraries: Mapping[str, Callable[[], Contender]] = dataclasses.field(default_factory=dict)


Cases = dict[str, Callable[[], Workload]]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def elements() -> int:
    """The size of an elementwise problem on this device."""
    return 2**20 if on_cpu() else 2**26


def backward(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """``f(*operands, cotangent)``: the gradients in the first `count` operands."""

    def gradients(*args: Any) -> Any:
        return jax.vjp(lambda *xs: function(*xs, *args[count:-1]), *args[:count])[1](args[-1])

    return gradients


def torch_forward(function: Callable[..., Any]) -> TorchForm:
    return lambda torch, *tensors: lambda: function(torch, *tensors)


def torch_backward(function: Callable[..., Any], count: int) -> TorchForm:
    """The backward pass alone: torch's forward pass runs beforehand."""

    def form(torch: Any, *tensors: Any) -> Callable[[], Any]:
        leaves = [x.detach().requires_grad_() for x in tensors[:count]]
        result = function(torch, *leaves, *tensors[count:-1])
        return lambda: torch.autograd.grad(result, leaves, tensors[-1], retain_graph=True)

    return form
