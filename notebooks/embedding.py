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
# # An embedding table in bfloat16
#
# An embedding table has one row for each token of a vocabulary. The gradient of a lookup adds one
# term to a row for each use of its token, so a common token gets a great many terms. bfloat16 has 8
# bits of precision, so a bfloat16 accumulator soon stops growing.
#
# This notebook finds that fault in an ordinary Flax model, and fixes it with `jaxops.accelerate`
# without editing the model. Then it trains the table sparsely with `jaxops.scatter_add`.

# %%
import functools
import linecache

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxops

# %% [markdown]
# ## The model
#
# The model gives each token one of eight tags, and knows nothing of jaxops. It follows the usual
# recipe for mixed precision: the parameters are float32, and the layers compute in bfloat16.
#
# The data are synthetic. Each token has a fixed tag, and the tokens follow Zipf's law, as words do:
# the n-th commonest is used in proportion to 1/n.

# %%
VOCABULARY, WIDTH, TAGS, BATCH = 1024, 16, 8, 8192


class Tagger(nn.Module):
    lookup_dtype: jnp.dtype = jnp.bfloat16
    dtype: jnp.dtype = jnp.bfloat16

    def setup(self):
        self.embed = nn.Embed(VOCABULARY, WIDTH, dtype=self.lookup_dtype)
        self.dense = nn.Dense(TAGS, dtype=self.dtype)

    def __call__(self, tokens, tags):
        return self.loss_of_rows(self.embed(tokens), tags)

    def loss_of_rows(self, rows, tags):
        logits = self.dense(nn.gelu(rows.astype(self.dtype))).astype(jnp.float32)
        return -jnp.sum(nn.one_hot(tags, TAGS) * nn.log_softmax(logits)) / len(tags)


rng = np.random.default_rng(0)
zipf = 1 / np.arange(1, VOCABULARY + 1)
tag_of = rng.integers(TAGS, size=VOCABULARY, dtype=np.int32)


def batch():
    tokens = rng.choice(VOCABULARY, BATCH, p=zipf / zipf.sum()).astype(np.int32)
    return tokens, tag_of[tokens]


model, (tokens, tags) = Tagger(), batch()
params = jax.jit(model.init)(jax.random.key(0), tokens, tags)
uses = np.bincount(tokens, minlength=VOCABULARY)
print(f"The commonest token is used {uses.max()} times in a batch of {BATCH}.")

# %% [markdown]
# ## One line of jaxops
#
# `accelerate` takes a function, and returns one that computes the same thing with its lookups and
# sums moved onto jaxops. `explain` lists each *site*, or candidate for a rewrite, without running
# anything. Printing the list gives a table with file names and line numbers. A notebook's cells
# have no useful file names, so we print each site's line of code instead.

# %%
accelerated = jaxops.accelerate(model.apply)

for site in jaxops.explain(accelerated, params, tokens, tags):
    file, _, line = site.source.rpartition(":")
    print("line:   ", linecache.getline(file, int(line)).strip())
    print("pattern:", site.pattern)
    print("op:     ", site.op)
    print("sizes:  ", site.sizes)

# %% [markdown]
# ## The table's gradient
#
# The reference is the same model in float32 throughout. We also try the remedy that an expert would
# use in plain JAX, which is to look the rows up in float32 and round them afterwards.


# %%
def table_gradient(loss):
    gradient = jax.jit(jax.grad(loss))(params, tokens, tags)
    return np.asarray(gradient["params"]["embed"]["embedding"])[uses > 0]


with jax.default_matmul_precision("highest"):
    reference = table_gradient(Tagger(jnp.float32, jnp.float32).apply)

forms = {
    "plain JAX": model.apply,
    "plain JAX, float32 lookup": Tagger(lookup_dtype=jnp.float32).apply,
    "accelerate": accelerated,
}
errors = {
    name: np.linalg.norm(table_gradient(loss) - reference, axis=1)
    / np.linalg.norm(reference, axis=1)
    for name, loss in forms.items()
}

fig, ax = plt.subplots(figsize=(7, 3.8), dpi=80, layout="constrained")
for (name, error), marker, colour in zip(errors.items(), "x+.", ["C1", "C2", "C0"]):
    ax.loglog(uses[uses > 0], error, marker, color=colour, markersize=5, label=name)
ax.set(title="Error of each row's gradient", xlabel="uses of the token", ylabel="relative error")
ax.legend()
plt.show()

# %% [markdown]
# The plain model's error grows with the number of uses, because `nn.Embed` rounds the table to
# bfloat16 before the lookup, and so its gradient is summed in bfloat16. `accelerate` and the
# float32 lookup both sum in float32 or wider. Their remaining error comes from the rest of the
# model.
#
# ## A sparse update
#
# The gradient above is as large as the table. With millions of rows, it is better to differentiate
# with respect to the rows that were looked up, and to add the updates to only those rows. Such a
# table is often stored in bfloat16, to halve its memory.
#
# `scatter_add(table, tokens, updates)` is `table.at[tokens].add(updates)`, except that it sums each
# row's updates in float32 and rounds once. Donating the table lets XLA update it in place. We train
# only the table here.

# %%
RATE, STEPS = 100.0, 25
batches = [batch() for _ in range(STEPS)]


def train(add, dtype):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(table, tokens, tags):
        def loss(rows):
            return model.apply(params, rows, tags, method="loss_of_rows")

        value, gradient = jax.value_and_grad(loss)(table[tokens])
        return add(table, tokens, -RATE * gradient), value

    table, losses = jnp.array(params["params"]["embed"]["embedding"], dtype), []
    for tokens, tags in batches:
        table, value = step(table, tokens, tags)
        losses.append(value)
    return np.array(losses)


def plain_add(table, tokens, updates):
    return table.at[tokens].add(updates)


losses = {
    "plain JAX, bfloat16 table": train(plain_add, jnp.bfloat16),
    "plain JAX, float32 table": train(plain_add, jnp.float32),
    "scatter_add, bfloat16 table": train(jaxops.scatter_add, jnp.bfloat16),
}

fig, ax = plt.subplots(figsize=(7, 3.8), dpi=80, layout="constrained")
for (name, curve), style in zip(losses.items(), ["C1-", "C2-", "C0o"]):
    ax.plot(curve, style, markersize=4, label=name)
ax.set(title="Training the table sparsely", xlabel="step", ylabel="loss", ylim=(0, None))
ax.legend()
plt.show()

# %% [markdown]
# ## Beside plain JAX
#
# Plain JAX is just as accurate if you change the model's lookup to float32. For the sparse update,
# it needs a float32 table at twice the memory, or code that first merges each token's updates in
# float32. Even with `scatter_add`, a bfloat16 table loses a row's updates if their sum is too small
# to change the stored value.

# %%
for name, error in errors.items():
    print(f"{name:27}  the worst row's gradient is off by {error.max():.1%}")
for name, curve in losses.items():
    print(f"{name:27}  the loss goes from {curve[0]:.2f} to {curve[-1]:.2f}")
assert errors["accelerate"].max() < min(0.05, errors["plain JAX, float32 lookup"].max() + 0.01)
assert losses["scatter_add, bfloat16 table"][-1] < losses["plain JAX, float32 table"][-1] + 0.05
assert losses["scatter_add, bfloat16 table"][-1] < losses["scatter_add, bfloat16 table"][0] / 2
