"""jraph's graph convolution and attention network, which label the papers of a citation graph."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.bench.models import step

_FEATURES, _CLASSES, _HEADS = 128, 40, 4


def _labelling(layers: Callable[[Any], Array]) -> step.Step:
    """Trains on a graph of ogbn-arxiv's size, whose largest hub has about 3000 edges."""
    import jraph
    import optax
    from flax import linen

    rng = np.random.default_rng(0)
    papers, citations = step.sized(169_343, 4000), step.sized(1_166_243, 30_000)
    itself = np.arange(papers, dtype=np.int32)
    graph = jraph.GraphsTuple(
        nodes=rng.standard_normal((papers, _FEATURES), np.float32),
        edges=None,
        senders=np.append(step.skewed(rng, papers, citations, 1.2), itself),
        receivers=np.append(step.skewed(rng, papers, citations, 2), itself),
        globals=None,
        n_node=np.array([papers]),
        n_edge=np.array([citations + papers]),
    )

    class Network(linen.Module):
        @linen.compact
        def __call__(self, graph: Any) -> Array:
            return layers(graph)

    def loss(params: Any, graph: Any, labels: Array) -> Array:
        logits = Network().apply(params, graph)
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))

    params = step.drawn(rng, jax.eval_shape(lambda g: Network().init(jax.random.key(0), g), graph))
    return step.training(loss, params, graph, rng.integers(_CLASSES, size=papers, dtype=np.int32))


def convolution() -> step.Step:
    """Three layers of `jraph.GraphConvolution`."""
    import jraph
    from flax import linen

    def hidden(nodes: Array) -> Array:
        return jax.nn.relu(linen.Dense(step.sized(256, 64))(nodes))

    def layers(graph: Any) -> Array:
        for update in hidden, hidden, linen.Dense(_CLASSES):
            graph = jraph.GraphConvolution(update)(graph)
        return graph.nodes

    return _labelling(layers)


def attention() -> step.Step:
    """Two layers of `jraph.GAT`, with four heads."""
    import jraph
    from flax import linen

    width = step.sized(32, 16)

    def heads(nodes: Array) -> Array:
        return linen.Dense(_HEADS * width)(nodes).reshape(-1, _HEADS, width)

    def scores(sent: Array, received: Array, _: None) -> Array:
        pairs = jnp.concatenate((sent, received), axis=-1)
        return jax.nn.leaky_relu(linen.Dense(1)(pairs))

    def layers(graph: Any) -> Array:
        layer = jraph.GAT(heads, scores)
        return linen.Dense(_CLASSES)(layer(layer(graph)).nodes)

    return _labelling(layers)
