"""Draws a call of an op, and a stack of transformations around it.

A `Program` is built once and applied twice: to the op, and to its plain line. At every level of the
stack it is a function from arrays to a list of arrays, so any transformation fits on any other.
"""

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import neighbours
from cases import Vary, assert_close, draw, widen

FACTOR = int(os.environ.get("JAXOPS_STACKS", "1"))
SEED = int(os.environ.get("JAXOPS_SEED", "0"))

ROUTES = {
    "auto": ("cpu", "cuda"),
    "xla": ("cpu", "cuda"),
    "pallas": ("cpu", "cuda"),
    "llvm": ("cpu",),
}
"""Each value of `implementation`, and the platforms that take it."""
PLATFORM = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
ROUTES_HERE = [route for route, platforms in ROUTES.items() if PLATFORM in platforms]

SHAPES = [(), (), (1,), (2,), (3,), (2, 3), (3, 1), (2, 2), (2, 1, 3)]
MOST_RESULTS = 3


class Unsuitable(Exception):
    """The transformation does not apply to the function that was drawn."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A stack of transformations, and the arguments that it takes.

    Attributes:
        around: takes the op or its plain line, and gives the transformed function.
        draw: ``draw(rng)`` gives a new list of valid arguments, always of the same types.
        steps: a description of each level, from the innermost.
    """

    around: Callable
    draw: Callable
    steps: tuple


