"""The benchmark's table."""

from collections.abc import Iterable

from jaxops.bench.timing import Measurement

_LINE = "{:<34}{:<8}{:>10}{:>8}{:>9}{:>10}{:>9}{:>10}{:>10}{:>9}"
HEADER = _LINE.format(
    "case", "route", "µs", "GB/s", "of copy", "JAX µs", "vs JAX", "torch µs", "vs torch", "temp MB"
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
    )
