"""Lowers a primitive to a call that is filled in once the compiler has chosen the shardings.

With automatic sharding, a lowering rule cannot know how its operands will be laid out. So it leaves
a `custom_partitioning` call, and the compiler later asks what each shard should run.
"""

import functools
import hashlib
import pathlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxops._core import compat
from jaxops._core.meshes import marker, on_one_mesh, with_manual_axes
from jaxops._core.target import sharing_devices

Labels = Sequence[Sequence[Hashable]]
"""A label for each dimension of each operand and result. Corresponding dimensions share one.

A dimension that corresponds to no other may have the label None.
"""


class Shards(NamedTuple):
    """A function of one shard, and the shardings of its operands and of all its results."""

    function: Callable[..., Any]
    in_specs: Sequence[PartitionSpec]
    out_specs: PartitionSpec


class _Callbacks(list):
    """Keeps the callbacks alive until they have run. A serialized executable leaves them out."""

    def __reduce__(self) -> tuple:
        return list, ()


# The compiler's callback traces and lowers a shard's function under whichever JAX settings are
# active at compile time. This primitive defers the tracing to a lowering rule, which can choose the
# settings.
_shard_p = Primitive("shard")
_shard_p.multiple_results = True
_shard_p.def_abstract_eval(lambda *_, rule, types: types)
mlir.register_lowering(_shard_p, lambda ctx, *args, rule, types: rule(ctx, *args))


