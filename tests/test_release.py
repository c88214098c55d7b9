"""The whole API of version 0.1, used as a program written against it would.

This file passes on that release too, so it uses no other test module and no private name.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify
from jax.extend.core import subjaxprs
from numpy.testing import assert_array_equal

import jaxops
from jaxops import FeatureShape, Plan, Quantized, Shape, Split, Status, StatusCode

FUNCTIONS = [
    "abs2",
    "exp",
    "gather",
    "neg",
    "phasor",
    "plan",
    "polar",
    "split",
    "to_polar",
    "validate",
]
CLASSES = ["FeatureShape", "Plan", "Quantized", "Shape", "Split", "Status", "StatusCode"]
PRIMITIVES = ["exp_p", "gather_p", "neg_p", "phasor_p", "polar_p", "scatter_add_p", "to_polar_p"]

X = np.array([0.5, -1.25, 2.0], "f4")
T = np.array([0.25, 3.0, -40.0], "f4")
TABLE = np.arange(6, dtype="f4").reshape(2, 3)
every_route = pytest.mark.parametrize("implementation", ["auto", "xla", "pallas"])


def assert_near(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, np.shape(expected))
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=0)


def test_a_star_import_gives_every_name():
    names = {}
    exec("from jaxops import *", names)
    assert names.keys() >= {*FUNCTIONS, *CLASSES, *PRIMITIVES}


@every_route
def test_polar(implementation):
    expected = X * np.exp(1j * T.astype("f8"))
    assert_near(jaxops.polar(abs=X, angle=T, implementation=implementation), expected, "c8")
    slope = jax.grad(lambda t: jaxops.polar(X, t, implementation=implementation).imag.sum())
    assert_near(slope(T), expected.real, "f4")


@every_route
def test_exp_and_neg(implementation):
    exp, expected = (
        functools.partial(jaxops.exp, implementation=implementation),
        np.exp(X, dtype="f8"),
    )
    assert_near(exp(x=X), expected, "f4")
    assert_near(exp(X, count=1), [expected[0], *X[1:]], "f4")
    assert_near(jax.jit(exp)(X, count=2, dst=T), [*expected[:2], T[2]], "f4")
    assert_near(jaxops.neg(x=X, implementation=implementation), -X, "f4")


@every_route
def test_gather(implementation):
    gather = functools.partial(jaxops.gather, implementation=implementation)
    assert_array_equal(gather(x=TABLE, indices=[-1, 2]), [[3, 4, 5], [np.nan] * 3])
    assert_array_equal(gather(TABLE, [4, -1], 1, mode="fill", fill_value=9), [[9, 2], [9, 5]])
    assert_array_equal(gather(TABLE, [4, -1], axis=-1, mode="clip"), [[2, 2], [5, 5]])
    assert_array_equal(gather(TABLE, range(4, 6), axis=1, mode="wrap"), [[1, 2], [4, 5]])
    for deterministic in True, False:
        rows, vjp = jax.vjp(
            functools.partial(gather, indices=(1, 1), deterministic=deterministic), TABLE
        )
        assert_array_equal(vjp(rows)[0], [[0, 0, 0], [6, 8, 10]])


def test_gather_raises_for_an_index_out_of_range():
    gather = functools.partial(jaxops.gather, TABLE, mode="raise")
    with pytest.raises(IndexError, match="index 2 is out of range"):
        gather([2])
    checked = jax.jit(checkify.checkify(gather))
    assert checked(jnp.array([-2]))[0].get() is None
    assert "index 2 is out of range" in checked(jnp.array([2]))[0].get()


def test_gather_with_an_out_sharding():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE, jax.P("x"))
        for sharding in jax.P("x", None), jax.NamedSharding(mesh, jax.P("x", None)):
            rows = jaxops.gather(table, [1, 0], out_sharding=sharding)
            assert jax.typeof(rows).sharding.spec == jax.P("x", None)
            assert_array_equal(rows, TABLE[::-1])


def test_quantized():
    q = Quantized(values=np.array([[1, 2], [3, 4]], "u1"), scale=0.5, zero_point=2)
    assert (q.shape, q.dtype, q.scale, q.zero_point) == ((2, 2), np.uint8, 0.5, 2)
    assert_near(q.dequantize(), [[-0.5, 0], [0.5, 1]], "f4")
    rows = jax.jit(jaxops.gather)(q, jnp.array([1, 5]))
    assert isinstance(rows, Quantized) and (rows.scale, rows.zero_point) == (0.5, 2)
    assert_array_equal(rows.values, [[3, 4], [2, 2]])

    assert len(jax.tree.leaves(q)) == 1
    leaves, parameters = q.tree_flatten()
    assert_array_equal(Quantized.tree_unflatten(parameters, leaves).dequantize(), q.dequantize())
    assert_array_equal(dataclasses.replace(q, scale=2.0).dequantize(), [[-2, 0], [2, 4]])

    assert_array_equal(Quantized.from_float(X, 0.5, 3).values, np.uint8([4, 0, 7]), strict=True)
    signed = Quantized.from_float(x=X, scale=0.5, zero_point=0, dtype=np.int8)
    assert_array_equal(signed.values, np.int8([1, -3, 4]), strict=True)


def test_phase_tools():
    pair = jaxops.split(a=0.1)
    assert isinstance(pair, Split) and jaxops.split(pair) is pair
    assert float(pair.high) + float(pair.low) == pytest.approx(0.1, abs=1e-15)
    assert jax.tree.leaves(pair) == [pair.high, pair.low]
    turn = np.exp(2j * np.pi * 0.1)
    assert_near(jaxops.phasor(x=1_000_001, freq=0.1), turn, "c8")
    for freq in pair, Split(pair.high, pair.low), Split(high=pair.high, low=pair.low):
        assert_near(jax.jit(jaxops.phasor)(1_000_001, freq), turn, "c8")

    length, angle = jaxops.to_polar(z=3 + 4j)
    assert_near(length, 5, "f4")
    assert_near(angle, np.arctan2(4, 3), "f4")
    assert_near(jaxops.abs2(z=3 + 4j), 25, "f4")


def test_shape():
    image = Shape(dims=[1, 4, 5, 3])
    assert isinstance(image, tuple) and jnp.zeros(image).shape == image == image.dims
    assert {image: 1}[1, 4, 5, 3] and repr(image) == "Shape((1, 4, 5, 3))"
    assert (Shape.UNSPECIFIED, Shape.MAX_RANK, Shape().rank, image.rank) == (-1, 6, 0, 4)
    assert (image.num_elements(), image.dim(i=2), Shape().dim(0)) == (60, 5, 1)
    assert Shape.of_rank(rank=2) == (0, 0)
    assert image.prepend(d=7).append(d=8).with_dim(i=1, d=9) == (7, 9, 4, 5, 3, 8)
    assert image.extend_rank(rank=5) == (1, 1, 4, 5, 3)
    assert image.convert(source="NHWC", target="NCHW") == (1, 3, 4, 5)
    feature = image.as_feature()
    assert feature == FeatureShape(batch=1, depth=3, height=4, width=5) == (1, 3, 4, 5)
    assert (feature.batch, feature.depth, feature.height, feature.width) == feature

    rows = Shape((Shape.UNSPECIFIED,))
    assert rows.has_unspecified_dims and not image.has_unspecified_dims
    assert image.spec("f4") == jax.ShapeDtypeStruct((1, 4, 5, 3), "f4")
    spec = rows.spec(dtype="f4", scope=export.SymbolicScope())
    assert_array_equal(export.export(jax.jit(jaxops.neg))(spec).call(X), -X)


CALLS = {
    "polar": (X, T),
    "exp": (X,),
    "neg": (X,),
    "gather": (TABLE, np.array([1], "i4")),
    "phasor": (X, T),
    "to_polar": (X + 1j * T,),
    "abs2": (X + 1j * T,),
}


@pytest.mark.parametrize("name", CALLS)
def test_validate_and_plan_know_each_op(name):
    op, args = getattr(jaxops, name), CALLS[name]
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
    out = jax.eval_shape(op, *specs)
    assert jaxops.validate(op, *specs, out=out, strict=True) == Status(StatusCode.SUCCESS)
    assert jaxops.validate(op, None, *specs[1:]).code is StatusCode.MISSING_OPERAND
    planned = jaxops.plan(op, *specs, out=out, strict=True)
    assert isinstance(planned, Plan) and planned.out == out
    assert planned.workspace_size >= 0 and planned.implementation == "xla"
    jax.tree.map(assert_array_equal, planned(*args), op(*args))


def test_a_plan_takes_options_and_named_operands():
    planned = jaxops.plan(jaxops.exp, X, count=1, dst=T, implementation="pallas")
    assert planned.implementation == "pallas"
    assert_array_equal(planned(0 * X, dst=T), [1, *T[1:]])
    assert_array_equal(planned(x=0 * X, count=2, dst=T), [1, 1, T[2]])
    assert_array_equal(jaxops.plan(jaxops.gather, TABLE, [0], axis=1)(TABLE, [2]), [[2], [5]])


def test_status():
    assert [(code.name, code.value) for code in StatusCode][:3] == [
        ("SUCCESS", 0),
        ("MISSING_OPERAND", 161001),
        ("INVALID_ARGUMENT", 161002),
    ]
    half = X.astype("f2")
    good, bad = (jaxops.validate(jaxops.polar, half, half, strict=s) for s in (False, True))
    assert good and good.ok and good.message == ""
    assert not bad and not bad.ok and "float32" in bad.message
    assert bad == Status(code=StatusCode.INVALID_ARGUMENT, message=bad.message)
    with pytest.raises(TypeError, match="float32"):
        jaxops.plan(jaxops.polar, half, half, strict=True)


def equations(function, *args):
    """The equations of the released primitives, by name, at any depth of the function's jaxpr."""
    ours, found = {getattr(jaxops, name) for name in PRIMITIVES}, {}
    jaxprs = [jax.make_jaxpr(function)(*args).jaxpr]
    for jaxpr in jaxprs:
        jaxprs.extend(subjaxprs(jaxpr))
        found |= {eqn.primitive.name: eqn for eqn in jaxpr.eqns if eqn.primitive in ours}
    return found


