"""The receiving side of hand-offs. Only the receiver writes its blocks, and only within these calls."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from kvd.handoff.board import in_use
from kvd.handoff.tickets import RENEWALS_PER_LEASE, SourceOf, Tickets
from kvd.memory.caches import ServedCache
from kvd.memory.plan import Blocks, cover, cut
from kvd.memory.source import Part, Source
from kvd.protocol.claims import Claim, Grant, Progress
from kvd.protocol.errors import HandshakeError, InvalidRequestError, KvdError, TicketError, TransferError
from kvd.protocol.spec import Region, Seat
from kvd.protocol.ticket import Meeting, Shard, Ticket


class Order(NamedTuple):
    """Fill `blocks` with the sender's tokens, less the first `start` blocks' worth."""

    cache: ServedCache
    blocks: Blocks
    start: int
    prompt: bytes
    priority: int
    timeout: float  # seconds for which the sender may make no progress
    on_filled: Callable[[], None] = lambda: None  # before the claims end, but in the same turn of the loop


@dataclass
class _Claimed:
    source: Source
    token: str
    grant: Grant = field(init=False)
    parts: list[Part] = field(default_factory=list)
    pulled: bool = False

    def finish(self) -> None:
        self.source.finish(self.token, self.pulled)


class Receiver:
    def __init__(self, source_of: SourceOf, usual_lease: float) -> None:
        self.tickets = Tickets(source_of, usual_lease)
        self._expected: set[tuple[str, Seat]] = set()

    async def pull(self, order: Order, ticket: Ticket) -> None:
        with order.cache.writing(order.blocks):
            await self._receive(order, ticket)

    async def expect(
        self, order: Order, meeting: Meeting, on_accepted: Callable[[], Awaitable[None]]
    ) -> None:
        """Pull what a sender pushes, as it comes. If that fails, the sender is told why."""
        key = meeting.transfer_id, order.cache.spec.seat
        if key in self._expected:
            raise in_use()
        with order.cache.writing(order.blocks):
            self._expected.add(key)
            try:
                await on_accepted()
                await self._receive(order, await self.tickets.collect(meeting, order.timeout))
            except KvdError as error:
                self.tickets.release_soon(meeting, error)
                raise
            finally:
                self._expected.remove(key)

    async def _receive(self, order: Order, ticket: Ticket) -> None:
        _require_same_tokens(order, ticket)
        with ExitStack() as cleanup:
            claims = [await self._claim(order, ticket, shards, cleanup) for shards in ticket.offers()]
            _share_out(order, ticket, claims)
            if len(claims) == 1:  # the usual case, and tasks take time
                await _follow(order, claims[0])
            else:
                await _follow_all(order, claims)
            order.on_filled()

    async def _claim(self, order: Order, ticket: Ticket, shards: list[Shard], cleanup: ExitStack) -> _Claimed:
        spec, first = order.cache.spec, shards[0]
        claimed = _Claimed(await self.tickets.source_of(first), secrets.token_hex(16))
        cleanup.callback(claimed.finish)
        grant = claimed.grant = await claimed.source.claim(
            Claim(
                token=claimed.token,
                secret=first.secret,
                generations=tuple(shard.generation for shard in shards),
                meaning=spec.meaning,
                prompt=order.prompt,
                blocks=ticket.blocks,
                rank=spec.rank,
                ranks=spec.ranks,
                layers=spec.region.layers,
                block_size=None if spec.whole_pages else spec.layout.block_size,
            )
        )
        if (grant.block_size or spec.layout.block_size) != (ticket.block_size or spec.layout.block_size):
            raise TicketError(
                f"the ticket's block size is {ticket.block_size}, its offer's {grant.block_size}"
            )

        def start_renewing() -> None:
            cleanup.callback(
                asyncio.create_task(self.tickets.renew(first, claimed.token, grant.lease)).cancel
            )

        # Most pulls are over long before that, and a timer is cheaper than a task.
        timer = asyncio.get_running_loop().call_later(grant.lease / RENEWALS_PER_LEASE, start_renewing)
        cleanup.callback(timer.cancel)
        return claimed


def _require_same_tokens(order: Order, ticket: Ticket) -> None:
    """Both sides' last blocks may be partial, but they must have a token in common."""
    ours, count = order.cache.spec.layout.block_size, order.start + len(order.blocks)
    theirs = ticket.block_size or ours
    if max((count - 1) * ours, (ticket.blocks - 1) * theirs) >= min(count * ours, ticket.blocks * theirs):
        raise InvalidRequestError(
            f"the ticket covers {ticket.blocks} blocks of {theirs} tokens, "
            f"but the pull skips {order.start} and names {len(order.blocks)} of {ours}"
        )


def _share_out(order: Order, ticket: Ticket, claims: list[_Claimed]) -> None:
    """Decide which shard each of the cache's layers and heads is read from."""
    spec = order.cache.spec
    shards = [(claimed, index) for claimed in claims for index in range(len(claimed.grant.heads))]
    offered = [
        Region(grant.layers[index] if grant.layers else (0, spec.model_layers), grant.heads[index])
        for grant, index in ((claimed.grant, index) for claimed, index in shards)
    ]
    if (shares := cover(spec.region, offered)) is None:
        raise HandshakeError(
            f"the receiver needs {spec.region}, but the ticket has only {'; '.join(map(str, offered))}"
        )
    ours, theirs = spec.layout.block_size, ticket.block_size or spec.layout.block_size
    tokens = math.gcd(ours, theirs)
    start, stop = order.start * ours // tokens, ticket.blocks * theirs // tokens
    for holder, region in shares if len(order.blocks) else ():
        claimed, index = shards[holder]
        target = cut(order.cache.end(order.blocks, region), tokens).part(0, stop - start)
        claimed.parts.append(Part(claimed.token, index, start, region, target))


async def _follow_all(order: Order, claims: list[_Claimed]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for claimed in claims:
                group.create_task(_follow(order, claimed))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _follow(order: Order, claimed: _Claimed) -> None:
    """Fetch a claim's parts, each as soon as the sender has computed it."""
    source, parts, now = claimed.source, claimed.parts, claimed.grant.progress
    if now is None:
        await source.fetch(parts, order.priority)
    else:
        before = [Progress()] * len(now)
        while True:
            fresh = [new for part in parts for new in part.between(before[part.shard], now[part.shard])]
            await source.fetch(fresh, order.priority)
            if all(now[part.shard].done >= part.stop for part in parts):
                break
            before, deadline = now, time.monotonic() + order.timeout
            while (
                now := await source.progress(claimed.token, before, deadline - time.monotonic())
            ) == before:
                if time.monotonic() >= deadline:
                    raise TransferError(f"the sender's push made no progress for {order.timeout:g} s")
    claimed.pulled = True
