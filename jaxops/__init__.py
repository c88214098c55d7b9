"""JAX ops for exact phases, deterministic sums over indices, interpolation and non-uniform FFTs.

`accelerate` applies the ops to code that was not written for them.
"""

import sys

from jaxops import _pickles
from jaxops._accelerate.api import accelerate, explain
from jaxops._accelerate.report import Site, Sites
from jaxops._core.shape import FeatureShape, Shape
from jaxops._ops.exp import exp, exp_p
from jaxops._ops.grid.interpolate import interpolate, spread
from jaxops._ops.grid.nufft import nufft1, nufft2
from jaxops._ops.grid.nufft_primitives import nufft1_p, nufft2_p
from jaxops._ops.grid.primitives import interpolate_p, spread_p
from jaxops._ops.indexing.gather import gather, take_along_axis
from jaxops._ops.indexing.gather_reduce import gather_reduce
from jaxops._ops.indexing.primitives.edges import gather_dot_p, gather_max_p, gather_sum_p
from jaxops._ops.indexing.primitives.extrema import segment_reduce_p
from jaxops._ops.indexing.primitives.slices import gather_p, scatter_add_p
from jaxops._ops.indexing.quantized import Quantized
from jaxops._ops.indexing.scatter_add import scatter_add
from jaxops._ops.indexing.segments import (
    segment_max,
    segment_mean,
    segment_min,
    segment_softmax,
    segment_sum,
)
from jaxops._ops.neg import neg, neg_p
from jaxops._ops.phase.phasor import phasor, phasor_p
from jaxops._ops.phase.phasor_sum import phasor_sum, phasor_sum_p
from jaxops._ops.phase.polar import polar, polar_p
from jaxops._ops.phase.rotate import rotate, rotate_p
from jaxops._ops.phase.split import Split, split
from jaxops._ops.phase.to_polar import abs2, to_polar, to_polar_p
from jaxops._vendor.plan import Plan, Status, StatusCode, plan, validate

__all__ = [
    "FeatureShape",
    "Plan",
    "Quantized",
    "Shape",
    "Site",
    "Sites",
    "Split",
    "Status",
    "StatusCode",
    "abs2",
    "accelerate",
    "exp",
    "exp_p",
    "explain",
    "gather",
    "gather_dot_p",
    "gather_max_p",
    "gather_p",
    "gather_reduce",
    "gather_sum_p",
    "interpolate",
    "interpolate_p",
    "neg",
    "neg_p",
    "nufft1",
    "nufft1_p",
    "nufft2",
    "nufft2_p",
    "phasor",
    "phasor_p",
    "phasor_sum",
    "phasor_sum_p",
    "plan",
    "polar",
    "polar_p",
    "rotate",
    "rotate_p",
    "scatter_add",
    "scatter_add_p",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_reduce_p",
    "segment_softmax",
    "segment_sum",
    "split",
    "spread",
    "spread_p",
    "take_along_axis",
    "to_polar",
    "to_polar_p",
    "validate",
]

_pickles.publish(sys.modules[__name__])
