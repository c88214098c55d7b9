"""Decides whether an equation is bitwise deterministic, if it is not a call and has no pattern.

Known primitives are listed. Any other is lowered to StableHLO, which is searched for scatters whose
result depends on the order of their updates.
"""

from collections.abc import Iterator
from typing import Any

import jax

from jaxops._accelerate.graph import Equation
from jaxops._accelerate.patterns.normal_form.one_way import one_way_p
from jaxops._accelerate.patterns.overwrite import overwrite_p
from jaxops._accelerate.patterns.stand_in import stand_in_p
from jaxops._accelerate.primitives import name_of

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type cos cosh digamma div
    eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul mulhi ne neg
    nextafter not one_minus_square or polygamma population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta
"""
# The gradient of a sort is a scatter, but its indices are unique.
_ARRAYS = """
    approx_top_k argmax argmin broadcast_in_dim concatenate conv_general_dilated copy cumlogsumexp
    cummax cummin cumprod cumsum dot_general dynamic_update_slice empty empty2 fft iota pad reduce
    reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window_sum reduce_xor
    reshape rev slice sort split squeeze stack tile top_k transpose unstack
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu
    lu_pivots_to_permutation ormqr qr schur svd symmetric_product triangular_solve tridiagonal
    tridiagonal_solve
    random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap
    random_wrap rng_bit_generator threefry2x32
"""
_DEVICES = """
    all_gather all_gather_invariant all_gather_reduced all_to_all axis_index device_put
    layout_constraint pbroadcast pmax pmin ppermute precv preduced psend psum psum_invariant pvary
    ragged_all_to_all reduce_scatter reduced_vary_cast reduced_vary_cast_p relayout reshard
    sharding_constraint unreduced_psum unreduced_reduce_scatter vary_unreduced_cast
    vary_unreduced_cast_p
"""
_BOOKKEEPING = """
    after_all check create_token debug_callback debug_print empty_ref free_ref freeze name new_ref
    optimization_barrier platform_index stage stop_gradient
"""
_KERNELS = {"pallas_call", "core_map", "mpmd_map", "ffi_call", "pure_callback", "io_callback"}
"""These run code that XLA does not compile, so its order is the concern of whoever wrote it."""
_REPEATABLE = _KERNELS.union(*map(str.split, (_ELEMENTWISE, _ARRAYS, _DEVICES, _BOOKKEEPING)))

LINEARIZED = {"custom_lin", "call_hi_primitive_linearized"}
"""These stand for the tangent of a custom VJP. They never run, and can only be transposed."""

_PLATFORMS = "cuda", "cpu", "tpu"
_ANY_ORDER = {f"stablehlo.{name}" for name in ("maximum", "minimum", "and", "or", "xor")}


def is_repeatable(eqn: Equation) -> bool:
    """Whether the equation and its derivatives are known to have no scatter whose order matters."""
    return name_of(eqn) in _REPEATABLE or eqn.primitive in (overwrite_p, one_way_p, stand_in_p)


def bound(eqn: Equation, *operands: Any) -> list[Any]:
    """The results of an equation's primitive on other operands."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _operations(operation: Any) -> Iterator[Any]:
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from _operations(inner.operation)


def _order_matters(operation: Any) -> bool:
    if operation.name != "stablehlo.scatter":
        return operation.name == "stablehlo.select_and_scatter"
    attributes = operation.attributes
    if "unique_indices" in attributes and attributes["unique_indices"].value:
        return False
    steps = {step.name for step in _operations(operation)} - {"stablehlo.return"}
    are_integers = all(str(x.type.element_type).startswith(("i", "ui")) for x in operation.results)
    exact = {"stablehlo.add", "stablehlo.subtract", "stablehlo.multiply"} if are_integers else ()
    return not (len(steps) == 1 and steps <= _ANY_ORDER.union(exact))


def _lowered(eqn: Equation, platform: str) -> list[tuple[str, bool]]:
    """Lowers the equation for one device. Lists each operation, and whether its order matters."""

    def call(*operands: Any) -> Any:
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))

    specs = [
        jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, weak_type=x.aval.weak_type)
        if isinstance(x.aval, jax.core.ShapedArray)
        else x.aval
        for x in eqn.invars
    ]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit(False):
        lowered = jax.jit(call).trace(*specs).lower(lowering_platforms=(platform,))
    module: Any = lowered.compiler_ir()
    return [(x.name, _order_matters(x)) for x in _operations(module.operation)]


def hidden_scatter(eqn: Equation) -> str | None:
    """Why an unknown primitive may be nondeterministic, or None.

    A custom call into a library such as cuSPARSE is opaque, so the lowering for the next platform
    then decides.
    """
    if name_of(eqn) in LINEARIZED:
        return None
    failures = []
    for platform in _PLATFORMS:
        try:
            operations = _lowered(eqn, platform)
        except Exception as error:  # A lowering rule may raise anything.
            failures.append(error)
            continue
        if any(order_matters for _, order_matters in operations):
            return "it becomes a scatter only when it is lowered"
        if all(name != "stablehlo.custom_call" for name, _ in operations):
            return None
    if len(failures) < len(_PLATFORMS):
        return None
    return f"it could not be lowered alone, to look for a scatter in it ({failures[0]!r})"
