"""A tier: the pools of all models under one budget, and the I/O around their indexes.

A reset retires pools whole. A request keeps the pools that it began with, so whatever it was saving during a
reset lands where no lookup goes. A reset of only some blocks dooms them, and bars them from the chains that
are under way.
"""

import asyncio
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

import msgspec
import numpy as np
import structlog

from kvd.protocol import limits
from kvd.protocol.changes import Change
from kvd.protocol.errors import CapacityError
from kvd.protocol.spec import CacheSpec
from kvd.protocol.status import TierStatus
from kvd.store.budget import Budget
from kvd.store.feed import Feed
from kvd.store.history import History
from kvd.store.index import NONE, Keys, Slots, as_slots
from kvd.store.labels import Choice, inherit
from kvd.store.pool import Chain, Filling, Model, Pool
from kvd.store.quotas import Quotas

log = structlog.get_logger()
P = TypeVar("P", bound=Pool)
T = TypeVar("T")
_DROP_STEP = 2048

# Puts the blocks from a position of the prefix on into slots, and says how many leading ones are good.
Fill = Callable[[int, Slots], Awaitable[int]]


class Extended(NamedTuple):
    held: int  # leading keys
    added: Slots


class Tier(ABC, Generic[P]):
    name: str

    def __init__(self, capacity: int, history: History, feed: Feed, quotas: Quotas) -> None:
        self.capacity = capacity
        self.pools: dict[str, P] = {}  # by identity, the least recently used first
        self.counts = TierStatus(capacity)
        self._history = history
        self._budget = Budget(capacity, history, quotas)
        self._feed = feed
        self._chores = ThreadPoolExecutor(1, f"{self.name}-chores")

    @abstractmethod
    def _create(self, model: Model) -> P:
        """An empty pool. Must not block."""

    @abstractmethod
    def _reopen(self) -> list[P]:
        """The pools that an earlier daemon left, with their records. Runs as a chore."""

    @abstractmethod
    async def _prepare(self, pool: P, slots: Slots) -> None:
        """Before these are filled."""

    def chore(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Chores run in order, and to their end even if nobody waits for them."""
        return asyncio.shield(asyncio.get_running_loop().run_in_executor(self._chores, work, *arguments))

    async def recover(self) -> None:
        """Lookups and loads go on meanwhile, with what is known so far. Nothing else may."""
        for pool in await self.chore(self._reopen):
            await self.chore(pool.recover_links)
            self._add(pool)
            for _ in pool.recover_keys():
                await asyncio.sleep(0.001)  # a real pause, or other threads would hardly get the GIL
        await self._vacate(self._budget.make_fit())  # the capacity may be lower than it was

    async def lend(self, nbytes: int) -> Callable[[], None]:
        """Set room aside for another use. Calling the result gives it back."""
        if (vacated := self._budget.lend(nbytes)) is not None:
            with ExitStack() as loan:
                loan.callback(self._budget.repay, nbytes)
                fits = self._budget.used <= self.capacity
                await self._vacate(vacated)
                if fits:
                    return loan.pop_all().close
        raise CapacityError(f"the store has no room for {nbytes:,} bytes")

    def pool_for(self, spec: CacheSpec) -> P:
        if (pool := self.pools.get(spec.identity)) and not pool.model.fits(spec):
            log.error("a pool's description is damaged, and the pool is dropped", tier=self.name)
            self.retire(pool)
        return self.pool_of(pool.model if (pool := self.pools.get(spec.identity)) else Model.of(spec))

    def pool_of(self, model: Model) -> P:
        if pool := self.pools.pop(model.identity, None):
            self.pools[model.identity] = pool
            return pool
        if len(self.pools) >= limits.STORED_MODELS:
            self.retire(next(iter(self.pools.values())))
        return self._add(self._create(model))

    @contextmanager
    def using(self, pool: P) -> Iterator[P]:
        pool.users += 1
        try:
            yield pool
        finally:
            self._leave(pool)

    def retire(self, pool: P) -> asyncio.Future[None]:
        with self.using(pool):
            del self.pools[pool.model.identity]
            pool.retired = True
            self._feed.tell(Change("cleared", pool.model.identity, self.name))
            return self.chore(pool.erase)

    async def drop(self, pool: P, choice: Choice) -> int:
        """Take the chosen blocks out, in short steps. Those that are pinned keep their room meanwhile."""
        dropped = 0
        if pool.retired:
            return 0
        with self.using(pool):
            while len(chosen := (held := pool.held())[choice(pool.labels[: pool.extent])[held]]):
                for step in np.array_split(pool.deepest_first(chosen), 1 + len(chosen) // _DROP_STEP):
                    doomed = pool.doom(step[choice(pool.labels[step])])  # a slot may have changed hands
                    dropped += len(doomed)
                    forgotten = self.chore(pool.forget, doomed)
                    self._sweep(pool)
                    await self._despite_a_full_disk(forgotten)
            # An evicted block stays on disk until its slot is filled again. This chore also ends after the
            # emptying of all others.
            evicted = [slot for filling in pool.filling.values() for slot in filling.slots]
            await self._despite_a_full_disk(self.chore(pool.forget, evicted))
        return dropped

    async def extend(self, pool: P, chain: Chain, count: int, fill: Fill) -> Extended:
        """Make the pool hold the first `count` keys, as far as there is room."""
        keys = chain.keys[:count]
        # Two requests that lack the same block lack the same first block, since they share all before it.
        while len(held := pool.match(keys)) < len(keys) and (other := pool.filling.get(keys[len(held)])):
            await other.done.wait()
        start, parent = len(held), int(held[-1]) if len(held) else NONE
        if not (missing := keys[start : chain.allowed(pool)]):
            return Extended(start, held[:0])
        tenant = int(chain.labels["tenant"][-1])
        with pool.pinned(held):
            room = self._budget.take(pool, len(missing), tenant)
            pool.filling[missing[0]] = Filling(room.slots, asyncio.Event())
            slots, unused, good = as_slots(room.slots), room.slots, 0
            try:
                await self._vacate(room.vacated)
                good = await self._fill(pool, start, slots, fill)
                good = 0 if parent in pool.doomed else min(good, max(0, chain.allowed(pool) - start))
                pool.touch(slots, self._history.now, chain.kinds[start:][: len(slots)])
                labels = chain.labels[start:][: len(slots)].copy()
                labels["tenant"] = tenant  # who was charged
                if parent != NONE:
                    inherit(labels, pool.labels[parent])
                pool.labels[slots], pool.births[slots] = labels, chain.births[start:][: len(slots)]
                unused = pool.insert(missing[:good], room.slots[:good], parent) + room.slots[good:]
                if good and self._is_watched(pool):
                    self._feed.tell(self.stored(pool, keys, start, start + good))
            finally:
                pool.filling.pop(missing[0]).done.set()
                self._budget.release(pool, len(unused), tenant)
                self._discard(pool, unused)
        if unused:  # rare, and then the index knows best
            return Extended(len(pool.match(keys)), np.setdiff1d(slots, unused))
        return Extended(start + good, slots)

    def stored(self, pool: P, keys: Keys, start: int, stop: int) -> Change:
        run, parent = list(keys[start:stop]), keys[start - 1] if start else None
        return Change("stored", pool.model.identity, self.name, run, list(range(start, stop)), parent)

    def status(self) -> TierStatus:
        pools = self.pools.values()
        return msgspec.structs.replace(
            self.counts,
            bytes=self._budget.used,
            blocks=sum(pool.blocks for pool in pools),
            evicted=self._budget.evicted,
            models=sorted({pool.model.label for pool in pools if pool.blocks}),
            quotas=list(self._budget.quotas.status()),
        )

    def close(self) -> None:
        self._chores.shutdown()

    def _add(self, pool: P) -> P:
        self.pools[pool.model.identity] = pool
        self._budget.add(pool, pool.slot_bytes, pool.names)
        pool.on_hide = partial(self._tell_evicted, pool)
        return pool

    def _is_watched(self, pool: P) -> bool:
        return bool(self._feed) and not pool.retired

    def _tell_evicted(self, pool: P, keys: list[bytes], slots: list[int]) -> None:
        if self._is_watched(pool):
            depths = pool.records["depth"][slots].tolist()
            self._feed.tell(Change("evicted", pool.model.identity, self.name, keys, depths))

    def _sweep(self, pool: P) -> None:
        if pool.doomed:
            self._budget.emptied(pool, evicted := pool.evict_doomed())
            self._discard(pool, evicted)

    def _leave(self, pool: P) -> None:
        self._sweep(pool)
        pool.users -= 1
        if pool.retired and not pool.users:
            self._budget.remove(pool)
            self.chore(pool.close)

    async def _despite_a_full_disk(self, forgotten: Awaitable[None]) -> None:
        try:
            await forgotten
        except sqlite3.Error as error:  # emptied slots fail their checksums
            log.warning("dropped blocks stay in the index", tier=self.name, cause=str(error))

    async def _fill(self, pool: P, start: int, slots: Slots, fill: Fill) -> int:
        if not len(slots):
            return 0
        try:
            await self._prepare(pool, slots)
            return await fill(start, slots)
        except (OSError, sqlite3.Error, CapacityError) as error:
            log.warning("blocks not stored", tier=self.name, blocks=len(slots), cause=str(error))
            return 0

    async def _vacate(self, vacated: dict[Any, list[int]]) -> None:
        for discarded in [self._discard(cast(P, pool), slots) for pool, slots in vacated.items()]:
            if discarded:
                await asyncio.wait([discarded])

    def _discard(self, pool: P, slots: list[int]) -> asyncio.Future[None] | None:
        """The slots become vacant only afterwards, or the discarding could hit their next block."""

        def discarded(chore: asyncio.Future[None]) -> None:
            if error := chore.exception():
                log.warning("room not given back", tier=self.name, cause=str(error))
            pool.give_back(slots)
            self._leave(pool)

        if not slots:
            return None
        pool.users += 1
        chore = self.chore(pool.discard, slots)
        chore.add_done_callback(discarded)
        return chore
