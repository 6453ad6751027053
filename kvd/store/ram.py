"""The RAM tier. Each pool is one sparse memfd that describes itself: a header, records, labels, blocks.

Whoever keeps that descriptor open keeps the pool for the next daemon. When nobody does, it is gone.
"""

import os
import secrets
import struct
from functools import cached_property
from typing import Protocol

import msgspec
import numpy as np
import structlog

from kvd.memory.caches import ServedCache
from kvd.memory.host import HUGE_PAGE
from kvd.memory.pinning import PinnableArena
from kvd.memory.plan import End
from kvd.protocol import limits
from kvd.protocol.codec import Decoder, encode
from kvd.protocol.errors import InvalidRequestError, KvdError
from kvd.protocol.spec import CacheSpec, Region
from kvd.store.feed import Feed
from kvd.store.history import History
from kvd.store.index import RECORD, Slots
from kvd.store.labels import LABEL
from kvd.store.pool import Model, Pool, end_of, spans
from kvd.store.quotas import Quotas
from kvd.store.tier import Tier

log = structlog.get_logger()

_FORMAT, _WITHOUT_LABELS = b"kvd-ram2", b"kvd-ram1"
_HEADER = struct.Struct("<8sQQ")  # the format, the slots, and the length of the Model that follows
_HEADER_BYTES = 64 << 10
_decode_model = Decoder[Model](Model)


class Keeper(Protocol):
    """Holds descriptors across a restart of the daemon."""

    def inherited(self) -> dict[str, int]: ...

    def keep(self, name: str, fd: int) -> None: ...

    def drop(self, name: str) -> None: ...


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % HUGE_PAGE


def _labels_offset(slots: int) -> int:
    return _HEADER_BYTES + slots * RECORD.itemsize


def _data_offset(slots: int, labelled: bool = True) -> int:
    return _whole_pages(_labels_offset(slots) + slots * LABEL.itemsize * labelled)


class RamPool(Pool):
    def __init__(
        self, model: Model, slots: int, arena: PinnableArena, keeper: Keeper, name: str, labelled: bool = True
    ) -> None:
        """A pool that is not `labelled` has no room for its labels, which then end with this daemon."""
        records = np.ndarray(slots, RECORD, np.asarray(arena), _HEADER_BYTES)
        labels = np.ndarray(slots, LABEL, np.asarray(arena), _labels_offset(slots)) if labelled else None
        super().__init__(model, records, labels)
        self._arena = arena
        self._keeper = keeper
        self._name = name
        self._layout = msgspec.structs.replace(
            model.block, blocks=slots, offset=_data_offset(slots, labelled)
        )
        arena.divide(self._layout.offset, self.block_bytes)

    @cached_property
    def as_cache(self) -> ServedCache:
        """For hand-offs between stores. Its blocks are the slots."""
        spec = CacheSpec(self._layout, self.model.identity, {}, 0, 1, self._layout.heads)
        return ServedCache(0, spec, self._arena, on_unused=lambda: None)

    def end(self, slots: Slots, region: Region | None = None) -> End:
        return end_of(self._arena, self._layout, slots, region)

    def block(self, slot: int) -> memoryview:
        return np.asarray(self._arena)[self._offset(slot) : self._offset(slot + 1)].data

    def recover_links(self) -> None:
        super().recover_links()
        self._arena.present = _whole_pages(self._offset(self.extent))

    def is_present(self, slot: int) -> bool:
        return self._offset(slot + 1) <= self._arena.present

    def make_present(self, slot: int) -> None:
        """Fault in the memory up to this slot, as huge pages. Blocks."""
        self._arena.grow(self._offset(slot + 1))

    def discard(self, slots: list[int]) -> None:
        for start, stop in spans(slots):
            self._arena.discard(self._offset(start), self._offset(stop))

    def erase(self) -> None:
        os.pwrite(self._arena.fd, bytes(len(_FORMAT)), 0)
        self._keeper.drop(self._name)

    def close(self) -> None:
        self._arena.close()

    def _offset(self, slot: int) -> int:
        return self._layout.offset + slot * self.block_bytes


class RamTier(Tier[RamPool]):
    name = "ram"

    def __init__(self, capacity: int, history: History, feed: Feed, quotas: Quotas, keeper: Keeper) -> None:
        super().__init__(capacity, history, feed, quotas)
        self._keeper = keeper
        self._inherited = keeper.inherited()
        self.inherited_bytes = sum(os.fstat(fd).st_blocks * 512 for fd in self._inherited.values())

    def _slots(self, model: Model) -> int:
        return max(1, min(self.capacity // model.block.block_bytes, limits.BLOCKS_PER_MODEL))

    def _create(self, model: Model) -> RamPool:
        slots, name, described = self._slots(model), f"store-{secrets.token_hex(8)}", encode(model)
        arena = PinnableArena.create(_data_offset(slots) + _whole_pages(slots * model.block.block_bytes))
        os.pwrite(arena.fd, _HEADER.pack(_FORMAT, slots, len(described)) + described, 0)
        self.chore(self._keeper.keep, name, arena.fd)
        return RamPool(model, slots, arena, self._keeper, name)

    async def _prepare(self, pool: RamPool, slots: Slots) -> None:
        if not pool.is_present(last := int(slots.max())):
            await self.chore(pool.make_present, last)

    def _reopen(self) -> list[RamPool]:
        pools: dict[str, RamPool] = {}
        for name, fd in self._inherited.items():
            try:
                pool = self._reopen_one(name, PinnableArena(fd))
                if pools.setdefault(pool.model.identity, pool) is not pool:
                    raise InvalidRequestError("another holds the same model")
            except KvdError as error:
                log.warning("a pool in RAM is dropped", cause=str(error))
                self._keeper.drop(name)
        return list(pools.values())

    def _reopen_one(self, name: str, arena: PinnableArena) -> RamPool:
        header = os.pread(arena.fd, _HEADER_BYTES, 0).ljust(_HEADER_BYTES)
        found, slots, length = _HEADER.unpack_from(header)
        if found not in (_FORMAT, _WITHOUT_LABELS):
            raise InvalidRequestError("it was reset, or has another format")
        model = _decode_model(header[_HEADER.size :][:length])
        if slots != self._slots(model) or not self.capacity:
            raise InvalidRequestError("store.memory has changed")
        return RamPool(model, slots, arena, self._keeper, name, labelled=found == _FORMAT)
