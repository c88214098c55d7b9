"""The indexing ops on several devices: each shard sums in a fixed order, and little data moves."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export, lax
from jax.experimental import serialize_executable
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

import jaxops
from cases import assert_close, expected_gradient, pairs_of, thorough
from jaxops._core import lowering
from jaxops._core.primitive import of_operands
from jaxops._core.target import Target, sharing_devices
from jaxops._ops.indexing.routes import sums
from jaxops._sums import choice, in_lax, on_gpu, products
from jaxops._sums.in_steps import Blocks, Gathered
from meshes import collectives_in, cpu_mesh, float_scatter_adds, place
from processes import run_python
from targets import GPUS

pytestmark = pytest.mark.usefixtures("quick_compiler")
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BY_SHARD = "CustomSPMDPartitioning"
WIDTH = 8


class Op(NamedTuple):
    """An op, its plain JAX line and its NumPy oracle. Each takes the table's size first.

    `kinds` has a letter for each operand and for the result: "t" for a table and "r" for rows, or
    else "i" for indices, "b" for bags of them and "w" for weights, which all share a sharding.
    """

    kinds: str
    ours: Callable
    plain: Callable
    oracle: Callable


def hot(ids, size):
    """A row of zeros and a one for each id. Padding has no one."""
    return ids[..., None] == np.arange(size)


def maxima(size, rows, ids, empty):
    found = np.where(hot(ids, size)[..., None], rows[:, None], -np.inf).max(0)
    return np.where(found == -np.inf, empty, found)


def softmax(size, rows, ids):
    totals = hot(ids, size) @ (hot(ids, size).T @ np.exp(rows))
    return np.exp(rows) / np.where(totals == 0, np.inf, totals)


def take(table, indices, out_sharding=None):
    return table.at[indices].get(mode="fill", fill_value=0, out_sharding=out_sharding)


def plain_sum(size, rows, ids, out_sharding=None):
    return jnp.zeros((size, WIDTH), rows.dtype).at[ids].add(rows, out_sharding=out_sharding)


def counts(size, ids):
    return jnp.zeros(size, int).at[ids].add(1)[:, None]


def plain_softmax(size, rows, ids):
    terms = jnp.exp(rows - lax.stop_gradient(jax.ops.segment_max(rows, ids, size))[ids])
    return terms / plain_sum(size, terms, ids)[ids]


OPS = {
    "gather": Op(
        "tir",
        lambda n, t, i, **kw: jaxops.gather(t, i, fill_value=0, **kw),
        lambda n, t, i: take(t, i),
        lambda n, t, i: hot(i, n) @ t,
    ),
    "take_along_axis": Op(
        "rbb",
        lambda n, r, b, **kw: jaxops.take_along_axis(r, b % WIDTH, **kw),
        lambda n, r, b: jnp.take_along_axis(r, b % WIDTH, -1),
        lambda n, r, b: np.take_along_axis(r, b % WIDTH, -1),
    ),
    "scatter_add": Op(
        "tirt",
        lambda n, t, i, r, **kw: jaxops.scatter_add(t, i, r, mode="clip", **kw),
        lambda n, t, i, r: t.at[i].add(r, mode="clip"),
        lambda n, t, i, r: t + hot(i.clip(0, n - 1), n).T @ r,
    ),
    "segment_mean": Op(
        "rit",
        lambda n, r, i, **kw: jaxops.segment_mean(r, i, n, **kw),
        lambda n, r, i: plain_sum(n, r, i) / counts(n, i).clip(1),
        lambda n, r, i: hot(i, n).T @ r / hot(i, n).sum(0).clip(1)[:, None],
    ),
    "segment_min": Op(
        "rit",
        lambda n, r, i, **kw: jaxops.segment_min(r, i, n, fill_value=0, **kw),
        lambda n, r, i: jnp.where(counts(n, i), jax.ops.segment_min(r, i, n), 0),
        lambda n, r, i: -maxima(n, -r, i, 0),
    ),
    "segment_softmax": Op(
        "rir", lambda n, r, i, **kw: jaxops.segment_softmax(r, i, n, **kw), plain_softmax, softmax
    ),
    "bags": Op(
        "tbr",
        lambda n, t, b, **kw: jaxops.gather_reduce(t, b, **kw),
        lambda n, t, b: take(t, b).sum(1),
        lambda n, t, b: hot(b, n).sum(1) @ t,
    ),
    "messages": Op(
        "tiwit",
        lambda n, t, i, w, j, **kw: jaxops.gather_reduce(
            t, i, weights=w, segment_ids=j, num_segments=n, **kw
        ),
        lambda n, t, i, w, j: plain_sum(n, w[:, None] * take(t, i), j),
        lambda n, t, i, w, j: (hot(j, n).T * w) @ hot(i, n) @ t,
    ),
    "largest-messages": Op(
        "tiit",
        lambda n, t, i, j, **kw: jaxops.gather_reduce(
            t, i, reduce="max", segment_ids=j, num_segments=n, **kw
        ),
        lambda n, t, i, j: jnp.where(counts(n, j), jax.ops.segment_max(take(t, i), j, n), 0),
        lambda n, t, i, j: maxima(n, hot(i, n) @ t, np.where(i < n, j, n), 0),
    ),
}

# The shardings of the tables, of the indices and of the rows.
DATA_PARALLEL = P(), P(("x", "y")), P(("x", "y"))
TENSOR_PARALLEL = P(None, "y"), P("x"), P("x", "y")
LAYOUTS = {
    "data-parallel": DATA_PARALLEL,
    "tensor-parallel": TENSOR_PARALLEL,
    "rows-and-indices": (P("y"), P("x"), P("x")),
    "fully-sharded-rows": (P(("x", "y")), P("x"), P("x")),
    "fully-sharded-columns": (P(None, "x"), P("x"), P("x")),
}


def specs(op, layout):
    return [layout[{"t": 0, "r": 2}.get(kind, 1)] for kind in op.kinds]


def arrays(op, size, count):
    """The operands, and then a cotangent. A few indices are past the end of the table."""
    rng = np.random.default_rng(0)
    shapes = {"t": (size, WIDTH), "r": (count, WIDTH), "i": count, "b": (count, 3), "w": count}
    return [
        rng.integers(0, size + 2, shapes[kind], np.int32)
        if kind in "ib" and k < len(op.kinds) - 1
        else rng.normal(size=shapes[kind]).astype("f4")
        for k, kind in enumerate(op.kinds)
    ]


def with_gradients(function):
    """From the operands and a cotangent to the value, and the gradients of the float operands."""

    def run(*args):
        value, vjp = jax.vjp(function, *args[:-1])
        return value, [g for g in vjp(args[-1]) if g.dtype != jax.dtypes.float0]

    return run


def answer(op, size, *args):
    """What `with_gradients` should give."""
    *args, cotangent = args
    live = [k for k, x in enumerate(args) if x.dtype.kind == "f"]
    oracle = of_operands(functools.partial(op.oracle, size), args, live)
    floats = [args[k].astype("f8") for k in live]
    return oracle(*floats), expected_gradient(oracle, floats, cotangent)


@functools.cache
def expected(name, size, count):
    return answer(OPS[name], size, *arrays(OPS[name], size, count))


def compiled(op, function, mesh, layout, args):
    """The value and the gradients, each with the sharding of its kind."""
    own = specs(op, layout)
    results = own[-1], [spec for spec, x in zip(own, args[:-1]) if x.dtype.kind == "f"]
    with jax.set_mesh(mesh):
        return jax.jit(with_gradients(function), out_shardings=results).lower(*args).compile()


def traffic(program):
    return sum(size for _, size in collectives_in(program))


def run_and_check(name, mesh, layout, size=16, count=32, wrap=lambda f: f, **options):
    op = OPS[name]
    args = place(mesh, arrays(op, size, count), specs(op, layout))
    program = compiled(op, wrap(functools.partial(op.ours, size, **options)), mesh, layout, args)
    assert_close(program(*args), expected(name, size, count))
    return program, args


@pytest.mark.parametrize("name, layout", pairs_of(OPS, LAYOUTS, 3))
def test_no_more_data_moves_than_for_the_plain_line(name, layout):
    op, mesh, layout = OPS[name], cpu_mesh(AUTO), LAYOUTS[layout]
    # With a sharded table and few messages, the plain line gains by storing and sending their rows.
    few = "x" in jax.tree.leaves(tuple(layout[0])) and "messages" not in name
    size, count = (64, 16) if few else (8, 96)
    ours, args = run_and_check(name, mesh, layout, size, count)
    plain = compiled(op, functools.partial(op.plain, size), mesh, layout, args)
    kinds = {kind for kind, _ in collectives_in(ours)}
    if layout in (DATA_PARALLEL, TENSOR_PARALLEL):
        assert kinds <= {"all-reduce"}
    # Where the indices are gathered, the value and the gradient may each gather them.
    assert traffic(ours) <= traffic(plain) + 4 * count * ("all-gather" in kinds)


@pytest.mark.parametrize(
    "name, layout", pairs_of(OPS, ["rows-and-indices", "fully-sharded-rows", "tensor-parallel"])
)
def test_explicit_axes(name, layout):
    out_sharding = specs(OPS[name], LAYOUTS[layout])[-1]
    run_and_check(name, cpu_mesh(EXPLICIT), LAYOUTS[layout], out_sharding=out_sharding)


@pytest.fixture
def pretend(monkeypatch):
    """Makes programs for the CPU take the routes of another target."""

    def use(target):
        def target_of(ctx, *_):
            return dataclasses.replace(target, partitioned=sharing_devices(ctx) > 1)

        monkeypatch.setattr(lowering, "target_of", target_of)
        monkeypatch.setattr(lowering, "can_call_back", lambda ctx, _: target.platform != "tpu")
        jax.clear_caches()

    yield use
    jax.clear_caches()


def by_columns(function, op):
    """In a `shard_map` that is manual over the columns' axis alone."""
    *operands, result = specs(op, (P(None, "y"), P(), P(None, "y")))
    return jax.shard_map(function, in_specs=tuple(operands), out_specs=result, axis_names={"y"})


