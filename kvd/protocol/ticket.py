"""Tickets: what a sender hands to a receiver, usually through an API caller. Untrusted when read."""

from typing import Annotated, Any

import msgspec

from kvd.protocol import limits
from kvd.protocol.address import Address
from kvd.protocol.errors import TicketError

Token = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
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
    blocks: Annotated[int, msgspec.Meta(ge=0, le=limits.BLOCKS_PER_REQUEST)]
    shards: Annotated[tuple[Shard, ...], msgspec.Meta(min_length=1, max_length=limits.RANKS)]

    def __post_init__(self) -> None:
        if len({shard.secret for shard in self.shards}) > limits.DAEMONS_PER_TICKET:
            raise ValueError(f"its shards belong to more than {limits.DAEMONS_PER_TICKET} offers")

    @classmethod
    def parse(cls, value: object) -> "Ticket":
        try:
            return msgspec.convert(value, cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise TicketError(f"malformed ticket: {error}") from None

    def as_dict(self) -> TicketDict:
        return {"blocks": self.blocks, "shards": [msgspec.structs.asdict(shard) for shard in self.shards]}

    def offers(self) -> list[list[Shard]]:
        """The shards, grouped by the offer that they belong to."""
        groups: dict[str, list[Shard]] = {}
        for shard in self.shards:
            groups.setdefault(shard.secret, []).append(shard)
        return list(groups.values())
