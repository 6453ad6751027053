"""What a block, a lookup and a node cost the directory's server."""

import asyncio
import os
import random
import statistics
import time

import numpy as np
import valkey

from kvd import Layout
from kvd.cli.show import table
from tests.benchmarks.report import console, ms
from tests.directory_server import DirectoryServer
from tests.in_process import Node, soon
from tests.test_directory import member

PREFIX, PREFIXES, LOOKUPS = 256, 1024, 2000
BLOCKS = PREFIX * PREFIXES
LAYOUT = Layout(layers=1, blocks=PREFIX, heads=1, block_size=1, head_size=16, dtype="bfloat16")


def spent(raw):
    info = raw.info()
    return np.array([info["used_memory"], (info["used_cpu_sys"] + info["used_cpu_user"]) * 1e6])


def new_prefix():
    return [os.urandom(32) for _ in range(PREFIX)]


async def save_all(node):
    cache, prefixes, start = node.cache(), [new_prefix() for _ in range(PREFIXES)], time.process_time()
    for keys in prefixes:
        await node.store.save([cache], keys, np.arange(PREFIX), 0)
    return prefixes, (time.process_time() - start) * 1e6 / BLOCKS


async def measure(server, raw, shown):
    async with Node(BLOCKS, layout=LAYOUT) as alone:
        for name in ("fills the store", "evicts another"):
            shown.add_row(f"no directory: a block that {name}", f"daemon {(await save_all(alone))[1]:.2f} µs")
    async with member(server.url, 1, blocks=BLOCKS, layout=LAYOUT) as a, member(server.url, 2) as b:
        await soon(lambda: not (a.directory.status.fault or b.directory.status.fault))
        for name in ("fills the store", "evicts another"):
            before = spent(raw)
            prefixes, own = await save_all(a)
            await asyncio.sleep(0.3)  # for the last batch
            memory, cpu = (spent(raw) - before) / BLOCKS
            shown.add_row(f"a block that {name}", f"daemon {own:.2f} µs, server {cpu:.2f} µs, {memory:.1f} B")
        prefixes = [keys for keys in prefixes if all(a.store.holds(a.identity(), keys))]
        shown.add_row("entries written or withdrawn", f"{a.directory.status.published:,}")
        for name, asked in (("hit", random.choices(prefixes, k=LOOKUPS)), ("miss", [new_prefix()] * LOOKUPS)):
            before, times = spent(raw), []
            for keys in asked:
                start = time.perf_counter()
                assert bool(await b.directory.locate(a.identity(), keys)) == (name == "hit")
                times.append(time.perf_counter() - start)
            cpu = (spent(raw) - before)[1] / LOOKUPS
            shown.add_row(f"a {name} of 256 keys", f"{ms(statistics.median(times))}, server {cpu:.0f} µs")


if __name__ == "__main__":
    with DirectoryServer() as started, valkey.Valkey("127.0.0.1", started.port) as client:
        info = client.info()
        results = table(
            f"{info.get('server_name', 'redis')} {info.get('valkey_version', info['redis_version'])}", ""
        )
        asyncio.run(measure(started, client, results))
    console.print(results)
