"""One cache's part of an offer: its blocks, their pins, and how much of them is computed."""

from contextlib import ExitStack

import numpy as np

from kvd.memory.caches import ServedCache
from kvd.memory.plan import Blocks, End, cut
from kvd.protocol.claims import Progress, Read
from kvd.protocol.errors import InvalidRequestError
from kvd.protocol.spec import Region


class Stock:
    def __init__(self, cache: ServedCache, total: int) -> None:
        self.cache = cache
        self.generation = cache.generation
        self.blocks = np.zeros(total, np.int64)
        self._progress = Progress()  # in blocks
        self._pins = ExitStack()

    @property
    def complete(self) -> bool:
        return self._progress.done == len(self.blocks)

    def advance(self, more: Blocks, layers: int | None) -> None:
        """`more` begins a chunk. The last chunk has its first `layers` computed; None means all."""
        before, (first, stop) = self._progress, self.cache.spec.region.layers
        begun, layer = before.begun + len(more), stop if layers is None else first + layers
        if begun > len(self.blocks):
            raise InvalidRequestError(f"the push is of {len(self.blocks)} blocks, but names {begun}")
        if layer > stop:
            raise InvalidRequestError(f"the cache has {stop - first} layers, not {layers}")
        if before.done < before.begun and (len(more) or layer < before.layer):
            raise InvalidRequestError("a push goes through a chunk's layers in order, then to the next chunk")
        self._pins.enter_context(self.cache.reading(more))
        self.blocks[before.begun : begun] = more
        self._progress = Progress(begun if layer == stop else before.done, begun, layer)

    def progress(self, tokens: int) -> Progress:
        """In positions of that many tokens."""
        progress, each = self._progress, self.cache.spec.layout.block_size // tokens
        return Progress(progress.done * each, progress.begun * each, progress.layer)

    def end(self, read: Read, tokens: int) -> End:
        """For any thread."""
        (start, stop), ready = read.positions, self.progress(tokens)
        if not 0 <= start < stop <= (ready.begun if read.layers[1] <= ready.layer else ready.done):
            raise InvalidRequestError(f"the offer has no layers {read.layers} of blocks {read.positions}")
        each = self.cache.spec.layout.block_size // tokens
        blocks = self.blocks[start // each : -(-stop // each)]
        whole = cut(self.cache.end(blocks, Region(read.layers, read.heads)), tokens)
        return whole if each == 1 else whole.part(start % each, start % each + stop - start)

    def move_to(self, copy: ServedCache) -> None:
        """`copy` holds the blocks in order. Nothing may be reading."""
        self.unpin()
        self.cache, self.blocks = copy, np.arange(len(self.blocks))
        self._pins.enter_context(copy.reading(self.blocks))

    def unpin(self) -> None:
        self._pins.close()
