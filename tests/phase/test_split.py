"""The arithmetic of Split, by both of its methods, against NumPy in float64 and exact integers."""

import functools
import itertools
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export
from jax.sharding import AxisType

from cases import pairs_of, thorough
from jaxops import Split, phasor, split
from jaxops._core.settings import tracing_settings
from jaxops._core.target import Target
from jaxops._math import pairs
from meshes import collectives, cpu_mesh, place
from targets import GPUS, trace_on_target
from ulp import wide

LIMIT = 2.0**-44
TARGETS = {"here": None, "pairs": Target("tpu")}
both_methods = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
SUMS = TARGETS | {"gpu": GPUS["cuda-fast-float64"]}
every_sum = pytest.mark.parametrize("target", SUMS.values(), ids=SUMS)
OPERATORS = operator.add, operator.sub, operator.mul, operator.truediv


def run(target, function, *args, fast_math=False):
    """`function` under jit, on this machine's own routes if `target` is None."""
    options = {"xla_cpu_enable_fast_math": True} if fast_math else {}
    if target is None:
        return jax.jit(function, compiler_options=options)(*args)
    with tracing_settings(target):
        return trace_on_target(target, function, *args).lower().compile(options)(*args)


def value(pair):
    """The number, without the help of Split."""
    assert pair.high.dtype == pair.low.dtype == np.float32
    return wide(pair.high) + wide(pair.low)


def numbers(rng, exponents):
    """Numbers of either sign that a Split holds exactly, near these powers of two."""
    shape = np.shape(exponents)
    x = rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape) * 2.0**exponents
    x = value(split(x))
    return np.where(np.abs(x - np.float32(x)) < 2.0**-126, np.float32(x), x)


def worst(pair, expected, scale=None):
    """The largest error over `scale`, among the results in the promised range."""
    assert pair.shape == expected.shape
    scale = np.abs(expected if scale is None else scale)
    return np.max(
        np.abs(value(pair) - expected) / np.maximum(scale, 2.0**-80),
        where=(scale >= 2.0**-80) & (scale <= 2.0**120),
        initial=0,
    )


# Elementwise operations.


def each_operation(a, b):
    return [*(f(a, b) for f in OPERATORS), np.sqrt(a) if isinstance(a, np.ndarray) else a.sqrt()]


def hard_operands(rng, count):
    """Any sizes; results at the ends of the range; and sums in which most bits cancel."""
    first = rng.integers(-80, 120, (6, count))
    second = [rng.integers(-80, 120, count), -80 - first[1], first[2] + 80, 118 - first[3]]
    first[4] = rng.integers(-80, -76, count)
    a = np.abs(numbers(rng, first))
    b = numbers(rng, np.clip([*second, first[4], first[5]], -80, 119))
    b[5] = value(split(a[5] * (1 + numbers(rng, rng.integers(-46, -1, count)))))
    b[5] = np.where(first[5] > -60, b[5], 1)
    # Here the error terms are subnormal, and may be flushed to zero.
    near_one = wide(np.float32(rng.uniform(1, 1.01, (2, count))))
    edge = value(split((near_one + numbers(rng, np.full((2, count), -47))) * [[2.0**-80], [1]]))
    return np.append(a, edge[0]), np.append(b, edge[1])


@both_methods
@pytest.mark.parametrize("fast_math", [False, True])
def test_each_operation_keeps_44_bits(target, fast_math, rng):
    a, b = hard_operands(rng, 20000)
    results = run(target, each_operation, split(a), split(b), fast_math=fast_math)
    errors = list(map(worst, results, each_operation(a, b)))
    print(f"MEASURED bits of +, -, *, /, sqrt: {np.round(-np.log2(errors), 1)}")
    assert np.max(errors) <= LIMIT
    for result in results:  # It is normalised.
        assert np.all(np.abs(result.low) <= np.abs(wide(result.high)) * 2.0**-24)


@both_methods
def test_constants_keep_44_bits(target, rng):
    """XLA simplifies an expression with a constant on either side, and folds one with two."""
    a, c = (np.abs(numbers(rng, rng.integers(-3, 3, 50))) for _ in range(2))
    scalar = float(c[0])

    def forms(x, split):
        sides = (x, scalar), (c, x), (split(c), scalar)
        return [f(*pair) for pair in sides for f in OPERATORS[1:]] + [x + scalar + c]

    results = run(target, lambda x: forms(x, split), split(a))
    assert np.max([*map(worst, results, forms(a, np.asarray))]) <= LIMIT


