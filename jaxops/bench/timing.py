"""Checks a workload, and times it beside its peers."""

import dataclasses
import functools
import random
import statistics
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.bench.workload import Contender, Workload, on_cpu

_FEWEST_ROUNDS = 3


class WrongResult(Exception):
    """A result failed its check, so it was not timed."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The times, in seconds, of one route and of its peers in the same rounds.

    `libraries` has the times of other libraries, and `library_errors` their errors.
    `wrapped` has the times of plain forms inside `jaxops.accelerate`.
    `build_seconds` has the times to "trace", "lower" and "compile" the route, and
    `jax_build_seconds` has them for each plain form. JAX's caches may shorten a later case's.
    """

    case: str
    implementation: str
    seconds: float
    jax: dict[str, float]
    wrapped: dict[str, float]
    torch: dict[str, float]
    copy_seconds: float | None
    traffic: int | None
    temporary_bytes: int | None
    error: float
    build_seconds: dict[str, float]
    jax_build_seconds: dict[str, dict[str, float]]
    torch_refusals: dict[str, str]
    libraries: dict[str, float] = dataclasses.field(default_factory=dict)
    library_errors: dict[str, float] = dataclasses.field(default_factory=dict)


class Program(NamedTuple):
    """A function, its temporary memory, and the time of each stage of its build."""

    call: Callable[..., Any]
    temporary_bytes: int | None
    build_seconds: dict[str, float]


def _compiled(
    function: Any, operands: Sequence[Any], donated: bool = False, plan: str | None = None
) -> Program:
    """The function as one program, or as a `jaxops.plan` with that implementation.

    The indexing cases compile nowhere else, and this runs nothing on the device.
    """
    start = time.perf_counter()
    if plan:
        planned = jaxops.plan(function, *operands, implementation=plan)
        return Program(planned, planned.workspace_size, {"plan": time.perf_counter() - start})
    traced = jax.jit(function, donate_argnums=(0,) if donated else ()).trace(*operands)
    after_trace = time.perf_counter()
    lowered = traced.lower()
    after_lower = time.perf_counter()
    compiled: Any = lowered.compile()
    stages = np.diff([start, after_trace, after_lower, time.perf_counter()]).tolist()
    seconds = dict(zip(("trace", "lower", "compile"), stages))
    return Program(compiled, compiled.memory_analysis().temp_size_in_bytes, seconds)


def program(function: Callable[..., Any], operands: Sequence[Any]) -> Program:
    """The function, compiled for these operands."""
    return _compiled(function, operands)


_untimed: dict[Any, Program] = {}


def run(function: Callable[..., Any], *operands: Any, **static: Any) -> Any:
    """The finished result of an untimed step, such as drawing data. Its program is kept."""
    key = function, tuple(map(jax.typeof, operands)), tuple(static.items())
    if key not in _untimed:
        _untimed[key] = _compiled(functools.partial(function, **static), operands)
    return jax.block_until_ready(_untimed[key].call(*operands))


def _burst(contender: Contender, count: int, serial: bool) -> float:
    """The time of one call in a run of them. An untimed call comes before a run of several."""
    call, wait = contender
    if count > 1:
        wait(call())
    start = time.perf_counter()
    for _ in range(count):
        result = call()
        if serial:
            wait(result)
    wait(result)
    return (time.perf_counter() - start) / count


def race(
    contenders: Mapping[Any, Contender], serial: bool = False, quick: bool = False
) -> dict[Any, float]:
    """The median time of each. They take turns in a changing order, so drift hits all alike.

    Unless `serial`, calls are queued without a wait, which hides an accelerator's launch gaps.
    A contender whose one call outlasts a burst takes part in fewer rounds.
    """
    rounds, seconds = (5, 0.003) if quick else (15, 0.008) if on_cpu() else (7, 0.016)
    fewest, bursts = (1, 2) if quick else (_FEWEST_ROUNDS, 4)
    estimates = {}
    for key, contender in contenders.items():
        estimates[key] = once = _burst(contender, 1, serial)
        if not quick or once < 10 * seconds:  # The first call may have had to load its program.
            estimates[key] = _burst(contender, 1 if once > seconds else 3, serial)
    times: dict[Any, list[float]] = {key: [] for key in contenders}
    shuffle = random.Random(0)
    for number in range(rounds):
        for key in shuffle.sample(list(contenders), len(contenders)):
            # A stall during the estimate must not leave the bursts too short to hide a wait.
            once = min([estimates[key], *times[key]])
            turns = int(np.clip(bursts * rounds * seconds / once, fewest, rounds))
            if number * turns % rounds < turns:
                count = int(np.clip(seconds / once, 1, 500))
                times[key].append(_burst(contenders[key], count, serial))
    return {key: statistics.median(values) for key, values in times.items()}


def check(case: str, route: str, error: float, tolerance: float) -> float:
    """The error, if it passes."""
    if not error <= tolerance:
        raise WrongResult(f"{case} on {route}: error {error:.3g}, over {tolerance:.3g}")
    return error


