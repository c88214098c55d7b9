import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ways import (
    PALLAS,
    XLA,
    Way,
    assert_rounded_once,
    assert_within_ulps,
    draw,
    every_route,
    padded,
    reduced,
    rows_at,
)

from cases import THOROUGH
from jaxops import Quantized, gather, gather_reduce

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
        ((BYTES, np.ones(1), 0), ValueError, r"scale must be a scalar, or .* got the shape \(1,\)"),
        ((BYTES, np.ones((3, 1)), 0), ValueError, r"scale .* \(2, 3\); got the shape \(3, 1\)"),
        ((BYTES, np.ones((2, 1), "i4"), 0), TypeError, "scale must be floats; got int32"),
        ((BYTES, 1, np.ones((2, 1), "f4")), TypeError, "zero_point must be integers; got float32"),
        ((BYTES, np.float32([[1], [0]]), 0), ValueError, "scale must be positive.* got 0.0"),
        ((BYTES, 1, np.int32([[1], [256]])), ValueError, "zero_point must be in .* got 256"),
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
    with pytest.raises(TypeError, match="Quantized: values must be uint8 or int8; got key"):
        Quantized(jax.random.key(0), 1, 0)
    with pytest.raises(TypeError, match=r"Quantized\.from_float: x must be real.* got complex"):
        Quantized.from_float(1j, 1, 0)
    with pytest.raises(TypeError, match="Quantized: values must be uint8 or int8; got int16"):
        Quantized.from_float(1.0, 1, 0, np.int16)
    with pytest.raises(ValueError, match="Quantized: scale must be positive"):
        Quantized.from_float(1.0, 0, 0)


def test_ties_may_go_to_the_even_multiple():
    x = np.float32([0.125, 0.625, 0.375, -0.125, -0.375, 0.126])
    for rounding, values in ("even", [10, 12, 12, 10, 8, 11]), ("away", [11, 13, 12, 9, 8, 11]):
        for zero_point in 10, 11:  # ONNX rounds before it adds the zero point.
            q = Quantized.from_float(x, 0.25, zero_point, rounding=rounding)
            assert_quantized(q, np.uint8(values) + (zero_point - 10), 0.25, zero_point)
    with pytest.raises(ValueError, match=r"from_float: rounding must be one of .* got 'up'"):
        Quantized.from_float(x, 1, 0, rounding="up")


def test_each_row_keeps_its_scale_and_a_new_one_does_not_recompile(route):
    traces = []

    @jax.jit
    def second_row(q):
        traces.append(q)
        return gather(q, 1, implementation=route).dequantize()

    for factor in 1, 3:
        q = Quantized(np.int8([[10, 20]] * 2), factor * np.float32([[0.5], [2]]), 0)
        assert_rounded_once(second_row(q), [20 * factor, 40 * factor])
    assert len(traces) == 1


