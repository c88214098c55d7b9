"""A barrier against the reassociation of floating-point operations, which does not end a fusion.

XLA merges the constants of ``(x * a) * b`` on every platform, even if ``a * b`` overflows. With
``--xla_cpu_enable_fast_math=true``, the CPU's compiler may regroup any sum or product, and so undo
a range reduction. The flag can also be set for one function, after the function is lowered, so CPU
code must always be ready for it.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._math.words import bits, from_bits, signed

Pin = Callable[[Array], Array]
"""`pinned`, or `unpinned` where the compiler leaves the formula's order alone."""


def pinned(x: Array) -> Array:
    """`x`, but the operations before it are not regrouped with those after it.

    It takes the integer minimum of the bits of `x` and a limit that only one NaN can exceed.
    Neither XLA nor fast math sees through that, and unlike `lax.optimization_barrier` it does not
    end a fusion. On a CPU it costs one instruction with fast math, and none without. So it does
    not stop a product and a sum from becoming a fused multiply-add.
    """
    word = signed(bits(x))
    info = np.iinfo(word.dtype)
    # XLA leaves this product alone. LLVM folds it to -0.0, which makes the limit the largest
    # integer and removes the minimum. With fast math it folds it to +0.0, and the minimum stays.
    zero = (word & 1).astype(x.dtype) * x.dtype.type(-0.0)
    limit = signed(bits(zero) >> (info.bits - 1)) + word.dtype.type(info.max - 1)
    return from_bits(jnp.minimum(word, limit))


def unpinned(x: Array) -> Array:
    """`x`, with nothing for a compiler to remove."""
    return x
