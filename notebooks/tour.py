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
# # A tour of jaxops
#
# This tour calls the basic ops, and shows how they work with `jit`, `vmap` and `grad`. The other
# notebooks put the larger ones to work: `nufft1`, `nufft2` and `phasor_sum` in [MRI](mri.ipynb),
# `spread` and `interpolate` in a [particle-mesh simulation](particle_mesh.ipynb), `rotate` in a
# [rotary embedding](rotary.ipynb), `gather_reduce` and `segment_softmax` in a
# [graph network](graph_attention.ipynb), and `accelerate` and `scatter_add` in an
# [embedding table](embedding.ipynb).

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxops

# %% [markdown]
# ## polar, to_polar and abs2
#
# `polar(abs, angle)` is `abs*cos(angle) + 1j*abs*sin(angle)`. `to_polar` is its inverse, and `abs2`
# is the squared magnitude.

# %%
z = jaxops.polar(2.0, jnp.array([0.0, 0.5, -3.0]))
print("polar   ", z)
print("to_polar", *jaxops.to_polar(z))
print("abs2    ", jaxops.abs2(z))

# %% [markdown]
# The ops compose with JAX's transformations. Here `jvp` gives the velocity along a spiral, and
# `vmap` draws the spiral at three rotations.


# %%
def spiral(t, turn):
    return jax.jvp(lambda t: jaxops.polar(t / 10, t + turn), (t,), (jnp.ones_like(t),))


t = jnp.linspace(0, 10, 200)
points, velocities = jax.jit(jax.vmap(spiral, (None, 0)))(t, jnp.arange(3) * 2 * np.pi / 3)

fig, ax = plt.subplots(figsize=(4.5, 4.5), dpi=80, layout="constrained")
for i, (p, v) in enumerate(zip(np.asarray(points), np.asarray(velocities))):
    ax.plot(p.real, p.imag, color=f"C{i}")
    p, v = p[19::20], v[19::20]
    ax.quiver(p.real, p.imag, v.real, v.imag, color=f"C{i}", scale_units="xy", scale=3)
ax.set(title="polar and its derivative", xlabel="real", ylabel="imaginary", aspect="equal")
ax.margins(0.15)
plt.show()

# %% [markdown]
# ## phasor
#
# `phasor(x, freq)` is `exp(2j*pi*x*freq)` with the product taken exactly. Below, 2,000,000,001
# steps of a quarter turn end at `1j`, but the direct float32 expression loses the phase. Plain JAX
# is just as good when you can remove the whole turns yourself. Here a turn is exactly four steps,
# so `position % 4` does it.

# %%
position = jnp.int32(2_000_000_001)
print("phasor                        ", jaxops.phasor(position, 0.25))
print("plain JAX, direct             ", jnp.exp(2j * np.pi * position * 0.25))
print("plain JAX, whole turns dropped", jnp.exp(2j * np.pi * (position % 4) * 0.25))

# %% [markdown]
# ## A running phase
#
# The phase of a tone is the running sum of its frequency. In float32 that sum loses its last bits
# as it grows. `split` makes a `Split`, an array that holds each number as two float32 numbers. A
# `Split` supports arithmetic and `cumsum`, and can be passed to `phasor`.
#
# Here a tone glides up two octaves in ten seconds. We compare two forms in plain JAX. The direct
# one sums in float32. The careful one rounds each frequency to an integer, sums those exactly, and
# sums only the remainders in float32.

# %%
RATE = 48_000  # Samples in a second.
seconds = np.arange(10 * RATE) / RATE
hertz = np.float32(220 * 2 ** (seconds / 5))


def tone(hertz):
    return jaxops.phasor(jaxops.split(hertz).cumsum(-1), 1 / RATE)


def direct_tone(hertz):
    return jnp.exp(2j * np.pi / RATE * hertz.cumsum())


def careful_tone(hertz):
    whole = jnp.round(hertz)
    total = whole.astype(jnp.int32).cumsum() % RATE + (hertz - whole).cumsum()
    return jnp.exp(2j * np.pi / RATE * total)


exact_tone = np.exp(2j * np.pi / RATE * hertz.cumsum(dtype=np.float64))
tones = {"jaxops": tone, "plain JAX, direct": direct_tone, "plain JAX, careful": careful_tone}
drift = {}

