"""One daemon by itself: a timeline, other shapes, an urgent pull among large ones, idleness, and commands."""

import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path

import click
import numpy as np

from kvd import Client
from kvd.cli.benchmark import KvdSide
from kvd.cli.cases import CASES
from kvd.cli.scratch import ScratchDaemon, Worker
from kvd.cli.show import table
from tests.benchmarks import shapes
from tests.benchmarks.report import console, ms
from tests.benchmarks.timeline import timeline

LARGE, TINY = CASES["large"], CASES["tiny"]
URGENT_PULLS, URGENT = 1000, -1
IDLE_CLIENTS, IDLE_SECONDS = (1, 8, 32), 8


class Traffic:
    """Keeps two large pulls under way."""

    def __init__(self, runtime_dir):
        self.sender, self.receiver = (KvdSide(LARGE, runtime_dir) for _ in range(2))
        self.sender.fill()
        blocks = random.sample(range(LARGE.layout.blocks), 2 * LARGE.blocks)
        self.halves = blocks[: LARGE.blocks], blocks[LARGE.blocks :]
        self.pulled, self.stopping, self.threads = [], threading.Event(), ThreadPoolExecutor(2)

    def start(self):
        self.began = time.perf_counter()
        self.floods = [self.threads.submit(self.flood, *blocks) for blocks in permutations(self.halves)]

    def flood(self, source, target):
        while not self.stopping.is_set():
            self.pulled.append(self.receiver.timed_pull(self.sender.offer(source), target))
        return source, target

    def stop(self):
        """Returns its bytes a second."""
        self.stopping.set()
        moves = [flood.result() for flood in self.floods]
        speed = len(self.pulled) * LARGE.nbytes / (time.perf_counter() - self.began)
        assert all(self.sender.digest(source) == self.receiver.digest(target) for source, target in moves)
        return speed


def urgent_pulls(sender, receiver):
    times = []
    for _ in range(URGENT_PULLS):
        source, target = ([random.randrange(TINY.layout.blocks)] for _ in range(2))
        receiver.wipe(target)
        ticket = sender.offer(source)
        time.sleep(random.uniform(0.001, 0.003))
        start = time.perf_counter()
        receiver.cache.pull(ticket, target, priority=URGENT).result()
        times.append(time.perf_counter() - start)
        assert receiver.digest(target) == sender.digest(source), "wrong bytes"
    return np.percentile(times, [50, 99])


def urgent():
    shown = table("a tiny urgent pull", "median", "p99", "p99 of the idle median", "the large ones move")
    with ScratchDaemon() as daemon:
        sender, receiver = (KvdSide(TINY, daemon.runtime_dir) for _ in range(2))
        with sender.client, receiver.client:
            sender.fill()
            idle = urgent_pulls(sender, receiver)
            with Worker(Traffic, daemon.runtime_dir) as traffic:
                traffic.call("start")
                try:
                    busy = urgent_pulls(sender, receiver)
                finally:
                    speed = f"{traffic.call('stop') / 1e9:.1f} GB/s"
    for name, (median, p99), moved in (("idle", idle, ""), ("beside large ones", busy, speed)):
        shown.add_row(name, ms(median), ms(p99), f"{p99 / idle[0]:.1f}x", moved)
    return shown


def processor_seconds(daemon):
    threads = Path(f"/proc/{daemon.process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def idle():
    shown = table("clients of an idle daemon", "of a core")
    with ScratchDaemon() as daemon, ExitStack() as clients:
        for count in IDLE_CLIENTS:
            while daemon.status().clients < count:
                clients.enter_context(Client(daemon.runtime_dir)).allocate(CASES["short"].layout, model="m")
                time.sleep(random.uniform(0, 0.1))  # or their heartbeats would come together
            time.sleep(1)
            before = processor_seconds(daemon)
            time.sleep(IDLE_SECONDS)
            shown.add_row(str(count), f"{(processor_seconds(daemon) - before) / IDLE_SECONDS:.2%}")
    return shown


def seconds_to_run(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def one_round_of_commands():
    start = time.perf_counter()
    with ScratchDaemon() as daemon, Client(daemon.runtime_dir) as client:
        times = {"kvd serve, until it is healthy": time.perf_counter() - start}
        directory, cache = daemon.runtime_dir, client.allocate(CASES["short"].layout, model="m")
        cache.save([b"key"], [0], request_id="a-request").result()
        requests = ({"timestamp": n, "input_length": 1024, "hash_ids": [n % 9, n + 9]} for n in range(1000))
        (directory / "trace").write_text("\n".join(map(json.dumps, requests)))
        there = "--runtime-dir", directory
        for name, arguments in {
            "--help": (),
            "--version": (),
            "health": there,
            "status": there,
            "status --json": there,
            "explain": ("a-request", *there),
            "profile start": there,
            "profile stop": (directory / "profile", *there),
            "reset": there,
            "reset-multimodal": there,
            "load-adapter": ("name", "00", "--model", "m", *there),
            "keygen": (directory / "key",),
            "replay": (directory / "trace", "--memory", "8GiB"),
        }.items():
            times[f"kvd {name}"] = seconds_to_run("-m", "kvd", *name.split(), *arguments)
    return times | {"python -c pass": seconds_to_run("-c", "pass")}


def commands(rounds):
    shown, times = table("command", "with start-up"), [one_round_of_commands() for _ in range(rounds)]
    for name in times[0]:
        shown.add_row(name, ms(np.median([each[name] for each in times])))
    return shown


PARTS = "timeline", "shapes", "urgent", "idle", "commands"


@click.command()
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True)
@click.option("--shape", "names", type=click.Choice(list(shapes.SHAPES)), multiple=True)
@click.option("--rounds", default=5)
def main(parts, names, rounds):
    """The shape "ten times" needs 17 GiB of memory."""
    run = {
        "timeline": timeline,
        "shapes": lambda: shapes.compare(names or shapes.SHAPES, rounds),
        "urgent": urgent,
        "idle": idle,
        "commands": lambda: commands(rounds),
    }
    for part in parts or PARTS:
        console.print(run[part]())


if __name__ == "__main__":
    main()
