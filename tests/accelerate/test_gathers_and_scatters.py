"""Random lax gathers and scatters keep their meanings, and are really rewritten."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

from comparison import (
    assert_same,
    assert_same_with_derivatives,
    lax_sums,
    ops,
    primitives,
    some,
    used_equations,
    with_derivatives,
)
from jaxops import accelerate, explain

pytestmark = pytest.mark.usefixtures("quick_compiler")

SEEDS = range(4 * int(os.environ.get("JAXOPS_STACKS", 1)))
MODES = "fill", "clip", "promise_in_bounds"


def whole_numbers(rng, shape, dtype):
    return jnp.asarray(rng.integers(-3, 4, shape)).astype(dtype)


def draw_access(rng, windows):
    """A table's shape, indices, slice sizes and the fields of lax's dimension numbers."""
    shape = tuple(rng.integers(2, 5, rng.integers(1, 5)).tolist())
    dims = rng.permutation(len(shape)).tolist()
    mapped = dims[: rng.integers(1, min(len(shape), 3) + 1)]
    batch = sorted(d for d in dims[len(mapped) :] if rng.random() < 0.4)
    sizes = list(shape)
    for d in range(len(shape)):
        if d in batch or d == mapped[0] or (d in mapped and rng.random() < 0.7):
            sizes[d] = 1
        if windows and d not in batch and rng.random() < 0.5:
            sizes[d] = int(rng.integers(1, shape[d] + 1))
    collapsed = [d for d, n in enumerate(sizes) if n == 1 and d not in batch and rng.random() < 0.7]
    listed = [(None, int(n)) for n in rng.integers(2, 4, rng.integers(1, 3))]
    axes = [*listed, *((d, shape[d]) for d in batch)]
    axes = [axes[k] for k in rng.permutation(len(axes))]
    index_batch = [[d for d, _ in axes].index(d) for d in batch]
    size = (*(n for _, n in axes), len(mapped))
    inside = rng.integers(0, [shape[d] - sizes[d] + 1 for d in mapped], size)
    indices = np.where(rng.random(size) < 0.2, rng.integers(-6, 8, size), inside)
    indices = indices.astype(rng.choice(["i4", "i4", "i2", "i1", "u1"]))
    count = len(shape) - len(collapsed) - len(batch)
    offsets = sorted(rng.permutation(count + len(axes))[:count].tolist())
    return (
        shape,
        indices,
        sizes,
        tuple(map(tuple, (offsets, collapsed, mapped, batch, index_batch))),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_gathers(seed):
    rng, deterministic = np.random.default_rng(seed), seed % 2 == 1
    shape, indices, sizes, numbers = draw_access(rng, windows=deterministic)
    function = functools.partial(
        lax.gather,
        dimension_numbers=lax.GatherDimensionNumbers(*numbers),
        slice_sizes=sizes,
        mode=MODES[seed % 3],
        fill_value=rng.choice([None, 7]),
    )
    table = whole_numbers(rng, shape, rng.choice(["f4", "bfloat16", "f2", "c8"]))
    assert primitives(accelerate(function, deterministic=deterministic), table, indices) == {
        "gather"
    }
    assert_same_with_derivatives(function, table, indices, deterministic=deterministic)


SCATTERS = {
    lax.scatter_add: "scatter_add",
    lax.scatter_max: "segment_max",
    lax.scatter_sub: "scatter_add",
    lax.scatter_min: "segment_min",
}


def draw_scatter(rng, scatter, mode, windows, dtype):
    shape, indices, sizes, numbers = draw_access(rng, windows)
    table = whole_numbers(rng, shape, dtype)
    rows = lax.gather(table, indices, lax.GatherDimensionNumbers(*numbers), sizes)
    numbers = lax.ScatterDimensionNumbers(*numbers)
    function = functools.partial(scatter, dimension_numbers=numbers, mode=mode)
    last = np.int32([shape[d] - sizes[d] for d in numbers.scatter_dims_to_operand_dims])
    return function, last, table, indices, whole_numbers(rng, rows.shape, dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_scatters(seed):
    rng, deterministic = np.random.default_rng(seed), seed % 5 < 3
    scatter, op = list(SCATTERS.items())[seed % 4]
    dtype = rng.choice(["f4", "bfloat16", "c8"] if op == "scatter_add" else ["f4", "bfloat16"])
    # lax's derivative of a maximum can divide by zero for an index that breaks its promise.
    mode = MODES[seed % 3 if op == "scatter_add" else seed % 3 % 2]
    function, last, *args = draw_scatter(rng, scatter, mode, deterministic, dtype)
    if not deterministic and (op != "scatter_add" or seed % 3):
        start = {"scatter_add": 0, "segment_max": -np.inf, "segment_min": np.inf}[op]
        onto = function
        function = lambda table, *rest: onto(jnp.full_like(table, start), *rest)  # noqa: E731

    def clipped_first(table, indices, updates):
        """Before JAX 0.12, that derivative also divides by zero for an index that it clips."""
        return function(table, jnp.clip(indices, 0, last), updates)

    oracle = clipped_first if mode == "clip" and op != "scatter_add" else None
    assert ops(accelerate(function, deterministic=deterministic), *args) == [op]
    assert_same_with_derivatives(function, *args, deterministic=deterministic, oracle=oracle)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_the_last_of_several_overwrites_wins(seed):
    """That is XLA's own order on a CPU."""
    rng = np.random.default_rng(seed)
    function, _, *args = draw_scatter(rng, lax.scatter, MODES[seed % 3], False, "f4")
    ordered = accelerate(function, deterministic=True)
    assert (ops(function, *args), ops(ordered, *args)) == ([None], ["segment_max"])
    on_cpu = jax.device_put(args, jax.devices("cpu")[0])
    np.testing.assert_array_equal(ordered(*args), function(*on_cpu))


