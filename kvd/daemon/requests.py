"""Carries out clients' requests, and sees to it that each ends exactly once."""

import asyncio
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import partial
from typing import Any

import structlog

from kvd.daemon.departures import Departures
from kvd.daemon.journal import Journal
from kvd.daemon.session import Done, Session
from kvd.daemon.storing import Storing
from kvd.handoff.offered import Stake
from kvd.handoff.receiver import Order, Receiver
from kvd.handoff.sender import Sender
from kvd.handoff.stock import Stock
from kvd.memory.blocks import unpack_blocks
from kvd.memory.caches import Caches, ServedCache
from kvd.protocol import limits
from kvd.protocol import messages as m
from kvd.protocol.errors import AbortedError, CapacityError, Failure, InvalidRequestError, KvdError
from kvd.protocol.messages import Request, Result
from kvd.protocol.ticket import Ticket
from kvd.store.store import Store

log = structlog.get_logger()


_NOTHING = Done()


class Requests:
    def __init__(
        self, caches: Caches, sender: Sender, receiver: Receiver, store: Store, journal: Journal, lease: float
    ) -> None:
        self._storing = Storing(store, lease)
        self._lease = lease
        self._caches = caches
        self._sender = sender
        self._receiver = receiver
        self._tickets = receiver.tickets
        self._journal = journal
        self._departures = Departures(caches, sender)

    def handle(self, session: Session, request: Request) -> None:
        if isinstance(request, m.Amendment):
            self._amend(session, request)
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
            for stake in list(session.offers.values()):
                self._sender.withdraw(stake.secret)
        await asyncio.sleep(0)  # so that its last saves start, and pin their caches
        while session.handles:
            self._departures.close(session.handles.pop())
        while session.tasks or (session.offers and not keep_offers):  # noqa: ASYNC110 (rare, and short)
            await asyncio.sleep(0.005)

    async def sleep(self, session: Session, handles: list[str]) -> None:
        await asyncio.sleep(0)  # as in `forget`
        await self._departures.sleep(session.handles.intersection(handles))

    def _start(self, session: Session, request: Request) -> None:
        if request.id in session.offers or request.id in session.tasks:
            raise InvalidRequestError(f"request id {request.id} is in use")
        if session.requests >= limits.REQUESTS_PER_CLIENT:
            raise CapacityError(f"this client has {limits.REQUESTS_PER_CLIENT:,} unfinished requests already")
        spawn, storing = partial(self._spawn, session, request), self._storing
        watch = self._departures.watch
        match request:
            case m.Pull() | m.Expect():
                cache = self._own(session, request.handle)
                if isinstance(request, m.Expect) and request.early:
                    session.early[request.id] = asyncio.Event()
                watch(spawn(self._receive(session, cache, request)), [cache], writes=True)
            case m.Offer():
                ticket = self._offer(session, request, self._all_of(request))
                session.report(Result(request.id, value=ticket, last=False))
            case m.Push():
                self._push(session, request)
            case m.Hold() | m.HoldPush():
                spawn(self._tickets.hold(request.ticket))
            case m.Release() | m.ReleasePush():
                spawn(self._tickets.release(request.ticket))
            case m.Save():
                caches = self._all_of(request)
                watch(spawn(storing.save(caches, request)), caches, writes=False)
                session.saves.add(request.id)
            case m.Load():
                cache = self._own(session, request.handle)
                watch(spawn(storing.load(cache, request)), [cache], writes=True)
            case m.Lookup():
                storing.lookup(session, self._caches[request.handle], request)
            case m.Reserve():
                spawn(storing.reserve(session, self._caches[request.handle], request))
            case m.Reset():
                spawn(storing.reset(request))
            case m.LoadAdapter():
                spawn(storing.load_adapter(request))
            case m.Watch():
                spawn(storing.watch(session, self._caches[request.handle].spec.stored.identity, request.id))
            case m.Free():
                _require_own(session, request.handle)
                session.handles.remove(request.handle)
                # After the requests before it have started, and pinned the cache.
                asyncio.get_running_loop().call_soon(self._free, session, request)

    def _amend(self, session: Session, amendment: m.Amendment) -> None:
        stake = session.offers.get(amendment.id)
        if isinstance(amendment, m.Abort):
            if stake:
                self._sender.withdraw(stake.secret)
            elif task := session.tasks.get(amendment.id):
                task.cancel()
        elif isinstance(amendment, m.Retell):
            self._storing.retell(session, amendment)
        elif early := session.early.get(amendment.id):
            early.set()
        elif stake:
            try:
                self._sender.advance(stake, unpack_blocks(amendment.blocks), amendment.layers)
            except KvdError as error:
                self._sender.withdraw(stake.secret, error)

    def _all_of(self, request: m.Offer | m.Save) -> list[ServedCache]:
        """Each cache pins the blocks for itself, so they count once for each."""
        if (count := len(request.handles) * len(request.blocks) // 4) > (most := limits.BLOCKS_PER_REQUEST):
            raise CapacityError(f"{count:,} blocks over all of a request's caches; the limit is {most:,}")
        return [self._caches[handle] for handle in request.handles]

    def _own(self, session: Session, handle: str) -> ServedCache:
        # Only the owner learns when the writing has stopped, so only it may ask for any.
        _require_own(session, handle)
        return self._caches[handle]

    async def _receive(self, session: Session, cache: ServedCache, request: m.Pull | m.Expect) -> None:
        """Its client is told before the offer is ended, which takes as long as a small copy."""
        blocks = unpack_blocks(request.blocks)
        done = Done(nbytes=len(blocks) * cache.spec.layout.block_bytes)
        filled = partial(self._end_task, session, request, None, done)
        timeout = request.timeout if isinstance(request, m.Expect) else None
        order = Order(
            cache, blocks, request.start, request.prompt, request.priority, timeout or self._lease, filled
        )
        if isinstance(request, m.Pull):
            await self._receiver.pull(order, request.ticket)
        else:
            await self._receiver.expect(order, request.ticket, partial(_accept, session, request.id))

    def _free(self, session: Session, request: m.Free) -> None:
        self._departures.close(request.handle)
        self._end(session, request, None)

    def _push(self, session: Session, request: m.Push) -> None:
        cache = self._own(session, request.handle)
        ticket = self._offer(session, request, [cache])
        withdraw = partial(self._sender.withdraw, ticket.shards[0].secret)
        self._tickets.post_soon(request.ticket, ticket, cache.spec.seat, withdraw)

    def _offer(self, session: Session, request: m.Offer | m.Push, caches: list[ServedCache]) -> Ticket:
        blocks = unpack_blocks(request.blocks)
        if isinstance(request, m.Push):
            total, layers, transfer_id = request.total, request.layers, request.ticket.transfer_id
        else:
            total, layers, transfer_id = len(blocks), 0 if request.early else None, None

        def parked() -> None:
            if request.tell_parked:
                session.report(Result(request.id, last=False, parked=True))

        def ended(error: KvdError | None) -> None:
            del session.offers[request.id]
            nbytes = total * sum(cache.spec.layout.block_bytes for cache in caches)
            self._end(session, request, error, _NOTHING if error else Done(nbytes=nbytes))

        stake = Stake([Stock(cache, total) for cache in caches], parked, ended)
        with ExitStack() as refusal:
            for stock in stake.stocks:
                refusal.callback(stock.unpin)
                stock.advance(blocks, layers)
            ticket = self._sender.offer(stake, request.prompt, transfer_id)
            refusal.pop_all()
        session.offers[request.id] = stake
        return ticket

    def _spawn(
        self, session: Session, request: Request, work: Coroutine[Any, Any, Done | None]
    ) -> asyncio.Task[Done | None]:
        task = session.tasks[request.id] = asyncio.create_task(work)
        task.add_done_callback(partial(self._task_ended, session, request))
        return task

    def _task_ended(self, session: Session, request: Request, task: asyncio.Task[Done | None]) -> None:
        if session.tasks.get(request.id) is not task:
            return  # it has ended its request itself
        if not task.cancelled():
            error = task.exception()
            self._end_task(session, request, error, _NOTHING if error else task.result() or _NOTHING)
            return
        # It may have been aborted before it had a claim to end.
        if isinstance(request, m.Expect) or (isinstance(request, m.Pull) and session.listening):
            self._tickets.release_soon(request.ticket)
        cause = self._departures.cause(task) or "the request was aborted"
        self._end_task(session, request, AbortedError(cause), _NOTHING)

    def _end_task(self, session: Session, request: Request, error: BaseException | None, done: Done) -> None:
        self._departures.unwatch(session.tasks.pop(request.id))
        session.saves.discard(request.id)
        session.early.pop(request.id, None)
        self._end(session, request, error, done)

    def _end(
        self, session: Session, request: Request, error: BaseException | None, done: Done = _NOTHING
    ) -> None:
        failure = Failure.of(error) if error else None
        session.report(Result(request.id, failure, done.value, nbytes=done.nbytes))
        self._journal.ended(request, error, done.nbytes)


def _require_own(session: Session, handle: str) -> None:
    if handle not in session.handles:
        raise InvalidRequestError("the cache is closed, or is not this client's")


async def _accept(session: Session, id: int) -> None:
    session.answer(id, None)
    if early := session.early.get(id):
        await early.wait()
