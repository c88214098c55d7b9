"""The named cases of the models. Each result is checked against a step that is not wrapped."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.bench.data import distance
from jaxops.bench.models import (
    atoms,
    citations,
    language,
    molecules,
    recommender,
    registration,
    regression,
)
from jaxops.bench.workload import Cases, Workload


def _wrapped(step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: jaxops.accelerate(step)(*operands)


def _language(padded: bool, ported: bool = False) -> Workload:
    """If it is `ported`, the model calls `jaxops.gather` itself, and nothing is wrapped."""

    def in_float32(table: Array, tokens: Array, axis: int) -> Array:
        return jnp.take(table.astype(np.float32), tokens, axis).astype(table.dtype)

    step = functools.partial(language.gradient, jnp.take)
    return Workload(
        language.operands(padded),
        (lambda _, *xs: language.gradient(jaxops.gather, *xs)) if ported else _wrapped(step),
        {"as written": step, "float32 by hand": functools.partial(language.gradient, in_float32)},
        {},
        lambda actual, expected: distance(actual["words"], expected["words"]),
        tolerance=4 * float(jnp.finfo(jnp.bfloat16).eps),
        traffic=None,
        routed=False,
        reference="float32 by hand",
    )


CASES: Cases = {
    f"model/language/{tokens}/{how}": functools.partial(
        _language, tokens == "padded", how == "ported"
    )
    for tokens in ("text", "padded")
    for how in ("wrapped", "ported")
} | {
    "model/jraph/convolution": citations.convolution,
    "model/jraph/attention": citations.attention,
    "model/jraph/molecules": molecules.schnet,
    "model/jax-md/lennard-jones": atoms.lennard_jones,
    "model/e3nn/potential": atoms.equivariant,
    "model/nnx/recommender": recommender.clicks,
    "model/numpyro/regression": regression.hierarchical,
    "model/ndimage/registration": registration.volumes,
}
