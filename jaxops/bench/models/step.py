"""What the models of other libraries share: their data, their optimiser and their measurement."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxops
from jaxops.bench import timing
from jaxops.bench.workload import Workload, on_cpu

PLAIN = "as written"


@dataclasses.dataclass(frozen=True)
class Step(Workload):
    """A workload that is also timed with ``deterministic=True``."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepMeasurement(timing.Measurement):
    """The inherited fields describe the default. These describe ``deterministic=True``."""

    deterministic_seconds: float
    deterministic_temporary_bytes: int | None
    deterministic_error: float
    deterministic_build_seconds: dict[str, float]
    jax_temporary_bytes: int | None


def sized(large: int, small: int) -> int:
    """The size for an accelerator, or that for a CPU."""
    return small if on_cpu() else large


def skewed(rng: np.random.Generator, size: int, shape: Any, power: float) -> np.ndarray:
    """Ids below `size`. The commonest fraction p of the ids takes ``p ** (1 / power)`` of them."""
    ranks = np.floor(size * rng.uniform(size=shape) ** power).astype(np.intp)
    return rng.permutation(size).astype(np.int32)[ranks]


def drawn(rng: np.random.Generator, shapes: Any) -> Any:
    """Random parameters of these shapes. They come from NumPy, so nothing is compiled for them."""

    def draw(leaf: Any) -> np.ndarray:
        fan_in = leaf.shape[-2] if leaf.ndim > 1 else 10
        return rng.standard_normal(leaf.shape, np.float32) * np.float32(fan_in**-0.5)

    return jax.tree.map(draw, shapes)


def _error(actual: Any, expected: Any) -> float:
    """The largest relative error of a leaf, in the 2-norm. NaN if any value is."""
    errors = []
    for ours, plain in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        ours, plain = np.asarray(ours, np.float32), np.asarray(plain, np.float32)
        errors.append(np.linalg.norm(ours - plain) / max(float(np.linalg.norm(plain)), 1e-30))
    return float(np.max(errors))


def of(function: Callable[..., Any], *operands: Any, has_matrices: bool = False) -> Step:
    """The case for a plain function, whose result is the reference."""
    # A GPU's matrix products may round their operands to 11 bits. A different rounding switches
    # about one rectified unit in 2**11, which moves a gradient by the square root of that.
    tolerance = 2**-5 if has_matrices and not on_cpu() else 1e-3
    return Step(
        jax.device_put(operands),
        lambda _, *operands: jaxops.accelerate(function)(*operands),
        {PLAIN: function},
        {},
        _error,
        tolerance,
        traffic=None,
        routed=False,
        reference=PLAIN,
    )


def training(loss: Callable[..., Any], params: Any, *batch: Any) -> Step:
    """A step of SGD with momentum. That starts at zero, so the check sees the gradient in it."""
    import optax

    optimiser = optax.sgd(0.01, momentum=0.9)

    def step(params: Any, state: Any, *batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    state = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(optimiser.init, params)
    )
    return of(step, params, state, *batch, has_matrices=True)


def measure(case: str, work: Step) -> StepMeasurement:
    """Checks and times the plain step and both wrapped ones, which are each compiled once."""
    function = work.jax_forms[PLAIN]
    forms: dict[str, Callable[..., Any]] = {
        PLAIN: function,
        "default": functools.partial(work.ours, "auto"),
        "deterministic": jaxops.accelerate(function, deterministic=True),
    }
    programs = {name: timing.program(form, work.operands) for name, form in forms.items()}
    calls = {name: functools.partial(each.call, *work.operands) for name, each in programs.items()}
    expected = calls[PLAIN]()
    errors = {
        name: timing.check(case, name, work.error(calls[name](), expected), work.tolerance)
        for name in ("default", "deterministic")
    }
    again = (jax.tree.leaves(calls["deterministic"]()) for _ in range(2))
    if not all(map(np.array_equal, *again)):
        raise timing.WrongResult(f"{case} on deterministic: the bits differ from run to run")
    contenders = {name: (call, jax.block_until_ready) for name, call in calls.items()}
    times = timing.race(contenders, serial=on_cpu())
    return StepMeasurement(
        case=case,
        implementation="auto",
        seconds=times["default"],
        jax={PLAIN: times[PLAIN]},
        wrapped={},
        torch={},
        copy_seconds=None,
        traffic=None,
        temporary_bytes=programs["default"].temporary_bytes,
        error=errors["default"],
        build_seconds=programs["default"].build_seconds,
        jax_build_seconds={PLAIN: programs[PLAIN].build_seconds},
        torch_refusals={},
        deterministic_seconds=times["deterministic"],
        deterministic_temporary_bytes=programs["deterministic"].temporary_bytes,
        deterministic_error=errors["deterministic"],
        deterministic_build_seconds=programs["deterministic"].build_seconds,
        jax_temporary_bytes=programs[PLAIN].temporary_bytes,
    )


def footnote(m: StepMeasurement) -> str:
    """The line that follows the model's row of the table."""
    builds = m.jax_build_seconds[PLAIN], m.build_seconds, m.deterministic_build_seconds
    plain, default, fixed = (sum(stages.values()) for stages in builds)
    return (
        f"  deterministic: {m.deterministic_seconds * 1e6:.1f} µs, "
        f"{m.jax[PLAIN] / m.deterministic_seconds:.2f}x. "
        f"Built in {plain:.1f} s plain, {default:.1f} s wrapped, {fixed:.1f} s deterministic."
    )
