"""The handler's view of XLA's structures, against the installed header."""

import ctypes
import functools
import pathlib
import re

import jax
import pytest

from jaxops._kernels.cpu.tasks import ffi

SOURCE = (pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text("utf-8")
HEADER = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", re.sub("//.*", "", SOURCE))
ENUMS = re.findall(r"typedef enum \w* ?{[^}]*} (\w+);", HEADER)
NUMBERS = {
    **dict.fromkeys(["size_t", "int64_t"], ctypes.c_int64),
    **dict.fromkeys(["int", "int32_t", "uint32_t", *ENUMS], ctypes.c_int32),
}
OURS = {
    name: kind
    for name, kind in vars(ffi).items()
    if isinstance(kind, type) and issubclass(kind, ctypes.Structure)
}


@functools.cache
def declared(name):
    """The header's type of this name, laid out by ctypes as a C compiler would."""
    if "*" in name or name in NUMBERS:
        return NUMBERS.get(name, ctypes.c_void_p)
    if body := re.search(rf"struct {name} {{([^}}]*)}}", HEADER):
        fields = re.findall(r"\s*([^;]+?)\s*\b(\w+);", body[1])
        return ffi.structure(*((field, declared(kind)) for kind, field in fields))
    return declared(re.search(rf"typedef (\w+) {name};", HEADER)[1])


def layout(kind, prefix="", start=0):
    """The offset and the size of each number in a structure."""
    places = {}
    for name, member in kind._fields_:
        offset = start + getattr(kind, name).offset
        if issubclass(member, ctypes.Structure):
            places |= layout(member, f"{prefix}{name}.", offset)
        elif not name.startswith("_"):
            places[prefix + name] = offset, ctypes.sizeof(member)
    return places


def constant(name):
    return int(re.search(rf"\b{name} (?:= )?(\d+)", HEADER)[1])


@pytest.mark.parametrize("name", OURS)
def test_each_field_is_where_the_header_has_it(name):
    ours, theirs = OURS[name], declared(f"XLA_FFI_{name}")
    assert layout(ours) == {field: layout(theirs)[field] for field in layout(ours)}
    if name.endswith("_Args"):  # The handler makes these itself, so none may have more fields.
        assert ctypes.sizeof(ours) == ctypes.sizeof(theirs)


def test_constants_and_version():
    assert constant("XLA_FFI_Extension_Metadata") == ffi.METADATA_EXTENSION
    assert constant("XLA_FFI_Error_Code_INTERNAL") == ffi.INTERNAL_ERROR
    assert constant("XLA_FFI_API_MAJOR") == ffi.VERSION[0]
    assert constant("XLA_FFI_API_MINOR") >= ffi.VERSION[1]
