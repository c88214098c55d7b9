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
# # Rotary embeddings at long context
#
# A rotary embedding tells attention where a token is. It rotates each pair of features by the angle
# `position * frequency`. In float32 that product has 24 bits, so at position ten million the angle
# is off by a large part of a radian. `jaxops.phasor` computes the product exactly, without JAX's
# 64-bit mode, and `jaxops.rotate` applies the rotation.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxops

# %% [markdown]
# ## The embedding
#
# `phasor(positions, cycles)` gives one complex number of magnitude 1 for each pair, and `rotate`
# multiplies the pairs by those numbers. By default, feature `i` is paired with feature `i + 64` of
# the 128. Pass `pairs="adjacent"` for a model that pairs neighbours.
#
# `phasor` takes its frequencies in cycles, not radians. `jit` would round a float64 argument to
# float32, so `split` first stores each frequency as two float32 numbers, which keep 48 bits.

# %%
PAIRS = 64
radians = 500_000.0 ** (-np.arange(PAIRS) / PAIRS)  # The turn from one position to the next.
cycles = jaxops.split(radians / (2 * np.pi))


@jax.jit
def with_jaxops(x, positions, cycles):
    return jaxops.rotate(x, jaxops.phasor(positions[:, None], cycles))


# %% [markdown]
# Plain JAX has two usual forms. The first computes the angles in float32. The second is what an
# expert writes for a long context: NumPy computes a table of cosines and sines in float64, outside
# `jit`, and only the table is rounded to float32.


# %%
def turn(x, cos, sin):
    first, second = x[..., :PAIRS], x[..., PAIRS:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


@jax.jit
def with_float32_angles(x, positions):
    angles = positions[:, None] * radians.astype(np.float32)
    return turn(x, jnp.cos(angles), jnp.sin(angles))


def with_table(x, positions):
    angles = positions[:, None] * radians
    return jax.jit(turn)(x, np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32))


OURS, FLOAT32, TABLE = "jaxops", "plain JAX, float32 angles", "plain JAX, float64 table"
embeddings = {
    OURS: lambda x, positions: with_jaxops(x, positions, cycles),
    FLOAT32: with_float32_angles,
    TABLE: with_table,
}

# %% [markdown]
# ## The error of the angle
#
# We embed one query at 600 positions, up to the largest int32, and measure how far each pair was
# rotated. The reference is NumPy in float64, which is itself good to a few 1e-7 radians at the
# largest position. The table shares that error, so the plot does not show it.

# %%
positions = np.unique(np.geomspace(1, 2**31 - 1, 600).astype(np.int32))
query, key = np.random.default_rng(0).normal(size=(2, 1, 2 * PAIRS)).astype(np.float32)
queries, keys = query.repeat(len(positions), 0), key.repeat(len(positions), 0)


def as_complex(x):
    x = np.asarray(x, np.float64)
    return x[:, :PAIRS] + 1j * x[:, PAIRS:]


exact = as_complex(queries) * np.exp(1j * positions[:, None] * radians)
angle_error = {
    name: np.abs(np.angle(as_complex(embed(queries, positions)) / exact)).max(axis=1)
    for name, embed in embeddings.items()
}

# %% [markdown]
# ## What attention sees
#
# The score of a query and a key is their scaled dot product. It should depend only on the distance
# between them. Here the key stays five tokens behind the query while both move along the sequence,
# so the score should be a flat line. The lines of jaxops and of the table lie on top of each other.

# %%
scale = 1 / np.sqrt(2 * PAIRS)
exact_score = scale * np.vdot(as_complex(key), as_complex(query) * np.exp(5j * radians)).real
score = {
    name: scale * np.sum(np.asarray(embed(queries, positions) * embed(keys, positions - 5)), axis=1)
    for name, embed in embeddings.items()
}

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), dpi=80, layout="constrained")
for name, style in [(FLOAT32, "C1-"), (TABLE, "C2-"), (OURS, "C0-")]:
    left.loglog(positions, angle_error[name], style, label=name)
    right.semilogx(positions, score[name], style, label=name)
left.set(title="Error of the worst pair's angle", xlabel="position", ylabel="radians")
right.set(title="Score at a distance of five tokens", xlabel="position", ylabel="score")
left.legend()
plt.show()

# %% [markdown]
# ## Beside plain JAX
#
# Up to a few thousand positions, float32 angles are within a milliradian, and they serve well. The
# float64 table is at least as accurate as jaxops at every length. Its drawback is that it must be
# computed outside `jit`. Either the host computes it for each batch, or the device stores every
# position: 8.6 GB for 2^24 of them. `phasor` needs no table, and takes positions that are computed
# in `jit`.

# %%
near = positions <= 2**24
score_error = {name: np.abs(values - exact_score).max() for name, values in score.items()}
print(f"{'worst error of':25}  angle to 2^24  angle to 2^31    score")
for name, error in angle_error.items():
    print(f"{name:25}  {error[near].max():13.1e}  {error.max():13.1e}  {score_error[name]:7.1e}")
for name in OURS, TABLE:
    assert angle_error[name][near].max() < 1e-6
    assert angle_error[name].max() < 1e-4 and score_error[name] < 1e-4
assert angle_error[FLOAT32][near].max() > 0.1
