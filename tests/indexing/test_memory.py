"""Temporary memory grows with the indices and the result. These programs are only compiled."""

import functools
import itertools
import re

import jax
import pytest
from ways import ON_GPU, over_ways, ways, with_gradient

from cases import THOROUGH, thorough
from jaxops import Quantized, gather, gather_reduce, scatter_add, take_along_axis

# The interpreter's memory says nothing of a kernel's.
WAYS = {
    k: way for k, way in ways("xla", "cuda", "tpu").items() if ON_GPU or way.implementation == "xla"
}
every_way = over_ways(WAYS)
pytestmark = pytest.mark.usefixtures("quick_compiler")
FORMS = ["bags", "segments", "max", "quantized"]
spec = jax.ShapeDtypeStruct


def temporary_bytes(way, function, *specs):
    call = functools.partial(function, implementation=way.implementation)
    return way.compile(call, *specs).memory_analysis().temp_size_in_bytes


def of_any_scatter(table):
    """What XLA needs to set one element. With JAX 0.10 on a CPU, it widens a table of halves."""
    function = jax.jit(lambda x, i: x.at[i, i].set(1), donate_argnums=0)
    return function.lower(table, spec((2,), "i4")).compile().memory_analysis().temp_size_in_bytes


def gradient(cotangent, *args, op, **options):
    return with_gradient(op)(cotangent, *args, **options)[1]


@every_way
@pytest.mark.parametrize("count", [1, 4])
def test_the_gradient_of_a_label_pick_builds_nothing_like_the_logits(way, count):
    # Only the route for GPUs scatters a single pick. The others compare.
    scatters = count > 1 or (way.target is not None and way.target.platform == "cuda")
    for batch in *thorough(819), 8192:
        picks, logits = (batch, count), spec((batch, 128256), "bfloat16")
        function = functools.partial(gradient, op=take_along_axis)
        size = temporary_bytes(way, function, spec(picks, "bfloat16"), logits, spec(picks, "i4"))
        assert size <= 2**20 + 256 * batch * count + scatters * of_any_scatter(logits)


@pytest.mark.parametrize("batch", [16, 8192])
def test_on_a_gpu_a_batch_of_small_tables_counts_as_a_large_one(batch):
    """Each row of the logits is small enough to be summed in float32. All of them are not."""
    specs = spec((batch, 4), "bfloat16"), spec((batch, 128256), "bfloat16"), spec((batch, 4), "i4")
    function = functools.partial(gradient, op=take_along_axis, implementation="xla")
    text = jax.jit(function).trace(*specs).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"128256x(\w+)>", text)) == {"bf16"}


@every_way
def test_the_gradient_of_a_few_rows_of_halves_builds_no_second_table(way):
    for rows in *thorough(10**5), 10**6:
        specs = spec((256, 64), "bfloat16"), spec((rows, 64), "bfloat16"), spec((256,), "i4")
        size = temporary_bytes(way, functools.partial(gradient, op=gather), *specs)
        assert size <= 2**21 + of_any_scatter(specs[1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [1, 64])
def test_scatter_add_to_a_donated_table_costs_what_its_indices_cost(dtype, width):
    for rows in *thorough(10**6), 10**7:
        specs = spec((rows, width), dtype), spec((1024,), "i4"), spec((1024, width), dtype)
        memory = jax.jit(scatter_add, donate_argnums=0).lower(*specs).compile().memory_analysis()
        assert memory.alias_size_in_bytes == memory.output_size_in_bytes
        assert memory.temp_size_in_bytes <= 2**21 + of_any_scatter(specs[0])


@pytest.mark.parametrize(
    "name, form",
    list(itertools.product(WAYS, FORMS))
    if THOROUGH
    else [
        ("xla", "bags"),
        ("xla", "quantized"),
        ("cuda", "max"),
        ("tpu", "segments"),
    ],
)
def test_gather_reduce_and_its_gradients_never_store_the_rows(name, form):
    rows, width, groups = 1024, 2048, 1024

    def function(cotangent, x, weights, indices, ids, **options):
        if form != "bags":
            options |= {"segment_ids": ids, "num_segments": groups}

        def reduced(x, weights):
            if form == "max":
                return gather_reduce(x, indices, reduce="max", **options)
            table = Quantized(x.astype("i1"), x[:, :1], 3) if form == "quantized" else x
            return gather_reduce(table, indices, weights=weights, **options)

        value, vjp = jax.vjp(reduced, x, weights)
        return value, vjp(cotangent)

    for count in 2**18, *thorough(10 * 2**18):
        edges = (groups, count // groups) if form == "bags" else (count,)
        tables = spec((groups, width), "f4"), spec((rows, width), "f4")
        lists = spec(edges, "f4"), spec(edges, "i4"), spec(edges, "i4")
        # The rows would take 8192 bytes for each index.
        assert temporary_bytes(WAYS[name], function, *tables, *lists) <= 2**26 + 512 * count


def test_parameters_for_each_column_build_no_table_of_floats():
    def bags(values, scale, zero_point, indices):
        return gather_reduce(Quantized(values, scale, zero_point), indices)

    specs = spec((10**5, 256), "i1"), spec((1, 256), "f4"), spec((1, 256), "i4")
    compiled = jax.jit(bags).lower(*specs, spec((64, 64), "i4")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**23
