"""The comparisons of Split, against Python's exact fractions."""

import itertools
import math
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cases import THOROUGH
from jaxops import Split, split

COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
COMPARISONS += (lambda a, b: b > a,)
LARGEST = float(np.finfo("f4").max)
LEAVES = [0, -0.0, 1, -1, 1 + 2**-23, 2**-24, -(2**-24), 2**-60, 2**31, 1e-45, -3e-39, LARGEST]
LEAVES += [-LARGEST, np.inf, -np.inf, np.nan]
PAIRS = Split(*np.float32(list(itertools.product(LEAVES, LEAVES))).T)


def exact(*terms):
    """The sum of the terms for each element: a fraction, or a float that is not finite."""

    def total(*xs):
        special = [x for x in xs if not math.isfinite(x)]
        return sum(special) if special else sum(map(Fraction, xs))

    lists = [np.asarray(x).ravel().tolist() for x in terms]
    return list(itertools.starmap(total, zip(*lists)))


def assert_compares(pair, others, numbers, wrap, comparisons=COMPARISONS):
    """Each element of `pair` against each of `others`, whose exact values are `numbers`."""
    own = exact(pair.high, pair.low)
    expected = [[[f(a, b) for b in numbers] for a in own] for f in comparisons]
    column = Split(pair.high[:, None], pair.low[:, None])
    results = wrap(lambda a, b: [f(a, b) for f in comparisons])(column, others)
    np.testing.assert_array_equal(np.array(results), np.array(expected), strict=True)


@pytest.mark.parametrize("fast_math", [False, True])
def test_two_splits_with_any_leaves(fast_math):
    others = Split(PAIRS.low[::5], PAIRS.high[::5])
    options = {"xla_cpu_enable_fast_math": fast_math}
    assert_compares(
        PAIRS,
        others,
        exact(others.high, others.low),
        lambda f: jax.jit(f, compiler_options=options),
    )


def near_pairs():
    with np.errstate(invalid="ignore"):
        sums = (PAIRS.high.astype("f8") + PAIRS.low)[::23]
    return np.concatenate([sums, np.nextafter(sums, np.inf), [1e300, -1e-300, 5e-324]])


@pytest.mark.parametrize(
    "others",
    [
        near_pairs(),
        np.float32(LEAVES),
        np.array([1, -0.0, 2**-24, np.inf], jnp.bfloat16),
        np.int32([0, -1, 2, 2**31 - 1, -(2**31)]),
        np.uint32([1, 2**31, 2**31 + 1, 2**32 - 1]),
        np.int64([-2, 2**31 - 1, 2**32, 2**63 - 1, -(2**63)]),
        np.uint64([2**31 + 1, 2**64 - 1]),
        np.array([False, True]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_an_array_on_the_host_or_traced(others):
    numbers = exact(others.astype("f8") if others.dtype == jnp.bfloat16 else others)
    some = COMPARISONS if THOROUGH else (operator.eq, COMPARISONS[-1])  # They fix the order.
    assert_compares(
        PAIRS, others, numbers, lambda f: lambda a, b: jax.jit(lambda a: f(a, b))(a), some
    )
    if others.dtype.itemsize == 8:
        with jax.enable_x64(True):
            assert_compares(PAIRS, others, numbers, jax.jit, some)


def test_random_numbers_that_differ_only_in_their_last_bits(rng):
    x = split(rng.normal(size=1000) * 2.0 ** rng.integers(-140, 120, 1000))
    steps = rng.integers(-1, 2, 1000)
    others = np.asarray(x) + steps * np.abs(np.spacing(np.asarray(x)))
    own = exact(x.high, x.low)
    np.testing.assert_array_equal(x < others, list(map(operator.lt, own, exact(others))))
    np.testing.assert_array_equal(x == others, list(map(operator.eq, own, exact(others))))


def test_numbers_on_either_side():
    assert (split(np.zeros(2)) == 0).tolist() == [True, True]
    x = split(1 + 2**-30)
    assert x > 1 and x == 1 + 2**-30 and x != 1 + 2**-30 + 2**-52 and x < 10**30
    assert np.float64(1) < x and jnp.float32(1) < x and np.float32(2) >= x
    assert split(0.1) == split(0.1) and split(0.1) != 0.1
    assert x not in (None, "a")


def test_truth_is_that_of_an_array():
    assert not split(0.0) and not split(np.array([-0.0])) and not Split(1.0, -1.0)
    assert split(1e-30) and split(np.nan) and Split(0.0, 1.0)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(lambda x: bool(x))(split(1.0))


def test_a_comparison_inside_grad_and_vmap():
    def loss(x):
        return jnp.where(split(x) * x > 1 + 2**-30, x, 2 * x)

    np.testing.assert_array_equal(jax.vmap(jax.grad(loss))(jnp.array([1.0, 1.5])), [2, 1])
