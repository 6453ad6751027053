"""Holds requests back until the kernels that came before them have run, without holding up their caller.

The daemon's streams know nothing of the worker's. A copy out of blocks must follow the kernels that write
them, and a copy into blocks those that still read or clear them.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvd.memory.arena import Wait
from kvd.protocol import limits
from kvd.protocol.errors import CapacityError, KvdError


class _Step(NamedTuple):
    fences: list[Wait]
    act: Callable[[], object]
    fail: Callable[[KvdError], object]


class Ordering:
    """Steps run in the order of their submission. Any thread may submit, and none waits for that."""

    def __init__(self) -> None:
        self._steps: deque[_Step] = deque()  # the first stays here while it runs
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(
        self,
        fences: list[Callable[[], Wait | None]],
        act: Callable[[], object],
        fail: Callable[[KvdError], object],
    ) -> None:
        """Call `act` once the device has done what this thread has queued, and all earlier steps have run.

        `fences` are the `fence` methods of the arenas concerned. With nothing to wait for, `act` runs at
        once, on this thread. If it or the device fails, `fail` gets the error; it must not raise.
        """
        try:
            if fences and len(self._steps) >= limits.REQUESTS_PER_CLIENT:
                raise CapacityError(f"{limits.REQUESTS_PER_CLIENT:,} requests wait for the GPU already")
            step = _Step([wait for fence in fences if (wait := fence())], act, fail)
        except KvdError as error:
            fail(error)
            return
        with self._changed:
            if step.fences or self._steps:
                self._steps.append(step)
                self._changed.notify_all()
                if not self._thread:
                    self._thread = threading.Thread(target=self._work, name="kvd-ordering", daemon=True)
                    self._thread.start()
                return
        _run(step)

    def drain(self) -> None:
        """Wait until the steps so far have run, as before a cache closes or sleeps. Not from within one."""
        reached = threading.Event()
        self.submit([], reached.set, lambda _: None)
        reached.wait()

    def close(self) -> None:
        self.drain()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._steps or self._closed)
                if not self._steps:
                    self._thread = None
                    return
            _run(self._steps[0])
            with self._changed:
                self._steps.popleft()


def _run(step: _Step) -> None:
    try:
        for wait in step.fences:
            wait()
        step.act()
    except KvdError as error:
        step.fail(error)
    except Exception as error:  # the steps behind it must still run
        step.fail(KvdError(f"internal error in kvd: {error!r}"))
