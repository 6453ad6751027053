"""Host memory that a GPU may read and write by itself. Nothing is pinned until a GPU asks for it.

Memory is pinned in chunks, and three rules keep that safe:
- One copy cannot span two chunks, so chunks end where blocks do.
- A GPU would go on using a page that was punched out of the file, so a chunk is unpinned before that.
- Pinning would fill those holes again, beyond the store's budget, so a chunk with holes stays unpinned.
"""

import math
import mmap
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from kvd.memory import libc
from kvd.memory.boxes import Side
from kvd.memory.capacity import require_memory
from kvd.memory.host import HUGE_PAGE, SparseArena
from kvd.protocol.errors import CapacityError

_CHUNK_BYTES = 32 << 20


class Pinner(Protocol):
    """A GPU. What it pins serves all GPUs, but only while its own context lasts."""

    numa_node: int | None

    def pin(self, arena: "PinnableArena", address: int, nbytes: int) -> None: ...

    def unpin(self, arena: "PinnableArena", address: int) -> None: ...


class PinnableArena(SparseArena):
    """The store's memory. Any thread may call its methods, which may block."""

    def __init__(self, fd: int, nbytes: int = 0, device: str = "cpu") -> None:
        super().__init__(fd)
        self.present = 0  # the pages up to here have been faulted in, though some may have been discarded
        self._origin, self._chunk_bytes = 0, self.nbytes
        self._node: int | None = None
        self._pinners: dict[int, Pinner] = {}  # by chunk
        self._copies: Counter[int] = Counter()  # under way, by chunk
        self._growing = threading.Lock()
        self._changing = threading.RLock()  # held to pin, unpin or start a copy
        self._copy_ended = threading.Condition()

    def divide(self, origin: int, block_bytes: int) -> None:
        """Say where the blocks lie, before any other use. `origin` is a multiple of HUGE_PAGE."""
        unit = math.lcm(block_bytes, mmap.PAGESIZE)
        self.present = self._origin = origin
        self._chunk_bytes = max(1, _CHUNK_BYTES // unit) * unit

    def grow(self, stop: int) -> None:
        """Fault in the memory up to here, as huge pages."""
        if stop <= self.present:  # without waiting for another thread's growth
            return
        with self._growing:
            if stop > self.present:
                stop = min(stop + -stop % HUGE_PAGE, self.nbytes)
                require_memory(stop - self.present)  # others may have taken it since the daemon started
                self.fault_in(self.present, stop, fresh=True)
                self.present = stop

    def discard(self, start: int, stop: int) -> None:
        first, last = ((offset - self._origin) // self._chunk_bytes for offset in (start, stop - 1))
        with self._unpinned(range(first, last + 1)):
            libc.punch_hole(self.fd, start, stop - start)

    def hold(self, side: Side, pinner: Pinner) -> Callable[[], None] | None:
        """Keep these boxes pinned until the result is called. None if they cannot be."""
        firsts, within = divmod(side.starts - self._origin, self._chunk_bytes)
        if within.max() + side.reach > self._chunk_bytes:
            return None
        chunks = set(firsts.tolist())
        with self._changing:
            if not all(chunk in self._pinners or self._pin(chunk, pinner) for chunk in chunks):
                return None
            with self._copy_ended:
                self._copies.update(chunks)
        return partial(self._let_go, chunks)

    def unpin(self, pinner: Pinner) -> None:
        """Undo all that this GPU has pinned, once other GPUs' copies have ended."""
        with self._changing, self._unpinned([chunk for chunk, by in self._pinners.items() if by is pinner]):
            pass

    def close(self) -> None:
        with self._changing, self._unpinned(list(self._pinners)):
            super().close()

    def _pin(self, chunk: int, pinner: Pinner) -> bool:
        start = self._origin + chunk * self._chunk_bytes
        stop = min(start + self._chunk_bytes, self.nbytes)
        if self._has_holes(start, stop):
            return False
        self._place(start, stop, pinner.numa_node)
        try:
            self.grow(stop)
            pinner.pin(self, self.address + start, stop - start)
        except CapacityError:
            return False
        self._pinners[chunk] = pinner
        return True

    def _has_holes(self, start: int, stop: int) -> bool:
        used = min(stop, self.present) - start
        return used > 0 and not libc.is_resident(self.address + start, used)

    def _place(self, start: int, stop: int, node: int | None) -> None:
        """On the node of the first GPU that uses the arena. A container may forbid it, which only slows."""
        with suppress(OSError):
            if self._node is None and node is not None:
                self._node = node
                libc.prefer_node(self.address, self.nbytes, node, move=False)
            if self._node is not None:
                libc.prefer_node(self.address + start, stop - start, self._node, move=True)

    def _let_go(self, chunks: set[int]) -> None:
        with self._copy_ended:
            self._copies.subtract(chunks)
            self._copy_ended.notify_all()

    @contextmanager
    def _unpinned(self, chunks: Iterable[int]) -> Iterator[None]:
        with self._changing:
            for chunk in self._pinners.keys() & chunks:
                with self._copy_ended:
                    while self._copies[chunk]:
                        self._copy_ended.wait()
                self._pinners[chunk].unpin(self, self.address + self._origin + chunk * self._chunk_bytes)
                del self._pinners[chunk]
            yield


class Buffer(PinnableArena):
    """One thread's room for bytes on their way. It is one chunk, and nothing is ever discarded from it."""

    _name = "kvd-buffer"

    def _has_holes(self, start: int, stop: int) -> bool:
        return False
