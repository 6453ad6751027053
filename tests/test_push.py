"""Pushes through real daemons."""

import os
import signal
from concurrent.futures import wait

import pytest
from msgspec.structs import replace

from kvd import AbortedError, HandshakeError, InvalidRequestError, TicketError, TransferError
from tests.support import (
    ALL,
    BIG,
    LAYOUT,
    eventually,
    fill,
    holds,
    holds_nothing,
    kv,
    rank_of,
    read,
    untouched,
)


def meeting_at(cache, request):
    return cache.client.meeting(f"tx-{request.node.name[:200]}".replace(" ", "_"))


def has_layers(cache, block, position, count):
    """Whether exactly the first `count` layers have landed."""
    found = read(cache, block)
    return found[:count].equal(kv(cache.layout, "a", position)[:count]) and not found[count:].any()


@pytest.mark.parametrize("held", [0, 1, 4, 5])
def test_exactly_the_missing_blocks_arrive_and_both_sides_are_told(allocate, far, held):
    sender, receiver = allocate(), allocate(far)
    source, target = [7, 3, 9, 10, 2], [20, 40, 5, 6, 1][held:]
    fill(sender, source, "a")
    ticket = receiver.expect(target, start=held)
    sender.push(ticket, source).result()
    assert holds(receiver, target, "a", start=held)
    assert untouched(receiver, set(ALL) - set(target))
    receiver.finished(ticket).result()
    sender.finished(ticket).result()


@pytest.mark.parametrize("host", ["sender", "receiver"])
def test_the_sender_may_come_first(allocate, daemon, far, host, request):
    sender, receiver = allocate(), allocate(far)
    ticket = meeting_at(sender if host == "sender" else receiver, request)
    fill(sender, [1, 2], "a")
    push = sender.push(ticket, [1, 2])
    eventually(lambda: daemon.status().offers)
    assert not push.done()
    receiver.pull(ticket | {"boot": None}, [4, 3]).result()  # as from a router, which knows only the address
    push.result()
    assert holds(receiver, [4, 3], "a")


def test_each_layer_of_each_chunk_travels_once_it_is_computed(allocate, far):
    sender, receiver = allocate(), allocate(far)
    fill(sender, [5, 6, 7], "a")
    ticket = receiver.expect([1, 2, 3])
    push = sender.push(ticket, [5, 6], layers=0, total=3)
    for layers in (1, 2, 3):
        sender.advance(ticket, layers=layers)
        eventually(lambda n=layers: has_layers(receiver, 1, 0, n) and has_layers(receiver, 2, 1, n))
    assert untouched(receiver, [3])
    sender.advance(ticket, [7], layers=2)
    eventually(lambda: has_layers(receiver, 3, 2, 2))
    assert not (push.done() or receiver.finished(ticket).done())
    sender.advance(ticket)
    push.result()
    assert holds(receiver, [1, 2, 3], "a")


@pytest.mark.parametrize(
    ("blocks", "layers", "message"),
    [([2, 3], 0, "is of 2 blocks"), ([], 4, "has 3 layers"), ([], 0, "in order"), ([2], 0, "in order")],
)
def test_a_push_that_goes_astray_fails_on_both_sides(allocate, far, blocks, layers, message):
    sender, receiver = allocate(), allocate(far)
    ticket = receiver.expect([1, 2])
    push = sender.push(ticket, [1], layers=1, total=2)
    sender.advance(ticket, blocks, layers=layers)
    with pytest.raises(InvalidRequestError, match=message):
        push.result()
    assert isinstance(receiver.finished(ticket).exception(), TransferError)


