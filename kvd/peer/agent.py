"""A NIXL agent on the UCX back end. This is the only importer of NIXL, which takes no torch to import."""

import importlib
import math
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kvd.memory.arena import Arena

# Not the agent class above the bindings, whose progress thread spins even when idle.
nixl: Any = importlib.import_module("nixl_cu12._bindings")
_IDLE_POLL_MICROSECONDS = 100_000  # of the progress thread, which UCX's events wake sooner


class Runs(NamedTuple):
    """Equally long runs of one registered arena."""

    addresses: NDArray[np.int64]
    length: int
    gpu: int | None  # its ordinal in the owner's process

    def descriptors(self, length: int) -> Any:
        """`length` divides the runs' own."""
        starts = (self.addresses[:, None] + np.arange(0, self.length, length)).ravel()
        rows = np.empty((len(starts), 3), np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = starts, length, self.gpu or 0
        return nixl.nixlXferDList(_segment(self.gpu), rows)


class Agent:
    """NIXL cannot cancel a READ. Only closing an agent ends all access to and from its memory."""

    def __init__(self, *, serving: bool) -> None:
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serving, _IDLE_POLL_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._lock = threading.RLock()  # whichever thread drops an arena deregisters it
        self._registered: weakref.WeakKeyDictionary[Arena, weakref.finalize[Any, Any]]
        self._registered = weakref.WeakKeyDictionary()
        self._changed = False
        self._remotes: dict[bool, str] = {}  # by whether they serve host memory
        with _as_os_errors():
            self._agent = nixl.nixlAgent(secrets.token_hex(16), config)
            self._agent.createBackend("UCX", {})

    def register(self, arena: Arena) -> int:
        """For as long as the arena lives. Returns its address. Call it within `touching`."""
        if arena in self._registered:
            return arena.address
        gpu = gpu_of(arena)
        region = nixl.nixlRegDList(_segment(gpu), [(arena.address, arena.nbytes, gpu or 0, "")])
        with self._lock, _as_os_errors():
            self._agent.registerMem(region, [])
            self._registered[arena] = weakref.finalize(arena, self._deregister, region)
            self._changed = True
        return arena.address

    def news(self) -> bytes | None:
        """The metadata that a reader needs, if more has been registered since it was last asked for."""
        with self._lock, _as_os_errors():
            changed, self._changed = self._changed, False
            return bytes(self._agent.getLocalMD()) if changed else None

    def meet(self, metadata: bytes, *, on_host: bool) -> None:
        with self._lock, _as_os_errors():
            if on_host in self._remotes:  # a new arena may lie where an old one did
                self._agent.invalidateRemoteMD(self._remotes[on_host])
            self._remotes[on_host] = self._agent.loadRemoteMD(metadata)

    def read(self, local: Runs, remote: Runs, keep_waiting: Callable[[], None]) -> None:
        """If this raises, the READ may go on until the agent is closed."""
        length = math.gcd(local.length, remote.length)
        with _as_os_errors():
            lists = local.descriptors(length), remote.descriptors(length)
            server = self._remotes[remote.gpu is None]
            request = self._agent.createXferReq(nixl.NIXL_READ, *lists, server, "", [])
            try:
                status = self._agent.postXferReq(request, "")
                while status == nixl.NIXL_IN_PROG:
                    keep_waiting()
                    status = self._agent.getXferStatus(request)
            finally:
                self._agent.releaseXferReq(request)
        if status != nixl.NIXL_SUCCESS:
            raise ConnectionError(f"NIXL: {status}")

    def close(self) -> None:
        with self._lock:
            for finalizer in list(self._registered.values()):
                finalizer.detach()
            self._agent = None  # its only reference: this closes its connections and deregisters

    def _deregister(self, region: Any) -> None:
        with self._lock:
            if self._agent:
                self._agent.deregisterMem(region, [])


def gpu_of(arena: Arena) -> int | None:
    return None if arena.on_host else int(cast(Any, arena).mapping.gpu.ordinal)


@contextmanager
def touching(arena: Arena) -> Iterator[None]:
    """Keeps a GPU's arena mapped, and its CUDA context current: UCX asks that about the memory."""
    with ExitStack() as stack:
        if not arena.on_host:
            mapping = cast(Any, arena).mapping
            stack.enter_context(mapping.held())
            stack.enter_context(mapping.gpu)
        yield


def _segment(gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """NIXL's errors have no common base."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise ConnectionError(f"NIXL: {error}") from None
