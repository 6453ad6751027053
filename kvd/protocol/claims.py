"""What a receiver says to the daemon that holds an offer. The same on one node and between two."""

import msgspec

from kvd.protocol.spec import Meaning

Span = tuple[int, int]  # start and stop


class Claim(msgspec.Struct, frozen=True):
    """One receiving rank asks to read an offer."""

    token: str  # chosen by the receiver, so that it can end a claim whose answer it never saw
    secret: str
    generations: tuple[int, ...]
    meaning: Meaning
    prompt: bytes
    blocks: int
    rank: int
    ranks: int


class Grant(msgspec.Struct, frozen=True):
    lease: float  # seconds
    heads: list[Span]  # of the model, for each shard


class Read(msgspec.Struct, frozen=True, array_like=True):
    """One slice of a claimed offer."""

    token: str
    shard: int
    blocks: Span  # positions in the offer: a receiver never names the sender's block ids
    layers: Span
    heads: Span  # of the model
