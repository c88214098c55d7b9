"""accelerate reaches into control flow and custom derivatives, and keeps what is around a site."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export, lax
from jax.experimental import checkify
from jax.experimental import pallas as pl
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType

from comparison import assert_same, assert_same_with_derivatives, lax_sums, ops, primitives, some
from jaxops import accelerate, explain
from jaxops._accelerate import choice
from meshes import collectives, cpu_mesh, place
from targets import jaxops_equations

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, IDS = jnp.arange(24.0).reshape(8, 3) / 8, np.int32([3, 0, 3, 9, 1, 1, -1, 2])


def layer(x, ids):
    return jax.ops.segment_sum(jnp.tanh(x[ids]), ids[::-1], len(x))


@jax.custom_jvp
def doubled_tangent(x, ids):
    return x * 1


doubled_tangent.defjvp(lambda p, t: (doubled_tangent(*p), 2 * t[0][p[1]]))


@jax.custom_vjp
def scattered_cotangent(x, ids):
    return x[ids]


scattered_cotangent.defvjp(
    lambda x, ids: (x[ids], ids), lambda ids, ct: (3 * jnp.zeros_like(ct).at[ids].add(ct), None)
)

AROUND = {
    "jit": jax.jit(layer),
    "scan": lambda x, ids: lax.scan(lambda x, _: (layer(x, ids), None), x, length=2)[0],
    "cond": lambda x, ids: lax.cond(ids[0] > 0, layer, lambda x, ids: x[ids], x, ids),
    "remat": jax.checkpoint(layer),
    "custom_jvp": lambda x, ids: doubled_tangent(layer(x, ids), ids),
}


@pytest.mark.parametrize("name", AROUND)
def test_sites_inside(name):
    assert primitives(accelerate(AROUND[name]), X, IDS) == {"gather", "scatter_add"}
    if name in some(AROUND, 2):
        assert_same_with_derivatives(AROUND[name], X, IDS, deterministic=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: lax.while_loop(lambda x: x.sum() > 3, lambda x: layer(x, ids) / 2, x),
        lambda x, ids: lax.custom_linear_solve(
            lambda v: v[ids], x, lambda _, v: jnp.zeros_like(v).at[ids].add(v)
        ),
    ],
    ids=["while", "custom_linear_solve"],
)
def test_sites_inside_what_has_no_gradient(function):
    assert lax_sums(function, X, IDS) > 0 == lax_sums(accelerate(function), X, IDS)
    assert_same(accelerate(function)(X, IDS), function(X, IDS))


def test_the_rules_of_a_custom_vjp_are_kept_and_rewritten():
    def loss(x, ids):
        return (scattered_cotangent(x, ids) ** 2).sum()

    for gradient in jax.grad(accelerate(loss)), accelerate(jax.grad(loss)):
        assert lax_sums(gradient, X, IDS) == 0
        assert_same(gradient(X, IDS), jax.grad(loss)(X, IDS))


def test_effects_keep_their_order():
    seen, counter = [], jax.new_ref(jnp.zeros(3))

    def function(x, total):
        jax.debug.callback(lambda rows: seen.append(rows.shape), x[IDS], ordered=True)
        jax.debug.callback(lambda: seen.append("last"), ordered=True)
        total[...] += x[IDS[:2]].sum(0)
        counter[...] += 1

    total = jax.new_ref(jnp.zeros(3))
    assert accelerate(function)(X, total) is None
    jax.effects_barrier()
    assert seen == [(8, 3), "last"] and counter[...].tolist() == [1, 1, 1]
    np.testing.assert_array_equal(total[...], X[3] + X[0])


def test_checks_are_kept():
    def function(x, ids):
        checkify.check((ids < 8).all(), "an id is too large")
        return layer(x, ids)

    assert "too large" in checkify.checkify(accelerate(function))(X, IDS)[0].get()


def test_names_in_profiles_are_kept():
    def function(x, ids):
        with jax.named_scope("encoder"):
            return jnp.take(x, ids, axis=0)

    text = jax.jit(accelerate(function)).lower(X, IDS).compile().as_text()
    assert "encoder/jit(_take)/jit(jaxops.gather)" in text


def test_xla_metadata_stays_with_its_own_site():
    def function(x, ids):
        first = x[ids]
        with set_xla_metadata(site="second"):
            return first, x[ids]

    equations = jaxops_equations(jax.make_jaxpr(accelerate(function))(X, IDS).jaxpr)
    assert [bool(eqn.ctx.xla_metadata) for eqn in equations] == [False, True]


def bags_loss(x, ids):
    return jnp.tanh(x.at[ids.reshape(-1, 2)].get().sum(1)).sum()


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(check_vma):
    def function(x, ids):
        def local(x, ids):
            return lax.psum(layer(x, ids) * bags_loss(x, ids), "x")

        specs = {"in_specs": (P(), P("x")), "out_specs": P(), "check_vma": check_vma}
        return jax.shard_map(local, mesh=mesh, **specs)(x, ids)

    mesh = cpu_mesh(AxisType.Auto)
    args = place(mesh, [X, IDS], [P(), P("x")])
    assert ops(function, *args) == ["gather", "scatter_add", "gather_reduce"]
    assert_same_with_derivatives(function, *args, deterministic=True)


def test_a_gradient_through_a_shard_map_that_leaves_an_axis_explicit():
    def local(x, ids):
        return jax.ops.segment_sum(jnp.tanh(x[ids]), ids, len(x))

    def loss(x, ids):
        specs = {"in_specs": (P(), P("x")), "out_specs": P("x"), "axis_names": {"x"}}
        return (jax.shard_map(local, **specs)(x, ids) ** 2).sum()

    mesh = cpu_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        args = place(mesh, [X, IDS], [P(), P("x")])
        assert_same(*(jax.jit(jax.grad(f))(*args) for f in (accelerate(loss), loss)))


def test_a_gradient_outside_a_vmap_over_an_explicit_axis():
    def gradient(function):
        return jax.jit(jax.grad(lambda *args: (jax.vmap(function)(*args) ** 2).sum()))(*args)

    def bag(x, ids):
        return x[ids].sum(0)

    mesh = cpu_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        args = place(mesh, [jnp.stack([X, -X] * 2), np.stack([IDS] * 4)], [P("x")] * 2)
        assert_same(gradient(accelerate(bag)), gradient(bag))


def test_a_product_over_edges_that_is_left_unreduced():
    def product(x, ids):
        rows = x.at[ids].get(out_sharding=P("x"))
        return jnp.einsum("ed,ec->dc", rows, 2 * rows, out_sharding=P(unreduced={"x"}))

    def summed(function):
        return jax.jit(jax.value_and_grad(lambda *a: jax.reshard(function(*a), P()).sum()))(*args)

    mesh = cpu_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        args = place(mesh, [X[:4], IDS], [P(), P("x")])
        assert_same(summed(accelerate(product)), summed(product))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_data_parallel_gradients_keep_their_shardings_and_gather_nothing(kind):
    def loss(x, ids):
        sharding = P("x") if kind == AxisType.Explicit else None
        return jnp.tanh(x.at[ids].get(out_sharding=sharding)).sum()

    mesh = cpu_mesh(kind)
    with jax.set_mesh(mesh):
        args = place(mesh, [X, IDS], [P(), P("x")])
        for gradient in (
            jax.jit(accelerate(jax.grad(loss), deterministic=True)),
            jax.jit(jax.grad(accelerate(loss, deterministic=True))),
        ):
            assert lax_sums(gradient, *args) == 0
            assert_same(gradient(*args), jax.grad(loss)(*args))
            assert {name for name, _ in collectives(gradient, *args)} == {"all-reduce"}


def test_export_with_symbolic_shapes():
    def function(x, ids):
        return layer(x, ids), x[ids].sum(0), jax.ops.segment_max(x[ids], ids, len(x))

    def sized(x, ids):
        return jax.tree.map(jnp.sum, function(x, ids))

    [n] = export.symbolic_shape("n")
    specs = jax.ShapeDtypeStruct((8, 3), "f4"), jax.ShapeDtypeStruct((n,), "i4")
    exported = export.export(jax.jit(accelerate(sized)))(*specs)
    assert_same(exported.call(X, IDS), sized(X, IDS))


def test_a_kernels_body_is_left_alone():
    def kernel(x, out):
        out[...] = x[...][jnp.arange(8) // 2]

    function = pl.pallas_call(kernel, X, interpret=True)
    [site] = explain(function, X)
    assert site.op is None and "pallas_call" in site.reason
    assert_same(accelerate(function)(X), function(X))


def test_a_scatter_in_the_solver_of_a_custom_root_is_found():
    """From JAX 0.11 it cannot be rewritten, so a fixed order must raise."""

    def function(x):
        return lax.custom_root(lambda y: y - x, x, lambda _, y: y.at[IDS].add(y), lambda _, y: y)

    [site] = explain(function, X)
    assert site.pattern == "scatter-add"
    if site.op is None:
        with pytest.raises(ValueError, match="does not enter"):
            accelerate(function, deterministic=True)(X)


def test_a_repeated_call_is_rewritten_once():
    function = jax.jit(layer)
    for _ in range(30):  # Opened up, this would have a billion sites.
        function = jax.jit(lambda x, ids, inner=function: inner(inner(x, ids), ids))
    assert ops(function, X, IDS) == ["gather", "scatter_add"]


def test_a_chain_of_sites_that_cannot_fuse_takes_few_passes(monkeypatch):
    def function(x):
        rows = [(x[IDS] + k) ** 2 @ x[:3] for k in range(20)]
        return rows[0], [jax.ops.segment_sum(a + b, IDS, 3) for a, b in itertools.pairwise(rows)]

    passes, needed = [], choice.needed
    monkeypatch.setattr(choice, "needed", lambda *args: passes.append(1) or needed(*args))
    assert len(ops(function, X)) == 39 and len(passes) < 5


def test_equal_sites_share_one_call():
    def function(x, ids):
        for _ in range(5):
            x = jnp.tanh(x[ids])
        return x

    jaxpr = jax.make_jaxpr(accelerate(function))(X, IDS).jaxpr
    equations = list(jaxops_equations(jaxpr))
    assert (len(equations), len(set(map(id, equations)))) == (5, 1)


def test_accelerating_twice_can_only_tighten_the_order():
    for inner, outer in (False, True), (True, False):
        twice = accelerate(accelerate(layer, deterministic=inner), deterministic=outer)
        equations = list(jaxops_equations(jax.make_jaxpr(twice)(X, IDS).jaxpr))
        assert [eqn.params["deterministic"] for eqn in equations] == [True, True]
        assert ops(twice, X, IDS) == ["gather", "scatter_add"]
