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
# A rotary embedding turns each pair of features by `position * frequency`. In float32 that product
# has 24 bits, so at position ten million the angle is off by a large part of a radian.
# `jaxops.phasor` takes the product exactly, with x64 off.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxops

# %% [markdown]
# ## The rotations
#
# `phasor` takes frequencies in cycles. `jit` would round a float64 argument to float32, so `split`
# first makes it a pair of float32 arrays, which keeps 48 bits. Positions stay int32.

# %%
radians = 500_000.0 ** (-np.arange(64) / 64)  # For each position, in float64.
cycles = jaxops.split(radians / (2 * np.pi))


@jax.jit
def with_phasor(positions, cycles):
    return jaxops.phasor(positions[:, None], cycles)


@jax.jit
def with_jnp(positions, radians):
    return jnp.exp(1j * (positions[:, None] * radians))


rotations = {
    "jaxops.phasor": lambda positions: with_phasor(positions, cycles),
    "float32 jnp": lambda positions: with_jnp(positions, radians.astype(np.float32)),
}

# %% [markdown]
# ## Phase error against position
#
# The reference is NumPy in float64, itself good to a few 1e-7 rad at the largest int32 position.
# Each point is the worst of the 64 frequencies.

# %%
positions = np.unique(np.geomspace(1, 2**31 - 1, 600).astype(np.int32))
exact = np.exp(1j * positions[:, None] * radians)
phase_error = {
    name: np.abs(np.angle(np.asarray(rotation(positions)) * exact.conj())).max(axis=1)
    for name, rotation in rotations.items()
}

# %% [markdown]
# ## What attention sees
#
# The score of a query and a key should depend only on the distance between them. Here the key is
# five tokens behind the query, and the pair moves along the sequence. Features come in pairs, held
# as complex numbers, and the scores have unit variance.

# %%
rng = np.random.default_rng(0)
query, key = rng.normal(size=(2, 64)) + 1j * rng.normal(size=(2, 64))
exact_score = np.sum(query * key.conj() * np.exp(5j * radians)).real / np.sqrt(128)


def scores(rotation):
    q, k = query * rotation(positions), key * rotation(positions - 5)
    return np.asarray(jnp.sum(q * k.conj(), axis=1).real / np.sqrt(128))


score = {name: scores(rotation) for name, rotation in rotations.items()}

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), dpi=80, layout="constrained")
for name, layer in zip(rotations, (3, 2)):
    left.loglog(positions, phase_error[name], label=name, zorder=layer)
    right.semilogx(positions, score[name], label=name, zorder=layer)
left.set(title="Worst phase error", xlabel="position", ylabel="radians")
right.set(title="Score at a distance of five tokens", xlabel="position", ylabel="score")
left.legend()
plt.show()

# %% [markdown]
# ## Beside plain JAX
#
# Up to a few thousand positions, float32 is within a milliradian and plain `jnp` serves as well.

# %%
near = positions <= 2**24
for name, error in phase_error.items():
    print(
        f"{name:13}  phase error {error[near].max():.1e} rad to 2^24, {error.max():.1e} rad to "
        f"2^31; score error {np.abs(score[name] - exact_score).max():.1e}"
    )
assert phase_error["jaxops.phasor"][near].max() < 1e-6
assert phase_error["jaxops.phasor"].max() < 1e-4
assert np.abs(score["jaxops.phasor"] - exact_score).max() < 1e-4
assert phase_error["float32 jnp"][near].max() > 0.1
