"""Threads that copy from arena to arena. numpy and CUDA release the GIL while they copy."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial

from kvd.memory import libc
from kvd.memory.direct import copy_on_host, start_on_gpu
from kvd.memory.plan import End, slices
from kvd.memory.queue import SliceQueue
from kvd.memory.staging import own_stage
from kvd.protocol.errors import DaemonDeadError

Move = Callable[[], None]

_HOST_SLICE_BYTES = 1 << 20, 8 << 20  # the least and the most
_GPU_SLICE_BYTES = 16 << 20, 64 << 20


def copy(source: End, target: End) -> None:
    """Between two ends of one shape, on any devices. However it ends, nothing touches them afterwards."""
    if source.arena.on_host and target.arena.on_host:
        copy_on_host(source, target)
    elif wait := start_on_gpu(source, target):
        wait()
    else:
        own_stage().copy(source, target)


class Movers:
    def __init__(self, threads: int, name: str = "mover") -> None:
        self._queue: SliceQueue[Move] = SliceQueue()
        self._fill_all_cores = threads >= len(os.sched_getaffinity(0))
        self._threads = [
            threading.Thread(target=self._work, name=f"{name}-{n}", daemon=True) for n in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def depth(self) -> int:
        return self._queue.depth

    def slice_bytes(self, total: int, *, on_host: bool = True) -> int:
        """Enough slices to occupy every thread, none so long that an urgent transfer waits for it."""
        least, most = _HOST_SLICE_BYTES if on_host else _GPU_SLICE_BYTES
        return min(max(total // len(self._threads), least), most)

    async def copy(self, pairs: list[tuple[End, End]], priority: int) -> None:
        """Each pair is a source and a target of one shape."""
        on_host = all(source.arena.on_host and target.arena.on_host for source, target in pairs)
        nbytes = self.slice_bytes(sum(target.nbytes for _, target in pairs), on_host=on_host)
        moves = (
            partial(copy, read, written)
            for source, target in pairs
            for (_, read), (_, written) in zip(slices(source, nbytes), slices(target, nbytes), strict=True)
        )
        await self.run(moves, priority)

    async def run(self, moves: Iterator[Move], priority: int) -> None:
        await self._queue.run(moves, priority)

    def close(self) -> None:
        self._queue.close(DaemonDeadError("kvd is stopping"))
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while work := self._queue.take():
            job, move = work
            try:
                move()
            except Exception as error:
                self._queue.done(job, error)
            else:
                self._queue.done(job)
            if self._fill_all_cores and self.depth:
                libc.sched_yield()  # or each thread on an urgent request's way may wait long for a core
