"""Carries out clients' requests, and sees to it that each ends exactly once."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

import structlog

from kvd.daemon.session import Session
from kvd.handoff.receiver import Receiver
from kvd.handoff.sender import Sender
from kvd.memory.blocks import unpack_blocks
from kvd.memory.caches import Caches
from kvd.protocol import limits
from kvd.protocol.errors import AbortedError, CapacityError, Failure, InvalidRequestError, KvdError
from kvd.protocol.messages import Abort, Free, Hold, Offer, Pull, Release, Request, Result
from kvd.protocol.status import Counters
from kvd.protocol.ticket import Ticket

log = structlog.get_logger()


class Requests:
    def __init__(self, caches: Caches, sender: Sender, receiver: Receiver) -> None:
        self._caches = caches
        self._sender = sender
        self._receiver = receiver
        self._releasing: set[asyncio.Task[None]] = set()
        self.counters = {Offer.__name__.lower(): Counters(), Pull.__name__.lower(): Counters()}

    def handle(self, session: Session, request: Request) -> None:
        if isinstance(request, Abort):
            self._abort(session, request.id)
            return
        if counters := self._counters_of(request):
            counters.submitted += 1
        try:
            self._start(session, request)
        except Exception as error:
            self._end(session, request, error)

    async def forget(self, session: Session, *, keep_offers: bool) -> None:
        """Returns when none of the client's requests can write to its caches, nor (unless kept) read them."""
        for task in session.tasks.values():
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
                self._require_own(session, request.handle)
                cache, blocks = self._caches[request.handle], unpack_blocks(request.blocks)
                pull = self._receiver.pull(
                    cache, request.ticket, blocks, request.start, request.prompt, request.priority
                )
                self._spawn(session, request, pull)
            case Hold():
                self._spawn(session, request, self._receiver.hold(request.ticket))
            case Release():
                self._spawn(session, request, self._receiver.release(request.ticket))
            case Free():
                self._require_own(session, request.handle)
                session.handles.remove(request.handle)
                self._caches.detach(request.handle)
                self._end(session, request, None)

    def _require_own(self, session: Session, handle: str) -> None:
        # Only the owner learns when the writing has stopped, so only it may ask for any.
        if handle not in session.handles:
            raise InvalidRequestError("the cache is closed, or is not this client's")

    def _offer(self, session: Session, request: Offer) -> None:
        caches, blocks = [self._caches[handle] for handle in request.handles], unpack_blocks(request.blocks)

        def ended(error: KvdError | None) -> None:
            del session.offers[request.id]
            self._end(session, request, error, len(blocks) * sum(c.spec.layout.block_bytes for c in caches))

        ticket = self._sender.offer(caches, blocks, request.prompt, ended)
        session.offers[request.id] = ticket.shards[0].secret
        session.report(Result(request.id, ticket=ticket))

    def _spawn(self, session: Session, request: Request, work: Coroutine[Any, Any, int | None]) -> None:
        task = session.tasks[request.id] = asyncio.create_task(work)
        task.add_done_callback(partial(self._task_ended, session, request))

    def _task_ended(self, session: Session, request: Request, task: asyncio.Task[int | None]) -> None:
        del session.tasks[request.id]
        if not task.cancelled():
            error = task.exception()
            self._end(session, request, error, 0 if error else task.result() or 0)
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

    def _counters_of(self, request: Request) -> Counters | None:
        return self.counters.get(type(request).__name__.lower())

    def _end(self, session: Session, request: Request, error: BaseException | None, nbytes: int = 0) -> None:
        session.report(Result(request.id, Failure.of(error) if error else None))
        if counters := self._counters_of(request):
            counters.failed += bool(error)
            counters.completed += not error
            counters.bytes += 0 if error else nbytes
        if error and not isinstance(error, AbortedError):
            crash = None if isinstance(error, KvdError) else error
            log.warning("request failed", kind=type(request).__name__, cause=str(error), exc_info=crash)
