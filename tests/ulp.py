"""Errors in units in the last place, and comparisons that tell the two zeros apart."""

import jax.numpy as jnp
import numpy as np


def ulps(actual, exact):
    """Each error in ULPs of `actual`'s dtype, where the float64 `exact` is normal in that dtype.

    Elsewhere it is 0, as subnormals follow the platform. A NaN in place of a number is infinite.
    """
    actual, exact = np.asarray(actual), np.asarray(exact, np.float64)
    assert actual.shape == exact.shape
    info = jnp.finfo(actual.dtype)
    normal = (np.abs(exact) >= float(info.tiny)) & (np.abs(exact) <= float(info.max))
    assert normal.any()
    actual, exact = np.where(normal, wide(actual), 1), np.where(normal, exact, 1)
    unit = np.ldexp(1.0, np.frexp(exact)[1] - 1 - info.nmant)
    return np.where(np.isnan(actual), np.inf, np.abs(actual - exact) / unit)


def assert_within(limit, actual, exact, at):
    """Asserts a limit in ULPs, naming the worst input in `at`. Returns the largest error."""
    errors = ulps(actual, exact)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    assert errors[worst] <= limit, f"{errors[worst]:.4f} ULP at {np.asarray(at)[worst]!r}"
    return errors[worst]


def wide(x):
    """A real array as float64. Signalling NaNs pass quietly."""
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def assert_identical(actual, expected):
    """Equal dtypes, shapes and values, signs of zero included. Any NaN equals any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind == "c":
        assert_identical(actual.real, expected.real)
        assert_identical(actual.imag, expected.imag)
    elif jnp.issubdtype(actual.dtype, jnp.floating):
        actual, expected = wide(actual), wide(expected)
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (actual, expected)))
    else:
        np.testing.assert_array_equal(actual, expected)


def from_parts(real, imag, dtype=np.complex64):
    """A complex array, without the arithmetic that would spoil infinities and signed zeros."""
    z = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imag)), dtype)
    z.real, z.imag = real, imag
    return z


def any_normal(rng, size, lowest=-126, highest=127):
    """float32 of either sign, spread evenly over these exponents."""
    mantissa = rng.integers(2**23, 2**24, size) * rng.choice([-1.0, 1.0], size)
    return np.ldexp(mantissa, rng.integers(lowest, highest + 1, size) - 23).astype(np.float32)


def every_half(dtype):
    """All 65536 values of a 16-bit dtype."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)