def can_call_back(ctx: mlir.LoweringRuleContext, platform: str) -> bool:
    """Whether this process will compile the module, with a back end that calls back into Python."""
    module = ctx.module_context
    backend: Any = module.backend
    if _partly_manual_mesh(ctx) and compat.uses_gspmd():
        return False  # GSPMD shows the callback a sharding on which JAX aborts the process.
    return (
        not module.lowering_parameters.for_export
        and len(module.platforms) == 1
        and backend is not None
        and backend.platform == {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu"}.get(platform)
    )


def _partly_manual_mesh(ctx: mlir.LoweringRuleContext) -> AbstractMesh | None:
    """The mesh of the enclosing `shard_map`, if there is one, with its other axes automatic."""
    axes = ctx.module_context.axis_context
    if not isinstance(axes, mlir.SPMDAxisContext):
        return None
    kinds = {
        name: AxisType.Manual if name in axes.manual_axes else AxisType.Auto
        for name in axes.mesh.axis_names
    }
    return axes.mesh.abstract_mesh.update_axis_types(kinds)


def _factors(labels: Labels, avals: Sequence[ShapedArray]) -> list[list[str]]:
    """Shardy's factor names for the labels. A size-1 dimension broadcasts, so it gets its own."""
    names: dict[Hashable, str] = {}
    return [
        [
            names.setdefault(object() if size == 1 or label is None else label, f"f{len(names)}")
            for label, size in zip(own, aval.shape)
        ]
        for own, aval in zip(labels, avals)
    ]


def _inherited(factors: Sequence[str], operands: Sequence[tuple[Any, Any]]) -> PartitionSpec:
    """For GSPMD, which takes no labels: shards a result like the operands' matching dimensions."""
    axes = dict.fromkeys(factors, ())
    for aval, own in operands:
        for factor, entry in zip(own, aval.sharding.spec):
            taken = set(jax.tree.leaves(axes))
            if axes.get(factor) == ():
                axes[factor] = tuple(axis for axis in jax.tree.leaves(entry) if axis not in taken)
    return PartitionSpec(*(entry or None for entry in axes.values()))


@functools.cache
def _source_digest() -> bytes:
    paths = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _check_cache(op: str) -> None:
    config = jax.config.values
    if (
        config["jax_enable_compilation_cache"]
        and config["jax_compilation_cache_dir"]
        and not config["jax_remove_custom_partitioning_ptr_from_cache_key"]
    ):
        warnings.warn(
            f"{op}: under automatic sharding, the persistent compilation cache will not find this "
            "program again, because its key has the address of a callback. To leave that out, call "
            "jax.config.update('jax_remove_custom_partitioning_ptr_from_cache_key', True).",
            stacklevel=1,
        )


def lower_by_shard(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    *,
    op: str,
    labels: Labels,
    shards: Callable[[Sequence[ShapedArray], Sequence[ShapedArray]], Shards],
    whole: Callable[..., Any],
    rule_of: Callable[[Callable[..., Any]], Callable[..., Any]],
    description: str,
) -> Sequence[Any]:
    """Emits the `custom_partitioning` call, and returns its results.

    Args:
        ctx, args: as for any lowering rule.
        op: the name that a warning gives.
        labels: the dimension labels, which guide sharding propagation through the call.
        shards: ``shards(avals_in, avals_out)`` is the work of a shard, for the chosen shardings.
        whole: the same computation on whole arrays, which defines the call.
        rule_of: makes a lowering rule from a function.
        description: everything that determines the computation, besides the arrays' types and
            jaxops's own source. It becomes part of the compilation cache's key.
    """
    _check_cache(op)
    count, arity, outer = sharing_devices(ctx), len(args), _partly_manual_mesh(ctx)
    inputs: list[Any] = list(ctx.avals_in)
    outputs: Sequence[Any] = ctx.avals_out
    if outer is not None:
        sizes = [size for name, size in outer.shape.items() if name not in outer.manual_axes]
        inputs.append(ShapedArray(tuple(sizes), np.int32))
        labels = [*labels[:arity], [object() for _ in sizes], *labels[arity:]]
        with jax.sharding.use_abstract_mesh(outer):
            rule = mlir.lower_fun(lambda: [marker(outer)])
            args = [*args, *rule(ctx.replace(avals_in=[], avals_out=inputs[arity:]))]
    factors = _factors(labels, [*inputs, *outputs])

    def staged(function: Callable[..., Any], shapes: Sequence[tuple]) -> Callable[..., Any]:
        types = tuple(ShapedArray(shape, aval.dtype) for shape, aval in zip(shapes, outputs))
        return lambda *arrays: _shard_p.bind(*arrays[:arity], rule=rule_of(function), types=types)

    def partition(_: Any, operands: Any, results: Any) -> tuple:
        typed = on_one_mesh([*operands, *results], count)
        plan, like = shards(typed[:arity], typed[len(inputs) :]), typed[0].sharding
        mesh = like.mesh if outer is None else with_manual_axes(outer, typed[arity])
        specs = [*plan.in_specs, *(aval.sharding.spec for aval in typed[arity : len(inputs)])]
        out = like.update(spec=plan.out_specs)
        function = staged(plan.function, [out.shard_shape(x.shape) for x in results])
        return mesh, function, [out] * len(results), tuple(like.update(spec=s) for s in specs)

    def infer(_: Any, operands: Any, results: Any) -> list:
        typed = on_one_mesh(operands, count)
        spec = _inherited(factors[-1], list(zip(typed, factors)))
        return [typed[0].sharding.update(spec=spec)] * len(results)

    call = custom_partitioning(staged(whole, [aval.shape for aval in outputs]))
    # No factor is declared a reduction, since the shards combine their own results.
    mappings = tuple(ArrayMapping(*own) for own in factors)
    sharding_rule = SdyShardingRule(mappings[: len(inputs)], mappings[len(inputs) :])
    call.def_partition(partition, infer, decode_shardings=False, sharding_rule=sharding_rule)

    # JAX tells only its own primitives which devices a program has. The call needs just their
    # number, since shardings refer to devices by their places in the program's list.
    backend: Any = ctx.module_context.backend
    devices = mlir.ShardingContext(count, (backend.devices()[0],) * count)
    module = ctx.module_context.replace(axis_context=devices, keepalives=_Callbacks())
    ctx.module_context.add_keepalive(module.keepalives)
    results = rule_of(call)(ctx.replace(module_context=module, avals_in=inputs), *args)

    # Without the callback's address, a cache key would have nothing to tell two such calls apart.
    digest = hashlib.sha256(_source_digest() + description.encode()).hexdigest()
    results[0].owner.attributes["mhlo.frontend_attributes"] = mlir.ir.DictAttr.get(
        {"jaxops": mlir.ir.StringAttr.get(digest[:32])}
    )
    return results
