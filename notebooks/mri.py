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
# # Spiral MRI, and a better spiral
#
# An MRI scanner does not measure pixels. Each of its samples is a sum over the whole image, at one
# spatial frequency. The path that it takes through the frequencies is its *trajectory*. This
# notebook simulates a spiral trajectory with `jaxops.phasor_sum`, reconstructs the image, and then
# follows a gradient to a spiral that gives a better image from as many samples.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import skimage.data
import skimage.transform
from scipy.sparse.linalg import LinearOperator, cg

import jaxops

# %% [markdown]
# ## The head
#
# The image is scikit-image's copy of the head phantom of L. A. Shepp and B. F. Logan ("The Fourier
# reconstruction of a head section", 1974). We keep the pixels inside an ellipse around the skull.
#
# A real magnet is not even, so each pixel's signal is off tune by some hertz. This is called
# *off-resonance*, and it blurs a spiral scan unless the model includes it. Each pixel therefore has
# three coordinates: `x` and `y`, in widths of the image, and its off-resonance.

# %%
SIZE = 48
phantom = skimage.transform.resize(skimage.data.shepp_logan_phantom(), (SIZE, SIZE))
y, x = (np.mgrid[:SIZE, :SIZE] + 0.5) / SIZE - 0.5
inside = np.hypot(x / 0.37, y / 0.48) < 1
hertz = 80 * np.exp(-(x**2 + (y + 0.2) ** 2) / 0.05)

head = phantom[inside].astype(np.complex64)
points = np.stack([x[inside], y[inside], hertz[inside]], axis=1, dtype=np.float32)

# %% [markdown]
# ## The scan
#
# The spiral has four arms, and the scanner reads each in 10 ms. A sample has three coordinates too:
# two spatial frequencies and its time. The phase of a pixel in a sample, in cycles, is the dot
# product of the two triples.
#
# `strides` holds the ten parameters that we will tune. They set how far the spiral moves outward in
# each tenth of an arm. Zeros give evenly spaced turns.

# %%
ARMS, SAMPLES, TURNS, SECONDS = 4, 260, 4.5, 0.01  # The last three are for one arm.
progress = np.linspace(0, 1, SAMPLES)
covered = np.clip(10 * progress[:, None] - np.arange(10), 0, 1)  # How much of each tenth is done.
angles = 2 * np.pi * (TURNS * progress + np.arange(ARMS)[:, None] / ARMS)


@jax.jit
def spiral(strides):
    radius = SIZE / 2 * jnp.sum(covered * jax.nn.softmax(strides), axis=1)
    time = np.broadcast_to(SECONDS * progress, angles.shape)
    return jnp.stack([radius * np.cos(angles), radius * np.sin(angles), time], -1).reshape(-1, 3)


even = np.zeros(10, np.float32)
print(f"There are {ARMS * SAMPLES} samples for {len(points)} pixels.")

# %% [markdown]
# `phasor_sum(c, x, freq)` adds `c[j] * exp(2j*pi * dot(freq[m], x[j]))` over `j`, for each `m`.
# That is the scan. Its *adjoint* takes samples back to pixels. It is the same sum, with the two
# sets of coordinates swapped and the opposite sign.


# %%
@jax.jit
def scan(image, trajectory):
    return jaxops.phasor_sum(image, points, -trajectory)


@jax.jit
def adjoint(samples, trajectory):
    return jaxops.phasor_sum(samples, trajectory, points)


# %% [markdown]
# ## The reconstruction
#
# We look for the image whose scan best matches the samples, with a small penalty on its energy,
# which is its sum of squares. That is a linear system. SciPy's conjugate gradient method solves it
# by calling the two sums in turn. The samples here have no noise.

# %%
PENALTY = 200.0


def reconstruct(scan, adjoint, trajectory):
    """Scans the head, and returns the image that the samples give."""

    def there_and_back(image):
        return np.asarray(adjoint(scan(image, trajectory), trajectory))

    shape = len(head), len(head)
    system = LinearOperator(shape, lambda v: there_and_back(v) + PENALTY * v, dtype=head.dtype)
    return cg(system, there_and_back(head), maxiter=10)[0]


def error(image):
    return np.linalg.norm(image - head) / np.linalg.norm(head)


first = reconstruct(scan, adjoint, spiral(even))
print(f"With evenly spaced turns, the image is off by {error(first):.1%}.")

