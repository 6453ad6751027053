"""Making and sharing arenas."""

import pytest
import torch

from kvd import CapacityError, InvalidRequestError, Layout
from tests.support import ALL, LAYOUT, arena_files, eventually, holds, host_only, offered, untouched


def test_a_cache_is_zeroed_tensors_of_the_documented_shape(allocate):
    cache = allocate()
    assert [(tuple(layer.shape), layer.dtype) for layer in cache.layers] == [
        ((64, 4, 4, 16), torch.bfloat16)
    ] * 3
    assert untouched(cache, ALL)


def test_a_cache_that_cannot_be_had_is_refused(allocate):
    with pytest.raises(CapacityError, match=r"[\d,]+ bytes .*are needed.*[\d,]+ (available|in all)"):
        allocate(layout=Layout(80, 10**7, 8, 16, 128, "bfloat16"))
    with pytest.raises(InvalidRequestError, match="'tpu:0' is not supported"):
        allocate(device="tpu:0")
    with pytest.raises(InvalidRequestError, match="3 heads cannot be spread"):
        allocate(ranks=2, total_heads=3)


@host_only
def test_the_daemon_maps_a_shared_arena_once_also_after_a_restart(allocate, start_node):
    node = start_node()
    cache = allocate(node)
    arena = cache.client.make_arena(LAYOUT.nbytes)
    groups = [cache.client.allocate(LAYOUT, model="m", arena=arena) for _ in range(3)]
    cache.close()
    for story in "ab":
        groups[2].pull(offered(groups[1], [1], story), [2]).result()
        assert holds(groups[0], [2], story)
        eventually(lambda: len(arena_files(node.process.pid)) == 1)
        node.stop()
        node.start()
    groups[0].close()
    eventually(lambda: not arena_files(node.process.pid))
    with pytest.raises(InvalidRequestError, match="arena is closed"):
        cache.client.allocate(LAYOUT, model="m", arena=arena)
