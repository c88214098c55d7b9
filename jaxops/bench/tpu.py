"""The TPU compiler without a TPU: devices to compile for, and its estimates of run time."""

import functools
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

GENERATIONS = ("v5e", "v6e")

# What libtpu would otherwise ask of a cloud metadata server. The topology decides the target chip.
_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_ESTIMATE = re.compile(r'"estimated_cycles":"(\d+)"')
_NOT_ESTIMATED = re.compile(
    r'custom_call_target="tpu_custom_call"| (while|conditional|sort|gather|scatter)\('
    rf'|"estimated_cycles":"{2**63 - 1}"'  # What work for another kind of core is marked with.
)


@functools.cache
def devices(generation: str) -> tuple[Any, ...]:
    """The four chips of a 2x2 slice. Programs compile for them, and cannot run on them."""
    if generation not in GENERATIONS:
        raise ValueError(f"the TPU generation must be one of {GENERATIONS}; got {generation!r}.")
    if importlib.util.find_spec("libtpu") is None:
        raise ModuleNotFoundError(
            'compiling for a TPU needs libtpu. Install it with: pip install "jax[tpu]"',
            name="libtpu",
        )
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    return tuple(topologies.get_topology_desc(f"{generation}:2x2", "tpu").devices)


def device(generation: str) -> Any:
    """One "v5e" or "v6e" chip to compile for."""
    return devices(generation)[0]


def compiled_text(function: Callable[..., Any], specs: Sequence[Any], device: Any) -> str:
    """The optimised HLO of ``function(*specs)``. Only the specs' shapes and dtypes are read."""
    sharding = NamedSharding(Mesh([device], ("chip",)), jax.P())
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), specs
    )
    return jax.jit(function).lower(*placed).compile().as_text() or ""


def estimated_cycles(function: Callable[..., Any], specs: Sequence[Any], device: Any) -> int | None:
    """The sum of the compiler's estimates for ``function(*specs)``. It is not a timing.

    None where a sum would mislead: a Pallas kernel, a sort, a gather and a scatter have no
    estimate, and a loop or a branch has no count of its runs. Copies, and joining the parts of a
    complex result, have none either and are left out.
    """
    text = compiled_text(function, specs, device)
    estimates = _ESTIMATE.findall(text)
    return sum(map(int, estimates)) if estimates and not _NOT_ESTIMATED.search(text) else None
