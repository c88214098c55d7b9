"""The language of CPU kernel bodies: flat buffers, loops, branches and parallel phases.

A body is ordinary JAX code on scalars and short arrays, which become vector registers. Offsets are
int64. It is traced to one straight list of equations, in which the functions here leave markers
for memory accesses and control flow. So a value that is made inside a loop or a branch can leave
it only as a result.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import DTypeLike

Carry = Any
"""A pytree of arrays and numbers. Each keeps its shape and dtype on every path."""

CACHE_LINE = 64

instruction_p = Primitive("instruction")
"""A call of the method of `translation.Instructions` that the parameter `method` names."""
instruction_p.multiple_results = True
instruction_p.def_abstract_eval(lambda *_, results, **__: list(results))


def _emit(method: str, *args: Any, results: Sequence[Any] = (), **options: Any) -> list[Array]:
    types = tuple(ShapedArray(x.shape, x.dtype) for x in results)
    return instruction_p.bind(*args, method=method, results=types, options=tuple(options.items()))


def _leaves(tree: Any) -> tuple[list[Any], list[ShapedArray], Any]:
    leaves, structure = jax.tree.flatten(tree)
    return leaves, list(map(jax.typeof, leaves)), structure


def branch(condition: Any, if_true: Callable[[], Carry], if_false: Callable[[], Carry]) -> Carry:
    """The result of one of two functions. The other is not run."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    _emit("begin_if", condition)
    leaves, types, structure = _leaves(if_true())
    _emit("begin_else", *leaves)
    return structure.unflatten(_emit("end_if", *jax.tree.leaves(if_false()), results=types))


def when(condition: Any, action: Callable[[], object]) -> None:
    """Runs `action` if `condition` holds."""
    branch(condition, lambda: (action(), None)[1], lambda: None)


