"""Tasks that reduce rows into a table: the segment ops and scatter_add."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.bench.data import few, host, relative_error
from jaxops.bench.indexing.task import Problem, Task, in_float32, sums, without_drift
from jaxops.bench.workload import TorchForm


def _operands(p: Problem) -> tuple[Array, Array]:
    return p.values(0, p.count, *([p.width] if p.width > 1 else [])), p.indices()


def _columns(x: Array) -> np.ndarray:
    return few(x) if x.ndim > 1 else host(x)[None]


def _maxima(lines: np.ndarray, ids: np.ndarray, size: int) -> np.ndarray:
    table = np.full((len(lines), size), -np.inf)
    for maxima, line in zip(table, lines):
        np.maximum.at(maxima, ids, line)
    return table


def _bound(function: Callable[..., Array], p: Problem) -> Callable[..., Array]:
    return functools.partial(function, num_segments=p.size, indices_are_sorted=p.promised)


def _plain(form: Callable[..., Array], p: Problem) -> dict[str, Callable[..., Array]]:
    """``form(data, ids, **keywords)`` in float32. XLA may be slower with the promise."""
    keywords = {"float32": False} | ({"float32, promised": True} if p.promised else {})
    return {
        name: in_float32(functools.partial(form, num_segments=p.size, indices_are_sorted=promised))
        for name, promised in keywords.items()
    }


def _torch_segments(p: Problem, reduction: str) -> dict[str, TorchForm]:
    """torch.segment_reduce, which needs sorted ids. Their offsets are found beforehand."""

    def form(torch: Any, x: Any, ids: Any) -> Callable[[], Any]:
        offsets = torch.searchsorted(ids.long(), torch.arange(p.size + 1, device=ids.device))
        return lambda: torch.segment_reduce(x, reduction, offsets=offsets, unsafe=True)

    return {"segment_reduce": form} if p.promised else {}


def _torch_maxima(p: Problem, torch: Any, x: Any, ids: Any) -> Callable[[], Any]:
    places = ids.long()[:, None].expand_as(x)
    return lambda: x.new_full((p.size, p.width), -np.inf).scatter_reduce_(0, places, x, "amax")


def segment_sum(p: Problem) -> Task:
    def index_add(torch: Any, x: Any, ids: Any) -> Callable[[], Any]:
        return lambda: x.new_zeros((p.size, *x.shape[1:])).index_add_(0, ids, x)

    return Task(
        _operands(p),
        _bound(jaxops.segment_sum, p),
        _plain(jax.ops.segment_sum, p) | without_drift(p, _bound(jax.ops.segment_sum, p)),
        {"index_add_": index_add} | _torch_segments(p, "sum"),
        lambda y, x, ids: relative_error(_columns(y), sums(_columns(x), ids, p.size)),
        traffic=p.row_bytes(p.count + p.size) + 4 * p.count,
    )


def segment_max(p: Problem) -> Task:
    def error(y: Array, x: Array, ids: Array) -> float:
        expected = _maxima(_columns(x), np.asarray(ids), p.size)
        return relative_error(*(np.maximum(table, -2) for table in (_columns(y), expected)))

    forms = _plain(jax.ops.segment_max, p)
    # A GPU retries a 16-bit atomic until it wins, which under contention can take seconds.
    if p.dtype != "float32" and p.spread in ("uniform", "sorted") and p.count <= 256 * p.size:
        forms["as written"] = _bound(jax.ops.segment_max, p)
    return Task(
        _operands(p),
        _bound(jaxops.segment_max, p),
        forms,
        {"scatter_reduce_": functools.partial(_torch_maxima, p)} | _torch_segments(p, "max"),
        error,
        traffic=p.row_bytes(p.count + p.size) + 4 * p.count,
        exact=True,
    )


def segment_softmax(p: Problem) -> Task:
    def plain(x: Array, ids: Array, **keywords: Any) -> Array:
        terms = jnp.exp(x - jax.ops.segment_max(x, ids, **keywords)[ids])
        return terms / jax.ops.segment_sum(terms, ids, **keywords)[ids]

    def in_torch(torch: Any, x: Any, ids: Any) -> Callable[[], Any]:
        maxima = _torch_maxima(p, torch, x, ids)

        def call() -> Any:
            terms = (x - maxima().index_select(0, ids)).exp_()
            totals = x.new_zeros((p.size, p.width)).index_add_(0, ids, terms)
            return terms.div_(totals.index_select(0, ids))

        return call

    def error(y: Array, x: Array, ids: Array) -> float:
        terms = np.exp(_columns(x))
        return relative_error(_columns(y), terms / sums(terms, ids, p.size)[:, np.asarray(ids)])

    return Task(
        _operands(p),
        _bound(jaxops.segment_softmax, p),
        _plain(plain, p) | without_drift(p, _bound(plain, p)),
        {"scatter_reduce_, index_add_": in_torch},
        error,
        traffic=p.row_bytes(2 * p.count),
    )


def scatter_add(p: Problem) -> Task:
    """Plain JAX adds in the table's own dtype here, as a float32 copy of it would cost far more."""

    def index_add(torch: Any, x: Any, indices: Any, updates: Any) -> Callable[[], Any]:
        return functools.partial(x.clone().index_add_, 0, indices, updates)

    def error(y: Array, x: Array, indices: Array, updates: Array) -> float:
        return relative_error(few(y), few(x) + sums(few(updates), indices, p.size))

    return Task(
        (p.values(0, p.size, p.width), p.indices(), p.values(1, p.count, p.width)),
        jaxops.scatter_add,
        {"as written": lambda x, indices, updates: x.at[indices].add(updates)},
        {"index_add_": index_add},
        error,
        traffic=p.row_bytes(3 * p.count),
    )
