"""The named cases of the models. Each result is checked against a step that is not wrapped."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.bench.data import host
from jaxops.bench.models import graph, language, recommender
from jaxops.bench.workload import Cases, Workload


def _distance(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(host(actual) - host(expected)) / np.linalg.norm(host(expected)))


def _wrapped(step: Callable[..., Any], deterministic: bool = False) -> Callable[..., Any]:
    return lambda _, *operands: jaxops.accelerate(step, deterministic=deterministic)(*operands)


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
        lambda actual, expected: _distance(actual["words"], expected["words"]),
        tolerance=4 * float(jnp.finfo(jnp.bfloat16).eps),
        traffic=None,
        routed=False,
        reference="float32 by hand",
    )


def _trained(loss: Callable[..., Array], make: Callable[[], tuple], fixed: bool) -> Workload:
    """One step of gradient descent."""
    operands = make()

    def step(params: Any, *batch: Any) -> Any:
        return jax.tree.map(
            lambda x, slope: x - 100 * slope, params, jax.grad(loss)(params, *batch)
        )

    def error(actual: Any, expected: Any) -> float:
        leaves = zip(*map(jax.tree.leaves, (operands[0], actual, expected)))
        return float(np.max([_distance(a - start, b - start) for start, a, b in leaves]))

    return Workload(
        operands,
        _wrapped(step, fixed),
        {"as written": step},
        {},
        error,
        tolerance=2e-3,  # A GPU's matrix products round their operands to 11 bits.
        traffic=None,
        routed=False,
        reference="as written",
        repeatable=fixed,
    )


CASES: Cases = {
    f"model/language/{tokens}/{how}": functools.partial(
        _language, tokens == "padded", how == "ported"
    )
    for tokens in ("text", "padded")
    for how in ("wrapped", "ported")
} | {
    f"model/{name}/{order}-order": functools.partial(_trained, loss, make, order == "fixed")
    for name, loss, make in (
        ("graph", graph.loss, graph.operands),
        ("recommender/zipf", recommender.loss, functools.partial(recommender.operands, "zipf")),
        (
            "recommender/uniform",
            recommender.loss,
            functools.partial(recommender.operands, "uniform"),
        ),
    )
    for order in ("any", "fixed")
}
