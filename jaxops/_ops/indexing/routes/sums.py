"""The implementations of the primitives that reduce.

Each primitive describes its call as a `Problem`, and runs the method that `_sums.choice` picks.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.lowering import Kernel, Routes
from jaxops._core.target import Target
from jaxops._kernels.cpu.tasks.launch import prepare
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Resolver, table_shape
from jaxops._ops.indexing.edge_dims import EdgeDims
from jaxops._ops.indexing.sharding import edges, slices
from jaxops._sums import products
from jaxops._sums.choice import choose, splits_well
from jaxops._sums.obstacles import obstacle
from jaxops._sums.problem import Operands, Problem

Described = tuple[Problem, Callable[[], Operands], tuple]
"""A call's problem, a function that gives its operands, and the shape of its results.

The problem and the shape depend only on the arrays' types, so they can be built from avals.
"""


def describe_scatter(
    updates: Array,
    indices: Array,
    base: Array | None = None,
    *,
    axis: int,
    batch_dims: int,
    size: Any,
    mode: str,
    deterministic: bool | None,
    reduction: str = "sum",
    dtype: np.dtype | None = None,
    wrap_negative_indices: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    **_: Any,
) -> Described:
    """A call of scatter_add or segment_reduce."""
    own = working_dtype(updates.dtype) if reduction == "softmax" else updates.dtype
    problem = Problem.of_updates(
        updates,
        indices,
        axis,
        batch_dims,
        reduction=reduction,
        dtype=np.dtype(dtype or own),
        resolve=Resolver(size, mode, wrap_negative_indices),
        has_base=base is not None,
        deterministic=deterministic,
        # Wrapping can unsort the indices, and wrapping or clipping can make two of them equal.
        grouped=indices_are_sorted and mode != "wrap",
        unique=unique_indices and mode == "fill",
    )

    def operands() -> Operands:
        x, targets = (
            updates.reshape(*problem.edges, *problem.row),
            indices.reshape(problem.list_shape),
        )
        return Operands(
            x, None, targets, base=None if base is None else base.reshape(problem.shape)
        )

    return problem, operands, table_shape(updates.shape, indices.shape, axis, batch_dims, size)


def describe_edges(
    reduction: str,
    *arrays: Array,
    dims: EdgeDims,
    table: tuple,
    dtype: np.dtype,
    deterministic: bool | None,
    **_: Any,
) -> Described:
    """A call of gather_sum or gather_max."""
    operands = dims.named(arrays)
    fields = {"reduction": reduction, "dtype": dtype, "deterministic": deterministic}
    problem = Problem.of_edges(operands, table, dims.sorted_ends[1], **fields)
    return problem, lambda: dims.clipped(operands, operands), problem.shape


def describe_products(
    *arrays: Array,
    dims: EdgeDims,
    head_dims: int,
    dtype: np.dtype,
    deterministic: bool | None,
    **_: Any,
) -> Described:
    """A call of gather_dot."""
    operands = dims.named(arrays)
    problem = products.problem_of(operands, head_dims, dtype, deterministic)
    return problem, lambda: dims.clipped(operands, operands), products.shape_of(operands, head_dims)


def _routes(
    op: str, describe: Callable[..., Described], sharding: Any, back_ends: Collection[str]
) -> Routes:
    def run(implementation: str, target: Target, *arrays: Array, **params: Any) -> Any:
        problem, operands, shape = describe(*arrays, **params)
        tables = choose(problem, target, implementation).run(target, problem, operands())
        tables = [jnp.reshape(table, shape) for table in tables]
        return tables if "reduction" in params else tables[0]

    def refusal(back_end: str, *arrays: Array, **params: Any) -> str | None:
        return obstacle(back_end, describe(*arrays, **params)[0], [x.dtype for x in arrays])

    def wins(target: Target, *arrays: Array, **params: Any) -> bool:
        problem = describe(*arrays, **params)[0]
        return choose(problem, target, "auto") != choose(problem, target, "xla")

    def is_split_well(target: Target, *arrays: Array, **params: Any) -> bool:
        return splits_well(describe(*arrays, **params)[0], target)

    def kernel(back_end: str) -> Kernel:
        route, ready = ("llvm", prepare) if back_end == "cpu" else ("pallas", tuple)
        return Kernel(
            functools.partial(run, route), functools.partial(refusal, back_end), wins, ready
        )

    kernels = {back_end: kernel(back_end) for back_end in back_ends}
    per_shard, labels = sharding
    return Routes(op, functools.partial(run, "xla"), per_shard, kernels, labels, is_split_well)


def _edge_routes(reduction: str, describe: Callable[..., Described]) -> Routes:
    sharding = functools.partial(edges.per_shard, reduction), edges.labels
    return _routes("gather_reduce", describe, sharding, ("cpu", "gpu"))


_SCATTER = slices.scatter_per_shard, slices.scatter_labels
SCATTER_ADD = _routes("gather", describe_scatter, _SCATTER, ("cpu", "gpu", "tpu"))
SEGMENT_REDUCE = _routes("segment_max", describe_scatter, _SCATTER, ("cpu", "gpu"))
GATHER_SUM = _edge_routes("sum", functools.partial(describe_edges, "sum"))
GATHER_MAX = _edge_routes("max", functools.partial(describe_edges, "max"))
GATHER_DOT = _edge_routes("sum", describe_products)
