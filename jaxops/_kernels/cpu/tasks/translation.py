"""Turns the jaxpr of a kernel's body into LLVM IR.

A scalar becomes a scalar, and any other array a flat vector. A 16-bit float is held as its bits,
and computed in float32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from llvmlite import ir

from jaxops._kernels.cpu.tasks import halves
from jaxops._kernels.cpu.tasks.program import CACHE_LINE, instruction_p

_WORD, _INT, _BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)
_BOOL, _FLOAT32, _UINT16 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.uint16)

# The builder's methods for floats, for signed integers, and for unsigned ones or bools.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": (None, "srem", "urem"),
    "and": (None, "and_", "and_"),
    "or": (None, "or_", "or_"),
    "xor": (None, "xor", "xor"),
}
# The same for reductions of a whole vector. Floats have none, since LLVM would add them
# sequentially.
_REDUCTIONS = {
    "reduce_sum": (None, "add", "add"),
    "reduce_max": (None, "smax", "umax"),
    "reduce_min": (None, "smin", "umin"),
    "reduce_and": (None, "and", "and"),
    "reduce_or": (None, "or", "or"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_INTRINSICS = {"floor", "ceil", "sqrt", "exp", "log", "sin", "cos"}
_SAME = {"copy", "stop_gradient", "optimization_barrier", "stage"}
_CALLS = {"jit", "custom_jvp_call", "closed_call"}

# For each primitive that only moves elements, its effect on an array of their indices.
_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "reshape": lambda x, dimensions, **_: x.transpose(dimensions) if dimensions else x,
    "squeeze": lambda x, **_: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [d for d in range(len(shape)) if d not in broadcast_dimensions]), shape
    ),
}


class Value(NamedTuple):
    """An LLVM value, and the array that it stands for."""

    register: Any
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def kind(self) -> int:
        """The column of `_BINARY` for this dtype."""
        return {"f": 0, "V": 0, "i": 1}.get(self.dtype.kind, 2)


def _is_half(dtype: np.dtype) -> bool:
    return dtype.name in halves.WIDEN


def _vector(element: Any, shape: tuple) -> Any:
    return ir.VectorType(element, math.prod(shape)) if shape else element


def _type(shape: tuple, dtype: np.dtype) -> Any:
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return _vector(
        floats.get(dtype.name) or ir.IntType(dtype == _BOOL or 8 * dtype.itemsize), shape
    )


def _suffix(kind: Any) -> str:
    """How the name of an intrinsic spells a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return kind.intrinsic_name


def _constant(array: np.ndarray) -> Value:
    raw = array.view(_UINT16) if _is_half(array.dtype) else array
    numbers = raw.astype(np.uint8) if raw.dtype == _BOOL else raw
    content = numbers.ravel().tolist() if array.ndim else numbers.item()
    return Value(ir.Constant(_type(array.shape, array.dtype), content), array.shape, array.dtype)


def _like(x: Value, number: Any) -> Any:
    return _constant(np.full(x.shape, number, x.dtype)).register


@functools.lru_cache(maxsize=256)
def _traced(function: Callable[..., Any], shape: tuple, dtype: np.dtype) -> Any:
    return jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, dtype))


