"""rotate: values and gradients against rotation matrices, dtypes, meshes and bad calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export
from jax.sharding import AxisType

import jaxops
from cases import assert_close, draw, thorough, widen
from cases.rotations import by_matrices
from jaxops._core.target import Target
from meshes import cpu_mesh, place
from targets import GPUS, on_target, trace_on_target
from ulp import assert_identical

both_pairings = pytest.mark.parametrize("pairs", ["halves", "adjacent"])


def value_and_vjp(pairs, x, z, ct):
    value, vjp = jax.vjp(functools.partial(jaxops.rotate, pairs=pairs), x, z)
    return value, *vjp(ct), jax.vjp(lambda x: jaxops.rotate(x, z, pairs=pairs), x)[1](ct)[0]


def expected(pairs, x, z, ct):
    """What `value_and_vjp` should give. The slope in each part of z comes from its own matrix."""
    x, z, ct = map(widen, (x, z, ct))
    rest = by_matrices(x, 0 * z, pairs)
    slopes = np.zeros((*x.shape[:-1], z.shape[-1]), complex)
    for k, unit in enumerate(np.eye(z.shape[-1])):
        for part in 1, 1j:
            change = by_matrices(x, part * unit, pairs) - rest
            slopes[..., k] += np.conj(part) * (ct * change).sum(-1)
    shape = (1,) * (x.ndim - z.ndim) + z.shape
    in_z = slopes.sum(tuple(k for k, n in enumerate(shape[:-1]) if n == 1)).reshape(z.shape)
    in_x = by_matrices(ct, z.conj(), pairs)
    return by_matrices(x, z, pairs), in_x, in_z, in_x


def assert_rounded_once(actual, exact):
    """Half an ULP of the result's dtype, beside the error of the arithmetic before it."""
    eps = float(jnp.finfo(actual.dtype).eps)
    noise = 4 * min(eps, 2.0**-23) * np.abs(exact).max(initial=0)
    np.testing.assert_allclose(widen(actual), exact, rtol=eps / 2, atol=noise, strict=True)


@both_pairings
@pytest.mark.parametrize(
    "target", [Target("cpu"), GPUS["cuda"], Target("tpu")], ids=lambda target: target.platform
)
def test_each_dtype_on_whole_heads_and_parts(pairs, target, rng):
    forms = [("f4", 9), (jnp.bfloat16, 6), *thorough(("f4", 6), (jnp.bfloat16, 7)), ("f2", 10)]
    problems = [
        (draw(rng, (2, 5, 4, n), dtype), draw(rng, (5, 1, 3), "c8"), draw(rng, (2, 5, 4, n), dtype))
        for dtype, n in forms
    ]
    results = on_target(target, lambda all: [value_and_vjp(pairs, *xs) for xs in all])(problems)
    for (x, z, ct), result in zip(problems, results):
        assert [y.dtype for y in result] == [x.dtype, x.dtype, z.dtype, x.dtype]
        for actual, exact in zip(result, expected(pairs, x, z, ct)):
            assert_rounded_once(actual, exact)


@pytest.mark.parametrize(("real", "complex"), [("f8", "c8"), ("f4", "c16"), ("f2", "c16")])
def test_mixed_widths_are_computed_in_the_wider(real, complex, rng):
    args = draw(rng, (3, 4), real), draw(rng, 2, complex), draw(rng, (3, 4), real)
    with jax.enable_x64(True):
        results = jax.jit(functools.partial(value_and_vjp, "adjacent"))(*args)
    assert [y.dtype for y in results] == [real, real, complex, real]
    for actual, exact in zip(results, expected("adjacent", *args)):
        assert_rounded_once(actual, exact)


def test_integers_become_floats():
    assert_identical(jaxops.rotate(np.int32([1, 2]), np.complex64([0.5j])), np.float32([-1, 0.5]))


