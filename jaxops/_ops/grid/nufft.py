"""nufft1 and nufft2."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxops._core.elementwise import broadcast_like
from jaxops._core.labels import Partition
from jaxops._core.op import Call, Implementation, Request, op
from jaxops._core.operands import check_number, convert, operand
from jaxops._core.primitive import bind
from jaxops._grids.fine_grid import LEAST_EPS, fine_size
from jaxops._grids.spectrum import Modes
from jaxops._ops.grid.nufft_primitives import nufft1_p, nufft2_p
from jaxops._ops.grid.points import check_size, checked_shape, float_parts
from jaxops._ops.indexing.options import OutSharding, frozen, shared_params
from jaxops._ops.indexing.sharding.pending_sums import second_phase
from jaxops._ops.phase.factors import as_planned, complex_dtype, keep_bits
from jaxops._ops.phase.split import Split


@op("source", "points", is_variadic=True, conform=functools.partial(as_planned, "nufft1"))
def nufft1(
    output_shape: int | Sequence[int],
    source: ArrayLike,
    *points: ArrayLike | Split,
    iflag: int = 1,
    eps: float = 1e-6,
    modeord: int = 0,
    deterministic: bool = True,
    implementation: Implementation = "auto",
    out_sharding: OutSharding = None,
) -> Call[Array]:
    """The type-1 non-uniform FFT, from points to Fourier modes, in one to three dimensions.

    It computes ``f[..., k] = sum_j source[..., j] * exp(iflag * 1j * dot(k, x[j]))``, and takes the
    arguments of jax-finufft. For a random source, the relative L2 error is at most ``2 * eps``,
    measured against the exact sum at the points' stored floating-point values. That bound holds for
    any number of modes, and in float32 too. First and second derivatives in the points are accurate
    to ``10 * eps``.

    Args:
        output_shape: the number of modes on each axis.
        source: the strengths, ``[..., M]``, real or complex. Its first axes match the leading axes
            of the points. Any further leading axes are channels, such as coils, which share the
            per-point work.
        *points: the coordinates, as one ``[..., M]`` array for each dimension. They are in radians,
            and may have any magnitude. A `Split` or a NumPy float64 array is not rounded to
            float32. A point that is NaN or infinite makes every mode NaN.
        iflag: the sign of the exponent, 1 or -1.
        eps: the tolerance. It may be as small as 1e-6 for complex64, and 1e-14 for complex128.
        modeord: the order of the modes. With 0, the frequencies on an axis of ``n`` modes increase
            from ``-(n // 2)``. With 1 they are in the order of `jax.numpy.fft.fft`.
        deterministic: whether each run gives the same bits. False allows a GPU's atomics.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.
        out_sharding: the result's sharding on an explicit mesh. By default the mode axes are not
            sharded.

    Returns:
        ``[..., *output_shape]``: complex64, or complex128 if JAX would promote an operand to that.

    Examples:
        >>> x = jnp.arange(8) * (jnp.pi / 4)
        >>> print(abs(nufft1(5, jnp.cos(2 * x), x)).round(4))
        [4. 0. 0. 0. 4.]
    """
    shape = checked_shape("nufft1", "output_shape", output_shape)
    options = _options("nufft1", iflag, eps, modeord, deterministic, out_sharding, shape=shape)
    return Call(_nufft1, _operands("nufft1", source, points), implementation, options)


@op("source", "points", is_variadic=True, conform=functools.partial(as_planned, "nufft2"))
def nufft2(
    source: ArrayLike,
    *points: ArrayLike | Split,
    iflag: int = -1,
    eps: float = 1e-6,
    modeord: int = 0,
    deterministic: bool = True,
    implementation: Implementation = "auto",
    out_sharding: OutSharding = None,
) -> Call[Array]:
    """The type-2 non-uniform FFT, from Fourier modes to points, in one to three dimensions.

    It computes ``c[..., j] = sum_k source[..., k] * exp(iflag * 1j * dot(k, x[j]))``, with the same
    accuracy as `nufft1`. With the default `iflag` of each, it is the adjoint of `nufft1`.

    Args:
        source: ``[..., *modes]``, real or complex, with leading axes as for `nufft1`.
        *points: the coordinates, as for `nufft1`. A point that is NaN or infinite gives NaN only in
            its own element of the result.
        iflag: the sign of the exponent, 1 or -1.
        eps: as for `nufft1`.
        modeord: as for `nufft1`.
        deterministic: whether the gradient in `source` is summed in a fixed order.
        implementation: "auto", "xla", "pallas" or "llvm". The gradient uses the same one.
        out_sharding: the result's sharding on an explicit mesh. By default the result is sharded
            like the points.

    Returns:
        ``[..., M]``, with the dtype that `nufft1` would have.

    Examples:
        >>> cosine = jnp.array([0.5, 0.0, 0.5])
        >>> print(nufft2(cosine, jnp.array([0.0, 1.0])).real.round(4))
        [1.     0.5403]
    """
    options = _options("nufft2", iflag, eps, modeord, deterministic, out_sharding)
    return Call(_nufft2, _operands("nufft2", source, points), implementation, options)


def _options(op: str, iflag: Any, eps: Any, modeord: Any, *shared: Any, **others: Any) -> tuple:
    for name, value, accepted in ("iflag", iflag, (1, -1)), ("modeord", modeord, (0, 1)):
        if not isinstance(value, numbers.Real) or value not in accepted:
            raise ValueError(
                f"{op}: {name} must be {accepted[0]} or {accepted[1]}, and not traced; got "
                f"{value!r}."
            )
    if not isinstance(eps, numbers.Real) or not 0 < float(eps) < 1:
        raise ValueError(
            f"{op}: eps must be a number between 0 and 1, and not traced; got {eps!r}."
        )
    modes = int(iflag), int(modeord), float(eps)
    return frozen(modes=modes, **shared_params(op, *shared), **others)


def _every_bit(op: str, points: Any) -> Any:
    """`keep_bits`, with a third part for a float64. An angle of 1e9 needs all of its 53 bits."""
    kept = keep_bits(op, "points", points)
    if not isinstance(kept, Split) or getattr(points, "dtype", None) != np.float64:
        return kept
    if isinstance(points, jax.ShapeDtypeStruct):
        return kept, kept.low
    with np.errstate(invalid="ignore", under="ignore"):
        return kept, np.nan_to_num(points - kept.high - kept.low).astype(np.float32)


def _operands(op: str, source: Any, points: Sequence[Any]) -> tuple:
    if not 1 <= len(points) <= 3:
        error = ValueError if points else TypeError
        raise error(
            f"{op}: there must be 1 to 3 arrays of points, one for each axis; got {len(points)}."
        )
    return operand(op, "source", source), *(_every_bit(op, x) for x in points)


def _stacked(op: str, points: Sequence[Array | Split]) -> list[Array]:
    """The parts of the points, as ``[..., M, D]``."""
    axes = [float_parts(op, "points", x) for x in points]
    shapes = [parts[0].shape for parts in axes]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    if not rank or any(len(set(sizes) - {1}) > 1 for sizes in zip(*padded)):
        raise ValueError(
            f"{op}: the arrays of points must broadcast to one shape [..., M]; got "
            f"{', '.join(map(str, shapes))}."
        )
    axes = [[lax.broadcast_to_rank(part, rank) for part in parts] for parts in axes]
    dtype = max((parts[0].dtype for parts in axes), key=lambda dtype: dtype.itemsize)
    columns = (
        [(parts[k] if k < len(parts) else jnp.zeros_like(parts[0])).astype(dtype) for parts in axes]
        for k in range(max(map(len, axes)))
    )
    return [jnp.stack(_alike(own), -1) for own in columns]


def _alike(arrays: Sequence[Array]) -> list[Array]:
    """The arrays broadcast to a common shape and sharding."""
    labelled = [(jax.typeof(x), range(x.ndim)) for x in arrays]
    like = ShapedArray(jnp.broadcast_shapes(*(x.shape for x in arrays)), arrays[0].dtype)
    like = like.update(sharding=Partition(labelled).sharding(like, range(like.ndim)))
    return [broadcast_like(x, like) for x in arrays]


def _transform(request: Request, source: Array, points: Sequence[Array | Split]) -> Array:
    params = dict(request.options)
    op, rank, is_first = params["op"], len(points), params["op"] == "nufft1"
    check_number(op, "source", source)
    parts, dtype = _stacked(op, points), complex_dtype(source, *jax.tree.leaves(points))
    *batch, count, _ = parts[0].shape
    leading = source.ndim - (1 if is_first else rank)
    fits = leading >= len(batch) and (not is_first or source.shape[-1] == count)
    if not fits or any(1 not in pair and pair[0] != pair[1] for pair in zip(batch, source.shape)):
        last = count if is_first else f"{rank} axes of modes"
        raise ValueError(
            f"{op}: with points of the shape {(*batch, count)}, source must have their leading "
            f"axes {tuple(batch)}, then any channels, and then {last}; got the shape "
            f"{source.shape}."
        )
    modes = Modes(params.pop("shape", source.shape[leading:]), *params.pop("modes"))
    if len(modes.shape) != rank:
        raise ValueError(
            f"{op}: output_shape must have a length for each of the {rank} arrays of points; got "
            f"{modes.shape}."
        )
    if any(map(export.is_symbolic_dim, modes.shape)):
        raise ValueError(f"{op}: the number of modes cannot be symbolic; got {modes.shape}.")
    # A float32 1e-6 is a little less than the float64 one.
    if modes.eps < LEAST_EPS[dtype] * (1 - 1e-6):
        advice = " Enable x64 and pass 64-bit operands for less." * (dtype == np.complex64)
        raise ValueError(
            f"{op}: eps must be at least {LEAST_EPS[dtype]} for {dtype}; got {modes.eps}.{advice}"
        )
    fine = list(map(fine_size, modes.shape))
    check_size(op, f"the fine grid for the modes {modes.shape}, twice as long on each axis,", fine)
    parts = [jnp.expand_dims(x, range(len(batch), leading)) for x in parts]
    source, primitive = convert(source, dtype, weak_type=False), nufft1_p if is_first else nufft2_p
    return bind(primitive, source, *parts, modes=modes, summed=(), **params, **request.route)


@second_phase
def _nufft1(request: Request, source: Array, *points: Array | Split) -> Array:
    return _transform(request, source, points)


@second_phase
def _nufft2(request: Request, source: Array, *points: Array | Split) -> Array:
    return _transform(request, source, points)
