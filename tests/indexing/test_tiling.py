"""The tilings that only large problems take, on small ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._kernels.gpu import reduce_runs, tiling


@pytest.fixture
def tilings(monkeypatch):
    """Every problem counts as large. The list gets each tiling that is chosen."""
    for name in "_LARGE", "_TURN_THREADS", "_STREAMING_FROM":
        monkeypatch.setattr(tiling, name, 1)
    monkeypatch.setattr(tiling, "_CACHE_BYTES", 2**12)
    chosen = []

    def for_runs(*args):
        chosen.append(tiling.for_runs(*args))
        return chosen[-1]

    monkeypatch.setattr(reduce_runs, "for_runs", for_runs)
    jax.clear_caches()
    yield chosen
    jax.clear_caches()


@pytest.mark.parametrize("groups", [7, 150], ids=["long runs", "short runs"])
@pytest.mark.parametrize(
    "dtype, heads, width",
    [("float32", 1, 256), ("float32", 4, 192), ("bfloat16", 2, 512), ("float32", 3, 87)],
)
def test_strips_turns_and_streaming(groups, dtype, heads, width, tilings, rng):
    x = rng.integers(-4, 5, (2, 9, heads, width)).astype(jnp.dtype(dtype))
    weights = rng.integers(-2, 3, (201, heads)).astype(x.dtype)
    indices, ids = rng.integers(0, 9, 201), rng.zipf(1.5, 201) % groups
    options = {"weights": weights, "segment_ids": ids, "num_segments": groups}
    result = jax.vmap(
        lambda x: jaxops.gather_reduce(x, indices, dtype="f4", implementation="pallas", **options)
    )(x)
    expected = np.zeros((2, groups, heads, width))
    terms = x[:, indices].astype("f8") * weights.astype("f8")[..., None]
    np.add.at(expected, (slice(None), ids), terms)
    np.testing.assert_array_equal(result, expected)
    [chosen] = tilings
    assert (chosen.strips > 1, chosen.turns > 1) == (width % 8 == 0, groups == 150)
    assert chosen.streaming
