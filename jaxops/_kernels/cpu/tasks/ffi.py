"""`ctypes` layouts of the structures in XLA's foreign function interface that the handler uses.

They follow `xla/ffi/api/c_api.h` in `jax.ffi.include_dir()`, and a test compares them with it.
"""

import ctypes
from typing import Any

VERSION = 0, 3
"""The version of the interface that these structures have."""
METADATA_EXTENSION = 1
INTERNAL_ERROR = 13


def structure(*fields: Any) -> Any:
    """A C structure. A bare name is a pointer or another 64-bit number."""
    typed = [(x, ctypes.c_int64) if isinstance(x, str) else x for x in fields]
    return type("Structure", (ctypes.Structure,), {"_fields_": typed})


def _sized(*fields: Any) -> Any:
    return structure("struct_size", "extension_start", *fields)


_INT = ctypes.c_int32
Api_Version = _sized(("major_version", _INT), ("minor_version", _INT))
Metadata = structure("struct_size", ("api_version", Api_Version), ("traits", _INT))
Metadata_Extension = structure(
    ("extension_base", structure("struct_size", ("type", _INT), "next")), "metadata"
)
Buffer = _sized(("dtype", _INT), "data")
ByteSpan = structure("ptr", "len")
CallFrame = _sized(
    "api",
    "ctx",
    ("stage", _INT),
    ("args", _sized("size", "types", "args")),
    ("rets", _sized("size", "types", "rets")),
    ("attrs", _sized("size", "types", "names", "attrs")),
)
Api = _sized(
    ("api_version", Api_Version),
    "internal_api",
    "XLA_FFI_Error_Create",
    ("_unused", ctypes.c_int64 * 1),
    "XLA_FFI_Error_Destroy",
    ("_also_unused", ctypes.c_int64 * 8),
    "XLA_FFI_ThreadPool_Schedule",
    "XLA_FFI_ThreadPool_NumThreads",
)
Error_Create_Args = _sized("message", ("errc", _INT))
Error_Destroy_Args = _sized("error")
ThreadPool_Schedule_Args = _sized("ctx", "task", "data")
ThreadPool_NumThreads_Args = _sized("ctx", "num_threads")
