"""Every op and route, under each of JAX's transformations."""

import dataclasses
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet

from cases import (
    CASES,
    DERIVATIVE_KERNEL_CASES,
    DISTINCT,
    DISTINCT_KERNEL_CASES,
    KERNELS,
    OPS,
    RULE_CASES,
    THOROUGH,
    WRAPPER_CASES,
    Vary,
    assert_close,
    difference,
    draw_like,
    on_routes,
    over,
    pairing,
    problem,
    thorough,
    value_and_vjp,
    widen,
)
from targets import jaxops_equations

pytestmark = pytest.mark.usefixtures("quick_compiler")
every_case, every_rule, every_wrapper = map(over, (CASES, RULE_CASES, WRAPPER_CASES))
SHAPE = (2, 3)
AUTO_AND_GPU = CASES if THOROUGH else OPS + DISTINCT_KERNEL_CASES
EVERY_KERNEL = on_routes(*KERNELS, ops=DISTINCT) + [case for case in DISTINCT if not case.route]


def stacked(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


@over(CASES if THOROUGH else OPS)
def test_eager_call_on_contiguous_and_strided_operands(case, rng):
    def strided(x):
        return np.repeat(x.T[..., ::-1], 2, axis=-1)[..., ::-2].T if x.ndim else x

    args = case.operands(rng, SHAPE)
    views = list(map(strided, args))
    assert not any(view.flags.c_contiguous for view in views if view.size > 1)
    assert_close([case(*args), case(*views)], [case.expected(*args)] * 2)


@over(on_routes(*KERNELS, *thorough("xla", "auto")))
def test_gradient(case, rng):
    """The tests below check the XLA route's gradient under other settings."""
    args, expected = problem(case, rng, SHAPE)
    assert_close(jax.jit(value_and_vjp(case))(*args), expected)


@every_wrapper
def test_eager_gradient_with_jit_disabled_and_nans_checked(case, rng):
    args, expected = problem(case, rng, SHAPE)
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(case.all_finite):
        assert_close(value_and_vjp(case)(*args), expected)


@over(OPS)
def test_shows_by_name_in_a_jaxpr(case, rng):
    closed = jax.make_jaxpr(case)(*case.operands(rng, SHAPE))
    assert {eqn.primitive for eqn in jaxops_equations(closed.jaxpr)} == set(case.primitives)
    for primitive in case.primitives:
        assert re.search(rf"= {primitive.name}\b", str(closed))


def check_along_a_direction(case, rng, shape):
    """Checks the value, the gradient's product with one direction, and that both are repeatable."""
    args = case.operands(rng, shape)
    cotangent = draw_like(rng, jax.eval_shape(case, *args))
    run = jax.jit(value_and_vjp(case))
    (value, gradients), *again = (run(cotangent, *args) for _ in range(3))
    chex.assert_trees_all_equal((value, gradients), *again)
    assert_close(value, case.expected(*args))
    _, oracle, live = case.smooth(*args)
    directions = draw_like(rng, live)
    chex.assert_trees_all_equal_shapes_and_dtypes(list(gradients), live)
    expected = pairing(cotangent, difference(oracle, live, directions))
    actual = pairing(list(map(widen, gradients)), directions)
    assert actual == pytest.approx(expected, abs=2e-5 * max(1, np.prod(shape)) ** 0.5)


@over(AUTO_AND_GPU)
def test_scalars(case, rng):
    check_along_a_direction(case, rng, ())


@every_case
@pytest.mark.parametrize("shape", [(2, 0, 3), *thorough((0,))], ids=str)
def test_empty_shapes(case, rng, shape):
    check_along_a_direction(case, rng, shape)


@over(CASES if THOROUGH else EVERY_KERNEL)
def test_a_long_odd_shape_gives_the_same_bits_on_each_run(case, rng):
    check_along_a_direction(case, rng, (4099,))


@over(on_routes("xla", *KERNELS) if THOROUGH else DISTINCT + DERIVATIVE_KERNEL_CASES)
def test_vmap_with_mixed_axes(case, rng):
    """The operands are square, so that a wrong axis would still fit."""
    problems = [problem(case, rng, (3,)) for _ in range(3)]
    args, expected = stacked(problems)
    axes = (0, *(min(1 - i % 2, x.ndim - 1) for i, x in enumerate(args[1:])))
    moved = [args[0], *(np.moveaxis(x, 0, axis) for x, axis in zip(args[1:], axes[1:]))]
    assert_close(jax.jit(jax.vmap(value_and_vjp(case), axes))(*moved), expected)


@over(CASES if THOROUGH else OPS)
def test_nested_vmap_with_none_axes(case, rng):
    """The outer vmap maps every second operand, and the inner one the rest and the last."""
    grid = [[case.operands(rng, (2,)) for _ in range(5)] for _ in range(2)]
    count = len(grid[0][0])
    outer = tuple(0 if k % 2 == 0 else None for k in range(count))
    inner = tuple(0 if k % 2 or k == count - 1 else None for k in range(count))

    def element(i, j):
        """An operand that a vmap does not map comes from its first draw."""
        return [grid[i * (outer[k] == 0)][j * (inner[k] == 0)][k] for k in range(count)]

    args = [
        x[tuple(0 if axes[k] is None else slice(None) for axes in (outer, inner))]
        for k, x in enumerate(stacked(list(map(stacked, grid))))
    ]
    expected = [stacked([case.expected(*element(i, j)) for j in range(5)]) for i in range(2)]
    assert_close(jax.jit(jax.vmap(jax.vmap(case, inner), outer))(*args), stacked(expected))


@every_rule
def test_vmap_over_the_cotangent_or_nothing(case, rng):
    (cotangent, *args), (value, gradients) = problem(case, rng, (2,))
    scaled = jax.vmap(
        lambda k: value_and_vjp(case)(jax.tree.map(lambda c: k * c, cotangent), *args)
    )
    expected = stacked([(value, [k * g for g in gradients]) for k in (1, -2)])
    assert_close(jax.jit(scaled)(jnp.array([1.0, -2.0])), expected)


@over(on_routes("xla", ops=DISTINCT) + DERIVATIVE_KERNEL_CASES)
def test_jvp_and_linearize(case, rng):
    function, oracle, args = case.smooth(*case.operands(rng, SHAPE))
    directions = draw_like(rng, args)

    @jax.jit
    def both(args, directions):
        return jax.jvp(function, args, directions)[1], jax.linearize(function, *args)[1](
            *directions
        )

    assert_close(both(args, directions), [difference(oracle, args, directions)] * 2)


@every_rule
def test_derivative_in_one_operand_alone(case, rng):
    """The other tangents are then symbolic zeros."""
    (cotangent, *args), (_, expected) = problem(case, rng, SHAPE)
    function, _, live = case.smooth(*args)

    def loss(*xs):
        return pairing(cotangent, function(*xs))

    assert_close(
        jax.jit(lambda *xs: [jax.grad(loss, i)(*xs) for i in range(len(xs))])(*live), expected
    )


@every_rule
def test_hessian(case, rng):
    """Of a loss of two real parameters. Reverse over reverse takes every rule."""
    function, oracle, args = case.smooth(*case.operands(rng, SHAPE))
    first, second = draw_like(rng, args), draw_like(rng, args)
    weights = draw_like(rng, jax.eval_shape(function, *args))

    def loss(f, p):
        result = f(*(x + p[0] * a + p[1] * b for x, a, b in zip(args, first, second)))
        return pairing(weights, jax.tree.map(lambda y: y * y, result))

    h, unit = 1e-4, np.eye(2)
    expected = [
        [
            sum(s * t * loss(oracle, h * (s * a + t * b)) for s in (1, -1) for t in (1, -1))
            for b in unit
        ]
        for a in unit
    ]
    ours = functools.partial(loss, function)
    for outer in *thorough(jax.jacfwd), jax.jacrev:
        hessian = jax.jit(outer(jax.grad(ours)))(jnp.zeros(2))
        assert_close(hessian, np.array(expected) / (4 * h * h), 1e-5)


@over([case for case in AUTO_AND_GPU if case.route not in KERNELS or case.float64_kernels])
def test_float64(case, rng):
    args, (value, gradients) = problem(case, rng, (2,))
    with jax.enable_x64(True):
        result = jax.jit(value_and_vjp(case))(*jax.tree.map(widen, args))
    assert_close(result[0], value, case.float64_tolerance)
    # The central differences are good to about 1e-9.
    assert_close(result[1], gradients, 2e-6 if case.float32_derivatives else 1e-8)


@over(CASES if THOROUGH else OPS)
def test_float32_stays_float32_under_x64_and_strict_promotion(case, rng):
    args, expected = problem(case, rng, SHAPE)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.eval_shape(value_and_vjp(case), *args)
        with jax.enable_x64(True):
            value, gradients = jax.jit(value_and_vjp(case))(*args)
    chex.assert_trees_all_equal_dtypes(value, args[0])
    assert_close((value, gradients), expected)


def weakened(case, args):
    """The operands, as Python numbers where the row allows that."""
    return [
        x.item() if Vary.WEAK in vary and not x.ndim else x for x, vary in case.variations(args)
    ]


def takes_numbers(case):
    args = weakened(case, case.operands(np.random.default_rng(0), ()))
    return not all(isinstance(x, np.ndarray | np.generic) for x in args)


@over(list(filter(takes_numbers, OPS)))
@pytest.mark.parametrize("x64", [False, True])
def test_weak_types_are_as_in_jnp(case, rng, x64):
    strong = case.operands(rng, ())
    weak = weakened(case, strong)
    one_strong = [[*weak[:k], x, *weak[k + 1 :]] for k, x in enumerate(strong)]
    with jax.enable_x64(x64):
        for args in strong, weak, *one_strong:
            types = [jax.tree.map(jax.typeof, f(*args)) for f in (case, jax.jit(case.plain))]
            assert types[0] == types[1]
            assert_close(case(*args), case.expected(*args))


@every_rule
def test_scan_and_remat(case, rng):
    args, expected = stacked([problem(case, rng, (2,)) for _ in range(3)])

    def scanned(*xs):
        return jax.lax.scan(lambda _, row: (None, jax.checkpoint(case)(*row)), None, xs)[1]

    through_scan = dataclasses.replace(case, function=scanned, route=None)
    assert_close(jax.jit(value_and_vjp(through_scan))(*args), expected)


@every_wrapper
def test_jet(case, rng):
    """Three derivatives along a curve, against a polynomial through the oracle's values."""
    function, oracle, args = case.smooth(*case.operands(rng, SHAPE))
    series = [[term / 2 for term in draw_like(rng, [x] * 3)] for x in args]
    value, terms = jax.jit(lambda *xs: jet.jet(function, *xs))(args, series)
    assert_close(value, oracle(*args))

    steps = np.arange(-4, 5)
    points = [
        oracle(
            *(
                x + widen(a) * t + widen(b) * t**2 / 2 + widen(c) * t**3 / 6
                for x, (a, b, c) in zip(args, series)
            )
        )
        for t in steps * 0.01
    ]
    weights = np.linalg.inv(np.vander(steps, increasing=True))
    expected = [
        [
            np.tensordot(weights[k], values, 1) * factorial * 100**k
            for k, factorial in ((1, 1), (2, 2), (3, 6))
        ]
        for values in jax.tree.leaves(stacked(points))
    ]
    assert_close(terms, expected, 1e-5)


@every_wrapper
def test_checkify(case, rng):
    args, expected = problem(case, rng, SHAPE)
    error, result = jax.jit(checkify.checkify(value_and_vjp(case), checkify.all_checks))(*args)
    assert error.get() is None
    assert_close(result, expected)


@over(OPS)
def test_eval_shape(case, rng):
    args = case.operands(rng, SHAPE)
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
    assert jax.eval_shape(case, *specs) == jax.eval_shape(case.plain, *specs)


@over(RULE_CASES if THOROUGH else [case for case in DISTINCT if case.route])
def test_donation(case, rng):
    """A gradient has the type of its operand, so it can take that operand's buffer."""
    args, (_, expected) = problem(case, rng, SHAPE)
    donated = [i for i, x in enumerate(args) if i and x.dtype.kind in "fc"]
    arrays = jax.tree.map(jnp.asarray, args)
    gradient = jax.jit(
        lambda *xs: value_and_vjp(case)(*xs)[1], donate_argnums=donated, keep_unused=True
    )
    assert_close(gradient(*arrays), expected)
    assert all(arrays[i].is_deleted() for i in donated)


def check_lowering_for_cuda(case, args):
    with jax.checking_leaks():
        traced = jax.jit(value_and_vjp(case)).trace(jax.eval_shape(case, *args), *args)
        kernels = traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")
    routes = [
        eqn.params.get("implementation")
        for eqn in jaxops_equations(traced.jaxpr.jaxpr)
        if eqn.outvars[0].aval.dtype.kind != "i"  # The counts of a mean are left to XLA.
    ]
    assert set(routes) <= {case.route, None}  # The gradient takes the same route.
    if case.route == "pallas":
        assert kernels >= routes.count("pallas") > 0
    else:
        assert (kernels > 0) == (case.route == "auto" and case.auto_takes_kernel)


@over(on_routes("pallas", "auto", ops=DISTINCT))
def test_lowers_for_cuda(case, rng):
    check_lowering_for_cuda(case, case.operands(rng, (5,)))


@over(on_routes("pallas", *thorough("xla", "auto"), ops=DISTINCT))
def test_a_long_shape_lowers_for_cuda(case, rng):
    check_lowering_for_cuda(case, case.operands(rng, (4099,)))
