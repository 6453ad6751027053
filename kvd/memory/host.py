"""Arenas in host memory: sealed memfds, on huge pages where the kernel grants them."""

import mmap
import os
import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kvd.memory import libc
from kvd.memory.arena import Arena
from kvd.memory.capacity import require_memory
from kvd.protocol.errors import CapacityError, InvalidRequestError

if TYPE_CHECKING:
    import torch

HUGE_PAGE = 2 << 20
_FAULT_STEP = 64 << 20  # while the kernel faults pages in, the process's other threads cannot mmap
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_NOTHING = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_NORESERVE


class HostArena(Arena):
    on_host = True
    device = "cpu"
    _name = "kvd-arena"
    _sparse = False

    @classmethod
    def create(cls, nbytes: int, device: str = "cpu") -> Self:
        return cls(cls._new_descriptor(nbytes))

    @classmethod
    def _new_descriptor(cls, nbytes: int) -> int:
        return libc.sealed_memfd(cls._name, min(nbytes, sys.maxsize))

    def __init__(self, fd: int, nbytes: int = 0, device: str = "cpu") -> None:
        self.address = 0
        self._take(fd)

    def _take(self, fd: int) -> None:
        self.fd = fd
        self._close_fd = weakref.finalize(self, os.close, fd)
        try:
            if not libc.is_sealed(fd):  # memory that its maker could shrink would kill the daemon with SIGBUS
                raise InvalidRequestError("an arena must be a memfd with its size sealed")
            self._map()
        except BaseException:
            self._close_fd()
            raise

    def _map(self) -> None:
        stat = os.fstat(self.fd)
        self.nbytes = stat.st_size
        absent = self.nbytes - stat.st_blocks * 512
        if absent > 0 and not self._sparse:
            require_memory(absent)
        try:
            self.address = self.address or self._reserve()
            self._remap(_READ_WRITE, mmap.MAP_SHARED, self.fd)
            if not self._sparse:
                self.fault_in(0, self.nbytes, fresh=absent > 0)
        except OSError as error:
            raise CapacityError(f"cannot map an arena of {self.nbytes:,} bytes: {error}") from None

    def _reserve(self) -> int:
        """Huge pages need an aligned address, so this takes one page more than the arena."""
        reserved = self.nbytes + HUGE_PAGE
        start = libc.mmap(None, reserved, libc.PROT_NONE, _NOTHING, -1, 0)
        weakref.finalize(self, libc.munmap, start, reserved).atexit = False
        return start + -start % HUGE_PAGE

    def fault_in(self, start: int, stop: int, *, fresh: bool) -> None:
        """`start` is a multiple of HUGE_PAGE."""
        for offset in range(start, stop, _FAULT_STEP):
            address, nbytes = self.address + offset, min(_FAULT_STEP, stop - offset)
            if fresh:
                # Collapsing works even where transparent huge pages are off for shared memory, but it
                # skips ranges with no page yet. Small pages are only slower, so a refusal is no error.
                for page in range(address, address + nbytes, HUGE_PAGE):
                    libc.madvise(page, 1, libc.MADV_POPULATE_WRITE)
                with suppress(OSError):
                    libc.madvise(address, nbytes, libc.MADV_COLLAPSE)
            libc.madvise(address, nbytes, libc.MADV_POPULATE_WRITE)

    def _remap(self, protection: int, flags: int, fd: int) -> None:
        libc.mmap(self.address, self.nbytes, protection, flags | libc.MAP_FIXED, fd, 0)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|i1", "data": (self.address, False)}

    def tensor(self, nbytes: int | None = None) -> "torch.Tensor":
        import torch  # the daemon does without it

        return torch.from_numpy(np.asarray(self)[:nbytes])

    def fence(self) -> None:
        return None

    def sleep(self, *, keep: bool) -> None:
        if not keep and not self.asleep:
            self._remap(_READ_WRITE, _NOTHING, -1)  # so that a stray access does not kill the engine
            self._close_fd()
            self.fd = -1
        self.asleep = True

    def wake(self) -> None:
        if self.asleep and not self._close_fd.alive:
            try:
                self._take(self._new_descriptor(self.nbytes))
            except CapacityError:
                self.fd = -1
                self._remap(_READ_WRITE, _NOTHING, -1)
                raise
        self.asleep = False

    def detach(self) -> None:
        if self._close_fd.alive:
            self._remap(_READ_WRITE, mmap.MAP_PRIVATE | libc.MAP_NORESERVE, self.fd)
            self._close_fd()
        self.asleep, self.fd = False, -1

    def revoke(self) -> None:
        return None

    def close(self) -> None:
        # The addresses stay reserved while this object lives, so a stray access cannot hit another arena.
        self._remap(libc.PROT_NONE, _NOTHING, -1)
        self._close_fd()
        self.asleep, self.fd = False, -1


class SparseArena(HostArena):
    """The daemon's own memory: it takes room only where it is written or faulted in."""

    _name = "kvd-store"
    _sparse = True
