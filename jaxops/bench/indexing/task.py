"""The sizes of an indexing problem, and the ways to solve it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.bench import data
from jaxops.bench.workload import TorchForm, backward, on_cpu

WITHOUT_DRIFT = "float64"
"""The name of the plain form whose long sums are as accurate as ours."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """`count` indices into `size` rows of `width`.

    Attributes:
        spread: how the indices fall; see `data.indices`.
        promised: whether the indices are sorted, and every contender is told so.
        bag: the number of indices in a bag.
    """

    size: int
    count: int
    width: int
    dtype: str = "float32"
    spread: str = "uniform"
    promised: bool = False
    bag: int = 1
    seed: int = 0

    def values(self, number: int, *shape: int) -> Array:
        """An operand. Its mean is not 0, so that a long sum does not cancel and its drift shows."""
        return data.between(16 * self.seed + number, shape, -0.5, 1, self.dtype)

    def indices(self, *shape: int) -> Array:
        seed = 16 * self.seed + 15
        return data.indices(seed, shape or (self.count,), self.size, self.spread, self.promised)

    def row_bytes(self, rows: int) -> int:
        return rows * self.width * jnp.dtype(self.dtype).itemsize

    def tolerance(self, deterministic: bool) -> float:
        """A result is rounded once. Atomics may also round at each term of the longest sum."""
        longest = {"same": 1, "zipf": 0.2}.get(self.spread, 2 / self.size)
        drift = 0 if deterministic else longest * self.count * 2**-24
        return max(float(jnp.finfo(self.dtype).eps), 1e-5) + drift

    def on_cpu(self) -> "Problem":
        """The problem with a 64th of the rows and of the indices."""
        size = max(self.size // 64, min(self.size, 256))
        return dataclasses.replace(self, size=size, count=self.count // 64)


@dataclasses.dataclass(frozen=True)
class Task:
    """A problem's operands and its solvers. Unlike a `Workload`'s, they take any such operands.

    Attributes:
        ours: ``ours(*operands, implementation=..., deterministic=...)``.
        jax_forms: plain JAX, which sums in float32 unless its name says otherwise.
        error: ``error(result, *operands)``, measured on a sample against NumPy in float64.
        exact: whether the result must have no error at all.
    """

    operands: tuple[Array, ...]
    ours: Callable[..., Any]
    jax_forms: Mapping[str, Callable[..., Any]]
    torch_forms: Mapping[str, TorchForm]
    error: Callable[..., float]
    traffic: int | None
    exact: bool = False


def gradient_of(function: Callable[..., Any], count: int = 1) -> Callable[..., Any]:
    """`backward`, for a function that may take keywords."""
    return lambda *args, **options: backward(lambda *xs: function(*xs, **options), count)(*args)


def in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    """The function on its first operand as float32, with the result rounded back."""
    return lambda x, *rest: function(x.astype(np.float32), *rest).astype(x.dtype)


def without_drift(
    p: Problem, function: Callable[..., Array], gradient: bool = False
) -> dict[str, Callable[..., Any]]:
    """For float32 on a CPU, the function on its first operand as float64, or its gradient."""

    def widened(x: Array, *rest: Array) -> Array:
        return function(x.astype(np.float64), *rest).astype(x.dtype)

    def form(*operands: Array) -> Any:
        with jax.enable_x64():
            return (gradient_of(widened) if gradient else widened)(*operands)

    return {WITHOUT_DRIFT: form} if on_cpu() and p.dtype == "float32" else {}


def sums(lines: np.ndarray, indices: Any, size: int) -> np.ndarray:
    """The oracle of a scatter-add: for each line of terms, the `size` sums at these indices."""
    indices = np.asarray(indices).astype(np.intp).ravel()
    return np.stack([np.bincount(indices, line.ravel(), size) for line in lines])
