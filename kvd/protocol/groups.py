"""Groups of workers on one node, among which one broadcasts to the rest."""

from typing import Annotated

import msgspec

from kvd.protocol import limits
from kvd.protocol.errors import TicketError
from kvd.protocol.ticket import Token


class GroupTicket(msgspec.Struct, frozen=True):
    secret: Token
    size: Annotated[int, msgspec.Meta(ge=1, le=limits.GROUP_RANKS)]
    max_bytes: Annotated[int, msgspec.Meta(ge=64, le=limits.GROUP_BYTES)]


def parse_group_ticket(value: object) -> GroupTicket:
    try:
        return msgspec.convert(value, GroupTicket)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TicketError(f"a group needs a ticket from `new_group`: {error}") from None
