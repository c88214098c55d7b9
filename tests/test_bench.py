"""The benchmark: its command line, its checks and its sweep."""

import dataclasses
import json

import jax.numpy as jnp
import pytest

from jaxops.bench import __main__ as bench
from jaxops.bench import timing


def test_benchmark_selects_cases_and_writes_json(tmp_path, capsys):
    bench.main(["polar/eager", "*/forward/small-table", "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["case"] for row in results] == ["polar/eager", "gather/forward/small-table"]
    assert all(row["seconds"] > 0 and row["jax"] for row in results)
    assert "of copy" in capsys.readouterr().out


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


def test_benchmark_refuses_an_unknown_case(capsys):
    with pytest.raises(SystemExit):
        bench.main(["polr"])
    assert "no case matches 'polr'" in capsys.readouterr().err
