"""The handler: its tasks, its threads and its errors."""

import ctypes
import ctypes.util
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax

from cpu.processors import AARCH64, C_LIBRARY, run_kernel, runnable, undefined_symbols
from jaxops._kernels.cpu.tasks import compiler, ffi, runtime
from jaxops._kernels.cpu.tasks.program import Phase, call, repeat, when
from processes import run_python

spec = jax.ShapeDtypeStruct
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
with_helpers = pytest.mark.skipif(CORES < 2, reason="one core has no helpers")


def _copy_two(processor, operands, result):
    x, offsets = operands
    return [Phase(3, lambda _: result.store(offsets.load(1), x.load(offsets.load(0), 2)))]


def test_an_access_outside_a_buffer_is_an_error():
    def copy(source, destination):
        operands = np.int32([5, 6, 7, 8]), np.int64([source, destination])
        return run_kernel(_copy_two, operands, [spec((2,), "i4")])[0].tolist()

    for offsets in (3, 0), (-1, 0), (2**61, 0), (0, 1), (0, -1):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="left its buffers"):
            copy(*offsets)
    assert copy(2, 0) == [7, 8]


def _await(counter, count):
    """Waits until the counter has reached `count`, or for about a second. Says if it has."""

    def step(tries):
        call("usleep", np.int32(100), result=np.int32)
        return tries + 1

    repeat(lambda tries: (counter.acquire(0) < count) & (tries < 10_000), step, 0)
    return counter.acquire(0) >= count


def _meet(counter):
    """Holds two tasks until both have begun, so they are on two threads. Says if they met."""
    counter.fetch_add(0, 1)
    return _await(counter, 2)


def _late_writer(processor, operands, counter, cells, seen):
    def write(task):
        seen.store(task, _meet(counter))
        when(task == 1, lambda: call("usleep", np.int32(30_000), result=np.int32))
        cells.store(task, task + 10)

    return [Phase(2, write), Phase(2, lambda task: seen.store(2 + task, cells.load(task)))]


@with_helpers
def test_a_phase_waits_for_the_one_before():
    """The thread that is free first would read the cell that the other has yet to write."""
    results = [np.zeros(1, "i8"), np.zeros(2, "i8"), spec((4,), "i8")]
    assert run_kernel(_late_writer, [], results)[2].tolist() == [1, 1, 10, 11]


def _halve(processor, x, counter, met, halves):
    def work(task):
        met.store(task, _meet(counter))
        halves.store(task, x.load(0) * np.float32(0.5))

    return [Phase(2, work)]


@with_helpers
def test_helpers_flush_subnormals_as_the_caller_does():
    x = np.float32([np.finfo("f4").tiny])
    _, met, halves = run_kernel(_halve, x, [np.zeros(1, "i8"), spec((2,), "i8"), spec((2,), "f4")])
    assert met.tolist() == [1, 1]
    assert (
        halves.view("u4").tolist() == np.tile(jax.jit(lambda x: x * 0.5)(x), 2).view("u4").tolist()
    )


def test_a_helper_takes_the_mode_of_its_job_and_then_its_own_again():
    """XLA's threads all start in one mode, so here a job asks this thread to flush subnormals."""
    tiny, products = float(np.finfo("f8").tiny), []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    def task(job, number):
        products.append(tiny * 0.5)
        return 0

    job = runtime._Job(owners=2, tasks=1, function=_address(task))

    def save_mode(processor, operands, result):
        return [Phase(1, lambda _: call("fegetenv", result.address, result=np.int32))]

    job.float_mode[:] = run_kernel(save_mode, [], [np.zeros(8, "i8")])[0].tolist()
    helper = compiler.load(compiler.compile_function(runnable("host"), runtime._help, 1))
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(helper)(ctypes.addressof(job))
    assert (products, job.done, job.owners) == ([0], 1, 1)
    assert tiny * 0.5 > 0


def _address(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


def test_a_pool_that_runs_a_helper_at_once_keeps_the_tasks_in_order():
    """XLA's does so once its queue is full. A later phase would never see a skipped task end."""
    tasks = []
    code = compiler.load(compiler.compile_function(runnable("host"), runtime._help, 1))
    helper = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code)
    task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(lambda _, k: tasks.append(k))

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ffi.ThreadPool_Schedule_Args))
    def schedule(args):
        tasks.append("woken")
        return helper(args.contents.data)

    api = ffi.Api(XLA_FFI_ThreadPool_Schedule=_address(schedule))
    frame = ffi.CallFrame(api=ctypes.addressof(api))
    fields = {"function": _address(task), "frame": ctypes.addressof(frame)}
    job = runtime._Job(owners=2, asleep=1, tasks=4, **fields)
    ctypes.CDLL(ctypes.util.find_library("m")).fegetenv(job.float_mode)
    helper(ctypes.addressof(job))
    assert (tasks, job.owners, job.waking) == (["woken", 0, 1, 2, 3], 1, 0)


def _fails_to_load(processor, operands, result):
    return [Phase(1, lambda _: result.store(0, 31415))]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loader_that_raises_is_an_error(monkeypatch):
    """The lowering's call loads nothing, as if the program were cached. The handler's raises."""
    calls = [None]
    monkeypatch.setattr(runtime, "_load", lambda _: calls.pop())
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="could not be loaded"):
        run_kernel(_fails_to_load, [], [spec((1,), "i4")])


def _count_up(processor, step, x, squares, total):
    def add(task):
        total.fetch_add(0, squares.load(squares.size - 1 - task))

    def square(task):
        squares.store(task, lax.mul(*[x.load(0) + step * task] * 2))

    return [Phase(squares.size, square), Phase(squares.size, add)]


def test_calls_from_several_threads_also_while_they_compile():
    """Each kernel is new, and two threads compile it at once while others run theirs."""
    start = threading.Barrier(6)

    def caller(number):
        step, results = number // 2, [spec((50,), "i8"), np.zeros(1, "i8")]
        start.wait(60)
        for first in range(100 * number, 100 * number + 40):
            total = run_kernel(_count_up, np.int64([first]), results, step)[1]
            assert total == sum((first + step * k) ** 2 for k in range(50))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(caller, range(6)))


SUMS = """
import sys
import numpy as np
import jaxops

def digest():
    c, x = np.random.default_rng(0).normal(size=(2, 2**17)).astype("f4")
    return np.asarray(jaxops.phasor_sum(c, x, x[:3], implementation="llvm")).tobytes().hex()
"""
ON_ONE_CORE = f"""
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
{SUMS}
jaxops.polar(1.0, np.ones(8))
assert "llvmlite" not in sys.modules
print(digest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs a choice of cores")
def test_one_core_gives_the_same_bits_and_only_a_kernel_imports_llvmlite(tmp_path):
    runnable("host")
    names = {}
    exec(SUMS, names)
    assert run_python(ON_ONE_CORE, tmp_path).strip() == names["digest"]()


def test_the_handler_compiles_for_aarch64():
    helpers = []
    handler = runtime.handler_code(AARCH64, lambda code: helpers.append(code) or 0)
    symbols = set().union(*(undefined_symbols(code.content) for code in (handler, *helpers)))
    assert {"calloc", "fesetenv"} <= symbols <= C_LIBRARY
