"""Each limit of docs/protocol.md, at it and just past it, on a daemon whose memory is capped."""

import gc
import resource
import socket
import threading
import weakref
from contextlib import suppress

import msgspec
import numpy as np
import pytest
import zmq

from kvd import AbortedError, CapacityError, Client, HandshakeError, InvalidRequestError, Layout, TicketError
from kvd.cli.scratch import free_port_pair, loopback_peer
from kvd.client.calls import Call
from kvd.handoff.board import Board
from kvd.peer.keys import Keyring
from kvd.peer.messages import OpenLane
from kvd.protocol import limits
from kvd.protocol import messages as m
from kvd.protocol.codec import encode
from kvd.protocol.errors import Failure
from kvd.protocol.paths import Sockets
from kvd.protocol.ticket import Meeting, parse_ticket
from tests.fuzzing import capped_daemon, plain, raw_client, require_sound
from tests.in_process import Node, on_a_loop
from tests.support import LAYOUT, eventually, holds, holds_nothing, keys_of, offered
from tests.test_bad_messages import ask, dial

TINY = Layout(layers=1, blocks=1, heads=1, block_size=1, head_size=1, dtype="uint8")


@pytest.fixture(scope="module")
def capped(key_file):
    with capped_daemon(handoff={"lease": 3600}, peer=loopback_peer(key_file) | {"timeout": 60}) as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def cache(capped):
    """A bystander, who is served afterwards."""
    with Client(capped.runtime_dir) as client:
        yield (made := client.allocate(LAYOUT, model="m"))
        made.pull(offered(made, [1]), [2]).result()
        assert holds(made, [2], "a")
    eventually(lambda: holds_nothing(capped) and not capped.status().clients)
    require_sound(capped)


@pytest.fixture
def raw(capped):
    with raw_client(capped) as client:
        yield client


@pytest.fixture
def client(capped):
    with Client(capped.runtime_dir) as made:
        yield made


def refusal(raw, request):
    """Why the daemon refuses it, if it does."""
    raw.input.send(encode(request))
    first = raw.receive_results()[0]
    if not first.last:
        raw.amend(m.Abort(first.id))
        raw.receive_results()
    return first.failure and first.failure.message


def test_blocks_in_a_request(raw, cache):
    most = bytes(4 * limits.BLOCKS_PER_REQUEST)
    assert not refusal(raw, m.Offer(1, [cache.handle], most, b""))
    assert "blocks" in refusal(raw, m.Offer(2, [cache.handle], most + bytes(4), b""))


def test_keys_in_a_request(raw, cache):
    keys = keys_of("a", limits.KEYS_PER_REQUEST + 1)
    assert not refusal(raw, m.Lookup(1, cache.handle, keys[1:]))
    assert "65536" in refusal(raw, m.Lookup(2, cache.handle, keys))
    with pytest.raises(CapacityError, match="the limit is 65,536"):
        cache.lookup(keys)


@pytest.mark.parametrize(
    ("name", "question", "most"),
    [
        ("input", m.Lookup(1, "none", []), limits.MESSAGE_BYTES),
        ("output", m.Subscribe(), limits.SMALL_MESSAGE_BYTES),
        ("health", m.Heartbeat(), limits.SMALL_MESSAGE_BYTES),
    ],
)
def test_the_size_of_a_message(raw, name, question, most):
    def padded(nbytes):
        envelope = len(encode(plain(question) | {"padding": bytes(nbytes - 100)})) - (nbytes - 100)
        return encode(plain(question) | {"padding": bytes(nbytes - envelope)})

    dealer = getattr(raw, name)
    with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
        dealer.send(padded(most))
        assert (raw.health if name == "health" else raw.output).recv()
        assert not hang_ups.poll(0)
        dealer.send(padded(most + 1))
        assert hang_ups.poll(30_000)
        dealer.disable_monitor()


def test_unfinished_requests_of_a_client(raw):
    for id in range(limits.REQUESTS_PER_CLIENT + 1):
        raw.send(Call(m.HoldPush(id, Meeting("never"))))
    (result,) = raw.receive_results()
    assert (result.id, result.failure.kind) == (limits.REQUESTS_PER_CLIENT, "CapacityError")


def test_caches_of_a_client(client):
    arena = client.make_arena(TINY.nbytes)
    for _ in range(limits.CACHES_PER_CLIENT):
        client.allocate(TINY, model="m", arena=arena)
    with pytest.raises(CapacityError, match="256 caches"):
        client.allocate(TINY, model="m", arena=arena)


def test_clients(capped, stack):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def greeting():
        connection = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.connect(str(Sockets(capped.runtime_dir).memory))
        return msgspec.msgpack.decode(connection.recv(4096), type=m.Welcome | m.Goodbye)

    assert all(isinstance(greeting(), m.Welcome) for _ in range(limits.CLIENTS - 1))  # and the bystander
    assert greeting().failure.kind == "CapacityError"
    stack.close()


def test_ranks_and_shards(client):
    last = client.allocate(TINY, model="m", rank=limits.RANKS - 1, ranks=limits.RANKS)
    with pytest.raises(InvalidRequestError, match="from 1 to 1024"):
        client.allocate(TINY, model="m", ranks=limits.RANKS + 1)
    ticket = client.offer([last.handle] * limits.RANKS, [0])
    assert len(parse_ticket(ticket).shards) == limits.RANKS
    with pytest.raises(TicketError, match="1024"):
        last.pull(ticket | {"shards": ticket["shards"] + ticket["shards"][:1]}, [0]).result()
    with pytest.raises(InvalidRequestError, match="1024"):
        client.offer([last.handle] * (limits.RANKS + 1), [0])
    client.abort(ticket)


