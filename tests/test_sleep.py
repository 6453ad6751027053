"""Sleep and wake, through real daemons."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from msgspec.structs import replace

from kvd import AbortedError, AsleepError, AsyncClient, CapacityError, InvalidRequestError, TransferError
from tests.support import (
    ALL,
    BIG,
    LAYOUT,
    eventually,
    fill,
    holds,
    holds_nothing,
    host_only,
    keys_of,
    loads,
    memory_in_use,
    offered,
    untouched,
)


@pytest.mark.parametrize("level", [1, 2])
def test_wake_restores_the_addresses_and_the_handle_and_at_level_1_the_contents(allocate, daemon, level):
    cache, other = allocate(), allocate()
    layers, handle, client = [layer.data_ptr() for layer in cache.layers], cache.handle, cache.client
    for _ in range(2):
        fill(cache, [1], "a")
        client.sleep(level)
        client.sleep(level)
        assert client.is_sleeping and len(daemon.status().caches) == 1
        client.wake()
        client.wake()
        assert not client.is_sleeping and [layer.data_ptr() for layer in cache.layers] == layers
        assert holds(cache, [1], "a") if level == 1 else untouched(cache, ALL)
        cache.pull(offered(other, [2], "b"), [3]).result()
        other.pull(other.client.offer([handle], [3]), [4]).result()
        assert holds(cache, [3], "b") and holds(other, [4], "b")


def test_the_memory_is_free_when_sleep_returns(allocate, start_node, device):
    cache = allocate(start_node(), layout := replace(BIG, blocks=512))
    rises = []
    while len(rises) < 5 and max(rises, default=0) < 0.8 * layout.nbytes:  # others allocate meanwhile
        cache.client.wake()
        cache.offer([1])
        awake = memory_in_use(device)
        cache.client.sleep(2)
        rises.append(awake - memory_in_use(device))
    assert max(rises) >= 0.8 * layout.nbytes


def test_requests_during_sleep_are_refused_and_leave_the_ticket_good(allocate):
    cache, other = allocate(), allocate()
    ticket, scheduler = offered(other, [1]), other.client
    cache.client.sleep()
    for request in (
        lambda: cache.offer([1]),
        lambda: cache.expect([1]),
        lambda: cache.lookup([b"k"]),
        lambda: cache.pull(ticket, [1]).result(),
        lambda: cache.push(scheduler.meeting("asleep"), [1]).result(),
        lambda: cache.save([b"k"], [1]).result(),
        lambda: cache.load([b"k"], [1]).result(),
        lambda: scheduler.offer([cache.handle], [1]),
        lambda: scheduler.save([cache.handle], [b"k"], [1]).result(),
        lambda: scheduler.reserve(cache.handle, [b"k"]).found.result(),
    ):
        with pytest.raises(AsleepError, match="asleep"):
            request()
    cache.client.wake()
    cache.pull(ticket, [1]).result()
    assert holds(cache, [1], "a")
    cache.client.sleep()
    cache.close()
    with pytest.raises(InvalidRequestError, match="closed"):
        scheduler.offer([cache.handle], [1])


def test_what_was_computed_outlasts_a_sleep_and_the_rest_fails(allocate, request):
    cache, other, story = allocate(), allocate(), request.node.name
    fill(cache, [1, 2], story)
    tickets = [cache.offer([1, 2]), other.client.offer([cache.handle], [1, 2])]
    expected = cache.finished(cache.expect([9]))
    half = cache.push(other.client.meeting(os.urandom(8).hex()), [1], layers=1)
    tickets.append(cache.client.meeting(os.urandom(8).hex()))
    cache.push(tickets[-1], [1, 2])
    saving = cache.save(keys_of(story, 2), [1, 2])
    cache.client.sleep(2)
    assert "asleep" in str(expected.exception(0)) and isinstance(half.exception(0), AbortedError)
    assert saving.result(0) == 2 and loads(other, story, 2)
    for first, ticket in zip((10, 20, 30), tickets, strict=True):
        other.pull(ticket, [first, first + 1]).result()
        assert holds(other, [first, first + 1], story)


def test_an_offer_for_which_ram_has_no_room_fails(allocate, start_store):
    cache = allocate(start_store(0))
    ticket = cache.offer([1])
    cache.client.sleep()
    with pytest.raises(AbortedError, match=r"asleep.*no room"):
        cache.finished(ticket).result(0)


def test_a_claim_that_is_too_slow_fails(allocate, relayed):
    nodes = relayed()
    sender, receiver = allocate(nodes.sender, BIG), allocate(nodes.receiver, BIG)
    ticket = offered(sender, ALL)
    nodes.relay.stop_after(4 << 20)
    pull = receiver.pull(ticket, ALL)
    eventually(lambda: nodes.relay.stopped)
    with ThreadPoolExecutor() as pool:
        sleeping = pool.submit(sender.client.sleep, 2)
        assert not wait([sleeping], timeout=4).done  # a lane still holds the blocks
        nodes.relay.resume()
        sleeping.result()
    with pytest.raises(AbortedError, match=r"asleep.*within 3 s"):
        sender.finished(ticket).result(0)
    assert isinstance(pull.exception(), TransferError)
    eventually(lambda: holds_nothing(nodes.sender) and not nodes.sender.status().caches)


def test_wake_takes_tags_and_an_arena_wakes_whole(allocate, device):
    alone = allocate()
    client = alone.client
    arena = client.make_arena(LAYOUT.nbytes, device=device)
    draft, beside = (client.allocate(LAYOUT, model="m", arena=arena, tag=tag) for tag in ("draft", "other"))
    client.sleep(2)
    with pytest.raises(AsleepError):
        client.allocate(LAYOUT, model="m", arena=arena)
    client.wake(["weights", "draft"])
    assert client.is_sleeping
    beside.pull(offered(draft, [1]), [2]).result()
    assert holds(draft, [2], "a")
    with pytest.raises(AsleepError):
        alone.offer([1])
    client.wake(["kv_cache"])
    assert not client.is_sleeping
    with pytest.raises(InvalidRequestError, match="list of strings"):
        client.wake("kv_cache")
    with pytest.raises(InvalidRequestError, match="level"):
        client.sleep(3)


def test_the_daemon_may_restart_or_be_absent_during_sleep(allocate, start_node):
    node = start_node()
    cache, other = allocate(node), allocate(node)
    fill(cache, [1], "a")
    cache.client.sleep()
    node.stop(signal.SIGKILL)
    eventually(lambda: not cache.client.attached)
    node.start()
    eventually(lambda: cache.client.attached and other.client.attached)
    assert len(node.status().caches) == 1
    with pytest.raises(AsleepError):
        other.client.offer([cache.handle], [1])
    cache.client.wake()
    other.pull(cache.offer([1]), [2]).result()
    assert holds(other, [2], "a")

    node.stop(signal.SIGKILL)
    eventually(lambda: not cache.client.attached)
    unsent = cache.save([b"k"], [1])
    cache.client.sleep(2)
    assert isinstance(unsent.exception(0), AsleepError)  # it would have saved zeros
    cache.client.wake()
    node.start()
    cache.pull(other.offer([2]), [3]).result()
    assert holds(cache, [3], "a")


def test_sleep_waits_for_a_frozen_daemon_until_it_dies(allocate, start_node):
    node = start_node()
    client = allocate(node).client
    node.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        sleeping = pool.submit(client.sleep, 2)
        assert not wait([sleeping], timeout=3).done
        node.stop(signal.SIGKILL)
        sleeping.result()
    assert client.is_sleeping


@host_only
def test_a_wake_that_fails_can_be_repeated(allocate, monkeypatch):
    cache = allocate()
    cache.client.sleep(2)
    with monkeypatch.context() as patch, pytest.raises(CapacityError):
        patch.setattr("kvd.memory.capacity.available_memory", lambda: 0)
        cache.client.wake()
    assert cache.client.is_sleeping
    cache.client.wake()
    cache.pull(offered(cache, [1]), [2]).result()
    assert holds(cache, [2], "a")


def test_an_async_client_sleeps(daemon, device):
    async def main():
        async with AsyncClient(daemon.runtime_dir) as client:
            cache = await client.allocate(LAYOUT, model="m", device=device)
            fill(cache, [1], "a")
            await client.sleep()
            assert client.is_sleeping and not daemon.status().caches
            await client.wake()
            await cache.pull(await cache.offer([1]), [2])
            assert holds(cache, [2], "a")

    asyncio.run(main())
