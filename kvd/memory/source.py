"""Where a pull's bytes come from: this daemon's own offers, or a peer's."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from kvd.memory.plan import End, slices
from kvd.protocol.claims import Claim, Grant, Read, Span


class Part(NamedTuple):
    """What one receiving rank takes from one shard."""

    token: str
    shard: int
    start: int  # the position in the offer of the target's first block
    heads: Span  # of the model
    target: End


def reads(parts: list[Part], slice_bytes: int) -> Iterator[tuple[Read, End]]:
    for part in parts:
        for (start, stop), target in slices(part.target, slice_bytes):
            blocks = part.start + start, part.start + stop
            yield Read(part.token, part.shard, blocks, target.layers, part.heads), target


class Source(Protocol):
    async def claim(self, claim: Claim) -> Grant: ...

    async def fetch(self, parts: list[Part], priority: int) -> None:
        """Fill the parts' targets. However this ends, nothing writes to them afterwards."""

    def finish(self, token: str, pulled: bool) -> None:
        """End a claim, if it was granted."""

    async def renew(self, secret: str, token: str | None) -> float:
        """Restart an offer's lease, for a claim or a hold, and say how many seconds it has."""

    def decline(self, secret: str) -> None:
        """No more ranks will claim this offer. Those that have may finish."""
