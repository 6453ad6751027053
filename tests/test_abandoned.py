"""What is dropped before its first use."""

import os
import signal

import psutil
import pytest

from kvd import Client
from kvd.cli.scratch import Worker
from tests.support import BIG, arena_files, eventually, keys_of, loads, save


class Starting:
    """An engine's worker that has got no further than its memory."""

    def __init__(self, runtime_dir):
        self.client = Client(runtime_dir)

    def reach(self, stage):
        self.arena = self.client.make_arena(BIG.nbytes)
        if stage == "cache":
            self.client.allocate(BIG, model="m", arena=self.arena)
        return os.getpid()


@pytest.mark.parametrize("stage", ["arena", "cache"])
def test_a_worker_killed_before_it_uses_its_memory_leaves_none(daemon, stage):
    with Worker(Starting, daemon.runtime_dir) as worker:
        pid = worker.call("reach", stage)
        assert len(daemon.status().caches) == (stage == "cache")
        os.kill(pid, signal.SIGKILL)
    process = psutil.Process(daemon.process.pid)
    eventually(lambda: not (daemon.status().clients or arena_files(process.pid)))
    eventually(lambda: not any("kvd-arena" in mapping.path for mapping in process.memory_maps()))


def test_a_thousand_requests_dropped_after_their_lookup_leave_the_whole_store(allocate, start_store):
    cache = allocate(start_store(8))
    save(cache, "a", 8)
    reservations = [cache.reserve(keys_of("a", 8)) for _ in range(1000)]
    assert all(reservation.found.result() == 8 for reservation in reservations)
    assert save(cache, "b", 8) == 0
    for reservation in reservations:
        reservation.release()
    eventually(lambda: all(reservation.ended for reservation in reservations))
    assert save(cache, "b", 8) == 8
    assert loads(cache, "b", 8)
