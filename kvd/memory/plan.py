"""The planner: from (layout, blocks, layers, heads) to bytes. It knows no device and moves nothing."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvd.memory.arena import Arena
from kvd.protocol.layout import Layout, Pieces
from kvd.protocol.spec import Region, Span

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

    def part(self, start: int, stop: int) -> "End":
        return End(self.arena, self.layout, self.blocks[start:stop], self.layers, self.heads)

    def packed(self, blocks: int, order: Order) -> Layout:
        """A dense layout for that many of this end's blocks, one after another, each in `order`."""
        layers, heads, _ = self.shape
        return msgspec.structs.replace(
            self.layout, layers=layers, blocks=blocks, heads=heads, strides=None, offset=0
        ).in_order("B" + "".join("LHN"[axis] for axis in order) + "C")


def cut(end: End, tokens: int) -> End:
    """The same bytes as blocks of fewer tokens. That is all it takes to convert between block sizes."""
    layout = end.layout
    if tokens == layout.block_size:
        return end
    pieces = _pieces(layout, tokens)
    starts = end.blocks[:, None] * end.block_stride + np.arange(0, layout.block_size, tokens) * end.strides[2]
    return end._replace(layout=pieces, blocks=starts.ravel() // pieces.byte_strides[1])


@lru_cache(256)
def _pieces(layout: Layout, tokens: int) -> Pieces:
    """Where heads lie between them, pieces are unevenly spaced. So ids count in a step that meets all."""
    layer, block, head, token = layout.byte_strides
    step = math.gcd(block, tokens * token)
    last = (layout.blocks - 1) * block + (layout.block_size - tokens) * token
    changes: dict[str, Any] = {
        "blocks": last // step + 1,
        "block_size": tokens,
        "strides": (layer, step, head, token),
    }
    return Pieces(**msgspec.structs.asdict(layout) | changes)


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


def cover(wanted: Region, shards: list[Region]) -> list[tuple[int, Region]] | None:
    """Which shard each wanted layer and head comes from, once each. None if one of them is in no shard."""
    parts, (layer, last_layer) = [], wanted.layers
    while layer < last_layer:
        stage = {n: shard for n, shard in enumerate(shards) if shard.layers[0] <= layer < shard.layers[1]}
        layers = layer, min([last_layer, *(shard.layers[1] for shard in stage.values())])
        head, last_head = wanted.heads
        while head < last_head:
            holder = next((n for n, shard in stage.items() if shard.heads[0] <= head < shard.heads[1]), None)
            if holder is None:
                return None
            heads = head, min(stage[holder].heads[1], last_head)
            parts.append((holder, Region(layers, heads)))
            head = heads[1]
        layer = layers[1]
    return parts
