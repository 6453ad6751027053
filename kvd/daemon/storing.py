"""Carries clients' requests to the store."""

import asyncio
from functools import partial

import structlog

from kvd.daemon.session import Done, Session
from kvd.memory.blocks import unpack_blocks
from kvd.memory.caches import ServedCache
from kvd.protocol import messages as m
from kvd.store.labels import Adapter, Origin
from kvd.store.store import Store

log = structlog.get_logger()


class Storing:
    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._lease = lease

    async def save(self, caches: list[ServedCache], request: m.Save) -> Done:
        adapter = Adapter(*request.adapter) if request.adapter else None
        origin, blocks = Origin(request.tenant, adapter, request.images_from), unpack_blocks(request.blocks)
        saved = await self._store.save(caches, request.keys, blocks, request.priority, origin)
        return Done(saved.held, saved.nbytes)

    async def load(self, cache: ServedCache, request: m.Load) -> Done:
        blocks = unpack_blocks(request.blocks)
        await self._store.load(cache, request.keys, blocks, request.priority)
        return Done(nbytes=len(blocks) * cache.spec.layout.block_bytes)

    def lookup(self, session: Session, cache: ServedCache, request: m.Lookup) -> None:
        self._store.lookup(cache.spec.stored, request.keys, partial(session.answer, request.id, last=True))

    async def reserve(self, session: Session, cache: ServedCache, request: m.Reserve) -> None:
        reserve = self._store.reserve_any if isinstance(request, m.ReserveAny) else self._store.reserve
        await reserve(cache.spec.stored, request.keys, partial(session.answer, request.id), self._lease)

    async def reset(self, request: m.Reset) -> Done:
        only_images = isinstance(request, m.ResetMultimodal)
        blocks = await self._store.reset(request.tier, request.model, only_images=only_images)
        log.info(
            "store reset", tier=request.tier, model=request.model, only_images=only_images, blocks=blocks
        )
        return Done(blocks)

    async def load_adapter(self, request: m.LoadAdapter) -> Done:
        blocks = await self._store.load_adapter(request.model, Adapter(request.name, request.digest))
        log.info("adapter loaded", model=request.model, adapter=request.name, retired_blocks=blocks)
        return Done(blocks)

    async def watch(self, session: Session, identity: str, id: int) -> None:
        """One batch at a time, so that a client that has stopped reading costs no more than its watch."""
        with self._store.watch(identity) as watch:
            session.watches[id], session.early[id] = watch, (wanted := asyncio.Event())
            try:
                session.report(m.Result(id, last=False, changes=[]))
                while await wanted.wait():
                    wanted.clear()
                    session.report(m.Result(id, last=False, changes=await watch.next()))
            finally:
                del session.watches[id]

    def retell(self, session: Session, request: m.Retell) -> None:
        if (watch := session.watches.get(request.id)) and watch.model:
            self._store.retell(watch, watch.model, request.keys)
