"""`kvd bench`: pulls between two worker processes, timed from the call to its completed future."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from rich.console import Console

from kvd.cli.cases import Case
from kvd.cli.scratch import ScratchDaemon, Worker, loopback_peer
from kvd.cli.show import table
from kvd.client.sync import Client
from kvd.peer.keys import write_key_file
from kvd.protocol.errors import TransferError
from kvd.protocol.sizes import format_size

TimedMove = Callable[[list[int], list[int]], float]
_WARM_UP_ROUNDS = 5


class Side:
    """One end of a benchmark, in its own process. Other systems subclass it, to be timed the same way."""

    def __init__(self, case: Case, memory: NDArray[Any]) -> None:
        self.pages = memory.view(np.uint64).reshape(case.layout.layers, case.layout.blocks, -1)

    def fill(self) -> None:
        for layer in self.pages:
            layer[:] = np.random.default_rng().bit_generator.random_raw(layer.shape)

    def wipe(self, blocks: list[int]) -> None:
        self.pages[:, blocks] = 0

    def digest(self, blocks: list[int]) -> bytes:
        digest = xxhash.xxh3_128()
        for block in blocks:
            for page in self.pages[:, block]:
                digest.update(page.data)
        return digest.digest()


class KvdSide(Side):
    def __init__(self, case: Case, runtime_dir: Path) -> None:
        self.client = client = Client(runtime_dir)
        arena = client.make_arena(case.layout.nbytes)
        self.cache = client.allocate(case.layout, model="benchmark", arena=arena)
        super().__init__(case, np.asarray(arena))

    def offer(self, blocks: list[int]) -> Any:
        return self.cache.offer(blocks)

    def timed_pull(self, ticket: Any, blocks: list[int]) -> float:
        start = time.perf_counter()
        self.cache.pull(ticket, blocks).result()
        return time.perf_counter() - start


def median_seconds(case: Case, sender: Worker, receiver: Worker, move: TimedMove, rounds: int) -> float:
    """Each round moves other blocks to other, wiped blocks, and compares every byte by its hash."""
    sender.call("fill")
    times = []
    for _ in range(_WARM_UP_ROUNDS + rounds):
        source, target = (random.sample(range(case.layout.blocks), case.blocks) for _ in range(2))
        receiver.call("wipe", target)
        times.append(move(source, target))
        if receiver.call("digest", target) != sender.call("digest", source):
            raise TransferError(f"wrong bytes arrived in the {case.name} case")
    return float(statistics.median(times[_WARM_UP_ROUNDS:]))


@contextmanager
def two_nodes(**peer: object) -> Iterator[tuple[ScratchDaemon, ScratchDaemon]]:
    with ExitStack() as stack:
        key = Path(stack.enter_context(tempfile.TemporaryDirectory()), "cluster.key")
        write_key_file(key)
        first, second = (stack.enter_context(ScratchDaemon(peer=loopback_peer(key) | peer)) for _ in range(2))
        yield first, second


def time_kvd(case: Case, sending: ScratchDaemon, receiving: ScratchDaemon, rounds: int) -> float:
    with (
        Worker(KvdSide, case, sending.runtime_dir) as sender,
        Worker(KvdSide, case, receiving.runtime_dir) as receiver,
    ):

        def move(source: list[int], target: list[int]) -> float:
            return float(receiver.call("timed_pull", sender.call("offer", source), target))

        return median_seconds(case, sender, receiver, move, rounds)


def run_benchmark(cases: list[Case], rounds: int, as_json: bool) -> None:
    rows, shown = [], table("case", "size", "path", "median", "speed")
    with two_nodes() as (first, second), Console(stderr=True).status("Starting") as progress:
        for case in cases:
            for path, receiving in (("one node", first), ("loopback TCP", second)):
                progress.update(f"{case.name} ({case.about}), {path}")
                seconds = time_kvd(case, first, receiving, rounds)
                rows.append({"case": case.name, "path": path, "bytes": case.nbytes, "seconds": seconds})
                speed = f"{case.nbytes / seconds / 1e9:.1f} GB/s"
                shown.add_row(case.name, format_size(case.nbytes), path, f"{seconds * 1e3:.2f} ms", speed)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(rows)))
    else:
        Console().print(shown, f"Host memory, {rounds} rounds each. Every byte arrived intact.")
