"""Helpers for all tests."""

import math
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace

from kvd import Client, Layout

LAYOUT = Layout(layers=3, blocks=64, heads=4, block_size=4, head_size=8, dtype="bfloat16")
# 64 MiB: a pull of it is many slices, and far more than sockets buffer.
BIG = Layout(layers=8, blocks=64, heads=8, block_size=32, head_size=128, dtype="bfloat16")
ALL = list(range(64))

host_only = pytest.mark.parametrize("device", ["cpu"])


def require_gpu():
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("KVD_REQUIRE_GPU") else pytest.skip)("torch sees no GPU")


def memory_in_use(device):
    """Of the kind that arenas take, by all processes."""
    if device == "cpu":
        return psutil.virtual_memory().shared
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def settle(cache):
    """As an engine does before its scheduler, which is another client, hears that blocks are computed."""
    if cache.layers[0].is_cuda:
        torch.cuda.current_stream(cache.layers[0].device).synchronize()


def eventually(condition, seconds=20):
    """Wait for something that must happen. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return result


def holds_nothing(daemon):
    status = daemon.status()
    busy = [cache for cache in status.caches if cache.offered_blocks or cache.filling_blocks]
    return not (status.offers or status.claims or status.requests or busy)


def arena_files(pid):
    """The arenas that one of the test's own processes has open."""
    found = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if "kvd-arena" in str(fd.readlink()):
                found.append(fd)
        except FileNotFoundError:
            continue
    return found


def kv(layout, story, position, first_head=0):
    """One block, as [layer, head, token, byte]. Its bytes depend on all that a mix-up could confuse."""
    shape = layout.layers, layout.block_size, layout.row_bytes
    heads = [
        np.frombuffer(
            np.random.default_rng([*story.encode(), position, head]).bytes(math.prod(shape)), np.uint8
        )
        for head in range(first_head, first_head + layout.heads)
    ]
    return torch.from_numpy(np.stack(heads).reshape(-1, *shape)).transpose(0, 1)


def fill(cache, blocks, story, first_head=0):
    for position, block in enumerate(blocks):
        for layer, page in zip(cache.layers, kv(cache.layout, story, position, first_head), strict=True):
            layer.view(torch.uint8)[block] = page
    settle(cache)


def read(cache, block):
    return torch.stack([layer.view(torch.uint8)[block] for layer in cache.layers]).cpu()


def holds(cache, blocks, story, start=0, first_head=0):
    return all(
        torch.equal(read(cache, block), kv(cache.layout, story, position, first_head))
        for position, block in enumerate(blocks, start)
    )


def untouched(cache, blocks):
    return not any(read(cache, block).any() for block in blocks)


def offered(cache, blocks, story="a", **options):
    fill(cache, blocks, story)
    return cache.offer(blocks, **options)


def keys_of(story, count):
    return [f"{story}/{position}".encode() for position in range(count)]


def save(cache, story, count):
    fill(cache, range(count), story)
    return cache.save(keys_of(story, count), range(count)).result()


def loads(cache, story, count):
    """Whether the store gives this story's bytes, into blocks that held others."""
    blocks = range(cache.layout.blocks - count, cache.layout.blocks)[::-1]
    fill(cache, blocks, "stale")
    cache.load(keys_of(story, count), blocks).result()
    return holds(cache, blocks, story)


def rank_of(allocate, on, rank, ranks):
    return allocate(on, replace(LAYOUT, heads=max(1, 4 // ranks)), rank=rank, ranks=ranks, total_heads=4)


def ranks_of(allocate, on, count):
    return [rank_of(allocate, on, rank, count) for rank in range(count)]


def with_shard(ticket, **changes):
    return ticket | {"shards": [ticket["shards"][0] | changes]}


class RemoteWorker:
    """A worker in a process of its own, to be killed. Use it through `kvd.cli.scratch.Worker`."""

    def __init__(self, runtime_dir, layout=LAYOUT, device="cpu"):
        self.client = Client(runtime_dir)
        self.cache = self.client.allocate(layout, model="m", device=device)

    def pid(self):
        return os.getpid()

    def offer(self, blocks, story):
        return offered(self.cache, blocks, story)

    def hold(self, ticket):
        self.client.hold(ticket)

    def start_pull(self, ticket, blocks):
        self.cache.pull(ticket, blocks)

    def start_push(self, ticket, blocks, story, layers):
        fill(self.cache, blocks, story)
        self.cache.push(ticket, blocks, layers=layers)

    def start_save(self, story, count):
        fill(self.cache, range(count), story)
        self.cache.save(keys_of(story, count), range(count))
        self.cache.lookup([])  # its answer shows that the daemon has the save
        return os.getpid()
