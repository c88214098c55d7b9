"""Every op on eight virtual CPU devices, and lowered for a mesh of CUDA devices."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jaxops
from cases import (
    CASES,
    DISTINCT,
    DISTINCT_KERNEL_CASES,
    ON_CPU,
    OPS,
    RULE_CASES,
    THOROUGH,
    assert_close,
    on_routes,
    over,
    pairs_of,
    problem,
    thorough,
    value_and_vjp,
)
from meshes import collectives_in, cpu_mesh, float_scatter_adds, place

pytestmark = pytest.mark.usefixtures("quick_compiler")
SHAPE = (4, 2)
SPEC = P("x", "y")
CPU_KERNEL_CASES = on_routes("llvm", ops=DISTINCT) * ON_CPU
# A GPU's kernels run on these devices too, but slowly, in their interpreter.
ON_A_MESH = CASES if THOROUGH else OPS + CPU_KERNEL_CASES


def specs(case, args, spec=SPEC):
    """For `value_and_vjp`: those of its arguments, and those of its results."""
    operands = [P() if i in case.whole else spec for i in range(len(args) - 1)]
    gradients = tuple(s for s, x in zip(operands, args[1:]) if x.dtype.kind in "fc")
    result = P() if case.whole_result else spec
    return (result, *operands), (result, gradients)


def is_local(case):
    """Whether a shard of the result needs only that shard of the operands."""
    return not case.whole_result and jaxops.segment_reduce_p not in case.primitives


def check_whole_mesh(case, rng, mesh):
    args, expected = problem(case, rng, SHAPE)
    in_specs = specs(case, args)[0]
    placed = place(mesh, args, in_specs)
    with jax.set_mesh(mesh):
        function = jax.jit(value_and_vjp(case)).lower(*placed).compile()
        value, gradients = function(*placed)
        assert_close((value, gradients), expected)
        for leaf in jax.tree.leaves(value):
            assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, in_specs[0]), leaf.ndim)
        # A local op needs a collective only for the gradient of an operand that all devices hold.
        shared = any(args[1 + i].dtype.kind in "fc" for i in case.whole)
        kinds = {kind for kind, _ in collectives_in(function)}
        assert kinds == ({"all-reduce"} if shared or not is_local(case) else set())
    return placed, gradients


@over(on_routes("xla", "auto") if THOROUGH else DISTINCT)
def test_automatic_sharding(case, rng):
    check_whole_mesh(case, rng, cpu_mesh(AxisType.Auto))


@over([case for case in CPU_KERNEL_CASES if case.cpu_kernel_splits])
def test_automatic_sharding_of_a_cpu_kernel(case, rng):
    mesh = cpu_mesh(AxisType.Auto)
    if case.primitives[0] not in (jaxops.scatter_add_p, jaxops.segment_reduce_p):
        check_whole_mesh(case, rng, mesh)
    else:  # The gradient is a gather, whose kernel the compiler cannot split.
        args = case.operands(rng, SHAPE)
        placed = place(mesh, args, specs(case, (None, *args))[0][1:])
        assert_close(jax.jit(case)(*placed), case.expected(*args))


@over(ON_A_MESH)
def test_explicit_sharding(case, rng):
    placed, gradients = check_whole_mesh(case, rng, cpu_mesh(AxisType.Explicit))
    live = [x for x in placed[1:] if x.dtype.kind in "fc"]
    assert list(map(jax.typeof, gradients)) == list(map(jax.typeof, live))


@over(RULE_CASES)
def test_vmap_over_an_explicit_axis_and_eager_calls(case, rng):
    mesh = cpu_mesh(AxisType.Explicit)
    args = case.operands(rng, SHAPE)
    placed = place(mesh, args, specs(case, (None, *args))[0][1:])
    axes = [None if i in case.whole else 0 for i in range(len(args))]
    assert_close(case(*placed), case.expected(*args))
    members = [
        case.expected(*(x if axis is None else x[k] for x, axis in zip(args, axes)))
        for k in range(SHAPE[0])
    ]
    with jax.set_mesh(mesh):
        result = jax.jit(jax.vmap(case, axes))(*placed)
    assert_close(result, jax.tree.map(lambda *xs: np.stack(xs), *members))
    kept = ("x", None if case.whole_result else "y")
    assert all(leaf.sharding.spec.partitions[:2] == kept for leaf in jax.tree.leaves(result))


@over([case for case in RULE_CASES + CPU_KERNEL_CASES if not is_local(case)])
def test_shard_map_of_a_reduction(case, rng):
    """Each shard has a problem of its own."""
    problems = [problem(case, rng, (3,)) for _ in range(2)]
    args, expected = jax.tree.map(lambda *xs: np.concatenate(xs), *problems)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    mapped = jax.shard_map(value_and_vjp(case), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.jit(mapped)(*place(mesh, args, [P("x")] * len(args))), expected)


@over(list(filter(is_local, CASES if THOROUGH else DISTINCT + CPU_KERNEL_CASES)))
def test_shard_map(case, rng):
    args, expected = problem(case, rng, SHAPE)
    mesh = cpu_mesh(AxisType.Auto)
    in_specs, out_specs = specs(case, args)
    mapped = functools.partial(jax.shard_map, value_and_vjp(case), mesh=mesh, in_specs=in_specs)
    placed = place(mesh, args, in_specs)
    assert_close(jax.jit(mapped(out_specs=out_specs))(*placed), expected)
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(mapped(out_specs=(P("x"), out_specs[1])), *placed)


@over(DISTINCT_KERNEL_CASES + [case for case in CPU_KERNEL_CASES if not case.cpu_kernel_splits])
def test_a_kernel_is_refused_under_automatic_sharding(case, rng):
    args = case.operands(rng, SHAPE)
    placed = place(cpu_mesh(AxisType.Auto), args, specs(case, (None, *args))[0][1:])
    with pytest.raises(ValueError, match="cannot split a kernel across devices"):
        jax.jit(case)(*placed)


def in_shard_map(case, args, **mesh):
    """`value_and_vjp` on each shard. The results of a reduction are added up."""
    in_specs, out_specs = specs(case, args)
    total = functools.partial(jax.lax.psum, axis_name=("x", "y"))
    if case.whole_result:
        op = case.function
        case = dataclasses.replace(case, function=lambda *xs, **route: total(op(*xs, **route)))
    return jax.shard_map(value_and_vjp(case), in_specs=in_specs, out_specs=out_specs, **mesh)


@over(
    DISTINCT_KERNEL_CASES
    + [case for case in DISTINCT if case.auto_takes_kernel and (THOROUGH or case.whole_result)]
)
@pytest.mark.parametrize("manual", [False, *thorough(True)])
def test_kernels_lower_for_each_shard_of_a_cuda_mesh(case, rng, manual):
    args = case.operands(rng, (8, 4))
    args = jax.eval_shape(case, *args), *args
    mesh = AbstractMesh((4, 2), ("x", "y"), (AxisType.Explicit,) * 2)
    function = in_shard_map(case, args, mesh=mesh) if manual else value_and_vjp(case)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(args, specs(case, args)[0])
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    assert "@mosaic_gpu" in text
    assert "manual_computation" in text
    assert "all_gather" not in text
    assert not float_scatter_adds(text)


@over(DISTINCT_KERNEL_CASES if THOROUGH else DISTINCT_KERNEL_CASES[::3])
@pytest.mark.parametrize("manual", [True, *thorough(False)])
def test_a_mesh_of_one_default_device(case, rng, manual):
    args, expected = problem(case, rng, SHAPE)
    mesh = jax.make_mesh((1, 1), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices()[:1])
    function = in_shard_map(case, args) if manual else value_and_vjp(case)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(function)(*place(mesh, args, specs(case, args)[0])), expected)


@pytest.mark.parametrize("kinds", [(AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)])
def test_operands_with_different_shardings_broadcast(rng, kinds):
    mesh = jax.make_mesh((4, 2), ("x", "y"), kinds, devices=jax.devices("cpu"))
    r, t = rng.normal(size=(8, 1)).astype("f4"), rng.normal(size=6).astype("f4")
    loss = jax.value_and_grad(lambda r, t: jaxops.polar(r, t).imag.sum(), (0, 1))
    with jax.set_mesh(mesh):
        value, gradients = jax.jit(loss)(*place(mesh, (r, t), (P("x"), P("y"))))
    r, t = r.astype("f8"), t.astype("f8")
    expected = (r * np.sin(t)).sum(), (np.full((8, 1), np.sin(t).sum()), r.sum() * np.cos(t))
    assert_close((value, gradients), expected)


LAYOUTS = {
    "indices": (P(), P("x"), P("x")),
    "indices-and-columns": (P(None, "y"), P("x"), P("x", "y")),
    "columns": (P(None, "y"), P(), P(None, "y")),
    "rows": (P("x"), P(), P()),
    "rows-and-indices": (P("x"), P("y"), P("y")),
    "rows-and-indices-on-one-axis": (P("x"), P("x"), P("x")),
    "rows-on-both-axes": (P(("x", "y")), P("x"), P("x")),
    "columns-and-indices-on-one-axis": (P(None, "x"), P("x"), P("x")),
    "result-alone": (P(), P(), P("x")),
}


@pytest.mark.parametrize(
    "layout, setting",
    pairs_of(LAYOUTS, [*itertools.product([AxisType.Explicit, AxisType.Auto], [16, 128])], 3),
    ids=str,
)
def test_gather_moves_no_more_data_than_take(rng, layout, setting):
    layout, (kind, size) = LAYOUTS[layout], setting
    count = 2048 // size
    x, ct = (rng.normal(size=(rows, 16)).astype("f4") for rows in (size, count))
    indices = rng.integers(-size, size + 4, count).astype("i4")
    padded, gradient = np.pad(x, [(0, 4), (0, 0)]), np.zeros((size + 4, 16))
    np.add.at(gradient, np.where(indices < 0, indices + size, indices), ct)
    expected = padded[np.where(indices < 0, indices + size, indices)], gradient[:size]

    mesh = cpu_mesh(kind)
    out = {"out_sharding": layout[2]} if kind == AxisType.Explicit else {}
    forms = (
        lambda x, i: jaxops.gather(x, i, fill_value=0, **out),
        lambda x, i: x.at[i].get(mode="fill", fill_value=0, **out),
    )
    placed = place(mesh, (x, indices, ct), layout)

    def forward(form, x, i, _):
        return form(x, i)

    def backward(form, x, i, ct):
        return jax.vjp(lambda x: form(x, i), x)[1](ct)[0]

    with jax.set_mesh(mesh):
        for direction, spec, answer in zip((forward, backward), layout[::-2], expected):
            ours, take = (
                jax.jit(functools.partial(direction, f), out_shardings=spec)
                .lower(*placed)
                .compile()
                for f in forms
            )
            assert_close(ours(*placed), answer)
            moved = [sum(n for _, n in collectives_in(f)) for f in (ours, take)]
            assert moved[0] <= moved[1]


def test_halves_are_rounded_once_after_the_sum_over_devices(route):
    """Each of the four partial sums, 257, would round to 256."""
    mesh = cpu_mesh(AxisType.Explicit)
    ct = np.tile(np.array([256, 1], jnp.bfloat16), 4)
    ct[-2] = 0
    x, indices, ct = place(
        mesh, (np.zeros(2, jnp.bfloat16), np.zeros(8, "i4"), ct), (P(), P("x"), P("x"))
    )
    with jax.set_mesh(mesh):
        _, vjp = jax.vjp(lambda x: jaxops.gather(x, indices, implementation=route), x)
        np.testing.assert_array_equal(np.asarray(vjp(ct)[0], "f4"), [772, 0])


def test_an_ambiguous_gather_asks_for_out_sharding():
    mesh = cpu_mesh(AxisType.Explicit)
    x, indices = place(mesh, (np.zeros((8, 2), "f4"), np.zeros(4, "i4")), (P("x"), P()))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="gather: pass out_sharding"):
        jaxops.gather(x, indices)


def test_exp_count_runs_across_shards(route):
    mesh = cpu_mesh(AxisType.Explicit)
    x, dst = place(mesh, (np.zeros(SHAPE, "f4"), np.full(SHAPE, 7, "f4")), (SPEC, P()))
    used = (np.arange(8) < 5).reshape(SHAPE)
    with jax.set_mesh(mesh):
        assert_close(jaxops.exp(x, count=5, implementation=route), 1.0 * used)
        value, vjp = jax.vjp(lambda x: jaxops.exp(x, count=5, dst=dst, implementation=route), x)
        assert_close((value, vjp(value)), (np.where(used, 1, 7), 1.0 * used))


def test_gradient_of_a_reduced_table(route):
    mesh = cpu_mesh(AxisType.Explicit)
    x, indices = place(mesh, (np.ones((4, 2), "f4"), np.int32([1, 0, 3, 1])), (P(), P("x")))

    def loss(x):
        table = jax.sharding.reshard(x, P(reduced={"x"}))
        return jaxops.gather(table, indices, out_sharding=P("x"), implementation=route).sum()

    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.grad(loss))(x), np.repeat([[1], [2], [0], [1]], 2, axis=1))


def test_per_example_gradients_of_a_numpy_parameter(rng):
    mesh = cpu_mesh(AxisType.Explicit)
    r, t = np.ones(2, "f4"), rng.normal(size=SHAPE).astype("f4")
    gradients = jax.vmap(jax.grad(lambda r, t: jaxops.polar(r, t).real.sum()), (None, 0))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(gradients)(r, *place(mesh, [t], [P("x")])), np.cos(t.astype("f8")))
