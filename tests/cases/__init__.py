"""The rows of the shared suites. A new op needs one row, in the file of its family.

Expected values come from NumPy in float64, and expected derivatives from its central differences.
"""

import dataclasses
import os

import jax
import numpy as np
import pytest

from cases import elementwise, fourier_sums, grids, indexing, rotations, splits
from cases.row import Case as Case
from cases.row import Vary as Vary
from cases.row import draw as draw
from cases.row import draw_like, widen

OPS = [
    row
    for family in (elementwise, rotations, splits, fourier_sums, indexing, grids)
    for row in family.ROWS
]

ON_CPU = jax.default_backend() == "cpu"
THOROUGH = not ON_CPU or "JAXOPS_STACKS" in os.environ
"""On an accelerator and in a long run, the suites also try what a quick run takes for repeats."""

KERNELS = ("pallas", "llvm") if ON_CPU else ("pallas",)
DISTINCT = [case for case in OPS if THOROUGH or not case.variant]
"""Enough rows to reach every primitive's rules."""


def thorough(*values):
    """Parameters that a quick run leaves out."""
    return list(values) if THOROUGH else []


def pairs_of(first, second, share=2):
    """Every pair. A quick run takes one in `share`, on diagonals that reach each of the values."""
    assert share <= min(len(first), len(second))
    return [
        (a, b)
        for i, a in enumerate(first)
        for j, b in enumerate(second)
        if THOROUGH or (i + j) % share == 0
    ]


def on_routes(*routes, ops=OPS):
    """Each op on each of these routes. An op with no kernels counts as on the XLA route."""
    return [
        dataclasses.replace(case, route=route) if case.route else case
        for case in ops
        for route in routes
        if case.route or route == "xla"
    ]


def over(cases):
    ids = ["-".join(filter(None, (case.name, case.route))) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


KERNEL_CASES = on_routes("pallas")
TPU_KERNEL_CASES = [case for case in KERNEL_CASES if case.tpu_kernels]
DISTINCT_KERNEL_CASES = on_routes("pallas", ops=DISTINCT)
CASES = on_routes("xla", *KERNELS, ops=DISTINCT) + [
    case for case in OPS if (case.route if THOROUGH else case.variant)
]
"""Every op, and every route of each primitive. A variant takes "auto"."""

# The derivatives of a sum over indices are such sums again. Those of other ops have their own
# kernels, or give a kernel operands of other forms.
DERIVATIVE_KERNEL_CASES = on_routes(
    *KERNELS, ops=[case for case in DISTINCT if case.name not in indexing.SUMS]
)
RULE_CASES = on_routes("xla", ops=DISTINCT) + DERIVATIVE_KERNEL_CASES * THOROUGH
"""For tests of the primitives' rules, which do not depend on the route."""
WRAPPER_CASES = RULE_CASES if THOROUGH else OPS
"""For tests of the code around the primitives, of which each op has its own."""


def assert_close(actual, expected, tolerance=2e-6):
    """Same structure and shapes, and errors that are small beside the largest expected value."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        scale = np.max(np.abs(e), initial=1)
        np.testing.assert_allclose(widen(a), e, rtol=0, atol=tolerance * scale, equal_nan=False)


def difference(oracle, args, directions, step=1e-6):
    """The oracle's derivative along the directions."""
    ahead, behind = (
        oracle(*(widen(x) + h * widen(d) for x, d in zip(args, directions))) for h in (step, -step)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


def pairing(a, b):
    """``Re(sum(a * b))`` over two trees: how JAX pairs a cotangent with a tangent."""
    return sum((x * y).real.sum() for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b)))


def expected_gradient(oracle, args, cotangent):
    """The oracle's VJP in JAX's convention, one element at a time. For small operands."""
    gradients = [np.zeros_like(widen(x)) for x in args]
    for k, gradient in enumerate(gradients):
        for at in np.ndindex(gradient.shape):
            for unit in (1, 1j) if gradient.dtype.kind == "c" else (1,):
                directions = [np.zeros_like(g) for g in gradients]
                directions[k][at] = unit
                change = difference(oracle, args, directions)
                gradient[at] += np.conj(unit) * pairing(cotangent, change)
    return gradients


def value_and_vjp(case):
    """``f(cotangent, *operands)``: the op's value, and its gradients for the inexact operands."""

    def function(cotangent, *args):
        smooth, _, live = case.smooth(*args)
        value, vjp = jax.vjp(smooth, *live)
        return value, vjp(cotangent)

    return function


def problem(case, rng, shape):
    """Arguments for `value_and_vjp`, and the oracle's answer."""
    args = case.operands(rng, shape)
    cotangent = draw_like(rng, jax.eval_shape(case, *args))
    _, oracle, live = case.smooth(*args)
    return (cotangent, *args), (case.expected(*args), expected_gradient(oracle, live, cotangent))
