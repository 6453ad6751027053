"""The one place where mover threads and the loop agree on whether blocks may still be read."""

import asyncio
import threading
from collections.abc import Callable

from kvd.protocol.errors import KvdError


class Gate:
    """Threads enter it with `with`. The loop closes it, and learns when the last of them has left."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._inside = 0
        self._closed: tuple[KvdError, Callable[[], None]] | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._closed:
                raise self._closed[0]
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._closed and not self._inside:
                self._loop.call_soon_threadsafe(self._closed[1])

    def close(self, reason: KvdError, when_empty: Callable[[], None]) -> None:
        """Only the first call counts."""
        with self._lock:
            if self._closed:
                return
            self._closed = reason, when_empty
            empty = not self._inside
        if empty:
            when_empty()
