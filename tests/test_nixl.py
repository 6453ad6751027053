"""The NIXL transport, on UCX over loopback TCP."""

import signal
import time
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from kvd import HandshakeError, TicketError, TransferError
from kvd.cli.scratch import ScratchDaemon, free_port_pair, loopback_peer
from tests.relay import Relay
from tests.support import ALL, BIG, LAYOUT, eventually, fill, holds, holds_nothing, offered, untouched

NIXL = {"transport": "nixl", "encrypt": False}


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", "lo")
        patch.setenv("UCX_TLS", "tcp")
        yield


@contextmanager
def pair(key_file, handoff, **peer):
    """The relay has the sender's lane and control link. NIXL's bytes do not pass it."""
    with ExitStack() as stack:
        relay = stack.enter_context(Relay(port := free_port_pair()))
        sender, receiver = (
            stack.enter_context(
                ScratchDaemon(handoff=handoff, peer=loopback_peer(key_file) | NIXL | peer | own)
            )
            for own in ({"listen": f"127.0.0.1:{port}", "advertise": relay.address}, {})
        )
        yield SimpleNamespace(relay=relay, sender=sender, receiver=receiver)
        assert (sender.stop(), receiver.stop()) == (0, 0)


@pytest.fixture(scope="module")
def nodes(key_file):
    with pair(key_file, {"lease": 3600, "park_after": 3600}) as started:
        yield started


@pytest.fixture
def hasty(key_file):
    with pair(key_file, {"lease": 2, "park_after": 3600}, timeout=3) as started:
        yield started


def linked(allocate, nodes, layout=BIG):
    sender, receiver = allocate(nodes.sender, layout), allocate(nodes.receiver, layout)
    receiver.pull(sender.offer([0]), [0]).result()
    return sender, receiver


def processes(node):
    """The daemon, and those that serve its READs."""
    return [daemon := psutil.Process(node.process.pid), *daemon.children()]


def reading(nodes, sender, receiver):
    """A push whose READ has begun, and whose sender has then been frozen."""
    fill(sender, ALL, "a")
    frozen, ticket = processes(nodes.sender)[::-1], receiver.expect(ALL)
    push = sender.push(ticket, ALL)
    deadline = time.monotonic() + 20
    while not receiver.layers[0][0].any():
        assert time.monotonic() < deadline
    for process in frozen:
        process.suspend()
    return ticket, push, frozen


def recovers(nodes, sender, receiver):
    eventually(lambda: holds_nothing(nodes.sender) and holds_nothing(nodes.receiver))
    receiver.pull(offered(sender, [1, 2], "again"), [3, 4]).result()
    return holds(receiver, [3, 4], "again")


def test_nixl_carries_the_bytes_and_is_named_and_takes_no_torch(allocate, nodes):
    sender, receiver = linked(allocate, nodes, replace(BIG, blocks=80))
    blocks, before = range(70), nodes.relay.lane_bytes  # more than a slice
    receiver.pull(offered(sender, blocks), blocks[::-1]).result()
    assert holds(receiver, blocks[::-1], "a") and untouched(receiver, range(70, 80))
    assert nodes.relay.lane_bytes - before < 64 << 10
    for node in (nodes.sender, nodes.receiver):
        assert (node.status().peer.transport, node.status().peer.encrypted) == ("nixl", False)
        mapped = Path(f"/proc/{node.process.pid}/maps").read_text()
        assert "libucp" in mapped and "libtorch" not in mapped


