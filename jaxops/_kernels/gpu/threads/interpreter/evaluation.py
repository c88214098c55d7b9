"""Evaluates the jaxpr of one thread for many threads in step.

A value is an array with an element for each running thread, or with one element that they share.
Threads that skip a branch or leave a loop are dropped from the arrays until it ends.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxops._kernels.gpu.threads.interpreter import arithmetic
from jaxops._kernels.gpu.threads.interpreter.machine import Threads
from jaxops._kernels.gpu.threads.interpreter.tracing import instruction_p

Values = Sequence[np.ndarray]
Step = Callable[..., Values]
"""Takes the running threads and an equation's operands, and gives its results."""

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
"""Primitives that only call a jaxpr, and the parameter that holds it."""
_IDENTITIES = ("broadcast_in_dim", "copy", "optimization_barrier", "stop_gradient")
_ON_BYTES = ("convert_element_type", "bitcast_convert_type")
"""All that Mosaic can do with an 8-bit integer."""


class Code:
    """A closed jaxpr, ready to run as a `Step`."""

    def __init__(self, closed: Any, kernel: str, known: dict[Any, "Code"] | None = None) -> None:
        jaxpr = closed.jaxpr
        self._kernel, self._known = kernel, {} if known is None else known
        self._slots: dict[Any, int] = {}
        self._initial: list[Any] = []
        for var, value in zip(jaxpr.constvars, closed.consts):
            self._define(var, value)
        self._inputs = [self._define(var) for var in jaxpr.invars]
        steps = [
            (
                self._step(eqn),
                list(map(self._use, eqn.invars)),
                list(map(self._define, eqn.outvars)),
            )
            for eqn in jaxpr.eqns
        ]
        self._outputs = list(map(self._use, jaxpr.outvars))
        # Each value is freed after its last use, which keeps the rest in the processor's cache.
        self._steps = []
        live = set(self._outputs)
        for step, reads, writes in reversed(steps):
            self._steps.append((step, reads, writes, {*reads, *writes} - live))
            live.update(reads)
        self._steps.reverse()

    def __call__(self, threads: Threads, *args: np.ndarray) -> Values:
        values = self._initial.copy()
        for slot, x in zip(self._inputs, args, strict=True):
            values[slot] = x
        for step, reads, writes, dead in self._steps:
            for slot, x in zip(writes, step(threads, *[values[i] for i in reads])):
                values[slot] = x
            for slot in dead:
                values[slot] = None
        return [values[i] for i in self._outputs]

    def _fault(self, text: str) -> ValueError:
        return ValueError(f"kernel {self._kernel!r}: {text}")

    def _new_slot(self, aval: Any, value: Any) -> int:
        if aval.shape:
            raise self._fault(f"a thread holds only scalars, but it has a {aval.str_short()}")
        self._initial.append(None if value is None else np.asarray(value).astype(aval.dtype)[None])
        return len(self._initial) - 1

    def _define(self, var: Any, value: Any = None) -> int:
        self._slots[var] = self._new_slot(var.aval, value)
        return self._slots[var]

    def _use(self, atom: Any) -> int:
        if isinstance(atom, Literal):
            return self._new_slot(atom.aval, atom.val)
        return self._slots[atom]

    def _inner(self, closed: Any) -> "Code":
        if closed not in self._known:
            self._known[closed] = Code(closed, self._kernel, self._known)
        return self._known[closed]

    def _step(self, eqn: Any) -> Step:
        name, params = eqn.primitive.name, eqn.params
        if eqn.primitive is instruction_p:
            return functools.partial(getattr(Threads, params["method"]), **dict(params["options"]))
        if name in _CALLS:
            return self._inner(params[_CALLS[name]])
        if name == "cond":
            return functools.partial(_branch, list(map(self._inner, params["branches"])))
        if name == "while":
            test, body = self._inner(params["cond_jaxpr"]), self._inner(params["body_jaxpr"])
            sizes = params["cond_nconsts"], params["body_nconsts"]
            return functools.partial(_loop, test, body, *sizes)
        if name in _IDENTITIES:
            return lambda _, *args: args
        if name not in arithmetic.RULES:
            raise self._fault(f"the interpreter has no rule for the primitive {name!r}")
        for dtype in (x.aval.dtype for x in eqn.invars):
            if dtype in (np.int8, np.uint8) and name not in _ON_BYTES:
                raise self._fault(f"Mosaic has no {name!r} of {dtype}. Convert it to 32 bits first")
        rule = arithmetic.RULES[name](eqn.outvars[0].aval.dtype, params)
        return lambda _, *args: (rule(*args),)


def _select(values: Values, chosen: np.ndarray) -> Values:
    return [x if len(x) == 1 else x[chosen] for x in values]


def _merge(count: int, groups: Sequence[tuple[np.ndarray, Values]]) -> Values:
    """The values of `count` threads, from the positions and values of each group of them."""
    if len(groups) == 1:
        return groups[0][1]
    merged = [np.empty(count, x.dtype) for x in groups[0][1]]
    for positions, values in groups:
        for whole, part in zip(merged, values):
            whole[positions] = part
    return merged


def _branch(branches: Sequence[Code], threads: Threads, index: np.ndarray, *args: Any) -> Values:
    groups = []
    for number, branch in enumerate(branches):
        chosen = np.flatnonzero(index == number)
        if len(chosen) == len(index):
            return branch(threads, *args)
        if len(chosen):
            groups.append((chosen, branch(threads.only(chosen), *_select(args, chosen))))
    return _merge(len(threads), groups)


def _loop(
    test: Code, body: Code, test_size: int, body_size: int, threads: Threads, *args: Any
) -> Values:
    """The arguments are the constants of `test`, those of `body`, and the carry."""
    count = len(threads)
    groups: list[tuple[np.ndarray, Values]] = []
    positions = np.arange(count)
    constants: Values = args[: test_size + body_size]
    carry: Values = args[test_size + body_size :]
    while True:
        [going] = test(threads, *constants[:test_size], *carry)
        if not going.any():
            return _merge(count, [*groups, (positions, carry)])
        if not going.all():
            done, rest = np.flatnonzero(~going), np.flatnonzero(going)
            groups.append((positions[done], _select(carry, done)))
            threads, positions = threads.only(rest), positions[rest]
            constants, carry = _select(constants, rest), _select(carry, rest)
        carry = body(threads, *constants[test_size:], *carry)
