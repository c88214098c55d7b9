"""Checks a workload, and times it beside its peers."""

import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.bench.workload import Workload, on_cpu, uniform

_ROUNDS = 11
_BURST_SECONDS = 0.004


class WrongResult(Exception):
    """A result failed its check, so it was not timed."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The times, in seconds, of one route and of its peers in the same rounds."""

    case: str
    implementation: str
    seconds: float
    jax: dict[str, float]
    torch: dict[str, float]
    copy_seconds: float | None
    traffic: int | None
    temporary_bytes: int | None
    error: float


Contender = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A call, and how to wait for its result."""


def _burst(contender: Contender, count: int, serial: bool) -> float:
    """The time of one call, in a run of them that follows an untimed one."""
    call, wait = contender
    wait(call())
    start = time.perf_counter()
    for _ in range(count):
        result = call()
        if serial:
            wait(result)
    wait(result)
    return (time.perf_counter() - start) / count


def race(contenders: Mapping[Any, Contender], serial: bool = False) -> dict[Any, float]:
    """The median time of each. They take turns in a changing order, so drift hits all alike.

    Unless `serial`, calls are queued without a wait, which hides an accelerator's launch gaps.
    """
    seconds = _BURST_SECONDS * (1 if on_cpu() else 4)
    counts = {
        key: int(np.clip(seconds / _burst(contender, 3, serial), 2, 500))
        for key, contender in contenders.items()
    }
    times: dict[Any, list[float]] = {key: [] for key in contenders}
    shuffle = random.Random(0)
    for _ in range(_ROUNDS * (3 if on_cpu() else 1)):
        for key in shuffle.sample(list(contenders), len(contenders)):
            times[key].append(_burst(contenders[key], counts[key], serial))
    return {key: statistics.median(values) for key, values in times.items()}


def _torch_calls(torch: Any, work: Workload, block: jax.Array | None) -> dict[Hashable, Any]:
    def wait(_: Any) -> None:
        if not on_cpu():
            torch.cuda.synchronize()

    calls: dict[Hashable, Any] = {
        ("torch", name): (form(torch, *map(torch.from_dlpack, work.operands)), wait)
        for name, form in work.torch_forms.items()
    }
    if block is not None:
        source = torch.from_dlpack(block)
        calls["copy", "torch"] = functools.partial(torch.empty_like(source).copy_, source), wait
    return calls


def _compiled(work: Workload, kind: str, name: str, function: Any) -> tuple[Any, int]:
    """The function as one program, and the bytes of temporary memory that it needs."""
    if kind == "ours" and work.alone:
        plan = jaxops.plan(getattr(jaxops, work.alone), *work.operands, implementation=name)
        return plan, plan.workspace_size
    compiled: Any = jax.jit(function).lower(*work.operands).compile()
    return compiled, compiled.memory_analysis().temp_size_in_bytes


def measure(case: str, work: Workload, routes: Sequence[str], torch: Any) -> list[Measurement]:
    """A measurement for each route. `torch` is the module, or None."""
    routes = routes if work.routed else ["xla"]
    functions: dict[Any, Any] = {
        ("ours", route): functools.partial(work.ours, route) for route in routes
    }
    functions |= {("jax", name): form for name, form in work.jax_forms.items()}
    temporary = {}
    if not work.eager:
        for (kind, name), function in functions.items():
            functions[kind, name], temporary[kind, name] = _compiled(work, kind, name, function)

    errors = {route: work.error(functions["ours", route](*work.operands)) for route in routes}
    for route, error in errors.items():
        if not error <= work.tolerance:
            raise WrongResult(f"{case} on {route}: error {error:.3g}, over {work.tolerance:.3g}")

    calls: dict[Any, Any] = {
        key: (functools.partial(function, *work.operands), jax.block_until_ready)
        for key, function in functions.items()
    }
    block = uniform(0, work.traffic // 8, 1).block_until_ready() if work.traffic else None
    if block is not None:
        # A copy in XLA is one memcpy, which uses one core of a CPU. A negation uses them all.
        for copy in jnp.copy, jnp.negative:
            calls["copy", copy] = functools.partial(jax.jit(copy), block), jax.block_until_ready
    # On CPU, calls in flight would compete for the cores. torch's threads spin for a while after
    # a call, and would slow whatever came next, so its forms race among themselves.
    serial = on_cpu() and not work.eager
    times = race(calls, serial)
    if torch is not None:
        times |= race(_torch_calls(torch, work, block), serial)

    def of(kind: str) -> dict[str, float]:
        return {name: seconds for (group, name), seconds in times.items() if group == kind}

    return [
        Measurement(
            case=case,
            implementation=route,
            seconds=times["ours", route],
            jax=of("jax"),
            torch=of("torch"),
            copy_seconds=min(of("copy").values(), default=None),
            traffic=work.traffic,
            temporary_bytes=temporary.get(("ours", route)),
            error=errors[route],
        )
        for route in routes
    ]
