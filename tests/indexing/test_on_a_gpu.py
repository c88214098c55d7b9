"""What only a GPU can show: the order of its atomics, and offsets beyond 32 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ways import WAYS, assert_rounded_once, draw, gpu_only, reduced, with_gradient

import jaxops
from jaxops import gather, gather_reduce, segment_sum

pytestmark = gpu_only
COUNT, SIZE = 2**17, 1000


def test_each_batch_of_a_cotangent_of_over_2_to_the_32_elements_gets_its_own_data():
    """Slice ``s`` of batch ``b`` is all ``2**b * (1 + s % 2)``. It takes 13 GB."""
    shape, size = (3, 32770, 65536), 64
    indices = np.stack([np.arange(shape[2], dtype="i4") % (size >> b) for b in range(3)])
    factors = 2.0 ** np.arange(3)[:, None] * (1 + np.arange(shape[1]) % 2)

    def gradient(cotangent, indices):
        table = jnp.zeros((shape[1], size), cotangent.dtype)
        return with_gradient(gather)(cotangent, table, indices, axis=1)[1]

    cotangent = jax.jit(lambda x: jnp.broadcast_to(x[..., None], shape))(
        factors.astype(jnp.bfloat16)
    )
    result = jax.jit(jax.vmap(gradient))(cotangent, indices)
    counts = np.stack([np.bincount(row, minlength=size) for row in indices])
    assert_rounded_once(result, factors[..., None] * counts[:, None], "bfloat16")


@pytest.mark.parametrize("implementation", WAYS)
def test_gather_reduce_on_a_table_of_more_than_2_to_the_31_elements(implementation, rng):
    rows, width = 2**21 + 3, 1024
    used = np.int32([0, 2**21 - 1, 2**21, rows - 1])
    picks, content = np.int32([[3, 0, 3], [2, 1, 3]]), draw(rng, (4, width), "bfloat16")
    weights, cotangent = draw(rng, (2, 3), "bfloat16"), draw(rng, (2, width), "bfloat16")

    @jax.jit
    def run(content, indices, weights, cotangent):
        table = jnp.zeros((rows, width), content.dtype).at[used].set(content)
        value, vjp = jax.vjp(
            lambda x, w: gather_reduce(x, indices, weights=w, implementation=implementation),
            table,
            weights,
        )
        in_table, in_weights = vjp(cotangent)
        return value, in_table[used], in_weights, (in_table != 0).any(1).at[used].set(False).any()

    *results, elsewhere = run(content, used[picks], weights, cotangent)
    x, w, ct = (
        content.astype("f8")[picks],
        weights.astype("f8")[..., None],
        cotangent.astype("f8")[:, None],
    )
    for result, exact in zip(results, ((x * w).sum(1), reduced(ct * w, picks, 4), (x * ct).sum(2))):
        assert_rounded_once(result, exact, "bfloat16")
    assert not elsewhere


def edges(reduce, data, ids, **options):
    weights = data[:, 0] if reduce == "sum" else None
    options |= {"segment_ids": ids[::-1], "num_segments": SIZE, "weights": weights}
    return gather_reduce(data[:SIZE], ids, reduce=reduce, **options)


def rounded(x):
    """`x` in thirds, so that it has ties, with the derivative of `x`."""
    return jax.lax.stop_gradient(jnp.round(x * 3) / 3) + (x - jax.lax.stop_gradient(x))


PROGRAMS = {
    "gather": lambda data, ids, **options: gather(data[:SIZE], ids, **options),
    "take_along_axis": lambda data, ids, **options: jaxops.take_along_axis(
        data[:SIZE], jnp.broadcast_to(ids[:, None], data.shape), 0, **options
    ),
    "scatter_add": lambda data, ids, **options: jaxops.scatter_add(
        data[:SIZE], ids, data, **options
    ),
    **{
        f"segment_{name}": functools.partial(getattr(jaxops, f"segment_{name}"), num_segments=SIZE)
        for name in ("sum", "mean", "max", "min", "softmax")
    },
    "bags": lambda data, ids, **options: gather_reduce(data[:SIZE], ids.reshape(-1, 16), **options),
    **{f"edges-{reduce}": functools.partial(edges, reduce) for reduce in ("sum", "mean", "max")},
}


def distinct_results(function, width, rng):
    """How many results differ in their bits, among five runs of a value and a gradient."""
    data = jnp.asarray(rng.standard_normal((COUNT, width), "f4"))
    ids = jnp.asarray(rng.zipf(1.2, COUNT) % SIZE, "i4")

    @jax.jit
    def run(data, ids):
        value, vjp = jax.vjp(lambda x: function(rounded(x), ids), data)
        return value, *vjp(jnp.sin(jnp.arange(value.size, dtype="f4")).reshape(value.shape))

    return len({b"".join(np.asarray(x).tobytes() for x in run(data, ids)) for _ in range(5)})


@pytest.mark.parametrize(
    "implementation, width", [("auto", 1), ("auto", 40), ("xla", 1), ("xla", 40)]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_bits_on_each_run(name, implementation, width, rng):
    function = functools.partial(PROGRAMS[name], implementation=implementation)
    assert distinct_results(function, width, rng) == 1


def test_atomics_do_differ_at_that_size(rng):
    assert distinct_results(lambda x, ids: jax.ops.segment_sum(x, ids, SIZE), 40, rng) > 1


@pytest.mark.parametrize("implementation", WAYS)
@pytest.mark.parametrize("width, is_sorted", [(1, False), (1, True), (8, False)])
def test_2e7_ones(implementation, width, is_sorted):
    ones, ids = jnp.ones((2 * 10**7, width)), jnp.ones(2 * 10**7, "i4")
    total = segment_sum(ones, ids, 2, is_sorted, implementation=implementation)
    assert_rounded_once(total, np.repeat([[0], [2e7]], width, 1))
