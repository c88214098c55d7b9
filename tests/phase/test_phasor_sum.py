"""phasor_sum: its phases, its sums, its memory and its shardings."""

import functools
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export
from jax.sharding import AxisType

import jaxops
from cases import THOROUGH, assert_close, draw, pairs_of, thorough, widen
from jaxops import phasor_sum, split
from jaxops._ops.phase import phasor_sum_routes as routes
from meshes import collectives, cpu_mesh, place
from targets import GPUS, on_target

ON_GPU = jax.default_backend() == "gpu"
WAYS = {
    "xla": (jax.jit, "xla"),
    "xla-of-a-gpu": (functools.partial(on_target, GPUS["cuda-fast-float64"]), "xla"),
    "xla-in-integers": (functools.partial(on_target, GPUS["cuda-without-x64"]), "xla"),
    "pallas": (jax.jit, "pallas"),
    **({} if ON_GPU else {"llvm": (jax.jit, "llvm")}),
}
XLA_AND_CPU = ["xla"] if ON_GPU else ["xla", "llvm"]
spec = jax.ShapeDtypeStruct


@pytest.fixture(params=[name for name in WAYS if THOROUGH or name != "xla-of-a-gpu"])
def way(request, monkeypatch):
    """``way(function)`` runs ``function(op, *arrays)``, with phasor_sum on one route as `op`."""
    monkeypatch.setattr(routes, "_FEW_TERMS_ON_CUDA", routes._FEW_TERMS)  # Small sums use float64.
    run, implementation = WAYS[request.param]
    op = functools.partial(phasor_sum, implementation=implementation)
    return lambda function=lambda op, *args: op(*args): run(functools.partial(function, op))


@pytest.fixture
def small_tiles(monkeypatch):
    for name in "_CPU_TILE", "_ACCELERATOR_TILE":
        monkeypatch.setattr(routes, name, 2**14)


@pytest.fixture(params=XLA_AND_CPU)
def op(request):
    """phasor_sum on each route that takes any dtype and many dimensions."""
    return functools.partial(phasor_sum, implementation=request.param)


def waves(x, freq):
    """The matrix, for operands whose products are exact in float64 or lose little there."""
    x, freq = (np.asarray(a, "f8").reshape(len(a), -1) for a in (x, freq))
    return np.exp(2j * np.pi * sum(np.outer(a, b) % 1 for a, b in zip(x.T, freq.T)))


def exact_waves(x, freq):
    """The matrix in rational arithmetic."""

    def rows(factor):
        parts = [np.asarray(part).tolist() for part in jax.tree.leaves(factor)]
        return [[sum(map(Fraction, entry)) for entry in zip(*row)] for row in zip(*parts)]

    turns = [[sum(a * b for a, b in zip(p, f)) % 1 for f in rows(freq)] for p in rows(x)]
    return np.exp(2j * np.pi * np.array(turns, float))


