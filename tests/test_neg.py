"""neg: exact in every dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from ulp import assert_identical, every_half, from_parts, wide


@pytest.fixture
def neg(route):
    return functools.partial(jaxops.neg, implementation=route)


@pytest.mark.parametrize("dtype", [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)])
def test_integers_wrap(neg, dtype, rng):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, 0, 1, 3, info.max]
    values += rng.integers(info.min, info.max, 300, dtype).tolist()
    expected = [(-x - info.min) % 2**info.bits + info.min for x in values]
    with jax.enable_x64(info.bits == 64):
        assert_identical(neg(np.array(values, dtype)), np.array(expected, dtype))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_half(neg, dtype):
    x = every_half(dtype)
    flipped = (x.view(np.uint16) ^ 0x8000).view(dtype)
    subnormal = (np.abs(wide(x)) < float(jnp.finfo(dtype).tiny)) & (wide(x) != 0)
    assert_identical(np.asarray(neg(x))[~subnormal], flipped[~subnormal])


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_floats_and_complex_numbers(neg, dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.tiny, 1 / 3, info.max, np.inf, np.nan], info.dtype)
    x, expected = np.concatenate([sizes, -sizes]), np.concatenate([-sizes, sizes])
    if dtype[0] == "c":
        x, expected = (from_parts(part[:, None], part, dtype) for part in (x, expected))
    with jax.enable_x64(info.bits == 64):
        assert_identical(neg(x), expected)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4])
def test_narrow_dtypes(dtype):
    x = np.array([1, -2, 7])
    assert_identical(jaxops.neg(x.astype(dtype)), (-x).astype(dtype))


def test_scalars(neg):
    assert_identical(neg(0.0), np.float32(-0.0))
    assert_identical(neg(np.int8(-128)), np.int8(-128))
    assert_identical(neg(np.uint8(3)), np.uint8(253))
    assert_identical(neg(3), np.int32(-3))
    assert neg(3).weak_type


def test_linear_transpose(neg):
    ct = np.complex64([1 + 2j, -3j])
    assert_identical(jax.linear_transpose(neg, ct)(ct)[0], -ct)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (True, {}, TypeError, "x must be float, complex or integer; got bool"),
        (np.ones(0, bool), {}, TypeError, "x must be float, complex or integer; got bool"),
        (None, {}, TypeError, "x is missing"),
        ([1], {}, TypeError, "x must be a JAX array.*list"),
        (1, {"implementation": "triton"}, ValueError, "implementation.*'pallas'.*'triton'"),
    ],
)
def test_bad_calls(x, options, error, message):
    with pytest.raises(error, match=f"^neg: {message}"):
        jax.eval_shape(lambda: jaxops.neg(x, **options))
