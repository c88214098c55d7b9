"""The translator against NumPy. One kernel computes all the functions of a dtype."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cpu.processors import run_kernel
from jaxops._kernels.cpu.tasks.program import Phase, branch, divide, each, local, loop, repeat
from ulp import assert_identical, every_half, wide

LANES = 8


def _mapping(processor, functions, operands, *results):
    def step(number):
        vectors = [x.load(number * LANES, LANES) for x in operands]
        for function, result in zip(functions, results):
            value = function(*vectors)
            result.store(number * value.size, value)

    return [Phase(1, lambda _: each(0, operands[0].size // LANES, step))]


def translated(functions, *operands, processor="host"):
    """Each function of vectors, on each row of `LANES` elements."""
    rows = [x.reshape(-1, LANES) for x in operands]
    with jax.enable_x64(True):
        types = [jax.eval_shape(function, *(x[0] for x in rows)) for function in functions]
    types = [x.update(shape=(len(rows[0]), *x.shape), weak_type=False) for x in types]
    return run_kernel(_mapping, rows, types, tuple(functions), processor=processor)


def check(table, *operands):
    """`table` has a function in JAX and its twin in NumPy, by name."""
    results = translated([function for function, _ in table.values()], *operands)
    for (name, (_, oracle)), result in zip(table.items(), results):
        with np.errstate(all="ignore"):
            expected = np.asarray(oracle(*(x.reshape(-1, LANES) for x in operands)))
        try:
            assert_identical(result, expected.reshape(result.shape))
        except AssertionError as error:
            raise AssertionError(name) from error


def pairs(values):
    return [
        np.resize(x, (len(values) ** 2 // LANES + 1, LANES)) for x in np.meshgrid(values, values)
    ]


def same(*names):
    return {name: (getattr(lax, name), getattr(operator, name)) for name in names}


COMMON = same("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge") | {
    "select": (lambda a, b: lax.select(a < b, b, a), lambda a, b: np.where(a < b, b, a)),
    "neg": (lambda a, b: -a,) * 2,
    "to bool": (lambda a, b: a.astype(bool), lambda a, b: a != 0),
    "from bool": (lambda a, b: (a < b).astype(a.dtype), lambda a, b: (a < b).astype(a.dtype)),
}


def unary(name):
    return lambda a, b: getattr(jnp, name)(a), lambda a, b: getattr(np, name)(a)


def converted(dtype):
    return (lambda a, b: a.astype(dtype),) * 2


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integers(dtype):
    info = np.iinfo(dtype)
    edges = [info.min, info.min + 1, info.max // 3, info.max, info.bits - 1, info.bits, 0, 1, 2, 7]

    def exactly(function):
        """In Python's integers, and then wrapped."""
        wrapped = np.frompyfunc(lambda a, b: function(int(a), int(b)) % 2**info.bits, 2, 1)
        return lambda a, b: wrapped(a, b).astype(f"u{info.bits // 8}").view(dtype)

    def unsigned(a):
        return a % 2**info.bits

    def signed(a):
        return unsigned(a + 2 ** (info.bits - 1)) - 2 ** (info.bits - 1)

    def quotient(a, b):
        return abs(a) // (b & 63 | 1) * (-1 if a < 0 else 1)

    table = COMMON | {
        "and": (lax.bitwise_and, operator.and_),
        "or": (lax.bitwise_or, operator.or_),
        "xor": (lax.bitwise_xor, operator.xor),
        "not": (lambda a, b: ~a,) * 2,
        "abs": (lambda a, b: abs(a),) * 2,
        "max": (lax.max, np.maximum),
        "min": (lax.min, np.minimum),
        "div": (lambda a, b: lax.div(a, b & 63 | 1), exactly(quotient)),
        "rem": (lambda a, b: lax.rem(a, b & 63 | 1), lambda a, b: np.fmod(a, b & 63 | 1)),
        "shl": (lax.shift_left, exactly(lambda a, b: a << min(unsigned(b), 64))),
        "lshr": (lax.shift_right_logical, exactly(lambda a, b: unsigned(a) >> unsigned(b))),
        "ashr": (lax.shift_right_arithmetic, exactly(lambda a, b: signed(a) >> unsigned(b))),
        "sum": (lambda a, b: lax.reduce_sum(a, [0]), lambda a, b: a.sum(1, dtype)),
        "largest": (lambda a, b: a.max(), lambda a, b: a.max(1)),
        "least": (lambda a, b: a.min(), lambda a, b: a.min(1)),
        "any": (lambda a, b: (a < b).any(), lambda a, b: (a < b).any(1)),
        "all": (lambda a, b: (a <= b).all(), lambda a, b: (a <= b).all(1)),
        **{to: converted(to) for to in ("i1", "u2", "i4", "u4", "i8", "f4", "f8")},
    }
    check(table, *pairs(np.array(edges, dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16, np.float16])
def test_floats(dtype):
    sizes = np.array([0, 0.5, 1.5, 2.5, 0.3, 3, 200, 6e4, np.inf, np.nan])

    def extreme(function, zero):
        """-0 is less than +0."""
        return lambda a, b: np.where((a == 0) & (b == 0), zero(a, b), function(a, b))

    def saturated(to):
        info = np.iinfo(to)
        return lambda a, b: np.clip(np.nan_to_num(wide(a)), info.min, info.max).astype(to)

    def away_from_zero(a, b):
        return np.copysign(np.floor(np.abs(wide(a)) + 0.5), wide(a)).astype(dtype)

    table = COMMON | {
        "div": (lax.div, operator.truediv),
        "max": (lax.max, extreme(np.maximum, operator.add)),
        "min": (lax.min, extreme(np.minimum, lambda a, b: -(-a - b))),
        "round": (lambda a, b: lax.round(a), away_from_zero),
        **{name: unary(name) for name in ("abs", "floor", "ceil", "sqrt", "rint")},
        **{to: converted(to) for to in ("f2", "bfloat16", "f4", "f8")},
        **{to: (converted(to)[0], saturated(to)) for to in ("i1", "u2", "i4")},
    }
    check(table, *pairs(np.concatenate([sizes, -sizes]).astype(dtype)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_functions_of_the_c_library(rng, dtype):
    x, names = rng.uniform(0.1, 9, 16).astype(dtype), ["exp", "log", "sin", "cos"]
    for name, result in zip(names, translated([getattr(lax, name) for name in names], x)):
        expected = getattr(np, name)(wide(x))
        np.testing.assert_allclose(result.ravel(), expected, rtol=2 * np.finfo(dtype).eps)


def test_moves_of_elements():
    moves = {
        "transpose": lambda xp, a, b: a.reshape(2, 4).T,
        "slice": lambda xp, a, b: a.reshape(2, 4)[1:, 1:3],
        "element": lambda xp, a, b: b[5],
        "concatenate": lambda xp, a, b: xp.concatenate([a[:3], b, a[6:]]),
        "stack": lambda xp, a, b: xp.stack([a, b, a], axis=1),
        "outer": lambda xp, a, b: a[:3, None] * b[None, :2] + a[0],
        "iota": lambda xp, a, b: a + xp.arange(LANES, dtype="i4"),
        "constant": lambda xp, a, b: a * np.int32([3, 1, 4, 1, 5, 9, 2, 6]),
    }
    table = {
        name: (lambda a, b, f=f: f(jnp, a, b), lambda a, b, f=f: [f(np, *x) for x in zip(a, b)])
        for name, f in moves.items()
    }
    table["stride"] = lambda a, b: lax.slice(a, [1], [8], [3]), lambda a, b: a[:, 1::3]
    table["bits"] = lambda a, b: lax.bitcast_convert_type(a, "u1"), lambda a, b: a.view("u1")
    check(table, *np.arange(32, dtype="i4").reshape(2, 16) ** 2)


def test_loops_branches_and_the_stack():
    def collatz(a):
        def step(state):
            n, steps = state
            half, odd = divide(n, 2)
            return branch(odd == 1, lambda: 3 * n + 1, lambda: half), steps + 1

        return repeat(lambda state: state[0] != 1, step, (a[0], 0))[1]

    def alternate_from_the_end(a):
        memory = local(LANES, a.dtype)
        memory.store(0, a)
        return loop(0, LANES, lambda i, sum: 100 * sum + memory.load(LANES - 1 - i), 0, stride=2)

    x = np.int64([[27, 1, 2, 3, 4, 5, 6, 7], [1, 9, 0, 8, 0, 7, 0, 6]])
    steps, digits = translated([collatz, alternate_from_the_end], x)
    assert (steps.tolist(), digits.tolist()) == ([111, 0], [7050301, 6070809])


@pytest.mark.parametrize("function", [lax.tanh, jnp.sum, lambda a: lax.cond(a[0] > 0, abs, abs, a)])
def test_other_primitives_are_refused(function):
    with pytest.raises(NotImplementedError, match="A CPU kernel cannot use"):
        translated([function], np.ones(LANES, "f4"))


@pytest.mark.parametrize("processor", ["x86-64", "host"])
@pytest.mark.parametrize("half", [np.float16, jnp.bfloat16])
def test_every_16_bit_conversion(half, processor):
    """Plain x86-64 has no F16C. Rounding can change only at a midpoint between two values."""
    halves = every_half(half)
    [widened] = translated([lambda a: a.astype("f4")], halves, processor=processor)
    with np.errstate(all="ignore"):
        exact = halves.astype("f4")
        assert_identical(widened.ravel(), exact)
        # The value after the largest stands where infinity would be, if the range went on.
        limit = 2.0 ** jnp.finfo(half).maxexp
        midpoints = (wide(exact) + np.clip(wide(np.roll(exact, -1)), -limit, limit)) / 2
        marks = np.concatenate([exact, midpoints.astype("f4")]).view("u4")
        x = np.concatenate([marks - 1, marks, marks + 1]).view("f4")
        [rounded] = translated([lambda a: a.astype(half)], x, processor=processor)
        assert_identical(rounded.ravel(), x.astype(half))
