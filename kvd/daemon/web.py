"""/metrics, /healthz and /readyz. Anyone who reaches the port may ask, so nothing here changes state.

h11 speaks HTTP. A connection gets one answer, within a deadline, and the oldest makes room for a new one.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import h11

from kvd.daemon import metrics
from kvd.protocol.address import Address
from kvd.protocol.errors import ConfigError, InvalidRequestError
from kvd.protocol.status import Status

_MOST_CONNECTIONS = 64
_CONNECTION_SECONDS = 10
_HEAD_BYTES = 16 << 10
_PROBE_SECONDS = 1.6  # what `kvd health` allows by default
_SCRAPE_PAUSE_SECONDS = 0.02  # scrapes run on the loop: however many come, they get only a share of it


class _Answer(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


class Web:
    def __init__(
        self, listen: str, find_fault: Callable[[float], Awaitable[str | None]], status: Callable[[], Status]
    ) -> None:
        self._port = _bind(listen)
        self._find_fault = find_fault
        self._status = status
        self._scraping = asyncio.Lock()
        self._connections: dict[asyncio.Task[None], None] = {}  # the oldest first

    async def accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            connection, _ = await loop.sock_accept(self._port)
            if len(self._connections) >= _MOST_CONNECTIONS:
                oldest = next(iter(self._connections))
                del self._connections[oldest]
                oldest.cancel()
            task = asyncio.create_task(self._serve(connection))
            self._connections[task] = None
            task.add_done_callback(lambda ended: self._connections.pop(ended, None))

    def close(self) -> None:
        self._port.close()
        for task in self._connections:
            task.cancel()

    async def _serve(self, connection: socket.socket) -> None:
        loop, http = asyncio.get_running_loop(), h11.Connection(h11.SERVER, _HEAD_BYTES)
        with connection, suppress(OSError):  # which includes the time-out
            async with asyncio.timeout(_CONNECTION_SECONDS):
                try:
                    while (request := http.next_event()) is h11.NEED_DATA:
                        http.receive_data(await loop.sock_recv(connection, _HEAD_BYTES))
                except h11.RemoteProtocolError as error:
                    answer = _Answer(HTTPStatus(error.error_status_hint), b"not a valid HTTP request\n")
                    await loop.sock_sendall(connection, _encode(http, answer, with_body=True))
                    return
                if isinstance(request, h11.Request):
                    answer = await self._answer(request)
                    await loop.sock_sendall(connection, _encode(http, answer, request.method != b"HEAD"))

    async def _answer(self, request: h11.Request) -> _Answer:
        if request.method not in (b"GET", b"HEAD"):
            return _Answer(HTTPStatus.METHOD_NOT_ALLOWED, b"only GET and HEAD are served\n")
        match request.target.partition(b"?")[0]:
            case b"/metrics":
                fault = await self._find_fault(_PROBE_SECONDS)
                async with self._scraping:
                    await asyncio.sleep(_SCRAPE_PAUSE_SECONDS)
                    body = metrics.render(self._status(), healthy=fault is None)
                    return _Answer(HTTPStatus.OK, body, metrics.CONTENT_TYPE)
            case b"/healthz" | b"/readyz":
                if fault := await self._find_fault(_PROBE_SECONDS):
                    return _Answer(HTTPStatus.SERVICE_UNAVAILABLE, f"unhealthy: {fault}\n".encode())
                return _Answer(HTTPStatus.OK, b"healthy\n")
        return _Answer(HTTPStatus.NOT_FOUND, b"kvd serves /metrics, /healthz and /readyz\n")


def _encode(http: h11.Connection, answer: _Answer, with_body: bool) -> bytes:
    headers = [
        ("Content-Type", answer.content_type),
        ("Content-Length", str(len(answer.body))),
        ("Allow", "GET, HEAD"),
        ("Connection", "close"),
    ]
    head = http.send(h11.Response(status_code=answer.status, reason=answer.status.phrase, headers=headers))
    return head + http.send(h11.Data(answer.body)) if with_body else head


def _bind(listen: str) -> socket.socket:
    try:
        address = Address.parse(listen)
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        port = socket.create_server(address, family=family, dualstack_ipv6=address.host == "::")
    except InvalidRequestError as error:
        raise ConfigError(f"http.listen: {error}") from None
    except OSError as error:
        raise ConfigError(f"http.listen: cannot listen on {listen}: {error.strerror}") from None
    port.setblocking(False)
    return port
