"""The one FFI handler through which XLA runs every CPU kernel. It is compiled as the kernels are.

A custom call carries its kernel's machine code as an attribute. So a program from the persistent
cache brings its kernels with it, even those that this process has never lowered.

The calling thread takes tasks from a counter, and so do helper threads from XLA's pool. The calling
thread waits only for tasks that have begun, so a pool that is busy or absent cannot hang it. A
helper may start after the call has returned. Such a helper touches only the job, the
reference-counted record of the call, which the last of the threads frees.

A pool whose queue is full runs a helper at once, on the thread that wakes it. That helper could
wait for ever for a task that the same thread holds, so a thread wakes others before it takes one.
"""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops._core.target import Processor
from jaxops._kernels.cpu.tasks import compiler, ffi
from jaxops._kernels.cpu.tasks.compiler import Code
from jaxops._kernels.cpu.tasks.program import (
    Buffer,
    Phase,
    branch,
    call,
    divide,
    each,
    local,
    repeat,
    when,
)

TARGET = "jaxops_cpu_kernel"

_WORD = np.dtype(np.int64)
_WAKES = 3
"""How many helpers a thread wakes before its first task. Each costs a system call."""
_SPINS = 2000
"""How many times a waiting thread polls a counter before it yields its core."""
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"

_Header = ffi.structure("key", "tasks", "threads")
"""The start of the attribute. The object file follows."""
_Loaded = ffi.structure("key", "function", "next")
_Job = ffi.structure(
    "taken",
    ("_apart", ctypes.c_int64 * 7),  # Each counter that every task changes has its own cache line.
    "done",
    ("_also_apart", ctypes.c_int64 * 7),
    "owners",
    "asleep",
    "waking",  # How many threads may be using the frame, which lasts only as long as the call.
    "faults",
    "function",
    "helper",
    "tasks",
    "frame",
    ("float_mode", ctypes.c_int64 * 8),
    "buffers",  # The addresses of the operands and the results start here.
)

_CHAINS = (ctypes.c_int64 * 4096)()
"""A hash table of the `_Loaded` kernels, which the handler reads without a lock."""
_LOADED: dict[int, Any] = {}
_LOCK = threading.RLock()
_FAULT = ctypes.create_string_buffer(
    b"jaxops: a CPU kernel could not be loaded, or left its buffers. This is a fault in jaxops."
)


def _field(address: Any, kind: Any, path: str) -> Buffer:
    """The field of a structure, such as "args.size", as the first element of a buffer."""
    offset = 0
    for name in path.split("."):
        offset, kind = offset + getattr(kind, name).offset, dict(kind._fields_)[name]
    return Buffer(address + offset, (1,), np.dtype(kind) if kind is ctypes.c_int32 else _WORD)


def _get(address: Any, kind: Any, path: str) -> Any:
    return _field(address, kind, path).load(0)


def _set(address: Any, kind: Any, **values: Any) -> None:
    for name, value in values.items():
        _field(address, kind, name).store(0, value)


def _word_at(address: Any, number: Any) -> Array:
    return Buffer(address, (1,), _WORD).load(number)


def _ask_xla(frame: Array, function: str, **values: Any) -> Array:
    """Calls a function of XLA's interface."""
    kind = getattr(ffi, f"{function}_Args")
    args = local(ctypes.sizeof(kind), np.uint8).address
    _set(args, kind, struct_size=ctypes.sizeof(kind), extension_start=0, **values)
    return call(_get(_get(frame, ffi.CallFrame, "api"), ffi.Api, f"XLA_FFI_{function}"), args)


def _ask_pool(frame: Array, function: str, **values: Any) -> Array:
    """Whether the thread pool did what was asked. It fails if there is none."""
    context = _get(frame, ffi.CallFrame, "ctx")
    error = _ask_xla(frame, f"ThreadPool_{function}", ctx=context, **values)
    when(error != 0, lambda: _ask_xla(frame, "Error_Destroy", error=error))
    return error == 0


def _wait_while(is_early: Callable[[], Array]) -> None:
    def step(spins: Array) -> Array:
        when(spins > _SPINS, lambda: call(_YIELD, result=np.int32))
        return spins + 1

    repeat(lambda _: is_early(), step, 0)


