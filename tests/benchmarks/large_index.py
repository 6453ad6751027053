"""A store of a million blocks, through the client: lookups, memory, and stalls from eviction and start-up."""

import os
import random
import signal
import statistics
import tempfile
import time

from kvd import Client, Layout
from kvd.cli.show import table
from kvd.store.index import RECORD
from tests.benchmarks.report import console, ms, private_memory
from tests.service_manager import ManagedDaemon
from tests.support import eventually

PREFIX, MILLION = 256, 2**20
LAYOUT = Layout(layers=1, blocks=PREFIX, heads=1, block_size=1, head_size=16, dtype="bfloat16")


def timed(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def save_more(cache, prefixes, blocks):
    while len(prefixes) * PREFIX < blocks:
        prefixes.append([os.urandom(32) for _ in range(PREFIX)])
        assert cache.save(prefixes[-1], range(PREFIX)).result() == PREFIX


def median_lookup(cache, prefixes):
    times = []
    for keys in random.choices(prefixes, k=1000):
        time.sleep(0.001)
        times.append(timed(cache.lookup, keys))
    return statistics.median(times)


def spread(times):
    return f"median {ms(statistics.median(times))}, worst {ms(max(times))}"


def restart(daemon, cache, prefixes, shown, tier):
    daemon.stop(signal.SIGKILL)
    start = time.perf_counter()
    daemon.start()
    eventually(lambda: cache.lookup([]) == 0)
    serving, times = time.perf_counter() - start, []
    while daemon.status().store.recovering:
        times += [timed(cache.lookup, random.choice(prefixes)) for _ in range(5)]
    recovered = time.perf_counter() - start
    assert cache.lookup(prefixes[-1]) == PREFIX
    shown.add_row(
        f"restart, {tier}: serving after", f"{serving:.2f} s; all blocks found after {recovered:.2f} s"
    )
    shown.add_row("  lookups meanwhile", spread(times) if times else "none: it had recovered already")


def in_ram(shown):
    prefixes = []
    with (
        ManagedDaemon(store={"memory": MILLION * LAYOUT.block_bytes}) as daemon,
        Client(daemon.runtime_dir) as client,
    ):
        cache, empty = client.allocate(LAYOUT, model="m"), private_memory(daemon)
        save_more(cache, prefixes, 10_000)
        few = median_lookup(cache, prefixes)
        save_more(cache, prefixes, MILLION)
        many = median_lookup(cache, prefixes)
        shown.add_row("lookup of 256 keys among 10,000", ms(few))
        shown.add_row("  among 1,048,576", f"{ms(many)} ({many / few:.2f}x)")
        times = [
            timed(save_more, cache, prefixes, len(prefixes) * PREFIX + 1) for _ in range(MILLION // PREFIX)
        ]
        shown.add_row("saves that each evict 256 blocks", spread(times))
        each = (private_memory(daemon) - empty) / MILLION + RECORD.itemsize  # the records are shared memory
        shown.add_row("index, after replacing every block", f"{each:.0f} bytes a block")
        restart(daemon, cache, prefixes, shown, "from RAM")


def on_disk(shown):
    prefixes = []
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as directory,
        ManagedDaemon(store={"memory": "1MiB", "disk": "5GiB", "disk_dir": directory}) as daemon,
        Client(daemon.runtime_dir) as client,
    ):
        cache = client.allocate(LAYOUT, model="m")
        for blocks in range(0, MILLION + 1, 8192):
            save_more(cache, prefixes, blocks)
            eventually(lambda: not daemon.status().store.unwritten)
        assert daemon.status().store.tiers["disk"].blocks == MILLION
        client.reset(tier="ram").result()
        restart(daemon, cache, prefixes, shown, "from disk")


if __name__ == "__main__":
    results = table("a million blocks", "")
    in_ram(results)
    on_disk(results)
    console.print(results)
