"""interpolate and spread: their values, their derivatives and their errors."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxops
from cases import KERNELS as KERNEL_ROUTES
from cases import assert_close, draw
from cases.grid_oracles import KERNELS, MODES, interpolated, matrix, painted
from jaxops import interpolate, spread
from targets import jaxops_equations

T = np.float32([4, 2, 8])
SCIPY_MODES = {"fill": "grid-constant", "clip": "nearest", "wrap": "grid-wrap"}
SCIPY_ORDERS = {"nearest": 0, "linear": 1, **{f"bspline{k}": k for k in range(2, 6)}}
ROUTES = ("xla", *KERNEL_ROUTES)
on_every_route = pytest.mark.parametrize("implementation", ROUTES)


def line(*xs):
    return np.float32(xs)[:, None]


def around(rng, shape, count=40):
    """Points in a grid and beyond its edges."""
    return rng.uniform(-4, np.add(shape, 3), (count, len(shape))).astype("f4")


@pytest.mark.parametrize(("kernel", "mode"), list(itertools.product(SCIPY_ORDERS, MODES)))
def test_the_oracle_is_scipy(kernel, mode, rng):
    grid, points = draw(rng, (5, 2, 7), "f8"), around(rng, (5, 2, 7)).astype("f8")
    options = {"order": SCIPY_ORDERS[kernel], "mode": SCIPY_MODES[mode], "prefilter": False}
    expected = ndimage.map_coordinates(grid, points.T, cval=3, **options)
    assert_close(interpolated(grid, points, kernel, mode, 3), expected, 1e-13)


@pytest.mark.parametrize(("kernel", "mode"), list(itertools.product(KERNELS, MODES)))
def test_values_and_adjoints(kernel, mode, rng):
    """Some axes are shorter than the kernel. Each kernel meets every rank and every route."""
    turn = KERNELS.index(kernel) + MODES.index(mode)
    shape = [(9,), (2, 7), (5, 1, 8)][turn % 3]
    route = ROUTES[(turn + MODES.index(mode)) % len(ROUTES)]
    options = {"kernel": kernel, "mode": mode, "implementation": route}
    grid, points, values = draw(rng, (*shape, 2)), around(rng, shape), draw(rng, (40, 2))
    read = interpolate(grid, points, fill_value=3.0, **options)
    assert_close(read, interpolated(grid, points, kernel, mode, 3), 1e-6)
    added = spread(values, points, shape, **options)
    assert_close(added, painted(values, points, shape, kernel, mode), 1e-6)
    unfilled = np.float64(read) - interpolated(0 * grid, points, kernel, mode, 3)
    np.testing.assert_allclose(
        np.vdot(unfilled, values), np.vdot(np.float64(grid), added), atol=2e-5
    )


def test_the_cubic_kernel_passes_through_the_samples_and_is_exact_for_a_parabola():
    x = np.arange(8.0)
    assert_close(interpolate(x * x, line(2.25, 4.5), kernel="cubic"), np.square([2.25, 4.5]))
    np.testing.assert_array_equal(interpolate(T, line(0, 1, 2), kernel="cubic"), T)


@on_every_route
def test_edges_and_points_that_are_not_finite(implementation):
    read = functools.partial(interpolate, T, implementation=implementation)
    points = line(2, 2.75, 2.5, 3, -1e-9, np.nan, np.inf, -np.inf, 1e20)
    nan = np.nan
    np.testing.assert_allclose(read(points), [8, 2, 4, 0, 4, nan, 0, 0, 0])
    np.testing.assert_allclose(read(points, fill_value=nan), [8, *[nan] * 3, 4, *[nan] * 4])
    np.testing.assert_allclose(read(points, mode="clip"), [8, 8, 8, 8, 4, nan, 8, 4, 8])
    far = T[int(np.float32(1e20)) % 3]
    np.testing.assert_allclose(read(points, mode="wrap"), [8, 5, 6, 4, 4, nan, nan, nan, far])


@on_every_route
def test_what_is_not_finite_reaches_only_its_own_cells(implementation):
    paint = functools.partial(spread, shape=(6, 6), implementation=implementation)
    points = np.float32([[1.5, 1.5], [4, 3.5], [np.inf, 2], [-9, 2]])
    expected = np.zeros((6, 6))
    expected[1:3, 1:3], expected[4, 3:5] = np.inf, 1
    np.testing.assert_array_equal(paint(np.float32([np.inf, 2, 1, np.nan]), points), expected)
    points[2] = 1e9, np.nan
    assert np.isnan(paint(np.ones(4, "f4"), points)).any()
    grid = np.full((6, 6), np.nan, "f4")
    read = interpolate(grid, points, implementation=implementation)
    np.testing.assert_array_equal(read, [np.nan, np.nan, np.nan, 0])


@on_every_route
@pytest.mark.parametrize("kernel", ["nearest", "linear", "bspline2"])
def test_points_on_a_knot_and_beside_it(kernel, implementation):
    """The highest derivative jumps there, and is the right-hand one."""
    knots = np.float32([-1, 1, 2, 3]) + np.float32(0 if kernel == "linear" else -0.5)
    points = line(*knots, *np.nextafter(knots, np.float32(9)), *np.nextafter(knots, np.float32(-9)))
    order = SCIPY_ORDERS[kernel]

    def derivative(point):
        function = lambda x: interpolate(T, x[None], kernel=kernel, implementation=implementation)  # noqa: E731
        return functools.reduce(lambda f, _: jax.grad(f), range(order), function)(point[0])

    expected = interpolated(T, points, kernel, orders=[order])
    assert_close(jax.jit(jax.vmap(derivative))(points), expected)


def test_the_slope_at_a_sample_is_the_one_after_it():
    assert jax.grad(lambda x: interpolate(T, x))(jnp.ones(1)) == 6


@on_every_route
def test_points_keep_their_extra_bits(implementation):
    read = functools.partial(interpolate, T, mode="wrap", implementation=implementation)
    points = np.array([3e9 + 0.25, -3e12 + 1.5, 2**24 + 1, 2.5 - 1e-10, 2.5])[:, None]
    assert_close(read(points), interpolated(T, points, mode="wrap"))
    np.testing.assert_array_equal(read(points, kernel="nearest"), [4, 8, 8, 8, 4])
    swapped = jaxops.Split(*reversed(jax.tree.leaves(jaxops.split(points))))
    np.testing.assert_array_equal(read(swapped), read(points))
    whole = np.int32([[2**31 - 1], [-(2**31)], [2**24 + 1], [-1], [0]])
    np.testing.assert_array_equal(read(whole), T[whole[:, 0] % 3])


@on_every_route
def test_huge_float64_points_wrap_exactly(implementation):
    points = np.array([1e300, -1e300, 2.0**53 - 1, -(2.0**31) - 0.5])[:, None]
    expected = [*(int(x) % 7 for x in points[:3, 0]), points[3, 0] % 7]
    with jax.enable_x64(True):
        read = interpolate(np.arange(7.0), points, mode="wrap", implementation=implementation)
    np.testing.assert_array_equal(read, expected)


@on_every_route
def test_a_bfloat16_gradient_is_rounded_once(implementation):
    def total(grid):
        return interpolate(grid, np.full((4000, 1), 0.5, "f4"), implementation=implementation).sum()

    gradient = jax.grad(total)(jnp.asarray(T, jnp.bfloat16))
    assert gradient.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float32(gradient), [2000, 2000, 0])


@pytest.mark.parametrize(
    ("grid", "slope"),
    [(np.array([[1, -1], [300, -298]], jnp.bfloat16), 2), (np.float16([-6e4, 6e4]), 120000)],
)
def test_slopes_are_not_rounded_to_16_bits(grid, slope):
    assert jax.grad(lambda x: interpolate(grid, x).astype("f4").sum())(np.float32([0.5])) == slope


def test_the_default_fill_is_no_transfer():
    grid, points = jax.device_put((T, line(2.75)))
    interpolate(grid, points)
    with jax.transfer_guard("disallow"):
        values = interpolate(grid, points)
    assert values == 2


def test_few_points_move_no_large_grid():
    def loss(fill, grid, points):
        return interpolate(grid, points, fill_value=fill).sum()

    grids, points = jax.ShapeDtypeStruct((8, 512, 512), "f4"), jax.ShapeDtypeStruct((10, 2), "f4")
    mapped = jax.vmap(jax.value_and_grad(loss), (None, 0, None))
    compiled = jax.jit(mapped).lower(1.0, grids, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512


@on_every_route
def test_a_cell_with_many_points_does_not_drift(implementation):
    count = 2**15 if (implementation, jax.default_backend()) == ("pallas", "cpu") else 2**20
    points = np.tile(np.float32([[1.3, 2.6]]), (count, 1))
    added = spread(np.float32(0.1), points, (4, 5), implementation=implementation)
    expected = painted(np.float32([0.1]), points[:1], (4, 5)) * count
    np.testing.assert_allclose(added, expected, rtol=1e-6)


@on_every_route
def test_derivatives_in_the_fill_value_and_beside_it(implementation, rng):
    grid, points, weights = draw(rng, (3, 4)), around(rng, (3, 4)), draw(rng, 40)

    def loss(points, fill):
        options = {"kernel": "cubic", "implementation": implementation}
        return interpolate(grid, points, fill_value=fill, **options) @ weights

    in_points, in_fill = jax.jit(jax.grad(loss, (0, 1)))(points, 2.0)
    slopes = [interpolated(grid, points, "cubic", "fill", 2, order) for order in ([1, 0], [0, 1])]
    assert_close(in_points, np.transpose(slopes) * weights[:, None])
    assert_close(in_fill, (1 - matrix(points, (3, 4), "cubic", "fill").sum(1)) @ weights)


def test_a_nan_fill_leaves_the_gradient_inside_the_grid_finite():
    gradients = jax.grad(lambda *xs: interpolate(*xs, fill_value=np.nan), (0, 1))(
        T, np.ones(1, "f4")
    )
    assert_close(gradients, (np.array([0, 1, 0]), np.array([6])))


def test_dtypes():
    points = line(0.5)
    assert interpolate(np.arange(3), points).dtype == spread(1, points, 3).dtype == np.float32
    assert interpolate(T + 1j, points, fill_value=1j).dtype == np.complex64
    assert interpolate(T.astype("f2"), points.astype("f8")).dtype == np.float16
    assert (spread(1.0, points, 3) * jnp.bfloat16(2)).dtype == jnp.bfloat16
    with jax.enable_x64(True):
        assert interpolate(T, points).dtype == spread(T[:1], points, 3).dtype == np.float32
        assert interpolate(T, points.astype("f8"), fill_value=1.0).dtype == np.float32
        assert interpolate(np.arange(3), points).dtype == np.float64


def test_empty_arrays():
    none = np.zeros((0, 2), "f4")
    assert interpolate(np.ones((3, 3, 5)), none).shape == (0, 5)
    assert interpolate(np.ones((3, 3, 0)), np.ones((4, 2))).shape == (4, 0)
    assert interpolate(np.ones((0, 3)), none, mode="wrap").shape == (0,)
    np.testing.assert_array_equal(interpolate(np.ones(0), line(0, 0.25), fill_value=7), [7, 7])
    np.testing.assert_array_equal(spread(1.0, none, (2, 3)), np.zeros((2, 3)))
    assert spread(1.0, np.ones((4, 2)), (0, 3)).shape == (0, 3)
    in_points = jax.grad(lambda x: spread(1.0, x, (0, 3)).sum())(np.ones((4, 2), "f4"))
    np.testing.assert_array_equal(in_points, np.zeros((4, 2)))


def test_a_map_over_the_grid_alone_becomes_channels(rng):
    grids, points = draw(rng, (4, 5, 6)), around(rng, (5, 6))
    mapped = jax.vmap(lambda grid: interpolate(grid, points))
    [eqn] = jaxops_equations(jax.make_jaxpr(mapped)(grids).jaxpr)
    assert [x.aval.shape for x in eqn.invars] == [(5, 6, 4), (4,), (40, 2)]
    assert_close(mapped(grids), interpolated(np.moveaxis(grids, 0, -1), points).T)


@pytest.mark.parametrize("implementation", ["xla", "auto"])
def test_memory_does_not_grow_with_the_taps(implementation):
    def loss(grid, points):
        read = interpolate(grid, points, kernel="bspline5", implementation=implementation)
        return jnp.square(read).sum()

    specs = jax.ShapeDtypeStruct((32,) * 3, "f4"), jax.ShapeDtypeStruct((2**22, 3), "f4")
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*specs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**22 * 4 * 6**3 / 6


def test_a_plan_takes_new_operands():
    read = jaxops.plan(interpolate, T, line(0), fill_value=1.0)
    assert (read(T, line(2.5)), read(T, line(2.5), 0.0)) == (4.5, 4)
    assert (read(T, line(2.5), 0), read(T, line(2.5), fill_value=3)) == (4, 5.5)
    with pytest.raises(TypeError, match="differ from the planned"):
        jaxops.plan(interpolate, T, line(0), fill_value=np.float16(1))(T, line(2.5), 70000)
    paint = jaxops.plan(spread, T, line(0, 0, 0), 2)
    np.testing.assert_array_equal(paint(T, line(1, 0, 1)), [2, 12])


BAD_CALLS = [
    (lambda: interpolate(T, np.zeros(4)), ValueError, r"interpolate: points .*1 to 3; got \(4,\)"),
    (lambda: interpolate(T, 0.5), ValueError, r"interpolate: points .*\[\.\.\., None\]"),
    (lambda: interpolate(T, np.zeros(2)), ValueError, "interpolate: grid .*each of the 2"),
    (lambda: interpolate(T, line(0) + 1j), TypeError, "interpolate: points must be real"),
    (lambda: interpolate(T, None), TypeError, "interpolate: points is missing"),
    (lambda: interpolate(T, line(0), kernel=3), ValueError, "interpolate: kernel .*'bspline5'"),
    (lambda: interpolate(T, line(0), mode="mirror"), ValueError, "interpolate: mode .*'wrap'"),
    (lambda: interpolate(T, line(0), fill_value=T), ValueError, "interpolate: fill_value .*scalar"),
    (lambda: interpolate(T, line(0), fill_value=1j), TypeError, "interpolate: fill_value .*real"),
    (lambda: interpolate(T[:0], line(0), mode="clip"), ValueError, "interpolate: .*one cell"),
    (lambda: spread(T, line(0), 3), ValueError, r"spread: values .*starts with \(1,\)"),
    (lambda: spread(1, line(0), (3, 3)), ValueError, "spread: shape .*each of the 1"),
    (lambda: spread(1, line(0), -1), ValueError, "spread: each length in shape must be 0 or more"),
    (lambda: spread(1, line(0), 2.5), ValueError, "spread: each length in shape .*integer"),
    (lambda: spread(1, np.zeros(2), (2**16, 2**15)), ValueError, r"spread: .*fewer than 2\*\*31"),
    (lambda: spread(1, line(0), 3, deterministic=1), ValueError, "spread: deterministic"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_a_bad_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
