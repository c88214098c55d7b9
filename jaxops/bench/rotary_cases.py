"""rotate as a rotary embedding, with its phases given."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.bench.data import few, host, relative_error, uniform
from jaxops.bench.workload import Cases, Workload, backward, on_cpu, torch_backward, torch_forward


def _halves(xp: Any, x: Any, z: Any) -> Any:
    a, b = x[..., :64], x[..., 64:]
    return xp.concatenate([a * z.real - b * z.imag, a * z.imag + b * z.real], -1)


def _adjacent(xp: Any, x: Any, z: Any) -> Any:
    a, b = x[..., ::2], x[..., 1::2]
    return xp.stack([a * z.real - b * z.imag, a * z.imag + b * z.real], -1).reshape(x.shape)


def _halves_rounded_first(x: Array, z: Array) -> Array:
    a, b = jnp.split(x, 2, -1)
    turned = a * z.real - b * z.imag, a * z.imag + b * z.real
    return jnp.concatenate([y.astype(x.dtype) for y in turned], -1)


def _complex_product(x: Array, z: Array) -> Array:
    pairs = x.astype(np.float32).reshape(*x.shape[:-1], -1, 2)
    turned = lax.complex(pairs[..., 0], pairs[..., 1]) * z
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape).astype(x.dtype)


def _torch_complex_product(torch: Any, x: Any, z: Any) -> Any:
    turned = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * z
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


def _rotary(pairs: Any, dtype: Any, direction: str) -> Workload:
    shape = (1, 512, 32, 128) if on_cpu() else (8, 4096, 32, 128)
    x = uniform(0, shape, 1, dtype)
    phases = np.arange(shape[1])[:, None, None] * 10000 ** (-np.arange(64) / 64)
    z = jnp.asarray(np.exp(1j * phases), np.complex64)
    slices = _halves if pairs == "halves" else _adjacent
    ours: Any = functools.partial(jaxops.rotate, pairs=pairs)
    jax_forms: dict[str, Any] = {"slices": lambda x, z: slices(jnp, x, z).astype(x.dtype)}
    torch_forms = {"slices": lambda torch, x, z: slices(torch, x, z).to(x.dtype)}
    if pairs == "halves":
        jax_forms["slices, rounded first"] = _halves_rounded_first
    else:
        jax_forms["complex product"] = _complex_product
        torch_forms["complex product"] = _torch_complex_product

    forward = direction == "forward"
    operands = (x, z) if forward else (x, z, uniform(1, shape, 1, dtype))
    factors = host(z)[:, 0] if forward else host(z)[:, 0].conj()
    expected = slices(np, few(x if forward else operands[-1], 2), factors)
    if not forward:
        ours = backward(ours, 1)
        jax_forms = {name: backward(form, 1) for name, form in jax_forms.items()}
    return Workload(
        operands,
        lambda _, *operands: ours(*operands),
        jax_forms,
        {
            name: torch_forward(form) if forward else torch_backward(form, 1)
            for name, form in torch_forms.items()
        },
        lambda y: relative_error(few(y if forward else y[0], 2), expected),
        tolerance=2 * float(jnp.finfo(dtype).eps),
        traffic=2 * x.nbytes,
        routed=False,
    )


CASES: Cases = {
    f"rotate/{direction}/{pairs}/{np.dtype(dtype)}": functools.partial(
        _rotary, pairs, dtype, direction
    )
    for direction in ("forward", "backward")
    for pairs in ("halves", "adjacent")
    for dtype in (jnp.bfloat16, np.float32)
}
