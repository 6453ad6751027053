"""Dicts of tensors and plain values: broadcast in a group, or attached to a hand-off."""

import asyncio
import ctypes
import json
import os
import re
import signal
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from msgspec.msgpack import Ext, encode

from kvd import AsyncClient, CapacityError, Client, InvalidRequestError, TicketError, TransferError
from kvd.cli.scratch import Worker
from kvd.client import parcel
from kvd.client.parcel import Parcel, read_parcel
from kvd.memory.host import HostArena
from tests.support import arena_files, eventually, fill, holds, holds_nothing, offered

CPU = torch.device("cpu")


def sample(seed=0, device="cpu"):
    grid = torch.randn(6, 50, 7, generator=torch.manual_seed(seed)).to(device)
    return {
        "hidden": grid.bfloat16(),
        "views": [grid.permute(2, 0, 1), grid[::2, 3], grid[0, 0].expand(3, 7), grid[1, 2, 3], grid[:0]],
        "nested": {"pair": (grid > 0, (1, [None])), 7: b"\xff", "empty": {}},
        "lazy": torch.complex(grid, grid + 1).conj(),
        "weights": torch.nn.Parameter(grid.clone()),
        "plain": [seed, -(2**63), 0.1, float("inf"), "ü", True, None],
    }


def same(got, sent):
    if isinstance(sent, torch.Tensor):
        return (got.dtype, got.device) == (sent.dtype, sent.device) and torch.equal(got, sent)
    if isinstance(sent, dict):
        return list(got) == list(sent) and same(list(got.values()), list(sent.values()))
    if isinstance(sent, list | tuple):
        return type(got) is type(sent) and len(got) == len(sent) and all(map(same, got, sent))
    return type(got) is type(sent) and got == sent


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def join(daemon, stack, pool):
    """Makes all ranks of a group, each with a client of its own."""

    def make(size, on=daemon, **options):
        ticket = json.loads(json.dumps(Client.new_group(size, **{"max_bytes": 1 << 20} | options)))
        clients = [stack.enter_context(Client(on.runtime_dir)) for _ in range(size)]
        return list(pool.map(lambda rank: clients[rank].join(ticket, rank), range(size)))

    return make


class RemoteRank:
    def __init__(self, runtime_dir, ticket, rank):
        self.client = Client(runtime_dir)
        self.group = self.client.join(ticket, rank)

    def receive(self):
        return os.getpid(), same(self.group.broadcast(), sample())


def test_every_rank_gets_a_copy_of_its_own(join, pool, device):
    groups, sent = join(3), sample(device=device)
    results = list(pool.map(lambda group: group.broadcast(sent if group.rank == 1 else None, 1), groups))
    list(pool.map(lambda group: group.broadcast(sample(1)), groups))
    results[0]["hidden"].zero_()
    assert same(results[1], sample(device=device))
    assert same(results[2], sample(device=device))


def test_tensors_that_are_not_copied_are_safe_to_touch_after_closing(join, pool):
    groups = join(2)
    _, got = pool.map(lambda group: group.broadcast(sample(), copy=False), groups)
    with pytest.raises(InvalidRequestError, match="clone it first"):
        groups[1].broadcast(got, src=1)
    for group in groups:
        group.close()
    assert same(got, sample())


def test_every_dtype_arrives_bit_for_bit():
    arena, raw = HostArena.create(1 << 16), torch.randint(2, (4, 64), dtype=torch.uint8)
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    with warnings.catch_warnings(action="ignore"):  # that some are experimental
        for dtype in (dtype for dtype in dtypes if not str(dtype).startswith("torch.q")):
            Parcel({"whole": raw.view(dtype), "rows": raw.view(dtype)[::2]}, arena.nbytes).write(arena)
            got = read_parcel(arena, CPU)
            assert got["whole"].dtype == got["rows"].dtype == dtype
            assert torch.equal(got["whole"].view(torch.uint8), raw)
            assert torch.equal(got["rows"].view(torch.uint8), raw[::2])


def test_changing_sources_never_tear_a_dict(join):
    def run(group):
        for step in range(300):
            source = step * step // 7 % group.size
            values = {"x": torch.full([200_000], step, dtype=torch.int32)} if source == group.rank else None
            assert (group.broadcast(values, source, copy=step % 3 == 0)["x"].numpy() == step).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, join(4)))


