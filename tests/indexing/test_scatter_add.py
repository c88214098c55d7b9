"""scatter_add and take_along_axis, and the keywords that they share with gather."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from ways import (
    ON_GPU,
    assert_rounded_once,
    draw,
    every_long_way,
    every_route,
    every_way,
    one_route,
    padded,
    reduced,
    rows_at,
    with_gradient,
)

from cases import thorough, widen
from jaxops import gather, scatter_add, take_along_axis


def positions(indices, size, mode, wrap_negative):
    indices = np.where((indices < 0) & wrap_negative, indices + size, indices)
    return {"clip": indices.clip(0, size - 1), "wrap": indices % size}.get(mode, indices)


MODES = [("fill", True), ("fill", False), ("clip", True), ("clip", False), ("wrap", False)]


@every_route
@pytest.mark.parametrize("mode, wrap_negative", MODES)
def test_scatter_add_is_the_adjoint_of_gather_in_each_mode(way, mode, wrap_negative, rng):
    x, updates = draw(rng, (2, 4, 3)), draw(rng, (2, 3, 7, 3))
    indices = np.arange(-10, 11, dtype="i4").reshape(3, 7)
    options = {"axis": -2, "mode": mode, "wrap_negative_indices": wrap_negative}
    at = positions(indices, 4, mode, wrap_negative)
    total = way(scatter_add, x, indices, updates, **options)
    assert_rounded_once(total, x + [reduced(u, at, 4) for u in updates])
    rows = way(gather, x, indices, fill_value=0, **options)
    assert_rounded_once(rows, [rows_at(table, at) for table in x])


@pytest.mark.parametrize("shape", [(), (3,), (4, 1), (1, 4, 3), (2, 1, 1)], ids=str)
def test_updates_broadcast_and_their_gradient_is_summed(shape, rng):
    x, updates, cotangent = draw(rng, (5, 3)), draw(rng, shape), draw(rng, (5, 3))
    indices = rng.integers(0, 7, (2, 4))
    value, vjp = jax.vjp(lambda x, u: scatter_add(x, indices, u, mode="drop"), x, updates)
    assert_rounded_once(value, x + reduced(np.broadcast_to(updates, (2, 4, 3)), indices, 5))
    owner = np.broadcast_to(np.arange(updates.size).reshape(shape), (2, 4, 3))
    summed = reduced(rows_at(cotangent, indices), owner, updates.size).reshape(shape)
    for gradient, expected in zip(vjp(cotangent), (cotangent, summed), strict=True):
        assert_rounded_once(gradient, expected)


@pytest.mark.parametrize(
    "x, updates",
    [
        (np.ones(2, jnp.bfloat16), 2.0),
        (np.ones(2, jnp.bfloat16), np.float32(2)),
        (np.ones(2, "i1"), 2),
        (np.ones(2, "i4"), 2.5),
        (np.ones(2, "f4"), 2j),
        (np.ones(2, "i1"), np.uint8(200)),
        (np.zeros(2, "?"), True),
        (np.ones(2, "?"), 2),
    ],
)
def test_scatter_add_has_the_type_of_a_sum(x, updates):
    result, expected = scatter_add(x, [1], updates), jnp.add(x, updates)
    assert jax.typeof(result) == jax.typeof(expected)
    np.testing.assert_array_equal(widen(result), [widen(x)[0], widen(expected)[1]])


@every_way
@pytest.mark.parametrize("size, width", [(3, 2), (3, 40), (9000, 1)], ids=str)
def test_the_table_joins_the_sum_before_it_is_rounded(way, size, width):
    """Neither 256 + 1 nor 257 alone is a bfloat16."""
    x = np.ones((size, width), jnp.bfloat16)
    indices, updates = np.int32([2, 2, size, 0]), np.float32([[256], [1], [np.nan], [3]])
    expected = widen(x) + reduced(updates, indices, size)
    assert_rounded_once(way(scatter_add, x, indices, updates.astype(x.dtype)), expected, x.dtype)


def test_a_donated_table_is_changed_in_place(route):
    x = jnp.ones((1000, 8))
    address = x.unsafe_buffer_pointer()
    add = jax.jit(functools.partial(scatter_add, implementation=route), donate_argnums=0)
    result = add(x, np.int32([7, 7, -1]), 2.0)
    assert result.unsafe_buffer_pointer() == address
    assert_rounded_once(result, 1 + reduced(np.full((3, 8), 2), np.array([7, 7, 999]), 1000))


@every_route
def test_int8_indices_along_an_axis_of_300(way):
    x, indices = np.arange(300, dtype="f4"), np.int8([-1, 127, -128, -1])
    at = np.array([299, 127, 172, 299])
    assert_rounded_once(way(take_along_axis, x, indices), at)
    assert_rounded_once(way(scatter_add, x, indices, 1.0), x + np.bincount(at))


@pytest.mark.parametrize(
    "op", [gather, take_along_axis, functools.partial(scatter_add, updates=1.0)], ids="gts"
)
def test_the_mode_raise(op):
    x, name = np.zeros(3, "f4"), getattr(op, "func", op).__name__
    assert op(x, [-3, 2], mode="raise").sum() == 2 * (name == "scatter_add")
    for index, wrap in (3, True), (-4, True), (-1, False):
        call = functools.partial(op, x, mode="raise", wrap_negative_indices=wrap)
        message = f"{name}: index {index} is out of range"
        with pytest.raises(IndexError, match=message):
            call([0, index])
        assert message in jax.jit(checkify.checkify(call))(np.int32([0, index]))[0].get()


@every_route
@pytest.mark.parametrize("promise", ["indices_are_sorted", "unique_indices"])
def test_a_promise_about_each_member_of_a_batch_is_none_about_the_whole(way, promise, rng):
    """Under vmap, the indices of all members read one table."""
    x, cotangent = np.zeros((5, 2), jnp.bfloat16), np.ones((300, 4, 2), jnp.bfloat16)
    indices = np.stack([np.sort(rng.choice(6, 4, replace=False)) for _ in range(300)]).astype("i4")
    cotangent[0] = 256

    def mapped(x, indices, **options):
        return jax.vmap(lambda i: gather(x, i, **{promise: True}, **options))(indices)

    _, gradient = way(with_gradient(mapped), cotangent, x, indices)
    assert_rounded_once(gradient, reduced(cotangent, indices, 5), "bfloat16")


@every_route
@pytest.mark.parametrize("mode", ["clip", "wrap"])
def test_promises_are_about_the_indices_before_the_mode_moves_them(way, mode):
    x, indices = np.zeros(3, jnp.bfloat16), np.arange(12, dtype="i4")
    updates = np.where(indices == 2, 256, 1).astype(x.dtype)
    promises = {"indices_are_sorted": True, "unique_indices": True}
    total = way(scatter_add, x, indices, updates, mode=mode, **promises)
    assert_rounded_once(total, reduced(updates, positions(indices, 3, mode, True), 3), x.dtype)


def along_axis(cotangent, x, indices, axis):
    """NumPy's value, and the gradient from where each element of it came."""
    origin = np.take_along_axis(np.arange(x.size).reshape(x.shape), indices, axis)
    return x.ravel()[origin], reduced(cotangent, origin, x.size).reshape(x.shape)


