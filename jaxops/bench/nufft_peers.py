"""Other libraries' non-uniform FFTs, each with the arguments of `jaxops.nufft1` and `nufft2`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops.bench.timing import program
from jaxops.bench.workload import Contender, on_cpu

EPS = 1e-5


class Pair(NamedTuple):
    """A library's two transforms, as JAX functions."""

    nufft1: Callable[..., Array]
    nufft2: Callable[..., Array]


def _has(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _nufftax(kind: int, *args: Any) -> Array:
    """Its first coordinate goes with the last axis of the modes."""
    shape, source, *points = args if kind == 1 else (None, *args)
    function = getattr(importlib.import_module("nufftax"), f"nufft{len(points)}d{kind}")
    modes = [] if shape is None else [shape[::-1] if len(shape) > 1 else shape[0]]
    return function(*points[::-1], source, *modes, eps=EPS)


def jax_libraries() -> dict[str, Pair]:
    """Those that are installed. From PyPI, jax-finufft has no code for a GPU."""
    found = {}
    if _has("nufftax"):
        found["nufftax"] = Pair(functools.partial(_nufftax, 1), functools.partial(_nufftax, 2))
    if _has("jax_finufft") and on_cpu():
        module = importlib.import_module("jax_finufft")
        found["jax-finufft"] = Pair(
            *(functools.partial(f, eps=EPS) for f in (module.nufft1, module.nufft2))
        )
    return found


def in_jit(function: Callable[..., Any], operands: Sequence[Any]) -> Contender:
    return functools.partial(program(function, operands).call, *operands), jax.block_until_ready


def _planned(module: Any, kind: int, shape: tuple, source: Any, points: Sequence[Any]) -> Any:
    """The plan is made beforehand. Each call sets the points, and so sorts them."""
    channels = len(source) if source.ndim > (1 if kind == 1 else len(shape)) else 1
    plan = module.Plan(kind, shape, channels, eps=EPS, dtype="complex64")

    def call() -> Any:
        plan.setpts(*points)
        return plan.execute(source)

    return call


def _finufft(kind: int, shape: tuple, *operands: Array) -> Contender:
    source, *points = map(np.array, operands)
    return _planned(importlib.import_module("finufft"), kind, shape, source, points), np.asarray


def _cufinufft(kind: int, shape: tuple, *operands: Array) -> Contender:
    cupy = importlib.import_module("cupy")
    source, *points = map(cupy.from_dlpack, operands)

    def wait(result: Any) -> Any:
        cupy.cuda.runtime.deviceSynchronize()
        return jax.dlpack.from_dlpack(result)

    return _planned(importlib.import_module("cufinufft"), kind, shape, source, points), wait


def native_libraries() -> dict[str, Callable[..., Contender]]:
    """Those that are installed for this device. Each takes the type, the modes and the operands."""
    if on_cpu():
        return {"FINUFFT": _finufft} if _has("finufft") else {}
    return {"cuFINUFFT": _cufinufft} if _has("cufinufft") and _has("cupy") else {}
