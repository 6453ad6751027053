"""A real store in the test's own process, with real arenas and movers."""

import asyncio
import functools
import hashlib
import os

import msgspec
import numpy as np
import pytest

from kvd.daemon import storage
from kvd.daemon.config import QuotasConfig, StoreConfig
from kvd.memory.caches import ServedCache
from kvd.memory.host import HostArena
from kvd.memory.movers import Movers
from kvd.protocol.spec import CacheSpec
from kvd.store.labels import Origin
from tests.support import LAYOUT, keys_of

BLOCK, SLOT = LAYOUT.block_bytes, 4096 + 128  # what a block costs RAM, and the disk


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


async def soon(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def salted(salt):
    return hashlib.sha256(salt.encode()).digest()


class Keeper:
    """Keeps descriptors for the next store, as systemd does."""

    def __init__(self):
        self.kept = {}

    def inherited(self):
        return {name: os.dup(fd) for name, fd in self.kept.items()}

    def keep(self, name, fd):
        self.kept[name] = os.dup(fd)

    def drop(self, name):
        os.close(self.kept.pop(name))


class Node:
    def __init__(self, blocks=256, disk=None, layout=LAYOUT, **quotas):
        self.layout, self.quotas, self.keeper = layout, quotas, Keeper()
        self._config = StoreConfig(blocks * layout.block_bytes, disk and "256MiB", disk and str(disk))

    async def __aenter__(self):
        self._movers = Movers(2)
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.store.close(20)
        self._movers.close()
        for name in list(self.keeper.kept):
            self.keeper.drop(name)

    async def start(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "DescriptorStore", lambda: self.keeper)
            quotas = msgspec.convert(self.quotas, QuotasConfig)
            self.store = storage.open_store(self._config, quotas, self._movers)
        await self.store.recover()

    async def restart(self):
        await self.store.close(20)
        await self.start()

    def spec(self, model="m"):
        return CacheSpec(self.layout, model, {}, 0, 1, self.layout.heads)

    def identity(self, model="m"):
        return self.spec(model).stored.identity

    def cache(self, model="m", story=None):
        arena = HostArena.create(self.layout.blocks * self.layout.block_bytes)
        if story:
            np.asarray(arena)[:] = np.frombuffer(
                np.random.default_rng(list(story.encode())).bytes(arena.nbytes), "u1"
            )
        return ServedCache(1, self.spec(model), arena, lambda: None)

    def saving(self, story, count, model="m", **origin):
        origin = Origin(**{"images_from": None} | origin)
        return self.store.save([self.cache(model, story)], keys_of(story, count), np.arange(count), 0, origin)

    async def save(self, *arguments, **options):
        saved = await self.saving(*arguments, **options)
        await self.written()
        return saved.held

    async def written(self):
        await soon(lambda: not self.store.status().unwritten)

    def held(self, story, model="m"):
        return sum(self.store.holds(self.identity(model), keys_of(story, 64)))

    async def loads(self, story, count, model="m"):
        """Whether the store writes this story's bytes, and no others."""
        cache = self.cache(model)
        await self.store.load(cache, keys_of(story, count), np.arange(count), 0)
        got, saved = np.asarray(cache.arena), np.asarray(self.cache(model, story).arena)
        return (got[got != 0] == saved[got != 0]).all() and got.astype(bool).sum() > 0.98 * count * BLOCK

    def tier(self, name="ram"):
        return self.store.status().tiers[name]

    def check(self):
        for tier in self.store._tiers.all:
            for pool in tier.pools.values():
                pool.check()
            assert tier.status().bytes == sum(pool.blocks * pool.slot_bytes for pool in tier.pools.values())
