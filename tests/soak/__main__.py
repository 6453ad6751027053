"""Transfers of every kind, every byte checked, under faults: `python -m tests.soak --help`.

The seed fixes the faults and each thread's choices, but not how the threads interleave.
"""

import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from kvd import Client
from tests.soak.cluster import Cluster
from tests.soak.ledger import KINDS, Ledger
from tests.soak.transfers import PATIENCE_SECONDS
from tests.support import arena_files, eventually, holds_nothing

_CALM_TRANSFERS = 300


class Usage(NamedTuple):
    mebibytes: float  # private to the process
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid):
        memory = (process := psutil.Process(pid)).memory_info()
        return cls(round((memory.rss - memory.shared) / 2**20, 1), process.num_fds(), process.num_threads())


# From the middle of a run to its end. A client remembers 16,384 ends, and pools start threads on demand.
_MOST_GROWTH = Usage(mebibytes=12, descriptors=2, threads=4)


class Soak:
    def __init__(self, stack, seed):
        self._chance = random.Random(seed)
        self._ledger = Ledger(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvd-soak-"))))
        self._cluster = Cluster(stack, self._ledger, self._chance)
        self._faults = Counter()
        self._began = time.monotonic()

    def storm(self, transfers, faults):
        """Each fault comes after its share of the transfers, whether or not the last one has healed."""
        self._ledger.running.value, first = True, self._ledger.total(*KINDS)
        weights = self._cluster.faults
        for number, fault in enumerate(self._chance.choices(list(weights), weights.values(), k=faults)):
            self._go_on_until(first + transfers * (number + 1) // (faults + 1))
            fault()
            self._faults[fault.__name__] += 1
        self._go_on_until(first + transfers)

    def calm(self):
        """With no fault, no transfer fails. The first tries may still meet what the last fault left."""
        for _ in range(4):
            self._pause()
            before = self._ledger.failures()
            self.storm(_CALM_TRANSFERS, faults=0)
            self._pause()
            if not (failures := self._ledger.failures() - before):
                return {name: Usage.of(pid) for name, pid in self._cluster.lasting.items()}
        raise AssertionError(f"transfers fail with no fault: {failures}")

    def end(self):
        self._cluster.dismiss_workers()
        for daemon in self._cluster.daemons:
            self._require_empty(daemon)
            assert daemon.stop() == 0, "a daemon did not stop cleanly"
        self._require_no_traceback()

    def report(self):
        total, seconds = self._ledger.total, time.monotonic() - self._began
        print(f"{total(*KINDS):,} transfers of {total('bytes') / 2**30:.1f} GiB in {seconds:.0f} s")
        print(" ", ", ".join(f"{total(name):,} {name}" for name in (*KINDS, "parked")))
        print(f"{self._faults.total()} faults")
        print(" ", ", ".join(f"{count} {name}" for name, count in self._faults.most_common()))
        print(f"{total('aborted'):,} sides of transfers were given up, and {total('failed'):,} failed")
        for failure, count in self._ledger.failures().most_common():
            print(f"{count:8,} {failure}")

    def _go_on_until(self, transfers):
        done, deadline = -1, 0
        while (now := self._ledger.total(*KINDS)) < transfers:
            self._cluster.require_alive()
            if now > done:
                done, deadline = now, time.monotonic() + 2 * PATIENCE_SECONDS
            assert time.monotonic() < deadline, "no transfer succeeds any more"
            time.sleep(0.02)

    def _pause(self):
        def all_ended():
            self._cluster.require_alive()
            return not self._ledger.total("busy") and all(map(_is_idle, self._cluster.daemons))

        self._ledger.running.value = False
        eventually(all_ended, 2 * PATIENCE_SECONDS)
        self._require_no_traceback()

    def _require_empty(self, daemon):
        """A block that is still pinned, or room that is still lent to an offer, outlasts a reset."""
        with Client(daemon.runtime_dir) as client:
            client.reset().result()
        eventually(lambda: not any(tier.bytes for tier in daemon.status().store.tiers.values()))
        eventually(lambda: not (daemon.status().caches or daemon.status().clients))
        eventually(lambda: not arena_files(daemon.process.pid))

    def _require_no_traceback(self):
        for daemon in self._cluster.daemons:
            log = daemon.log.read_text()
            assert (at := log.find("Traceback")) < 0, log[max(0, at - 500) : at + 4000]


def _is_idle(daemon):
    status = daemon.status()
    under_way = any(counters.under_way for counters in status.operations.values())
    return holds_nothing(daemon) and not (under_way or status.store.unwritten)


@click.command(context_settings={"show_default": True})
@click.option("--transfers", default=200_000, type=click.IntRange(0), help="That must succeed.")
@click.option("--faults", default=200, type=click.IntRange(0))
@click.option("--parts", default=6, type=click.IntRange(2), help="Usage is measured after each.")
@click.option("--seed", default=0)
def main(transfers, faults, parts, seed):
    """Run 8 workers on 2 daemons. Fails on a wrong byte, a request without exactly one end, or a leak."""
    with ExitStack() as stack:
        soak = Soak(stack, seed)
        stack.callback(soak.report)
        usages = []
        for part in range(parts):
            soak.storm(len(range(part, transfers, parts)), len(range(part, faults, parts)))
            usages.append(soak.calm())
        soak.end()
    middle, end = usages[parts // 2 - 1], usages[-1]
    for name in end:
        print(f"{name}, after each part:", *(tuple(usage[name]) for usage in usages), Usage._fields)
    for name in middle:
        for what, then, now, most in zip(Usage._fields, middle[name], end[name], _MOST_GROWTH, strict=True):
            assert now - then <= most, f"{name} has grown from {then} {what} to {now}"


main()
