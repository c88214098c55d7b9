"""Draws a sum of any form, and computes it by a given `Method` and by NumPy."""

import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ways import assert_rounded_once, draw

from cases import widen
from cpu.processors import cpu_target
from jaxops._core.settings import tracing_settings
from jaxops._math.indexing import Resolver
from jaxops._math.reductions import highest, lowest
from jaxops._sums import products
from jaxops._sums.problem import Operands, Problem

CPU = cpu_target()


FACTOR = int(os.environ.get("JAXOPS_STACKS", "1"))
SEED = int(os.environ.get("JAXOPS_SEED", "0"))


def generated(count):
    """For a long run, set JAXOPS_STACKS to a factor on the count. JAXOPS_SEED draws other sums."""
    return pytest.mark.parametrize("number", range(count * FACTOR))


def pick(rng, options):
    return options[rng.integers(len(options))]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(method, target, problem, operands):
    return method.run(target, problem, operands)


def computed(method, problem, operands, target=CPU):
    with tracing_settings(target):
        return jax.device_get(_run(method, target, problem, operands))


def scatter(data, ids, size, base=None, reduction="sum", **fields):
    """The problem and the operands of a segment op. Leading axes of the ids are a batch."""
    fields = {"dtype": data.dtype, "resolve": Resolver(size), "has_base": base is not None} | fields
    problem = Problem.of_updates(data, ids, *[ids.ndim - 1] * 2, reduction=reduction, **fields)
    return problem, Operands(data, None, ids, base=base)


def hostile_ids(rng, shape, size):
    """Uniform, skewed or sorted ids, with padding that may be as far outside as an int32 can be."""
    ids = pick(rng, [rng.integers(0, size, shape), rng.zipf(1.3, shape) % size, np.full(shape, 0)])
    padding = rng.choice([-1, size, size + 1, -size - 1, 2**31 - 1, -(2**31)], shape)
    place = np.arange(shape[-1])
    if rng.random() < 0.5:  # Padding leads or trails them, and one may be out of place.
        ends = np.sort(rng.choice([0, shape[-1], *rng.integers(0, shape[-1], 2)], 2, replace=False))
        ids = np.where((ends[0] <= place) & (place < ends[1]), np.sort(ids), padding)
        ids.flat[rng.integers(ids.size)] -= rng.random() < 0.3
    else:
        ids = np.where(rng.random(shape) < pick(rng, [0, 0.2]), padding, ids)
    return ids.astype("i4")


