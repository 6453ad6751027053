"""What all of the store's requests share: the two tiers, and the work under way in them."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np
import structlog

from kvd.store.cutoffs import Births
from kvd.store.disk import DiskPool, DiskTier
from kvd.store.disk_io import DiskIO
from kvd.store.history import Kinds
from kvd.store.index import Keys, Slots
from kvd.store.labels import Labels
from kvd.store.pool import Chain, Pool
from kvd.store.ram import RamPool, RamTier
from kvd.store.tier import Tier

log = structlog.get_logger()
_MOST_READ_AHEADS = 64
_NO_SLOTS = np.zeros(0, np.int64)


@dataclass
class Pools:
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


class Tiers:
    def __init__(self, ram: RamTier, disk: DiskTier | None) -> None:
        self.ram, self.disk = ram, disk
        self.all: list[Tier[Any]] = [ram, disk] if disk else [ram]
        self.disk_io = DiskIO(disk) if disk else None
        self.chains: WeakSet[Chain] = WeakSet()  # those under way
        # Not during recovery, nor while a reset picks blocks out. No chain may start then.
        self.settled = asyncio.Event()
        self._line = asyncio.Lock()
        self.read_aheads: set[asyncio.Task[None]] = set()  # those in the background

    @property
    def may_read_ahead(self) -> bool:
        return self.settled.is_set() and len(self.read_aheads) < _MOST_READ_AHEADS

    async def until_settled(self) -> None:
        """All go on in the order in which they came, or a reset could miss a save that began before it."""
        async with self._line:
            await self.settled.wait()

    def chain(self, keys: Keys, kinds: Kinds, labels: Labels, births: Births) -> Chain:
        self.chains.add(chain := Chain(keys, kinds, labels, births))
        return chain

    def existing(self, identity: str) -> Pools:
        return Pools(self.ram.pools.get(identity), self.disk.pools.get(identity) if self.disk else None)

    @contextmanager
    def using(self, pools: Pools) -> Iterator[Pools]:
        with (
            self.ram.using(pools.ram) if pools.ram else nullcontext(),
            self.disk.using(pools.disk) if self.disk and pools.disk else nullcontext(),
        ):
            yield pools

    def in_background(
        self, tasks: set[asyncio.Task[None]], pools: Pools, work: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            tasks.remove(task)
            used.close()
            if not task.cancelled() and task.exception():
                log.error("the store failed in the background", exc_info=task.exception())

        used = ExitStack()
        used.enter_context(self.using(pools))
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    def close(self) -> None:
        if self.disk_io:
            self.disk_io.close()
        for tier in self.all:
            tier.close()


def pinned(pool: Pool | None, slots: Slots) -> AbstractContextManager[None]:
    return pool.pinned(slots) if pool else nullcontext()