def is_inexact(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def is_complex(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.complexfloating)


def inexact_positions(args):
    return [i for i, x in enumerate(args) if is_inexact(x)]


def pick(rng, options):
    return options[rng.integers(len(options))]


def subset(rng, options):
    """Some of the options, in their order, and at least one."""
    options = list(options)
    if not options:
        raise Unsuitable
    chosen = rng.choice(len(options), rng.integers(1, len(options) + 1), replace=False)
    return [options[i] for i in sorted(chosen)]


def replaced(args, positions, values):
    given = dict(zip(positions, values, strict=True))
    return [given.get(i, x) for i, x in enumerate(args)]


def varying(function, args, positions):
    """`function` of the arguments at these positions, with the others fixed."""
    return lambda *values: function(*replaced(args, positions, values))


def describe(x):
    return type(x).__name__ if not hasattr(x, "dtype") else f"{x.dtype}{list(x.shape)}"


# The call.


def _draw_dtype(rng, x, vary):
    if not is_inexact(x):
        return x.dtype
    options = [x.dtype] * 2
    if Vary.HALF in vary and not is_complex(x):
        options.append(pick(rng, [jnp.float16, jnp.bfloat16]))
    if Vary.COMPLEX in vary:
        options.append(np.complex64)
    if jax.enable_x64.value:
        options += [widen(x).dtype] * 2
    return np.dtype(pick(rng, options))


def _draw_form(rng, x, vary, dtype):
    """A function that gives every draw of this operand the same new shape and type."""
    index = ()
    if Vary.BROADCAST in vary and rng.random() < 0.6:
        lost = rng.integers(x.ndim + 1)
        index = (0,) * lost + tuple(pick(rng, [slice(None), slice(1)]) for _ in x.shape[lost:])
    weak = Vary.WEAK in vary and np.ndim(x[index]) == 0 and rng.random() < 0.4

    def form(rng, x):
        x = np.asarray(x[index])
        if dtype.kind == "c" and not is_complex(x):
            x = x + 1j * draw(rng, x.shape)
        x = np.asarray(x).astype(dtype)
        return widen(x).item() if weak else x

    return form


def draw_call(rng, case, constant_share=0.15, shapes=SHAPES):
    """The bare op, with operands in forms that its row allows. Some may be constants."""
    shape = pick(rng, shapes)
    operands = case.variations(case.operands(rng, shape))
    dtypes = [_draw_dtype(rng, x, vary) for x, vary in operands]
    if case.one_dtype:
        shared = next(dtype for dtype in dtypes if is_inexact(dtype))
        dtypes = [shared if is_inexact(dtype) else dtype for dtype in dtypes]
    forms = [_draw_form(rng, x, vary, dtype) for (x, vary), dtype in zip(operands, dtypes)]

    def draw_all(rng):
        return [form(rng, x) for form, x in zip(forms, case.operands(rng, shape))]

    constants = draw_all(rng)
    free = [i for i in range(len(forms)) if rng.random() >= constant_share] or [0]
    words = [describe(x) + " constant" * (i not in free) for i, x in enumerate(constants)]
    return Program(
        lambda op: varying(lambda *args: jax.tree.leaves(op(*args)), constants, free),
        lambda rng: [x for i, x in enumerate(draw_all(rng)) if i in free],
        (f"{case.name}({', '.join(words)})",),
    )


# The transformations. Each takes a `_Level`. It returns the transformation as a function of a
# function, the `draw` of its arguments, and its choices in words.


@dataclasses.dataclass(frozen=True)
class _Level:
    """The program so far, a sample of its arguments, and those to map or differentiate if fixed."""

    rng: np.random.Generator
    inner: Program
    plain: Callable
    args: list
    chosen: list | None

    def live(self):
        """The positions of the arguments to differentiate in."""
        return self.chosen or subset(self.rng, inexact_positions(self.args))

    def results(self):
        return jax.eval_shape(self.inner.around(self.plain), *self.args)


def _with_more(inner, types):
    """A `draw` that adds an argument of each of these types."""
    return lambda rng: [*inner.draw(rng), *(draw(rng, x.shape, x.dtype) for x in types)]


def _stacking(inner, axes, size):
    """A `draw` that stacks `size` draws of each argument whose axis is not None."""

    def stacked(rng):
        draws = zip(*(inner.draw(rng) for _ in range(size)))
        return [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in zip(draws, axes)]

    return stacked


def _as_types_of(values, likes):
    return [lax.convert_element_type(x, jnp.result_type(like)) for x, like in zip(values, likes)]


def _parts(x):
    return [jnp.real(x), jnp.imag(x)] if is_complex(x) else [x]


def _vmap(level):
    rng, args = level.rng, level.args
    mapped = level.chosen or subset(rng, range(len(args)))
    axes = [int(rng.integers(np.ndim(x) + 1)) if i in mapped else None for i, x in enumerate(args)]
    out_axes, size = pick(rng, [0, 0, -1]), pick(rng, [2, 3] if level.chosen else [1, 2, 2, 3, 3])
    transform = functools.partial(jax.vmap, in_axes=tuple(axes), out_axes=out_axes)
    return transform, _stacking(level.inner, axes, size), f"in_axes={axes}, {out_axes=}, {size=}"


def _grad(level):
    live = level.live()

    def weighted(k, y):
        weights = np.cos(k + np.arange(y.size)).reshape(y.shape)
        return jnp.sum(y * weights.astype(y.dtype)).astype(float)

    def transform(function):
        def loss(*args):
            parts = [part for y in function(*args) for part in _parts(y)]
            return sum(weighted(k, part) for k, part in enumerate(parts))

        return jax.grad(loss, live)

    return transform, level.inner.draw, f"in {live}"


def _forward(differentiate, level):
    live, count = level.live(), len(level.args)

    def transform(function):
        def transformed(*args):
            primals = [args[i] for i in live]
            tangents = _as_types_of(args[count:], primals)
            return differentiate(varying(function, args[:count], live), primals, tangents)

        return transformed

    return (
        transform,
        _with_more(level.inner, [jax.typeof(level.args[i]) for i in live]),
        f"in {live}",
    )


def _linearize(function, primals, tangents):
    values, linear = jax.linearize(function, *primals)
    return values, linear(*tangents)


def _backward(transpose, level):
    live, count = level.live(), len(level.args)

    def transform(function):
        def transformed(*args):
            primals = [args[i] for i in live]
            return transpose(varying(function, args[:count], live), primals, args[count:])

        return transformed

    return transform, _with_more(level.inner, level.results()), f"in {live}"


def _vjp(function, primals, cotangents):
    values, vjp = jax.vjp(function, *primals)
    return values, vjp(_as_types_of(cotangents, values))


def _linear_transpose(function, primals, cotangents):
    return jax.linear_transpose(function, *primals)(list(cotangents))


def _jacobian(jacobian, level):
    """In the real and imaginary parts, since a Jacobian is of real arguments or of real results."""
    live = level.live()

    def transform(function):
        def transformed(*args):
            def of_parts(parts):
                values = [lax.complex(*x) if len(x) == 2 else x[0] for x in parts]
                return [part for y in varying(function, args, live)(*values) for part in _parts(y)]

            return jacobian(of_parts)([_parts(args[i]) for i in live])

        return transformed

    return transform, level.inner.draw, f"in {live}"


def _wrapper(transform, level):
    return transform, level.inner.draw, ""


def _scan(level):
    """Each argument is scanned over, carried or closed over."""
    roles = [pick(level.rng, ["scanned", "carried", "fixed"]) for _ in level.args]
    scanned, carried = ([i for i, r in enumerate(roles) if r == x] for x in ("scanned", "carried"))

    def transform(function):
        def transformed(*args):
            def step(carry, row):
                ys = varying(function, args, carried + scanned)(*carry, *row)
                return [x * 0.75 if is_inexact(x) else x for x in carry], ys

            return lax.scan(step, *([args[i] for i in some] for some in (carried, scanned)), 2)[1]

        return transformed

    axes = [0 if role == "scanned" else None for role in roles]
    return transform, _stacking(level.inner, axes, 2), ", ".join(roles)


def _cond(level):
    """The predicate is an argument, so that a vmap may turn the branch into a select."""

    def transform(function):
        def other(*args):
            return [jnp.zeros_like(y) for y in jax.eval_shape(function, *args)]

        return lambda *args: lax.cond(args[-1], function, other, *args[:-1])

    return transform, lambda rng: [*level.inner.draw(rng), np.bool_(rng.random() < 0.8)], ""


def _custom_vjp(function):
    """Its backward rule differentiates the function again, as a rematerialising one does."""
    custom = jax.custom_vjp(lambda *args: function(*args))
    custom.defvjp(
        lambda *args: (function(*args), args),
        lambda args, cotangents: jax.vjp(function, *args)[1](cotangents),
    )
    return custom


def _neighbours(level):
    """Each argument comes from an op that moves data, and each result goes to one."""
    rng = level.rng
    before = [neighbours.before(rng, x) for x in level.args]
    after = [neighbours.after(rng, y) for y in level.results()]

    def draw_args(rng):
        inputs = [each.inputs(x) for each, x in zip(before, level.inner.draw(rng), strict=True)]
        return jax.tree.leaves([inputs, [each.inputs() for each in after]])

    counts = [len(each.inputs(x)) for each, x in zip(before, level.args)]
    counts += [len(each.inputs()) for each in after]

    def transform(function):
        def transformed(*args):
            inputs = (args[end - count : end] for count, end in zip(counts, np.cumsum(counts)))
            results = function(*[each.apply(*next(inputs)) for each in before])
            return [each.apply(y, *next(inputs)) for each, y in zip(after, results, strict=True)]

        return transformed

    words = [[each.description for each in side] for side in (before, after)]
    return transform, draw_args, "arguments from {}, results to {}".format(*words)


TRANSFORMATIONS = {
    "vmap": _vmap,
    "grad": _grad,
    "jvp": functools.partial(_forward, jax.jvp),
    "linearize": functools.partial(_forward, _linearize),
    "vjp": functools.partial(_backward, _vjp),
    "linear_transpose": functools.partial(_backward, _linear_transpose),
    "jacfwd": functools.partial(_jacobian, jax.jacfwd),
    "jacrev": functools.partial(_jacobian, jax.jacrev),
    "jit": functools.partial(_wrapper, jax.jit),
    "checkpoint": functools.partial(_wrapper, jax.checkpoint),
    "scan": _scan,
    "cond": _cond,
    "custom_vjp": functools.partial(_wrapper, _custom_vjp),
    "neighbours": _neighbours,
}


def transformed(rng, inner, name, plain, chosen=None, kept=None):
    """`inner` under one more transformation, in the `chosen` arguments or in some at random.

    Only the last `kept` results are kept, by default a few. That bounds the cost, and gives the
    next level some cotangents that are symbolic zeros.
    """
    level = _Level(rng, inner, plain, inner.draw(rng), chosen)
    transform, draw_args, choices = TRANSFORMATIONS[name](level)
    kept = kept or (MOST_RESULTS if chosen else pick(rng, [1, 2, MOST_RESULTS, MOST_RESULTS]))

    def around(op):
        function = transform(inner.around(op))
        return lambda *args: jax.tree.leaves(function(*args))[-kept:]

    return Program(around, draw_args, (*inner.steps, f"{name}({choices}), last {kept}"))


def size_of(arrays):
    return sum(math.prod(np.shape(x)) for x in arrays)


# The comparison.


def types(results):
    return [(x.dtype, x.shape) for x in results]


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


def checked_against_plain(rng, case, program, args, plain, actual, margin=4):
    """Compares the op's results with the plain line's in float64, and returns those.

    `plain` is the trace of the plain line. The error may be `margin` times that of rounding.
    """
    assert types(actual) == types(plain.out_info)
    epsilon = precision(case, program, plain)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.jit(
            program.around(lambda *xs: case.plain(*map(as_float64, xs))),
            compiler_options={"xla_backend_optimization_level": 0},
        )  # It compiles sooner.
        expected = jax.device_get(exact(*map(widen, args)))
        # Terms may cancel. How far rounding can then move a result shows when the arguments move.
        moved = [exact(*(nudged(rng, widen(x), epsilon) for x in args)) for _ in range(4)]
    for a, e, *others in zip(actual, expected, *jax.device_get(moved), strict=True):
        spread = max(np.max(np.abs(other - e), initial=0) for other in others)
        assert_close(a, e, margin * (epsilon + spread / np.max(np.abs(e), initial=1)))
    return expected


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
