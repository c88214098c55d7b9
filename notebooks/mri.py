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
# spatial frequency. The scanner's path through these frequencies, or k-space, is its *trajectory*.
# This notebook simulates a spiral scan of 256 × 256 pixels with eight coils, using `jaxops.nufft2`.
# It reconstructs the image with `jaxops.nufft1`, and then follows a gradient to a spiral that gives
# a better image from the same number of samples.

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
# ## The head and the coils
#
# The image is scikit-image's copy of the head phantom of L. A. Shepp and B. F. Logan ("The Fourier
# reconstruction of a head section", 1974). We solve for the pixels inside an ellipse around the
# skull. Eight receive coils form a ring, and each is most sensitive to the nearest part of the
# head. Together they make up for gaps in the trajectory.
#
# A real magnet's field is not uniform, so each pixel's signal is shifted in frequency by some
# hertz. This is called *off-resonance*, and it blurs a spiral scan unless the model includes it.

# %%
SIZE = 256
COILS = 8
y, x = (np.mgrid[:SIZE, :SIZE] - SIZE // 2) / SIZE  # In widths of the image.
inside = np.hypot(x / 0.37, y / 0.48) < 1
phantom = skimage.transform.resize(skimage.data.shepp_logan_phantom(), (SIZE, SIZE))
head = (inside * phantom).astype(np.complex64)
hertz = 80 * np.exp(-(x**2 + (y + 0.2) ** 2) / 0.05)

coils = 1 / (x + 1j * y - 0.75 * np.exp(2j * np.pi * np.arange(COILS) / COILS)[:, None, None])
coils = (inside * coils / np.linalg.norm(coils, axis=0)).astype(np.complex64)

# %% [markdown]
# ## The spiral
#
# The scanner reads each arm of the spiral in 10 ms. The trajectory is in radians per pixel, from -π
# to π, which is the unit of the non-uniform FFTs.
#
# `strides` holds the ten parameters that we will tune. They set how far the spiral moves outward in
# each tenth of an arm. Zeros give evenly spaced turns.

# %%
ARMS, SAMPLES, TURNS, SECONDS = SIZE // 16, 8 * SIZE, 2.5, 0.01  # The last three are for one arm.
progress = np.tile((np.arange(SAMPLES) + 0.5) / SAMPLES, ARMS)
covered = np.clip(10 * progress[:, None] - np.arange(10), 0, 1)  # How much of each tenth is done.
angles = 2 * np.pi * (TURNS * progress + np.repeat(np.arange(ARMS), SAMPLES) / ARMS)
times = SECONDS * progress


@jax.jit
def spiral(strides):
    radius = np.pi * jnp.sum(covered * jax.nn.softmax(strides), axis=1)
    return radius * np.stack([np.sin(angles), np.cos(angles)])


even = np.zeros(10, np.float32)
print(f"Each of {COILS} coils takes {len(times)} samples of {inside.sum()} pixels.")

# %% [markdown]
# ## The scan
#
# `nufft2(image, ky, kx)` adds `image[m, n] * exp(-1j * (ky[j] * m + kx[j] * n))` over the pixels,
# for each sample `j`, with `m` and `n` counted from the centre. That is a scan without
# off-resonance. `nufft1` is its *adjoint*, which takes samples back to pixels.
#
# Off-resonance adds the factor `exp(-2j*pi * hertz * time)`, which depends on both the pixel and
# the sample. The usual remedy is *time segmentation*: scan the image as it is at a few fixed
# moments, and interpolate between those scans for each sample. The interpolation weights, `blend`,
# are a least-squares fit.

# %%
moments = SECONDS * np.array([0.05, 0.32, 0.68, 0.95])
tones = np.linspace(0, hertz.max(), 32)[:, None]
blend = np.linalg.lstsq(*(np.exp(-2j * np.pi * tones * t) for t in (moments, times)))[0]
blend = blend.astype(np.complex64)  # [moments, samples]
maps = coils[:, None] * jaxops.phasor(-moments[:, None, None], hertz)  # [coils, moments, y, x]

# %% [markdown]
# Coils and moments are leading axes, so one call does 32 transforms, which share the preprocessing
# of the points. A looser `eps` than the default makes them faster, and its error is still below
# that of the time segmentation.

# %%
EPS = 1e-3


@jax.jit
def scan(image, trajectory, maps):
    return jnp.sum(blend * jaxops.nufft2(maps * image, *trajectory, eps=EPS), axis=1)


@jax.jit
def adjoint(samples, trajectory, maps):
    images = jaxops.nufft1(head.shape, blend.conj() * samples[:, None], *trajectory, eps=EPS)
    return jnp.sum(maps.conj() * images, axis=(0, 1))


# %% [markdown]
# ## The reconstruction
#
# We look for the image whose scan best matches the samples, with a small L2 penalty on the image.
# That least-squares problem is a linear system. SciPy's conjugate gradient method solves it by
# calling the two transforms in turn. A spiral samples the centre most densely, so each sample is
# weighted by the area around it. This density compensation saves many iterations. The samples here
# have no noise.

# %%
PENALTY = 0.003
areas = (np.pi / 4 * progress / progress.sum()).astype(np.float32)


def reconstruct(trajectory):
    """Scans the head, and returns the image that the samples give."""

    def there_and_back(image):
        samples = np.asarray(scan(image.reshape(head.shape), trajectory, maps))
        return np.ravel(adjoint(areas * samples, trajectory, maps))

    shape = head.size, head.size
    system = LinearOperator(shape, lambda v: there_and_back(v) + PENALTY * v, dtype=head.dtype)
    return cg(system, there_and_back(head), maxiter=12)[0].reshape(head.shape)


def error(image):
    return np.linalg.norm(image - head) / np.linalg.norm(head)


first = reconstruct(spiral(even))
print(f"With evenly spaced turns, the image is off by {error(first):.1%}.")

# %% [markdown]
# ## A better spiral
#
# The turns are too far apart for this image, so the reconstruction leaves a residual,
# `head - image`. A better trajectory would measure more of that residual. So we simulate a scan of
# the residual, and move the spiral in the direction that raises the weighted energy of those
# samples. If the solver has converged, that is the direction of steepest descent for the inner
# product of the residual with the head.
#
# `jax.grad` gives the direction. It differentiates `nufft2` with respect to its points, and pulls
# the result back to the ten parameters. Our solver stops early, so the direction is approximate,
# and helps only for the first few steps. We take four steps of decreasing length.


# %%
def energy(strides, image, weights, maps):
    return jnp.sum(weights * jaxops.abs2(scan(image, spiral(strides), maps)))


uphill = jax.jit(jax.grad(energy))

strides, images = even, [first]
for length in np.geomspace(0.5, 0.2, 4, dtype=np.float32):
    gradient = np.asarray(uphill(strides, head - images[-1], areas, maps))
    strides = strides + length * gradient / np.linalg.norm(gradient)
    images.append(reconstruct(spiral(strides)))
print("Error at each step:", ", ".join(f"{error(image):.1%}" for image in images))

# %% [markdown]
# The tuned spiral packs its turns closer at the middle frequencies, and spreads them at the rim.
# The aliasing arcs across the head fade. The spiral is tuned for this one image, though. A real
# design would average over many, and would respect how fast the scanner can change direction.

# %%
fig, axes = plt.subplots(2, 3, figsize=(10, 7), dpi=80, layout="constrained")
titles = ["Phantom", f"Even: off by {error(first):.1%}", f"Tuned: off by {error(images[-1]):.1%}"]
for ax, title, image in zip(axes[0], titles, [head, first, images[-1]]):
    ax.imshow(np.abs(image), cmap="gray", vmin=0, vmax=0.6)
    ax.set(title=title, xticks=[], yticks=[])
axes[1, 0].plot([100 * error(image) for image in images], "o-")
axes[1, 0].set(title="Error of the image", xlabel="step", ylabel="per cent", xticks=range(5))
for ax, title, parameters in zip(axes[1, 1:], ["Even spiral", "Tuned spiral"], [even, strides]):
    ky, kx = np.asarray(spiral(parameters)).reshape(2, ARMS, SAMPLES)
    ax.plot(kx.T, ky.T, color="silver", linewidth=0.5)
    ax.plot(kx[0], ky[0])
    ax.set(title=title, xlabel="radians per pixel", aspect="equal")
plt.show()

# %% [markdown]
# ## Beside the direct sum
#
# `phasor_sum` adds up every term, so it needs neither a grid nor time segmentation. Each pixel has
# three coordinates: `y`, `x` and its off-resonance. Each sample has three too: two spatial
# frequencies and its time. Their dot product is the phase, in cycles.
#
# The direct sum is too slow for every step of a solver, but it is a good check. We compare one
# sample in a hundred, and the gradient of their energy.

# %%
some = np.arange(len(times)) % 101 == 0
pixels = np.stack([SIZE * y[inside], SIZE * x[inside], hertz[inside]], 1, dtype=np.float32)
missed = head - first


def direct_energy(strides, seen):
    ky, kx = spiral(strides)[:, some] / (2 * np.pi)
    samples = jaxops.phasor_sum(seen, pixels, -jnp.stack([ky, kx, times[some]], 1))
    return jnp.sum(areas[some] * jaxops.abs2(samples)), samples


def gap(ours, direct):
    return np.linalg.norm(np.subtract(ours, direct)) / np.linalg.norm(direct)


seen = (coils * missed)[:, inside]
gradient, samples = jax.jit(jax.grad(direct_energy, has_aux=True))(even, seen)
samples_gap = gap(np.asarray(scan(missed, spiral(even), maps))[:, some], samples)
gradient_gap = gap(uphill(even, missed, some * areas, maps), gradient)

print(f"The samples differ by {samples_gap:.1e}, and the gradients by {gradient_gap:.1e}.")
print(f"The matrix of all the phases would take {8 * len(times) * len(pixels) / 1e9:.1f} GB.")
assert error(images[-1]) < 0.85 * error(first)
assert samples_gap < 1e-2 and gradient_gap < 1e-2

# %% [markdown]
# Most of the difference comes from the time segmentation, and more moments would shrink it. Plain
# JAX would build the matrix of all the phases, which neither op stores, for the value or for the
# gradient.
