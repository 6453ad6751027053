"""Tickets, addresses, a lane's records and the disk format: spoilt, they give an error and nothing worse."""

import asyncio
import json
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvd import InvalidRequestError, TicketError, TransferError
from kvd.protocol.address import Address
from kvd.protocol.codec import Decoder, encode
from kvd.protocol.ticket import Meeting, Shard, Ticket, parse_ticket
from tests.ends import noise, whole
from tests.fuzzing import chances, garble, seeded, spoil
from tests.in_process import Node
from tests.test_records import SMALL, deliver, either_seal, records

TICKETS = [Ticket(2, (Shard("a" * 32, 1, "b" * 32, "[::1]:7420"),), 16), Meeting("id", "a" * 32, "node:7420")]
any_text = st.text(st.characters(exclude_categories=()), max_size=8)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(any_text, inner, max_size=2),
    max_leaves=4,
)


@seeded(400)
@given(chance=chances, good=st.sampled_from(TICKETS), foreign=any_json)
def test_a_ticket_is_refused_or_survives_json_and_the_wire(chance, good, foreign):
    values = [
        spoil(chance, good),
        good.as_dict() | {chance.choice(good.__struct_fields__): foreign},
    ]
    for value in (*values, foreign):
        with suppress(TicketError):
            ticket = parse_ticket(value)
            assert parse_ticket(json.loads(json.dumps(ticket.as_dict()))) == ticket
            assert Decoder(type(ticket))(encode(ticket)) in {ticket}


@seeded(400)
@given(chance=chances, good=st.sampled_from(["10.0.0.5:7420", "[fe80::1]:1", "node-1.local:65534"]))
def test_an_address_is_refused_or_is_one_host_and_port(chance, good):
    try:
        address = Address.parse(garble(chance, good.encode()).decode(errors="surrogateescape"))
    except InvalidRequestError as error:
        assert str(error).isprintable()
        return
    assert Address.parse(str(address)) == address
    assert 0 < address.port < address.lanes.port <= 65535
    assert address.host.isascii() and not set(address.host) & set(" \0\n/;*@%[]")  # ZMQ gives some a meaning


@either_seal
@seeded(100)
@given(chance=chances)
def test_garbled_records_fail_and_write_only_their_target(seal, chance):
    source, target = noise(SMALL.nbytes), noise(SMALL.nbytes)
    sent, before = b"".join(records(seal, [whole(source, SMALL, [0])] * 2)), np.asarray(target).copy()
    if (garbled := garble(chance, sent)).startswith(sent):
        return
    with pytest.raises(ConnectionError):
        deliver(seal, garbled, [whole(target, SMALL, [0])] * 2)
    assert np.array_equal(np.asarray(target)[SMALL.block_bytes :], before[SMALL.block_bytes :])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    async def save():
        async with Node(disk=directory) as node:
            assert [await node.save(story, 4) for story in "ab"] == [4, 4]

    directory = tmp_path_factory.mktemp("disk")
    asyncio.run(save())
    return directory


def reopen(saved, damage):
    """Whatever still hits has the right bytes, and the store takes new blocks."""

    async def use(directory):
        async with Node(blocks=2, disk=directory) as node:  # so small that the disk serves the rest
            for story in "ab":
                with suppress(TransferError):
                    assert await node.loads(story, 4)
                if await node.save(story, 4) == 4:
                    with suppress(TransferError):  # a row may still promise a damaged block
                        assert await node.loads(story, 4)
            assert await node.save("new", 3) == 3
            assert await node.loads("new", 3)
            await node.store.reset(None, None)

    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(saved / "store", store := Path(copy, "store"))
        with (
            closing(sqlite3.connect(store / "index.sqlite")) as index,
            index,
            suppress(sqlite3.IntegrityError),
        ):
            damage(index)
        asyncio.run(use(Path(copy)))


@seeded(15)
@given(
    column=st.sampled_from(["pool", "slot", "key", "parent", "depth", "checksum", "label"]),
    slot=st.integers(0, 7),
    value=st.sampled_from([-(2**63), -2, -1, 0, 1, 7, 8, 70_000, 2**31, 0.5, "text", b"", b"b/1", bytes(64)]),
)
@example(column="slot", slot=1, value=-1)
def test_a_damaged_row_costs_only_hits(saved, column, slot, value):
    reopen(
        saved, lambda index: index.execute(f"UPDATE blocks SET {column} = ? WHERE slot = ?", [value, slot])
    )


def redescribe(change):
    def damage(index):
        (model,) = index.execute("SELECT model FROM pools").fetchone()
        index.execute("UPDATE pools SET model = ?", [encode(change(msgspec.msgpack.decode(model)))])

    return damage


@seeded(15)
@given(chance=chances)
def test_a_damaged_description_of_a_pool_costs_only_hits(saved, chance):
    reopen(saved, redescribe(lambda model: spoil(chance, model)))


@pytest.mark.parametrize("change", [{"offset": 2}, {"heads": 2, "strides": [256, 768, 128, 32]}])
def test_a_pool_that_is_described_as_another_layout_gives_no_wrong_byte(saved, change):
    reopen(saved, redescribe(lambda model: model | {"block": model["block"] | change}))
