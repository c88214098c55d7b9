"""What gather_reduce promises."""

import functools
import itertools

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
    every_route,
    every_way,
    maximum_and_gradient,
    one_route,
    padded,
    reduced,
    rows_at,
    with_gradient,
)

from cases import thorough, widen
from jaxops import gather_reduce, segment_max, segment_min
from targets import jaxops_equations

INF, NAN = np.inf, np.nan
WIDE = 5
"""A GPU gathers narrower rows before it sums them."""


def weighted(cotangent, x, indices, weights, ids=None, **options):
    """The sum, and its gradients in `x` and in the weights."""
    if ids is not None:
        options |= {"segment_ids": ids, "num_segments": cotangent.shape[0]}
    value, vjp = jax.vjp(lambda x, w: gather_reduce(x, indices, weights=w, **options), x, weights)
    return value, *vjp(cotangent)


def expected_weighted(cotangent, x, indices, weights, ids=None):
    shape = cotangent.shape
    if ids is None:
        cotangent = cotangent.reshape(-1, *x.shape[1:])
        ids = np.arange(indices.size).reshape(indices.shape) // indices.shape[-1]
    rows, pulled = rows_at(x, indices), rows_at(cotangent, ids)
    within_head = tuple(range(weights.ndim, rows.ndim))
    factors = np.expand_dims(widen(weights), within_head)
    return (
        reduced(rows * factors, ids, len(cotangent)).reshape(shape),
        reduced(pulled * factors, indices, len(x)),
        (rows * pulled).sum(within_head),
    )


def problem(rng, table, shape, heads=0, groups=None, dtype="float32"):
    """The arguments of `weighted`: for bags, or for this many segments."""
    result = (*(shape[:-1] if groups is None else [groups]), *table[1:])
    cotangent, x, weights = (
        draw(rng, s, dtype) for s in (result, table, shape + table[1:][:heads])
    )
    ids = [] if groups is None else [padded(rng, shape, groups)]
    return [cotangent, x, padded(rng, shape, table[0]), weights, *ids]


def check(way, arguments, **options):
    results = way(weighted, *arguments, **options)
    for result, expected in zip(results, expected_weighted(*arguments), strict=True):
        assert_rounded_once(result, expected, arguments[0].dtype)


@every_route
@pytest.mark.parametrize(
    "reduce, value, shares",
    [("sum", 12, [1, 1, 1, 0]), ("mean", 4, [1 / 3, 1 / 3, 1 / 3, 0]), ("max", 6, [0, 0, 1, 0])],
)
def test_indices_outside_the_offsets_are_ignored_and_padding_is_not_counted(
    way, reduce, value, shares
):
    """The first group is empty, and the last has only padding."""
    x, indices = np.float32([2, 4, 6, 50]), np.int32([3, 0, -1, 1, 4, 2, -1, 3])
    options = {"offsets": np.int32([1, 1, 6, 7]), "reduce": reduce}
    results = way(with_gradient(gather_reduce), np.float32([5, 1, 7]), x, indices, **options)
    assert_within_ulps(results[0], [0, value, 0], ulps=1)
    assert_within_ulps(results[1], shares, ulps=1)


def test_every_form_of_offsets():
    x, indices = np.float32([2, 4, 6, 50]), np.arange(300) % 4
    for reduce, value in ("sum", 12), ("mean", 4), ("max", 6):
        assert_within_ulps(gather_reduce(x, [0, 1, 2, 3], offsets=[0, 3], reduce=reduce), [value])
    for offsets in (
        (0, 3, 127),
        np.int8([0, 3, 127]),
        np.uint64([0, 3, 127]),
        jnp.uint8([0, 3, 127]),
    ):
        assert_rounded_once(gather_reduce(x, indices, offsets=offsets), [12, 31 * 62])
    assert gather_reduce(x, indices, offsets=[7]).shape == (0,)
    traced = jax.jit(lambda offsets: gather_reduce(x, indices, offsets=offsets))
    assert_rounded_once(traced(np.int32([-5, 1, 299, 400, 2**31 - 1])), [2, 75 * 62 - 52, 50, 0])


