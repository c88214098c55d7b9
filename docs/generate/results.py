"""The results in docs/results, as ``python -m jaxops.bench --json`` wrote them."""

import json
import pathlib

FOLDER = pathlib.Path(__file__).parents[1] / "results"
DEVICES = {"h200": "H200", "cpu-oldest": "2 CPU cores", "cpu-newest": "2 CPU cores"}


def _document(run):
    return json.loads((FOLDER / f"{run}.json").read_text())


def rows(run):
    return _document(run)["results"]


def title(run):
    return f"{DEVICES[run]}, JAX {_document(run)['jax']}"


def ratio(row, peer="jax"):
    """The time of the peer's fastest form over that of jaxops, or None if it has no form."""
    return min(row[peer].values()) / row["seconds"] if row[peer] else None


def family(row):
    return row["case"].partition("/")[0]
