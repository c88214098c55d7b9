"""The rows of the shared suites. A new op needs one row here.

Expected values come from NumPy in float64, and expected derivatives from its central differences.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops


class Vary(enum.Flag):
    """How the generated tests may change an operand that a row has drawn.

    Any inexact operand may also be widened to 64 bits, and any operand may be a constant or be
    mapped. An integer operand keeps its dtype.
    """

    NOTHING = 0
    BROADCAST = enum.auto()  # It may lose leading axes, and any axis may shrink to 1.
    HALF = enum.auto()  # It may be float16 or bfloat16, if it is real.
    COMPLEX = enum.auto()  # It may gain an imaginary part.
    WEAK = enum.auto()  # It may be a Python number, if it is a scalar.


ELEMENTWISE = Vary.BROADCAST | Vary.HALF | Vary.WEAK


@dataclasses.dataclass(frozen=True)
class Case:
    """An op with its options fixed, so that it takes only arrays, of any number.

    Attributes:
        name: the row's name in test ids. No test reads a meaning into it.
        function: the op. It takes `implementation` unless `route` is None.
        oracle: the same in NumPy.
        plain: the line of jnp that the op replaces. It gives the op's shapes and dtypes for every
            form that `vary` allows, and computes in float64 if its operands are.
        operands: ``operands(rng, shape)`` draws 32-bit arguments. The result's shape starts with
            `shape`, and so does that of each operand that is not listed in `whole`. Operands from
            different draws of one shape must be valid together, since vmap mixes them.
        primitives: the jaxops primitives in its jaxpr.
        whole: the positions of the operands whose shapes do not follow `shape`.
        route: None for an op that has no kernels.
        vary: one `Vary` for all operands, or a tuple with one for each.
        one_dtype: whether the inexact operands must share their dtype.
        auto_takes_kernel: whether "auto" takes a CUDA kernel for a small value and gradient.
        float64_tolerance: the error that is allowed with float64 operands.
    """

    name: str
    function: Callable
    oracle: Callable
    plain: Callable
    operands: Callable
    primitives: tuple = ()
    whole: tuple = ()
    route: str | None = "auto"
    vary: Vary | tuple = Vary.HALF
    one_dtype: bool = False
    auto_takes_kernel: bool = False
    float64_tolerance: float = 1e-14

    def variations(self, args):
        """Each of these operands with its `Vary`."""
        each = [self.vary] * len(args) if isinstance(self.vary, Vary) else self.vary
        return list(zip(args, each, strict=True))

    def __call__(self, *args):
        return self.function(*args, **({"implementation": self.route} if self.route else {}))

    def expected(self, *args):
        return self.oracle(*map(widen, args))

    def smooth(self, *args):
        """The op and its oracle as functions of the inexact operands alone, and those operands."""
        live = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.inexact)]

        def fixing(function):
            return lambda *xs: function(
                *(dict(zip(live, xs)).get(i, x) for i, x in enumerate(args))
            )

        return fixing(self), fixing(self.expected), [args[i] for i in live]


def widen(x):
    x = np.asarray(x)
    return x.astype(np.promote_types(x.dtype, "f8")) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def at_least_float32(x):
    """For a plain line whose op computes 16-bit floats in float32."""
    return x.astype("f4") if jnp.result_type(x) in (jnp.float16, jnp.bfloat16) else x


def in_float32(plain):
    return lambda *args: plain(*map(at_least_float32, args))


def draw(rng, shape, dtype="f4"):
    x = np.asarray(rng.uniform(-2, 2, shape))
    if np.dtype(dtype).kind == "c":
        x = np.asarray(x + 1j * rng.uniform(-2, 2, shape))
    return x.astype(dtype)


def draw_like(rng, tree):
    return jax.tree.map(lambda x: draw(rng, x.shape, x.dtype), tree)


def off_the_cut(rng, shape):
    """Complex numbers away from zero and from the negative real axis."""
    z = rng.uniform(1, 2, shape) * np.exp(1j * rng.uniform(-3, 3, shape))
    return np.asarray(z, np.complex64)


def first_of_last_axis(x, dst, exp, where):
    return where(np.arange(3) < 2, exp(x), dst)


def exp_with_count(x, dst, **options):
    return jnp.vectorize(
        lambda x, dst: jaxops.exp(x, count=2, dst=dst, **options), signature="(n),(n)->(n)"
    )(x, dst)


def indices(rng, shape, size):
    return np.asarray(rng.integers(-size, size, shape), np.int32)


FREQUENCY = 0.123456789012

OPS = [
    Case(
        "polar",
        jaxops.polar,
        lambda r, t: r * np.exp(1j * t),
        in_float32(lambda r, t: jax.lax.complex(r * jnp.cos(t), r * jnp.sin(t))),
        lambda rng, shape: (draw(rng, shape), np.asarray(4 * draw(rng, shape))),
        primitives=(jaxops.polar_p,),
        vary=ELEMENTWISE,
    ),
    Case(
        "polar_broadcast",
        lambda r, t, **options: jaxops.polar(r[..., None], t, **options),
        lambda r, t: r[..., None] * np.exp(1j * t),
        in_float32(lambda r, t: r[..., None] * jnp.exp(1j * t)),
        lambda rng, shape: (draw(rng, shape), draw(rng, 3)),
        primitives=(jaxops.polar_p,),
        whole=(1,),
    ),
    Case(
        "exp",
        jaxops.exp,
        np.exp,
        jnp.exp,
        lambda rng, shape: (draw(rng, shape),),
        primitives=(jaxops.exp_p,),
        vary=ELEMENTWISE | Vary.COMPLEX,
    ),
    Case(
        "exp_count",
        exp_with_count,
        functools.partial(first_of_last_axis, exp=np.exp, where=np.where),
        functools.partial(first_of_last_axis, exp=jnp.exp, where=jnp.where),
        lambda rng, shape: (draw(rng, (*shape, 3)), draw(rng, (*shape, 3))),
        primitives=(jaxops.exp_p,),
        vary=Vary.HALF | Vary.COMPLEX,
        one_dtype=True,
    ),
    Case(
        "neg",
        jaxops.neg,
        np.negative,
        jnp.negative,
        lambda rng, shape: (draw(rng, shape),),
        primitives=(jaxops.neg_p,),
        vary=ELEMENTWISE | Vary.COMPLEX,
    ),
    Case(
        "gather_rows",
        jaxops.gather,
        lambda x, i: np.take(x, i, axis=0),
        lambda x, i: jnp.take(x, i, axis=0),
        lambda rng, shape: (draw(rng, (5, 4)), indices(rng, shape, 5)),
        primitives=(jaxops.gather_p,),
        whole=(0,),
        vary=Vary.HALF | Vary.COMPLEX,
        auto_takes_kernel=True,
    ),
    Case(
        "gather_last",
        functools.partial(jaxops.gather, axis=-1),
        lambda x, i: np.take(x, i, axis=-1),
        lambda x, i: jnp.take(x, i, axis=-1),
        lambda rng, shape: (draw(rng, (*shape, 3)), indices(rng, 4, 3)),
        primitives=(jaxops.gather_p,),
        whole=(1,),
        vary=Vary.HALF | Vary.COMPLEX,
        auto_takes_kernel=True,
    ),
    Case(
        "phasor",
        jaxops.phasor,
        lambda x, f: np.exp(2j * np.pi * x * f),
        in_float32(lambda x, f: jnp.exp(2j * np.pi * x * f)),
        lambda rng, shape: (draw(rng, shape), np.asarray(draw(rng, shape) / 4)),
        primitives=(jaxops.phasor_p,),
        route=None,
        vary=ELEMENTWISE,
    ),
    Case(
        "phasor_split",
        lambda n, x: jaxops.phasor(n, FREQUENCY) * jaxops.phasor(jaxops.split(FREQUENCY), x),
        lambda n, x: np.exp(2j * np.pi * FREQUENCY * n) * np.exp(2j * np.pi * FREQUENCY * x),
        in_float32(lambda n, x: jnp.exp(2j * np.pi * FREQUENCY * (n + x))),
        lambda rng, shape: (indices(rng, shape, 10**6), draw(rng, shape)),
        primitives=(jaxops.phasor_p,),
        route=None,
        vary=Vary.BROADCAST | Vary.HALF,
        float64_tolerance=1e-9,  # A split keeps 48 bits.
    ),
    Case(
        "to_polar",
        jaxops.to_polar,
        lambda z: (np.abs(z), np.angle(z)),
        lambda z: (jnp.abs(z), jnp.angle(z)),
        lambda rng, shape: (off_the_cut(rng, shape),),
        primitives=(jaxops.to_polar_p,),
        route=None,
        vary=ELEMENTWISE,
    ),
    Case(
        "abs2",
        jaxops.abs2,
        lambda z: np.abs(z) ** 2,
        lambda z: jnp.abs(z) ** 2,
        lambda rng, shape: (off_the_cut(rng, shape),),
        route=None,
        vary=ELEMENTWISE,
    ),
]


def on_routes(*routes):
    """Every op on each of these routes. An op with no kernels counts as on the XLA route."""
    return [
        dataclasses.replace(case, route=route) if case.route else case
        for case in OPS
        for route in routes
        if case.route or route == "xla"
    ]


def over(cases):
    ids = ["-".join(filter(None, (case.name, case.route))) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


CASES = on_routes("xla", "pallas")
KERNEL_CASES = on_routes("pallas")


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
