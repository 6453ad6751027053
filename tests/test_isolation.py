"""A client can touch only its own engine's arenas, and the tickets that it holds."""

import secrets
import typing
from types import SimpleNamespace

import pytest
import zmq
from msgspec.structs import replace

from kvd import TicketError
from kvd.client.calls import Call
from kvd.client.connection import Connection
from kvd.client.probe import explain
from kvd.memory.blocks import pack_blocks
from kvd.memory.host import HostArena
from kvd.protocol import messages as m
from kvd.protocol.codec import encode
from kvd.protocol.paths import Sockets
from kvd.protocol.spec import CacheSpec
from kvd.protocol.ticket import parse_ticket
from tests.support import LAYOUT, eventually, fill, holds, offered, untouched

SPEC = CacheSpec(LAYOUT, "m", {}, 0, 1, LAYOUT.heads)
BLOCK, KEYS, GUESS = pack_blocks([1]), [b"key"], "0" * 32


def needing_the_owner(handle, ticket, meeting):
    return [
        m.Pull(1, handle, ticket, BLOCK, 0, b"", 0),
        m.Expect(1, handle, meeting, BLOCK, 0, b"", 0, None),
        m.Push(1, handle, meeting, 1, BLOCK, None, b""),
        m.Load(1, handle, KEYS, BLOCK, 0),
        m.Free(1, handle),
    ]


def needing_the_handle(handle):
    return [
        m.Offer(1, [handle], BLOCK, b""),
        m.Save(1, [handle], KEYS, BLOCK, 0),
        *(kind(1, handle, KEYS) for kind in (m.Lookup, m.Reserve, m.ReserveAny)),
        m.Watch(1, handle),
    ]


class Stranger:
    """A client with none of the client's own checks."""

    def __init__(self, connection):
        self.connection, self.handle = connection, secrets.token_hex(16)
        connection.receive_results()

    def ask(self, request, fd=None):
        """Why it was refused, or None."""
        self.connection.send(Call(request, fd=fd))
        if isinstance(request, m.MemoryRequest):
            result, _ = self.connection.receive_memory()
        else:
            (result,) = self.connection.receive_results()
        return result.failure and result.failure.message

    def adopt(self, handle, sibling=None):
        arena = HostArena.create(LAYOUT.nbytes)
        return self.ask(m.Adopt(1, handle, "cpu", SPEC, sibling=sibling), arena.fd)


@pytest.fixture
def stranger(daemon):
    with zmq.Context() as context:
        connection = Connection(context, Sockets(daemon.runtime_dir))
        yield Stranger(connection)
        connection.close()


@pytest.fixture
def engine(allocate):
    """It has an offer, an unfinished push and a reservation, which must all end well after the test."""
    sender, receiver = allocate(), allocate()
    ticket, meeting = offered(sender, [1]), receiver.expect([5, 6])
    fill(sender, [2, 3], "b")
    pushed, reserved = sender.push(meeting, [2], total=2), sender.reserve(KEYS)
    reserved.found.result()
    yield SimpleNamespace(cache=sender, ticket=parse_ticket(ticket), meeting=parse_ticket(meeting))
    assert not (pushed.done() or reserved.ended)
    sender.advance(meeting, [3])
    for future in (pushed, receiver.finished(meeting), receiver.pull(ticket, [4])):
        future.result()
    assert holds(receiver, [4], "a")
    assert holds(receiver, [5, 6], "b")


def test_these_tests_try_every_request_that_names_a_cache():
    kinds = {kind for kind in typing.get_args(m.Request) if {"handle", "handles"} & {*kind.__struct_fields__}}
    assert kinds == set(map(type, needing_the_owner("", None, None) + needing_the_handle("")))


def test_a_guessed_handle_opens_nothing(stranger, engine):
    for handle in (GUESS, "", "1", engine.cache.handle[:-1]):
        for request in needing_the_owner(handle, engine.ticket, engine.meeting) + needing_the_handle(handle):
            assert "the cache is closed" in stranger.ask(request), request


def test_a_known_handle_gives_no_right_to_write(stranger, engine, allocate):
    handle = engine.cache.handle
    for request in (*needing_the_owner(handle, engine.ticket, engine.meeting), m.Sleep(1, [handle])):
        assert "not this client's" in stranger.ask(request), request
    assert "not this client's" in stranger.adopt(handle)
    assert stranger.adopt(stranger.handle, sibling=handle) is None  # but with its own memory
    ticket = parse_ticket(offered(allocate(), [1], "other"))
    assert stranger.ask(m.Pull(1, stranger.handle, ticket, pack_blocks([9]), 0, b"", 0)) is None
    assert untouched(engine.cache, [9])


def test_a_sleeping_cache_cannot_be_taken_over(stranger, allocate):
    cache = allocate()
    cache.client.sleep()
    assert "not this client's" in stranger.ask(m.Sleep(1, [cache.handle]))
    assert "not this client's" in stranger.adopt(cache.handle)
    cache.client.wake()
    assert "not this client's" in stranger.ask(m.Free(1, cache.handle))


def test_anothers_request_ids_and_a_guessed_token_reach_nothing(stranger, engine, daemon):
    for id in range(32):
        for amendment in (m.Advance(id, BLOCK, None), m.Abort(id), m.Retell(id, KEYS)):
            stranger.connection.amend(amendment)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.routing_id = GUESS.encode()
        dealer.connect(f"ipc://{Sockets(daemon.runtime_dir).input}")
        for id in range(32):
            dealer.send(encode(m.Abort(id)))
    assert stranger.ask(m.Lookup(99, GUESS, KEYS))  # so the daemon has read the amendments


def test_a_guessed_secret_is_no_ticket(stranger, engine, allocate, far):
    (shard,), own = engine.ticket.shards, allocate(far)
    guessed = replace(engine.ticket, shards=(replace(shard, secret=GUESS),))
    meeting = replace(engine.meeting, transfer_id=secrets.token_hex(16))
    with pytest.raises(TicketError, match="gone"):
        own.pull(guessed.as_dict(), [1]).result()
    assert "did not come" in str(own.pull(meeting.as_dict(), [1, 2], timeout=0.05).exception())
    for request in (
        m.Hold(1, guessed),
        m.Release(1, guessed),
        m.ReleasePush(1, meeting),
        m.HoldPush(1, meeting),
    ):
        assert stranger.ask(request) is None  # at once, and with no effect

    decoy = allocate()
    (held,) = parse_ticket(decoy.offer([1])).shards
    crossed = replace(engine.ticket, shards=(replace(held, generation=shard.generation),))
    with pytest.raises(TicketError, match="other arenas"):
        own.pull(crossed.as_dict(), [1]).result()
    decoy.client.release(crossed.as_dict())
    eventually(decoy.finished(replace(crossed, shards=(held,)).as_dict()).done)
    assert untouched(own, [1, 2])


def test_what_anyone_may_ask_holds_no_secret(engine, allocate, daemon):
    twin = allocate().push(engine.meeting.as_dict(), [1], total=2, request_id="twin")
    assert "in use already" in str(twin.exception())
    told = repr((daemon.status(), explain(Sockets(daemon.runtime_dir), "twin", 10), daemon.log.read_text()))
    for secret in (engine.cache.handle, engine.ticket.shards[0].secret, engine.meeting.transfer_id):
        assert secret not in told
