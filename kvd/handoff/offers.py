"""The life of an offer, as a state machine with no I/O: events in, instructions out.

1. An offer is *open* until it has an outcome. While open, each rank of one receiver may claim it once.
2. It gets its outcome when every rank has pulled, a claim fails, the receiver declines, the sender withdraws
   it, or its lease ends. The last two also stop the claims under way.
3. Its blocks go back, exactly once, when it has an outcome and no claim is left. A stopped claim is left
   until its movers have reported that they are out.
4. While it waits, with no claim and no outcome, it may be *parked*: copied to RAM. Its blocks stay until the
   copying has stopped, and the copy takes their place only if it is still waiting then.
5. A push is an offer like any other. That its bytes come gradually is no concern of these rules.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvd.handoff.attendance import Attendance
from kvd.protocol.errors import AbortedError, InvalidRequestError, KvdError, TicketError, TransferError
from kvd.protocol.spec import Seat


@dataclass(frozen=True)
class StopClaim:
    """Let no more movers in, and report `claim_ended` once they are all out."""

    token: str
    reason: KvdError


@dataclass(frozen=True)
class ReturnBlocks:
    secret: str
    error: KvdError | None  # None: every rank has pulled


Instructions = list[StopClaim | ReturnBlocks]


@dataclass
class _Offer:
    receivers: Attendance = field(default_factory=Attendance)
    claims: set[str] = field(default_factory=set)
    spoilt: bool = False  # a claim has ended without its bytes
    parking: bool = False
    failure: KvdError | None = None

    @property
    def pulled(self) -> bool:
        return not self.claims and not self.spoilt and self.receivers.complete


class Offers:
    def __init__(self, lease: float) -> None:
        self.lease = lease
        self._offers: dict[str, _Offer] = {}
        self._secret_of_claim: dict[str, str] = {}
        # All leases are equally long, so the order of renewal is the order of expiry.
        self._deadlines: OrderedDict[str, float] = OrderedDict()

    @property
    def next_deadline(self) -> float | None:
        return next(iter(self._deadlines.values()), None)

    def offered(self, secret: str, now: float) -> None:
        self._offers[secret] = _Offer()
        self._deadlines[secret] = now + self.lease

    def require_open(self, secret: str) -> None:
        if secret not in self._offers or self._offers[secret].failure:
            raise _gone()

    def renewed(self, secret: str, token: str | None, now: float) -> None:
        """While it has claims only they renew it, so that a hold cannot keep a dead one alive."""
        if secret not in self._deadlines:
            raise _gone()
        if (claims := self._offers[secret].claims) and token not in claims:
            return
        self._deadlines[secret] = now + self.lease
        self._deadlines.move_to_end(secret)

    def claimed(self, secret: str, token: str, seat: Seat, now: float) -> None:
        self.require_open(secret)
        offer = self._offers[secret]
        if token in self._secret_of_claim:
            raise InvalidRequestError("a claim needs a token of its own")
        if not offer.receivers.admit(seat):
            raise TicketError("the ticket is good for one pull, and another has it")
        offer.claims.add(token)
        self._secret_of_claim[token] = secret
        self.renewed(secret, token, now)

    def claim_ended(self, token: str, pulled: bool) -> Instructions:
        secret = self._secret_of_claim.pop(token)
        offer = self._offers[secret]
        offer.claims.remove(token)
        if pulled:
            return self._settle(secret)
        offer.spoilt = True
        return self._fail(secret, TransferError("the receiver's pull failed or was aborted"))

    def is_waiting(self, secret: str) -> bool:
        offer = self._offers[secret]
        return not (offer.claims or offer.failure or offer.pulled)

    def parking_began(self, secret: str) -> None:
        self._offers[secret].parking = True

    def parking_ended(self, secret: str) -> Instructions:
        self._offers[secret].parking = False
        return self._settle(secret)

    def declined(self, secret: str, reason: KvdError | None = None) -> Instructions:
        return self._fail(secret, reason or AbortedError("the receiver released the ticket"))

    def withdrawn(self, secret: str, reason: KvdError | None = None) -> Instructions:
        return self._revoke(secret, reason or AbortedError("the sender withdrew the offer"))

    def time_passed(self, now: float) -> Instructions:
        instructions: Instructions = []
        while (deadline := self.next_deadline) is not None and deadline <= now:
            expired = TicketError(f"the offer's lease of {self.lease:g} s ended before it was pulled")
            instructions += self._revoke(next(iter(self._deadlines)), expired)
        return instructions

    def check(self) -> None:
        """Assert the rules above."""
        assert list(self._deadlines.values()) == sorted(self._deadlines.values())
        assert self._deadlines.keys() <= self._offers.keys()
        claims = {token: secret for secret, offer in self._offers.items() for token in offer.claims}
        assert claims == self._secret_of_claim
        for secret, offer in self._offers.items():
            assert offer.claims or offer.parking or not (offer.failure or offer.pulled), (
                "blocks are held for nobody"
            )
            assert secret in self._deadlines or offer.failure, "an open offer has no lease"

    def _revoke(self, secret: str, reason: KvdError) -> Instructions:
        if self._deadlines.pop(secret, None) is None:
            return []
        stops: Instructions = [StopClaim(token, reason) for token in self._offers[secret].claims]
        return stops + self._fail(secret, reason)

    def _fail(self, secret: str, reason: KvdError) -> Instructions:
        if not (offer := self._offers.get(secret)):
            return []
        offer.failure = offer.failure or reason
        return self._settle(secret)

    def _settle(self, secret: str) -> Instructions:
        offer = self._offers[secret]
        if offer.claims or offer.parking or not (offer.pulled or offer.failure):
            return []
        del self._offers[secret]
        self._deadlines.pop(secret, None)
        return [ReturnBlocks(secret, None if offer.pulled else offer.failure)]


def _gone() -> TicketError:
    return TicketError("the ticket's offer is gone: it was pulled or given up, or its lease ended")
