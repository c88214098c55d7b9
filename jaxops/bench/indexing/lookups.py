"""Tasks that read a table: gather, take_along_axis, and their gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.bench.data import few, relative_error
from jaxops.bench.indexing.task import Problem, Task, gradient_of, in_float32, sums, without_drift
from jaxops.bench.workload import torch_backward, torch_forward


def _shape(p: Problem, rows: int, axis: int) -> tuple[int, int]:
    return (p.width, rows) if axis else (rows, p.width)


def gather(p: Problem, axis: int = 0) -> Task:
    """Rows of a table, or its columns if `axis` is 1."""
    return Task(
        (p.values(0, *_shape(p, p.size, axis)), p.indices()),
        functools.partial(jaxops.gather, axis=axis),
        {"take": functools.partial(jnp.take, axis=axis)},
        {"index_select": torch_forward(lambda torch, x, i: x.index_select(axis, i))},
        lambda y, x, i: relative_error(few(y, 1 - axis), few(x, 1 - axis)[:, np.asarray(i)]),
        traffic=p.row_bytes(2 * p.count),
        exact=True,
    )


def gather_gradient(p: Problem, axis: int = 0, as_written: bool = False) -> Task:
    """`as_written` adds the form that sums in 16 bits, which is very slow for skewed indices."""

    def embedding(torch: Any, x: Any, indices: Any) -> Any:
        return torch.nn.functional.embedding(indices, x)

    def error(grads: Any, x: Array, indices: Array, ct: Array) -> float:
        return relative_error(few(grads[0], 1 - axis), sums(few(ct, 1 - axis), indices, p.size))

    forward = gather(p, axis)
    take = forward.jax_forms["take"]
    return Task(
        (*forward.operands, p.values(1, *_shape(p, p.count, axis))),
        gradient_of(forward.ours),
        {"float32 scatter-add": gradient_of(in_float32(take))}
        | without_drift(p, take, gradient=True)
        | ({"as written": gradient_of(take)} if as_written else {}),
        {"index_select": torch_backward(lambda torch, x, i: x.index_select(axis, i), 1)}
        | ({} if axis else {"embedding": torch_backward(embedding, 1)}),
        error,
        traffic=p.row_bytes(p.size + p.count),
    )


def shard_of_gradient(p: Problem) -> Task:
    """What each device computes for gather's gradient, before the sum across devices in float32."""

    def ours(indices: Array, ct: Array, **options: Any) -> Array:
        layout = {"axis": 0, "batch_dims": 0, "size": p.size, "out_sharding": None}
        wide = np.dtype(np.float32)
        return jaxops.scatter_add_p.bind(ct, indices, mode="fill", dtype=wide, **layout, **options)

    return Task(
        (p.indices(), p.values(1, p.count, p.width)),
        ours,
        {"float32 scatter-add": lambda i, ct: jax.ops.segment_sum(ct.astype("f4"), i, p.size)},
        {},
        lambda table, i, ct: relative_error(few(table), sums(few(ct), i, p.size)),
        traffic=p.row_bytes(p.count) + 4 * p.size * p.width,
    )