def draw_scatter(rng, row, count, dtype, reduction, size=None, lists=None):
    batch, outer = ([pick(rng, [2, 3])] * (rng.random() < 0.3) for _ in range(2))
    size = size or pick(rng, [1, 2, 7, 40, 300, 5000 // math.prod(row) + 1])
    lists = pick(rng, [[], [], [2]]) if lists is None else lists
    ids = hostile_ids(rng, (*batch, *lists, count), size)
    data = draw(rng, (*batch, *outer, *lists, count, *row), dtype)
    resolve = Resolver(size, pick(rng, ["fill", "fill", "clip", "wrap"]), bool(rng.random() < 0.3))
    has_base = reduction == "sum" and rng.random() < 0.4
    fields = {"reduction": reduction, "dtype": data.dtype, "resolve": resolve, "has_base": has_base}
    problem = Problem.of_updates(data, ids, len(batch + outer), len(batch), **fields)
    base = draw(rng, problem.shape, dtype) if has_base else None
    return problem, Operands(data, None, ids.reshape(problem.list_shape), base=base)


def draw_edges(rng, row, count, dtype, reduction, bags=False):
    """Each array may lack each leading dimension."""
    leading = [pick(rng, [2, 3]) for _ in range(pick(rng, [0, 0, 1, 2]))]

    def some():
        return [n if rng.random() < 0.6 else 1 for n in leading]

    rows, size = pick(rng, [1, 5, 90]), 1 if bags else pick(rng, [1, 3, 40, 300])
    is_quantized = reduction != "max" and dtype == "float32" and rng.random() < 0.4
    x = draw(rng, (*some(), rows, *row), pick(rng, ["int8", "uint8"]) if is_quantized else dtype)
    sources = hostile_ids(rng, (*(leading if bags else some()), count), rows)
    targets = hostile_ids(rng, (*some(), 1 if bags else count), size)
    operands, table = Operands(x, sources, targets), (*(leading if bags else some()), size)
    head_dims, extra = rng.integers(len(row) + 1), pick(rng, ["", "weights", "weights", "ties"])
    if is_quantized:
        shape = [n if rng.random() < 0.5 else 1 for n in x.shape]
        operands = operands._replace(zero_point=draw(rng, shape, pick(rng, ["int32", "uint8"])))
    if reduction == products.DOT:
        operands = operands._replace(y=draw(rng, (*table, *row), dtype))
        return products.problem_of(operands, head_dims, jnp.dtype(dtype), True), operands
    if reduction == "sum" and extra == "weights":
        operands = operands._replace(weights=draw(rng, (*some(), count, *row[:head_dims]), dtype))
    elif reduction == "sum" and extra == "ties" and not is_quantized and x.dtype.kind != "c":
        rivals, extremes = (draw(rng, s, "i4") % 2 for s in (x.shape, (*table, *row)))
        operands = operands._replace(
            rivals=rivals.astype(x.dtype), extremes=extremes.astype(x.dtype)
        )
    fields = {"reduction": reduction, "dtype": jnp.dtype(dtype)}
    return Problem.of_edges(operands, table, False, **fields), operands


def _positions(ids, resolve):
    size, mode, wraps = resolve
    ids = ids.astype("i8")
    ids = np.where(wraps & (ids < 0), ids + size, ids)
    return {"fill": ids, "clip": ids.clip(0, size - 1), "wrap": ids % size}[mode]


def exact(problem, operands):
    """The result in float64 or int64, from the rows of every edge."""
    rank, (x, sources, targets, weights, rivals, extremes, y, zero_point, base) = (
        len(problem.edges),
        jax.tree.map(lambda a: widen(a).astype(np.result_type(widen(a), "i8")), operands),
    )
    members = np.indices(problem.edges)[:-1]

    def places(shape, rows):
        return (*(k % n for k, n in zip(members, shape)), rows.clip(0, shape[rank - 1] - 1))

    targets = np.broadcast_to(_positions(targets, problem.resolve), problem.edges)
    kept = (targets >= 0) & (targets < problem.resolve.size)
    if sources is None:
        terms = x
    else:
        sources = np.broadcast_to(sources, problem.edges)
        kept &= (sources >= 0) & (sources < x.shape[rank - 1])
        terms = (x - (0 if zero_point is None else zero_point))[places(x.shape, sources)]
    if y is not None:
        dots = (terms * y[places(y.shape, targets)]).sum(
            tuple(range(rank + problem.head_dims, x.ndim))
        )
        return dots * np.expand_dims(kept, tuple(range(rank, dots.ndim)))
    at = places(problem.shape, targets)
    if weights is not None:
        terms = terms * np.expand_dims(weights, tuple(range(weights.ndim, terms.ndim)))
    if rivals is not None:
        terms = terms * (rivals[places(x.shape, sources)] == extremes[at])
    if problem.reduction == "sum":
        ufunc, start = np.add, 0 if base is None else base
    else:
        ufunc, start = {"max": (np.maximum, lowest), "min": (np.minimum, highest)}[
            problem.reduction
        ]
        start = widen(start(problem.dtype))
    table = np.zeros(problem.shape, np.result_type(terms, start)) + start
    with np.errstate(invalid="ignore"):
        ufunc.at(table, tuple(k[kept] for k in at), terms[kept])
    return table


def check(method, problem, operands, target=CPU):
    try:
        [result] = computed(method, problem, operands, target)
        with np.errstate(over="ignore"):
            assert_rounded_once(result, exact(problem, operands), problem.dtype)
    except Exception as error:
        shapes = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", operands)
        error.add_note(f"{method}\n{problem}\n{shapes}")
        raise
