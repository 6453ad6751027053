"""The store's requests, over both tiers."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import structlog

from kvd.memory.caches import ServedCache
from kvd.memory.movers import Movers
from kvd.memory.plan import Blocks, End, cover, cut
from kvd.protocol.errors import InvalidRequestError, TransferError
from kvd.protocol.messages import TierName
from kvd.protocol.spec import CacheSpec, Region, require_same_meaning
from kvd.protocol.status import StoreStatus
from kvd.store.disk import DiskPool, DiskTier
from kvd.store.disk_io import DiskIO, Share
from kvd.store.history import Hashes, History, Kinds, hashes_of
from kvd.store.index import NONE, Keys, Slots
from kvd.store.pool import Pool
from kvd.store.ram import RamPool, RamTier
from kvd.store.tier import Tier

log = structlog.get_logger()

_MOST_UNWRITTEN = 1024  # saves
_MOST_READ_AHEADS = 64
_READ_AHEAD_STEP, _MOST_READ_AHEAD_STEPS = 64 << 20, 16  # a load can start on each step that has landed
_NO_SLOTS = np.zeros(0, np.int64)


class Saved(NamedTuple):
    held: int  # leading keys
    nbytes: int  # that were copied


@dataclass
class _Pools:
    """One model's, as they were when a request began."""

    ram: RamPool | None
    disk: DiskPool | None

    def match(self, keys: Keys) -> tuple[Slots, Slots]:
        """The leading keys in RAM, and those that follow them on disk."""
        in_ram = self.ram.match(keys) if self.ram else _NO_SLOTS
        return in_ram, self.disk.match(keys[len(in_ram) :]) if self.disk else _NO_SLOTS

    def touch(self, keys: Keys, now: int, kinds: Kinds) -> None:
        for pool in (self.ram, self.disk):
            if pool:
                held = pool.match(keys)
                pool.touch(held, now, kinds[: len(held)])


