"""Pickles every public class and function of the jaxops that is on the path.

To store those of a release, run ``PYTHONPATH=<its checkout> python make.py <its commit>`` here.
"""

import pathlib
import pickle
import sys

import jax.numpy as jnp
import numpy as np

import jaxops


def examples():
    names = [name for name in jaxops.__all__ if not name.endswith("_p")]
    things = {
        "names": {name: getattr(jaxops, name) for name in names},
        "Split": jaxops.split(1.5 + 2**-30),
        "Quantized": jaxops.Quantized(jnp.uint8([[1, 2], [3, 4]]), 0.5, 1),
        "Shape": jaxops.Shape((2, -1)),
        "FeatureShape": jaxops.FeatureShape(1, 2, 3, 4),
        "Status": jaxops.Status(jaxops.StatusCode.INVALID_ARGUMENT, "no"),
    }
    if "explain" in names:  # The first release had neither this nor a scale for each row.
        things["Quantized by rows"] = jaxops.Quantized(
            np.uint8([[1, 2], [3, 4]]), np.float32([[0.5], [2]]), 1
        )
        sites = jaxops.explain(lambda x, i: x.at[i].add(1), jnp.ones(3), jnp.arange(2))
        things["Sites"] = type(sites)([type(sites[0])("model.py:3", "scatter", None, "no gain")])
    return things


if __name__ == "__main__":
    for protocol in 0, 5:
        path = pathlib.Path(f"{sys.argv[1]}-protocol-{protocol}.pickle")
        path.write_bytes(pickle.dumps(examples(), protocol))
