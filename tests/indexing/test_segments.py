"""What the reductions over segments promise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ways import (
    PALLAS,
    XLA,
    assert_rounded_once,
    assert_within_ulps,
    draw,
    every_long_way,
    every_route,
    every_way,
    maximum_and_gradient,
    one_route,
    padded,
    reduced,
    rows_at,
    runs,
    softmax,
    with_gradient,
)

from cases import thorough, widen
from jaxops import segment_max, segment_mean, segment_min, segment_softmax, segment_sum

REDUCTIONS = [segment_sum, segment_mean, segment_max, segment_min]
INF, NAN = np.inf, np.nan


@every_way
def test_padding_adds_nothing_and_gets_no_gradient(way):
    data = np.float32([1, 10, 100, NAN, INF, 7, 9])
    ids = np.int32([0, -1, 1, -2, 2, 2**31 - 1, -(2**31)])
    value, gradient = way(with_gradient(segment_sum), np.float32([2, 3]), data, ids, num_segments=2)
    assert_rounded_once(value, [1, 100])
    assert_rounded_once(gradient, [2, 0, 3, 0, 0, 0, 0])


def test_the_number_of_segments_follows_from_known_ids():
    data = np.int32([1, 10, 100])
    for ids in [0, -1, 1], np.int8([0, -1, 1]), jnp.array([0, -1, 1]):
        assert_rounded_once(segment_sum(data, ids), [1, 100], "int32")
        assert_rounded_once(
            jax.jit(lambda x, ids=ids: segment_sum(x, ids))(data), [1, 100], "int32"
        )
    assert segment_sum(data, np.uint8([255, 0, 0])).shape == (256,)
    assert segment_sum(data, [-1, -1, -5]).shape == segment_sum(data[:0], []).shape == (0,)


def test_the_arguments_come_in_the_order_of_jax():
    arguments = np.float32([1, 2, 4]), np.int32([0, 2, 3]), 5, True, True
    assert_rounded_once(segment_sum(*arguments), jax.ops.segment_sum(*arguments))


@every_long_way
@pytest.mark.parametrize("width", [1, 20])
def test_each_row_has_its_own_scale_and_its_own_infinities(way, width, rng):
    """Row 6 is padding."""
    ids = runs(rng, [70, 70, 40, 40, 40, 1, 9])
    scales = np.array([2.0**-100, 2.0**100, 1, 1, 1, 1, NAN])
    data = (draw(rng, (ids.size, width)) * scales[ids, None]).astype("f4")
    for row, values in (2, [NAN]), (3, [-INF, -INF]), (4, [INF, -INF]):
        data[np.flatnonzero(ids == row)[: len(values)], 0] = values
    assert_rounded_once(way(segment_sum, data, ids, num_segments=6), reduced(data, ids, 6))


@every_long_way
@pytest.mark.parametrize("dtype", ["float16", *thorough("bfloat16")])
def test_halves_are_summed_in_float32_and_rounded_once(way, dtype, rng):
    """The sum of row 0 is beyond float16, but its mean is not."""
    ids = runs(rng, [3000, 300, 0, 5])
    data = (draw(rng, (ids.size, 2)) + 30 * (ids == 0)[:, None]).astype(jnp.dtype(dtype))
    exact = reduced(data, ids, 3)
    assert_rounded_once(way(segment_sum, data, ids - 1, num_segments=2), exact[1:], dtype)
    mean = way(segment_mean, data, ids, num_segments=3)
    assert_rounded_once(mean, exact / [[3000], [300], [1]], dtype)


@one_route
def test_the_mean_of_an_empty_segment_is_zero_with_zero_derivatives(way):
    def derivatives(data, ids, **options):
        def mean(data):
            return segment_mean(data, ids, 3, **options)

        return mean(data), jax.jacrev(mean)(data), jax.hessian(lambda x: (mean(x) ** 2).sum())(data)

    mean, jacobian, hessian = way(derivatives, np.float32([2, 4, 7, NAN]), np.int32([0, 0, 2, -1]))
    expected = np.array([[0.5, 0.5, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]])
    assert_rounded_once(mean, [3, 0, 7])
    assert_rounded_once(jacobian, expected)
    assert_rounded_once(hessian, 2 * expected.T @ expected)


@every_way
@pytest.mark.parametrize("op, sign", [(segment_max, 1), (segment_min, -1)])
def test_extremes_with_ties_infinities_and_nan(way, op, sign):
    data = sign * np.float32([-INF, -INF, 1, NAN, 2, 0, 0, -1, 0, 9, NAN])
    ids, cotangent = np.int32([0, 0, 1, 1, 1, 3, 3, 3, -1, 4, 4]), np.float32([1, 2, 4, 8])
    value, gradient = way(with_gradient(op), cotangent, data, ids, num_segments=4)
    assert_rounded_once(value, sign * np.array([-INF, NAN, -INF, 0]))
    assert_rounded_once(gradient, [0.5, 0.5, 0, 2, 0, 4, 4, 0, 0, 0, 0])


@every_way
def test_1000_bfloat16_ties_share_the_gradient(way, rng):
    ids = runs(rng, [1000, 3001])
    data, cotangent = np.ones(ids.size, jnp.bfloat16), np.ones(2, jnp.bfloat16)
    _, gradient = way(with_gradient(segment_max), cotangent, data, ids, num_segments=2)
    assert_rounded_once(gradient, 1 / np.array([1000, 3001])[ids], "bfloat16")


@one_route
@pytest.mark.parametrize("op, sign", [(segment_max, 1), (segment_min, -1)])
def test_only_an_empty_segment_is_filled_and_the_fill_never_ties(way, op, sign):
    data, ids = sign * np.float32([5, 1, -INF]), np.int32([0, 1, 3])
    arguments = with_gradient(op), np.float32([1, 2, 4, 8]), data, ids
    value, gradient = way(*arguments, num_segments=4, fill_value=sign * 5)
    assert_rounded_once(value, sign * np.array([5, 1, 5, -INF]))
    assert_rounded_once(gradient, [1, 2, 8])


@every_route
@pytest.mark.parametrize("size", [1, 7])
def test_the_maximum_of_rows_and_its_gradient(way, size, rng):
    data, ids, cotangent = draw(rng, (9, 5, 3)), padded(rng, (9, 5), size), draw(rng, (size, 3))
    results = way(with_gradient(segment_max), cotangent, data, ids, num_segments=size)
    for result, expected in zip(results, maximum_and_gradient(cotangent, data, ids, size)):
        assert_within_ulps(result, expected)


@every_way
def test_softmax_of_padding_huge_values_and_infinities(way):
    data = np.float32([1e30, 1e30, -1e30, -INF, -INF, -INF, -200, NAN, INF, 1, NAN, 1, INF])
    ids = np.int32([0, 0, 0, 1, 1, 2, 2, -1, 6, 3, 3, 4, 4])
    cotangent = np.arange(13, dtype="f4")
    value, gradient = way(with_gradient(segment_softmax), cotangent, data, ids, num_segments=6)
    assert_rounded_once(value, [0.5, 0.5, 0, 0, 0, 0, 1, 0, 0, *[NAN] * 4])
    assert_rounded_once(gradient, [-0.25, 0.25, *[0] * 7, *[NAN] * 4])


@every_way
def test_softmax_of_long_segments_of_halves(way, rng):
    ids = runs(rng, [3000, 70, 1, 9])
    data = rng.normal(size=(ids.size, 2)).astype(jnp.bfloat16)
    shares = way(segment_softmax, data, ids, num_segments=3)
    assert_within_ulps(shares, softmax(data, ids, 3), "bfloat16", 0.501)


@every_route
@pytest.mark.parametrize("dtype", ["int8", "uint32", "uint64", *thorough("uint8", "int64")])
def test_ids_of_any_dtype_along_an_axis_of_300(way, dtype, rng):
    info = np.iinfo(dtype)
    ids = np.array([0, 127, 127, info.max, info.min, min(2**32 + 1, info.max)], dtype)
    data, cotangent = draw(rng, 6), draw(rng, 300)
    with jax.enable_x64(info.bits == 64):
        value, gradient = way(with_gradient(segment_sum), cotangent, data, ids, num_segments=300)
    assert_rounded_once(value, reduced(data, ids, 300))
    assert_rounded_once(gradient, rows_at(cotangent, ids))


def test_64_bit_ids_are_not_truncated_with_x64_off():
    ids = np.array([2**32, 1, -(2**32)])
    assert_rounded_once(segment_sum(np.float32([1, 2, 4]), ids, 2), [0, 2])
    with pytest.raises(ValueError, match=r"segment_sum: segment_ids must be below 2\*\*31"):
        segment_sum(np.float32([1, 2, 4]), ids)


@every_way
def test_uint8_ids_with_400_batch_rows(way, rng):
    data, ids = draw(rng, (400, 3)), rng.integers(0, 6, (400, 3)).astype("u1")

    def mapped(data, ids, **options):
        return jax.vmap(lambda data, ids: segment_sum(data, ids, 5, **options))(data, ids)

    assert_rounded_once(way(mapped, data, ids), [reduced(*row, 5) for row in zip(data, ids)])


@pytest.mark.parametrize(
    "dtype, way",
    [("int8", XLA), ("uint16", XLA), ("int32", XLA), ("int32", PALLAS), ("uint32", PALLAS)],
)
def test_integers_are_exact_and_keep_their_dtype(dtype, way, rng):
    info, ids = np.iinfo(dtype), runs(rng, [3, 0, 2, 1])
    data = rng.integers(info.min // 3, info.max // 3, (6, 2)).astype(dtype)
    for op, ufunc, identity in [
        (segment_sum, np.add, 0),
        (segment_max, np.maximum, info.min),
        (segment_min, np.minimum, info.max),
    ]:
        expected = reduced(data, ids, 3, ufunc, identity)
        assert_rounded_once(way(op, data, ids, num_segments=3), expected, dtype)


def test_bools_are_counted_and_integers_become_floats_where_they_must():
    ids, flags = np.int32([0, 0, 2]), np.array([True, True, False])
    assert_rounded_once(segment_sum(flags, ids), [2, 0, 0], "int32")
    for op in segment_max, segment_min:
        expected = getattr(jax.ops, op.__name__)(flags, ids, 3)
        assert_rounded_once(op(flags, ids), expected, expected.dtype)
    assert_rounded_once(segment_mean(flags, ids), [1, 0, 0])
    assert_rounded_once(segment_mean(np.int8([127, 126, 1]), ids), [126.5, 0, 1])
    assert_rounded_once(segment_softmax(np.int8([-128, 127, 1]), ids), [0, 1, 1])
    assert_rounded_once(segment_max(np.int8([1, 2, 3]), ids, fill_value=-1), [2, -1, 3], "int8")


@pytest.mark.parametrize("op", [*REDUCTIONS, segment_softmax])
def test_a_weak_type_stays_weak(op):
    result = op(jnp.full(2, 1.0), [0, 1])
    assert result.weak_type
    assert not op(result.astype("f4"), [0, 1]).weak_type


@pytest.mark.parametrize("op", [*REDUCTIONS, segment_softmax])
@pytest.mark.parametrize("count, size, width", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_operands(op, count, size, width):
    data, ids = np.ones((count, width), "f4"), np.zeros(count, "i4")
    shape = data.shape if op is segment_softmax else (size, width)
    for way in *thorough(XLA), PALLAS:
        value, gradient = way(with_gradient(op), np.ones(shape, "f4"), data, ids, num_segments=size)
        assert_rounded_once(value, np.full(shape, {segment_max: -INF, segment_min: INF}.get(op, 0)))
        assert_rounded_once(gradient, 0 * data)


@every_route
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), *thorough((1, 1))], ids=str)
def test_vmap_of_a_softmax_over_sorted_ids(way, in_axes, rng):
    data, ids = draw(rng, (3, 40, 2)), np.sort(padded(rng, (3, 40), 4))
    given = [x[0] if a is None else np.moveaxis(x, 0, a) for x, a in zip((data, ids), in_axes)]
    rows = [[x[0 if a is None else k] for x, a in zip((data, ids), in_axes)] for k in range(3)]

    def mapped(*args, **options):
        return jax.vmap(lambda *xs: segment_softmax(*xs, 4, True, **options), in_axes)(*args)

    assert_within_ulps(way(mapped, *given), [softmax(*row, 4) for row in rows], ulps=8)


@pytest.mark.parametrize("op", [segment_mean, segment_max, segment_softmax])
def test_a_symbolic_number_of_segments(op, rng):
    count, size = jax.export.symbolic_shape("count, size")
    specs = [
        jax.ShapeDtypeStruct(*x) for x in (((count,), "f4"), ((count,), "i4"), ((size,), "f4"))
    ]
    exported = jax.export.export(jax.jit(lambda x, ids, like: op(x, ids, like.shape[0])))(*specs)
    data, ids = draw(rng, 200), padded(rng, 200, 2)
    expected = {
        segment_mean: reduced(data, ids, 2) / reduced(np.ones(200), ids, 2),
        segment_max: reduced(data, ids, 2, np.maximum, -INF),
        segment_softmax: softmax(widen(data), ids, 2),
    }
    assert_within_ulps(exported.call(data, ids, np.zeros(2, "f4")), expected[op], ulps=8)
