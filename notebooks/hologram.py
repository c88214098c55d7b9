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
# # A phase-only hologram of a photograph
#
# A phase modulator can delay each point of a laser beam, but cannot dim it. A lens then forms the
# beam's Fourier transform. This notebook finds the phase delays for which that transform shows a
# photograph, by gradient descent through jitted `jaxops.polar` and an FFT.
#
# Set the parameters below, or run it as a script:
#
# ```sh
# python notebooks/hologram.py [photo] [--output hologram.png] [--steps N]
# ```
#
# The default photograph is scikit-image's `camera`: CC0 by the photographer, Lav Varshney.

# %%
import argparse
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import skimage.data
from jax import lax
from PIL import Image, ImageOps, UnidentifiedImageError

import jaxops

SIZE = 512  # Pixels across the modulator, and across the far field.
PICTURE = 256  # Pixels along the photograph's longer side.
EFFICIENCY = 0.5  # The share of the light that forms the photograph. The rest falls around it.

# %% tags=["parameters"]
photo = None  # The path of a photograph, or None for scikit-image's.
output = "hologram.png"
steps = 100

# %%
if "ipykernel" not in sys.modules:
    parser = argparse.ArgumentParser(description="Find the phase-only hologram of a photograph.")
    parser.add_argument("photo", nargs="?", default=photo, help="default: scikit-image's camera")
    parser.add_argument("--output", default=output, help="picture to write (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=steps, help="of Adam (default: %(default)s)")
    args = parser.parse_args()
    photo, output, steps = args.photo, args.output, args.steps

# %% [markdown]
# ## The target
#
# The photograph is turned upright, made grey, and scaled so that its brightest pixel is 1.
# Transparent parts get no light. Grey levels are about the square root of intensity, so they serve
# as the amplitude to aim for.


# %%
def fail(message):
    sys.exit(f"hologram: {message}")


def load_photo(path):
    """Grey levels in [0, 1], with PICTURE pixels along the longer side."""
    Image.MAX_IMAGE_PIXELS = None  # A phone's photograph can pass Pillow's limit.
    try:
        with Image.fromarray(skimage.data.camera()) if path is None else Image.open(path) as file:
            file.draft(None, (2 * PICTURE, 2 * PICTURE))  # A large JPEG decodes at a smaller scale.
            image = ImageOps.exif_transpose(file)
        rgba = image.convert("RGBA")
        deep = image.mode.startswith(("I", "F"))  # Grey of 16 or 32 bits, which RGBA clips.
        grey = np.asarray((image if deep else rgba).convert("F"))
    except UnidentifiedImageError:
        fail(f"cannot read {path}: not an image in a format that Pillow knows")
    except (OSError, ValueError, SyntaxError) as error:
        fail(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")
    opacity = np.asarray(rgba.getchannel("A"), np.float32) / 255
    grey = np.nan_to_num(grey, posinf=0).clip(min=0) * opacity
    size = [max(1, round(side * PICTURE / max(image.size))) for side in image.size]
    grey = np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.HAMMING))
    if grey.max() == 0:
        fail(f"{path} is all black or transparent: there is nothing to light")
    return grey / grey.max()


def check_output(path, photo):
    """Stops now if the picture could not be saved later."""
    path, suffixes = Path(path), (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".pdf", ".svg")
    try:
        existed = path.exists()
        if existed and photo is not None and path.samefile(photo):
            fail(f"cannot write {path}: it is the photograph itself")
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    if path.suffix.lower() not in suffixes:
        fail(f"cannot write {path}: its name must end in one of {', '.join(suffixes)}")


# %%
if steps < 1:
    fail(f"steps must be at least 1; got {steps}")
target = load_photo(photo)
check_output(output, photo)

# %% [markdown]
# ## The model
#
# The field that leaves the modulator is `polar(beam, phase)`. The loss looks only at the window of
# the far field that holds the photograph. For comparison, the same step is also built with two
# plain JAX expressions for `polar`.

