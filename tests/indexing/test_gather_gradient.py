"""gather's gradient, the scatter-add.

Most cotangents here are small integers. Their sums are exact in float32 in any order, so the result
must equal the float64 sum, rounded once.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from jaxops import gather
from jaxops._math.indexing import Lookup
from jaxops._sums import sorted_sums

gpu_only = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def pull_back(cotangent, indices, shape, axis=0, **options):
    table = jnp.zeros(shape, cotangent.dtype)
    return jax.vjp(lambda x: gather(x, indices, axis, **options), table)[1](cotangent)[0]


def jit(function, route):
    """Optimizing the interpreter's code for a kernel takes far longer than running it."""
    interpreted = route == "pallas" and jax.default_backend() == "cpu"
    quick = {"xla_backend_optimization_level": 0} if interpreted else None
    return jax.jit(function, compiler_options=quick)


@functools.cache
def jitted(**options):
    return jit(functools.partial(pull_back, **options), options.get("implementation"))


def gradient(cotangent, indices, shape, axis=0, **options):
    return jitted(shape=shape, axis=axis, **options)(cotangent, indices)


def add_at(cotangent, indices, shape, axis=0, mode="fill"):
    """`numpy.add.at` in float64, with one more row for what is dropped."""
    n = shape[axis]
    other = {"fill": n, "clip": np.where(indices < 0, 0, n - 1), "wrap": indices % n}[mode]
    at = np.where((-n <= indices) & (indices < n), indices % n, other)
    wide = np.complex128 if cotangent.dtype.kind == "c" else np.float64
    table = np.zeros((*shape[:axis], n + 1, *shape[axis + 1 :]), wide)
    with np.errstate(invalid="ignore"):
        np.add.at(table, (*[slice(None)] * axis, at), cotangent.astype(wide))
    return np.delete(table, n, axis)


def draw(rng, shape, dtype="float32"):
    values = rng.integers(-3, 9, shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.integers(-8, 4, shape)
    return values.astype(jnp.dtype(dtype))


def assert_rounded_once(actual, exact, dtype):
    assert (actual.shape, actual.dtype) == (exact.shape, jnp.dtype(dtype))
    np.testing.assert_array_equal(
        np.asarray(actual).astype(exact.dtype), exact.astype(actual.dtype).astype(exact.dtype)
    )


def check(rng, shape, indices, axis=0, dtype="float32", mode="fill", **options):
    cotangent = draw(rng, (*shape[:axis], *indices.shape, *shape[axis + 1 :]), dtype)
    result = gradient(cotangent, indices, shape, axis, mode=mode, **options)
    assert_rounded_once(result, add_at(cotangent, indices, shape, axis, mode), dtype)


def runs(rng, lengths):
    """Shuffled indices in which each ``i`` comes ``lengths[i]`` times."""
    return rng.permutation(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths))


@given(
    shape=array_shapes(max_dims=3, max_side=5),
    index_shape=array_shapes(min_dims=0, max_dims=2, max_side=6),
    mode=st.sampled_from(["fill", "clip", "wrap"]),
    seed=st.integers(0, 2**32),
)
@settings(max_examples=4)
@pytest.mark.parametrize("route", ["xla", "pallas"])
def test_agrees_with_numpy_add_at(route, shape, index_shape, mode, seed):
    rng = np.random.default_rng(seed)
    axis = int(rng.integers(len(shape)))
    indices = rng.integers(-2 * shape[axis], 2 * shape[axis], index_shape)
    check(rng, shape, indices, axis, mode=mode, implementation=route)


@pytest.mark.parametrize(
    "mode, expected", [("fill", [0, 0, 1]), ("clip", [4, 0, 11]), ("wrap", [8, 0, 7])]
)
def test_where_indices_out_of_range_send_their_gradient(mode, expected, route):
    indices = np.array([-1, 2**32 + 1, -(2**32), 3])
    function = functools.partial(pull_back, shape=(3,), mode=mode, implementation=route)
    result = jit(lambda ct: function(ct, indices), route)(np.array([1, 2, 4, 8], np.float32))
    np.testing.assert_array_equal(result, expected)


def test_a_narrow_negative_index(route):
    result = gradient(np.float32(1), np.int8(-1), (300,), implementation=route)
    np.testing.assert_array_equal(result, np.arange(300) == 299)


@pytest.mark.parametrize("dtype, total", [("float16", 3000), ("bfloat16", 3008)])
def test_one_index_3000_times(dtype, total, route):
    ones, indices = np.ones(3000, jnp.dtype(dtype)), np.ones(3000, np.int32)
    result = gradient(ones, indices, (2,), implementation=route)
    assert_rounded_once(result, np.array([0.0, total]), dtype)


def test_float16_partial_sums_do_not_overflow(route):
    cotangent = np.array([60000, 60000, -60000, -59008], np.float16)
    result = gradient(
        cotangent, np.zeros(4, np.int32), (1,), deterministic=False, implementation=route
    )
    assert_rounded_once(result, np.array([992.0]), "float16")


