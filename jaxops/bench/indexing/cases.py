"""The named cases of the indexing ops. The sizes are for an accelerator."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxops.bench.indexing import bags, lookups, messages, segments
from jaxops.bench.indexing.task import WITHOUT_DRIFT, Problem, Task
from jaxops.bench.workload import Cases, Workload, on_cpu

CASES: Cases = {}


def _workload(
    make: Callable[[Problem], Task],
    p: Problem,
    square: bool = False,
    shrinks: bool = True,
    deterministic: bool = True,
    wraps: bool = True,
    **fields: Any,
) -> Workload:
    """A CPU gets a 64th of the elements: an 8th of each side of a `square` problem.

    A problem that never `shrinks` has one size on every device. A case whose plain forms are
    those of another case `wraps` none of them.
    """
    if on_cpu() and square:
        p = dataclasses.replace(p, size=p.size // 8, count=p.count // 8, width=p.width // 8)
    elif on_cpu() and shrinks:
        p = p.on_cpu()
    task = make(p)
    return Workload(
        task.operands,
        lambda route, *xs: task.ours(*xs, implementation=route, deterministic=deterministic),
        task.jax_forms,
        task.torch_forms,
        lambda result: task.error(result, *task.operands),
        tolerance=0 if task.exact else p.tolerance(deterministic),
        traffic=task.traffic,
        wrapped=[name for name in task.jax_forms if wraps and name != WITHOUT_DRIFT],
        wrapped_tolerance=0 if task.exact else p.tolerance(deterministic=False),
        **fields,
    )


def _add(name: str, make: Callable[[Problem], Task], p: Problem, **options: Any) -> None:
    """Adds a case, or one for each dtype if the name has a place for it."""
    for dtype in ("float32", "bfloat16") if "{}" in name else (p.dtype,):
        problem = dataclasses.replace(p, dtype=dtype)
        CASES[name.format(dtype)] = functools.partial(_workload, make, problem, **options)


def _also_as_written(make: Callable[..., Task], **keywords: Any) -> Callable[[Problem], Task]:
    return lambda p: make(p, as_written=p.dtype != "float32", **keywords)


_ROWS = Problem(2**17, 2**17, 1024)
_SQUARE = Problem(8192, 8192, 8192)
for _kind, _make in ("forward", lookups.gather), ("gradient", lookups.gather_gradient):
    _add(f"gather/{_kind}/{{}}/uniform", _make, _ROWS)
    _add(f"gather/{_kind}/{{}}/zipf", _make, dataclasses.replace(_ROWS, spread="zipf"))
    _add(f"gather/{_kind}/narrow", _make, Problem(2**20, 2**20, 64))
    _add(f"gather/{_kind}/small-table", _make, Problem(256, 2**19, 128))
    _add(f"gather/{_kind}/last-axis", functools.partial(_make, axis=1), _SQUARE, square=True)
_add(
    "gather/gradient/one-index", lookups.gather_gradient, Problem(2**17, 2**17, 1024, spread="same")
)
_add(
    "gather/gradient/ten-times",
    lookups.gather_gradient,
    Problem(2**17, 10 * 2**17, 1024, "bfloat16", "zipf"),
)
for _spread in "uniform", "zipf":
    _shard = Problem(50304, 2**15, 768, "bfloat16", _spread)
    _add(f"gather/gradient/shard/{_spread}", lookups.shard_of_gradient, _shard)
_add("gather/alone/{}", lookups.gather, _ROWS, alone="gather", wraps=False)
_add("gather/inside/sum/{}", bags.by_gather, dataclasses.replace(_ROWS, bag=16))
_add("gather/inside/sum-gradient/{}", bags.by_gather_gradient, dataclasses.replace(_ROWS, bag=16))
_TABLES = Problem(2**14, 2**19, 256, bag=16)
_add("gather/vmap/forward/{}", lookups.mapped_gather, _TABLES)
_add("gather/vmap/gradient/{}", lookups.mapped_gather_gradient, _TABLES)

_BAGS = Problem(2**21, 2**21, 128, bag=32)
_add("bags/forward/{}", bags.forward, _BAGS)
_add("bags/gradient/{}", _also_as_written(bags.gradient), _BAGS)
_add("bags/offsets/{}", bags.with_offsets, _BAGS)
_add("bags/quantized", bags.quantized, _BAGS)

_UNSORTED = Problem(2**18, 2**22, 128)
_SORTED = dataclasses.replace(_UNSORTED, promised=True)
for _kind, _problem in ("sorted", _SORTED), ("unsorted", _UNSORTED):
    _add(f"messages/{_kind}/{{}}", messages.forward, _problem)
    _add(f"messages/gradient/{_kind}/{{}}", messages.gradient, _problem)

_add("segment_sum/sorted/{}", segments.segment_sum, _SORTED)
_add("segment_sum/unsorted/{}", segments.segment_sum, _UNSORTED)
_add("segment_sum/zipf/{}", segments.segment_sum, dataclasses.replace(_UNSORTED, spread="zipf"))
_add("segment_sum/scalars/few-rows", segments.segment_sum, Problem(256, 2**24, 1))
for _kind, _problem in (
    ("scalars/many-rows", Problem(2**20, 2**24, 1)),
    ("triples", Problem(2**18, 2**24, 3)),
):
    _add(f"segment_sum/{_kind}/fixed-order", segments.segment_sum, _problem, wraps=False)
    _add(f"segment_sum/{_kind}/any-order", segments.segment_sum, _problem, deterministic=False)
for _width in 128, 16:  # The graph has the size of ogbn-arxiv, with each edge in both directions.
    _graph = Problem(170_000, 2_300_000, _width, promised=True)
    _add(f"messages/large/width-{_width}", messages.forward, _graph, shrinks=False)
for _kind, _problem in (
    ("rows", Problem(100_000, 10**6, 128)),
    ("triples", Problem(100_000, 4 * 10**6, 3)),
    ("scalars", Problem(256, 4 * 10**6, 1)),
):
    _add(f"segment_sum/large/{_kind}", segments.segment_sum, _problem, shrinks=False)
_add("segment_max/sorted/{}", segments.segment_max, _SORTED)
_add("segment_softmax/sorted", segments.segment_softmax, dataclasses.replace(_SORTED, width=8))
_add("scatter_add/donated/{}", segments.scatter_add, Problem(2**21, 2**14, 128), donated=True)

# Each of 2**14 tokens goes to 8 experts, and each of the experts' rows comes back to one token.
_DISPATCH = Problem(2**14, 2**17, 4096, "bfloat16", "balanced")
_COMBINE = dataclasses.replace(_DISPATCH, size=2**17, bag=8)
_add("experts/dispatch-gradient", _also_as_written(lookups.gather_gradient), _DISPATCH)
_add("experts/combine", functools.partial(bags.forward, weighted=True), _COMBINE)
_add("experts/combine-gradient", _also_as_written(bags.gradient, weighted=True), _COMBINE)

_LOGITS = Problem(65536, 8, 8192, "bfloat16")
_add("cross_entropy/gradient", lookups.cross_entropy_gradient, _LOGITS, square=True)
_add("take_along_axis/forward", lookups.take_along_axis, _SQUARE, square=True)
_add("take_along_axis/gradient", lookups.take_along_axis_gradient, _SQUARE, square=True)
for _kind, _problem in (
    ("zipf", Problem(50304, 2**15, 768, "bfloat16", "zipf")),
    ("few-tokens", Problem(32000, 2**10, 512, "bfloat16", "zipf")),
):
    _add(f"embedding/gradient/{_kind}", lookups.gather_gradient, _problem)
