"""The receiving side of hand-offs. Only the receiver writes its blocks, and only within `pull`."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from kvd.memory.caches import ServedCache
from kvd.memory.plan import Blocks, cover
from kvd.memory.source import Part, Source
from kvd.protocol.claims import Claim, Span
from kvd.protocol.errors import HandshakeError, InvalidRequestError, KvdError, TicketError
from kvd.protocol.ticket import Shard, Ticket

_RENEWALS_PER_LEASE = 3
_RETRY_SECONDS = 2


@dataclass
class _Claimed:
    source: Source
    token: str
    heads: list[Span] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    pulled: bool = False

    def finish(self) -> None:
        self.source.finish(self.token, self.pulled)


class Receiver:
    def __init__(self, source_of: Callable[[Shard], Awaitable[Source]], usual_lease: float) -> None:
        self._usual_lease = usual_lease
        self._source_of = source_of

    async def pull(
        self, cache: ServedCache, ticket: Ticket, blocks: Blocks, start: int, prompt: bytes, priority: int
    ) -> int:
        """Fill `blocks` with the ticket's blocks from position `start` on, and return the bytes moved."""
        if start + len(blocks) != ticket.blocks:
            raise InvalidRequestError(
                f"the ticket covers {ticket.blocks} blocks, but the pull skips {start} "
                f"and names {len(blocks)}"
            )
        with cache.writing(blocks), ExitStack() as cleanup:
            claims = [await self._claim(cache, ticket, shards, prompt, cleanup) for shards in ticket.offers()]
            _share_out(cache, blocks, start, claims)
            for claimed in claims:
                await claimed.source.fetch(claimed.parts, priority)
                claimed.pulled = True
        return len(blocks) * cache.spec.layout.block_bytes

    async def hold(self, ticket: Ticket) -> None:
        """Renew the ticket's leases until its offers have ended."""
        await asyncio.gather(*(self._renew(shards[0], None, self._usual_lease) for shards in ticket.offers()))

    async def release(self, ticket: Ticket) -> None:
        for shard, *_ in ticket.offers():
            with suppress(KvdError):  # where the word does not get through, the lease ends the offer
                (await self._source_of(shard)).decline(shard.secret)

    async def _claim(
        self, cache: ServedCache, ticket: Ticket, shards: list[Shard], prompt: bytes, cleanup: ExitStack
    ) -> _Claimed:
        spec, first = cache.spec, shards[0]
        claimed = _Claimed(await self._source_of(first), secrets.token_hex(16))
        cleanup.callback(claimed.finish)
        grant = await claimed.source.claim(
            Claim(
                token=claimed.token,
                secret=first.secret,
                generations=tuple(shard.generation for shard in shards),
                meaning=spec.meaning,
                prompt=prompt,
                blocks=ticket.blocks,
                rank=spec.rank,
                ranks=spec.ranks,
            )
        )
        claimed.heads = grant.heads

        def start_renewing() -> None:
            cleanup.callback(asyncio.create_task(self._renew(first, claimed.token, grant.lease)).cancel)

        # Most pulls are over long before that, and a timer is cheaper than a task.
        timer = asyncio.get_running_loop().call_later(grant.lease / _RENEWALS_PER_LEASE, start_renewing)
        cleanup.callback(timer.cancel)
        return claimed

    async def _renew(self, shard: Shard, token: str | None, lease: float) -> None:
        """A peer that cannot be reached is tried for as long as its offer may last."""
        deadline = time.monotonic() + lease
        while True:
            try:
                lease = await (await self._source_of(shard)).renew(shard.secret, token)
                deadline, pause = time.monotonic() + lease, lease / _RENEWALS_PER_LEASE
            except (TicketError, HandshakeError):
                return
            except KvdError:
                if time.monotonic() >= deadline:
                    return
                pause = min(lease / _RENEWALS_PER_LEASE, _RETRY_SECONDS)
            await asyncio.sleep(pause)


def _share_out(cache: ServedCache, blocks: Blocks, start: int, claims: list[_Claimed]) -> None:
    """Decide which shard each of the cache's heads is read from."""
    shards = [(claimed, index) for claimed in claims for index in range(len(claimed.heads))]
    offered = [claimed.heads[index] for claimed, index in shards]
    wanted = cache.spec.heads
    if (shares := cover(wanted, offered)) is None:
        raise HandshakeError(
            f"the receiver needs heads {wanted.start} up to {wanted.stop}, but the ticket has only {offered}"
        )
    for holder, heads in shares:
        claimed, index = shards[holder]
        target = cache.end(blocks, (0, cache.spec.layout.layers), heads)
        claimed.parts.append(Part(claimed.token, index, start, heads, target))