@both_methods
def test_an_operand_that_is_a_product_is_rounded_first(target, rng):
    """A fused multiply-add would bring back the bits that the product has lost."""
    x, y, z = rng.uniform(1, 2, (3, 1000)).astype("f4")
    result = run(target, lambda x, y, z: split(x * y) + z, x, y, z)
    np.testing.assert_array_equal(value(result), wide(x * y) + wide(z))


def test_quotients_and_roots_survive_a_poor_first_guess(rng):
    """A GPU's and a TPU's are a few ULP off."""
    x = np.abs(numbers(rng, np.zeros(5000)))
    pair, off = pairs.Pair(*jax.tree.leaves(split(x))), np.float32(1 + 2**-21)
    root = np.float32(np.sqrt(x)) * off
    solve = functools.partial(pairs._solved, lambda r: pairs._product(r, r))
    assert worst(Split(*jax.jit(solve)(pair, root, 2 * root * off)), np.sqrt(x)) <= LIMIT


@both_methods
def test_special_values_and_unnormalised_operands(target, rng):
    special = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2.0**127, 2.0**-100])
    a, b = map(np.ravel, np.meshgrid(special, special))
    high, low = np.float32(rng.uniform(-2, 2, (2, 2, 300)))
    low[:, :100] = np.float32(-high[:, :100] * (1 + 2.0**-10))
    high[:, 100:150] = 0
    x, y = (
        Split(np.concatenate([s, h]), np.concatenate([np.zeros_like(s), rest]))
        for s, h, rest in zip((a, b), high, low)
    )
    results = run(target, each_operation, x, y)
    with np.errstate(all="ignore"):
        as_floats, exact = each_operation(a, b), each_operation(*(wide(high) + wide(low)))
    for result, floats, expected in zip(results, as_floats, exact):
        for actual in result.astype("f4")[: a.size], np.float32(np.asarray(result)[: a.size]):
            flushed = (np.abs(floats) < 2.0**-126) & (actual == 0)  # A GPU keeps subnormal numbers.
            np.testing.assert_array_equal(actual, np.where(flushed, 0, floats))
            assert np.all((np.signbit(actual) == np.signbit(floats)) | np.isnan(floats))
        assert not np.any(np.asarray(result.low)[~np.isfinite(result.high)])
        assert worst(result[a.size :], expected) <= LIMIT


def test_every_kind_of_operand_on_either_side():
    x, n = split(np.array([0.1, 0.7])), np.int32([2**31 - 1, -(2**24) - 1])
    kinds = [0.3, 2**40 + 1, True, np.float64(0.3), np.array([0.3, 1e-9]), np.int64(2**40 + 1)]
    kinds += [n, jnp.asarray(n), np.float32(0.3), jnp.asarray([0.3, 3], jnp.bfloat16)]
    kinds += [split(jnp.asarray(n)), Split(0.3, 1e-10), Split(jnp.float32([1, 2]), 1e-10)]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for other in kinds:
            exact = sum(np.asarray(leaf, "f8") for leaf in jax.tree.leaves(other))
            assert worst(x - other, value(x) - exact) <= LIMIT
            assert worst(other / x, exact / value(x)) <= LIMIT


def test_with_x64_on_a_float64_is_split(rng):
    a, b = rng.uniform(1, 2, (2, 100))
    with jax.enable_x64(True):
        result = jax.jit(lambda a, b: b * split(a))(a, b)
        rounded = result.astype("f8")
    assert worst(result, a * b) <= LIMIT
    np.testing.assert_array_equal(rounded, value(result), strict=True)


# Sums.


def exact_cumsum(terms, axis):
    """For multiples of 2**-47 below 2 in size. Each of the two sums is exact."""
    upper = np.round(terms * 2**23) / 2**23
    return np.cumsum(upper, axis) + np.cumsum(terms - upper, axis)


def on_a_grid(x):
    return np.round(x * 2**47) / 2**47


@every_sum
def test_long_sums_do_not_drift(target, rng):
    """Equal terms are the worst for a sum in order, since their errors do not cancel."""
    length = 2**17 + 3
    terms = on_a_grid(np.array([np.full(length, 1.1), *rng.uniform([[0], [-2]], 2, (2, length))]))
    running, total = run(
        target, lambda x: (x.cumsum(1), x.sum(1)), split(terms), fast_math=not target
    )
    expected, scale = exact_cumsum(terms, 1), np.cumsum(np.abs(terms), 1)
    errors = worst(running, expected, scale), worst(total, expected[:, -1], scale[:, -1])
    print(f"MEASURED bits of cumsum, sum: {np.round(-np.log2(errors), 1)}")
    assert np.max(errors) <= LIMIT


