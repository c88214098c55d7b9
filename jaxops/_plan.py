"""Two-phase calls, as in aclnn (GetWorkspaceSize, execute) and Arm Compute Library."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._errors import MissingOperandError
from jaxops._operands import Call
from jaxops._ops import exp, gather, neg, phasor, polar, to_polar
from jaxops._routes import KERNEL_SCOPE
from jaxops._strict import CONTRACTS

# For each op, its first phase and the names of its operands.
_OPS: dict[Any, tuple[Callable[..., Call], tuple[str, ...]]] = {
    polar.polar: (polar.prepare, ("abs", "angle")),
    exp.exp: (exp.prepare, ("x", "count", "dst")),
    neg.neg: (neg.prepare, ("x",)),
    gather.gather: (gather.prepare, ("x", "indices")),
    phasor.phasor: (phasor.prepare, ("x", "freq")),
    to_polar.to_polar: (to_polar.prepare, ("z",)),
    to_polar.abs2: (to_polar.prepare_abs2, ("z",)),
}


class StatusCode(enum.IntEnum):
    """The result of `validate`, with aclnn's numbers."""

    SUCCESS = 0
    """The call is valid."""
    MISSING_OPERAND = 161001
    """An operand is None: ``ACLNN_ERR_PARAM_NULLPTR``."""
    INVALID_ARGUMENT = 161002
    """Any other bad argument: ``ACLNN_ERR_PARAM_INVALID``."""


@dataclasses.dataclass(frozen=True)
class Status:
    """What `validate` found. It is true if the call is valid.

    Attributes:
        code: a `StatusCode`.
        message: the error that the call would raise, or "".
    """

    code: StatusCode
    message: str = ""

    @property
    def ok(self) -> bool:
        """Whether the call is valid."""
        return self.code == StatusCode.SUCCESS

    def __bool__(self) -> bool:
        return self.ok


def _describe(tree: Any) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(tree))


def _check_out(name: str, out: Any, result: Any) -> None:
    expected, actual = jax.tree.leaves(out), jax.tree.leaves(result)
    if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in expected):
        raise TypeError(f"{name}: out must be an array or a jax.ShapeDtypeStruct; got {out!r}.")
    message = (
        f"{name}: out must be the result's type, {_describe(actual)}; got {_describe(expected)}."
    )
    if [x.shape for x in expected] != [x.shape for x in actual]:
        raise ValueError(message)
    if [x.dtype for x in expected] != [x.dtype for x in actual]:
        raise TypeError(message)


def _narrow_spec(op: Any, x: Any) -> Any:
    """With x64 off, a 64-bit spec as what the op makes of such a NumPy array."""
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    if dtype == x.dtype:
        return x
    narrow = x.update(dtype=dtype)
    return phasor.Split(narrow, narrow) if op is phasor.phasor and dtype == np.float32 else narrow


def _trace(
    op: Any, args: tuple, kwargs: dict[str, Any], out: Any, strict: bool
) -> tuple[Call, Any]:
    """Checks a call by tracing the op itself."""
    name = op.__name__
    try:
        inspect.signature(op).bind(*args, **kwargs)
    except TypeError as error:
        kind = MissingOperandError if str(error).startswith("missing") else TypeError
        raise kind(f"{name}: {error}.") from None
    call = _OPS[op][0](*args, **kwargs)
    operands = jax.tree.map(functools.partial(_narrow_spec, op), call.operands)
    traced = call.function.trace(call.options, *operands)
    if strict and name in CONTRACTS:
        CONTRACTS[name](traced.out_info, *args, **kwargs)
    if out is not None:
        _check_out(name, out, traced.out_info)
    return call, traced


def _check_op(caller: str, op: Any) -> None:
    if not any(op is known for known in _OPS):
        names = ", ".join(f"jaxops.{known.__name__}" for known in _OPS)
        raise TypeError(f"{caller}: op must be one of {names}; got {op!r}.")