class Store:
    def __init__(self, history: History, ram: RamTier, disk: DiskTier | None, movers: Movers) -> None:
        self._history = history
        self._ram, self._disk = ram, disk
        self._tiers: list[Tier[Any]] = [ram, disk] if disk else [ram]
        self._disk_io = DiskIO(disk) if disk else None
        self._movers = movers
        self._writes: set[asyncio.Task[None]] = set()
        self._read_aheads: set[asyncio.Task[None]] = set()
        self._looked_up = self._looked_up_tokens = 0
        self.recovered = asyncio.Event()

    async def recover(self) -> None:
        for tier in self._tiers:
            await tier.recover()
        self.recovered.set()

    def lookup(self, spec: CacheSpec, keys: Keys, answer: Callable[[int], None]) -> None:
        pools = self._existing(spec)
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
            self._in_background(self._read_aheads, pools, self._read_ahead(pools, keys, kinds))

    async def reserve(
        self, spec: CacheSpec, keys: Keys, answer: Callable[[int], None], seconds: float
    ) -> None:
        """A lookup that answers after its read-ahead, so that a damaged block is a plain miss."""
        kinds = self._history.asked(_hashes(spec, keys))
        pools = self._existing(spec)
        in_ram, on_disk = pools.match(keys)
        if reads_ahead := len(on_disk) and self.recovered.is_set():
            pools.ram = self._ram.pool_for(spec)
        with self._using(pools):
            if reads_ahead:
                await self._read_ahead(pools, keys, kinds)
            now_in_ram, on_disk = pools.match(keys)
            from_disk = np.concatenate((now_in_ram[len(in_ram) :], on_disk))
            self._count(spec, keys, now_in_ram[: len(in_ram)], from_disk)
            pools.touch(keys, self._history.now, kinds)
            with _pinned(pools.ram, now_in_ram), _pinned(pools.disk, on_disk):
                answer(len(now_in_ram) + len(on_disk))
                await asyncio.sleep(seconds)

    async def reserve_any(
        self, spec: CacheSpec, keys: Keys, answer: Callable[[bytes], None], seconds: float
    ) -> None:
        """For sliding windows and Mamba states, of which only some blocks of a prefix are ever saved."""
        kinds, held = self._history.asked(_hashes(spec, keys)), np.zeros(len(keys), np.bool_)
        with self._using(self._existing(spec)) as pools, ExitStack() as pins:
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

    async def save(self, caches: list[ServedCache], keys: Keys, blocks: Blocks, priority: int) -> Saved:
        _require_keys_for(caches[0], keys, blocks)
        spec = caches[0].spec.stored
        with ExitStack() as pins:
            for cache in caches:
                require_same_meaning(spec.meaning, cache.spec.stored.meaning)
                pins.enter_context(cache.reading(blocks))
            shares = _shares(caches, blocks)
            if not self._ram.capacity:
                return Saved(0, 0)
            await self.recovered.wait()
            ram, disk = self._ram.pool_for(spec), self._disk.pool_for(spec) if self._disk else None
            pools = pins.enter_context(self._using(_Pools(ram, disk)))

            async def fill(start: int, slots: Slots) -> int:
                if not ram.is_present(last := int(slots.max())):
                    await self._ram.chore(ram.make_present, last)
                stop = start + len(slots)
                pairs = [(source.part(start, stop), ram.end(slots, region)) for region, source in shares]
                await self._movers.copy(pairs, priority)
                return len(slots)

            kinds = self._history.saved(_hashes(spec, keys))
            pools.touch(keys, self._history.now, kinds)
            added = await self._ram.extend(ram, keys, kinds, fill)
            self._ram.counts.dropped += len(keys) - len(ram.match(keys))
            await self._write(pools, keys, kinds, shares)
            return Saved(sum(map(len, pools.match(keys))), len(added) * ram.block_bytes)

    async def load(self, cache: ServedCache, keys: Keys, blocks: Blocks, priority: int) -> None:
        _require_keys_for(cache, keys, blocks)
        region = cache.spec.region
        with cache.writing(blocks), self._using(self._existing(cache.spec.stored)) as pools:
            ram, disk, target = pools.ram, pools.disk, _by_key(cache, blocks, region)
            slots = ram.find(keys) if ram else np.full(len(keys), NONE)
            in_ram, rest = slots != NONE, np.flatnonzero(slots == NONE)
            rest_keys = [keys[position] for position in rest.tolist()]
            on_disk = disk.find(rest_keys) if disk else slots[rest]
            if len(absent := rest[on_disk == NONE]):
                raise TransferError(f"the store does not hold key {absent[0]} of these {len(keys)}")
            with _pinned(disk, on_disk):
                if ram:
                    share = region, target._replace(blocks=target.blocks[in_ram])
                    await self._copy_out(ram, slots[in_ram], share, priority)
                if len(rest):
                    share = region, target._replace(blocks=target.blocks[rest])
                    await self._load_from_disk(pools, rest_keys, on_disk, share, priority)

    async def reset(self, tier_name: TierName | None, model: str | None) -> int:
        """Returns the blocks dropped, counted in each tier."""
        await self.recovered.wait()
        chosen = [
            (tier, pool)
            for tier in self._tiers
            for pool in tier.pools.values()
            if tier_name in (None, tier.name) and model in (None, pool.model.name, pool.model.label)
        ]
        blocks = sum(pool.blocks for _, pool in chosen)
        await asyncio.gather(*[tier.retire(pool) for tier, pool in chosen])
        return int(blocks)

    def status(self) -> StoreStatus:
        tiers = {tier.name: tier.status() for tier in self._tiers}
        recovering = not self.recovered.is_set()
        return StoreStatus(self._looked_up, len(self._writes), recovering, tiers, self._looked_up_tokens)

    async def close(self, seconds: float) -> None:
        """What is not on disk after `seconds` is given up."""
        if self._writes:
            await asyncio.wait(self._writes, timeout=seconds)
        for task in (unfinished := self._writes | self._read_aheads):
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        if self._disk_io:
            self._disk_io.close()
        for tier in self._tiers:
            tier.close()

    def _existing(self, spec: CacheSpec) -> _Pools:
        return _Pools(
            self._ram.pools.get(spec.identity), self._disk.pools.get(spec.identity) if self._disk else None
        )

    @contextmanager
    def _using(self, pools: _Pools) -> Iterator[_Pools]:
        with ExitStack() as used:
            for tier, pool in zip(self._tiers, (pools.ram, pools.disk), strict=False):
                if pool:
                    used.enter_context(tier.using(pool))
            yield pools

    def _count(self, spec: CacheSpec, keys: Keys, in_ram: Slots, on_disk: Slots) -> None:
        self._looked_up += len(keys)
        self._looked_up_tokens += len(keys) * spec.layout.block_size
        for tier, hits in zip(self._tiers, (in_ram, on_disk), strict=False):
            tier.counts.hits += len(hits)
            tier.counts.hit_tokens += len(hits) * spec.layout.block_size

    async def _copy_out(self, ram: RamPool, slots: Slots, share: Share, priority: int) -> None:
        region, target = share
        ram.times[slots] = self._history.now
        with ram.pinned(slots):
            await self._movers.copy([(ram.end(slots, region), target)], priority)

    async def _load_from_disk(
        self, pools: _Pools, keys: Keys, slots: Slots, share: Share, priority: int
    ) -> None:
        ram, disk, disk_io = pools.ram, pools.disk, self._disk_io
        assert disk and disk_io
        (region, target), done = share, 0
        # Follow a read-ahead as its blocks land, rather than read them a second time.
        while ram and len(landed := await ram.next_to_land(keys[done:])):
            await self._copy_out(ram, landed, (region, target.part(done, done + len(landed))), priority)
            done += len(landed)
        disk.times[slots] = self._history.now
        share = region, target.part(done, len(keys))
        await disk_io.read_into_cache(disk, keys[done:], slots[done:], share, priority)

    async def _read_ahead(self, pools: _Pools, keys: Keys, kinds: Kinds) -> None:
        """Bring into RAM what it has room for of the hits on disk."""
        ram, disk, disk_io = pools.ram, pools.disk, self._disk_io
        assert ram and disk and disk_io
        in_ram, on_disk = pools.match(keys)

        async def fill(start: int, slots: Slots) -> int:
            return await disk_io.read_into_ram(disk, keys[start:], on_disk[start - len(in_ram) :], ram, slots)

        step = max(_READ_AHEAD_STEP // disk.block_bytes, len(on_disk) // _MOST_READ_AHEAD_STEPS, 1)
        with ram.pinned(in_ram), disk.pinned(on_disk):
            for read in range(0, len(on_disk), step):
                wanted = keys[: len(in_ram) + min(read + step, len(on_disk))]
                await self._ram.extend(ram, wanted, kinds, fill)
                if not len(ram.match(wanted[-1:])):
                    break

    async def _write(self, pools: _Pools, keys: Keys, kinds: Kinds, shares: list[Share]) -> None:
        """Behind the save if RAM holds all of it; else within it, straight from the caches."""
        ram, disk, disk_io = pools.ram, pools.disk, self._disk_io
        if not (ram and disk and disk_io and self._disk) or not (
            missing := len(keys) - len(disk.match(keys))
        ):
            return
        if len(self._writes) >= _MOST_UNWRITTEN:
            self._disk.counts.dropped += missing
        elif len(ram.match(keys)) < len(keys):
            await disk_io.write_from_caches(disk, keys, kinds, shares)
        else:
            self._in_background(self._writes, pools, disk_io.write_from_ram(disk, keys, kinds, ram))
            await asyncio.sleep(0)  # so that it pins its blocks before the client can ask for their room

    def _in_background(
        self, tasks: set[asyncio.Task[None]], pools: _Pools, work: Coroutine[Any, Any, None]
    ) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            tasks.remove(task)
            used.close()
            if not task.cancelled() and task.exception():
                log.error("the disk tier failed", exc_info=task.exception())

        used = ExitStack()
        used.enter_context(self._using(pools))
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)