def test_a_promise_clips_forward_and_drops_backward():
    table, indices = jnp.float32([1, 2, 4]), jnp.int32([1, 1, 7])
    value, gradient = jax.value_and_grad(accelerate(lambda x: x[indices].sum()))(table)
    assert (value, gradient.tolist()) == (8, [0, 2, 0])


@pytest.mark.parametrize("mode", some(MODES, 2))
@pytest.mark.parametrize("limit, added", [(0, 4), (0, 3), (1, 4)])
def test_only_the_usual_count_from_the_end_moves_into_the_op(mode, limit, added):
    def function(x, i):
        at = x.at[jnp.where(i < limit, i + added, i)]
        return at.get(mode=mode, wrap_negative_indices=False)

    args = jnp.arange(8.0).reshape(4, 2), jnp.int32([-9, -5, -4, -1, 0, 0, 3, 4])
    for form in function, jax.grad(lambda *xs: jnp.sin(function(*xs)).sum()):
        used = {eqn.primitive for eqn in used_equations(accelerate(form), *args)}
        assert (lax.select_n_p in used) == ((limit, added) != (0, 4))
    assert_same_with_derivatives(function, *args)


def counted(i, test=None):
    return lax.select((i if test is None else test) < 0, i + 4, i)


@pytest.mark.parametrize(
    "indices",
    [
        lambda i: lax.reshape(counted(i), (4, 1), dimensions=(1, 0)),
        lambda i: lax.broadcast_in_dim(counted(i), (3, 2, 2, 1), (1, 2)),
        lambda i: counted(i, test=-i).reshape(4, 1),
    ],
    ids=["moved", "moved and repeated", "another_array"],
)
def test_other_steps_on_the_indices_are_kept(indices):
    def function(x, i):
        return lax.gather(x, indices(i), lax.GatherDimensionNumbers((), (0,), (0,)), (1,))

    args = jnp.arange(4.0), jnp.int32([[0, -1], [1, 2]])
    assert_same(accelerate(function)(*args), jax.jit(function)(*args))


def test_the_table_shares_the_gradient_of_a_maximum_that_it_ties_for():
    def largest(data):
        return jax.ops.segment_max(data, jnp.int32([0, 0]), 1)[0]

    np.testing.assert_allclose(jax.grad(accelerate(largest))(jnp.full(2, -np.inf)), [1 / 3, 1 / 3])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("outside", [False, True])
def test_a_token_that_is_used_4096_times_gets_a_gradient_of_4096(dtype, outside):
    def loss(table, tokens):
        return jnp.tanh(jnp.take(table, tokens, axis=0)).astype("f4").sum()

    gradient = jax.grad(accelerate(loss)) if outside else accelerate(jax.grad(loss))
    result = gradient(jnp.zeros((3, 2), dtype), jnp.ones(4096, "i4"))
    assert result.tolist() == [[0, 0], [4096, 4096], [0, 0]]


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i: x.at[i].get(unique_indices=True),
        lambda x, i: x[lax.axis_index("batch") // 2],
    ],
    ids=["unique", "axis_index"],
)
def test_an_outer_vmap_can_make_any_indices_meet(read):
    def total(x):
        mapped = jax.vmap(accelerate(read, deterministic=True), (None, 0), axis_name="batch")
        return mapped(x, np.int32([[0, 1], [1, 0]])).sum()

    assert lax_sums(jax.grad(total), jnp.ones(3)) == 0


def test_one_row_under_an_outer_vmap():
    def loss(table, tokens):
        return jax.vmap(accelerate(lambda token: table[token]))(tokens).astype("f4").sum()

    result = jax.grad(loss)(jnp.zeros((3, 1), jnp.bfloat16), jnp.full(1000, -2))
    assert result.tolist() == [[0], [1000], [0]]


X, I = jnp.arange(12.0).reshape(4, 3), jnp.int32([3, 0, 3, 9])  # noqa: E741