@pytest.mark.parametrize("scalar", [np.float32, np.array, jnp.asarray, lambda x: x])
def test_a_known_scalar_is_static_and_a_traced_one_is_a_leaf(scalar):
    q = Quantized(BYTES, scalar(0.5), jnp.asarray(3))
    assert (len(jax.tree.leaves(q)), type(q.scale), type(q.zero_point)) == (1, float, int)
    traced = jax.jit(lambda *parameters: Quantized(BYTES, *parameters))(scalar(0.5), 3)
    assert len(jax.tree.leaves(traced)) == 3
    assert_rounded_once(gather(traced, [1, 2]).dequantize(), [[0, 0.5, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    "stack", [jax.vmap, lambda f: lambda *xs: jax.lax.map(lambda x: f(*x), xs)]
)
def test_stacked_scalars_stay_with_their_own_rows(stack):
    # The table is square, so parameters of the shape [rows] would broadcast along the columns.
    values = np.arange(9, dtype="u1").reshape(3, 3)
    scales, zero_points = np.float32([1, 8, 64]), np.int32([0, 5, 2])
    real = (values - zero_points[:, None]) * scales[:, None]
    q = stack(Quantized.from_float)(real.astype("f4"), scales, zero_points)
    assert_rounded_once(q.dequantize(), real)
    assert_rounded_once(gather(q, [2, 0]).dequantize(), real[[2, 0]])
    assert_rounded_once(gather_reduce(q, [2, 0]), real[2] + real[0])


def test_dequantize_computes_in_float32_or_wider():
    q = Quantized(every_value("uint8"), 1.1, 3)
    exact = (every_value("uint8") - 3.0) * np.float32(1.1)
    exact = exact.astype("f4")  # The product is a float32.
    assert_rounded_once(q.dequantize(jnp.bfloat16), exact, "bfloat16")
    with jax.enable_x64():
        assert_rounded_once(q.dequantize("f8"), (every_value("uint8") - 3.0) * 1.1, "float64")
    with pytest.raises(TypeError, match=r"Quantized\.dequantize: dtype must be a float; got int8"):
        q.dequantize("int8")


TABLE = (5, 2, 3)
PARAMETERS = {
    "static": (None, None),
    "one-for-all": ((1, 1, 1), (1, 1, 1)),
    "rows": ((5, 1, 1), (5, 1, 1)),
    "row-scales": ((5, 1, 1), None),
    "row-zero-points": (None, (5, 1, 1)),
    "heads": ((5, 2, 1), (1, 2, 1)),
    "columns": ((1, 1, 3), (1, 2, 3)),
    "rows-and-columns": ((5, 1, 1), (1, 1, 3)),
    "elements": (TABLE, TABLE),
}
every_kind = pytest.mark.parametrize("kind", PARAMETERS)


def quantized(rng, kind):
    """A table with parameters of this kind, and its real values."""
    scale, zero_point = PARAMETERS[kind]
    scale = 2 ** rng.integers(-2, 3, scale).astype("f4") if scale else 0.5
    zero_point = rng.integers(-9, 9, zero_point).astype("i4") if zero_point else 3
    values = rng.integers(-128, 128, TABLE).astype("i1")
    return Quantized(values, scale, zero_point), (values.astype("f8") - zero_point) * scale


@every_kind
def test_gather_keeps_every_kind_of_parameter_and_fills_with_zero(kind, rng):
    q, real = quantized(rng, kind)
    indices = np.int32([[1, 0], [9, 1]])
    for axis in (0, 2) if THOROUGH or "columns" in kind else (0,):
        rows = gather(q, indices, axis)
        expected = rows_at(np.moveaxis(real, axis, 0), indices)
        assert_rounded_once(rows.dequantize(), np.moveaxis(expected, (0, 1), (axis, axis + 1)))
    back = Quantized.from_float(real, q.scale, q.zero_point, "int8")
    np.testing.assert_array_equal(back.values, q.values)


@every_kind
def test_gather_reduce_reads_every_kind_of_parameter(kind, rng, route):
    (q, real), indices = quantized(rng, kind), np.int32([[0, 4, -1], [5, 5, -1], [2, 2, 1]])
    weights, inside = draw(rng, (3, 3, 2)), ((indices >= 0) & (indices < 5))[..., None, None]
    expected = (rows_at(real, indices) * weights[..., None]).sum(1)
    weights[~inside[..., 0, 0]] = np.inf
    assert_rounded_once(Way(route)(gather_reduce, q, indices, weights=weights), expected)
    if route == "xla" and (THOROUGH or kind in ("static", "rows", "columns", "elements")):
        mean = rows_at(real, indices).sum(1) / inside.sum(1).clip(1)
        groups = {"offsets": np.int32([0, 3, 6, 9]), "reduce": "mean"}
        assert_within_ulps(XLA(gather_reduce, q, indices.ravel(), **groups), mean)
        largest = np.where(inside.any(1), rows_at(real, indices, -np.inf).max(1), 0)
        result = XLA(gather_reduce, q, indices, reduce="max", dtype="bfloat16")
        assert_rounded_once(result, largest, "bfloat16")


def test_gather_reduce_is_differentiable_in_the_scales_and_the_weights(rng, route):
    (q, real), indices, weights = quantized(rng, "rows"), padded(rng, (4, 3), 5), draw(rng, (4, 3))

    def gradients(scale, weights, **options):
        def total(scale, weights):
            table = Quantized(q.values, scale, q.zero_point)
            return gather_reduce(table, indices, weights=weights, **options).sum()

        return jax.grad(total, (0, 1))(scale, weights)

    in_scale, in_weights = Way(route)(gradients, q.scale, weights)
    sums = real.sum((1, 2), keepdims=True)
    assert_rounded_once(in_scale, sums / q.scale * reduced(weights, indices, 5)[:, None, None])
    assert_rounded_once(in_weights, rows_at(sums.ravel(), indices))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_gather_reduce_of_no_rows_and_in_float64(reduce):
    empty = Quantized(BYTES[:0], np.ones((0, 1), "f4"), 1)
    assert_rounded_once(gather_reduce(empty, [0, -1], reduce=reduce), np.zeros(3))
    with jax.enable_x64():
        row = gather_reduce(Quantized(BYTES, 0.1, 0), [1], reduce=reduce, dtype="f8")
    assert_rounded_once(row, BYTES[1] * 0.1, "float64")


@every_route
def test_values_at_the_zero_point_sum_to_nothing(way, rng):
    count = 2000 if way == PALLAS else 10000
    values, weights = np.full((count, 8), 128, "u1"), rng.uniform(0, 1, count).astype("f4")

    def sums(values, scale, weights, **options):
        tables = Quantized(values, 0.1, 128), Quantized(values, scale, 128)
        return [gather_reduce(x, np.arange(count), weights=weights, **options) for x in tables]

    assert not np.any(way(sums, values, weights[:, None] + 1, weights))


@every_route
@pytest.mark.parametrize("shape", [(), (2, 1), (1, 6)], ids=str)
def test_huge_weights_give_what_dequantizing_first_gives(way, shape):
    values, weights = (
        np.uint8([[0, 99, 100, 101, 102, 255]] * 2),
        np.float32([[np.inf], [3e36], [-3e36]]),
    )

    def bags(scale, weights, **options):
        x = Quantized(values, scale, 100)
        return gather_reduce(x, np.ones((3, 1), "i4"), weights=weights, **options)

    for size in 0.01, 1000:
        scale = np.float32(size * np.linspace(1, 2, math.prod(shape))).reshape(shape)
        with np.errstate(all="ignore"):
            expected = np.float32(((values - 100.0) * scale)[1] * weights.astype("f8"))
        np.testing.assert_allclose(way(bags, scale, weights), expected, rtol=5e-7)
