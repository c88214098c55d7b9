"""`pinned` as a linear primitive, for the derivatives whose order of operations matters."""

from typing import Any

from jax import Array
from jax.extend.core import Primitive

from jaxops._core.elementwise import define_elementwise
from jaxops._core.primitive import is_zero
from jaxops._math.pins import pinned


def pin(x: Array) -> Array:
    """Returns `x`, and stops XLA from reassociating across it. Its derivatives are pinned too."""
    return pin_p.bind(x)


def _jvp(primitive: Primitive, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return pin(*primals), pin(*tangents)


def _taylor(primitive: Primitive, primals: Any, series: Any) -> tuple[Array, list[Array]]:
    return pin(*primals), list(map(pin, *series))


pin_p = define_elementwise(
    "pin",
    op="phasor",
    definition=lambda x: x,
    xla=lambda target, x: pinned(x),
    jvp=_jvp,
    taylor=_taylor,
    transpose=lambda ct, x: [None if is_zero(ct) else pin(ct)],
)