def with_auto_axes(function, op):
    return jax.sharding.auto_axes(function, out_sharding=specs(op, TENSOR_PARALLEL)[-1])


SETTINGS = {
    "automatic": ((AUTO, AUTO), lambda function, op: function),
    "mixed": ((EXPLICIT, AUTO), lambda function, op: function),
    "partly-manual": ((AUTO, AUTO), by_columns),
    "auto-axes": ((EXPLICIT, EXPLICIT), with_auto_axes),
}


@pytest.fixture
def ran(monkeypatch):
    """``ran(change)`` lists each problem with its method, and runs ``change(method)``."""

    def record(change=lambda method: method):
        found = []

        @dataclasses.dataclass(frozen=True)
        class Recorded:
            method: object

            def run(self, target, problem, operands):
                found.append((problem, self.method))
                return change(self.method).run(target, problem, operands)

        monkeypatch.setattr(sums, "choose", lambda *args: Recorded(choice.choose(*args)))
        jax.clear_caches()
        return found

    yield record
    jax.clear_caches()


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "name, route",
    [("gather", "auto"), ("messages", "llvm"), *thorough(("messages", "auto"), ("gather", "llvm"))],
)
def test_each_shard_takes_the_route_of_one_device(name, setting, route, pretend, ran):
    if route == "auto":
        pretend(GPUS["rocm"])  # It has no kernels, so it sums in lax ops.
    (kinds, wrap), found = SETTINGS[setting], ran()
    wrap = functools.partial(wrap, op=OPS[name])
    options = {"implementation": route} if name == "messages" else {}
    program, _ = run_and_check(name, cpu_mesh(*kinds), TENSOR_PARALLEL, wrap=wrap, **options)
    assert {problem.extents.count for problem, _ in found} == {32 // 4}
    assert ("jaxops_cpu_kernel" in program.as_text()) == ((name, route) == ("messages", "llvm"))
    assert {kind for kind, _ in collectives_in(program)} == {"all-reduce"}


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_shard_runs_the_kernel_where_one_device_would(pretend, ran, deterministic):
    """The kernels' interpreter cannot run there, so this only records the launch."""
    pretend(GPUS["cuda"])
    found = ran(lambda method: in_lax.Empty())
    op = OPS["gather"]
    args = place(cpu_mesh(AUTO), arrays(op, 16, 32), specs(op, TENSOR_PARALLEL))
    function = with_gradients(functools.partial(op.ours, 16, deterministic=deterministic))
    lowered = jax.jit(function).lower(*args)
    lowered.compile()
    assert (BY_SHARD in lowered.as_text()) == deterministic
    launched = [(*x.edges, *x.row) for x, method in found if isinstance(method, on_gpu.IntegerSums)]
    assert launched == [(32 // 4, WIDTH // 2)] * deterministic


@pytest.mark.parametrize(
    "name, setting", pairs_of(["gather", "segment_softmax", "messages"], SETTINGS)
)
def test_an_export_for_cuda_keeps_a_fixed_order(name, setting):
    op, (kinds, wrap) = OPS[name], SETTINGS[setting]
    mesh = AbstractMesh((4, 2), ("x", "y"), kinds)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(arrays(op, 16, 32), specs(op, TENSOR_PARALLEL))
    ]

    def program(**options):
        return jax.jit(with_gradients(wrap(functools.partial(op.ours, 16, **options), op)))

    with jax.sharding.use_abstract_mesh(mesh):
        ordered, free = (
            export.export(program(deterministic=fixed), platforms=["cuda"])(*types).mlir_module()
            for fixed in (True, False)
        )
        lowered = program().trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    assert float_scatter_adds(free)
    # With a GPU here, a lowering for CUDA can call back as it is compiled.
    for text in [ordered] if jax.default_backend() == "gpu" else [ordered, lowered]:
        assert not float_scatter_adds(text)
        assert BY_SHARD not in text
        assert "stablehlo.sort" not in text  # The compiler would gather its operands.


def test_an_export_runs_on_a_mesh():
    op = OPS["messages"]
    args = place(cpu_mesh(AUTO), arrays(op, 16, 32), specs(op, TENSOR_PARALLEL))
    function = jax.jit(with_gradients(functools.partial(op.ours, 16)))
    exported = export.export(function, platforms=["cpu"])(*args)
    result = export.deserialize(exported.serialize()).call(*args)
    assert_close(result, expected("messages", 16, 32))


@pytest.mark.parametrize(
    "name, layout",
    pairs_of(["gather", "messages", "largest-messages"], ["data-parallel", "tensor-parallel"]),
)
def test_the_routes_of_a_tpu_gather_nothing(name, layout, pretend, ran):
    pretend(Target("tpu"))

    def in_blocks(method):
        """As for large arrays, whose columns are taken a block at a time."""
        is_gathered = isinstance(method, Gathered | products.GatheredProducts)
        return (
            dataclasses.replace(method, blocks=Blocks(2, WIDTH // 2, 1)) if is_gathered else method
        )

    ran(in_blocks)
    program, _ = run_and_check(name, cpu_mesh(AUTO), LAYOUTS[layout], 8, 96)
    assert {kind for kind, _ in collectives_in(program)} == {"all-reduce"}


def summed(rng, count=24, size=12, dtype="f4"):
    """Rows, their ids, and the sums of the segments."""
    rows, ids = rng.normal(size=(count, 6)).astype(dtype), rng.integers(-1, size, count, np.int32)
    return rows, ids, hot(ids, size).T @ rows.astype("f8")


def segment_sum(rows, ids):
    return jaxops.segment_sum(rows, ids, 12)


@pytest.mark.parametrize(
    "devices, layout",
    [
        ([[5, 1], [7, 2]], (P("x", "y"), P("x"), P("x"))),
        ([[0, 1], [2, 3], [4, 5]], (P("x", "y"), P("x"), P("x"))),
        ([[0, 1, 2], [3, 4, 5]], (P(("y", "x")), P("x"), P("y", "x"))),
        ([[0, 1], [2, 3], [4, 5], [6, 7]], (P("y"), P("x"), P("x", "y"))),
    ],
)
def test_any_devices_and_shardings_that_disagree(rng, devices, layout):
    mesh = Mesh(np.array(jax.devices("cpu"))[np.array(devices)], ("x", "y"))
    *args, sums = summed(rng)
    function = jax.jit(segment_sum, out_shardings=NamedSharding(mesh, layout[2]))
    assert_close(function(*place(mesh, args, layout)), sums)


def test_dimensions_that_the_mesh_does_not_divide(rng):
    *args, sums = summed(rng, 22, 13)

    def function(rows, ids):
        rows = lax.with_sharding_constraint(rows, P(None, "x"))
        table = jaxops.segment_sum(rows, lax.with_sharding_constraint(ids, P(("y", "x"))), 13)
        return lax.with_sharding_constraint(table, P("x"))

    with jax.set_mesh(cpu_mesh(AUTO)):
        assert_close(jax.jit(function)(*args), sums)


@pytest.mark.parametrize("manual, indices, table", ["abc", "bca", "cab", "cba"])
def test_collectives_stay_within_a_manual_group(rng, manual, indices, table):
    """The compiler numbers the devices of a group after the result's sharding."""
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (AUTO,) * 3, devices=jax.devices("cpu"))
    rows, ids, _ = summed(rng)

    @functools.partial(jax.shard_map, in_specs=P(manual), out_specs=P(manual), axis_names={manual})
    def function(rows, ids):
        return lax.with_sharding_constraint(segment_sum(rows, ids), P(table))

    halves = [hot(i, 12).T @ r.astype("f8") for r, i in zip(np.split(rows, 2), np.split(ids, 2))]
    with jax.set_mesh(mesh):
        result = jax.jit(function)(*place(mesh, (rows, ids), [P((manual, indices))] * 2))
    assert_close(result, np.concatenate(halves))


def test_a_sum_of_integers_in_a_partly_manual_shard_map(rng):
    """With these shardings, XLA's own partitioning of the scatter aborts the process."""
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (AUTO,) * 3, devices=jax.devices("cpu"))
    ids = rng.integers(0, 64, 32, np.int32)

    @functools.partial(jax.shard_map, in_specs=P("b"), out_specs=P("b"), axis_names={"b"})
    def function(ids):
        ids = lax.with_sharding_constraint(ids, P(("c", "a")))
        return lax.with_sharding_constraint(jaxops.segment_sum(ids * 0 + 1, ids, 64), P("a"))

    with jax.set_mesh(mesh):
        result = jax.jit(function)(ids)
    np.testing.assert_array_equal(result, hot(ids.reshape(2, 16), 64).sum(1).ravel())


def test_shardings_pass_through_a_sum(rng):
    """Forwards to the result's columns, and backwards to rows that are computed in the program."""
    rows, ids, sums = summed(rng)
    mesh = cpu_mesh(AUTO)
    result = segment_sum(*place(mesh, (rows, ids), (P("x", "y"), P("x"))))
    assert_close(result, sums)
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "y")), 2)

    def function(rows, ids):
        table = segment_sum(sines := jnp.sin(rows), ids)
        return lax.with_sharding_constraint(table, NamedSharding(mesh, P(None, "y"))), sines

    _, sines = jax.jit(function)(rows, *place(mesh, [ids], [P("x")]))
    assert sines.sharding.is_equivalent_to(NamedSharding(mesh, P("x", "y")), 2)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="JAX has only Shardy from 0.12")
