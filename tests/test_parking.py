"""An offer that is kept waiting moves to RAM."""

import os
from concurrent.futures import wait

import pytest

from kvd import AbortedError
from tests.support import (
    LAYOUT,
    fill,
    holds,
    keys_of,
    loads,
    offered,
    ranks_of,
    save,
)


def ram_blocks(daemon):
    return daemon.status().store.tiers["ram"].bytes // LAYOUT.block_bytes


@pytest.mark.parametrize("how", ["offer", "push"])
def test_the_blocks_come_back_and_the_ticket_still_works(allocate, start_node, how):
    node = start_node()
    sender, receiver = allocate(node), allocate(node) if how == "offer" else allocate()
    if how == "offer":
        ticket = offered(sender, [5, 2, 9])
    else:
        fill(sender, [5, 2, 9], "a")
        sender.push(ticket := sender.client.meeting(os.urandom(8).hex()), [5, 2, 9])
    sender.freed(ticket).result()
    assert not sender.finished(ticket).done()
    sender.pull(offered(sender, [1, 3, 4], "b"), [5, 2, 9]).result()
    receiver.pull(ticket, [7, 6], start=1).result()
    assert holds(receiver, [7, 6], "a", start=1)
    sender.finished(ticket).result()


def test_it_evicts_for_its_room_and_gives_that_back(allocate, start_store):
    daemon = start_store(8)
    cache = allocate(daemon)
    save(cache, "old", 8)
    ticket = offered(cache, [1, 2, 3])
    cache.freed(ticket).result()
    assert (ram_blocks(daemon), cache.lookup(keys_of("old", 8))) == (8, 5)
    cache.abort(ticket)
    assert isinstance(cache.finished(ticket).exception(), AbortedError)
    assert ram_blocks(daemon) == 5
    assert save(cache, "new", 8) == 8
    assert loads(cache, "new", 8)


@pytest.mark.parametrize("room", [0, 5], ids=["no store", "over half of it"])
def test_without_room_it_stays_where_it_is(allocate, start_store, room):
    daemon = start_store(room)
    cache = allocate(daemon)
    ticket = offered(cache, [1, 2, 3])
    assert not wait([cache.freed(ticket)], timeout=1.5).done
    cache.pull(ticket, [4, 5, 6]).result()
    assert holds(cache, [4, 5, 6], "a")
    cache.freed(ticket).result()
    assert ram_blocks(daemon) == 0


def test_it_moves_once_there_is_room(allocate, start_store):
    cache = allocate(start_store(8))
    cache.freed(first := offered(cache, [1, 2, 3])).result()
    second = offered(cache, [4, 5, 6])
    assert not wait([cache.freed(second)], timeout=1.5).done
    cache.abort(first)
    cache.freed(second).result()
    assert not cache.finished(second).done()


def test_a_replicated_head_takes_its_room_once(allocate, start_store):
    daemon = start_store(8)
    ranks, receiver = ranks_of(allocate, daemon, 8), allocate(daemon)
    for rank, cache in enumerate(ranks):
        fill(cache, [1, 2], "a", first_head=rank // 2)
    ticket = receiver.client.offer([cache.handle for cache in ranks], [1, 2])
    receiver.client.freed(ticket).result()
    assert ram_blocks(daemon) == 2
    for cache in ranks:
        fill(cache, [1, 2], "b")
    receiver.pull(ticket, [1, 2]).result()
    assert holds(receiver, [1, 2], "a")