class Instructions:
    """Emits the IR for the markers of `program`. Each method takes result types and registers."""

    def __init__(self, function: ir.Function) -> None:
        self.function, self.code = function, ir.IRBuilder(function.append_basic_block())
        self._open: list[Any] = []

    def external(self, name: str, result: Any, *args: Any) -> Any:
        """Calls an intrinsic or a function of the C library."""
        module, signature = self.function.module, ir.FunctionType(result, [x.type for x in args])
        return self.code.call(
            module.globals.get(name) or ir.Function(module, signature, name), args
        )

    def _pointer(self, address: Any, offset: Any, kind: Any) -> Any:
        element = getattr(kind, "element", kind)
        first = self.code.gep(self.code.inttoptr(address, element.as_pointer()), [offset])
        return self.code.bitcast(first, kind.as_pointer())

    def load(self, types: list, address: Any, offset: Any, atomic: bool = False) -> list:
        pointer = self._pointer(address, offset, types[0])
        if atomic:
            return [self.code.load_atomic(pointer, "acquire", 8)]
        return [self.code.load(pointer, align=1)]

    def store(self, _: list, address: Any, offset: Any, value: Any) -> None:
        self.code.store(value, self._pointer(address, offset, value.type), align=1)

    def fetch_add(self, _: list, address: Any, offset: Any, value: Any) -> list:
        return [
            self.code.atomic_rmw("add", self._pointer(address, offset, _WORD), value, "acq_rel")
        ]

    def prefetch(self, _: list, address: Any, length: int) -> None:
        # A range that is not whole cache lines may reach into one more line.
        is_even = length % CACHE_LINE == 0 or CACHE_LINE % length == 0
        for offset in [*range(0, length, CACHE_LINE), *([] if is_even else [length - 1])]:
            pointer = self._pointer(address, _WORD(offset), _BYTE)
            self.external("llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))

    def allocate(self, _: list, length: int) -> list:
        with self.code.goto_entry_block():
            memory = self.code.alloca(ir.ArrayType(_BYTE, length))
            memory.align = CACHE_LINE
            return [self.code.ptrtoint(memory, _WORD)]

    def call(self, types: list, *args: Any, name: str | None) -> list:
        if name:
            return [self.external(name, types[0], *args)]
        signature = ir.FunctionType(types[0], [x.type for x in args[1:]])
        return [self.code.call(self.code.inttoptr(args[0], signature.as_pointer()), args[1:])]

    def _fork(self, condition: Any) -> Any:
        """Continues in the block where the condition holds, and returns the other block."""
        holds, fails = (self.function.append_basic_block() for _ in range(2))
        self.code.cbranch(condition, holds, fails)
        self.code.position_at_end(holds)
        return fails

    def _jump(self, block: Any, phis: Sequence[Any], values: Sequence[Any], then: Any) -> None:
        for phi, value in zip(phis, values, strict=True):
            phi.add_incoming(value, self.code.block)
        self.code.branch(block)
        self.code.position_at_end(then)

    def _meeting(self, values: Sequence[Any]) -> tuple[Any, list[Any]]:
        """A new block that several others reach, with a phi node for each value that they pass."""
        block = self.function.append_basic_block()
        return block, [ir.IRBuilder(block).phi(value.type) for value in values]

    def begin_if(self, _: list, condition: Any) -> None:
        self._open.append(self._fork(condition))

    def begin_else(self, _: list, *values: Any) -> None:
        end, phis = self._meeting(values)
        self._jump(end, phis, values, then=self._open.pop())
        self._open.append((end, phis))

    def end_if(self, _: list, *values: Any) -> list:
        end, phis = self._open.pop()
        self._jump(end, phis, values, then=end)
        return phis

    def begin_loop(self, _: list, *values: Any) -> list:
        head, phis = self._meeting(values)
        self._jump(head, phis, values, then=head)
        self._open.append((head, phis))
        return phis

    def begin_body(self, _: list, condition: Any) -> None:
        self._open.append(self._fork(condition))

    def end_loop(self, _: list, *values: Any) -> None:
        after, (head, phis) = self._open.pop(), self._open.pop()
        self._jump(head, phis, values, then=after)


class _Translator:
    def __init__(self, function: ir.Function, converts_float16: bool) -> None:
        self.instructions, self.converts_float16 = Instructions(function), converts_float16
        self.code = self.instructions.code

    def run(self, closed: Any, *args: Value) -> list[Value]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = {v: _constant(np.asarray(x, v.aval.dtype)) for v, x in zip(jaxpr.constvars, consts)}
        known |= zip(jaxpr.invars, args, strict=True)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, Literal)
            return _constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else known[atom]

        for eqn in jaxpr.eqns:
            registers = self._equation(eqn, list(map(read, eqn.invars)))
            for var, register in zip(eqn.outvars, registers, strict=True):
                known[var] = Value(register, var.aval.shape, var.aval.dtype)
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, xs: list[Value]) -> Sequence[Any]:
        name, params, avals = eqn.primitive.name, eqn.params, [var.aval for var in eqn.outvars]
        registers = [x.register for x in xs]
        if eqn.primitive is instruction_p:
            types = [_type(aval.shape, aval.dtype) for aval in avals]
            method = getattr(self.instructions, params["method"])
            return method(types, *registers, **dict(params["options"])) or []
        if name in _SAME:
            return registers
        if name in _CALLS:
            return [x.register for x in self.run(params.get("jaxpr") or params["call_jaxpr"], *xs)]
        shape, dtype = avals[0].shape, avals[0].dtype
        if name in _MOVES:
            return [self._moved(functools.partial(_MOVES[name], **params), xs, shape)]
        if name == "iota":
            return [_constant(np.indices(shape, dtype)[params["dimension"]]).register]
        if name == "convert_element_type":
            return [self._converted(xs[0], dtype).register]
        if name == "bitcast_convert_type":
            return [self.code.bitcast(registers[0], _type(shape, dtype))]
        if not shape and (reduction := _REDUCTIONS.get(name, [None] * 3)[xs[0].kind]):
            intrinsic = f"llvm.vector.reduce.{reduction}.{_suffix(registers[0].type)}"
            return [self.instructions.external(intrinsic, _type((), dtype), registers[0])]
        if any(jaxprs_in_params(params)) or name.startswith("reduce_") or len(avals) > 1:
            raise NotImplementedError(f"A CPU kernel cannot use {name}.")
        xs = [self._broadcast(x, shape) for x in xs]
        if name in ("select_n", "neg") or not any(_is_half(x.dtype) for x in xs):
            return [self._elementwise(name, params, *xs)]
        wide = self._elementwise(name, params, *(self._converted(x, _FLOAT32) for x in xs))
        return [wide if dtype == _BOOL else self._converted(Value(wide, shape, _FLOAT32), dtype)[0]]

    def _broadcast(self, x: Value, shape: tuple) -> Value:
        if x.shape == shape:
            return x
        return Value(self._moved(lambda n: np.broadcast_to(n, shape), [x], shape), shape, x.dtype)

    def _moved(self, move: Callable[..., np.ndarray], xs: Sequence[Value], shape: tuple) -> Any:
        """The elements of `xs` where `move` puts them."""

        def shuffled(a: Any, b: Any, numbers: Any) -> Any:
            return self.code.shuffle_vector(a, b, _constant(np.asarray(numbers, np.int32))[0])

        longest = max(math.prod(x.shape) for x in xs)
        firsts = range(0, longest * len(xs), longest)
        places = (np.arange(math.prod(x.shape)).reshape(x.shape) + k for x, k in zip(xs, firsts))
        owners, numbers = np.divmod(move(*places).ravel(), longest)
        lanes, result = np.arange(owners.size), None
        for k, x in enumerate(xs):
            empty = ir.Constant(_type(x.shape or (1,), x.dtype), ir.Undefined)
            own = x.register if x.shape else self.code.insert_element(empty, x.register, _INT(0))
            own = shuffled(own, empty, np.where(owners == k, numbers, 0))
            result = shuffled(result, own, lanes + lanes.size * (owners == k)) if k else own
        return result if shape else self.code.extract_element(result, _INT(0))

    def _converted(self, x: Value, dtype: np.dtype) -> Value:
        code, kind, new = self.code, _type(x.shape, dtype), x._replace(dtype=dtype)
        if x.dtype == dtype:
            return x
        if _is_half(x.dtype) or _is_half(dtype):
            if _FLOAT32 not in (x.dtype, dtype):
                return self._converted(self._converted(x, _FLOAT32), dtype)
            return new._replace(register=self._converted_half(x, dtype))
        wider = (x.dtype == _BOOL, dtype.itemsize) > (False, x.dtype.itemsize)
        if dtype == _BOOL:
            register = self._elementwise("ne", {}, x, x._replace(register=_like(x, 0)))
        elif x.kind == new.kind == 0:
            register = (code.fpext if wider else code.fptrunc)(x.register, kind)
        elif new.kind == 0:
            register = (code.sitofp if x.kind == 1 else code.uitofp)(x.register, kind)
        elif x.kind == 0:
            register = self._saturated(x, new)
        else:
            extend = code.sext if x.kind == 1 else code.zext
            register = (extend if wider or x.dtype == _BOOL else code.trunc)(x.register, kind)
        return new._replace(register=register)

    def _saturated(self, x: Value, like: Value) -> Any:
        """A float as an integer, with 0 for NaN. LLVM's own saturation is not vectorised."""
        code, info = self.code, np.iinfo(like.dtype)
        convert = code.fptosi if like.kind == 1 else code.fptoui
        result = convert(x.register, _type(x.shape, like.dtype))
        for order, limit in ("<=", info.min), (">=", info.max):
            is_beyond = code.fcmp_ordered(order, x.register, _like(x, limit))
            result = code.select(is_beyond, _like(like, limit), result)
        is_nan = code.fcmp_unordered("uno", x.register, x.register)
        return code.select(is_nan, _like(like, 0), result)

    def _converted_half(self, x: Value, dtype: np.dtype) -> Any:
        """From float32 to a 16-bit float, or back."""
        code, kind, half = self.code, _type(x.shape, dtype), _vector(ir.HalfType(), x.shape)
        if self.converts_float16 and dtype == np.float16:
            return code.bitcast(code.fptrunc(x.register, half), kind)
        if self.converts_float16 and x.dtype == np.float16:
            return code.fpext(code.bitcast(x.register, half), kind)
        function = halves.ROUND[dtype.name] if _is_half(dtype) else halves.WIDEN[x.dtype.name]
        x = x if _is_half(dtype) else x._replace(dtype=_UINT16)
        return self.run(_traced(function, x.shape, x.dtype), x)[0].register

    def _intrinsic(self, name: str, *registers: Any) -> Any:
        kind = registers[0].type
        return self.instructions.external(f"llvm.{name}.{_suffix(kind)}", kind, *registers)

    def _elementwise(self, name: str, params: dict[str, Any], x: Value, *others: Value) -> Any:
        code, a, rest = self.code, x.register, [other.register for other in others]
        if method := _BINARY.get(name, [None] * 3)[x.kind]:
            # As in XLA's own code, a product and a sum may become a fused multiply-add.
            return getattr(code, method)(a, *rest, **{} if x.kind else {"flags": ["contract"]})
        if name in _COMPARISONS:
            of_floats = code.fcmp_unordered if name == "ne" else code.fcmp_ordered
            compare = (of_floats, code.icmp_signed, code.icmp_unsigned)[x.kind]
            return compare(_COMPARISONS[name], a, *rest)
        if name in _SHIFTS:  # LLVM leaves a shift by the width or more undefined.
            shift, last = getattr(code, _SHIFTS[name]), _like(x, 8 * x.dtype.itemsize - 1)
            beyond = shift(shift(a, last), _like(x, 1))
            return code.select(code.icmp_unsigned(">", *rest, last), beyond, shift(a, *rest))
        if name in ("max", "min") and x.kind:
            return self._intrinsic(" su"[x.kind] + name, a, *rest)
        if name in ("max", "min"):
            return self._extreme(name, x, *rest)
        if name == "select_n" and x.dtype == _BOOL:
            return code.select(a, *rest[::-1])
        if name == "not":
            return code.xor(a, _like(x, ~np.zeros((), x.dtype)))
        if name == "neg" and _is_half(x.dtype):
            return code.xor(a, _like(x, -0.0))
        if name == "neg":
            return code.sub(_like(x, 0), a) if x.kind else code.fneg(a)
        if name == "abs":
            return self._intrinsic("smax", a, code.neg(a)) if x.kind else self._intrinsic("fabs", a)
        if name == "round":
            return self._intrinsic("rint" if params["rounding_method"] else "round", a)
        if name in _INTRINSICS:
            return self._intrinsic(name, a)
        raise NotImplementedError(f"A CPU kernel cannot use {name} of {x.dtype}.")

    def _extreme(self, name: str, x: Value, b: Any) -> Any:
        """The larger or smaller float. A NaN wins, and +0 is larger than -0."""
        code, a, order = self.code, x.register, ">" if name == "max" else "<"
        words = _type(x.shape, np.dtype(f"i{x.dtype.itemsize}"))
        one, other = (
            code.bitcast(code.select(code.fcmp_ordered(order, p, q), p, q), words)
            for p, q in ((a, b), (b, a))
        )
        ordered = (code.and_ if name == "max" else code.or_)(one, other)
        return code.bitcast(
            code.or_(ordered, code.sext(code.fcmp_unordered("uno", a, b), words)), a.type
        )


def translate(name: str, body: Callable[..., Any], arity: int, converts_float16: bool) -> ir.Module:
    """A module with one function, which takes `arity` int64 and returns one, as `body` does."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * arity), name)
    function.attributes.add("nounwind")
    translator, word = _Translator(function, converts_float16), np.dtype(np.int64)
    jaxpr = jax.make_jaxpr(lambda *args: jnp.int64(body(*args)))(*[np.int64(0)] * arity)
    [result] = translator.run(jaxpr, *(Value(arg, (), word) for arg in function.args))
    translator.code.ret(result.register)
    return module
