"""A client's counters and profiles, and what it says once its daemon has failed."""

import asyncio
import json
import signal
import sys
import time

import pytest

from kvd import AsyncClient, DaemonDeadError, InvalidRequestError, TicketError
from kvd.cli.scratch import ScratchDaemon
from kvd.protocol.status import Counters
from tests.support import LAYOUT, eventually, holds, keys_of, loads, offered, save


class FailingDaemon(ScratchDaemon):
    def launch(self, command, log):
        return super().launch([sys.executable, "-m", "tests.faulty", "crashing_actor", *command[3:]], log)


def test_the_counters_add_up_to_the_daemons(allocate, start_store):
    node = start_store(64)
    one, other = allocate(node), allocate(node)
    assert one.client.take_counters() == {}
    ticket = offered(one, [1, 2, 3])
    taken = [one.client.take_counters()]
    assert taken == [{"offer": Counters(submitted=1)}]
    other.pull(ticket, [5, 6], start=1).result()
    one.finished(ticket).result()
    assert isinstance(other.pull(ticket, [7, 8, 9]).exception(), TicketError)
    assert isinstance(other.pull(ticket, [-1]).exception(), InvalidRequestError)  # never sent
    one.push(ticket := other.expect([4]), [1]).result()
    other.finished(ticket).result()
    one.abort(ticket := one.offer([1]))
    one.finished(ticket).exception()
    assert (save(one, "s", 2), save(one, "s", 3)) == (2, 3)  # the second copies one block
    assert loads(other, "s", 3)
    assert other.load(keys_of("absent", 1), [1]).exception()

    taken += [cache.client.take_counters() for cache in (one, other)]
    for operation, counted in node.status().operations.items():
        parts = [each[operation] for each in taken if operation in each]
        sums = [sum(getattr(part, field) for part in parts) for field in Counters.__struct_fields__]
        assert Counters(*sums) == counted
        assert counted.bytes
    assert taken[1]["save"] == Counters(2, 2, 0, 3 * LAYOUT.block_bytes)
    assert one.client.take_counters() == {}


def test_every_call_names_the_fatal_error_until_a_new_daemon_answers(allocate, stack):
    node = stack.enter_context(FailingDaemon())
    cache, patient = allocate(node, wait=0), allocate(node, wait=0.2)
    pending = [cache.finished(cache.offer([1])), cache.finished(cache.expect([2]))]
    node.process.send_signal(signal.SIGUSR1)
    cause = "doomed actor keeps crashing.*the original cause"
    for future in pending:
        with pytest.raises(DaemonDeadError, match=cause):
            future.result()
    assert node.process.wait() == 1
    time.sleep(0.2)  # several attempts to attach fail meanwhile
    for call in (
        lambda: cache.offer([1]),
        lambda: cache.lookup([b"key"]),
        lambda: cache.save([b"key"], [1]).result(),
        lambda: cache.client.reset().result(),
        cache.client.start_profile,
        lambda: patient.offer([1]),
    ):
        with pytest.raises(DaemonDeadError, match=cause):
            call()
    assert cache.client.take_counters() == {"offer": Counters(1, 0, 1), "expect": Counters(1, 0, 1)}

    node.start()
    eventually(lambda: cache.client.attached)
    cache.pull(offered(cache, [1]), [2]).result()
    assert holds(cache, [2], "a")
    node.stop(signal.SIGKILL)
    with pytest.raises(DaemonDeadError, match="process has ended"):
        cache.offer([1])


def test_both_clients_take_a_profile(allocate, daemon):
    cache = allocate()

    async def stop():
        async with AsyncClient(daemon.runtime_dir) as client:
            trace = await client.stop_profile()
            await client.start_profile()
            return trace

    cache.client.start_profile()
    cache.pull(cache.offer([1]), [2]).result()
    assert "pull" in {event["name"] for event in json.loads(asyncio.run(stop()))["traceEvents"]}
    assert json.loads(cache.client.stop_profile())
    with pytest.raises(InvalidRequestError, match="no profile is running"):
        cache.client.stop_profile()
