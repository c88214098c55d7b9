"""What explain says of each site, and the table that it prints."""

import inspect
import pathlib
import pickle
import re
import runpy

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import export

from jaxops import Site, Sites, explain


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "f4")


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, "i4")


def test_each_call_has_its_own_line():
    def function(x, ids):
        x = jnp.take(x, ids, axis=0)
        x = jnp.take(x, ids, axis=0)
        return x.at[ids].set(x)

    first = inspect.getsourcelines(function)[1] + 1
    sites = explain(function, floats(8, 3), ids=ints(5))
    assert [site.source for site in sites] == [f"{__file__}:{first + k}" for k in range(3)]
    assert [site.library for site in sites] == [None] * 3


def test_the_librarys_line_is_beside_the_users():
    def function(table, ids):
        return linen.Embed(8, 3).apply({"params": {"embedding": table}}, ids)

    [site] = sites = explain(function, floats(8, 3), ints(5))
    line = inspect.getsourcelines(function)[1] + 1
    assert site.source == f"{__file__}:{line}"
    path, _, number = site.library.rpartition(":")
    assert path == inspect.getfile(linen.Embed)
    assert "jnp.take" in pathlib.Path(path).read_text().splitlines()[int(number) - 1]
    assert f"test_explain.py:{line}  flax/linear.py:{number}" in str(sites)


@pytest.mark.parametrize("installed", [False, True])
def test_a_package_in_any_folder_is_a_library_if_it_was_installed(installed, tmp_path, monkeypatch):
    path = tmp_path / "graphs" / "layers.py"
    path.parent.mkdir()
    path.write_text("def rows(x, ids): return x[ids]")
    if installed:
        (tmp_path / "graphs-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    rows = runpy.run_path(str(path))["rows"]
    [site] = explain(lambda x, ids: 2 * rows(x, ids), floats(8, 3), ints(5))
    assert (site.library if installed else site.source) == f"{path}:1"
    assert site.source.startswith(__file__) == installed


@pytest.mark.parametrize(
    "function, x, ids, sizes",
    [
        (lambda x, i: x[i], (169_343, 4, 32), (1_335_586,), "1.3M rows of 128 from 169k"),
        (lambda x, i: x[i, i], (100, 99), (999, 1001), "1.0M elements from 9900"),
        (jax.vmap(lambda x, i: x[i]), (2, 7, 3), (2, 5), "10 rows of 3 from 14"),
        (lambda x, i: x[i].sum(1), (9_960_000, 64), (512, 20), "10k rows of 64 from 10M"),
        (lambda x, i: x.at[i].add(1.0), (8, 3), (5,), "5 rows of 3 into 8"),
        (lambda x, i: x.at[i].set(1.0), (8,), (1,), "1 element into 8"),
        (lambda x, i: jnp.exp(1j * x), (2**16, 2**14), (), "1.1G elements"),
    ],
)
def test_sizes(function, x, ids, sizes):
    assert [site.sizes for site in explain(function, floats(*x), ints(*ids))] == [sizes]


def test_a_symbolic_size_keeps_its_name():
    [site] = explain(lambda x, i: x[i], floats(8, 3), ints(*export.symbolic_shape("edges")))
    assert site.sizes == "edges rows of 3 from 8"


def test_only_a_site_that_replaces_several_steps_is_fused():
    def function(x, y, ids):
        return x[ids].sum(1), y[ids], x.at[ids].multiply(2.0)

    sites = explain(function, floats(800, 32), floats(800, 32), ints(500, 4))
    assert [site.fused for site in sites] == [True, False, False]
    assert pickle.loads(pickle.dumps(sites)) == sites


def summed(rows, ids):
    return jax.ops.segment_sum(rows, ids, 8)


# A program that is not fused, a part of the reason, and the program after the advised change.
OBSTACLES = [
    (
        lambda x, i: summed(jnp.tanh(x[i]), i),
        "go through tanh at {}. If that treats each row alone, apply it to the table",
        lambda x, i: summed(jnp.tanh(x)[i], i),
    ),
    (
        lambda x, i: summed(2 * (x[i] - x[-i]), i),
        "difference at {}. If a sum follows, take the difference of two sums",
        lambda x, i: summed(2 * x[i], i) - summed(2 * x[-i], i),
    ),
    (
        lambda x, i: jax.jit(summed)(x[i], i),
        "call of summed at {}. Keep the gather and its sum in one call",
        lambda x, i: summed(x[i], i),
    ),
    (
        lambda x, i: summed(x[i].astype("f2"), i),
        "converted at {}. Convert the table",
        lambda x, i: summed(x.astype("f2")[i], i),
    ),
    (
        lambda x, i: x.at[i].get(mode="fill", fill_value=3).sum(0),
        "neither 0 nor NaN",
        lambda x, i: x.at[i].get(mode="fill", fill_value=0).sum(0),
    ),
    (
        lambda x, i: x[i] @ jnp.eye(6, 13),
        "matrix product at {}. .* at most 2 times as wide",
        lambda x, i: x[i] @ jnp.eye(6, 12),
    ),
]


@pytest.mark.parametrize("function, reason, changed", OBSTACLES)
def test_an_obstacle_is_named_and_its_advice_works(function, reason, changed):
    sites, line = explain(function, floats(8, 6), ints(40)), function.__code__.co_firstlineno
    assert all(site.reason.startswith("not fused, because") for site in sites)
    assert re.search(reason.format(re.escape(f"{__file__}:{line}")), sites[0].reason)
    assert {site.fused for site in explain(changed, floats(8, 6), ints(40))} == {True}


def test_the_table_groups_equal_sites_under_their_reasons_and_ends_with_a_total():
    far = "/a/folder/that/is/far/from/here/model.py"
    left = Site(f"{far}:9", "scatter", None, f"{'word ' * 17}is also used at {far}:2", sizes="C")
    moved = Site("a.py:10", "gather", "gather", "why", "b.py:7", "B")
    fused = Site("a.py:3", "gather and sum", "gather_reduce", "so", None, "A", fused=True)
    assert str(Sites([left, *[moved, fused] * 2, *[moved] * 10])).splitlines() == [
        "Fused into gather_reduce: so.",
        "   2 × a.py:3              gather and sum  A",
        "Moved to gather: why.",
        "  12 × a.py:10     b.py:7  gather          B",
        f"Left: {'word ' * 17}is also",
        "used at model.py:2.",
        "   1 × model.py:9          scatter         C",
        "15 sites: 2 fused, 12 only moved to a jaxops op, 1 left.",
    ]
