"""Moves an end through two host buffers, a piece at a time: a GPU works on one, the caller on the other.

The pieces hold the end's bytes block by block and then in the order asked for, just as `plan.runs` lists
them. Where they are cut depends only on the end's shape, so two ends of one shape are cut alike.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from kvd.memory.arena import Wait
from kvd.memory.direct import copy_on_host, start_on_gpu
from kvd.memory.host import HUGE_PAGE
from kvd.memory.pinning import Buffer
from kvd.memory.plan import End, Order
from kvd.protocol.errors import CapacityError

_PIECE_BYTES = 2 << 20  # or one block, if that is more


class Piece(NamedTuple):
    """Some blocks of an end, dense in a buffer. It is the caller's only during the callback."""

    positions: slice  # in the end's blocks
    staged: End

    @property
    def data(self) -> memoryview:
        return np.asarray(self.staged.arena)[: self.staged.nbytes].data

    def of(self, end: End) -> End:
        return end._replace(blocks=end.blocks[self.positions])


class Stage:
    """For one thread. However a method ends, no copy is under way afterwards."""

    def __init__(self, piece_bytes: int = _PIECE_BYTES) -> None:
        self._piece_bytes = piece_bytes
        self._buffers: dict[Hashable, Buffer] = {}
        self._under_way: Wait | None = None

    def read(self, source: End, order: Order, consume: Callable[[Piece], object]) -> None:
        """Each piece is consumed while the next one is fetched."""
        ready = None
        try:
            for piece in self._pieces(source, order):
                self._start(piece.of(source), piece.staged)
                if ready:
                    consume(ready)
                ready = piece
        finally:
            self._finish()
        if ready:
            consume(ready)

    def write(self, target: End, order: Order, produce: Callable[[Piece], object]) -> None:
        """Each piece is produced while the one before it is delivered."""
        try:
            for piece in self._pieces(target, order):
                produce(piece)
                self._start(piece.staged, piece.of(target))
        finally:
            self._finish()

    def copy(self, source: End, target: End) -> None:
        """For ends that cannot reach each other. The processor reorders, so a GPU has the longest runs."""
        if source.arena.on_host:
            self.write(target, target.order, lambda piece: copy_on_host(piece.of(source), piece.staged))
        else:
            self.read(source, source.order, lambda piece: _start_copy(piece.staged, piece.of(target))())

    def buffer(self, purpose: Hashable, nbytes: int) -> Buffer:
        """At least `nbytes`. It replaces any smaller buffer of that purpose."""
        if purpose in self._buffers and self._buffers[purpose].nbytes < nbytes:
            self._buffers.pop(purpose).close()
        if purpose not in self._buffers:
            buffer = Buffer.create(nbytes + -nbytes % HUGE_PAGE)
            buffer.grow(buffer.nbytes)
            self._buffers[purpose] = buffer
        return self._buffers[purpose]

    def close(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()

    def _pieces(self, end: End, order: Order) -> Iterator[Piece]:
        layers, heads, _ = end.shape
        each = max(1, self._piece_bytes // (layers * end.page_bytes))
        layout = end.packed(each, order)
        for turn, start in enumerate(range(0, len(end.blocks), each)):
            count = min(each, len(end.blocks) - start)
            buffer = self.buffer(turn % 2, layout.nbytes)
            yield Piece(
                slice(start, start + count), End(buffer, layout, np.arange(count), (0, layers), (0, heads))
            )

    def _start(self, source: End, target: End) -> None:
        self._finish()
        self._under_way = _start_copy(source, target)

    def _finish(self) -> None:
        wait, self._under_way = self._under_way, None
        if wait:
            wait()


class _Local(threading.local):
    def __init__(self) -> None:
        self.stage = Stage()


_local = _Local()


def own_stage() -> Stage:
    """This thread's. It takes no memory until it is used; a thread that ends early should close it."""
    return _local.stage


def _start_copy(source: End, target: End) -> Wait:
    """One of the ends is a buffer. On the host the wait does the work, as late as a GPU might."""
    if source.arena.on_host and target.arena.on_host:
        return partial(copy_on_host, source, target)
    if wait := start_on_gpu(source, target):
        return wait
    raise CapacityError("the CUDA driver has no memory left to pin a buffer")
