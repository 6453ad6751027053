"""What the network and strangers can see or change between two daemons, and how keys are replaced."""

import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import zmq

from kvd import HandshakeError, TransferError
from kvd.cli.scratch import free_port_pair
from kvd.peer import opening
from kvd.peer.keys import Keyring, add_key, retire_keys, write_key_file
from kvd.peer.messages import Hello, OpenLane, Reply, Terms
from kvd.protocol.codec import encode
from kvd.protocol.messages import VERSION
from tests.relay import Relay
from tests.support import (
    ALL,
    BIG,
    eventually,
    fill,
    holds,
    holds_nothing,
    offered,
    read,
    untouched,
    with_shard,
)
from tests.test_bad_messages import ask, dial, open_lane


@pytest.mark.parametrize("options", [{}, {"encrypt": False}], ids=["by default", "in the clear"])
def test_a_relay_sees_kv_only_in_the_clear_and_a_flipped_bit_is_caught(allocate, start_node, stack, options):
    relay = stack.enter_context(Relay(port := free_port_pair()))
    nodes = start_node(listen=f"127.0.0.1:{port}", advertise=relay.address, **options), start_node(**options)
    sender, receiver = (allocate(node, BIG) for node in nodes)
    relay.seen = []
    receiver.pull(ticket := offered(sender, [1, 2]), [3, 4]).result()
    assert holds(receiver, [3, 4], "a")
    seen, kv = b"".join(relay.seen), read(sender, 1).numpy().tobytes()
    assert len(seen) > 2 * BIG.block_bytes
    assert any(kv[at : at + 16] in seen for at in range(0, len(kv), 1 << 14)) == bool(options)
    assert ticket["shards"][0]["secret"].encode() not in seen
    assert nodes[0].status().peer.encrypted != bool(options)

    relay.flip_a_bit_after(BIG.block_bytes // 3)
    with pytest.raises(TransferError, match="changed on its way"):
        receiver.pull(sender.offer([1, 2]), [3, 4]).result()
    receiver.pull(offered(sender, [1, 2], "b"), [3, 4]).result()
    assert holds(receiver, [3, 4], "b")


def test_encryption_is_dropped_only_if_both_say_so(allocate, start_node):
    encrypting, clear = allocate(), allocate(start_node(encrypt=False))
    for sender, receiver, its, ours in (
        (encrypting, clear, "true", "false"),
        (clear, encrypting, "false", "true"),
    ):
        with pytest.raises(
            HandshakeError, match=f"encrypt differs: the sender has {its}, the receiver has {ours}"
        ):
            receiver.pull(ticket := offered(sender, [1]), [2]).result()
        assert untouched(receiver, [2])
        sender.abort(ticket)


def test_a_sender_from_before_encryption_is_named(allocate):
    """Its lanes' port begins with a random challenge."""
    receiver, port = allocate(), free_port_pair()
    with socket.create_server(("127.0.0.1", port + 1)) as lanes:
        ticket = with_shard(own := receiver.offer([0]), boot="0" * 32, peer=f"127.0.0.1:{port}")
        pull = receiver.pull(ticket, [1])
        with lanes.accept()[0] as lane, pytest.raises(HandshakeError, match="too old to encrypt"):
            lane.sendall(bytes(range(32)))
            pull.result()
    receiver.abort(own)


def test_keys_rotate_under_load_and_no_transfer_fails(allocate, start_node, tmp_path):
    write_key_file(master := tmp_path / "cluster.key")
    files = [shutil.copy(master, tmp_path / name) for name in "ab"]
    nodes = [start_node(key_file=str(file)) for file in files]
    caches, stop = [allocate(node) for node in nodes], threading.Event()

    def load(sender, receiver, blocks):
        count = 0
        while not stop.wait(0.005):
            receiver.pull(offered(sender, blocks[:4], str(count)), blocks[4:]).result()
            assert holds(receiver, blocks[4:], str(count))
            count += 1
        return count

    def spread():
        for node, file in zip(nodes, files, strict=True):
            shutil.copy(master, tmp_path / "new").replace(file)
            eventually(lambda node=node: node.status().peer.keys == list(Keyring(master).by_name))

    def only_the_newest_is_in_use():
        return all(node.status().peer.keys_in_use == [Keyring(master).newest.name] for node in nodes)

    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(load, *caches, ALL[:8]), threads.submit(load, *caches[::-1], ALL[8:16])]
        try:
            fill(caches[0], [20], "slow")
            push = caches[0].push(expected := caches[1].expect([21]), [20], layers=1)
            eventually(only_the_newest_is_in_use)
            add_key(master)
            spread()
            eventually(lambda: len(nodes[0].status().peer.keys_in_use) == 2)
            caches[0].advance(expected)  # on the link that it began on
            push.result()
            eventually(only_the_newest_is_in_use)
            retire_keys(master)
            spread()
        finally:
            stop.set()
        assert min(load.result() for load in loads) > 10
    assert holds(caches[1], [21], "slow")
    eventually(lambda: all(map(holds_nothing, nodes)))
    newcomer = allocate(start_node(key_file=str(master)))
    newcomer.pull(offered(caches[0], [1]), [1]).result()


