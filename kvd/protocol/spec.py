"""What a cache's bytes mean, and which part of the model it holds."""

import hashlib
from functools import cached_property

import msgspec

from kvd.protocol import limits
from kvd.protocol.errors import HandshakeError, InvalidRequestError
from kvd.protocol.layout import Layout, require_int

Meaning = dict[str, str]


class CacheSpec(msgspec.Struct, frozen=True, dict=True):
    layout: Layout
    model: str
    fingerprint: Meaning
    rank: int
    ranks: int
    total_heads: int
    label: str = ""  # what operators call the model, where `model` is a digest

    def __post_init__(self) -> None:
        require_int("ranks", self.ranks, least=1, most=limits.RANKS)
        require_int("rank", self.rank, least=0, most=self.ranks - 1)
        require_int("total_heads", self.total_heads, least=1)
        split = self.total_heads == self.ranks * self.layout.heads
        replicated = self.layout.heads == 1 and self.ranks % self.total_heads == 0
        if not (split or replicated):
            raise InvalidRequestError(
                f"{self.total_heads} heads cannot be spread over {self.ranks} ranks "
                f"of {self.layout.heads} each"
            )
        if len(msgspec.msgpack.encode((self.meaning, self.label))) > limits.FINGERPRINT_BYTES:
            raise InvalidRequestError(f"model and fingerprint exceed {limits.FINGERPRINT_BYTES} bytes")

    @cached_property
    def heads(self) -> range:
        """Which of the model's heads this rank holds. With more ranks than heads, neighbours share one."""
        first = self.rank * self.total_heads // self.ranks
        return range(first, first + self.layout.heads)

    @cached_property
    def meaning(self) -> Meaning:
        """All that two caches must agree on. Parallelism and strides are left out: those are converted."""
        layout = self.layout
        return {
            "dtype": layout.dtype,
            "layers": str(layout.layers),
            "heads": str(self.total_heads),
            "block_size": str(layout.block_size),
            "head_size": str(layout.head_size),
            "row_size": str(layout.row_bytes // layout.item_bytes),
            "model": self.model,
            **{f"fingerprint {field}": value for field, value in self.fingerprint.items()},
        }

    @cached_property
    def identity(self) -> str:
        """A digest of `meaning`. The store on disk is keyed by it, so it must never change."""
        return hashlib.sha256(msgspec.msgpack.encode(sorted(self.meaning.items()))).hexdigest()


def require_same_meaning(sender: Meaning, receiver: Meaning) -> None:
    if sender != receiver:
        field = next(field for field in sender | receiver if sender.get(field) != receiver.get(field))
        raise HandshakeError(
            f"the caches differ in {field!r}: "
            f"the sender has {sender.get(field)!r}, the receiver {receiver.get(field)!r}"
        )
