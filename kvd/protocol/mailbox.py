"""A ZMQ socket as an actor's mailbox. pyzmq's own asyncio sockets cost several times as much a message."""

import asyncio
import time
from collections.abc import Callable

import zmq

_TURN, _TURN_SECONDS = 32, 0.005  # after that many messages or that long, the other actors get a turn
# As plain numbers: combining pyzmq's enums takes longer than sending.
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)

Handler = Callable[[bytes, bytes], None]


class Mailbox:
    def __init__(self, socket: zmq.SyncSocket) -> None:
        self._socket = socket
        self._fd = socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._actor: tuple[Handler, asyncio.Future[None]] | None = None
        self._will_drain = False

    async def serve(self, handle: Handler) -> None:
        """Call `handle` with the first and last frame of each message, until it raises."""
        self._actor = handle, self._loop.create_future()
        self._loop.add_reader(self._fd, self._drain)
        self._drain_soon()
        try:
            await self._actor[1]
        finally:
            self._stop()

    def send(self, data: bytes, to: bytes | None = None) -> None:
        try:
            if to is not None:
                self._socket.send(to, _MORE)
            self._socket.send(data, _LAST)
        finally:
            self._drain_soon()  # ZMQ signals its descriptor once, and a send may swallow that signal

    def close(self) -> None:
        self._stop()
        self._socket.close(linger=0)

    def _stop(self) -> None:
        if self._actor:
            self._actor = None
            self._loop.remove_reader(self._fd)

    def _drain_soon(self) -> None:
        if not self._will_drain:
            self._will_drain = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        socket, self._will_drain = self._socket, True
        deadline = time.monotonic() + _TURN_SECONDS
        for _ in range(_TURN):
            if not self._actor or self._actor[1].done() or not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                self._will_drain = False
                return
            handle, crashed = self._actor
            first = last = socket.recv()
            while socket.get(_RCVMORE):
                last = socket.recv()
            try:
                handle(first, last)
            except Exception as error:
                crashed.set_exception(error)
            if time.monotonic() > deadline:
                break
        self._loop.call_soon(self._drain)
