"""Spoilt messages on each socket of a live daemon. Each is carried out or refused, and none meets a bug."""

import socket
import struct
from contextlib import closing, suppress

import msgspec
import numpy as np
import pytest
import zmq
from hypothesis import given

from kvd import Client, DaemonDeadError
from kvd.cli.scratch import loopback_peer
from kvd.client.calls import Call
from kvd.memory.blocks import pack_blocks
from kvd.memory.host import HostArena
from kvd.memory.plan import End
from kvd.peer import messages as peer
from kvd.peer.keys import Keyring
from kvd.peer.seals import Aegis
from kvd.peer.wire import Wire
from kvd.protocol import inspection
from kvd.protocol import messages as m
from kvd.protocol.claims import Claim, Progress, Read
from kvd.protocol.codec import encode
from kvd.protocol.errors import Failure
from kvd.protocol.groups import GroupTicket
from kvd.protocol.spec import CacheSpec, Seat
from kvd.protocol.ticket import Meeting, parse_ticket
from tests.ends import noise
from tests.fuzzing import capped_daemon, chances, garble, plain, raw_client, require_sound, seeded, spoil
from tests.support import LAYOUT, eventually, holds, holds_nothing, offered
from tests.test_bad_messages import ask, dial, open_lane

SPEC = CacheSpec(LAYOUT, "m", {}, 0, 1, LAYOUT.heads, whole_pages=False)
HEADER = struct.Struct("!?Q")  # of a record
JOIN = m.Join(1, GroupTicket("0" * 32, size=1, max_bytes=64), rank=0)
KEYS, SOURCE, TARGET = [b"one", b"two"], pack_blocks([1, 2]), pack_blocks([3, 4])


@pytest.fixture(scope="module")
def lone():
    """With no [peer] table, it dials nobody whatever a ticket says."""
    with capped_daemon() as daemon:
        yield daemon
        eventually(lambda: holds_nothing(daemon) and not daemon.status().caches)


@pytest.fixture(scope="module")
def client(lone):
    with raw_client(lone) as made, closing(HostArena.create(LAYOUT.nbytes)) as arena:
        made.send(Call(m.Adopt(1, "own", "cpu", SPEC), fd=arena.fd))
        assert not made.receive_memory()[0].failure
        yield made


def require_no_bug(failure):
    """Not by its kind, since a failure of an unknown kind that a peer left at a meeting comes back as one."""
    assert not failure or "internal error" not in failure.message, failure


def requests(id, ticket, meeting):
    return [
        m.Offer(id, ["own"], SOURCE, b"", True, False, request_id="r", traceparent="00"),
        m.Pull(id, "own", ticket, TARGET, 0, b"", 0),
        m.Push(id, "own", meeting, 2, SOURCE, 1, b""),
        m.Expect(id, "own", meeting, TARGET, 0, b"", 0, 5.0),
        m.Hold(id, ticket),
        m.Release(id, ticket),
        m.HoldPush(id, meeting),
        m.ReleasePush(id, meeting),
        m.Save(id, ["own"], KEYS, SOURCE, 0, tenant=b"salt", adapter=("tuned", b"one"), images_from=1),
        m.Lookup(id, "own", KEYS),
        m.Reserve(id, "own", KEYS),
        m.ReserveAny(id, "own", KEYS),
        m.Load(id, "own", KEYS, TARGET, 0),
        m.Reset(id, "ram", "m"),
        m.ResetMultimodal(id, None, "m"),
        m.LoadAdapter(id, "m", "tuned", b"two"),
        m.Watch(id, "own"),
        m.Free(id, "another's"),
    ]


def results_until(client, ids):
    """Every result up to the ends of these requests."""
    results = []
    while ids - {result.id for result in results if result.last}:
        results += client.receive_results()
    return results


