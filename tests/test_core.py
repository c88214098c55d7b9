"""What the core promises to every op: checked lowerings, and routes chosen without guesses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jaxops
from cases import DISTINCT_KERNEL_CASES, OPS, assert_close, over, value_and_vjp, widen
from jaxops._core import lowering, op, primitive
from jaxops._core.lowering import Kernel, Routes
from targets import jaxops_equations

pytestmark = pytest.mark.usefixtures("quick_compiler")


def lowered(function, *specs, platform="cuda"):
    return jax.jit(function).trace(*specs).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def define():
    """Defines a primitive that doubles its operand, with only the rules that are required."""
    made = []

    def define(xla=lambda target, x: 2 * x, **kernels):
        made.append(
            primitive.define(
                "double",
                Routes("twice", xla, lambda *args, **params: None, kernels),
                result=lambda x, **params: x,
                jvp=lambda p, xs, ts, **params: (p.bind(*xs, **params), p.bind(*ts, **params)),
                batch=lambda p, xs, dims, **params: (p.bind(*xs, **params), dims[0]),
            )
        )
        return made[-1]

    yield define
    for double in made:
        del primitive.ROUTES[double]


def kernel(run=lambda target, x: x + x, obstacle=None):
    return Kernel(run, lambda x: obstacle, preferred=lambda target, x: True)


X = np.array([[1, 2, 3], [4, 5, 6]], "f4")


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x[:1], lambda x: x.T, jnp.sum, lambda x: x.astype("f2"), lambda x: (x, x)],
    ids=["broadcastable", "transposed", "scalar", "dtype", "count"],
)
def test_a_lowering_of_another_type_raises(define, wrong, route):
    faulty = kernel(lambda target, x: wrong(x))
    double = define(faulty.run, gpu=faulty, cpu=faulty)
    with pytest.raises(TypeError, match=r"twice: a route gave .* where the primitive's type is"):
        jax.jit(functools.partial(double.bind, implementation=route))(X)


@pytest.mark.parametrize(
    ("platform", "kernels"),
    [("cpu", []), ("cuda", []), ("cuda", ["tpu"]), ("tpu", ["gpu"]), ("rocm", ["gpu", "tpu"])],
)
def test_a_platform_that_has_no_kernel(define, platform, kernels):
    double = define(**dict.fromkeys(kernels, kernel()))
    text = lowered(lambda x: double.bind(x, implementation="auto"), X, platform=platform)
    assert "stablehlo.multiply" in text and "stablehlo.add" not in text
    with pytest.raises(ValueError, match=f"twice: .*no kernel for the platform '{platform}'"):
        lowered(lambda x: double.bind(x, implementation="pallas"), X, platform=platform)


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_only_a_cpu_takes_llvm(define, platform):
    double = define(cpu=kernel(), gpu=kernel(), tpu=kernel())
    function = functools.partial(double.bind, implementation="llvm")
    assert "stablehlo.add" in lowered(function, X, platform="cpu")
    with pytest.raises(ValueError, match=f"twice: .*'llvm'.*for the platform '{platform}'"):
        lowered(function, X, platform=platform)


def test_auto_takes_a_preferred_kernel_unless_it_has_an_obstacle(define):
    free, blocked = define(gpu=kernel()), define(gpu=kernel(obstacle="the rows are too short"))
    assert "stablehlo.add" in lowered(lambda x: free.bind(x, implementation="auto"), X)
    assert "stablehlo.add" not in lowered(lambda x: blocked.bind(x, implementation="auto"), X)
    with pytest.raises(ValueError, match=r"twice: .*the rows are too short"):
        lowered(lambda x: blocked.bind(x, implementation="pallas"), X)


def test_a_primitive_needs_no_rule_for_jet(define):
    double = define()
    assert_close(jax.jvp(jax.vmap(double.bind), [X], [X + 1]), (2 * X, 2 * X + 2))
    with pytest.raises(KeyError, match="double"):  # As for any of JAX's own that lacks one.
        jet.jet(double.bind, [X], [[X]])


@over(DISTINCT_KERNEL_CASES)
def test_a_primitive_refuses_an_unknown_implementation(case, rng):
    args = case.operands(rng, (3,))
    closed = jax.make_jaxpr(value_and_vjp(case))(jax.eval_shape(case, *args), *args)
    routed = [eqn for eqn in jaxops_equations(closed.jaxpr) if "implementation" in eqn.params]
    assert routed
    for eqn in routed:
        bind = functools.partial(eqn.primitive.bind, **eqn.params | {"implementation": "triton"})
        operands = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.invars]
        for function in bind, jax.make_jaxpr(bind):
            with pytest.raises(ValueError, match=r"implementation must be one of .* got 'triton'"):
                function(*operands)


@pytest.mark.parametrize("count", [5, 1, 0])
def test_scatter_add_p_needs_an_update_for_each_index(count):
    bind = functools.partial(
        jaxops.scatter_add_p.bind,
        axis=0,
        batch_dims=0,
        size=3,
        mode="fill",
        deterministic=True,
        out_sharding=None,
        implementation="auto",
    )
    for function in bind, jax.jit(bind):
        with pytest.raises(ValueError, match=rf"scatter_add: .*\({count},\).*\(2,\)"):
            function(jnp.ones(count), jnp.array([0, 2]))


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


@over(OPS)
def test_the_other_byte_order_after_the_native_one(case, rng):
    """A compiled function would read the same bytes as native ones."""
    args = case.operands(rng, (3,))
    assert_close(case(*args), case.expected(*args))
    for k, x in enumerate(args):
        try:
            result = case(*args[:k], swapped(x), *args[k + 1 :])
        except TypeError as error:
            # A row may pass the operand to JAX before the op sees it, and JAX names the order.
            assert case.function not in op.OPS
            assert swapped(x).dtype.str in f"{error} {error.__cause__}"
        else:
            assert_close(result, case.expected(*args))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: jaxops.exp(x, count=i[0, ...], dst=x),
        lambda x, i: jaxops.gather(x, [i, i], mode="raise"),
        lambda x, i: jaxops.gather(x, i, fill_value=x[0, 0, ...]),
        lambda x, i: jaxops.phasor(jaxops.Split(x, x), i[0, ...]),
        lambda x, i: jaxops.split(x),
        lambda x, i: jaxops.Quantized.from_float(x, 0.5, 3),
        lambda x, i: jaxops.plan(jaxops.gather, x, i)(x, i),
    ],
    ids=["count", "list", "fill_value", "Split", "split", "from_float", "plan"],
)
@pytest.mark.parametrize("width", [4, 8])
def test_the_other_byte_order_in_other_arguments(call, width):
    args = X.astype(f"f{width}") / 7, np.array([1, -2], f"i{width}")
    native = jax.tree.leaves(call(*args))
    assert_close(call(*map(swapped, args)), list(map(widen, native)), tolerance=0)


@pytest.mark.parametrize(
    ("shape", "count", "axis"),
    [((2**15, 256), 2**15, 0), ((2**20, 2), 2**21, 0), ((4096, 4096), 4096, 1)],
    ids=["rows", "narrow", "last-axis"],
)
def test_large_gather_kernels_lower_while_leaks_are_checked(shape, count, axis):
    def function(x, indices):
        rows, vjp = jax.vjp(lambda x: jaxops.gather(x, indices, axis, implementation="pallas"), x)
        return vjp(rows)

    specs = jax.ShapeDtypeStruct(shape, "f4"), jax.ShapeDtypeStruct((count,), "i4")
    with jax.checking_leaks():
        assert lowered(function, *specs).count("@mosaic_gpu") >= 2


HALVES = jax.ShapeDtypeStruct((2**12, 2**12), jnp.bfloat16)
WIN_ALONE = {
    "exp": (jaxops.exp, HALVES),
    "neg": (jaxops.neg, HALVES),
    "gather": (
        jaxops.gather,
        jax.ShapeDtypeStruct((2**15, 1024), "f4"),
        jax.ShapeDtypeStruct((2**15,), "i4"),
    ),
}


@pytest.mark.parametrize("name", ["exp", "_exp", "jit_exp", "softmax"])
def test_the_route_does_not_depend_on_the_name_of_the_function(name):
    def softmax(x):
        terms = jaxops.exp(x)
        return terms / terms.sum(-1, keepdims=True)

    softmax.__name__ = softmax.__qualname__ = name
    text = lowered(softmax, HALVES)
    assert f"@jit_{name} " in text and "@mosaic_gpu" not in text


@pytest.mark.parametrize("name", WIN_ALONE)
def test_some_kernels_are_taken_only_alone(name):
    function, *specs = WIN_ALONE[name]
    call = op.OPS[function].prepare(*specs)
    for alone in True, False:
        traced = call.function.trace(call.request(alone), *call.operands)
        assert ("@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == alone
    assert "@mosaic_gpu" not in lowered(function, *specs)


@pytest.fixture
def said_alone(monkeypatch):
    """What each lowering was told, whatever had been compiled before."""
    said, compute = [], lowering.compute

    def recording(routes, target, *operands, **params):
        said.append(target.alone)
        return compute(routes, target, *operands, **params)

    monkeypatch.setattr(lowering, "compute", recording)
    jax.clear_caches()
    return said


CALLS = {
    "exp": (jaxops.exp, X),
    "neg": (jaxops.neg, X),
    "polar": (jaxops.polar, X, X),
    "gather": (jaxops.gather, X, np.array([1, 0], "i4")),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("how", ["eager", "plan"])
def test_eager_calls_and_plans_are_alone(how, name, said_alone):
    function, *args = CALLS[name]
    jaxops.plan(function, *args) if how == "plan" else function(*args)
    assert said_alone == [True]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_inside_a_transformation_is_not_alone(name, said_alone):
    function, x, *rest = CALLS[name]
    function(x, *rest)  # What this compiles must not serve the calls below.

    def of_x(x):
        return function(x, *rest).real

    for program in (
        jax.jit(of_x),
        jax.jit(lambda y: y.sum() + of_x(x)),
        jax.grad(lambda x: of_x(x).sum()),
        lambda x: jax.vmap(of_x)(x[None]),
        lambda x: jax.lax.map(of_x, x[None]),
    ):
        said_alone.clear()
        program(x)
        assert said_alone and not any(said_alone)
        jax.clear_caches()


def test_exp_with_a_count_is_not_alone(said_alone):
    """It fuses with the selects around it."""
    jaxops.exp(X, count=2)
    assert said_alone == [False]


@over(OPS)
def test_a_jaxpr_never_says_alone(case, rng):
    """Its equations may be evaluated inside any other program."""
    args = case.operands(rng, (3,))
    closed = jax.make_jaxpr(lambda: case(*args))()
    assert not any("alone" in eqn.params for eqn in jaxops_equations(closed.jaxpr))
