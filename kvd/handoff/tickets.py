"""What a daemon does with a ticket other than pull it: post and collect it, hold it, and give it up."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from kvd.handoff.board import LEAST_MEMORY_SECONDS
from kvd.memory.source import Source
from kvd.protocol import limits
from kvd.protocol.errors import AbortedError, Failure, HandshakeError, KvdError, TicketError, TransferError
from kvd.protocol.spec import Seat
from kvd.protocol.ticket import Meeting, Shard, Ticket

SourceOf = Callable[[Shard | Meeting], Awaitable[Source]]

RENEWALS_PER_LEASE = 3
_RETRY_SECONDS = 2
_REMINDER_SECONDS = LEAST_MEMORY_SECONDS / 3


class Tickets:
    def __init__(self, source_of: SourceOf, usual_lease: float) -> None:
        self.source_of = source_of
        self._usual_lease = usual_lease
        self._errands: set[asyncio.Task[None]] = set()

    def post_soon(
        self, meeting: Meeting, ticket: Ticket, seat: Seat, on_failure: Callable[[KvdError], None]
    ) -> None:
        async def post() -> None:
            try:
                await (await self.source_of(meeting)).post(meeting.transfer_id, ticket, seat)
            except KvdError as error:
                on_failure(error)

        self._run(post())

    async def collect(self, meeting: Meeting, seconds: float) -> Ticket:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            source = await self.source_of(meeting)
            if ticket := await source.collect(meeting.transfer_id, min(left, _REMINDER_SECONDS)):
                return ticket
        raise TransferError(f"the push did not come within {seconds:g} s")

    async def hold(self, ticket: Ticket | Meeting) -> None:
        """Renew the ticket's leases until its offers have ended."""
        if isinstance(ticket, Ticket):
            await asyncio.gather(
                *(self.renew(first, None, self._usual_lease) for first, *_ in ticket.offers())
            )
            return
        with suppress(KvdError):  # the receiver meets it again when it expects the push
            holding = asyncio.create_task(self.hold(await self.collect(ticket, math.inf)))
            try:
                while not (await asyncio.wait([holding], timeout=_REMINDER_SECONDS))[0]:
                    await self.collect(ticket, _REMINDER_SECONDS)  # or the board would forget it
            finally:
                holding.cancel()

    async def renew(self, shard: Shard, token: str | None, lease: float) -> None:
        """A peer that cannot be reached is tried for as long as its offer may last."""
        deadline = time.monotonic() + lease
        while True:
            try:
                lease = await (await self.source_of(shard)).renew(shard.secret, token)
                deadline, pause = time.monotonic() + lease, lease / RENEWALS_PER_LEASE
            except (TicketError, HandshakeError):
                return
            except KvdError:
                if time.monotonic() >= deadline:
                    return
                pause = min(lease / RENEWALS_PER_LEASE, _RETRY_SECONDS)
            await asyncio.sleep(pause)

    async def release(self, ticket: Ticket | Meeting, reason: KvdError | None = None) -> None:
        """Where the word does not get through, the lease ends the offer."""
        posted = ticket if isinstance(ticket, Ticket) else None
        if isinstance(ticket, Meeting):
            reason = reason or AbortedError("the other side called the push off")
            with suppress(KvdError):
                posted = await (await self.source_of(ticket)).call_off(ticket.transfer_id, Failure.of(reason))
        for shard, *_ in posted.offers() if posted else ():
            with suppress(KvdError):
                (await self.source_of(shard)).decline(shard.secret, Failure.of(reason) if reason else None)

    def release_soon(self, ticket: Ticket | Meeting, reason: KvdError | None = None) -> None:
        if len(self._errands) < limits.REQUESTS_PER_CLIENT:
            self._run(self.release(ticket, reason))

    def _run(self, errand: Coroutine[Any, Any, None]) -> None:
        self._errands.add(task := asyncio.create_task(errand))
        task.add_done_callback(self._errands.discard)