@seeded(500)
@given(chance=chances)
def test_each_request_ends_once(lone, client, chance):
    client.send(Call(m.Offer(1, ["own"], SOURCE, b"")))
    (offer,) = client.receive_results()
    meeting, ids = Meeting(offer.value.shards[0].secret), {1}
    for id in range(2, chance.randint(3, 6)):
        request = chance.choice(requests(id, offer.value, meeting))
        client.input.send(encode(spoil(chance, request)))
        if isinstance(request, m.Push | m.Watch):
            for amendment in m.Retell(id, KEYS), m.Advance(id, b"", None):
                client.input.send(encode(spoil(chance, amendment)))
        ids.add(id)
    client.send(Call(m.Lookup(8, "own", [])))
    results = results_until(client, {8})  # so that they have begun
    for id in ids:
        client.amend(m.Abort(id))
    results += results_until(client, ids - {result.id for result in results if result.last})
    client.send(Call(m.Lookup(9, "own", [])))
    results += results_until(client, {9})
    for result in results:
        require_no_bug(result.failure)
    assert sorted(result.id for result in results if result.last) == [*sorted(ids), 8, 9]
    require_sound(lone)


def test_a_malformed_advance_does_not_end_its_push_while_the_blocks_are_offered(lone, client):
    client.send(Call(m.Push(1, "own", Meeting("malformed"), 2, SOURCE, 0, b"")))
    client.input.send(encode(m.Advance(1, b"", -1)))
    assert results_until(client, {1})[-1].failure
    assert holds_nothing(lone)


@seeded(200)
@given(chance=chances)
def test_the_memory_socket(lone, chance):
    spec = msgspec.structs.replace(SPEC, layout=LAYOUT.in_order("BLNHC"), tokens_per_key=2, total_layers=3)
    adopt = m.Adopt(1, "new", "cpu", spec, LAYOUT.nbytes)
    message = spoil(chance, chance.choice([adopt] * 8 + [m.Create(1, 99, "cpu"), m.Sleep(1, ["a"]), JOIN]))
    group = message["group"] if isinstance(message.get("group"), dict) else {}
    if group.get("size") in (2, 3, 5):
        return  # it would wait for the others
    if (message.get("nbytes") or group.get("max_bytes")) in (2**31 - 1, 2**31, 2**32):
        return  # it might get them
    with raw_client(lone) as client, closing(HostArena.create(LAYOUT.nbytes)) as arena:
        socket.send_fds(client.memory, [encode(message)], [arena.fd])
        result, fd = client.receive_memory()
        require_no_bug(result.failure)
        if fd is not None:
            HostArena(fd).close()
        elif message["type"] == "Adopt" and not result.failure:  # what is accepted must be usable
            handle, keys = message["handle"], KEYS[: 2 if message["spec"].get("tokens_per_key") else 1]
            for request in m.Save(2, [handle], keys, bytes(4), 0), m.Load(3, handle, keys, bytes(4), 0):
                client.send(Call(request))
                require_no_bug(results_until(client, {request.id})[-1].failure)
            client.send(Call(m.Free(4, handle)))
            results_until(client, {4})
    require_sound(lone)


@seeded(200)
@given(chance=chances)
def test_garbled_bytes_and_questions(lone, chance):
    questions = [m.GetStatus(), m.AreYouReady(), m.Heartbeat(probe=1.0), inspection.Explain("r")]
    question = spoil(chance, chance.choice(questions))
    with raw_client(lone) as client, suppress(DaemonDeadError):
        for dealer in (client.health, client.output):
            dealer.send(encode(question))
            dealer.send(garble(chance, encode(question)))
        client.input.send(garble(chance, encode(m.Save(1, ["none"], KEYS, SOURCE, 0))))
        client.send(Call(m.Lookup(2**40, "none", [])))
        for result in results_until(client, {2**40}):
            require_no_bug(result.failure)
        client.memory.send(garble(chance, encode(m.Adopt(1, "new", "cpu", SPEC))))
        require_no_bug(client.receive_memory()[0].failure)
    require_sound(lone)