def test_a_silent_peer_does_not_keep_a_retired_key_in_use(allocate, start_node, tmp_path):
    write_key_file(first := tmp_path / "first")
    own, silent, other = (
        start_node(key_file=str(shutil.copy(first, tmp_path / n)), timeout=600) for n in "abc"
    )
    receiver = allocate(own)
    for node in (silent, other):
        receiver.pull(offered(allocate(node), [1]), [1]).result()
    silent.process.send_signal(signal.SIGSTOP)
    add_key(tmp_path / "a")
    retire_keys(tmp_path / "a")
    eventually(lambda: not own.status().peer.links)
    silent.process.send_signal(signal.SIGCONT)


def test_a_retired_key_opens_nothing_and_ends_what_it_opened(start_node, tmp_path, stack):
    write_key_file(path := tmp_path / "cluster.key")
    node, old, context = start_node(key_file=str(path)), Keyring(path).newest, zmq.Context()
    stack.callback(context.destroy, linger=0)
    link = dial(context, node, old)
    lane, _ = open_lane(node, ask(link, OpenLane(1)).lane_pass.password)

    path.write_text("half a k")
    eventually(lambda: "keeping the cluster keys" in node.log.read_text())
    assert ask(link, OpenLane(2)).lane_pass

    path.write_text(new := "ab" * 32)
    with lane:
        assert lane.recv(1) == b""
    assert "retired" in ask(link, OpenLane(3)).failure.message
    (late := dial(context, node, old)).send(encode(Hello(1, VERSION, "", Terms("tcp", True))))
    assert not late.poll(300)
    assert new not in node.log.read_text()


def greeted(receiver, stack, key_file, key):
    """A pull from a listener that says it has the keys of `key_file`, proves `key`, and names no format."""
    port, context = free_port_pair(), zmq.Context()
    stack.callback(context.destroy, linger=0)
    router = context.socket(zmq.ROUTER)
    router.curve_secretkey, router.curve_server = key.curve_secret, True
    router.bind(f"tcp://127.0.0.1:{port}")
    with socket.create_server(("127.0.0.1", port + 1)) as lanes:
        ticket = with_shard(own := receiver.offer([0]), boot="0" * 32, peer=f"127.0.0.1:{port}")
        pull = receiver.pull(ticket, [1])
        with lanes.accept()[0] as asking:
            _, names = opening.OPENING.unpack(asking.recv(opening.OPENING.size, socket.MSG_WAITALL))
            asking.sendall(opening.answer(names, Keyring(key_file), key.curve_public))
    dialler, data = router.recv_multipart()
    hello = msgspec.msgpack.decode(data, type=Hello)
    router.send_multipart([dialler, encode(Reply(hello.id, proof=key.prove(hello.challenge)))])
    pull.exception()
    receiver.abort(own)
    return pull


def test_a_listener_must_prove_the_key_that_it_claims(allocate, tmp_path, key_file, stack):
    """Whoever has a retired key may know a listener's CURVE key, and lets every dialler in."""
    write_key_file(retired := tmp_path / "retired.key")
    with pytest.raises(HandshakeError, match="not a kvd with this cluster key"):
        greeted(allocate(), stack, key_file, Keyring(retired).newest).result()


def test_a_peer_with_the_first_format_of_records_is_told_to_upgrade(allocate, daemon, key_file, stack):
    key, context = Keyring(key_file).newest, zmq.Context()
    stack.callback(context.destroy, linger=0)
    with pytest.raises(HandshakeError, match="the sender has 1, the receiver has 2; upgrade the sender"):
        greeted(allocate(), stack, key_file, key).result()
    terms = {"transport": "tcp", "encrypt": True}
    hello = {"type": "Hello", "id": 1, "version": VERSION, "boot": "", "terms": terms}
    failure = ask(dial(context, daemon, key), hello).failure
    assert "the sender has 2, the receiver has 1; upgrade the receiver" in failure.message