def _pinned(pool: Pool | None, slots: Slots) -> AbstractContextManager[None]:
    return pool.pinned(slots) if pool else nullcontext()


def _hashes(spec: CacheSpec, keys: Keys) -> Hashes:
    return hashes_of(keys, seed=int(spec.identity[:16], 16))


def _require_keys_for(cache: ServedCache, keys: Keys, blocks: Blocks) -> None:
    each = cache.spec.layout.block_size // cache.spec.stored.layout.block_size
    if len(keys) != each * len(blocks):
        raise InvalidRequestError(
            f"there are {len(keys)} keys for {len(blocks)} blocks, which take {each} each"
        )


def _by_key(cache: ServedCache, blocks: Blocks, region: Region) -> End:
    return cut(cache.end(blocks, region), cache.spec.stored.layout.block_size)


def _shares(caches: list[ServedCache], blocks: Blocks) -> list[Share]:
    """Each of the model's layers and heads once, from the first rank that has it."""
    whole, held = caches[0].spec.stored.region, [cache.spec.region for cache in caches]
    if (shares := cover(whole, held)) is None:
        raise InvalidRequestError(
            f"a save needs all {whole.heads[1]} heads of all {whole.layers[1]} layers, but these caches have "
            f"{'; '.join(map(str, held))}: give every rank's handle to Client.save"
        )
    return [(region, _by_key(caches[holder], blocks, region)) for holder, region in shares]
