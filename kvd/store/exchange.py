"""The store's side of sharing: blocks that are lent to a peer, and blocks that come from one.

Both are in the RAM tier, whose pools a hand-off can read and fill as it does engines' caches.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import NamedTuple, Protocol

import numpy as np

from kvd.memory.caches import ServedCache
from kvd.protocol.errors import TransferError
from kvd.protocol.loans import Loan
from kvd.protocol.spec import CacheSpec
from kvd.store.cutoffs import now
from kvd.store.history import History, Kinds
from kvd.store.index import Keys, Slots
from kvd.store.labels import LABEL
from kvd.store.pool import Pool
from kvd.store.reader import Reader
from kvd.store.resets import Resets
from kvd.store.tiers import Pools, Tiers

_LOAN_BYTES = 32 << 20


class Wanted(NamedTuple):
    """A prefix that a lookup has asked for."""

    spec: CacheSpec
    keys: Keys
    kinds: Kinds


class Peers(Protocol):
    async def borrow(self, wanted: Wanted, held: int) -> int:
        """Bring what follows the `held` keys into RAM. Says how far that got, and never fails."""

    def count(self, blocks: int, tokens: int) -> None:
        """A lookup has found these thanks to peers."""


class Lent(NamedTuple):
    cache: ServedCache
    slots: Slots
    labels: bytes
    ages: list[float]


class Exchange:
    def __init__(self, tiers: Tiers, history: History, reader: Reader, resets: Resets) -> None:
        self._tiers = tiers
        self._history = history
        self._reader = reader
        self._resets = resets

    async def lend(self, identity: str, keys: Keys, pins: ExitStack) -> Lent | None:
        """A loan's worth of the leading keys, which stay until `pins` is closed. They may start anywhere."""
        pools = self._tiers.existing(identity)
        if pools.ram:
            await pools.ram.next_to_land(keys[:1])
        await self._read_first(self._tiers.existing(identity), keys)
        ram = self._tiers.existing(identity).ram
        if not (ram and len(slots := ram.match(keys[: _loan_blocks(ram)]))):
            return None
        pins.enter_context(self._tiers.ram.using(ram))
        pins.enter_context(ram.pinned(slots))
        ram.times[slots] = self._history.now
        return Lent(ram.as_cache, slots, ram.labels[slots].tobytes(), (now() - ram.births[slots]).tolist())

    async def take(
        self,
        wanted: Wanted,
        start: int,
        loan: Loan,
        asked_at: float,
        pull: Callable[[ServedCache, Slots], Awaitable[None]],
    ) -> int:
        """Add what resets and room allow of a loan of the keys from `start` on. Returns the keys in RAM.

        `pull` fills slots with the loan's leading blocks. It is not called if none is taken.
        """
        (spec, keys, kinds), count = wanted, loan.ticket.blocks
        if not len(loan.labels) / LABEL.itemsize == len(loan.ages) == count <= len(keys) - start:
            raise TransferError("the peer's loan does not fit the keys that it was asked for")
        labels = np.frombuffer(loan.labels, LABEL)
        births = (asked_at - np.array(loan.ages)).clip(0, asked_at)  # the time on the wire makes them older
        allowed = int(np.cumprod(self._resets.allow(spec, labels, births)).sum())
        if not (allowed and self._tiers.settled.is_set()):
            return start

        async def fill(first: int, slots: Slots) -> int:
            if first != start:  # another request has come between
                return 0
            await pull(ram.as_cache, slots)
            return len(slots)

        with self._tiers.ram.using(self._tiers.ram.pool_for(spec)) as ram:
            if len(before := ram.match(keys[:start])) == start:
                stop = start + allowed
                labels = np.concatenate((ram.labels[before], labels[:allowed]))
                births = np.concatenate((ram.births[before], births[:allowed]))
                chain = self._tiers.chain(keys[:stop], kinds[:stop], labels, births)
                await self._tiers.ram.extend(ram, chain, stop, fill)
            return len(ram.match(keys))

    async def _read_first(self, pools: Pools, keys: Keys) -> None:
        """If the first key is on disk alone, wait until a loan is in RAM. The others follow meanwhile."""
        in_ram, on_disk = pools.match(keys[:1])
        if len(in_ram) or not (pools.disk and len(on_disk) and self._tiers.may_read_ahead):
            return
        ram = pools.ram = self._tiers.ram.pool_of(pools.disk.model)
        before = pools.disk.keys_before(int(on_disk[0]))
        in_ram, on_disk = pools.match(prefix := [*before, *keys])
        kinds = np.concatenate((ram.kinds[in_ram], pools.disk.kinds[on_disk]))

        def read(count: int) -> asyncio.Task[None]:
            work = self._reader.read_ahead(pools, prefix[:count], kinds[:count])
            return self._tiers.in_background(self._tiers.read_aheads, pools, work)

        first = read(count := min(len(before) + _loan_blocks(ram), len(kinds)))
        if count < len(kinds) and self._tiers.may_read_ahead:
            read(len(kinds))  # which waits for the first, as both lack the same block
        await asyncio.wait([first])


def _loan_blocks(pool: Pool) -> int:
    return max(1, _LOAN_BYTES // pool.block_bytes)
