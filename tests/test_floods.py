"""Whoever floods the daemon, never reads or stalls slows only itself. These assert order, never time."""

import re
import socket
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import zmq

from kvd import Client, Layout
from kvd.client.probe import check_health
from kvd.protocol import limits
from kvd.protocol import messages as m
from kvd.protocol.codec import encode
from kvd.protocol.paths import Sockets
from kvd.protocol.status import Status
from tests.fuzzing import capped_daemon, plain, raw_client
from tests.support import ALL, BIG, LAYOUT, eventually, holds, keys_of, loads, offered, save

PIECES = Layout(layers=1, blocks=100_000, heads=1, block_size=4, head_size=32, dtype="bfloat16")


@pytest.fixture
def capped():
    with capped_daemon() as daemon:
        yield daemon


@pytest.fixture
def bystander(capped):
    with Client(capped.runtime_dir) as client:
        yield client.allocate(LAYOUT, model="m")


def require_service(daemon, cache, story="a"):
    cache.pull(offered(cache, [1], story), [2]).result()
    assert holds(cache, [2], story)
    assert save(cache, story, 2) == cache.lookup(keys_of(story, 2)) == 2
    assert loads(cache, story, 2)
    check_health(Sockets(daemon.runtime_dir), timeout=30)


@contextmanager
def dealer(path, identity=None):
    """With short queues, so that what it does not read stays with the daemon."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as made:
        made.linger, made.sndhwm, made.rcvhwm, made.sndtimeo = 0, 64, 1, 30_000
        if identity:
            made.routing_id = identity
        made.connect(f"ipc://{path}")
        yield made


def test_others_pass_the_backlog_of_a_client_that_floods(capped, bystander):
    with raw_client(capped) as flooder:
        lookup = encode(m.Lookup(1, bystander.handle, keys_of("flood", 100)))
        for _ in range(backlog := 50_000):
            flooder.input.send(lookup)
        require_service(capped, bystander)
        assert 0 < capped.status().store.looked_up < 100 * backlog // 2


@pytest.mark.parametrize("name", ["health", "data"])
def test_questions_whose_answers_nobody_reads_hold_up_nobody(capped, bystander, name):
    with dealer(getattr(Sockets(capped.runtime_dir), name)) as deaf:
        for _ in range(3000):
            deaf.send(encode(m.GetStatus()))
        require_service(capped, bystander)


@pytest.mark.parametrize("results", ["many", "large"])
def test_a_client_that_never_reads_its_results_loses_only_its_own_session(capped, bystander, results):
    sockets = Sockets(capped.runtime_dir)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as memory:
        memory.settimeout(30)
        memory.connect(str(sockets.memory))
        welcome = msgspec.msgpack.decode(memory.recv(4096), type=m.Welcome)
        with dealer(sockets.output, welcome.token) as deaf, dealer(sockets.input, welcome.token) as asker:
            if results == "many":
                for _ in range(5 * limits.REQUESTS_PER_CLIENT):
                    deaf.send(b"")  # each is answered with a batch
            else:
                deaf.send(b"")
                assert deaf.recv() == encode([])
                for _ in range(40_000):
                    asker.send(encode({"type": "quoted in its error" * 210, "id": 1}))
            require_service(capped, bystander)
            goodbye = msgspec.msgpack.decode(memory.recv(4096), type=m.Goodbye)
            assert "did not read its results" in goodbye.failure.message
    require_service(capped, bystander, "b")


def slowest_lookup(cache):
    return m.Lookup(1, cache.handle, keys_of("flood", limits.KEYS_PER_REQUEST))


def peak_memory(daemon):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) << 10


def test_a_flood_of_the_largest_messages_waits_in_its_client(capped, bystander):
    lookup = plain(slowest_lookup(bystander))
    largest = encode(lookup | {"padding": bytes(limits.MESSAGE_BYTES - len(encode(lookup)) - 100)})
    before = peak_memory(capped)
    with raw_client(capped) as flooder:
        for _ in range(100):
            flooder.input.send(largest, copy=False)
        eventually(lambda: capped.status().store.looked_up >= 40 * limits.KEYS_PER_REQUEST, 60)
    assert peak_memory(capped) - before < 400 << 20
    require_service(capped, bystander)


def test_a_flood_of_slow_requests_gets_short_turns(capped, bystander):
    lookup = encode(slowest_lookup(bystander))
    with raw_client(capped) as flooder, dealer(Sockets(capped.runtime_dir).health) as asker:

        def served():
            asker.send(encode(m.GetStatus()))
            return (
                msgspec.msgpack.decode(asker.recv(), type=Status).store.looked_up // limits.KEYS_PER_REQUEST
            )

        for _ in range(150):
            flooder.input.send(lookup, copy=False)
        eventually(served)
        assert min(np.diff([served() for _ in range(4)])) < 16


def test_100000_shuffled_pieces_and_a_stalled_peer_hold_up_nobody(allocate, daemon, relayed):
    nodes, chance = relayed(), np.random.default_rng(0)
    nodes.relay.stop_after(1 << 20)
    stalled = allocate(nodes.receiver, BIG).pull(allocate(nodes.sender, BIG).offer(ALL), ALL)
    eventually(lambda: nodes.relay.stopped)
    sender, receivers = allocate(daemon, PIECES), [allocate(nodes.receiver, PIECES) for _ in range(6)]
    source, target = (cache.layers[0].view(torch.uint8).numpy() for cache in (sender, receivers[0]))
    source[:] = np.frombuffer(chance.bytes(source.nbytes), np.uint8).reshape(source.shape)
    read, written = chance.permutation(PIECES.blocks), chance.permutation(PIECES.blocks)
    decoder, small = allocate(nodes.receiver), offered(allocate(daemon), [1])
    tickets = {receiver: sender.offer(read) for receiver in receivers}

    pulls = [receiver.pull(ticket, written, priority=1) for receiver, ticket in tickets.items()]
    eventually(lambda: any(pull.done() for pull in pulls))  # the others are under way
    decoder.pull(small, [5]).result()
    assert decoder.lookup(keys_of("a", 2)) == 0
    assert not all(pull.done() for pull in pulls)
    assert holds(decoder, [5], "a")
    require_service(nodes.receiver, decoder)
    assert not any(pull.exception() for pull in pulls)
    assert np.array_equal(target[written], source[read])
    assert not stalled.done()
    nodes.relay.resume()
    stalled.result()
