"""What a cache's bytes mean, and which part of the model it holds."""

import hashlib
from functools import cached_property
from typing import NamedTuple

import msgspec

from kvd.protocol import limits
from kvd.protocol.errors import HandshakeError, InvalidRequestError
from kvd.protocol.layout import Layout, require_int

Meaning = dict[str, str]
Span = tuple[int, int]  # start and stop


class Region(NamedTuple):
    """Some of a model's layers and heads."""

    layers: Span
    heads: Span

    def __str__(self) -> str:
        return "heads {} up to {} of layers {} up to {}".format(*self.heads, *self.layers)


class Seat(NamedTuple):
    """A rank's place in its engine. Together, the ranks of all pipeline stages fill 0 up to `of` once."""

    start: int
    stop: int
    of: int

    @classmethod
    def of_rank(cls, rank: int, ranks: int, layers: Span, model_layers: int) -> "Seat":
        return cls(rank * model_layers + layers[0], rank * model_layers + layers[1], ranks * model_layers)


class CacheSpec(msgspec.Struct, frozen=True, dict=True):
    layout: Layout
    model: str
    fingerprint: Meaning
    rank: int
    ranks: int
    total_heads: int
    label: str = ""  # what operators call the model, where `model` is a digest
    first_layer: int = 0
    total_layers: int | None = None  # None: the layout's
    whole_pages: bool = True  # a page's bytes are not laid out token by token, so it cannot be cut
    tokens_per_key: int | None = None  # in the store. None: a block's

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
        require_int("total_layers", self.model_layers, least=self.layout.layers)
        require_int("first_layer", self.first_layer, least=0, most=self.model_layers - self.layout.layers)
        if self.tokens_per_key not in (None, self.layout.block_size):
            require_int("tokens_per_key", self.tokens_per_key, least=1)
            if self.whole_pages or self.layout.block_size % (self.tokens_per_key or 1):
                raise InvalidRequestError(
                    "tokens_per_key must divide the block size, and needs pages that can be cut"
                )
        if len(msgspec.msgpack.encode((self.meaning, self.label))) > limits.FINGERPRINT_BYTES:
            raise InvalidRequestError(f"model and fingerprint exceed {limits.FINGERPRINT_BYTES} bytes")

    @cached_property
    def model_layers(self) -> int:
        return self.layout.layers if self.total_layers is None else self.total_layers

    @cached_property
    def region(self) -> Region:
        """What this rank holds. With more ranks than heads, neighbours share one."""
        layer, head = self.first_layer, self.rank * self.total_heads // self.ranks
        return Region((layer, layer + self.layout.layers), (head, head + self.layout.heads))

    @cached_property
    def seat(self) -> Seat:
        return Seat.of_rank(self.rank, self.ranks, self.region.layers, self.model_layers)

    @cached_property
    def stored(self) -> "CacheSpec":
        """As the store sees it: one key's tokens of the whole model."""
        block = msgspec.structs.replace(
            self.layout,
            layers=self.model_layers,
            blocks=1,
            heads=self.total_heads,
            block_size=self.tokens_per_key or self.layout.block_size,
            strides=None,
            offset=0,
        )
        return CacheSpec(block.in_order("BLHNC"), self.model, self.fingerprint, 0, 1, block.heads, self.label)

    @cached_property
    def meaning(self) -> Meaning:
        """All that two caches must agree on. Parallelism and strides are left out: those are converted."""
        layout = self.layout
        return {
            "dtype": layout.dtype,
            "layers": str(self.model_layers),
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
