"""One tier's bytes, shared by the indexes of all models: decides what to evict. No I/O."""

from dataclasses import dataclass, field

import numpy as np

from kvd.store.history import History
from kvd.store.index import Index, Slots
from kvd.store.labels import NOBODY
from kvd.store.quotas import Account, Quotas

# Victims are chosen among the leaves of a window of slots, so the cost does not grow with the store.
_WINDOW = 1 << 16
_MOST_CANDIDATES = 2048


@dataclass
class Room:
    slots: list[int] = field(default_factory=list)
    # Evicted from other indexes, or beyond need. To be emptied, then given back to their index.
    vacated: dict[Index, list[int]] = field(default_factory=dict)


class Budget:
    def __init__(self, capacity: int, history: History, quotas: Quotas | None = None) -> None:
        self.quotas = quotas or Quotas()
        self.capacity = capacity
        self.used = 0
        self.lent = 0  # of what is used
        self.evicted = 0
        self._history = history
        self._slot_bytes: dict[Index, int] = {}
        self._cursors: dict[Index, int] = {}
        self._models: dict[Index, Account | None] = {}

    def add(self, index: Index, slot_bytes: int, names: tuple[str, ...] = ()) -> None:
        self._slot_bytes[index], self._cursors[index] = slot_bytes, 0
        self._models[index] = self.quotas.of_model(names)
        self.used += index.blocks * slot_bytes
        self._charge_blocks(index, index.held(), 1)

    def remove(self, index: Index) -> None:
        """For an index that has no slot taken but not filled, and none doomed."""
        self._charge_blocks(index, index.held(), -1)
        self.used -= index.blocks * self._slot_bytes.pop(index)
        del self._cursors[index], self._models[index]

    def take(self, index: Index, count: int, tenant: int = NOBODY) -> Room:
        """Up to `count` slots: fewer if what is left is pinned. Who is at a quota gives up their own."""
        size, room = self._slot_bytes[index], Room()
        if size > self.capacity:  # it would evict everything, in vain
            count = 0
        for account in filter(None, (self.quotas.of_tenant(tenant), self._models[index])):
            self._make_room_for(account, count * size, room)
            count = max(0, min(count, self.quotas.room(account) // size))
        if own := room.vacated.get(index):  # which need no emptying, as they are filled again at once
            room.slots, room.vacated[index] = own[:count], own[count:]
            self.used += len(room.slots) * size
        self._take(index, count, room)
        room.slots.sort()  # neighbours are copied as one
        self._charge(index, tenant, len(room.slots))
        return room

    def _take(self, index: Index, count: int, room: Room) -> None:
        size = self._slot_bytes[index]
        victims: list[tuple[Index, int]] = []
        while True:
            vacant = min(count - len(room.slots), max(0, self.capacity - self.used) // size, index.vacancies)
            room.slots += index.take_vacant(vacant)
            self.used += vacant * size
            wanted = count - len(room.slots)
            if not wanted and self.used <= self.capacity:  # a restart may have lowered the capacity
                return
            if not (victims := victims or self._least_worth()):
                return
            owner, leaf = victims.pop()
            if owner is index and self.used <= self.capacity:
                evicted = index.evict(leaf, wanted)
                room.slots += evicted
            else:
                lacking = max(1, wanted * size + self.used - self.capacity)
                evicted = owner.evict(leaf, -(-lacking // self._slot_bytes[owner]))
                room.vacated.setdefault(owner, []).extend(evicted)
                self.used -= len(evicted) * self._slot_bytes[owner]
            self.evicted += len(evicted)
            self._charge_blocks(owner, evicted, -1)

    def _make_room_for(self, account: Account, nbytes: int, room: Room) -> None:
        victims: list[tuple[Index, int]] = []
        while (lacking := nbytes - self.quotas.room(account)) > 0:
            if not (victims := victims or self._least_worth(account)):
                return
            owner, leaf = victims.pop()
            evicted = owner.evict(leaf, -(-lacking // self._slot_bytes[owner]), account.tenant)
            room.vacated.setdefault(owner, []).extend(evicted)
            self.emptied(owner, evicted)
            self.evicted += len(evicted)
            account.quota.evicted += len(evicted)

    def emptied(self, index: Index, evicted: list[int]) -> None:
        self.used -= len(evicted) * self._slot_bytes[index]
        self._charge_blocks(index, evicted, -1)

    def lend(self, nbytes: int) -> dict[Index, list[int]] | None:
        """Set bytes aside for another use, up to half of all. Returns what was vacated, or None for a no."""
        if self.lent + nbytes > self.capacity // 2:
            return None
        self.lent += nbytes
        self.used += nbytes
        return self.make_fit()

    def repay(self, nbytes: int) -> None:
        self.lent -= nbytes
        self.used -= nbytes

    def make_fit(self) -> dict[Index, list[int]]:
        """Evict what is above a quota or the capacity, as far as it is not pinned."""
        room = Room()
        for account in [account for account in self.quotas.used if self.quotas.room(account) < 0]:
            self._make_room_for(account, 0, room)
        if index := next(iter(self._slot_bytes), None):
            self._take(index, 0, room)
        return room.vacated

    def release(self, index: Index, count: int, tenant: int = NOBODY) -> None:
        """That many slots from `take` were not filled."""
        self.used -= count * self._slot_bytes[index]
        self._charge(index, tenant, -count)

    def _charge(self, index: Index, tenant: int, blocks: int) -> None:
        for account in (self._models[index], self.quotas.of_tenant(tenant)):
            self.quotas.charge(account, blocks * self._slot_bytes[index])

    def _charge_blocks(self, index: Index, slots: Slots | list[int], sign: int) -> None:
        if not self.quotas.limits_tenants:
            self._charge(index, NOBODY, sign * len(slots))
            return
        tenants, counts = np.unique(index.tenants[slots], return_counts=True)
        for tenant, count in zip(tenants.tolist(), counts.tolist(), strict=True):
            self._charge(index, tenant, sign * count)

    def _least_worth(self, of: Account | None = None) -> list[tuple[Index, int]]:
        """The worst few of the leaves in view, the very worst last."""
        indexes = [i for i, model in self._models.items() if not (of and of.is_of_a_model) or model == of]
        leaves = [self._leaves(index, of.tenant if of else NOBODY) for index in indexes]
        worth = np.concatenate(
            [
                self._history.worth(i.kinds[found], i.times[found])
                for i, found in zip(indexes, leaves, strict=True)
            ]
        )
        worst = np.argsort(worth)[: 1 + len(worth) // 16][::-1]
        owners = np.repeat(np.arange(len(indexes)), [len(found) for found in leaves])[worst]
        slots = np.concatenate(leaves)[worst]
        return [(indexes[owner], slot) for owner, slot in zip(owners.tolist(), slots.tolist(), strict=True)]

    def _leaves(self, index: Index, tenant: int) -> Slots:
        for _ in range(index.extent // _WINDOW + 2):
            start = self._cursors[index]
            stop = min(start + _WINDOW, index.extent)
            self._cursors[index] = 0 if stop == index.extent else stop
            leaves = np.flatnonzero(index.references[start:stop] == 0)
            if tenant:
                leaves = leaves[index.tenants[start + leaves] == tenant]
            if len(leaves):
                break
        step = 1 + len(leaves) // _MOST_CANDIDATES
        return start + leaves[self._history.now % step :: step]
