"""Message passing: each edge of a graph adds its sender's row, weighted, to its receiver's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxops
from jaxops.bench import data
from jaxops.bench.data import few, host, picked, relative_error
from jaxops.bench.indexing.task import Problem, Task, gradient_of, in_float32, sums
from jaxops.bench.workload import on_cpu, torch_backward, torch_forward


def _plain(x: Array, weights: Array, senders: Array, receivers: Array, *, promised: bool) -> Array:
    terms = x[senders].astype(np.float32) * weights[:, None].astype(np.float32)
    return jax.ops.segment_sum(terms, receivers, len(x), promised).astype(x.dtype)


def _index_add(torch: Any, x: Any, weights: Any, senders: Any, receivers: Any) -> Any:
    terms = x.index_select(0, senders) * weights[:, None]
    return torch.zeros_like(x).index_add_(0, receivers, terms)


def _offsets(torch: Any, x: Any, receivers: Any) -> Any:
    nodes = torch.arange(len(x) + 1, dtype=receivers.dtype, device=x.device)
    return torch.searchsorted(receivers, nodes, out_int32=True)


def _csr(torch: Any, x: Any, weights: Any, senders: Any, receivers: Any) -> Callable[[], Any]:
    """The matrix is built beforehand."""
    offsets, shape = _offsets(torch, x, receivers), (len(x), len(x))
    matrix = torch.sparse_csr_tensor(offsets, senders, weights, shape, check_invariants=False)
    return lambda: matrix @ x


def _bags(torch: Any, x: Any, weights: Any, senders: Any, receivers: Any) -> Callable[[], Any]:
    """The offsets are found beforehand."""
    starts, bag = _offsets(torch, x, receivers)[:-1], torch.nn.functional.embedding_bag
    return functools.partial(bag, senders, x, starts, mode="sum", per_sample_weights=weights)


def forward(p: Problem) -> Task:
    """The spread and the promise are about the receivers. The senders are uniform."""

    def ours(x: Array, weights: Array, senders: Array, receivers: Array, **options: Any) -> Array:
        return jaxops.gather_reduce(
            x,
            senders,
            weights=weights,
            segment_ids=receivers,
            num_segments=p.size,
            segments_are_sorted=p.promised,
            **options,
        )

    def error(y: Array, x: Array, weights: Array, senders: Array, receivers: Array) -> float:
        terms = few(x)[:, np.asarray(senders)] * host(weights)
        return relative_error(few(y), sums(terms, receivers, p.size))

    jax_forms = {"segment_sum": functools.partial(_plain, promised=False)}
    torch_forms = {"index_add_": torch_forward(_index_add)}
    if p.promised:
        jax_forms["segment_sum, promised"] = functools.partial(_plain, promised=True)
        torch_forms["embedding_bag"] = _bags
        if p.dtype == "float32" or not on_cpu():  # A CPU has no sparse product in 16 bits.
            torch_forms["CSR product"] = _csr
    senders = data.indices(16 * p.seed + 14, (p.count,), p.size, "uniform")
    return Task(
        (p.values(0, p.size, p.width), p.values(1, p.count), senders, p.indices()),
        ours,
        jax_forms,
        torch_forms,
        error,
        traffic=None,
    )


def gradient(p: Problem) -> Task:
    """The gradient in the rows and in the weights."""

    def error(grads: Any, x: Array, weights: Array, *rest: Array) -> float:
        senders, receivers, ct = np.asarray(rest[0]), np.asarray(rest[1]), rest[2]
        in_rows = sums(few(ct)[:, receivers] * host(weights), senders, p.size)
        edges = np.linspace(0, p.count - 1, 64).astype(int)
        in_weights = (picked(x, senders[edges]) * picked(ct, receivers[edges])).sum(-1)
        errors = [
            relative_error(few(grads[0]), in_rows),
            relative_error(picked(grads[1], edges), in_weights),
        ]
        return float(np.max(errors))

    task = forward(p)
    return Task(
        (*task.operands, p.values(2, p.size, p.width)),
        gradient_of(task.ours, 2),
        {"segment_sum": gradient_of(in_float32(task.jax_forms["segment_sum"]), 2)},
        {"index_add_": torch_backward(_index_add, 2)},
        error,
        traffic=None,
    )
