"""The tables of timings in the README and in the manual."""

import statistics

from docs.generate.results import DEVICES, case, ratio, rows, title

_PLAIN = "as written"
_CPUS = "cpu-oldest", "cpu-newest"
_GROUPS = "phases", "`exp` and `neg`", "sums over indices", "grids"
_SAME = "the same code unwrapped"

# The case, what it is, the peer's name, and where its time is.
_MODELS = [
    ("model/jraph/attention", "jraph's graph attention in `accelerate`", _SAME, "jax"),
    ("model/jax-md/lennard-jones", "jax-md's Lennard-Jones fluid, likewise", _SAME, "jax"),
]
_OPS = [
    ("polar/backward/100", "the gradient of `polar`", "plain JAX", "jax"),
    ("phasor_sum/gradient", "the gradient of a Fourier sum", "plain JAX", "jax"),
    ("messages/gradient/unsorted/float32", "the gradient of message passing", "plain JAX", "jax"),
    ("segment_sum/unsorted/float32", "a segment sum with unsorted ids", "torch", "torch"),
    ("interpolate/gradient/warp", "the gradient of an image warp", "`map_coordinates`", "jax"),
    (
        "nufft/type1/mri-3d",
        "a 3-D non-uniform FFT for MRI",
        "cuFINUFFT; on a CPU, the fastest of three libraries",
        "libraries",
    ),
]


def _cell(value):
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def _table(header, lines, words=1):
    """A table whose first columns hold `words`, and whose others hold numbers."""
    rule = "|---" * words + "|--:" * (len(header) - words) + "|"
    first, *rest = (f"| {' | '.join(map(_cell, line))} |" for line in (header, *lines))
    return "\n".join([first, rule, *rest])


def _name(row):
    return f"`{row['case']}`"


def _microseconds(seconds):
    return seconds and round(seconds * 1e6)


def _library_models(run):
    return [row for row in rows(run, "models") if "deterministic_seconds" in row]


def _headline():
    def line(what, peer, speed):
        """`speed(run)` is None if that run lacks the case."""
        cpu = min(filter(None, map(speed, _CPUS)))
        return what, peer, f"{speed('h100'):.1f}", f"{cpu:.1f}"

    def of_case(name, what, peer, kind):
        return line(what, peer, lambda run: case(run, name) and ratio(case(run, name), kind))

    def of_models(what, pick):
        def speed(run):
            return _library_models(run) and pick(list(map(ratio, _library_models(run))))

        return line(what, _SAME, speed)

    lines = [
        *(of_case(*headline) for headline in _MODELS),
        of_models("the median of eight such models", statistics.median),
        of_models("the worst of them", min),
        *(of_case(*headline) for headline in _OPS),
    ]
    return _table(("workload", "times as fast as", "H100 GPU", "2 CPU cores"), lines, 2)


def _on_cpus(row):
    others = (case(run, row["case"]) for run in ("cpu-16", "cpu-oldest"))
    return [other and ratio(other) for other in others]


def _spread(own, peer=None):
    speeds = [ratio(row, peer) for row in own if ratio(row, peer)]
    if not speeds:
        return None, None, None
    behind = f"{sum(speed < 0.95 for speed in speeds)} of {len(speeds)}"
    return statistics.geometric_mean(speeds), min(speeds), behind


_SPREAD = "geometric mean", "worst", "below 0.95"


def _summary():
    lines = [
        (name, title(run), *_spread(own), *_spread(own, "torch")[:2])
        for name in _GROUPS
        for run in DEVICES
        if (own := rows(run, name))
    ]
    header = "vs JAX: geometric mean", *_SPREAD[1:], "vs torch: geometric mean", "worst"
    return _table(("cases", "hardware", *header), lines, 2)


def _sweep():
    def line(fixed):
        own = [row for row in rows("h100-sweep") if row["deterministic"] == fixed]
        return fixed, *_spread(own), sum(ratio(row) < 0.5 for row in own)

    return _table(("`deterministic`", *_SPREAD, "below 0.5"), map(line, (False, True)))


def _models():
    def line(row):
        plain, name = row["jax"][_PLAIN], f"`{row['case'].partition('/')[2]}`"
        return name, plain * 1e3, ratio(row), plain / row["deterministic_seconds"], *_on_cpus(row)

    header = "model", "H100: ms unwrapped", "speed-up", "with a fixed order"
    return _table((*header, "16 CPU cores", "2 CPU cores"), map(line, _library_models("h100")))


def _nufft():
    def line(row):
        best = min(row["libraries"], key=row["libraries"].get)
        errors = (f"{error:.0e}" for error in (row["error"], row["library_errors"][best]))
        own = _microseconds(row["seconds"]), ratio(row), *errors
        return f"`{row['case'].partition('/')[2]}`", best, *own, *_on_cpus(row)

    header = "case", "fastest peer on the H100", "our µs", "speed-up", "our error", "its error"
    lines = map(line, rows("h100", "non-uniform FFTs"))
    return _table((*header, "16 CPU cores", "2 CPU cores"), lines, 2)


def _every_case(run):
    def line(row):
        copy = row["copy_seconds"] and f"{row['copy_seconds'] / row['seconds']:.0%}"
        peers = (ratio(row, peer) for peer in ("jax", "torch", "libraries"))
        wrapped = _microseconds(min(row["wrapped"].values(), default=None))
        return _name(row), _microseconds(row["seconds"]), copy, *peers, wrapped

    header = "case", "µs", "of copy", "vs JAX", "vs torch", "vs libraries", "µs, wrapped"
    return _table(header, map(line, rows(run)))


def _results():
    return "\n\n".join(f"## {title(run)}\n\n{_every_case(run)}" for run in DEVICES)


TABLES = {
    "headline": _headline,
    "summary": _summary,
    "models": _models,
    "nufft": _nufft,
    "sweep": _sweep,
    "results": _results,
}
