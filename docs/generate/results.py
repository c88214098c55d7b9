"""The results in docs/results, as ``python -m jaxops.bench --json`` wrote them."""

import functools
import json
import pathlib

FOLDER = pathlib.Path(__file__).parents[1] / "results"
DEVICES = {
    "h100": "H100",
    "cpu-16": "16 CPU cores",
    "cpu-oldest": "2 CPU cores",
    "cpu-newest": "2 CPU cores",
}

_PHASES = "polar", "phasor", "phasor_sum", "rotate", "oscillator", "to_polar", "abs2"
_GROUPS = {
    **dict.fromkeys(_PHASES, "phases"),
    **dict.fromkeys(("exp", "neg"), "`exp` and `neg`"),
    "interpolate": "grids",
    "nufft": "non-uniform FFTs",
    "model": "models",
}


@functools.cache
def _document(run):
    return json.loads((FOLDER / f"{run}.json").read_text())


def rows(run, *groups):
    """The run's cases, or those of some groups."""
    return [row for row in _document(run)["results"] if not groups or group(row) in groups]


def case(run, name):
    return next((row for row in rows(run) if row["case"] == name), None)


def title(run):
    return f"{DEVICES[run]}, JAX {_document(run)['jax']}"


def ratio(row, peer=None):
    """The time of the peer's fastest form over that of jaxops, or None if it has no form.

    The peer is "jax", "torch" or "libraries". By default it is plain JAX, if that can do the work.
    """
    forms = row.get(peer) if peer else row["jax"] or row.get("libraries")
    return min(forms.values()) / row["seconds"] if forms else None


def family(row):
    return row["case"].partition("/")[0]


def group(row):
    return _GROUPS.get(family(row), "sums over indices")