@pytest.mark.parametrize("setting", ["automatic", "partly-manual"])
def test_gspmd(setting):
    before, (kinds, wrap) = jax.config.jax_use_shardy_partitioner, SETTINGS[setting]
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        wrap = functools.partial(wrap, op=OPS["messages"])
        program, _ = run_and_check("messages", cpu_mesh(*kinds), TENSOR_PARALLEL, wrap=wrap)
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)
    if setting == "automatic":  # In the other, the compiler splits the route by itself.
        assert {kind for kind, _ in collectives_in(program)} == {"all-reduce"}


def test_inside_loops_branches_and_checkpoints(rng):
    rows, ids, sums = summed(rng)

    def loss(rows, ids):
        def step(total, scale):
            part = lax.cond(
                scale > 0, segment_sum, lambda *_: jnp.zeros((12, 6)), rows * scale, ids
            )
            return total + (part**2).sum(), None

        return lax.scan(jax.checkpoint(step), 0.0, jnp.array([1.0, -1.0, 2.0]))[0]

    args = place(cpu_mesh(AUTO), (rows, ids), (P("x", "y"), P("x")))
    answer = 5 * (sums**2).sum(), 10 * hot(ids, 12) @ sums
    assert_close(jax.jit(jax.value_and_grad(loss))(*args), answer)


