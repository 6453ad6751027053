"""The large case: how much of it a push hides behind prefill, and what resharding costs."""

import time
from functools import partial

import numpy as np
import xxhash
from msgspec.structs import replace
from rich.console import Console

from kvd import Client
from kvd.cli.benchmark import KvdSide, median_seconds, time_kvd, two_nodes
from kvd.cli.cases import CASES
from kvd.cli.scratch import Worker
from kvd.cli.show import table

CASE, ROUNDS = CASES["large"], 11
LAYER_SECONDS = 0.010


class PushSide(KvdSide):
    def expect(self, blocks):
        self.ticket, self.landed_at = self.cache.expect(blocks), None
        self.cache.finished(self.ticket).add_done_callback(
            lambda _: setattr(self, "landed_at", time.monotonic())
        )
        return self.ticket

    def produce(self, ticket, blocks):
        """Returns when the last layer was yielded, and when the sender was told of its landing."""
        push, start = self.cache.push(ticket, blocks, layers=0), time.monotonic()
        for layers in range(1, CASE.layout.layers + 1):
            time.sleep(max(0, start + layers * LAYER_SECONDS - time.monotonic()))
            yielded_at = time.monotonic()
            self.cache.advance(ticket, layers=layers)
        push.result()
        return yielded_at, time.monotonic()

    def landed(self):
        while self.landed_at is None:
            time.sleep(0.001)
        self.cache.finished(self.ticket).result()
        return self.landed_at


class Ranks:
    """All ranks of one engine, each with a client of its own."""

    def __init__(self, runtime_dir, ranks):
        layout = replace(CASE.layout, heads=CASE.layout.heads // ranks)
        self.scheduler, self.clients = Client(runtime_dir), [Client(runtime_dir) for _ in range(ranks)]
        arenas = [client.make_arena(layout.nbytes) for client in self.clients]
        self.caches = [
            client.allocate(layout, model="benchmark", rank=rank, ranks=ranks, arena=arena)
            for rank, (client, arena) in enumerate(zip(self.clients, arenas, strict=True))
        ]
        self.pages = [
            np.asarray(arena).view(np.uint64).reshape(layout.layers, layout.blocks, -1) for arena in arenas
        ]

    def fill(self):
        for layer in (layer for pages in self.pages for layer in pages):
            layer[:] = np.random.default_rng().bit_generator.random_raw(layer.shape)

    def wipe(self, blocks):
        for pages in self.pages:
            pages[:, blocks] = 0

    def digest(self, blocks):
        digest = xxhash.xxh3_128()
        for block in blocks:
            digest.update(np.concatenate([pages[:, block] for pages in self.pages], axis=1).data)
        return digest.digest()

    def offer(self, blocks):
        return self.scheduler.offer([cache.handle for cache in self.caches], blocks)

    def timed_pull(self, ticket, blocks):
        start = time.perf_counter()
        for pull in [cache.pull(ticket, blocks) for cache in self.caches]:
            pull.result()
        return time.perf_counter() - start


def wait_after_last_layer(sending, receiving):
    with (
        Worker(PushSide, CASE, sending.runtime_dir) as sender,
        Worker(PushSide, CASE, receiving.runtime_dir) as receiver,
    ):

        def move(source, target):
            yielded_at, told_at = sender.call("produce", receiver.call("expect", target), source)
            return max(told_at, receiver.call("landed")) - yielded_at

        return median_seconds(CASE, sender, receiver, move, ROUNDS)


def time_resharding(sending, receiving, sending_ranks, receiving_ranks):
    with (
        Worker(Ranks, sending.runtime_dir, sending_ranks) as sender,
        Worker(Ranks, receiving.runtime_dir, receiving_ranks) as receiver,
    ):

        def move(source, target):
            return receiver.call("timed_pull", sender.call("offer", source), target)

        return median_seconds(CASE, sender, receiver, move, ROUNDS)


def main():
    shown = table("", "time", "of a whole, unsharded pull's")
    with two_nodes() as (first, second):
        for path, receiving in (("two daemons", second), ("one daemon", first)):
            whole = time_kvd(CASE, first, receiving, ROUNDS)
            for name, measure in {
                "a whole pull": lambda *_, whole=whole: whole,
                "push, after its last layer": wait_after_last_layer,
                "8 ranks to 2": partial(time_resharding, sending_ranks=8, receiving_ranks=2),
                "2 ranks to 8": partial(time_resharding, sending_ranks=2, receiving_ranks=8),
            }.items():
                seconds = measure(first, receiving)
                shown.add_row(f"{path}: {name}", f"{seconds * 1e3:.1f} ms", f"{seconds / whole:.2f}x")
    Console().print(shown)


if __name__ == "__main__":
    main()
