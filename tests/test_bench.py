"""The benchmark: its command line, its checks and its sweep."""

import dataclasses
import itertools
import json
import types

import jax
import jax.numpy as jnp
import pytest

from cases import THOROUGH
from jaxops.bench import __main__ as bench
from jaxops.bench import timing
from jaxops.bench.indexing import bags, lookups, messages, segments, sweep
from jaxops.bench.indexing.task import Problem
from jaxops.bench.workload import Workload


@pytest.fixture
def short_races(monkeypatch):
    """For the tests that do not look at how well a time is measured."""
    race = timing.race
    monkeypatch.setattr(timing, "race", lambda forms, serial=False, **_: race(forms, serial, True))


def test_benchmark_selects_cases_and_writes_json(tmp_path, capsys, short_races):
    bench.main(["polar/eager", "*/forward/small-table", "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["case"] for row in results] == ["polar/eager", "gather/forward/small-table"]
    assert all(row["seconds"] > 0 and row["jax"] for row in results)
    assert "of copy" in capsys.readouterr().out


def test_benchmark_lists_the_cases_that_match(capsys):
    bench.main(["--list", "neg", "polar/e*"])
    listed = capsys.readouterr().out.split()
    assert "polar/eager" in listed
    assert set(listed) - {"polar/eager"} == {name for name in bench.CASES if name.startswith("neg")}


def test_benchmark_times_each_route_that_is_given(tmp_path, short_races):
    routes = ["--implementation", "xla", "--implementation", "pallas"]
    bench.main(["polar/forward/100", *routes, "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["implementation"] for row in results] == ["xla", "pallas"]


def test_benchmark_sweeps_accuracy(tmp_path):
    bench.main(["--accuracy", "--stride", "16411", "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    limits = {"polar, abs = 1": 1, "exp": 1}
    assert len(results) == 5
    assert all(0.4 < row["ulp"] <= limits.get(row["case"], 2.5) for row in results)


def test_benchmark_does_not_time_a_wrong_result():
    wrong = dataclasses.replace(bench.CASES["polar/eager"](), ours=lambda _, r, t: r * jnp.nan)
    with pytest.raises(timing.WrongResult, match="polar/eager"):
        timing.measure("polar/eager", wrong, ["auto"], None)


def doubling(**fields):
    """A workload whose result must be the plain form's, and must be 2."""
    forms = {"plain": lambda x: 2 * x, "wrong": lambda x: 3 * x}
    work = Workload(
        (jnp.ones(()),), lambda _, x: x + x, forms, {}, lambda y, z=2: abs(y - z), 0, None
    )
    return dataclasses.replace(work, **fields)


def test_benchmark_checks_wrapped_forms_and_compares_with_the_reference():
    [row] = timing.measure("two", doubling(wrapped=["plain"], reference="plain"), ["auto"], None)
    assert list(row.wrapped) == ["plain"]
    with pytest.raises(timing.WrongResult, match=r"on accelerate\(wrong\)"):
        timing.measure("two", doubling(wrapped=["wrong"]), ["auto"], None)
    with pytest.raises(timing.WrongResult, match="on auto"):
        timing.measure("two", doubling(reference="wrong"), ["auto"], None)


def test_benchmark_refuses_bits_that_vary_where_they_must_not():
    calls = itertools.count()
    work = doubling(ours=lambda *_: 2 + next(calls) / 1e6, eager=True, tolerance=1, repeatable=True)
    with pytest.raises(timing.WrongResult, match="bits differ"):
        timing.measure("two", work, ["auto"], None)


@pytest.mark.parametrize("quick", [False, True])
def test_a_stall_at_the_start_of_a_race_does_not_count_against_a_contender(quick, monkeypatch):
    """On a clock of the test's own, a call takes 100 µs and a wait 60, and two calls stall."""
    spent = []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    costs = itertools.chain([0.2, 0.2], itertools.repeat(100e-6))
    contender = lambda: spent.append(next(costs)), lambda _: spent.append(60e-6)
    times = timing.race({"first": contender, "second": contender}, quick=quick)
    assert times == pytest.approx({"first": 100e-6, "second": 100e-6}, rel=0.05)


def test_benchmark_refuses_an_unknown_case(capsys):
    with pytest.raises(SystemExit):
        bench.main(["polr"])
    assert "no case matches 'polr'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        segments.segment_sum,
        segments.segment_max,
        segments.segment_softmax,
        segments.scatter_add,
        lookups.gather_gradient,
        lookups.mapped_gather_gradient,
        lookups.take_along_axis_gradient,
        lookups.cross_entropy_gradient,
        bags.forward,
        bags.gradient,
        bags.with_offsets,
        bags.quantized,
        messages.forward,
        messages.gradient,
    ],
    ids=lambda make: f"{make.__module__.rpartition('.')[2]}.{make.__name__}",
)
def test_a_check_passes_each_form_and_fails_a_result_that_is_slightly_off(make):
    problem = Problem(size=8, count=32, width=4, promised=True, bag=4)
    task, tolerance = make(problem), problem.tolerance(deterministic=True)
    for form in *task.jax_forms.values(), task.ours:
        traced = jax.jit(form).trace(*task.operands)
        if THOROUGH or form is task.ours:  # A quick run only traces the plain forms.
            result = traced.lower().compile()(*task.operands)
            assert task.error(result, *task.operands) <= tolerance
    assert task.error(jax.tree.map(lambda x: x * 1.001, result), *task.operands) > tolerance


def test_benchmark_gives_a_donated_table_back_and_times_the_build(short_races):
    [row] = timing.measure("donated", bench.CASES["scatter_add/donated/float32"](), ["auto"], None)
    for stages in row.build_seconds, *row.jax_build_seconds.values():
        assert list(stages) == ["trace", "lower", "compile"]


def test_the_sweep_covers_its_ranges():
    shapes = {shape for shape, _ in sweep.POINTS.values()}
    problems = [shape.problem for shape in shapes]
    assert len(shapes) == 120
    assert {p.width for p in problems} >= {1, 3, 129, 8192}
    assert {p.count for p in problems} >= {2**8, 2**24}
    assert max(max(p.count, p.size) * p.width for p in problems) <= 2**29


def test_the_sweep_compiles_a_shape_once_for_all_its_spreads(tmp_path, capsys, monkeypatch):
    built, program = [], timing.program
    monkeypatch.setattr(timing, "program", lambda *args: built.append(args) or program(*args))
    pattern = "sweep/segment_sum/float32/*/w64/n2^8/vmap"
    bench.main(["--sweep", pattern, "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["deterministic"] for row in results] == [False, True] * 4
    assert len(built) == 3
    assert "The worst of 4 points for auto, deterministic=False" in capsys.readouterr().out
