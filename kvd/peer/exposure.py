"""What of an end NIXL gets to see: the end itself, or its likeness in a buffer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvd.memory.host import SparseArena
from kvd.memory.plan import End, Order
from kvd.memory.staging import Stage
from kvd.peer.wire import run_length

_SHORTEST_RUN = 4 << 10


class Exposure:
    """For one thread. The buffer is as large as a slice, so it goes after `idle_seconds` without use."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._stage = Stage()
        self._release: threading.Timer | None = None

    @contextmanager
    def of(self, end: End, order: Order) -> Iterator[End]:
        """Short runs would each cost a READ. The store's memory has holes, which registering would fill."""
        if run_length(end, order) >= _SHORTEST_RUN and not isinstance(end.arena, SparseArena):
            yield end
            return
        layers, heads, _ = end.shape
        layout = end.packed(len(end.blocks), order)
        self._keep()
        try:
            buffer = self._stage.buffer(Exposure, layout.nbytes)
            yield End(buffer, layout, np.arange(len(end.blocks)), (0, layers), (0, heads))
        finally:
            self._release = threading.Timer(self._idle_seconds, self._stage.close)
            self._release.start()

    def close(self) -> None:
        self._keep()
        self._stage.close()

    def _keep(self) -> None:
        if self._release:
            self._release.cancel()
            self._release.join()
