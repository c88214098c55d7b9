"""Represents complex values as pairs of real ones, since Pallas has no complex arrays."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Formula = Callable[..., Any]
"""An elementwise function of real arrays and `Parts`. It returns one of those, or a list."""


class Parts(NamedTuple):
    """The real and imaginary parts of a complex value."""

    real: Array
    imag: Array


def is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def split_complex(operands: Iterable[Array]) -> list[Array | Parts]:
    """The operands of a `Formula`."""
    return [Parts(lax.real(x), lax.imag(x)) if is_complex(x) else x for x in operands]


def join_complex(results: Any) -> Any:
    """The results of a `Formula` as arrays."""
    return jax.tree.map(
        lambda x: lax.complex(*x) if isinstance(x, Parts) else x,
        results,
        is_leaf=lambda x: isinstance(x, Parts),
    )


def evaluate(formula: Formula, *operands: Array) -> Any:
    """Runs a formula in lax ops. Each result has the operands' joint shape."""
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    results = join_complex(formula(*split_complex(operands)))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape), results)
