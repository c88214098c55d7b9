"""Compiles a kernel body to machine code with llvmlite, and loads the code into the process."""

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh
from llvmlite import binding as llvm

from jaxops._core.settings import tracing_settings
from jaxops._core.target import Processor, Target
from jaxops._kernels.cpu.tasks.translation import translate

_NAME = "jaxops_function"
_LOCK = threading.RLock()
"""Neither a target machine nor the engine may be used by two threads at once."""


class Code(NamedTuple):
    """An object file with one function, whose name is `symbol` of the `key`."""

    key: int
    content: bytes


def symbol(key: int) -> str:
    return f"jaxops_{key:016x}"


@functools.cache
def host() -> Processor:
    """The processor of this machine."""
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _new_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, jit=True)


_machine = functools.cache(_new_machine)


@functools.lru_cache(maxsize=1024)
def _compiled(processor: Processor, text: str) -> Code:
    key = int.from_bytes(hashlib.sha256(f"{processor}{text}".encode()).digest()[:8]) >> 1
    with _LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(processor)
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.get_function(_NAME).name = symbol(key)
        module.verify()
        # The kernels choose their own vectors and unrolling.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return Code(key, machine.emit_object(module))


def compile_function(processor: Processor, body: Callable[..., Any], arity: int) -> Code:
    """The code of a C function that takes `arity` int64 and returns one, as `body` does."""
    with (
        tracing_settings(Target("cpu", x64=True)),
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
    ):
        module = translate(_NAME, body, arity, processor.converts_float16)
    return _compiled(processor, str(module))


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host()))


def load(code: Code) -> int:
    """The function's address. It stays loaded, since any compiled program may still call it."""
    with _LOCK:
        engine, name = _engine(), symbol(code.key)
        if not engine.get_function_address(name):
            engine.add_object_file(llvm.ObjectFileRef.from_data(code.content))
            engine.finalize_object()
        return engine.get_function_address(name)
