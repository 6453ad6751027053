"""Work for mover threads: jobs cut into slices, the most urgent job first.

A job ends only once no thread works on any of its slices. That holds for a failed and a cancelled job too,
and is what makes it safe to give blocks back when `run` returns.
"""

import asyncio
import heapq
import itertools
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from kvd.protocol.errors import AbortedError

S = TypeVar("S")


class Job(Generic[S]):
    def __init__(self, slices: Iterator[S], waiter: asyncio.Future[None]) -> None:
        self.slices = slices
        self.next = next(slices, None)
        self.running = 0
        self.error: Exception | None = None
        self.ended = False
        self.waiter = waiter

    def end(self) -> None:
        self.ended = True
        if not self.waiter.done():
            self.waiter.set_result(None)


class SliceQueue(Generic[S]):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._jobs: list[tuple[int, int, Job[S]]] = []
        self._arrivals = itertools.count()
        self._closed: Exception | None = None

    @property
    def depth(self) -> int:
        """The jobs that have slices waiting."""
        return len(self._jobs)

    async def run(self, slices: Iterator[S], priority: int) -> None:
        """Have the threads do every slice. Lower priorities go first, equal ones in order of arrival."""
        job = Job(slices, self._loop.create_future())
        with self._lock:
            if self._closed:
                raise self._closed
            if job.next is None:
                return
            heapq.heappush(self._jobs, (priority, next(self._arrivals), job))
            self._has_work.notify()
        try:
            await job.waiter
        except asyncio.CancelledError:
            with self._lock:
                self._stop(job, AbortedError("the transfer was aborted"))
            while not job.ended:
                job.waiter = self._loop.create_future()
                with suppress(asyncio.CancelledError):
                    await job.waiter
            raise
        if job.error:
            raise job.error

    def take(self, *, wait: bool = True) -> tuple[Job[S], S] | None:
        """For threads: the next slice. None if the queue is closed, or empty and `wait` is off."""
        with self._lock:
            while not self._closed:
                if not self._jobs:
                    if not wait:
                        break
                    self._has_work.wait()
                    continue
                job = self._jobs[0][2]
                if (taken := job.next) is not None:
                    job.next = next(job.slices, None)
                    job.running += 1
                if job.next is None:
                    heapq.heappop(self._jobs)
                if taken is not None:
                    if self._jobs:
                        self._has_work.notify()
                    return job, taken
            return None

    def done(self, job: Job[S], error: Exception | None = None) -> None:
        """For threads: a slice that `take` gave is no longer being worked on."""
        with self._lock:
            job.running -= 1
            if error or job.next is None:
                self._stop(job, error)

    def close(self, error: Exception) -> None:
        """Fail the jobs that wait and all later ones, and send the threads home."""
        with self._lock:
            self._closed = self._closed or error
            while self._jobs:
                self._stop(self._jobs.pop()[2], error)
            self._has_work.notify_all()

    def _stop(self, job: Job[S], error: Exception | None) -> None:
        job.error = job.error or error
        job.next = None
        if not job.running:
            self._loop.call_soon_threadsafe(job.end)
