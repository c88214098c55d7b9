"""What jaxops knows of each model of CUDA GPU."""

import re
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    """The properties of a GPU that decide how an op is computed on it.

    Attributes:
        capability: the compute capability, or None if it is not known.
        fast_float64: whether float64 runs at half the speed of float32. On the other models it runs
            at 1/32 of that speed or less, even on some that have the same compute capability.
    """

    capability: float | None
    fast_float64: bool = False


# The first pattern that matches whole words of a device's kind applies. The order matters for
# workstation cards: "RTX 2000 Ada" and "Quadro RTX 4000" are not of the RTX 20 and 40 series.
_MODELS = {
    "V100S?|GV100|TITAN V": Gpu(7.0, fast_float64=True),
    r"L4|L20|L40S?|RTX \d+ (SFF )?Ada": Gpu(8.9),
    r"T4|Quadro RTX \d+|TITAN RTX|RTX 20\d0": Gpu(7.5),
    "A30|A100|A800": Gpu(8.0, fast_float64=True),
    r"RTX 40\d0": Gpu(8.9),
    r"A2|A10G?|A16|A40|RTX 30\d0|RTX A\d+": Gpu(8.6),
    "H100|H200|GH200": Gpu(9.0, fast_float64=True),
    "H20|H800": Gpu(9.0),
    "B200|GB200": Gpu(10.0, fast_float64=True),
    "B300|GB300": Gpu(10.3),
    r"RTX 50\d0|RTX PRO \d+": Gpu(12.0),
}


def describe(device: Any) -> Gpu:
    """The properties of a device, or of a `jax.sharding.AbstractDevice`, which has only a kind."""
    matches = (
        gpu for names, gpu in _MODELS.items() if re.search(rf"\b({names})\b", device.device_kind)
    )
    gpu = next(matches, Gpu(None))
    reported = getattr(device, "compute_capability", None)
    return gpu if reported is None else gpu._replace(capability=float(reported))
