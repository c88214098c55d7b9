"""With deterministic=True, every scatter gets a fixed order or raises, in any derivative too."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.custom_derivatives import linear_call
from jax.experimental import sparse, xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType

from comparison import assert_same, assert_same_with_derivatives, lax_sums, ops, used_equations
from jaxops import accelerate
from meshes import cpu_mesh

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, IDS = jnp.arange(1.0, 5.0), np.int32([3, 0, 3, 1])
PAIRS = np.stack([IDS, IDS], 1)
ordered = functools.partial(accelerate, deterministic=True)
REFUSAL = r"deterministic=True cannot fix .* at .*test_fixed_order.py"


def summed(x):
    return jnp.zeros(4, x.dtype).at[IDS].add(x)


def foreign(function, jvp=None):
    """A primitive of another library, which keeps the type of its operand."""
    primitive = Primitive("foreign")
    primitive.def_abstract_eval(lambda x: x)
    batching.defvectorized(primitive)
    ad.defjvp(primitive, jvp or (lambda t, x: jax.jvp(function, [x], [t])[1]))
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return lambda x: primitive.bind(x)


def gradient(function):
    return jax.grad(lambda x: (function(x) ** 2).sum())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sparse.BCOO((x, PAIRS), shape=(4, 4)).todense(),
        foreign(summed),
        foreign(lambda x: x.at[IDS].set(x)),
        jax.custom_batching.sequential_vmap(foreign(summed)),
    ],
    ids=["BCOO", "sum", "overwrite", "inside custom_vmap"],
)
@pytest.mark.filterwarnings("ignore:coo_matvec GPU lowering")
def test_a_scatter_that_appears_only_in_lowering_raises(function):
    with pytest.raises(ValueError, match=REFUSAL):
        ordered(function)(X)
    assert ops(ordered(function), X) == [None]
    assert_same(accelerate(function)(X), jax.jit(function)(X))


@pytest.mark.parametrize(
    "function",
    [jnp.sin, lambda x: x.at[IDS].max(x), lambda x: summed(x.astype(int)).astype(x.dtype)],
    ids=["no scatter", "maximum", "integers"],
)
def test_a_primitive_whose_order_does_not_matter_runs(function):
    assert_same(ordered(foreign(function))(X), function(X))


def test_such_a_primitive_runs_under_any_transformation():
    sine = ordered(foreign(jnp.sin))
    specs = {"mesh": cpu_mesh(AxisType.Auto), "in_specs": P("x"), "out_specs": P("x")}
    assert_same(jax.jit(jax.hessian(lambda x: sine(x).sum()))(X), jnp.diag(-jnp.sin(X)))
    local = ordered(jax.shard_map(foreign(jnp.sin), **specs))
    assert_same(*map(np.asarray, (jax.jit(gradient(local))(X), jnp.sin(2 * X))))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f4")
    assert_same(jax.export.export(jax.jit(sine))(spec).call(X), jnp.sin(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.new_ref(x)[IDS],
        foreign(lambda x: x[IDS]),
        lambda x: (
            sparse.bcoo_extract(
                sparse.BCOO((X, IDS[:, None]), shape=(4,)), x, assume_unique=True
            ).data
        ),
    ],
    ids=["ref", "foreign", "bcoo_extract"],
)
def test_a_gradient_outside_that_cannot_be_reached_raises(function):
    assert_same(*(jax.jvp(jax.jit(f), [X], [X]) for f in (ordered(function), function)))
    with pytest.raises(ValueError, match=REFUSAL):
        gradient(ordered(function))(X)


def test_other_derivatives_that_cannot_be_reached_raise():
    with pytest.raises(ValueError, match=REFUSAL):
        jax.jvp(ordered(foreign(jnp.sin, lambda t, x: summed(t))), [X], [X])
    first = gradient(ordered(foreign(jnp.sin, lambda t, x: t * x[IDS])))
    assert_same(first(X), 2 * jnp.sin(X) * X[IDS])
    with pytest.raises(ValueError, match=REFUSAL):
        gradient(first)(X)


def with_vjp(value, **options):
    function = jax.custom_vjp(value)
    function.defvjp(lambda x: (value(x), x[IDS]), lambda rows, ct: (summed(ct * rows),), **options)
    return function


def with_jvp(value):
    function = jax.custom_jvp(value)
    function.defjvps(lambda t, _, x: t[IDS])
    return function


def through_a_vjp(x):
    function = jax.custom_jvp(lambda x: x * 1)
    function.defjvp(lambda xs, ts: jax.jvp(with_vjp(jnp.sin), xs, ts))
    return function(x)


CALLS = {
    "custom_gradient": lambda x: jax.custom_gradient(lambda x: (x, lambda ct: summed(ct)))(x),
    "linear_call": lambda x: linear_call(lambda _, x: x[IDS], lambda _, ct: summed(ct), (), x),
    "custom_vjp": lambda x: with_vjp(summed)(x),
    "optimize_remat": lambda x: with_vjp(summed, optimize_remat=True)(x),
    "optimize_remat in checkpoint": jax.checkpoint(
        lambda x: with_vjp(summed, optimize_remat=True)(x) ** 2
    ),
    "custom_jvp": lambda x: with_jvp(summed)(x),
    "custom_jvp of a function of JAX's": lambda x: with_jvp(jnp.sin)(x),
    "custom_vjp in a custom_jvp": through_a_vjp,
    "checkpoint": lambda x: jax.checkpoint(lambda x: summed(jnp.sin(x)[IDS]))(x),
}
if hasattr(xla_metadata, "xla_metadata_call"):
    CALLS["xla_metadata_call"] = xla_metadata.xla_metadata_call(lambda x: summed(x[IDS]), a="b")


@contextlib.contextmanager
def high_level_calls():
    names = jax.config.values.keys() & {"jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"}
    for name in names:
        jax.config.update(name, True)
    try:
        yield
    finally:
        for name in names:
            jax.config.update(name, False)


@pytest.mark.parametrize(
    "name, setting",
    [
        *((name, contextlib.nullcontext) for name in CALLS),
        *((name, high_level_calls) for name in ("custom_vjp", "custom_jvp", "checkpoint")),
    ],
)
def test_calls_are_entered(name, setting):
    def function(x):
        return CALLS[name](x)

    with setting():
        expected = jax.jit(gradient(function))(X)
        for form in ordered(function), gradient(ordered(function)), ordered(gradient(function)):
            assert lax_sums(form, X) == 0
        assert lax_sums(gradient(function), X) > 0
        assert_same(jax.jit(gradient(ordered(function)))(X), expected)


def test_a_high_level_custom_vjp_in_a_custom_jvp_raises():
    with high_level_calls(), pytest.raises(ValueError, match=REFUSAL):
        gradient(ordered(lambda x: through_a_vjp(x)))(X)


def test_a_gather_in_the_equation_of_a_custom_root():
    """From JAX 0.11 it cannot be rewritten."""

    def root(x):
        return lax.custom_root(lambda y: y - x[IDS], x, lambda _, y: y, lambda _, y: y)

    if jax.__version_info__ < (0, 11):
        assert lax_sums(gradient(ordered(root)), X) == 0
    else:
        with pytest.raises(ValueError, match=REFUSAL):
            gradient(ordered(root))(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[PAIRS].sum(1),
        lambda x: jax.ops.segment_sum(x[IDS], IDS, 4),
        lambda x: (x[IDS] * x[IDS[::-1]]).sum(1),
    ],
    ids=["bags", "segments", "dot products"],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_fused_sum_gets_the_option(function, deterministic):
    table, wrapped = jnp.ones((4, 3)), accelerate(function, deterministic=deterministic)
    assert ops(wrapped, table) == ["gather_reduce"]
    for form in wrapped, gradient(wrapped):
        equations = used_equations(form, table)
        sums = [eqn for eqn in equations if eqn.primitive.name in ("gather_sum", "gather_dot")]
        assert {eqn.params["deterministic"] for eqn in sums} == {deterministic or None}


def test_a_false_promise_of_unique_indices_leaves_no_atomics():
    function = ordered(lambda x: x.at[IDS].add(x, unique_indices=True))
    assert lax_sums(function, X) == 0 and function(X).tolist() == [3, 6, 3, 8]
    assert ordered(lambda x: x.at[IDS].set(x, unique_indices=True))(X).tolist() == [2, 4, 3, 3]


def test_indices_that_are_unique_stay_with_lax():
    assert ops(ordered(lambda x: x.at[::2].add(1).at[1::2].set(0)), X) == [None, None]
    assert ops(ordered(lambda x: x.at[IDS[:2]].multiply(2, unique_indices=True)), X) == [None]


def test_the_derivatives_of_an_overwrite():
    def function(x, rows, ids):
        return jax.vmap(lambda x, ids: x.at[ids].set(rows), (1, 0))(x, ids)

    x, ids = jnp.arange(24.0).reshape(4, 2, 3), np.int32([[1, 9, 0], [3, 2, -4]])
    assert_same_with_derivatives(function, x, x[:3, 0], ids, deterministic=True)
    last_wins = jax.jacrev(ordered(lambda rows: X.at[IDS].set(rows)))(X)
    assert last_wins.tolist() == [[0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]]