def test_daemons_in_a_ticket():
    shards = [{"boot": "0" * 32, "generation": 0, "secret": f"{n:032}"} for n in range(17)]
    assert len(parse_ticket({"blocks": 1, "shards": shards[1:]}).offers()) == limits.DAEMONS_PER_TICKET
    with pytest.raises(TicketError, match="more than 16"):
        parse_ticket({"blocks": 1, "shards": shards})


def test_model_name_and_fingerprint(client):
    client.allocate(TINY, model="m" * (limits.FINGERPRINT_BYTES - 100))
    with pytest.raises(InvalidRequestError, match="exceed 32768 bytes"):
        client.allocate(TINY, model="m" * limits.FINGERPRINT_BYTES)


def test_inbound_lanes(capped, key_file):
    with zmq.Context() as context, dial(context, capped, Keyring(key_file).newest) as link:
        assert all(ask(link, OpenLane(1)).lane_pass for _ in range(limits.INBOUND_LANES))
        assert ask(link, OpenLane(1)).failure.kind == "CapacityError"


def test_peers_that_are_being_dialled(cache, stack):
    """Tickets may name any number of boots. All of these name one silent port, which is the test's own."""
    port = free_port_pair()
    silent = stack.enter_context(socket.create_server(("127.0.0.1", port + 1), backlog=2 * limits.PEERS))
    shard = {"generation": 0, "secret": "0" * 32, "peer": f"127.0.0.1:{port}"}
    pulls = [
        cache.pull({"blocks": 1, "shards": [shard | {"boot": f"{n:032}"}]}, [], start=1)
        for n in range(limits.PEERS + 1)
    ]
    with pytest.raises(CapacityError, match="256 peers"):
        pulls.pop().result()
    assert not any(pull.done() for pull in pulls)
    silent.close()
    assert all(pull.exception() for pull in pulls)


def test_blocks_count_for_each_cache_of_a_request(raw, cache):
    """Or one message of 4 MiB would cost the daemon 8 GiB."""
    most = bytes(4 * limits.BLOCKS_PER_REQUEST)
    for request in (
        m.Offer(1, [cache.handle] * limits.RANKS, most, b""),
        m.Save(2, [cache.handle] * limits.RANKS, keys_of("a", 2**16), most[: 4 << 16], 0),
    ):
        assert "the limit is" in refusal(raw, request)


def test_a_refusal_that_quotes_long_values_spares_the_link(allocate, shared_daemons):
    ours, theirs = ({"config": letter * 20_000} for letter in "\1\2")
    sender = allocate(fingerprint=ours)
    ticket = sender.offer([1])
    with pytest.raises(HandshakeError, match="differ in 'fingerprint config'"):
        allocate(shared_daemons[1], fingerprint=theirs).pull(ticket, [1]).result()
    assert shared_daemons[1].status().peer.links
    sender.abort(ticket)


def test_the_ticket_of_the_most_ranks_crosses_a_link(shared_daemons, stack):
    clients = [stack.enter_context(Client(shared_daemons[0].runtime_dir)) for _ in range(4)]
    meeting, pushes = clients[0].meeting("most-ranks"), []
    for first, client in enumerate(clients):
        arena = client.make_arena(TINY.nbytes)
        for rank in range(first, limits.RANKS, len(clients)):
            cache = client.allocate(
                TINY, model="m", arena=arena, rank=rank, ranks=limits.RANKS, total_heads=1
            )
            pushes.append(cache.push(meeting, [0]))
    receiver = stack.enter_context(Client(shared_daemons[1].runtime_dir)).allocate(TINY, model="m")
    receiver.pull(meeting, [0]).result()
    assert not any(push.exception() for push in pushes)


def test_a_remembered_end_keeps_nothing_of_its_callers(cache):
    """An exception that was raised refers to each frame that it passed, and so to their variables."""

    def fail():
        tensor = np.zeros(1)
        cache.abort(ticket := cache.offer([1]))
        for _ in range(2):  # while it is live, and once it is remembered
            with suppress(AbortedError):
                cache.finished(ticket).result()
        return weakref.ref(tensor)

    tensor = fail()
    cache.lookup([])  # the client's thread has gone on
    gc.collect()
    assert tensor() is None


def test_a_transfer_id(client):
    client.meeting("~" * 256)
    for id in ("~" * 257, "", "a b", "é"):
        with pytest.raises(TicketError, match="transfer_id"):
            client.meeting(id)


def test_watches(raw, cache):
    for id in range(limits.WATCHES + 1):
        raw.send(Call(m.Watch(id, cache.handle)))
        (result,) = raw.receive_results()
        assert bool(result.failure) == (id == limits.WATCHES)
    assert result.failure.kind == "CapacityError"


@on_a_loop
async def test_meetings():
    board = Board(lease=3600)
    for id in range(limits.MEETINGS + 1):
        board.call_off(str(id), Failure("AbortedError", "called off"))
    with pytest.raises(AbortedError):
        await board.collect("1", 0)
    assert await board.collect("0", 0) is None


@on_a_loop
async def test_saves_that_wait_for_the_disk(tmp_path):
    async with Node(blocks=1100, disk=tmp_path) as node:
        stall, cache = threading.Event(), node.cache(story="a")
        stalled = node.store._disk.chore(stall.wait, 60)
        for story in range(1025):
            assert (await node.store.save([cache], keys_of(story, 1), np.arange(1), 0)).held == 1
        counts = node.store.status().unwritten, node.tier("disk").dropped
        stall.set()
        await stalled
        assert counts == (1024, 1)
