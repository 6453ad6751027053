"""Hand-offs through real daemons, on one node and between two."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from kvd import AbortedError, CapacityError, HandshakeError, InvalidRequestError, TicketError
from kvd.protocol import limits
from tests.support import (
    ALL,
    BIG,
    LAYOUT,
    eventually,
    fill,
    holds,
    host_only,
    offered,
    ranks_of,
    untouched,
    with_shard,
)


@pytest.mark.parametrize("layout", [LAYOUT, BIG, replace(BIG, layers=40, blocks=4, block_size=256)])
def test_a_pull_fills_exactly_the_named_blocks(allocate, far, layout):
    sender, receiver = allocate(layout=layout), allocate(far, layout)
    source, target = (random.sample(range(layout.blocks), layout.blocks // 2) for _ in range(2))
    ticket = json.loads(json.dumps(offered(sender, source)))
    assert not sender.finished(ticket).done()
    assert receiver.pull(ticket, target).result() is None
    assert holds(receiver, target, "a")
    assert untouched(receiver, set(range(layout.blocks)) - set(target))
    assert sender.finished(ticket).result() is None
    assert sender.finished(ticket).result() is None  # also when asked after the end


@pytest.mark.parametrize("held", [0, 1, 4, 5])
def test_a_receiver_that_holds_a_prefix_gets_only_the_rest(allocate, far, held):
    sender, receiver = allocate(), allocate(far)
    ticket, target = offered(sender, [9, 3, 7, 1, 2]), [20, 21, 22, 40, 30]
    receiver.pull(ticket, target[held:], start=held).result()
    assert holds(receiver, target[held:], "a", start=held)
    assert untouched(receiver, set(ALL) - set(target[held:]))
    sender.finished(ticket).result()


@pytest.mark.parametrize("order", ["LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_the_order_of_axes_is_converted(allocate, far, order):
    plain, other, back = allocate(), allocate(far, LAYOUT.in_order(order)), allocate()
    other.pull(offered(plain, [5, 6, 1]), [2, 3, 0]).result()
    back.pull(other.offer([2, 3, 0]), [7, 9, 8]).result()
    assert holds(other, [2, 3, 0], "a")
    assert holds(back, [7, 9, 8], "a")


@pytest.mark.parametrize(("sending", "receiving"), [(2, 2), (4, 1), (1, 4), (2, 8), (8, 2)])
def test_a_scheduler_offers_for_its_ranks_and_each_receiving_rank_takes_its_heads(
    allocate, daemon, far, sending, receiving
):
    senders, scheduler = ranks_of(allocate, daemon, sending), allocate().client
    for rank, cache in enumerate(senders):
        fill(cache, [4, 2], "a", first_head=rank * 4 // sending)
    ticket = scheduler.offer([cache.handle for cache in senders], [4, 2])
    for rank, cache in enumerate(ranks_of(allocate, far, receiving)):
        assert not scheduler.finished(ticket).done()
        cache.pull(ticket, [1, 8]).result()
        assert holds(cache, [1, 8], "a", first_head=rank * 4 // receiving)
    scheduler.finished(ticket).result()


def test_a_ticket_may_list_shards_on_two_daemons(allocate, shared_daemons):
    halves = [allocate(on, replace(LAYOUT, heads=2), rank=n, ranks=2) for n, on in enumerate(shared_daemons)]
    for rank, half in enumerate(halves):
        fill(half, [3], "a", first_head=2 * rank)
    first, second = (half.offer([3]) for half in halves)
    receiver = allocate()
    receiver.pull(first | {"shards": first["shards"] + second["shards"]}, [5]).result()
    assert holds(receiver, [5], "a")


def test_half_of_the_heads_is_never_called_done(allocate, far):
    half = allocate(layout=replace(LAYOUT, heads=2), rank=0, ranks=2)
    with pytest.raises(HandshakeError, match="needs heads 0 up to 4"):
        allocate(far).pull(half.offer([1]), [1]).result()


def test_a_ticket_is_good_for_one_pull(allocate, far):
    sender, receivers = allocate(), [allocate(far) for _ in range(4)]
    ticket = offered(sender, [1, 2])
    errors = [pull.exception() for pull in [receiver.pull(ticket, [3, 4]) for receiver in receivers]]
    assert errors.count(None) == 1
    for receiver, error in zip(receivers, errors, strict=True):
        assert holds(receiver, [3, 4], "a") if error is None else untouched(receiver, ALL)
        assert error is None or isinstance(error, TicketError)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ({"dtype": "float16"}, {}, "'dtype'.*'bfloat16'.*'float16'"),
        ({"block_size": 8}, {"whole_pages": True}, "'block_size'.*'4'.*'8'"),
        ({"layers": 2}, {}, "'layers'.*'3'.*'2'"),
        ({"heads": 2}, {}, "'heads'.*'4'.*'2'"),
        ({"head_size": 16}, {}, "'head_size'.*'8'.*'16'"),
        ({}, {"model": "other"}, "'model'.*'m'.*'other'"),
        ({}, {"fingerprint": {"rope": "yarn"}}, "'fingerprint rope'.*None.*'yarn'"),
    ],
)
def test_a_difference_is_refused_by_name_and_the_ticket_stays_good(allocate, far, layout, options, message):
    stranger, receiver = allocate(far, replace(LAYOUT, **layout), **options), allocate(far)
    ticket = offered(allocate(), [1])
    with pytest.raises(HandshakeError, match=message):
        stranger.pull(ticket, [1]).result()
    assert untouched(stranger, ALL)
    receiver.pull(ticket, [1]).result()
    assert holds(receiver, [1], "a")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: None, "Expected `object`"),
        (lambda t: {}, "missing required field"),
        (lambda t: t | {"blocks": "2"}, "blocks"),
        (lambda t: t | {"shards": []}, "shards"),
        (lambda t: t | {"shards": t["shards"] * 2}, "other arenas"),
        (lambda t: with_shard(t, secret="0" * 32), "is gone"),
        (lambda t: with_shard(t, secret="\ud800"), "malformed"),
        (lambda t: with_shard(t, generation=0), "other arenas"),
        (lambda t: with_shard(t, boot="0" * 32), "earlier boot"),
        (lambda t: with_shard(t, peer="tcp://a:1;b:2"), "write HOST:PORT"),
    ],
)
def test_a_spoilt_ticket_fails_alone(allocate, far, spoil, message):
    ticket, receiver = offered(allocate(), [1, 2]), allocate(far)
    with pytest.raises(TicketError, match=message):
        receiver.pull(spoil(ticket), [1, 2]).result()
    receiver.pull(ticket, [3, 4]).result()
    assert holds(receiver, [3, 4], "a")
    assert untouched(receiver, [1, 2])


def test_a_ticket_cannot_be_cut_short_or_used_for_another_prompt(allocate, far):
    ticket, receiver = offered(allocate(), [1, 2], prompt=b"one"), allocate(far)
    with pytest.raises(TicketError, match="says 1 blocks"):
        receiver.pull(ticket | {"blocks": 1}, [1], prompt=b"one").result()
    with pytest.raises(TicketError, match="another prompt"):
        receiver.pull(ticket, [1, 2], prompt=b"two").result()
    receiver.pull(ticket, [1, 2], prompt=b"one").result()


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([1, 64], "block 64 is out of range"),
        ([1, -1], "block -1 is out of range"),
        ([1, 2**32 + 2], "out of range"),
        ([1, 2**70], "out of range"),
        ([True, False], "whole numbers"),
        (list(torch.tensor([True, False])), "whole numbers"),
        (list(torch.tensor([[1], [2]])), "flat sequence"),
        ({1, 2}, "flat sequence"),
        ([1, 2.5], "whole numbers"),
        ([[1], [2, 3]], "flat sequence"),
        ("12", "flat sequence"),
        ([7, 7], "block 7 is named twice"),
        ([1], "covers 2 blocks"),
    ],
)
def test_bad_block_ids_are_named(allocate, blocks, message):
    ticket, receiver = offered(allocate(), [1, 2]), allocate()
    with pytest.raises(InvalidRequestError, match=message):
        receiver.pull(ticket, blocks).result()
    assert untouched(receiver, ALL)
    receiver.pull(ticket, torch.tensor([1, 2])).result()


def test_bad_offers_are_refused(allocate):
    cache = allocate()
    with pytest.raises(InvalidRequestError, match="block 64 is out of range"):
        cache.offer([64])
    with pytest.raises(CapacityError, match="limit is 1,048,576"):
        cache.offer([0] * (limits.BLOCKS_PER_REQUEST + 1))
    with pytest.raises(InvalidRequestError, match="not attached"):
        cache.client.offer([cache.handle, "guess"], [1])


def test_offered_blocks_cannot_be_pulled_into(allocate):
    cache = allocate()
    ticket = offered(cache, [1, 2])
    with pytest.raises(InvalidRequestError, match="block 2 is still being offered"):
        cache.pull(ticket, [2, 3]).result()
    cache.pull(ticket, [3, 4]).result()
    assert holds(cache, [3, 4], "a")


def test_a_withdrawn_or_released_offer_is_free_at_once(allocate, far):
    sender, receiver = allocate(), allocate(far)
    for end, message in ((sender.abort, "sender withdrew"), (receiver.client.release, "receiver released")):
        ticket = offered(sender, [1])
        receiver.client.hold(ticket)
        end(ticket)
        with pytest.raises(AbortedError, match=message):
            sender.finished(ticket).result()
        with pytest.raises(TicketError):
            receiver.pull(ticket, [1]).result()


def test_a_future_cannot_be_cancelled_behind_the_daemons_back(allocate):
    cache = allocate()
    ticket = cache.offer([1])
    assert not cache.finished(ticket).cancel()
    cache.abort(ticket)


def test_a_thousand_drops_at_each_stage_leave_the_whole_pool_usable(allocate, far):
    sender, receiver = allocate(), allocate(far)
    for stage in ("offered", "held", "pulling"):
        for _ in range(20):
            tickets = [sender.offer([block]) for block in range(50)]
            pulls = []
            for block, ticket in enumerate(tickets):
                if stage == "offered":
                    sender.abort(ticket)
                elif stage == "held":
                    receiver.client.hold(ticket)
                    receiver.client.release(ticket)
                else:
                    pulls.append(receiver.pull(ticket, [block]))
                    receiver.abort(pulls[-1])
            for ended in (*pulls, *map(sender.finished, tickets)):
                ended.exception()
    sender.pull(offered(receiver, ALL), ALL).result()
    assert holds(sender, ALL, "a")


@host_only  # a GPU would leave no backlog
def test_an_urgent_pull_passes_those_before_it(allocate, far):
    # Large enough that the backlog is still there when the urgent pull arrives, however slow the machine.
    sender, receiver = allocate(layout=BIG), allocate(far, replace(BIG, blocks=17 * 64))
    tickets, ended = [sender.offer(ALL) for _ in range(17)], []
    pulls = [
        receiver.pull(ticket, range(64 * n, 64 * n + 64), priority=-(n == 16))
        for n, ticket in enumerate(tickets)
    ]
    for n, pull in enumerate(pulls):
        pull.add_done_callback(lambda _, n=n: ended.append(n))
    eventually(lambda: len(ended) == 17)
    assert ended.index(16) < ended.index(14)


def test_threads_share_a_client(allocate, far):
    sender, receiver = allocate(), allocate(far)

    def hand_over(block):
        for round in range(20):
            ticket = offered(sender, [block], f"{block}/{round}")
            receiver.pull(ticket, [63 - block]).result()
            assert holds(receiver, [63 - block], f"{block}/{round}")
            sender.finished(ticket).result()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hand_over, range(16)))


def test_what_a_closed_cache_writes_does_not_reach_its_offers(allocate, far, device):
    sender, receiver = allocate(), allocate(far)
    ticket = offered(sender, [1, 2])
    sender.client.close()
    assert device != "cpu" or holds(sender, [1, 2], "a")  # a GPU cannot copy on write
    fill(sender, [1, 2], "b")
    receiver.pull(ticket, [1, 2]).result()
    assert holds(receiver, [1, 2], "a")
    with pytest.raises(InvalidRequestError, match="closed"):
        sender.offer([1])


def test_closing_a_client_withdraws_its_offers_of_others_caches(allocate):
    owner, scheduler = allocate(), allocate().client
    ticket = scheduler.offer([owner.handle], [1])
    scheduler.close()
    assert isinstance(scheduler.finished(ticket).exception(), AbortedError)
    with pytest.raises(TicketError):
        allocate().pull(ticket, [1]).result()


def test_too_many_unfinished_requests_are_refused(allocate):
    cache = allocate()
    tickets = [cache.offer([]) for _ in range(limits.REQUESTS_PER_CLIENT)]
    with pytest.raises(CapacityError, match="16,384 unfinished"):
        cache.offer([])
    for ticket in tickets:
        cache.abort(ticket)
    cache.finished(tickets[-1]).exception()
    cache.abort(cache.offer([]))