@pytest.mark.parametrize(
    "kind, mapped",
    [(EXPLICIT, "floats"), (EXPLICIT, "indices"), *thorough((AUTO, "floats")), (AUTO, "indices")],
    ids=str,
)
@pytest.mark.parametrize(
    "name", ["scatter_add", "segment_softmax", "messages", *thorough("largest-messages")]
)
def test_vmap_over_a_sharded_axis(name, kind, mapped):
    op, mesh = OPS[name], cpu_mesh(kind)
    *args, cotangent = arrays(op, 16, 32)
    axes = [0 if (x.dtype.kind == "f") == (mapped == "floats") else None for x in args]
    members = [[x if a is None else np.roll(x, k, 0) for x, a in zip(args, axes)] for k in (0, 1)]
    stacked = [xs[0] if a is None else np.stack(xs) for a, *xs in zip(axes, *members)]
    layout = [
        spec if a is None else P("y", *spec)
        for spec, a in zip(specs(op, (P(), P("x"), P("x"))), [*axes, 0])
    ]
    values, gradients = zip(*(answer(op, 16, *member, cotangent) for member in members))
    own = [a for x, a in zip(args, axes) if x.dtype.kind == "f"]
    gradients = [sum(gs) if a is None else np.stack(gs) for a, *gs in zip(own, *gradients)]
    placed = place(mesh, [*stacked, np.stack([cotangent] * 2)], layout)
    with jax.set_mesh(mesh):
        function = jax.jit(with_gradients(jax.vmap(functools.partial(op.ours, 16), axes)))
        result = function(*placed)
    assert_close(result, (np.stack(values), gradients))
    assert result[0].sharding.spec[0] == "y"


