"""The planner: from (layout, blocks, layers, heads) to bytes. It knows no device and moves nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvd.memory.arena import Arena
from kvd.protocol.claims import Span
from kvd.protocol.layout import Layout

Blocks = NDArray[np.int64]
Order = tuple[int, ...]  # a block's axes (0 layer, 1 head, 2 token), outermost first


class End(NamedTuple):
    """One end of a move: some layers and heads of some blocks of an arena."""

    arena: Arena
    layout: Layout
    blocks: Blocks
    layers: Span
    heads: Span

    @property
    def shape(self) -> tuple[int, int, int]:
        """The layers, heads and tokens of each block."""
        return self.layers[1] - self.layers[0], self.heads[1] - self.heads[0], self.layout.block_size

    @property
    def strides(self) -> tuple[int, int, int]:
        layer, _, head, token = self.layout.byte_strides
        return layer, head, token

    @property
    def block_stride(self) -> int:
        return self.layout.byte_strides[1]

    @property
    def offset(self) -> int:
        """Where the first of these layers and heads starts in block 0."""
        layer, head, _ = self.strides
        return self.layout.offset + self.layers[0] * layer + self.heads[0] * head

    @property
    def page_bytes(self) -> int:
        """The bytes of one layer of one block."""
        return (self.heads[1] - self.heads[0]) * self.layout.block_size * self.layout.row_bytes

    @property
    def nbytes(self) -> int:
        return len(self.blocks) * (self.layers[1] - self.layers[0]) * self.page_bytes

    @property
    def order(self) -> Order:
        """The order in which this end's bytes lie in memory, which gives it the longest runs."""
        return tuple(sorted(range(3), key=self.strides.__getitem__, reverse=True))


def slices(end: End, nbytes: int) -> Iterator[tuple[Span, End]]:
    """Cut an end into parts of at most `nbytes` (or one page), each with its positions in `end.blocks`."""
    first, last = end.layers
    pages = max(1, nbytes // end.page_bytes)
    blocks_each = max(1, pages // (last - first))
    for start in range(0, len(end.blocks), blocks_each):
        blocks = end.blocks[start : start + blocks_each]
        for layer in range(first, last, pages):
            layers = layer, min(layer + pages, last)
            yield (start, start + len(blocks)), End(end.arena, end.layout, blocks, layers, end.heads)


def runs(end: End, order: Order) -> tuple[NDArray[np.int64], int]:
    """The offsets of an end's contiguous runs, block by block and then in `order`, and their one length."""
    shape, strides = end.shape, end.strides
    axes = [(shape[axis], strides[axis]) for axis in order if shape[axis] > 1]
    length = end.layout.row_bytes
    while axes and axes[-1][1] == length:
        length *= axes.pop()[0]
    offsets = end.blocks * end.block_stride + end.offset
    for size, stride in axes:
        offsets = offsets[..., None] + np.arange(0, size * stride, stride)
    return offsets.ravel(), length


def neighbours(source: Blocks, target: Blocks) -> Iterator[tuple[int, int, int]]:
    """Pair up blocks as (source, target, count), merging those that are consecutive at both ends."""
    first_source = first_target = count = 0
    for next_source, next_target in zip(source.tolist(), target.tolist(), strict=True):
        if next_source == first_source + count and next_target == first_target + count:
            count += 1
            continue
        if count:
            yield first_source, first_target, count
        first_source, first_target, count = next_source, next_target, 1
    if count:
        yield first_source, first_target, count


def cover(wanted: range, shards: list[Span]) -> list[tuple[int, Span]] | None:
    """Which shard each of the wanted heads comes from, once each. None if a head is in no shard."""
    parts, head = [], wanted.start
    while head < wanted.stop:
        holder = next((index for index, (start, stop) in enumerate(shards) if start <= head < stop), None)
        if holder is None:
            return None
        stop = min(shards[holder][1], wanted.stop)
        parts.append((holder, (head, stop)))
        head = stop
    return parts
