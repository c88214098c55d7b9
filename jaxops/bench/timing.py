"""Checks a workload, and times it beside its peers."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.bench.workload import Workload, on_cpu, uniform

_ROUNDS = 15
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


def _burst(call: Callable[[], Any], wait: Callable[[Any], Any], count: int) -> float:
    """The time of one call. An accelerator is kept busy, so its launch gaps are hidden."""
    serial = on_cpu()
    start = time.perf_counter()
    for _ in range(count):
        result = call()
        if serial:  # Calls in flight would compete for the cores.
            wait(result)
    wait(result)
    return (time.perf_counter() - start) / count


def race(calls: Mapping[Any, tuple[Callable[[], Any], Callable[[Any], Any]]]) -> dict[Any, float]:
    """The median time of each ``(call, wait)``. They take turns, so drift hits all alike."""
    counts = {}
    for key, (call, wait) in calls.items():
        _burst(call, wait, 2)
        counts[key] = int(
            np.clip((1 if on_cpu() else 4) * _BURST_SECONDS / _burst(call, wait, 2), 2, 500)
        )
    rounds = [
        {key: _burst(*pair, counts[key]) for key, pair in calls.items()} for _ in range(_ROUNDS)
    ]
    return {key: statistics.median(times[key] for times in rounds) for key in calls}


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


def measure(case: str, work: Workload, routes: Sequence[str], torch: Any) -> list[Measurement]:
    """A measurement for each route. `torch` is the module, or None."""
    routes = routes if work.routed else ["xla"]
    functions = {("ours", route): functools.partial(work.ours, route) for route in routes}
    functions |= {("jax", name): form for name, form in work.jax_forms.items()}
    temporary = {}
    if not work.eager:
        for key, function in functions.items():
            compiled = jax.jit(function).lower(*work.operands).compile()
            functions[key], temporary[key] = compiled, compiled.memory_analysis().temp_size_in_bytes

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
    if torch is not None:
        jax.block_until_ready(work.operands)
        calls |= _torch_calls(torch, work, block)
    times = race(calls)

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