@both_pairings
def test_special_values_stay_in_their_own_pair(pairs):
    x = np.float32([np.nan, 1, 2, 3, -0.0, np.inf])
    turned = [np.nan, 4, np.nan, 2] if pairs == "halves" else [np.nan, np.nan, 5, 1]
    z = np.complex64([1, 1 - 1j])
    assert_identical(jaxops.rotate(x, z, pairs=pairs), np.float32([*turned, -0.0, np.inf]))


@both_pairings
def test_a_turned_zero_has_the_sign_of_the_complex_product(pairs):
    turned = jaxops.rotate(np.float32([[-0.0, 0.0], [-0.0, -0.0]]), np.complex64([1]), pairs=pairs)
    np.testing.assert_array_equal(np.signbit(turned), [[True, False], [False, True]])


@both_pairings
def test_no_pairs(pairs, rng):
    x, z, ct = draw(rng, (2, 3)), draw(rng, 0, "c8"), draw(rng, (2, 3))
    assert_close(jax.jit(functools.partial(value_and_vjp, pairs))(x, z, ct), (x, ct, z, ct), 0)


def test_sums_of_16_bit_floats_are_rounded_once(rng):
    x, dx = draw(rng, (2, 50, 4), jnp.bfloat16)
    z, dz = draw(rng, (2, 2), "c8")
    _, tangent = jax.jit(functools.partial(jax.jvp, jaxops.rotate))((x, z), (dx, dz))
    terms = (by_matrices(widen(a), widen(b), "halves") for a, b in ((dx, z), (x, dz)))
    assert_rounded_once(tangent, sum(terms))

    zs = draw(rng, (300, 2), "c8")
    gradient = jax.grad(lambda x: jax.vmap(jaxops.rotate, (None, 0))(x, zs).astype("f4").sum())
    exact = by_matrices(np.ones(x.shape), widen(zs).sum(0).conj(), "halves")
    assert_rounded_once(jax.jit(gradient)(x), exact)


def test_a_long_sum_in_the_gradient_of_z_does_not_drift():
    x = np.full((10**6, 2), 0.1, np.float32)
    gradient = jax.jit(jax.grad(lambda z, x: jaxops.rotate(x, z).sum()))(np.complex64([1]), x)
    np.testing.assert_allclose(gradient, [2e5], rtol=1e-6)


def test_reverse_mode_keeps_only_the_operands():
    operands = np.ones((8, 4), jnp.bfloat16), np.ones(2, "c8")
    kept = jax.eval_shape(lambda *xs: jax.vjp(jaxops.rotate, *xs)[1], *operands)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept)) == 8 * 4 * 2 + 2 * 8


def test_a_gpu_reads_adjacent_16_bit_floats_as_words():
    x, z = np.ones((3, 8), jnp.bfloat16), np.ones(4, "c8")
    rotate = functools.partial(jaxops.rotate, pairs="adjacent")
    for function in rotate, lambda ct, z: jax.vjp(lambda x: rotate(x, z), x)[1](ct):
        program = str(trace_on_target(GPUS["cuda"], function, x, z).jaxpr)
        assert "u32[3,4]" in program
        assert "slice" not in program


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it reads the CPU compiler's choices")
def test_a_cpu_computes_z_once_and_fuses_the_rest():
    def layer(x, positions, freq):
        z = jaxops.phasor(positions[:, None, None], freq)
        return jaxops.rotate(2 * x, z, pairs="adjacent") + 1

    specs = map(jax.ShapeDtypeStruct, [(64, 32, 128), (64,), (64,)], ["f4", "i4", "f4"])
    temporary = jax.jit(layer).lower(*specs).compile().memory_analysis().temp_size_in_bytes
    assert 64 * 64 * 8 <= temporary < 2 * 64 * 64 * 8


@both_pairings
@pytest.mark.parametrize(
    "specs", [(P("x", None, "y"), P()), (P("x"), P("x", None, "y"))], ids=["of-x", "of-z"]
)
def test_sharded_features_on_an_explicit_mesh(pairs, specs, rng):
    args = draw(rng, (4, 3, 8)), draw(rng, (4, 1, 4), "c8"), draw(rng, (4, 3, 8))
    mesh = cpu_mesh(AxisType.Explicit)
    x, z, ct = place(mesh, args, (*specs, specs[0]))
    with jax.set_mesh(mesh):
        results = jax.jit(functools.partial(value_and_vjp, pairs))(x, z, ct)
    assert list(map(jax.typeof, results)) == list(map(jax.typeof, (x, x, z, x)))
    assert_close(results, expected(pairs, *args))


