"""The sending side of hand-offs: does the I/O around `Offers`, and is the `Source` of local pulls."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from kvd.handoff.gate import Gate
from kvd.handoff.offers import Instructions, Offers, ReturnBlocks, StopClaim
from kvd.memory.caches import ServedCache
from kvd.memory.movers import Movers, copy
from kvd.memory.plan import Blocks, End
from kvd.memory.source import Part, reads
from kvd.protocol.claims import Claim, Grant, Read
from kvd.protocol.errors import AbortedError, InvalidRequestError, KvdError, TicketError
from kvd.protocol.spec import require_same_meaning
from kvd.protocol.ticket import Shard, Ticket


@dataclass
class _Offered:
    caches: list[ServedCache]
    blocks: Blocks
    prompt: bytes
    pins: ExitStack
    on_end: Callable[[KvdError | None], None]


class Sender:
    def __init__(self, boot: str, address: str | None, lease: float, movers: Movers) -> None:
        self.boot = boot
        self._address = address
        self._movers = movers
        self._offers = Offers(lease)
        self.offered: dict[str, _Offered] = {}
        self.claims: dict[str, tuple[_Offered, Gate]] = {}

    def offer(
        self,
        caches: list[ServedCache],
        blocks: Blocks,
        prompt: bytes,
        on_end: Callable[[KvdError | None], None],
    ) -> Ticket:
        """`on_end` is called once, when nothing can read the blocks any more."""
        with ExitStack() as pins:
            for cache in caches:
                require_same_meaning(caches[0].spec.meaning, cache.spec.meaning)
                pins.enter_context(cache.reading(blocks))
            secret = secrets.token_hex(16)
            self.offered[secret] = _Offered(caches, blocks, prompt, pins.pop_all(), on_end)
        self._offers.offered(secret, time.monotonic())
        shards = (Shard(self.boot, cache.generation, secret, self._address) for cache in caches)
        return Ticket(len(blocks), tuple(shards))

    def withdraw(self, secret: str) -> None:
        self._follow(self._offers.withdrawn(secret))

    async def end_leases(self) -> None:
        """The actor that lets time pass. An offer made while it sleeps ends no sooner than it wakes."""
        while True:
            self._follow(self._offers.time_passed(time.monotonic()))
            deadline = self._offers.next_deadline
            await asyncio.sleep(self._offers.lease if deadline is None else deadline - time.monotonic())

    def grant(self, claim: Claim) -> Grant:
        """A refused claim leaves the ticket good."""
        self._offers.require_open(claim.secret)
        offered = self.offered[claim.secret]
        if claim.generations != tuple(cache.generation for cache in offered.caches):
            raise TicketError("the ticket names other arenas than its offer has")
        require_same_meaning(offered.caches[0].spec.meaning, claim.meaning)
        if not hmac.compare_digest(claim.prompt, offered.prompt):
            raise TicketError("the ticket is for another prompt")
        if claim.blocks != len(offered.blocks):
            raise TicketError(f"the ticket says {claim.blocks} blocks, its offer has {len(offered.blocks)}")
        self._offers.claimed(claim.secret, claim.token, claim.rank, claim.ranks, time.monotonic())
        self.claims[claim.token] = offered, Gate()
        heads = [cache.spec.heads for cache in offered.caches]
        return Grant(self._offers.lease, [(own.start, own.stop) for own in heads])

    @contextmanager
    def reading(self, read: Read) -> Iterator[End]:
        """For mover and lane threads: the blocks stay the offered ones until the `with` ends."""
        if not (claim := self.claims.get(read.token)):
            raise TicketError("the offer ended during the pull: it was withdrawn, or its lease ran out")
        offered, gate = claim
        start, stop = read.blocks
        if not (0 <= read.shard < len(offered.caches) and 0 <= start < stop <= len(offered.blocks)):
            raise InvalidRequestError(f"the offer has no blocks {read.blocks} in shard {read.shard}")
        with gate:
            yield offered.caches[read.shard].end(offered.blocks[start:stop], read.layers, read.heads)

    def extend(self, secret: str, token: str | None) -> float:
        self._offers.renewed(secret, token, time.monotonic())
        return self._offers.lease

    async def claim(self, claim: Claim) -> Grant:
        return self.grant(claim)

    async def fetch(self, parts: list[Part], priority: int) -> None:
        slice_bytes = self._movers.slice_bytes(sum(part.target.nbytes for part in parts))
        moves = (partial(self._copy, read, target) for read, target in reads(parts, slice_bytes))
        await self._movers.run(moves, priority)

    def finish(self, token: str, pulled: bool) -> None:
        self._close_claim(token, AbortedError("the receiver has ended its claim"), pulled)

    async def renew(self, secret: str, token: str | None) -> float:
        return self.extend(secret, token)

    def decline(self, secret: str) -> None:
        self._follow(self._offers.declined(secret))

    def _copy(self, read: Read, target: End) -> None:
        with self.reading(read) as source:
            copy(source, target)

    def _close_claim(self, token: str, reason: KvdError, pulled: bool) -> None:
        def ended() -> None:
            del self.claims[token]
            self._follow(self._offers.claim_ended(token, pulled))

        if token in self.claims:
            self.claims[token][1].close(reason, ended)

    def _follow(self, instructions: Instructions) -> None:
        for instruction in instructions:
            match instruction:
                case StopClaim(token, reason):
                    self._close_claim(token, reason, pulled=False)
                case ReturnBlocks(secret, error):
                    offered = self.offered.pop(secret)
                    offered.pins.close()
                    offered.on_end(error)
