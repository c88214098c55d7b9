"""What stands around the launch of a GPU kernel must not reach it."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def gradient(table, tokens):
    return jax.grad(lambda table: (jaxops.gather(table, tokens[1:]) ** 2).sum())(table)


def operations(op):
    for region in op.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from operations(inner.operation)


def test_the_gradient_of_a_gather_at_sliced_tokens():
    counts = (np.arange(5000) >= 1) & (np.arange(5000) <= 4096)
    result = jax.jit(gradient)(jnp.ones((5000, 64)), jnp.arange(4097))
    np.testing.assert_array_equal(result, np.repeat(2.0 * counts[:, None], 64, 1))


def test_barriers_keep_slices_from_every_kernel():
    traced = jax.jit(gradient).trace(jnp.ones((5000, 64)), jnp.arange(4097))
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    calls = [op for op in operations(module.operation) if op.name == "stablehlo.custom_call"]
    assert calls
    for call in calls:
        before = {operand.owner.name for operand in call.operands}
        after = {use.owner.name for result in call.results for use in result.uses}
        assert before == after == {"stablehlo.optimization_barrier"}


def test_equal_kernels_have_one_text_so_that_xla_can_merge_their_launches():
    def sums(narrow, wide, ids):
        return [jaxops.segment_sum(x, ids, 50, implementation="pallas") for x in (narrow, wide)]

    traced = jax.jit(sums).trace(jnp.ones((100, 64)), jnp.ones((100, 128)), jnp.arange(100))
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    calls = [op for op in operations(module.operation) if op.name == "stablehlo.custom_call"]
    texts = [str(call.attributes["mhlo.backend_config"]) for call in calls]
    sorts = [text for text in texts if "sort_tiles" in text]
    assert len(set(sorts)) == 1
    assert len(set(texts)) > len(texts) // 2
