"""A lane's records arrive exactly as they were sent, or not at all."""

import gc
import itertools
import socket
import struct
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nacl.bindings import crypto_aead_aegis128l_decrypt

from kvd import Layout
from kvd.peer.seals import Aegis, Checksum
from kvd.peer.wire import Wire
from tests.ends import after_copying, noise, shapes, whole, windows
from tests.lanes import ENCRYPTED, KEY, over_a_lane

SMALL = Layout(1, 2, 1, 2, 4, "bfloat16")
either_seal = pytest.mark.parametrize("seal", [ENCRYPTED, Checksum], ids=["encrypted", "clear"])


def records(seal, ends):
    one, other = socket.socketpair()
    with one, other:
        wire = Wire(one, seal(), seal())
        return [wire.send_kv(end, end.order) or other.recv(1 << 16) for end in ends]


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


@either_seal
@pytest.mark.parametrize("heads", [(4, 5), (5, 4), (4, 4)], ids=["long to short", "short to long", "alike"])
def test_runs_of_different_lengths_meet(seal, heads):
    """With a head to spare, a run is a page of 48 KiB. Without, it is a block, which is more than a batch."""
    layouts = (Layout(23, 3, count, 24, 128, "bfloat16").in_order("BLHNC") for count in heads)
    source, target = (whole(noise(each.nbytes), each, [2, 0])._replace(heads=(0, 4)) for each in layouts)
    expected = after_copying(source, target)
    over_a_lane(source, target, seal)
    assert np.array_equal(np.asarray(target.arena), expected)


def test_a_record_is_aegis_with_its_headers_and_no_nonce_twice(blocks):
    first, second = records(ENCRYPTED, blocks[:1] * 2)
    kv = bytes(np.asarray(blocks[0].arena)[: SMALL.block_bytes])
    for number, record in enumerate((first, second)):
        assert record[:64] == struct.pack("!?Q23xII24x", True, len(kv), 1, len(kv))
        assert crypto_aead_aegis128l_decrypt(record[64:], record[:64], number.to_bytes(16), KEY) == kv
    with pytest.raises(ConnectionError, match="changed on its way"):
        deliver(lambda: Aegis(bytes(16)), first, blocks[1:])
    with pytest.raises(ConnectionError, match="key has 15 bytes"):
        Aegis(KEY[1:])


def test_runs_that_change_places_fail_and_leave_nothing_unchecked():
    layout = Layout(2, 2, 1, 32, 128, "bfloat16")
    source, target = (whole(noise(layout.nbytes), layout, [0]) for _ in range(2))
    (record,) = records(ENCRYPTED, [source])
    deliver(ENCRYPTED, record, [target])
    middle = 64 + source.page_bytes + 32
    with pytest.raises(ConnectionError, match="changed on its way"):
        deliver(ENCRYPTED, record[:64] + record[middle:] + record[64:middle], [target])
    assert not np.asarray(target.arena)[: source.page_bytes].any()


@pytest.mark.parametrize(("count", "length"), [(0, 1), (1, 0), (257, 1), (2, 1 << 20), (1, (4 << 20) + 1)])
def test_a_batch_past_its_bounds_is_refused_unread(count, length):
    layout = Layout(1, 1, 8, 1024, 128, "bfloat16")
    headers = struct.pack("!?Q23xII24x", True, layout.nbytes, count, length)
    with pytest.raises(ConnectionError, match="changed on its way"):
        deliver(ENCRYPTED, headers, [whole(noise(layout.nbytes), layout, [0])])


@pytest.mark.parametrize("block", [-1, 1])
def test_the_cipher_is_never_pointed_outside_an_arena(block):
    layout = Layout(1, 1, 1, 32, 128, "bfloat16")
    with pytest.raises(ConnectionError, match="outside its arena"):
        records(ENCRYPTED, [whole(noise(layout.nbytes), layout, [block])])


def test_an_error_within_a_record_ends_the_lane_instead_of_becoming_a_refusal(blocks):
    one, other = socket.socketpair()
    with one, other, pytest.raises(ConnectionError, match="broke off"):
        Wire(one, Checksum(), Checksum()).send_kv(blocks[0], (0, 0, 1))


def test_the_error_of_a_broken_record_can_be_collected(blocks, monkeypatch):
    """Its traceback holds the cipher's frames. Python may crash on what they hold, or else complain."""
    monkeypatch.setattr(sys, "unraisablehook", (complaints := []).append)
    with pytest.raises(ConnectionError) as failed:
        deliver(ENCRYPTED, records(ENCRYPTED, blocks)[0][:-1], blocks)
    failed.value.cycle = failed.value
    del failed
    gc.collect()
    assert not complaints
