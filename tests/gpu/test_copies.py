"""Every path of the CUDA mover, against plain indexing."""

from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvd import Layout
from kvd.memory.devices import shared_name
from kvd.memory.direct import start_on_gpu
from kvd.memory.host import HUGE_PAGE
from kvd.memory.movers import copy
from kvd.memory.pinning import PinnableArena
from tests.ends import after_copying, noise, shapes, whole, windows
from tests.lanes import over_a_lane
from tests.support import BIG


@pytest.fixture(scope="module")
def place(on_gpu):
    """Copies a host end to another kind of memory."""
    anchor = on_gpu(1)  # keeps the streams and pins from example to example

    def placed(end, where):
        if where == "host":
            return end
        if where == "store":
            arena = PinnableArena.create(end.arena.nbytes)
        elif int(where[-1]) < torch.cuda.device_count():
            arena = on_gpu(end.arena.nbytes, shared_name(where))
        else:
            pytest.skip("needs two GPUs")
        arena.tensor()[: end.arena.nbytes] = end.arena.tensor()
        if wait := arena.fence():
            wait()
        return end._replace(arena=arena)

    yield placed
    anchor.close()


def holds(arena, expected):
    return np.array_equal(arena.tensor()[: len(expected)].cpu().numpy(), expected)


ROUTES = [("cuda:0", "cuda:0"), ("cuda:0", "cuda:1")] + [
    route for host in ("host", "store") for route in (("cuda:0", host), (host, "cuda:0"))
]


def check(place, move, route, *ends):
    expected = after_copying(*ends)
    source, target = map(place, ends, route)
    with closing(source.arena), closing(target.arena):
        move(source, target)
        assert holds(target.arena, expected)


@pytest.mark.parametrize("move", [copy, over_a_lane])
@pytest.mark.parametrize("route", ROUTES, ids=" to ".join)
@settings(deadline=None, derandomize=True, max_examples=50)
@given(data=st.data(), shape=shapes)
def test_any_two_layouts(place, move, route, data, shape):
    check(place, move, route, data.draw(windows(*shape)), data.draw(windows(*shape)))


@pytest.mark.parametrize("move", [copy, over_a_lane])
@pytest.mark.parametrize("route", ROUTES, ids=" to ".join)
@pytest.mark.parametrize("order", ["LBHNC", "LBNHC"])
def test_many_pieces(place, move, route, order):
    ends = (
        whole(noise(BIG.nbytes), BIG.in_order(own), np.random.default_rng().permutation(64)[:49])
        for own in (order, "BLHNC")
    )
    check(place, move, route, *ends)


def test_layers_further_apart_than_the_largest_pitch(on_gpu):
    dense = Layout(2, 4, 2, 16, 64, "bfloat16")
    wide = replace(dense, strides=(3 << 30, *dense.byte_strides[1:]))
    source, target = (whole(noise(dense.nbytes), dense, ids) for ids in ([2, 0], [1, 3]))
    expected = after_copying(source, target)
    with closing(on_gpu(wide.nbytes)) as arena:
        copy(source, whole(arena, wide, [3, 1]))
        copy(whole(arena, wide, [3, 1]), target)
    assert holds(target.arena, expected)


def test_the_store_is_reached_directly_across_chunks_and_never_through_a_discarded_page(place):
    layout = replace(BIG.in_order("BLHNC"), offset=HUGE_PAGE)
    with closing(PinnableArena.create(layout.nbytes)) as arena:
        arena.divide(HUGE_PAGE, layout.block_bytes)
        slots = whole(arena, layout, range(64))
        for direct in (True, False, True):  # pinned; with a hole; filled and pinned again
            source = whole(noise(BIG.nbytes), BIG, range(64))
            expected, source = after_copying(source, slots), place(source, "cuda:0")
            if not direct:  # only now, since reading the arena fills its holes
                arena.discard(HUGE_PAGE, 3 * HUGE_PAGE)
            wait = start_on_gpu(source, slots)
            assert bool(wait) == direct
            wait() if wait else copy(source, slots)
            assert holds(arena, expected)
