"""A buffer's contents, and the history of its elements that shows races and unwritten reads.

An access is recorded as a stamp: one integer that holds the thread's block, the number of barriers
that the block has passed, and the thread's lane. Zero stands for no access.
"""

import numpy as np

_LANE_BITS = 10
_BLOCK_SHIFT = 32

POISON = np.uint64(0x7FFB_7FFE_7FF9_7FFC)
"""What a result holds where nothing was stored. In every type of 16 bits or more, each part of it
is a NaN or an integer near the largest signed one."""

_CONFLICTS = {
    "load": ("store", "atomic"),
    "store": ("load", "store", "atomic"),
    "atomic": ("load", "store"),
}


class KernelFault(RuntimeError):
    """A kernel did something that has no defined result on a GPU."""


def stamp(block: np.ndarray, barriers: np.ndarray, lane: np.ndarray) -> np.ndarray:
    return (block + 1) << _BLOCK_SHIFT | barriers << _LANE_BITS | lane


def thread_name(stamp: int) -> str:
    return f"thread {stamp % 2**_LANE_BITS} of block {(stamp >> _BLOCK_SHIFT) - 1}"


def _in_other_block(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return (earlier != 0) & ((earlier ^ later) >> _BLOCK_SHIFT != 0)


def _in_same_phase(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Whether these are two threads of one block, with no barrier between them."""
    return (earlier != later) & ((earlier ^ later) >> _LANE_BITS == 0)


class _History:
    """Enough of the accesses of one kind to each element to find any that a new one races with.

    That is the latest, one by another thread of its block and phase, and one by another block.
    """

    def __init__(self, size: int) -> None:
        self._latest = np.zeros(size, np.int64)
        self._others: dict[object, np.ndarray] = {}

    def record(self, addresses: np.ndarray, stamps: np.ndarray) -> None:
        before = self._latest[addresses]
        self._latest[addresses] = stamps
        latest = self._latest[addresses]  # Of several threads at one address, only one is kept.
        for displaced in (before, np.broadcast_to(stamps, addresses.shape)):
            if not displaced.any() or (displaced == latest).all():
                continue
            for relation in (_in_other_block, _in_same_phase):
                if (found := relation(displaced, latest)).any():
                    if relation not in self._others:
                        self._others[relation] = np.zeros(len(self._latest), np.int64)
                    self._others[relation][addresses[found]] = displaced[found]

    def rivals(self, addresses: np.ndarray, stamps: np.ndarray) -> np.ndarray | None:
        """For each access, a recorded one that is not ordered with it or zero. None if all are."""
        for record in (self._latest, *self._others.values()):
            earlier = record[addresses]
            if not earlier.any() or (earlier == stamps).all():
                continue
            racing = _in_other_block(earlier, stamps) | _in_same_phase(earlier, stamps)
            if racing.any():
                return earlier * racing
        return None


def _whole_words(data: np.ndarray) -> np.ndarray:
    return data.view(np.uint8)[: data.nbytes // 8 * 8].view(np.uint64)


def fill_with_poison(data: np.ndarray) -> None:
    words = _whole_words(data)
    words[:] = POISON
    data.view(np.uint8)[words.nbytes :] = np.array([POISON]).view(np.uint8)[: data.nbytes % 8]


def find_poison(data: np.ndarray) -> np.ndarray | None:
    """The elements that an earlier kernel left unwritten, or None if there are none.

    Only whole words of 8 bytes count, because real data may well hold any shorter pattern.
    """
    words = _whole_words(data) == POISON
    if not words.any():
        return None
    found = np.repeat(words, 8 // data.itemsize)
    return np.pad(found, (0, len(data) - len(found)))


class Memory:
    """A flat array that checks every access.

    Attributes:
        data: the contents. For a shared buffer, each running block has `size` of its elements.
        size: how many elements a thread can address.
        unwritten: which elements hold no value yet, or None if all do.
    """

    def __init__(
        self,
        kernel: str,
        name: str,
        data: np.ndarray,
        unwritten: np.ndarray | None,
        *,
        size: int | None = None,
        read_only: bool = False,
    ) -> None:
        self._kernel, self._name, self._read_only = kernel, name, read_only
        self.data, self.unwritten = data, unwritten
        self.size = len(data) if size is None else size
        self._histories: dict[str, _History] = {}

    def access(
        self, kind: str, stamps: np.ndarray, base: np.ndarray | int, offsets: np.ndarray, width: int
    ) -> np.ndarray:
        """Checks and records an access by each thread. Gives its ``(width, threads)`` addresses."""
        offsets = np.broadcast_to(offsets, stamps.shape)

        def fault(where: np.ndarray, text: str) -> KernelFault:
            element, thread = np.argwhere(np.atleast_2d(where))[0]
            return KernelFault(
                f"kernel {self._kernel!r}: the {kind} by {thread_name(stamps[thread])} at offset "
                f"{int(offsets[thread]) + int(element)} of {self._name} {text}"
            )

        if (outside := offsets > self.size - width).any():
            raise fault(outside, f"is out of bounds: its width is {width} and the size {self.size}")
        if width > 1 and (misaligned := offsets & (width - 1)).any():
            raise fault(misaligned, f"is not aligned to its width of {width}")
        addresses = offsets.astype(np.intp) + base + np.arange(width)[:, None]

        if not self._read_only:
            if kind not in self._histories:
                self._histories[kind] = _History(len(self.data))
            # Recording first shows the races among this access's own threads too.
            self._histories[kind].record(addresses, stamps)
            for other in _CONFLICTS[kind]:
                history = self._histories.get(other)
                if history and (rivals := history.rivals(addresses, stamps)) is not None:
                    rival = thread_name(rivals[rivals != 0][0])
                    raise fault(rivals, f"races with the {other} by {rival}")

        if self.unwritten is not None:
            if kind == "store":
                self.unwritten[addresses] = False
            elif (unwritten := self.unwritten[addresses]).any():
                raise fault(unwritten, "reads memory that has not been written")
        return addresses
