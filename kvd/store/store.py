"""The store's requests, over both tiers."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvd.memory.caches import ServedCache
from kvd.memory.movers import Movers
from kvd.memory.plan import Blocks
from kvd.protocol.messages import TierName
from kvd.protocol.spec import CacheSpec, require_same_meaning
from kvd.protocol.status import StoreStatus
from kvd.store.disk import DiskTier
from kvd.store.feed import Feed, Watch
from kvd.store.history import Hashes, History, hashes_of
from kvd.store.index import NONE, Keys, Slots
from kvd.store.labels import UNKNOWN, Adapter, Origin
from kvd.store.pool import Chain
from kvd.store.ram import RamTier
from kvd.store.reader import Reader
from kvd.store.resets import Resets
from kvd.store.shares import Share, require_keys_for, shares_of
from kvd.store.tiers import Pools, Tiers, pinned

_MOST_UNWRITTEN = 1024  # saves
_MOST_READ_AHEADS = 64


class Saved(NamedTuple):
    held: int  # leading keys
    nbytes: int  # that were copied


class Store:
    def __init__(
        self, history: History, feed: Feed, ram: RamTier, disk: DiskTier | None, movers: Movers
    ) -> None:
        self._history = history
        self._ram, self._disk = ram, disk
        self._tiers = Tiers(ram, disk)
        self._reader = Reader(self._tiers, history, movers)
        self._resets = Resets(self._tiers)
        self._feed = feed
        self._movers = movers
        self._writes: set[asyncio.Task[None]] = set()
        self._read_aheads: set[asyncio.Task[None]] = set()
        self._looked_up = self._looked_up_tokens = 0
        self.recovered = asyncio.Event()

    async def recover(self) -> None:
        for tier in self._tiers.all:
            await tier.recover()
        self.recovered.set()
        self._tiers.settled.set()

    def lookup(self, spec: CacheSpec, keys: Keys, answer: Callable[[int], None]) -> None:
        pools = self._tiers.existing(spec.identity)
        in_ram, on_disk = pools.match(keys)
        if (
            reads_ahead := len(on_disk)
            and self.recovered.is_set()
            and len(self._read_aheads) < _MOST_READ_AHEADS
        ):
            pools.ram = self._ram.pool_for(spec)
        answer(len(in_ram) + len(on_disk))  # now, since the rest takes as long again
        self._count(spec, keys, in_ram, on_disk)
        kinds = self._history.asked(_hashes(spec, keys))
        pools.touch(keys, self._history.now, kinds)
        if reads_ahead:
            self._tiers.in_background(self._read_aheads, pools, self._reader.read_ahead(pools, keys, kinds))

    async def reserve(
        self, spec: CacheSpec, keys: Keys, answer: Callable[[int], None], seconds: float
    ) -> None:
        """A lookup that answers after its read-ahead, so that a damaged block is a plain miss."""
        kinds = self._history.asked(_hashes(spec, keys))
        pools = self._tiers.existing(spec.identity)
        in_ram, on_disk = pools.match(keys)
        if reads_ahead := len(on_disk) and self.recovered.is_set():
            pools.ram = self._ram.pool_for(spec)
        with self._tiers.using(pools):
            if reads_ahead:
                await self._reader.read_ahead(pools, keys, kinds)
            now_in_ram, on_disk = pools.match(keys)
            from_disk = np.concatenate((now_in_ram[len(in_ram) :], on_disk))
            self._count(spec, keys, now_in_ram[: len(in_ram)], from_disk)
            pools.touch(keys, self._history.now, kinds)
            with pinned(pools.ram, now_in_ram), pinned(pools.disk, on_disk):
                answer(len(now_in_ram) + len(on_disk))
                await asyncio.sleep(seconds)

    async def reserve_any(
        self, spec: CacheSpec, keys: Keys, answer: Callable[[bytes], None], seconds: float
    ) -> None:
        """For sliding windows and Mamba states, of which only some blocks of a prefix are ever saved."""
        kinds, held = self._history.asked(_hashes(spec, keys)), np.zeros(len(keys), np.bool_)
        with self._tiers.using(self._tiers.existing(spec.identity)) as pools, ExitStack() as pins:
            for pool in filter(None, (pools.ram, pools.disk)):
                found = (slots := pool.find(keys)) != NONE
                pool.touch(slots[found], self._history.now, kinds[found])
                pins.enter_context(pool.pinned(slots[found]))
                held |= found
            answer(held.tobytes())
            await asyncio.sleep(seconds)

    async def lend(self, nbytes: int) -> Callable[[], None]:
        await self.recovered.wait()
        return await self._ram.lend(nbytes)

    async def save(
        self, caches: list[ServedCache], keys: Keys, blocks: Blocks, priority: int, origin: Origin = UNKNOWN
    ) -> Saved:
        require_keys_for(caches[0], keys, blocks)
        spec = caches[0].spec.stored
        with ExitStack() as pins:
            for cache in caches:
                require_same_meaning(spec.meaning, cache.spec.stored.meaning)
                pins.enter_context(cache.reading(blocks))
            shares = shares_of(caches, blocks)
            if not self._ram.capacity:
                return Saved(0, 0)
            await self._tiers.until_settled()
            if origin.adapter and self._resets.is_replaced(spec, origin.adapter):
                self._ram.counts.dropped += len(keys)
                return Saved(0, 0)
            ram, disk = self._ram.pool_for(spec), self._disk.pool_for(spec) if self._disk else None
            pools = pins.enter_context(self._tiers.using(Pools(ram, disk)))

            async def fill(start: int, slots: Slots) -> int:
                if not ram.is_present(last := int(slots.max())):
                    await self._ram.chore(ram.make_present, last)
                stop = start + len(slots)
                pairs = [(source.part(start, stop), ram.end(slots, region)) for region, source in shares]
                await self._movers.copy(pairs, priority)
                return len(slots)

            kinds = self._history.saved(_hashes(spec, keys))
            pools.touch(keys, self._history.now, kinds)
            chain = self._tiers.chain(keys, kinds, origin.labels(len(keys)))
            added = await self._ram.extend(ram, chain, len(keys), fill)
            self._ram.counts.dropped += len(keys) - len(ram.match(keys))
            await self._write(pools, chain, shares)
            return Saved(sum(map(len, pools.match(keys))), len(added) * ram.block_bytes)

    async def load(self, cache: ServedCache, keys: Keys, blocks: Blocks, priority: int) -> None:
        await self._reader.load(cache, keys, blocks, priority)

    async def reset(self, tier_name: TierName | None, model: str | None, *, only_images: bool = False) -> int:
        """Returns the blocks dropped, counted in each tier."""
        return await self._resets.reset(tier_name, model, only_images)

    async def load_adapter(self, model: str, adapter: Adapter) -> int:
        """Other contents under this adapter's name are dropped, and saved no more. Returns as `reset`."""
        return await self._resets.load_adapter(model, adapter)

    def watch(self, identity: str | None = None) -> AbstractContextManager[Watch]:
        return self._feed.watch(identity)

    def retell(self, watch: Watch, identity: str, keys: Keys) -> None:
        """Tell one watcher which of these keys each tier holds, as if they had just been stored."""
        for tier in self._tiers.all:
            if (pool := tier.pools.get(identity)) and (held := len(pool.match(keys))):
                watch.add(tier.stored(pool, keys, 0, held))

    def holds(self, identity: str, keys: Keys) -> list[bool]:
        """For each key. It counts as no use of them."""
        held = np.zeros(len(keys), np.bool_)
        for tier in self._tiers.all:
            if pool := tier.pools.get(identity):
                held |= pool.find(keys) != NONE
        return held.tolist()

    def scan(self, wanted: Callable[[Slots], NDArray[np.bool_]]) -> Iterator[tuple[str, list[bytes]]]:
        """Identities and keys of the blocks at wanted depths, in short steps. Anything may happen between."""
        for tier in self._tiers.all:
            for identity, pool in list(tier.pools.items()):
                yield from ((identity, keys) for keys in pool.scan(wanted))

    def status(self) -> StoreStatus:
        tiers = {tier.name: tier.status() for tier in self._tiers.all}
        recovering = not self.recovered.is_set()
        return StoreStatus(self._looked_up, len(self._writes), recovering, tiers, self._looked_up_tokens)

    async def close(self, seconds: float) -> None:
        """What is not on disk after `seconds` is given up."""
        if self._writes:
            await asyncio.wait(self._writes, timeout=seconds)
        for task in (unfinished := self._writes | self._read_aheads):
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        if self.recovered.is_set():
            await self._tiers.until_settled()
        self._tiers.close()

    def _count(self, spec: CacheSpec, keys: Keys, in_ram: Slots, on_disk: Slots) -> None:
        self._looked_up += len(keys)
        self._looked_up_tokens += len(keys) * spec.layout.block_size
        for tier, hits in zip(self._tiers.all, (in_ram, on_disk), strict=False):
            tier.counts.hits += len(hits)
            tier.counts.hit_tokens += len(hits) * spec.layout.block_size

    async def _write(self, pools: Pools, chain: Chain, shares: list[Share]) -> None:
        """Behind the save if RAM holds all of it; else within it, straight from the caches."""
        ram, disk, disk_io, keys = pools.ram, pools.disk, self._tiers.disk_io, chain.keys
        if not (ram and disk and disk_io and self._disk) or not (
            missing := len(keys) - len(disk.match(keys))
        ):
            return
        if len(self._writes) >= _MOST_UNWRITTEN:
            self._disk.counts.dropped += missing
        elif len(ram.match(keys)) < len(keys):
            await disk_io.write_from_caches(disk, chain, shares)
        else:
            self._tiers.in_background(self._writes, pools, disk_io.write_from_ram(disk, chain, ram))
            await asyncio.sleep(0)  # so that it pins its blocks before the client can ask for their room


def _hashes(spec: CacheSpec, keys: Keys) -> Hashes:
    return hashes_of(keys, seed=int(spec.identity[:16], 16))
