"""Nonsense on each of a daemon's sockets is refused, and the next good request works."""

import os
import random
import socket
import struct
from contextlib import suppress

import msgspec
import psutil
import pytest
import zmq

from kvd import DaemonDeadError, HandshakeError
from kvd.client.calls import Call
from kvd.client.connection import Connection
from kvd.peer import opening
from kvd.peer.keys import Keyring
from kvd.peer.messages import ClaimOffer, Hello, LaneRead, OpenLane, Reply, Terms
from kvd.peer.seals import Aegis
from kvd.peer.wire import Wire
from kvd.protocol.address import Address
from kvd.protocol.claims import Claim, Read
from kvd.protocol.codec import encode
from kvd.protocol.errors import Failure
from kvd.protocol.messages import VERSION, Adopt, Offer, Pull
from kvd.protocol.paths import Sockets
from kvd.protocol.spec import CacheSpec
from kvd.protocol.ticket import parse_ticket
from tests.ends import noise, whole
from tests.support import LAYOUT, eventually, holds, offered

SPEC = CacheSpec(LAYOUT, "m", {}, 0, 1, LAYOUT.heads)
ZMTP_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
NONSENSE = [
    random.Random(0).randbytes(50_000),
    b"GET / HTTP/1.1\r\nHost: kvd\r\n\r\n",
    ZMTP_GREETING + b"\x04\x29\x05REA",  # a truncated frame
    ZMTP_GREETING + b"\x06" + struct.pack("!Q", 2**40),  # a huge length
    b"\xdd\xff\xff\xff\xff",  # msgpack: an array of 2**32 - 1 items
    b"\x81\xa1x" + b"\x91" * 50_000,  # msgpack, nested deep
]


@pytest.fixture
def context():
    made = zmq.Context()
    yield made
    made.destroy(linger=0)


@pytest.fixture
def connection(context, daemon):
    """A client's sockets, with none of the client's own checks."""
    made = Connection(context, Sockets(daemon.runtime_dir))
    assert made.receive_results() == []
    yield made
    made.close()


@pytest.fixture(autouse=True)
def still_serves(allocate, daemon, shared_daemons):
    sender, receiver = allocate(), allocate(shared_daemons[1])
    process = psutil.Process(daemon.process.pid)
    before = process.memory_info().rss
    yield
    receiver.pull(offered(sender, [1]), [2]).result()
    assert holds(receiver, [2], "a")
    assert process.memory_info().rss - before < 64 << 20


@pytest.mark.parametrize("name", ["data", "input", "output", "health", "memory", "control", "lanes"])
def test_raw_nonsense(daemon, name):
    control = Address.parse(daemon.status().peer.address)
    for data in NONSENSE:
        if name in ("control", "lanes"):
            raw = socket.create_connection(control if name == "control" else control.lanes)
        else:
            raw = socket.socket(
                socket.AF_UNIX, socket.SOCK_SEQPACKET if name == "memory" else socket.SOCK_STREAM
            )
            raw.connect(str(getattr(Sockets(daemon.runtime_dir), name)))
        with raw, suppress(OSError):  # it may hang up at any point
            raw.sendall(data)
            raw.shutdown(socket.SHUT_WR)
            while raw.recv(4096):  # until the daemon hangs up
                pass


def test_nonsense_in_good_frames(connection, context, daemon):
    asker = context.socket(zmq.DEALER)
    asker.connect(f"ipc://{Sockets(daemon.runtime_dir).data}")
    for dealer in (connection.input, connection.health, asker):
        for data in (*NONSENSE, b""):
            dealer.send(data)
            dealer.send_multipart([data, data])
    connection.input.send(encode({"type": "Launch", "id": 7}))
    (result,) = connection.receive_results()
    assert (result.id, result.failure.kind) == (7, "InvalidRequestError")
    assert "Launch" in result.failure.message


def test_a_client_writes_only_to_its_own_caches(connection, allocate):
    victim = allocate()
    ticket = victim.offer([1])
    connection.send(Call(Pull(1, victim.handle, parse_ticket(ticket), bytes(4), 0, b"", 0)))
    assert "not this client's" in connection.receive_results()[0].failure.message
    connection.send(Call(Offer(2, [victim.handle], b"odd", b"")))
    assert "32-bit block ids" in connection.receive_results()[0].failure.message
    victim.abort(ticket)


def test_memory_that_could_shrink_is_not_adopted(connection):
    unsealed = os.memfd_create("unsealed")
    os.ftruncate(unsealed, LAYOUT.nbytes)
    for fd, message in ((unsealed, "sealed"), (None, "exactly one descriptor")):
        connection.send(Call(Adopt(1, "handle", "cpu", SPEC), fd=fd))
        assert message in connection.receive_memory()[0].failure.message
    os.close(unsealed)


