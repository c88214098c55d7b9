"""interpolate and spread."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.elementwise import broadcast_like
from jaxops._core.errors import check_option
from jaxops._core.op import Call, Implementation, Request, op
from jaxops._core.operands import check_number, convert, operand
from jaxops._core.primitive import bind
from jaxops._math.dtypes import working_dtype
from jaxops._math.lattice import MODES, Lattice
from jaxops._math.stencils import STENCILS
from jaxops._ops.grid.dims import GridDims
from jaxops._ops.grid.points import check_size, checked_shape, float_parts
from jaxops._ops.grid.primitives import interpolate_p, spread_p
from jaxops._ops.indexing.options import OutSharding, frozen, shared_params
from jaxops._ops.indexing.sharding.pending_sums import second_phase
from jaxops._ops.phase.factors import as_planned, keep_bits
from jaxops._ops.phase.split import Split

Kernel = Literal["nearest", "linear", "cubic", "bspline2", "bspline3", "bspline4", "bspline5"]
Mode = Literal["fill", "clip", "wrap"]


def _options(name: str, kernel: Any, mode: Any, *shared: Any, **others: Any) -> tuple:
    check_option(name, "kernel", kernel, STENCILS)
    check_option(name, "mode", mode, MODES)
    return frozen(kernel=kernel, mode=mode, **shared_params(name, *shared), **others)


def _conform(arguments: Mapping[str, Any], operands: tuple, planned: tuple) -> tuple:
    """Lets a plan that was made with a Python float as its `fill_value` take a Python integer."""
    grid, points, fill = as_planned("interpolate", arguments, operands, planned)
    number, form = arguments.get("fill_value"), planned[2]
    is_float = form is not None and form.dtype == jnp.result_type(float)
    return grid, points, float(number) if is_float and isinstance(number, int) else fill


@op("grid", "points", "fill_value", remembered=("fill_value",), conform=_conform)
def interpolate(
    grid: ArrayLike,
    points: ArrayLike | Split,
    *,
    kernel: Kernel = "linear",
    mode: Mode = "fill",
    fill_value: ArrayLike = 0,
    deterministic: bool = True,
    implementation: Implementation = "auto",
    out_sharding: OutSharding = None,
) -> Call[Array]:
    """Interpolates a regular grid of one to three dimensions at arbitrary points.

    Use it in place of ``map_coordinates``, for example to warp an image or to sample a field. It
    has derivatives of any order in `grid`, `points` and `fill_value`. At a knot of the
    interpolation kernel, the derivative is the right-hand one. The gradient in `grid` is computed
    by `spread`.

    Args:
        grid: the samples, ``[*shape, *channels]``, real or complex. Integers are converted to the
            default float dtype.
        points: the coordinates, ``[..., D]``, in index units: sample ``k`` of an axis lies at
            ``k``. The last axis is required even if ``D`` is 1. A `Split` or a NumPy float64 array
            is not rounded to float32. A point with a NaN coordinate gives NaN.
        kernel: the interpolation kernel. "nearest" rounds a tie up. "linear" is multilinear.
            "cubic" is Catmull-Rom, which passes through the samples. "bspline2" to "bspline5" are
            B-splines that smooth the samples, like SciPy's ``map_coordinates`` of that order with
            ``prefilter=False``.
        mode: how the grid is extended beyond its edges. "fill" pads it with `fill_value`, "clip"
            repeats the edge value, and "wrap" makes it periodic. With "wrap", an infinite
            coordinate gives NaN.
        fill_value: a scalar, which may be traced. It contributes nothing where its interpolation
            weight is 0, even if it is NaN.
        deterministic: whether the gradient in `grid` is summed in a fixed order.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.
        out_sharding: the result's sharding on an explicit mesh. By default the result is sharded
            like the points.

    Returns:
        ``[..., *channels]``, with the dtype of `grid`.

    Examples:
        >>> samples = jnp.array([4.0, 2.0, 8.0])
        >>> print(interpolate(samples, jnp.array([[0.5], [2.0], [2.75]])))
        [3. 8. 2.]
        >>> print(interpolate(samples, jnp.array([2.5]), mode="wrap"))
        6.0
    """
    options = _options("interpolate", kernel, mode, deterministic, out_sharding)
    is_default = isinstance(fill_value, int) and fill_value == 0
    fill = None if is_default else operand("interpolate", "fill_value", fill_value)
    operands = (
        operand("interpolate", "grid", grid),
        keep_bits("interpolate", "points", points),
        fill,
    )
    return Call(_interpolate, operands, implementation, options)


@op("values", "points", conform=functools.partial(as_planned, "spread"))
def spread(
    values: ArrayLike,
    points: ArrayLike | Split,
    shape: int | Sequence[int],
    *,
    kernel: Kernel = "linear",
    mode: Mode = "fill",
    deterministic: bool = True,
    implementation: Implementation = "auto",
    out_sharding: OutSharding = None,
) -> Call[Array]:
    """Adds each value to the cells around its point. It is the adjoint of `interpolate`.

    Particle-mesh codes call this painting or mass assignment, and know the kernels "linear",
    "bspline2" and "bspline3" as CIC, TSC and PCS. The sums stay accurate even if every point falls
    in one cell, and sums of 16-bit floats are rounded only once. The op has derivatives of any
    order in `values` and `points`.

    Args:
        values: ``[..., *channels]``, or one scalar that all the points share. Integers are
            converted to the default float dtype.
        points: ``[..., D]``, as for `interpolate`. A point with a NaN coordinate puts a NaN in the
            grid.
        shape: the size of the grid along each of its ``D`` axes.
        kernel: as for `interpolate`.
        mode: how a contribution beyond an edge is handled. "fill" drops it, "clip" adds it to the
            edge cell, and "wrap" treats the grid as periodic.
        deterministic: whether each run gives the same bits. False allows a GPU's atomics.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.
        out_sharding: the result's sharding on an explicit mesh. By default the spatial axes are not
            sharded.

    Returns:
        ``[*shape, *channels]``, with the dtype of `values`.

    Examples:
        >>> print(spread(1.0, jnp.array([[0.25], [2.5]]), (3,), mode="wrap"))
        [1.25 0.25 0.5 ]
    """
    sizes = checked_shape("spread", "shape", shape)
    options = _options("spread", kernel, mode, deterministic, out_sharding, shape=sizes)
    operands = operand("spread", "values", values), keep_bits("spread", "points", points)
    return Call(_spread, operands, implementation, options)


def _inexact(op: str, name: str, x: Array) -> Array:
    check_number(op, name, x)
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
    return convert(x, dtype, weak_type=False)


def _located(op: str, points: Array | Split) -> list[Array]:
    parts = float_parts(op, "points", points)
    if parts[0].shape[-1:] not in ((1,), (2,), (3,)):
        raise ValueError(
            f"{op}: points must have the shape [..., D], with D from 1 to 3; got {parts[0].shape}. "
            "For points on a line, pass points[..., None]."
        )
    return parts


def _params(request: Request, shape: tuple, listed: int, channels: int) -> dict[str, Any]:
    options = dict(request.options)
    check_size(options["op"], "a grid", shape)
    lattice = Lattice(shape, STENCILS[options.pop("kernel")], options.pop("mode"))
    options.pop("shape", None)
    dims = GridDims(0, listed, len(shape), channels)
    return (
        options | request.route | {"lattice": lattice, "dims": dims, "orders": ((0,) * len(shape),)}
    )


@second_phase
def _interpolate(request: Request, grid: Array, points: Array | Split, fill: Any) -> Array:
    has_fill = fill is not None and dict(request.options)["mode"] == "fill"
    fill, weak_type = (
        jnp.zeros((), np.float32) if fill is None else fill,
        jax.typeof(grid).weak_type,
    )
    grid, parts = _inexact("interpolate", "grid", grid), _located("interpolate", points)
    *listed, rank = parts[0].shape
    shape, channels = grid.shape[:rank], grid.shape[rank:]
    if len(shape) < rank:
        raise ValueError(
            f"interpolate: grid must have an axis for each of the {rank} coordinates of a point, "
            f"and then any channels; got the shape {grid.shape}. For points on a line, pass "
            "points[..., None]."
        )
    check_number("interpolate", "fill_value", fill)
    if fill.ndim:
        raise ValueError(f"interpolate: fill_value must be a scalar; got the shape {fill.shape}.")
    if fill.dtype.kind == "c" and grid.dtype.kind != "c":
        raise TypeError(f"interpolate: fill_value must be real, as grid is; got {fill.dtype}.")
    if 0 in shape:
        grid = _one_cell_of_fill(request, grid, rank, fill, 0 in listed)
    fill = jnp.broadcast_to(convert(fill, working_dtype(grid.dtype), weak_type=False), channels)
    params = _params(request, grid.shape[:rank], len(listed), len(channels))
    [values] = bind(
        interpolate_p, grid, fill, *parts, has_fill=has_fill, dtype=grid.dtype, **params
    )
    return convert(values, values.dtype, weak_type)


def _one_cell_of_fill(request: Request, grid: Array, rank: int, fill: Array, unread: bool) -> Array:
    """Replaces an empty grid with a single cell that holds the fill value."""
    if (mode := dict(request.options)["mode"]) != "fill" and not unread:
        raise ValueError(
            f"interpolate: the mode {mode!r} needs a grid with at least one cell; got the shape "
            f"{grid.shape}."
        )
    return jnp.broadcast_to(fill.astype(grid.dtype), (*[1] * rank, *grid.shape[rank:]))


@second_phase
def _spread(request: Request, values: Array, points: Array | Split) -> Array:
    weak_type = jax.typeof(values).weak_type
    values, parts = _inexact("spread", "values", values), _located("spread", points)
    (*listed, rank), shape = parts[0].shape, dict(request.options)["shape"]
    if len(shape) != rank:
        raise ValueError(
            f"spread: shape must have a length for each of the {rank} coordinates of a point; got "
            f"{shape}. Channels come from values, and are no part of it."
        )
    if values.ndim and values.shape[: len(listed)] != tuple(listed):
        raise ValueError(
            f"spread: values must be a scalar, or have a shape that starts with {tuple(listed)}, "
            f"as that of points does; got {values.shape}."
        )
    dtype = values.dtype
    if not values.ndim:  # The gradient of a 16-bit scalar is then rounded once.
        like = jax.typeof(parts[0])
        sharding = like.sharding.update(spec=jax.P(*like.sharding.spec.partitions[:-1]))
        like = like.update(shape=tuple(listed), sharding=sharding)
        values = broadcast_like(values.astype(working_dtype(dtype)), like)
    params = _params(request, shape, len(listed), values.ndim - len(listed))
    return convert(bind(spread_p, values, *parts, dtype=dtype, **params), dtype, weak_type)