def _wait(job: Array, tasks: Any) -> None:
    """Returns once this many tasks are done."""
    _wait_while(lambda: _field(job, _Job, "done").acquire(0) < tasks)


def _release(job: Array) -> None:
    when(_field(job, _Job, "owners").fetch_add(0, -1) == 1, lambda: call("free", job))


def _work(job: Array) -> None:
    """Wakes some helpers, and then takes tasks until there are none."""
    taken, asleep, waking = (_field(job, _Job, name) for name in ("taken", "asleep", "waking"))
    tasks = _get(job, _Job, "tasks")

    def wake() -> None:
        _field(job, _Job, "owners").fetch_add(0, 1)
        helper = _get(job, _Job, "helper")
        is_woken = _ask_pool(_get(job, _Job, "frame"), "Schedule", task=helper, data=job)
        when(~is_woken, lambda: _release(job))

    def step(task: Array) -> Array:
        call(_get(job, _Job, "function"), job, task)
        _field(job, _Job, "done").fetch_add(0, 1)
        return taken.fetch_add(0, 1)

    def wake_some() -> None:
        # If a task is left once `waking` has risen, the call cannot return until it has fallen.
        waking.fetch_add(0, 1)
        is_needed = taken.fetch_add(0, 0) + 1 < tasks
        count = lax.min(asleep.fetch_add(0, -_WAKES), _WAKES)
        when(is_needed, lambda: each(0, count, lambda _: wake()))
        waking.fetch_add(0, -1)

    when((asleep.acquire(0) > 0) & (taken.acquire(0) + 1 < tasks), wake_some)
    repeat(lambda task: task < tasks, step, taken.fetch_add(0, 1))


def _help(job: Array) -> int:
    """A helper rounds, and flushes subnormals, as the calling thread does."""
    own_mode = local(_Job.float_mode.size, np.uint8).address
    call("fegetenv", own_mode, result=np.int32)
    call("fesetenv", job + _Job.float_mode.offset, result=np.int32)
    _work(job)
    call("fesetenv", own_mode, result=np.int32)
    _release(job)
    return 0


def _find(attribute: Array, loader: int) -> Array:
    """The address of the attribute's kernel, or 0."""
    text = _get(attribute, ffi.ByteSpan, "ptr")
    key = _get(text, _Header, "key")

    def look_up() -> Array:
        entry = repeat(
            lambda at: branch(at != 0, lambda: _get(at, _Loaded, "key") != key, lambda: np.False_),
            lambda at: _get(at, _Loaded, "next"),
            Buffer(ctypes.addressof(_CHAINS), (1,), _WORD).acquire(key & (len(_CHAINS) - 1)),
        )
        return branch(entry != 0, lambda: _get(entry, _Loaded, "function"), lambda: 0)

    # A callback that raises, as on Ctrl-C, returns any number. So only the table is trusted.
    when(look_up() == 0, lambda: call(loader, text, _get(attribute, ffi.ByteSpan, "len")))
    return look_up()


def _run(frame: Array, header: Array, function: Array, helper: int) -> Array:
    """Runs every task, and gives the number of accesses that failed their checks."""
    args, rets = (_get(frame, ffi.CallFrame, f"{kind}.size") for kind in ("args", "rets"))
    job = call("calloc", 1, ctypes.sizeof(_Job) + 8 * (args + rets))

    def copy_address(kind: str, first: Any, number: Array) -> None:
        buffer = _word_at(_get(frame, ffi.CallFrame, f"{kind}.{kind}"), number)
        _field(job, _Job, "buffers").store(first + number, _get(buffer, ffi.Buffer, "data"))

    def share() -> None:
        threads = local(1, _WORD)
        threads.store(0, 1)
        _ask_pool(frame, "NumThreads", num_threads=threads.address)
        _set(job, _Job, asleep=lax.min(threads.load(0), _get(header, _Header, "threads")) - 1)
        call("fegetenv", job + _Job.float_mode.offset, result=np.int32)

    each(0, args, functools.partial(copy_address, "args", 0))
    each(0, rets, functools.partial(copy_address, "rets", args))
    tasks = _get(header, _Header, "tasks")
    _set(job, _Job, owners=1, function=function, helper=helper, tasks=tasks, frame=frame)
    when(_get(header, _Header, "threads") > 1, share)
    _work(job)
    _wait(job, tasks)
    _wait_while(lambda: _field(job, _Job, "waking").acquire(0) > 0)
    faults = _get(job, _Job, "faults")
    _release(job)
    return faults