@every_sum
def test_sums_along_any_axis_with_special_values(target, rng):
    """An infinity or a NaN reaches only the sums that come after it."""
    terms = on_a_grid(rng.uniform(1, 2, (3, 21, 300)))
    terms[1, [5, 12], 0], terms[2, 11, 1] = [np.inf, -np.inf], np.nan

    def sums(x):
        few = x[1:, :, :2]
        return [
            *(x.cumsum(0), x.cumsum(-2), few.cumsum(), few[:, :0].cumsum(1)),
            *(x.sum(0), few.sum((0, -1), keepdims=True), few[:, :0].sum(1)),
        ]

    with np.errstate(invalid="ignore"):
        for result, expected in zip(run(target, sums, split(terms)), sums(terms)):
            np.testing.assert_allclose(value(result), expected, rtol=LIMIT, strict=True)


@pytest.mark.parametrize(
    "name, shape", pairs_of(SUMS, [(70, 301), (2**12, 5), (2, 2**18)], 3), ids=str
)
def test_running_sums_in_both_directions(name, shape, rng):
    """The transpose runs backward. A NaN reaches only the sums that include it."""
    x = rng.integers(-9, 10, shape).astype("f4")
    x[1, shape[1] // 2] = np.nan

    def sums(x):
        forward, transpose = jax.vjp(lambda x: split(x).cumsum(1).astype("f4"), x)
        return forward, *transpose(x), *jax.linear_transpose(transpose, x)((x,))

    forward, backward = wide(x).cumsum(1), wide(x)[:, ::-1].cumsum(1)[:, ::-1]
    np.testing.assert_array_equal(run(SUMS[name], sums, x), [forward, backward, forward])


def test_short_running_sums_leave_no_large_constant_to_fold():
    """XLA would fold the running sum of a column of zeros, which takes seconds for many rows."""
    lowered = jax.jit(lambda x: split(x).cumsum(1)).lower(jnp.zeros((2**15, 5)))
    assert "reduce_window" not in lowered.as_text()


@both_methods
def test_sums_of_unnormalised_terms(target, rng):
    high, low = np.float32(rng.uniform(1, 2, (2, 9)))
    results = run(target, lambda x: (x.cumsum(), x.sum()), Split(high, low))
    expected = np.cumsum(wide(high) + wide(low))
    assert np.max([*map(worst, results, (expected, expected[-1]))]) <= LIMIT


def test_sums_of_symbolic_length(rng):
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n, 2"), np.float32)

    def sums(*leaves):
        return jax.tree.leaves([Split(*leaves).cumsum(0), Split(*leaves).sum(0)])

    exported = export.export(jax.jit(sums))(spec, spec)
    for length in 1, 5000:
        terms = on_a_grid(rng.uniform(1, 2, (length, 2)))
        leaves, expected = exported.call(*jax.tree.leaves(split(terms))), exact_cumsum(terms, 0)
        assert worst(Split(*leaves[:2]), expected) <= LIMIT
        assert worst(Split(*leaves[2:]), expected[-1]) <= LIMIT


@pytest.mark.parametrize("kind", [AxisType.Explicit, *thorough(AxisType.Auto)], ids=str)
def test_sums_on_a_mesh(kind, rng):
    mesh, terms = cpu_mesh(kind), rng.uniform(1, 2, (8, 4096)).astype("f4")

    def sums(x):
        gradient = jax.grad(lambda x: split(x).cumsum(1).sum().astype("f4"))(x)
        return split(x).cumsum(1), split(x).sum(1), split(gradient)

    expected = wide(terms).cumsum(1), wide(terms).sum(1), np.tile(4096.0 - np.arange(4096), (8, 1))
    with jax.set_mesh(mesh):
        rows, both = place(mesh, [terms] * 2, [P("x"), P("x", "y")])
        assert collectives(sums, rows) == []
        assert np.max([*map(worst, jax.jit(sums)(both), expected)]) <= LIMIT


def test_an_oscillator_stores_little_but_the_sums_of_its_blocks():
    f = jax.ShapeDtypeStruct((4, 2**18), np.float32)
    target, limit = Target("cpu", x64=True, fast_float64=True, may_regroup=True), 10
    if jax.default_backend() == "gpu":  # Only a GPU's own compiler shows what a GPU stores.
        target, limit = GPUS["cuda-fast-float64"], 3
    with tracing_settings(target):
        traced = trace_on_target(target, lambda f: phasor(split(f).cumsum(-1), 1e-4), f)
        assert traced.lower().compile().memory_analysis().temp_size_in_bytes < limit * f.size


# Derivatives.


def test_each_leaf_gets_the_whole_gradient_and_low_has_no_tangent():
    x = split(np.array([0.1, 0.7]))
    gradient = jax.grad(lambda x: (x * x).cumsum().sum().astype("f4"))(x)
    np.testing.assert_allclose(jax.tree.leaves(gradient), [[0.4, 1.4]] * 2, rtol=2e-7)
    _, tangent = jax.jvp(lambda x: (3 * x).cumsum(), [x], [Split(jnp.ones(2), jnp.full(2, 2.0))])
    np.testing.assert_array_equal(jax.tree.leaves(tangent), [[9, 18], [0, 0]])


def test_derivatives_read_both_leaves():
    gradient = jax.grad(lambda a, b, c: (a * b / c).astype("f4"), (0, 1, 2))
    slopes = jax.jit(gradient)(*itertools.starmap(Split, np.float32([[1, 2], [2, 3], [1, 3]])))
    np.testing.assert_array_equal(jax.tree.leaves(slopes), np.repeat([5 / 4, 3 / 4, -15 / 16], 2))


def test_the_derivatives_of_a_running_sum_are_rounded_once():
    def derivatives(x):
        _, linear = jax.linearize(lambda x: split(x).cumsum().astype("f4"), x)
        return linear(x), jax.linear_transpose(linear, x)(x)[0][::-1]

    x = np.full(5000, 1.1, np.float32)
    np.testing.assert_array_equal(jax.jit(derivatives)(x), [np.float32(wide(x).cumsum())] * 2)


def test_a_quotient_has_derivatives_throughout_the_range():
    x = np.float32([2.0**-80, 3 * 2.0**100])
    slopes = jax.grad(lambda a, b: (split(a) / b).astype("f4").sum(), (0, 1))(x, x)
    np.testing.assert_allclose(slopes, [1 / wide(x), -1 / wide(x)], rtol=2e-7)


def test_vmap_over_one_leaf():
    high, low = jnp.float32([1, 2]), jnp.float32([[1, 2, 3], [4, 5, 6]]) * 2**-30
    result = jax.vmap(lambda x: (2 * x.cumsum())[::-1], [Split(None, 1)])(Split(high, low))
    np.testing.assert_array_equal(value(result), 2 * (wide(high) + wide(low).T).cumsum(1)[:, ::-1])


# Phases.

RATE = 48000


def whole(f):
    return phasor(split(f).cumsum(-1), 32 / RATE)


def in_chunks(f):
    def chunk(start, f):
        cycles = start + split(f).cumsum()
        return cycles[-1], phasor(cycles, 32 / RATE)

    return jax.lax.scan(chunk, split(0.0), f.reshape(-1, 480))[1].ravel()


@pytest.mark.parametrize(
    ("target", "tone", "slope_limit"),
    [
        pytest.param(None, whole, 2e-7, id="here"),
        *thorough(pytest.param(TARGETS["pairs"], whole, 2e-7, id="pairs")),
        pytest.param(None, in_chunks, 1e-5, id="chunks"),
    ],
)
def test_the_32nd_harmonic_of_a_gliding_tone(target, tone, slope_limit, rng):
    """It lasts a minute. float64 holds the sums exactly."""
    f = np.float32(220 * 2 ** np.linspace(0, 1, 60 * RATE))
    expected = np.exp(2j * np.pi * (np.cumsum(wide(f)) % (RATE / 32)) * (32 / RATE))
    weights = np.float32(expected.real + rng.normal(size=f.size))  # The gradient grows steadily.

    def tone_and_gradient(f, weights):
        z, vjp = jax.vjp(tone, f)
        return z, *vjp(-1j * weights)

    z, gradient = map(np.asarray, run(target, tone_and_gradient, f, weights))
    exact = np.cumsum((weights * expected.real)[::-1])[::-1] * (2 * np.pi * 32 / RATE)
    error, slope_error = np.abs(z - expected).max(), np.abs(gradient - exact).max() / exact.max()
    print(f"MEASURED oscillator: {error:.2e} rad; its gradient: {slope_error:.2e}")
    assert error < 1e-6
    assert slope_error < slope_limit


def test_an_angle_in_radians(rng):
    theta, t = rng.uniform(-np.pi, np.pi, 16).astype("f4"), np.arange(65537, dtype="i4")[:, None]

    def turned(traced, t):
        return [phasor(t, split(x) / (2 * np.pi)) for x in (traced, theta)]

    expected = np.exp(1j * wide(theta) * t)
    error = np.abs(np.stack(jax.jit(turned)(theta, t)) - expected).max()
    print(f"MEASURED exp(1j*theta*t): {error:.2e}")
    assert error < 3e-7


def test_an_angular_spectrum_with_a_traced_wavelength(rng):
    f, wavelength = np.fft.fftfreq(128, 8e-6), np.float32(532e-9)
    squares = f[:, None] ** 2 + f**2
    field = np.complex64(np.exp(2j * np.pi * rng.uniform(size=squares.shape)))

    def intensities(traced, field):
        cycles = [(1 / (split(x) * x) - squares).sqrt() for x in (traced, wavelength)]
        return [abs(jnp.fft.ifft2(jnp.fft.fft2(field) * phasor(0.05, k))) ** 2 for k in cycles]

    transfer = np.exp(2j * np.pi * 0.05 * np.sqrt(wide(wavelength) ** -2 - squares))
    expected = np.abs(np.fft.ifft2(np.fft.fft2(field.astype("c16")) * transfer)) ** 2
    results = jax.jit(intensities)(wavelength, field)
    error = np.max([np.linalg.norm(wide(x) - expected) for x in results]) / np.linalg.norm(expected)
    print(f"MEASURED angular spectrum, intensity: {error:.2e} relative L2")
    assert error < 1e-6


# The array type.


def test_shapes_indexing_and_conversion(rng):
    a = numbers(rng, np.zeros((2, 3)))
    x = split(a)
    assert (x.shape, x.ndim, len(x)) == ((2, 3), 2, 2)
    for form in (
        lambda x: -x[1, None, ::-1],
        lambda x: x[..., np.array([2, 0])],
        lambda x: x[a > 0],
        lambda x: x.reshape(3, -1),
        lambda x: x.reshape((6,), order="F"),
        lambda x: list(x)[-1],
    ):
        np.testing.assert_array_equal(np.asarray(form(x)), form(a), strict=True)
    for dtype in "f2", "f4", "c8":
        np.testing.assert_array_equal(x.astype(dtype), a.astype(dtype), strict=True)
    assert Split(x.high, jnp.float32(0))[1].shape == (3,)


def test_numpy_sums(rng):
    a = numbers(rng, np.zeros((2, 3)))
    for function in np.sum, np.cumsum, np.mean, functools.partial(np.sum, axis=1, keepdims=True):
        np.testing.assert_allclose(
            np.asarray(function(split(a))), function(a), atol=12 * LIMIT, rtol=0
        )
    assert value(jax.jit(lambda x: np.sum(x))(split(np.array([1, 2.0**-30])))) == 1 + 2.0**-30


def nearest(x, dtype):
    """The even one of the nearest values of a float of 8 or 16 bits, from a list of them all."""
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        values = np.arange(2 ** (8 * size - 1), dtype=f"u{size}").view(dtype).astype("f8")
    values = values[np.isfinite(values)]
    above = np.searchsorted(values, np.abs(x))
    lead = (values[above] - np.abs(x)) - (np.abs(x) - values[above - 1])
    return np.copysign(values[above - ((lead > 0) | (lead == 0) & (above % 2 == 1))], x)


@pytest.mark.parametrize(
    "dtype, fast_math",
    pairs_of(["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"], [False, True]),
)
def test_astype_rounds_once(dtype, fast_math, rng):
    """The numbers are ties in the dtype, or so near one that their `high` is the tie."""
    grid = nearest(numbers(rng, rng.integers(-5, 6, 500)), dtype)
    ties = grid + np.copysign(float(jnp.finfo(dtype).eps) * 2.0 ** (np.frexp(grid)[1] - 2), grid)
    x = split(ties * (1 + rng.choice([-1, 0, 1], 500) * 2.0**-30))
    for pair in x, Split(x.low, x.high):
        result = run(None, lambda x: x.astype(dtype), pair, fast_math=fast_math)
        assert result.dtype == dtype
        np.testing.assert_array_equal(np.asarray(result).astype("f8"), nearest(value(x), dtype))


def test_astype_to_16_bits_keeps_special_values_and_derivatives():
    special = np.array([0.0, -0.0, np.inf, -np.inf, 65520 - 2.0**-20, 65520, 1 + 2**-11 + 2**-30])
    expected = np.float16([0.0, -0.0, np.inf, -np.inf, 65504, np.inf, 1 + 2**-10])
    assert np.asarray(split(special).astype("f2")).tobytes() == expected.tobytes()
    assert np.isnan(split(np.nan).astype("f2"))

    x, narrow = split(0.1), lambda x: 3 * x.astype("f2")
    assert jax.tree.leaves(jax.grad(narrow)(x)) == [3, 3]
    assert jax.tree.leaves(jax.linear_transpose(narrow, x)(jnp.float16(1))) == [3, 3]
    assert jax.jvp(narrow, [x], [Split(jnp.float32(1), jnp.float32(2))])[1] == 9


def test_it_is_still_a_plain_pytree():
    x = split(0.1)
    assert jax.eval_shape(lambda x: x[None] * 2, x).shape == (1,)
    assert jax.tree.map(lambda _: P(), x).low == P()
    assert value(pickle.loads(pickle.dumps(x + 1))) == value(x + 1)


def test_leaves_that_were_cast_are_refused_by_every_operation():
    good = split(np.array([0.1]))
    cast = Split(good.high, good.low.astype(jnp.bfloat16))
    methods = ("sqrt",), ("sum",), ("cumsum", 0), ("reshape", 1), ("astype", "f4")
    for use in (
        *(lambda x: x + 1, lambda x: good / x, operator.neg, lambda x: x[0], np.asarray),
        lambda x: good < x,
        *itertools.starmap(operator.methodcaller, methods),
    ):
        with pytest.raises(TypeError, match="Keep the Split out of the cast"):
            use(cast)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + 1j, TypeError, r"Split \+: the right operand must be real.*complex"),
        (lambda x: jnp.ones(2, "c8") * x, TypeError, r"Split \*: the left operand must be real"),
        (lambda x: x - [1.0], TypeError, "Split -: the right operand must be a JAX array.*list"),
        (lambda x: x / None, TypeError, "Split /: the right operand is missing"),
        (lambda x: x * 1e39, ValueError, r"Split \*: .* within float32's range"),
        (lambda x: x + np.ones(3), ValueError, r"Split \+: .*broadcast.*\(2,\) and \(3,\)"),
        (lambda x: Split(x.high, jnp.ones(3)).sum(), ValueError, "Split.sum: .*broadcast"),
        (lambda x: Split(x.high, jnp.ones(3)).cumsum(), ValueError, "Split.cumsum: .*broadcast"),
        (lambda x: x.sum(1), ValueError, r"Split.sum: .* lie in \[-1, 1\); got \[1\]"),
        (lambda x: x.sum((0, -1)), ValueError, "Split.sum: the axes must differ"),
        (lambda x: x.cumsum((0,)), TypeError, "Split.cumsum: an axis must be a static integer"),
        (lambda x: x.astype("i4"), TypeError, "Split.astype: .* float or complex; got int32"),
        (lambda x: list(x[0]), TypeError, "a scalar has no length"),
        (lambda x: x**2, TypeError, r"Split does not support \*\*.*astype"),
        (lambda x: x < 1j, TypeError, "Split <: an operand must be real"),
        (lambda x: x == [0.1, 0.7], TypeError, "Split ==: an operand must be a JAX array"),
        (lambda x: x >= "a", TypeError, "Split >=: an operand must be a JAX array"),
        (lambda x: x != np.ones(3), ValueError, "Split !=: .*broadcast"),
        (hash, TypeError, "unhashable type: 'Split'"),
        (bool, ValueError, "more than one element is ambiguous"),
        (lambda x: np.sum(x, dtype="f8"), TypeError, "Split.sum: dtype and out must be None"),
        (lambda x: jnp.ones(2) % x, TypeError, "Split does not support %"),
        (np.sin, TypeError, "Split"),
        (jnp.sin, TypeError, "Split"),
        (jnp.cumsum, TypeError, "Split"),
        (jnp.asarray, TypeError, "Split"),
        (lambda x: jnp.array([x, x]), TypeError, "Split"),
        (lambda x: jnp.stack([x, x]), TypeError, "Split"),
        (lambda x: jnp.where(True, x, 0), TypeError, "Split"),
        (lambda x: jnp.zeros(2).at[:].set(x), TypeError, "Split"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(split(np.array([0.1, 0.7])))