def test_float8_is_summed_in_float32_and_has_no_kernel():
    ones, indices = np.ones(96, jnp.float8_e4m3fn), np.zeros(96, np.int32)
    assert_rounded_once(gradient(ones, indices, (1,)), np.array([96.0]), ones.dtype)
    with pytest.raises(ValueError, match=r"gather: implementation='pallas' .* float8_e4m3fn"):
        gradient(ones, indices, (1,), implementation="pallas")


def test_float64_keeps_its_bits(rng, route):
    indices, cotangent = runs(rng, [3, 0, 1]), draw(rng, (4, 3), "float64") + 2.0**-40
    with jax.enable_x64():
        result = gradient(cotangent, indices, (3, 3), implementation=route)
    assert_rounded_once(result, add_at(cotangent, indices, (3, 3)), "float64")


@pytest.mark.parametrize(
    "dtype, shape, axis, count",
    [
        ("float32", (5, 1), 0, 1),
        ("float32", (5, 384), 0, 64),
        ("float16", (2, 5, 130), 1, 65),
        ("bfloat16", (5, 8), 0, 1025),
        ("bfloat16", (3, 5, 33), 1, 63),
        ("complex64", (2, 2, 3), 1, 9),
        ("float32", (64, 37), 1, 10),
        ("float32", (70_000, 2), 0, 7),
    ],
)
def test_widths_counts_and_dtypes(dtype, shape, axis, count, rng, route):
    indices = rng.integers(-shape[axis] - 1, shape[axis] + 1, count)
    check(rng, shape, indices, axis, dtype, implementation=route)


def test_run_lengths_around_each_level(rng, route):
    lengths = [1, 31, 32, 33, 0, 1023, 1024, 1025, 63, 64, 65, 2048 + 33, 0]
    check(rng, (len(lengths), 3), runs(rng, [*lengths, 1100]), implementation=route)


def test_more_than_2_to_the_18_indices(rng, route):
    lengths = [5, 2**15 - 1, 2**15, 0, 2**15 + 1, 2**17 + 1057, 1]
    check(rng, (len(lengths), 2), runs(rng, [*lengths, 2**15 + 7]), implementation=route)


def test_nan_and_inf_reach_only_their_own_row(rng, route):
    # Row 6 is dropped. Unused terms tend to read the first update, or a neighbouring run.
    indices = np.concatenate([[0, 6, 2, 4, 4], runs(rng, [40, 70, 33, 1, 64, 0, 40])])
    cotangent = draw(rng, (indices.size, 2))
    cotangent[:5, 0] = np.nan, np.nan, np.inf, np.inf, -np.inf
    expected = add_at(cotangent, indices, (6, 2))
    assert np.isfinite(expected).sum() == 9
    result = gradient(cotangent, indices, (6, 2), implementation=route)
    assert_rounded_once(result, expected, "float32")
    all_dropped = gradient(cotangent, np.full_like(indices, 6), (6, 2), implementation=route)
    assert_rounded_once(all_dropped, np.zeros((6, 2)), "float32")


@pytest.mark.parametrize("shape, count", [((3, 2), 0), ((0, 2), 0), ((3, 0), 2)])
def test_empty_operands(shape, count, route):
    cotangent, indices = np.ones((count, shape[1]), np.float32), np.zeros(count, np.int32)
    result = gradient(cotangent, indices, shape, implementation=route)
    assert_rounded_once(result, np.zeros(shape), "float32")


@pytest.mark.parametrize(
    "in_axes, route", [((0, 0), "pallas"), ((0, 0), "xla"), ((None, 0), "xla"), ((0, None), "xla")]
)
def test_vmap_with_outer_dimensions(in_axes, route, rng):
    shape = (2, 3, 5)
    cotangents, indices = draw(rng, (3, 2, 2, 70, 5)), rng.integers(-4, 4, (3, 2, 70))
    arguments = [a[0] if axis is None else a for a, axis in zip((cotangents, indices), in_axes)]
    function = functools.partial(pull_back, shape=shape, axis=1, implementation=route)
    result = jit(jax.vmap(function, in_axes), route)(*arguments)
    pairs = zip(*(np.broadcast_to(a, b.shape) for a, b in zip(arguments, (cotangents, indices))))
    assert_rounded_once(result, np.stack([add_at(c, i, shape, 1) for c, i in pairs]), "float32")


@pytest.mark.parametrize("implementation", ["auto", "xla", "pallas"])
def test_same_bits_on_each_run_and_a_small_error(implementation, rng):
    indices = (rng.zipf(1.2, 4100) % 50).astype(np.int32)
    cotangent = rng.standard_normal((4100, 8), np.float32)
    function = jitted(shape=(50, 8), implementation=implementation)
    results = [np.asarray(function(cotangent, indices)) for _ in range(5)]
    assert len({result.tobytes() for result in results}) == 1
    # The bound for a sum of n terms in any order.
    terms = np.bincount(indices, minlength=50)[:, None]
    bound = terms * 2.0**-24 * add_at(np.abs(cotangent), indices, (50, 8))
    assert np.all(np.abs(results[0] - add_at(cotangent, indices, (50, 8))) <= bound)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_halves_are_rounded_once_where_atomics_are_allowed(implementation, rng):
    options = {"deterministic": False, "implementation": implementation}
    check(rng, (2, 5, 6), rng.integers(-7, 7, 3000), 1, "bfloat16", **options)


