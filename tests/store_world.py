"""A real store on stepped threads, its requests, and a model of the bytes that they may find."""

import asyncio
import hashlib
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from kvd.daemon import storage
from kvd.daemon.config import Quota, QuotasConfig, StoreConfig
from kvd.memory.caches import ServedCache
from kvd.memory.host import SparseArena
from kvd.protocol.errors import CapacityError, TransferError
from kvd.protocol.loans import Loan
from kvd.protocol.spec import CacheSpec
from kvd.store import disk_io, tier
from kvd.store.cutoffs import now
from kvd.store.labels import Origin
from tests.in_process import BLOCK, SLOT, Keeper
from tests.stepped import SteppedChores, SteppedLoop, SteppedMovers
from tests.support import LAYOUT

LEASE = 10
IMAGE = b"i"  # in a key: its block depends on an image
SPECS = {
    model: CacheSpec(replace(LAYOUT, layers=layers, blocks=8), model, {}, 0, 1, LAYOUT.heads)
    for model, layers in (("small", 3), ("large", 6))
}


def origin_of(keys, tenant=None):
    return Origin(tenant, images_from=next((n for n, key in enumerate(keys) if IMAGE in key), None))


def cache_of(model):
    """And its bytes, as [block, layer, byte]."""
    layout = SPECS[model].layout
    arena = SparseArena.create(layout.nbytes)
    pages = np.asarray(arena).reshape(layout.layers, layout.blocks, -1).swapaxes(0, 1)
    return ServedCache(1, SPECS[model], arena, lambda: None), pages


