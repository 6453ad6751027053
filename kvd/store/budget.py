"""One tier's bytes, shared by the indexes of all models: decides what to evict. No I/O."""

from dataclasses import dataclass, field

import numpy as np

from kvd.store.history import History
from kvd.store.index import Index, Slots

# Victims are chosen among the leaves of a window of slots, so the cost does not grow with the store.
_WINDOW = 1 << 16
_MOST_CANDIDATES = 2048


@dataclass
class Room:
    slots: list[int] = field(default_factory=list)
    # Evicted from other indexes, or beyond need. To be emptied, then given back to their index.
    vacated: dict[Index, list[int]] = field(default_factory=dict)


class Budget:
    def __init__(self, capacity: int, history: History) -> None:
        self.capacity = capacity
        self.used = 0
        self.lent = 0  # of what is used
        self.evicted = 0
        self._history = history
        self._slot_bytes: dict[Index, int] = {}
        self._cursors: dict[Index, int] = {}

    def add(self, index: Index, slot_bytes: int) -> None:
        self._slot_bytes[index], self._cursors[index] = slot_bytes, 0
        self.used += index.blocks * slot_bytes

    def remove(self, index: Index) -> None:
        """For an index that has no slot taken but not filled."""
        self.used -= index.blocks * self._slot_bytes.pop(index)
        del self._cursors[index]

    def take(self, index: Index, count: int) -> Room:
        """Up to `count` slots: fewer if what is left is pinned."""
        size, room = self._slot_bytes[index], Room()
        if size > self.capacity:  # it would evict everything, in vain
            count = 0
        victims: list[tuple[Index, int]] = []
        while True:
            vacant = min(count - len(room.slots), max(0, self.capacity - self.used) // size, index.vacancies)
            room.slots += index.take_vacant(vacant)
            self.used += vacant * size
            wanted = count - len(room.slots)
            if not wanted and self.used <= self.capacity:  # a restart may have lowered the capacity
                return room
            if not (victims := victims or self._least_worth()):
                return room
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
        """Evict what is above the capacity, as far as it is not pinned."""
        index = next(iter(self._slot_bytes), None)
        return self.take(index, 0).vacated if index else {}

    def release(self, index: Index, count: int) -> None:
        """That many slots from `take` were not filled."""
        self.used -= count * self._slot_bytes[index]

    def _least_worth(self) -> list[tuple[Index, int]]:
        """The worst few of the leaves in view, the very worst last."""
        indexes = list(self._slot_bytes)
        leaves = [self._leaves(index) for index in indexes]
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

    def _leaves(self, index: Index) -> Slots:
        for _ in range(index.extent // _WINDOW + 2):
            start = self._cursors[index]
            stop = min(start + _WINDOW, index.extent)
            self._cursors[index] = 0 if stop == index.extent else stop
            leaves = np.flatnonzero(index.references[start:stop] == 0)
            if len(leaves):
                break
        step = 1 + len(leaves) // _MOST_CANDIDATES
        return start + leaves[self._history.now % step :: step]
