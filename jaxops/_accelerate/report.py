"""What `explain` returns."""

import dataclasses
import functools
import os
import sysconfig
from typing import Any

from jaxops._accelerate.graph import JAX_FOLDER, Equation

_OURS = os.path.dirname(__file__) + os.sep


@dataclasses.dataclass(frozen=True)
class Site:
    """A place in a program that `accelerate` looks at.

    Attributes:
        source: the file and the line of the innermost call that is not in an installed package.
        pattern: what the program does there.
        op: the name of the jaxops function that takes over, or None.
        reason: why it does, or why the site is left alone.
    """

    source: str
    pattern: str
    op: str | None
    reason: str


class Sites(tuple[Site, ...]):
    """A sequence of `Site`s, which prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "There is no gather, scatter or phase factor in this function."
        here = os.getcwd() + os.sep
        rows = [("source", "pattern", "op", "reason")]
        rows += [(s.source.removeprefix(here), s.pattern, s.op or "-", s.reason) for s in self]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@functools.cache
def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or to an installed package."""
    is_standard = path.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
    return is_standard or "site-packages" in path or "dist-packages" in path


def source_of(eqn: Equation) -> str:
    """The `Site.source` of an equation. Failing a line of the user's, it is a library's."""
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    frames = [frame for frame in frames if not frame.file_name.startswith((JAX_FOLDER, _OURS))]
    frame = min(frames, key=lambda frame: is_installed(frame.file_name), default=None)
    return f"{frame.file_name}:{frame.line_num}" if frame else "unknown"
