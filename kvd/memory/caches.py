"""The caches that a daemon serves, and which of their blocks are in use."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from kvd.memory.arena import Arena
from kvd.memory.plan import Blocks, End
from kvd.protocol.errors import AsleepError, InvalidRequestError
from kvd.protocol.spec import CacheSpec, Region
from kvd.protocol.status import CacheStatus

_BEING_FILLED = "is still being filled by another request"


class ServedCache:
    """A block is read by any number of requests or written by one, never both."""

    def __init__(self, generation: int, spec: CacheSpec, arena: Arena, on_unused: Callable[[], None]) -> None:
        self.generation = generation
        self.spec = spec
        self.arena = arena
        self.released = asyncio.Event()  # the daemon has closed its arena
        self._on_unused = on_unused
        self._uses = np.zeros(spec.layout.blocks, np.int32)  # its readers, or below 0 while it is written
        self._pins = 0
        self._attached = True

    @property
    def in_use(self) -> bool:
        return self._pins > 0

    def end(self, blocks: Blocks, region: Region) -> End:
        (layers, heads), ((first_layer, last_layer), (first_head, last_head)) = region, self.spec.region
        if not (
            first_layer <= layers[0] < layers[1] <= last_layer
            and first_head <= heads[0] < heads[1] <= last_head
        ):
            raise InvalidRequestError(f"this cache does not hold {region}")
        layers = layers[0] - first_layer, layers[1] - first_layer
        heads = heads[0] - first_head, heads[1] - first_head
        return End(self.arena, self.spec.layout, blocks, layers, heads)

    @contextmanager
    def reading(self, blocks: Blocks) -> Iterator[None]:
        uses = self._uses_of(blocks)
        _refuse(blocks[uses < 0], _BEING_FILLED)
        self._uses[blocks] = uses + 1
        self._pins += 1
        try:
            yield
        finally:
            self._uses[blocks] -= 1
            self._unpin()

    @contextmanager
    def writing(self, blocks: Blocks) -> Iterator[None]:
        if any((uses := self._uses_of(blocks)).tolist()):
            _refuse(blocks[uses < 0], _BEING_FILLED)
            _refuse(blocks[uses > 0], "is still being offered or saved")
        self._uses[blocks] = marks = np.arange(-len(blocks), 0, dtype=np.int32)
        self._pins += 1
        try:
            if (kept := self._uses[blocks]).tobytes() != marks.tobytes():
                _refuse(blocks[kept != marks], "is named twice")
            yield
        finally:
            self._uses[blocks] = 0
            self._unpin()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the arena open for longer. Only for a cache that is in use."""
        self._pins += 1
        try:
            yield
        finally:
            self._unpin()

    def detach(self) -> None:
        """Its worker has gone. The arena stays for as long as its blocks are in use."""
        self._attached = False
        if not self._pins:
            self._on_unused()

    def status(self) -> CacheStatus:
        return CacheStatus(
            generation=self.generation,
            model=self.spec.label or self.spec.model,
            device=self.arena.device,
            rank=self.spec.rank,
            ranks=self.spec.ranks,
            nbytes=self.arena.nbytes,
            blocks=self.spec.layout.blocks,
            offered_blocks=int(np.count_nonzero(self._uses > 0)),
            filling_blocks=int(np.count_nonzero(self._uses < 0)),
            attached=self._attached,
        )

    def _uses_of(self, blocks: Blocks) -> NDArray[np.int32]:
        if not self._attached:
            raise InvalidRequestError("the cache is closed")
        try:
            return self._uses[blocks]
        except IndexError:
            raise InvalidRequestError(
                f"block {blocks.max()} is out of range: the cache has {len(self._uses)} blocks"
            ) from None

    def _unpin(self) -> None:
        self._pins -= 1
        if not self._attached and not self._pins:
            self._on_unused()


def _refuse(blocks: Blocks, why: str) -> None:
    if len(blocks):
        raise InvalidRequestError(f"block {blocks[0]} {why}")


class Caches:
    def __init__(self) -> None:
        self._generations = itertools.count(1)
        self._by_handle: dict[str, ServedCache] = {}
        self._by_generation: dict[int, ServedCache] = {}
        self._asleep: set[str] = set()  # handles

    def adopt(self, handle: str, spec: CacheSpec, arena: Arena) -> None:
        if handle in self._by_handle:
            raise InvalidRequestError("a cache with this handle is attached already")
        spec.layout.require_room(arena.nbytes)
        generation = next(self._generations)
        cache = ServedCache(generation, spec, arena, on_unused=lambda: self._drop(generation))
        if sibling := self._any_in(arena):
            cache.released = sibling.released
        self._by_handle[handle] = self._by_generation[generation] = cache
        self._asleep.discard(handle)

    def __contains__(self, handle: str) -> bool:
        """Whether it is attached and awake."""
        return handle in self._by_handle

    def __getitem__(self, handle: str) -> ServedCache:
        if handle in self._asleep:
            raise AsleepError.of_cache()
        if handle not in self._by_handle:
            raise InvalidRequestError("the cache is closed, or its worker is not attached to this daemon")
        return self._by_handle[handle]

    def detach(self, handle: str) -> ServedCache | None:
        """None if it was asleep."""
        self._asleep.discard(handle)
        if cache := self._by_handle.pop(handle, None):
            cache.detach()
        return cache

    def put_to_sleep(self, handle: str) -> ServedCache | None:
        cache = self.detach(handle)
        self._asleep.add(handle)
        return cache

    def serves(self, arena: Arena) -> bool:
        return any(cache.arena is arena for cache in self._by_handle.values())

    def status(self) -> list[CacheStatus]:
        return [cache.status() for cache in self._by_generation.values()]

    def _drop(self, generation: int) -> None:
        cache = self._by_generation.pop(generation)
        if not self._any_in(cache.arena):
            closing = asyncio.get_running_loop().run_in_executor(None, cache.arena.close)
            closing.add_done_callback(lambda _: cache.released.set())

    def _any_in(self, arena: Arena) -> ServedCache | None:
        return next((cache for cache in self._by_generation.values() if cache.arena is arena), None)
