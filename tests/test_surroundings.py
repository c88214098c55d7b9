"""Every op beside other ops, inside `accelerate`, on a mesh and under JAX's settings.

On a CPU each op gets one small draw, which also lowers for CUDA, and a quick run takes half of the
primitives. On a GPU each op gets a draw for each route and size. JAXOPS_STACKS is a factor on the
number of draws, and JAXOPS_SEED draws other ones.
"""

import dataclasses
import itertools
import threading
import zlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from cases import (
    DISTINCT,
    OPS,
    THOROUGH,
    Vary,
    assert_close,
    draw,
    problem,
    value_and_vjp,
)
from cases.indexing import ROWS_OF_X, SEGMENTS, apart, padded
from cases.row import indices
from compositions import (
    FACTOR,
    PLATFORM,
    ROUTES,
    ROUTES_HERE,
    SEED,
    checked_against_plain,
    describe,
    draw_call,
    explained,
    inexact_positions,
    pick,
    transformed,
)
from jaxops._core.settings import tracing_settings
from jaxops._core.target import Target
from surroundings import AXIS_NAMES, PRECISIONS, SETTINGS, Surroundings, updated

ON_GPU = PLATFORM == "cuda"
SIZES = [4099, 65539] if ON_GPU else [67]


def wide_segments(rng, shape):
    return apart(rng, (*shape, 64)), padded(rng, shape, SEGMENTS)


# The shared rows are a few elements wide. Wide rows and long sums take other kernels.
WIDE_OPERANDS = {
    "gather_rows": lambda rng, shape: (draw(rng, (5000, 64)), indices(rng, shape, 5000)),
    "scatter_add": lambda rng, shape: (
        draw(rng, (1000, 64)),
        indices(rng, shape, 1000),
        draw(rng, (*shape, 64)),
    ),
    "segment_sum": wide_segments,
    "segment_max": wide_segments,
    "segment_softmax": wide_segments,
    "gather_reduce_bags": lambda rng, shape: (
        draw(rng, (ROWS_OF_X, 64)),
        padded(rng, (*shape, 3), ROWS_OF_X),
        draw(rng, (*shape, 3)),
    ),
    "phasor_sum": lambda rng, shape: (
        draw(rng, shape),
        draw(rng, (*shape, 5)) / 4,
        draw(rng, (130, 5)) / 4,
    ),
}
BY_NAME = {case.name: case for case in OPS}
WIDE = [
    dataclasses.replace(BY_NAME[name], name=f"{name}_wide", operands=operands)
    for name, operands in WIDE_OPERANDS.items()
]


def draws():
    """Where the route is None here, the test draws one."""
    cases = [*OPS, *WIDE] if THOROUGH else [*DISTINCT, *WIDE][SEED % 2 :: 2]
    for case, size, number in itertools.product(cases, SIZES, range(FACTOR)):
        for route in ROUTES_HERE if ON_GPU and case.route else [None]:
            if size == SIZES[0] or route != "xla":
                name = "-".join(str(x) for x in (case.name, route, size, number) if x is not None)
                yield pytest.param(case, route, size, zlib.crc32(name.encode()), id=name)


def without(case, variations):
    if isinstance(case.vary, Vary):
        return dataclasses.replace(case, vary=case.vary & ~variations)
    return dataclasses.replace(case, vary=tuple(vary & ~variations for vary in case.vary))


def draw_program(rng, case, size):
    """The op's value and all its gradients, with neighbours outside and perhaps also inside."""
    calls = (draw_call(rng, case, constant_share=0, shapes=[(size,)]) for _ in range(100))
    program = next(call for call in calls if any(size in np.shape(x) for x in call.draw(rng)))
    if rng.random() < 0.25:
        program = transformed(rng, program, "neighbours", case.plain, kept=99)
    live = inexact_positions(program.draw(rng))
    program = transformed(rng, program, "vjp", case.plain, live, kept=99)
    return transformed(rng, program, "neighbours", case.plain, kept=99)


def run_and_count_kernels(surroundings, program, case, args):
    """The results here, and how many kernels the program has for CUDA."""
    with surroundings.entered(args) as args:
        traced = surroundings.jitted(program.around, case).trace(*args)
        lowered = for_cuda = traced.lower()
        if not ON_GPU and "cuda" in ROUTES[case.route or "auto"]:
            for_cuda = traced.lower(lowering_platforms=("cuda",))
        results = jax.block_until_ready(lowered.compile()(*args))
    return jax.device_get(results), for_cuda.as_text().count("@mosaic_gpu")