def test_derivatives_up_to_the_third(route):
    x, indices = np.array([1, 2, 3], np.float32), np.array([0, 2, -1, 7, 2])
    counts = np.array([1, 0, 3])

    def loss(x):
        return (gather(x, indices, fill_value=5, implementation=route) ** 4).sum()

    first = jax.grad(loss)
    second = jax.grad(lambda x: first(x).sum())
    results = jit(lambda x: (first(x), second(x), jax.jacfwd(second)(x)), route)(x)
    for result, expected in zip(results, (4 * x**3, 12 * x**2, np.diag(24 * x))):
        np.testing.assert_array_equal(result, counts * expected)


def test_the_tangent_of_a_fill_is_zero(route):
    x = np.array([1, 2], np.float32)
    value, tangent = jax.jvp(lambda x: gather(x, [1, 2], implementation=route), (x,), (3 * x,))
    np.testing.assert_array_equal(value, [2, np.nan])
    np.testing.assert_array_equal(tangent, [6, 0])


def test_the_transpose_of_the_transpose_is_gather(rng, route):
    x, cotangent, indices = draw(rng, (2, 4)), draw(rng, (2, 3)), np.array([3, -1, 4])
    once = jax.linear_transpose(
        lambda x: gather(x, indices, 1, fill_value=0, implementation=route), x
    )
    twice = jax.linear_transpose(lambda ct: once(ct)[0], cotangent)
    assert_rounded_once(once(cotangent)[0], add_at(cotangent, indices, x.shape, 1), "float32")
    np.testing.assert_array_equal(twice(x)[0], x[:, [3, 3, 0]] * [1, 1, 0])
    assert "scatter_add" in str(jax.make_jaxpr(once)(cotangent))
    assert "scatter_add" not in str(jax.make_jaxpr(twice)(x))


def test_the_gradient_takes_the_route_of_the_forward_call(route):
    function = jax.jit(functools.partial(pull_back, shape=(3,), implementation=route))
    text = function.lower(np.ones(2, np.float32), np.arange(2)).as_text(debug_info=True)
    assert ("jaxops_pallas" in text) == (route == "pallas")


@pytest.mark.parametrize(
    "lengths, batch, outer, dtype",
    [
        ([0, 1, 0], 1, 1, "float32"),
        ([16, 0], 1, 1, "float32"),
        ([0, 256, 0], 1, 2, "complex64"),
        ([1, 15, 16, 17, 0, 31, 32, 33, 20], 3, 2, "bfloat16"),
        ([3, 255, 256, 257, 0, 511, 529, 4097, 300], 1, 1, "float16"),
    ],
)
def test_the_ordered_sum_of_the_xla_route_on_gpus(lengths, batch, outer, dtype, rng):
    """The last run is of dropped indices."""
    size, where = len(lengths) - 1, np.stack([runs(rng, lengths) for _ in range(batch)])
    updates = draw(rng, (batch, outer, where.shape[1], 3), dtype)
    updates[0, 0, np.argmin(where[0]), 0] = np.nan
    updates[0, 0, where[0] == size] = np.inf
    result = jax.jit(lambda u, at: sorted_sums.summer(Lookup(at, size, 2, 1))(u))(updates, where)
    expected = np.stack([add_at(u, i, (outer, size, 3), 1) for u, i in zip(updates, where)])
    assert_rounded_once(result, expected, "complex64" if dtype == "complex64" else "float32")


@gpu_only
def test_a_table_of_more_than_2_to_the_31_elements(rng, route):
    rows = 2**21 + 3
    indices, cotangent = np.array([rows - 1, 0, -1, 2**21]), draw(rng, (4, 1024), "bfloat16")
    result = gradient(cotangent, indices, (rows, 1024), implementation=route)
    expected = add_at(cotangent, np.array([3, 0, 3, 1]), (4, 1024))
    assert_rounded_once(jnp.concatenate([result[:1], result[-3:]]), expected, "bfloat16")
    used = jax.jit(lambda table: (table != 0).any(axis=1))(result)
    assert np.flatnonzero(used).tolist() == [0, 2**21, rows - 1]


@gpu_only
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("implementation", ["auto", "pallas"])
def test_temporary_memory_is_small_and_grows_linearly(implementation, dtype):
    def temporary_bytes(count):
        function = functools.partial(pull_back, shape=(2**17, 1024), implementation=implementation)
        specs = jax.ShapeDtypeStruct((count, 1024), dtype), jax.ShapeDtypeStruct((count,), "int32")
        size = jax.jit(function).lower(*specs).compile().memory_analysis().temp_size_in_bytes
        assert size < count * 1024 * jnp.dtype(dtype).itemsize / 4
        return size

    # A tenth more than linear, since the longer call sorts by another method, with its own scratch.
    assert temporary_bytes(10 * 2**17) <= 11 * temporary_bytes(2**17)
