"""The non-uniform FFTs against direct sums."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from cases import KERNELS, assert_close
from cases.grid_oracles import distance, fourier_matrix, frequencies, waves
from jaxops import nufft1, nufft2
from meshes import collectives, cpu_mesh, place
from targets import GPUS, on_target

ROUTES = ("xla", *KERNELS)


def gaussian(rng, *shape, dtype="c8"):
    return (rng.normal(size=(*shape, 2)) @ [1, 1j]).astype(dtype)


def angles(rng, rank, count, dtype="f4"):
    return rng.uniform(-np.pi, np.pi, (rank, count)).astype(dtype)


# The modes, eps, iflag, modeord, and whether the points are clustered.
ACCURACY = [
    ((1,), 1e-6, 1, 0, False),
    ((2,), 1e-3, -1, 1, False),
    ((1031,), 1e-6, 1, 1, True),
    ((1200,), 1e-2, -1, 0, False),
    ((37, 32), 1e-6, -1, 0, False),
    ((50, 41), 1e-4, 1, 1, True),
    ((3, 1, 2), 1e-6, -1, 1, False),
    ((17, 16, 19), 1e-5, 1, 0, False),
    ((11, 10, 13), 1e-6, 1, 0, True),
    ((1100,), 1e-14, -1, 0, False),
    ((33, 34), 1e-9, 1, 0, True),
    ((4, 5, 3), 1e-12, 1, 1, False),
]


@pytest.mark.parametrize("number", range(len(ACCURACY)))
def test_the_promised_error(number, rng):
    shape, eps, iflag, modeord, is_clustered = ACCURACY[number]
    is_wide, implementation = eps < 1e-6, ("auto", "auto", "xla", "pallas")[number % 4]
    points = angles(rng, len(shape), 1100, "f8" if is_wide else "f4")
    points = points * 1e-3 + np.tile(points[:, :20], 55) if is_clustered else points
    c, f = (gaussian(rng, *own, dtype="c16" if is_wide else "c8") for own in ((1100,), shape))
    options = {"iflag": iflag, "eps": eps, "modeord": modeord, "implementation": implementation}
    with jax.enable_x64(is_wide):
        first, second = nufft1(shape, c, *points, **options), nufft2(f, *points, **options)
    exact = fourier_matrix(shape, points, iflag, modeord)
    assert first.dtype == second.dtype == c.dtype
    assert distance(first, exact @ c) <= 2 * eps
    assert distance(second, np.tensordot(f, exact, len(shape))) <= 2 * eps


def test_the_error_does_not_grow_with_the_modes(rng):
    [x], c, f = angles(rng, 1, 2**12), gaussian(rng, 2**12), gaussian(rng, 2**18)
    modes, some = frequencies(2**18), rng.choice(2**18, 64)
    assert distance(nufft1(2**18, c, x)[some], np.exp(1j * np.outer(modes[some], x)) @ c) <= 2e-6
    assert distance(nufft2(f, x)[:32], np.exp(-1j * np.outer(x[:32], modes)) @ f) <= 2e-6


@pytest.mark.parametrize("target", ["cuda", "cuda-fast-float64", "cuda-without-x64"])
def test_points_of_any_magnitude(target, rng):
    x = (rng.normal(size=256) * 2.0 ** np.arange(-130, 126)).astype("f4")
    f = gaussian(rng, 301)
    values = on_target(GPUS[target], functools.partial(nufft2, implementation="xla"))(f, x)
    assert distance(values, f @ waves(-frequencies(301), x)) <= 2e-6


def test_float64_points_of_any_magnitude(rng):
    x, f = rng.normal(size=200) * 2.0 ** np.arange(-1000, 1000, 10), gaussian(rng, 301, dtype="c16")
    with jax.enable_x64(True):
        assert distance(nufft2(f, x, eps=1e-13), f @ waves(-frequencies(301), x)) <= 2e-13


def test_numpy_float64_points_keep_all_their_bits_without_x64(rng):
    x, f = rng.uniform(1e9, 2e9, 100), gaussian(rng, 1000)
    assert distance(nufft2(f, x), f @ waves(-frequencies(1000), x)) <= 2e-6


def test_lists_of_points_share_the_fft_of_their_modes(rng):
    def loss(f, x):
        return jaxops.abs2(jax.vmap(nufft2, (None, 0))(f, x)).sum()

    x, f = angles(rng, 64, 3), gaussian(rng, 2**12)
    compiled = jax.jit(jax.grad(loss)).lower(f, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 2 * f.nbytes
    exact = np.exp(-1j * np.outer(frequencies(f.size), x.astype("f8")))
    assert distance(compiled(f, x), 2 * exact @ (f @ exact).conj()) <= 4e-6


def test_points_that_are_sharded_differently(rng):
    mesh, points, f = cpu_mesh(AxisType.Explicit), angles(rng, 2, 8), gaussian(rng, 3, 4)
    with jax.set_mesh(mesh):
        values = nufft2(f, *place(mesh, points, (P(), P("x"))))
        [rows] = place(mesh, [np.zeros((8, 2), "f4")], [P("x", "y")])
        assert jaxops.spread(1.0, rows, (1, 1)) == 8
    assert jax.typeof(values).sharding.spec == P("x")
    assert_close(values, np.tensordot(f, fourier_matrix((3, 4), points, -1), 2))


def test_the_fft_that_skips_lines(rng):
    """A GPU takes it for a large grid."""
    shape, points, c = (1030, 1021), angles(rng, 2, 8), gaussian(rng, 8)

    def both(c, *points):
        options = {"modeord": 1, "implementation": "xla"}
        modes = nufft1(shape, c, *points, **options)
        return modes, nufft2(modes, *points, **options)

    modes, values = on_target(GPUS["cuda-fast-float64"], both)(c, *points)
    rows, columns = (np.exp(1j * np.outer(frequencies(n, 1), x)) for n, x in zip(shape, points))
    assert distance(modes, rows * c @ columns.T) <= 2e-6
    assert distance(values, ((rows.T.conj() @ np.asarray(modes)) * columns.T.conj()).sum(1)) <= 2e-6


@pytest.mark.parametrize("implementation", ROUTES)
def test_points_at_the_ends_of_the_period(implementation):
    f = (frequencies(300) == 7).astype("f4")
    x = np.array([np.pi, -np.pi, np.nextafter(np.pi, 0), 2001 * np.pi])
    assert_close(nufft2(f, x, implementation=implementation), -np.ones(4))


@pytest.mark.parametrize("implementation", ROUTES)
def test_points_on_the_fine_grid_and_beside_it(implementation):
    x = np.arange(64) * (2 * np.pi / 64)
    x = np.concatenate([x, np.nextafter(x, 9), np.nextafter(x, -9)])
    modes = nufft1(16, np.ones(192, "f4"), x, implementation=implementation)
    assert_close(modes, 192.0 * (frequencies(16) == 0))


def test_a_float64_point_at_a_million_modes():
    modes = nufft1(10**6, np.ones(1, "f4"), np.array([2 * np.pi * float(np.float32(0.3))]))
    assert modes.dtype == np.complex64
    assert abs(modes[-1] - (-0.273191 - 0.961960j)) < 5e-6


@pytest.mark.parametrize(("modeord", "slope"), [(1, 1), (0, -1)])
def test_the_slope_follows_the_order_of_the_modes(modeord, slope):
    def imaginary(x):
        return nufft2(np.float32([0, 1, 0, 0, 0]), x[None], iflag=1, modeord=modeord)[0].imag

    assert_close(jax.grad(imaginary)(0.0), slope)


@pytest.mark.parametrize("implementation", ROUTES)
def test_points_that_are_not_finite(implementation):
    x, y = np.float32([[0, np.nan, 1, 0], [0, 0, -np.inf, 0]])
    values = nufft2(np.ones((4, 3), "f4"), x, y, implementation=implementation)
    np.testing.assert_allclose(values, [12, np.nan, np.nan, 12], rtol=2e-6)
    for bad in (1, 2):
        some = np.array([0, bad])
        modes = nufft1((4, 3), np.ones(2, "f4"), x[some], y[some], implementation=implementation)
        assert np.isnan(modes).all()


def test_no_points():
    none = np.zeros(0, "f4")
    np.testing.assert_array_equal(nufft1((2, 3), none, none, none), np.zeros((2, 3), "c8"))
    assert nufft2(np.ones((5, 4)), none).shape == (5, 0)


def test_first_and_second_derivatives_in_the_points(rng):
    shape, points, move = (40, 31), angles(rng, 2, 300), angles(rng, 2, 300)
    c, f = gaussian(rng, 300), gaussian(rng, *shape)

    def both(points):
        return nufft1(shape, c, *points, iflag=-1), nufft2(f, *points)

    def slope(function):
        return lambda points: jax.jvp(function, (points,), (move,))[1]

    rates = -1j * np.einsum(
        "dij,dm->ijm", np.meshgrid(*map(frequencies, shape), indexing="ij"), move
    )
    derivatives = jax.jit(lambda x: (slope(both)(x), slope(slope(both))(x)))(points)
    for order, (first, second) in enumerate(derivatives, 1):
        exact = fourier_matrix(shape, points, -1) * rates**order
        assert distance(first, exact @ c) <= 1e-5
        assert distance(second, np.tensordot(f, exact, 2)) <= 1e-5


def test_a_map_of_the_gradient_in_the_points_alone(rng):
    points, f, data = angles(rng, 3, 20), gaussian(rng, 9), gaussian(rng, 20)
    loss = lambda x: jaxops.abs2(nufft2(f, x) - data).sum()  # noqa: E731
    exact = np.stack([waves(-frequencies(9), x) for x in points])
    expected = 2 * ((f @ exact - data).conj() * (-1j * frequencies(9) * f @ exact)).real
    assert distance(jax.vmap(jax.grad(loss))(points), expected) <= 1e-5


def test_batch_axes_pair_from_the_left(rng):
    x, c, f = angles(rng, 2, 30), gaussian(rng, 2, 3, 30), gaussian(rng, 1, 3, 7)
    exact = np.stack([waves(frequencies(7), own) for own in x])
    assert_close(nufft1(7, c, x), np.einsum("bcm,bkm->bck", c, exact))
    assert_close(nufft1(7, c[:, 0], x), np.einsum("bm,bkm->bk", c[:, 0], exact))
    assert_close(nufft2(f, x), f @ exact.conj())
    assert_close(nufft2(f[..., None], x, np.ones(1, "f4")), f @ exact.conj())


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_points_need_only_one_sum_of_the_modes(kind, rng):
    mesh, [x], c, f = cpu_mesh(kind), angles(rng, 1, 64), gaussian(rng, 64), gaussian(rng, 10)
    first, exact = functools.partial(nufft1, 10), waves(frequencies(10), x)
    with jax.set_mesh(mesh):
        own_c, own_x, own_f = place(mesh, (c, x, f), (P("x"), P("x"), P()))
        assert collectives(first, own_c, own_x) == [("all-reduce", 80)]
        assert collectives(nufft2, own_f, own_x) == []
        assert_close(jax.jit(first)(own_c, own_x), exact @ c)


def test_the_gradient_inside_shard_map(rng):
    mesh, [x], f = cpu_mesh(AxisType.Auto), angles(rng, 1, 64), gaussian(rng, 10)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    def gradient(f, x):
        return jax.grad(lambda f: jax.lax.psum(jaxops.abs2(nufft2(f, x)).sum(), "x"))(f)

    exact = waves(-frequencies(10), x)
    assert_close(
        jax.jit(gradient)(*place(mesh, (f, x), (P(), P("x")))), 2 * exact @ (f @ exact).conj()
    )


def test_calls_with_the_same_points_share_one_sort():
    def normal(f, x, y):
        return nufft1(f.shape, nufft2(f, x, y), x, y)

    x = jax.ShapeDtypeStruct((2**20,), "f4")
    text = jax.jit(normal).lower(jax.ShapeDtypeStruct((1024, 1024), "c8"), x, x).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="' in line]
    if jax.default_backend() == "cpu":
        assert len(calls) == 4  # The keys, their sort, and the two transforms.
    else:
        assert sum("cub" in line.lower() for line in calls) == 1


def test_memory_is_the_fine_grid_and_a_few_arrays_of_points():
    def loss(f, *points):
        return jaxops.abs2(nufft2(f, *points)).sum()

    modes, x = jax.ShapeDtypeStruct((128,) * 3, "c8"), jax.ShapeDtypeStruct((2**22,), "f4")
    # An FFT has an operand and a result, and XLA may run that of each axis's slope at one time.
    for function, grids in (loss, 3), (jax.grad(loss, (0, 1, 2, 3)), 6):
        compiled = jax.jit(function).lower(modes, x, x, x).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 8 * (grids * 256**3 + 12 * 2**22)


def test_a_plan_takes_new_points(rng):
    (x, y), c = angles(rng, 2, 9), gaussian(rng, 9)
    planned = jaxops.plan(nufft1, (3, 4), c, y, x)
    assert_close(planned(c, x, y), fourier_matrix((3, 4), (x, y), 1) @ c)
    with pytest.raises(TypeError, match="nufft1: there must be 1 to 3 arrays of points"):
        planned(c)


X = np.zeros(4, "f4")
BAD_CALLS = [
    (lambda: nufft2(X), TypeError, "nufft2: there must be 1 to 3 arrays of points"),
    (lambda: nufft2(X, X, X, X, X), ValueError, "nufft2: there must be 1 to 3 .*got 4"),
    (lambda: nufft2(X, X, X), ValueError, "nufft2: .*source must have .*2 axes of modes"),
    (lambda: nufft2(X, X + 1j), TypeError, "nufft2: points must be real"),
    (lambda: nufft2(X, X, iflag=0), ValueError, "nufft2: iflag must be 1 or -1"),
    (lambda: nufft2(X, X, modeord=2), ValueError, "nufft2: modeord must be 0 or 1"),
    (lambda: nufft2(X, X, eps=0), ValueError, "nufft2: eps must be a number"),
    (
        lambda: nufft2(X, X, eps=1e-7),
        ValueError,
        "nufft2: eps must be at least 1e-06 for complex64",
    ),
    (lambda: nufft1(3, X, X, X), ValueError, "nufft1: output_shape .*each of the 2"),
    (lambda: nufft1(3, X[:3], X), ValueError, r"nufft1: .*and then 4; got the shape \(3,\)"),
    (lambda: nufft1((3, 3), X, X, X[:2]), ValueError, "nufft1: the arrays of points .*one shape"),
    (lambda: nufft1((700,) * 3, X, X, X, X), ValueError, r"nufft1: the fine grid.*than 2\*\*31"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_a_bad_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
