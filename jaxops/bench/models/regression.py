"""A hierarchical regression in numpyro: pupils' scores, by school and by district."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops.bench.models import step

_PREDICTORS, _DISTRICTS = 8, 50


def hierarchical() -> step.Step:
    """The gradient of the potential energy, which is the work of each step of NUTS."""
    import numpyro
    from numpyro.distributions import HalfNormal, Normal
    from numpyro.infer.util import potential_energy

    rng, pupils, schools = np.random.default_rng(0), step.sized(2**21, 2**16), step.sized(5000, 500)

    def model(x: Array, school: Array, district: Array, scores: Array) -> None:
        spread, noise = (numpyro.sample(name, HalfNormal(1.0)) for name in ("spread", "noise"))
        means = numpyro.sample("means", Normal().expand([_DISTRICTS]))
        levels = numpyro.sample("levels", Normal(means[district], spread))
        slopes = numpyro.sample("slopes", Normal().expand([schools, _PREDICTORS]))
        predicted = levels[school] + (slopes[school] * x).sum(-1)
        numpyro.sample("scores", Normal(predicted, noise), obs=scores)

    def potential(params: Any, *data: Array) -> Array:
        return potential_energy(model, data, {}, params)

    shapes = {"spread": (), "noise": (), "means": (_DISTRICTS,), "levels": (schools,)}
    shapes["slopes"] = schools, _PREDICTORS
    return step.of(
        jax.value_and_grad(potential),
        {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()},
        rng.standard_normal((pupils, _PREDICTORS), np.float32),
        step.skewed(rng, schools, pupils, 2),
        step.skewed(rng, _DISTRICTS, schools, 2),
        rng.standard_normal(pupils, np.float32),
    )
