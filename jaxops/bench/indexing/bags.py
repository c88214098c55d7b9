"""Tasks that sum bags of rows: embedding bags, and the step that combines experts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.bench import data
from jaxops.bench.data import few, host, relative_error
from jaxops.bench.indexing.task import Problem, Task, gradient_of, in_float32, sums
from jaxops.bench.timing import run
from jaxops.bench.workload import torch_backward, torch_forward


def _weighted(rows: Any, weights: Any, dtype: Any) -> Any:
    """The rows in `dtype`, times their weights if the sequence `weights` has any."""
    return (
        rows.astype(dtype) * weights[0][..., None].astype(dtype) if weights else rows.astype(dtype)
    )


def _as_written(x: Array, bags: Array, *weights: Array) -> Array:
    return _weighted(x[bags], weights, x.dtype).sum(1)


def _summed(x: Array, bags: Array, *weights: Array) -> Array:
    return _weighted(x[bags], weights, np.float32).sum(1).astype(x.dtype)


def _taken(x: Array, bags: Array, *weights: Array) -> Array:
    return _weighted(jnp.take(x, bags, 0), weights, np.float32).sum(1).astype(x.dtype)


def _unrolled(x: Array, bags: Array, *weights: Array) -> Array:
    terms = [
        _weighted(x[bags[:, k]], [w[:, k] for w in weights], np.float32)
        for k in range(bags.shape[1])
    ]
    return sum(terms[1:], terms[0]).astype(x.dtype)


def _embedding_bag(torch: Any, x: Any, bags: Any, weights: Any = None) -> Any:
    return torch.nn.functional.embedding_bag(bags, x, mode="sum", per_sample_weights=weights)


def _ours(x: Array, bags: Array, weights: Array | None = None, **options: Any) -> Array:
    return jaxops.gather_reduce(x, bags, weights=weights, **options)


def _error(y: Array, x: Array, bags: Array, *weights: Array) -> float:
    terms = few(x)[:, np.asarray(bags)] * (host(weights[0]) if weights else 1)
    return relative_error(few(y), terms.sum(-1))


def forward(p: Problem, weighted: bool = False) -> Task:
    shape = p.count // p.bag, p.bag
    weights = [p.values(1, *shape)] if weighted else []
    return Task(
        (p.values(0, p.size, p.width), p.indices(*shape), *weights),
        _ours,
        {"index, sum": _summed, "take, sum": _taken}
        | ({"unrolled": _unrolled} if weighted else {}),
        {"embedding_bag": torch_forward(_embedding_bag)},
        _error,
        traffic=p.row_bytes(p.count + shape[0]),
    )


def gradient(p: Problem, weighted: bool = False, as_written: bool = False) -> Task:
    """The gradient in the table. `as_written` adds the form that sums in 16 bits."""

    def error(grads: Any, x: Array, bags: Array, *rest: Array) -> float:
        terms = few(rest[-1])[..., None] * (host(rest[0]) if weighted else np.ones(p.bag))
        return relative_error(few(grads[0]), sums(terms, bags, p.size))

    return Task(
        (*forward(p, weighted).operands, p.values(2, p.count // p.bag, p.width)),
        gradient_of(_ours),
        {"float32 scatter-add": gradient_of(in_float32(_summed))}
        | ({"as written": gradient_of(_as_written)} if as_written else {}),
        {"embedding_bag": torch_backward(_embedding_bag, 1)},
        error,
        traffic=p.row_bytes(p.size + p.count // p.bag),
    )


def _gather_then_sum(x: Array, bags: Array, **options: Any) -> Array:
    return jaxops.gather(x, bags, **options).sum(1)


def by_gather(p: Problem) -> Task:
    """Bags as ``gather(x, bags).sum(1)``."""
    return dataclasses.replace(forward(p), ours=_gather_then_sum)


def by_gather_gradient(p: Problem) -> Task:
    return dataclasses.replace(gradient(p), ours=gradient_of(_gather_then_sum))


def with_offsets(p: Problem) -> Task:
    """Bags of random lengths, whose mean is `bag`."""
    groups = p.count // p.bag
    cuts = np.sort(np.random.default_rng(p.seed).integers(0, p.count, groups - 1))
    offsets = jax.device_put(np.concatenate([[0], cuts, [p.count]]).astype(np.int32))

    def plain(find_ids: Callable[[Array], Array]) -> Callable[..., Array]:
        def form(x: Array, indices: Array, offsets: Array) -> Array:
            rows = x[indices].astype(np.float32)
            return jax.ops.segment_sum(rows, find_ids(offsets), groups, True).astype(x.dtype)

        return form

    def marked(offsets: Array) -> Array:
        return jnp.zeros(p.count, np.int32).at[offsets[1:]].add(1, mode="drop").cumsum()

    def searched(offsets: Array) -> Array:
        return jnp.searchsorted(offsets[1:], jnp.arange(p.count), "right", method="scan_unrolled")

    def in_torch(torch: Any, x: Any, indices: Any, offsets: Any) -> Any:
        bag = torch.nn.functional.embedding_bag
        return bag(indices, x, offsets, mode="sum", include_last_offset=True)

    def error(y: Array, x: Array, indices: Array, offsets: Array) -> float:
        ids = np.repeat(np.arange(groups), np.diff(np.asarray(offsets)))
        return relative_error(few(y), sums(few(x)[:, np.asarray(indices)], ids, groups))

    return Task(
        (p.values(0, p.size, p.width), p.indices(), offsets),
        lambda x, i, offsets, **options: jaxops.gather_reduce(x, i, offsets=offsets, **options),
        {"cumsum, segment_sum": plain(marked), "searchsorted, segment_sum": plain(searched)},
        {"embedding_bag": torch_forward(in_torch)},
        error,
        traffic=p.row_bytes(p.count + groups),
    )


def quantized(p: Problem) -> Task:
    """Bags from an int8 table with a scale for each row."""

    def ours(values: Array, scale: Array, bags: Array, **options: Any) -> Array:
        return jaxops.gather_reduce(jaxops.Quantized(values, scale, 0), bags, **options)

    def error(y: Array, values: Array, scale: Array, bags: Array) -> float:
        return relative_error(few(y), (few(values) * few(scale))[:, np.asarray(bags)].sum(-1))

    values = run(jnp.asarray, data.uniform(0, (p.size, p.width), 127), dtype=np.int8)
    return Task(
        (values, data.between(1, (p.size, 1), 0.5, 2), p.indices(p.count // p.bag, p.bag)),
        ours,
        {"index, scale, sum": lambda values, scale, bags: (values[bags] * scale[bags]).sum(1)},
        {},
        error,
        traffic=p.count * (p.width + 4) + p.row_bytes(p.count // p.bag),
    )
