"""A network like SchNet, on jraph, that learns the energies of a padded batch of molecules."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.bench.models import step

_ELEMENTS, _BASIS, _LAYERS, _CUTOFF = 5, 32, 3, 5.0


def _molecule(rng: np.random.Generator) -> Any:
    """It has 9 to 29 atoms, as in QM9, and an edge for each pair within the cutoff."""
    import jraph

    atoms = rng.integers(9, 30)
    places = rng.normal(0, 1.6, (atoms, 3)).astype(np.float32)
    distances = np.linalg.norm(places[:, None] - places, axis=-1)
    receivers, senders = np.argwhere((distances > 0) & (distances < _CUTOFF)).T.astype(np.int32)
    elements = rng.choice(_ELEMENTS, atoms, p=[0.51, 0.35, 0.08, 0.05, 0.01]).astype(np.int32)
    return jraph.GraphsTuple(
        nodes={"elements": elements, "places": places},
        edges=None,
        senders=senders,
        receivers=receivers,
        globals=rng.standard_normal(1, np.float32),
        n_node=np.array([atoms]),
        n_edge=np.array([len(senders)]),
    )


def schnet() -> step.Step:
    """A fifth of the edges are padding, and all of those join one node."""
    import jraph
    from flax import linen

    rng, width = np.random.default_rng(0), step.sized(128, 64)
    batch = jraph.batch_np([_molecule(rng) for _ in range(step.sized(1024, 64))])
    counts = batch.n_node.sum() * 5 // 4, batch.n_edge.sum() * 5 // 4, len(batch.n_node) + 1
    batch = jraph.pad_with_graphs(batch, *map(int, counts))

    def dense_pair(x: Array, outputs: int) -> Array:
        return linen.Dense(outputs)(jax.nn.softplus(linen.Dense(width)(x)) - np.log(2.0))

    class Network(linen.Module):
        @linen.compact
        def __call__(self, graph: Any) -> Array:
            places, atoms = graph.nodes["places"], len(graph.nodes["places"])
            lengths = jnp.linalg.norm(places[graph.senders] - places[graph.receivers], axis=-1)
            basis = jnp.exp(-10 * (lengths[:, None] - jnp.linspace(0, _CUTOFF, _BASIS)) ** 2)
            x = linen.Embed(_ELEMENTS, width)(graph.nodes["elements"])
            for _ in range(_LAYERS):
                messages = linen.Dense(width)(x)[graph.senders] * dense_pair(basis, width)
                x += dense_pair(jraph.segment_sum(messages, graph.receivers, atoms) / 16, width)
            # The padding node has summed thousands of messages, and must not reach the gradient.
            x = jnp.where(jraph.get_node_padding_mask(graph)[:, None], x, 0)
            molecules = len(graph.n_node)
            owners = jnp.repeat(jnp.arange(molecules), graph.n_node, total_repeat_length=atoms)
            return jraph.segment_sum(dense_pair(x, 1)[:, 0], owners, molecules)

    def loss(params: Any, graph: Any) -> Array:
        errors = (Network().apply(params, graph) - graph.globals) ** 2
        return jnp.mean(errors, where=jraph.get_graph_padding_mask(graph))

    params = step.drawn(rng, jax.eval_shape(lambda g: Network().init(jax.random.key(0), g), batch))
    return step.training(loss, params, batch)
