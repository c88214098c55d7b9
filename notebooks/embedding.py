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
# # The gradient of a bfloat16 embedding table
#
# The gradient of a lookup adds one row for each token. Tokens follow Zipf's law, so a common token
# gets thousands of terms. bfloat16 has 8 bits of precision, and a sum kept in it soon stops
# growing. `jaxops.gather` sums in float32, in a fixed order, and rounds once.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxops

# %% [markdown]
# ## The batch
#
# `upstream` stands for the gradient that the rest of a model sends back. Its mean is not zero, as
# when training pulls the embeddings one way.

# %%
VOCABULARY, WIDTH, TOKENS = 4096, 64, 65536
rng = np.random.default_rng(0)
zipf = 1 / np.arange(1, VOCABULARY + 1)
tokens = rng.choice(VOCABULARY, TOKENS, p=zipf / zipf.sum()).astype(np.int32)
table = jnp.asarray(rng.normal(size=(VOCABULARY, WIDTH)), jnp.bfloat16)
upstream = jnp.asarray(rng.normal(0.5, 1, (TOKENS, WIDTH)), jnp.bfloat16)

counts = np.bincount(tokens, minlength=VOCABULARY)
print(f"The commonest token appears {counts.max()} times in {TOKENS}.")

# %% [markdown]
# ## The gradients
#
# Each is computed ten times. The reference sums the same bfloat16 terms in NumPy's float64.


# %%
def gradients(lookup, runs=10):
    @jax.jit
    def gradient(table, tokens, upstream):
        return jax.grad(lambda table: jnp.sum(lookup(table, tokens, axis=0) * upstream))(table)

    return [np.asarray(gradient(table, tokens, upstream)) for _ in range(runs)]


results = {"jaxops.gather": gradients(jaxops.gather), "jnp.take": gradients(jnp.take)}

exact = np.zeros((VOCABULARY, WIDTH))
np.add.at(exact, tokens, np.asarray(upstream).astype(np.float64))


def row_errors(gradient):
    """The relative error of each row that the batch uses."""
    difference = gradient.astype(np.float64) - exact
    return np.linalg.norm(difference[counts > 0], axis=1) / np.linalg.norm(
        exact[counts > 0], axis=1
    )


errors = {name: row_errors(runs[0]) for name, runs in results.items()}

# %%
fig, ax = plt.subplots(figsize=(7, 3.8), dpi=80, layout="constrained")
for name, error in errors.items():
    ax.loglog(counts[counts > 0][error > 0], error[error > 0], ".", markersize=4, label=name)
ax.axhline(2**-8, color="gray", linestyle="--", label="bound for one rounding to bfloat16")
ax.set(title="Error of each row's gradient", xlabel="uses of the token", ylabel="relative error")
ax.legend()
plt.show()

# %% [markdown]
# ## Beside plain JAX
#
# `jnp.take`'s gradient repeats on a CPU. On a GPU it adds with atomics, whose order can change from
# run to run. That of `jaxops.gather` has the same bits on each run, on either.

# %%
distinct = {name: len({run.tobytes() for run in runs}) for name, runs in results.items()}
print(f"On {jax.devices()[0].device_kind}:")
for name, runs in results.items():
    print(
        f"{name:13}  worst row is off by {errors[name].max():6.2%}; "
        f"distinct results in {len(runs)} runs: {distinct[name]}"
    )
assert distinct["jaxops.gather"] == 1
assert errors["jaxops.gather"].max() < 2**-8
assert errors["jaxops.gather"].max() <= errors["jnp.take"].max()
