"""The index and the eviction policy, with no bytes behind them."""

import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvd.store.budget import Budget
from kvd.store.history import History
from kvd.store.index import NONE, RECORD, Index
from kvd.store.replay import hits_of_kvd, hits_of_lru, serve
from tests import traffic

paths = st.lists(st.sampled_from(b"abc"), min_size=1, max_size=6).map(bytes)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), paths), max_size=60), st.integers(1, 30))
def test_no_child_is_stranded_and_the_records_say_it_all(requests, capacity):
    history = History()
    budget, indexes = Budget(capacity, history), [Index(np.zeros(capacity, RECORD)) for _ in range(2)]
    for size, index in zip((1, 3), indexes, strict=True):
        budget.add(index, size)
    for second, path in requests:
        keys = [path[: n + 1] for n in range(len(path))]
        serve(keys, history, budget, indexes[second])
        assert len(indexes[second].match(keys)) == min(len(keys), capacity // (3 if second else 1))
        assert budget.used == indexes[0].blocks + 3 * indexes[1].blocks <= capacity
        for index in indexes:
            index.check()
            held = index.keys_in(index.held())
            assert all(len(key) == 1 or key[:-1] in held for key in held)
            recovered = Index(index.records.copy())
            recovered.recover_links()
            list(recovered.recover_keys())
            recovered.check()
            assert list(recovered.find(held)) == list(index.find(held))


@pytest.mark.parametrize(
    ("stream", "blocks", "least"),
    [
        (traffic.chat, 1500, 1.3),
        (traffic.documents, 1500, 1.15),
        (traffic.agents, 500, 1.05),
        (traffic.agents, 1500, 0.97),
        (traffic.shifting, 4000, 0.97),
    ],
)
def test_the_policy_adapts_to_the_traffic(stream, blocks, least):
    requests = list(stream(6000, seed=1))
    assert hits_of_kvd(requests, blocks) >= least * hits_of_lru(requests, blocks)


def test_the_index_takes_under_300_bytes_a_block():
    blocks = 100_000
    tracemalloc.start()
    index = Index(np.zeros(blocks, RECORD))
    for _ in range(blocks // 100):
        index.insert([os.urandom(32) for _ in range(100)], index.take_vacant(100), NONE)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used / index.blocks < 300