# %% [markdown]
# ## A better spiral
#
# The turns are too far apart for this image, so the reconstruction misses part of the head. A
# better trajectory would see more of that part. So we scan the missed part alone, and move the
# spiral in the direction that raises the energy of those samples. For this kind of reconstruction,
# that is the steepest way to shrink the overlap of the missed part with the head.
#
# `jax.vjp` gives the direction. It differentiates `phasor_sum` in the trajectory, and pulls the
# samples back to the ten parameters. JAX's convention for complex numbers asks for the conjugate.
# We take six steps of falling length. The error is a bumpy function, so not every step lowers it.


# %%
@jax.jit
def uphill(strides, missed, samples):
    _, pull_back = jax.vjp(lambda strides: scan(missed, spiral(strides)), strides)
    (gradient,) = pull_back(samples.conj())
    return gradient / jnp.linalg.norm(gradient)


strides, images, directions = even, [first], []
for length in np.geomspace(0.35, 0.07, 6, dtype=np.float32):
    missed = head - images[-1]
    directions.append(np.asarray(uphill(strides, missed, scan(missed, spiral(strides)))))
    strides = strides + length * directions[-1]
    images.append(reconstruct(scan, adjoint, spiral(strides)))
print("Error at each step:", ", ".join(f"{error(image):.1%}" for image in images))

# %% [markdown]
# The tuned spiral packs its turns closer at the middle frequencies, and spreads them at the centre
# and the rim. The false arcs across the skull fade. It is tuned for this one image, though. A real
# design would average over many, and would respect how fast the scanner can change direction.

# %%
fig, axes = plt.subplots(2, 3, figsize=(9, 6), dpi=80, layout="constrained")
titles = ["Phantom", f"Even: off by {error(first):.1%}", f"Tuned: off by {error(images[-1]):.1%}"]
for ax, title, image in zip(axes[0], titles, [head, first, images[-1]]):
    picture = np.zeros((SIZE, SIZE))
    picture[inside] = np.abs(image)
    ax.imshow(picture, cmap="gray", vmin=0, vmax=0.6)
    ax.set(title=title, xticks=[], yticks=[])
axes[1, 0].plot([100 * error(image) for image in images], "o-")
axes[1, 0].set(title="Error of the image", xlabel="step", ylabel="per cent")
for ax, title, parameters in zip(axes[1, 1:], ["Even spiral", "Tuned spiral"], [even, strides]):
    arms = np.asarray(spiral(parameters)).reshape(ARMS, SAMPLES, 3)
    ax.plot(arms[..., 0].T, arms[..., 1].T, linewidth=0.8)
    ax.set(title=title, xlabel="cycles across the image", aspect="equal")
plt.show()

# %% [markdown]
# ## Beside plain JAX
#
# In plain JAX, one builds the matrix of all the phase factors once for each trajectory, and then
# multiplies by it. At this size that is just as good: the phases are small enough for float32, and
# the matrix fits in memory. It gives the same image and the same direction.


# %%
@jax.jit
def matrix(strides):
    return jnp.exp(-2j * np.pi * jnp.dot(spiral(strides), points.T, precision="highest"))


@jax.jit
def plain_scan(image, matrix):
    return jnp.dot(matrix, image, precision="highest")


@jax.jit
def plain_adjoint(samples, matrix):
    return jnp.dot(samples.conj(), matrix, precision="highest").conj()


def energy(strides, missed):
    return jnp.sum(jnp.abs(plain_scan(missed, matrix(strides))) ** 2)


plain_image = reconstruct(plain_scan, plain_adjoint, matrix(strides))
plain_gradient = np.asarray(jax.jit(jax.grad(energy))(even, head - first))
image_gap = np.linalg.norm(plain_image - images[-1]) / np.linalg.norm(head)
direction_gap = np.linalg.norm(plain_gradient / np.linalg.norm(plain_gradient) - directions[0])

print(f"Tuned error: jaxops {error(images[-1]):.1%}, plain JAX {error(plain_image):.1%}")
print(f"The images differ by {image_gap:.1e}, and the first directions by {direction_gap:.1e}.")
print(f"The matrix takes {matrix(strides).nbytes / 1e6:.0f} MB.")
assert error(images[-1]) < 0.85 * error(first)
assert image_gap < 1e-2 and direction_gap < 1e-2

# %% [markdown]
# The reason to use `phasor_sum` is size. For 256 × 256 pixels and 50,000 samples, the matrix would
# take 26 GB. `phasor_sum` never stores it, for the value or for the gradient. It still computes
# every term, though. For large scans with little off-resonance, a non-uniform FFT library does far
# less work.