def validate(
    op: Callable[..., Any], /, *args: Any, out: Any = None, strict: bool = False, **kwargs: Any
) -> Status:
    """Checks ``op(*args, **kwargs)`` with the op's own checks, and computes nothing.

    Args:
        op: one of the ops, such as `polar`.
        *args: its arguments. An operand may be a `jax.ShapeDtypeStruct`.
        out: an array or a spec whose shape and dtype the result must have.
        strict: whether to hold the call to the vendor kernel's narrower contract.
        **kwargs: its keyword arguments.

    Examples:
        >>> from jaxops import polar
        >>> x = jax.ShapeDtypeStruct((8,), "float16")
        >>> validate(polar, x, x).ok
        True
        >>> status = validate(polar, x, x, strict=True)
        >>> status.code
        <StatusCode.INVALID_ARGUMENT: 161002>
        >>> status.message
        'polar: with strict=True, abs must be float32; got float16.'
    """
    _check_op("validate", op)
    try:
        _, traced = _trace(op, args, kwargs, out, strict)
        if kwargs.get("implementation") == "pallas":
            traced.lower()  # Whether a kernel can serve depends on the platform.
    except MissingOperandError as error:
        return Status(StatusCode.MISSING_OPERAND, str(error))
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        return Status(StatusCode.INVALID_ARGUMENT, str(error))
    return Status(StatusCode.SUCCESS)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A compiled call, made by `plan`. Call it with operands of the planned shapes and dtypes.

    Attributes:
        out: the result's `jax.ShapeDtypeStruct`, or a pytree of them.
        workspace_size: the bytes of temporary memory that XLA needs.
        implementation: the route taken, "xla" or "pallas".
    """

    out: Any
    workspace_size: int
    implementation: str
    _run: Callable[..., Any] = dataclasses.field(repr=False)

    def __call__(self, *operands: Any, **named_operands: Any) -> Any:
        return self._run(*operands, **named_operands)


def _integers_as(values: Any, planned: Any) -> np.ndarray:
    """Integers from the host in the planned dtype, if it holds them."""
    values = np.asarray(values)
    info = jnp.iinfo(planned.dtype)
    fits = values.size == 0 or info.min <= int(values.min()) <= int(values.max()) <= info.max
    return values.astype(planned.dtype) if fits else values


def _conform(op: Any, arguments: dict[str, Any], operands: tuple, planned: tuple) -> tuple:
    """The operands in the planned form, where the first phase has more than one for a value."""
    if op is gather.gather:
        x, indices = operands
        if isinstance(indices, np.ndarray) and not hasattr(arguments["indices"], "dtype"):
            return x, _integers_as(indices, planned[1])
    elif op is exp.exp:  # A count from the host is a list, with an index for each axis.
        x, count, dst = operands
        if isinstance(count, jax.Array) and isinstance(planned[1], list):
            clamped = min(max(int(count), 0), np.size(x))
            return exp.prepare(x, count=clamped, dst=dst).operands
        if isinstance(count, list) and hasattr(planned[1], "dtype"):
            return x, _integers_as(arguments["count"], planned[1]), dst
    elif op is phasor.phasor:  # Integers from the host are split only if they need it.
        return tuple(
            phasor._split_on_host("phasor", "an operand", x)
            if isinstance(form, phasor.Split) and isinstance(x, int | np.ndarray | np.generic)
            else x
            for x, form in zip(operands, planned)
        )
    return operands


def _run(
    op: Any,
    fixed: dict[str, Any],
    options: Any,
    compiled: Any,
    planned: tuple,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    prepare, names = _OPS[op]
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
        raise TypeError(
            f"{op.__name__}: a plan takes only the operands {', '.join(names)}; got {len(args)} by "
            f"position and {sorted(kwargs)} by name. Its options are fixed."
        )
    arguments = fixed | dict(zip(names, args)) | kwargs
    call = prepare(**arguments)
    specs = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(call.operands))
    if call.options != options or specs:
        raise TypeError(f"{op.__name__}: a plan takes arrays of the planned shapes and dtypes.")
    try:
        return compiled(*_conform(op, arguments, call.operands, planned))
    except TypeError as error:
        raise TypeError(
            f"{op.__name__}: the operands differ from the planned ones. {error}"
        ) from None


def plan(
    op: Callable[..., Any], /, *args: Any, out: Any = None, strict: bool = False, **kwargs: Any
) -> Plan:
    """Checks a call as `validate` does, raising if it is bad, and compiles it.

    The plan takes the op's operands, and neither traces nor compiles. The other arguments are
    fixed, but for `exp`'s `count`, which stays as planned unless it is given again.

    Examples:
        >>> import numpy as np
        >>> from jaxops import gather
        >>> table = jax.ShapeDtypeStruct((2, 3), "float32")
        >>> columns = plan(gather, table, jax.ShapeDtypeStruct((1,), "int32"), axis=1)
        >>> columns.out.shape, columns.implementation
        ((2, 1), 'xla')
        >>> columns(np.eye(2, 3), [1])
        Array([[0.],
               [1.]], dtype=float32)
    """
    _check_op("plan", op)
    call, traced = _trace(op, args, kwargs, out, strict)
    lowered = traced.lower()
    compiled = lowered.compile()
    names = _OPS[op][1]
    arguments = inspect.signature(op).bind(*args, **kwargs).arguments
    fixed = {k: None if k in names and k != "count" else v for k, v in arguments.items()}
    return Plan(
        out=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info),
        workspace_size=compiled.memory_analysis().temp_size_in_bytes,
        implementation="pallas" if KERNEL_SCOPE in lowered.as_text(debug_info=True) else "xla",
        _run=functools.partial(_run, op, fixed, call.options, compiled, lowered.args_info[0]),
    )
