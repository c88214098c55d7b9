import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import Quantized, gather

BYTES = np.arange(6, dtype=np.uint8).reshape(2, 3)
KINDS = pytest.mark.parametrize("dtype, zero_point", [("uint8", 127), ("uint8", 0), ("int8", -128)])


def every_value(dtype):
    return (np.arange(256) + np.iinfo(dtype).min).astype(dtype)


def assert_quantized(actual, values, scale, zero_point):
    assert (type(actual), actual.scale, actual.zero_point) == (Quantized, scale, zero_point)
    np.testing.assert_array_equal(np.asarray(actual.values), values, strict=True)


@KINDS
@pytest.mark.parametrize("x64", [False, True])
def test_every_value_there_and_back(dtype, zero_point, x64):
    values, scale = every_value(dtype), float(np.float32(0.1))
    with jax.enable_x64(x64):
        real = Quantized(values, scale, zero_point).dequantize()
        back = Quantized.from_float(real, scale, zero_point, dtype)
    expected = (scale * (values.astype(np.float64) - zero_point)).astype(np.float32)
    np.testing.assert_array_equal(np.asarray(real), expected, strict=True)
    assert_quantized(back, values, scale, zero_point)


@pytest.mark.parametrize("scale", [0.5, 3.0, 41.0, 0.4375])
def test_ties_go_away_from_zero(scale):
    steps = np.arange(-100, 100)
    x = ((steps + 0.5) * scale).astype(np.float32)
    expected = (np.where(steps < 0, steps, steps + 1) + 128).astype(np.uint8)
    assert_quantized(Quantized.from_float(x, scale, 128), expected, scale, 128)
    assert_quantized(
        jax.jit(lambda x: Quantized.from_float(x, scale, 128))(x), expected, scale, 128
    )


@KINDS
@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32"])
def test_saturation_and_nan(source, dtype, zero_point):
    x, info = np.array([-np.inf, -6e4, np.nan, 6e4, np.inf], jnp.dtype(source)), np.iinfo(dtype)
    expected = np.array([info.min, info.min, zero_point, info.max, info.max], dtype)
    assert_quantized(Quantized.from_float(x, 0.01, zero_point, dtype), expected, 0.01, zero_point)


def test_from_integers_and_scalars():
    wide = np.array([2**32 + 1, 4, -(2**32)])
    assert_quantized(Quantized.from_float(wide, 2, 1), np.array([255, 3, 0], "u1"), 2, 1)
    assert_quantized(Quantized.from_float(2**40, 2, 1), np.uint8(255), 2, 1)
    assert_quantized(Quantized.from_float(4.0, np.float32(2), np.uint8(1)), np.uint8(3), 2, 1)


def test_it_is_a_pytree_of_its_values():
    q = Quantized(BYTES, 0.5, 3)
    assert (q.shape, q.dtype) == ((2, 3), np.uint8)
    assert [leaf is BYTES for leaf in jax.tree.leaves(q)] == [True]
    assert_quantized(jax.jit(lambda q: q)(q), BYTES, 0.5, 3)
    assert jax.eval_shape(lambda q: q, q).values.shape == (2, 3)
    rows = jax.jit(jax.vmap(Quantized.dequantize))
    np.testing.assert_array_equal(rows(q), 0.5 * (BYTES - 3.0))
    np.testing.assert_array_equal(rows(Quantized(BYTES, 2, 1)), 2 * (BYTES - 1.0))
    with pytest.raises(AttributeError):
        q.scale = 2.0


@pytest.mark.parametrize(
    "dtype, zero_point, route",
    [("uint8", 127, "xla"), ("uint8", 0, "xla"), ("int8", -128, "pallas")],
)
def test_gather_moves_bytes_and_fills_with_the_zero_point(dtype, zero_point, route):
    q = Quantized(BYTES.astype(dtype) + 1, 0.25, zero_point)
    for options, last in [
        ({}, [zero_point] * 2),
        ({"fill_value": 9}, [9, 9]),
        ({"fill_value": 0}, [0, 0]),
        ({"mode": "clip"}, [3, 6]),
        ({"mode": "wrap"}, [1, 4]),
    ]:
        result = gather(q, [-2, 3], -1, implementation=route, **options)
        assert_quantized(result, np.array([[2, 5], last], dtype).T, 0.25, zero_point)


def test_gather_under_jit_and_vmap(route):
    function = jax.jit(jax.vmap(lambda q, i: gather(q, i, implementation=route)))
    result = function(Quantized(BYTES, 0.5, 9), np.array([[2, 3], [0, -1]]))
    assert_quantized(result, np.array([[2, 9], [3, 5]], np.uint8), 0.5, 9)


def test_gather_checks_against_the_values():
    with pytest.raises(IndexError, match="gather: index 2 is"):
        gather(Quantized(BYTES, 1, 0), [2], mode="raise")
    with pytest.raises(ValueError, match=r"gather: fill_value .* uint8; got 0\.5"):
        gather(Quantized(BYTES, 1, 0), [2], fill_value=0.5)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((None, 1, 0), TypeError, "values is missing"),
        (([1], 1, 0), TypeError, "values must be a JAX array.* got list"),
        ((1, 1, 0), TypeError, "values must be uint8 or int8; got int"),
        ((np.ones(2, "f4"), 1, 0), TypeError, "values must be uint8 or int8; got float32"),
        ((np.ones(2, "u2"), 1, 0), TypeError, "values must be uint8 or int8; got uint16"),
        ((BYTES, None, 0), TypeError, "scale must be a number.* got None"),
        ((BYTES, "0.5", 0), TypeError, "scale must be a number.* got '0.5'"),
        ((BYTES, np.complex64(1), 0), TypeError, "scale must be a number"),
        ((BYTES, np.ones(1), 0), TypeError, "scale must be a number"),
        ((BYTES, 1, 0.0), TypeError, ".*zero_point an integer.* got 1 and 0.0"),
        *(((BYTES, s, 0), ValueError, f"scale .* got {s}") for s in (0.0, -1.0, np.inf, np.nan)),
        ((BYTES, 1, -1), ValueError, r"zero_point must be in \[0, 255\] for uint8; got -1"),
        ((BYTES, 1, 256), ValueError, r"zero_point must be in \[0, 255\] for uint8; got 256"),
        ((np.int8(0), 1, 128), ValueError, r"zero_point must be in \[-128, 127\] for int8"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"Quantized: {message}"):
        Quantized(*arguments)


def test_other_bad_calls():
    with pytest.raises(TypeError, match=r"Quantized: .* traced"):
        jax.jit(lambda scale: Quantized(BYTES, scale, 0))(1.0)
    with pytest.raises(TypeError, match="Quantized: values must be uint8 or int8; got key"):
        Quantized(jax.random.key(0), 1, 0)
    with pytest.raises(TypeError, match=r"Quantized\.from_float: x must be real.* got complex"):
        Quantized.from_float(1j, 1, 0)
    with pytest.raises(TypeError, match="Quantized: values must be uint8 or int8; got int16"):
        Quantized.from_float(1.0, 1, 0, np.int16)
    with pytest.raises(ValueError, match="Quantized: scale must be positive"):
        Quantized.from_float(1.0, 0, 0)