@both_pairings
def test_z_may_be_sharded_where_x_is_not(pairs, rng):
    x, z, mesh = draw(rng, (4, 5)), draw(rng, (4, 2), "c8"), cpu_mesh(AxisType.Explicit)
    args = x, z, draw(rng, x.shape)
    function = functools.partial(value_and_vjp, pairs)
    mapped = jax.shard_map(
        lambda x, z: jaxops.rotate(x[:1], z, pairs=pairs), in_specs=(P(), P("x")), out_specs=P("x")
    )
    placed = place(mesh, args, (P(), P("x"), P("x")))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(function)(*placed), expected(pairs, *args))
        assert_close(jax.jit(mapped)(*placed[:2]), by_matrices(widen(x[:1]), widen(z), pairs))


@both_pairings
def test_export_with_a_symbolic_number_of_pairs(pairs, rng):
    n, r = export.symbolic_shape("n, r")
    x, z = jax.ShapeDtypeStruct((n, 2 * r + 1), "f2"), jax.ShapeDtypeStruct((r,), "c8")
    function = jax.jit(functools.partial(value_and_vjp, pairs))
    exported = export.export(function, platforms=("cpu", "cuda", "tpu"))(x, z, x)
    args = draw(rng, (2, 7), "f2"), draw(rng, 3, "c8"), draw(rng, (2, 7), "f2")
    for actual, exact in zip(exported.call(*args), expected(pairs, *args)):
        assert_rounded_once(actual, exact)


def test_validate_and_plan(rng):
    x, z = draw(rng, (3, 4)), draw(rng, 2, "c8")
    planned = jaxops.plan(jaxops.rotate, x, z, pairs="adjacent")
    assert_close(planned(x, z), by_matrices(widen(x), widen(z), "adjacent"))
    assert "z must be complex" in jaxops.validate(jaxops.rotate, x, x).message


@pytest.mark.parametrize(
    ("x", "z", "options", "error", "message"),
    [
        (np.ones(4, "c8"), np.ones(2, "c8"), {}, TypeError, "x must be real.*complex64"),
        (np.ones(4), np.ones(2, "f4"), {}, TypeError, "z must be complex.*float32"),
        (None, np.ones(2, "c8"), {}, TypeError, "x is missing"),
        (np.ones(4), [1j, 1j], {}, TypeError, "z must be a JAX array.*list"),
        (np.ones(5), np.ones(3, "c8"), {}, ValueError, r"the last axis.*\(5,\).*\(3,\)"),
        (np.ones(2), 1j, {}, ValueError, r"the last axis.*z of shape \(\)"),
        (1.0, np.ones(1, "c8"), {}, ValueError, r"the last axis.*x of shape \(\)"),
        (np.ones((3, 4)), np.ones((2, 2), "c8"), {}, ValueError, r"the leading.*\(2, 2\)"),
        (np.ones((1, 4)), np.ones((2, 2), "c8"), {}, ValueError, r"the leading.*\(1, 4\)"),
        (np.ones(4), np.ones((1, 2), "c8"), {}, ValueError, r"the leading.*\(1, 2\)"),
        (np.ones(4), np.ones(2, "c8"), {"pairs": "odd"}, ValueError, "pairs.*'adjacent'.*'odd'"),
    ],
)
def test_bad_calls(x, z, options, error, message):
    with pytest.raises(error, match=f"^rotate: {message}"):
        jax.eval_shape(lambda: jaxops.rotate(x, z, **options))


def test_a_transpose_in_both_operands_is_refused():
    x, z = np.ones(2, "f4"), np.ones(1, "c8")
    with pytest.raises(TypeError, match=r"rotate: .*not in both"):
        jax.linear_transpose(jaxops.rotate, x, z)(x)
