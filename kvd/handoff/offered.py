"""What an offer holds. `Offers` decides when it lets go."""

import asyncio
import hmac
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from kvd.handoff.attendance import Attendance
from kvd.handoff.parking import Copies
from kvd.handoff.stock import Stock
from kvd.protocol.claims import Claim
from kvd.protocol.errors import InvalidRequestError, KvdError, TicketError
from kvd.protocol.spec import require_same_meaning


@dataclass
class Stake:
    """One request's part in an offer."""

    stocks: list[Stock]
    on_parked: Callable[[], None]  # its blocks are free, and the offer goes on from RAM
    on_end: Callable[[KvdError | None], None]  # called once, when nothing can read its blocks
    secret: str = ""
    parked: bool = False


class Offered:
    def __init__(self, secret: str, prompt: bytes, transfer_id: str | None) -> None:
        self.secret = secret
        self.prompt = prompt
        self.transfer_id = transfer_id
        self.senders = Attendance()
        self.stocks: list[Stock] = []
        self.changed = asyncio.Event()
        self.timer: asyncio.TimerHandle | None = None  # until it is parked
        self.parking: asyncio.Task[Copies] | None = None
        self.if_no_room: KvdError | None = None  # how it fails, if it may not stay where it is
        self._copies = ExitStack()
        self._stakes: list[Stake] = []

    @property
    def complete(self) -> bool:
        return all(stock.complete for stock in self.stocks)

    def unparked(self) -> list[Stock]:
        return [
            stock for stake in self._stakes if not stake.parked for stock in stake.stocks if len(stock.blocks)
        ]

    def join(self, stake: Stake) -> None:
        first = (self.stocks or stake.stocks)[0]
        for stock in stake.stocks:
            require_same_meaning(first.cache.spec.meaning, stock.cache.spec.meaning)
            if len(stock.blocks) != len(first.blocks):
                raise InvalidRequestError(
                    f"one rank pushes {len(first.blocks)} blocks, another {len(stock.blocks)}"
                )
        self.stop_parking()
        self.stocks = self.stocks + stake.stocks
        self._stakes.append(stake)
        stake.secret = self.secret

    def stocks_for(self, claim: Claim) -> list[Stock]:
        """In the claim's order, if it may have them."""
        by_generation = {stock.generation: stock for stock in self.stocks}
        if sorted(stock.generation for stock in self.stocks) != sorted(claim.generations):
            raise TicketError("the ticket names other arenas than its offer has")
        spec, blocks = self.stocks[0].cache.spec, len(self.stocks[0].blocks)
        theirs = claim.meaning
        if claim.block_size and not any(stock.cache.spec.whole_pages for stock in self.stocks):
            theirs = theirs | {"block_size": spec.meaning["block_size"]}
        require_same_meaning(spec.meaning, theirs)
        if not hmac.compare_digest(claim.prompt, self.prompt):
            raise TicketError("the ticket is for another prompt")
        if claim.blocks != blocks:
            raise TicketError(f"the ticket says {claim.blocks} blocks, its offer has {blocks}")
        return [by_generation[generation] for generation in claim.generations]

    def wake(self) -> None:
        self.changed.set()
        self.changed.clear()

    def stop_parking(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None
        if self.parking:
            self.parking.cancel()

    def use_copies(self, copies: Copies, memory: ExitStack) -> None:
        self._copies.enter_context(memory)
        for stock, copy in copies.items():
            stock.move_to(copy)
        for stake in self._stakes:
            if stake.stocks[0] in copies:
                stake.parked = True
                stake.on_parked()

    def end(self, error: KvdError | None) -> None:
        self.stop_parking()
        for stock in self.stocks:
            stock.unpin()
        self._copies.close()
        for stake in self._stakes:
            stake.on_end(error)
