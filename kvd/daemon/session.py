"""What the daemon knows of one client."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import zmq

from kvd.handoff.offered import Stake
from kvd.protocol.codec import encode
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.messages import Result
from kvd.store.feed import Watch

# ZMQ bounds what a client leaves unread only by count. So a large batch is followed by empty ones.
_BYTES_PER_MESSAGE = 2048
_EMPTY_BATCH = encode([])


class Done(NamedTuple):
    """What a request ends with."""

    value: int | None = None
    nbytes: int = 0


class Session:
    def __init__(
        self, connection: socket.socket, output: Mailbox, dismiss: Callable[["Session"], None]
    ) -> None:
        self.token = secrets.token_hex(16).encode()
        self.connection = connection
        self.handles: set[str] = set()  # of its caches, awake or asleep
        self.gpu_context = ExitStack()  # held from a Create to its Adopt, and touched only by the mapper
        self.offers: dict[int, Stake] = {}  # by request id, pushes too
        self.tasks: dict[int, asyncio.Task[Any]] = {}
        self.saves: set[int] = set()  # the ids of those tasks that only read
        self.early: dict[int, asyncio.Event] = {}  # for those tasks that wait for an Advance
        self.watches: dict[int, Watch] = {}
        self.listening = True
        self._dismiss = dismiss
        self._output = output
        self._batch: list[Result] | None = None  # of this turn of the loop, behind its first result

    @property
    def requests(self) -> int:
        return len(self.offers) + len(self.tasks)

    def report(self, result: Result) -> None:
        """The first result of a turn of the loop leaves at once, and the others as one batch."""
        if self._batch is None:
            self.send([result])
            self._batch = []
            asyncio.get_running_loop().call_soon(self._end_turn)
        else:
            self._batch.append(result)

    def answer(self, id: int, value: int | bytes | None, *, last: bool = False) -> None:
        self.report(Result(id, value=value, last=last))

    def _end_turn(self) -> None:
        results, self._batch = self._batch, None
        if results:
            self.send(results)

    def send(self, results: list[Result]) -> None:
        if self.listening:
            try:
                self._output.send(data := encode(results), to=self.token)
                for _ in range(len(data) // _BYTES_PER_MESSAGE):
                    self._output.send(_EMPTY_BATCH, to=self.token)
            except zmq.ZMQError:
                # A result is never dropped in silence: a client that cannot take it loses its session.
                self.listening = False
                # Most often it has just died, and its offers must stand. So let that news arrive first.
                asyncio.get_running_loop().call_later(1, self._dismiss, self)
