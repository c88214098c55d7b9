"""gather and its gradient."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.bench.workload import (
    Cases,
    Workload,
    backward,
    host,
    on_cpu,
    relative_error,
    torch_backward,
    torch_forward,
    uniform,
)


@dataclasses.dataclass(frozen=True)
class _Problem:
    """`count` indices into `size` rows of `width`, or into as many columns if `axis` is 1."""

    size: int
    count: int
    width: int
    dtype: str = "float32"
    spread: str = "uniform"
    axis: int = 0

    def draw(self) -> tuple[Any, Any, tuple[int, ...]]:
        """The table, the indices and the result's shape. A CPU gets a 64th of the elements."""
        size, count, width = self.size, self.count, self.width
        if on_cpu() and self.axis:
            size, count, width = size // 8, count // 8, width // 8
        elif on_cpu():
            size, count = max(size // 64, 256), count // 64
        rng = np.random.default_rng(0)
        indices = {
            "uniform": lambda: rng.integers(0, size, count),
            "zipf": lambda: (rng.zipf(1.2, count) - 1) % size,
            "same": lambda: np.full(count, size // 2),
        }[self.spread]()
        order = -1 if self.axis else 1
        table = uniform(0, (size, width)[::order], 1, self.dtype)
        return table, jnp.asarray(indices, np.int32), (count, width)[::order]

    def ours(self, implementation: Any, x: Any, indices: Any) -> Any:
        return jaxops.gather(x, indices, self.axis, implementation=implementation)

    def take(self, x: Any, indices: Any) -> Any:
        return jnp.take(x, indices, self.axis)

    def index_select(self, torch: Any, x: Any, indices: Any) -> Any:
        return torch.index_select(x, self.axis, indices)

    def edges(self, x: Any) -> np.ndarray:
        """The first and last two elements of every row."""
        return host(jnp.take(x, np.array([0, 1, -2, -1]), 1 - self.axis)).swapaxes(0, self.axis)


def _forward(problem: _Problem) -> Workload:
    x, indices, _ = problem.draw()
    return Workload(
        (x, indices),
        problem.ours,
        {"take": problem.take},
        {"index_select": torch_forward(problem.index_select)},
        lambda y: relative_error(problem.edges(y), problem.edges(x)[np.asarray(indices)]),
        tolerance=0,
        traffic=2 * x.nbytes // x.shape[problem.axis] * indices.size,
    )


def _gradient(problem: _Problem) -> Workload:
    x, indices, shape = problem.draw()
    ct = uniform(1, shape, 1, problem.dtype)
    expected = np.zeros_like(problem.edges(x))
    np.add.at(expected, np.asarray(indices), problem.edges(ct))

    def embedding(torch: Any, x: Any, indices: Any) -> Any:
        return torch.nn.functional.embedding(indices, x)

    # The gradient of take in a half is far off, and slow beyond use for skewed indices. This is
    # the same program for float32.
    in_float32 = backward(lambda x, i: problem.take(x.astype(np.float32), i).astype(x.dtype), 1)
    peer = ("index_select", problem.index_select) if problem.axis else ("embedding", embedding)
    return Workload(
        (x, indices, ct),
        lambda route, *operands: backward(functools.partial(problem.ours, route), 1)(*operands),
        {"float32 scatter-add": in_float32},
        {peer[0]: torch_backward(peer[1], 1)},
        lambda grads: relative_error(problem.edges(grads[0]), expected),
        tolerance=max(float(jnp.finfo(problem.dtype).eps), 1e-5),
        traffic=x.nbytes + ct.nbytes,
    )


def _under_sum(dtype: str) -> Workload:
    """Bags of 16 rows. XLA fuses its gather into the sum, and a kernel cannot."""
    problem = _Problem(2**17, 2**17, 1024, dtype)
    x, indices, _ = problem.draw()
    bags = indices.reshape(-1, 16)
    return Workload(
        (x, bags),
        lambda route, x, bags: problem.ours(route, x, bags).sum(1),
        {"take": lambda x, bags: problem.take(x, bags).sum(1)},
        {},
        lambda y: relative_error(problem.edges(y), problem.edges(x)[np.asarray(bags)].sum(1)),
        tolerance=4 * float(jnp.finfo(dtype).eps),
        traffic=None,
    )


_ROWS = {
    f"{dtype}/{spread}": _Problem(2**17, 2**17, 1024, dtype, spread)
    for dtype in ("float32", "bfloat16")
    for spread in ("uniform", "zipf")
}
_SHAPES = {
    "narrow": _Problem(2**20, 2**20, 64),
    "small-table": _Problem(256, 2**19, 128),
    "last-axis": _Problem(8192, 8192, 8192, axis=1),
}
_GRADIENTS = {
    "one-index": _Problem(2**17, 2**17, 1024, spread="same"),
    "ten-times": _Problem(2**17, 10 * 2**17, 1024, "bfloat16", "zipf"),
}

CASES: Cases = {
    **{f"gather/forward/{k}": functools.partial(_forward, p) for k, p in (_ROWS | _SHAPES).items()},
    **{f"gather/inside/sum/{k}": functools.partial(_under_sum, k) for k in ("float32", "bfloat16")},
    **{
        f"gather/gradient/{name}": functools.partial(_gradient, problem)
        for name, problem in (_ROWS | _SHAPES | _GRADIENTS).items()
    },
}
