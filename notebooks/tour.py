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
# Each op, how it looks in a jaxpr, and how it works with `jit`, `vmap` and `grad`. Then `Shape`,
# `validate` and `plan`.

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
# `vmap` turns the spiral three ways.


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
# `phasor(x, freq)` is `exp(2j*pi*x*freq)` with the product taken exactly. Two billion and one
# quarter turns end at `1j`.

# %%
position = jnp.int32(2_000_000_001)
print("phasor   ", jaxops.phasor(position, 0.25))
print("plain JAX", jnp.exp(2j * np.pi * position * 0.25))

# %% [markdown]
# ## exp and neg
#
# With `count`, `exp` takes only the first elements, and the others come from `dst`, or from `x`.
# `count` may be traced and batched. A NaN in the unused part never reaches a gradient.

# %%
x = jnp.array([0.0, 1.0, jnp.nan])
print(jax.vmap(lambda n: jaxops.exp(x, count=n, dst=jnp.zeros(3)))(jnp.arange(3)))
print("gradient", jax.grad(lambda x: jaxops.exp(x, count=2, dst=jnp.zeros(3)).sum())(x))
print("neg     ", jaxops.neg(x), jaxops.neg(np.int8([-128, 5])))

# %% [markdown]
# ## gather and Quantized
#
# `gather` is `numpy.take`. `mode` says what an index out of range gives.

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
# A `Quantized` holds bytes with a scale and a zero point. `gather` moves the bytes and keeps the
# parameters.

# %%
quantized = jaxops.Quantized.from_float(row, scale=0.5, zero_point=100)
picked = jax.jit(jaxops.gather)(quantized, jnp.array([2, 0]))
print(picked)
print(picked.dequantize())

# %% [markdown]
# ## In a jaxpr
#
# Every op but `abs2` is a primitive, and shows by name.


# %%
def everything(row, indices):
    size = jaxops.exp(jaxops.neg(jaxops.gather(row, indices)))
    return jaxops.to_polar(jaxops.polar(size, size)), jaxops.phasor(indices, size)


print(jax.make_jaxpr(everything)(row, jnp.array([2, 0])))

# %% [markdown]
# `polar`, `exp`, `neg` and `gather` have two routes. `"xla"` lowers through `jax.lax`, and
# `"pallas"` runs a kernel, in a checking interpreter on a CPU. The default, `"auto"`, picks one
# from the platform.

# %%
for implementation in "xla", "pallas":
    print(f"{implementation:6}", jaxops.polar(row, row, implementation=implementation))

# %% [markdown]
# ## Shape
#
# An immutable shape that JAX and NumPy take in place of a tuple. Unspecified dimensions become
# symbolic ones in a spec.

# %%
shape = jaxops.Shape((32, 48, 3)).extend_rank(4)
print(shape, shape.num_elements(), jnp.zeros(shape).shape)
print(shape.convert("NHWC", "NCHW"), shape.as_feature())
print(shape.with_dim(0, jaxops.Shape.UNSPECIFIED).spec(jnp.float32))

# %% [markdown]
# ## validate and plan
#
# `validate` checks a call from shapes and dtypes alone. `strict=True` holds it to the vendor
# kernel's narrower contract.

# %%
half = jaxops.Shape((8,)).spec(jnp.float16)
for status in [
    jaxops.validate(jaxops.polar, half, half),
    jaxops.validate(jaxops.polar, half, half, strict=True),
    jaxops.validate(jaxops.polar, half, None),
]:
    print(status.ok, int(status.code), status.message)

# %% [markdown]
# `plan` validates and compiles. Calling the plan does neither again.

# %%
lookup = jaxops.plan(jaxops.gather, row, jax.ShapeDtypeStruct((2,), jnp.int32))
print(lookup)
print(lookup(row, jnp.array([2, 0])))

# %% [markdown]
# ## Beside plain JAX
#
# On ordinary inputs, the values and gradients are plain JAX's.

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


def value_and_gradient(f):
    both = jax.jit(lambda x: (f(x), jax.grad(lambda x: f(x).real.sum())(x)))
    return np.concatenate(both(x))


for name, (ours, plain) in pairs.items():
    difference = np.abs(value_and_gradient(ours) - value_and_gradient(plain)).max()
    print(f"{name:8} differs from plain JAX by at most {difference:.1e}")
    assert difference < 1e-5