@every_way
@pytest.mark.parametrize("groups, width", [(None, WIDE), (3, 1), (3, WIDE), *thorough((None, 1))])
def test_padding_adds_nothing_whatever_its_weight_or_the_rows_at_the_ends(way, groups, width, rng):
    arguments = problem(rng, (6, width), (4, 5) if groups is None else (30,), groups=groups)
    _, x, indices, weights, *ids = arguments
    indices[(indices == 0) | (indices == 5)] = -1
    expected = expected_weighted(*arguments)
    dropped = (indices < 0) | (indices > 5) | (bool(ids) and (ids[0] < 0) | (ids[0] >= groups))
    x[0], x[5], weights[dropped] = NAN, INF, np.resize([0, NAN, INF], dropped.sum())
    for result, exact in zip(way(weighted, *arguments), expected):
        assert_rounded_once(result, exact)


@every_route
@pytest.mark.parametrize(
    "table, shape, heads, groups, dtype",
    [
        ((7,), (5,), 0, None, "float32"),
        ((7, 33), (2, 3, 1), 0, None, "float16"),
        ((7, 264), (3, 9), 0, None, "bfloat16"),
        ((7, 6), (2, 129), 0, None, "float32"),
        ((7, 3, 5), (4, 2), 1, None, "complex64"),
        ((7, 2, 3), (20,), 2, 4, "float32"),
        ((7, 2, 8), (300,), 1, 2, "bfloat16"),
        *thorough(((7, 2), (300,), 0, 2, "complex64")),
        ((1, WIDE), (9,), 0, 1, "float32"),
        ((900, WIDE), (9,), 0, 900, "float32"),
        ((2, 131), (1,), 0, 2, "float64"),
    ],
    ids=str,
)
def test_shapes_heads_and_dtypes(way, table, shape, heads, groups, dtype, rng):
    with jax.enable_x64(dtype == "float64"):
        check(way, problem(rng, table, shape, heads, groups, dtype))


@every_way
def test_sorted_segments_with_padding_before_among_and_after_them(way, rng):
    arguments = problem(rng, (9, WIDE), (400,), groups=3)
    arguments[4] = np.int32(np.repeat([-1, 0, 2, 3, -1], [30, 200, 100, 30, 40]))
    check(way, arguments, segments_are_sorted=True)


@every_way
@pytest.mark.parametrize("groups", [None, 4], ids=["bags", "segments"])
def test_rows_that_tie_for_a_maximum_share_its_gradient(way, groups, rng):
    shape = (4, 6) if groups is None else (40,)
    cotangent, x, indices, _, *ids = problem(rng, (6, WIDE), shape, groups=groups)
    x[:, 0], x[:, 1] = -INF, x[:, 1] - 20
    own = ids[0] if ids else np.indices(shape)[0]
    indices[own == 1] = -1
    own = np.where((indices >= 0) & (indices < 6), own, -1)
    largest, shares = maximum_and_gradient(cotangent, rows_at(x, indices), own, 4)
    largest[~np.isin(range(4), own)] = 0
    options = {"segment_ids": ids[0], "num_segments": 4} if ids else {}
    results = way(with_gradient(gather_reduce), cotangent, x, indices, reduce="max", **options)
    assert_rounded_once(results[0], largest)
    np.testing.assert_allclose(results[1], reduced(shares, indices, 6), rtol=0, atol=4e-6)


@every_route
def test_a_maximum_propagates_nan_and_counts_1000_bfloat16_ties(way):
    x, indices = np.ones((1001, 1), jnp.bfloat16), np.arange(2000, dtype="i4").reshape(2, 1000)
    x[1000], indices[1, 1] = NAN, 0
    value, gradient = way(with_gradient(gather_reduce), x[:2], x, indices, reduce="max")
    assert_rounded_once(value, [[1], [NAN]], "bfloat16")
    assert_rounded_once(gradient[:, 0], [*[0.001] * 1000, 1], "bfloat16")


