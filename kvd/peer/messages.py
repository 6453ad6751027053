"""The messages between daemons."""

from typing import Annotated, Literal

import msgspec

from kvd.memory.plan import Order
from kvd.protocol.claims import Claim, Grant, Progress, Read
from kvd.protocol.codec import Numbered
from kvd.protocol.errors import Failure, HandshakeError
from kvd.protocol.loans import KEYS_PER_ASK, Loan
from kvd.protocol.spec import Seat
from kvd.protocol.ticket import Ticket, TransferId

TransportName = Literal["tcp", "nixl"]
PASSWORD_BYTES = 32
RECORD_FORMAT = 2  # of the lanes. The daemons that had the first did not name it.

# The control link


class Terms(msgspec.Struct, frozen=True):
    """The settings in which two daemons must agree. Neither ever gives way to the other."""

    transport: str
    encrypt: bool

    def require_of(self, receiver: "Terms | None") -> None:
        if receiver is None:
            raise HandshakeError("the receiver's kvd is too old to encrypt or check its lanes: upgrade it")
        for key in self.__struct_fields__:
            ours, theirs = (msgspec.json.encode(getattr(terms, key)).decode() for terms in (self, receiver))
            if ours != theirs:
                raise HandshakeError(f"peer.{key} differs: the sender has {ours}, the receiver has {theirs}")


def require_same_records(*, sender: int, receiver: int) -> None:
    if sender != receiver:
        older = "sender" if sender < receiver else "receiver"
        raise HandshakeError(
            f"the lanes' format differs: the sender has {sender}, the receiver has {receiver}; "
            f"upgrade the {older}'s kvd"
        )


class LanePass(msgspec.Struct, frozen=True):
    """Opens one lane, once. All of it is random."""

    password: bytes
    response: bytes
    keys: tuple[bytes | None, bytes | None]  # seal what the dialler and the listener send; None in the clear


class Hello(Numbered, frozen=True):
    """The first message. It only ever gains fields, so that any two versions can tell that they differ."""

    version: int
    boot: str  # the one that the dialler's ticket names, or empty if any will do
    terms: Terms | None = None
    challenge: bytes = b""  # for the listener to sign with the link's cluster key
    record_format: int = 1


class OpenLane(Numbered, frozen=True):
    pass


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


class Borrow(Numbered, frozen=True):
    identity: str
    keys: Annotated[list[bytes], msgspec.Meta(min_length=1, max_length=KEYS_PER_ASK)]
    seconds: float


SlowRequest = AwaitProgress | Post | Collect | CallOff | Borrow
PeerRequest = Hello | OpenLane | ClaimOffer | Finish | Renew | Decline | SlowRequest
UNANSWERED = 0  # the id of a request whose sender waits for no reply


class Reply(Numbered, frozen=True, omit_defaults=True):
    failure: Failure | None = None
    grant: Grant | None = None
    lease: float = 0
    boot: str = ""
    progress: list[Progress] = msgspec.field(default_factory=list)
    ticket: Ticket | None = None
    proof: bytes = b""
    record_format: int = 1
    lane_pass: LanePass | None = None
    loan: Loan | None = None


# The lanes


class LaneRead(msgspec.Struct, frozen=True):
    read: Read
    order: Order  # in which the receiver wants the bytes

    def __post_init__(self) -> None:
        if sorted(self.order) != [0, 1, 2]:
            raise ValueError("order must name each of the axes 0, 1 and 2 once")
