"""The offer state machine under random orders of events."""

import itertools
from collections import Counter
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, precondition, rule

from kvd import KvdError
from kvd.handoff.offers import Offers, ReturnBlocks
from kvd.protocol.spec import Seat

LEASE = 10


class OfferLives(RuleBasedStateMachine):
    secrets = Bundle("secrets")

    def __init__(self):
        super().__init__()
        self.offers, self.now, self.names = Offers(LEASE), 0, map(str, itertools.count())
        self.held = set()
        self.claims = {}  # token: (secret, rank)
        self.stopped = set()
        self.parking = set()
        self.ranks = {}
        self.pulled = Counter()

    def follow(self, instructions):
        for instruction in instructions:
            if isinstance(instruction, ReturnBlocks):
                secret = instruction.secret
                self.held.remove(secret)  # raises if returned twice
                assert secret not in self.parking
                assert all(secret != claimed for claimed, _ in self.claims.values())
                every_rank_pulled = all(
                    self.pulled[secret, rank] for rank in range(self.ranks.get(secret, 1))
                )
                assert (instruction.error is None) == every_rank_pulled
            else:
                self.stopped.add(instruction.token)

    @rule(target=secrets)
    def offer(self):
        self.offers.offered(secret := next(self.names), self.now)
        self.held.add(secret)
        return secret

    @rule(secret=secrets, rank=st.integers(0, 1), ranks=st.integers(1, 2))
    def claim(self, secret, rank, ranks):
        with suppress(KvdError):
            self.offers.claimed(secret, token := next(self.names), Seat(rank, rank + 1, ranks), self.now)
            assert secret in self.held
            assert self.ranks.setdefault(secret, ranks) == ranks
            assert not self.pulled[secret, rank]
            assert (secret, rank) not in self.claims.values()
            self.claims[token] = secret, rank

    @precondition(lambda self: self.claims)
    @rule(data=st.data(), pulled=st.booleans())
    def end_claim(self, data, pulled):
        token = data.draw(st.sampled_from(sorted(self.claims)))
        pulled = pulled and token not in self.stopped
        self.pulled[self.claims.pop(token)] += pulled
        self.follow(self.offers.claim_ended(token, pulled))

    @rule(secret=secrets)
    def renew(self, secret):
        with suppress(KvdError):
            self.offers.renewed(secret, next(iter(self.claims), None), self.now)

    @rule(secret=secrets, event=st.sampled_from([Offers.declined, Offers.withdrawn]))
    def give_up(self, secret, event):
        self.follow(event(self.offers, secret))

    @rule(secret=secrets)
    def begin_or_end_parking(self, secret):
        if secret in self.parking:
            self.parking.remove(secret)
            self.follow(self.offers.parking_ended(secret))
        elif secret in self.held and self.offers.is_waiting(secret):
            assert all(secret != claimed for claimed, _ in self.claims.values())
            self.parking.add(secret)
            self.offers.parking_began(secret)

    @rule(seconds=st.integers(1, LEASE))
    def wait(self, seconds):
        self.now += seconds
        self.follow(self.offers.time_passed(self.now))

    @invariant()
    def keeps_its_rules(self):
        self.offers.check()

    def teardown(self):
        """After one lease of silence every claim is stopped, and once they are out all blocks are back."""
        self.wait(LEASE)
        assert self.claims.keys() <= self.stopped
        while self.claims:
            self.follow(self.offers.claim_ended(self.claims.popitem()[0], False))
        for secret in list(self.parking):
            self.begin_or_end_parking(secret)
        assert not self.held


TestOfferLives = OfferLives.TestCase
TestOfferLives.settings = settings(deadline=None, derandomize=True, max_examples=200)