@pytest.mark.parametrize("order", ["LBHNC", "LBNHC"])
@pytest.mark.parametrize(("sending", "receiving"), [(2, 1), (1, 4)])
def test_pushes_are_resharded_and_reordered(allocate, nodes, sending, receiving, order):
    def ranks(node, count, order):
        layout = replace(BIG, blocks=8, heads=8 // count).in_order(order)
        return [allocate(node, layout, rank=rank, ranks=count, total_heads=8) for rank in range(count)]

    senders, receivers = ranks(nodes.sender, sending, "LBHNC"), ranks(nodes.receiver, receiving, order)
    ticket = receivers[0].expect([5, 2])
    pulls = [receivers[0].finished(ticket), *(other.pull(ticket, [5, 2]) for other in receivers[1:])]
    pushes = []
    for rank, sender in enumerate(senders):
        fill(sender, [1, 3], "a", first_head=rank * sender.layout.heads)
        pushes.append(sender.push(ticket, [1, 3], layers=3))
    for sender in senders:
        sender.advance(ticket)
    for future in pulls + pushes:
        future.result()
    for rank, receiver in enumerate(receivers):
        assert holds(receiver, [5, 2], "a", first_head=rank * receiver.layout.heads)
        assert untouched(receiver, [0, 1, 3, 4, 6, 7])


def test_a_parked_offer_is_read_and_no_arena_stays_registered(allocate, key_file):
    def mapped():
        everyone = processes(nodes.sender) + processes(nodes.receiver)
        return [part for process in everyone for part in process.memory_maps() if "kvd-arena" in part.path]

    with pair(key_file, {"park_after": 0.1}) as nodes:
        for story in "abc":  # new arenas, at the addresses of the old
            sender, receiver = allocate(nodes.sender, BIG), allocate(nodes.receiver, BIG)
            ticket = offered(sender, [1, 2], story)
            eventually(lambda: not any(cache.offered_blocks for cache in nodes.sender.status().caches))
            fill(sender, [1, 2], "later")
            receiver.pull(ticket, [3, 4]).result()
            assert holds(receiver, [3, 4], story) and mapped()
            sender.client.close()
            receiver.client.close()
            eventually(lambda: not mapped())


def test_an_idle_link_lets_its_buffers_go_and_makes_new_ones(allocate, hasty):
    def buffers(node):
        return [part for one in processes(node) for part in one.memory_maps() if "kvd-buffer" in part.path]

    def pull(story):
        receiver.pull(offered(sender, [1, 2], story), [3, 4]).result()
        return holds(receiver, [3, 4], story)

    sender, receiver = linked(allocate, hasty, LAYOUT)  # whose runs are short
    assert pull("a") and buffers(hasty.sender) and buffers(hasty.receiver)
    link = processes(hasty.sender)
    eventually(lambda: not buffers(hasty.sender) and not buffers(hasty.receiver))
    assert pull("b") and processes(hasty.sender) == link


def test_a_lease_that_ends_before_the_confirmation_fails_the_pull(allocate, key_file):
    with pair(key_file, {"lease": 1, "park_after": 3600}, timeout=30) as nodes:
        sender, receiver = linked(allocate, nodes)
        nodes.relay.stop_after(0)  # the receiver does not learn yet where the blocks lie
        pull = receiver.pull(ticket := offered(sender, [1, 2]), [1, 2])
        eventually(lambda: nodes.sender.status().claims)
        time.sleep(0.2)
        nodes.receiver.process.send_signal(signal.SIGSTOP)  # so that it renews nothing
        assert not wait([sender.finished(ticket)], timeout=1.5).done  # a READ may still come
        nodes.receiver.process.send_signal(signal.SIGCONT)
        nodes.relay.resume()
        assert isinstance(pull.exception(), TicketError)
        assert isinstance(sender.finished(ticket).exception(), TicketError)
        assert recovers(nodes, sender, receiver)


def test_a_read_after_the_lease_never_delivers_what_came_after(allocate, hasty):
    sender, receiver = linked(allocate, hasty)
    hasty.relay.stop_after(0)
    pull = receiver.pull(ticket := offered(sender, [1, 2]), [1, 2])
    eventually(lambda: hasty.sender.status().claims)
    time.sleep(0.2)
    hasty.receiver.process.send_signal(signal.SIGSTOP)
    assert isinstance(sender.finished(ticket).exception(), TicketError)
    fill(sender, [1, 2], "b")
    hasty.relay.resume()
    hasty.receiver.process.send_signal(signal.SIGCONT)
    assert isinstance(pull.exception(), TransferError)
    assert isinstance(receiver.pull(ticket, [1, 2]).exception(), TicketError)
    assert untouched(receiver, ALL)
    assert recovers(hasty, sender, receiver)


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL], ids=["wakes", "dies"])
def test_a_canary_survives_a_read_that_was_under_way(allocate, hasty, fate):
    sender, receiver = linked(allocate, hasty)
    ticket, push, (deputy, daemon) = reading(hasty, sender, receiver)
    receiver.abort(ticket)
    assert not wait([receiver.finished(ticket)], timeout=0.3).done
    if fate == signal.SIGKILL:
        hasty.sender.stop(fate)
    assert isinstance(receiver.finished(ticket).exception(), TransferError)
    fill(receiver, ALL, "canary")
    deputy.resume()
    hasty.sender.start() if fate == signal.SIGKILL else daemon.resume()
    assert push.exception()
    other = allocate(hasty.receiver, BIG)
    assert recovers(hasty, allocate(hasty.sender, BIG), other)
    assert holds(receiver, ALL, "canary")
    eventually(lambda: not deputy.is_running() or deputy.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("victim", ["reader", "ucx"])
def test_the_sender_outlives_a_death_within_a_read(allocate, hasty, victim):
    """The reader's death aborts UCX at the sender only now and then, so the second case does that itself."""
    sender, receiver = linked(allocate, hasty)
    _, push, (deputy, daemon) = reading(hasty, sender, receiver)
    if victim == "reader":
        hasty.receiver.stop(signal.SIGKILL)
        hasty.receiver.start()
    else:
        deputy.send_signal(signal.SIGABRT)
    deputy.resume()
    daemon.resume()
    assert push.exception()
    assert recovers(hasty, sender, allocate(hasty.receiver, BIG))
    assert hasty.sender.process.poll() is None and not deputy.is_running()


def test_neither_side_falls_back(allocate, nodes, start_node):
    tcp, nixl = allocate(start_node(encrypt=False), LAYOUT), allocate(nodes.sender, LAYOUT)
    for sender, receiver, its in ((tcp, nixl, "tcp"), (nixl, tcp, "nixl")):
        with pytest.raises(HandshakeError, match=f'peer.transport differs: the sender has "{its}"'):
            receiver.pull(ticket := offered(sender, [1]), [2]).result()
        assert untouched(receiver, [2])
        sender.abort(ticket)
