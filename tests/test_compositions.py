"""Every op under generated stacks of transformations, against the same stack on its plain line.

A quick run draws a few stacks for each primitive. For a long run, set JAXOPS_STACKS to a factor on
the number of stacks. JAXOPS_SEED draws other ones.
"""

import collections
import dataclasses
import functools
import itertools
import zlib

import jax
import numpy as np
import pytest

from cases import DISTINCT, OPS, THOROUGH, Vary, over
from compositions import (
    FACTOR,
    ROUTES_HERE,
    SEED,
    TRANSFORMATIONS,
    checked_against_plain,
    draw_call,
    explained,
    inexact_positions,
    pick,
    size_of,
    transformed,
    types,
)
from targets import jaxops_equations

BY_TYPE, BY_VALUE = (30 * FACTOR, 4 * FACTOR) if THOROUGH else (6, 1)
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


def compare_traces(rng, case, program, args, plain):
    traced(case, program, args, plain)


def compare_types(seen, rng, case, program, args, plain):
    """Lowering takes most of the time, so only a stack that binds something new is lowered."""
    ours = traced(case, program, args, plain)
    forms = set(map(form_of, jaxops_equations(ours.jaxpr.jaxpr)))
    if forms - seen:
        lowered(ours, plain)
        seen |= forms


def compare_values(rng, case, program, args, plain):
    if size_of([*args, *plain.out_info]) > 3000:
        raise Redraw("too large to run")
    ours = lowered(traced(case, program, args, plain), plain)
    eager = rng.random() < 0.15
    actual = (program.around(case) if eager else ours.compile())(*args)
    if not any(map(np.any, checked_against_plain(rng, case, program, args, plain, actual))):
        raise Redraw("the result is all zeros")


def compare_stacks(case, compare, count, complete=True):
    """Compares `count` stacks. If `complete`, it goes on to every transformation and route."""
    missing = set(TRANSFORMATIONS) if complete else set()
    missing_routes = set(ROUTES_HERE) - {"xla"} if case.route and complete else set()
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
        routes = sorted(missing_routes) or [*["auto", "xla"] * 2, *ROUTES_HERE]
        route = case.route and pick(rng, routes)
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


@over(DISTINCT)
def test_types(case):
    compare = functools.partial(compare_types, set()) if THOROUGH else compare_traces
    compare_stacks(case, compare, BY_TYPE)


@over(DISTINCT)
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


@over(DISTINCT)
def test_values(case):
    compare_stacks(case, compare_values, BY_VALUE, complete=THOROUGH)


def test_a_row_that_cannot_be_compared_fails(monkeypatch):
    monkeypatch.setitem(globals(), "ATTEMPTS", 10)
    broken = dataclasses.replace(
        OPS[0], operands=lambda rng, shape: [np.int32(1)], vary=Vary.NOTHING
    )
    with pytest.raises(AssertionError, match=r"Only 0 stacks.*the plain line raises"):
        compare_stacks(broken, compare_values, 1)