def _handle(helper: int, loader: int, frame: Array) -> Array:
    """The handler. It returns XLA's error, or 0."""
    extension = _get(frame, ffi.CallFrame, "extension_start")

    def describe() -> int:
        metadata = _get(extension, ffi.Metadata_Extension, "metadata")
        _set(metadata, ffi.Metadata, traits=0)
        _set(
            metadata + ffi.Metadata.api_version.offset,
            ffi.Api_Version,
            struct_size=ctypes.sizeof(ffi.Api_Version),
            extension_start=0,
            major_version=ffi.VERSION[0],
            minor_version=ffi.VERSION[1],
        )
        return 0

    def execute() -> Any:
        attribute = _word_at(_get(frame, ffi.CallFrame, "attrs.attrs"), 0)
        header, function = _get(attribute, ffi.ByteSpan, "ptr"), _find(attribute, loader)
        faults = branch(function != 0, lambda: _run(frame, header, function, helper), lambda: 1)
        error = {"message": ctypes.addressof(_FAULT), "errc": ffi.INTERNAL_ERROR}
        return branch(faults != 0, lambda: _ask_xla(frame, "Error_Create", **error), lambda: 0)

    def asks_for_metadata() -> Array:
        kind = _get(extension, ffi.Metadata_Extension, "extension_base.type")
        return kind == ffi.METADATA_EXTENSION

    return branch(branch(extension != 0, asks_for_metadata, lambda: np.False_), describe, execute)


def _load(attribute: bytes) -> None:
    """Makes the attribute's kernel known to the handler."""
    key = _Header.from_buffer_copy(attribute).key
    with _LOCK:
        if key not in _LOADED:
            function = compiler.load(Code(key, attribute[ctypes.sizeof(_Header) :]))
            _LOADED[key] = _Loaded(key, function, _CHAINS[key % len(_CHAINS)])
            _CHAINS[key % len(_CHAINS)] = ctypes.addressof(_LOADED[key])


_LOADER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(
    lambda text, length: _load(ctypes.string_at(text, length))
)


def handler_code(processor: Processor, place: Callable[[Code], int]) -> Code:
    """The handler. `place` gives the address of the helpers' code."""
    helper = place(compiler.compile_function(processor, _help, 1))
    loader: Any = ctypes.cast(_LOADER, ctypes.c_void_p).value
    return compiler.compile_function(processor, functools.partial(_handle, helper, loader), 1)


@functools.cache
def _register() -> None:
    handler = compiler.load(handler_code(compiler.host(), compiler.load))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.c_void_p(handler)), "cpu")


def register() -> None:
    """Registers the handler with XLA, once."""
    with _LOCK:
        _register()


def attribute_of(processor: Processor, plan: Callable[..., Sequence[Phase]], buffers: int) -> bytes:
    """The attribute of a custom call that runs the phases ``plan(faults, *addresses)``."""
    counts: list[int] = []

    def body(job: Array, task: Array) -> int:
        addresses = [_field(job, _Job, "buffers").load(k) for k in range(buffers)]
        phases = plan(_field(job, _Job, "faults"), *addresses)

        def run(phase: Phase, first: int) -> None:
            earlier = first
            if phase.rounds > 1:
                earlier = task - divide(task - first, phase.tasks // phase.rounds)[1]
            when(earlier > 0, lambda: _wait(job, earlier))
            phase.work(task - first if phase.tasks > 1 else 0)

        for phase in phases:
            first = sum(counts)
            is_own = (task >= first) & (task < first + phase.tasks)
            when(is_own, functools.partial(run, phase, first))
            counts.append(phase.tasks)
        return 0

    code = compiler.compile_function(processor, body, 2)
    attribute = struct.pack("3q", code.key, sum(counts), max(counts)) + code.content
    if processor.triple == compiler.host().triple:
        _load(attribute)
    return attribute
