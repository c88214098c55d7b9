"""The tables of timings in the README and in performance.md."""

import statistics

from docs.generate.results import DEVICES, family, ratio, rows, title

_HEADLINES = [
    (
        "h200",
        "model/graph/any-order",
        "a training step of a graph attention network, in `accelerate`",
    ),
    ("h200", "model/recommender/zipf/any-order", "the same for a recommender with skewed ids"),
    ("h200", "model/language/padded/wrapped", "the same for GPT-2's gradient on padded text"),
    ("h200", "phasor_sum/gradient", "the gradient of a Fourier sum of 65536 by 65536 points"),
    ("h200", "polar/inside/fft", "a Fourier transform of a field that `polar` makes"),
    ("cpu-newest", "messages/gradient/unsorted/float32", "the gradient of message passing"),
    ("cpu-newest", "polar/backward/100", "the gradient of `polar`"),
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
    return round(seconds * 1e6)


def _case(run, name):
    return next(row for row in rows(run) if row["case"] == name)


def _headline():
    def speed(row):
        """`accelerate` is compared with the very code that it wraps."""
        return row["jax"]["as written"] / row["seconds"] if family(row) == "model" else ratio(row)

    lines = [(what, title(run), f"{speed(_case(run, name)):.1f}") for run, name, what in _HEADLINES]
    return _table(("workload", "hardware", "times faster than plain JAX"), lines, 2)


def _spread(own):
    worst = min(own, key=ratio)
    mean = statistics.geometric_mean(map(ratio, own))
    return _name(worst), len(own), mean, ratio(worst), sum(ratio(row) < 0.95 for row in own)


_SPREAD = "worst case", "cases", "geometric mean", "worst ratio", "cases below 0.95"


def _summary():
    return _table(("hardware", *_SPREAD), [(title(run), *_spread(rows(run))) for run in DEVICES], 2)


def _sweep():
    lines = [
        (fixed, *_spread([row for row in rows("h200-sweep") if row["deterministic"] == fixed]))
        for fixed in (False, True)
    ]
    return _table(("`deterministic`", *_SPREAD), lines, 2)


def _h200():
    lines = [
        (
            _name(row),
            _microseconds(row["seconds"]),
            row["copy_seconds"] and f"{row['copy_seconds'] / row['seconds']:.0%}",
            ratio(row),
            ratio(row, "torch"),
        )
        for row in rows("h200")
        if family(row) != "model"
    ]
    return _table(("case", "µs", "of copy", "vs JAX", "vs torch"), lines)


def _models():
    lines = [
        (
            _name(row),
            row["seconds"] * 1e3,
            row["jax"]["as written"] * 1e3,
            row["jax"]["as written"] / row["seconds"],
            row["jax"].get("float32 by hand", 0) * 1e3 or None,
        )
        for row in rows("h200")
        if family(row) == "model"
    ]
    return _table(("case", "ms", "ms as written", "vs as written", "ms, float32 by hand"), lines)


def _wrapped():
    lines = []
    for row in rows("h200"):
        if wrapped := row["wrapped"]:
            best, gains = min(wrapped.values()), [row["jax"][k] / t for k, t in wrapped.items()]
            lines.append((_name(row), _microseconds(best), row["seconds"] / best, min(gains)))
    return _table(("case", "µs, wrapped", "vs jaxops by hand", "vs unwrapped, at worst"), lines)


def _cpu():
    lines = []
    for new in rows("cpu-newest"):
        old = _case("cpu-oldest", new["case"])
        lines.append(
            (
                *(_name(new), _microseconds(new["seconds"]), ratio(new), ratio(new, "torch")),
                new["jax"].get("float64", 0) / new["seconds"] or None,
                *(_microseconds(old["seconds"]), ratio(old)),
            )
        )
    new, old = (f"µs, {title(run).split()[-1]}" for run in ("cpu-newest", "cpu-oldest"))
    return _table(("case", new, "vs JAX", "vs torch", "vs float64", old, "vs JAX"), lines)


TABLES = {
    "headline": _headline,
    "summary": _summary,
    "models": _models,
    "h200": _h200,
    "sweep": _sweep,
    "wrapped": _wrapped,
    "cpu": _cpu,
}
