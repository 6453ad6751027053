"""Lets go of caches that are closed, have lost their worker, or go to sleep.

A closed host cache may stay for as long as its offers do. A GPU's may not, since the next engine wants the
memory, and neither may a sleeper's: what has not moved out by a deadline fails.
"""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

from kvd.handoff.sender import Sender
from kvd.memory.caches import Caches, ServedCache
from kvd.protocol.errors import AbortedError

_CLOSED_SECONDS = 1.0  # of the 2 s in which a dead engine's GPU is free
_ASLEEP_SECONDS = 3.0
_STOP_SECONDS = 0.25  # for movers to leave. A lane that takes longer is waiting for its peer.
_CLOSED = "the cache on a GPU was closed, or its worker has died"
_ASLEEP = "the cache is asleep"

_Task = asyncio.Task[Any]


class _Use(NamedTuple):
    caches: list[ServedCache]
    writes: bool


class Departures:
    def __init__(self, caches: Caches, sender: Sender) -> None:
        self._caches = caches
        self._sender = sender
        self._uses: dict[_Task, _Use] = {}
        self._causes: dict[_Task, str] = {}
        self._evictions: set[asyncio.Task[None]] = set()

    def watch(self, task: _Task, caches: list[ServedCache], *, writes: bool) -> None:
        """Until `unwatch`, the task is cancelled if it is in the way."""
        self._uses[task] = _Use(caches, writes)

    def cause(self, task: _Task) -> str | None:
        """Why the task was cancelled, if that was done here."""
        return self._causes.get(task)

    def unwatch(self, task: _Task) -> None:
        self._uses.pop(task, None)
        self._causes.pop(task, None)

    def close(self, handle: str) -> None:
        if not (cache := self._caches.detach(handle)):
            return
        if cache.arena.on_host:
            self._sender.orphaned(cache)
        else:
            self._evict(cache, _CLOSED, _CLOSED_SECONDS)

    async def sleep(self, handles: set[str]) -> None:
        """Returns once the daemon has let go of these caches' memory."""
        caches = [cache for handle in handles if (cache := self._caches.put_to_sleep(handle))]
        if evictions := [self._evict(cache, _ASLEEP, _ASLEEP_SECONDS) for cache in caches]:
            await asyncio.wait(evictions)

    def _evict(self, cache: ServedCache, cause: str, seconds: float) -> asyncio.Task[None]:
        self._cancel(cache, cause, readers=False)
        self._sender.orphaned(cache, AbortedError(f"{cause}, and there was no room in RAM for its offer"))
        task = asyncio.create_task(self._enforce(cache, cause, seconds))
        self._evictions.add(task)
        task.add_done_callback(self._evictions.remove)
        return task

    async def _enforce(self, cache: ServedCache, cause: str, seconds: float) -> None:
        if await _is_released(cache, seconds):
            return
        cause = f"{cause}, and the transfer did not end within {seconds:g} s"
        self._sender.withdraw_all(cache, AbortedError(cause))
        self._cancel(cache, cause, readers=True)
        if await _is_released(cache, _STOP_SECONDS) or self._caches.serves(cache.arena):
            return
        if cache.in_use:
            with cache.pinned():
                await asyncio.to_thread(cache.arena.revoke)
        await cache.released.wait()

    def _cancel(self, cache: ServedCache, cause: str, *, readers: bool) -> None:
        for task, use in self._uses.items():
            if cache in use.caches and (use.writes or readers):
                self._causes.setdefault(task, cause)
                task.cancel()


async def _is_released(cache: ServedCache, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(cache.released.wait(), seconds)
    return cache.released.is_set()
