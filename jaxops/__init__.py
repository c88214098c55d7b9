"""Fast, accurate JAX primitives: polar, exp, neg, gather and exact phases."""

from jaxops._ops.exp import exp, exp_p
from jaxops._ops.gather import gather
from jaxops._ops.gather_scatter import gather_p, scatter_add_p
from jaxops._ops.neg import neg, neg_p
from jaxops._ops.phasor import Split, phasor, phasor_p, split
from jaxops._ops.polar import polar, polar_p
from jaxops._ops.to_polar import abs2, to_polar, to_polar_p
from jaxops._plan import Plan, Status, StatusCode, plan, validate
from jaxops._quantized import Quantized
from jaxops._shape import FeatureShape, Shape

__all__ = [
    "FeatureShape",
    "Plan",
    "Quantized",
    "Shape",
    "Split",
    "Status",
    "StatusCode",
    "abs2",
    "exp",
    "exp_p",
    "gather",
    "gather_p",
    "neg",
    "neg_p",
    "phasor",
    "phasor_p",
    "plan",
    "polar",
    "polar_p",
    "scatter_add_p",
    "split",
    "to_polar",
    "to_polar_p",
    "validate",
]
