"""Runs an indexing op by each of its routes, and checks it against NumPy in float64.

Most data are small integers. Their sums are exact in float32 in any order, so a result must equal
the float64 sum, rounded once.
"""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cases import THOROUGH, widen
from jaxops._core.lowering import tracing_settings
from jaxops._core.target import Target
from targets import trace_on_target

ON_GPU = jax.default_backend() == "gpu"
gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@dataclasses.dataclass(frozen=True)
class Way:
    """A route on this machine, or the XLA route of another target."""

    implementation: str
    target: Target | None = None

    def compile(self, function, *args):
        if self.target is None:
            lowered = jax.jit(function).lower(*args)
        else:
            traced = trace_on_target(self.target, function, *args)
            with tracing_settings(self.target):
                lowered = traced.lower()
        # Optimizing the interpreter's code for a kernel takes far longer than running it.
        stands_in = not ON_GPU and self not in (XLA, LLVM)
        return lowered.compile({"xla_backend_optimization_level": 0} if stands_in else None)

    def __call__(self, function, *args, **options):
        """``function(*args, **options)`` with this route. Every array is traced."""
        arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        operands = jax.tree.map(jnp.asarray, (args, arrays))

        def call(args, arrays):
            return function(*args, **options | arrays, implementation=self.implementation)

        compiled = self.compile(call, *operands)
        with tracing_settings(self.target) if self.target else contextlib.nullcontext():
            return jax.device_get(compiled(*operands))


XLA, PALLAS, LLVM = Way("xla"), Way("pallas"), Way("llvm")
ROUTES = {"xla": XLA, "pallas": PALLAS} | ({} if ON_GPU else {"llvm": LLVM})
OTHER_TARGETS = {
    "cuda": Way("xla", Target("cuda", x64=True)),
    "cuda-without-x64": Way("xla", Target("cuda")),
    "tpu": Way("xla", Target("tpu")),
    "cpu-without-x64": Way("xla", Target("cpu", may_regroup=True)),
}
# A GPU's scatter has no order, so it cannot stand in for that of a CPU or a TPU.
WAYS = ROUTES | ({"auto": Way("auto")} if ON_GPU else OTHER_TARGETS)


def ways(*names):
    """These ways in a quick run, and all of them in a thorough one."""
    return WAYS if THOROUGH else {name: WAYS[name] for name in names}


def over_ways(ways):
    return pytest.mark.parametrize("way", ways.values(), ids=ways)


every_route = over_ways(ROUTES)
every_way = over_ways(ways(*ROUTES, "cuda"))
"""For a short sum, the other targets take a method that one of these takes too."""
every_long_way = over_ways(ways(*ROUTES, "cuda", "tpu"))
one_route = over_ways(ROUTES if THOROUGH else {"xla": XLA})
"""For what the rules or the op's wrapper decide."""


def draw(rng, shape, dtype="float32"):
    values = rng.integers(0 if jnp.dtype(dtype).kind == "u" else -3, 9, shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.integers(-8, 4, shape)
    return np.asarray(values).astype(jnp.dtype(dtype))


def padded(rng, shape, size):
    """Indices into an axis of this size, of which some lie outside it on each side."""
    return rng.integers(-2, size + 2, shape).astype("i4")


def runs(rng, lengths):
    """Shuffled indices in which each ``i`` comes ``lengths[i]`` times."""
    return rng.permutation(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths))


def assert_rounded_once(actual, exact, dtype="float32"):
    exact = np.asarray(exact)
    assert (actual.shape, actual.dtype) == (exact.shape, jnp.dtype(dtype))
    np.testing.assert_array_equal(widen(actual), widen(exact.astype(actual.dtype)))


def assert_within_ulps(actual, exact, dtype="float32", ulps=2):
    exact = np.asarray(exact)
    assert (actual.shape, actual.dtype) == (exact.shape, jnp.dtype(dtype))
    np.testing.assert_allclose(widen(actual), exact, rtol=ulps * float(jnp.finfo(dtype).eps))


def with_gradient(op):
    """``f(cotangent, x, ...)``: the value of ``op(x, ...)``, and its gradient in `x`."""

    def function(cotangent, x, *args, **options):
        value, vjp = jax.vjp(lambda x: op(x, *args, **options), x)
        return value, *vjp(cotangent)

    return function


def rows_at(table, ids, padding=0):
    """The rows of a table in float64, with `padding` for an id outside it."""
    table = widen(table)
    extended = np.concatenate([table, np.full((1, *table.shape[1:]), padding, table.dtype)])
    return extended[np.where((ids >= 0) & (ids < len(table)), ids.astype("i8"), -1)]


def reduced(data, ids, size, ufunc=np.add, identity=0):
    """``ufunc.at`` in float64 or int64, without the ids that are outside ``[0, size)``."""
    data, kept = widen(data), (ids >= 0) & (ids < size)
    table = np.full((size, *data.shape[ids.ndim :]), identity, np.promote_types(data.dtype, "i8"))
    with np.errstate(invalid="ignore"):
        ufunc.at(table, ids[kept], data[kept])
    return table


def maximum_and_gradient(cotangent, data, ids, size):
    largest = reduced(data, ids, size, np.maximum, -np.inf)
    tied = widen(data) == rows_at(largest, ids, np.nan)
    return largest, tied * rows_at(widen(cotangent) / reduced(tied, ids, size).clip(1), ids)


def softmax(data, ids, size):
    largest = reduced(data, ids, size, np.maximum, -np.inf)
    terms = np.exp(widen(data) - rows_at(largest, ids, np.inf))
    return terms / rows_at(reduced(terms, ids, size), ids, 1)
