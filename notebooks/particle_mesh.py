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
# # A particle-mesh simulation that ends in a word
#
# Gravity turns small ripples in a cloud of particles into clumps. Which ripples would grow into a
# word? This notebook simulates the cloud with `jaxops.spread` and `jaxops.interpolate`, and follows
# the gradient of the outcome back to the particles' starting positions.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import lax
from jax.scipy.ndimage import map_coordinates
from matplotlib.textpath import TextPath
from scipy.ndimage import gaussian_filter

import jaxops

# %% [markdown]
# ## The simulation
#
# A particle-mesh code never sums over pairs of particles. It *paints* their mass onto a mesh, finds
# the field of gravity there with FFTs, and *reads* that field at each particle. `spread` paints and
# `interpolate` reads. They are adjoints, so with the same kernel no particle pulls on itself.
#
# Positions are in cells, and `mode="wrap"` makes the box periodic, so a particle may leave it. The
# default kernel is the linear one, which particle codes call cloud-in-cell. The field's two
# components are channels on the mesh's last axis, and one call reads both.

# %%
SIZE = 64
SHAPE = SIZE, SIZE  # The mesh. There are four particles for each cell.
lattice = np.mgrid[: 2 * SIZE, : 2 * SIZE].reshape(2, -1).T.astype(np.float32) / 2 + 0.25
MASS = SIZE**2 / len(lattice)  # The mean density is 1.


def paint(positions):
    return jaxops.spread(MASS, positions, SHAPE, mode="wrap")


def read(field, positions):
    return jaxops.interpolate(field, positions, mode="wrap")


# %% [markdown]
# Poisson's equation is a division by `k**2` in the spectrum. A Gaussian softens the force over
# two cells. The particles start at rest and take ten leapfrog steps.

# %%
STEPS, DT = 10, 0.33
k = np.meshgrid(np.fft.fftfreq(SIZE), np.fft.rfftfreq(SIZE), indexing="ij")
k = 2 * np.pi * np.stack(k, -1, dtype=np.float32)
k2 = np.sum(k**2, -1, keepdims=True)
green = 1j * np.sin(k) * np.exp(-2 * k2) / np.where(k2 == 0, np.inf, k2)


def gravity(density):
    return jnp.fft.irfft2(green * jnp.fft.rfft2(density)[..., None], SHAPE, axes=(0, 1))


def simulate(start, paint, read):
    """Returns the positions after each step."""

    def step(state, _):
        positions, velocities = state
        halfway = positions + DT / 2 * velocities
        velocities += DT * read(gravity(paint(halfway)), halfway)
        positions = halfway + DT / 2 * velocities
        return (positions, velocities), positions

    return lax.scan(step, (start, jnp.zeros_like(start)), length=STEPS)[1]


# %% [markdown]
# ## The target
#
# The target is a density with all the mass in three letters.

# %%
cells = np.mgrid[:SIZE, :SIZE].reshape(2, -1).T
word = TextPath((0.08, 0.34), "JAX", size=0.48, prop="DejaVu Sans:bold")
letters = np.zeros(len(cells), bool)
for outline in word.to_polygons():  # The hole in the A is an outline too.
    letters ^= plt.Polygon(outline).get_path().contains_points((cells + 0.5) / SIZE)
target = gaussian_filter(letters.reshape(SHAPE) / letters.mean(), 0.7).astype(np.float32)

# %% [markdown]
# ## Back to the start
#
# The unknowns are the particles' offsets from an even lattice. The loss compares the final density
# with the target. It gives low spatial frequencies more weight, so that a particle far from the
# letters is drawn to them. `jax.grad` differentiates through every time step, including the
# positions passed to `spread` and `interpolate`.


# %%
def loss(offsets, paint=paint, read=read):
    path = simulate(lattice + offsets, paint, read)
    spectrum = jnp.fft.rfft2(paint(path[-1]) - target, norm="forward")
    return jnp.sum(jaxops.abs2(spectrum) / (k2[..., 0] + 0.1)), path


UPDATES = 400
optimizer = optax.adam(optax.cosine_decay_schedule(0.02, UPDATES))
value_and_grad = jax.jit(jax.value_and_grad(loss, has_aux=True))


@jax.jit
def descend(offsets, state, gradient):
    update, state = optimizer.update(gradient, state)
    return offsets + update, state


offsets, losses = np.zeros_like(lattice), []
state = optimizer.init(offsets)
for _ in range(UPDATES):
    (value, _), gradient = value_and_grad(offsets)
    offsets, state = descend(offsets, state, gradient)
    losses.append(float(value))

# %% [markdown]
# ## The result
#
# The particles start near their places on the lattice, in a faint and stretched copy of the word.
# Gravity pulls that copy together.

# %%
(_, path), _ = value_and_grad(offsets)
start, path = lattice + np.asarray(offsets), np.asarray(path)

fig, axes = plt.subplots(1, 4, figsize=(12, 3.2), dpi=80, layout="constrained")
moments = {"Start": start, "After 7 steps": path[6], f"After {STEPS} steps": path[-1]}
for ax, (title, positions) in zip(axes, moments.items()):
    ax.scatter(*(positions % SIZE).T, s=1.5, c="black", alpha=0.3, linewidths=0)
    ax.set(title=title, xlim=(0, SIZE), ylim=(0, SIZE), xticks=[], yticks=[], aspect="equal")
axes[3].semilogy(losses)
axes[3].set(title="Loss", xlabel="update")
plt.show()


def share_in_letters(positions):
    return letters.reshape(SHAPE)[*(np.rint(positions).astype(int) % SIZE).T].mean()


before, after = share_in_letters(start), share_in_letters(path[-1])
offset, travel = (np.linalg.norm(x, axis=1).mean() for x in (start - lattice, path[-1] - start))
print(f"The letters hold {before:.0%} of the particles at the start, and {after:.0%} at the end.")
print(f"The mean offset is {offset:.1f} cells, and gravity moves a particle by {travel:.1f}.")
assert before < 0.3 and after > 0.7
assert travel > 4 * offset

# %% [markdown]
# ## Beside plain JAX
#
# In plain JAX, `map_coordinates` reads one channel at a time, and its transpose paints. That gives
# the same loss and the same gradient.


# %%
def read_one(mesh, positions):
    return map_coordinates(mesh, positions.T, order=1, mode="wrap")


def plain_paint(positions):
    transpose = jax.linear_transpose(lambda mesh: read_one(mesh, positions), target)
    return transpose(jnp.full(len(positions), MASS, np.float32))[0]


plain_read = jax.vmap(read_one, (-1, None), -1)
plain = jax.jit(jax.value_and_grad(lambda offsets: loss(offsets, plain_paint, plain_read)[0]))

halved = (start - lattice) / 2  # At the optimum the gradient is too small to compare.
(value, _), gradient = value_and_grad(halved)
plain_value, plain_gradient = plain(halved)
gap = np.linalg.norm(np.subtract(gradient, plain_gradient)) / np.linalg.norm(plain_gradient)
print(f"Loss at half the offsets: jaxops {value:.4f}, plain JAX {plain_value:.4f}")
print(f"The gradients differ by {gap:.1e}.")
assert np.isclose(value, plain_value, rtol=1e-4) and gap < 1e-2

# %% [markdown]
# `map_coordinates` has no kernel of higher order than linear. Here `kernel="bspline2"` in both
# calls gives the triangular-shaped cloud, whose force has no kinks. `spread` also adds in a fixed
# order on a GPU. That matters in a chaotic system, where a change in the last bit grows with every
# step.