def _torch_calls(
    torch: Any, work: Workload, block: jax.Array | None
) -> tuple[dict[Any, Contender], dict[str, str]]:
    """torch's contenders, and its reason for each form that this build of it cannot run."""

    def wait(_: Any) -> None:
        if not on_cpu():
            torch.cuda.synchronize()

    calls: dict[Any, Contender] = {}
    refusals = {}
    for name, form in work.torch_forms.items():
        try:
            call = form(torch, *map(torch.from_dlpack, work.operands))
            wait(call())
            calls["torch", name] = call, wait
        except RuntimeError as error:
            refusals[name] = str(error).partition("\n")[0]
    if block is not None:
        source = torch.from_dlpack(block)
        calls["copy", "torch"] = functools.partial(torch.empty_like(source).copy_, source), wait
    return calls, refusals


def _call(work: Workload, function: Callable[..., Any]) -> Callable[[], Any]:
    """The function on the workload's operands. Each result replaces a donated operand."""
    if not work.donated:
        return functools.partial(function, *work.operands)
    state = run(jnp.copy, work.operands[0])

    def call() -> Any:
        nonlocal state
        state = function(state, *work.operands[1:])
        return state

    return call


def _checked(case: str, work: Workload, calls: Mapping[Any, Callable[[], Any]]) -> dict[str, float]:
    """The error of each route. Those of the wrapped forms must pass too."""
    expected = [calls["jax", work.reference]()] if work.reference else []
    errors = {}
    for (group, name), call in calls.items():
        if group == "wrapped":
            error = work.error(jax.block_until_ready(call()), *expected)
            check(case, f"accelerate({name})", error, work.wrapped_tolerance)
        elif group == "ours":
            error = work.error(jax.block_until_ready(call()), *expected)
            errors[name] = check(case, name, error, work.tolerance)
            if work.repeatable and len({_fingerprint(call()) for _ in range(_FEWEST_ROUNDS)}) > 1:
                raise WrongResult(f"{case} on {name}: the bits differ from run to run")
    return errors


def _fingerprint(result: Any) -> tuple[int, ...]:
    return tuple(zlib.crc32(np.asarray(x).tobytes()) for x in jax.tree.leaves(result))


def _noise(*, size: int) -> jax.Array:
    return jax.random.uniform(jax.random.key(0), (size,), np.float32)


def measure(case: str, work: Workload, routes: Sequence[str], torch: Any) -> list[Measurement]:
    """A measurement for each route. `torch` is the module, or None."""

    def built(function: Any, route: str | None = None) -> Program:
        if work.eager:
            return Program(function, None, {})
        if work.alone and route:
            return _compiled(getattr(jaxops, work.alone), work.operands, plan=route)
        return _compiled(function, work.operands, work.donated)

    routes = routes if work.routed else ["xla"]
    programs = {("ours", r): built(functools.partial(work.ours, r), r) for r in routes}
    programs |= {("jax", name): built(form) for name, form in work.jax_forms.items()}
    programs |= {("wrapped", n): built(jaxops.accelerate(work.jax_forms[n])) for n in work.wrapped}
    calls: dict[Any, Contender] = {
        key: (_call(work, each.call), jax.block_until_ready) for key, each in programs.items()
    }
    errors = _checked(case, work, {key: call for key, (call, _) in calls.items()})

    block = run(_noise, size=work.traffic // 8) if work.traffic else None
    if block is not None:
        # A copy in XLA is one memcpy, which uses one core of a CPU. A negation uses them all.
        for copy in jnp.copy, jnp.negative:
            call = functools.partial(_compiled(copy, [block]).call, block)
            calls["copy", copy] = call, jax.block_until_ready
    # On CPU, calls in flight would compete for the cores. torch's threads spin for a while after
    # a call, and would slow whatever came next, so its forms race among themselves.
    serial = on_cpu() and not work.eager
    times = race(calls, serial)
    refusals: dict[str, str] = {}
    if torch is not None:
        calls, refusals = _torch_calls(torch, work, block)
        times |= race(calls, serial)
    library_errors = {}
    for name, prepare in work.libraries.items():  # Their threads may spin too.
        contender = own_call, wait = prepare()
        library_errors[name] = work.error(wait(own_call()))
        times |= race({("library", name): contender}, serial)

    def of(kind: str) -> dict[str, float]:
        return {name: seconds for (group, name), seconds in times.items() if group == kind}

    return [
        Measurement(
            case=case,
            implementation=route,
            seconds=times["ours", route],
            jax=of("jax"),
            wrapped=of("wrapped"),
            torch=of("torch"),
            copy_seconds=min(of("copy").values(), default=None),
            traffic=work.traffic,
            temporary_bytes=programs["ours", route].temporary_bytes,
            error=errors[route],
            build_seconds=programs["ours", route].build_seconds,
            jax_build_seconds={name: programs["jax", name].build_seconds for name in of("jax")},
            torch_refusals=refusals,
            libraries=of("library"),
            library_errors=library_errors,
        )
        for route in routes
    ]
