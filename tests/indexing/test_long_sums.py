"""What every route promises of a long, sorted or badly promised sum."""

import jax
import numpy as np
import pytest
from ways import (
    ON_GPU,
    PALLAS,
    WAYS,
    assert_rounded_once,
    draw,
    every_long_way,
    every_route,
    every_way,
    over_ways,
    padded,
    reduced,
    with_gradient,
)

from cases import thorough, widen
from jaxops import (
    gather,
    gather_reduce,
    scatter_add,
    segment_mean,
    segment_sum,
)

WIDE = 33
"""A GPU always sorts rows of this width."""


def check(way, rng, ids, size, width, dtype="float32", **options):
    data = draw(rng, (*ids.shape, width), dtype)
    total = way(segment_sum, data, ids, num_segments=size, **options)
    assert_rounded_once(total, reduced(data, ids, size), dtype)


def tenths(count):
    return np.full(count, 0.1, "f4"), count * float(np.float32(0.1))


def by_the_gradient_of_gather(data, ids, **options):
    return with_gradient(gather)(data, np.zeros(2, "f4"), ids, **options)[1]


LONG_SUMS = {
    "segment_sum": lambda x, ids, **options: segment_sum(x, ids, 2, **options)[1],
    "one-segment": lambda x, ids, **options: segment_sum(x, ids - 1, 1, **options)[0],
    "mean": lambda x, ids, **options: segment_mean(x, ids, 2, True, **options)[1] * len(x),
    "scatter_add": lambda x, ids, **options: scatter_add(x[:2] * 0, ids, x, **options)[1],
    "gradient": lambda x, ids, **options: by_the_gradient_of_gather(x, ids, **options)[1],
    "bag": lambda x, ids, **options: gather_reduce(x[:2], ids, **options),
}


@pytest.mark.parametrize(
    "name, route",
    [
        (name, route)
        for name in LONG_SUMS
        for route in WAYS
        if name == "segment_sum" or not WAYS[route].target
    ],
)
def test_a_million_tenths_do_not_drift(name, route):
    way = WAYS[route]
    # The interpreter of the kernels is slow. A running sum of its count is already off by 1e-4.
    count = 10**5 if way == PALLAS and not ON_GPU else 10**6
    data, exact = tenths(count)
    assert way(LONG_SUMS[name], data, np.ones(count, "i4")) == pytest.approx(exact, rel=1e-6)


@every_long_way
@pytest.mark.parametrize("dtype", ["complex64", *thorough("float32")])
def test_long_sums_of_wide_rows_do_not_drift(way, dtype):
    data, exact = tenths(20000)
    factor = np.ones(WIDE, dtype) * (1 + 2j if dtype == "complex64" else 1)
    total = way(segment_sum, data[:, None] * factor, np.ones(20000, "i4"), num_segments=2)
    np.testing.assert_allclose(total, [0 * factor, exact * widen(factor)], rtol=1e-6)


@pytest.mark.parametrize("implementation", ["auto", *thorough("xla")])
def test_2e7_ones(implementation):
    """A running float32 sum stops at 2**24."""
    ones = jax.numpy.ones(2 * 10**7)
    total = jax.jit(by_the_gradient_of_gather, static_argnames="implementation")(
        ones, ones.astype("i4"), implementation=implementation
    )
    assert_rounded_once(total, [0, 2e7])


@over_ways({name: way for name, way in WAYS.items() if name in ("xla", "cuda", "auto")})
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sums_where_atomics_are_allowed(way, dtype, rng):
    check(way, rng, padded(rng, 900, 2), 2, 3, dtype, deterministic=False)


@every_way
def test_unique_ids_with_repeated_padding(way, rng):
    ids = rng.permutation(np.int32([-1, -1, 0, 2, 3, 6, 6, 7]))
    check(way, rng, ids, 6, 3, "bfloat16", unique_indices=True)


@every_way
@pytest.mark.parametrize("size", [4, 5000], ids=["dense", "sparse"])
def test_sorted_ids_with_padding_before_and_after(way, size, rng):
    ids = np.int32(np.repeat([-7, -1, 0, 1, 3, size, -1], [3, 70, 1, 300, 65, 2, 70]))
    check(way, rng, ids, size, 3, indices_are_sorted=True)


@every_route
@pytest.mark.parametrize("promise", ["indices_are_sorted", "unique_indices", "segments_are_sorted"])
def test_a_false_promise_stays_inside_the_operands(way, promise, rng):
    """On a CPU, the interpreter raises if a kernel does not. The sums are unspecified."""
    ids = np.int32(np.repeat(rng.integers(-1, 6, 40), rng.integers(1, 90, 40)))
    data, options = draw(rng, (ids.size, WIDE)), {"num_segments": 9, promise: True}
    if promise == "segments_are_sorted":
        total = way(gather_reduce, data, ids, segment_ids=ids, **options)
    else:
        total = way(segment_sum, data, ids, **options)
    assert_rounded_once(total[6:], np.zeros((3, WIDE)))


@every_route
def test_traced_offsets_that_fall_stay_inside_the_operands(way):
    x, indices, offsets = (
        np.zeros((3, WIDE), "f4"),
        np.zeros(300, "i4"),
        np.int32([200, 9, 900, -4]),
    )
    assert_rounded_once(way(gather_reduce, x, indices, offsets=offsets), x)


def test_complex_sums_give_xla_no_hint_of_order(rng):
    """With that hint, the compiler for GPUs crashes."""
    data, ids = draw(rng, (16385, 100), "complex64"), np.sort(padded(rng, 16385, 7))
    total = jax.jit(lambda *xs: segment_sum(*xs, 7, True, deterministic=False))
    assert_rounded_once(total(data, ids), reduced(data, ids, 7), "complex64")
    for x in data, data.real:
        free = jax.jit(
            lambda *xs: segment_sum(*xs, 7, True, deterministic=False, implementation="xla")
        )
        text = free.trace(x, ids).lower(lowering_platforms=("cuda",)).as_text()
        assert ("indices_are_sorted = true" in text) == (x is not data)