fig, ax = plt.subplots(figsize=(7, 3.6), dpi=80, layout="constrained")
for name, form in tones.items():
    error = np.abs(np.angle(np.asarray(jax.jit(form)(hertz)) / exact_tone))
    drift[name] = error.max()
    ax.semilogy(seconds[:: RATE // 4], error.reshape(-1, RATE // 4).max(axis=1), label=name)
ax.set(title="Worst phase error in each quarter second", xlabel="seconds", ylabel="radians")
ax.legend()
plt.show()

# %% [markdown]
# The careful form is nearly as accurate on this tone. It relies on remainders that cancel, and on a
# total that fits in an int32. It also has to be worked out again for each problem.
#
# ## A phase in optics
#
# Light of 532 nm goes through 1.6 million cycles in 85 cm. To propagate a beam that far, we
# decompose it into plane waves with an FFT, and advance the phase of each wave by its own number of
# cycles. Most of that number is common to all the waves, and is called the *carrier*. It does not
# change the intensity, so it is usually subtracted beforehand, in float64. We do so for both forms.

# %%
WAVELENGTH, DISTANCE = 532e-9, 0.85  # In metres.
across = np.fft.fftfreq(256, 8e-6)  # The beam has 256 × 256 pixels of 8 µm.
per_metre = np.sqrt(WAVELENGTH**-2 - across[:, None] ** 2 - across**2) - 1 / WAVELENGTH
disc = np.hypot(*np.ogrid[-128:128, -128:128]) < 100
spectrum = np.fft.fft2(disc * np.exp(2j * np.pi * np.random.default_rng(0).random(disc.shape)))


def intensity(factors):
    return np.abs(np.fft.ifft2(spectrum * np.asarray(factors))) ** 2


factors = {
    "jaxops": jax.jit(jaxops.phasor)(jaxops.split(DISTANCE), jaxops.split(per_metre)),
    "plain JAX": jax.jit(lambda z, k: jnp.exp(2j * np.pi * z * k))(DISTANCE, per_metre),
}
exact_intensity = intensity(np.exp(2j * np.pi * DISTANCE * per_metre))
optics_error = {
    name: np.linalg.norm(intensity(values) - exact_intensity) / np.linalg.norm(exact_intensity)
    for name, values in factors.items()
}
for name, error in optics_error.items():
    print(f"{name:9}  relative error of the intensity: {error:.1e}")

# %% [markdown]
# The FFTs here are NumPy's, in float64, so these errors come only from the phases. Plain JAX's
# error is small enough for most work. If the distance is fixed, NumPy can compute the factors in
# float64 once, and `phasor` adds nothing. It helps when the distance is computed or fitted inside
# `jit`.

# %% [markdown]
# ## exp and neg
#
# With `count`, `exp` exponentiates only the first `count` elements. The others are copied from
# `dst`, or from `x` if there is no `dst`. `count` may be traced and batched. A NaN in the unused
# part never reaches a gradient.

# %%
x = jnp.array([0.0, 1.0, jnp.nan])
print(jax.vmap(lambda n: jaxops.exp(x, count=n, dst=jnp.zeros(3)))(jnp.arange(3)))
print("gradient", jax.grad(lambda x: jaxops.exp(x, count=2, dst=jnp.zeros(3)).sum())(x))
print("neg     ", jaxops.neg(x), jaxops.neg(np.int8([-128, 5])))

# %% [markdown]
# ## gather and Quantized
#
# `gather` works like `numpy.take`. `mode` says what an index out of range gives.

# %%
row = jnp.array([10.0, 20.0, 30.0])
for mode in "fill", "clip", "wrap":
    print(mode, jaxops.gather(row, [0, -1, 4], mode=mode))
try:
    jaxops.gather(row, [0, -1, 4], mode="raise")
except IndexError as error:
    print(error)
print("gradient", jax.grad(lambda row: jaxops.gather(row, [2, 0, 2]).sum())(row))

# %% [markdown]
# A `Quantized` holds 8-bit integers with a scale and a zero point. `gather` looks up the integers
# without dequantizing them.

# %%
quantized = jaxops.Quantized.from_float(row, scale=0.5, zero_point=100)
picked = jax.jit(jaxops.gather)(quantized, jnp.array([2, 0]))
print(picked)
print(picked.dequantize())

# %% [markdown]
# ## In a jaxpr
#
# The ops are built on JAX primitives, which appear by name in a jaxpr.


# %%
def everything(row, indices):
    size = jaxops.exp(jaxops.neg(jaxops.gather(row, indices)))
    return jaxops.to_polar(jaxops.polar(size, size)), jaxops.phasor(indices, size)


print(jax.make_jaxpr(everything)(row, jnp.array([2, 0])))

# %% [markdown]
# An op that has a kernel of its own takes the keyword `implementation`. `"xla"` builds the op from
# `jax.lax`, `"llvm"` runs its CPU kernel, and `"pallas"` runs its GPU or TPU kernel. On a CPU,
# `"pallas"` runs the GPU kernel in a slow checking interpreter. The default, `"auto"`, chooses for
# you.

# %%
for implementation in "xla", "pallas":
    print(f"{implementation:6}", jaxops.polar(row, row, implementation=implementation))

# %% [markdown]
# ## Shape
#
# A `Shape` is immutable, and JAX and NumPy take it in place of a tuple. Its `spec` is a
# `jax.ShapeDtypeStruct`, in which unspecified dimensions become symbolic ones.

# %%
shape = jaxops.Shape((32, 48, 3)).extend_rank(4)
print(shape, shape.num_elements(), jnp.zeros(shape).shape)
print(shape.convert("NHWC", "NCHW"), shape.as_feature())
print(shape.with_dim(0, jaxops.Shape.UNSPECIFIED).spec(jnp.float32))

# %% [markdown]
# ## validate and plan
#
# `validate` checks a call from its shapes and dtypes, without running it. With `strict=True` it
# accepts only what the vendor's kernel does, here Huawei's aclnnPolar.

# %%
half = jaxops.Shape((8,)).spec(jnp.float16)
for status in [
    jaxops.validate(jaxops.polar, half, half),
    jaxops.validate(jaxops.polar, half, half, strict=True),
    jaxops.validate(jaxops.polar, half, None),
]:
    print(status.ok, int(status.code), status.message)

# %% [markdown]
# `plan` validates and compiles a call ahead of time, so calling the plan repeats neither step.

# %%
lookup = jaxops.plan(jaxops.gather, row, jax.ShapeDtypeStruct((2,), jnp.int32))
print(lookup)
print(lookup(row, jnp.array([2, 0])))

# %% [markdown]
# ## Beside plain JAX
#
# On ordinary inputs, the values and gradients are plain JAX's. On the two long phases above, jaxops
# stays near the rounding error of float32.

# %%
x, indices = jnp.linspace(0.1, 2.0, 8), jnp.array([7, 0, 0, -2])
pairs = {
    "polar": (lambda x: jaxops.polar(x, x), lambda x: x * jnp.exp(1j * x)),
    "to_polar": (lambda x: jaxops.to_polar(x + 1j)[1], lambda x: jnp.angle(x + 1j)),
    "abs2": (lambda x: jaxops.abs2(x + 1j), lambda x: jnp.abs(x + 1j) ** 2),
    "phasor": (lambda x: jaxops.phasor(x, 0.1), lambda x: jnp.exp(0.2j * np.pi * x)),
    "exp": (jaxops.exp, jnp.exp),
    "neg": (jaxops.neg, jnp.negative),
    "gather": (lambda x: jaxops.gather(x, indices), lambda x: jnp.take(x, indices)),
}


def value_and_gradient(f, x):
    return jnp.concatenate([f(x), jax.grad(lambda x: f(x).real.sum())(x)])


results = jax.jit(lambda x: jax.tree.map(lambda f: value_and_gradient(f, x), pairs))(x)
for name in pairs:
    ours, plain = map(np.asarray, results[name])
    difference = np.abs(ours - plain).max()
    print(f"{name:8} differs from plain JAX by at most {difference:.1e}")
    assert difference < 1e-5

for name, error in drift.items():
    print(f"{name:18}  the running phase is off by at most {error:.1e} rad")
assert drift["jaxops"] < 1e-6
assert optics_error["jaxops"] < 1e-6 and optics_error["plain JAX"] < 1e-3
