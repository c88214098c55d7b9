"""A recommender: four bags of 32 ids, each from a table of its own, and three dense layers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.bench.data import between, indices, uniform
from jaxops.bench.workload import on_cpu

_TABLES, _BAG, _WIDTH = 4, 32, 128


def operands(spread: str) -> tuple[Any, ...]:
    """Parameters, the ids for each table, and the rates of clicks. `spread` is that of the ids."""
    rows, batch = (2**12, 2**8) if on_cpu() else (2**18, 2**14)
    shapes = [(_TABLES * _WIDTH, 512), (512, 256), (256,)]
    params = {
        "tables": [uniform(k, (rows, _WIDTH), 0.1) for k in range(_TABLES)],
        "layers": [uniform(10 + k, shape, 0.1) for k, shape in enumerate(shapes)],
    }
    ids = [indices(20 + k, (batch, _BAG), rows, spread) for k in range(_TABLES)]
    return params, ids, between(30, (batch,), 0, 1)


def loss(params: Any, ids: list[Array], clicks: Array) -> Array:
    bags = [jnp.take(table, own, axis=0).sum(1) for table, own in zip(params["tables"], ids)]
    x, (*hidden, last) = jnp.concatenate(bags, 1), params["layers"]
    for weights in hidden:
        x = jax.nn.gelu(x @ weights)
    logits = x @ last
    return (jax.nn.softplus(logits) - clicks * logits).mean()
