"""Where the two sides of a push meet: senders leave their tickets here, and receivers collect them.

Either may come first. An entry stays for a while after its last use, so that a side that comes late learns at
once how the transfer ended, and so that its id cannot be used again meanwhile.
"""

import asyncio
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field

from kvd.handoff.attendance import Attendance
from kvd.protocol import limits
from kvd.protocol.errors import Failure, TicketError
from kvd.protocol.spec import Seat
from kvd.protocol.ticket import Ticket

LEAST_MEMORY_SECONDS = 60


@dataclass
class _Entry:
    used: float = 0
    senders: Attendance = field(default_factory=Attendance)
    ticket: Ticket | None = None  # with the shards of those who have come
    failure: Failure | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Board:
    def __init__(self, lease: float) -> None:
        self._memory = max(lease, LEAST_MEMORY_SECONDS)
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the least recently used first

    def post(self, transfer_id: str, ticket: Ticket, seat: Seat) -> None:
        entry = self._use(transfer_id)
        if not entry.senders.admit(seat):
            raise in_use()
        if entry.failure:
            raise entry.failure.error()
        earlier = entry.ticket.shards if entry.ticket else ()
        entry.ticket = Ticket(ticket.blocks, earlier + ticket.shards, ticket.block_size)
        if entry.senders.complete:
            entry.settled.set()

    async def collect(self, transfer_id: str, seconds: float) -> Ticket | None:
        """None if some rank has still not posted after `seconds`."""
        entry = self._use(transfer_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await entry.settled.wait()
        if entry.failure:
            raise entry.failure.error()
        return entry.ticket if entry.settled.is_set() else None

    def call_off(self, transfer_id: str, reason: Failure) -> Ticket | None:
        """Returns what was posted, for the caller to decline."""
        entry = self._use(transfer_id)
        entry.failure = entry.failure or reason
        entry.settled.set()
        posted, entry.ticket = entry.ticket, None
        return posted

    def forget_old(self) -> None:
        entries, oldest_kept = self._entries, time.monotonic() - self._memory
        while entries and (len(entries) > limits.MEETINGS or next(iter(entries.values())).used < oldest_kept):
            entries.popitem(last=False)

    def _use(self, transfer_id: str) -> _Entry:
        entry = self._entries.setdefault(transfer_id, _Entry())
        self._entries.move_to_end(transfer_id)
        entry.used = time.monotonic()
        self.forget_old()
        return entry


def in_use() -> TicketError:
    """It does not name the id, which is a ticket's secret: errors go to the log and to `kvd explain`."""
    return TicketError("the transfer id is in use already")
