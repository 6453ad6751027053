"""Carries out clients' requests, and sees to it that each ends exactly once."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any, NamedTuple

import structlog

from kvd.daemon.journal import Journal
from kvd.daemon.session import Session
from kvd.handoff.receiver import Receiver
from kvd.handoff.sender import Sender
from kvd.memory.blocks import unpack_blocks
from kvd.memory.caches import Caches, ServedCache
from kvd.protocol import limits
from kvd.protocol.errors import AbortedError, CapacityError, Failure, InvalidRequestError, KvdError
from kvd.protocol.messages import (
    Abort,
    Free,
    Hold,
    Load,
    Lookup,
    Offer,
    Pull,
    Release,
    Request,
    Reserve,
    Reset,
    Result,
    Save,
)
from kvd.protocol.ticket import Ticket
from kvd.store.store import Store

log = structlog.get_logger()


class _Done(NamedTuple):
    value: int | None = None
    nbytes: int = 0


_NOTHING = _Done()


class Requests:
    def __init__(
        self, caches: Caches, sender: Sender, receiver: Receiver, store: Store, journal: Journal, lease: float
    ) -> None:
        self._store = store
        self._lease = lease
        self._caches = caches
        self._sender = sender
        self._receiver = receiver
        self._releasing: set[asyncio.Task[None]] = set()
        self._journal = journal

    def handle(self, session: Session, request: Request) -> None:
        if isinstance(request, Abort):
            self._abort(session, request.id)
            return
        self._journal.began(request)
        try:
            self._start(session, request)
        except Exception as error:
            self._end(session, request, error)

    async def forget(self, session: Session, *, keep_offers: bool) -> None:
        """Returns when none of the client's requests can write to its caches, nor (unless kept) read them."""
        for id, task in session.tasks.items():
            if not (keep_offers and id in session.saves):  # like an offer, a save outlives its client
                task.cancel()
        if not keep_offers:
            for secret in list(session.offers.values()):
                self._sender.withdraw(secret)
        while session.tasks or (session.offers and not keep_offers):  # noqa: ASYNC110 (rare, and short)
            await asyncio.sleep(0.005)
        while session.handles:
            self._caches.detach(session.handles.pop())

    def _start(self, session: Session, request: Request) -> None:
        if request.id in session.offers or request.id in session.tasks:
            raise InvalidRequestError(f"request id {request.id} is in use")
        if session.requests >= limits.REQUESTS_PER_CLIENT:
            raise CapacityError(f"this client has {limits.REQUESTS_PER_CLIENT:,} unfinished requests already")
        match request:
            case Offer():
                self._offer(session, request)
            case Pull():
                self._spawn(session, request, self._pull(self._own(session, request.handle), request))
            case Save():
                caches = [self._caches[handle] for handle in request.handles]
                self._spawn(session, request, self._save(caches, request))
                session.saves.add(request.id)
            case Load():
                self._spawn(session, request, self._load(self._own(session, request.handle), request))
            case Lookup():
                answer = partial(_answer, session, request.id, last=True)
                self._store.lookup(self._caches[request.handle].spec, request.keys, answer)
            case Reserve():
                spec, answer = (
                    self._caches[request.handle].spec,
                    partial(_answer, session, request.id, last=False),
                )
                self._spawn(session, request, self._store.reserve(spec, request.keys, answer, self._lease))
            case Reset():
                self._spawn(session, request, self._reset(request))
            case Hold():
                self._spawn(session, request, self._receiver.hold(request.ticket))
            case Release():
                self._spawn(session, request, self._receiver.release(request.ticket))
            case Free():
                self._own(session, request.handle)
                session.handles.remove(request.handle)
                # After the requests before it have started, and pinned the cache.
                asyncio.get_running_loop().call_soon(self._free, session, request)

    def _own(self, session: Session, handle: str) -> ServedCache:
        # Only the owner learns when the writing has stopped, so only it may ask for any.
        if handle not in session.handles:
            raise InvalidRequestError("the cache is closed, or is not this client's")
        return self._caches[handle]

    async def _pull(self, cache: ServedCache, request: Pull) -> _Done:
        blocks = unpack_blocks(request.blocks)
        pull = self._receiver.pull(
            cache, request.ticket, blocks, request.start, request.prompt, request.priority
        )
        return _Done(nbytes=await pull)

    async def _save(self, caches: list[ServedCache], request: Save) -> _Done:
        saved = await self._store.save(caches, request.keys, unpack_blocks(request.blocks), request.priority)
        return _Done(saved.held, saved.nbytes)

    async def _load(self, cache: ServedCache, request: Load) -> _Done:
        blocks = unpack_blocks(request.blocks)
        return _Done(nbytes=await self._store.load(cache, request.keys, blocks, request.priority))

    def _free(self, session: Session, request: Free) -> None:
        self._caches.detach(request.handle)
        self._end(session, request, None)

    async def _reset(self, request: Reset) -> _Done:
        blocks = await self._store.reset(request.tier, request.model)
        log.info("store reset", tier=request.tier, model=request.model, blocks=blocks)
        return _Done(blocks)

    def _offer(self, session: Session, request: Offer) -> None:
        caches, blocks = [self._caches[handle] for handle in request.handles], unpack_blocks(request.blocks)

        def ended(error: KvdError | None) -> None:
            del session.offers[request.id]
            nbytes = len(blocks) * sum(cache.spec.layout.block_bytes for cache in caches)
            self._end(session, request, error, _NOTHING if error else _Done(nbytes=nbytes))

        ticket = self._sender.offer(caches, blocks, request.prompt, ended)
        session.offers[request.id] = ticket.shards[0].secret
        session.report(Result(request.id, value=ticket, last=False))

    def _spawn(self, session: Session, request: Request, work: Coroutine[Any, Any, _Done | None]) -> None:
        task = session.tasks[request.id] = asyncio.create_task(work)
        task.add_done_callback(partial(self._task_ended, session, request))

    def _task_ended(self, session: Session, request: Request, task: asyncio.Task[_Done | None]) -> None:
        del session.tasks[request.id]
        session.saves.discard(request.id)
        if not task.cancelled():
            error = task.exception()
            self._end(session, request, error, _NOTHING if error else task.result() or _NOTHING)
            return
        if isinstance(request, Pull) and session.listening:
            self._release(request.ticket)  # it may have been aborted before it had a claim to end
        self._end(session, request, AbortedError("the request was aborted"))

    def _release(self, ticket: Ticket) -> None:
        if len(self._releasing) < limits.REQUESTS_PER_CLIENT:  # else the lease ends the offer
            task = asyncio.create_task(self._receiver.release(ticket))
            self._releasing.add(task)
            task.add_done_callback(self._releasing.discard)

    def _abort(self, session: Session, id: int) -> None:
        if id in session.tasks:
            session.tasks[id].cancel()
        elif id in session.offers:
            self._sender.withdraw(session.offers[id])

    def _end(
        self, session: Session, request: Request, error: BaseException | None, done: _Done = _NOTHING
    ) -> None:
        session.report(Result(request.id, Failure.of(error) if error else None, done.value))
        self._journal.ended(request, error, done.nbytes)


def _answer(session: Session, id: int, count: int, *, last: bool) -> None:
    session.report(Result(id, value=count, last=last))
    session.flush()
