"""The pickles that earlier versions made, which are in `pickles/`, and new ones."""

import pathlib
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pickles.make import examples

FOLDER = pathlib.Path(__file__).parent / "pickles"


def assert_usable(things):
    names = things["names"]
    assert len(names) >= 17
    assert all(thing is getattr(jaxops, name) for name, thing in names.items())

    pair, q = things["Split"], things["Quantized"]
    assert type(pair) is jaxops.Split and np.asarray(jax.jit(lambda x: 2 * x)(pair)) == 3 + 2**-29
    assert type(q) is jaxops.Quantized and (q.scale, q.zero_point) == (0.5, 1)
    rows = jax.jit(jaxops.gather)(q, jnp.array([1, 2]))
    np.testing.assert_array_equal(rows.dequantize(), [[1, 1.5], [0, 0]])
    for expected in (
        jaxops.Shape((2, -1)),
        jaxops.FeatureShape(1, 2, 3, 4),
        jaxops.Status(jaxops.StatusCode.INVALID_ARGUMENT, "no"),
    ):
        loaded = things[type(expected).__name__]
        assert (type(loaded), loaded) == (type(expected), expected)

    if "explain" in names:
        real = jax.jit(lambda q: q.dequantize())(things["Quantized by rows"])
        np.testing.assert_array_equal(real, [[0, 0.5], [4, 6]])
        assert type(things["Sites"]) is jaxops.Sites
        assert things["Sites"] == (jaxops.Site("model.py:3", "scatter", None, "no gain"),)


@pytest.mark.parametrize("protocol", [0, 5])
@pytest.mark.parametrize("commit", ["924324e", "e77cc96"])
def test_a_stored_pickle_loads(commit, protocol):
    assert_usable(pickle.loads((FOLDER / f"{commit}-protocol-{protocol}.pickle").read_bytes()))


@pytest.mark.parametrize("protocol", [0, 5])
def test_a_new_pickle_names_no_private_module(protocol):
    data = pickle.dumps(examples(), protocol)
    words = [str(argument) for _, argument, _ in pickletools.genops(data)]
    assert {word.split()[0] for word in words if word.startswith("jaxops")} == {"jaxops"}
    assert_usable(pickle.loads(data))
