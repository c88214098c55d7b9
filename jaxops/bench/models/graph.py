"""A graph attention network of two layers, with 8 heads of width 16, that labels nodes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.bench.data import indices, uniform
from jaxops.bench.workload import on_cpu

_HEADS, _WIDTH, _CLASSES = 8, 16, 40


def operands() -> tuple[Any, ...]:
    """Parameters, features, unsorted senders and receivers, and labels."""
    nodes, features = 2**11 if on_cpu() else 2**18, _HEADS * _WIDTH
    shapes = [(features, features), (_HEADS, _WIDTH), (_HEADS, _WIDTH)]
    params = {
        "layers": [[uniform(3 * k + i, s, 0.3) for i, s in enumerate(shapes)] for k in range(2)],
        "classes": uniform(6, (features, _CLASSES), 0.3),
    }
    edges = (indices(seed, (16 * nodes,), nodes, "uniform") for seed in (7, 8))
    labels = indices(9, (nodes,), _CLASSES, "uniform")
    return params, uniform(10, (nodes, features), 1), *edges, labels


def _layer(x: Array, senders: Array, receivers: Array, mix: Array, *attention: Array) -> Array:
    nodes = len(x)
    heads = (x @ mix).reshape(nodes, _HEADS, _WIDTH)
    sent, received = ((heads * vector).sum(-1) for vector in attention)
    scores = jax.nn.leaky_relu(sent[senders] + received[receivers], 0.2)
    largest = jax.lax.stop_gradient(jax.ops.segment_max(scores, receivers, nodes))
    terms = jnp.exp(scores - largest[receivers])
    weights = terms / jax.ops.segment_sum(terms, receivers, nodes)[receivers]
    messages = weights[..., None] * heads[senders]
    return jax.nn.elu(jax.ops.segment_sum(messages, receivers, nodes).reshape(x.shape))


def loss(params: Any, x: Array, senders: Array, receivers: Array, labels: Array) -> Array:
    for weights in params["layers"]:
        x = _layer(x, senders, receivers, *weights)
    return -jnp.take_along_axis(
        jax.nn.log_softmax(x @ params["classes"]), labels[:, None], 1
    ).mean()