def distance(actual, expected):
    return np.linalg.norm(widen(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "way, dimensions",
    [
        ("xla", 2),
        *itertools.product(["xla"], thorough(1, 3, 4)),
        *itertools.product(["pallas"], [1, 4, *thorough(2, 3)]),
        *itertools.product(XLA_AND_CPU[1:], [1, 3]),
        ("xla-of-a-gpu", 3),
        *thorough(("xla-in-integers", 4)),
    ],
    indirect=["way"],
)
def test_value_and_gradients_at_a_million_cycles(rng, way, dimensions):
    c, ct = draw(rng, 301, "c8"), draw(rng, 70, "c8")
    x, freq = draw(rng, (301, dimensions)) * 500, draw(rng, (70, dimensions)) * 500

    def value_and_gradients(op, ct, *args):
        value, vjp = jax.vjp(op, *args)
        return value, *vjp(ct)

    matrix = waves(x, freq)
    slopes = (2j * np.pi * widen(c)[:, None] * matrix * widen(ct)).real
    expected = widen(c) @ matrix, matrix @ widen(ct), slopes @ widen(freq), slopes.T @ widen(x)
    results = way(value_and_gradients)(ct, c, x, freq)
    errors = [distance(*pair) for pair in zip(results, expected, strict=True)]
    print(f"MEASURED Fourier sum and its gradients: {np.max(errors):.2e} relative L2")
    assert np.max(errors) < 2e-6


def test_operands_that_are_constants(rng, way):
    c, x, freq = draw(rng, 100, "c8"), rng.uniform(-1e3, 1e3, (100, 2)), draw(rng, (50, 2)) * 500
    assert distance(way(lambda op: op(c, x, freq))(), widen(c) @ waves(x, freq)) < 2e-6


FORMS = {
    "float32": lambda a: a.astype("f4"),
    "split": split,
    "int32": lambda a: np.clip(a, -(2**31), 2**31 - 1).astype("i4"),
}


@pytest.mark.parametrize(
    "way, forms",
    pairs_of(WAYS, [("split", "split"), ("float32", "float32"), ("int32", "split")]),
    indirect=["way"],
    ids=str,
)
def test_each_phase_is_within_2e_6_however_large(rng, way, forms):
    """The sizes lie on both sides of the switch from float64 to integers. One term is live."""
    function, c = way(), np.eye(1, 64, dtype="f4")[0]
    for size in 1, 1e3, 1.8e3, 2.3e3, 3e3, 1e4, 1e5, 1e9, 1e30:
        x, freq = (FORMS[form](rng.uniform(0.9, 1, (64, 3)) * size) for form in forms)
        expected = exact_waves(jax.tree.map(lambda a: a[:1], x), freq)[0]
        assert np.abs(function(c, x, freq) - expected).max() < 2e-6, size


def test_one_far_point_is_noticed(rng, op):
    """It is negative, in a low leaf, at the end of the list, and in one member of a batch."""
    c, (high, low), freq = draw(rng, 65), draw(rng, (2, 2, 65)), draw(rng, 64)
    low[1, -1] = -(2.0**30)
    sums = jax.jit(jax.vmap(op, (None, 0, None)))(c, jaxops.Split(high, low), freq)
    expected = [widen(c) @ (waves(a, freq) * waves(b, freq)) for a, b in zip(high, low)]
    assert distance(sums, np.array(expected)) < 1e-6


def test_derivatives_read_both_leaves_and_reach_both(rng):
    c, x, freq = draw(rng, 5), draw(rng, (2, 5)), draw(rng, (2, 3))
    gradient = jax.grad(lambda x, freq: phasor_sum(c, x, freq).imag.sum(), (0, 1))
    results = jax.jit(gradient)(jaxops.Split(*x), jaxops.Split(*freq))
    x, freq = widen(x).sum(0), widen(freq).sum(0)
    slopes = 2 * np.pi * widen(c)[:, None] * waves(x, freq).real
    assert_close(jax.tree.leaves(results), [slopes @ freq] * 2 + [x @ slopes] * 2)


def test_matrix_products_keep_all_of_float32():
    """By default, a GPU or a TPU rounds their operands to 11 or 8 bits."""
    op = functools.partial(phasor_sum, implementation="xla")
    program = jax.jit(op).lower(np.ones((9, 4), "f4"), *np.ones((2, 4), "f4")).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_tiny_points_keep_their_subnormal_low_leaves(rng, op):
    c, x, freq = draw(rng, 64), split(rng.uniform(1, 2, (64, 1)) * 1e-32), draw(rng, (64, 1)) * 1e35
    assert distance(op(c, x, freq), widen(c) @ waves(x, freq)) < 1e-6


@pytest.mark.parametrize("dimensions", [9, 200])
def test_many_dimensions(rng, op, dimensions):
    function = jax.jit(op)
    for size in 1, 1e5:
        c, x, freq = draw(rng, 80), draw(rng, (80, dimensions)) * size, draw(rng, (60, dimensions))
        assert distance(function(c, x, freq), widen(c) @ waves(x, freq)) < 1e-6


ODD_SIZES = [(19, 530, 301), (3, 1, 4100), (1, 70001, 1)]


@pytest.mark.parametrize(
    "way, sizes",
    [
        *pairs_of([name for name in WAYS if "xla" in name], ODD_SIZES, 3),
        *itertools.product([name for name in WAYS if "xla" not in name], ODD_SIZES),
    ],
    indirect=["way"],
    ids=str,
)
def test_sizes_that_fill_no_tile(rng, way, small_tiles, sizes):
    channels, points, frequencies = sizes
    c, x, freq = draw(rng, (channels, points), "c8"), draw(rng, points), draw(rng, frequencies)
    assert distance(way()(c, x, freq), widen(c) @ waves(x, freq)) < 2e-6


def test_a_batch_of_problems_with_channels_on_either_side(rng, way, small_tiles):
    c, x, freq = draw(rng, (2, 70, 3, 33)), draw(rng, (70, 33, 2)), draw(rng, (70, 17, 2))
    expected = np.stack([widen(c[:, i]) @ waves(x[i], freq[i]) for i in range(70)], axis=1)
    function = way(lambda op, c, x, freq: jax.vmap(lambda c: jax.vmap(op)(c, x, freq))(c))
    assert distance(function(c, x, freq), expected) < 2e-6


@pytest.mark.parametrize("frequencies", [1, 256])
def test_a_long_sum_does_not_drift(op, frequencies):
    c, x = np.full(2**20, 0.1, "f4"), np.arange(2**20, dtype="i4")
    sums = op(c, x, np.ones(frequencies, "f4"))
    np.testing.assert_allclose(sums, 2**20 * float(c[0]), rtol=2e-6)


def test_a_long_sum_in_one_thread_does_not_drift(monkeypatch):
    monkeypatch.setattr("jaxops._kernels.gpu.fourier_sum._THREADS", 1)
    monkeypatch.setattr("jaxops._kernels.gpu.fourier_sum.CHUNK", 4)
    c = np.r_[2**26, np.ones(1023)].astype("f4")
    sums = phasor_sum(c, np.zeros(1024, "f4"), np.ones(4, "f4"), implementation="pallas")
    np.testing.assert_allclose(sums, 2**26 + 1023, rtol=2e-7)


def test_an_infinity_or_nan_spoils_the_sums_that_it_enters(rng, way):
    function = way()
    for bad, k in itertools.product([np.inf, np.nan], range(3)):
        args = [draw(rng, (2, 70)), draw(rng, (70, 2)), draw(rng, (70, 2))]
        args[k][1, 1] = bad
        spoilt = np.zeros((2, 70), bool)
        spoilt[(np.s_[1], np.s_[:], np.s_[:, 1])[k]] = True
        np.testing.assert_array_equal(~np.isfinite(function(*args)), spoilt)


def test_floats_of_8_bits():
    c, x, freq = np.array([[1, 2], [3, 5], [0.125, 1.75]], jnp.float8_e4m3fn)
    assert distance(phasor_sum(c, x, freq), c.astype("f8") @ waves(x, freq)) < 1e-6


def test_float64(rng, op):
    c, x, freq = draw(rng, 40, "c16"), draw(rng, (40, 2), "f8") * 1e6, draw(rng, (9, 2), "f8") * 1e6
    with jax.enable_x64(True):
        assert distance(op(c, x, freq), c @ exact_waves(x, freq)) < 2e-15
        times = rng.integers(0, 2**62, (40, 2))
        sums = op(c.astype("c8"), times, freq.astype("f4") / 2**60)
    assert sums.dtype == np.complex64
    assert distance(sums, c @ exact_waves(times, freq.astype("f4") / 2**60)) < 1e-6


@pytest.mark.parametrize("shape", [(0, 3, 2), (5, 0, 2), (5, 3, 0)], ids=str)
def test_no_points_frequencies_or_dimensions(route, shape):
    n, m, d = shape
    sums = phasor_sum(np.ones(n), np.ones((n, d)), np.ones((m, d)), implementation=route)
    np.testing.assert_array_equal(sums, np.full(m, n, "c8"), strict=True)


def test_derivatives_with_no_dimensions():
    args = np.float32([1, 2]), np.ones((2, 0), "f4"), np.ones((3, 0), "f4")
    results = jax.jit(functools.partial(jax.jvp, phasor_sum))(args, args)
    np.testing.assert_array_equal(results, np.full((2, 3), 3))


def squared_norm(op):
    return lambda *args: jaxops.abs2(op(*args)).sum()


def hessian_product(op, *args):
    return jax.jvp(jax.grad(squared_norm(op), (0, 1, 2)), args, args)[1]


def one_frequency_at_a_time(op, c, x, freq):
    def mapped(c, x, freq):
        return jax.vmap(lambda f: op(c, x, f[None]))(freq)

    return jax.grad(squared_norm(mapped), (0, 1, 2))(c, x, freq)


@pytest.mark.parametrize(
    "function, implementation",
    pairs_of([one_frequency_at_a_time, hessian_product], ["xla", "pallas" if ON_GPU else "llvm"]),
)
def test_memory_is_linear_in_the_points_and_frequencies(function, implementation):
    op = functools.partial(phasor_sum, implementation=implementation)
    for size in 2**16, *thorough(10 * 2**16):
        specs = spec((size,), "c8"), spec((size, 3), "f4"), spec((size, 3), "f4")
        memory = jax.jit(functools.partial(function, op)).lower(*specs).compile().memory_analysis()
        # The matrix would take 512 KiB or more for each point.
        assert memory.temp_size_in_bytes <= 2**28 * ON_GPU + 2048 * size


LAYOUTS = {
    "points": (P(None, "x"), P("x"), P()),
    "frequencies": (P(), P(), P("x")),
    "both": (P(None, "x"), P("x"), P("y")),
    "both-on-one-axis": (P(None, "x"), P("x"), P("x")),
    "channels-and-dimensions": (P("x"), P(None, "y"), P(None, "y")),
    "coefficients-alone": (P(None, "x"), P(), P()),
}


@pytest.mark.parametrize(
    "layout, kind",
    [
        *itertools.product(LAYOUTS, [AxisType.Explicit]),
        *itertools.product(LAYOUTS if THOROUGH else ["both"], [AxisType.Auto]),
    ],
    ids=str,
)
def test_on_a_mesh(rng, layout, kind):
    args, mesh = (draw(rng, (4, 24), "c8"), draw(rng, (24, 2)), draw(rng, (16, 2))), cpu_mesh(kind)
    c, x, freq = map(widen, args)
    matrix = waves(x, freq)
    ct = 2 * np.conj(c @ matrix)
    slopes = (2j * np.pi * (c.T @ ct) * matrix).real
    placed = place(mesh, args, LAYOUTS[layout])
    with jax.set_mesh(mesh):
        gradients = jax.jit(jax.grad(squared_norm(phasor_sum), (0, 1, 2)))(*placed)
        moved = {name for name, _ in collectives(phasor_sum, *placed)}
    assert_close(gradients, (ct @ matrix.T, slopes @ freq, slopes.T @ x))
    traffic = {"points": {"all-reduce"}, "frequencies": set(), "both": {"all-reduce"}}
    assert moved == traffic.get(layout, moved)


@pytest.mark.parametrize("layout", [P(), P("x", "y"), *thorough(P("x"), P(None, "y"))], ids=str)
def test_vmap_over_split_or_sharded_frequencies_stores_no_matrix(rng, layout):
    """The low leaf of a float32's `split` is a constant, which `vmap` does not map."""

    def sums(c, x, freq):
        return jax.vmap(lambda f: phasor_sum(c, x, split(f)))(freq)

    def value_and_gradient(c, x, freq):
        value, vjp = jax.vjp(lambda c: sums(c, x, freq), c)
        return value, *vjp(value)

    c, x, freq = draw(rng, 12, "c8"), draw(rng, 12), draw(rng, (8, 4))
    mesh, matrix = cpu_mesh(AxisType.Explicit), waves(x, freq.ravel())
    expected = widen(c) @ matrix
    with jax.set_mesh(mesh):
        placed = place(mesh, (c, x, freq), (P(), P(), layout))
        program = jax.make_jaxpr(value_and_gradient)(*placed)
        value, gradient = jax.jit(value_and_gradient)(*placed)
    assert "8,12]" not in str(program).replace("@x", "")
    assert value.sharding.is_equivalent_to(placed[2].sharding, 2)
    assert_close((value, gradient), (expected.reshape(8, 4), matrix @ expected))


def test_export_with_symbolic_sizes(rng):
    n, m, d = export.symbolic_shape("n, m, d")
    specs = spec((n,), "f4"), spec((n, d), "f4"), spec((m, d), "f4")
    exported = export.export(jax.jit(phasor_sum))(*specs)
    c, x, freq = draw(rng, 300), draw(rng, (300, 3)) * 1e4, draw(rng, (270, 3))
    assert distance(exported.call(c, x, freq), widen(c) @ waves(x, freq)) < 1e-6


def test_a_plan_keeps_the_bits_of_float64_factors_and_rounds_c(rng):
    c, x, freq = rng.normal(size=5), rng.uniform(0, 1e6, 5), rng.normal(size=3)
    planned = jaxops.plan(phasor_sum, *(spec(a.shape, a.dtype) for a in (c, x, freq)))
    assert distance(planned(c, x, freq), c @ waves(x, freq)) < 1e-6


@pytest.mark.parametrize(
    "c, x, freq, error, message",
    [
        (np.ones(4), np.ones(3), np.ones(2), ValueError, r"each of the 3 points.*\(4,\)"),
        (1.0, np.ones(3), np.ones(2), ValueError, r"each of the 3 points.*\(\)"),
        (np.ones(3), np.ones((3, 2)), np.ones(2), ValueError, r"got \(3, 2\) and \(2,\)"),
        (np.ones(3), np.ones(3), 0.5, ValueError, r"got \(3,\) and \(\)"),
        (np.ones(3), np.ones((1, 3, 1)), np.ones(2), ValueError, r"jax\.vmap"),
        (np.ones(3), jaxops.Split(np.ones(3), np.ones(2)), np.ones(2), ValueError, "broadcast"),
        (np.ones(3), np.ones(3, "c8"), np.ones(2), TypeError, "x must be real"),
        (None, np.ones(3), np.ones(2), TypeError, "c is missing"),
        (split(np.ones(3)), np.ones(3), np.ones(2), TypeError, "c must be a JAX array"),
    ],
)
def test_bad_calls(c, x, freq, error, message):
    with pytest.raises(error, match=f"phasor_sum: .*{message}"):
        phasor_sum(c, x, freq)


def test_what_the_kernel_cannot_serve():
    kernel = functools.partial(phasor_sum, implementation="pallas")
    with pytest.raises(ValueError, match="up to 8 dimensions; got 9"):
        kernel(jnp.ones(2), jnp.ones((2, 9)), jnp.ones((2, 9)))
    with jax.enable_x64(True), pytest.raises(ValueError, match="no kernel for complex128"):
        kernel(np.ones(2), np.ones(2), np.ones(2))


@pytest.mark.skipif(ON_GPU, reason="it is about the CPU's kernel")
def test_auto_takes_the_kernel_of_the_cpu_up_to_64_dimensions():
    def planned(dimensions, **options):
        x = spec((5, dimensions), "f4")
        return jaxops.plan(phasor_sum, spec((5,), "c8"), x, x, **options).implementation

    assert [planned(64), planned(65)] == ["llvm", "xla"]
    with pytest.raises(ValueError, match="up to 256 dimensions; got 257"):
        planned(257, implementation="llvm")


def test_it_is_not_linear_in_the_points():
    ones = jnp.ones(2)
    with pytest.raises(TypeError, match="linear only in c"):
        jax.linear_transpose(lambda x: phasor_sum(ones, x, ones), ones)(ones + 0j)
