"""gather's values and errors. Its gradient is in test_gather_gradient.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from jax.experimental import checkify

from cases import thorough
from jaxops import gather

pytestmark = pytest.mark.usefixtures("quick_compiler")
MODES = ["fill", "clip", "wrap"]
INDEX_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SOME_INDEX_DTYPES = [
    "int4",
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    *thorough("uint4", "int16", "uint16"),
]
TABLE = np.array([10, 20, 30], np.float32)


def take(x, indices, axis=0, mode="fill", fill=np.nan):
    """`numpy.take`, with the indices resolved in Python's integers."""
    indices, n = np.array(indices, dtype=object), x.shape[axis]

    def position(i):
        if -n <= i < n or mode == "wrap":
            return i % n
        return n if mode == "fill" else 0 if i < 0 else n - 1

    at = np.array([position(int(i)) for i in indices.flat], np.int64).reshape(indices.shape)
    edge = list(x.shape)
    edge[axis] = 1
    return np.take(np.concatenate([x, np.full(edge, fill, x.dtype)], axis), at, axis)


def assert_same(actual, expected):
    """Equal shapes, dtypes and values, and equal signs of zero."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if jnp.issubdtype(actual.dtype, jnp.inexact):
        actual, expected = (a.astype(np.complex128).ravel().view("f8") for a in (actual, expected))
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]))
    np.testing.assert_array_equal(actual, expected)


def draw(rng, shape, dtype):
    values = rng.integers(0, 2 if dtype == "bool" else 120, shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values - 1j * rng.integers(1, 120, shape)
    return values.astype(jnp.dtype(dtype))


def extremes(dtype, n):
    """The ends of the dtype, and what it holds of the ends of an axis and of narrower dtypes."""
    info = jnp.iinfo(dtype)
    near = [0, 1, -1, n - 1, n, -n, -n - 1, 2**31, 2**32 + 1, 1 - 2**32, info.min, info.max]
    return np.array([i if info.min <= i <= info.max else 2 for i in near], jnp.dtype(dtype))


@pytest.mark.parametrize("route", ["xla", "pallas"])
@settings(max_examples=8)
@given(
    shape=array_shapes(max_dims=4, max_side=5),
    index_shape=array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
    mode=st.sampled_from(MODES),
    dtype=st.sampled_from(["float32", "bfloat16", "uint8"]),
    seed=st.integers(0, 2**32),
)
def test_agrees_with_numpy_take(route, shape, index_shape, mode, dtype, seed):
    rng = np.random.default_rng(seed)
    x, axis = draw(rng, shape, dtype), int(rng.integers(-len(shape), len(shape)))
    indices = rng.integers(-2 * shape[axis], 2 * shape[axis], index_shape)
    result = gather(x, indices, axis, mode=mode, fill_value=123, implementation=route)
    assert_same(result, take(x, indices, axis, mode, 123))


def test_every_axis(rng, route):
    x, indices = draw(rng, (2, 3, 4), "float32"), np.array([[1, -2], [0, 1]])
    for axis in range(-3, 3):
        assert_same(gather(x, indices, axis, implementation=route), np.take(x, indices, axis))


@pytest.mark.parametrize("dtype", SOME_INDEX_DTYPES)
def test_every_index_dtype_on_an_axis_longer_than_a_byte(dtype, route):
    x, indices = np.arange(300, dtype=np.float32), extremes(dtype, 300)
    with jax.enable_x64(dtype.endswith("64")):
        results = jax.jit(lambda x, i: [gather(x, i, mode=m, implementation=route) for m in MODES])(
            x, indices
        )
    for mode, result in zip(MODES, results):
        assert_same(result, take(x, indices, mode=mode))


@pytest.mark.parametrize("dtype, size", [("int8", 300), ("int16", 70_000)])
def test_a_narrow_minus_one_is_the_last_element(dtype, size, route):
    assert gather(np.arange(size), jnp.array(-1, dtype), implementation=route) == size - 1


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_indices_beyond_32_bits_are_not_truncated(mode, x64, route):
    huge = [2**32 + 1, 1 - 2**32, 2**63, 2**64 + 1, -(2**64), 10**30, -(10**30), -1, 0, 1, 2, 3]
    scalars = [2**32 + 1, np.int64(2**32 + 1), np.array(1 - 2**32), 2**64 + 1, -(2**70)]
    mixed = [np.uint64(2**64 - 1), np.int64(-1), *huge[2:]]
    with jax.enable_x64(x64):
        arrays = extremes("int64", 3), extremes("uint64", 3)
        for indices in *arrays, huge, mixed, *(scalars if route == "xla" else ()):
            result = gather(TABLE, indices, mode=mode, implementation=route)
            assert_same(result, take(TABLE, indices, mode=mode))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_wide_indices_in_a_list_of_arrays_are_not_truncated(mode, x64):
    def function(i):
        return gather(TABLE, [i, np.array(2**32 + 1), 2**64 + 1, -1], mode=mode)

    with jax.enable_x64(x64):
        expected = take(TABLE, [1, 2**32 + 1, 2**64 + 1, -1], mode=mode)
        assert_same(function(np.array(1, np.uint64)), expected)
        assert_same(function(jnp.int8(1)), expected)
        assert_same(jax.jit(function)(1), expected)
        largest = jnp.array(np.iinfo("u8" if x64 else "u4").max, "u8" if x64 else "u4")
        assert_same(function(largest)[0], take(TABLE, int(largest), mode=mode))


def test_forms_of_indices():
    for indices in 1, np.int8(-1), [2, 0], (2, 0), range(2), [[0], [1]], [np.arange(2)] * 2:
        assert_same(gather(TABLE, indices), np.take(TABLE, indices))
    assert_same(jax.jit(lambda i: gather(TABLE, [[i], [0]]))(2), TABLE[[[2], [0]]])
    assert_same(gather(TABLE, [2, 0], np.int64(-1)), TABLE[[2, 0]])


@pytest.mark.parametrize(
    "dtype, fill",
    [
        ("bool", True),
        *((dtype, np.iinfo(dtype).min or np.iinfo(dtype).max) for dtype in INDEX_DTYPES),
        *((dtype, np.nan) for dtype in ("float16", "bfloat16", "float32", "float64")),
        *((dtype, np.nan) for dtype in ("float8_e4m3fn", "float8_e5m2", "complex64", "complex128")),
    ],
)
def test_every_data_dtype_and_its_default_fill(dtype, fill, rng, route):
    x, indices = draw(rng, (4, 3), dtype), [3, 4, -4, -5, 1]
    with jax.enable_x64(dtype in ("int64", "uint64", "float64", "complex128")):
        assert_same(gather(x, indices, implementation=route), take(x, indices, fill=fill))


def test_sub_byte_data_has_no_kernel():
    x = np.array([1, -2, 7], jnp.int4)
    assert np.asarray(gather(x, [2, 1, 3])).tolist() == [7, -2, -8]
    with pytest.raises(ValueError, match=r"gather: implementation='pallas' .* int4"):
        gather(x, [0], implementation="pallas")


@pytest.mark.parametrize("impl, route", [("threefry2x32", "pallas"), ("rbg", "xla")])
def test_prng_keys(impl, route):
    keys = jax.random.split(jax.random.key(0, impl=impl), (2, 3))
    result = gather(keys, [2, -3, 1, 1], -1, implementation=route)
    assert result.dtype == keys.dtype
    assert_same(jax.random.key_data(result), np.asarray(jax.random.key_data(keys))[:, [2, 0, 1, 1]])


def test_prng_keys_take_no_fill_value():
    keys, fill = jax.random.split(jax.random.key(0), 3), jax.random.key(1)
    with pytest.raises(ValueError, match=r"gather: .*fill_value"):
        gather(keys, [3], fill_value=fill)
    with pytest.raises(ValueError, match=r"gather: .*fill_value"):
        gather(keys, [3], fill_value=0)
    with pytest.raises(ValueError, match=r"gather: .*fill_value"):
        gather(TABLE, [3], fill_value=fill)


def test_special_values_keep_their_bits(route):
    bits = np.array([0x80000000, 1, 0x7F800000, 0xFF800000, 0x7FC12345], np.uint32)
    result = gather(bits.view(np.float32), [4, 3, 2, 1, 0], implementation=route)
    assert_same(np.asarray(result).view(np.uint32), bits[::-1])


@pytest.mark.parametrize(
    "dtype, fills",
    [
        ("float32", [0.0, -0.0, -np.inf]),
        ("bfloat16", [-0.0, 2**70]),
        ("complex64", [1 + 0j, complex(1, -0.0)]),
        ("int8", [-128.0]),
        ("uint32", [np.uint32(2**32 - 2)]),
        ("bool", [False]),
    ],
)
def test_fill_values_one_after_another(dtype, fills, rng, route):
    x = draw(rng, (2, 3), dtype)
    for fill in fills:
        expected = take(x, [2, 1, -3], fill=float(fill) if dtype == "bfloat16" else fill)
        assert_same(gather(x, [2, 1, -3], fill_value=fill, implementation=route), expected)


@pytest.mark.parametrize("mode", [*MODES, "raise"])
def test_empty_operands(mode, route):
    none = np.zeros((2, 0), np.int32)
    for shape, indices, axis, expected in [
        ((0,), [], 0, (0,)),
        ((3, 0), none, 1, (3, 2, 0)),
        ((3, 2), none, 0, (2, 0, 2)),
        ((3, 0), [1, -1], 0, (2, 0)),
        ((0, 3), 2, 1, (0,)),
    ]:
        result = gather(np.ones(shape, np.int16), indices, axis, mode=mode, implementation=route)
        assert (result.shape, result.dtype) == (expected, np.int16)


@pytest.mark.parametrize("mode", [*MODES, "raise"])
@pytest.mark.parametrize("shape", [(0,), (0, 2), (0, 0)])
def test_an_empty_axis_takes_no_indices(shape, mode, route):
    def function(indices):
        return gather(np.ones(shape), indices, mode=mode, implementation=route)

    for call, indices in (function, [0]), (function, 2**40), (jax.jit(function), 0):
        with pytest.raises(ValueError, match="gather: an empty axis takes no indices"):
            call(indices)


@pytest.mark.parametrize(
    "dtype, width",
    [
        *(("float32", width) for width in (1, 7, 260, 515)),
        *(("bfloat16", width) for width in (6, 129, 384)),
        *(("uint8", width) for width in (2, 12, 33)),
    ],
)
def test_kernel_row_widths(dtype, width, rng):
    x, indices = draw(rng, (2, 9, width), dtype), rng.integers(-11, 11, 65)
    result = gather(x, indices, 1, fill_value=123, implementation="pallas")
    assert_same(result, take(x, indices, 1, fill=123))


@pytest.mark.parametrize(
    "dtype, shape, count",
    [
        ("float32", (64, 1), 1),
        ("float32", (64, 2051), 513),
        ("bfloat16", (65, 24), 64),
        ("bfloat16", (64, 7, 2), 6),
        ("uint8", (70, 33), 63),
    ],
)
def test_kernel_on_many_slices_of_short_rows(dtype, shape, count, rng):
    x, indices = draw(rng, shape, dtype), rng.integers(-shape[1] - 2, shape[1] + 2, count)
    result = gather(x, indices, 1, fill_value=1, implementation="pallas")
    assert_same(result, take(x, indices, 1, fill=1))


@pytest.mark.parametrize("shape", [(3, 2, 5, 6), (3, 32, 5)])
def test_vmap_over_data_and_indices_with_outer_dimensions(shape, rng, route):
    x, indices = draw(rng, shape, "float32"), rng.integers(-7, 7, (3, 2, 4))
    result = jax.vmap(lambda x, i: gather(x, i, 1, implementation=route))(x, indices)
    assert_same(result, np.stack([take(a, i, 1) for a, i in zip(x, indices)]))


def raising(indices, x=TABLE, route="auto"):
    return gather(x, indices, mode="raise", implementation=route)


@pytest.mark.parametrize("form", [list, np.array, jnp.array])
def test_raise_eagerly_and_on_constants_inside_jit(form, route):
    valid = form([-3, 2])
    assert_same(raising(valid, route=route), TABLE[[0, 2]])
    assert_same(jax.jit(lambda x: raising(valid, x, route))(TABLE), TABLE[[0, 2]])
    for index in 3, -4:
        indices, message = form([0, index]), f"gather: index {index} .* axis 0, whose size is 3"
        with pytest.raises(IndexError, match=message):
            raising(indices, route=route)
        with pytest.raises(IndexError, match=message):
            jax.jit(lambda x, indices=indices: raising(indices, x, route))(TABLE)


@pytest.mark.parametrize("x64", [False, True])
def test_raise_names_a_wide_index_in_full(x64):
    for index in np.int64(2**32 + 1), np.uint64(2**64 - 1), 1 - 2**32, 2**70:
        for indices in index, [0, index], [jnp.int32(0), index]:
            with jax.enable_x64(x64), pytest.raises(IndexError, match=f"index {index} is"):
                raising(indices)


@pytest.mark.parametrize("dtype", SOME_INDEX_DTYPES)
def test_raise_with_every_index_dtype(dtype):
    info = jnp.iinfo(dtype)
    checked = jax.jit(checkify.checkify(raising))
    with jax.enable_x64(dtype.endswith("64")):
        for size in 3, 300:
            x = np.arange(size, dtype=np.float32)
            for index in {0, info.min, info.max, -size, -size - 1, size - 1, size}:
                if not info.min <= index <= info.max:
                    continue
                indices = np.array([1, index], jnp.dtype(dtype))
                error, result = checked(indices, x)
                if -size <= index < size:
                    assert error.get() is None
                    assert_same(result, x[[1, index]])
                    assert_same(raising(indices, x), x[[1, index]])
                else:
                    assert f"gather: index {index} is out of range" in error.get()
                    with pytest.raises(IndexError, match=f"index {index} is"):
                        raising(indices, x)


def test_raise_under_checkify_with_vmap_and_grad(route):
    gradient = jax.grad(lambda x, i: raising(i, x, route).sum())
    checked = jax.jit(checkify.checkify(jax.vmap(gradient, (None, 0))))
    error, result = checked(TABLE, np.array([[0, 0], [-1, 1]]))
    assert error.get() is None
    assert_same(result, np.array([[2, 0, 0], [0, 1, 1]], np.float32))
    error, _ = checked(TABLE, np.array([[0, 0], [-7, 1]]))
    assert "gather: index -7 is out of range" in error.get()


def test_raise_under_vmap_of_checkify():
    errors, _ = jax.vmap(checkify.checkify(raising))(jnp.array([0, 5, 2]))
    assert "gather: index 5 is out of range" in errors.get()


def test_raise_on_traced_indices_needs_checkify():
    with pytest.raises(ValueError, match="checkify"):
        jax.jit(raising)(0)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"x": None}, TypeError, "x is missing"),
        ({"x": [1.0]}, TypeError, "x must be a JAX array.* got list"),
        ({"x": np.array(["a"])}, TypeError, "x must have a numeric dtype; got <U1"),
        ({"x": 1.0}, ValueError, "x must have an axis; got axis 0 for x of rank 0"),
        ({"indices": None}, TypeError, "indices is missing"),
        ({"indices": [0, None]}, TypeError, "each index is missing"),
        ({"indices": "0"}, TypeError, "indices must be a JAX array.* got str"),
        ({"indices": [{"a": 0}]}, TypeError, "each index must be .* got dict"),
        ({"indices": 1.0}, TypeError, "indices must be integers; got float"),
        ({"indices": [0, 1.5]}, TypeError, "indices must be integers; got float"),
        ({"indices": np.zeros(0)}, TypeError, "indices must be integers; got float"),
        ({"indices": True}, TypeError, "indices must be integers; got bool"),
        ({"indices": [True, False]}, TypeError, "indices must be integers; got bool"),
        ({"indices": [[0], [1, 2]]}, ValueError, "nested lists .* equal lengths"),
        ({"indices": [[0], 1]}, ValueError, "nested lists .* equal lengths"),
        ({"indices": [np.arange(1), np.arange(2)]}, ValueError, "nested lists .* equal lengths"),
        ({"axis": 1}, ValueError, r"axis must be in \[-1, 1\); got axis 1"),
        ({"axis": -2}, ValueError, r"axis must be in \[-1, 1\); got axis -2"),
        ({"axis": None}, ValueError, "axis must be an integer.* got None"),
        ({"axis": 0.0}, ValueError, "axis must be an integer.* got 0.0"),
        ({"mode": "drop"}, ValueError, "mode .* 'fill', 'clip', 'wrap', 'raise'; got 'drop'"),
        ({"implementation": "cuda"}, ValueError, "implementation .* 'llvm'; got 'cuda'"),
        ({"deterministic": "no"}, ValueError, "deterministic must be True or False; got 'no'"),
        ({"out_sharding": "x"}, ValueError, "out_sharding must be a NamedSharding.* got 'x'"),
        ({"fill_value": [1.0]}, ValueError, "fill_value must be a scalar"),
        ({"fill_value": 1j}, ValueError, "fill_value .* float32; got 1j"),
        ({"fill_value": "0"}, ValueError, "fill_value .* float32; got '0'"),
        ({"fill_value": 10**400}, ValueError, "fill_value .* float32; got 1000"),
        ({"x": np.ones(2, "u1"), "fill_value": 256}, ValueError, "fill_value .* uint8; got 256"),
        ({"x": np.ones(2, "u1"), "fill_value": -1}, ValueError, "fill_value .* uint8; got -1"),
        ({"x": np.ones(2, "i4"), "fill_value": 0.5}, ValueError, "fill_value .* int32; got 0.5"),
        ({"x": np.ones(2, "i4"), "fill_value": np.nan}, ValueError, "fill_value .* got nan"),
        ({"x": np.ones(2, "?"), "fill_value": 2}, ValueError, "fill_value .* bool; got 2"),
    ],
)
def test_bad_calls(arguments, error, message):
    with pytest.raises(error, match=f"gather: {message}"):
        gather(**{"x": TABLE, "indices": [0]} | arguments)


@pytest.mark.parametrize("option", ["axis", "fill_value"])
def test_options_cannot_be_traced(option):
    with pytest.raises(ValueError, match=f"gather: {option} must be .* not traced"):
        jax.jit(lambda value: gather(TABLE, [0], **{option: value}))(0)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("rows", [2**21 + 3, 2**22 + 3])
def test_a_table_of_more_than_2_to_the_31_elements(rows, route):
    @jax.jit
    def make_table():
        row, column = (jax.lax.broadcasted_iota(np.int32, (rows, 1024), d) for d in (0, 1))
        return ((row + column) % 251).astype(np.uint8)

    indices = np.array([rows - 1, 0, 2**21, -1, -2])
    expected = (indices[:, None] % rows + np.arange(1024)) % 251
    assert_same(gather(make_table(), indices, implementation=route), expected.astype(np.uint8))