@pytest.mark.parametrize(
    "function",
    [lambda x, i: x[i, 1 - i], lambda x, i: lax.dynamic_slice(x, (i - 1, 1), (2, 2)), jnp.roll],
    ids=["element", "window", "roll"],
)
def test_any_slice_has_a_fixed_order_under_an_outer_vmap(function):
    def mapped(f):
        return with_derivatives(lambda x: jax.vmap(f, (None, 0))(x, I))

    ordered = mapped(accelerate(function, deterministic=True))
    assert lax_sums(mapped(function), X) > 0 == lax_sums(ordered, X)
    assert_same(jax.jit(ordered)(X), jax.jit(mapped(function))(X))
    assert ops(function, X, I[0]) == []


def test_what_is_in_the_hosts_memory_stays_with_lax():
    def function(*args):
        x, i, one = jax.device_put(args, jax.memory.Space.Host)
        row = lax.dynamic_index_in_dim(x, one, allow_negative_indices=False)
        return row, lax.gather(x, i, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 3))

    assert ops(function, X, I[:, None], I[0]) == [None]


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x: jax.vmap(lambda i: lax.dynamic_slice(x, (i, 0), (2, 3)))(I), "parts of rows"),
        (lambda x: x.astype(int)[I], "too small"),
        (lambda x: x.at[I[:2]].add(1, unique_indices=True), "no two"),
        (lambda x: x.at[I].multiply(x), "no product"),
        (lambda x: x.at[I].apply(jnp.sin), "applies a function"),
        (lambda x: x.at[I[:2]].max(x[:2]), "in place"),
        (lambda x: x.astype("i1").at[I].add(1), "exact in any order"),
        (lambda x: jax.random.key_data(jax.random.split(jax.random.key(0), 4)[I]), "key"),
    ],
)
def test_what_is_left_alone_is_unchanged_and_has_a_reason(function, reason):
    [site] = explain(function, X)
    assert site.op is None and reason in site.reason
    assert not primitives(accelerate(function), X)
    assert_same(accelerate(function)(X), function(X))


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (3, 3), (1, 1), "SAME").sum()


def into_ref(write):
    def function(x):
        ref = jax.new_ref(x)
        ref[I[0]] = x[0]
        write(ref, I % 4, x)
        return ref[...]

    return function


@pytest.mark.parametrize(
    "function, name",
    [
        (lambda x: x.at[I].multiply(x), "scatter-mul"),
        (into_ref(jax.ref.addupdate), "write to a ref"),
        (into_ref(jax.ref.set), "write to a ref"),
        (
            lambda x: sparse.BCOO((x[:, 0], jnp.stack([I, I], 1)), shape=(4, 4)).todense(),
            "bcoo_todense",
        ),
        (jax.custom_batching.sequential_vmap(lambda x: x.at[I].add(x)), "scatter-add"),
    ],
)
def test_an_order_that_cannot_be_fixed_raises_with_its_line(function, name):
    ordered = accelerate(function, deterministic=True)
    with pytest.raises(ValueError, match=rf"deterministic=True .*{name} at .*test_gathers_and_sc"):
        ordered(X)
    assert ops(ordered, X) == [None]


def test_overlapping_windows_raise_for_a_gradient_on_either_side():
    ordered = functools.partial(accelerate, deterministic=True)
    assert_same(ordered(pooled)(X), pooled(X))
    for gradient in ordered(jax.grad(pooled)), jax.grad(ordered(pooled)):
        with pytest.raises(ValueError, match=r"deterministic=True .*pooling at .*test_gathers_and"):
            gradient(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.top_k(x, 2)[0],
        jnp.sort,
        lambda x: jax.scipy.ndimage.map_coordinates(x, [I / 2, I / 3], 1),
        lambda x: jnp.interp(x, jnp.arange(4.0) * 3, x[:, 0]),
    ],
    ids=["top_k", "sort", "map_coordinates", "interp"],
)
def test_the_gradients_of_jaxs_own_functions(function):
    gradient = jax.grad(lambda x: (function(x) ** 2).sum())
    ordered = accelerate(gradient, deterministic=True)
    assert lax_sums(gradient, X) > 0 == lax_sums(ordered, X)
    assert_same(ordered(X), gradient(X))


def test_a_large_gather_takes_the_kernel_only_where_nothing_would_fuse():
    specs = jax.ShapeDtypeStruct((2**15, 1024), "f4"), jax.ShapeDtypeStruct((2**15,), "i4")

    def has_kernel(function):
        traced = jax.jit(accelerate(function)).trace(*specs)
        return "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()

    assert has_kernel(lambda x, i: x[i]) and has_kernel(jax.jit(lambda x, i: x[i]))
    assert not has_kernel(lambda x, i: jnp.tanh(x[i]))
    assert not has_kernel(lambda x, i: jnp.tanh(x)[i])
