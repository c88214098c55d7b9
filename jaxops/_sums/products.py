"""The methods for SDDMM: the dot product of the two rows of each edge.

These products are the gradient of an SpMM with respect to its weights.

Their `Problem` is that of the SpMM, with `y` in the place of its result. So every leading dimension
is a `BATCH`, since each member has its own products.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.target import Target
from jaxops._kernels.cpu import dot_rows as cpu
from jaxops._kernels.gpu import dot_rows as gpu
from jaxops._kernels.terms import Terms
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Resolver
from jaxops._sums.in_steps import Blocks
from jaxops._sums.problem import BATCH, COUNT, Method, Operands, Problem

DOT = "dot"
"""The `reduction` of such a problem."""


def shape_of(operands: Operands, head_dims: int) -> tuple:
    """The shape of the products: ``(*leading, edges, *heads)``."""
    x, y, rank = operands.x, operands.y, operands.sources.ndim
    tables = ((*table.shape[: rank - 1], 1) for table in (x, y))
    edges = lax.broadcast_shapes(operands.sources.shape, operands.targets.shape, *tables)
    return (*edges, *x.shape[rank:][:head_dims])


def problem_of(
    operands: Operands, head_dims: int, dtype: np.dtype, deterministic: bool | None
) -> Problem:
    x, y, rank = operands.x, operands.y, operands.sources.ndim
    return Problem(
        DOT,
        dtype,
        x.dtype,
        roles=(*[BATCH] * (rank - 1), COUNT),
        edges=shape_of(operands, 0),
        row=x.shape[rank:],
        resolve=Resolver(y.shape[rank - 1]),
        source=x.shape[:rank],
        other=y.shape[:rank],
        head_dims=head_dims,
        deterministic=deterministic,
    )


@dataclasses.dataclass(frozen=True)
class NoProducts(Method):
    """The method for a problem with no edges, no rows or no columns. Its products are zeros."""

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        return [jnp.zeros(shape_of(operands, problem.head_dims), problem.dtype)]


@dataclasses.dataclass(frozen=True)
class GatheredProducts(Method):
    """Gathers the rows in lax ops, a block at a time."""

    blocks: Blocks

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        assert problem.source is not None
        blocks, working = self.blocks, working_dtype(problem.dtype)
        sources = Resolver(problem.source[-1])(operands.sources)
        targets = problem.resolve(operands.targets)
        left = blocks.source_reader(operands, sources, working)
        right = blocks.reader(blocks.cut(operands.y, targets.ndim), targets)

        def step(first: Any, done: Any, total: Array) -> Array:
            products = left(first) * right(first).astype(working)
            is_new = jnp.arange(blocks.columns) >= done - first
            return total + jnp.where(is_new, products, 0).sum(-1)

        total = blocks.loop(step, jnp.zeros((*problem.edges, blocks.groups), working))
        if blocks.groups != math.prod(problem.row[: problem.head_dims]):
            total = total.sum(-1, keepdims=True)
        inside = (sources < problem.source[-1]) & (targets < problem.resolve.size)
        total = jnp.where(inside[..., None], total, 0)
        return [total.astype(problem.dtype).reshape(shape_of(operands, problem.head_dims))]


@dataclasses.dataclass(frozen=True)
class KernelProducts(Method):
    """The base class of the SDDMM kernels. They take real rows, so complex ones need two calls."""

    def products(self, target: Target, left: Terms, right: Terms, dtype: np.dtype) -> Array:
        """Runs the kernel. The tables of `left` and `right` are ``(rows, heads, width)``."""
        raise NotImplementedError

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        assert problem.other is not None
        heads, left = math.prod(problem.row[: problem.head_dims]), problem.flat_terms(operands)
        x, y = (
            a.reshape(-1, heads, problem.extents.width // heads) for a in (left.table, operands.y)
        )
        right = Terms(y, problem.flat_rows(operands.targets, problem.other))

        def products(x: Array, y: Array, dtype: np.dtype) -> Array:
            found = self.products(target, left._replace(table=x), right._replace(table=y), dtype)
            return found.reshape(shape_of(operands, problem.head_dims))

        if problem.dtype.kind != "c":
            return [products(x, y, problem.dtype)]
        parts = jnp.concatenate([x.real, x.imag], -1)
        others = (jnp.concatenate(pair, -1) for pair in ([y.real, -y.imag], [y.imag, y.real]))
        return [lax.complex(*(products(parts, other, parts.dtype) for other in others))]


@dataclasses.dataclass(frozen=True)
class GpuProducts(KernelProducts):
    def products(self, target: Target, left: Terms, right: Terms, dtype: np.dtype) -> Array:
        return gpu.dot_rows(left, right, dtype)


@dataclasses.dataclass(frozen=True)
class CpuProducts(KernelProducts):
    """SDDMM by the CPU's kernel, in tasks of about `edges` edges."""

    edges: int

    def products(self, target: Target, left: Terms, right: Terms, dtype: np.dtype) -> Array:
        return cpu.dot_rows(target, self.edges, left, right, dtype)
