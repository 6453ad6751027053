"""The messages between daemons."""

import msgspec

from kvd.memory.plan import Order
from kvd.protocol.claims import Claim, Grant, Read
from kvd.protocol.codec import Numbered
from kvd.protocol.errors import Failure

# The control link


class Hello(Numbered, frozen=True):
    """The first message. Its form never changes, so that any two versions can tell that they differ."""

    version: int
    boot: str  # the one that the dialler's ticket names


class ClaimOffer(Numbered, frozen=True):
    claim: Claim


class Finish(Numbered, frozen=True):
    token: str
    pulled: bool


class Renew(Numbered, frozen=True):
    secret: str
    token: str | None


class Decline(Numbered, frozen=True):
    secret: str


PeerRequest = Hello | ClaimOffer | Finish | Renew | Decline
UNANSWERED = 0  # the id of a request whose sender waits for no reply


class Reply(Numbered, frozen=True, omit_defaults=True):
    failure: Failure | None = None
    grant: Grant | None = None
    lease: float = 0


# The lanes


class LaneRead(msgspec.Struct, frozen=True):
    read: Read
    order: Order  # in which the receiver wants the bytes

    def __post_init__(self) -> None:
        if sorted(self.order) != [0, 1, 2]:
            raise ValueError("order must name each of the axes 0, 1 and 2 once")