@one_route
@pytest.mark.parametrize(
    "shape, index_shape, axis",
    [
        ((4, 5), (4, 1), -1),
        ((4, 5), (6, 5), 0),
        ((2, 3), (7,), None),
        ((), (2,), None),
        ((2, 1, 3, 4, 2), (1, 3, 5, 4, 1), 2),
        ((3, 2, 1), (4, 1, 2), 0),
        ((0, 3), (1, 2), 1),
        ((1, 3), (0, 2), 1),
        ((2, 0), (2, 0), 1),
        ((0, 0), (0, 3), 1),
        ((0, 2, 0), (3, 2, 1), 0),
    ],
    ids=str,
)
def test_take_along_axis_broadcasts_as_numpy_does(way, shape, index_shape, axis, rng):
    x = draw(rng, shape)
    size = max(x.size if axis is None else shape[axis], 1)
    indices = rng.integers(-size, size, index_shape).astype("i4")
    cotangent = draw(rng, np.take_along_axis(x, indices, axis).shape)
    results = way(with_gradient(take_along_axis), cotangent, x, indices, axis=axis)
    for result, expected in zip(results, along_axis(cotangent, x, indices, axis)):
        assert_rounded_once(result, expected)


@every_way
@pytest.mark.parametrize("count", [1, 3])
def test_uint8_labels_of_400_rows_with_padding(way, count, rng):
    x, cotangent = draw(rng, (400, 5), "bfloat16"), draw(rng, (400, count), "bfloat16")
    labels = padded(rng, (400, count), 5).astype("u1")
    cotangent[labels > 4] = np.nan
    value, gradient = way(with_gradient(take_along_axis), cotangent, x, labels, fill_value=-7)
    assert_rounded_once(value, [rows_at(*row, -7) for row in zip(x, labels)], x.dtype)
    assert_rounded_once(gradient, [reduced(*row, 5) for row in zip(cotangent, labels)], x.dtype)


