"""The sending side of hand-offs: does the I/O around `Offers`, and is the `Source` of local pulls."""

import asyncio
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import structlog

from kvd.handoff.board import Board, in_use
from kvd.handoff.gate import Gate
from kvd.handoff.offered import Offered, Stake
from kvd.handoff.offers import Instructions, Offers, ReturnBlocks, StopClaim
from kvd.handoff.parking import Copies, Lender, copy_to_ram
from kvd.handoff.stock import Stock
from kvd.memory.caches import ServedCache
from kvd.memory.movers import Movers, copy
from kvd.memory.plan import Blocks, End
from kvd.memory.source import Part, reads
from kvd.protocol.claims import Claim, Grant, Progress, Read
from kvd.protocol.errors import AbortedError, Failure, InvalidRequestError, KvdError, TicketError
from kvd.protocol.spec import Seat
from kvd.protocol.ticket import Shard, Ticket

log = structlog.get_logger()


class _Claimed(NamedTuple):
    offered: Offered
    stocks: list[Stock]  # in the ticket's order
    tokens: int  # in each position
    gate: Gate


class Sender:
    def __init__(
        self, boot: str, address: str | None, lease: float, movers: Movers, lender: Lender, park_after: float
    ) -> None:
        self.boot = boot
        self._address = address
        self.board = Board(lease)
        self._movers = movers
        self._lender = lender
        self._park_after = park_after
        self._offers = Offers(lease)
        self._pushes: dict[str, Offered] = {}  # by transfer id
        self.offered: dict[str, Offered] = {}  # by secret
        self.claims: dict[str, _Claimed] = {}  # by token

    # For this daemon's clients

    def offer(self, stake: Stake, prompt: bytes, transfer_id: str | None = None) -> Ticket:
        """The ranks of one push on this daemon share an offer, so that a receiver claims them all at once."""
        offered = self._pushes.get(transfer_id or "") or Offered(secrets.token_hex(16), prompt, transfer_id)
        spec = stake.stocks[0].cache.spec
        if transfer_id and not (offered.prompt == prompt and offered.senders.admit(spec.seat)):
            raise in_use()
        offered.join(stake)
        if offered.secret not in self.offered:
            self.offered[offered.secret] = offered
            self._offers.offered(offered.secret, time.monotonic())
            if transfer_id:
                self._pushes[transfer_id] = offered
        self._park_later(offered)
        shards = (Shard(self.boot, stock.generation, offered.secret, self._address) for stock in stake.stocks)
        return Ticket(len(stake.stocks[0].blocks), tuple(shards), spec.layout.block_size)

    def advance(self, stake: Stake, more: Blocks, layers: int | None) -> None:
        offered = self.offered[stake.secret]
        for stock in stake.stocks:
            stock.advance(more, layers)
        offered.wake()
        self.extend(stake.secret, None)
        self._park_later(offered)

    def withdraw(self, secret: str, reason: KvdError | None = None) -> None:
        if offered := self.offered.get(secret):
            offered.stop_parking()
            self._follow(self._offers.withdrawn(secret, reason))

    def orphaned(self, cache: ServedCache, if_no_room: KvdError | None = None) -> None:
        """The cache's worker has gone: what it had not finished never will be, and the rest moves out.

        An offer for which RAM has no room stays where it is, or fails with `if_no_room`.
        """
        for offered in list(self.offered.values()):
            own = [stock for stock in offered.stocks if stock.cache is cache]
            if not all(stock.complete for stock in own):
                self.withdraw(offered.secret, AbortedError("the sender went away during its push"))
            elif own:
                offered.if_no_room = offered.if_no_room or if_no_room
                self._park(offered)

    def withdraw_all(self, cache: ServedCache, reason: KvdError) -> None:
        """The offers that are still in this cache."""
        for offered in list(self.offered.values()):
            if any(stock.cache is cache for stock in offered.stocks):
                self.withdraw(offered.secret, reason)

    async def end_leases(self) -> None:
        """The actor that lets time pass. An offer made while it sleeps ends no sooner than it wakes."""
        while True:
            self._follow(self._offers.time_passed(time.monotonic()))
            self.board.forget_old()
            deadline = self._offers.next_deadline
            await asyncio.sleep(self._offers.lease if deadline is None else deadline - time.monotonic())

    # For receivers, here or on a link

    def grant(self, claim: Claim) -> Grant:
        """A refused claim leaves the ticket good."""
        self._offers.require_open(claim.secret)
        offered = self.offered[claim.secret]
        stocks = offered.stocks_for(claim)
        specs = [stock.cache.spec for stock in stocks]
        block_size, all_layers = specs[0].layout.block_size, (0, specs[0].model_layers)
        seat = Seat.of_rank(claim.rank, claim.ranks, claim.layers or all_layers, specs[0].model_layers)
        self._offers.claimed(claim.secret, claim.token, seat, time.monotonic())
        offered.stop_parking()
        tokens = math.gcd(block_size, claim.block_size or block_size)
        self.claims[claim.token] = _Claimed(offered, stocks, tokens, Gate())
        return Grant(
            self._offers.lease,
            [spec.region.heads for spec in specs],
            [spec.region.layers for spec in specs],
            block_size,
            None if offered.complete else [stock.progress(tokens) for stock in stocks],
        )

    @contextmanager
    def reading(self, read: Read) -> Iterator[End]:
        """For mover and lane threads: the blocks stay the offered ones until the `with` ends."""
        claimed = self._claimed(read.token)
        if not 0 <= read.shard < len(claimed.stocks):
            raise InvalidRequestError(f"the offer has no shard {read.shard}")
        with claimed.gate:
            yield claimed.stocks[read.shard].end(read, claimed.tokens)

    def extend(self, secret: str, token: str | None) -> float:
        self._offers.renewed(secret, token, time.monotonic())
        return self._offers.lease

    async def claim(self, claim: Claim) -> Grant:
        return self.grant(claim)

    async def progress(self, token: str, seen: list[Progress], seconds: float) -> list[Progress]:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    offered, stocks, tokens, _ = self._claimed(token)
                    if (now := [stock.progress(tokens) for stock in stocks]) != seen:
                        return now
                    await offered.changed.wait()
        return seen

    async def fetch(self, parts: list[Part], priority: int) -> None:
        on_host = all(
            part.target.arena.on_host and self._claimed(part.token).stocks[part.shard].cache.arena.on_host
            for part in parts
        )
        slice_bytes = self._movers.slice_bytes(sum(part.target.nbytes for part in parts), on_host=on_host)
        moves = (partial(self._copy, read, target) for read, target in reads(parts, slice_bytes))
        await self._movers.run(moves, priority)

    def finish(self, token: str, pulled: bool) -> None:
        self._close_claim(token, AbortedError("the receiver has ended its claim"), pulled)

    async def renew(self, secret: str, token: str | None) -> float:
        return self.extend(secret, token)

    def decline(self, secret: str, reason: Failure | None) -> None:
        if offered := self.offered.get(secret):
            offered.stop_parking()
            self._follow(self._offers.declined(secret, reason.error() if reason else None))

    async def post(self, transfer_id: str, ticket: Ticket, seat: Seat) -> None:
        self.board.post(transfer_id, ticket, seat)

    async def collect(self, transfer_id: str, seconds: float) -> Ticket | None:
        return await self.board.collect(transfer_id, seconds)

    async def call_off(self, transfer_id: str, reason: Failure) -> Ticket | None:
        return self.board.call_off(transfer_id, reason)

    def _claimed(self, token: str) -> _Claimed:
        if not (claimed := self.claims.get(token)):
            raise TicketError("the offer ended during the pull: it was withdrawn, or its lease ran out")
        return claimed

    def _copy(self, read: Read, target: End) -> None:
        with self.reading(read) as source:
            copy(source, target)

    def _close_claim(self, token: str, reason: KvdError, pulled: bool) -> None:
        def ended() -> None:
            self.claims.pop(token).offered.wake()
            self._follow(self._offers.claim_ended(token, pulled))

        if token in self.claims:
            self.claims[token].gate.close(reason, ended)

    def _park_later(self, offered: Offered) -> None:
        if offered.complete and not offered.timer:
            offered.timer = asyncio.get_running_loop().call_later(self._park_after, self._park, offered)

    def _park(self, offered: Offered) -> None:
        secret, stocks = offered.secret, offered.unparked()
        if offered.parking or not (stocks and offered.complete and self._offers.is_waiting(secret)):
            return

        def ended(task: asyncio.Task[Copies]) -> None:
            offered.parking = None
            with memory:
                if task.cancelled():
                    pass  # a receiver has come
                elif isinstance(task.exception(), KvdError):
                    if offered.if_no_room and self._offers.is_waiting(secret):
                        self.withdraw(secret, offered.if_no_room)
                    else:  # there may be room later
                        offered.stop_parking()
                        self._park_later(offered)
                elif task.exception():
                    log.error("an offer could not be moved to RAM", exc_info=task.exception())
                elif self._offers.is_waiting(secret):
                    offered.use_copies(task.result(), memory.pop_all())
            self._follow(self._offers.parking_ended(secret))

        memory = ExitStack()
        self._offers.parking_began(secret)
        offered.parking = asyncio.create_task(copy_to_ram(stocks, self._lender, self._movers, memory))
        offered.parking.add_done_callback(ended)

    def _follow(self, instructions: Instructions) -> None:
        for instruction in instructions:
            match instruction:
                case StopClaim(token, reason):
                    self._close_claim(token, reason, pulled=False)
                case ReturnBlocks(secret, error):
                    offered = self.offered.pop(secret)
                    self._pushes.pop(offered.transfer_id or "", None)
                    offered.end(error)
