"""polar, and the two linear primitives that are its derivative.

``polar_tangent`` and ``polar_cotangent`` are each other's transpose. Both take `abs` and `angle`
and recompute sin and cos, so reverse mode saves no other residuals. Their parameter `wrt` names the
operands that have a tangent. A zero tangent is left out, because ``inf * 0`` would be NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxops._core import compat
from jaxops._core.elementwise import define_elementwise
from jaxops._core.op import Call, Implementation, Request, jitted, op
from jaxops._core.operands import align_ranks, check_real, convert, inexact_type, operand
from jaxops._core.primitive import bind, is_zero
from jaxops._core.target import Target
from jaxops._kernels import formulas
from jaxops._kernels.cpu.elementwise import Stages
from jaxops._kernels.cpu.tasks.program import branch
from jaxops._kernels.parts import Formula, Parts, evaluate
from jaxops._math import sincos, sincos_float64
from jaxops._math.dtypes import working_dtype
from jaxops._math.fusion import computed_once
from jaxops._math.pins import pinned


@op("abs", "angle")
def polar(
    abs: ArrayLike, angle: ArrayLike, *, implementation: Implementation = "auto"
) -> Call[Array]:
    """The complex number ``abs*cos(angle) + 1j*abs*sin(angle)``.

    Use it in place of ``abs * jnp.exp(1j * angle)``. It corresponds to `torch.polar` and to Huawei
    CANN's aclnnPolar. Infinities, NaNs and signed zeros are those of the two IEEE products.
    Derivatives of any order are correct for zero and negative `abs` too, and reverse mode saves
    only the two operands as residuals.

    Args:
        abs: the magnitude, which is real and may have either sign.
        angle: the angle in radians, which is real and may be arbitrarily large. It broadcasts with
            `abs`.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.

    Returns:
        complex128 for float64 operands, and otherwise complex64, computed in float32.

    Examples:
        >>> polar(3.0, np.array([0.0, 0.5]))
        Array([3.       +0.j       , 2.6327477+1.4382766j], dtype=complex64)
        >>> print(jax.grad(lambda r: polar(r, 0.5).real)(-3.0))
        0.87758255
    """
    operands = operand("polar", "abs", abs), operand("polar", "angle", angle)
    return Call(_polar, operands, implementation)


@jitted
def _polar(request: Request, abs: Array, angle: Array) -> Array:
    check_real("polar", "abs", abs)
    check_real("polar", "angle", angle)
    common, weak_type = inexact_type(abs, angle)
    # A 16-bit float keeps its dtype, but the other operand must not be rounded to that dtype.
    operands = [
        convert(x, common if x.dtype == common else working_dtype(common), weak_type)
        for x in (abs, angle)
    ]
    return bind(polar_p, *align_ranks("polar", operands), **request.route)


# The formulas, which the XLA implementation and the kernels share.


def _widen(x: Array) -> Array:
    return convert(x, working_dtype(x.dtype), jax.typeof(x).weak_type)


def _value(sin: Array, cos: Array, abs: Array) -> Parts:
    return Parts(abs * cos, abs * sin)


def _tangent(sin: Array, cos: Array, abs: Array, *tangents: Array, wrt: tuple[str, ...]) -> Parts:
    terms = [
        Parts(d * cos, d * sin) if name == "abs" else Parts(-(d * (abs * sin)), d * (abs * cos))
        for name, d in zip(wrt, tangents)
    ]
    return functools.reduce(lambda a, b: Parts(a.real + b.real, a.imag + b.imag), terms)


def _cotangent(sin: Array, cos: Array, abs: Array, ct: Any, *, wrt: tuple[str, ...]) -> list[Array]:
    return [
        ct.real * cos - ct.imag * sin if name == "abs" else -abs * (ct.real * sin + ct.imag * cos)
        for name in wrt
    ]


def _sincos(target: Target, angle: Array) -> tuple[Array, Array]:
    """sin and cos of any angle, without a branch."""
    if angle.dtype == np.float64:
        return lax.sin(angle), lax.cos(angle)
    if target.platform == "cpu" and target.fast_float64:
        return sincos_float64.of_any_on_cpu(angle)
    if target.platform == "cpu" and compat.VECTORISES_SIN:
        return lax.sin(angle), lax.cos(angle)
    return sincos_float64.of_any(angle, target.pin) if target.fast_float64 else sincos.of_any(angle)


def _with_sincos(
    formula: Formula, target: Target, abs: Array, angle: Array, *rest: Any, **params: Any
) -> Any:
    return formula(*_sincos(target, _widen(angle)), _widen(abs), *rest, **params)


def _reduce_vector(target: Target, abs: Array, angle: Array, *rest: Any) -> Any:
    """The CPU kernel's first stage, range reduction. Both branches give identical bits."""
    if angle.dtype == np.float64:
        return None
    reduce = functools.partial(sincos_float64.reduce_on_cpu, _widen(angle), target.pin)
    is_huge = sincos_float64.is_huge(_widen(angle)).any()
    return branch(is_huge, reduce, functools.partial(reduce, may_be_huge=False))


def _with_reduced(
    formula: Formula,
    reduced: Any,
    target: Target,
    abs: Array,
    angle: Array,
    *rest: Any,
    **params: Any,
) -> Any:
    if reduced is None:
        return _with_sincos(formula, target, abs, angle, *rest, **params)
    sin, cos = sincos_float64.evaluate_on_cpu(_widen(angle), reduced)
    return formula(sin, cos, _widen(abs), *rest, **params)


