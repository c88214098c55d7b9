"""A bfloat16 language model of GPT-2's size, whose output layer is its embedding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.bench.data import uniform
from jaxops.bench.workload import on_cpu

_HEAD = 64
_PADDING = 0


def operands(padded: bool) -> tuple[Any, Array]:
    """Parameters and tokens. The commonest token is 4.6% of them, as in English text."""
    words, width, depth, batch, length = (
        (1024, 128, 2, 4, 128) if on_cpu() else (50304, 768, 12, 32, 1024)
    )
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    params = {
        "words": uniform(0, (words, width), 0.035, jnp.bfloat16),
        "places": uniform(1, (length, width), 0.035, jnp.bfloat16),
        "layers": [
            [uniform(2 + 4 * k + i, shape, 0.035, jnp.bfloat16) for i, shape in enumerate(shapes)]
            for k in range(depth)
        ],
    }
    chances = 1 / (np.arange(words) + 2.1)
    tokens = np.random.default_rng(0).choice(words, (batch, length + 1), p=chances / chances.sum())
    if padded:
        tokens[:, 3 * length // 4 :] = _PADDING
    return params, jnp.asarray(tokens, np.int32)


def _normalised(x: Array) -> Array:
    return jax.nn.standardize(x.astype(np.float32)).astype(x.dtype)


def _layer(x: Array, mix: Array, out: Array, up: Array, down: Array) -> Array:
    q, k, v = jnp.split((_normalised(x) @ mix).reshape(*x.shape[:2], -1, _HEAD), 3, 2)
    route: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=route)
    x += attended.reshape(x.shape) @ out
    return x + jax.nn.gelu(_normalised(x) @ up) @ down


def gradient(embed: Callable[..., Array], params: Any, tokens: Array) -> Any:
    """The gradient of the loss. `embed` is `jnp.take` or something like it."""

    def loss(params: Any) -> Array:
        x = embed(params["words"], tokens[:, :-1], axis=0) + params["places"]
        for weights in params["layers"]:
            x = _layer(x, *weights)
        logits = _normalised(x) @ params["words"].T
        chosen = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
        return (jax.nn.logsumexp(logits.astype(np.float32), -1) - chosen).mean()

    return jax.grad(loss)(params)