def test_a_bad_dict_leaves_the_group_usable(join, pool):
    source, other = join(2, max_bytes=4096)
    waiting, loop = pool.submit(other.broadcast), []
    loop.append(loop)
    for values, error, cause in (
        (None, InvalidRequestError, "must give a dict"),
        ({"a": {1}}, InvalidRequestError, "a set is neither"),
        ({"a": loop}, InvalidRequestError, "nested more than"),
        ({(1, 2): 3}, InvalidRequestError, "a key must be"),
        ({"a": 2**64}, InvalidRequestError, "cannot be sent"),
        ({"a": torch.ones(2).to_sparse()}, InvalidRequestError, "must be dense"),
        ({"a": torch.ones(2, device="meta")}, InvalidRequestError, "on the host or a GPU"),
        ({"a": torch.ones(1024)}, CapacityError, "the limit is 4,096"),
    ):
        with pytest.raises(error, match=cause):
            source.broadcast(values)
    source.broadcast({})
    assert waiting.result() == {}


def test_a_malformed_parcel_is_refused():
    arena = HostArena.create(4096)
    tensors = [("torch.int8", [5000], False), ("torch.int8", [-1], False), ("os.system", [1], False)]
    headers = [b"\xc1", encode([1]), *(encode({"a": Ext(2, encode(tensor))}) for tensor in tensors)]
    for data in (b"\xff" * 8, *(struct.pack("<Q", len(header)) + header for header in headers)):
        ctypes.memmove(arena.address, data, len(data))
        with pytest.raises(TransferError):
            read_parcel(arena, CPU)


def test_a_slow_rank_ends_the_group_and_gets_nothing_stale(join, pool):
    source, prompt, slow = groups = join(3)
    list(pool.map(lambda group: group.broadcast({"step": 1}), groups))
    second = pool.submit(prompt.broadcast)
    cause = r"rank 2 did not take part in the broadcast within 0\.5 s"
    for step in (2, 3):
        with pytest.raises(TransferError, match=cause):
            source.broadcast({"step": step}, timeout=0.5)
    assert re.search(cause, str(second.exception()))
    for group in (prompt, slow):
        with pytest.raises(TransferError, match=cause):
            group.broadcast()


@pytest.mark.parametrize(("sources", "cause"), [((1, 0), "differ on"), ((0, 1), "did not take part")])
def test_ranks_that_differ_on_the_source_fail(join, pool, sources, cause):
    for call in [pool.submit(group.broadcast, {}, sources[group.rank], timeout=0.5) for group in join(2)]:
        with pytest.raises(TransferError, match=cause):
            call.result()


def test_a_group_outlives_its_daemon_but_not_a_rank(start_node, stack, pool):
    node, ticket = start_node(), Client.new_group(3, max_bytes=1 << 20)
    client = stack.enter_context(Client(node.runtime_dir))
    with Worker(RemoteRank, node.runtime_dir, ticket, 2) as remote:
        source, other = pool.map(lambda rank: client.join(ticket, rank), range(2))
        eventually(lambda: not arena_files(node.process.pid))
        node.stop(signal.SIGKILL)
        received = pool.submit(remote.call, "receive")
        list(pool.map(lambda group: group.broadcast(sample()), (source, other)))
        pid, is_right = received.result()
        assert is_right
        os.kill(pid, signal.SIGKILL)
    for call in (pool.submit(source.broadcast, None, 1), pool.submit(other.broadcast, {}, 1)):
        with pytest.raises(TransferError, match="rank 2 of the group has died"):
            call.result()


