"""What a row of the shared suites says of its op, and the ways to draw its operands."""

import dataclasses
import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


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
        variant: whether another row already reaches the rules and kernels of those primitives.
        whole: the positions of the operands whose shapes do not follow `shape`.
        whole_result: whether the result's shape does not follow `shape` either, because the op
            reduces over those axes.
        route: None for an op that has no kernels.
        vary: one `Vary` for all operands, or a tuple with one for each.
        one_dtype: whether the inexact operands must share their dtype.
        auto_takes_kernel: whether "auto" takes a CUDA kernel for a small value and gradient.
        tpu_kernels: False if it has kernels only for a GPU, and so refuses "pallas" on a TPU.
        float64_kernels: False if it refuses "pallas" for 64-bit operands.
        cpu_kernel_splits: whether "llvm" serves where the compiler chooses the shardings.
        all_finite: False if a step on the way may hold an infinity, such as an empty maximum.
        float64_tolerance: the error that is allowed with float64 operands.
        float32_derivatives: whether its derivatives have only float32's precision even then.
    """

    name: str
    function: Callable
    oracle: Callable
    plain: Callable
    operands: Callable
    primitives: tuple = ()
    variant: bool = False
    whole: tuple = ()
    whole_result: bool = False
    route: str | None = "auto"
    vary: Vary | tuple = Vary.HALF
    one_dtype: bool = False
    auto_takes_kernel: bool = False
    tpu_kernels: bool = True
    float64_kernels: bool = True
    cpu_kernel_splits: bool = False
    all_finite: bool = True
    float64_tolerance: float = 1e-14
    float32_derivatives: bool = False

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


def indices(rng, shape, size):
    return np.asarray(rng.integers(-size, size, shape), np.int32)
