"""A lane's records arrive exactly as they were sent, or not at all."""

import itertools
import socket

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvd import Layout
from kvd.peer.seals import Checksum, Gcm
from kvd.peer.wire import Wire
from tests.ends import after_copying, noise, shapes, whole, windows
from tests.lanes import ENCRYPTED, over_a_lane

SMALL = Layout(1, 2, 1, 2, 4, "bfloat16")
either_seal = pytest.mark.parametrize("seal", [ENCRYPTED, Checksum], ids=["encrypted", "clear"])


def records(seal, ends):
    one, other = socket.socketpair()
    with one, other:
        wire = Wire(one, seal(), seal())
        return [wire.send_kv(end, end.order) or other.recv(4096) for end in ends]


def deliver(seal, data, targets):
    one, other = socket.socketpair()
    with other:
        with one:
            one.sendall(data)
        wire = Wire(other, seal(), seal())
        for target in targets:
            wire.receive(target)


@pytest.fixture
def blocks():
    arena = noise(SMALL.nbytes)
    return [whole(arena, SMALL, [block]) for block in range(2)]


@either_seal
@settings(deadline=None, derandomize=True, max_examples=40)
@given(data=st.data(), shape=shapes)
def test_a_lane_moves_what_plain_indexing_does(seal, data, shape):
    source, target = data.draw(windows(*shape)), data.draw(windows(*shape))
    expected = after_copying(source, target)
    over_a_lane(source, target, seal)
    assert np.array_equal(np.asarray(target.arena), expected)


@either_seal
@pytest.mark.parametrize(("sent", "received"), list(itertools.product(["LBHNC", "BLHNC", "NLBHC"], repeat=2)))
def test_each_end_stages_or_not_as_suits_it(seal, sent, received):
    layout = Layout(5, 7, 7, 32, 256, "bfloat16")  # a block is more than a batch, and no multiple of it
    source = whole(noise(layout.nbytes), layout.in_order(sent), [6, 0, 2, 3, 1])
    target = whole(noise(layout.nbytes), layout.in_order(received), [1, 5, 0, 4, 2])
    expected = after_copying(source, target)
    over_a_lane(source, target, seal)
    assert np.array_equal(np.asarray(target.arena), expected)


@either_seal
def test_a_record_that_is_changed_or_cut_anywhere_fails(seal, blocks):
    (record,) = records(seal, blocks[:1])
    deliver(seal, record, blocks[1:])
    for at in range(len(record)):
        for spoilt in (record[:at], record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :]):
            with pytest.raises(ConnectionError):
                deliver(seal, spoilt, blocks[1:])


@either_seal
@pytest.mark.parametrize("order", [(0, 0), (1, 0), (1,)], ids=["replayed", "reordered", "dropped"])
def test_a_record_out_of_its_place_fails(seal, blocks, order):
    sent = records(seal, blocks)
    deliver(seal, b"".join(sent), blocks)
    with pytest.raises(ConnectionError, match="changed on its way"):
        deliver(seal, b"".join(sent[n] for n in order), blocks)


def test_both_ends_leave_a_key_that_has_sealed_enough(blocks):
    def short_lived():
        return ENCRYPTED(bytes_per_key=SMALL.block_bytes)

    sent = b"".join(records(short_lived, blocks * 2))
    deliver(short_lived, sent, blocks * 2)
    deliver(ENCRYPTED, sent, blocks[:1])
    for seal, count in ((ENCRYPTED, 2), (lambda: Gcm(bytes(16)), 1)):
        with pytest.raises(ConnectionError, match="changed on its way"):
            deliver(seal, sent, blocks[:count])


def test_an_error_within_a_record_ends_the_lane_instead_of_becoming_a_refusal(blocks):
    one, other = socket.socketpair()
    with one, other, pytest.raises(ConnectionError, match="broke off"):
        Wire(one, Checksum(), Checksum()).send_kv(blocks[0], (0, 0, 1))
