"""The messages between daemons."""

import msgspec

from kvd.memory.plan import Order
from kvd.protocol.claims import Claim, Grant, Progress, Read
from kvd.protocol.codec import Numbered
from kvd.protocol.errors import Failure
from kvd.protocol.spec import Seat
from kvd.protocol.ticket import Ticket, TransferId

# The control link


class Hello(Numbered, frozen=True):
    """The first message. Its form never changes, so that any two versions can tell that they differ."""

    version: int
    boot: str  # the one that the dialler's ticket names, or empty if any will do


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
    reason: Failure | None = None


class AwaitProgress(Numbered, frozen=True):
    token: str
    seen: list[Progress]
    seconds: float


class Post(Numbered, frozen=True):
    transfer_id: TransferId
    ticket: Ticket
    seat: Seat


class Collect(Numbered, frozen=True):
    transfer_id: TransferId
    seconds: float


class CallOff(Numbered, frozen=True):
    transfer_id: TransferId
    reason: Failure


PushRequest = AwaitProgress | Post | Collect | CallOff
PeerRequest = Hello | ClaimOffer | Finish | Renew | Decline | PushRequest
UNANSWERED = 0  # the id of a request whose sender waits for no reply


class Reply(Numbered, frozen=True, omit_defaults=True):
    failure: Failure | None = None
    grant: Grant | None = None
    lease: float = 0
    boot: str = ""
    progress: list[Progress] = msgspec.field(default_factory=list)
    ticket: Ticket | None = None


# The lanes


class LaneRead(msgspec.Struct, frozen=True):
    read: Read
    order: Order  # in which the receiver wants the bytes

    def __post_init__(self) -> None:
        if sorted(self.order) != [0, 1, 2]:
            raise ValueError("order must name each of the axes 0, 1 and 2 once")
