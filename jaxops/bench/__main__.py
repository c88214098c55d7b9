"""Times jaxops beside plain JAX and torch, on the default device."""

import argparse
import dataclasses
import fnmatch
import functools
import importlib
import importlib.util
import json
import os
import pathlib
import platform
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jaxops._core.lowering import IMPLEMENTATIONS
from jaxops.bench import (
    accuracy,
    elementwise_cases,
    fourier_cases,
    grid_cases,
    nufft_cases,
    oscillator_cases,
    polar_cases,
    report,
    rotary_cases,
    timing,
    tpu,
)
from jaxops.bench.indexing import cases as indexing_cases
from jaxops.bench.indexing import sweep
from jaxops.bench.models import cases as model_cases
from jaxops.bench.models import step
from jaxops.bench.workload import Workload, on_cpu

CASES = (
    polar_cases.CASES
    | elementwise_cases.CASES
    | rotary_cases.CASES
    | oscillator_cases.CASES
    | fourier_cases.CASES
    | indexing_cases.CASES
    | grid_cases.CASES
    | nufft_cases.CASES
    | model_cases.CASES
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m jaxops.bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help="prefixes or globs, such as polar or '*/gradient/*'; default: all")
    add("--list", action="store_true", help="print the names of the cases")
    add("--json", type=pathlib.Path, metavar="FILE", help="also write the results to this file")
    add(
        "--implementation",
        action="append",
        choices=IMPLEMENTATIONS,
        help="the route, which may be given more than once; default: auto",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--accuracy", action="store_true", help="sweep every float32 for the worst error instead")
    mode("--sweep", action="store_true", help="time the indexing ops on many shapes instead")
    mode(
        "--tpu-estimates",
        choices=tpu.GENERATIONS,
        help="the TPU compiler's cycle estimates instead",
    )
    add("--stride", type=int, default=1, metavar="N", help="with --accuracy: every N-th float32")
    return parser


def _progress(text: str) -> None:
    """A line that the next overwrites on a terminal."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def _show(line: str) -> None:
    _progress("")
    print(line, flush=True)


def _torch() -> Any:
    """torch, if it is installed and can use the same device."""
    if importlib.util.find_spec("torch") is None:
        return None
    torch = importlib.import_module("torch")
    return (
        torch
        if on_cpu() or (jax.default_backend() == "gpu" and torch.cuda.is_available())
        else None
    )


def _workloads(names: Sequence[str]) -> Iterable[tuple[str, Workload]]:
    """The cases whose libraries can be imported."""
    for number, name in enumerate(names, 1):
        _progress(f"[{number}/{len(names)}] {name}")
        try:
            work = CASES[name]()
        except ImportError as error:
            _show(f"{name:<42}skipped, as a library of jaxops[bench] did not import: {error}")
        else:
            yield name, work


def _time(names: Sequence[str], args: argparse.Namespace) -> Iterable[dict[str, Any]]:
    torch = _torch()
    _show(f"torch {torch.__version__}" if torch else "torch is not installed for this device")
    _show(report.HEADER)
    for name, work in _workloads(names):
        if isinstance(work, step.Step):
            model = step.measure(name, work)
            _show(f"{report.row(model)}\n{step.footnote(model)}")
            yield dataclasses.asdict(model)
            continue
        for measurement in timing.measure(name, work, args.implementation, torch):
            _show(report.row(measurement))
            yield dataclasses.asdict(measurement)
        for line in report.libraries(measurement):
            _show(line)
        for form, reason in measurement.torch_refusals.items():
            _show(f"  torch refused {form}: {reason}")


def _sweep(names: Sequence[str], args: argparse.Namespace) -> Iterable[dict[str, Any]]:
    _show(report.SWEEP_HEADER)
    points = []
    for point in sweep.measure(names, args.implementation, _show):
        _show(report.sweep_row(point))
        points.append(point)
        yield dataclasses.asdict(point)
    _show(report.worst(points))


def _accuracy(names: Sequence[str], args: argparse.Namespace) -> Iterable[dict[str, Any]]:
    for name in names:
        for route in ["xla"] if name == "to_polar" else args.implementation:
            for done, worst in accuracy.sweep(name, route, args.stride):  # noqa: B007
                if done * 8 % 1 == 0:
                    _progress(f"{name}: {done:.0%}")
            for quantity, ulp in worst.items():
                _show(f"{quantity:<18}{route:<8}{ulp:.3f} ULP")
                yield {"case": quantity, "implementation": route, "stride": args.stride, "ulp": ulp}


def _estimate(names: Sequence[str], args: argparse.Namespace) -> Iterable[dict[str, Any]]:
    device = tpu.device(args.tpu_estimates)
    _show(f"Cycles that the compiler estimates for TPU {args.tpu_estimates}. Nothing is run.")
    _show(f"{'case':<42}{'jaxops':>12}{'JAX':>12}")
    for name, work in _workloads(names):
        specs = jax.eval_shape(lambda *xs: xs, *work.operands)
        ours = tpu.estimated_cycles(functools.partial(work.ours, "xla"), specs, device)
        forms = [tpu.estimated_cycles(form, specs, device) for form in work.jax_forms.values()]
        plain = min(filter(None, forms), default=None)
        _show(f"{name:<42}{ours or '-':>12}{plain or '-':>12}")
        yield {"case": name, "estimated_cycles": ours, "jax_estimated_cycles": plain}


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    args.implementation = args.implementation or ["auto"]
    known = list(accuracy.SWEEPS if args.accuracy else sweep.POINTS if args.sweep else CASES)
    matches = {p: fnmatch.filter(known, p) + fnmatch.filter(known, f"{p}/*") for p in args.cases}
    for pattern, found in matches.items():
        if not found:
            parser.error(f"no case matches {pattern!r}; --list shows them")
    names = [n for n in known if not matches or any(n in found for found in matches.values())]
    if not 1 <= args.stride <= 2**31:
        parser.error(f"--stride must be from 1 to 2**31; got {args.stride}")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    if args.list:
        print(*names, sep="\n")
        return

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave memory for torch.
    if args.tpu_estimates:
        jax.config.update("jax_platforms", "cpu")  # libtpu is there only as a compiler.
    device = (
        f"{os.cpu_count()} {platform.machine()} cores" if on_cpu() else jax.devices()[0].device_kind
    )
    _show(f"{device}, JAX {jax.__version__}")
    modes = {_accuracy: args.accuracy, _sweep: args.sweep, _estimate: args.tpu_estimates}
    run = next((mode for mode, is_chosen in modes.items() if is_chosen), _time)
    results: list[dict[str, Any]] = []
    try:
        for result in run(names, args):
            results.append(result)
    except timing.WrongResult as error:
        sys.exit(f"Wrong result: {error}")
    finally:
        if args.json and results:  # What finished survives a failure or an interrupt.
            document = {"device": device, "jax": jax.__version__, "results": results}
            args.json.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
