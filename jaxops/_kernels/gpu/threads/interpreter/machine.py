"""The state of a launch, and what a group of its threads can do to it."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxops._kernels.gpu.threads.interpreter import memory
from jaxops._kernels.gpu.threads.interpreter.memory import KernelFault, Memory
from jaxops._kernels.gpu.threads.interpreter.tracing import buffer_names
from jaxops._kernels.gpu.threads.program import WARP, Program

WAVE = 2**14
"""Threads that run in step. It bounds the memory that their values and shared buffers take."""


class Machine:
    """One run of a program, on the views of its operands and results."""

    def __init__(self, program: Program, arrays: Sequence[np.ndarray]) -> None:
        self.program = program
        # The order of blocks and atomics is arbitrary, but the same in every run.
        self.random = np.random.default_rng(0)
        self.memories: list[Memory] = []
        first_result = len(arrays) - len(program.results)
        for number, (name, data) in enumerate(zip(buffer_names(program), arrays)):
            result = number - first_result
            if result in program.in_place:
                data.view(np.uint8)[:] = arrays[program.in_place[result]].view(np.uint8)
            if result < 0 or result in program.in_place:
                unwritten = memory.find_poison(data)
            else:
                memory.fill_with_poison(data)
                unwritten = np.ones(len(data), bool)
            self.memories.append(Memory(program.name, name, data, unwritten, read_only=result < 0))

    def waves(self) -> Iterator["Threads"]:
        """All the threads, in groups of whole blocks. Each group must end before the next."""
        program = self.program
        order, step = self.random.permutation(program.blocks), WAVE // program.threads
        names = buffer_names(program)[len(self.memories) :]
        for first in range(0, program.blocks, step):
            blocks = np.sort(order[first : first + step])
            shared = []
            for name, x in zip(names, program.shared):
                data = np.empty(len(blocks) * x.size, x.dtype)
                unwritten = np.ones(len(data), bool)
                shared.append(Memory(program.name, name, data, unwritten, size=x.size))
            wave = _Wave(self, [*self.memories, *shared], blocks, np.zeros_like(blocks))
            yield Threads(
                wave, *np.divmod(np.arange(len(blocks) * program.threads), program.threads)
            )


@dataclasses.dataclass(frozen=True)
class _Wave:
    """Blocks that run together, and how many barriers each has passed."""

    machine: Machine
    memories: Sequence[Memory]
    blocks: np.ndarray
    barriers: np.ndarray


class Threads:
    """The threads of a wave that are running an instruction, in order.

    The instructions take and give arrays with an element for each thread, or one for all.
    """

    def __init__(self, wave: _Wave, slots: np.ndarray, lanes: np.ndarray) -> None:
        """A thread's slot is the position of its block in the wave."""
        self._wave, self._slots, self._lanes = wave, slots, lanes
        self._program = wave.machine.program

    def __len__(self) -> int:
        return len(self._lanes)

    def only(self, positions: np.ndarray) -> "Threads":
        return Threads(self._wave, self._slots[positions], self._lanes[positions])

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each thread's block and lane."""
        return self._wave.blocks[self._slots], self._lanes

    def _stamps(self) -> np.ndarray:
        block, lane = self.places()
        return memory.stamp(block, self._wave.barriers[self._slots], lane)

    def _fault(self, position: int, text: str) -> KernelFault:
        thread = memory.thread_name(self._stamps()[position])
        return KernelFault(f"kernel {self._program.name!r}: {thread} {text}")

    def _access(
        self, kind: str, buffer: int, offsets: np.ndarray, width: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The buffer's contents, and the addresses in them."""
        target = self._wave.memories[buffer]
        base = self._slots * target.size if buffer >= len(self._program.views) else 0
        return target.data, target.access(kind, self._stamps(), base, offsets, width)

    def load(self, offsets: np.ndarray, *, buffer: int, width: int) -> list[np.ndarray]:
        data, addresses = self._access("load", buffer, offsets, width)
        return list(data[addresses])

    def store(self, offsets: np.ndarray, *values: np.ndarray, buffer: int) -> list[np.ndarray]:
        data, addresses = self._access("store", buffer, offsets, len(values))
        for at, x in zip(addresses, values):
            data[at] = x
        return []

    def atomic_add(
        self, offsets: np.ndarray, values: np.ndarray, *, buffer: int
    ) -> list[np.ndarray]:
        data, [addresses] = self._access("atomic", buffer, offsets)
        order = self._wave.machine.random.permutation(len(self))
        order = order[np.argsort(addresses[order], kind="stable")]
        addresses, values = addresses[order], np.broadcast_to(values, len(self))[order]
        # A thread sees the sum of those before it at its address.
        sums = np.cumsum(values, dtype=data.dtype) - values
        before = np.empty_like(values)
        before[order] = data[addresses] + sums - sums[np.searchsorted(addresses, addresses)]
        np.add.at(data, addresses, values)
        return [before]

    def atomic_max(
        self, offsets: np.ndarray, values: np.ndarray, *, buffer: int
    ) -> list[np.ndarray]:
        data, [addresses] = self._access("atomic", buffer, offsets)
        np.maximum.at(data, addresses, np.broadcast_to(values, len(self)))
        return []

    def _require_whole(self, size: int, group: str, instruction: str) -> None:
        """Each `size` consecutive threads must all be running, or none of them."""
        groups = (self._slots * self._program.threads + self._lanes) // size
        present = np.bincount(groups)[groups]
        if (present != size).any():
            first = int(np.argmax(present != size))
            raise self._fault(
                first,
                f"is at a {instruction} that only {present[first]} of the {size} threads of its "
                f"{group} reach",
            )

    def barrier(self) -> list[np.ndarray]:
        self._require_whole(self._program.threads, "block", "barrier")
        self._wave.barriers[self._slots[:: self._program.threads]] += 1
        return []

    def shuffle(self, values: np.ndarray, sources: np.ndarray) -> list[np.ndarray]:
        self._require_whole(WARP, "warp", "shuffle")
        if (sources >= WARP).any():
            first = int(np.argmax(sources >= WARP))
            raise self._fault(first, f"shuffles from thread {sources[first]} of a warp of {WARP}")
        firsts = np.arange(len(self)) // WARP * WARP
        return [np.broadcast_to(values, len(self))[firsts + sources.astype(np.intp)]]
