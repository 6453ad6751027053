"""Moves blocks to and from the disk tier, on its own threads, so that a slow disk holds up no other copy."""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial

import numpy as np
import structlog

from kvd.memory.movers import Movers, copy
from kvd.memory.pinning import Buffer
from kvd.memory.staging import own_stage
from kvd.protocol.errors import TransferError
from kvd.store.disk import DiskPool, DiskTier
from kvd.store.index import Keys, Slots
from kvd.store.pool import Chain, end_of
from kvd.store.ram import RamPool
from kvd.store.shares import Share

log = structlog.get_logger()

_THREADS = 8
_SLICE_BYTES = 2 << 20
_WRITES = 2**63  # the priority: behind every read
_ONLY_SLOT = np.zeros(1, np.int64)


class DiskIO:
    def __init__(self, tier: DiskTier) -> None:
        self._tier = tier
        self._threads = Movers(_THREADS, "disk")

    async def write_from_ram(self, pool: DiskPool, chain: Chain, ram: RamPool) -> None:
        """Writes what RAM still holds when this starts."""
        with ram.pinned(held := ram.match(chain.keys)):
            chain.births[: len(held)] = ram.births[held]  # some may be older than this save
            added = await self._write(pool, chain, len(held), lambda position: ram.block(int(held[position])))
        await self._commit(pool, added)

    async def write_from_caches(self, pool: DiskPool, chain: Chain, shares: list[Share]) -> None:
        def gather(position: int) -> memoryview:
            arena, block = self._buffer(pool)
            for region, source in shares:
                copy(source.part(position, position + 1), end_of(arena, pool.model.block, _ONLY_SLOT, region))
            return block

        await self._commit(pool, await self._write(pool, chain, len(chain.keys), gather))

    async def read_into_ram(self, pool: DiskPool, keys: Keys, held: Slots, ram: RamPool, slots: Slots) -> int:
        """Returns how many leading blocks were sound."""
        damaged = await self._each(
            pool, len(slots), 0, lambda n: pool.read(held[n], keys[n], ram.block(slots[n]))
        )
        self._disown(pool, held[damaged])
        return min(damaged, default=len(slots))

    async def read_into_cache(
        self, pool: DiskPool, keys: Keys, held: Slots, share: Share, priority: int
    ) -> None:
        region, target = share

        def load(position: int) -> bool:
            arena, block = self._buffer(pool)
            if sound := pool.read(held[position], keys[position], block):
                copy(end_of(arena, pool.model.block, _ONLY_SLOT, region), target.part(position, position + 1))
            return sound

        if damaged := await self._each(pool, len(keys), priority, load):
            self._disown(pool, held[damaged])
            raise TransferError(f"{len(damaged)} of the blocks were damaged on disk; they are misses now")

    def close(self) -> None:
        self._threads.close()

    async def _write(
        self, pool: DiskPool, chain: Chain, count: int, block_at: Callable[[int], memoryview]
    ) -> Slots:
        async def fill(start: int, slots: Slots) -> int:
            def write(n: int) -> bool:
                pool.write(slots[n], chain.keys[start + n], block_at(start + n))
                return True

            await self._each(pool, len(slots), _WRITES, write)
            return len(slots)

        held, added = await self._tier.extend(pool, chain, count, fill)
        self._tier.counts.dropped += count - held
        return added

    async def _commit(self, pool: DiskPool, added: Slots) -> None:
        if len(added):
            try:
                await self._tier.chore(pool.commit, pool.rows(added))
            except (OSError, sqlite3.Error) as error:
                log.warning("blocks on disk will not outlast the daemon", blocks=len(added), cause=str(error))

    async def _each(
        self, pool: DiskPool, count: int, priority: int, work: Callable[[int], bool]
    ) -> list[int]:
        """Do `work` for each position below `count`, and return those for which it failed."""
        failed: list[int] = []
        step = max(1, _SLICE_BYTES // pool.block_bytes)

        def some(start: int) -> None:
            failed.extend([n for n in range(start, min(start + step, count)) if not work(n)])

        await self._threads.run((partial(some, start) for start in range(0, count, step)), priority)
        return failed

    def _disown(self, pool: DiskPool, damaged: Slots) -> None:
        if slots := pool.hide(damaged):
            log.error("blocks on disk are damaged", path=str(pool.path), blocks=len(slots))
            self._tier.counts.damaged += len(slots)
            self._tier.chore(pool.forget, slots).add_done_callback(asyncio.Future.exception)

    def _buffer(self, pool: DiskPool) -> tuple[Buffer, memoryview]:
        """This thread's room for one block: its checksum is right before any of it reaches a cache."""
        arena = own_stage().buffer("disk", pool.block_bytes)
        return arena, np.asarray(arena)[: pool.block_bytes].data
