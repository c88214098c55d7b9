"""The rewrite patterns, by primitive.

A pattern is a function of an equation and its `Graph`. `rewrite.py` describes its result.
"""

from collections.abc import Mapping, Sequence

from jaxops._accelerate.patterns import extremes, gathers, phases, scatters, softmax, sums
from jaxops._accelerate.rewrite import Pattern

_SQUARES = "integer_pow", "square", "pow", "mul"

PATTERNS: Mapping[str, Sequence[Pattern]] = {
    "gather": [gathers.gather],
    "dynamic_slice": [gathers.one_slice],
    "scatter-add": [extremes.gradient, sums.into_segments, scatters.add],
    "scatter-sub": [sums.into_segments, scatters.add],
    "scatter-max": [softmax.maximum, extremes.of_rows, scatters.extreme],
    "scatter-min": [extremes.of_rows, scatters.extreme],
    "scatter-mul": [scatters.multiply],
    "scatter": [scatters.assign],
    "select_and_scatter_add": [scatters.pooling_gradient],
    **{name: [scatters.pooling] for name in ("reduce_window_max", "reduce_window_min")},
    **{name: [scatters.into_ref] for name in ("addupdate", "swap")},
    "get": [scatters.from_ref],
    "reduce_sum": [sums.over_axes],
    "dot_general": [sums.over_axes],
    "add_any": [softmax.gradient],
    **{name: [phases.squared_length] for name in _SQUARES},
    "exp": [phases.exponential],
    "complex": [phases.from_parts],
    "add": [phases.from_sum],
    "sub": [phases.from_sum],
}
"""For each of JAX's primitives, the patterns rooted at it, in the order in which they are tried."""

STARTS = PATTERNS.keys() - {"reduce_sum", "dot_general", "add", "add_any", "sub", *_SQUARES} | {
    "sin",
    "abs",
}
"""Every match includes one of these primitives, so a jaxpr without them can be skipped."""
