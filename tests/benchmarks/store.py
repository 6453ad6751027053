"""The store beside LMCache's server, and its disk tier beside a plain read, on the large case."""

import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from kvd.cli.benchmark import KvdSide
from kvd.cli.cases import CASES
from kvd.cli.scratch import ScratchDaemon, Worker
from kvd.cli.show import table
from kvd.memory.host import HostArena
from tests.benchmarks.lmcache_server import time_lmcache
from tests.benchmarks.report import console, ms
from tests.support import eventually

LARGE = CASES["large"]
POOL_GIB = 3  # six requests. All later rounds reuse memory that was used before.
WARM_UP = 6


class StoreSide(KvdSide):
    def timed(self, operation, *arguments):
        start = time.perf_counter()
        result = getattr(self.cache, operation)(*arguments)
        if operation != "lookup":
            result = result.result()
        return time.perf_counter() - start, result

    def timed_from_disk(self, keys, blocks, way):
        if "unused RAM" in way:
            self.client.reset(tier="ram").result()
        start = time.perf_counter()
        self.cache.load(keys[: self.cache.lookup(keys)] if "lookup" in way else keys, blocks).result()
        return time.perf_counter() - start


def fresh_request():
    source, target = (random.sample(range(LARGE.layout.blocks), LARGE.blocks) for _ in range(2))
    return [os.urandom(32) for _ in source], source, target


def time_kvd(rounds):
    times = {"save": [], "load": [], "lookup": []}
    with (
        ScratchDaemon(store={"memory": f"{POOL_GIB}GiB"}) as daemon,
        Worker(StoreSide, LARGE, daemon.runtime_dir) as saver,
        Worker(StoreSide, LARGE, daemon.runtime_dir) as loader,
    ):
        saver.call("fill")
        for _ in range(WARM_UP + rounds):
            keys, source, target = fresh_request()
            loader.call("wipe", target)
            for side, operation, arguments in (
                (saver, "save", (keys, source)),
                (loader, "lookup", (keys,)),
                (loader, "load", (keys, target)),
            ):
                seconds, result = side.call("timed", operation, *arguments)
                assert result in (None, len(keys))
                times[operation].append(seconds)
            assert loader.call("digest", target) == saver.call("digest", source)
    return {operation: statistics.median(found[WARM_UP:]) for operation, found in times.items()}


def uncache(path):
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_plain_read(path, direct, memory):
    """In pieces of one block, which go round `memory`."""
    pieces = np.asarray(memory).reshape(-1, LARGE.layout.block_bytes)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", buffering=0) as file:
        start = time.perf_counter()
        for n in range(LARGE.blocks):
            assert file.readinto(pieces[n % len(pieces)]) == pieces.shape[1]
        return time.perf_counter() - start


def time_first_touch():
    start = time.perf_counter()
    HostArena.create(LARGE.nbytes)
    return time.perf_counter() - start


def time_disk(directory, rounds):
    """Each round reads the very same file in each way, with the page cache emptied of it first."""
    keys, source, target = fresh_request()
    block, whole = HostArena.create(LARGE.layout.block_bytes), HostArena.create(LARGE.nbytes)
    plain = {
        "plain read": (False, block),
        "plain read, O_DIRECT": (True, block),
        "plain read, O_DIRECT, into 512 MiB": (True, whole),
    }
    times = {way: [] for way in (*plain, "load", "lookup, load", "lookup, load, into unused RAM")}
    with (
        tempfile.TemporaryDirectory(dir=directory) as disk_dir,
        ScratchDaemon(store={"memory": LARGE.nbytes, "disk": "2GiB", "disk_dir": disk_dir}) as daemon,
        Worker(StoreSide, LARGE, daemon.runtime_dir) as side,
    ):
        side.call("fill")
        expected = side.call("digest", source)
        other_keys, _, _ = fresh_request()
        for saved in (keys, other_keys):
            side.call("timed", "save", saved, source)
            eventually(lambda: not daemon.status().store.unwritten, seconds=300)
        (path,) = Path(disk_dir).glob("store/*.blocks")
        for _ in range(rounds):
            for way, found in times.items():
                side.call("wipe", target)
                side.call("timed", "save", other_keys, source)  # pushes the others out of RAM
                hits = daemon.status().store.tiers["disk"].hits
                uncache(path)
                if way in plain:
                    found.append(time_plain_read(path, *plain[way]))
                else:
                    found.append(side.call("timed_from_disk", keys, target, way))
                    assert side.call("digest", target) == expected
                    assert daemon.status().store.tiers["disk"].hits == hits + len(keys) * ("lookup" in way)
    times["no read: only faulting in unused RAM"] = [time_first_touch() for _ in range(rounds)]
    return {way: statistics.median(found) for way, found in times.items()}


@click.command()
@click.option("--rounds", default=15)
@click.option("--disk-dir", default="/var/tmp", help="Where the disk tier is timed.")
def main(rounds, disk_dir):
    kvd = time_kvd(rounds)
    modes = time_lmcache(POOL_GIB, WARM_UP, rounds)
    in_ram = table("512 MiB, 256 keys", "kvd", *modes, "ratio")
    for operation, seconds in kvd.items():
        theirs = [times[operation] for times in modes.values()]
        in_ram.add_row(operation, ms(seconds), *map(ms, theirs), f"{min(theirs) / seconds:.2f}x")
    on_disk, times = (
        table("512 MiB from disk", "time", "speed, of the better plain read's"),
        time_disk(disk_dir, rounds),
    )
    plain = min(seconds for way, seconds in times.items() if way.startswith("plain"))
    for way, seconds in times.items():
        on_disk.add_row(way, ms(seconds), f"{plain / seconds:.0%}")
    console.print(in_ram, on_disk, f"Medians of {rounds} rounds. Every byte of every round was checked.")


if __name__ == "__main__":
    main()
