"""The choice of a method for a sum, with every threshold that it rests on.

The choice depends on shapes and on the target, and never on the number of cores. The figures for a
GPU are from an H100 or an H200.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jaxops._core.target import Target
from jaxops._kernels.cpu import partial_tables, reduce_runs
from jaxops._kernels.cpu.sort import Sort
from jaxops._kernels.gpu.passes import Atomics
from jaxops._math import fixed_point
from jaxops._math.dtypes import working_dtype
from jaxops._math.indexing import Resolver
from jaxops._sums import costs, in_lax, products
from jaxops._sums.in_steps import Blocks, ComplexWeights, Gathered, SoftmaxInSteps
from jaxops._sums.on_cpu import CpuBuckets, CpuRuns, CpuTables
from jaxops._sums.on_gpu import BucketSums, GpuRuns, IntegerExtremes, IntegerSums
from jaxops._sums.on_tpu import TpuRuns
from jaxops._sums.problem import Method, Problem
from jaxops._sums.products import DOT


def choose(problem: Problem, target: Target, implementation: str) -> Method:
    """The method for an `implementation`, which must be "xla" if no kernel can take the sum."""
    if 0 in (*problem.edges, *problem.row, problem.resolve.size, *(problem.source or ())):
        return products.NoProducts() if problem.reduction == DOT else in_lax.Empty()
    problem = _with_an_order(problem, target)
    if implementation == "auto":
        wins = {"cpu": _cpu_wins, "cuda": _gpu_wins}.get(target.platform)
        kernel = "llvm" if target.platform == "cpu" else "pallas"
        implementation = kernel if wins and wins(problem, target) else "xla"
    if implementation == "xla":
        return _in_lax(problem, target)
    if problem.weights is not None and problem.weights.kind == "c":
        real = dataclasses.replace(problem, weights=np.finfo(problem.weights).dtype)
        return ComplexWeights(choose(real, target, implementation))
    if implementation == "llvm":
        return _on_cpu(problem)
    return TpuRuns() if target.platform == "tpu" else _on_gpu(problem, target)


def splits_well(problem: Problem, target: Target) -> bool:
    """Whether the method in lax ops is plain JAX's scatter, which the compiler shards well."""
    _, _, size, count, _ = problem.extents
    is_free = _uses_atomics(target) and not _with_an_order(problem, target).deterministic
    if problem.source is None:
        return is_free or problem.unique or 1 in (count, size) or not _is_inexact(problem)
    blocks = _blocks(problem, target)
    return is_free and blocks.columns == blocks.width


def _with_an_order(problem: Problem, target: Target) -> Problem:
    """Decides between a fixed order and XLA's atomics, for a sum that may take either.

    In real programs, padding and high-degree nodes cause contention among atomics, and many sums
    share one sort. So the order is fixed, unless the sum is small or has narrow rows with few terms
    each. Narrow rows with many terms each need no sort, so they get a fixed order at any size. On a
    platform whose scatter uses no atomics, a fixed order costs nothing.
    """
    if problem.deterministic is not None:
        return problem
    batch, _, size, count, width = problem.extents
    is_fixed = not _uses_atomics(target)
    if target.platform == "cuda" and problem.extents.is_static and not target.obstacle:
        is_large = batch * count >= 2**17 or problem.elements >= 2**23
        is_contended = width <= _NARROW and count >= max(32 * size, 1024)
        is_fixed = is_contended or (is_large and (width > _NARROW or count >= 2 * size))
    return dataclasses.replace(problem, deterministic=is_fixed)


def _is_inexact(problem: Problem) -> bool:
    return jnp.issubdtype(problem.dtype, jnp.inexact)


def _uses_atomics(target: Target) -> bool:
    """Whether XLA's scatter adds in an order that varies."""
    return target.platform not in ("cpu", "tpu")


def _table_elements(problem: Problem) -> Any:
    """The size of the largest table whose rows are gathered."""
    return max(math.prod(x or [0]) for x in (problem.source, problem.other)) * problem.extents.width


# In lax ops.

