"""Targets that build the CPU's kernels for other processors, and a look into their object files."""

import ctypes
import functools
import struct

import jax
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.tasks import compiler, launch, runtime
from targets import on_target, trace_on_target

_AVX2 = "+sse4.1,+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
X86 = {
    "x86-64": Processor("x86_64-unknown-linux-gnu", "x86-64"),
    "avx2": Processor("x86_64-unknown-linux-gnu", "x86-64-v3", _AVX2),
    "avx512": Processor("x86_64-unknown-linux-gnu", "x86-64-v4", _AVX512),
}
AARCH64 = Processor("aarch64-unknown-linux-gnu", "generic", "+neon")

C_LIBRARY = {
    *("calloc", "free", "memcpy", "memmove", "memset", "fegetenv", "fesetenv", "sched_yield"),
    "madvise",
    *(f"{name}{kind}" for name in ("sin", "cos", "sincos", "exp", "log") for kind in ("", "f")),
}
"""All that compiled code may call."""


def cpu_target(processor=None, **fields):
    """The target of an ordinary program on a CPU, whose kernels check every access."""
    usual = {"x64": True, "fast_float64": True, "may_regroup": True, "checks_bounds": True}
    return Target("cpu", processor=processor, **usual | fields)


def runnable(name):
    """The processor "host", or one of `X86`. The test is skipped if its code cannot run here."""
    host = compiler.host()
    if jax.default_backend() != "cpu":
        pytest.skip("the default device is not a CPU")
    if name == "host":
        return host
    features = X86[name].features.replace(",", "").split("+")[1:]
    if not (host.triple.startswith("x86_64") and all(map(host.has, features))):
        pytest.skip(f"this machine cannot run code for {name}")
    return X86[name]._replace(triple=host.triple)


def on_processor(name, function, **fields):
    """`function`, with its kernels built for `runnable(name)` and under bounds checks."""
    return on_target(cpu_target(runnable(name), **fields), function)


@functools.cache
def _program(target, kernel, types, options):
    def run(operands, kept):
        results = [x if kind is None else kind for x, kind in zip(kept, types)]
        return launch.launch(target, kernel, operands, results, *options)

    return jax.jit(run)


def run_kernel(kernel, operands, results, *options, processor="host"):
    """`launch` under bounds checks, from NumPy arrays to NumPy arrays."""
    types = tuple(x if isinstance(x, jax.ShapeDtypeStruct) else None for x in results)
    kept = [x if kind is None else None for x, kind in zip(results, types)]
    program = _program(cpu_target(runnable(processor)), kernel, types, options)
    with jax.enable_x64(True):
        return list(map(np.asarray, program(operands, kept)))


def _launches(jaxpr):
    yield from (eqn.params["launch"] for eqn in jaxpr.eqns if eqn.primitive is launch._launch_p)
    for inner in subjaxprs(jaxpr):
        yield from _launches(inner)


def object_files(processor, function, *args):
    """The code of each kernel that ``function(*args)`` launches. The arguments may be specs."""
    traced = trace_on_target(cpu_target(processor, checks_bounds=False), function, *args)
    header = ctypes.sizeof(runtime._Header)
    return [launch._attribute(each)[header:] for each in _launches(traced.jaxpr.jaxpr)]


def undefined_symbols(elf):
    """The names that a 64-bit little-endian ELF object file needs from elsewhere."""
    assert elf[:6] == b"\x7fELF\x02\x01"
    start, size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", elf, start + k * size) for k in range(count)]
    [(first, length, link)] = [rest for kind, *rest in sections if kind == 2]  # The symbol table.
    names = elf[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", elf[first : first + length])
    return {names[at:].partition(b"\0")[0].decode() for at, place in symbols if at and not place}


def assert_compiles_for(processor, function, *args):
    """Asserts that the function has kernels, and that they call only the C library."""
    files = object_files(processor, function, *args)
    assert files
    assert set().union(*map(undefined_symbols, files)) <= C_LIBRARY
