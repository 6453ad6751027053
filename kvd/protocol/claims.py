"""What a receiver says to the daemon that holds an offer. The same on one node and between two.

Layers and heads are numbered as in the whole model. Positions count from the offer's first token, in steps of
the greatest size that divides both sides' blocks: a receiver never names the sender's block ids.
"""

import msgspec

from kvd.protocol.spec import Meaning, Span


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
    layers: Span | None = None  # None: all
    block_size: int | None = None  # None: its pages cannot be cut


class Progress(msgspec.Struct, frozen=True, array_like=True):
    """What is computed of a shard: the positions below `done`, and up to `begun` its layers below `layer`."""

    done: int = 0
    begun: int = 0
    layer: int = 0


class Grant(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each list has an entry for each shard."""

    lease: float  # seconds
    heads: list[Span]
    layers: list[Span] | None = None  # None: all
    block_size: int | None = None  # None: the receiver's
    progress: list[Progress] | None = None  # None: complete


class Read(msgspec.Struct, frozen=True, array_like=True):
    """One slice of a claimed offer."""

    token: str
    shard: int
    positions: Span
    layers: Span
    heads: Span