def test_the_gradient_of_a_reduced_table():
    mesh = cpu_mesh(EXPLICIT)

    def wrap(function):
        return lambda table, bags: function(jax.sharding.reshard(table, P(reduced={"x"})), bags)

    run_and_check("bags", mesh, (P(), P("x"), P("x")), wrap=wrap, out_sharding=P("x"))


@pytest.mark.parametrize("name", ["gather", "scatter_add", "segment_mean", "largest-messages"])
def test_reduced_operands_and_results(name):
    reduced = P(reduced={"x"})

    def wrap(function):
        def on_reduced(x, *rest):
            result = function(jax.sharding.reshard(x, reduced), *rest)
            assert jax.typeof(result).sharding.spec.reduced == {"x"}
            return jax.sharding.reshard(result, P())

        return on_reduced

    run_and_check(name, cpu_mesh(EXPLICIT), (P(), P(), P()), wrap=wrap, out_sharding=reduced)


def test_gather_gives_and_takes_unreduced_rows():
    mesh, table = cpu_mesh(EXPLICIT), np.arange(64, dtype="f4").reshape(16, 4)
    [placed] = place(mesh, [table], [P("x")])
    with jax.set_mesh(mesh):
        rows = jaxops.gather(placed, [9, 0, 3], out_sharding=P(unreduced={"x"}))
        assert rows.sharding.spec.unreduced == {"x"}
        np.testing.assert_array_equal(jax.sharding.reshard(rows, P()), table[[9, 0, 3]])
        np.testing.assert_array_equal(
            jaxops.gather(rows, [2, 5], fill_value=1), [table[3], [1] * 4]
        )


