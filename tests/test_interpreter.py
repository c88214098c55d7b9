"""The layer in which GPU kernels are written.

Correct programs run on the default device, so they test Mosaic where there is a card. Faulty ones
run only on the CPU, whose interpreter must refuse them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cases import thorough
from jaxops._kernels.gpu.threads.interpreter.machine import WAVE
from jaxops._kernels.gpu.threads.launch import launch
from jaxops._kernels.gpu.threads.program import LANES, WARP, Program

LANE = np.arange(LANES, dtype="u4")
TWO_WAVES = WAVE // LANES + 1


def flat(size=LANES, dtype="u4"):
    return jax.ShapeDtypeStruct((size,), np.dtype(dtype))


def run(body, *operands, results=None, blocks=1, **options):
    results = results or [flat()]
    views = [x.dtype for x in (*operands, *results)]
    program = Program("sample", body, blocks, results, views, **options)
    with jax.enable_x64():
        return [np.asarray(x) for x in jax.jit(functools.partial(launch, program))(*operands)]


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def refused(on_cpu):
    def refused(message, body, *operands, **options):
        with pytest.raises((ValueError, RuntimeError), match=f"kernel 'sample': .*{message}"):
            run(body, *operands, **options)

    return refused


# Correct programs.


@pytest.mark.parametrize(
    ("dtype", "width"), [("i1", 16), ("u2", 8), (jnp.bfloat16, 2), ("f4", 4), ("i8", 2), ("f8", 1)]
)
def test_vectors(rng, dtype, width):
    def body(thread, x, out):
        at = (thread.block * LANES + thread.lane) * width
        out.store(at, x.load(at, width)[::-1])

    x = rng.integers(-100, 100, 3 * LANES * width).astype(dtype)
    [out] = run(body, x, results=[flat(x.size, dtype)], blocks=3)
    np.testing.assert_array_equal(out, x.reshape(-1, width)[:, ::-1].ravel())


def test_64_bits_survive_a_caller_without_them(rng):
    def body(thread, x, out):
        out.store(thread.lane, [x.load(thread.lane)[0] * 3])

    x = rng.integers(2**62, size=LANES, dtype="u8")
    program = Program("sample", body, 1, [flat(LANES, "u8")], ["u8", "u8"])
    with jax.enable_x64():
        operand = jnp.asarray(x)
        compiled = jax.jit(functools.partial(launch, program)).lower(operand).compile()
    np.testing.assert_array_equal(compiled(operand)[0], x * 3)


def test_nested_loops_and_branches_that_differ_by_thread(rng):
    def body(thread, counts, x, out, marks):
        def outer(i, carry):
            def inner(j, total):
                return total + jax.jit(jnp.multiply)(x.load(j)[0], i)

            return {
                "sum": thread.loop(i + thread.lane % 3, inner, carry["sum"]),
                "n": carry["n"] + 1,
            }

        carry = thread.loop(counts.load(thread.lane)[0], outer, {"sum": np.uint32(7), "n": 0})
        out.store(2 * thread.lane, [carry["sum"], carry["n"]])
        marks.store(thread.lane, [thread.lane * 0])
        copy = lambda: marks.store(thread.lane, x.load(thread.lane))  # noqa: E731
        thread.when(thread.lane < x_size, lambda: thread.when(carry["n"] > 1, copy))

    x_size = 50
    counts, x = rng.integers(6, size=LANES, dtype="u4"), rng.integers(99, size=x_size, dtype="u4")
    out, marks = run(body, counts, x, results=[flat(2 * LANES), flat()])
    sums = [7 + sum(i * x[: i + k % 3].sum() for i in range(n)) for k, n in enumerate(counts)]
    np.testing.assert_array_equal(out.reshape(-1, 2).T, [sums, counts])
    np.testing.assert_array_equal(marks, np.pad(x, (0, LANES - x_size)) * (counts > 1))


@pytest.mark.parametrize(("threads", "blocks"), [(LANES, TWO_WAVES), (384, 5), (1024, 3)])
def test_shared_memory_and_barriers_in_a_loop(rng, threads, blocks):
    def body(thread, x, out, stage):
        def rotate(_, value):
            stage.store(thread.lane, [value])
            thread.barrier()
            [value] = stage.load((thread.lane + 1) % threads)
            thread.barrier()
            return value

        at = thread.block * threads + thread.lane
        out.store(at, [thread.loop(thread.block % 4, rotate, x.load(at)[0])])

    x = rng.integers(2**32, size=(blocks, threads), dtype="u4")
    [out] = run(
        body, x, results=[flat(x.size)], blocks=blocks, threads=threads, shared=[flat(threads)]
    )
    np.testing.assert_array_equal(out, np.ravel([np.roll(r, -(b % 4)) for b, r in enumerate(x)]))


def test_all_of_the_shared_memory():
    def body(thread, out, stage):
        stage.store(size - 1 - thread.lane, [thread.lane])
        out.store(thread.lane, stage.load(size - 1 - thread.lane))

    if jax.default_backend() != "cpu" and jax.devices()[0].compute_capability != "9.0":
        pytest.skip("the limit is that of compute capability 9.0")
    size = 227 * 256
    np.testing.assert_array_equal(run(body, shared=[flat(size)])[0], LANE)


def test_a_result_in_place_keeps_what_is_not_stored():
    def body(thread, _, __, out):
        def double():
            out.store(thread.lane, [out.load(thread.lane)[0] * 2])

        thread.when(thread.lane % 2 == 1, double)

    x = jnp.asarray(LANE + 5)
    [out] = run(body, LANE, x, in_place={0: 1})
    np.testing.assert_array_equal(out, (LANE + 5) * (1 + LANE % 2))
    np.testing.assert_array_equal(x, LANE + 5)


@pytest.mark.parametrize("dtype", ["i4", "f4", "u8", "f8"])
def test_shuffle_in_some_warps(rng, dtype):
    def body(thread, x, sources, _, out):
        def exchange():
            [value], [source] = x.load(thread.lane), sources.load(thread.lane)
            out.store(thread.lane, [thread.shuffle(value, source)])

        thread.when(thread.lane // WARP % 2 == 1, exchange)

    lane = np.arange(256)
    x, sources = (
        rng.integers(2**62, size=256).astype(dtype),
        rng.integers(WARP, size=256, dtype="u4"),
    )
    [out] = run(body, x, sources, x, results=[flat(256, dtype)], threads=256, in_place={0: 2})
    expected = np.where(lane // WARP % 2, x[lane // WARP * WARP + sources], x)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_atomic_add_wraps_and_gives_the_value_from_before(rng, dtype):
    def body(thread, x, _, totals, before):
        at = thread.block * LANES + thread.lane
        before.store(at, [totals.atomic_add(at % 4, x.load(at)[0])])

    x = rng.integers(2**64, size=(TWO_WAVES * LANES // 4, 4), dtype="u8").astype(dtype)
    start = np.arange(4, dtype=dtype)
    results = [flat(4, dtype), flat(x.size, dtype)]
    totals, before = run(body, x, start, results=results, blocks=TWO_WAVES, in_place={0: 1})
    np.testing.assert_array_equal(totals, start + x.sum(0, dtype))
    # Each value that a total takes is left by one addition and found by the next.
    before = before.reshape(x.shape)
    found, left = np.vstack([before, totals]), np.vstack([start, before + x])
    np.testing.assert_array_equal(np.sort(found, 0), np.sort(left, 0))


def test_atomics_on_shared_memory(rng):
    def body(thread, x, out, bins):
        bins.store(thread.lane, [thread.lane * 0])
        thread.barrier()
        [value] = x.load(thread.block * LANES + thread.lane)
        bins.atomic_add(value % 64, np.uint32(1))
        bins.atomic_max(64 + value % 64, value)
        thread.barrier()
        out.store(thread.block * LANES + thread.lane, bins.load(thread.lane))

    x = rng.integers(2**32, size=(3, LANES), dtype="u4")
    [out] = run(body, x, results=[flat(x.size)], blocks=3, shared=[flat()])
    inside = x[..., None] % 64 == np.arange(64)
    expected = np.hstack([inside.sum(1), (inside * x[..., None]).max(1)])
    np.testing.assert_array_equal(out, expected.ravel())


def test_colliding_atomics_are_scrambled(on_cpu):
    def body(thread, _, counter, tickets):
        tickets.store(thread.block * LANES + thread.lane, [counter.atomic_add(0, 1)])

    blocks = 2 * WAVE // LANES
    results = [flat(1), flat(blocks * LANES)]
    _, tickets = run(body, np.zeros(1, "u4"), results=results, blocks=blocks, in_place={0: 0})
    assert abs(np.corrcoef(tickets, np.arange(tickets.size))[0, 1]) < 0.3
    assert 0.4 < np.mean(tickets[1:] > tickets[:-1]) < 0.6


# The interpreter's arithmetic against XLA's, on every pair of some awkward values.


def bits(x):
    return lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}")


ANY_NUMBER = [
    *(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min),
    *(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge),
    lambda a, b: [-a, jnp.abs(a), lax.sign(a), jnp.square(a), a**2, jnp.clip(a, 1, b)],
    lambda a, b: [jnp.where(a < b, a, b), lax.clamp(b, a, b + b), lax.optimization_barrier(a)],
    lambda a, b: [a.astype(t) for t in ("?", "i1", "u2", "i4", "u4", "i8", "u8", "f4", "f8")],
]
INTEGER = [
    *(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, jnp.remainder),
    lambda a, b: [a & b, a | b, a ^ b, ~a, a // b, a**5, lax.clz(a), lax.population_count(a)],
    lambda a, b: lax.select_n((a & 1).astype("i4") + (b & 1).astype("i4"), a, b, a + b),
]
FLOAT = [
    lambda a, b: [jnp.isnan(a), jnp.isinf(a), jnp.isfinite(a), jnp.signbit(b), jnp.copysign(a, b)],
    lambda a, b: [jnp.floor(a), jnp.ceil(a), jnp.rint(a), lax.round(a), bits(a)],
    lambda a, b: [lax.reduce_precision(a, 4, 3), lax.reduce_precision(a, 8, 7)],
]


def on_pairs(functions, values):
    """Each function's results from a kernel and from XLA."""

    def function(a, b):
        return jax.tree.leaves([f(a, b) for f in functions])

    def body(thread, a, b, *outs):
        at = thread.block * LANES + thread.lane
        for out, x in zip(outs, function(a.load(at)[0], b.load(at)[0])):
            out.store(at, [x])

    blocks = -(-(len(values) ** 2) // LANES)
    a, b = (np.resize(x, blocks * LANES) for x in np.meshgrid(values, values))
    with jax.enable_x64():
        expected = [np.asarray(x) for x in jax.jit(function)(a, b)]
    results = [flat(x.size, x.dtype) for x in expected]
    return zip(run(body, a, b, results=results, blocks=blocks), expected, strict=True)


@pytest.mark.parametrize("dtype", ["i4", "u8", *thorough("i2", "u4", "i8")])
def test_integer_arithmetic(on_cpu, dtype):
    limits = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, 15, 16, 31, 32, 33, 63, 64, 300, -1, -2, -7, -32]).astype(dtype)
    values = np.append(small, np.array([limits.min, limits.max, limits.max // 3], dtype))
    for number, (actual, expected) in enumerate(on_pairs(ANY_NUMBER + INTEGER, values)):
        np.testing.assert_array_equal(actual, expected, f"result {number}")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "f4", *thorough("f2", "f8")])
def test_float_arithmetic(on_cpu, dtype):
    sizes = np.array([0, 0.001, 0.5, 1, 1.5, 2.5, 3.3, 250, 2.0**31, 2.0**63, 2.0**64, np.inf])
    with np.errstate(over="ignore"):
        values = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)
    for number, (actual, expected) in enumerate(on_pairs(ANY_NUMBER + FLOAT, values)):
        if jnp.issubdtype(actual.dtype, jnp.floating):
            actual, expected = actual.astype("f8"), expected.astype("f8")
            assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), number
        np.testing.assert_array_equal(actual, expected, f"result {number}")


