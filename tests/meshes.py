"""Meshes of virtual CPU devices, and the collectives of a program compiled for them."""

import math
import re

import jax
from jax.sharding import NamedSharding

COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\("
)


def cpu_mesh(kind, second=None):
    return jax.make_mesh((4, 2), ("x", "y"), (kind, second or kind), devices=jax.devices("cpu"))


def place(mesh, args, in_specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, in_specs)]


def collectives_in(compiled):
    """The kind of each collective, and the bytes of its result."""
    return [
        (kind, max(int(bits or 8), 8) // 8 * math.prod(map(int, filter(None, dims.split(",")))))
        for types, kind in COLLECTIVE.findall(compiled.as_text())
        for bits, dims in re.findall(r"[a-z](\d*)\[([\d,]*)\]", types)
    ]


def collectives(function, *args):
    return collectives_in(jax.jit(function).lower(*args).compile())


def float_scatter_adds(text):
    """The scatters in StableHLO that add floats, and so have no fixed order on a GPU."""
    bodies = re.findall(r'"stablehlo.scatter".*?stablehlo.return', text, re.DOTALL)
    return [body for body in bodies if re.search(r"stablehlo.add .*tensor<b?f\d+>", body)]