def test_a_client_that_is_sent_away_loses_its_offers_first(connection, allocate, daemon):
    connection.send(Call(Offer(1, [allocate().handle], bytes(4), b"")))
    assert connection.receive_results()[0].value
    connection.memory.send(b"nonsense")
    with pytest.raises(DaemonDeadError, match="malformed"):
        connection.receive_memory()
    assert daemon.status().offers == 0


def test_a_client_of_another_version_is_told_both(allocate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kvd.client.connection.VERSION", VERSION + 1)
        with pytest.raises(HandshakeError, match=f"the daemon has {VERSION}, the client has {VERSION + 1}"):
            allocate(wait=0).offer([1])


def dial(context, daemon, key, own_keys=None):
    link = context.socket(zmq.DEALER)
    link.curve_publickey, link.curve_secretkey = own_keys or (key.curve_public, key.curve_secret)
    link.curve_serverkey = key.curve_public
    link.connect(f"tcp://{daemon.status().peer.address}")
    return link


def ask(link, request):
    link.send(encode(request))
    return msgspec.msgpack.decode(link.recv(), type=Reply)


def test_a_peer_of_another_version_is_told_both(context, daemon, key_file):
    link = dial(context, daemon, Keyring(key_file).newest)
    for data in NONSENSE:
        link.send(data)
    failure = ask(link, Hello(1, VERSION + 1, daemon.status().boot)).failure
    assert failure.kind == "HandshakeError"
    assert f"the sender has {VERSION}, the receiver has {VERSION + 1}" in failure.message


def test_a_peer_from_before_encryption_is_told_to_upgrade(context, daemon, key_file):
    hello = {"type": "Hello", "id": 1, "version": VERSION, "boot": ""}
    failure = ask(dial(context, daemon, Keyring(key_file).newest), hello).failure
    assert failure.kind == "HandshakeError"
    assert "too old to encrypt" in failure.message


def test_the_public_key_alone_opens_no_link(context, daemon, key_file):
    link = dial(context, daemon, Keyring(key_file).newest, own_keys=zmq.curve_keypair())
    link.send(encode(Hello(1, VERSION, daemon.status().boot, Terms("tcp", True))))
    assert not link.poll(500)


def open_lane(daemon, password):
    lane = socket.create_connection(Address.parse(daemon.status().peer.address).lanes)
    lane.sendall(opening.OPENING.pack(opening.ENTER, password))
    return lane, lane.recv(32, socket.MSG_WAITALL)


def test_a_lane_needs_a_pass_which_is_good_once_and_has_keys_of_its_own(context, daemon, key_file):
    link = dial(context, daemon, Keyring(key_file).newest)
    first, second = (ask(link, OpenLane(1)).lane_pass for _ in range(2))
    assert len({*first.keys, *second.keys}) == 4
    for password, expected in ((bytes(32), b""), (first.password, first.response), (first.password, b"")):
        lane, response = open_lane(daemon, password)
        lane.close()
        assert response == expected


def test_a_lane_gives_nothing_outside_its_claim(allocate, context, daemon, key_file):
    key, sender = Keyring(key_file).newest, allocate()
    (shard,) = parse_ticket(ticket := offered(sender, [1, 2])).shards
    claim = Claim("token", shard.secret, (shard.generation,), SPEC.meaning, b"", 2, 0, 1)
    link = dial(context, daemon, key)
    assert ask(link, ClaimOffer(1, claim)).grant
    lane_pass = ask(link, OpenLane(2)).lane_pass
    lane, _ = open_lane(daemon, lane_pass.password)
    wire, target = Wire(lane, *map(Aegis, lane_pass.keys)), whole(noise(LAYOUT.nbytes), LAYOUT, [0, 1])
    good = Read("token", 0, (0, 2), (0, 3), (0, 4))

    def read(**changes):
        wire.send_message(LaneRead(msgspec.structs.replace(good, **changes), (0, 1, 2)))
        refusal = wire.receive(target)
        return refusal and msgspec.msgpack.decode(refusal, type=Failure)

    with lane:
        for changes in (
            {"token": "guess"},
            *({"shard": shard} for shard in (-1, 1)),
            *(
                {axis: span}
                for axis in ("positions", "layers", "heads")
                for span in ((-1, 1), (0, 5), (1, 1))
            ),
        ):
            assert isinstance(read(**changes), Failure), changes
        assert read() is None
        lane.sendall(struct.pack("!?Q23x", False, 2**40))
        assert lane.recv(1) == b""
    sender.abort(ticket)
    eventually(sender.finished(ticket).done)
