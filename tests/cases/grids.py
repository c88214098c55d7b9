"""The rows of interpolate, spread and the non-uniform FFTs."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxops
from cases.grid_oracles import frequencies, interpolated, painted
from cases.row import Case, Vary, draw

_SHAPE = 3, 2
_OPTIONS = {"kernel": "bspline5", "mode": "fill"}


def _quintic(distance):
    """As a sum of truncated powers, of which no derivative up to the fourth jumps."""
    size = jnp.where(distance < 0, -distance, distance)
    powers = (jnp.where(size < k, k - size, 0) ** 5 for k in (3, 2, 1))
    return sum(factor * power for factor, power in zip((1, -6, 15), powers)) / 120


def _weights(points, dtype):
    """``[..., *_SHAPE]``."""
    points = points.astype(jnp.promote_types(jnp.finfo(dtype).dtype, "f4"))
    rows, columns = (
        _quintic(points[..., k, None] - jnp.arange(n, dtype=points.dtype))
        for k, n in enumerate(_SHAPE)
    )
    return rows[..., :, None] * columns[..., None, :]


def _read(grid, points):
    return (_weights(points, grid.dtype)[..., None] * grid).sum((-3, -2)).astype(grid.dtype)


def _paint(values, points):
    terms = _weights(points, values.dtype) * values[..., None, None]
    return terms.reshape(-1, *_SHAPE).sum(0).astype(values.dtype)


def _transform(op, *operands, **options):
    is_wide = any(jnp.finfo(jnp.result_type(x)).bits == 64 for x in operands)
    return op(*operands, eps=1e-14 if is_wide else 1e-6, **options)


def _waves(xp, sign, size, x, source):
    """``[size, M]``."""
    real = xp.finfo(xp.result_type(source, x, "c8")).dtype
    return xp.exp(sign * 1j * xp.asarray(frequencies(size), real)[:, None] * x.astype(real))


def _first(xp, source, x):
    return (source[..., None, :] * _waves(xp, 1, 3, x, source)).sum(-1)


def _second(xp, source, x):
    return (source[..., None] * _waves(xp, -1, 3, x, source)).sum(-2)


_Row = functools.partial(Case, auto_takes_kernel=True, tpu_kernels=False, cpu_kernel_splits=True)
_VARY = Vary.HALF | Vary.COMPLEX, Vary.HALF

ROWS = [
    _Row(
        "interpolate",
        functools.partial(jaxops.interpolate, **_OPTIONS),
        functools.partial(interpolated, **_OPTIONS),
        _read,
        lambda rng, shape: (draw(rng, (*_SHAPE, 2)), draw(rng, (*shape, 2)) + 1),
        primitives=(jaxops.interpolate_p,),
        whole=(0,),
        vary=_VARY,
    ),
    _Row(
        "spread",
        functools.partial(jaxops.spread, shape=_SHAPE, **_OPTIONS),
        functools.partial(painted, shape=_SHAPE, **_OPTIONS),
        _paint,
        lambda rng, shape: (draw(rng, shape), draw(rng, (*shape, 2)) + 1),
        primitives=(jaxops.spread_p,),
        whole_result=True,
        vary=_VARY,
    ),
    _Row(
        "nufft1",
        functools.partial(_transform, functools.partial(jaxops.nufft1, 3)),
        functools.partial(_first, np),
        functools.partial(_first, jnp),
        lambda rng, shape: (draw(rng, (*shape, 2)), 4 * draw(rng, (2,))),
        primitives=(jaxops.nufft1_p,),
        variant=True,
        whole=(1,),
        vary=_VARY,
    ),
    _Row(
        "nufft2",
        functools.partial(_transform, jaxops.nufft2),
        functools.partial(_second, np),
        functools.partial(_second, jnp),
        lambda rng, shape: (draw(rng, (*shape, 3)), 4 * draw(rng, (2,))),
        primitives=(jaxops.nufft2_p,),
        whole=(1,),
        vary=_VARY,
    ),
]