@pytest.mark.parametrize("case, route, size, key", list(draws()))
def test_value_and_gradients(case, route, size, key):
    rng = np.random.default_rng([SEED, key])
    route = route or (case.route and pick(rng, [*ROUTES_HERE, "auto", "pallas"]))
    surroundings = Surroundings.draw(rng)
    x64 = bool(rng.random() < 0.15) and case.float64_kernels
    if "numpy_dtype_promotion('strict')" in surroundings.settings:
        case, x64 = without(case, Vary.HALF | Vary.COMPLEX), False
    if "allow_f16_reductions(False)" in surroundings.settings:
        case = without(case, Vary.BROADCAST)  # The gradient of a broadcast is such a reduction.
    if route not in (None, "auto", "xla"):
        case = without(case, Vary.COMPLEX)  # Some ops have no kernel for complex numbers.
    with jax.enable_x64(x64):
        program = draw_program(rng, case, size)
        args = program.draw(rng)
        types = list(map(describe, args))
        with explained(program, f"{route=}, {x64=}, {SEED=}, {types=}, {surroundings}"):
            ours = dataclasses.replace(case, route=route)
            actual, kernels = run_and_count_kernels(surroundings, program, ours, args)
            plain = jax.jit(program.around(case.plain)).trace(*args)
            checked_against_plain(rng, case, program, args, plain, actual, margin=16)
            assert kernels or route != "pallas"


# Chance may miss the settings that are known to reach a route, so each has a test of its own.

DATA, IDS = np.arange(67 * 40, dtype="f4").reshape(67, 40) % 7, np.arange(67, dtype="i4") % 3
MEANS = np.stack([DATA[segment == IDS].mean(0, "f8") for segment in range(3)])


def means(data, ids):
    return jaxops.segment_mean(data, ids, 3, implementation="pallas")


def for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "setting",
    [name for name in SETTINGS if any(x in name for x in ("eval", "fold", "error_", "poison"))],
)
def test_a_kernel_under_a_setting(setting):
    before = jax.config.values
    with SETTINGS[setting]():
        inside = jax.config.values
        assert "@mosaic_gpu" in for_cuda(lambda *args: means(*args), DATA, IDS)
        assert_close(jax.jit(lambda *args: means(*args))(DATA, IDS), MEANS)
        assert jax.config.values == inside
    assert jax.config.values == before


def test_a_kernel_makes_a_constant_inside_jit():
    @jax.jit
    def scaled(x):
        with jax.ensure_compile_time_eval():
            constant = means(DATA, IDS)
        assert_close(constant, MEANS)
        return x * constant

    assert_close(scaled(2.0), 2 * MEANS)


def test_a_setting_stays_off_until_the_last_thread_has_traced_its_route():
    name, entered, may_leave = (
        "jax_error_checking_behavior_nan",
        threading.Event(),
        threading.Event(),
    )

    def trace():
        with tracing_settings(Target("cpu")):
            entered.set()
            may_leave.wait(60)

    with updated(name, "raise"):
        thread = threading.Thread(target=trace)
        thread.start()
        assert entered.wait(60)
        with tracing_settings(Target("cpu")):
            may_leave.set()
            thread.join()
            assert jax.config.values[name] == "ignore"
        assert jax.config.values[name] == "raise"


@pytest.mark.parametrize("precision", PRECISIONS if THOROUGH else ["bfloat16", "BF16_BF16_F32"])
def test_phasor_sum_in_12_dimensions_under_a_matmul_precision(precision, rng):
    c, x, freq = draw(rng, 100), 10 * draw(rng, (100, 12)), 10 * draw(rng, (100, 12))
    with jax.default_matmul_precision(precision):
        result = jaxops.phasor_sum(c, x, freq, implementation="xla")
    assert_close(result, BY_NAME["phasor_sum"].expected(c, x, freq), 1e-6)


def test_a_kernel_does_not_read_an_axis_of_the_mesh():
    """For the index of such an axis, Mosaic would call NVSHMEM."""
    surroundings = Surroundings(mesh="Manual")
    with surroundings.entered([DATA, IDS]) as args:
        function = surroundings.jitted(lambda op: op, means)
        text = for_cuda(function, *args)
        assert_close(function(*args), MEANS)
    assert "@mosaic_gpu" in text
    assert "nvshmem" not in text


@pytest.mark.parametrize("manual", ["factor0", "manual0", "factor1"])
def test_sums_by_shard_on_a_mesh_with_the_names_of_our_own_meshes(manual):
    names = "factor1", *AXIS_NAMES[2:]
    mesh = jax.make_mesh((2, 2, 2), names, (AxisType.Auto,) * 3, devices=jax.devices("cpu"))

    def on_shard(data, ids):
        return jax.lax.psum(jaxops.segment_sum(data, ids, 3), manual)

    function = jax.shard_map(
        on_shard, mesh=mesh, in_specs=P(manual), out_specs=P(), axis_names={manual}
    )
    data, ids = DATA[:64], IDS[:64]
    result = jax.jit(function)(*jax.device_put((data, ids), NamedSharding(mesh, P(names))))
    assert_close(result, np.stack([data[ids == segment].sum(0) for segment in range(3)]))


@pytest.mark.parametrize("name", ["phasor", "segment_max", "gather_reduce_mean"])
def test_a_gradient_under_the_error_checks_of_jax_numpy(name, rng):
    args, expected = problem(BY_NAME[name], rng, (2,))
    with (
        updated("jax_error_checking_behavior_nan", "raise"),
        updated("jax_error_checking_behavior_divide", "raise"),
        updated("jax_error_checking_behavior_oob", "raise"),
    ):
        result = jax.jit(value_and_vjp(BY_NAME[name]))(*args)
    assert_close(result, expected)
