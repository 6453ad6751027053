"""Pulls between daemons: addresses, trust, and links that fail."""

import re
import signal
import socket
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from kvd import AbortedError, HandshakeError, InvalidRequestError, TicketError, TransferError
from kvd.cli.scratch import ScratchDaemon, free_port_pair
from kvd.peer.keys import write_key_file
from tests.support import ALL, BIG, eventually, holds, holds_nothing, offered, untouched, with_shard


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
def test_ipv4_ipv6_and_names_work(allocate, start_node, host):
    sender, receiver = (allocate(start_node(listen=f"{host}:{free_port_pair()}")) for _ in range(2))
    ticket = offered(sender, [1, 2])
    assert ticket["shards"][0]["peer"].startswith(host)
    receiver.pull(ticket, [3, 4]).result()
    assert holds(receiver, [3, 4], "a")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_an_address_that_allow_excludes_is_never_dialled(allocate, start_node, host):
    receiver = allocate(start_node(allow=["127.0.0.2/32"]))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        ticket = with_shard(
            own := receiver.offer([0]), boot="0" * 32, peer=f"{host}:{listener.getsockname()[1]}"
        )
        receiver.client.hold(ticket)
        receiver.client.release(ticket)
        with pytest.raises(HandshakeError, match=r"peer\.allow excludes"):
            receiver.pull(ticket, [1]).result()
        with pytest.raises(BlockingIOError):
            listener.accept()
    receiver.pull(own, [1]).result()


def test_a_daemon_with_no_peer_table_opens_no_port_and_dials_nobody(allocate, stack):
    alone, sender = stack.enter_context(ScratchDaemon()), allocate()
    with pytest.raises(TicketError, match=r"\[peer\] table"):
        allocate(alone).pull(ticket := sender.offer([1]), [1]).result()
    assert not psutil.Process(alone.process.pid).net_connections("inet")
    sender.abort(ticket)


def test_a_daemon_with_another_key_gets_nothing(allocate, start_node, tmp_path):
    write_key_file(tmp_path / "other.key")
    stranger, ticket = allocate(start_node(key_file=str(tmp_path / "other.key"))), offered(allocate(), [1])
    with pytest.raises((HandshakeError, TransferError), match="cluster key"):
        stranger.pull(ticket, [1]).result()
    assert untouched(stranger, ALL)
    allocate().pull(ticket, [1]).result()


def test_a_peer_that_is_gone_is_named_and_its_successor_is_used_at_once(allocate, start_node):
    node = start_node()
    sender, receiver = allocate(node), allocate(start_node(timeout=3600))
    receiver.pull(offered(sender, [1], "a"), [1]).result()
    old = sender.offer([1])
    node.stop(signal.SIGKILL)
    with pytest.raises(TransferError, match=re.escape(old["shards"][0]["peer"])):
        receiver.pull(old, [1]).result()
    node.start()
    with pytest.raises(TicketError, match="earlier boot"):
        receiver.pull(old, [1]).result()
    receiver.pull(offered(sender, [1], "b"), [1]).result()
    assert holds(receiver, [1], "b")


def test_lanes_are_reused_however_the_address_is_spelt(allocate, start_node):
    node = start_node(lanes=3)
    sender, receiver = allocate(node), allocate(start_node(lanes=3))
    port = node.status().peer.address.partition(":")[2]
    tickets = [with_shard(sender.offer([1]), peer=f"127.0.0.{'0' * n}1:{port}") for n in range(12)]
    for pull in [receiver.pull(ticket, [n]) for n, ticket in enumerate(tickets)]:
        pull.result()
    eventually(lambda: node.status().peer.inbound_lanes == 3)


@pytest.fixture
def halfway(allocate, relayed):
    """A pull that the relay has stopped after its first 4 MiB."""

    def start(**options):
        nodes = relayed(**options)
        nodes.offering, nodes.pulling = allocate(nodes.sender, BIG), allocate(nodes.receiver, BIG)
        nodes.ticket = offered(nodes.offering, ALL)
        nodes.relay.stop_after(4 << 20)
        nodes.pull = nodes.pulling.pull(nodes.ticket, ALL)
        eventually(lambda: nodes.relay.stopped)
        return nodes

    return start


def recovers(nodes):
    eventually(lambda: holds_nothing(nodes.sender) and holds_nothing(nodes.receiver))
    nodes.pulling.pull(offered(nodes.offering, ALL, "b"), ALL).result()
    return holds(nodes.pulling, ALL, "b")


def test_an_abort_lasts_until_the_lanes_have_stopped_writing(halfway):
    nodes = halfway()
    nodes.pulling.abort(nodes.pull)
    with pytest.raises(InvalidRequestError, match="still being filled"):
        nodes.pulling.offer([0])
    assert not nodes.pull.done()
    nodes.relay.resume()
    with pytest.raises(AbortedError):
        nodes.pull.result()
    for layer in nodes.pulling.layers:
        layer.zero_()
    with pytest.raises(TransferError):
        nodes.offering.finished(nodes.ticket).result()
    assert untouched(nodes.pulling, ALL)
    assert recovers(nodes)


def test_a_withdrawal_lasts_until_the_lanes_have_stopped_reading(halfway):
    nodes = halfway()
    nodes.offering.abort(nodes.ticket)
    with pytest.raises(TimeoutError):
        nodes.offering.finished(nodes.ticket).result(0.3)
    nodes.relay.resume()
    assert isinstance(nodes.offering.finished(nodes.ticket).exception(), AbortedError)
    assert isinstance(nodes.pull.exception(), TransferError)
    assert recovers(nodes)


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_link_fails_the_pull_and_is_dialled_again(halfway, fault):
    nodes = halfway(lease=2, timeout=1)
    nodes.pulling.client.hold(nodes.ticket)  # which must not keep the dead claim alive
    if fault == "cut":
        nodes.relay.cut()
    with pytest.raises(TransferError, match=nodes.relay.address):
        nodes.pull.result()
    nodes.relay.resume()
    assert recovers(nodes)


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_a_daemon_stops_cleanly_mid_pull(halfway, side):
    nodes = halfway(timeout=3600)
    assert getattr(nodes, side).stop() == 0
    assert nodes.pull.exception()
    assert "Traceback" not in getattr(nodes, side).log.read_text()


def test_a_transfer_is_staged_nowhere(allocate, start_node):
    """The peak of each daemon's memory, less the arenas that it maps, is the same for 1 MiB and 512 MiB."""
    layout, nodes = replace(BIG, blocks=512), [start_node(), start_node()]
    sender, near, far = allocate(nodes[0], layout), allocate(nodes[0], layout), allocate(nodes[1], layout)

    def peaks_after(count):
        for node in nodes:
            Path(f"/proc/{node.process.pid}/clear_refs").write_text("5")
        for receiver in (near, far):
            receiver.pull(sender.offer(range(count)), range(count)[::-1]).result()
        statuses = [Path(f"/proc/{node.process.pid}/status").read_text() for node in nodes]
        return [int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10 for status in statuses]

    peaks_after(1)
    for small, large in zip(peaks_after(1), peaks_after(512), strict=True):
        assert large - small < 4 << 20