@pytest.mark.parametrize(
    "x, weights, reduce, dtype, expected, ways",
    [
        ("bfloat16", "float32", "sum", None, "float32", [XLA, PALLAS]),
        ("float32", "bfloat16", "sum", "bfloat16", "bfloat16", [XLA, PALLAS]),
        ("bfloat16", None, "sum", "float32", "float32", [XLA, PALLAS]),
        ("float16", "bfloat16", "sum", None, "float32", [XLA, PALLAS]),
        ("int8", "float16", "sum", None, "float16", [XLA, PALLAS]),
        ("int8", "int8", "sum", "int32", "int32", [XLA, PALLAS]),
        ("uint8", None, "mean", None, "float32", [XLA, PALLAS]),
        ("float32", "complex64", "sum", None, "complex64", [XLA, PALLAS]),
        ("complex64", "int32", "sum", None, "complex64", [XLA]),
        ("float32", "bool", "sum", None, "float32", [XLA]),
        ("int32", None, "max", None, "int32", [XLA, PALLAS]),
        ("int8", None, "max", "float32", "float32", [XLA]),
        ("bool", None, "sum", None, "int32", [XLA]),
        ("bool", None, "max", None, "bool", [XLA]),
        ("bfloat16", None, "mean", None, "bfloat16", [XLA, PALLAS]),
    ],
)
def test_the_result_has_the_promoted_type_or_the_given_one(
    x, weights, reduce, dtype, expected, ways, rng
):
    x, indices = draw(rng, (5, WIDE), x), rng.integers(0, 5, (2, 128)).astype("i4")
    terms, options = widen(x)[indices] * 1.0, {"reduce": reduce, "dtype": dtype}
    if weights:
        options["weights"] = draw(rng, indices.shape, weights)
        terms = terms * widen(options["weights"])[..., None]
    for way in ways:
        result = way(gather_reduce, x, indices, **options)
        assert_rounded_once(result, getattr(np, reduce)(terms, 1), expected)


@every_route
def test_the_gradient_in_the_weights_of_an_int8_table(way, rng):
    cotangent, x, indices, weights = problem(rng, (5, 48), (3, 4))

    def of_weights(weights, x, **options):
        return gather_reduce(x, indices, weights=weights, **options)

    _, gradient = way(with_gradient(of_weights), cotangent, weights, x.astype("i1"))
    assert_rounded_once(gradient, expected_weighted(cotangent, x, indices, weights)[2])


def test_weak_types_are_those_of_a_product():
    weak, halves = jnp.full(2, 1.0), jnp.ones(2, jnp.bfloat16)
    for x, weights in itertools.product([weak, halves], repeat=2):
        assert jax.typeof(gather_reduce(x, [0, 1], weights=weights)) == jax.typeof((x * weights)[0])
    assert not gather_reduce(weak, [0, 1], dtype="float32").weak_type


@every_route
@pytest.mark.parametrize("dtype", ["int8", "int64", *thorough("uint8")])
def test_indices_of_any_dtype_with_300_rows_and_400_bags(way, dtype, rng):
    arguments = problem(rng, (300, WIDE), (400, 2))
    arguments[2] = (arguments[2] + (rng.random((400, 2)) < 0.2) * 2**32).astype(dtype)
    with jax.enable_x64(dtype == "int64"):
        check(way, arguments)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    "table, shape, groups",
    [
        ((0, 2), (2, 3), None),
        ((3, 0), (2,), 2),
        ((3, 2), (2, 0), None),
        ((3, 2), (0,), 2),
        ((3, 2), (2,), 0),
    ],
    ids=str,
)
def test_empty_operands(reduce, table, shape, groups, rng):
    cotangent, x, indices, _, *ids = problem(rng, table, shape, groups=groups)
    options = {"segment_ids": ids[0], "num_segments": groups} if ids else {}
    for way in *thorough(XLA), PALLAS:
        results = way(with_gradient(gather_reduce), cotangent, x, indices, reduce=reduce, **options)
        for result, like in zip(results, (cotangent, x)):
            assert_rounded_once(result, np.zeros(like.shape))


