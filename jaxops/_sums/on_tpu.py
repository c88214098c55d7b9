"""The method that runs a scatter-add with the TPU kernel."""

import dataclasses

from jax import Array

from jaxops._core.target import Target
from jaxops._kernels.tpu.scatter_add import scatter_add
from jaxops._math.dtypes import working_dtype
from jaxops._math.reductions import added_to
from jaxops._sums.problem import Method, Operands, Problem


@dataclasses.dataclass(frozen=True)
class TpuRuns(Method):
    """A sort, and then a segmented sum. The updates must already be materialised."""

    def run(self, target: Target, problem: Problem, operands: Operands) -> list[Array]:
        updates, positions = (
            problem.arranged(operands.x),
            problem.lookup(operands.targets).positions,
        )
        table = scatter_add(updates, positions, problem.extents, working_dtype(problem.dtype))
        return [added_to(operands.base, problem.restored(table), problem.dtype)]