def test_primitives_bind_with_their_released_parameters():
    x, t, route = jnp.asarray(X), jnp.asarray(T), {"implementation": "auto"}
    assert_near(jaxops.polar_p.bind(x, t, **route), X * np.exp(1j * T.astype("f8")), "c8")
    assert_near(jaxops.exp_p.bind(x, **route), np.exp(X, dtype="f8"), "f4")
    assert_near(jaxops.neg_p.bind(x, **route), -X, "f4")
    turn = jaxops.phasor_p.bind(x, x / 8, x_parts=1, dtype=np.dtype("f4"))
    assert_near(turn, np.exp(2j * np.pi * X.astype("f8") ** 2 / 8), "c8")
    assert_near(jaxops.to_polar_p.bind(x + 1j * t)[0], np.hypot(X, T, dtype="f8"), "f4")

    # The class of a fill value is private, so a program can only take one from a jaxpr.
    indices = jnp.array([2, 7, 2])
    eqn = equations(functools.partial(jaxops.gather, fill_value=9), x, indices)["gather"]
    shared = route | {"axis": 0, "batch_dims": 0, "mode": "fill"}
    shared |= {"deterministic": True, "out_sharding": None}
    gather = functools.partial(jaxops.gather_p.bind, fill=eqn.params["fill"], **shared)
    scatter_add = functools.partial(jaxops.scatter_add_p.bind, size=3, **shared)
    assert_array_equal(gather(x, indices), [2, 9, 2])
    assert_array_equal(scatter_add(x, indices), [0, 0, 2.5])
    for bind, expected in (gather, [0, 0, 2]), (scatter_add, [1, 0, 1]):
        gradient = jax.vmap(jax.grad(lambda x, bind=bind: bind(x, indices).sum()))
        assert_array_equal(gradient(x[None]), [expected])


def test_a_jaxpr_shows_the_released_names_and_parameters():
    def program(x, indices):
        gradient = jax.grad(lambda x: jaxops.gather(x, indices).sum())(x)
        phases = jaxops.polar(x, x), jaxops.phasor(x, x), jaxops.to_polar(x)
        return gradient, phases, jaxops.exp(x), jaxops.neg(x)

    found = equations(program, X, np.array([1], "i4"))
    indexing = {"axis", "batch_dims", "mode", "deterministic", "out_sharding", "implementation"}
    assert {name: set(eqn.params) for name, eqn in found.items()} == {
        "polar": {"implementation"},
        "exp": {"implementation"},
        "neg": {"implementation"},
        "phasor": {"x_parts", "dtype"},
        "to_polar": set(),
        "gather": indexing | {"fill"},
        "scatter_add": indexing | {"size"},
    }
