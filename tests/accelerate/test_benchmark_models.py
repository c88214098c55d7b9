"""The benchmark's cases for the models of other libraries."""

import dataclasses
import json
import sys

import numpy as np
import pytest

from jaxops.bench import __main__ as bench
from jaxops.bench import timing
from jaxops.bench.models import step

pytestmark = pytest.mark.usefixtures("quick_compiler")


def test_a_missing_library_skips_its_case_and_the_others_go_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "jraph", None)
    monkeypatch.setattr(step, "sized", lambda *_: 4)
    bench.main(["model/jraph/attention", "model/ndimage", "--json", str(tmp_path / "out.json")])
    [row] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert row["case"] == "model/ndimage/registration"
    assert min(row["seconds"], row["deterministic_seconds"], row["jax"]["as written"]) > 0
    assert list(row["deterministic_build_seconds"]) == ["trace", "lower", "compile"]
    assert "did not import: import of jraph halted" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_model_is_not_timed_if_its_smallest_result_is_wrong(factor):
    work = step.of(lambda x: (x, x * 1e-9), np.ones(3, np.float32))
    wrong = dataclasses.replace(work, ours=lambda _, x: (x, x * 1e-9 * factor))
    with pytest.raises(timing.WrongResult, match="on default"):
        step.measure("model", wrong)
