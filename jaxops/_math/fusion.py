"""Stops XLA's CPU fusion from recomputing a value for each of its consumers."""

from jax import Array

from jaxops._math.words import bits


def computed_once(x: Array) -> Array:
    """`x`, stored if a broadcast or several loops read it, and otherwise fused as usual.

    XLA takes any chain of sums and products to be cheap, however long, but it never repeats a
    division. So this divides by a 1 that XLA does not recognise, and that LLVM then removes.
    `lax.optimization_barrier` would end every fusion, and JAX 0.10 ignores it on a CPU.
    """
    return x / ((bits(x) & 1).astype(x.dtype) * 0 + 1)
