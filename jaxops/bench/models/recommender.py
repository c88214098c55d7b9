"""A recommender on Flax's `nnx.Embed`, with eight fields and a padded history of 50 items."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.bench.models import step

_WIDTH, _HIDDEN, _HISTORY, _SKEW = 64, 512, 50, 4


def clicks() -> step.Step:
    """The id 0 pads the histories, and so is half of their ids."""
    import optax
    from flax import nnx

    rng, items, batch = (
        np.random.default_rng(0),
        step.sized(200_000, 5000),
        step.sized(2**14, 2**10),
    )
    sizes = items, items, items, 1000, 1000, 30, 30, 3

    class Recommender(nnx.Module):
        def __init__(self) -> None:
            rngs = nnx.Rngs(0)
            self.fields = nnx.List(nnx.Embed(size, _WIDTH, rngs=rngs) for size in sizes)
            self.hidden = nnx.Linear((len(sizes) + 1) * _WIDTH, _HIDDEN, rngs=rngs)
            self.output = nnx.Linear(_HIDDEN, 1, rngs=rngs)

        def __call__(self, ids: Array, history: Array) -> Array:
            is_item = jnp.expand_dims(history != 0, 2)
            total = jnp.sum(is_item * self.fields[0](history), axis=1)
            features = [embed(ids[:, k]) for k, embed in enumerate(self.fields)]
            features.append(total / is_item.sum(axis=1).clip(1))
            return self.output(jax.nn.silu(self.hidden(jnp.hstack(features)))).ravel()

    structure, shapes = nnx.split(nnx.eval_shape(Recommender))

    def loss(params: Any, ids: Array, history: Array, clicked: Array) -> Array:
        logits = nnx.merge(structure, params)(ids, history)
        return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, clicked))

    ids = np.column_stack([step.skewed(rng, size, batch, _SKEW) for size in sizes])
    history = step.skewed(rng, items, (batch, _HISTORY), _SKEW)
    history[np.arange(_HISTORY) > rng.integers(_HISTORY, size=(batch, 1))] = 0
    clicked = rng.integers(2, size=batch).astype(np.float32)
    return step.training(loss, step.drawn(rng, shapes), ids, history, clicked)