def repeat(test: Callable[[Carry], Array], step: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Runs ``carry = step(carry)`` while ``test(carry)``."""
    leaves, types, structure = _leaves(carry)
    carry = structure.unflatten(_emit("begin_loop", *leaves, results=types))
    _emit("begin_body", test(carry))
    _emit("end_loop", *jax.tree.leaves(step(carry)))
    return carry


def loop(
    start: Any, stop: Any, step: Callable[[Any, Carry], Carry], carry: Carry, stride: int = 1
) -> Carry:
    """Runs ``carry = step(i, carry)`` for each ``i`` in ``range(start, stop, stride)``."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= stride:
        return step(start, carry) if start < stop else carry
    return repeat(
        lambda state: lax.lt(state[0], stop),
        lambda state: (lax.add(state[0], stride), step(*state)),
        (start, carry),
    )[1]


def each(start: Any, stop: Any, action: Callable[[Any], object], stride: int = 1) -> None:
    """Runs ``action(i)`` for each ``i`` in ``range(start, stop, stride)``."""
    loop(start, stop, lambda i, _: (action(i), None)[1], None, stride)


def in_vectors(start: Any, stop: Any, lanes: int, action: Callable[[Any, int], object]) -> None:
    """Covers a range with calls of ``action(first, lanes)``, and then of ``action(first, 1)``."""
    whole = stop - ((stop - start) & (lanes - 1))
    each(start, whole, lambda first: action(first, lanes), lanes)
    each(whole, stop, lambda first: action(first, 1))


def bisect(start: Any, stop: Any, is_before: Callable[[Array], Array]) -> Array:
    """The first number of a range for which `is_before` does not hold, or else `stop`."""

    def step(ends: tuple) -> tuple:
        middle = (ends[0] + ends[1]) >> 1
        before = is_before(middle)
        return lax.select(before, middle + 1, ends[0]), lax.select(before, ends[1], middle)

    return repeat(lambda ends: ends[0] < ends[1], step, (start, stop))[0]


def divide(number: Any, divisor: int) -> tuple[Any, Any]:
    """`divmod` of a number that is not negative, without the steps that a sign would need."""
    if isinstance(number, int) or divisor == 1:
        return divmod(number, divisor) if divisor != 1 else (number, 0)
    own = number.dtype.type(divisor)
    return lax.div(number, own), lax.rem(number, own)


def call(function: Any, *args: Any, result: DTypeLike = np.int64) -> Array:
    """Calls a C function, by its name or at an address. Pointers are int64."""
    types = [ShapedArray((), np.dtype(result))]
    if isinstance(function, str):
        return _emit("call", *args, results=types, name=function)[0]
    return _emit("call", function, *args, results=types, name=None)[0]


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in row-major order, which is read and written at flat offsets.

    Attributes:
        address: where it starts.
        shape: its shape. A complex array is seen as a real one with a last axis twice as long.
        dtype: the type of its elements.
        faults: if it is given, an access outside the array is skipped and counted there.
    """

    address: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    faults: "Buffer | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _checked(self, offset: Any, count: int, access: Callable[[], Any], otherwise: Any) -> Any:
        if (faults := self.faults) is None:
            return access()
        inside = (offset >= 0) & (offset <= self.size - count)
        return branch(inside, access, lambda: (faults.fetch_add(0, 1), otherwise)[1])

    def load(self, offset: Any, count: int | None = None) -> Array:
        """One element, or a vector of `count`."""
        zeros = np.zeros(() if count is None else count, self.dtype)
        return self._checked(
            offset,
            zeros.size,
            lambda: _emit("load", self.address, offset, results=[zeros])[0],
            zeros,
        )

    def store(self, offset: Any, value: Any) -> None:
        """Writes a scalar or a short array, converted to the buffer's dtype."""
        value = lax.convert_element_type(value, self.dtype)
        self._checked(offset, value.size, lambda: _emit("store", self.address, offset, value), [])

    def prefetch(self, offset: Any, count: int = 1) -> None:
        """Starts to bring elements into the cache. Any offset is harmless."""
        size = self.dtype.itemsize
        _emit("prefetch", self.address + offset * size, length=count * size)

    def fill(self, start: Any, stop: Any, value: Any) -> None:
        """Sets a range of elements to one number."""
        lanes, value = CACHE_LINE // self.dtype.itemsize, np.asarray(value).astype(self.dtype)
        in_vectors(start, stop, lanes, lambda at, n: self.store(at, np.full(n, value)))

    def fetch_add(self, offset: Any, value: Any) -> Array:
        """Adds to an int64 atomically, and returns its previous value."""
        return _emit("fetch_add", self.address, offset, value, results=[np.int64(0)])[0]

    def acquire(self, offset: Any) -> Array:
        """An acquire load of an int64. It sees all writes before the `fetch_add` that set it."""
        return _emit("load", self.address, offset, results=[np.int64(0)], atomic=True)[0]


def local(size: int, dtype: DTypeLike, faults: Buffer | None = None) -> Buffer:
    """A buffer on the thread's stack. Some systems give a thread only 512 KiB of stack."""
    dtype = np.dtype(dtype)
    [address] = _emit("allocate", results=[np.int64(0)], length=size * dtype.itemsize)
    return Buffer(address, (size,), dtype, faults)


def either(condition: Any, one: Buffer, other: Buffer) -> Buffer:
    """One of two buffers of the same type."""
    return dataclasses.replace(one, address=jnp.where(condition, one.address, other.address))


class Phase(NamedTuple):
    """Runs ``work(task)`` for each number below `tasks`, on any threads and in any order.

    A phase starts once the previous one has ended. A kernel cuts its work into tasks from the
    shapes only, so its result does not depend on the number of cores. The tasks may form equal
    `rounds`, each of which also waits for the one before.
    """

    tasks: int
    work: Callable[[Any], object]
    rounds: int = 1


def shares(count: int, most: int, work: Callable[[Any, Any], object], multiple: int = 1) -> Phase:
    """Runs ``work(start, stop)`` on nearly equal parts of a range, of about `most` numbers each."""
    length = math.ceil(count / math.ceil(count / max(most, 1)) / multiple) * multiple
    if length >= count:
        return Phase(1, lambda _: work(0, count))
    return Phase(
        math.ceil(count / length),
        lambda task: work(task * length, lax.min(task * length + length, count)),
    )
