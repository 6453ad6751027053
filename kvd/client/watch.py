"""The changes to one model's blocks in the store, as KV events need them."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Self

from kvd.client.arguments import checked_keys
from kvd.client.calls import Call
from kvd.client.channel import Channel
from kvd.protocol import limits
from kvd.protocol import messages as m
from kvd.protocol.changes import Change


class Watch:
    """No call waits. If it fails, as with its daemon, the next `take` starts it again."""

    def __init__(self, channel: Channel, handle: str) -> None:
        self.error: BaseException | None = None  # why it is not running
        self.running = False  # the daemon has accepted it
        self._channel = channel
        self._handle = handle
        self._changes: list[Change] = []
        self._weight = 0
        self._closed = False
        with channel.lock:
            self._start()

    def take(self) -> list[Change]:
        """All that have come since the last call, in order."""
        with self._channel.lock:
            changes, self._changes, self._weight = self._changes, [], 0
            if self._ended and not self._closed:
                self._start()
        return changes

    def retell(self, keys: Sequence[bytes]) -> None:
        """Report the leading keys that each tier holds, as if they had just been stored."""
        self._channel.amend(self._call, m.Retell(self._call.request.id, checked_keys(keys)))

    def close(self) -> None:
        with self._channel.lock:
            self._closed = True
        self._channel.abort(self._call.end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._call, self._ended = Call(m.Watch(next(self._channel.ids), self._handle)), False
        self._call.on_changes = self._add
        self._call.end.add_done_callback(self._end)
        self._channel.submit(self._call)

    def _add(self, changes: list[Change]) -> None:
        with self._channel.lock:
            self.running, self.error = True, None
            self._changes += changes
            self._weight += sum(len(change.keys) or 1 for change in changes)
            if self._weight > limits.KEYS_PER_WATCH:
                self._lose()
            self._channel.amend(self._call, m.Advance(self._call.request.id, b"", None))

    def _end(self, end: Future[None]) -> None:
        with self._channel.lock:
            if self.running and not self._closed:
                self._lose()
            self._ended, self.running, self.error = True, False, end.exception()

    def _lose(self) -> None:
        self._changes, self._weight = [Change("lost")], 0
