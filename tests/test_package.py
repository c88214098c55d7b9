"""Importing jaxops, the examples in its docstrings, and the choice of route."""

import doctest
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from processes import run_python

IMPORT = """
import sys
import jax

before = dict(jax.config.values)
import jaxops

assert {key: jax.config.values[key] for key in before} == before
assert "jax.experimental.pallas" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a back end has started.
assert len(jax.devices("cpu")) == 3
"""


def test_import_changes_no_setting_and_starts_no_back_end(tmp_path):
    run_python(IMPORT, tmp_path)


def test_no_private_jax_module_is_used():
    sources = list(pathlib.Path(jaxops.__file__).parent.rglob("*.py"))
    assert sources
    assert [path.name for path in sources if "jax._src" in path.read_text("utf-8")] == []


PUBLIC = {name: getattr(jaxops, name) for name in jaxops.__all__}
# pytest would miss those of the methods, whose module is not their class's.
EXAMPLES = [
    test
    for name, thing in PUBLIC.items()
    if callable(thing)
    for test in doctest.DocTestFinder().find(
        thing, name, module=False, globs=PUBLIC | {"jax": jax, "jnp": jnp, "np": np}
    )
    if test.examples and "._" not in test.name
]


@pytest.mark.parametrize("test", EXAMPLES, ids=lambda test: test.name)
def test_the_examples_in_a_docstring(test):
    assert doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test).failed == 0


def test_the_examples_of_classes_and_methods_are_found():
    assert {test.name for test in EXAMPLES} >= {"gather", "Split", "Split.cumsum"}


def lowered(function, *specs, platform="cuda"):
    return jax.jit(function).trace(*specs).lower(lowering_platforms=(platform,)).as_text()


def test_the_polar_kernel_writes_its_complex_result_itself():
    x = jax.ShapeDtypeStruct((4099,), np.float32)
    text = lowered(lambda r, t: jaxops.polar(r, t, implementation="pallas"), x, x)
    [call] = [line for line in text.splitlines() if "@mosaic_gpu" in line]
    assert call.endswith("-> tensor<4099xcomplex<f32>>")
    assert "stablehlo.complex" not in text


@pytest.mark.parametrize("op", [jaxops.exp, jaxops.neg])
def test_auto_takes_a_unary_kernel_only_where_no_fusion_is_lost(op):
    x = jax.ShapeDtypeStruct((2**24,), jnp.bfloat16)
    assert "@mosaic_gpu" not in lowered(op, x)
    assert "@mosaic_gpu" not in lowered(lambda x: op(x).sum(), x)


def test_auto_leaves_float32_bags_of_rows_to_xla():
    table = jax.ShapeDtypeStruct((2**15, 1024), np.float32)
    flat, bags = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((2**15,), (2**11, 16)))
    assert "@mosaic_gpu" not in lowered(lambda x, i: jaxops.gather(x, i), table, flat)
    assert "@mosaic_gpu" not in lowered(lambda x, i: jaxops.gather(x, i).sum(1), table, bags)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint64", "float16", "bfloat16", "float64", "complex64"]
)
def test_kernels_lower_for_cuda_at_each_width(dtype):
    """The interpreter accepts arithmetic that Mosaic does not."""

    def kernels(x, indices):
        rows, columns = (
            jaxops.gather(x, indices, axis, implementation="pallas") for axis in (0, 1)
        )
        return rows, columns, jaxops.neg(x, implementation="pallas")

    with jax.enable_x64(True):
        specs = jax.ShapeDtypeStruct((65, 33), dtype), jax.ShapeDtypeStruct((21,), np.int8)
        assert lowered(kernels, *specs).count("@mosaic_gpu") == 3


def test_a_platform_without_kernels_says_so():
    x = jax.ShapeDtypeStruct((8,), np.float32)
    assert "stablehlo.negate" in lowered(jaxops.neg, x, platform="rocm")
    with pytest.raises(ValueError, match=r"neg: .* no kernel for the platform 'rocm'"):
        lowered(lambda x: jaxops.neg(x, implementation="pallas"), x, platform="rocm")