def test_take_along_axis_of_a_sharded_array_with_no_lines():
    mesh = cpu_mesh(EXPLICIT)
    [x] = place(mesh, [np.zeros((0, 0), "f4")], [P("x", "y")])
    with jax.set_mesh(mesh):
        assert jaxops.take_along_axis(x, np.zeros((0, 3), "i4")).shape == (0, 3)


def test_an_unreduced_result_is_refused():
    with jax.set_mesh(cpu_mesh(EXPLICIT)), pytest.raises(ValueError, match="cannot have unreduced"):
        jaxops.segment_sum(np.ones(4), [0, 1, 1, 0], out_sharding=P(unreduced={"x"}))


def test_bags_of_quantized_rows_whose_scales_are_sharded(rng):
    values, scale = rng.integers(-9, 9, (16, 2), np.int8), rng.uniform(1, 2, (16, 1)).astype("f4")
    bags, mesh = rng.integers(-1, 16, (8, 3), np.int32), cpu_mesh(EXPLICIT)
    *parts, placed = place(mesh, (values, scale, bags), (P("y"), P("y"), P("x")))
    with jax.set_mesh(mesh):
        for indices in placed, bags:
            result = jaxops.gather_reduce(jaxops.Quantized(*parts, 1), indices)
            assert_close(result, hot(bags, 16).sum(1) @ ((values - 1.0) * scale))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_partial_results_keep_their_precision_and_their_nans(kind):
    """Each partial sum, 257, would round to 256."""
    halves = np.array([256, 1] * 3 + [0, 1], jnp.bfloat16)
    specials = np.float32([1, -np.inf, np.nan, -np.inf, 2, -np.inf, 3, -np.inf])
    ids = np.int32([0, 1] * 4)
    halves, specials, ids = place(cpu_mesh(kind), (halves, specials, ids), [P("x")] * 3)
    np.testing.assert_array_equal(np.float32(jaxops.segment_sum(halves, ids * 0, 2)), [772, 0])
    options = {"segment_ids": ids * 0, "num_segments": 2}
    total = jaxops.gather_reduce(jnp.ones(2, halves.dtype), ids, weights=halves, **options)
    np.testing.assert_array_equal(np.float32(total), [772, 0])
    for extreme in jaxops.segment_max, jaxops.segment_min:
        np.testing.assert_array_equal(extreme(specials, ids, 2), [np.nan, -np.inf])
        np.testing.assert_array_equal(extreme(specials, ids * 0, 1), [np.nan])
    np.testing.assert_array_equal(jaxops.segment_softmax(specials, ids, 2), [np.nan, 0] * 4)


