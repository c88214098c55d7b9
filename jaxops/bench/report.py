"""The benchmark's table."""

from collections.abc import Iterable, Sequence

from jaxops.bench.indexing.sweep import Point
from jaxops.bench.timing import Measurement

_LINE = "{:<42}{:<8}{:>10}{:>8}{:>9}{:>10}{:>9}{:>10}{:>10}{:>9}{:>12}"
HEADER = _LINE.format(
    *("case", "route", "µs", "GB/s", "of copy", "JAX µs", "vs JAX", "torch µs", "vs torch"),
    *("temp MB", "wrapped µs"),
)


def _peer(times: Iterable[float], ours: float) -> tuple[str, str]:
    best = min(times, default=None)
    return ("-", "-") if best is None else (f"{best * 1e6:.1f}", f"{best / ours:.2f}x")


def row(m: Measurement) -> str:
    """One line of the table. A ratio above 1 means that jaxops is faster than the fastest form."""
    return _LINE.format(
        m.case,
        m.implementation,
        f"{m.seconds * 1e6:.1f}",
        f"{m.traffic / m.seconds / 1e9:.0f}" if m.traffic else "-",
        f"{m.copy_seconds / m.seconds:.0%}" if m.copy_seconds else "-",
        *_peer(m.jax.values(), m.seconds),
        *_peer(m.torch.values(), m.seconds),
        "-" if m.temporary_bytes is None else f"{m.temporary_bytes / 1e6:.1f}",
        _peer(m.wrapped.values(), m.seconds)[0],
    )


def libraries(m: Measurement) -> list[str]:
    """A line for each other library, with its error beside that of jaxops."""
    return [
        "  {}: {} µs, {}".format(name, *_peer([seconds], m.seconds))
        + f", with an error of {m.library_errors[name]:.1e} where jaxops has {m.error:.1e}"
        for name, seconds in m.libraries.items()
    ]


_SWEEP_LINE = "{:<68}{:>9} {:<8}{:<7}{:>10}{:>10}{:>9}"
SWEEP_HEADER = _SWEEP_LINE.format("case", "rows", "route", "order", "µs", "JAX µs", "vs JAX")
_WORST_SHOWN = 15


def sweep_row(point: Point) -> str:
    return _SWEEP_LINE.format(
        point.case,
        point.rows,
        point.implementation,
        "fixed" if point.deterministic else "any",
        f"{point.seconds * 1e6:.1f}",
        *_peer(point.jax.values(), point.seconds),
    )


def worst(points: Sequence[Point]) -> str:
    """The points that are furthest behind plain JAX, for each route and each kind of order."""
    lines = []
    for key in dict.fromkeys((p.implementation, p.deterministic) for p in points):
        own = [p for p in points if (p.implementation, p.deterministic) == key]
        own.sort(key=lambda p: min(p.jax.values()) / p.seconds)
        lines += ["", f"The worst of {len(own)} points for {key[0]}, deterministic={key[1]}:"]
        lines += map(sweep_row, own[:_WORST_SHOWN])
    return "\n".join(lines)