def _wins_on_cpu(
    formula: Formula, target: Target, abs: Array, angle: Array, *rest: Array, **params: Any
) -> bool:
    """The kernel recomputes sin and cos of a broadcast angle, and does not vectorise float64.

    Inside a larger program, XLA may skip the unused part of a value, so the kernel is for eager
    calls. The exception is the cotangent, which is nearly always used in full, and whose kernel is
    four times as fast.
    """
    is_whole = angle.shape == lax.broadcast_shapes(*(x.shape for x in (abs, angle, *rest)))
    is_used = target.alone or formula is _cotangent
    return (
        is_used and is_whole and angle.dtype != np.float64 and formulas.is_long(abs, angle, *rest)
    )


def _on_cpu(formula: Formula, target: Target, abs: Array, angle: Array, *rest: Any) -> Any:
    sin, cos = _sincos(target, _widen(angle))
    if angle.shape != lax.broadcast_shapes(*(x.shape for x in jax.tree.leaves((abs, angle, rest)))):
        sin, cos = computed_once(sin), computed_once(cos)
    # XLA offloads a following sum to a library, along with all the arithmetic back to these pins.
    # The library needs each operand of that arithmetic in memory, and its own sin is off by 2.4
    # ULP.
    return jax.tree.map(pinned, formula(sin, cos, _widen(abs), *rest))


def _xla(formula: Formula, target: Target, *operands: Array, **params: Any) -> Any:
    route = _on_cpu if target.platform == "cpu" else _with_sincos
    formula = functools.partial(formula, **params)
    return evaluate(functools.partial(route, formula, target), *operands)


# The definitions, in JAX's own ops and polar.


def _define_value(abs: Array, angle: Array, **route: Any) -> Array:
    abs, angle = _widen(abs), _widen(angle)
    return lax.complex(abs * lax.cos(angle), abs * lax.sin(angle))


def _define_linear(
    formula: Formula, abs: Array, angle: Array, *rest: Array, wrt: Any, **route: Any
) -> Any:
    one = convert(jnp.asarray(1.0), angle.dtype, weak_type=True)
    unit = bind(polar_p, one, angle, **route)
    result = formula(lax.imag(unit), lax.real(unit), _widen(abs), *rest, wrt=wrt)
    return lax.complex(*result) if isinstance(result, Parts) else result


# The rules.


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    value = primitive.bind(*primals, **params)
    # polar is linear in abs, so this tangent does not depend on the value of abs.
    if is_zero(tangents[1]):
        return value, bind(primitive, tangents[0], primals[1], **params)
    live = {name: t for name, t in zip(("abs", "angle"), tangents) if not is_zero(t)}
    widened = [_widen(jnp.asarray(tangent)) for tangent in live.values()]
    return value, bind(polar_tangent_p, *primals, *widened, wrt=tuple(live), **params)


def _check_known(operand: Any) -> None:
    """Refuses to transpose in the angle, or in a product of `abs` and another linear operand."""
    if ad.is_undefined_primal(operand):
        raise TypeError(
            "polar: cannot transpose a function that is not linear. polar is linear only in abs."
        )


def _transpose_value(ct: Any, abs: Any, angle: Array, **params: Any) -> list[Any]:
    _check_known(angle)
    if is_zero(ct):
        return [None, None]
    one = jnp.ones((), abs.aval.dtype)
    return [*bind(polar_cotangent_p, one, angle, ct, wrt=("abs",), **params), None]


def _transpose_tangent(
    ct: Any, abs: Any, angle: Array, *tangents: Any, wrt: Any, **params: Any
) -> list[Any]:
    _check_known(angle)
    if is_zero(ct):
        return [None] * (2 + len(tangents))
    if not ad.is_undefined_primal(abs):
        return [None, None, *bind(polar_cotangent_p, abs, angle, ct, wrt=wrt, **params)]
    # The tangent is polar(d_abs, angle) plus a term that is symmetric in abs and d_angle.
    d_angle = tangents[-1]
    _check_known(d_angle)
    *in_tangents, in_abs = bind(polar_cotangent_p, d_angle, angle, ct, wrt=wrt, **params)
    return [in_abs, None, *in_tangents, None]


def _transpose_cotangent(
    cts: Any, abs: Any, angle: Array, ct: Any, *, wrt: Any, **params: Any
) -> list[Any]:
    _check_known(angle)
    live = {name: x for name, x in zip(wrt, cts) if not is_zero(x)}
    if "angle" not in live:
        in_ct = bind(polar_p, live["abs"], angle, **params) if live else None
        return [None, None, in_ct]
    if not ad.is_undefined_primal(abs):
        in_ct = bind(polar_tangent_p, abs, angle, *live.values(), wrt=tuple(live), **params)
        return [None, None, in_ct]
    _check_known(ct)
    # The angle's cotangent is linear in abs, so its transpose is the same primitive, with the
    # incoming cotangent in place of abs.
    return [
        *bind(polar_cotangent_p, live["angle"], angle, ct, wrt=("angle",), **params),
        None,
        None,
    ]


def _define(name: str, formula: Formula, definition: Callable[..., Any], **rules: Any) -> Primitive:
    return define_elementwise(
        name,
        op="polar",
        definition=definition,
        xla=functools.partial(_xla, formula),
        kernels=formulas.kernels(
            name,
            functools.partial(_with_sincos, formula),
            cpu_formula=Stages(_reduce_vector, functools.partial(_with_reduced, formula)),
            wins_on_cpu=functools.partial(_wins_on_cpu, formula),
        ),
        **rules,
    )


polar_p = _define("polar", _value, _define_value, jvp=_jvp, transpose=_transpose_value)
polar_tangent_p = _define(
    "polar_tangent",
    _tangent,
    functools.partial(_define_linear, _tangent),
    transpose=_transpose_tangent,
)
polar_cotangent_p = _define(
    "polar_cotangent",
    _cotangent,
    functools.partial(_define_linear, _cotangent),
    transpose=_transpose_cotangent,
    multiple_results=True,
)