@pytest.mark.parametrize(
    ("layout", "prompt", "error", "message"),
    [
        (replace(LAYOUT, dtype="float16"), b"p", HandshakeError, "'dtype'.*'bfloat16'.*'float16'"),
        (LAYOUT, b"q", TicketError, "another prompt"),
        (replace(LAYOUT, block_size=1), b"p", InvalidRequestError, "covers 2 blocks of 4 tokens"),
    ],
)
def test_both_sides_learn_of_a_difference_before_a_byte_moves(allocate, far, layout, prompt, error, message):
    sender, receiver = allocate(), allocate(far, layout)
    fill(sender, [1, 2], "a")
    ticket = receiver.expect([1, 2], prompt=prompt)
    for future in (sender.push(ticket, [1, 2], prompt=b"p"), receiver.finished(ticket)):
        with pytest.raises(error, match=message):
            future.result()
    assert untouched(receiver, ALL)


def test_an_id_in_use_is_refused_and_harms_nobody(allocate, daemon, far):
    sender, receiver = allocate(), allocate(far)
    fill(sender, [1], "a")
    ticket = receiver.expect([1])
    push = sender.push(ticket, [1], layers=1)
    eventually(lambda: daemon.status().claims)
    for second in (
        allocate().push(ticket, [2]),
        allocate(far).push(ticket, [2]),
        allocate(far).pull(ticket, [2]),
    ):
        with pytest.raises(TicketError, match="in use already"):
            second.result()
    sender.advance(ticket)
    push.result()
    assert holds(receiver, [1], "a")
    with pytest.raises(TicketError, match="in use already"):
        sender.push(ticket, [1]).result()


@pytest.mark.parametrize(
    ("ticket", "message"),
    [
        ({"transfer_id": ""}, "transfer_id"),
        ({"transfer_id": "a\nb"}, "transfer_id"),
        ({"transfer_id": "a", "peer": "nowhere"}, "write HOST:PORT"),
        ({"transfer_id": "a", "boot": "0" * 32}, "earlier boot"),
    ],
)
def test_a_spoilt_meeting_fails_alone(allocate, ticket, message):
    cache = allocate()
    for future in (cache.push(ticket, [1]), cache.pull(ticket, [2])):
        with pytest.raises(TicketError, match=message):
            future.result()


def test_a_side_that_comes_after_the_other_gave_up_fails_at_once(allocate, far, request):
    sender, receiver = allocate(), allocate(far)
    ticket = receiver.expect([1])
    receiver.abort(ticket)
    assert isinstance(receiver.finished(ticket).exception(), AbortedError)
    assert isinstance(sender.push(ticket, [1]).exception(), AbortedError)
    ticket = meeting_at(sender, request)
    sender.client.release(ticket)
    assert isinstance(receiver.pull(ticket, [1]).exception(), AbortedError)


def test_a_push_that_never_comes_or_stalls_times_out(allocate, far):
    sender, receiver = allocate(), allocate(far)
    with pytest.raises(TransferError, match=r"did not come within 0\.2 s"):
        receiver.finished(receiver.expect([1], timeout=0.2)).result()
    ticket = receiver.expect([1], timeout=1)
    push = sender.push(ticket, [1], layers=1)
    with pytest.raises(TransferError, match="no progress for 1 s"):
        receiver.finished(ticket).result()
    assert isinstance(push.exception(), TransferError)


def test_a_slow_sender_outlasts_the_links_time_out_and_the_lease(allocate, start_node):
    sender, receiver = (allocate(start_node(lease=1, timeout=1)) for _ in range(2))
    fill(sender, [1], "a")
    ticket = receiver.expect([2], timeout=60)
    push = sender.push(ticket, [1], layers=1)
    assert not wait([push], timeout=2.5).done
    sender.advance(ticket)
    push.result()
    assert holds(receiver, [2], "a")


def test_a_hold_keeps_a_push_past_its_lease(allocate, start_node, request):
    node = start_node(lease=1)
    sender, receiver = allocate(node), allocate(node)
    ticket = meeting_at(sender, request)
    receiver.client.hold(ticket)
    fill(sender, [1], "a")
    push, unheld = sender.push(ticket, [1]), sender.push(sender.client.meeting("other"), [1])
    assert isinstance(unheld.exception(), TicketError)
    assert not wait([push], timeout=1).done
    receiver.pull(ticket, [2]).result()
    assert holds(receiver, [2], "a")


