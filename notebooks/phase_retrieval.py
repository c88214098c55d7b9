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
# # Phase retrieval through an aperture with dark pixels
#
# A camera records the intensity of a star, and not the phase of the light in the telescope's pupil.
# This notebook recovers that phase from three defocused images, with optax.
#
# The unknown is the complex field, and a prior asks its phase to be smooth. Outside the aperture
# the field is exactly zero. There the gradient of `jnp.angle` is NaN, even under a weight of zero.
# The gradient of `jaxops.to_polar` is 0 there, so it needs no guard.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import lax

import jaxops

# %% [markdown]
# ## The telescope
#
# The aperture is a ring crossed by struts. The aberration is astigmatism, coma and trefoil, and the
# images have photon noise.

# %%
y, x = np.mgrid[-2:2:96j, -2:2:96j].astype(np.float32)
rho, theta = np.hypot(x, y), np.arctan2(y, x)
lit = (rho > 0.25) & (rho < 1) & (np.abs(x) > 0.04)
aperture = lit.astype(np.float32)
true_phase = (
    0.9 * rho**2 * np.cos(2 * theta)
    + 0.6 * (3 * rho**3 - 2 * rho) * np.sin(theta)
    + 0.5 * rho**3 * np.cos(3 * theta)
)
defocus = np.float32([-5, 0, 5])[:, None, None] * rho**2

PHOTONS = 200  # For each unit of intensity.
clean = np.abs(np.fft.fft2(aperture * np.exp(1j * (true_phase + defocus)), norm="ortho")) ** 2
images = (np.random.default_rng(0).poisson(PHOTONS * clean) / PHOTONS).astype(np.float32)

# %% [markdown]
# ## The fit
#
# The loss is written once, over three functions that come either from jaxops or from `jax.numpy`.
# The square roots are the Anscombe transform, which makes the variance of photon noise nearly
# constant. The plain form has the guard that an expert would write: it replaces each zero before
# `jnp.angle` sees it.


# %%
def guarded_to_polar(z):
    dark = z == 0
    safe = jnp.where(dark, 1, z)
    return jnp.where(dark, 0, jnp.abs(safe)), jnp.angle(safe)


OPS = {
    "jaxops": (jaxops.polar, jaxops.to_polar, jaxops.abs2),
    "plain JAX": (
        lambda r, t: r * jnp.exp(1j * t),
        guarded_to_polar,
        lambda z: z.real**2 + z.imag**2,
    ),
}


def loss(parts, polar, to_polar, abs2):
    amplitude, phase = to_polar(aperture * lax.complex(*parts))
    model = abs2(jnp.fft.fft2(polar(amplitude, phase + defocus), norm="ortho"))
    floor = 3 / 8 / PHOTONS  # Anscombe's transform.
    misfit = jnp.mean((jnp.sqrt(model + floor) - jnp.sqrt(images + floor)) ** 2)
    down = (lit[1:] & lit[:-1]) * jnp.diff(phase, axis=0) ** 2
    across = (lit[:, 1:] & lit[:, :-1]) * jnp.diff(phase, axis=1) ** 2
    return misfit + 0.05 * (down.mean() + across.mean())


def fit(ops, steps=150):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, steps))

    def step(carry, _):
        parts, state = carry
        value, gradient = jax.value_and_grad(loss)(parts, *ops)
        update, state = optimizer.update(gradient, state)
        return (optax.apply_updates(parts, update), state), value

    flat = jnp.ones_like(aperture), jnp.zeros_like(aperture)
    ((real, imag), _), losses = lax.scan(step, (flat, optimizer.init(flat)), length=steps)
    return np.asarray(lax.complex(real, imag)), np.asarray(losses)


field, losses = fit(OPS["jaxops"])
plain_field, plain_losses = fit(OPS["plain JAX"])

# %% [markdown]
# ## The result
#
# A constant phase offset does not change the images, so it is removed before the comparison.


# %%
def phase_of(field):
    constant = np.angle(np.sum((field * np.exp(-1j * true_phase))[lit]))
    return np.angle(field * np.exp(-1j * constant))


phase, plain_phase = phase_of(field), phase_of(plain_field)

fig, axes = plt.subplots(1, 4, figsize=(12, 3), dpi=80, layout="constrained")
axes[0].imshow(np.fft.fftshift(images[2])[24:72, 24:72] ** 0.5, cmap="magma")
for ax, values in zip(axes[1:], (true_phase, phase)):
    shown = ax.imshow(np.where(lit, values, np.nan)[22:74, 22:74], cmap="RdBu", vmin=-2, vmax=2)
fig.colorbar(shown, ax=axes[2], label="radians")
for ax, title in zip(axes, ["A defocused image", "True phase", "Retrieved phase"]):
    ax.set(title=title, xticks=[], yticks=[])
axes[3].semilogy(losses, label="jaxops")
axes[3].semilogy(plain_losses, "--", label="plain JAX, guarded")
axes[3].set(title="Loss", xlabel="step")
axes[3].legend()
plt.show()

# %% [markdown]
# ## Beside plain JAX
#
# With its guard, plain JAX is just as good. Without the guard, the gradient at a dark pixel is NaN,
# and the FFT would spread that to every other pixel. `to_polar` saves you from having to know this.

# %%
error, plain_error = (np.sqrt(np.mean((p - true_phase)[lit] ** 2)) for p in (phase, plain_phase))
print(f"Aberration:         {true_phase[lit].std():.3f} rad rms")
print(f"jaxops:             {error:.3f} rad rms left")
print(f"plain JAX, guarded: {plain_error:.3f} rad rms left")

at_zero = jax.jit(jax.grad(lambda z: jaxops.to_polar(z)[1]))(0j)
unguarded = jax.jit(jax.grad(jnp.angle))(0j)
print(f"Gradient of the angle at zero: to_polar {at_zero}, jnp.angle {unguarded}")
assert error < 0.05 and abs(error - plain_error) < 0.005
assert at_zero == 0
