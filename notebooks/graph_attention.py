# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A graph attention network
#
# In the 1970s a university karate club split in two, after a dispute between its instructor and its
# president. This notebook trains a graph attention network to tell which side each member joined.
# It sees only who spent time with whom, and the sides of the two leaders.
#
# The graph ships with NetworkX. Wayne W. Zachary recorded it and its labels, in "An Information
# Flow Model for Conflict and Fission in Small Groups", *Journal of Anthropological Research* 33
# (1977).

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import optax
from matplotlib.collections import LineCollection

import jaxops

# %% [markdown]
# ## The graph
#
# Each member is a node. An edge carries a message from its *sender* to its *receiver*. A friendship
# gives one edge in each direction, and each node also has an edge to itself. The edges need not be
# in any order.

# %%
club = nx.karate_club_graph()
NODES = len(club)
side = np.array([club.nodes[node]["club"] == "Officer" for node in club], np.int32)
leaders = np.array([0, 33])  # The instructor and the president.
others = np.setdiff1d(np.arange(NODES), leaders)

edges = [*club.to_directed().edges, *((node, node) for node in club)]
senders, receivers = np.array(edges, np.int32).T
print(f"The graph has {NODES} nodes and {len(edges)} edges.")

# %% [markdown]
# ## Attention over edges
#
# A layer gives each edge a score. A node then takes a weighted mean of its senders' features. It
# does so several times side by side, with separate scores, and each copy is called a *head*.
#
# The layer takes two jaxops calls. A *segment* is a set of edges with the same receiver.
# `segment_softmax` turns the scores into weights that add up to 1 in each segment. `gather_reduce`
# looks up each sender's features, weights them and adds them up for each segment, which is a
# sparse-dense matrix product (SpMM).


# %%
def attend(features, scores):
    """Takes [nodes, heads, width] features and [edges, heads] scores."""
    weights = jaxops.segment_softmax(scores, receivers, NODES)
    mixed = jaxops.gather_reduce(
        features, senders, weights=weights, segment_ids=receivers, num_segments=NODES
    )
    return mixed, weights


# %% [markdown]
# Here is the same step in plain JAX. It subtracts each segment's largest score, so that `exp` does
# not overflow.


# %%
def plain_attend(features, scores):
    largest = jax.ops.segment_max(jax.lax.stop_gradient(scores), receivers, NODES)
    terms = jnp.exp(scores - largest[receivers])
    weights = terms / jax.ops.segment_sum(terms, receivers, NODES)[receivers]
    messages = weights[..., None] * features[senders]
    return jax.ops.segment_sum(messages, receivers, NODES), weights


# %% [markdown]
# ## The network
#
# The network has two layers. An edge's score has one term from its sender and one from its
# receiver. The members have no features of their own, so each starts as a row of the identity
# matrix. The loss is the cross-entropy on only the two leaders.

# %%
HEADS, WIDTH, STEPS = 4, 4, 60
rng = np.random.default_rng(0)


def random(*shape):
    return rng.normal(0, 0.1, shape).astype(np.float32)


def random_layer(inputs):
    return random(inputs, HEADS * WIDTH), random(HEADS, WIDTH), random(HEADS, WIDTH)


start = [random_layer(NODES), random_layer(HEADS * WIDTH)], random(HEADS * WIDTH, 2)


def network(params, attend):
    """Returns each node's logits for the two sides, and the last layer's weights."""
    (layers, readout), x = params, jnp.eye(NODES)
    for mix, as_sender, as_receiver in layers:
        features = jnp.dot(x, mix, precision="highest").reshape(NODES, HEADS, WIDTH)
        sent, received = (features * as_sender).sum(-1), (features * as_receiver).sum(-1)
        scores = jax.nn.leaky_relu(sent[senders] + received[receivers], 0.2)
        mixed, weights = attend(features, scores)
        x = jax.nn.elu(mixed).reshape(NODES, -1)
    return jnp.dot(x, readout, precision="highest"), weights


def train(attend):
    optimizer = optax.adam(0.01)

    def loss(params):
        logits, weights = network(params, attend)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[leaders], side[leaders])
        return losses.mean(), (logits.argmax(1), weights)

    @jax.jit
    def step(params, state):
        (value, outputs), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        update, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, update), state, value, outputs

    params, state, losses = start, jax.jit(optimizer.init)(start), []
    for _ in range(STEPS):
        params, state, value, (guess, weights) = step(params, state)
        losses.append(value)
    return np.array(losses), np.asarray(guess), np.asarray(weights)


losses, guess, weights = train(attend)
plain_losses, plain_guess, _ = train(plain_attend)

# %% [markdown]
# ## The result
#
# A node's colour is the side that the network chose for it. The leaders are squares, and a black
# ring marks a mistake. Each edge is drawn in two halves. The width of the half at a node shows the
# attention that the node pays to that neighbour in the last layer, averaged over the heads.

# %%
places = np.array(list(nx.kamada_kawai_layout(club, weight=None).values()))
halves = np.stack([places[receivers], (places[receivers] + places[senders]) / 2], axis=1)
colours = np.where(guess, "C1", "C0")

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), dpi=80, layout="constrained")
left.add_collection(LineCollection(halves, linewidths=8 * weights.mean(1), color="0.6", zorder=0))
left.scatter(*places[others].T, s=90, c=colours[others])
left.scatter(*places[leaders].T, s=200, c=colours[leaders], marker="s")
left.scatter(*places[guess != side].T, s=260, facecolors="none", edgecolors="black", linewidths=2)
left.set(title="Instructor's side (blue), president's side (orange)", xticks=[], yticks=[])
right.semilogy(losses, label="jaxops")
right.semilogy(plain_losses, "--", label="plain JAX")
right.set(title="Loss on the two leaders", xlabel="step")
right.legend()
plt.show()

# %% [markdown]
# ## Beside plain JAX
#
# On a graph this small, plain JAX is just as good, and the two runs agree. They differ on large
# graphs. The plain `messages` has a row of features for every edge, which XLA may have to store;
# `gather_reduce` avoids that array, for the value or for the gradient. On a GPU, the two jaxops
# calls also add in a fixed order, while plain JAX's sums can change from run to run. The gradients
# of the two lookups in `scores` are scatter-adds too. To fix their order as well, write those
# lookups with `jaxops.gather`.

# %%
correct = {
    name: np.sum(chosen[others] == side[others])
    for name, chosen in [("jaxops", guess), ("plain JAX", plain_guess)]
}
for name, count in correct.items():
    print(f"{name:9} places {count} of the {len(others)} other members correctly.")
print(f"The two losses differ by at most {np.abs(losses - plain_losses).max():.1e}.")
assert losses[-1] < 0.01
assert correct["jaxops"] >= max(29, correct["plain JAX"] - 1)
np.testing.assert_allclose(losses, plain_losses, atol=1e-3)
