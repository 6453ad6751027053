"""The life of an offer, as a state machine with no I/O: events in, instructions out.

1. An offer is *open* until it has an outcome. While open, each rank of one receiver may claim it once.
2. It gets its outcome when every rank has pulled, a claim fails, the receiver declines, the sender withdraws
   it, or its lease ends. The last two also stop the claims under way.
3. Its blocks go back, exactly once, when it has an outcome and no claim is left. A stopped claim is left
   until its movers have reported that they are out.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvd.protocol.errors import AbortedError, InvalidRequestError, KvdError, TicketError, TransferError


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
    ranks: int = 0  # of the receiver, known from its first claim
    claimed: set[int] = field(default_factory=set)
    pulled: int = 0
    claims: set[str] = field(default_factory=set)
    failure: KvdError | None = None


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

    def claimed(self, secret: str, token: str, rank: int, ranks: int, now: float) -> None:
        self.require_open(secret)
        offer = self._offers[secret]
        if not 0 <= rank < ranks or token in self._secret_of_claim:
            raise InvalidRequestError("a claim needs a rank below its ranks, and a token of its own")
        if rank in offer.claimed or offer.ranks not in (0, ranks):
            raise TicketError("the ticket is good for one pull, and another has it")
        offer.ranks = ranks
        offer.claimed.add(rank)
        offer.claims.add(token)
        self._secret_of_claim[token] = secret
        self.renewed(secret, token, now)

    def claim_ended(self, token: str, pulled: bool) -> Instructions:
        secret = self._secret_of_claim.pop(token)
        offer = self._offers[secret]
        offer.claims.remove(token)
        if pulled:
            offer.pulled += 1
            return self._settle(secret)
        return self._fail(secret, TransferError("the receiver's pull failed or was aborted"))

    def declined(self, secret: str) -> Instructions:
        return self._fail(secret, AbortedError("the receiver released the ticket"))

    def withdrawn(self, secret: str) -> Instructions:
        return self._revoke(secret, AbortedError("the sender withdrew the offer"))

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
            assert offer.pulled + len(offer.claims) <= len(offer.claimed) <= offer.ranks
            assert offer.claims or not offer.failure, "blocks are held for nobody"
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
        complete = 0 < offer.ranks == offer.pulled
        if offer.claims or not (complete or offer.failure):
            return []
        del self._offers[secret]
        self._deadlines.pop(secret, None)
        return [ReturnBlocks(secret, None if complete else offer.failure)]


def _gone() -> TicketError:
    return TicketError("the ticket's offer is gone: it was pulled or given up, or its lease ended")
