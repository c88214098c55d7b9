"""What `explain` returns."""

import collections
import dataclasses
import functools
import glob
import math
import os
import re
import sys
import sysconfig
import textwrap
from typing import Any

from jaxops._accelerate.graph import JAX_FOLDER, Equation
from jaxops._accelerate.primitives import name_of
from jaxops._accelerate.rewrite import Leave, Rewrite

_OURS = os.path.dirname(__file__) + os.sep
_OUTCOMES = "Fused into {}", "Moved to {}", "Left"
_WIDTH, _PATH_WIDTH = 100, 24


@dataclasses.dataclass(frozen=True)
class Site:
    """A place in a program that `accelerate` examines, and what it decided to do there.

    Attributes:
        source: the file and the line of the innermost call that is not in an installed package.
        pattern: the kind of computation that was recognised, such as "gather and sum".
        op: the name of the jaxops function that replaces the computation, or None if it is left
            unchanged.
        reason: why the site is rewritten, why it is not fused, or why it is left unchanged.
        library: the file and the line in the installed package that `source` calls, or None.
        sizes: how much data the site reads or writes, such as "1.3M rows of 128 into 169k".
        fused: whether `op` replaces several operations, so that the intermediate rows are not
            materialised.
    """

    source: str
    pattern: str
    op: str | None
    reason: str
    library: str | None = None
    sizes: str = ""
    fused: bool = False


class Sites(tuple[Site, ...]):
    """The tuple of `Site` objects that `explain` returns.

    It prints as a table, in which equal sites share a row.
    """

    def __repr__(self) -> str:
        if not self:
            return "There is no gather, scatter or phase factor in this function."
        counts = collections.Counter(sorted(self, key=_outcome))
        rows = {
            s: (f"{n} ×", _short(s.source), _short(s.library or ""), s.pattern, s.sizes)
            for s, n in counts.items()
        }
        widths = [max(map(len, column)) for column in zip(*rows.values())]
        sections = collections.defaultdict(list)
        for site, (count, *cells) in rows.items():
            reason = re.sub(r"\S+\.py:\d+", lambda place: _short(place[0]), site.reason)
            line = "  ".join(cell.ljust(width) for cell, width in zip(cells, widths[1:]) if width)
            heading = f"{_OUTCOMES[_outcome(site)].format(site.op)}: {reason}."
            sections[heading].append(f"  {count:>{widths[0]}} {line}".rstrip())
        fused, moved, left = map([*map(_outcome, self)].count, range(3))
        total = f"{fused} fused, {moved} only moved to a jaxops op, {left} left"
        parts = ["\n".join([textwrap.fill(k, _WIDTH), *lines]) for k, lines in sections.items()]
        return "\n".join([*parts, f"{len(self)} site{'s' * (len(self) > 1)}: {total}."])


def _outcome(site: Site) -> int:
    """The site's position in `_OUTCOMES`."""
    return 2 if site.op is None else 0 if site.fused else 1


def site_of(eqn: Equation, answer: Rewrite | Leave) -> Site:
    """The `Site` that reports a pattern's decision about an equation."""
    op, eqns, fused = None, [eqn], False
    if isinstance(answer, Rewrite):
        op, eqns, fused = answer.op, [eqn, *answer.covers, *answer.absorbs], answer.fuses
    source = source_of(eqn)
    library = next((line for own, line in map(_lines, eqns) if line and own == source), None)
    return Site(source, answer.pattern, op, answer.reason, library, _sizes(eqns), fused)


def _sizes(eqns: list[Equation]) -> str:
    """The sizes of the first gather or scatter among these, or else of the first result."""
    for eqn in eqns:
        name, dims = name_of(eqn), eqn.params.get("dimension_numbers")
        if name == "gather":
            window, indexed, way = eqn.params["slice_sizes"], dims.start_index_map, "from"
        elif name.partition("-")[0] == "scatter":
            window = [eqn.invars[2].aval.shape[d] for d in dims.update_window_dims]
            indexed, way = dims.scatter_dims_to_operand_dims, "into"
        else:
            continue
        table, indices = (atom.aval.shape for atom in eqn.invars[:2])
        places = math.prod(table[d] for d in (*indexed, *dims.operand_batching_dims))
        count, width = math.prod(indices[:-1]), math.prod(window)
        what = (
            _many(count, "element") if width == 1 else f"{_many(count, 'row')} of {_about(width)}"
        )
        return f"{what} {way} {_about(places)}"
    shapes = [v.aval.shape for v in eqns[0].outvars if hasattr(v.aval, "shape")]
    return _many(math.prod(shapes[0]), "element") if shapes else ""


def _many(count: Any, noun: str) -> str:
    return f"{_about(count)} {noun}{'s' * (count != 1)}"


def _about(count: Any) -> str:
    """A count in at most four characters, such as 4096, 169k or 1.3M. It may be symbolic."""
    if not isinstance(count, int) or count < 10_000:
        return str(count)
    for power, prefix in enumerate("kMGT", 1):
        if (scaled := count / 1000**power) < 999.5:
            return f"{scaled:.{scaled < 9.95:d}f}{prefix}"
    return f"{count:.0e}"


@functools.cache
def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or to an installed package."""
    is_standard = path.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
    return is_standard or "site-packages" in path or "dist-packages" in path


@functools.cache
def _package_of(path: str) -> str | None:
    """The package that holds a file, if an installer put it on the import path."""
    for folder in sorted(map(os.path.abspath, sys.path), key=len, reverse=True):
        if path.startswith(folder + os.sep):
            package, is_inside, _ = path.removeprefix(folder + os.sep).partition(os.sep)
            return package if is_inside and glob.glob("*.dist-info", root_dir=folder) else None
    return None


def _lines(eqn: Equation) -> tuple[str, str | None]:
    """The `Site.source` and the `Site.library` of an equation."""
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    libraries: list[str] = []
    for frame in frames:
        path, line = frame.file_name, f"{frame.file_name}:{frame.line_num}"
        if path.startswith((JAX_FOLDER, _OURS)):
            continue
        if _package_of(path):
            libraries.append(line)
        elif not is_installed(path):
            return line, next(iter(libraries), None)
    return next(iter(libraries), "unknown"), None


def source_of(eqn: Equation) -> str:
    """The `Site.source` of an equation: a line of the user's code, or else of a library's."""
    return _lines(eqn)[0]


def _short(place: str) -> str:
    """A file and a line, without the folders that would make the table too wide."""
    name = os.path.basename(place)
    if package := _package_of(place.rpartition(":")[0]):
        return os.path.join(package, name)
    relative = place.removeprefix(os.getcwd() + os.sep)
    return relative if len(relative) <= _PATH_WIDTH else name