# %%
axis = np.linspace(-1, 1, SIZE, dtype=np.float32)
beam = np.exp(-(axis[:, None] ** 2 + axis**2) / 2)
# In these units, the photograph holds EFFICIENCY of the beam's power.
beam = jnp.asarray(beam * np.sqrt(np.sum(target**2) / (EFFICIENCY * np.sum(beam**2))))
window = tuple(slice((SIZE - side) // 2, (SIZE + side) // 2) for side in target.shape)
optimizer = optax.adam(optax.cosine_decay_schedule(0.5, steps), eps=1e-12)


def loss(phase, beam, polar):
    far_field = jnp.fft.fftshift(jnp.fft.fft2(polar(beam, phase), norm="ortho"))
    return jnp.mean((jnp.abs(far_field[window]) - target) ** 2)


def make_step(polar):
    @jax.jit
    def step(phase, state, beam):
        error, gradient = jax.value_and_grad(loss)(phase, beam, polar)
        update, state = optimizer.update(gradient, state)
        return phase + update, state, error

    return step


OURS = "jaxops.polar"
step_with = {
    OURS: make_step(jaxops.polar),
    "r*jnp.exp(1j*t)": make_step(lambda r, t: r * jnp.exp(1j * t)),
    "lax.complex(r*cos(t), r*sin(t))": make_step(
        lambda r, t: lax.complex(r * jnp.cos(t), r * jnp.sin(t))
    ),
}

# %% [markdown]
# ## The descent

# %%
start = jnp.asarray(np.random.default_rng(0).uniform(-np.pi, np.pi, (SIZE, SIZE)), jnp.float32)


def decibels(mean_square_error):
    return -10 * np.log10(mean_square_error)


def descend(name):
    print(f"Descending with {name}", flush=True)
    phase, state, errors = start, optimizer.init(start), []
    for i in range(1, steps + 1):
        phase, state, error = step_with[name](phase, state, beam)
        errors.append(error)
        if i % max(1, steps // 5) == 0:
            print(f"  step {i:4}/{steps}: {decibels(error):5.1f} dB", flush=True)
    return np.asarray(phase), np.array(errors)


phase, errors = descend(OURS)

# %% [markdown]
# ## The picture
#
# NumPy computes the reconstruction from the optimised phase in float64, so this check does not
# depend on `polar`.


# %%
def reconstruct(phase):
    field = np.asarray(beam, np.float64) * np.exp(1j * np.asarray(phase, np.float64))
    return np.abs(np.fft.fftshift(np.fft.fft2(field, norm="ortho")))[window]


def psnr(phase):
    return decibels(np.mean((reconstruct(phase) - target) ** 2))


fig, axes = plt.subplots(1, 3, figsize=(10, 3.6), dpi=80)
axes[0].imshow(target, cmap="gray", vmin=0, vmax=1)
axes[1].imshow(phase % (2 * np.pi), cmap="twilight", vmin=0, vmax=2 * np.pi, interpolation="none")
axes[2].imshow(reconstruct(phase), cmap="gray", vmin=0, vmax=1)
for ax, title in zip(axes, ["Target", "Phase, 0 to 2π", f"Reconstruction, {psnr(phase):.1f} dB"]):
    ax.set(title=title, xticks=[], yticks=[])
fig.tight_layout()
try:
    fig.savefig(output, dpi=170)
except OSError as error:
    fail(f"cannot write {output}: {error.strerror or error}")
print(f"Saved {output}")

# %% [markdown]
# ## Beside plain JAX
#
# The three versions of the step are timed in alternation, so that a busy machine slows them alike.
# Each includes two FFTs and Adam's update, which `polar` does not speed up. The optimisation is
# then repeated with the faster plain version.

# %%
state, times = optimizer.init(start), {name: [] for name in step_with}
for _ in range(22):
    for name, step in step_with.items():
        begin = time.perf_counter()
        jax.block_until_ready(step(start, state, beam))
        times[name].append(1000 * (time.perf_counter() - begin))
ms = {name: np.median(samples[1:]) for name, samples in times.items()}  # The first compiles.
plain = min(ms.keys() - {OURS}, key=ms.get)
plain_phase, plain_errors = descend(plain)

# %%
print(f"PSNR: jaxops {psnr(phase):.1f} dB, plain JAX {psnr(plain_phase):.1f} dB")
print(
    f"Step on {jax.devices()[0].device_kind}: jaxops {ms[OURS]:.2f} ms, "
    f"plain JAX {ms[plain]:.2f} ms ({ms[plain] / ms[OURS]:.2f}x)"
)
assert psnr(phase) > psnr(start)
# Rounding can make the two descents drift apart, but their first steps agree.
np.testing.assert_allclose(errors[:3], plain_errors[:3], rtol=1e-3)
