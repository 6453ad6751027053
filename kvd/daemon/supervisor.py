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
        self.crashes: dict[str, int] = {}  # of every actor, by name
        self._on_fatal = on_fatal
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._running: dict[str, asyncio.Event] = {}

    def start(self, name: str, actor: Callable[[], Awaitable[None]]) -> None:
        self.crashes[name], self._running[name] = 0, asyncio.Event()
        self._tasks[name] = asyncio.create_task(self._supervise(name, actor), name=name)

    async def running(self, name: str) -> None:
        """Returns once the actor runs, which may be never."""
        await self._running[name].wait()

    async def stop(self, *, but: str | None = None) -> None:
        stopping = [task for name, task in self._tasks.items() if name != but]
        for task in stopping:
            task.cancel()
        await asyncio.gather(*stopping, return_exceptions=True)

    async def _supervise(self, name: str, actor: Callable[[], Awaitable[None]]) -> None:
        crashes: deque[float] = deque(maxlen=_CRASHES)
        while True:
            self._running[name].set()
            try:
                await actor()
                raise RuntimeError("the actor returned")
            # An actor that awaits something cancelled gets a CancelledError too, and that is a crash.
            except (Exception, asyncio.CancelledError) as error:
                if self._tasks[name].cancelling():
                    raise
                log.exception("actor crashed", actor=name)
                self.crashes[name] += 1
                crashes.append(time.monotonic())
                if len(crashes) == _CRASHES and crashes[-1] - crashes[0] < _WITHIN_SECONDS:
                    self._on_fatal(f"kvd's {name} actor keeps crashing: {error!r}")
                    return
            finally:
                self._running[name].clear()
            await asyncio.sleep(_PAUSE_SECONDS)