@pytest.fixture(scope="module")
def listener(key_file):
    """A daemon with a cache and a link to it. It has no reason to dial."""
    with (
        capped_daemon(peer=loopback_peer(key_file)) as daemon,
        Client(daemon.runtime_dir) as client,
        zmq.Context() as context,
        dial(context, daemon, Keyring(key_file).newest) as link,
    ):
        link.linger, link.rcvtimeo = 0, 30_000
        yield daemon, client.allocate(LAYOUT, model="m"), link
        cache = client.allocate(LAYOUT, model="m")
        cache.pull(offered(cache, [1]), [2]).result()
        assert holds(cache, [2], "a")
        eventually(lambda: holds_nothing(daemon))


def claim_of(ticket, token):
    (shard,) = parse_ticket(ticket).shards
    return Claim(token, shard.secret, (shard.generation,), SPEC.meaning, b"", 2, 0, 1, (0, 3), 4)


@seeded(400)
@given(chance=chances)
def test_each_request_of_a_peer_is_answered(listener, chance):
    daemon, cache, link = listener
    claim = claim_of(ticket := cache.offer([1, 2]), "token")
    failure, secret = Failure("TransferError", "why"), claim.secret
    choices = [
        peer.ClaimOffer(1, claim),
        peer.Hello(1, m.VERSION, "", peer.Terms("tcp", True), b"challenge"),
        peer.OpenLane(1),
        peer.Finish(1, "token", True),
        peer.Renew(1, secret, "token"),
        peer.Decline(1, secret, failure),
        peer.AwaitProgress(1, "token", [Progress(9, 9, 9)], 0.0),
        peer.Post(1, secret, parse_ticket(ticket), Seat(0, 1, 1)),
        peer.Collect(1, secret, 0.0),
        peer.CallOff(1, secret, failure),
    ]
    for _ in range(3):
        request = chance.choice(choices + choices[:1] * 3)
        require_no_bug(ask(link, spoil(chance, request, keep=("type", "id", "seconds"))).failure)
    cache.abort(ticket)
    cache.finished(ticket).exception(30)
    require_sound(daemon)


@pytest.fixture(scope="module")
def lane(listener):
    daemon, _, link = listener
    lane_pass = ask(link, peer.OpenLane(1)).lane_pass
    with open_lane(daemon, lane_pass.password)[0] as connection:
        yield Wire(connection, *map(Aegis, lane_pass.keys))


@seeded(200)
@given(chance=chances)
def test_a_spoilt_read_is_refused_and_the_lane_goes_on(listener, lane, chance):
    daemon, cache, link = listener
    claim = claim_of(ticket := cache.offer([1, 2]), "token")
    assert ask(link, peer.ClaimOffer(1, claim)).grant
    good = plain(peer.LaneRead(Read("token", 0, (0, 2), (0, 3), (0, 4)), (0, 1, 2)))
    spoilt = spoil(chance, good)
    lane.send_message(spoilt)
    is_kv, nbytes = HEADER.unpack(lane.connection.recv(HEADER.size, socket.MSG_PEEK | socket.MSG_WAITALL))
    if is_kv:
        _, _, *spans = spoilt["read"][:5]
        positions, layers, heads = (stop - start for start, stop in spans)
        assert all(0 <= span[0] < span[1] <= most for span, most in zip(spans, (2, 3, 4), strict=True))
        assert nbytes == positions * layers * heads * LAYOUT.block_size * LAYOUT.row_bytes
        lane.receive(End(noise(LAYOUT.nbytes), LAYOUT, np.arange(positions), (0, layers), (0, heads)))
    else:
        assert encode(spoilt) != encode(good)
        require_no_bug(msgspec.msgpack.decode(lane.receive(), type=Failure))
    cache.abort(ticket)
    cache.finished(ticket).exception(30)
    require_sound(daemon)
