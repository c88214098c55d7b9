"""Every op under generated stacks of transformations, against the same stack on its plain line.

For a long run, set JAXOPS_STACKS to a factor on the number of stacks. JAXOPS_SEED draws other ones.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cases import OPS, Vary, assert_close, over, widen
from compositions import (
    TRANSFORMATIONS,
    draw_call,
    inexact_positions,
    is_inexact,
    pick,
    size_of,
    transformed,
)
from targets import jaxops_equations

FACTOR = int(os.environ.get("JAXOPS_STACKS", "1"))
SEED = int(os.environ.get("JAXOPS_SEED", "0"))
BY_TYPE, BY_VALUE = 30 * FACTOR, 4 * FACTOR
ATTEMPTS = 400
"""How many draws may go by without a comparison before a row fails."""

# Batching and differentiation have rules of their own, so they are drawn more often.
NAMES = [*TRANSFORMATIONS, *["vmap"] * 4, "grad", "grad", "jvp", "vjp", "linear_transpose"]


class Redraw(Exception):
    """There is nothing to compare for this stack. The argument says why."""


def draw_names(rng, missing, tries):
    """Up to three transformations. A row that lacks some gets them first, while that succeeds."""
    names = [pick(rng, NAMES) for _ in range(pick(rng, [1, 2, 2, 3, 3, 3, 3]))]
    wanted = list(rng.permutation(sorted(missing)))[: 3 if tries < 5 else 1]
    return list(map(str, rng.permutation([*wanted, *names][: max(len(names), len(wanted))])))


def draw_program(rng, case, names):
    """A program that the plain line takes, its arguments, and the plain line's trace."""
    program = draw_call(rng, case)
    try:
        for name in names:
            program = transformed(rng, program, name, case.plain)
        args = program.draw(rng)
        return program, args, jax.jit(program.around(case.plain)).trace(*args)
    except Exception as error:
        # JAX refuses with errors of many types: to transpose what is not linear, for example.
        raise Redraw(f"the plain line raises {type(error).__name__}") from error


def lowered(ours, plain):
    """Our stack, lowered. A lowering whose type is not the abstract one raises."""
    try:
        return ours.lower()
    except Exception as error:
        if "there is no kernel for complex" in str(error):
            raise Redraw("no kernel takes this dtype") from error
        try:
            plain.lower()  # Forward mode over a custom_vjp is refused only here.
        except Exception:
            raise Redraw("the plain line does not lower") from error
        raise


def types(results):
    return [(x.dtype, x.shape) for x in results]


def traced(case, program, args, plain):
    """Our stack's trace, whose types must be those of the plain line's."""
    ours = jax.jit(program.around(case)).trace(*args)
    assert types(ours.out_info) == types(plain.out_info)
    return ours


def form_of(eqn):
    """What a lowering rule may depend on: the parameters, the dtypes and what is broadcast."""
    size = max(x.aval.size for x in (*eqn.invars, *eqn.outvars))
    operands = [(x.aval.dtype, x.aval.ndim == 0, x.aval.size == size) for x in eqn.invars]
    return str((eqn.primitive, eqn.params, operands))


def compare_types(seen, rng, case, program, args, plain):
    """Lowering takes most of the time, so only a stack that binds something new is lowered."""
    ours = traced(case, program, args, plain)
    forms = set(map(form_of, jaxops_equations(ours.jaxpr.jaxpr)))
    if forms - seen:
        lowered(ours, plain)
        seen |= forms


def as_float64(x):
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), "f8")) if is_inexact(x) else x


def precision(case, program, plain):
    """The relative spacing of the narrowest float in the operands or in the plain line."""
    text = f"{program.steps[0]} {plain.jaxpr}"
    for pattern, dtype in (
        ("bf(loat)?16", jnp.bfloat16),
        ("f(loat)?16", "f2"),
        ("f(loat)?32|c(omplex)?64", "f4"),
    ):
        if re.search(rf"\b({pattern})\[", text):
            return float(jnp.finfo(dtype).eps)
    return float(np.finfo("f4").eps) if case.float32_derivatives else case.float64_tolerance