def test_take_along_axis_has_the_modes_and_dtypes_of_gather():
    x, indices = np.int8([[1, 2, 3], [4, 5, 6]]), [[-1, 3], [-4, 0]]
    for options, expected in [
        ({}, [[3, -128], [-128, 4]]),
        ({"wrap_negative_indices": False, "fill_value": 0}, [[0, 0], [0, 4]]),
        ({"mode": "clip"}, [[3, 3], [4, 4]]),
        ({"mode": "wrap"}, [[3, 1], [6, 4]]),
    ]:
        assert_rounded_once(take_along_axis(x, indices, **options), expected, "int8")
    keys = jax.random.split(jax.random.key(0), (2, 3))
    assert (take_along_axis(keys, [[2], [0]])[:, 0] == jnp.stack([keys[0, 2], keys[1, 0]])).all()


@pytest.mark.parametrize("width", [1, *thorough(64)])
def test_sums_in_place_between_slices(width, route, rng):
    """XLA on a GPU would merge these slices into a kernel's call, and lose its starting values."""
    count = 2**15 if ON_GPU else 2**9
    tables = rng.integers(-9, 9, (3, 1024, width)).astype("f4")
    updates = rng.integers(-9, 9, (3, count, width)).astype("f4")
    ids = np.sort(rng.integers(0, 1024, (3, count)).astype("i4"))

    def step(_, row):
        return None, [
            scatter_add(*row, indices_are_sorted=promise, implementation=route)
            for promise in (False, True)
        ]

    def program(*arrays):
        return jax.lax.scan(step, None, arrays)[1], step(None, [x[1] for x in arrays])[1]

    expected = tables.astype("f8")
    np.add.at(expected, (np.arange(3)[:, None], ids), updates)
    scanned, sliced = jax.jit(program)(tables, ids, updates)
    np.testing.assert_array_equal(scanned, [expected] * 2)
    np.testing.assert_array_equal(sliced, [expected[1]] * 2)


@every_way
@pytest.mark.parametrize(
    "size, width, dtype",
    [
        (3, 1, "float32"),
        (3, 40, "complex64"),
        (900, 40, "float32"),
        *thorough((3, 1, "complex64"), (3, 40, "float32"), (900, 40, "complex64")),
    ],
)
def test_the_updates_are_summed_before_they_meet_a_large_element(way, size, width, dtype):
    x, ones = np.full((size, width), 2**24, dtype), np.ones((60, width), dtype)
    expected = widen(x) + 60 * (np.arange(size) == 1)[:, None]
    assert_rounded_once(way(scatter_add, x, np.ones(60, "i4"), ones), expected, dtype)


@every_long_way
@pytest.mark.parametrize(
    "size, count, width, dtype",
    [
        (4, 3, 2, "float32"),
        (4, 300, 2, "bfloat16"),
        (4, 300, 40, "float32"),
        (1, 3, 2, "bfloat16"),
        *thorough(
            (4, 3, 2, "bfloat16"),
            (4, 300, 2, "float32"),
            (4, 300, 40, "bfloat16"),
            (1, 3, 2, "float32"),
        ),
    ],
)
def test_rows_that_no_index_names_keep_their_bits(way, size, count, width, dtype):
    x = np.resize(np.float32([1e-40, -0.0]), (size, width)).astype(jnp.dtype(dtype))
    result = way(scatter_add, x, np.full(count, 1, "i4"), np.ones((count, width), x.dtype))
    assert np.delete(result, slice(1, 2), 0).tobytes() == np.delete(x, slice(1, 2), 0).tobytes()


@pytest.mark.parametrize("mapped", [False, True])
def test_the_gradient_of_broadcast_halves_is_rounded_once(mapped):
    x, ids, tenth = jnp.zeros((5, 4), jnp.bfloat16), np.zeros(3000, "i4"), jnp.bfloat16(0.1)

    def added(updates):
        if mapped:
            return jax.vmap(lambda i: scatter_add(x, i, updates))(ids).sum(0)
        return scatter_add(x, ids, updates)

    [gradient] = jax.vjp(added, tenth)[1](jnp.full(x.shape, tenth))
    assert_rounded_once(gradient, 12000 * float(tenth), "bfloat16")