def test_elementary_functions(on_cpu):
    unary = [lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.tanh]
    unary += [lax.sin, lax.cos, lax.sqrt, lax.rsqrt, lambda a: a**-3]
    functions = [lax.atan2, lax.pow, lambda a, _: [f(a) for f in unary]]
    values = np.array([0, 0.3, -0.3, 2, -7, np.inf, -np.inf, np.nan], "f4")
    for actual, expected in on_pairs(functions, values):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


# Faulty programs.


@pytest.mark.parametrize(
    ("message", "body"),
    [
        (
            "load by thread 127 of block 0 at offset 128 of operand 0 is out of bounds",
            lambda t, x, out, stage: x.load(t.lane + 1),
        ),
        (
            "load by thread 0 of block 0 at offset 4294967294 of operand 0 is out of bounds",
            lambda t, x, out, stage: x.load(2 * t.lane - 2, 2),
        ),
        (
            "store by thread 64 of block 0 at offset 128 of result 0 is out of bounds",
            lambda t, x, out, stage: out.store(2 * t.lane, [t.lane]),
        ),
        (
            "store by thread 0 of block 0 at offset 4 of shared buffer 0 is out of bounds",
            lambda t, x, out, stage: stage.store(4, [t.lane] * 4),
        ),
        (
            "atomic by thread 6 of block 0 at offset 6 of shared buffer 0 is out of bounds",
            lambda t, x, out, stage: stage.atomic_max(t.lane, t.lane),
        ),
        (
            "load by thread 1 of block 0 at offset 2 of operand 0 is not aligned",
            lambda t, x, out, stage: x.load(t.lane % 8 * 2, 4),
        ),
        (
            "load by thread 0 of block 0 at offset 5 of shared buffer 0 reads memory that has not",
            lambda t, x, out, stage: stage.load(5),
        ),
        (
            "atomic by thread 0 of block 0 at offset 9 of result 0 reads memory that has not",
            lambda t, x, out, stage: out.atomic_add(9, t.lane),
        ),
        ("operand 0 has no load of 3 elements", lambda t, x, out, stage: x.load(0, 3)),
        ("result 0 has no store of 8", lambda t, x, out, stage: out.store(0, [t.lane] * 8)),
        ("operand 0 is read-only", lambda t, x, out, stage: x.store(t.lane, [t.lane])),
        (
            "thread 0 of block 0 is at a barrier that only 96 of the 128",
            lambda t, *_: t.when(t.lane < 96, t.barrier),
        ),
        (
            "thread 1 of block 0 is at a barrier that only 64 of the 128",
            lambda t, *_: t.loop(1 + t.lane % 2, lambda *_: t.barrier(), None),
        ),
        (
            "thread 32 of block 0 is at a shuffle that only 8 of the 32",
            lambda t, *_: t.when(t.lane < 40, lambda: [t.shuffle(t.lane, 0)].clear()),
        ),
        ("thread 32 of block 0 shuffles from thread 32", lambda t, *_: t.shuffle(t.lane, t.lane)),
        ("no shuffle of float16", lambda t, *_: t.shuffle(t.lane.astype("f2"), 0)),
        ("no 'add' of uint8", lambda t, *_: t.lane.astype("u1") + 1),
        ("no 'lt' of int8", lambda t, *_: jax.jit(lambda x: x < 0)(t.lane.astype("i1"))),
        ("no rule for the primitive 'erf'", lambda t, *_: lax.erf(t.lane.astype("f4"))),
        ("holds only scalars", lambda t, *_: jnp.broadcast_to(t.lane, 2)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_faulty_body(refused, message, body):
    refused(message, body, LANE, shared=[flat(6)])


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("232452 bytes of shared memory", {"shared": [flat(227 * 256), flat(1)]}),
        ("a block has 96 threads", {"threads": 96}),
        ("a block has 1152 threads", {"threads": 1152}),
        ("cannot run on 0 blocks", {"blocks": 0}),
        ("cannot take the place of operand 0", {"results": [flat(5)], "in_place": {0: 0}}),
        ("operand 0 may share its memory with a result", {"in_place": {0: 0}}),
    ],
)
def test_faulty_launch(refused, message, options):
    refused(message, lambda t, x, *_: x.load(0), LANE, **options)


def test_atomics_refuse_other_dtypes(refused):
    refused("no atomic_add", lambda t, out: out.atomic_add(0, 1), results=[flat(1, "u2")])
    refused("no atomic_max", lambda t, out: out.atomic_max(0, 1), results=[flat(1, "i4")])


ACCESSES = {
    "load": lambda t, buffer: buffer.load(3),
    "store": lambda t, buffer: buffer.store(2, [t.lane] * 2),
    "atomic": lambda t, buffer: buffer.atomic_add(3, t.lane),
}


def by(thread, condition, kind, buffer):
    def action():
        ACCESSES[kind](thread, buffer)

    thread.when(condition, action)


@pytest.mark.parametrize("second", ACCESSES)
@pytest.mark.parametrize("first", ACCESSES)
@pytest.mark.parametrize(
    "between", ["one thread", "a barrier", "threads", "threads in shared memory", "blocks"]
)
def test_two_accesses(refused, between, first, second):
    block, lane = {"one thread": (0, 5), "blocks": (1, 5)}.get(between, (0, 6))

    def body(t, _, out, stage):
        stage.store(t.lane, [t.lane])
        t.barrier()
        buffer = stage if "shared" in between else out
        by(t, (t.block == 0) & (t.lane == 5), first, buffer)
        if between in ("a barrier", "blocks"):
            t.barrier()
        by(t, (t.block == block) & (t.lane == lane), second, buffer)

    options = {"blocks": 2, "in_place": {0: 0}, "shared": [flat()]}
    if between in ("one thread", "a barrier") or first == second != "store":
        expected = 3
        for kind, value in ((first, 5), (second, lane)):
            expected = {"load": expected, "store": value, "atomic": expected + value}[kind]
        assert run(body, LANE, **options)[0][3] == (3 if "shared" in between else expected)
    else:
        message = (
            f"{second} by thread {lane} of block {block} at offset [23] of [a-z ]+ 0 "
            f"races with the {first} by thread 5 of block 0"
        )
        refused(message, body, LANE, **options)


def test_stores_of_one_instruction_race(refused):
    refused("races with the store", lambda t, out: out.store(t.lane // 2, [t.lane]))


def test_the_first_and_the_last_block_race(refused):
    def body(t, out):
        by(t, (t.block % (blocks - 1) == 0) & (t.lane == 0), "store", out)

    for blocks in (8 * TWO_WAVES, 8 * TWO_WAVES + 1):
        refused("races with the store", body, blocks=blocks)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_threads_own_load_does_not_hide_another(refused, blocks):
    def body(t, _, out):
        last = (t.block == blocks - 1) & (t.lane == LANES - 1)
        out.load(3)
        if blocks > 1:
            t.barrier()
        by(t, last, "load", out)
        by(t, last, "store", out)

    refused("races with the load", body, LANE, blocks=blocks, in_place={0: 0})


def test_a_block_does_not_see_the_shared_memory_of_another(refused):
    def body(t, out, stage):
        t.when(t.block == 0, lambda: stage.store(t.lane, [t.lane]))
        t.barrier()
        stage.load(t.lane)

    refused("thread 0 of block 1 .* has not been written", body, blocks=2, shared=[flat()])


@pytest.mark.parametrize("dtype", ["f2", jnp.bfloat16, "f4", "f8", "i2", "i4", "i8"])
def test_what_a_kernel_left_unwritten(refused, dtype):
    def write(t, out):
        t.when(t.lane < 64, lambda: out.store(t.lane, [t.lane]))

    [half] = run(write, results=[flat(LANES + 1, dtype)])
    if half.dtype.kind == "i":
        assert (half[64:] > 0.99 * np.iinfo(dtype).max).all()
    else:
        assert jnp.isnan(half[64:].astype("f4") if half.itemsize == 8 else half[64:]).all()
    message = "thread 64 of block 0 at offset 64 of {} 0 reads memory that has not been written"
    refused(message.format("operand"), lambda t, x, out: x.load(t.lane), half)
    options = {"results": [flat(half.size, dtype)], "in_place": {0: 0}}
    refused(message.format("result"), lambda t, x, out: out.load(t.lane), half, **options)
