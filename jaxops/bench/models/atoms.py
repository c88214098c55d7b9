"""Atoms in a periodic box: jax-md's Lennard-Jones dynamics, and a potential on e3nn-jax."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.bench.models import step

_SPACING = 1.1
_SPECIES, _BASIS, _CUTOFF = 4, 8, 2.1


def _crystal(rng: np.random.Generator, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The cell and the position of each atom of a cubic lattice, shaken by 3% of its spacing."""
    cells = np.indices((side,) * 3).reshape(3, -1).T
    return cells, ((cells + rng.normal(0, 0.03, cells.shape)) % side * _SPACING).astype(np.float32)


def lennard_jones() -> step.Step:
    """Ten steps at constant energy, each of which also updates the sparse neighbour list."""
    from jax_md import energy, partition, simulate, space

    rng, side = np.random.default_rng(0), step.sized(32, 11)
    _, positions = _crystal(rng, side)
    displacement, shift = space.periodic(side * _SPACING)
    lists, potential = energy.lennard_jones_neighbor_list(
        displacement, side * _SPACING, format=partition.OrderedSparse
    )
    _, advance = simulate.nve(potential, shift, dt=1e-3)

    def move(_: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, neighbours = carry
        neighbours = neighbours.update(state.position)
        return advance(state, neighbor=neighbours), neighbours

    # The first forces are those of the perfect lattice, which saves a compilation.
    momenta, forces = rng.standard_normal(positions.shape, np.float32), np.zeros_like(positions)
    start = simulate.NVEState(positions, momenta, forces, np.float32(1))
    neighbours = lists.allocate(jnp.asarray(positions))
    return step.of(lambda *carry: jax.lax.fori_loop(0, 10, move, carry), start, neighbours)


def equivariant() -> step.Step:
    """The energy and the forces of two convolutions like NequIP's, with 26 neighbours each."""
    import e3nn_jax as e3nn
    from flax import linen

    rng, side, channels = np.random.default_rng(0), step.sized(20, 8), step.sized(32, 16)
    cells, positions = _crystal(rng, side)
    offsets = np.array([x for x in itertools.product((-1, 0, 1), repeat=3) if any(x)])
    near = (cells[:, None] + offsets).reshape(-1, 3)
    senders = np.ravel_multi_index(tuple(near.T), (side,) * 3, mode="wrap").astype(np.int32)
    receivers = np.arange(len(cells), dtype=np.int32).repeat(len(offsets))
    species = rng.integers(_SPECIES, size=len(cells), dtype=np.int32)
    hidden, box = channels * e3nn.Irreps("0e + 1o + 2e"), side * _SPACING

    class Potential(linen.Module):
        @linen.compact
        def __call__(
            self, positions: Array, species: Array, senders: Array, receivers: Array
        ) -> Any:
            vectors = positions[senders] - positions[receivers]
            vectors -= box * jnp.round(vectors / box)
            harmonics = e3nn.spherical_harmonics([1, 2], e3nn.IrrepsArray("1o", vectors), True)
            basis = e3nn.bessel(jnp.linalg.norm(vectors, axis=-1), _BASIS, _CUTOFF)
            x = e3nn.as_irreps_array(linen.Embed(_SPECIES, channels)(species))
            for irreps in hidden, e3nn.Irreps(f"{channels}x0e"):
                sent = x[senders]
                products = e3nn.tensor_product(sent, harmonics, filter_ir_out=irreps)
                messages = e3nn.concatenate([sent.filter(keep=irreps), products])
                radial = linen.Dense(messages.irreps.num_irreps)(
                    jax.nn.silu(linen.Dense(64)(basis))
                )
                sums = e3nn.scatter_sum(messages * radial, dst=receivers, output_size=len(species))
                x = e3nn.flax.Linear(irreps)(sums / len(offsets) ** 0.5)
            return linen.Dense(1)(jax.nn.silu(x.array)).sum()

    operands = positions, species, senders, receivers
    shapes = jax.eval_shape(lambda *xs: Potential().init(jax.random.key(0), *xs), *operands)
    forces = jax.value_and_grad(lambda *xs: Potential().apply(*xs), argnums=1)
    return step.of(forces, step.drawn(rng, shapes), *operands, has_matrices=True)