@one_route
@pytest.mark.parametrize("mapped", range(4), ids=["x", "indices", "weights", "ids"])
def test_the_gradient_of_a_vmap_over_one_operand(way, mapped, rng):
    """The gradient of an operand that is not mapped is a sum over the batch."""
    draws = [problem(rng, (6, WIDE), (12,), groups=3) for _ in range(2)]
    for arguments in draws:
        arguments[4].sort()
    draws[1] = [b if k in (0, mapped + 1) else a for k, (a, b) in enumerate(zip(*draws))]
    given = [np.stack(xs) if k in (0, mapped + 1) else xs[0] for k, xs in enumerate(zip(*draws))]

    def function(cotangent, x, indices, weights, ids, **options):
        def one(x, indices, weights, ids):
            groups = {"segment_ids": ids, "num_segments": 3, "segments_are_sorted": True}
            return gather_reduce(x, indices, weights=weights, **groups, **options)

        each = jax.vmap(one, [0 if k == mapped else None for k in range(4)])
        value, vjp = jax.vjp(lambda x, weights: each(x, indices, weights, ids), x, weights)
        return value, *vjp(cotangent)

    expected = map(np.stack, zip(*(expected_weighted(*arguments) for arguments in draws)))
    for result, each, is_mapped in zip(
        way(function, *given), expected, (1, mapped == 0, mapped == 2)
    ):
        assert_rounded_once(result, each if is_mapped else each.sum(0))


@every_route
def test_second_derivatives_of_sorted_segments(way, rng):
    """The transposes swap the ends of the edges, so the promise must move to the sources."""
    arguments = problem(rng, (6, 40), (90,), groups=4)
    cotangent, x, indices, weights, ids = *arguments[:4], np.sort(arguments[4])

    def in_x(x, weights, **options):
        options["segments_are_sorted"] = True
        return weighted(cotangent, x, indices, weights, ids, **options)[2]

    _, gradient = way(with_gradient(in_x), weights, x, weights)
    assert_rounded_once(gradient, expected_weighted(cotangent, x, indices, weights, ids)[1])


def test_the_transpose_of_the_dot_products_moves_the_promise_to_the_sources(rng):
    cotangent, x, indices, weights, ids = problem(rng, (6, 2), (9,), groups=4)

    def loss(x):
        return weighted(cotangent, x, indices, weights, ids, segments_are_sorted=True)[2].sum()

    *_, last = jaxops_equations(jax.make_jaxpr(jax.grad(loss))(x).jaxpr)
    assert last.params["dims"].sorted_ends == (True, False)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool", *thorough("int16", "uint32")])
@pytest.mark.parametrize("x64", [False, True])
def test_a_sum_of_integers_has_the_dtype_of_jnp_sum(dtype, x64):
    x = np.full((1, 1), 100, dtype)
    with jax.enable_x64(x64):
        for weights in None, x.repeat(3, 1):
            total = gather_reduce(x, [[0, 0, 0]], weights=weights)
            assert_rounded_once(
                total, [[3 * int(x[0, 0]) ** (1 if weights is None else 2)]], jnp.sum(x).dtype
            )


@every_route
def test_a_nan_wins_the_maximum_of_one_long_bag_or_segment(way):
    """A CPU's own reduction can drop a NaN, so it cannot stand in for that of another target."""
    x, ids = np.ones(4097, "f4"), np.zeros(4097, "i4")
    x[2000] = NAN

    def extremes(x, ids, **options):
        bag = gather_reduce(x, jnp.arange(len(x)), reduce="max", **options)
        return [bag, *(op(x, ids, 1, **options)[0] for op in (segment_max, segment_min))]

    assert np.isnan(way(extremes, x, ids)).all()


@pytest.mark.parametrize("form", ["bags", "segments"])
def test_every_size_may_be_symbolic(form, rng):
    def shapes(rows, heads, width, count, groups):
        edges = (groups, count) if form == "bags" else (count,)
        return (rows, heads, width), edges, 1, None if form == "bags" else groups

    table, edges, _, _ = shapes(*(sizes := jax.export.symbolic_shape("r, h, w, n, g")))
    arguments = problem(rng, *shapes(6, 2, 19, 70, 3))
    symbolic = [(sizes[-1], *table[1:]), table, edges, (*edges, table[1]), edges]
    specs = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(symbolic, arguments)]
    function = jax.jit(functools.partial(weighted, implementation="auto"))
    results = jax.export.export(function)(*specs).call(*arguments)
    for result, expected in zip(results, expected_weighted(*arguments)):
        assert_rounded_once(result, expected)
