"""Keeps stored pickles loadable. A pickle names the module of each class and function in it."""

import sys
from types import ModuleType

_EARLIER_MODULES = (
    # Version 0.1.
    "_ops.exp",
    "_ops.gather",
    "_ops.neg",
    "_ops.phasor",
    "_ops.polar",
    "_ops.to_polar",
    "_plan",
    "_quantized",
    "_shape",
    # Version 0.2.
    "_accelerate.api",
    "_accelerate.report",
    "_core.shape",
    "_ops.indexing.gather",
    "_ops.indexing.gather_reduce",
    "_ops.indexing.quantized",
    "_ops.indexing.scatter_add",
    "_ops.indexing.segments",
    "_ops.phase.phasor",
    "_ops.phase.phasor_sum",
    "_ops.phase.polar",
    "_ops.phase.rotate",
    "_ops.phase.split",
    "_ops.phase.to_polar",
    "_vendor.plan",
)
"""The private modules that the pickles of earlier versions name."""


def publish(package: ModuleType) -> None:
    """Makes new pickles name only `package`, and aliases removed modules to it for old pickles."""
    for name in package.__all__:
        if callable(thing := getattr(package, name)):
            thing.__module__ = package.__name__
    for path in _EARLIER_MODULES:
        sys.modules.setdefault(f"{package.__name__}.{path}", package)
