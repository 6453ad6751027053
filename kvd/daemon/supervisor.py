"""Restarts an actor that raises. One that keeps raising takes the daemon down, so that it is seen."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

import structlog

log = structlog.get_logger()

_CRASHES, _WITHIN_SECONDS = 5, 60
_PAUSE_SECONDS = 0.1


class Supervisor:
    def __init__(self, on_fatal: Callable[[str], None]) -> None:
        self._on_fatal = on_fatal
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, name: str, actor: Callable[[], Awaitable[None]]) -> None:
        self._tasks.append(asyncio.create_task(self._supervise(name, actor), name=name))

    async def stop(self, *, but: str | None = None) -> None:
        stopping = [task for task in self._tasks if task.get_name() != but]
        for task in stopping:
            task.cancel()
        await asyncio.gather(*stopping, return_exceptions=True)

    async def _supervise(self, name: str, actor: Callable[[], Awaitable[None]]) -> None:
        crashes: deque[float] = deque(maxlen=_CRASHES)
        while True:
            try:
                await actor()
                raise RuntimeError("the actor returned")
            except Exception as error:
                log.exception("actor crashed", actor=name)
                crashes.append(time.monotonic())
                if len(crashes) == _CRASHES and crashes[-1] - crashes[0] < _WITHIN_SECONDS:
                    self._on_fatal(f"kvd's {name} actor keeps crashing: {error!r}")
                    return
            await asyncio.sleep(_PAUSE_SECONDS)
