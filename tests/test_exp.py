"""exp: accuracy, dtypes, count and dst."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from cases import thorough
from ulp import any_normal, assert_identical, assert_within, every_half, from_parts, wide


@pytest.fixture
def exp(route):
    return functools.partial(jaxops.exp, implementation=route)


def exact_exp(x):
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        return np.exp(wide(x))


def around(centres, steps):
    """The float32 within so many steps of each centre."""
    words = np.float32(centres).view(np.int32)[:, None] + np.arange(-steps, steps, dtype=np.int32)
    return words.view(np.float32).ravel()


def assert_ends(y, exact):
    """Overflow gives inf, underflow no more than the smallest normal, and only NaN gives NaN."""
    info, y = jnp.finfo(y.dtype), wide(y)
    overflow = 2.0**info.maxexp * (1 - float(info.eps) / 4)
    np.testing.assert_array_equal(y == np.inf, exact >= overflow)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(exact))
    assert not np.signbit(y[~np.isnan(y)]).any()
    under = exact < float(info.tiny)
    close = np.abs(y[under] - exact[under]) <= float(info.smallest_subnormal)
    assert (close | (y[under] == 0)).all()


def test_float32_is_within_one_ulp(exp, route, rng):
    info = np.finfo(np.float32)
    x = np.concatenate(
        [
            np.float32([88.72167, 0, -0.0, -np.inf, np.inf, np.nan, info.max, info.min]),
            np.float32(rng.uniform(-110, 95, 2**18)),
            any_normal(rng, 2**15),
            any_normal(rng, 2**17, -26, 2),
            around(np.log(wide([info.max, info.tiny, info.smallest_subnormal])), 2**13),
            around((np.arange(-127, 128) + 0.5) * np.log(2), 64),
        ]
    )
    y, exact = np.asarray(exp(x)), exact_exp(x)
    print(f"MEASURED exp, float32, {route}: {assert_within(0.915, y, exact, x):.3f} ULP")
    assert_ends(y, exact)
    assert_within(1.0, y[:1], [3.3988547e38], x)  # Between two float32.
    assert_identical(y[1:4], np.float32([1, 1, 0]))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_16_bit_float_is_rounded_once(exp, route, dtype):
    x = every_half(dtype)
    y, exact = np.asarray(exp(x)), exact_exp(x)
    assert y.dtype == dtype
    print(f"MEASURED exp, {y.dtype}, {route}: {assert_within(0.501, y, exact, x):.4f} ULP")
    assert_ends(y, exact)


def test_the_float16_example(exp):
    assert_identical(exp(np.float16([0, 1, 2, 3])), np.float16([1.0, 2.719, 7.391, 20.08]))


def test_float64(exp, rng):
    x = rng.uniform(-700, 700, 1000)
    with jax.enable_x64(True):
        y = exp(x)
    assert y.dtype == np.float64
    np.testing.assert_allclose(y, [math.exp(v) for v in x], rtol=5e-16)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64"])
def test_integers_promote(exp, dtype):
    x = np.array([0, 1, 80]).astype(dtype)
    with jax.enable_x64(dtype == "int64"):
        y = exp(x)
    assert y.dtype == (np.float64 if dtype == "int64" else np.float32)
    np.testing.assert_allclose(y, exact_exp(x), rtol=2 * np.finfo(y.dtype).eps)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_complex_is_as_in_jnp(implementation):
    exp = functools.partial(jaxops.exp, implementation=implementation)
    parts = np.float32([0, -0.0, 1.5, -3, 89, np.inf, -np.inf, np.nan])
    z = from_parts(parts[:, None], parts)
    assert_identical(exp(z), jnp.exp(z))
    z = np.complex64([1 + 2j, -3j, np.nan])
    value, vjp = jax.vjp(lambda z: exp(z, count=2)[:2], z)
    np.testing.assert_allclose(value, np.exp(z[:2]), rtol=1e-6)
    np.testing.assert_allclose(vjp(np.ones(2, "c8"))[0], [*np.exp(z[:2]), 0], rtol=1e-6)


def test_pallas_says_that_it_has_no_complex_kernel():
    with pytest.raises(ValueError, match=r"exp: .*no kernel for complex64"):
        jaxops.exp(1j, implementation="pallas")


# count and dst.


def assert_counted(y, x, count, dst=None):
    """The first `count` elements are exponentials, and the others are copies."""
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    y, count = np.ravel(np.asarray(y)), max(int(count), 0)
    np.testing.assert_allclose(y[:count], exact_exp(x.ravel()[:count]), rtol=np.finfo(x.dtype).eps)
    assert_identical(y[count:], (x if dst is None else dst).ravel()[count:])


@pytest.mark.parametrize(
    "shape", [(), (2, 3, 4), (2, 0, 3), *thorough((5,), (3, 1, 2), (0,))], ids=str
)
def test_every_count(exp, rng, shape):
    x, dst = (np.asarray(rng.normal(size=shape), np.float32) for _ in range(2))
    for count in range(x.size + 1):
        assert_counted(exp(x, count=count, dst=dst), x, count, dst)
    counts = np.int32([-(2**31), *range(-2, x.size + 3), 2**31 - 1])
    batch = jax.jit(jax.vmap(lambda count: exp(x, count=count)))(counts)
    for y, count in zip(np.asarray(batch), counts):
        assert_counted(y, x, count)


@pytest.mark.parametrize("dtype", [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)])
def test_a_count_of_any_integer_dtype(dtype, rng):
    """A row is longer than the narrowest counts can say."""
    x, info = np.float32(rng.normal(size=(2, 300))), np.iinfo(dtype)
    counts = [info.min, 0, 7, 127, min(info.max, 301), min(info.max, 2**32 + 1), info.max]
    with jax.enable_x64(info.bits == 64):
        traced = jax.jit(lambda count: jaxops.exp(x, count=count))
        for count in np.array(counts, dtype):
            assert_counted(traced(count), x, count)
    assert_counted(jaxops.exp(x, count=np.array(127, dtype)), x, 127)
    assert_counted(jaxops.exp(x, count=np.dtype(dtype).type(7)), x, 7)


def test_counts_batched_with_x_and_dst(exp, rng):
    x, dst = np.float16(rng.normal(size=(2, 3, 3, 3)))
    counts = np.int32([4, 0, 11])
    mapped = jax.vmap(lambda x, count, dst: exp(x, count=count, dst=dst), (1, 0, 2))
    for i, y in enumerate(np.asarray(jax.jit(mapped)(x, counts, dst))):
        assert_counted(y, x[:, i], counts[i], dst[:, :, i])


def test_count_is_row_major_in_a_column_major_array(rng):
    x = np.float32(rng.normal(size=(300, 2))).T
    assert_counted(jaxops.exp(x, count=301), x, 301)


def test_the_unused_part_is_copied_exactly(exp):
    x = np.float32([1, -0.0, np.nan, -np.inf, 1e30])
    assert_counted(exp(x, count=1), x, 1)
    assert_counted(exp(np.ones_like(x), count=1, dst=x), np.ones_like(x), 1, x)
    assert_counted(exp(np.ones_like(x), dst=x), np.ones_like(x), 5, x)


def test_count_with_integers():
    x = np.int8([1, 2, 3])
    assert_counted(jaxops.exp(x, count=2), np.float32(x), 2)


@pytest.mark.parametrize("traced", [False, True])
def test_the_unused_part_never_reaches_a_derivative(exp, traced):
    x = np.float32([0, 1, np.nan, 1e30, np.inf, -np.inf])
    dst = np.float32([np.nan, np.inf, 1, 2, 3, 4])
    used, ones = np.array([1, np.e, 0, 0, 0, 0]), np.ones_like(x)

    @functools.partial(jax.jit, static_argnums=() if traced else 2)
    def derivatives(x, dst, count):
        def first_two(x):
            return exp(x, count=count)[:2].sum()

        def squares(x, dst):
            return (exp(x, count=count, dst=dst) ** 2).sum() / 2

        tangent = jax.jvp(lambda x: exp(x, count=count), (x,), (ones,))[1]
        in_both = jax.grad(squares, (0, 1))(x, dst)
        return jax.grad(first_two)(x), jax.hessian(first_two)(x), tangent, *in_both

    expected = used, np.diag(used), [1, np.e, 1, 1, 1, 1], used**2, [0, 0, 1, 2, 3, 4]
    for actual, exact in zip(derivatives(x, dst, 2), expected, strict=True):
        np.testing.assert_allclose(actual, exact, rtol=3e-7)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"count": -1}, ValueError, r"count must be in \[0, 6\].*-1"),
        ({"count": 7}, ValueError, r"count must be in \[0, 6\].*7"),
        ({"count": 2**70}, ValueError, r"count must be in \[0, 6\]"),
        ({"count": np.int64(2**32 + 1)}, ValueError, r"count must be in \[0, 6\].*4294967297"),
        ({"count": 2.0}, TypeError, "count must be an integer; got float"),
        ({"count": True}, TypeError, "count must be an integer; got bool"),
        ({"count": "2"}, TypeError, "count must be .*str"),
        ({"count": np.array([1, 2])}, ValueError, r"count must be a scalar.*\(2,\)"),
        ({"count": 1, "dst": np.ones(6, "f4")}, ValueError, r"dst .*\(2, 3\); got \(6,\)"),
        ({"count": 1, "dst": 0.0}, ValueError, r"dst .*\(2, 3\); got \(\)"),
        ({"count": 1, "dst": np.ones((2, 3), "f2")}, TypeError, "dst .*float32; got float16"),
        ({"dst": np.ones((2, 3), "i4")}, TypeError, "dst .*float32; got int32"),
        ({"implementation": "XLA"}, ValueError, "implementation.*'xla'.*'XLA'"),
        ({"x": None}, TypeError, "x is missing"),
        ({"x": (1.0,)}, TypeError, "x must be a JAX array.*tuple"),
    ],
)
def test_bad_calls(options, error, message):
    with pytest.raises(error, match=f"^exp: {message}"):
        jax.eval_shape(lambda: jaxops.exp(**{"x": np.ones((2, 3), "f4")} | options))