_NARROW = 4
"""Up to this many elements in a row, two passes of integer atomics are faster than a sort."""
_NARROW_IN_FLOAT64 = 16
"""Up to this width, a scatter in float64 on a CPU is faster than one into partial sums."""
_BLOCK_ELEMENTS = 2**22
"""A block has as many columns as give this many elements over all the edges, or twice as many on a
GPU, where each step of a loop costs more."""
_GPU_UNBLOCKED_ELEMENTS = 2**26
"""On a GPU, XLA rarely stores the gathered rows. So there is no loop over blocks up to this many
gathered elements, or up to half of the table."""
_FEWEST_COLUMNS = 16
"""A block has at least this many columns, which in float32 fill a cache line. A CPU stores every
block, so there it may have a quarter of them."""


def _blocks(problem: Problem, target: Target) -> Blocks:
    heads, width = (
        math.prod(x) for x in np.split(np.array(problem.row, object), [problem.head_dims])
    )
    edges, on_gpu = math.prod(problem.edges), _uses_atomics(target)
    is_static = not export.is_symbolic_dim(problem.elements * math.prod(problem.source or ()))
    # A GPU always computes the terms of atomics as it goes.
    is_scatter = problem.reduction != DOT and problem.resolve.size != 1
    if on_gpu and is_scatter and not problem.deterministic:
        return Blocks(heads, width, width)
    if on_gpu and is_static:
        source = math.prod(problem.source or ()) * problem.extents.width
        if problem.elements <= max(_GPU_UNBLOCKED_ELEMENTS, source // 2):
            return Blocks(heads, width, width)
    columns = _FEWEST_COLUMNS // (4 if target.platform == "cpu" else 1)
    if export.is_symbolic_dim(heads):
        return Blocks(heads, width, jax.core.min_dim(width, columns))
    if not export.is_symbolic_dim(edges):
        columns = max(_BLOCK_ELEMENTS * (1 + on_gpu) // edges, columns)
    if target.partitioned and heads == 1 and not export.is_symbolic_dim(width) and columns < width:
        heads = math.gcd(width, _FEWEST_COLUMNS)
        width //= heads
    return Blocks(
        heads, width, jax.core.min_dim(width, 2 ** (-(-columns // heads) - 1).bit_length())
    )


def _partial_terms(dtype: np.dtype) -> int:
    """How many terms a partial sum in float32 takes. Twice as many need no partial sums.

    A running float32 sum of 63 equal terms is off by about 6e-7, and one of 2047 by about 2e-5.
    """
    return 32 if working_dtype(dtype) == dtype else 1024


def _is_sparse(problem: Problem, target: Target) -> bool:
    """Whether a table in the working dtype would cost far more than the updates and their sort.

    Sorting an index takes about as long as passing over 256 elements.
    """
    _, outer, size, count, width = problem.extents
    if not problem.extents.is_static or target.partitioned:
        return False
    if _uses_atomics(target) and problem.extents.table_elements <= 2**20:
        return False  # A GPU passes over such a table faster than it launches a sort.
    return size >= 4 * count and size * outer * width >= 256 * count


def _scatter(problem: Problem, target: Target, **fields: Any) -> in_lax.Scatter:
    _, _, size, count, _ = problem.extents
    # Dropped indices may break the promise of order. That is safe only on a GPU, which uses the
    # hint just to add up neighbours first. For complex numbers, its compiler crashes on the hint.
    is_sorted = (
        problem.grouped and target.platform in ("cuda", "rocm") and problem.dtype.kind != "c"
    )
    # To suit a neighbouring op, XLA may store the table by columns. Its atomics then take four
    # times as long.
    is_local = target.platform == "cuda" and not (target.obstacle or target.partitioned)
    by_rows = is_local and bool(problem.row) and count >= 4 * size
    is_unique = problem.unique or count == 1
    # A CPU would make a pass over indices that are their own rows, only to change those it drops.
    as_given = target.platform == "cpu" and problem.resolve == Resolver(size)
    return in_lax.Scatter(
        as_given=as_given, is_sorted=is_sorted, is_unique=is_unique, by_rows=by_rows, **fields
    )


def _extreme_in_lax(problem: Problem, target: Target) -> Method:
    # Among floats, the order of atomics could decide the sign of a zero, or which NaN survives. A
    # collective may not pass a NaN on, and neither may a CPU's reduction.
    is_float, on_gpu = jnp.issubdtype(problem.dtype, jnp.floating), _uses_atomics(target)
    if problem.resolve.size == 1:
        return in_lax.OneRow(is_float and (target.partitioned or target.platform == "cpu"))
    if is_float and (target.partitioned or (on_gpu and problem.deterministic)):
        return _scatter(problem, target, as_keys=True)
    # A GPU has no atomic maximum of 16-bit floats, and imitating one is many times slower.
    return _scatter(problem, target, accumulator=working_dtype(problem.dtype) if on_gpu else None)


def _careful_sum(problem: Problem, target: Target) -> in_lax.InLax:
    """A sum in float32 or wider, in a fixed order and without drift if the caller needs that."""
    extents, working = problem.extents, working_dtype(problem.dtype)
    row = extents.outer * extents.width if extents.is_static else np.inf
    is_float32, terms = jnp.finfo(working).bits == 32, _partial_terms(problem.dtype)
    if _uses_atomics(target):
        if not problem.deterministic:
            return _scatter(problem, target, accumulator=working)
        # The compiler would split a sort by gathering all the updates on each device.
        suits = (row <= _NARROW or target.partitioned) and target.x64 and is_float32
        if suits and extents.count <= fixed_point.MOST_TERMS:
            return in_lax.FixedPoint()
        return in_lax.SortedSums()
    if not is_float32 or (extents.is_static and extents.count < 2 * terms):
        return in_lax.Scatter(working)
    if target.fast_float64 and row <= _NARROW_IN_FLOAT64:
        return in_lax.Scatter(np.promote_types(working, np.float64))
    return in_lax.StagedSums(terms)


def _in_lax(problem: Problem, target: Target) -> Method:
    if problem.reduction == DOT:
        return products.GatheredProducts(_blocks(problem, target))
    if problem.source is not None:
        blocks = _blocks(problem, target)
        return Gathered(blocks, _in_lax(problem.of_terms((blocks.groups, blocks.columns)), target))
    if problem.reduction == "softmax":
        largest, total = (_in_lax(step, target) for step in SoftmaxInSteps.steps(problem))
        return SoftmaxInSteps(largest, total)
    if problem.reduction != "sum":
        return _extreme_in_lax(problem, target)
    _, _, size, count, _ = problem.extents
    # A GPU moves a scatter of one index into whatever its table is added to, which is faster still.
    if count == 1 and not problem.has_base and not _uses_atomics(target):
        return in_lax.OneIndex()
    if problem.unique or count == 1 or not _is_inexact(problem):
        return _scatter(problem, target)
    if size == 1:
        return in_lax.OneRow()
    may_drift = not problem.deterministic and target.platform != "tpu"
    if may_drift and problem.dtype == working_dtype(problem.dtype):
        return _scatter(problem, target)
    method = _careful_sum(problem, target)
    if method == in_lax.Scatter(problem.dtype) and not problem.has_base:
        return method  # The scatter's table is the result, so there is nothing to save.
    if not _is_sparse(problem, target):
        return method
    compact = dataclasses.replace(problem, resolve=problem.resolve._replace(size=count))
    return in_lax.Compacted(_careful_sum(compact, target))


# On a GPU.

_LARGE_EXTREME = 2**22
"""From this many terms, a maximum in a fixed order takes the kernels. XLA's needs an atomic for
every term, and took 35 times as long with equal indices. Below, a sort may cost more."""
_LARGE_EXTREME_BY_ATOMICS = 2**17
"""`_LARGE_EXTREME`, where the kernel needs no sort. It cost 4 µs more with uniform indices."""
_LONGEST_BAG = 128
"""One thread walks a whole bag, so longer ones are reduced as segments are."""
_NARROW_IN_SHARED_MEMORY = 32
"""`_NARROW`, for a table whose atomics stay in shared memory."""
_NARROW_IN_L2 = 8
"""`_NARROW`, for a table of up to `_SUMS_IN_L2` sums that has several indices to each row."""
_NARROW_IN_BUCKETS = 16
"""`_NARROW`, for a partition into buckets, with up to two indices to each row. With rows of 32, it
was 1.4 times as fast as a sort for uniform indices, but slower for skewed ones."""
_SUMS_IN_L2 = 2**22
"""They take 32 MiB, which the L2 cache of an A100 or H200 holds."""
_MOST_PARTS = 4
"""The most blocks that share out a slice of the table. Each reads all of the slice's updates."""
_FEW_TERMS = 2**22
"""Up to this many terms, atomics beat a sort for rows of `_NARROW_IN_SHARED_MEMORY`, if the table
has at most an eighth as many sums. For wider rows they beat it up to half as many terms."""
_COMMON_SCALE_FROM = 2**20
"""With fewer terms, the launches for a common scale cost more than the atomics that it saves."""


def _suits_atomics(problem: Problem) -> bool:
    """Whether the kernels with integer atomics can take the terms, and no promise spares a sort."""
    return (
        problem.terms.name in ("float16", "bfloat16", "float32")
        and working_dtype(problem.dtype) == np.float32
        and problem.extents.table_elements < 2**31
        and problem.extents.count <= fixed_point.MOST_TERMS
        and not _is_grouped(problem)
    )


def _is_small(problem: Problem) -> bool:
    """Whether the launches of a sort would cost more than atomics on rows that are not narrow."""
    _, _, size, count, width = extents = problem.extents
    is_short = problem.elements <= _FEW_TERMS // (1 if width <= _NARROW_IN_SHARED_MEMORY else 2)
    return is_short and extents.table_elements <= _FEW_TERMS // 8 and size <= 16 * count


def _is_narrow(problem: Problem) -> bool:
    """Whether atomics on the whole table beat a sort."""
    _, _, size, count, width = problem.extents
    is_in_l2 = problem.extents.table_elements <= _SUMS_IN_L2 and 4 * size <= count
    narrow = _NARROW_IN_L2 if is_in_l2 else _NARROW
    return (width <= narrow and size <= 4 * count) or _is_small(problem)


def _suits_buckets(problem: Problem) -> bool:
    """Whether a partition beats both a sort and atomics on the whole table.

    It spends about 3 ps on each sum and 35 ps on each index, where a sort spends 1.4 and 100.
    A sort also adds to a base in place.
    """
    _, _, size, count, width = extents = problem.extents
    if count <= 2 * size:
        suits = extents.table_elements >= _SUMS_IN_L2 // 2 and size * width <= 32 * count
        suits &= width <= (_NARROW if problem.has_base else _NARROW_IN_BUCKETS)
    else:
        suits = extents.table_elements > _SUMS_IN_L2 and width <= _NARROW
    return suits and BucketSums().sizes.can_sum(extents)


def _by_atomics(problem: Problem) -> IntegerSums | BucketSums | IntegerExtremes | None:
    """How integer atomics would reduce the terms, or None if a sort is better."""
    batch, outer, size, count, width = problem.extents
    if problem.reduction == "softmax" or not _suits_atomics(problem):
        return None
    if problem.reduction != "sum":
        return IntegerExtremes(Atomics("keys")) if _is_narrow(problem) else None
    if problem.has_base and size > 4 * count:
        return None
    # One kernel can do it all if there are many slices, or little work in each. Wide rows are then
    # sorted, which for a short list takes only one launch.
    is_busy = batch * outer >= 64 or count * width <= 2**14
    if is_busy and size * width <= Atomics.shared_sums * _MOST_PARTS:
        return IntegerSums(Atomics("by slice")) if width <= _NARROW_IN_SHARED_MEMORY else None
    if _suits_buckets(problem):
        return BucketSums()
    if not _is_narrow(problem):
        return None
    # The atomics of wider rows are coalesced, and so are cheap enough to do twice.
    is_costly = problem.extents.table_elements > Atomics.cached_sums and width <= _NARROW_IN_L2
    is_common = is_costly and problem.elements >= _COMMON_SCALE_FROM
    return IntegerSums(Atomics("common scale" if is_common else "own scales"))


def _is_grouped(problem: Problem) -> bool:
    """Whether to find the segments of sorted indices directly. That takes a pass over the rows."""
    return problem.grouped and problem.resolve.size <= 4 * problem.extents.count


def _makes_terms(problem: Problem) -> bool:
    """Whether to store the gathered rows, and then scatter them with integer atomics.

    They then take no more memory than a sort of the edges would, or at most 16 MiB.
    """
    if problem.source is None or problem.reduction != "sum" or _is_grouped(problem):
        return False
    return problem.extents.width <= _NARROW or (_is_small(problem) and bool(_by_atomics(problem)))


def _on_gpu(problem: Problem, target: Target) -> Method:
    _, outer, size, count, width = problem.extents
    if problem.reduction == DOT:
        return products.GpuProducts()
    if _makes_terms(problem):
        heads = math.prod(problem.row[: problem.head_dims])
        blocks = Blocks(heads, width // heads, width // heads)
        return Gathered(blocks, _on_gpu(problem.of_terms((heads, blocks.width)), target))
    if problem.reduction == "softmax":
        largest, total = SoftmaxInSteps.steps(problem)
        # Atomics then beat a sort, unless so few rows share them that they wait for each other.
        if width <= _NARROW and size >= 4096 and (method := _by_atomics(total)):
            return SoftmaxInSteps(_in_lax(largest, target), method)
    if problem.source is None and (method := _by_atomics(problem)):
        return method
    if problem.bags and count <= _LONGEST_BAG:
        return GpuRuns("bags")
    if _is_grouped(problem):
        return GpuRuns("grouped")
    # In a table with far more rows than indices, finding the bounds of every row would dominate.
    ratio = 1 if problem.has_base else 3 if outer * width * problem.dtype.itemsize < 64 else 256
    return GpuRuns("sort", by_entry=problem.reduction == "sum" and size > ratio * count)


def _reads_little(problem: Problem, target: Target, share: int) -> bool:
    """Whether computing a whole table for a kernel could cost far more than the rows that it reads.

    XLA would compute only those rows, for example of a table that is cast on its way in.
    """
    return not target.alone and _table_elements(problem) > share * problem.elements


def _gpu_wins(problem: Problem, target: Target) -> bool:
    _, _, size, count, width = extents = problem.extents
    elements, reads_little = problem.elements, _reads_little(problem, target, 2)
    if problem.reduction == DOT:
        is_wide = math.prod(problem.row[problem.head_dims :]) > _NARROW
        return is_wide and elements >= 2**24 and not reads_little
    if problem.source is not None and size == 1:
        # XLA is at memory speed for short bags, and at a third of it for bags of 32.
        least = 2**22 if problem.edges[-1] >= 16 else _GPU_UNBLOCKED_ELEMENTS + 1
        return width > _NARROW and elements >= least and not reads_little
    if problem.unique or 1 in (count, size):
        return False  # XLA then needs no atomics.
    atomic = _by_atomics(problem) if problem.source is None or _makes_terms(problem) else None
    large = _LARGE_EXTREME_BY_ATOMICS if atomic else _LARGE_EXTREME
    is_small_extreme = problem.reduction in ("max", "min") and elements < large
    if problem.deterministic and _is_inexact(problem) and not is_small_extreme:
        return True
    if reads_little:
        return False
    if isinstance(_in_lax(problem, target), in_lax.Compacted):
        return True  # The XLA route sorts too.
    if problem.has_base and size > count:
        return False  # In place, XLA has no table to clear.

    itemsize, result = problem.terms.itemsize, problem.dtype.itemsize
    if isinstance(atomic, BucketSums):
        return False  # With sorted indices, XLA is up to twice as fast.
    if atomic:
        kernels = costs.integers(extents, atomic.atomics)
    else:
        source = _table_elements(problem) or elements
        kernels = costs.runs(extents, itemsize, result, problem.grouped, source)
    if _makes_terms(problem) or (problem.source is None and not target.alone):
        kernels += costs.lost_fusion(elements, itemsize)
    kinds = {"min": ["max"], "softmax": ["max", "sum"]}.get(problem.reduction, [problem.reduction])
    if problem.deterministic and _is_inexact(problem):
        kinds = ["sum"]  # XLA's maximum of keys skips no atomic.
    return kernels < sum(costs.atomics(extents, result, problem.grouped, kind) for kind in kinds)


# On a CPU.

_TINY = 2**9
"""With fewer terms and results, a call takes a few µs either way, and XLA can fuse a plain one."""
_TASK_COST = 2**16
"""About how many elements a task adds, at least. That takes some 10 µs."""
_EDGE_COST = 8
"""An edge costs as much as this many more elements."""
_LONG_TASK_COST = 2**21
"""Beyond 64 tasks, each grows to this cost, because each must search for its share of the edges."""
_NARROW_ON_CPU = 16
"""Up to this many real numbers in a row, float64 tables are faster than a sort."""
_TABLES_BYTES = 24 * 2**20
"""The most memory for the float64 tables. The C library keeps blocks of this size for the next
call. It frees those over 32 MiB, whose page faults then cost more than the sum."""
_CACHED_SUMS = 2**15
"""A float64 table of this size stays in a core's L2 cache. With an edge to each row, one of 8
times the size was still twice as fast as buckets."""
_BUCKET_SUMS = 2**13
"""The most sums of a bucket. Their table is on the thread's stack."""


def _cpu_wins(problem: Problem, target: Target) -> bool:
    _, _, size, count, width = problem.extents
    if problem.source is None and 1 in (count, size):
        return False  # XLA fuses these with their neighbours.
    if problem.reduction == DOT or size == 1:
        return problem.elements >= _TINY and not _reads_little(problem, target, 8)
    # XLA's scatter fuses with what makes its updates, and needs no sort and no second table.
    is_plain = not (problem.deterministic and _is_inexact(problem)) and problem.source is None
    is_thin = width <= _NARROW_ON_CPU and count < 4 * size
    if is_plain and problem.terms == working_dtype(problem.dtype):
        return problem.elements >= 2**17 and not is_thin
    is_tiny = max(problem.elements, math.prod(problem.shape)) < _TINY
    return not (is_tiny and count < 2 * _partial_terms(problem.dtype))


def softmax_gathers_on_cpu(count: int, width: int) -> bool:
    """Whether a softmax reads its tables back by a kernel.

    With a gather of narrow rows fused into it, XLA does not vectorise the arithmetic, and the
    gradient takes up to four times as long.
    """
    return 1 < width <= _NARROW_ON_CPU and count * width >= _TINY


def _on_cpu(problem: Problem) -> Method:
    batch, outer, size, count, width = problem.extents
    width *= 1 + (problem.dtype.kind == "c")
    members, edges = batch * outer, batch * count
    cost = members * (count * (width + _EDGE_COST) + size * width * (not problem.has_base))
    tasks = min(math.ceil(cost / _TASK_COST), max(64, cost // _LONG_TASK_COST), 1024)
    tasks = tasks if tasks > 3 else 1  # Waking a thread takes longer than so little work.
    if problem.reduction == DOT:
        return products.CpuProducts(math.ceil(edges / tasks))
    if problem.reduction == "softmax":
        largest, total = map(_on_cpu, SoftmaxInSteps.steps(problem))
        return SoftmaxInSteps(largest, total, softmax_gathers_on_cpu(count, width))
    sums, is_dense = size * width, count >= 4 * size
    if width <= _NARROW_ON_CPU and not problem.bags:
        most = max(min(_CACHED_SUMS, 16 * count), min(8 * _CACHED_SUMS, 2 * count))
        fits = 16 * sums <= _TABLES_BYTES if is_dense else sums <= most
        if fits and (tasks == 1 or not problem.grouped):
            # Each table is cleared and added up, so it needs several edges to each of its rows.
            tables = min(tasks, _TABLES_BYTES // (8 * sums))
            parts = max(1, min(tables // members, max(2, count // (4 * size))))
            return CpuTables(partial_tables.Shares(parts, tables))
        # Runs are better if they are long, or if most of the table is only cleared or left alone.
        if not (is_dense and problem.grouped) and sums <= (8 if problem.has_base else 128) * count:
            skipped = min(_BUCKET_SUMS // width, -(-batch * size * outer // tasks)).bit_length() - 1
            return CpuBuckets(_sort_on_cpu(problem, skipped), tasks)
    span = max(256, 2 ** (outer * edges // tasks - 1).bit_length())
    shares = reduce_runs.Shares(tasks, span)
    return CpuRuns(None if problem.bags else _sort_on_cpu(problem), shares)


def _sort_on_cpu(problem: Problem, skipped: int = 0) -> Sort:
    """A pass takes some 3 ns for each edge, and threads that share it wait for each other twice."""
    batch, _, size, count, _ = problem.extents
    return Sort.of(batch * count, batch * size, skipped, problem.grouped)
