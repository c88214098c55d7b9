"""The routes of gather_sum, gather_max and gather_dot."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.target import Target
from jaxops._kernels.gpu import reduce_runs, runs
from jaxops._kernels.gpu.dot_rows import dot_rows
from jaxops._kernels.gpu.reduce_runs import Terms
from jaxops._kernels.parts import is_complex
from jaxops._math.indexing import Extents, Lookup, position_dtype, to_positions
from jaxops._math.reductions import REDUCTIONS
from jaxops._ops.indexing.routes import edges_xla, gpu_sums
from jaxops._ops.indexing.routes.xla_sums import NARROW
from jaxops._ops.indexing.sharding import edges as sharding

SUM_KINDS = {
    "none": ("source", "edges", "edges", "target"),
    "weights": ("source", "edges", "edges", "edges", "target"),
    "ties": ("source", "edges", "edges", "source", "target", "target"),
}
"""For each weighting, what each operand of gather_sum is, and then its result."""
DOT_KINDS = ("source", "edges", "edges", "target", "edges")


def _flat_rows(rows: Array, edges: tuple, table: tuple) -> Array:
    """For each edge, its row among all those of a ``(*batch, size)`` table, or a number outside."""
    *batch, size = table
    members = math.prod(batch)
    if members > 1:
        dtype = position_dtype(members * size)
        first = (jnp.arange(members, dtype=dtype) * size).reshape(*batch, 1)
        rows = jnp.where((rows >= 0) & (rows < size), rows.astype(dtype) + first, members * size)
    elif rows.dtype != np.int32:
        rows = to_positions(rows, size, "fill", wrap_negative=False)
    return jnp.broadcast_to(rows, edges).reshape(-1)


class _Sum:
    """The shapes of a call of gather_sum or gather_max.

    Attributes:
        outer_dims: how many leading batch dimensions only the tables have. They share the edges.
        edges: the joint shape of the other batch dimensions and the edges.
        equal_runs: whether each member of the batch is one short group, as a bag is.
        grouped: whether the edges into one row are neighbours.
    """

    def __init__(
        self,
        x: Array,
        *rest: Array,
        table: tuple,
        sorted_ends: tuple,
        weighting: str = "none",
        **_: Any,
    ) -> None:
        rank = len(table)
        over_edges = rest if weighting == "weights" else rest[:2]
        listed = lax.broadcast_shapes(*(array.shape[:rank] for array in over_edges))
        shared = [n == 1 and a == b for n, a, b in zip(listed, x.shape, table[:-1])]
        self.outer_dims = outer = [*shared, False].index(False)
        self.edges = lax.broadcast_shapes(listed, (*x.shape[: rank - 1], 1), (*table[:-1], 1))[
            outer:
        ]
        self.source, self.target = x.shape[outer:rank], table[outer:]
        self.outer, self.width = math.prod(table[:outer]), math.prod(x.shape[rank:])
        self.count, self.size = math.prod(self.edges), math.prod(self.target)
        apart = self.edges[:-1] == self.target[:-1]
        one_group = apart and table[-1] == 1 and rest[1].shape[-1] == 1
        self.equal_runs = one_group and self.edges[-1] <= reduce_runs.LONGEST_EQUAL_RUN
        self.grouped = one_group or (apart and sorted_ends[1] and self.size <= 4 * self.count)

    def without_outer(self, array: Array) -> Array:
        return array.reshape(array.shape[self.outer_dims :])

    def rows(self, table: Array) -> Array:
        return table.reshape(self.outer, -1, self.width)


def _by_integer_sums(dtype: np.dtype, lookup: Lookup, shape: tuple) -> Callable[[Array], Array]:
    extents = lookup.extents(lookup.table_shape(shape))
    return lambda terms: gpu_sums.reduced("sum", terms, lookup.positions, None, extents, dtype)[0]


def _reduce_on_gpu(reduction: str, target: Target, x: Array, *rest: Array, **params: Any) -> Array:
    table, dtype, weighting = params["table"], params["dtype"], params.get("weighting")
    shape = (*table, *x.shape[len(table) :])
    if 0 in table:
        return jnp.zeros(shape, dtype)
    if weighting == "weights" and is_complex(rest[2]):
        real, imag = (
            _reduce_on_gpu(reduction, target, x, *rest[:2], part, **params)
            for part in (rest[2].real, rest[2].imag)
        )
        return lax.complex(real.real - imag.imag, real.imag + imag.real)
    problem = _Sum(x, *rest, **params)
    if reduction == "sum" and problem.width <= NARROW and not problem.grouped:
        # The terms of such narrow rows take no more memory than sorting the edges would.
        return edges_xla.reduce_edges(
            target, functools.partial(_by_integer_sums, dtype), x, *rest, **params
        )

    sources, targets = map(problem.without_outer, rest[:2])
    if problem.equal_runs:
        sources = jnp.where(targets == 0, sources, -1)
    # In the gradient of bags, each edge reads the one row of its bag. The sort then drops whatever
    # must be dropped, and the kernel need not check.
    one_source = not problem.grouped and sources.shape[-1] == problem.source[-1] == 1
    if one_source:
        targets = jnp.where(sources == 0, targets, -1)
    sources = _flat_rows(sources, problem.edges, problem.source)
    targets = _flat_rows(targets, problem.edges, problem.target)
    terms = Terms(problem.rows(x), **{"order" if one_source else "sources": sources})
    if weighting == "weights":
        weights = jnp.broadcast_to(
            problem.without_outer(rest[2]), (*problem.edges, *rest[2].shape[len(table) :])
        )
        terms = terms._replace(weights=weights.reshape(problem.count, -1))
    elif weighting == "ties":
        terms = terms._replace(ties=tuple(map(problem.rows, rest[2:])))
    if problem.grouped:
        found = (
            runs.Runs(problem.size, problem.count)
            if problem.equal_runs
            else runs.of_grouped(targets, problem.size)
        )
        return reduce_runs.reduce_runs(REDUCTIONS[reduction], terms, found, dtype)[0].reshape(shape)
    return gpu_sums.by_sorting(reduction, terms, targets, None, problem.size, dtype)[0].reshape(
        shape
    )


def _load_obstacle(*tables: Array) -> str | None:
    for table in tables:
        if table.dtype.itemsize == 1 and table.dtype.kind not in "iu":
            return f"there is no kernel that reads {table.dtype}"
    return None


def _reduce_obstacle(x: Array, *rest: Array, **params: Any) -> str | None:
    count = _Sum(x, *rest, **params).count
    return _load_obstacle(x, *rest[2:]) or gpu_sums.obstacle(params["dtype"], count)


def _reads_little(target: Target, table: Array, elements: int) -> bool:
    """Whether computing a whole table for a kernel could cost far more than the rows that it reads.

    XLA would compute only those rows, for example of a table that is cast on its way in.
    """
    return not target.alone and table.size > 2 * elements


def _reduce_kernel_wins(
    reduction: str, target: Target, x: Array, *rest: Array, **params: Any
) -> bool:
    problem, dtype = _Sum(x, *rest, **params), params["dtype"]
    elements, is_bags = problem.outer * problem.count * problem.width, params["table"][-1] == 1
    needs_order = params["deterministic"] and jnp.issubdtype(dtype, jnp.inexact)
    if needs_order and not is_bags and (reduction == "sum" or elements >= gpu_sums.LARGE_EXTREME):
        return True
    if _reads_little(target, x, elements):
        return False
    if is_bags:  # XLA is at memory speed for short bags, and at a third of it for bags of 32.
        least = 2**22 if problem.edges[-1] >= 16 else edges_xla.GPU_UNBLOCKED_ELEMENTS + 1
        return problem.width > NARROW and elements >= least
    extents = Extents(1, problem.outer, problem.size, problem.count, problem.width)
    stored = elements if problem.width <= NARROW and not problem.grouped else 0
    return gpu_sums.beats_atomics(reduction, extents, x, dtype, problem.grouped, stored)


def _dot_on_gpu(
    target: Target, x: Array, sources: Array, targets: Array, y: Array, **params: Any
) -> Array:
    batch_dims, head_dims, dtype = params["batch_dims"], params["head_dims"], params["dtype"]
    shape = edges_xla.dot_shape((x, sources, targets, y), batch_dims, head_dims)
    ends = (
        _flat_rows(sources, shape[: batch_dims + 1], x.shape[: batch_dims + 1]),
        _flat_rows(targets, shape[: batch_dims + 1], y.shape[: batch_dims + 1]),
    )
    x, y = (edges_xla.with_heads(table, batch_dims, head_dims) for table in (x, y))
    x, y = (table.reshape(-1, *table.shape[-2:]) for table in (x, y))
    if dtype.kind != "c":
        return dot_rows((x, y), ends, dtype).reshape(shape)
    parts = jnp.concatenate([x.real, x.imag], -1)
    real, imag = (
        dot_rows((parts, jnp.concatenate(others, -1)), ends, parts.dtype)
        for others in ([y.real, -y.imag], [y.imag, y.real])
    )
    return lax.complex(real, imag).reshape(shape)


def _dot_obstacle(
    x: Array, sources: Array, targets: Array, y: Array, *, dtype: np.dtype, **_: Any
) -> str | None:
    return _load_obstacle(x, y) or reduce_runs.obstacle(dtype)


def _dot_kernel_wins(
    target: Target, *operands: Array, batch_dims: int, head_dims: int, **_: Any
) -> bool:
    width = math.prod(operands[0].shape[batch_dims + 1 + head_dims :])
    products = math.prod(edges_xla.dot_shape(operands, batch_dims, head_dims))
    elements = products * width
    reads_little = any(_reads_little(target, table, elements) for table in operands[::3])
    return width > NARROW and elements >= 2**24 and not reads_little


def _sum_per_shard(*args: Any, **params: Any) -> Any:
    return sharding.per_shard("sum", SUM_KINDS[params["weighting"]], *args, **params)


def _sum_labels(*args: Any, **params: Any) -> Any:
    return sharding.labels(SUM_KINDS[params["weighting"]], *args, **params)


def _kernels(reduction: str) -> dict[str, Kernel]:
    run = functools.partial(_reduce_on_gpu, reduction)
    return {"gpu": Kernel(run, _reduce_obstacle, functools.partial(_reduce_kernel_wins, reduction))}


GATHER_SUM = Routes(
    "gather_reduce",
    edges_xla.gather_sum,
    _sum_per_shard,
    _kernels("sum"),
    _sum_labels,
    edges_xla.splits_well,
)
GATHER_MAX = Routes(
    "gather_reduce",
    edges_xla.gather_max,
    functools.partial(sharding.per_shard, "max", SUM_KINDS["none"]),
    _kernels("max"),
    functools.partial(sharding.labels, SUM_KINDS["none"]),
    edges_xla.splits_well,
)
GATHER_DOT = Routes(
    "gather_reduce",
    edges_xla.gather_dot,
    functools.partial(sharding.per_shard, "sum", DOT_KINDS),
    {"gpu": Kernel(_dot_on_gpu, _dot_obstacle, _dot_kernel_wins)},
    functools.partial(sharding.labels, DOT_KINDS),
    edges_xla.splits_well,
)