def compare_values(rng, case, program, args, plain):
    """The plain line runs in float64, so the difference is the op's own error."""
    if size_of([*args, *plain.out_info]) > 3000:
        raise Redraw("too large to run")
    ours = lowered(traced(case, program, args, plain), plain)
    eager = rng.random() < 0.15
    actual = (program.around(case) if eager else ours.compile())(*args)
    assert types(actual) == types(plain.out_info)

    epsilon = precision(case, program, plain)
    with jax.enable_x64(True):
        exact = jax.jit(
            program.around(lambda *xs: case.plain(*map(as_float64, xs))),
            compiler_options={"xla_backend_optimization_level": 0},
        )  # It compiles sooner.
        expected = exact(*map(widen, args))
        # Terms may cancel. How far rounding can then move a result shows when the arguments move.
        moved = [exact(*(nudged(rng, widen(x), epsilon) for x in args)) for _ in range(4)]
    for a, e, *others in zip(actual, *map(jax.device_get, (expected, *moved)), strict=True):
        spread = max(np.max(np.abs(other - e), initial=0) for other in others)
        assert_close(a, e, 4 * epsilon + 4 * spread / np.max(np.abs(e), initial=1))
    if not any(map(np.any, jax.device_get(expected))):
        raise Redraw("the result is all zeros")


def nudged(rng, x, epsilon):
    return x * (1 + epsilon * rng.choice([-1, 1], x.shape)) if is_inexact(x) else x


@contextlib.contextmanager
def explained(program, settings):
    """Adds the stack to the report of a failure."""
    try:
        yield
    except Exception as error:
        error.add_note("\n  under ".join(program.steps) + f"\nwith {settings}")
        raise


def compare_stacks(case, compare, count):
    """Compares `count` stacks or more, until they include every transformation and every route."""
    missing = set(TRANSFORMATIONS)
    missing_routes = {"auto", "pallas"} if case.route else set()
    compared, tries, redrawn = 0, 0, collections.Counter()
    for number in itertools.count():
        if compared >= count and not missing and not missing_routes:
            print(f"{compared} stacks were compared. Drawn again: {dict(redrawn)}.")
            return
        assert tries < ATTEMPTS, (
            f"Only {compared} stacks were compared, and none with {missing | missing_routes}. "
            f"The others were drawn again: {dict(redrawn)}."
        )
        seed = [SEED, zlib.crc32(case.name.encode()), count, number]
        rng = np.random.default_rng(seed)
        names = draw_names(rng, missing, tries)
        route = case.route and pick(rng, sorted(missing_routes) or [*["auto", "xla"] * 3, "pallas"])
        x64 = bool(rng.random() < 0.15)
        tries += 1
        try:
            with jax.enable_x64(x64):
                program, args, plain = draw_program(rng, case, names)
                with explained(program, f"{route=}, {x64=}, {seed=}"):
                    compare(rng, dataclasses.replace(case, route=route), program, args, plain)
        except Redraw as reason:
            redrawn[str(reason)] += 1
            continue
        compared, tries = compared + 1, 0
        missing -= set(names)
        missing_routes -= {route}
        if compared % 100 == 0:
            jax.clear_caches()


@over(OPS)
def test_types(case):
    compare_stacks(case, functools.partial(compare_types, set()), BY_TYPE)


@over(OPS)
def test_types_of_each_derivative_mapped_over_each_operand(case):
    """Chance seldom draws a given pair, and it is where a result most easily loses an axis."""
    rng, seen = np.random.default_rng(SEED), set()
    operands = case.operands(rng, ())
    inexact = inexact_positions(operands)
    subsets = sorted({tuple(inexact), *((i,) for i in inexact)})
    for name, live, mapped in itertools.product(("grad", "jvp"), subsets, range(len(operands))):
        program = draw_call(rng, case, constant_share=0)
        program = transformed(rng, program, name, case.plain, list(live))
        program = transformed(rng, program, "vmap", case.plain, [mapped])
        args = program.draw(rng)
        with explained(program, f"{SEED=}"):
            plain = jax.jit(program.around(case.plain)).trace(*args)
            compare_types(seen, rng, case, program, args, plain)


@over(OPS)
def test_values(case):
    compare_stacks(case, compare_values, BY_VALUE)


def test_a_row_that_cannot_be_compared_fails(monkeypatch):
    monkeypatch.setitem(globals(), "ATTEMPTS", 10)
    broken = dataclasses.replace(
        OPS[0], operands=lambda rng, shape: [np.int32(1)], vary=Vary.NOTHING
    )
    with pytest.raises(AssertionError, match=r"Only 0 stacks.*the plain line raises"):
        compare_stacks(broken, compare_values, 1)
