"""Runs requests through the store's own index and eviction, with no bytes behind them."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from kvd.store.budget import Budget
from kvd.store.history import History, hashes_of
from kvd.store.index import NONE, RECORD, Index, Keys


def serve(keys: Keys, history: History, budget: Budget, index: Index) -> int:
    """Look a request up and then save it, as the connector does. Returns its hits."""
    hashes, held = hashes_of(keys, 0), index.match(keys)
    history.asked(hashes)
    kinds = history.saved(hashes)
    index.touch(held, history.now, kinds[: len(held)])
    with index.pinned(held):
        room = budget.take(index, len(keys) - len(held))
        new = slice(len(held), len(held) + len(room.slots))
        index.touch(np.array(room.slots, np.int64), history.now, kinds[new])
        spare = index.insert(keys[new], room.slots, held[-1] if len(held) else NONE)
    budget.release(index, len(spare))
    for owner, slots in (*room.vacated.items(), (index, spare)):
        owner.give_back(slots)
    return len(held)


def hits_of_kvd(requests: Iterable[Keys], blocks: int) -> int:
    history, index = History(), Index(np.zeros(blocks, RECORD))
    budget = Budget(blocks, history)
    budget.add(index, slot_bytes=1)
    return sum(serve(keys, history, budget, index) for keys in requests)


def hits_of_lru(requests: Iterable[Keys], blocks: int) -> int:
    """For comparison: least recently used first, and of one prefix the tail first."""
    held: OrderedDict[bytes, None] = OrderedDict()
    hits = 0
    for keys in requests:
        hits += next((n for n, key in enumerate(keys) if key not in held), len(keys))
        for key in reversed(keys):
            held[key] = held.pop(key, None)
        while len(held) > blocks:
            held.popitem(last=False)
    return hits
