"""Times the indexing ops beside plain JAX on many shapes, to find where they are furthest behind.

A shape is compiled once, and then timed with each spread of indices.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.bench import timing
from jaxops.bench.indexing import bags, lookups, messages, segments
from jaxops.bench.indexing.task import WITHOUT_DRIFT, Problem, Task
from jaxops.bench.workload import on_cpu


class _Op(NamedTuple):
    """`produced` is the operand that a fusible step may compute."""

    make: Callable[[Problem], Task]
    produced: int = 0
    promised: bool = False


_OPS = {
    "segment_sum": _Op(segments.segment_sum),
    "segment_sum-promised": _Op(segments.segment_sum, promised=True),
    "segment_max": _Op(segments.segment_max),
    "segment_softmax": _Op(segments.segment_softmax),
    "gather-gradient": _Op(lookups.gather_gradient, -1),
    "bags": _Op(bags.forward),
    "bags-gradient": _Op(bags.gradient, -1),
    "messages": _Op(messages.forward),
    "messages-promised": _Op(messages.forward, promised=True),
    "messages-gradient": _Op(messages.gradient, -1),
    "take_along_axis": _Op(lookups.take_along_axis),
    "take_along_axis-gradient": _Op(lookups.take_along_axis_gradient, -1),
}
_WIDTHS = ((1,), (2, 3, 4), (7, 8, 16), (32, 33, 64), (100, 128, 129), (256, 513, 768, 1024))
_WIDEST = (2048, 4097, 8192)
_SHAPES_OF_AN_OP = 10
_MOST_ELEMENTS = 2**29
_SPREADS = ("uniform", "sorted", "zipf", "same")
_BATCH = 4
_REPEATS = 8
_REPEATED_BELOW = 2**23
"""With fewer elements, an accelerator may finish an op before Python has sent the next."""
_SUSPECT = 0.95
"""A quick timing is noisy. Below this ratio with `deterministic=False`, a full one replaces it."""
_SLOW_SECONDS = 0.05
"""Equal indices contend far more than any others, so they are skipped if those take this long."""


class Shape(NamedTuple):
    """`setting` is "plain", "vmap" or "fused"."""

    op: str
    problem: Problem
    setting: str


def _shapes() -> Iterator[Shape]:
    """Each op meets every class of width, of length and of table, in seeded combinations."""
    rng = random.Random(0)

    def shuffled(*choices: Any) -> list[Any]:
        values = list(itertools.islice(itertools.cycle(choices), _SHAPES_OF_AN_OP))
        return rng.sample(values, len(values))

    for op in _OPS:
        for widths, length, per_row, dtype, setting in zip(
            shuffled(*_WIDTHS, _WIDEST, (1,), (128,), (16, 64)),
            shuffled(0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1),
            shuffled(None, 16, 1, 1 / 16, 256),
            shuffled("float32", "bfloat16"),
            shuffled("plain", "vmap", "plain", "fused", "plain"),
        ):
            width = rng.choice(widths)
            most_rows = min(_MOST_ELEMENTS // width, 2**24) // (_BATCH if setting == "vmap" else 1)
            count = 2 ** (8 + round(length * (most_rows.bit_length() - 9)))
            size = rng.choice((3, 16, 200)) if per_row is None else int(count / per_row)
            size, bag = min(max(size, 8 if per_row else 1), most_rows), rng.choice((2, 8, 32, 128))
            yield Shape(
                op, Problem(size, count, width, dtype, promised=_OPS[op].promised, bag=bag), setting
            )


def _points() -> Iterator[tuple[str, tuple[Shape, str]]]:
    for shape in _shapes():
        p = shape.problem
        sizes = f"w{p.width}/n2^{p.count.bit_length() - 1}"
        sizes += f"/bag{p.bag}" if shape.op.startswith("bags") else ""
        sizes += "" if shape.setting == "plain" else f"/{shape.setting}"
        for spread in _SPREADS:
            if not (p.promised and spread == "sorted"):
                yield f"sweep/{shape.op}/{p.dtype}/{spread}/{sizes}", (shape, spread)


POINTS = dict(_points())


@dataclasses.dataclass(frozen=True)
class Point:
    """The seconds that one op takes, in a program that holds `repeats` of it."""

    case: str
    rows: int
    implementation: str
    deterministic: bool
    seconds: float
    jax: dict[str, float]
    repeats: int
    temporary_bytes: int | None
    error: float


def _stack(*arrays: Array) -> Array:
    return jnp.stack(arrays)


def _last(x: Array) -> Array:
    return x[-1]


def _batched(tasks: Sequence[Task]) -> Task:
    """The tasks as one, under `vmap`. The last is checked."""

    def mapped(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *xs, **options: jax.vmap(functools.partial(function, **options))(*xs)

    def error(*arrays: Any) -> float:
        return check(*jax.tree.map(lambda x: timing.run(_last, x), arrays))

    check = tasks[-1].error
    return dataclasses.replace(
        tasks[-1],
        operands=tuple(timing.run(_stack, *xs) for xs in zip(*(t.operands for t in tasks))),
        ours=mapped(tasks[-1].ours),
        jax_forms={name: mapped(form) for name, form in tasks[-1].jax_forms.items()},
        error=error,
    )


def _producer(x: Array) -> Array:
    return 2 * jnp.abs(x)


def _fused(task: Task, place: int) -> Task:
    """The task after an elementwise step, which XLA can fuse into its own ops."""

    def fed(function: Callable[..., Any], step: Callable[[Array], Array]) -> Callable[..., Any]:
        def call(*operands: Array, **options: Any) -> Any:
            changed = list(operands)
            changed[place] = step(changed[place])
            return function(*changed, **options)

        return call

    stored = functools.partial(timing.run, _producer)
    return dataclasses.replace(
        task,
        ours=fed(task.ours, _producer),
        jax_forms={name: fed(form, _producer) for name, form in task.jax_forms.items()},
        error=lambda result, *xs: fed(functools.partial(task.error, result), stored)(*xs),
    )


def _task(shape: Shape, p: Problem) -> Task:
    op = _OPS[shape.op]
    if shape.setting == "vmap":
        return _batched([op.make(dataclasses.replace(p, seed=seed)) for seed in range(_BATCH)])
    return _fused(op.make(p), op.produced) if shape.setting == "fused" else op.make(p)


def _repeated(function: Callable[..., Any], *copies: Any) -> list[Any]:
    """Each copy of the operands is a parameter of its own, so XLA cannot merge the calls."""
    return [function(*operands) for operands in copies]


def _measure(
    case: str, shape: Shape, p: Problem, routes: Sequence[str], programs: dict[Any, timing.Program]
) -> list[Point]:
    """Times one spread. `programs` keeps what was compiled for the shape."""
    task = _task(shape, p)
    forms = {name: form for name, form in task.jax_forms.items() if name != WITHOUT_DRIFT}
    elements = max(p.count, p.size) * p.width * (_BATCH if shape.setting == "vmap" else 1)
    is_small = elements < _REPEATED_BELOW // (64 if on_cpu() else 1)
    copies = [task.operands] * (_REPEATS if is_small else 1)
    ours: dict[Any, Any] = {
        (route, fixed): functools.partial(task.ours, implementation=route, deterministic=fixed)
        for route in routes
        for fixed in (False, True)
    }
    calls = {}
    for key, function in (ours | forms).items():
        if key not in programs:
            programs[key] = timing.program(functools.partial(_repeated, function), copies)
        calls[key] = functools.partial(programs[key].call, *copies), jax.block_until_ready
    errors = {}
    for route, fixed in ours:
        error = task.error(jax.block_until_ready(calls[route, fixed][0]())[-1], *task.operands)
        tolerance = 0 if task.exact else p.tolerance(fixed)
        errors[route, fixed] = timing.check(case, f"{route}, {fixed=}", error, tolerance)
    times = timing.race(calls, serial=on_cpu(), quick=True)
    plain = min(times[name] for name in forms)
    if any(plain < _SUSPECT * times[route, False] for route in routes):
        times = timing.race(calls, serial=on_cpu())
    return [
        Point(
            case=case,
            rows=p.size,
            implementation=key[0],
            deterministic=key[1],
            seconds=times[key] / len(copies),
            jax={name: times[name] / len(copies) for name in forms},
            repeats=len(copies),
            temporary_bytes=programs[key].temporary_bytes,
            error=errors[key],
        )
        for key in ours
    ]


def measure(
    names: Sequence[str], routes: Sequence[str], note: Callable[[str], None]
) -> Iterator[Point]:
    """The points of these names, for each route, in any order and in a fixed one."""
    for shape, group in itertools.groupby(names, lambda name: POINTS[name][0]):
        programs: dict[Any, timing.Program] = {}
        slowest = 0.0
        for name in group:
            p = dataclasses.replace(shape.problem, spread=POINTS[name][1])
            if on_cpu():
                p = dataclasses.replace(p.on_cpu(), count=max(p.count // 64, 256))
            if p.spread == "same" and slowest > _SLOW_SECONDS and not on_cpu():
                note(f"{name} is skipped: a milder spread took {slowest:.2f} s for each call.")
                continue
            for point in _measure(name, shape, p, routes, programs):
                slowest = max(slowest, point.seconds, *point.jax.values())
                yield point