class World:
    def __init__(self, ram_blocks, disk_blocks, peers):
        self.loop, self._keeper, self._parts = SteppedLoop(), Keeper(), ExitStack()
        self.home = self._directory()
        self.logs = self._parts.enter_context(capture_logs())
        self.loop.set_exception_handler(lambda _, context: self.logs.append({"exc_info": context}))
        patch = self._parts.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("STATE_DIRECTORY", str(self.home / "state"))
        patch.setattr(storage, "DescriptorStore", lambda: self._keeper)
        patch.setattr(tier, "ThreadPoolExecutor", partial(SteppedChores, self.loop))
        patch.setattr(disk_io, "Movers", partial(SteppedMovers, self.loop))
        self._config, self._peers = StoreConfig(ram_blocks * BLOCK, disk_blocks * SLOT), peers
        self.computed = {}  # the model and key of each block's bytes. No two saves have the same.
        self.void = set()  # the bytes that a reset has ended
        self.on_peer = {}  # bytes and their birth, by model and key
        self.excuses = 0  # counts what may break a reservation
        self._is_damaged = False
        self.requests = []
        self._start()

    def begin(self, request):
        self.requests.append(self.loop.create_task(request))

    def finish(self):
        self.loop.run_until(lambda: all(task.done() for task in (self.recovery, *self.requests)))

    def restart(self, how):
        """After a kill, the next store finds what was there at that instant."""
        if how != "stop":
            kept = {name: _copy_of(fd) for name, fd in self._keeper.kept.items()}
            shutil.copytree(self.home, snapshot := self._directory(), dirs_exist_ok=True)
        self._stop()
        if how != "stop":
            self._drop_kept()
            self._keeper.kept = kept
            shutil.rmtree(self.home)
            shutil.copytree(snapshot, self.home)
        if how == "reboot":
            self._drop_kept()
            shutil.rmtree(self.home / "run")
        self._start()

    def close(self):
        with self._parts:
            self._stop()
            self._drop_kept()
            self.loop.close()

    def require_right(self, model, keys, blocks, void):
        for key, block in zip(keys, map(bytes, blocks), strict=True):
            assert self.computed.get(block) == (model, key), "wrong bytes"
            assert block not in void, "bytes from before a reset"

    def compute(self, model, key):
        block = hashlib.shake_128(b"%d" % len(self.computed)).digest(SPECS[model].layout.block_bytes)
        self.computed[block] = model, key
        return block

    # Requests

    async def save(self, model, keys, tenant):
        cache, pages = cache_of(model)
        for page, key in zip(pages, keys, strict=False):
            page.flat = np.frombuffer(self.compute(model, key), np.int8)
        try:
            await self.store.save([cache], keys, np.arange(len(keys)), 0, origin_of(keys, tenant))
        finally:
            pages[:] = 0

    async def load(self, model, keys, promised=lambda: False):
        (cache, pages), void = cache_of(model), set(self.void)
        try:
            await self.store.load(cache, keys, np.arange(len(keys))[::-1], 0)
        except TransferError:
            assert not promised(), "reserved blocks are gone"
        else:
            self.require_right(model, keys, [page.tobytes() for page in pages[: len(keys)][::-1]], void)
        assert not pages[len(keys) :].any()

    async def look_up(self, model, keys):
        self.store.lookup(SPECS[model].stored, keys, (found := asyncio.Queue(1)).put_nowait)
        await self.load(model, keys[: await found.get()])

    async def reserve(self, model, keys, leading):
        """It is left to its lease, unless the request is aborted."""
        reserve, excuses = self.store.reserve if leading else self.store.reserve_any, self.excuses
        sound = not self._is_damaged and not self._resetting
        async with asyncio.TaskGroup() as group:
            answers = asyncio.Queue(1)
            lease = group.create_task(reserve(SPECS[model].stored, keys, answers.put_nowait, LEASE))
            found = await answers.get()
            held = keys[:found] if leading else [key for key, hit in zip(keys, found, strict=True) if hit]
            await self.loop.pause()
            await self.load(model, held, lambda: sound and excuses == self.excuses and not lease.done())

    async def reset(self, tier_name, model, only_images):
        ended = {
            block
            for block, (its_model, key) in self.computed.items()
            if not tier_name and model in (None, its_model) and (IMAGE in key or not only_images)
        }
        self.excuses += 1
        self._resetting += 1
        await self.store.reset(tier_name, model, only_images=only_images)
        self._resetting -= 1
        self.void |= ended

    async def park(self, blocks):
        with suppress(CapacityError), ExitStack() as loan:
            loan.callback(await self.store.lend(blocks * BLOCK))
            await self.loop.pause()

    async def lend(self, model, keys):
        void = set(self.void)
        with ExitStack() as pins:
            if lent := await self.store.exchange.lend(SPECS[model].stored.identity, keys, pins):
                await self.loop.pause()
                blocks = _blocks_of(lent.cache)[lent.slots]
                self.require_right(model, keys[: len(blocks)], blocks, void)

    def damage(self, offset):
        self.excuses += 1
        self._is_damaged = True
        for path in self.home.glob("state/store/*.blocks"):
            with path.open("r+b") as file:
                file.seek(offset % (path.stat().st_size or 1))
                file.write(b"damage")

    # As the store's peers

    async def borrow(self, wanted, held):
        keys = wanted.keys[held:]
        lent = [self.on_peer.get((wanted.spec.model, key)) for key in keys]
        if not (lent := lent[: [*lent, None].index(None)]):
            return held
        asked_at, labels = now(), origin_of(keys).labels(len(lent)).tobytes()
        loan = Loan(SimpleNamespace(blocks=len(lent)), labels, [now() - birth for _, birth in lent])

        async def pull(cache, slots):
            await self.loop.pause()
            for slot, (block, _) in zip(slots, lent, strict=False):
                _blocks_of(cache)[slot] = np.frombuffer(block, np.int8)

        await self.loop.pause()
        return await self.store.exchange.take(wanted, held, loan, asked_at, pull)

    def count(self, blocks, tokens):
        pass

    def _directory(self):
        """In memory, where a sync takes no time."""
        return Path(self._parts.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))

    def _start(self):
        self._resetting = 0
        (self.home / "run").mkdir(exist_ok=True)
        quotas = QuotasConfig(each_tenant=Quota(4 * BLOCK, 6 * SLOT))
        self.store = storage.open_store(self._config, quotas, SteppedMovers(self.loop))
        if self._peers:
            self.store.share_with(self, self.home / "run")
        self.recovery = self.loop.create_task(self.store.recover())

    def _stop(self):
        """In the daemon's order."""
        self.loop.turn()
        for task in (self.recovery, *self.requests):
            task.cancel()
        self.finish()
        self.loop.run_until((closing := self.loop.create_task(self.store.close(20))).done)
        closing.result()

    def _drop_kept(self):
        for name in list(self._keeper.kept):
            self._keeper.drop(name)


def _blocks_of(cache):
    layout = cache.spec.layout
    return np.asarray(cache.arena)[layout.offset : layout.nbytes].reshape(layout.blocks, -1)


def _copy_of(fd):
    arena = SparseArena.create(size := os.fstat(fd).st_size)
    os.sendfile(arena.fd, fd, 0, size)
    return os.dup(arena.fd)
