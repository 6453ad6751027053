"""Which key is in which slot, for one model in one tier. No I/O.

1. Blocks form a forest: each has as its parent the block before it in its prefix.
2. A slot's references are its children and its pins. Only a block with none may be evicted, so no child is
   ever left without its parent. A slot that holds no block has one reference, which keeps eviction away.
3. `records` is the truth, and all else is rebuilt from it. A record is valid from the write of its key's
   length on, so a process that is killed at any point leaves valid records only for whole blocks. A block's
   label is written before its record.
4. A doomed block has no valid record and cannot be found, but keeps its slot until it is evicted.

There is no Python object for a block but its key and its slot number.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from kvd.protocol.limits import KEY_BYTES
from kvd.store.history import Kinds
from kvd.store.labels import LABEL, NOBODY, Labels

Slots = NDArray[np.int64]
Keys = Sequence[bytes]

NONE = -1
RECORD = np.dtype(
    [("key", f"V{KEY_BYTES}"), ("parent", "<i4"), ("depth", "<i4"), ("length", "u1")], align=True
)
_SHARDS = 256  # one dict of a million keys would stall the loop each time it is resized
_RECOVERY_STEP = 2048
_SCAN_STEP = 8192


class Index:
    def __init__(self, records: NDArray[np.void], labels: Labels | None = None) -> None:
        self.records = records
        self.labels = np.zeros(len(records), LABEL) if labels is None else labels
        self.tenants = self.labels["tenant"]
        self.doomed: set[int] = set()
        self.on_hide: Callable[[list[bytes], list[int]], None] = lambda keys, slots: None
        self._keys, self._parents = records["key"], records["parent"]
        self._depths, self._lengths = records["depth"], records["length"]
        self.references = np.zeros(len(records), np.int32)
        self.times = np.zeros(len(records), np.uint32)
        self.kinds = np.zeros(len(records), np.uint8)
        self.births = np.zeros(len(records), np.float64)
        self._shards: list[dict[bytes, int]] = [{} for _ in range(_SHARDS)]
        self._free: list[int] = []  # a heap: the lowest slots first, which need no new memory
        self.extent = 0  # slots from here on have never been used
        self.blocks = 0

    @property
    def vacancies(self) -> int:
        return len(self.records) - self.extent + len(self._free)

    def match(self, keys: Keys) -> Slots:
        """The slots of the leading keys that are held."""
        shards, slots = self._shards, []
        with suppress(KeyError):
            for key in keys:
                slots.append(shards[hash(key) % _SHARDS][key])
        return as_slots(slots)

    def find(self, keys: Keys) -> Slots:
        """The slot of each key, or NONE."""
        shards = self._shards
        return as_slots([shards[hash(key) % _SHARDS].get(key, NONE) for key in keys])

    def keys_in(self, slots: Slots) -> list[bytes]:
        """Empty where there is no valid record."""
        keys: list[bytes] = self._keys[slots].tolist()
        if (lengths := self._lengths[slots].tobytes()).count(KEY_BYTES) == len(keys):
            return keys
        return [key[:length] for key, length in zip(keys, lengths, strict=True)]

    def keys_before(self, slot: int) -> list[bytes]:
        """Those of its prefix, in order."""
        ancestors = []
        while (slot := int(self._parents[slot])) != NONE:
            ancestors.append(slot)
        return [key for key in self.keys_in(as_slots(ancestors[::-1])) if key]

    def held(self) -> Slots:
        """The slots that have a valid record."""
        return np.flatnonzero(self._lengths[: self.extent])

    def scan(self, wanted: Callable[[Slots], NDArray[np.bool_]]) -> Iterator[list[bytes]]:
        """The keys at wanted depths, in short steps."""
        for start in range(0, self.extent, _SCAN_STEP):
            slots = self._held_among(start, _SCAN_STEP)
            yield self.keys_in(slots[wanted(self._depths[slots])])

    def deepest_first(self, slots: Slots) -> Slots:
        return slots[np.argsort(-self._depths[slots], kind="stable")]

    def touch(self, slots: Slots, now: int, kinds: Kinds) -> None:
        self.times[slots], self.kinds[slots] = now, kinds

    @contextmanager
    def pinned(self, slots: Slots) -> Iterator[None]:
        self.references[slots] += 1
        try:
            yield
        finally:
            self.references[slots] -= 1

    def take_vacant(self, count: int) -> list[int]:
        slots = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        fresh = range(self.extent, self.extent + count - len(slots))
        self.references[fresh.start : fresh.stop] = 1
        self.extent = fresh.stop
        return [*slots, *fresh]

    def give_back(self, slots: list[int]) -> None:
        for slot in slots:
            heapq.heappush(self._free, slot)

    def insert(self, keys: Keys, slots: list[int], parent: int) -> list[int]:
        """Enter a chain of filled slots under `parent`. Returns those not needed, their key being held."""
        shards = self._shards
        holders = [
            shards[hash(key) % _SHARDS].setdefault(key, slot) for key, slot in zip(keys, slots, strict=True)
        ]
        if slots and holders == slots:
            self._record(keys, as_slots(slots), parent)
            return []
        spare = []
        for key, slot, holder in zip(keys, slots, holders, strict=True):
            if holder == slot:
                self._record([key], as_slots([slot]), parent)
            else:
                spare.append(slot)
            parent = holder
        return spare

    def evict(self, leaf: int, most: int, tenant: int = NOBODY) -> list[int]:
        """Evict a leaf, and those of its ancestors that are worth just as much. Their slots stay taken."""
        # Single items are read several times as fast from a memoryview as from an array.
        parents, references = self._parents.data, self.references.data
        times, kinds = self.times.data, self.kinds.data
        evicted = []
        slot, time, kind, children = leaf, times[leaf], kinds[leaf], 0
        for _ in range(most):
            if slot == NONE or references[slot] != children or times[slot] != time or kinds[slot] != kind:
                break
            if tenant and self.tenants[slot] != tenant:
                break
            evicted.append(slot)
            slot, children = parents[slot], 1
        if evicted:
            self._invalidate(slots := as_slots(evicted))
            self.references[slots] = 1
            if slot != NONE:
                references[slot] -= 1
            self.blocks -= len(evicted)
            if self.doomed:
                self.doomed.difference_update(evicted)
        return evicted

    def doom(self, slots: Slots) -> list[int]:
        """Returns those of the slots that held a block."""
        self._invalidate(slots := slots[self._lengths[slots] > 0])
        self.doomed.update(doomed := slots.tolist())
        return doomed  # type: ignore[no-any-return]

    def evict_doomed(self) -> list[int]:
        """As far as they are not pinned."""
        slots = np.fromiter(self.doomed, np.int64, len(self.doomed))
        if self.references[slots].all():
            return []
        evicted, parents, references = [], self._parents.data, self.references.data
        for slot in self.deepest_first(slots).tolist():
            if not references[slot]:
                evicted.append(slot)
                references[slot] = 1
                if parents[slot] != NONE:
                    references[parents[slot]] -= 1
        self.blocks -= len(evicted)
        self.doomed.difference_update(evicted)
        return evicted

    def hide(self, slots: Slots) -> list[int]:
        """Let no lookup find these again. They stay until evicted. Returns those that were findable."""
        shards, keys, hidden = self._shards, [], []
        for key, slot in zip(self.keys_in(slots), slots.tolist(), strict=True):
            if key and (shard := shards[hash(key) % _SHARDS]).get(key) == slot:
                del shard[key]
                keys.append(key)
                hidden.append(slot)
        if hidden:
            self.on_hide(keys, hidden)
        return hidden

    def recover_links(self) -> None:
        """The first half of recovery, on an index that nobody uses yet."""
        held = np.flatnonzero(self._lengths)
        self.extent, self.blocks = int(held.max(initial=NONE)) + 1, len(held)
        parents = self._parents[held].clip(NONE, self.extent - 1)
        # After a power cut, a parent may be missing or another block. Depths rule out cycles.
        linked = (
            (parents != NONE) & (self._lengths[parents] > 0) & (self._depths[parents] < self._depths[held])
        )
        self._parents[held] = np.where(linked, parents, NONE)
        vacant = self._lengths[: self.extent] == 0
        self.references[: self.extent] = np.bincount(parents[linked], minlength=self.extent) + vacant
        self._free = np.flatnonzero(vacant).tolist()

    def recover_keys(self) -> Iterator[None]:
        """The second half, in short steps. Lookups may run between them, but no insert or eviction."""
        for start in range(0, self.extent, _RECOVERY_STEP):
            slots = self._held_among(start, _RECOVERY_STEP)
            for key, slot in zip(self.keys_in(slots), slots.tolist(), strict=True):
                self._shards[hash(key) % _SHARDS][key] = slot
            yield

    def check(self) -> None:
        """Assert the rules above, at a time when nothing is pinned or being filled."""
        held = self._lengths[: self.extent] > 0
        parents = self._parents[: self.extent][held]
        children = np.bincount(parents[parents != NONE], minlength=self.extent)
        assert not children[~held].any(), "a child has lost its parent"
        assert (self.references[: self.extent] == children + ~held).all()
        assert sorted(self._free) == np.flatnonzero(~held).tolist()
        assert self.blocks == held.sum()
        assert all(self.keys_in(as_slots([*shard.values()])) == [*shard] for shard in self._shards if shard)

    def _held_among(self, start: int, count: int) -> Slots:
        return start + np.flatnonzero(self._lengths[start : start + count])

    def _record(self, keys: Keys, slots: Slots, parent: int) -> None:
        depth = 0 if parent == NONE else int(self._depths[parent]) + 1
        self._keys[slots] = np.array(keys, self._keys.dtype)
        self._parents[slots[0]], self._parents[slots[1:]] = parent, slots[:-1]
        self._depths[slots] = np.arange(depth, depth + len(slots))
        self._lengths[slots] = bytearray(map(len, keys))
        self.references[slots[-1]] = 0  # each of the others has its child
        if parent != NONE:
            self.references[parent] += 1
        self.blocks += len(slots)

    def _invalidate(self, slots: Slots) -> None:
        self.hide(slots)
        self._lengths[slots] = 0


def as_slots(slots: list[int]) -> Slots:
    return np.fromiter(slots, np.int64, len(slots))
