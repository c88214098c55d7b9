"""Every op through `jax.export` and the persistent cache, into other processes."""

import json
import pickle

import jax
import numpy as np
import pytest
from jax import export

import jaxops
from cases import (
    DISTINCT,
    KERNELS,
    ON_CPU,
    OPS,
    THOROUGH,
    assert_close,
    indexing,
    on_routes,
    over,
    problem,
    thorough,
)
from processes import run_python

pytestmark = pytest.mark.usefixtures("quick_compiler")
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
PROCESSES = 4 if THOROUGH else 1
QUICK = {"JAX_DISABLE_MOST_OPTIMIZATIONS": str(ON_CPU)}

RUN_EXPORTED = """
import pickle, sys
import jax, numpy as np

results = []
for blob, calls in pickle.load(open("exported.pickle", "rb")):
    exported = jax.export.deserialize(blob)
    for cotangent, *args in calls:
        value, vjp = jax.vjp(exported.call, *args)
        gradients = [g for g in vjp(cotangent) if g.dtype != jax.dtypes.float0]
        results.append(jax.tree.map(np.asarray, (value, gradients)))
assert "jaxops" not in sys.modules
pickle.dump(results, open("results.pickle", "wb"))
"""


def symbolic_specs(case, args):
    shapes = [jaxops.Shape(x.shape) for x in args]
    return [
        (shape if i in case.whole else shape.with_dim(0, jaxops.Shape.UNSPECIFIED)).spec(x.dtype)
        for i, (shape, x) in enumerate(zip(shapes, args))
    ]


def symbolic_job(case, rng):
    """An exported op with its calls, and their answers.

    A sum is slow to lower with symbolic shapes, so a quick run lowers those only for a CPU.
    """
    sizes = [*thorough(1), 19]
    calls, expected = zip(*(problem(case, rng, (rows, 2)) for rows in sizes))
    platforms = PLATFORMS if THOROUGH else PLATFORMS[: 1 + (case.name not in indexing.SUMS)]
    specs = symbolic_specs(case, calls[0][1:])
    exported = export.export(jax.jit(case), platforms=platforms)(*specs)
    return (bytes(exported.serialize(vjp_order=1)), calls), expected


@pytest.mark.parametrize("first", range(PROCESSES))
def test_symbolic_export_runs_without_jaxops(first, rng, tmp_path):
    """Several ops share each process, since starting one takes seconds."""
    cases = DISTINCT[first::PROCESSES]
    jobs, answers = zip(*(symbolic_job(case, rng) for case in cases))
    (tmp_path / "exported.pickle").write_bytes(pickle.dumps(jobs))
    run_python(RUN_EXPORTED, tmp_path, with_jaxops=False, **QUICK)
    results = pickle.loads((tmp_path / "results.pickle").read_bytes())
    expectations = [(case.name, one) for case, each in zip(cases, answers) for one in each]
    for result, (name, expected) in zip(results, expectations, strict=True):
        print(name)  # pytest shows this if the comparison fails.
        assert_close(result, expected)


@over(OPS)
def test_symbolic_shapes_are_those_of_the_plain_line(case, rng):
    args = case.operands(rng, (19, 2))
    ours = jax.eval_shape(case, *symbolic_specs(case, args))
    for symbolic, plain in zip(*map(jax.tree.leaves, (ours, jax.eval_shape(case.plain, *args)))):
        assert [19 if export.is_symbolic_dim(n) else n for n in symbolic.shape] == [*plain.shape]


@over(DISTINCT)
def test_static_export(case, rng):
    args = case.operands(rng, (3,))
    exported = export.export(jax.jit(case), platforms=PLATFORMS)(*args)
    assert_close(
        export.deserialize(exported.serialize(vjp_order=int(THOROUGH))).call(*args),
        case.expected(*args),
    )


def test_a_long_sum_of_symbolic_length_does_not_drift():
    specs = jaxops.Shape((-1,)).spec("f4"), jax.ShapeDtypeStruct((), "i4")
    total = jax.jit(lambda x, at: jaxops.segment_sum(x, jax.numpy.full(x.shape, at), 2))
    sums = export.export(total)(*specs).call(np.full(10**5, 0.1, "f4"), np.int32(1))
    np.testing.assert_allclose(sums, [0, 10**4], rtol=1e-6)


@pytest.mark.parametrize("mode", ["fill", "wrap", *thorough("clip")])
def test_gather_from_an_axis_of_symbolic_size(rng, mode):
    size, count = export.symbolic_shape("size, count")
    specs = jaxops.Shape((size, 2)).spec("f4"), jaxops.Shape((count,)).spec("i4")
    loss = jax.grad(lambda x, i: (jaxops.gather(x, i, mode=mode, fill_value=0) ** 2).sum())
    exported = export.export(jax.jit(loss), platforms=PLATFORMS if mode == "fill" else None)(*specs)
    x, indices = rng.normal(size=(5, 2)).astype("f4"), rng.integers(0, 8, 300).astype("i4")
    rows = {"fill": indices, "clip": indices.clip(0, 4), "wrap": indices % 5}[mode]
    assert_close(exported.call(x, indices), 2.0 * x * np.bincount(rows)[:5, None], 1e-5)


@over(DISTINCT)
def test_static_op_in_a_symbolic_module(case, rng):
    args = case.operands(rng, (3,))
    spec = jaxops.Shape((-1,)).spec("f4")
    exported = export.export(jax.jit(lambda other, *args: (other * 2, case(*args))))(spec, *args)
    assert_close(exported.call(np.ones(2, "f4"), *args)[1], case.expected(*args))


def test_exp_count_with_a_symbolic_shape():
    spec = jaxops.Shape((-1, 2)).spec("f4")
    function = jax.jit(lambda x, count: (jaxops.exp(x, count=3), jaxops.exp(x, count=count)))
    exported = export.export(function)(spec, jax.ShapeDtypeStruct((), "i4"))
    fixed, traced = exported.call(np.zeros((3, 2), "f4"), np.int32(5))
    np.testing.assert_array_equal(fixed.ravel(), np.arange(6) < 3)
    np.testing.assert_array_equal(traced.ravel(), np.arange(6) < 5)


@over(on_routes(*KERNELS))
def test_a_kernel_is_refused_for_export(case, rng):
    with pytest.raises(ValueError, match="a kernel cannot be exported"):
        export.export(jax.jit(case))(*case.operands(rng, (3,)))


USE_CACHE = """
import collections, json
import jax, numpy as np
from cases import CASES, DISTINCT, ON_CPU, assert_close, on_routes, problem, value_and_vjp

# On a CPU, "pallas" runs in a host callback, and JAX does not cache a program that has one.
cases = on_routes("llvm", ops=DISTINCT) + [x for x in DISTINCT if not x.route] if ON_CPU else CASES
jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
args, expected = zip(*(problem(case, np.random.default_rng(0), (2,)) for case in cases))
run = jax.jit(lambda args: [value_and_vjp(case)(*x) for case, x in zip(cases, args)])
assert_close(run(args), expected)
print(json.dumps(events))
"""


def test_the_persistent_cache_serves_a_second_process(tmp_path):
    first, second = (json.loads(run_python(USE_CACHE, tmp_path, **QUICK)) for _ in range(2))
    assert first["cache_misses"] > 0
    assert second["cache_hits"] == first["cache_misses"]
    assert "cache_misses" not in second
