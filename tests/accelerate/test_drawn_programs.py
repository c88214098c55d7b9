"""Programs drawn from the spellings of libraries keep their results, and store no gathered rows.

The numbers are small and whole, so that every sum is exact. A longer run takes JAXOPS_STACKS.
"""

import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from comparison import assert_same, largest_array, with_derivatives
from jaxops import accelerate

pytestmark = pytest.mark.usefixtures("quick_compiler")

NODES, BAGS, LENGTH, HEADS, WIDTH = 6, 8, 12, 2, 4
EDGES, UNREAD = BAGS * LENGTH, 2


def sliced(x, i):
    """This is how Equinox's embedding reads its rows."""
    return jnp.vectorize(lambda k: x[k], signature="()->(h,d)")(i)


READS = {
    "promise": lambda x, i: x[i],
    "nan": lambda x, i: jnp.take(x, i, axis=0),
    "zero": lambda x, i: x.at[i].get(mode="fill", fill_value=0),
    "clip": lambda x, i: x.at[i].get(mode="clip", wrap_negative_indices=False),
    "two indices": lambda x, i: x.reshape(2, 3, *x.shape[1:])[i // 3, i % 3],
    "columns": lambda x, i: jnp.moveaxis(jnp.moveaxis(x, 0, 1)[:, i], 0, -2),
    "sliced": sliced,
}


def matmul(a, b):
    return jnp.matmul(a, b, precision="highest")


# Each takes rows (*edges, heads, columns), and the arrays of `operands`.
STEPS = {
    "weight": lambda r, a: r * a.w[..., :1, None],
    "weight for each head": lambda r, a: a.w[..., None] * r,
    "gathered weight": lambda r, a: r * a.norm[a.j][..., None, None],
    "division": lambda r, a: r / (2 + 2 * (a.w[..., None] > 0)).astype(r.dtype),
    "negation": lambda r, a: -r,
    "scale": lambda r, a: r * a.m[0],
    "mask": lambda r, a: jnp.where(a.mask[..., None, None], r, 0),
    "opposite mask": lambda r, a: jnp.where((a.j % 3 == 0)[..., None, None], 0, r),
    "sum": lambda r, a: r + a.read(a.y, a.j),
    "concatenation": lambda r, a: jnp.concatenate([r[..., :2], a.read(a.y, a.j)[..., 2:]], -1),
    "padding": lambda r, a: jnp.pad(r[..., 1:], [(0, 0)] * (r.ndim - 1) + [(1, 0)]),
    "matrix": lambda r, a: matmul(r, a.m),
    "matrix for each head": lambda r, a: jnp.einsum(
        "...hd,hdc->...hc", r, jnp.stack([a.m, a.m.T]), precision="highest"
    ),
    "bias": lambda r, a: r + a.m[1],
}


SINKS = {
    "segment_sum": lambda r, a: jax.ops.segment_sum(r, a.j, NODES),
    "merged heads": lambda r, a: jax.ops.segment_sum(r.reshape(EDGES, -1), a.j, NODES),
    "onto a table": lambda r, a: jnp.nan_to_num(a.y).at[a.j].add(r, mode="promise_in_bounds"),
    "e3nn": lambda r, a: (0.0 * jnp.ones_like(a.y)).at[(a.j,)].add(r, mode="clip"),
    "two indices": lambda r, a: (
        jnp.zeros((2, 3, HEADS, WIDTH), r.dtype).at[a.j // 3, a.j % 3].add(r)
    ),
    "bags": lambda r, a: r.sum(1),
    "bags along the first axis": lambda r, a: r.sum(0),
    "einsum of bags": lambda r, a: jnp.einsum("blhd,blh->hbd", r, a.w, precision="highest"),
    "dot products": lambda r, a: (r * a.read(a.y, a.j)).sum(-1),
    "logits": lambda r, a: matmul(
        jnp.concatenate([r, a.read(a.y, a.j)], -1), a.m.reshape(8, 2)[:, :1]
    ),
    "outer products": lambda r, a: jnp.einsum("ehd,eh->d", r, a.w, precision="highest"),
}


def operands(rng, dtype, has_bad_indices):
    """No index in range reads the row `UNREAD`, which is NaN."""
    shapes = {
        "x": (NODES, HEADS, WIDTH),
        "w": (EDGES, HEADS),
        "m": (WIDTH, WIDTH),
        "norm": (NODES,),
    }
    arrays = {
        name: jnp.asarray(rng.integers(-1, 2, shape), dtype)
        for name, shape in (shapes | {"y": shapes["x"]}).items()
    }
    i, j = rng.choice([k for k in range(NODES) if k != UNREAD], (2, EDGES))
    if has_bad_indices:
        i[[1, 2, 3]], j[[2, 40, 41]] = (9, -9, -1), (9, -9, -1)
    arrays |= {name: arrays[name].at[UNREAD].set(np.nan) for name in ("x", "y")}
    return arrays | {"i": i.astype("i4"), "j": j.astype("i2"), "mask": rng.random(EDGES) < 0.7}


def program(read, steps, sink, names):
    def function(*arrays):
        a = SimpleNamespace(read=READS[read], **dict(zip(names, arrays)))
        for name in ("i", "j", "w", "mask") if "bags" in sink else ():
            setattr(a, name, getattr(a, name).reshape(BAGS, LENGTH, *getattr(a, name).shape[1:]))
        rows = a.read(a.x, a.i)
        for step in steps:
            rows = STEPS[step](rows, a)
        return SINKS[sink](rows, a)

    return function


def drawn(seed, most_steps):
    """Successive seeds go through every read, step and sink."""
    rng = np.random.default_rng(seed)
    read = list(READS)[(seed + seed // len(STEPS)) % len(READS)]
    step, sink = list(STEPS)[5 * seed % len(STEPS)], list(SINKS)[3 * seed % len(SINKS)]
    steps = [step, *rng.choice(list(STEPS), rng.integers(most_steps)).tolist()]
    return read, tuple(rng.permutation(steps).tolist()), sink


SEEDS = range(5 * int(os.environ.get("JAXOPS_STACKS", 1)))


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{seed} {drawn(seed, 3)}")
def test_values_and_derivatives(seed):
    rng = np.random.default_rng(seed)
    arrays = operands(rng, rng.choice(["f4", "f4", "f2", "c8"]), has_bad_indices=seed % 4 != 0)
    function, args = program(*drawn(seed, 3), list(arrays)), arrays.values()
    if seed % 5 == 4:  # Each member of a batch has its own table and its own sources.
        axes = [0 if name in ("x", "i") else None for name in arrays]
        function = jax.vmap(function, axes)
        args = [x if axis is None else jnp.stack([x, x]) for x, axis in zip(args, axes)]
        args[list(arrays).index("i")] = jnp.stack([arrays["i"], arrays["i"][::-1]])
    options = {"deterministic": seed % 2 == 1}
    outside = with_derivatives(accelerate(function, **options))
    inside = accelerate(with_derivatives(function), **options)
    expected = jax.jit(with_derivatives(function))(*args)
    assert_same(jax.jit(lambda *xs: (outside(*xs), inside(*xs)))(*args), (expected, expected))


WEIGHTS = [name for name in STEPS if "weight" in name or "mask" in name or name == "division"]
SCATTERS = list(SINKS)[:5]
FUSED = [
    *((step, SCATTERS[k % 5]) for k, step in enumerate(STEPS)),
    *((WEIGHTS[k % len(WEIGHTS)], sink) for k, sink in enumerate(SINKS)),
    *((step, "logits") for step in ("sum", "concatenation", "mask")),
    *((step, "bags") for step in ("mask", "sum", "matrix")),
]


@pytest.mark.parametrize("step, sink", FUSED)
def test_no_rows_are_stored(step, sink, rng):
    arrays = operands(rng, "f4", has_bad_indices=False)
    read = list(READS)[FUSED.index((step, sink)) % len(READS)]
    function = program(read, [step], sink, list(arrays))

    def loss(*args):
        return (function(*args) ** 2).sum()

    for form in accelerate(jax.grad(loss, range(5))), jax.grad(accelerate(loss), range(5)):
        assert largest_array(form, *arrays.values()) < EDGES * HEADS * WIDTH
