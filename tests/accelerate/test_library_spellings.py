"""What jraph, SchNet, Keras, SciPy's interpolation and JAX's sparse arrays write, in plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

from comparison import (
    assert_same,
    assert_same_with_derivatives,
    largest_array,
    lax_sums,
    ops,
    primitives,
    some,
    used_equations,
)
from jaxops import accelerate, explain

pytestmark = pytest.mark.usefixtures("quick_compiler")

NODES, EDGES = 5, 64


def edges(rng):
    """The row 2 has no edge, and some indices are out of range."""
    senders, receivers = rng.choice([0, 1, 3, 4], (2, EDGES)).astype("i4")
    senders[:3], receivers[3:6] = (7, -1, -9), (7, -1, -9)
    return senders, receivers


def normal(rng, *shape):
    return rng.standard_normal(shape, "f4")


def gradients(loss, count):
    return accelerate(jax.grad(loss, range(count))), jax.grad(accelerate(loss), range(count))


def softmax(logits, ids, shift=None):
    largest = jax.ops.segment_max(logits, ids, NODES)
    terms = jnp.exp(logits - largest[ids if shift is None else shift])
    return terms / jax.ops.segment_sum(terms, ids, NODES)[ids]


def attention(x, w, senders, receivers):
    sent = x[senders]
    logits = jnp.matmul(jnp.concatenate([sent, x[receivers]], -1), w, precision="highest")
    weights = softmax(jax.nn.leaky_relu(logits), receivers)
    return jax.ops.segment_sum(sent * weights, receivers, NODES)


def test_attention_stores_no_rows_and_an_unread_nan_reaches_no_gradient(rng):
    def loss(*args):
        return jnp.sin(attention(*args)).sum()

    args = normal(rng, NODES, 2, 4), normal(rng, 8, 1) / 4, *edges(rng)
    args[0][2] = np.nan
    expected = jax.jit(jax.grad(loss, range(2)))(*args)
    assert all(np.isfinite(x).all() for x in expected)
    for gradient in gradients(loss, 2):
        assert_same(jax.jit(gradient)(*args), expected)
        equations = used_equations(gradient, *args)
        assert largest_array(gradient, *args) < EDGES * 8
        assert not any(e.primitive is lax.eq_p for e in equations), "The maximum has a gradient."
        dots = [eqn for eqn in equations if eqn.primitive is lax.dot_general_p]
        assert {eqn.params["precision"] for eqn in dots} == {(lax.Precision.HIGHEST,) * 2}
        assert all(EDGES not in x.aval.shape for eqn in dots for x in eqn.invars)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i, j: softmax(x, i, shift=j),
        lambda x, i, j: jnp.exp(x - jax.ops.segment_max(x, i, NODES)[i]),
    ],
    ids=["another maximum", "no quotient"],
)
def test_a_maximum_that_does_not_cancel_keeps_its_gradient(function, rng):
    assert_same_with_derivatives(function, normal(rng, EDGES) / 4, *edges(rng))


def summed(terms, ids):
    return jax.ops.segment_sum(terms, ids, NODES)


# `x` is a table, and `f` has a row for each edge.
FUSED = {
    "a weight for each element": lambda x, f, i, j: summed(x[i] * f, j),
    "outer product": lambda x, f, i, j: summed(x[i][:, :, None] * f[:, None, :3], j),
    "scalars": lambda x, f, i, j: summed(x[:, 0][i] * f[:, 0], j),
    "bags of scalars": lambda x, f, i, j: x[:, 0][i.reshape(8, 8)].sum(1),
    "edges of two kinds": lambda x, f, i, j: summed(jnp.concatenate([x[i[:9]], f[9:]]), j),
    "a table less a sum": lambda x, f, i, j: x.at[j].subtract(x[i]),
    "maximum": lambda x, f, i, j: jax.ops.segment_max(x[i], j % 5, NODES),
    "minimum": lambda x, f, i, j: jax.ops.segment_min(jnp.take(x, i, axis=0), j % 5, NODES),
}


@pytest.mark.parametrize("name", FUSED)
def test_other_sums_of_gathered_rows(name, rng):
    args = normal(rng, NODES, 4), normal(rng, EDGES, 4), *edges(rng)
    # lax's derivative of an extreme that is NaN is not defined.
    if name == "minimum" or name not in some(FUSED, 4):
        assert_same(accelerate(FUSED[name])(*args), jax.jit(FUSED[name])(*args))
    else:
        assert_same_with_derivatives(FUSED[name], *args)
    assert ops(FUSED[name], *args) == ["gather_reduce"]


@pytest.mark.parametrize("extreme", [jax.ops.segment_max, jax.ops.segment_min])
def test_the_gradient_of_an_extreme_stores_no_rows_and_shares_ties(extreme, rng):
    def loss(x, i, j):
        return jnp.sin(extreme(x[i], j, NODES)[:2]).sum()

    args = normal(rng, NODES, 4).round(), *edges(rng)
    args[0][2] = np.nan
    for gradient in gradients(loss, 1):
        assert_same(jax.jit(gradient)(*args), jax.jit(jax.grad(loss, [0]))(*args))
        assert largest_array(gradient, *args) < EDGES * 4


def test_a_mean_counts_each_edge_once(rng):
    def mean(x, i, j):
        return summed(x[i], j) / jnp.maximum(summed(jnp.ones_like(x[i]), j), 1)

    args = normal(rng, NODES, 4), *edges(rng)
    assert_same(accelerate(mean)(*args), jax.jit(mean)(*args))
    assert largest_array(accelerate(mean), *args) == EDGES


@pytest.mark.parametrize("nodes", [NODES, EDGES], ids=["small table", "large table"])
def test_a_masked_row_times_an_infinity_is_still_nan(nodes, rng):
    def function(x, f, i, j):
        rows = jnp.where((i != 3)[:, None], x[i], 0)
        return summed(rows * f, j), (rows * x[j]).sum(1)

    x, f, i, j = normal(rng, nodes, 4), normal(rng, EDGES, 4), *edges(rng)
    i[9], j[9], f[9, 0], x[2, 1] = 3, 2, np.inf, np.inf
    expected = jax.jit(function)(x, f, i, j)
    assert all(np.isnan(array).sum() == 1 for array in expected)
    assert_same(accelerate(function)(x, f, i, j), expected)


def test_debug_nans_sees_no_fill_value_that_goes_unread(rng):
    def loss(x, f, i):
        return summed(jnp.where((i >= 0)[:, None], jnp.take(x, i, axis=0), 0) * f, i).sum()

    args = normal(rng, NODES, 4), normal(rng, EDGES, 4), edges(rng)[0] % NODES
    with jax.debug_nans(True):
        gradient = jax.grad(accelerate(loss), 1)(*args)
    np.testing.assert_array_equal(gradient, args[0][args[2]])


def padded(rows, before, after):
    return jnp.pad(rows, ((before, after), (0, 0)))


# Each has a row for each edge, and the last is padding.
PADDED = {
    "rows": lambda x, i: padded(x[i[1:]], 0, 1),
    "sums of rows": lambda x, i: padded(x[i[1:]], 0, 1).sum(1, keepdims=True),
    "products": lambda x, i: padded(x[i[1:]], 0, 1) @ x[:4],
    "a slice": lambda x, i: jnp.concatenate([x[i[1:]], padded(x[i], 1, 0)])[:EDGES],
}


@pytest.mark.parametrize("name", PADDED)
def test_padding_times_an_infinity_is_still_nan(name, rng):
    def function(x, f, i):
        rows = PADDED[name](x, i)
        elsewhere = padded(x[i[:1]], EDGES - 1, 0)[:, : rows.shape[1]]
        return summed(rows * f, i), summed(rows * elsewhere, i)

    args = normal(rng, NODES, 4).round(), np.ones((EDGES, 1), "f4"), edges(rng)[0]
    args[1][-1] = np.inf
    expected = jax.jit(function)(*args)
    assert np.isnan(expected[0]).any()
    assert_same(accelerate(function)(*args), expected)


def test_a_weight_that_is_a_product_of_integers(rng):
    def function(x, i, j):
        return summed(x[i] * lax.mul(i, j, out_dtype="f4")[:, None], j)

    assert ops(function, normal(rng, NODES, 4), *edges(rng)) == ["gather_reduce"]


def test_a_difference_of_close_rows_keeps_its_digits(rng):
    def function(x, w, i, j):
        return summed((x[i] - x[j]) * w, j), summed((x[i] + -x[j]) * w, j)

    args = jnp.asarray(1e5 + normal(rng, NODES, 4)), normal(rng, EDGES, 1), *edges(rng)
    assert_same(accelerate(function)(*args), function(*args))


def test_a_product_before_a_scatter_leaves_a_row_without_edges_zero(rng):
    def function(f, w, j):
        return summed(jnp.matmul(f, w, precision="highest"), j)

    args = normal(rng, EDGES, 4), normal(rng, 4, 4), edges(rng)[1]
    args[1][0, 0] = np.nan
    assert [site.pattern for site in explain(function, *args)] == ["product and scatter-add"]
    assert_same(accelerate(function)(*args), function(*args))


def test_the_gradient_of_a_layer_on_nodes_and_edges_has_no_wide_product(rng):
    def loss(x, f, w, i, j):
        joined = jnp.concatenate([x[i], x[j], f], -1)
        return jnp.sin(jnp.matmul(joined, w, precision="highest")).sum()

    args = normal(rng, NODES, 4), normal(rng, EDGES, 4), normal(rng, 12, 4) / 4, *edges(rng)
    for gradient in gradients(loss, 3):
        assert_same(jax.jit(gradient)(*args), jax.grad(loss, range(3))(*args))
        assert largest_array(gradient, *args) == EDGES * 4


def test_a_product_stays_on_the_edges_unless_moving_it_pays(rng):
    def patterns(nodes, width):
        args = np.ones((nodes, 4), "f4"), np.ones((4, width), "f4"), edges(rng)[0]
        return [site.pattern for site in explain(lambda x, w, i: x[i] @ w, *args)]

    assert patterns(32, 8) == ["gather and product"]
    assert patterns(33, 8) == patterns(32, 9) == ["gather"]


def test_interpolation_keeps_its_own_gathers():
    def function(image, points):
        return jax.scipy.ndimage.map_coordinates(image, list(points), 1)

    def compiled(f):
        text = jax.jit(f).lower(jnp.ones((9, 9)), jnp.ones((2, 99))).compile().as_text()
        return [text.count(f" {name}(") for name in ("gather", "fusion", "remainder")]

    assert compiled(accelerate(function)) == compiled(function)


def test_the_gradient_of_an_interpolation_shares_its_positions(rng):
    def loss(image, points):
        return jnp.sin(jax.scipy.ndimage.map_coordinates(image, list(points), 1)).sum()

    args, gradient = (normal(rng, 9, 9), 4 + 3 * normal(rng, 2, 6, 7)), jax.grad(loss, (0, 1))
    assert_same(accelerate(gradient)(*args), jax.jit(gradient)(*args))
    equations = used_equations(accelerate(gradient), *args)
    assert not any(eqn.primitive is lax.gather_p for eqn in equations)


OFFSETS, COLUMNS = np.int32([0, 2, 2, 5]), np.int32([0, 3, 1, 1, 3, 0])
ROWS = np.int32([0, 0, 2, 2, 2, 3])  # The last entry is padding.
MATRICES = {
    "BCOO": lambda data: sparse.BCOO((data, np.stack([ROWS, COLUMNS], 1)), shape=(3, 4)),
    "BCSR": lambda data: sparse.BCSR((data, COLUMNS, OFFSETS), shape=(3, 4)),
    "COO": lambda data: sparse.COO(
        (data[:5], ROWS[:5], COLUMNS[:5]), shape=(3, 4), rows_sorted=True
    ),
    "CSR": lambda data: sparse.CSR((data[:5], COLUMNS[:5], OFFSETS), shape=(3, 4)),
}


@pytest.mark.parametrize(
    "name, shape",
    some([("BCOO", (4, 3)), ("BCOO", (4,)), ("COO", (4,)), ("CSR", (4, 3)), ("BCSR", (4, 3))], 2),
)
def test_sparse_products_have_a_fixed_order(name, shape, rng):
    def loss(data, x):
        return jnp.sin(MATRICES[name](data) @ x).sum()

    args, ordered = (normal(rng, 6), normal(rng, *shape)), {"deterministic": True}
    expected = jax.jit(jax.value_and_grad(loss, (0, 1)))(*args)
    for form in (
        accelerate(jax.value_and_grad(loss, (0, 1)), **ordered),
        jax.value_and_grad(accelerate(loss, **ordered), (0, 1)),
    ):
        assert_same(jax.jit(form)(*args), expected)
        assert "gather_sum" in primitives(form, *args) and lax_sums(form, *args) == 0
    assert ops(loss, *args).count("gather_reduce") == name.startswith("B")


def test_a_sparse_product_of_8_bit_floats():
    def function(data, x):
        options = {"dimension_numbers": (([1], [0]), ([], [])), "preferred_element_type": "f4"}
        return sparse.bcoo_dot_general(MATRICES["BCOO"](data), x, **options)

    args = (np.ones(n, jnp.float8_e4m3fn) for n in (6, 4))
    np.testing.assert_array_equal(accelerate(function)(*args), [2, 0, 3])


BATCHED = [((5, 2, 4), (([2], [2]), ([0], [1]))), ((4, 5), (([2], [0]), ([], [])))]


@pytest.mark.parametrize(
    "kind, layout", some(itertools.product([sparse.BCOO, sparse.BCSR], BATCHED), 4)
)
def test_sparse_products_with_a_batch(kind, layout, rng):
    shape, numbers = layout
    matrix = kind.fromdense(normal(rng, 2, 3, 4) * (rng.random((2, 3, 4)) < 0.5), n_batch=1)
    dot = sparse.bcoo_dot_general if kind is sparse.BCOO else sparse.bcsr_dot_general

    def function(data, x):
        own = kind((data, *jax.tree.leaves(matrix)[1:]), shape=matrix.shape)
        return dot(own, x, dimension_numbers=numbers)

    args = matrix.data, normal(rng, *shape)
    assert "gather_reduce" in ops(function, *args)
    assert_same_with_derivatives(function, *args)
