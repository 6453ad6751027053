"""The store's requests, over both tiers."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvd.memory.caches import ServedCache
from kvd.memory.movers import Movers
from kvd.memory.plan import Blocks
from kvd.protocol.messages import TierName
from kvd.protocol.spec import CacheSpec, require_same_meaning
from kvd.protocol.status import StoreStatus
from kvd.store.cutoffs import now
from kvd.store.disk import DiskTier, state_directory
from kvd.store.exchange import Exchange, Peers, Wanted
from kvd.store.feed import Feed, Watch
from kvd.store.history import Hashes, History, hashes_of
from kvd.store.index import NONE, Keys, Slots
from kvd.store.labels import UNKNOWN, Adapter, Origin, short
from kvd.store.pool import Chain
from kvd.store.ram import RamTier
from kvd.store.reader import Reader
from kvd.store.resets import Resets
from kvd.store.shares import Share, require_keys_for, shares_of
from kvd.store.tiers import Pools, Tiers, pinned

_MOST_UNWRITTEN = 1024  # saves
_MOST_LOOKUPS = 1024  # that wait for peers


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
        self.exchange = Exchange(self._tiers, history, self._reader, self._resets)
        self._peers: Peers | None = None
        self._feed = feed
        self._movers = movers
        self._writes: set[asyncio.Task[None]] = set()
        self._lookups: set[asyncio.Task[None]] = set()
        self._looked_up = self._looked_up_tokens = 0
        self.recovered = asyncio.Event()

    async def recover(self) -> None:
        for tier in self._tiers.all:
            await tier.recover()
        self.recovered.set()
        self._tiers.settled.set()

    def share_with(self, peers: Peers, runtime_dir: Path) -> None:
        """From now on, a lookup asks them for what it misses."""
        self._peers = peers if self._ram.capacity else None
        if self._disk:
            self._resets.cutoffs.keep_in(self._disk.directory / "resets.json")
        else:  # a reboot empties the one, and the other may be read-only. Several daemons may share it.
            name = f"resets-{short(bytes(runtime_dir.resolve())):08x}.json"
            self._resets.cutoffs.keep_in(runtime_dir / "resets.json", state_directory() / name)

    def lookup(self, spec: CacheSpec, keys: Keys, answer: Callable[[int], None]) -> None:
        pools = self._tiers.existing(spec.identity)
        in_ram, on_disk = pools.match(keys)
        held = len(in_ram) + len(on_disk)
        if held < len(keys) and self._peers and len(self._lookups) < _MOST_LOOKUPS:
            self._tiers.in_background(self._lookups, pools, self._look_further(spec, keys, answer))
            return
        if reads_ahead := len(on_disk) and self._tiers.may_read_ahead:
            pools.ram = self._ram.pool_for(spec)
        answer(held)  # now, since the rest takes as long again
        self._count(spec, keys, len(in_ram), len(on_disk))
        kinds = self._history.asked(_hashes(spec, keys))
        pools.touch(keys, self._history.now, kinds)
        if reads_ahead:
            work = self._reader.read_ahead(pools, keys, kinds)
            self._tiers.in_background(self._tiers.read_aheads, pools, work)

    async def reserve(
        self, spec: CacheSpec, keys: Keys, answer: Callable[[int], None], seconds: float
    ) -> None:
        """A lookup that answers after its read-ahead, so that a bad block or peer is a plain miss."""
        pools = self._tiers.existing(spec.identity)
        in_ram, on_disk = pools.match(keys)
        kinds, was_in_ram, was_on_disk, borrowed = None, len(in_ram), len(on_disk), 0
        if was_on_disk or (self._peers and was_in_ram < len(keys)):
            kinds = self._history.asked(_hashes(spec, keys))
            borrowed = await self._bring_to_ram(Wanted(spec, keys, kinds))
            in_ram, on_disk = (pools := self._tiers.existing(spec.identity)).match(keys)
        held = len(in_ram) + len(on_disk)
        from_disk = min(was_on_disk, max(0, held - borrowed - was_in_ram))
        answer(held)  # the pins follow before anything else can run
        with self._tiers.using(pools), pinned(pools.ram, in_ram), pinned(pools.disk, on_disk):
            self._count(spec, keys, held - borrowed - from_disk, from_disk)
            if kinds is None:
                kinds = self._history.asked(_hashes(spec, keys))
            pools.touch(keys, self._history.now, kinds)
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
        spec, began = caches[0].spec.stored, now()
        with ExitStack() as pins:
            for cache in caches:
                require_same_meaning(spec.meaning, cache.spec.stored.meaning)
                pins.enter_context(cache.reading(blocks))
            shares = shares_of(caches, blocks)
            if not self._ram.capacity:
                return Saved(0, 0)
            await self._tiers.until_settled()
            if origin.adapter and self._resets.is_replaced(spec, *origin.adapter.marks):
                self._ram.counts.dropped += len(keys)
                return Saved(0, 0)
            ram, disk = self._ram.pool_for(spec), self._disk.pool_for(spec) if self._disk else None
            pools = pins.enter_context(self._tiers.using(Pools(ram, disk)))

            async def fill(start: int, slots: Slots) -> int:
                stop = start + len(slots)
                pairs = [(source.part(start, stop), ram.end(slots, region)) for region, source in shares]
                await self._movers.copy(pairs, priority)
                return len(slots)

            kinds = self._history.saved(_hashes(spec, keys))
            pools.touch(keys, self._history.now, kinds)
            chain = self._tiers.chain(keys, kinds, origin.labels(len(keys)), np.full(len(keys), began))
            held, added = await self._ram.extend(ram, chain, len(keys), fill)
            self._ram.counts.dropped += len(keys) - held
            await self._write(pools, chain, shares)
            if disk and held < len(keys):
                held = sum(map(len, pools.match(keys)))
            return Saved(held, len(added) * ram.block_bytes)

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
        for task in (unfinished := self._writes | self._lookups | self._tiers.read_aheads):
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        if self.recovered.is_set():
            await self._tiers.until_settled()
        self._tiers.close()

    async def _bring_to_ram(self, wanted: Wanted) -> int:
        """From disk, and then from peers. Returns how many blocks came from those."""
        spec, keys, kinds = wanted
        pools = self._tiers.existing(spec.identity)
        in_ram, on_disk = pools.match(keys)
        if len(on_disk) and self.recovered.is_set():
            pools.ram = self._ram.pool_for(spec)
            with self._tiers.using(pools):
                await self._reader.read_ahead(pools, keys, kinds)
            in_ram, on_disk = (pools := self._tiers.existing(spec.identity)).match(keys)
        # What comes from a peer goes to RAM, and needs its whole prefix there.
        if not self._peers or len(in_ram) == len(keys) or len(on_disk) or not self._tiers.settled.is_set():
            return 0
        with self._tiers.using(pools), pinned(pools.ram, in_ram):
            reached = await self._peers.borrow(wanted, len(in_ram))
        now_in_ram, _ = self._tiers.existing(spec.identity).match(keys[:reached])
        borrowed = max(0, len(now_in_ram) - len(in_ram))
        self._peers.count(borrowed, borrowed * spec.layout.block_size)
        return borrowed

    async def _look_further(self, spec: CacheSpec, keys: Keys, answer: Callable[[int], None]) -> None:
        found = [0]
        try:
            await self.reserve(spec, keys, found.append, 0)
        finally:
            answer(found[-1])

    def _count(self, spec: CacheSpec, keys: Keys, in_ram: int, on_disk: int) -> None:
        self._looked_up += len(keys)
        self._looked_up_tokens += len(keys) * spec.layout.block_size
        for tier, hits in zip(self._tiers.all, (in_ram, on_disk), strict=False):
            tier.counts.hits += hits
            tier.counts.hit_tokens += hits * spec.layout.block_size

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
