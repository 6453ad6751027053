"""Each transfer through each client, on shapes of cache beside the usual one, against one memcpy."""

import asyncio
import random
import secrets
import statistics
import time
from concurrent.futures import Future
from inspect import isawaitable
from typing import NamedTuple

import numpy as np

from kvd import AsyncClient, Client, Layout
from kvd.cli.scratch import ScratchDaemon
from kvd.cli.show import table
from kvd.protocol.sizes import format_size
from tests.benchmarks.report import ms

OPERATIONS = "pull", "push", "save", "load"
WARM_UP_ROUNDS = 2  # which make the store's memory present


class Shape(NamedTuple):
    blocks: int  # in each transfer
    layers: int = 32
    heads: int = 8
    block_size: int = 16
    head_size: int = 128
    row_size: int | None = None
    order: str = "LBHNC"
    at_once: int = 1

    @property
    def layout(self):
        """With room to shuffle in."""
        moved = self.blocks * self.at_once
        sizes = self.layers, moved + min(moved, 256), self.heads, self.block_size, self.head_size
        return Layout(*sizes, "bfloat16", self.row_size).in_order(self.order)

    @property
    def nbytes(self):
        return self.blocks * self.at_once * self.layout.block_bytes


SHAPES = {
    "large": Shape(256),
    "MLA": Shape(64, layers=61, heads=1, block_size=64, head_size=576, row_size=576),
    "4 KiB pieces": Shape(512, heads=1, head_size=64),
    "80 layers": Shape(256, layers=80, heads=2),
    "128 tokens": Shape(32, block_size=128),
    "tokens outermost": Shape(256, order="LBNHC"),
    "64 at once": Shape(32, heads=1, at_once=64),
    "ten times": Shape(2560),
}


async def got(answer):
    """Of either client."""
    return await answer if isawaitable(answer) else answer


async def seconds_for(calls):
    start = time.perf_counter()
    if isinstance((started := list(calls))[0], Future):
        for future in started:
            future.result()
    else:
        await asyncio.gather(*started)
    return time.perf_counter() - start


class Pair:
    """Two arenas. Every round moves other blocks to other blocks, so bytes that did not arrive show."""

    def __init__(self, shape, client):
        self.shape, layout = shape, shape.layout
        self.arenas = [client.make_arena(layout.nbytes) for _ in range(2)]
        self.memory = [np.asarray(arena)[: layout.nbytes].view(np.uint64) for arena in self.arenas]
        self.pages = [memory.reshape(layout.layers, layout.blocks, -1) for memory in self.memory]
        for layer in self.pages[0]:
            layer[:] = np.random.default_rng().bit_generator.random_raw(layer.shape)

    def memcpy(self):
        source, target = (memory[: self.shape.nbytes // 8] for memory in self.memory)
        start = time.perf_counter()
        target[:] = source
        return time.perf_counter() - start

    def shuffle(self):
        """The source's blocks and the target's, for each transfer."""
        each, at_once = self.shape.blocks, self.shape.at_once
        chosen = (random.sample(range(self.shape.layout.blocks), each * at_once) for _ in range(2))
        return list(zip(*(np.reshape(blocks, (at_once, each)).tolist() for blocks in chosen), strict=True))

    def check(self, moves):
        for source, target in moves:
            for read, written in zip(source, target, strict=True):
                assert np.array_equal(self.pages[0][:, read], self.pages[1][:, written]), "wrong bytes"

    async def one_round(self, sender, receiver):
        moves = self.shuffle()
        pulls = [(await got(sender.offer(source)), target) for source, target in moves]
        pull = await seconds_for(receiver.pull(*arguments) for arguments in pulls)
        self.check(moves)
        moves = self.shuffle()
        pushes = [(await got(receiver.expect(target)), source) for source, target in moves]
        push = await seconds_for(sender.push(*arguments) for arguments in pushes)
        self.check(moves)
        moves = self.shuffle()
        keyed = [([secrets.token_bytes(32) for _ in source], source, target) for source, target in moves]
        save = await seconds_for(sender.save(keys, source) for keys, source, _ in keyed)
        # Eviction is not by age alone, so one of many saves may have taken another's room.
        while lost := [move for move in keyed if await got(sender.lookup(move[0])) < len(move[0])]:
            await seconds_for(sender.save(keys, source) for keys, source, _ in lost)
        load = await seconds_for(receiver.load(keys, target) for keys, _, target in keyed)
        self.check(moves)
        return pull, push, save, load


async def time_shape(shape, rounds):
    """The seconds of a memcpy, and by client those of each operation."""
    store = {"memory": shape.nbytes + min(shape.nbytes // 2, 256 << 20)}
    with ScratchDaemon(store=store) as daemon, Client(daemon.runtime_dir) as client:
        async with AsyncClient(daemon.runtime_dir) as async_client:
            pair, medians = Pair(shape, client), {}
            for each in (client, async_client):
                caches = [await got(each.allocate(shape.layout, model="m", arena=one)) for one in pair.arenas]
                warm_up = WARM_UP_ROUNDS if each is client else 0
                times = [await pair.one_round(*caches) for _ in range(warm_up + rounds)]
                medians[type(each).__name__] = np.median(times[warm_up:], axis=0)
            return statistics.median(pair.memcpy() for _ in range(rounds)), medians


def compare(names, rounds):
    shown = table("shape", "size", "memcpy", "client", *OPERATIONS)
    for name in names:
        memcpy, medians = asyncio.run(time_shape(SHAPES[name], rounds))
        for client, times in medians.items():
            cells = (f"{seconds * 1e3:.1f} ({seconds / memcpy:.2f}x)" for seconds in times)
            shown.add_row(name, format_size(SHAPES[name].nbytes), ms(memcpy), client, *cells)
    return shown