def test_no_success_while_the_receiver_is_stopped(allocate, start_node):
    node = start_node()
    sender, receiver = allocate(), allocate(node)
    fill(sender, [1, 2], "a")
    ticket = receiver.expect([3, 4])
    node.process.send_signal(signal.SIGSTOP)
    push = sender.push(ticket, [1, 2])
    assert not wait([push], timeout=1).done
    node.process.send_signal(signal.SIGCONT)
    push.result()
    assert holds(receiver, [3, 4], "a")


def test_a_canary_survives_a_push_that_was_aborted_halfway(allocate, relayed):
    nodes = relayed()
    sender, receiver = allocate(nodes.sender, BIG), allocate(nodes.receiver, BIG)
    fill(sender, ALL, "a")
    nodes.relay.stop_after(BIG.nbytes // 2)
    ticket = receiver.expect(ALL)
    push = sender.push(ticket, ALL)
    eventually(lambda: nodes.relay.stopped)
    receiver.abort(ticket)
    assert not wait([receiver.finished(ticket), push], timeout=0.3).done  # bytes are still on their way
    nodes.relay.resume()
    assert isinstance(receiver.finished(ticket).exception(), AbortedError)
    fill(receiver, ALL, "canary")
    assert isinstance(push.exception(), TransferError)
    eventually(lambda: holds_nothing(nodes.sender) and holds_nothing(nodes.receiver))
    assert holds(receiver, ALL, "canary")


def test_a_canary_survives_when_one_rank_of_two_fails(allocate, daemon, far, shared_daemons):
    senders, receiver = [rank_of(allocate, on, n, 2) for n, on in enumerate(shared_daemons)], allocate(far)
    ticket = receiver.expect([1])
    pushes = [sender.push(ticket, [1], layers=1) for sender in senders]
    eventually(lambda: all(node.status().claims for node in shared_daemons))
    senders[0].abort(pushes[0])
    assert isinstance(receiver.finished(ticket).exception(), TransferError)
    fill(receiver, [1], "canary")
    senders[1].advance(ticket)
    assert all(isinstance(push.exception(), TransferError) for push in pushes)
    assert holds(receiver, [1], "canary")


@pytest.mark.parametrize("layers", [2, 3])
def test_a_killed_senders_push_arrives_only_if_it_was_complete(
    allocate, worker, daemon, far, layers, request
):
    receiver = allocate(far)
    ticket = meeting_at(receiver, request)
    with worker(daemon) as sender:
        sender.call("start_push", ticket, [1, 2], "a", layers)
        eventually(lambda: daemon.status().offers)
        os.kill(sender.call("pid"), signal.SIGKILL)
    eventually(lambda: daemon.status().clients == (far is daemon))
    error = receiver.pull(ticket, [3, 4]).exception()
    assert holds(receiver, [3, 4], "a") and not error if layers == 3 else isinstance(error, TicketError)


@pytest.mark.parametrize(("sending", "receiving"), [(8, 2), (2, 8), (1, 4)])
def test_ranks_on_two_daemons_push_to_ranks_on_two_daemons(
    allocate, shared_daemons, sending, receiving, request
):
    senders, receivers = (
        [rank_of(allocate, shared_daemons[rank % 2], rank, count) for rank in range(count)]
        for count in (sending, receiving)
    )
    ticket = meeting_at(senders[0], request)
    futures = [receiver.pull(ticket, [9, 8]) for receiver in receivers]
    for rank, sender in enumerate(senders):
        fill(sender, [1, 2], "a", first_head=rank * 4 // sending)
        futures.append(sender.push(ticket, [1, 2]))
    assert not any(future.exception() for future in futures)
    for rank, receiver in enumerate(receivers):
        assert holds(receiver, [9, 8], "a", first_head=rank * 4 // receiving)
