"""Threads that copy from arena to arena. numpy releases the GIL while it copies."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvd.memory.plan import End, neighbours, slices
from kvd.memory.queue import SliceQueue
from kvd.protocol.errors import DaemonDeadError

Move = Callable[[], None]


def copy(source: End, target: End) -> None:
    """One strided copy for each run of blocks, across all layers. Fancy indexing is three times slower."""
    from_blocks, to_blocks = _view(source), _view(target)
    for start, to, count in neighbours(source.blocks, target.blocks):
        to_blocks[to : to + count] = from_blocks[start : start + count]


def _view(end: End) -> NDArray[np.uint8]:
    """[block, layer, head, token, byte]. numpy refuses a view that would reach outside the arena."""
    shape = end.layout.blocks, *end.shape, end.layout.row_bytes
    strides = end.block_stride, *end.strides, 1
    return np.ndarray(shape, np.uint8, np.asarray(end.arena), end.offset, strides)


class Movers:
    def __init__(self, threads: int, name: str = "mover") -> None:
        self._queue: SliceQueue[Move] = SliceQueue()
        self._threads = [
            threading.Thread(target=self._work, name=f"{name}-{n}", daemon=True) for n in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def depth(self) -> int:
        return self._queue.depth

    def slice_bytes(self, total: int) -> int:
        """Enough slices to occupy every thread, none so long that an urgent transfer waits for it."""
        return min(max(total // len(self._threads), 2 << 20), 8 << 20)

    async def copy(self, pairs: list[tuple[End, End]], priority: int) -> None:
        """Each pair is a source and a target of one shape."""
        nbytes = self.slice_bytes(sum(target.nbytes for _, target in pairs))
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
