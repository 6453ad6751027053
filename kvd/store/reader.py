"""Brings stored blocks nearer: from disk into RAM, and from either into a cache."""

import numpy as np

from kvd.memory.caches import ServedCache
from kvd.memory.movers import Movers
from kvd.memory.plan import Blocks
from kvd.protocol.errors import TransferError
from kvd.store.history import History, Kinds
from kvd.store.index import NONE, Keys, Slots
from kvd.store.ram import RamPool
from kvd.store.shares import Share, by_key, require_keys_for
from kvd.store.tiers import Pools, Tiers, pinned

_READ_AHEAD_STEP, _MOST_READ_AHEAD_STEPS = 64 << 20, 16  # a load can start on each step that has landed


class Reader:
    def __init__(self, tiers: Tiers, history: History, movers: Movers) -> None:
        self._tiers = tiers
        self._history = history
        self._movers = movers

    async def load(self, cache: ServedCache, keys: Keys, blocks: Blocks, priority: int) -> None:
        require_keys_for(cache, keys, blocks)
        region = cache.spec.region
        with (
            cache.writing(blocks),
            self._tiers.using(self._tiers.existing(cache.spec.stored.identity)) as pools,
        ):
            ram, disk, target = pools.ram, pools.disk, by_key(cache, blocks, region)
            slots = ram.find(keys) if ram else np.full(len(keys), NONE)
            if (in_ram := slots != NONE).all() and ram:
                await self._copy_out(ram, slots, (region, target), priority)
                return
            rest = np.flatnonzero(~in_ram)
            rest_keys = [keys[position] for position in rest.tolist()]
            on_disk = disk.find(rest_keys) if disk else slots[rest]
            if len(absent := rest[on_disk == NONE]):
                raise TransferError(f"the store does not hold key {absent[0]} of these {len(keys)}")
            with pinned(disk, on_disk):
                if ram:
                    share = region, target._replace(blocks=target.blocks[in_ram])
                    await self._copy_out(ram, slots[in_ram], share, priority)
                if len(rest):
                    share = region, target._replace(blocks=target.blocks[rest])
                    await self._load_from_disk(pools, rest_keys, on_disk, share, priority)

    async def read_ahead(self, pools: Pools, keys: Keys, kinds: Kinds) -> None:
        """Bring into RAM what it has room for of the hits on disk."""
        ram, disk, disk_io = pools.ram, pools.disk, self._tiers.disk_io
        assert ram and disk and disk_io
        if not self._tiers.settled.is_set():
            return
        in_ram, on_disk = pools.match(keys)
        labels = np.concatenate((ram.labels[in_ram], disk.labels[on_disk]))
        births = np.concatenate((ram.births[in_ram], disk.births[on_disk]))
        chain = self._tiers.chain(keys, kinds, labels, births)

        async def fill(start: int, slots: Slots) -> int:
            if start < len(in_ram):  # a reset has taken those
                return 0
            return await disk_io.read_into_ram(disk, keys[start:], on_disk[start - len(in_ram) :], ram, slots)

        step = max(_READ_AHEAD_STEP // disk.block_bytes, len(on_disk) // _MOST_READ_AHEAD_STEPS, 1)
        with ram.pinned(in_ram), disk.pinned(on_disk):
            for read in range(0, len(on_disk), step):
                wanted = len(in_ram) + min(read + step, len(on_disk))
                if (await self._tiers.ram.extend(ram, chain, wanted, fill)).held < wanted:
                    break

    async def _copy_out(self, ram: RamPool, slots: Slots, share: Share, priority: int) -> None:
        region, target = share
        ram.times[slots] = self._history.now
        with ram.pinned(slots):
            await self._movers.copy([(ram.end(slots, region), target)], priority)

    async def _load_from_disk(
        self, pools: Pools, keys: Keys, slots: Slots, share: Share, priority: int
    ) -> None:
        ram, disk, disk_io = pools.ram, pools.disk, self._tiers.disk_io
        assert disk and disk_io
        (region, target), done = share, 0
        # Follow a read-ahead as its blocks land, rather than read them a second time.
        while ram and len(landed := await ram.next_to_land(keys[done:])):
            await self._copy_out(ram, landed, (region, target.part(done, done + len(landed))), priority)
            done += len(landed)
        disk.times[slots] = self._history.now
        share = region, target.part(done, len(keys))
        await disk_io.read_into_cache(disk, keys[done:], slots[done:], share, priority)
