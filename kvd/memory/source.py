"""Where a pull's bytes come from: this daemon's own offers, or a peer's."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol

from kvd.memory.plan import End, slices
from kvd.protocol.claims import Claim, Grant, Progress, Read
from kvd.protocol.errors import Failure
from kvd.protocol.spec import Region, Seat
from kvd.protocol.ticket import Ticket


class Part(NamedTuple):
    """What one receiving rank takes from one shard."""

    token: str
    shard: int
    start: int  # the position in the offer of the target's first block
    region: Region
    target: End

    @property
    def stop(self) -> int:
        return self.start + len(self.target.blocks)

    def between(self, before: Progress, now: Progress) -> Iterator["Part"]:
        """What the sender has computed of this part in the meantime."""
        (lowest, highest), heads = self.region

        def layers_ready(progress: Progress, position: int) -> int:
            layer = (
                highest if position < progress.done else progress.layer if position < progress.begun else 0
            )
            return min(max(layer, lowest), highest)

        edges = (before.done, before.begun, now.done, now.begun)
        for start, stop in pairwise(sorted({min(max(edge, self.start), self.stop) for edge in edges})):
            if (first := layers_ready(before, start)) < (last := layers_ready(now, start)):
                shift = self.target.layers[0] - lowest
                target = self.target.part(start - self.start, stop - self.start)
                target = target._replace(layers=(first + shift, last + shift))
                yield Part(self.token, self.shard, start, Region((first, last), heads), target)


def reads(parts: list[Part], slice_bytes: int) -> Iterator[tuple[Read, End]]:
    for part in parts:
        shift = part.region.layers[0] - part.target.layers[0]
        for (start, stop), target in slices(part.target, slice_bytes):
            positions = part.start + start, part.start + stop
            layers = target.layers[0] + shift, target.layers[1] + shift
            yield Read(part.token, part.shard, positions, layers, part.region.heads), target


class Source(Protocol):
    async def claim(self, claim: Claim) -> Grant: ...

    async def progress(self, token: str, seen: list[Progress], seconds: float) -> list[Progress]:
        """That of each shard, once it differs from `seen`. Waits for `seconds` at most."""

    async def fetch(self, parts: list[Part], priority: int) -> None:
        """Fill the parts' targets. However this ends, nothing writes to them afterwards."""

    def finish(self, token: str, pulled: bool) -> None:
        """End a claim, if it was granted."""

    async def renew(self, secret: str, token: str | None) -> float:
        """Restart an offer's lease, for a claim or a hold, and say how many seconds it has."""

    def decline(self, secret: str, reason: Failure | None) -> None:
        """No more ranks will claim this offer. Those that have may finish."""

    async def post(self, transfer_id: str, ticket: Ticket, seat: Seat) -> None:
        """Leave one rank's ticket for the receivers of a push."""

    async def collect(self, transfer_id: str, seconds: float) -> Ticket | None:
        """The ticket of a push, once all its ranks have posted. Waits for `seconds` at most."""

    async def call_off(self, transfer_id: str, reason: Failure) -> Ticket | None:
        """Fail whoever posts or collects from now on, and return what was posted."""