def _mapped(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, i, **options: jax.vmap(functools.partial(function, **options))(x, i)


def _line_sums(grads: Any, x: Array, indices: Array, ct: Array) -> float:
    """The error of a gradient in tables that each have their own indices."""
    if x.ndim == 3:
        actual, terms, places = few(grads[0]), few(ct), np.asarray(indices)
    else:
        actual, terms, places = few(grads[0], 0)[None], few(ct, 0)[None], few(indices, 0)
    expected = [sums(terms[:, k], own, x.shape[1]) for k, own in enumerate(places)]
    return relative_error(actual, np.stack(expected, 1))


def mapped_gather(p: Problem) -> Task:
    """`vmap(gather)` over `bag` tables, which share out the indices."""

    def error(y: Array, x: Array, indices: Array) -> float:
        return relative_error(few(y), np.take_along_axis(few(x), np.asarray(indices)[None], 2))

    return Task(
        (p.values(0, p.bag, p.size, p.width), p.indices(p.bag, p.count // p.bag)),
        _mapped(jaxops.gather),
        {"take": _mapped(functools.partial(jnp.take, axis=0))},
        {},
        error,
        traffic=p.row_bytes(2 * p.count),
        exact=True,
    )


def mapped_gather_gradient(p: Problem) -> Task:
    forward = mapped_gather(p)
    return Task(
        (*forward.operands, p.values(1, p.bag, p.count // p.bag, p.width)),
        gradient_of(forward.ours),
        {"float32 scatter-add": gradient_of(in_float32(forward.jax_forms["take"]))},
        {},
        _line_sums,
        traffic=p.row_bytes(p.bag * p.size + p.count),
    )


def _take_along(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, -1)


def take_along_axis(p: Problem) -> Task:
    """`width` lines of `size` elements, each with its own `count` indices."""

    def in_torch(torch: Any, x: Any, indices: Any) -> Callable[[], Any]:
        return functools.partial(torch.gather, x, 1, indices.long())

    def error(y: Array, x: Array, indices: Array) -> float:
        places = few(indices, 0).astype(np.intp)
        return relative_error(few(y, 0), np.take_along_axis(few(x, 0), places, 1))

    return Task(
        (p.values(0, p.width, p.size), p.indices(p.width, p.count)),
        jaxops.take_along_axis,
        {"take_along_axis": _take_along},
        {"gather": in_torch},
        error,
        traffic=p.row_bytes(min(p.size, p.count) + p.count) + 4 * p.width * p.count,
        exact=True,
    )


def take_along_axis_gradient(p: Problem) -> Task:
    def in_torch(torch: Any, x: Any, indices: Any, ct: Any) -> Callable[[], Any]:
        places = indices.long()
        return lambda: torch.zeros_like(x).scatter_add_(1, places, ct)

    return Task(
        (*take_along_axis(p).operands, p.values(1, p.width, p.count)),
        gradient_of(jaxops.take_along_axis),
        {"float32 scatter-add": gradient_of(in_float32(_take_along))}
        | without_drift(p, _take_along, gradient=True),
        {"scatter_add_": in_torch},
        _line_sums,
        traffic=p.row_bytes(p.size + p.count) + 4 * p.width * p.count,
    )


def cross_entropy_gradient(p: Problem) -> Task:
    """The gradient of the summed loss of `width` examples with `size` classes."""

    def gradient(pick: Callable[..., Array]) -> Callable[..., Array]:
        def loss(logits: Array, labels: Array, **options: Any) -> Array:
            chosen = pick(logits, labels[:, None], **options).astype(np.float32)
            return jax.nn.logsumexp(logits.astype(np.float32), -1).sum() - chosen.sum()

        return jax.grad(loss)

    def compare(logits: Array, labels: Array) -> Array:
        return jnp.where(labels == jnp.arange(p.size), logits, 0).sum(-1)

    def in_torch(torch: Any, logits: Any, labels: Any) -> Callable[[], Any]:
        leaf, classes = logits.detach().requires_grad_(), labels.long()
        loss = functools.partial(torch.nn.functional.cross_entropy, reduction="sum")
        return lambda: torch.autograd.grad(loss(leaf, classes), leaf)

    def error(grad: Array, logits: Array, labels: Array) -> float:
        terms = np.exp(few(logits, 0))
        expected = terms / terms.sum(-1, keepdims=True)
        expected -= few(labels, 0)[:, None] == np.arange(p.size)
        return float(np.max(np.abs(few(grad, 0) / expected - 1)))

    return Task(
        (p.values(0, p.width, p.size), p.indices(p.width)),
        gradient(jaxops.take_along_axis),
        {"take_along_axis": gradient(_take_along), "comparison": gradient(compare)},
        {"cross_entropy": in_torch},
        error,
        traffic=p.row_bytes(2 * p.size),
    )
