"""Blocks go back when a lease ends, and not while a live receiver wants them."""

import os
import signal
import time

import pytest

from kvd import TicketError, TransferError
from tests.support import ALL, BIG, eventually, fill, holds, holds_nothing, offered, untouched

LEASE = 1


@pytest.fixture(params=["one node", "two nodes"])
def nodes(request, start_node):
    sending = start_node(LEASE)
    return sending, sending if request.param == "one node" else start_node()


def test_an_expired_ticket_never_delivers_what_came_after(allocate, nodes):
    sender, receiver = map(allocate, nodes)
    ticket = offered(sender, [1, 2], "a")
    with pytest.raises(TicketError, match="lease of 1 s ended"):
        sender.finished(ticket).result()
    offered(sender, [1, 2], "b")
    with pytest.raises(TicketError, match="lease ended"):
        receiver.pull(ticket, [1, 2]).result()
    assert untouched(receiver, ALL)


def test_a_lease_that_ends_mid_pull_never_delivers_what_came_after(allocate, relayed):
    nodes = relayed(lease=LEASE, timeout=2)
    sender, receiver = allocate(nodes.sender, BIG), allocate(nodes.receiver, BIG)
    ticket = offered(sender, ALL, "a")
    nodes.relay.stop_after(4 << 20)
    pull = receiver.pull(ticket, ALL)
    eventually(lambda: nodes.relay.stopped)
    nodes.receiver.process.send_signal(signal.SIGSTOP)  # so that it renews nothing

    with pytest.raises(TicketError, match="lease"):
        sender.finished(ticket).result()
    for layer in sender.layers:
        layer.fill_(7)
    nodes.relay.resume()
    nodes.receiver.process.send_signal(signal.SIGCONT)

    with pytest.raises(TransferError):
        pull.result()
    assert not any((layer == 7).all(dim=-1).any() for layer in receiver.layers)
    eventually(lambda: holds_nothing(nodes.sender) and holds_nothing(nodes.receiver))


def test_a_slow_pull_renews_its_own_lease(allocate, relayed):
    nodes = relayed(lease=LEASE)
    sender, receiver = allocate(nodes.sender, BIG), allocate(nodes.receiver, BIG)
    ticket = offered(sender, ALL)
    nodes.relay.stop_after(4 << 20)
    pull = receiver.pull(ticket, ALL)
    time.sleep(3 * LEASE)
    assert not pull.done()
    nodes.relay.resume()
    pull.result()
    assert holds(receiver, ALL, "a")
    sender.finished(ticket).result()


def test_a_hold_lasts_as_long_as_its_process(allocate, worker, nodes):
    sender = allocate(nodes[0])
    with worker(nodes[1]) as receiver:
        pid = receiver.call("pid")
        ticket = offered(sender, [1])
        receiver.call("hold", ticket)
        time.sleep(3 * LEASE)
        assert not sender.finished(ticket).done()
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(TicketError, match="lease"):
        sender.finished(ticket).result()
    eventually(lambda: all(map(holds_nothing, nodes)))


def test_a_worker_that_idles_past_every_time_out_still_works(allocate, start_node):
    sender, receiver = (allocate(start_node(lease=LEASE, timeout=0.5), wait=0) for _ in range(2))
    for story in "ab":
        fill(sender, [1], story)
        receiver.pull(sender.offer([1]), [2]).result()
        assert holds(receiver, [2], story)
        time.sleep(3 * (story == "a"))
