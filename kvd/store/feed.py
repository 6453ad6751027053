"""The store's changes, for those who watch. The store never waits for a watcher."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from kvd.protocol import limits
from kvd.protocol.changes import Change
from kvd.protocol.errors import CapacityError


class Watch:
    def __init__(self, model: str | None) -> None:
        self.model = model  # an identity. None: all
        self._changes: list[Change] = []
        self._weight = 0
        self._news = asyncio.Event()

    def take(self) -> list[Change]:
        """All since the last call."""
        changes, self._changes, self._weight = self._changes, [], 0
        self._news.clear()
        return changes

    async def next(self) -> list[Change]:
        await self._news.wait()
        return self.take()

    def add(self, change: Change) -> None:
        if self.model not in (None, change.model):
            return
        self._news.set()
        self._changes.append(change)
        self._weight += len(change.keys) or 1
        if self._weight > limits.KEYS_PER_WATCH:
            self._changes, self._weight = [Change("lost")], 0


class Feed(list[Watch]):
    """False while nobody watches, which is all that the store then asks."""

    @contextmanager
    def watch(self, model: str | None) -> Iterator[Watch]:
        if len(self) >= limits.WATCHES:
            raise CapacityError(f"the store has {limits.WATCHES} watchers already")
        self.append(watch := Watch(model))
        try:
            yield watch
        finally:
            self.remove(watch)

    def tell(self, change: Change) -> None:
        for watch in self:
            watch.add(change)
