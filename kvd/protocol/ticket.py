"""Tickets: what one side hands to the other, usually through an API caller. Untrusted when read."""

from typing import Annotated, Any

import msgspec

from kvd.protocol import limits
from kvd.protocol.address import Address
from kvd.protocol.errors import TicketError

Token = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
TransferId = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,256}\Z")]
TicketDict = dict[str, Any]


class Shard(msgspec.Struct, frozen=True):
    """One rank's part of the offered blocks. Shards on one daemon share one offer, and so its secret."""

    boot: Token
    generation: Annotated[int, msgspec.Meta(ge=0, lt=2**53)]  # of the arena, within that boot
    secret: Token
    peer: str | None = None  # None: that daemon has no [peer] table

    def __post_init__(self) -> None:
        if self.peer is not None:
            Address.parse(self.peer)


class Ticket(msgspec.Struct, frozen=True):
    """For an offer."""

    blocks: Annotated[int, msgspec.Meta(ge=0, le=limits.BLOCKS_PER_REQUEST)]
    shards: Annotated[tuple[Shard, ...], msgspec.Meta(min_length=1, max_length=limits.RANKS)]
    block_size: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None  # None: the receiver's

    def __post_init__(self) -> None:
        if len({shard.secret for shard in self.shards}) > limits.DAEMONS_PER_TICKET:
            raise TicketError(f"its shards belong to more than {limits.DAEMONS_PER_TICKET} offers")

    def as_dict(self) -> TicketDict:
        shards = [msgspec.structs.asdict(shard) for shard in self.shards]
        return {"blocks": self.blocks, "block_size": self.block_size, "shards": shards}

    def offers(self) -> list[list[Shard]]:
        """The shards, grouped by the offer that they belong to."""
        groups: dict[str, list[Shard]] = {}
        for shard in self.shards:
            groups.setdefault(shard.secret, []).append(shard)
        return list(groups.values())


class Meeting(msgspec.Struct, frozen=True):
    """For a push: the daemon at which the sender leaves its offer's ticket, and the id that it goes by.

    With neither `boot` nor `peer`, that is the daemon of whoever uses it.
    """

    transfer_id: TransferId
    boot: Token | None = None  # None: whichever is running
    peer: str | None = None

    def __post_init__(self) -> None:
        if self.peer is not None:
            Address.parse(self.peer)

    def as_dict(self) -> TicketDict:
        return msgspec.structs.asdict(self)


def attachment_of(ticket: object) -> TicketDict | None:
    """The ticket of a dict that travels with an offer."""
    return ticket.get("attachment") if isinstance(ticket, dict) else None


def parse_ticket(value: object) -> Ticket | Meeting:
    try:
        if isinstance(value, dict) and "transfer_id" in value:
            return msgspec.convert(value, Meeting)
        return msgspec.convert(value, Ticket)
    except (msgspec.ValidationError, UnicodeError, TicketError) as error:
        raise TicketError(f"malformed ticket: {error}") from None