def test_only_the_ticket_opens_a_group(daemon, stack, pool):
    client, ticket = stack.enter_context(Client(daemon.runtime_dir)), Client.new_group(2, max_bytes=64)
    descriptors = psutil.Process().num_fds()
    twins = [pool.submit(client.join, ticket, 0) for _ in range(2)]
    (refused,) = eventually(lambda: [twin for twin in twins if twin.done()])
    assert "rank 0 of the group is taken" in str(refused.exception())
    with pytest.raises(TransferError, match=r"joined on this node within 0\.1 s"):
        client.join(ticket | {"secret": "0" * 32}, 1, timeout=0.1)
    for name in ("tp", ticket | {"secret": "tp"}):
        with pytest.raises(TicketError, match="new_group"):
            client.join(name, 1)
    with client.join(ticket, 1) as group:
        twins[twins[0] is refused].result().close()
        with pytest.raises(TransferError, match="rank 0 has left"):
            group.broadcast()
    assert psutil.Process().num_fds() <= descriptors


def test_async_clients(daemon, far):
    async def main():
        async with AsyncClient(daemon.runtime_dir) as client, AsyncClient(far.runtime_dir) as receiver:
            ticket = client.new_group(2, max_bytes=1 << 20)
            one, other = await asyncio.gather(client.join(ticket, 0), client.join(ticket, 1))
            assert same((await asyncio.gather(one.broadcast(sample()), other.broadcast()))[1], sample())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(other.broadcast(), 0.05)
            with pytest.raises(TransferError, match="rank 1 cancelled"):
                await one.broadcast({})
            meeting = await client.attach(receiver.meeting(os.urandom(16).hex()), sample())
            assert same(await receiver.attachment(meeting), sample())

    asyncio.run(main())


def test_a_dict_goes_with_an_offer_to_every_rank_and_outlives_its_client(allocate, far, device):
    sender, receiver, values = allocate(), allocate(far), sample(device=device) | {"large": torch.rand(10**6)}
    ticket = json.loads(json.dumps(sender.client.attach(offered(sender, [1]), values, prompt=b"p")))
    sender.client.close()
    receiver.client.hold(ticket)
    receiver.pull(ticket, [2]).result()
    assert holds(receiver, [2], "a")
    for rank in range(2):
        assert same(receiver.client.attachment(ticket, prompt=b"p", rank=rank, ranks=2), values)
    with pytest.raises(TicketError, match="gone"):
        receiver.client.attachment(ticket, prompt=b"p")


def test_a_dict_goes_with_a_push(allocate, far, pool):
    sender, receiver = allocate(), allocate(far)
    ticket = receiver.expect([2])
    taken = pool.submit(receiver.client.attachment, ticket)
    fill(sender, [1], "a")
    sender.push(sender.client.attach(ticket, sample()), [1]).result()
    assert same(taken.result(), sample())
    assert holds(receiver, [2], "a")
    with pytest.raises(TransferError, match="did not come"):
        receiver.client.attachment(receiver.client.meeting(os.urandom(16).hex()), timeout=0.1)


def test_a_sleep_does_not_empty_an_attachment_that_is_being_read(allocate, monkeypatch):
    sender, receiver, read = allocate(), allocate().client, parcel.read_parcel
    ticket = sender.client.attach(sender.offer([1]), {"x": torch.ones(9)})
    monkeypatch.setattr(parcel, "read_parcel", lambda *arguments: receiver.sleep(2) or read(*arguments))
    assert receiver.attachment(ticket)["x"].eq(1).all()
    sender.abort(ticket)


def test_an_attachment_belongs_to_its_hand_off_and_ends_with_it(allocate, daemon):
    sender, receiver = allocate(), allocate().client
    one, other = (sender.client.attach(sender.offer([1]), {"n": n}) for n in range(2))
    for ticket, options, cause in (
        (one | {"attachment": other["attachment"]}, {}, "another prompt"),
        (one, {"prompt": b"other"}, "another prompt"),
        (one | {"attachment": None}, {}, "has no attachment"),
        (one | {"attachment": one["attachment"] | {"blocks": 1 << 20}}, {}, "malformed"),
    ):
        with pytest.raises(TicketError, match=cause):
            receiver.attachment(ticket, **options)
    sender.abort(one)
    receiver.release(other)
    eventually(lambda: holds_nothing(daemon))


def test_the_manuals_example_runs(daemon, monkeypatch):
    monkeypatch.setenv("KVD_RUNTIME_DIR", str(daemon.runtime_dir))
    manual = (Path(__file__).parent.parent / "docs/tensors.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert [got["step"] for got in names["results"]] == [7] * 4