def test_compiled_later_under_other_settings_and_serialized(rng):
    *args, sums = summed(rng, dtype="f8")
    mesh = cpu_mesh(AUTO)
    with jax.enable_x64():
        args = place(mesh, args, (P("x"), P("x")))
        lowered = jax.jit(segment_sum).lower(*args)
    assert BY_SHARD in lowered.as_text()
    with jax.set_mesh(cpu_mesh(EXPLICIT)):
        payload = serialize_executable.serialize(lowered.compile())
    loaded = serialize_executable.deserialize_and_load(*payload, backend="cpu")
    with jax.enable_x64():
        assert_close(loaded(*args), sums, 1e-14)


USE_CACHE = """
import collections, json, warnings
import jax, numpy as np
import jaxops

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
args = jax.device_put((np.zeros(2, "f4"), np.int32([0, 1, 2, 2]), np.ones(4, "f4")), sharding)

def program(mode):
    return jax.jit(lambda *args: jaxops.scatter_add(*args, mode=mode, implementation="llvm"))

with warnings.catch_warnings(record=True) as caught:
    program("drop").lower(*args)
assert "jax_remove_custom_partitioning_ptr_from_cache_key" in str(caught[0].message)
jax.clear_caches()
warnings.simplefilter("error")
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
for mode, sums in {"drop": [1, 1], "clip": [1, 3], "wrap": [3, 1]}.items():
    assert program(mode)(*args).tolist() == sums
assert program("clip")(*jax.device_get(args)).tolist() == [1, 3]
print(json.dumps(events))
"""


def test_the_persistent_cache_tells_programs_apart_and_finds_them_again(tmp_path):
    first, second = (json.loads(run_python(USE_CACHE, tmp_path, JAX_PLATFORMS="cpu")) for _ in "ab")
    assert first["cache_misses"] == second["cache_hits"] == 4
