"""A pool: the blocks of one model in one tier.

A stored block is always [layer, head, token, row] with all of the model's layers and heads, whatever the
parallelism and the order of axes of the engine that saved it.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvd.memory.arena import Arena
from kvd.memory.plan import End
from kvd.protocol.layout import Layout
from kvd.protocol.spec import CacheSpec, Region, Span
from kvd.store.cutoffs import Births
from kvd.store.history import Kinds
from kvd.store.index import Index, Keys, Slots
from kvd.store.labels import Choice, Labels


class Model(msgspec.Struct, frozen=True):
    """Stored beside a pool's blocks, so that it can be served and reset before any engine attaches."""

    identity: str
    name: str
    label: str
    block: Layout  # of one block

    @classmethod
    def of(cls, spec: CacheSpec) -> "Model":
        return cls(spec.identity, spec.model, spec.label or spec.model, spec.stored.layout)

    def __post_init__(self) -> None:
        """On disk no checksum covers this, and another offset or stride would misplace sound bytes."""
        if self.block != msgspec.structs.replace(self.block, blocks=1, offset=0).in_order("BLHNC"):
            raise ValueError("a stored block must be dense")

    def fits(self, spec: CacheSpec) -> bool:
        return (self.block.shape, self.block.row_bytes) == (spec.layout.shape, spec.layout.row_bytes)


class Filling(NamedTuple):
    slots: list[int]
    done: asyncio.Event


class Pool(Index, ABC):
    """The abstract methods may block, and so run on the tier's one thread for chores."""

    def __init__(self, model: Model, records: NDArray[np.void], labels: Labels | None = None) -> None:
        super().__init__(records, labels)
        self.model = model
        self.names = model.name, model.label
        self.block_bytes = model.block.block_bytes
        self.users = 0
        self.retired = False
        self.filling: dict[bytes, Filling] = {}  # by the first key that is being added

    @property
    def slot_bytes(self) -> int:
        """What a block costs the tier."""
        return self.block_bytes

    async def next_to_land(self, keys: Keys) -> Slots:
        """As `match`, but if the first key is on its way in, after that has ended."""
        if keys and (landing := self.filling.get(keys[0])):
            await landing.done.wait()
        return self.match(keys)

    @abstractmethod
    def discard(self, slots: list[int]) -> None:
        """Give the room of these slots back to the system."""

    def forget(self, slots: list[int]) -> None:
        """See that no later daemon finds these blocks, whose records are no longer valid."""

    @abstractmethod
    def erase(self) -> None:
        """See that no later daemon finds this pool. Those who use it may finish."""

    @abstractmethod
    def close(self) -> None:
        """Nobody uses it any more."""


@dataclass(eq=False)
class Chain:
    """A prefix on its way into pools."""

    keys: Keys
    kinds: Kinds
    labels: Labels
    births: Births
    _barred_from: dict[Pool, int] = field(default_factory=dict)

    def bar(self, pools: list[Pool], choice: Choice) -> None:
        """A reset has come meanwhile: keep the first chosen block, and all after it, out of these pools."""
        if len(chosen := np.flatnonzero(choice(self.labels))):
            for pool in pools:
                self._barred_from[pool] = min(self.allowed(pool), int(chosen[0]))

    def allowed(self, pool: Pool) -> int:
        return self._barred_from.get(pool, len(self.keys))


def end_of(arena: Arena, layout: Layout, slots: Slots, region: Region | None = None) -> End:
    return End(arena, layout, slots, *(region or ((0, layout.layers), (0, layout.heads))))


def spans(slots: list[int]) -> Iterator[Span]:
    """The slots, as runs of consecutive ones."""
    ordered = np.sort(slots)
    for run in np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1) if slots else ():
        yield int(run[0]), int(run[-1]) + 1
