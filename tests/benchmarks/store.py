"""The store beside LMCache's server, and its disk tier beside a plain read, on the large case."""

import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from kvd.cli.benchmark import KvdSide
from kvd.cli.cases import CASES
from kvd.cli.scratch import ScratchDaemon, Worker, free_port_pair
from kvd.cli.show import table
from kvd.memory.host import HostArena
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


def time_lmcache(mode, rounds):
    """Its own benchmark, which checks the bytes. Most rounds are warm, and so the median is."""
    lmcache, port = Path(sys.executable).with_name("lmcache"), free_port_pair()
    env = os.environ | {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    serve = (
        f"server --host 127.0.0.1 --port {port} --http-port {port + 1} --disable-observability "
        f"--l1-size-gb {POOL_GIB} --eviction-policy LRU --no-l1-use-lazy --supported-transfer-mode auto "
        f"--shm-name bench-{port}"
    )
    bench = (
        f"bench server --rpc-url tcp://127.0.0.1:{port} --url= --mode cpu --transfer-mode {mode} "
        f"--num-tokens 4096 --block-allocation random --format json "
        f"--end {WARM_UP + max(rounds, 2 * WARM_UP)}"
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port + 1)) == 0

    with (
        subprocess.Popen([lmcache, *serve.split()], **quiet) as server,
        tempfile.NamedTemporaryFile() as output,
    ):
        try:
            eventually(listens, seconds=120)
            subprocess.run([lmcache, *bench.split(), "--output", output.name], check=True, **quiet)
        finally:
            server.terminate()
        metrics = json.loads(Path(output.name).read_text())["metrics"]
    assert metrics["results"]["pass_rate"] == 100
    names = {"save": "cold_store", "load": "warm_retrieve", "lookup": "warm_lookup"}
    return {operation: metrics[name][f"{name}_p50"] / 1e3 for operation, name in names.items()}


def uncache(path):
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_plain_read(path, direct):
    buffer = np.asarray(HostArena.create(2 << 20))
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", buffering=0) as file:
        start = time.perf_counter()
        for _ in range(LARGE.nbytes // len(buffer)):
            assert file.readinto(buffer) == len(buffer)
        return time.perf_counter() - start


def time_disk(directory, rounds):
    """Each round reads the very same file in each way, with the page cache emptied of it first."""
    keys, source, target = fresh_request()
    times = {
        "plain read": [],
        "plain read, O_DIRECT": [],
        "load": [],
        "lookup, load": [],
        "lookup, load, into unused RAM": [],
    }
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
                if way.startswith("plain"):
                    found.append(time_plain_read(path, "O_DIRECT" in way))
                else:
                    found.append(side.call("timed_from_disk", keys, target, way))
                    assert side.call("digest", target) == expected
                    assert daemon.status().store.tiers["disk"].hits == hits + len(keys) * ("lookup" in way)
    return {way: statistics.median(found) for way, found in times.items()}


@click.command()
@click.option("--rounds", default=15)
@click.option("--disk-dir", default="/var/tmp", help="Where the disk tier is timed.")
def main(rounds, disk_dir):
    kvd = time_kvd(rounds)
    modes = {mode: time_lmcache(mode, rounds) for mode in ("lmcache_driven", "engine_driven")}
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
